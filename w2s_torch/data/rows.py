"""Rows of an array that are read a batch at a time, so that a pool need not fit in memory."""

import math
import warnings
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from w2s_torch.data.inputs import Inputs
from w2s_torch.utils.devices import transfer_indices
from w2s_torch.utils.errors import InputError
from w2s_torch.utils.hashing import compute_digest

_COMPARISON_BATCH_VALUES = 2**14

type Index = slice | Tensor
type Batch = Any
"""A tensor, or a dict of tensors with equal first dimensions (such as token ids and a mask)."""


def as_array(key: str, values: Any) -> np.ndarray:
    """Convert an argument to a NumPy array.

    Args:
        key: The parameter name for the error message.
        values: A tensor or an array-like. bfloat16 is converted to float32.

    Returns:
        An array, which may share memory with `values`.

    Raises:
        InputError: `values` is ragged.
    """
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        values = values.float() if values.dtype == torch.bfloat16 else values
    try:
        return np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{key} must be an array with rows of equal shape ({error}).") from error


def as_tensor(values: Any) -> Tensor:
    """Convert features to a dense tensor without gradient, sharing memory where possible.

    Args:
        values: [n, ...] tensor, array-like, sparse matrix or DataFrame.

    Returns:
        The [n, ...] tensor.

    Raises:
        InputError: `values` is a scalar, is ragged, or does not consist of real numbers.
    """
    if isinstance(values, Tensor):
        if values.ndim == 0 or values.is_complex():
            raise InputError(
                f"Features must be rows of real numbers, not a tensor of shape "
                f"{list(values.shape)} and {values.dtype}."
            )
        return values.detach().to_dense()
    array = values.toarray() if hasattr(values, "toarray") else as_array("x", values)
    if array.dtype == object and hasattr(values, "select_dtypes"):  # a DataFrame of several dtypes
        for name in values.select_dtypes(exclude=["number", "bool"]).columns[:1]:
            raise InputError(
                f"Features must be an array of numbers, and column {name!r} is not numeric. "
                "Encode or remove that column."
            )
        array = values.to_numpy(np.float64, na_value=np.nan)
    if array.dtype.kind not in "biuf" or array.ndim == 0:
        raise InputError(
            f"Features must be an array of numbers, not {type(values).__name__} of {array.dtype}. "
            "Encode images or text first."
        )
    if not array.dtype.isnative or min(array.strides) < 0:
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    with warnings.catch_warnings():  # read-only memory maps are never written to
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array)


