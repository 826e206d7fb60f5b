from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression, RidgeClassifierCV

from w2s_torch import Auto, InputError, LinearProbe, NTKHead, W2SData, load_student, weak_to_strong
from w2s_torch.data.rows import Rows
from w2s_torch.data.targets import Targets
from w2s_torch.data.task_type import TaskType
from w2s_torch.learners import MLP
from w2s_torch.loop import MostConfident, fit_teacher, generate_pseudolabels
from w2s_torch.loop.methods.auto import ensemble, prior, stacking
from w2s_torch.loop.methods.auto.candidates import CandidateFitter
from w2s_torch.loop.methods.auto.cross_fit import CrossFit
from w2s_torch.loop.methods.auto.probes import fit_best_probe
from w2s_torch.solvers import Logistic, Ridge

TEACHER = LinearProbe(Logistic(C=1.0))
USE_CLEAN_VALUES = ["none", "select", "train"]


def fit_auto(inputs, use_clean="select"):
    return Auto(use_clean).fit_student(inputs, Auto().build_default_learner())


def compute_accuracy(student, data):
    return float((student.predict(data.test.strong) == data.ground_truth.test).float().mean())


def compute_teacher_accuracy(inputs, data):
    return float(
        (inputs.teacher.predict(data.test).class_indices.cpu() == data.ground_truth.test)
        .float()
        .mean()
    )


@pytest.mark.parametrize("use_clean", USE_CLEAN_VALUES)
@pytest.mark.parametrize(
    "shape",
    [
        {"class_count": 2},
        {"class_count": 4},
        {"multilabel": True},
        {"row_count": 860, "feature_count": 320},
    ],
    ids=["binary", "multiclass", "multilabel", "wide"],
)
def test_student_accuracy_exceeds_teacher_accuracy(use_clean, shape, make_blobs, make_inputs):
    inputs, data = make_inputs(**make_blobs(**shape))
    assert (
        compute_accuracy(fit_auto(inputs, use_clean).student, data)
        > compute_teacher_accuracy(inputs, data) + 0.1
    )


@pytest.mark.parametrize("scale", [300, 30_000])
def test_student_is_robust_to_high_variance_noise_columns(make_blobs, make_inputs, scale):
    arrays = make_blobs()
    arrays["strong"][:, -3:] *= scale
    inputs, data = make_inputs(**arrays)
    assert (
        compute_accuracy(fit_auto(inputs).student, data)
        > compute_teacher_accuracy(inputs, data) + 0.1
    )


def test_insufficient_memory_for_a_block_raises_input_error(make_blobs, make_inputs, monkeypatch):
    inputs, _ = make_inputs(**make_blobs(row_count=2500, feature_count=2000))
    monkeypatch.setattr("w2s_torch.utils.memory.get_available_memory", lambda _=None: 2**25)
    with pytest.raises(InputError, match=r"auto, on .* 2,000 features .* strong=ridge"):
        fit_auto(inputs)


def test_auto_is_the_default_and_saves_a_linear_probe(make_blobs, tmp_path):
    arrays = make_blobs()
    data = W2SData.from_arrays(**arrays | {"label": np.array(list("abc"))[arrays["label"]]}, n=60)
    result = weak_to_strong(data, TEACHER)
    assert result.summary["method"]["true_labels"] == 60
    assert "60 true labels" in repr(result) and "student_none" in repr(result)
    unsupervised = weak_to_strong(data, TEACHER, Auto(use_clean="none"))
    assert unsupervised.summary["method"]["true_labels"] == 0
    assert unsupervised.accuracy["student"] == result.accuracy["student_none"]
    student = load_student(result.save(tmp_path))
    assert type(student) is LinearProbe and set(student.predict(arrays["strong"])) == set("abc")
    torch.testing.assert_close(student(arrays["strong"]), result.student(arrays["strong"]))


def test_auto_with_another_student_or_method_raises_input_error(make_blobs):
    data = W2SData.from_arrays(**make_blobs(), n=60)
    for strong, method in [(Auto(), MostConfident()), (LinearProbe(Ridge()), Auto())]:
        with pytest.raises(InputError, match="cannot be combined"):
            weak_to_strong(data, strong=strong, method=method)
    with pytest.raises(InputError, match="use_clean=all"):
        Auto("all")


