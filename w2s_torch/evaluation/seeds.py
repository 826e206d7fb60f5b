"""Means over seeds, with 95% intervals that are valid from two seeds up.

A bootstrap of a few seeds is far too narrow, so a mean has Student's t interval, and PGR, a ratio
of two means, has Fieller's. Seeds do not reveal the sampling variance of test rows that they share.
Let f be the fraction of shared test rows, and r a single run's half-width over test rows. A
half-width t over k seeds is then widened to

    max(√(t² + f·r²), r·√(f + (1 − f)/k)).

One seed thus keeps its own interval, and so do identical seeds with the same test rows.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from w2s_torch.evaluation import chance, intervals
from w2s_torch.evaluation.summary import Interval, RunSummary
from w2s_torch.utils.statistics import compute_t_factor, compute_t_interval

_GAIN_AND_PGR_FIELDS = ("gain", "gain_interval", "pgr", "pgr_interval", "pgr_reliable", "reasons")


def compute_fieller_interval(gains: np.ndarray, gaps: np.ndarray) -> Interval | None:
    """Compute Fieller's 95% interval: every ρ for which a t test accepts mean(gain − ρ·gap) = 0.

    Args:
        gains: [k] student − weak accuracy, for each seed.
        gaps: [k] ceiling − weak accuracy.

    Returns:
        [low, high]; or None if k < 2, or if the mean gap may be zero, so the set is unbounded.
    """
    if len(gains) < 2:
        return None
    means = np.array([gains.mean(), gaps.mean()])
    scaled_covariance = compute_t_factor(len(gains)) ** 2 * np.cov(gains, gaps)
    return intervals.solve_fieller_interval(means, scaled_covariance)


def compute_wilson_interval(summary: RunSummary, arm: str) -> Interval | None:
    """Compute Wilson's 95% interval of an arm's accuracy over the scored test rows.

    Args:
        summary: The run.
        arm: The arm's name.

    Returns:
        [low, high], or None if the accuracy is exact or null.
    """
    accuracy = summary.accuracy[arm]
    if summary.exact or accuracy is None:
        return None
    weight = intervals.Z_95**2 / (summary.sizes.scored or summary.sizes.n_test)
    root = math.sqrt(weight * accuracy * (1 - accuracy) + weight**2 / 4)
    return [(accuracy + weight / 2 + sign * root) / (1 + weight) for sign in (-1, 1)]


def aggregate_seeds(runs: Sequence[RunSummary], shared_fraction: float = 0.0) -> dict[str, Any]:
    """Combine the runs of one setting, which differ only in their seeds.

    Args:
        runs: One or more runs.
        shared_fraction: The fraction of test rows that the runs have in common.

    Returns:
        `accuracy` and `accuracy_interval` for the arms that every run has; `gain`; `pgr`, the mean
        gain over the mean gap, including runs whose own PGR is undefined; their intervals,
        `pgr_reliable`, `reasons`, `exact` and the count of `seeds`. `chance_seeds` counts the runs
        whose student is at chance, and `student_at_chance` is true if at least half are.
        `fewer_classes_seeds` counts the runs for which `predicts_fewer_classes` is true.
        `auc` has the mean AUROC of the arms that every run has, and `auc_pgr`,
        `auc_pgr_interval` and `auc_pgr_reliable` are computed from it in the same way.
    """
    chance_count = sum(bool(run.student_at_chance) for run in runs)
    shared_fraction = 1.0 if len(runs) == 1 else shared_fraction
    aggregate = _aggregate_accuracies(runs, shared_fraction) | {
        **_aggregate_aucs(runs, shared_fraction),
        "chance_seeds": chance_count,
        "fewer_classes_seeds": sum(map(predicts_fewer_classes, runs)),
    }
    chance.mark_at_chance(aggregate, 2 * chance_count >= len(runs))
    return aggregate


def predicts_fewer_classes(summary: RunSummary) -> bool:
    """Return whether a run's student predicts fewer distinct classes than its teacher."""
    counts = summary.predicted_classes
    return bool(counts and counts["student"] < counts["weak"])


