"""The metrics of one setting, aggregated over its seeds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

from w2s_torch.evaluation.seeds import aggregate_seeds
from w2s_torch.evaluation.summary import Interval, RunSummary
from w2s_torch.reporting.summary_values import compute_error_rates


@dataclass(frozen=True, kw_only=True)
class SettingMetrics:
    """Means over seeds, with 95% intervals. Names shared with `RunSummary` mean the same.

    Attributes:
        seeds: The number of runs.
        accuracy: The mean accuracy of each arm that every run scored.
        pgr: The mean gain divided by the mean gap between teacher and ceiling.
        auc: The mean AUROC of each arm that every run has one for.
        student_at_chance: Whether the student is at chance in at least half of the runs.
        chance_seeds: The number of runs whose student is at chance.
        fewer_classes_seeds: The number of runs whose student predicts fewer classes than its
            teacher.
        error_rates: The mean of `compute_error_rates`.
        predicted_accuracy: The mean theoretical accuracy by arm; empty if a run has none.
        all_rows_accuracy: If a teacher abstains, the mean accuracy of the other arms on all
            labeled test rows; otherwise empty.
    """

    seeds: int
    exact: bool
    accuracy: dict[str, float]
    accuracy_interval: dict[str, Interval | None]
    gain: float | None
    gain_interval: Interval | None
    pgr: float | None
    pgr_interval: Interval | None
    pgr_reliable: bool | None
    auc: dict[str, float]
    auc_pgr: float | None
    auc_pgr_interval: Interval | None
    auc_pgr_reliable: bool | None
    reasons: dict[str, str]
    student_at_chance: bool
    chance_seeds: int
    fewer_classes_seeds: int
    agreement: float | None
    error_rates: dict[str, float]
    predicted_accuracy: dict[str, float]
    all_rows_accuracy: dict[str, float]

    @classmethod
    def from_runs(cls, runs: Sequence[RunSummary], test_row_overlap: float) -> Self:
        """Aggregate runs that differ only in their seeds.

        Args:
            runs: One summary for each seed.
            test_row_overlap: The mean fraction of test rows that two of the runs share.

        Returns:
            The aggregated metrics.
        """
        values = dict(aggregate_seeds(runs, test_row_overlap))
        agreements = [run.agreement for run in runs if run.agreement is not None]
        all_rows_accuracy = {}
        if any(run.all_test_rows for run in runs):
            arms = [arm for arm in values["accuracy"] if arm != "weak"]
            accuracies = [(run.all_test_rows or run).accuracy for run in runs]
            all_rows_accuracy = _average_by_key([{arm: a[arm] for arm in arms} for a in accuracies])
        predictions = [(run.theory or {}).get("accuracy") for run in runs]
        values |= {
            "agreement": float(np.mean(agreements)) if len(agreements) == len(runs) else None,
            "error_rates": _average_by_key([compute_error_rates(run) for run in runs]),
            "predicted_accuracy": _average_by_key(predictions),
            "all_rows_accuracy": all_rows_accuracy,
        }
        return cls(**{item.name: values[item.name] for item in fields(cls)})

    def get_estimate(self, name: str) -> tuple[float | None, Interval | None]:
        """Return the value and the interval of `gain`, `pgr`, `auc_pgr` or an arm's accuracy."""
        if name in ("gain", "pgr", "auc_pgr"):
            return getattr(self, name), getattr(self, f"{name}_interval")
        return self.accuracy.get(name), self.accuracy_interval.get(name)

    def list_warnings(self) -> list[str]:
        """Return short labels for the conditions under which the gain is misleading."""
        flags = {"at chance": self.student_at_chance, "fewer classes": self.fewer_classes_seeds}
        return [label for label, is_set in flags.items() if is_set]


def _average_by_key(mappings: Sequence[Mapping[str, Any] | None]) -> dict[str, float]:
    """Return the mean of each key, or an empty dict if any mapping is missing."""
    present = [mapping for mapping in mappings if mapping]
    if len(present) < len(mappings):
        return {}
    return {key: float(np.array([m[key] for m in present], float).mean()) for key in present[0]}