class Rows:
    """A lazy selection of the rows of a tensor, an array, a memory map or a dict of those.

    `rows[index]` reads a batch; `rows.select(index)` narrows the selection and reads nothing.
    A batch may share memory with the source, so never write to one.

    Args:
        source: [rows, ...] values, or another `Rows`.
        index: The row indices to select; None selects all rows.
        keep_scales: The relative scales of the columns are part of the problem, as in the Gaussian
            model, so no default standardizes them. Selections inherit this flag.
    """

    source: Batch
    index: Tensor | None
    keep_scales: bool

    def __init__(self, source: Any, index: Any = None, *, keep_scales: bool = False) -> None:
        if isinstance(source, RawRows | Inputs):
            raise InputError(
                f"Features must be numbers, not raw {source.kind}s. Encode them with "
                "w2s_torch.encoders.encode, or use a learner on a Pretrained model."
            )
        if isinstance(source, Rows) and source.source is None:
            raise InputError(
                f"This operation takes one array of features for each row, not "
                f"{type(source).__name__}. It does not apply to a choice task."
            )
        self.keep_scales = keep_scales or (isinstance(source, Rows) and source.keep_scales)
        self.index = None if index is None else torch.as_tensor(index, dtype=torch.long).cpu()
        if isinstance(source, Rows):
            self.source = source.source
            if source.index is not None:
                self.index = source.index if self.index is None else source.index[self.index]
        elif isinstance(source, Mapping):
            self.source = {name: as_tensor(tensor) for name, tensor in source.items()}
            if len({len(tensor) for tensor in self.source.values()}) != 1:
                raise InputError(f"The inputs {list(source)} must have equal numbers of rows.")
        else:
            self.source = as_tensor(source)

    @property
    def _first_tensor(self) -> Tensor:
        return next(iter(self.source.values())) if isinstance(self.source, dict) else self.source

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of all the selected rows (for a dict, of its first entry)."""
        return (len(self), *self._first_tensor.shape[1:])

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the source (for a dict, of its first entry)."""
        return self._first_tensor.dtype

    @property
    def device(self) -> torch.device:
        """The device of the source (for a dict, of its first entry)."""
        return self._first_tensor.device

    def __len__(self) -> int:
        return len(self._first_tensor if self.index is None else self.index)

    def __getitem__(self, rows: Index) -> Batch:
        source_index = rows.cpu() if isinstance(rows, Tensor) else rows
        if self.index is not None:
            source_index = self.index[source_index]
        if isinstance(self.source, dict):
            return {name: _take_rows(tensor, source_index) for name, tensor in self.source.items()}
        return _take_rows(self.source, source_index)

    def is_constant(self) -> bool:
        """Return whether all rows equal the first, up to float32 or float64 rounding."""
        first_row = self[:1]
        batch_size = max(_COMPARISON_BATCH_VALUES // max(math.prod(self.shape[1:]), 1), 1)
        for batch_slice in iter_slices(len(self), batch_size):
            batch = self[batch_slice]
            pairs = (
                zip(first_row.values(), batch.values(), strict=True)
                if isinstance(batch, dict)
                else [(first_row, batch)]
            )
            if not all(_equals_row(tensor, row) for row, tensor in pairs):
                return False
        return True

    def select(self, rows: Any) -> Rows:
        """Select a subset of the rows without reading them.

        Args:
            rows: A slice, a boolean mask or a list of indices, relative to this selection.

        Returns:
            A `Rows` with the same source.
        """
        return Rows(self, torch.arange(len(self))[rows.cpu() if isinstance(rows, Tensor) else rows])


class RawRows(Rows):
    """A lazy selection of texts or images, for a learner that takes them in place of features.

    `rows[index]` returns `Texts` or `Images`. `Rows(rows)` raises `InputError`, so a learner that
    requires features cannot consume them.

    Args:
        inputs: The `Texts` or `Images` of all rows.
        index: The row indices to select; None selects all rows.

    Attributes:
        kind: "text" or "image".
    """

    index: Tensor

    def __init__(self, inputs: Inputs, index: Any = None) -> None:
        self._all_inputs, self.kind, self.keep_scales = inputs, inputs.kind, False
        index = torch.arange(len(inputs)) if index is None else index
        self.index = torch.as_tensor(index, dtype=torch.long).cpu()

    @cached_property
    def inputs(self) -> Any:
        """The selected `Texts` or `Images`."""
        return self[:]

    @property
    def digests(self) -> list[bytes]:
        """The content digest of each selected row."""
        return [self._all_inputs.digests[row] for row in self.index.tolist()]

    @property
    def _first_tensor(self) -> Tensor:
        return self.index

    def __getitem__(self, rows: Index) -> Any:
        index = self.index[rows.cpu() if isinstance(rows, Tensor) else rows]
        return self._all_inputs.select(index.tolist())

    def __repr__(self) -> str:
        """Identify the content, so that `compute_digest` applies to raw rows too."""
        return f"RawRows({len(self)} {self.kind}s, sha256={compute_digest(b''.join(self.digests))})"

    def describe(self) -> dict[str, Any]:
        """Return the input format as JSON data, to be saved as a student's `view`."""
        return {"kind": self.kind, "raw": True, **self._all_inputs.describe()}

    def get_display_items(self) -> Any:
        """Return the selected rows in the form that reports show."""
        return self.inputs.get_display_items()

    def is_constant(self) -> bool:
        """Return whether all rows have the same content."""
        return len(set(self.digests)) <= 1

    def select(self, rows: Any) -> RawRows:
        """Select a subset by a slice, a boolean mask or indices, without reading any row."""
        index = self.index[rows.cpu() if isinstance(rows, Tensor) else rows]
        return RawRows(self._all_inputs, index)


def _equals_row(batch: Tensor, row: Tensor) -> bool:
    if batch.dtype not in (torch.float32, torch.float64):
        return bool((batch == row).all())
    return bool(((batch - row).abs() <= 2 * torch.finfo(batch.dtype).eps * row.abs()).all())


def _take_rows(values: Tensor, rows: Index) -> Tensor:
    if isinstance(rows, slice):
        return values[rows]
    return values.index_select(0, transfer_indices(rows, values.device))


def iter_slices(rows: int | slice, size: int) -> Iterator[slice]:
    """Split a range of rows into consecutive slices.

    Args:
        rows: A row count, or a slice with explicit `start` and `stop`.
        size: The maximum length of a slice.

    Returns:
        An iterator over the slices, in order.
    """
    start, stop = (0, rows) if isinstance(rows, int) else (rows.start, rows.stop)
    return (slice(offset, min(offset + size, stop)) for offset in range(start, stop, size))