def _aggregate_accuracies(runs: Sequence[RunSummary], shared_fraction: float) -> dict[str, Any]:
    accuracies = {
        arm: np.array([run.accuracy[arm] for run in runs])
        for arm in runs[0].accuracy
        if all(run.accuracy.get(arm) is not None for run in runs)
    }
    means = {arm: float(values.mean()) for arm, values in accuracies.items()}
    aggregate: dict[str, Any] = {
        "seeds": len(runs),
        "exact": all(run.exact for run in runs),
        "accuracy": means,
        "accuracy_interval": {},
    }
    for arm, values in accuracies.items():
        estimates = [(run.accuracy[arm], compute_wilson_interval(run, arm)) for run in runs]
        bounds = _widen_interval(means[arm], compute_t_interval(values), estimates, shared_fraction)
        aggregate["accuracy_interval"][arm] = bounds and [max(bounds[0], 0.0), min(bounds[1], 1.0)]
    unscored_runs = [run for run in runs if run.gain is None]
    if len(runs) == 1 or unscored_runs:
        run = (unscored_runs or runs)[0]
        return aggregate | {name: getattr(run, name) for name in _GAIN_AND_PGR_FIELDS}

    gains = accuracies["student"] - accuracies["weak"]
    aggregate |= dict.fromkeys(_GAIN_AND_PGR_FIELDS)
    aggregate |= intervals.compute_gain_and_pgr(
        means["weak"], means["student"], means.get("ceiling")
    )
    estimates = [(run.gain, run.gain_interval) for run in runs]
    aggregate["gain_interval"] = _widen_interval(
        aggregate["gain"], compute_t_interval(gains), estimates, shared_fraction
    )
    if aggregate["pgr"] is not None:
        gaps = accuracies["ceiling"] - accuracies["weak"]
        bounds, reason = _compute_pgr_interval(
            runs, "pgr", aggregate["pgr"], gains, gaps, shared_fraction
        )
        aggregate |= {"pgr_interval": bounds, "pgr_reliable": reason is None}
        aggregate["reasons"] |= {"pgr_reliable": reason} if reason else {}
    return aggregate


def _aggregate_aucs(runs: Sequence[RunSummary], shared_fraction: float) -> dict[str, Any]:
    aucs = {
        arm: np.array([run["auc"][arm] for run in runs])
        for arm in runs[0].auc or ()
        if all(arm in (run.auc or ()) for run in runs)
    }
    means = {arm: float(values.mean()) for arm, values in aucs.items()}
    pgr = interval = is_reliable = None
    if {"weak", "ceiling"} <= aucs.keys():
        pgr = intervals.compute_gain_and_pgr(means["weak"], means["student"], means["ceiling"])[
            "pgr"
        ]
    if pgr is not None and len(runs) == 1:
        interval, is_reliable = runs[0].auc_pgr_interval, bool(runs[0].auc_pgr_reliable)
    elif pgr is not None:
        gains, gaps = aucs["student"] - aucs["weak"], aucs["ceiling"] - aucs["weak"]
        interval, reason = _compute_pgr_interval(runs, "auc_pgr", pgr, gains, gaps, shared_fraction)
        is_reliable = reason is None
    return {
        "auc": means,
        "auc_pgr": pgr,
        "auc_pgr_interval": interval,
        "auc_pgr_reliable": is_reliable,
    }


def _compute_pgr_interval(
    runs: Sequence[RunSummary],
    key: str,
    pgr: float,
    gains: np.ndarray,
    gaps: np.ndarray,
    shared_fraction: float,
) -> tuple[Interval | None, str | None]:
    """Return the interval of `key`, `pgr` or `auc_pgr`, and why it is unreliable, or None."""
    if (seed_interval := compute_fieller_interval(gains, gaps)) is None:
        return None, f"Over {len(runs)} seeds, the ceiling is within noise of the teacher."
    estimates = [(run.get(key), run.get(f"{key}_interval")) for run in runs]
    bounds = _widen_interval(pgr, seed_interval, estimates, shared_fraction)
    assert bounds is not None
    if bounds[1] - bounds[0] > intervals.MAX_PGR_INTERVAL_WIDTH:
        return bounds, intervals.WIDE_INTERVAL_REASON
    if shared_fraction > 0.5 and not any(run.get(f"{key}_reliable") for run in runs):
        return bounds, "It is unreliable in every run, and the seeds share their test rows."
    return bounds, None


def _widen_interval(
    center: float,
    seed_interval: Interval | None,
    run_estimates: Sequence[tuple[Any, Interval | None]],
    shared_fraction: float,
) -> Interval | None:
    """Add the test-sampling variance, from each run's (value, interval), to `seed_interval`."""
    run_widths = [np.abs(np.subtract(bounds, value)) for value, bounds in run_estimates if bounds]
    if not run_widths:
        return seed_interval
    row_width = np.median(run_widths, 0)
    seed_width = np.abs(np.subtract(seed_interval or center, center))
    min_width = row_width * math.sqrt(shared_fraction + (1 - shared_fraction) / len(run_estimates))
    below, above = np.maximum(np.sqrt(seed_width**2 + shared_fraction * row_width**2), min_width)
    return [float(center - below), float(center + above)]
