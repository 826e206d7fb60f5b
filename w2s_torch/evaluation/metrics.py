"""Test metrics of each arm, and the overlap of the student's and the teacher's errors."""

from collections.abc import Mapping
from typing import Any

import numpy as np
lazy from sklearn.metrics import accuracy_score, recall_score

from w2s_torch.evaluation import auc, intervals


def compute_metrics(
    labels: np.ndarray,
    predictions: Mapping[str, np.ndarray],
    binary_scores: Mapping[str, np.ndarray],
) -> dict[str, Any]:
    """Compute the metrics of several arms on the same rows.

    Args:
        labels: [n] true class indices, or [n, k] label indicators.
        predictions: Each arm's predictions, of the same shape. It must include `student`.
        binary_scores: For a binary task, each arm's [n] scores; otherwise empty.

    Returns:
        Entries of `RunSummary`. The gain, PGR and `errors` require a `weak` arm.
    """
    entries: dict[str, Any] = {
        "accuracy": {
            arm: float(accuracy_score(labels.ravel(), predicted.ravel()))
            for arm, predicted in predictions.items()
        },
        "balanced_accuracy": {
            arm: _compute_balanced_accuracy(labels, predicted)
            for arm, predicted in predictions.items()
        },
        "reasons": {},
    }
    is_correct = {
        arm: (predicted == labels).reshape(len(labels), -1)
        for arm, predicted in predictions.items()
    }
    if labels.ndim == 2:
        entries["exact_match"] = {
            arm: float(accuracy_score(labels, predicted)) for arm, predicted in predictions.items()
        }
        entries["label_accuracy"] = {arm: mask.mean(0).tolist() for arm, mask in is_correct.items()}
    if "weak" in predictions:
        row_accuracy = {arm: mask.mean(1) for arm, mask in is_correct.items()}
        entries |= intervals.bootstrap_gain_and_pgr(
            row_accuracy["weak"], row_accuracy["student"], row_accuracy.get("ceiling")
        )
        entries["errors"] = _count_errors(labels, predictions["weak"], predictions["student"])
    if binary_scores and len(np.unique(labels)) == 2:
        entries |= auc.compute_auc_entries(labels, binary_scores, entries["reasons"])
    elif binary_scores:
        entries["auc"], entries["reasons"]["auc"] = None, "The test rows are all of one class."
    return entries


def find_labeled_rows(labels: np.ndarray) -> np.ndarray:
    """Return the [n] mask of the rows of `labels`, [n] or [n, k], that contain no −1."""
    return labels >= 0 if labels.ndim == 1 else (labels >= 0).all(1)


def find_scored_rows(labels: np.ndarray, teacher: np.ndarray | None) -> np.ndarray:
    """Select the rows on which the arms are compared.

    Args:
        labels: [n] or [n, k] true labels; −1 where unlabeled.
        teacher: The teacher's predictions, of the same shape; −1 for an abstention.

    Returns:
        The [n] mask of the labeled rows on which the teacher does not abstain. If there is no
        such row, or `teacher` is None, the mask of all labeled rows.
    """
    is_labeled = find_labeled_rows(labels)
    is_scored = is_labeled if teacher is None else is_labeled & find_labeled_rows(teacher)
    return is_scored if is_scored.any() else is_labeled


def compute_agreement(reference: np.ndarray, predicted: np.ndarray) -> float | None:
    """Compute the fraction of equal values, over the labeled rows of `reference`.

    Args:
        reference: [n] class indices, or [n, k] label indicators; −1 where unlabeled.
        predicted: Predictions of the same shape.

    Returns:
        The fraction, or None if `reference` has no labeled row.
    """
    rows = find_labeled_rows(reference)
    if not rows.any():
        return None
    return float(accuracy_score(reference[rows].ravel(), predicted[rows].ravel()))


def count_predicted_classes(predicted: np.ndarray) -> int:
    """Count the distinct classes in `predicted` [n], or the non-constant labels in [n, k]."""
    if predicted.ndim == 1:
        return len(np.unique(predicted))
    return int((predicted != predicted[:1]).any(0).sum())


def _compute_balanced_accuracy(labels: np.ndarray, predicted: np.ndarray) -> float:
    """Return the mean recall of the classes that occur in `labels`, averaged over the columns."""
    columns = (values.reshape(len(labels), -1).T for values in (labels, predicted))
    recalls = [
        recall_score(expected, actual, labels=np.unique(expected), average="macro")
        for expected, actual in zip(*columns, strict=True)
    ]
    return float(np.mean(recalls))


def _count_errors(labels: np.ndarray, weak: np.ndarray, student: np.ndarray) -> dict[str, int]:
    """Return the fields of `summary.ErrorCounts`."""
    is_weak_wrong, is_student_wrong = weak != labels, student != labels
    return {
        "copied": int((is_weak_wrong & is_student_wrong).sum()),
        "fixed": int((is_weak_wrong & ~is_student_wrong).sum()),
        "added": int((~is_weak_wrong & is_student_wrong).sum()),
        "copied_exactly": int((is_weak_wrong & (student == weak)).sum()),
    }
