"""Validate user-supplied soft labels and teacher outputs, and convert them to probabilities."""

import numpy as np
import pandas as pd
from numpy.typing import DTypeLike, NDArray

from w2s_torch.data.error_context import ErrorContext
from w2s_torch.data.task_type import TaskType


def merge_weak_labels(
    class_indices: NDArray, class_count: int, probabilities: NDArray | None, origin: ErrorContext
) -> NDArray:
    """Convert a teacher's hard labels to one-hot rows, or merge them with its probabilities.

    Args:
        class_indices: [rows] the hard labels, with −1 for an abstention.
        class_count: The number of classes, k.
        probabilities: [rows, k] the teacher's probabilities, modified in place; or None.
        origin: The context for error messages.

    Returns:
        [rows, k] probabilities, with NaN in the rows where the teacher abstains.

    Raises:
        InputError: If a hard label is not an argmax of its row of `probabilities`.
    """
    row_indices = np.arange(len(class_indices))
    if probabilities is None:
        probabilities = np.zeros((len(class_indices), class_count), dtype=np.float32)
        probabilities[row_indices, class_indices] = 1
    elif (
        is_mismatched := (class_indices >= 0)
        & (probabilities[row_indices, class_indices] < probabilities.max(1))
    ).any():
        problem = "is not the most probable class of weak_probs. Give only one of the two."
        raise origin.make_error("weak_label", problem, int(is_mismatched.argmax()))
    probabilities[class_indices < 0] = np.nan
    return probabilities


def compute_majority_vote(source_outputs: NDArray, class_count: int) -> NDArray:
    """Average the outputs of the sources that do not abstain.

    Args:
        source_outputs: [rows, sources] class indices with −1 for an abstention, or
            [rows, sources, k] probabilities with NaN.
        class_count: The number of classes, k.

    Returns:
        [rows, k] float32 vote fractions or mean probabilities; NaN where every source abstains.

    Examples:
        >>> compute_majority_vote(np.array([[0, 1, -1], [-1, -1, -1]]), 2).tolist()
        [[0.5, 0.5], [nan, nan]]
    """
    if source_outputs.ndim == 3:
        totals = np.nansum(source_outputs, axis=1, dtype=np.float64)
    else:
        totals = np.zeros((len(source_outputs), class_count))
        rows, sources = np.nonzero(source_outputs >= 0)
        np.add.at(totals, (rows, source_outputs[rows, sources]), 1)
    with np.errstate(invalid="ignore"):
        return (totals / totals.sum(1, keepdims=True)).astype(np.float32)


def read_source_probabilities(values: NDArray, origin: ErrorContext) -> NDArray:
    """Validate and normalize the `weak_probs` of several sources.

    Args:
        values: [rows, sources, k] probabilities; k = 1 gives the second of two classes. A source
            abstains on a row with k nulls.
        origin: The context for error messages.

    Returns:
        [rows, sources, k] float32 probabilities, with NaN for an abstention.

    Raises:
        InputError: If `read_probabilities` rejects a source's values.
    """
    sources = []
    for matrix in values.swapaxes(0, 1):
        abstains = pd.isna(matrix).all(1)
        sources.append(read_probabilities(matrix, origin, TaskType.MULTICLASS, abstains))
        sources[-1][abstains] = np.nan
    return np.stack(sources, axis=1)


def read_numbers(
    values: NDArray, name: str, origin: ErrorContext, dtype: DTypeLike = np.float32
) -> NDArray:
    """Copy an array to a floating-point matrix.

    Args:
        values: [rows] or [rows, k] numbers and nulls.
        name: The array's standard name.
        origin: The context for error messages.
        dtype: The dtype of the result.

    Returns:
        [rows, k] values, with NaN for a null. A vector gives k = 1.

    Raises:
        InputError: If `values` is not numeric, or has more than two dimensions.
    """
    error = origin.make_error(name, "must contain only real numbers, in rows of equal length.")
    if values.dtype.kind in "cmM":
        raise error
    try:
        matrix = np.where(pd.isna(values), np.nan, values).astype(dtype)
    except TypeError, ValueError:
        raise error from None
    if matrix.ndim > 2:
        raise origin.make_error(name, f"has the shape {matrix.shape}. Give [rows, classes].")
    return matrix.reshape(len(matrix), -1)


def read_probabilities(
    values: NDArray, origin: ErrorContext, task_type: TaskType, abstains: NDArray | None = None
) -> NDArray:
    """Validate and normalize `weak_probs`.

    Args:
        values: [rows, k] probabilities, or [rows] for the second of two classes.
        origin: The context for error messages.
        task_type: `MULTICLASS` for two or more mutually exclusive classes, or `MULTILABEL`.
        abstains: [rows] mask of the rows to ignore, which are set to a uniform distribution.

    Returns:
        [rows, k] float32 probabilities.

    Raises:
        InputError: If `normalize_probabilities` rejects the values.
    """
    matrix = read_numbers(values, "weak_probs", origin)
    if abstains is not None:
        matrix[abstains] = 1 / matrix.shape[1]
    range_hint = "If these are logits, apply a softmax."
    if np.isnan(matrix).any():
        range_hint = "Fill it in, or abstain there with a null in weak_label."
    is_binary = task_type.uses_softmax and matrix.shape[1] == 1
    matrix = normalize_probabilities(
        matrix, "weak_probs", origin, TaskType.BINARY if is_binary else task_type, range_hint
    )
    return np.hstack([1 - matrix, matrix]) if is_binary else matrix


def normalize_probabilities(
    matrix: NDArray,
    name: str,
    origin: ErrorContext,
    task_type: TaskType,
    range_hint: str,
    sum_hint: str = "Normalize each row.",
) -> NDArray:
    """Validate probabilities, and remove their rounding error.

    Args:
        matrix: [rows, k] probabilities.
        name: The array's name in error messages.
        origin: The context for error messages.
        task_type: With a softmax, each row must sum to 1.
        range_hint: The next step, for a value that is not a probability.
        sum_hint: The next step, for a row that does not sum to 1.

    Returns:
        [rows, k] probabilities in the dtype of `matrix`.

    Raises:
        InputError: If a value is NaN or outside [0, 1], or if a softmax row's sum differs from 1
            by more than rounding to two decimals explains.
    """
    is_nan = np.isnan(matrix)
    is_invalid = is_nan if is_nan.any() else (matrix < -1e-6) | (matrix > 1 + 1e-6)
    if is_invalid.any():
        row = int(is_invalid.any(1).argmax())
        problem = f"{matrix[row][is_invalid[row]][0]:g} is not a probability."
        raise origin.make_error(name, f"{problem} {range_hint}", row)
    matrix = matrix.clip(0, 1)
    if not task_type.uses_softmax:
        return matrix
    row_sums = matrix.sum(1, keepdims=True)
    tolerance = min(0.005 * matrix.shape[1], 0.05) + 1e-4
    if (is_invalid := abs(row_sums[:, 0] - 1) > tolerance).any():
        row = int(is_invalid.argmax())
        problem = f"the probabilities sum to {row_sums[row, 0]:.4g}, not 1."
        raise origin.make_error(name, f"{problem} {sum_hint}", row)
    return matrix / row_sums
