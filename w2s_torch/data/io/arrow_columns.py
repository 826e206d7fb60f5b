"""Conversion of class indices and probabilities to nullable Arrow columns."""

import pyarrow as pa
from torch import Tensor

from w2s_torch.data.task import Task


def make_label_column(task: Task, class_indices: Tensor) -> pa.Array:
    """Convert class indices to a column of the user's label values.

    Args:
        task: The task that defines the classes.
        class_indices: [n] indices, or [n, k] indicators for a multilabel task. A row with a
            negative value becomes null.

    Returns:
        The n labels: lists of 0 and 1 for a multilabel task, and indices for a choice task.
    """
    if task.multilabel:
        return _make_list_column(class_indices.char(), (class_indices < 0).any(1))
    indices = pa.array(class_indices.numpy(), mask=(class_indices < 0).numpy())
    if not task.type.has_class_prior:  # a new row may have more choices than the training rows
        return indices
    return pa.array(task.classes).take(indices)


def make_probability_column(probabilities: Tensor) -> pa.Array:
    """Convert [n, k] `probabilities` to a column of float32 lists. A row with a NaN is null."""
    return _make_list_column(probabilities.float(), probabilities.isnan().any(1))


def _make_list_column(values: Tensor, is_null: Tensor) -> pa.Array:
    present = values[~is_null]
    offsets = [0, *((~is_null).cumsum(0) * values.shape[1]).tolist()]
    return pa.LargeListArray.from_arrays(
        offsets, present.numpy().ravel(), mask=pa.array(is_null.numpy())
    )
