"""The classes of a task, and the conversion of labels to targets."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from w2s_torch.data.error_context import ErrorContext
from w2s_torch.data.label_values import FactorizedLabels
from w2s_torch.data.rows import as_array
from w2s_torch.data.targets import Targets
from w2s_torch.data.task_type import TaskType
from w2s_torch.data.teacher_outputs import normalize_probabilities, read_numbers
from w2s_torch.utils import memory
from w2s_torch.utils.errors import InputError, check_flag, check_type
from w2s_torch.utils.serializable import SerializableConfig

_ARGUMENTS = ErrorContext()


@dataclass(frozen=True)
class Task(SerializableConfig):
    """The classes of a classification problem, and its `TaskType`.

    Inside the package a label is its index in `classes`, [n]; or for a multilabel task a row of 0/1
    indicators, [n, k]. Both forms are called class indices.

    Attributes:
        classes: The user's class values in sorted order, or the names of k labels.
        multilabel: Whether a row can have any subset of `classes`.

    Examples:
        >>> task = Task(("no", "yes"))
        >>> task.type, task.outputs
        (TaskType.BINARY, 1)
    """

    stored_name = "Task"

    classes: tuple[Any, ...]
    multilabel: bool = False

    def __post_init__(self) -> None:
        check_type("classes", self.classes, Iterable, "a sequence of class names")
        values = (value.item() if hasattr(value, "item") else value for value in self.classes)
        object.__setattr__(self, "classes", tuple(values))

    @property
    def type(self) -> TaskType:
        """The task type, which `classes` and `multilabel` determine."""
        if self.multilabel:
            return TaskType.MULTILABEL
        return TaskType.MULTICLASS if len(self.classes) > 2 else TaskType.BINARY

    @property
    def kind(self) -> str:
        """The name of `type`: `binary`, `multiclass` or `multilabel`."""
        return self.type.name

    @property
    def outputs(self) -> int:
        """The number of outputs of the model."""
        return self.column_count

    @property
    def column_count(self) -> int:
        """The number of columns of scores and targets, k."""
        return self.type.count_outputs(len(self.classes))

    def require_memory(self, rows: int, bytes_each: int) -> None:
        """Check that a [rows, k] array fits in memory.

        Args:
            rows: The number of rows.
            bytes_each: The bytes required for each value, including temporaries.

        Raises:
            InputError: The available memory is insufficient.
        """
        description = f"{rows:,} rows of {len(self.classes):,} classes"
        byte_count = bytes_each * rows * self.column_count
        memory.require_memory(byte_count, description, "Use fewer rows or classes.")

    def make_hard_targets(self, class_indices: Tensor) -> Targets:
        """Convert labels to targets of 0 and 1.

        Args:
            class_indices: [n] class indices, or [n, k] label indicators.

        Returns:
            [n, k] targets.

        Raises:
            InputError: The targets do not fit in memory.
        """
        self.require_memory(len(class_indices), bytes_each=32)
        return Targets(self.type.encode_indices(class_indices, self.column_count), self.type)

    def make_soft_targets(self, probabilities: Tensor) -> Targets:
        """Convert [n, classes] `probabilities` to [n, k] targets."""
        return Targets(probabilities[:, -self.column_count :], self.type)

    def predict_indices(self, scores: Tensor) -> Tensor:
        """Convert [n, k] `scores` to [n] class indices, or to [n, k] label indicators."""
        return self.type.predict_indices(scores)

    def to_probabilities(self, scores: Tensor, linear_link: float | None = None) -> Tensor:
        """Convert logits or least-squares scores to probabilities.

        Args:
            scores: [n, k] scores.
            linear_link: None if `scores` are logits. Otherwise the c for which c·scores estimates
                2p − 1; that estimate of p is projected onto the valid probabilities.

        Returns:
            [n, classes] probabilities.
        """
        if linear_link is None:
            probabilities = self.type.to_probabilities(scores)
        else:
            probabilities = self.type.project_probabilities((scores * linear_link + 1) / 2)
        return self.type.to_class_probabilities(probabilities)

    def to_logits(self, probabilities: Tensor) -> Tensor:
        """Convert [n, classes] `probabilities` to finite [n, k] logits."""
        values = probabilities[:, -self.column_count :].double()  # float32 has no 1 − 10⁻⁷
        return self.type.to_logits(values).to(probabilities)

    def decode_labels(self, class_indices: Tensor) -> Tensor | np.ndarray:
        """Convert class indices to the user's class values.

        Args:
            class_indices: [n] class indices, or [n, k] label indicators, which are not changed.

        Returns:
            A tensor, or an array if the classes are strings.
        """
        if self.multilabel:
            return class_indices
        values = np.asarray(self.classes)
        if values.dtype.kind not in "bif":
            return values[class_indices.cpu().numpy()]
        return torch.from_numpy(values).to(class_indices.device)[class_indices]


def parse_targets(
    y: Any,
    weights: Any = None,
    classes: Any = None,
    multilabel: bool | None = None,
    logits: bool = False,
) -> tuple[Task, Targets]:
    """Infer the task and the targets from the arguments of `Learner.fit`.

    As in scikit-learn, every distinct value of `y` is a class: unlike `labels.read_labels`, this
    has no markers for unlabeled rows and does not normalize strings.

    Args:
        y: [n] class values, [n] or [n, k] probabilities, or [n, k] label indicators.
        weights: [n] non-negative row weights, or None.
        classes: All class values; for a matrix `y`, in the order of its columns.
        multilabel: Whether the columns are independent labels. With None they are if `y` contains
            only 0 and 1 and is not one-hot.
        logits: `y` contains logits.

    Returns:
        The task and the [n, k] targets.

    Raises:
        InputError: An argument is invalid, `y` has a missing value, or there is only one class.

    Examples:
        >>> task, targets = parse_targets(["cat", "dog", "cat"])
        >>> task.classes, targets.values[:, 0].tolist()
        (('cat', 'dog'), [0.0, 1.0, 0.0])
    """
    check_flag("multilabel", multilabel, optional=True)
    check_flag("logits", logits)
    y = as_array("y", y.toarray() if hasattr(y, "toarray") else y)
    classes = None if classes is None else _read_classes(classes)
    if y.ndim == 2 and y.shape[1] == 1 and not multilabel:
        y = y[:, 0]
    if y.ndim not in (1, 2) or not y.size:
        raise InputError(f"y has shape {y.shape}. Give labels [rows] or targets [rows, k].")
    is_missing = ~np.isfinite(y) if y.dtype.kind == "f" else pd.isna(y)
    if is_missing.any():
        raise InputError(f"y has no value in row {np.argwhere(is_missing)[0, 0]}. Remove that row.")
    is_fractional = y.dtype.kind == "f" and (y != y.round()).any()
    if y.ndim == 1 and not logits and not is_fractional:
        if multilabel:
            raise InputError("multilabel=True requires y of shape [rows, k], not [rows].")
        task, targets = _parse_class_values(y, classes)
    else:
        matrix = read_numbers(y, "y", _ARGUMENTS, np.float64)
        task, targets = _parse_columns(matrix, classes, multilabel, logits)
    if weights is None:
        return task, targets
    return task, replace(targets, weights=_read_row_weights(weights, len(targets)))


def _read_row_weights(weights: Any, row_count: int) -> Tensor:
    array = as_array("sample_weight", weights)
    if array.shape == (row_count,):
        values = read_numbers(array, "sample_weight", _ARGUMENTS, np.float64)[:, 0]
        if values.min() >= 0 and 0 < values.sum() < np.inf:
            return torch.from_numpy(values)
    raise InputError(
        f"sample_weight must be {row_count} finite numbers, none negative and not all 0."
    )


def _read_classes(classes: Any) -> np.ndarray:
    names = as_array("classes", classes)
    if names.ndim != 1 or not names.size:
        raise InputError(f"classes={classes!r} must be a list of class names.")
    return names


def _sort_unique(key: str, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted distinct `values`, and the index of each value among them."""
    try:
        return np.unique(values, return_inverse=True)
    except TypeError as error:
        raise InputError(f"{key} must hold only numbers or only strings ({error}).") from error


