"""The targets, row weights and score offsets of a fit."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from w2s_torch.data.choice_layout import ChoiceLayout
from w2s_torch.data.task_type import TaskType
from w2s_torch.utils.errors import InputError, check_type


@dataclass(frozen=True)
class Targets:
    """Hard or soft labels of n rows, for k outputs. A binary task has one output.

    Attributes:
        values: [n, k] probabilities; 0 or 1 for hard labels.
        task_type: The interpretation of the columns. By default they are independent labels.
        logits: [n, k] real values for least squares to fit, in place of 2·values − 1.
        weights: [n] row weights, as scikit-learn's `sample_weight`.
        offset: [n, k] fixed scores that are added to the design's scores.
        choices: Set by `flatten_choices`: the rows are the choices of these questions.
    """

    values: Tensor
    task_type: TaskType = TaskType.MULTILABEL
    logits: Tensor | None = None
    weights: Tensor | None = None
    offset: Tensor | None = None
    choices: ChoiceLayout | None = None

    def __post_init__(self) -> None:
        check_type("task_type", self.task_type, TaskType, "a TaskType")
        check_type("values", self.values, Tensor, "a tensor")
        for name in ("logits", "weights", "offset"):
            check_type(name, getattr(self, name), Tensor | None, "a tensor")

    @classmethod
    def from_logits(cls, logits: Tensor, task_type: TaskType = TaskType.MULTILABEL) -> Targets:
        """Create targets whose values are the softmax or sigmoid of `logits`.

        Args:
            logits: [n, k] logits, which least squares fits directly.
            task_type: Selects the softmax or the sigmoid.

        Returns:
            Targets with both `values` and `logits`.

        Raises:
            InputError: `logits` is not a tensor.
        """
        check_type("logits", logits, Tensor, "a tensor")
        return cls(task_type.to_probabilities(logits), task_type, logits)

    def __len__(self) -> int:
        return len(self.values)

    @property
    def outputs(self) -> int:
        """The number of columns, k."""
        return self.values.shape[1]

    @property
    def regression_targets(self) -> Tensor:
        """The [n, k] least-squares targets of the full scores: `logits`, or 2·values − 1."""
        values = 2 * self.values - 1 if self.logits is None else self.logits
        return values if self.choices is None else self.choices.center(values)

    @property
    def residual_targets(self) -> Tensor:
        """The [n, k] least-squares targets minus `offset`, which the weights must fit."""
        if self.offset is None:
            return self.regression_targets
        return self.regression_targets - self.offset

    @property
    def row_weights(self) -> Tensor:
        """The [n] `weights`, or ones if there are none."""
        return self.values.new_ones(len(self)) if self.weights is None else self.weights

    def select(self, rows: slice | Tensor) -> Targets:
        """Return the targets of `rows`: a slice, [b] indices or an [n] mask."""
        if self.choices is not None:
            raise InputError("Select the questions before calling flatten_choices.")
        return self._map_tensors(lambda tensor: tensor[rows])

    def flatten_choices(self, layout: ChoiceLayout, order: Tensor | None = None) -> Targets:
        """Convert the [n, k] targets of a choice task to [N, 1], with a row for each choice.

        Args:
            layout: The choices of the n questions.
            order: [N] a permutation of the flat rows within each question, or None.

        Returns:
            The targets of a model with one output. Each choice has its question's weight.

        Raises:
            InputError: The targets give probability to a choice that a row does not have.
        """
        if self.values.shape != layout.mask.shape or self.values[~layout.mask].any():
            raise InputError(
                "The targets do not match the choices of their rows. Give each row a label that "
                "is below its number of choices."
            )
        flat = self._map_tensors(
            lambda part: layout.flatten(part)[:, None] if part.ndim == 2 else layout.expand(part)
        )
        flat = flat if order is None else flat.select(order)
        return replace(flat, task_type=TaskType.BINARY, choices=layout)

    def pad_choices(self) -> Targets:
        """Invert `flatten_choices`, and return [n, k] targets that are 0 in the padding."""
        layout = self.choices
        assert layout is not None
        padded = self._map_tensors(
            lambda part: layout.pad(part[:, 0], 0) if part.ndim == 2 else layout.pad(part, 0)[:, 0]
        )
        return replace(padded, task_type=TaskType.CHOICE, choices=None)

    def to(self, device: torch.device, dtype: torch.dtype) -> Targets:
        """Return these targets with all tensors on `device` and in `dtype`."""
        return self._map_tensors(lambda tensor: tensor.to(device, dtype))

    def _map_tensors(self, transform: Callable[[Tensor], Tensor]) -> Targets:
        tensors = {
            name: tensor for name, tensor in vars(self).items() if isinstance(tensor, Tensor)
        }
        tensors = {name: transform(tensor) for name, tensor in tensors.items()}
        return replace(self, **tensors)  # type: ignore[arg-type]
