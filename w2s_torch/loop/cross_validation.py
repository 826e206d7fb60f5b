"""Accuracy by cross-validation over the clean rows, for data with few labels and no test split."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from w2s_torch.data.module import W2SData
from w2s_torch.evaluation import metrics, proportions
from w2s_torch.evaluation.predictions import Predictions
from w2s_torch.evaluation.summary import Interval
from w2s_torch.learners import Learner
from w2s_torch.loop import arguments
from w2s_torch.loop.method import Method
from w2s_torch.loop.methods.auto.method import Auto
from w2s_torch.loop.methods.sampling import make_permutation
from w2s_torch.loop.runner import FitRunner
from w2s_torch.loop.several_teachers import fit_teachers
from w2s_torch.loop.stages import build_runner, fit_student, fit_teacher, generate_pseudolabels
from w2s_torch.reporting.formatting import format_cross_validation
from w2s_torch.utils.errors import InputError, check_count
from w2s_torch.utils.progress import track_progress

# The folds share training rows, so their errors are correlated. With a factor of 1, the accuracy's
# interval covers 90% of the trials of a fitted teacher in benchmarks/cross_validation.py.
_VARIANCE_FACTOR = 1.5


@dataclass(frozen=True, repr=False)
class CrossValidatedEstimate:
    """Out-of-fold metrics on the clean rows, with 95% intervals. Its `repr` is a summary.

    The teacher's accuracy and the gain cover the rows on which it does not abstain, and are None if
    there are none. The student's accuracy covers all rows.

    Attributes:
        accuracy: The accuracy of `weak` and of `student`.
        accuracy_interval: The interval of each accuracy.
        gain: The student's accuracy minus the teacher's, on the same rows.
        gain_interval: The paired interval of `gain`.
        row_count: The number of clean rows.
        compared_row_count: The number of them that the teacher labels.
        folds: The number of folds.
        notes: Messages to read with the estimate.
    """

    accuracy: dict[str, float | None]
    accuracy_interval: dict[str, Interval | None]
    gain: float | None
    gain_interval: Interval | None
    row_count: int
    compared_row_count: int
    folds: int
    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return "\n".join([format_cross_validation(asdict(self)), *self.notes])


def cross_validate_student(
    data: W2SData,
    weak: Any = None,
    strong: Learner | Auto | None = None,
    *,
    method: Method | None = None,
    pseudolabels: str | None = None,
    folds: int = 5,
    runner: FitRunner | None = None,
    **trainer: Any,
) -> CrossValidatedEstimate:
    """Estimate the accuracy of the teacher and the student that all the clean rows would give.

    Each fold of the clean rows is predicted by a teacher, pseudolabels and a student that were all
    computed without it. Every clean label thus scores once and trains in the other folds. The
    estimate is slightly low if the accuracy still rises with the number of clean rows.

    Args:
        data: The splits, usually with `n_test=0`. The pool and test labels are not used.
        weak: One teacher or several, as in `weak_to_strong`.
        strong: As in `weak_to_strong`. Default: `Auto(use_clean="train")` if there is no method.
        method: As in `weak_to_strong`.
        pseudolabels: As in `weak_to_strong`.
        folds: The number of folds, each of which costs one teacher and one student.
        runner: The execution settings, in place of `trainer`.
        **trainer: Settings of Lightning's `Trainer`, for one process.

    Returns:
        The estimate. It holds no model: fit that with `weak_to_strong` and the same learners.

    Raises:
        InputError: An argument is invalid, or there are fewer clean rows or groups than `folds`.

    Examples:
        >>> x = [[i % 2 + i / 200] for i in range(100)]
        >>> data = W2SData.from_arrays(weak=x, strong=x, label=[0, 1] * 50, n=30, n_test=0)
        >>> cross_validate_student(data, folds=2).accuracy
        {'weak': 1.0, 'student': 1.0}
    """
    arguments.check_data(data)
    check_count("folds", folds, minimum=2)
    if strong is None and method is None:
        strong = Auto(use_clean="train")
    has_several_teachers = isinstance(weak, list | tuple | Mapping)
    teachers = (
        list(arguments.resolve_teachers(data, weak).values())
        if has_several_teachers
        else [arguments.resolve_teacher(data, weak)]
    )
    learner, resolved_method = arguments.resolve_student(
        strong, method, data.pool.strong, data.exact_evaluator is not None
    )
    learners = [item for item in teachers if item is not None]
    runner = build_runner(
        data.task, runner, trainer, [*learners, *resolved_method.get_learners(learner)]
    )
    fold_indices, labels = _assign_folds(data, folds), data.clean_labels
    predicted = {arm: torch.empty_like(labels, dtype=torch.long) for arm in ("weak", "student")}
    for fold in track_progress(range(folds), "Folds"):
        is_held_out = fold_indices == fold
        fold_data = replace(
            data,
            clean=data.clean.select(~is_held_out),
            clean_labels=labels[~is_held_out],
            test=data.clean.select(is_held_out),
            ground_truth=replace(data.ground_truth, test=labels[is_held_out]),
        )
        if has_several_teachers:
            fold_data, teacher = fit_teachers(fold_data, weak, runner=runner).data, None
        else:
            teacher = fit_teacher(fold_data, weak, runner=runner)
        inputs = generate_pseudolabels(fold_data, teacher, pseudolabels, runner=runner)
        student = fit_student(inputs, strong, method=method, runner=runner).learner
        predicted["weak"][is_held_out] = inputs.teacher.predict(fold_data.test).class_indices.cpu()
        scores = runner.compute_scores(student, fold_data.test.strong).cpu()
        predicted["student"][is_held_out] = Predictions.from_scores(student, scores).class_indices
    return _summarize(data, predicted, folds)


def _assign_folds(data: W2SData, folds: int) -> Tensor:
    """Return the [n] fold of each clean row. It is independent of the labels, and keeps groups."""
    groups = data.groups
    keys = np.arange(len(data.clean)) if groups is None else groups[data.clean.index]
    distinct_keys, inverse = np.unique(keys, return_inverse=True)
    if len(distinct_keys) < folds:
        unit = "clean rows" if groups is None else "groups of clean rows"
        raise InputError(
            f"folds={folds} exceeds the {len(distinct_keys)} {unit}. Reduce folds, or increase n."
        )
    return make_permutation(len(distinct_keys))[inverse] % folds


def _summarize(data: W2SData, predicted: dict[str, Tensor], folds: int) -> CrossValidatedEstimate:
    labels = data.clean_labels
    weak, student = (
        (predicted[arm] == labels).reshape(len(labels), -1).double().mean(1).numpy()
        for arm in ("weak", "student")
    )
    is_compared = metrics.find_labeled_rows(predicted["weak"].numpy())
    row_accuracy = {"weak": weak[is_compared], "student": student}
    differences = (student - weak)[is_compared]
    unused_count = sum(
        int(metrics.find_labeled_rows(values.numpy()).sum())
        for values in (data.ground_truth.pool, data.ground_truth.test)
        if len(values)
    )
    note = (
        f"{unused_count:,} labeled pool and test rows are not used. To use every label, set "
        f"n={len(labels) + unused_count} and n_test=0."
    )
    is_partly_labeled = bool((data.ground_truth.pool < 0).any())
    return CrossValidatedEstimate(
        accuracy={arm: float(v.mean()) if len(v) else None for arm, v in row_accuracy.items()},
        accuracy_interval={
            arm: proportions.compute_accuracy_interval(values, _VARIANCE_FACTOR)
            if len(values)
            else None
            for arm, values in row_accuracy.items()
        },
        gain=float(differences.mean()) if len(differences) else None,
        gain_interval=(
            proportions.compute_difference_interval(differences) if len(differences) else None
        ),
        row_count=len(labels),
        compared_row_count=len(differences),
        folds=folds,
        notes=(note,) if unused_count and is_partly_labeled else (),
    )
