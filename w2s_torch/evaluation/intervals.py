"""The gain and the performance gap recovered (PGR) of one run, with their 95% intervals."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

Z_95 = 1.959964  # the standard normal's 97.5% quantile
MAX_PGR_INTERVAL_WIDTH = 0.5
WIDE_INTERVAL_REASON = f"Its interval is wider than {MAX_PGR_INTERVAL_WIDTH}."
_RESAMPLE_COUNT = 4000
_MIN_TEST_ROWS = 200
_MIN_EXACT_GAP = 0.05
_GAP_TOLERANCE = 1e-12


def compute_gain_and_pgr(weak: float, student: float, ceiling: float | None) -> dict[str, Any]:
    """Compute gain = student − weak and PGR = gain/(ceiling − weak).

    Args:
        weak: The teacher's accuracy.
        student: The student's accuracy.
        ceiling: The ceiling's accuracy, or None.

    Returns:
        The entries `gain`, `pgr` and `reasons`. `pgr` is None unless ceiling > weak.
    """
    pgr, reasons = None, {}
    if ceiling is None:
        reasons["pgr"] = "There is no ceiling."
    elif ceiling - weak <= _GAP_TOLERANCE:
        reasons["pgr"] = (
            f"The ceiling ({ceiling:.3f}) is not above the teacher ({weak:.3f}), "
            "so there is no gap to recover."
        )
    else:
        pgr = (student - weak) / (ceiling - weak)
    return {"gain": student - weak, "pgr": pgr, "reasons": reasons}


def summarize_exact_accuracy(accuracy: Mapping[str, float]) -> dict[str, Any]:
    """Compute the gain and PGR of exact accuracies, which have no interval over test rows.

    Args:
        accuracy: The accuracy of `weak`, `student` and optionally `ceiling`.

    Returns:
        The entries of `compute_gain_and_pgr`. If PGR is defined, `pgr_reliable` is whether the
        ceiling is at least 0.05 above the teacher.
    """
    entries = compute_gain_and_pgr(accuracy["weak"], accuracy["student"], accuracy.get("ceiling"))
    reason = "The accuracies are exact for this seed. Sweep the seed (-m seed=0,1,…) for intervals."
    entries["reasons"] |= {"gain_interval": reason, "pgr_interval": reason}
    if entries["pgr"] is not None:
        entries["pgr_reliable"] = accuracy["ceiling"] - accuracy["weak"] >= _MIN_EXACT_GAP
        if not entries["pgr_reliable"]:
            entries["reasons"]["pgr_reliable"] = "The ceiling is within 5 points of the teacher."
    return entries


def bootstrap_gain_and_pgr(
    weak: np.ndarray, student: np.ndarray, ceiling: np.ndarray | None
) -> dict[str, Any]:
    """Compute the gain and PGR with 95% percentile intervals from a seeded paired bootstrap.

    Rows with equal outcomes are exchangeable, so each resample is a multinomial draw over the
    distinct outcomes, at a cost that does not depend on the row count.

    Args:
        weak: [n] the teacher's accuracy on each test row.
        student: [n] the student's accuracy on the same rows.
        ceiling: [n] the ceiling's accuracy, or None.

    Returns:
        The entries of `compute_gain_and_pgr`, `gain_interval` and `intervals`; and, if PGR is
        defined, `pgr_interval` and `pgr_reliable`.
    """
    ceiling_accuracy = None if ceiling is None else float(ceiling.mean())
    entries = compute_gain_and_pgr(float(weak.mean()), float(student.mean()), ceiling_accuracy)
    differences = np.stack([student - weak, (weak if ceiling is None else ceiling) - weak], 1)
    outcomes, counts = np.unique(differences, axis=0, return_counts=True)
    draws = np.random.default_rng(0).multinomial(len(weak), counts / len(weak), _RESAMPLE_COUNT)
    gains, gaps = (draws @ outcomes / len(weak)).T
    entries["gain_interval"] = _compute_percentile_interval(gains)
    entries["intervals"] = "95% paired bootstrap; test sampling only, not training randomness"
    if entries["pgr"] is None:
        entries["reasons"]["pgr_interval"] = entries["reasons"]["pgr"]
        return entries
    is_defined = gaps > _GAP_TOLERANCE
    low, high = _compute_percentile_interval(gains[is_defined] / gaps[is_defined])
    has_significant_gap = is_defined.mean() >= 0.975
    reason = find_unreliable_pgr_reason([low, high] if has_significant_gap else None, len(weak))
    entries |= {"pgr_interval": [low, high], "pgr_reliable": reason is None}
    if reason:
        entries["reasons"]["pgr_reliable"] = reason
    return entries


def find_unreliable_pgr_reason(interval: list[float] | None, row_count: int) -> str | None:
    """Return why a PGR over `row_count` test rows is unreliable, or None if it is reliable.

    Args:
        interval: Its 95% interval; None if the ceiling is not significantly above the teacher.
        row_count: The number of test rows.
    """
    if interval is None:
        return "The ceiling is within noise of the teacher."
    if row_count < _MIN_TEST_ROWS:
        return f"There are only {row_count} test rows."
    return WIDE_INTERVAL_REASON if interval[1] - interval[0] > MAX_PGR_INTERVAL_WIDTH else None


def solve_fieller_interval(means: np.ndarray, scaled_covariance: np.ndarray) -> list[float] | None:
    """Compute Fieller's interval of a ratio: every ρ for which gain − ρ·gap may be zero.

    Args:
        means: [2] the estimates of the gain and the gap.
        scaled_covariance: [2, 2] their covariance, times the squared critical value.

    Returns:
        [low, high], or None if the gap may be zero, so that the set is unbounded.
    """
    (c, b), (_, a) = np.outer(means, means) - scaled_covariance  # a·ρ² − 2b·ρ + c ≤ 0
    if a <= 0:
        return None
    root = math.sqrt(max(b * b - a * c, 0))
    return [float((b - root) / a), float((b + root) / a)]


def _compute_percentile_interval(values: np.ndarray) -> list[float]:
    return np.quantile(values, [0.025, 0.975]).tolist()
