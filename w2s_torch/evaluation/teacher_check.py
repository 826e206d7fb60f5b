"""Validation of a user's own teacher against the clean rows, before any student is fitted."""

import numpy as np
from torch import Tensor
lazy from scipy.optimize import linear_sum_assignment
lazy from scipy.stats import binomtest

from w2s_torch.data.task_type import TaskType
from w2s_torch.evaluation import chance
from w2s_torch.evaluation.predictions import Predictions
from w2s_torch.utils.errors import WARNING_PREFIX, InputError

_SIGNIFICANCE_LEVEL = 0.01
_MAX_LISTED_CLASSES = 12
_MAX_MATCHED_CLASSES = 2000


def check_teacher_outputs(predictions: Predictions, clean_labels: Tensor) -> tuple[str, ...]:
    """Compare user-supplied teacher outputs with the true labels of the clean rows.

    Args:
        predictions: The teacher's outputs for the n clean rows.
        clean_labels: [n] class indices, or [n, k] label indicators.

    Returns:
        A note if the teacher is significantly more accurate with its classes reordered.

    Raises:
        InputError: The teacher is below chance, by a permutation test at the 1% level.
    """
    task, rows = predictions.task, predictions.is_labeled.cpu()
    labels, predicted = clean_labels[rows].numpy(), predictions.class_indices[rows].cpu().numpy()
    if not len(labels):
        return ()
    classes = task.classes
    listed = ", ".join(map(repr, classes[:_MAX_LISTED_CLASSES]))
    listed += ", …" * (len(classes) > _MAX_LISTED_CLASSES)
    hint = f"Check the column order: the columns of weak_probs are read as [{listed}]"
    if task.type is TaskType.BINARY:
        hint += f", and a single column as the probability of {classes[1]!r}"
    hint += ". Set classes to the teacher's order. For weak_label, check its values."
    if (p_value := chance.compute_below_chance_p_value(labels, predicted)) <= _SIGNIFICANCE_LEVEL:
        raise InputError(
            f"The teacher is below chance on {len(labels):,} clean rows: its accuracy is "
            f"{(labels == predicted).mean():.3f}, and chance is "
            f"{chance.compute_chance_accuracy(labels, predicted):.3f} (p ≤ {p_value:.3f}). {hint}"
        )
    if task.type is not TaskType.MULTICLASS or len(classes) > _MAX_MATCHED_CLASSES:
        return ()
    if (reordered := _score_best_class_order(labels, predicted, len(classes))) is None:
        return ()
    return (
        f"{WARNING_PREFIX}The teacher's accuracy on the clean rows is "
        f"{(labels == predicted).mean():.3f}, and {reordered:.3f} with its classes reordered. "
        f"{hint}",
    )


def _score_best_class_order(
    labels: np.ndarray, predicted: np.ndarray, class_count: int
) -> float | None:
    """Return the accuracy under the best class permutation, or None if it gains no more than noise.

    The permutation is chosen on half of the rows, and a sign test checks it on the other half.
    """
    training, held_out = np.array_split(np.random.default_rng(0).permutation(len(labels)), 2)
    confusion = 0.5 * np.eye(class_count)  # equal counts keep the given order
    np.add.at(confusion, (predicted[training], labels[training]), 1)
    is_correct = linear_sum_assignment(confusion, maximize=True)[1][predicted] == labels
    changed = held_out[(is_correct != (predicted == labels))[held_out]]
    if not len(changed):
        return None
    test = binomtest(int(is_correct[changed].sum()), len(changed), alternative="greater")
    return float(is_correct.mean()) if test.pvalue <= _SIGNIFICANCE_LEVEL else None
