"""Arrangement of a sweep's settings by their weak and strong models."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from w2s_torch.reporting import formatting
from w2s_torch.reporting.setting_metrics import SettingMetrics
from w2s_torch.reporting.summary_values import get_model_name
from w2s_torch.reporting.sweep import SettingSummary, SweepSummary

_ROLES = ("weak", "strong")


@dataclass(frozen=True)
class ModelGrid:
    """Settings that differ only in their weak and strong models.

    Attributes:
        values: The value of each other swept key.
        cells: The metrics of each (weak model, strong model) pair.
    """

    values: dict[str, Any]
    cells: dict[tuple[str, str], SettingMetrics]

    @property
    def label(self) -> str:
        """`values`, as `key=value` pairs."""
        return formatting.format_assignments(self.values)

    def list_distinct_pair_pgrs(self) -> list[float]:
        """Return the defined PGRs, reliable or not, of the pairs of two different models."""
        return [
            metrics.pgr
            for (weak, strong), metrics in self.cells.items()
            if metrics.pgr is not None and (weak != strong or weak == "default")
        ]


def find_model_grids(sweep: SweepSummary) -> list[ModelGrid]:
    """Group the current settings that have a teacher, student and ceiling accuracy into grids.

    A swept key of one role, such as `strong.solver.lr`, counts as part of that role's model if
    each model has only one value of it. Every other swept key separates grids.

    Args:
        sweep: The grouped jobs.

    Returns:
        The grids with at least two pairs of models.
    """
    settings = [
        setting
        for setting in sweep.current_settings
        if {"weak", "student", "ceiling"} <= setting.metrics.accuracy.keys()
    ]
    grid_keys = [key for key in sweep.keys if key != "inputs" and not _is_model_key(key, settings)]
    grids: dict[tuple[Any, ...], ModelGrid] = {}
    for setting in settings:
        values = {key: setting.values[key] for key in grid_keys}
        grid = grids.setdefault(tuple(values.values()), ModelGrid(values, {}))
        grid.cells[_get_model(setting, "weak"), _get_model(setting, "strong")] = setting.metrics
    return [grid for grid in grids.values() if len(grid.cells) > 1]


def rank_models(grids: list[ModelGrid], role: str) -> dict[str, float]:
    """Order the models of one role by their accuracy on true labels.

    Args:
        grids: The grids to average over.
        role: `weak`, to use the teacher's accuracy, or `strong`, to use the ceiling's.

    Returns:
        The mean accuracy by model name, in increasing order.
    """
    arm, accuracies = "weak" if role == "weak" else "ceiling", defaultdict(list)
    for grid in grids:
        for pair, metrics in grid.cells.items():
            accuracies[pair[_ROLES.index(role)]].append(metrics.accuracy[arm])
    means = {name: float(np.mean(values)) for name, values in accuracies.items()}
    return dict(sorted(means.items(), key=lambda item: item[1]))


def _get_model(setting: SettingSummary, role: str) -> str:
    return get_model_name(setting.jobs[0].summary, role)


def _is_model_key(key: str, settings: list[SettingSummary]) -> bool:
    """Return whether `key` belongs to one role and is a function of that role's model."""
    role = key.removeprefix("data.").partition(".")[0]
    if role not in _ROLES:
        return False
    assignments = {(_get_model(setting, role), setting.values[key]) for setting in settings}
    return len(assignments) == len(dict(assignments))
