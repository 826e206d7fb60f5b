import numpy as np
import pytest

from w2s_torch import LinearProbe, W2SData
from w2s_torch.loop import fit_teacher, generate_pseudolabels
from w2s_torch.solvers import Logistic


@pytest.fixture(scope="session")
def make_blobs():
    """Draw Gaussian classes. The weak view is the informative columns with independent noise."""

    def draw_arrays(
        class_count=3, row_count=1500, feature_count=24, multilabel=False, class_prior=None, seed=0
    ):
        generator = np.random.default_rng(seed)
        if multilabel:
            label = generator.integers(2, size=(row_count, class_count))
            signal = 3.0 * label
        else:
            label = generator.choice(class_count, size=row_count, p=class_prior)
            signal = 2.8 * np.eye(class_count)[label]
        strong = generator.standard_normal((row_count, feature_count))
        strong[:, :class_count] += signal
        weak = signal + 2.0 * generator.standard_normal(signal.shape)
        return {"weak": weak.astype("f"), "strong": strong.astype("f"), "label": label}

    return draw_arrays


@pytest.fixture(scope="session")
def make_inputs():
    """Split arrays and fit a teacher; return the `MethodInput` and the data."""

    def run_teacher_stages(pseudolabels="soft", **arrays):
        sizes = {} if "split" in arrays else {"n": 60, "n_test": 500}
        data = W2SData.from_arrays(**sizes | arrays)
        teacher = fit_teacher(data, LinearProbe(Logistic(C=1.0)) if "weak" in arrays else None)
        return generate_pseudolabels(data, teacher, pseudolabels), data

    return run_teacher_stages
