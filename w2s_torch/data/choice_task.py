"""The task of selecting one of a row's choices, and the conversion of its labels to targets."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from w2s_torch.data.choice_layout import ChoiceLayout
from w2s_torch.data.rows import as_array
from w2s_torch.data.targets import Targets
from w2s_torch.data.task import Task, parse_targets
from w2s_torch.data.task_type import TaskType
from w2s_torch.utils.errors import InputError


@dataclass(frozen=True)
class ChoiceTask(Task):
    """A task whose inputs are `Choices`. Its `classes` are the indices 0, …, k − 1 of the choices.

    Scores, probabilities and targets have a column for each choice. New rows may have more than k.

    Examples:
        >>> task = ChoiceTask(range(4))
        >>> task.type, task.outputs
        (TaskType.CHOICE, 1)
    """

    stored_name = "ChoiceTask"

    @property
    def type(self) -> TaskType:
        """`TaskType.CHOICE`."""
        return TaskType.CHOICE

    @property
    def outputs(self) -> int:
        """The number of outputs of the model, which scores one choice at a time."""
        return 1

    def decode_labels(self, class_indices: Tensor) -> Tensor:
        """Return `class_indices`, since a label is the index of a choice."""
        return class_indices


def parse_choice_targets(
    y: Any, layout: ChoiceLayout, weights: Any = None, logits: bool = False
) -> tuple[ChoiceTask, Targets]:
    """Convert the arguments of `Learner.fit` for `Choices`.

    Args:
        y: [n] indices of the correct choices; or a probability or logit for each choice, as [n, k]
            or as a list for each row.
        layout: The number of choices of each row.
        weights: [n] non-negative row weights, or None.
        logits: `y` contains logits.

    Returns:
        The task and the [n, k] targets.

    Raises:
        InputError: An argument is invalid, or `y` does not match a row's choices.
    """
    if layout.counts.min() < 2:
        raise InputError(f"Row {int(layout.counts.argmin())} of x has one choice. Remove it.")
    if not hasattr(y, "__len__") or len(y) != len(layout):
        raise InputError(f"y must have an entry for each of the {len(layout)} rows of x.")
    task = ChoiceTask(tuple(range(layout.width)))
    if np.ndim(next(iter(y))):
        y = pad_choice_values(y, layout, "y", logits)
    elif logits or (indices := as_array("y", y)).dtype.kind not in "iu":
        raise InputError("y must hold the index of each row's correct choice, or a list for each.")
    elif (is_invalid := (indices < 0) | (indices >= layout.counts.numpy())).any():
        row = int(is_invalid.argmax())
        raise InputError(
            f"y has {indices[row]} in row {row}, whose choices are 0 to {layout.counts[row] - 1}."
        )
    else:
        y = np.eye(layout.width)[indices]
    targets = parse_targets(y, weights, multilabel=False, logits=logits)[1]
    y = torch.from_numpy(y)
    if logits:
        parsed = Targets.from_logits(y.masked_fill(~layout.mask, -torch.inf), task.type)
    else:
        parsed = task.make_soft_targets(y.clamp(min=0) / y.clamp(min=0).sum(1, keepdim=True))
    return task, replace(parsed, weights=targets.weights)


def pad_choice_values(
    values: Any, layout: ChoiceLayout, name: str, ignores_padding: bool = False
) -> np.ndarray:
    """Convert a number for each choice to a matrix.

    Args:
        values: For each row, a list with a number for each choice, which may be padded with 0 or
            NaN; or None.
        layout: The number of choices of each row.
        name: The name of `values` in error messages.
        ignores_padding: The padding may be any number.

    Returns:
        [n, k] float64 values, with 0 for padding and NaN for the choices of a None row.

    Raises:
        InputError: A row does not have a number for each of its choices.
    """
    matrix = np.zeros(layout.mask.shape)
    for row, (cell, count) in enumerate(zip(values, layout.counts.tolist(), strict=True)):
        try:
            numbers = as_array(name, [None] * count if cell is None else cell).astype(float)
        except TypeError, ValueError:
            numbers = np.zeros(0)
        is_valid = numbers.ndim == 1 and len(numbers) >= count
        if not is_valid or (not ignores_padding and np.nan_to_num(numbers[count:]).any()):
            raise InputError(
                f"{name} has {cell!r:.60} in row {row}, which has {count} choices. "
                "Give one number for each choice."
            )
        matrix[row, :count] = numbers[:count]
    return matrix