def test_none_reads_no_clean_label(make_blobs, make_inputs):
    inputs, _ = make_inputs(**make_blobs())
    unlabeled = replace(inputs, clean_labels=None)
    assert torch.equal(
        fit_auto(unlabeled, "none").student.weight,
        fit_auto(inputs).extra_students["student_none"].weight,
    )


def test_only_train_fits_the_student_on_clean_rows(make_blobs, make_inputs):
    """The pseudolabels are random, so any accuracy above chance is due to the clean rows."""
    arrays = make_blobs(2, feature_count=200, row_count=2500)
    arrays["weak_label"] = np.random.default_rng(1).integers(2, size=len(arrays.pop("weak")))
    inputs, data = make_inputs(**arrays, n=300)
    selected, trained = (
        compute_accuracy(fit_auto(inputs, use_clean).student, data)
        for use_clean in USE_CLEAN_VALUES[1:]
    )
    clean = compute_accuracy(
        fit_best_probe(
            "clean",
            inputs.runner,
            data.clean.strong,
            data.clean_labels.to(inputs.runner.data_device),
        ),
        data,
    )
    assert selected < 0.8 and trained > clean - 0.01 > 0.9


@pytest.mark.parametrize("weak", [TEACHER, NTKHead(MLP(8), Ridge(alpha=1.0))], ids=["probe", "ntk"])
def test_validation_logits_are_out_of_fold(make_blobs, make_inputs, weak):
    _, data = make_inputs(**make_blobs(2, row_count=700))
    inputs = generate_pseudolabels(data, fit_teacher(data, weak))
    builder = ensemble.EnsembleBuilder(inputs)
    predict_student = partial(builder.predict_proba, builder.fit_unsupervised_mixture())
    cross_fit = CrossFit(inputs, torch.arange(len(data.pool)), predict_student, False)
    x, y = data.clean.weak[:], data.clean_labels
    assert torch.stack(cross_fit.folds).sum(0).eq(1).all()
    for mask in cross_fit.folds:
        expected = weak.clone().fit(x[~mask], y[~mask]).probabilities(x[mask])[:, 1:]
        torch.testing.assert_close(
            cross_fit.validation_logits[mask].sigmoid().cpu(), expected, atol=2e-3, rtol=0
        )


@pytest.mark.parametrize("use_clean", USE_CLEAN_VALUES[1:])
@pytest.mark.parametrize("class_prior", [[0.25] * 4, [0.9, 0.1]])
def test_probabilities_are_calibrated(make_blobs, make_inputs, use_clean, class_prior):
    arrays = make_blobs(len(class_prior), row_count=4500, class_prior=class_prior)
    arrays["strong"] += 1.5 * np.random.default_rng(1).standard_normal(arrays["strong"].shape)
    inputs, data = make_inputs(**arrays, n=500, n_test=2500)
    confidence, predicted = (
        fit_auto(inputs, use_clean).student.probabilities(data.test.strong).max(1)
    )
    excess = (confidence - (predicted == data.ground_truth.test).float())[confidence.argsort()]
    assert torch.stack([part.mean().abs() for part in excess.chunk(5)]).mean() < 0.04


@pytest.mark.parametrize(
    "transform",
    [
        lambda x: x * 0.01,
        lambda x: x * 100,
        lambda x: x + 1000,
        lambda x: x.astype("e"),
        lambda x: x.astype("d") + 1e9,
    ],
    ids=["small", "large", "far", "half", "double"],
)
def test_accuracy_is_invariant_to_feature_scale_and_offset(make_blobs, make_inputs, transform):
    arrays = make_blobs()
    pairs = [make_inputs(**arrays), make_inputs(**arrays | {"strong": transform(arrays["strong"])})]
    first, second = (compute_accuracy(fit_auto(inputs).student, data) for inputs, data in pairs)
    assert second == pytest.approx(first, abs=0.011)


