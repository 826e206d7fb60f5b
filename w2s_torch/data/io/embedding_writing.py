"""Writing an embeddings file."""

import json
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
lazy import torch
lazy from safetensors.torch import save

from w2s_torch.data.io.reading import FORMAT_VERSION, METADATA_KEY
from w2s_torch.utils.errors import InputError
from w2s_torch.utils.files import write_torch_file
from w2s_torch.utils.output_directory import MARKER_SUFFIX, OutputDirectory
from w2s_torch.utils.write_policy import WritePolicy

_SUFFIXES = (".npz", ".parquet", ".pt", ".safetensors", "")
_BLOCK_ROW_COUNT = 4096
_DEFAULT_POLICY = WritePolicy("w2s-embed")


def check_output(path: str | Path, policy: WritePolicy = _DEFAULT_POLICY) -> Path:
    """Check that `write_embeddings` can write to `path`.

    Args:
        path: A file with a supported suffix, or a directory for .npy files.
        policy: The policy that determines which existing files can be overwritten.

    Returns:
        `path`, with `~` expanded.

    Raises:
        InputError: If the suffix is unsupported, or `policy` protects an existing file.
    """
    path = Path(path).expanduser()
    if path.suffix not in _SUFFIXES:
        suffixes = ", ".join(_SUFFIXES[:-1])
        raise InputError(f"output={path} must end in {suffixes}, or be a directory for .npy files.")
    if path.suffix:
        policy.check_file(path)
    elif path.is_file():
        raise InputError(f"output={path} exists already. Name a new directory, or a file.")
    elif path.exists():  # every file counts, because a reader loads all the arrays in a directory
        OutputDirectory(path, policy).check_names(sorted(item.name for item in path.glob("[!.]*")))
    return path


def write_embeddings(
    path: str | Path,
    arrays: Mapping[str, Any],
    view: Mapping[str, Any],
    policy: WritePolicy = _DEFAULT_POLICY,
) -> None:
    """Write an embeddings file or directory.

    A directory and a Parquet file are written in blocks. The other formats load all rows.

    Args:
        path: The output path. Its suffix selects the format.
        arrays: NumPy arrays or `Rows`, by name.
        view: The serialized encoder config of the strong view.
        policy: The policy that determines which existing files can be overwritten.

    Raises:
        InputError: If `check_output` rejects `path`, or an array for Parquet has over two axes.
    """
    path = check_output(path, policy)
    metadata = json.dumps({"format": FORMAT_VERSION, "view": view})
    arrays = {name: _convert_object_array(values) for name, values in arrays.items()}
    if not path.suffix:
        with OutputDirectory(path, policy) as outputs:
            _stage_arrays(outputs.staging, {**arrays, METADATA_KEY: np.array(metadata)})
        return
    with policy.write_file(path) as temporary_path:
        if path.suffix == ".parquet":
            _write_parquet(temporary_path, arrays, metadata)
        elif path.suffix == ".npz":
            loaded: dict[str, Any] = {
                name: np.asarray(values[:]) for name, values in arrays.items()
            }
            loaded[METADATA_KEY] = metadata
            np.savez(temporary_path, **loaded)
        else:
            _write_tensors(temporary_path, arrays, metadata)


def _convert_object_array(values: Any) -> Any:
    """Convert an object array to numbers (null is NaN) or strings (null is the empty string)."""
    if not isinstance(values, np.ndarray) or values.dtype != object:
        return values
    is_null = pd.isna(values)
    if any(isinstance(value, str) for value in values.flat):
        return np.where(is_null, "", values).astype(str)
    converted = np.array(np.where(is_null, np.nan, values).tolist())
    return converted.astype(str) if converted.dtype == object else converted


def _stage_arrays(staging: Path, arrays: Mapping[str, Any]) -> None:
    """Write NAME.npy for each array. No reader accepts the directory until `strong` is in it."""
    for name, values in arrays.items():
        with (staging / f"{name}.npy{MARKER_SUFFIX * (name == 'strong')}").open("wb") as file:
            if isinstance(values, np.ndarray):
                # Given a real file, NumPy reports a failed write without its cause.
                np.save(SimpleNamespace(write=file.write), values)
                continue
            header = {"descr": "<f4", "fortran_order": False, "shape": values.shape}
            np.lib.format.write_array_header_1_0(file, header)
            for start in range(0, len(values), _BLOCK_ROW_COUNT):
                file.write(values[start : start + _BLOCK_ROW_COUNT].numpy().tobytes())


def _write_parquet(path: Path, arrays: Mapping[str, Any], metadata: str) -> None:
    row_count = len(arrays["strong"])

    def build_table(start: int) -> pa.Table:
        stop, columns = min(start + _BLOCK_ROW_COUNT, row_count), {}
        for name, values in arrays.items():
            block = np.tile(values, (stop - start, 1)) if name == "classes" else values[start:stop]
            columns[name] = _make_arrow_column(np.asarray(block), name)
        return pa.table(columns, metadata={METADATA_KEY: metadata})

    with pq.ParquetWriter(path, build_table(0).schema, use_dictionary=False) as writer:
        for start in range(0, row_count, _BLOCK_ROW_COUNT):
            writer.write_table(build_table(start))


def _make_arrow_column(block: NDArray, name: str) -> pa.Array:
    if block.ndim > 2:
        raise InputError(f"Parquet cannot hold the unflattened {name} view. Write .npz instead.")
    flat = pa.array(block.ravel())
    return flat if block.ndim == 1 else pa.FixedSizeListArray.from_arrays(flat, block.shape[1])


def _write_tensors(path: Path, arrays: Mapping[str, Any], metadata: str) -> None:
    loaded = {name: np.asarray(values[:]) for name, values in arrays.items()}
    strings = {name: values.tolist() for name, values in loaded.items() if values.dtype.kind == "U"}
    tensors = {name: torch.tensor(values) for name, values in loaded.items() if name not in strings}
    if path.suffix == ".pt":
        write_torch_file(path, {**tensors, **strings, METADATA_KEY: metadata})
    else:
        string_metadata = {name: json.dumps(values) for name, values in strings.items()}
        path.write_bytes(save(tensors, {**string_metadata, METADATA_KEY: metadata}))
