"""The coverage of the intervals of `cross_validate_student`, by simulation.

    python -m benchmarks.cross_validation

Each trial draws 50 clean rows, a pool of 400 and 5,000 test rows from Gaussian classes. The truth
is the test accuracy of the student that is fitted with all 50 labels.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from w2s_torch import Auto, LinearProbe, W2SData, fit_student, fit_teacher, generate_pseudolabels
from w2s_torch.loop.cross_validation import cross_validate_student
from w2s_torch.solvers import Ridge

_CLEAN_ROWS, _POOL_ROWS, _TEST_ROWS, _FEATURES = 50, 400, 5000, 20
_FIRST_SEED = 1000  # lower seeds were used to choose the width of the accuracy's interval


@dataclass(frozen=True)
class Scenario:
    """Gaussian classes whose means are `separation` along different axes.

    Attributes:
        teacher: `random` flips 25% of the true labels, `biased` applies a fixed rule to two noisy
            features, and `fitted` is a ridge probe on a noisy copy of the features.
            The student is a ridge probe under `fitted`, and `auto` otherwise.
    """

    class_count: int
    separation: float
    teacher: str
    trial_count: int

    def draw(self, seed: int) -> W2SData:
        generator, k = np.random.default_rng(seed), self.class_count
        split = np.repeat(["clean", "pool", "test"], [_CLEAN_ROWS, _POOL_ROWS, _TEST_ROWS])
        label = generator.integers(k, size=len(split))
        x = generator.normal(size=(len(split), _FEATURES))
        x[np.arange(len(x)), label] += self.separation
        shift = generator.integers(1, k, len(x)) * (generator.random(len(x)) < 0.25)
        teacher = {
            "random": {"weak_label": (label + shift) % k},
            "biased": {"weak_label": (x[:, :k] + x[:, k : 2 * k]).argmax(1)},
            "fitted": {"weak": (x + generator.normal(size=x.shape))[:, :8]},
        }[self.teacher]
        return W2SData.from_arrays(strong=x, label=label, split=split, **teacher)


SCENARIOS = (
    Scenario(2, 1.2, "biased", 200),
    Scenario(2, 1.5, "fitted", 120),
    Scenario(4, 2.5, "random", 10),
)


def run_trial(scenario: Scenario, seed: int) -> dict[str, float]:
    """Return the estimate's error, and the half-width and coverage of each interval."""
    data = scenario.draw(seed)
    teacher = LinearProbe(Ridge()) if scenario.teacher == "fitted" else None
    strong = teacher or Auto(use_clean="train")
    estimate = cross_validate_student(data, teacher, strong)
    inputs = generate_pseudolabels(data, fit_teacher(data, teacher))
    student = fit_student(inputs, strong).learner
    labels = data.ground_truth.test
    accuracy = float((student.predict(data.test.strong) == labels).double().mean())
    weak = float((inputs.teacher.predict(data.test).class_indices.cpu() == labels).double().mean())
    row = {"accuracy": accuracy, "bias": estimate.accuracy["student"] - accuracy}
    for name, truth, (low, high) in (
        ("accuracy", accuracy, estimate.accuracy_interval["student"]),
        ("gain", accuracy - weak, estimate.gain_interval),
    ):
        row |= {f"{name} ±": (high - low) / 2, f"{name} coverage": low <= truth <= high}
    return row


def main() -> None:
    """Print the means over the trials of each scenario."""
    for scenario in SCENARIOS:
        table = pd.DataFrame(
            run_trial(scenario, seed)
            for seed in range(_FIRST_SEED, _FIRST_SEED + scenario.trial_count)
        )
        print(scenario, table.mean().round(3).to_dict(), flush=True)


if __name__ == "__main__":
    main()
