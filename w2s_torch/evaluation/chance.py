"""Comparisons with chance: the accuracy of predictions that are independent of the true labels."""

import math
from collections.abc import MutableMapping
from typing import Any

import numpy as np

from w2s_torch.evaluation.intervals import Z_95
from w2s_torch.evaluation.summary import RunSummary

AT_CHANCE_REASON = "The student is not measurably better than chance."
_PERMUTATION_COUNT = 999
_MAX_PERMUTED_VALUES = 20_000
_EXACT_RELATIVE_MARGIN = 0.02


def compute_chance_accuracy(labels: np.ndarray, predicted: np.ndarray) -> float:
    """Compute the mean accuracy over all permutations of the rows of `predicted`.

    This is Σ_c P(label = c)·P(predicted = c), averaged over the columns.

    Args:
        labels: True class indices [rows], or 0/1 values [rows, labels].
        predicted: Predictions of the same shape.

    Returns:
        The accuracy, in [0, 1].
    """
    accuracies = [
        np.bincount(actual, minlength=expected.max() + 1)[expected].mean() / len(expected)
        for expected, actual in zip(_get_columns(labels), _get_columns(predicted), strict=True)
    ]
    return float(np.mean(accuracies))


def compute_below_chance_p_value(labels: np.ndarray, predicted: np.ndarray) -> float:
    """Run a seeded one-sided permutation test of whether the accuracy is below chance.

    Args:
        labels: True class indices [rows], or 0/1 values [rows, labels].
        predicted: Predictions of the same shape.

    Returns:
        The fraction of row permutations, the identity included, with at most as many matches; or 1
        if the accuracy is at least `compute_chance_accuracy`. Large inputs are subsampled.
    """
    if (labels == predicted).mean() >= compute_chance_accuracy(labels, predicted):
        return 1.0
    generator = np.random.default_rng(0)
    sample = generator.permutation(len(labels))[: max(_MAX_PERMUTED_VALUES // labels[0].size, 200)]
    labels, predicted = labels[sample], predicted[sample]
    observed = np.count_nonzero(labels == predicted)
    count = sum(
        np.count_nonzero(labels == generator.permutation(predicted)) <= observed
        for _ in range(_PERMUTATION_COUNT)
    )
    return float((count + 1) / (_PERMUTATION_COUNT + 1))


def is_at_chance(labels: np.ndarray, predicted: np.ndarray) -> bool | None:
    """Test whether the balanced accuracy fails to exceed chance at the 95% level.

    Under independence the recall r of a class with n rows has the mean q, the fraction of all
    rows predicted as that class. The test is Σ(r − q) ≤ 1.96·√(Σ max(r(1 − r), q(1 − q))/n),
    over the classes that occur. A constant prediction has r = q for any class imbalance.

    Args:
        labels: True class indices [rows], or 0/1 values [rows, labels].
        predicted: Predictions of the same shape.

    Returns:
        The test's outcome, or None if `labels` has a single class, for which chance is undefined.
    """
    terms = []
    for expected, actual in zip(_get_columns(labels), _get_columns(predicted), strict=True):
        classes, row_counts = np.unique(expected, return_counts=True)
        if len(classes) > 1:
            recall = np.bincount(expected, expected == actual)[classes] / row_counts
            predicted_counts = np.bincount(actual[actual >= 0], minlength=classes[-1] + 1)
            rate = predicted_counts[classes] / len(actual)
            variance = np.maximum(recall * (1 - recall), rate * (1 - rate)) / row_counts
            terms.append([(recall - rate).sum(), variance.sum()])
    if not terms:
        return None
    excess, total_variance = np.sum(terms, axis=0)
    return bool(excess <= Z_95 * math.sqrt(total_variance))


def estimate_at_chance(summary: RunSummary) -> bool | None:
    """Approximate `is_at_chance` for a student from a `result.json` alone.

    The balanced accuracy is compared with 1/classes (1/2 for labels), plus a binomial 95% margin
    for the scored rows, or plus 2% of that level if the accuracy is exact.

    Args:
        summary: The run.

    Returns:
        Whether the student is at chance, or None if it was not scored.
    """
    if (accuracy := summary.accuracy["student"]) is None:
        return None
    level = 1 / (2 if summary.task.kind == "multilabel" else len(summary.task.classes))
    if summary.exact:
        return accuracy <= level * (1 + _EXACT_RELATIVE_MARGIN)
    if not summary.sizes.scored or not summary.balanced_accuracy:
        return None
    margin = Z_95 * math.sqrt(level * (1 - level) / summary.sizes.scored)
    return summary.balanced_accuracy["student"] <= level + margin


def mark_at_chance(result: MutableMapping[str, Any], at_chance: bool | None) -> None:
    """Set `student_at_chance` in a run's or a setting's `result`; if true, PGR is unreliable."""
    if at_chance is not None:
        result["student_at_chance"] = at_chance
    if at_chance and result["pgr"] is not None:
        result["pgr_reliable"] = False
        result["reasons"] = result["reasons"] | {"pgr_reliable": AT_CHANCE_REASON}


def _get_columns(values: np.ndarray) -> np.ndarray:
    return values.reshape(len(values), -1).T
