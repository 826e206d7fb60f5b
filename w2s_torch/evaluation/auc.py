"""The area under the ROC curve (AUROC), and the performance gap recovered (PGR) in it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
lazy from scipy.stats import rankdata
lazy from sklearn.metrics import roc_auc_score

from w2s_torch.evaluation import intervals

_ARMS = ("weak", "student", "ceiling")


def compute_auc_entries(
    labels: np.ndarray,
    scores: Mapping[str, np.ndarray],
    reasons: Mapping[str, str],
    *,
    is_mirrored: bool = False,
) -> dict[str, Any]:
    """Compute each arm's AUROC, and (student − weak)/(ceiling − weak) with a 95% interval.

    The interval is Fieller's, from the paired covariance of DeLong, DeLong and Clarke-Pearson
    (1988). It is None if the ceiling's AUROC may equal the teacher's.

    Args:
        labels: [n] true labels, with both 0 and 1 present.
        scores: Each arm's [n] scores.
        reasons: The summary's reasons so far.
        is_mirrored: The values are n/2 pairs of choices, each posed in both orders. The two
            classes then have the same placements, which doubles the variance.

    Returns:
        The entries `auc` and `reasons` of `RunSummary`. With a teacher and a ceiling, also
        `auc_pgr`; and, if it is defined, `auc_pgr_interval` and `auc_pgr_reliable`.
    """
    entries = {}
    if set(_ARMS) <= scores.keys():
        entries = _compute_pgr(labels, scores, copy_count=2 if is_mirrored else 1)
    return entries | {
        "auc": {arm: float(roc_auc_score(labels, values)) for arm, values in scores.items()},
        "reasons": {**reasons, **entries.get("reasons", {})},
    }


def _compute_pgr(
    labels: np.ndarray, scores: Mapping[str, np.ndarray], copy_count: int
) -> dict[str, Any]:
    is_positive = labels == 1
    all_scores = np.stack([scores[arm] for arm in _ARMS])
    placements = [_compute_placements(all_scores, rows) for rows in (is_positive, ~is_positive)]
    weak, student, ceiling = placements[0].mean(1).tolist()
    entries = intervals.compute_gain_and_pgr(weak, student, ceiling)
    if entries["pgr"] is None:
        return {"auc_pgr": None, "reasons": {"auc_pgr": entries["reasons"]["pgr"]}}
    interval = None
    if min(values.shape[1] for values in placements) > 1:
        covariance = np.sum(
            [np.cov(values[1:] - values[0]) / values.shape[1] for values in placements], 0
        )
        differences = np.array([student - weak, ceiling - weak])
        interval = intervals.solve_fieller_interval(
            differences, intervals.Z_95**2 * copy_count * covariance
        )
    reason = intervals.find_unreliable_pgr_reason(interval, len(labels) // copy_count)
    return {
        "auc_pgr": entries["pgr"],
        "auc_pgr_interval": interval,
        "auc_pgr_reliable": reason is None,
        "reasons": {"auc_pgr_reliable": reason} if reason else {},
    }


def _compute_placements(scores: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return the fraction of the other rows that score below each of `rows`. A tie counts ½."""
    lower_counts = rankdata(scores, axis=1)[:, rows] - rankdata(scores[:, rows], axis=1)
    return lower_counts / np.count_nonzero(~rows)