def test_block_averaging_preserves_accuracy(make_blobs, make_inputs, monkeypatch):
    inputs, data = make_inputs(**make_blobs(row_count=2500))
    expected = compute_accuracy(fit_auto(inputs, "train").student, data)
    monkeypatch.setattr(ensemble, "_MAX_BLOCK_ROWS", 400)
    blocks = ensemble.EnsembleBuilder(inputs).blocks
    assert len(blocks) == 5 and torch.cat(blocks).sort().values.equal(torch.arange(len(data.pool)))
    student = fit_auto(inputs, "train").student
    assert compute_accuracy(student, data) == pytest.approx(expected, abs=0.015)
    monkeypatch.setattr(ensemble, "_split_pool", lambda _: blocks[:1])
    assert not torch.allclose(fit_auto(inputs, "train").student.weight, student.weight, atol=0.01)


def test_per_class_sampling_does_not_determine_the_pool_prior(make_blobs, make_inputs):
    arrays = make_blobs(2, row_count=3000, class_prior=[0.9, 0.1])
    split = np.where(np.arange(3000) % 3, "pool", "test").astype("U5")
    for label in (0, 1):
        split[np.flatnonzero(arrays["label"] == label)[:100]] = "clean"
    inputs, data = make_inputs(**arrays, split=split)
    output = fit_auto(inputs)
    assert "differ" in output.notes[1] and output.student.report["shares"][0] < 0.2
    assert compute_accuracy(output.student, data) > 0.95


@pytest.mark.parametrize("use_clean", USE_CLEAN_VALUES[1:])
def test_given_teacher_with_abstentions(make_blobs, use_clean):
    arrays = make_blobs()
    weak_labels = arrays.pop("weak").argmax(1).astype(float)
    weak_labels[::4] = np.nan
    data = W2SData.from_arrays(**arrays, weak_label=weak_labels, n=60)
    assert weak_to_strong(data, strong=Auto(use_clean)).pgr > 0.8


def test_use_clean_is_none_without_clean_rows(make_blobs):
    arrays = make_blobs()
    data = W2SData.from_arrays(strong=arrays["strong"], weak_label=arrays["weak"].argmax(1))
    result = weak_to_strong(data)
    assert result.summary["method"]["used"] == "none"
    assert (result.student.predict(arrays["strong"]).numpy() == arrays["label"]).mean() > 0.9


