"""The objective that a sweeper minimizes. It never reads a test row."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from w2s_torch.data.module import W2SData
from w2s_torch.evaluation.predictions import Predictions
from w2s_torch.evaluation.summary import RunSummary
from w2s_torch.solvers import CrossEntropy
from w2s_torch.utils.errors import InputError, check_number


def hold_out_pool_rows(data: W2SData, fraction: float = 0.1, seed: int = 0) -> W2SData:
    """Move random pool rows to a `validation` split that has no true labels.

    No arm is fitted on them, and the run's objective is the student's loss on their pseudolabels.

    Args:
        data: Splits without a validation split.
        fraction: The fraction of the pool to hold out, rounded up to a whole row or group.
        seed: Seeds the selection.

    Returns:
        A copy of `data` with a smaller pool.

    Raises:
        InputError: `data` has a validation split, or `fraction` leaves one part without rows.

    Examples:
        >>> x = [[i % 2 + i / 200] for i in range(100)]
        >>> data = W2SData.from_arrays(weak=x, strong=x, label=[0, 1] * 50, n=25)
        >>> held_out = hold_out_pool_rows(data, 0.2)
        >>> len(data.pool), len(held_out.pool), len(held_out.validation)
        (50, 40, 10)
    """
    check_number("pool_holdout", fraction)
    if data.validation is not None:
        raise InputError(
            f"pool_holdout={fraction} has no effect: the objective is the error on the validation "
            "split. Remove pool_holdout or n_validation."
        )
    row_count = len(data.pool)
    is_held_out = torch.zeros(row_count, dtype=torch.bool)
    if 0 < fraction < 1:
        groups = np.arange(row_count) if data.groups is None else data.groups[data.pool.index]
        ranks = np.random.default_rng(seed).permutation(groups.max() + 1)[groups]
        is_held_out = torch.from_numpy(ranks <= np.sort(ranks)[math.ceil(fraction * row_count) - 1])
    if is_held_out.all() or not is_held_out.any():
        raise InputError(
            f"pool_holdout={fraction} must be a fraction between 0 and 1 that leaves some of the "
            f"{row_count:,} pool rows for training."
        )
    return replace(
        data,
        pool=data.pool.select(~is_held_out),
        validation=data.pool.select(is_held_out),
        ground_truth=replace(data.ground_truth, pool=data.ground_truth.pool[~is_held_out]),
    )


def add_objective(
    summary: RunSummary, data: W2SData, predict: Callable[[str, str], Predictions]
) -> None:
    """Set `objective` and the row counts behind it, if `data` has a validation split.

    With true labels it is the student's error rate. Without them it is the student's mean
    cross-entropy against the teacher's probabilities, on the rows that the teacher labels.

    Args:
        summary: The run's summary, which is modified.
        data: The splits.
        predict: Returns the predictions for a split's name and an arm's name.
    """
    if data.validation is None:
        return
    student, labels = predict("validation", "student"), data.ground_truth.validation
    if labels is not None:
        summary.objective_name = "validation_error"
        summary.objective = float((student.class_indices != labels).double().mean())
        summary.sizes.n_validation = len(labels)
        summary.sizes.labels_used = len(data.clean) + len(labels)
        return
    teacher = predict("validation", "weak")
    summary.objective_name, summary.sizes.held_out = "pseudolabel_loss", len(data.validation)
    if not (is_labeled := teacher.is_labeled).any():
        summary["objective"] = None
        summary.reasons["objective"] = "The teacher abstains on every held-out pool row."
        return
    logits = data.task.to_logits(student.probabilities[is_labeled])
    losses = CrossEntropy()(
        logits, teacher.select(is_labeled).to_targets("soft").to(logits.device, logits.dtype)
    )
    summary.objective = float(losses.double().mean())
