"""The metrics of a choice task, which do not depend on the order of a row's choices."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from w2s_torch.evaluation.auc import compute_auc_entries
from w2s_torch.evaluation.intervals import Z_95


def replace_class_metrics(
    entries: Mapping[str, Any],
    labels: np.ndarray,
    counts: np.ndarray,
    scores: Mapping[str, np.ndarray],
) -> dict[str, Any]:
    """Replace the metrics that would treat the index of a choice as a class.

    Args:
        entries: The result of `metrics.compute_metrics`.
        labels: [n] the indices of the correct choices.
        counts: [n] the number of choices of each row.
        scores: Each arm's [n, k] scores.

    Returns:
        `entries`, with the accuracy as `balanced_accuracy`, and `auc` if every row has two choices.
    """
    entries = {**entries, "balanced_accuracy": dict(entries["accuracy"])}
    if (counts == 2).all():
        binary_labels = to_binary_scores(labels, scores["student"])[0]
        differences = {arm: to_binary_scores(labels, values)[1] for arm, values in scores.items()}
        entries |= compute_auc_entries(
            binary_labels, differences, entries["reasons"], is_mirrored=True
        )
    return entries


def to_binary_scores(labels: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pose each pair in both orders, as the binary question of whether its second choice is right.

    Args:
        labels: [n] the indices of the correct choices.
        scores: [n, k] scores, of which the first two columns are read.

    Returns:
        The [2n] binary labels, and the [2n] score differences.
    """
    differences = scores[:, 1] - scores[:, 0]
    return np.concatenate([labels, 1 - labels]), np.concatenate([differences, -differences])


def is_at_chance(accuracy: float | None, counts: np.ndarray) -> bool | None:
    """Test whether `accuracy` fails to exceed that of uniform guesses at the 95% level.

    Args:
        accuracy: The accuracy on n rows, or None.
        counts: [n] the number of choices of each row.

    Returns:
        Whether accuracy ≤ mean(p) + 1.96·√(Σ p·(1 − p))/n for p = 1/counts; None without one.
    """
    if accuracy is None:
        return None
    levels = 1 / counts
    margin = Z_95 * math.sqrt((levels * (1 - levels)).sum()) / len(counts)
    return bool(accuracy <= levels.mean() + margin)
