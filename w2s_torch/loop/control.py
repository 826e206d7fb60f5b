"""A control teacher with the accuracy of a real one, but with random errors.

It is built from true pool and test labels, so its student is not a result of weak supervision. It
measures how much of the unrecovered gap is due to the structure of the real teacher's errors.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from w2s_torch.data.module import Split, W2SData
from w2s_torch.data.task import Task
from w2s_torch.learners import Learner
from w2s_torch.loop.arguments import check_data
from w2s_torch.loop.runner import FitRunner
from w2s_torch.loop.stages import FittedArm, build_teacher
from w2s_torch.utils.errors import InputError, check_count

_NOTE = (
    "This is a control, not a method: its teacher is the true labels, with as many errors as the "
    "real teacher makes, at random rows."
)


def with_random_errors(
    data: W2SData, teacher: FittedArm | Learner | None, seed: int = 0, **trainer: Any
) -> W2SData:
    """Replace the teacher by the true labels, with as many errors at random rows and classes.

    The new hard labels match the teacher's error count on the pool and on the test rows, and have
    the pool's error rate on the clean rows. Abstentions are unchanged.

    Args:
        data: The splits. Every pool and test row must have a true label.
        teacher: The fitted teacher, such as `Result.teacher`; None if `data` holds its outputs.
        seed: The seed of the errors.
        **trainer: Settings of Lightning's `Trainer`, for scoring with `teacher`.

    Returns:
        A copy of `data` that holds the new teacher's outputs.

    Raises:
        InputError: An argument is invalid, there are no test rows, or a true label is missing.
    """
    check_data(data)
    check_count("seed", seed, minimum=0)
    if not data.task.type.has_class_prior:
        raise InputError("The random-errors control does not support a choice task.")
    labels = data.ground_truth
    if not len(data.test) or (labels.pool < 0).any() or (labels.test < 0).any():
        raise InputError("The random-errors control needs test rows, and every row's true label.")
    real_teacher = build_teacher(data, teacher, FitRunner(data.task, trainer))
    generator = torch.Generator().manual_seed(seed)

    def measure_errors(split: Split, expected: Tensor) -> tuple[Tensor, Tensor]:
        predictions = real_teacher.predict(split).to(expected.device)
        is_wrong = (predictions.class_indices != expected)[predictions.is_labeled]
        return is_wrong.double().mean(0), predictions.is_labeled

    def corrupt_split(split: Split, expected: Tensor, rate: Tensor, is_labeled: Tensor) -> Split:
        probabilities = torch.full((len(split), len(data.task.classes)), torch.nan)
        probabilities[is_labeled] = _corrupt_labels(
            data.task, expected[is_labeled], rate, generator
        )
        return replace(split, weak=None, teacher_probabilities=probabilities, source_outputs=None)

    pool_error_rate, is_pool_labeled = measure_errors(data.pool, labels.pool)
    all_clean_rows = torch.ones(len(data.clean), dtype=torch.bool)
    return replace(
        data,
        clean=corrupt_split(data.clean, data.clean_labels, pool_error_rate, all_clean_rows),
        pool=corrupt_split(data.pool, labels.pool, pool_error_rate, is_pool_labeled),
        test=corrupt_split(data.test, labels.test, *measure_errors(data.test, labels.test)),
        exact_evaluator=None,
        source_names=(),
        notes=(*data.notes, _NOTE),
    )


def _corrupt_labels(task: Task, labels: Tensor, rate: Tensor, generator: torch.Generator) -> Tensor:
    """Return [n, classes] 0/1 probabilities of `labels`, with the fraction `rate` made wrong."""
    ranks = torch.rand(labels.shape, generator=generator).argsort(0)
    is_wrong = ranks < (rate * len(labels)).round()
    if task.multilabel:
        return (labels.bool() ^ is_wrong).float()
    class_count = len(task.classes)
    offsets = torch.randint(1, class_count, labels.shape, generator=generator)
    return torch.eye(class_count)[(labels + is_wrong * offsets) % class_count]