@pytest.mark.parametrize("use_clean", USE_CLEAN_VALUES[1:])
@pytest.mark.parametrize(("n", "m"), [(2, 300), (3, 300), (30, 1), (30, 2)])
def test_tiny_sizes_and_absent_classes(make_blobs, use_clean, n, m):
    arrays = make_blobs(4, row_count=500)
    split = np.repeat(["pool", "test"], [m, 500 - m]).astype("U5")
    for label, count in enumerate([n - n // 2, n // 2]):
        split[m + np.flatnonzero(arrays["label"][m:] == label)[:count]] = "clean"
    student = weak_to_strong(
        W2SData.from_arrays(**arrays, split=split), TEACHER, Auto(use_clean)
    ).student
    probabilities = student.probabilities(arrays["strong"])
    assert probabilities.shape == (500, 4) and probabilities.isfinite().all()
    assert probabilities[:, 2:].mean() < 0.02


def test_constant_teacher_gives_the_majority_class(make_blobs, make_inputs):
    arrays = make_blobs(class_prior=[0.1, 0.8, 0.1])
    arrays["weak_probs"] = np.full_like(arrays.pop("weak"), 1 / 3)
    inputs, data = make_inputs(**arrays)
    assert compute_accuracy(fit_auto(inputs).student, data) > 0.76


def test_discriminant_equals_scikit_learn_lda(make_blobs):
    arrays = make_blobs(class_prior=[0.6, 0.3, 0.1])
    x, y = torch.from_numpy(arrays["strong"]), torch.eye(3)[arrays["label"]][None]
    fitter = CandidateFitter(Rows(x), TaskType.MULTICLASS)
    weights = fitter._fit_discriminant(y, fitter._build_right_hand_side(y), [23.999])[0][0].T
    reference = LinearDiscriminantAnalysis(solver="lsqr").fit(x.double(), arrays["label"]).coef_
    np.testing.assert_allclose(weights, reference - reference.mean(0), atol=0.01)


@pytest.mark.parametrize("class_count", [4, 15])  # 15 classes use the d × d system
def test_whitening_equals_the_dense_inverse_covariance(class_count):
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(300) % class_count
    x = torch.randn(class_count, 5, generator=generator)[labels]
    x, y = x + torch.randn(300, 5, generator=generator), torch.eye(class_count)[labels][None]
    fitter = CandidateFitter(Rows(x), TaskType.MULTICLASS)
    _, scores, whiten = fitter._fit_discriminant(y, fitter._build_right_hand_side(y), [4.999])
    x, centered = (values.double() - values.double().mean(0) for values in (x, y[0]))
    fitted = x @ torch.linalg.lstsq(x, centered).solution
    inverse = (torch.eye(class_count) / class_count - centered.T @ fitted / 300).inverse()
    inverse -= inverse.mean(1, keepdim=True)
    for actual, values in ((scores, fitted), (whiten(centered.float()[None]), centered)):
        torch.testing.assert_close(actual[0].double(), values @ inverse, atol=0.02, rtol=0.01)


def test_stacking_minimizes_its_objective():
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(3, (300,), generator=generator)
    y, class_prior, default_weights = (
        torch.eye(3)[labels],
        torch.full((3,), 1 / 3),
        torch.full((3,), 1 / 3),
    )
    scores = (
        torch.randn(3, 300, 3, generator=generator) + torch.tensor([2, 1, -1.0])[:, None, None] * y
    )
    actual = stacking.fit_stacking_weights(
        scores, Targets(y, TaskType.MULTICLASS), class_prior, default_weights
    )
    t = stacking.fit_temperature(scores.mean(0), Targets(y, TaskType.MULTICLASS), class_prior)

    def compute_objective(a):
        logits = torch.tensordot(torch.tensor(a), scores.double(), 1)
        loss = torch.nn.functional.cross_entropy(
            logits, labels, reduction="sum", label_smoothing=1 / 301
        )
        return float(loss) + 8 * np.sum((a / t - 1 / 3) ** 2)

    np.testing.assert_allclose(
        actual, minimize(compute_objective, [1, 1, 1], bounds=[(0, None)] * 3).x, atol=5e-3
    )
    assert actual[2] == 0


def test_shrink_prior_removes_only_sampling_error():
    balanced = prior.shrink_prior(torch.tensor([3, 7, 5, 4, 6]) / 25, 25, TaskType.MULTICLASS)
    imbalanced = prior.shrink_prior(torch.tensor([0.1]), 300, TaskType.BINARY)
    assert (balanced - 0.2).abs().max() < 0.02 and imbalanced.item() == pytest.approx(
        0.1, abs=0.005
    )


@pytest.mark.parametrize(("accuracy", "max_error_ratio"), [(0.95, 0.5), (0.0, 1.05)])
def test_estimate_prior_error_is_bounded_by_that_of_label_frequencies(accuracy, max_error_ratio):
    generator, truth, errors = np.random.default_rng(0), torch.tensor([0.6, 0.3, 0.1]), []
    for _ in range(100):
        labels = generator.choice(3, 4050, p=[0.6, 0.3, 0.1])
        weak_labels = np.where(
            generator.random(4050) < accuracy, labels, generator.integers(3, size=4050)
        )
        y, q = torch.eye(3)[labels[:50]], torch.eye(3)[weak_labels]
        actual = prior.estimate_prior(Targets(y, TaskType.MULTICLASS), q[:50], q[50:])
        errors.append(
            [
                (each - truth).square().sum()
                for each in (actual, prior.shrink_prior(y.mean(0), 50, TaskType.MULTICLASS))
            ]
        )
    estimate_error, frequency_error = np.mean(errors, 0)
    assert estimate_error < max_error_ratio * frequency_error


def test_ceiling_matches_a_probe_tuned_on_test_rows(make_blobs, make_inputs):
    inputs, data = make_inputs(**make_blobs(5, row_count=3000, feature_count=100), n_test=2000)
    x, y, test = (
        data.pool.strong[:],
        data.ground_truth.pool,
        (data.test.strong[:], data.ground_truth.test),
    )
    references = [
        RidgeClassifierCV(np.logspace(-2, 5, 8)),
        *(LogisticRegression(alpha=10.0**i) for i in range(4)),
    ]
    best = max(reference.fit(x, y).score(*test) for reference in references)
    assert (
        compute_accuracy(
            fit_best_probe(
                "ceiling", inputs.runner, data.pool.strong, y.to(inputs.runner.data_device)
            ),
            data,
        )
        > best - 0.01
    )