def _parse_class_values(labels: np.ndarray, classes: np.ndarray | None) -> tuple[Task, Targets]:
    unique_values, inverse = _sort_unique("y", labels)
    names = unique_values if classes is None else _sort_unique("classes", classes)[0]
    if len(names) < 2:
        raise InputError(
            f"y has one class only, {names.tolist()[0]!r}. Name the others in classes=."
        )
    task = Task(tuple(names))
    if not all(isinstance(name, Hashable) for name in task.classes):
        raise InputError(
            f"y must hold numbers or strings, not {type(names[0]).__name__}. "
            "For several labels in a row, pass a [rows, k] array of 0 and 1."
        )
    column = FactorizedLabels(inverse, unique_values.tolist())
    class_indices = column.to_class_indices(task.classes)
    for row in np.flatnonzero(class_indices < 0)[:1]:
        raise InputError(f"y has {labels.tolist()[row]!r} in row {row}, which is not in classes=.")
    return task, task.make_hard_targets(torch.from_numpy(class_indices))


def _parse_columns(
    matrix: np.ndarray, classes: np.ndarray | None, multilabel: bool | None, logits: bool
) -> tuple[Task, Targets]:
    column_count = matrix.shape[1]
    if multilabel is None:
        is_indicator = column_count > 1 and not logits and np.isin(matrix, (0, 1)).all()
        multilabel = bool(is_indicator and (matrix.sum(1) != 1).any())
    class_count = column_count if multilabel else max(column_count, 2)
    task = Task(tuple(range(class_count) if classes is None else classes), multilabel)
    if len(task.classes) != class_count:
        raise InputError(f"classes= names {len(task.classes)} classes, and y has {class_count}.")
    if len(set(task.classes)) < class_count:
        raise InputError(f"classes={list(task.classes)} must name each column of y once.")
    if not logits:
        matrix = normalize_probabilities(
            matrix,
            "y",
            _ARGUMENTS,
            TaskType.MULTICLASS if column_count > task.outputs else task.type,
            range_hint="If these are scores, pass logits=True.",
            sum_hint="If the columns are independent labels, pass multilabel=True.",
        )
    values = torch.from_numpy(matrix)
    if classes is not None and not multilabel:
        names, ranks = _sort_unique("classes", classes)
        task = Task(tuple(names))
        if column_count > 1:
            values = values[:, torch.from_numpy(ranks.argsort())]
        elif ranks[1] == 0:  # the single column belongs to the class that sorts first
            values = -values if logits else 1 - values
    if not logits:
        return task, task.make_soft_targets(values)
    scores = values[:, 1:] - values[:, :1] if column_count > task.outputs else values
    return task, Targets.from_logits(scores, task.type)
