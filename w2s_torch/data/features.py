"""Validate and hash a user's features in chunks of rows."""

from collections.abc import Iterator, Mapping
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from w2s_torch.data.choices import Choices
from w2s_torch.data.error_context import ErrorContext
from w2s_torch.data.inputs import wrap_raw_inputs
from w2s_torch.data.labeled_splits import check_row_count, has_teacher_outputs
from w2s_torch.data.rows import RawRows, Rows, iter_slices
from w2s_torch.utils.errors import InputError
from w2s_torch.utils.progress import track_progress

_CHUNK_ELEMENT_COUNT = 2**20


def read_role_inputs(arrays: Mapping[str, Any], origin: ErrorContext) -> tuple[Rows | None, Rows]:
    """Validate the teacher's and the student's inputs.

    Args:
        arrays: The input arrays, by standard name.
        origin: The context for error messages.

    Returns:
        The `weak` rows, or None if the teacher's outputs are given, and the `strong` rows.

    Raises:
        InputError: If an array is missing or invalid, or both or neither of the teacher's inputs
            and outputs are given.
    """
    if "strong" not in arrays:
        raise origin.make_error("strong", "is None. Give the student's features, [rows, d].")
    if ("weak" in arrays) == has_teacher_outputs(arrays):
        requirement = (
            "Give the teacher's features as 'weak', or its outputs as 'weak_label', 'weak_votes' "
            "or 'weak_probs'"
        )
        if "weak" not in arrays:
            raise origin.make_error(None, f"There is no teacher. {requirement}.")
        hint = " Omit one, for example with data.columns.weak=null." if origin.file else ""
        raise origin.make_error(None, f"{requirement}, but not both.{hint}")
    strong = _read_inputs(arrays["strong"], "strong", origin)
    weak = _read_inputs(arrays["weak"], "weak", origin) if "weak" in arrays else None
    if weak is not None:
        check_row_count("weak", len(weak), len(strong), origin)
        weak_counts, strong_counts = (
            rows.layout.counts.tolist() if isinstance(rows, Choices) else None
            for rows in (weak, strong)
        )
        if weak_counts != strong_counts:
            problem = (
                "and 'strong' must both be Choices, with equal numbers of choices in each row."
            )
            raise origin.make_error("weak", problem)
    return weak, strong


def _read_inputs(values: Any, name: str, origin: ErrorContext) -> Rows:
    """Return validated features, or `RawRows` for texts or images that are passed in Python."""
    if isinstance(values, RawRows):
        return values
    if isinstance(values, Choices):
        return Choices.from_flat(_read_inputs(values.flat, name, origin), values.layout)
    inputs = None if origin.file else wrap_raw_inputs(values)
    return read_features(values, name, origin) if inputs is None else RawRows(inputs)


def read_features(values: Any, name: str, origin: ErrorContext) -> Rows:
    """Wrap features as `Rows`, and check that they are all finite.

    Args:
        values: [rows, ...] an array, tensor, sparse matrix, or dict of them. A vector is read as
            [rows, 1].
        name: The array's standard name, `strong` or `weak`.
        origin: The context for error messages.

    Returns:
        The features, which share memory with `values` where possible.

    Raises:
        InputError: If `values` is empty, ragged or not numeric, or contains NaN or infinity.
    """
    try:
        if not isinstance(values, Rows | Tensor | Mapping) and not hasattr(values, "toarray"):
            values = np.asarray(values)
            values = values.astype(np.float64) if values.dtype == object else values
        if isinstance(values, Tensor):
            if values.ndim == 0 or values.is_complex():
                raise TypeError
            values = values.to_dense()
        rows = Rows(values)
        rows = Rows(rows[:][:, None]) if len(rows.shape) == 1 else rows
    except InputError, RuntimeError, TypeError, ValueError:
        problem = "must be an array of numbers, [rows, d], with rows of equal length."
        raise origin.make_error(name, f"{problem} Encode images or text first.") from None
    if 0 in rows.shape:
        raise origin.make_error(name, f"is empty: its shape is {rows.shape}. Give [rows, d].")
    for start, chunk in _iter_chunks(rows, f"Checking {name}"):
        if chunk.is_floating_point() and not chunk.sum(dtype=torch.float32).isfinite():
            for row, column in (~chunk.isfinite()).nonzero()[:1].tolist():
                value = chunk[row, column].item()
                description = "NaN or missing" if np.isnan(value) else f"{value}, an infinity"
                problem = f"feature {column} is {description}. Fix or drop the row."
                raise origin.make_error(name, problem, start + row)
    return rows


def hash_rows(rows: Rows) -> np.ndarray:
    """Hash the bytes of each row, to detect duplicates.

    Args:
        rows: [rows, ...] features, `RawRows`, or `Choices`, whose order does not count.

    Returns:
        [rows] int64 hashes, comparable only within one process.
    """
    if isinstance(rows, Choices):
        hashes_by_row = rows.split_values(hash_rows(rows.flat).tolist())
        return np.array([hash(frozenset(each)) for each in hashes_by_row], dtype=np.int64)
    if isinstance(rows, RawRows):
        return np.fromiter(map(hash, rows.digests), dtype=np.int64, count=len(rows))
    chunks = (
        chunk.contiguous().view(torch.uint8) for _, chunk in _iter_chunks(rows, "Comparing rows")
    )
    hashes = (hash(row.tobytes()) for chunk in chunks for row in chunk.cpu().numpy())
    return np.fromiter(hashes, dtype=np.int64, count=len(rows))


def _iter_chunks(rows: Rows, progress_title: str) -> Iterator[tuple[int, Tensor]]:
    """Yield each chunk's first row index, and its values flattened to [chunk_rows, d]."""
    for row_slice in track_progress(
        list(iter_slices(len(rows), max(_CHUNK_ELEMENT_COUNT // prod(rows.shape[1:]), 1))),
        progress_title,
    ):
        batch = rows[row_slice]
        parts = list(batch.values()) if isinstance(batch, dict) else [batch]
        flattened = [part.reshape(len(part), -1) for part in parts]
        yield row_slice.start, flattened[0] if len(flattened) == 1 else torch.cat(flattened, 1)
