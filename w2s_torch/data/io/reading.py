"""Read named arrays from any supported file format, without executing code from the file."""

import json
import lzma
import pickle
import zipfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from compression.zstd import ZstdError
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from python_calamine import CalamineError
from safetensors import SafetensorError, safe_open
lazy import torch

from w2s_torch.data.error_context import ErrorContext, MissingColumnError, format_values
from w2s_torch.data.io.column_matching import extract_arrays, is_column_requested, match_columns
from w2s_torch.data.io.delimited import TableOptions
from w2s_torch.data.io.table_files import check_text_options, list_shards, load_table
from w2s_torch.utils.errors import InputError
from w2s_torch.utils.file_digests import digest_files
lazy from w2s_torch.utils.devices import HOST

FORMAT_VERSION = 1
"""The version of the files that `w2s-embed` writes."""
METADATA_KEY = "w2s_torch"
"""The name of the JSON entry that stores the format version and the strong view's config."""
_ARCHIVE_SUFFIXES = (".npz", ".safetensors", ".pt", ".pth", ".npy")
_READ_ERRORS = (
    EOFError,
    LookupError,
    OSError,
    RuntimeError,
    ValueError,
    CalamineError,
    SafetensorError,
    ZstdError,
    lzma.LZMAError,
    pa.ArrowException,
    zipfile.BadZipFile,
    zlib.error,
)


class LoadedArrays(NamedTuple):
    """The arrays and metadata read from a file.

    Attributes:
        arrays: The requested arrays that the file has, by standard name.
        origin: The context for error messages.
        available_names: The names of all arrays or columns in the file.
        view: The preprocessing that produced the strong features, if `w2s-embed` wrote the file.
        feature_names: The columns of `strong`, if the user listed them.
    """

    arrays: dict[str, Any]
    origin: ErrorContext
    available_names: list[str]
    view: dict[str, Any] | None = None
    feature_names: list[str] | None = None

    def require_array(self, name: str) -> None:
        """Check that the file has an array.

        Args:
            name: The array's standard name.

        Raises:
            MissingColumnError: If the file does not have it.
        """
        if name not in self.arrays:
            selector = self.origin.names.get(name) or name
            key = self.origin.format_key(f"columns.{name}")
            problem = f"there is no {selector!r} among {format_values(self.available_names)}."
            raise MissingColumnError(f"{self.origin.file}: {problem} Set {key} to its name.")

    def require_mapped_arrays(self) -> None:
        """Check that the file has every array whose name the user remapped.

        Raises:
            MissingColumnError: If one is missing.
        """
        for name, selector in self.origin.names.items():
            if selector != name:
                self.require_array(name)

    def get_files(self, root: Path) -> list[Path | bytes]:
        """Resolve the column `file` to images.

        A cell is a relative path, bytes, or a Hugging Face struct with `bytes` and `path`.

        Args:
            root: The directory against which relative paths are resolved.

        Returns:
            The path or the encoded bytes of each row's image.

        Raises:
            InputError: If a cell is neither a path nor bytes, or its file does not exist.
        """
        images: list[Path | bytes] = []
        for row, cell in enumerate(np.asarray(self.arrays["file"], dtype=object).tolist()):
            if isinstance(cell, Mapping):
                cell = cell.get("bytes") or cell.get("path")
            if isinstance(cell, bytes) and cell:
                images.append(cell)
            elif not isinstance(cell, str) or not cell.strip():
                problem = f"{cell!r:.40} is neither a path nor image bytes. Fix or drop the row."
                raise self.origin.make_error("file", problem, row)
            elif (path := root / cell.strip().replace("\\", "/")).is_file():
                images.append(path)
            else:
                raise self.origin.make_error(
                    "file", f"{path} is not a file. Fix or drop the row.", row
                )
        return images


def read_arrays(
    path: str | Path,
    selectors: Mapping[str, Any],
    encoding: str = "utf-8-sig",
    header: Sequence[str] | None = None,
    key_prefix: str = "data.",
    *,
    keep_empty_rows: bool = False,
) -> LoadedArrays:
    """Read named arrays from a table, an archive, or a directory of shards or .npy files.

    Args:
        path: The file or directory. A .npy file stays memory-mapped.
        selectors: For each standard array name, the file's name, column prefix or column list.
        encoding: The text encoding of a CSV, TSV or JSON file.
        header: The column names of a CSV file, TSV file or worksheet that has no header.
        key_prefix: The prefix of config keys in error messages.
        keep_empty_rows: Whether to keep rows of empty cells and repeated headers, so that rows
            are numbered as by `pandas.read_csv`.

    Returns:
        The requested arrays that the file has.

    Raises:
        InputError: If the file is missing, damaged, pickled or invalid.
    """
    path = Path(path).expanduser()
    suffix = "" if path.is_dir() else path.suffix.lower()
    origin = ErrorContext(str(path), dict(selectors), key_prefix=key_prefix)
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    is_requested = partial(is_column_requested, selectors=selectors)
    options = TableOptions(origin, is_requested, encoding, header, keep_empty_rows)
    name = None
    try:
        if suffix not in _ARCHIVE_SUFFIXES and not any(path.glob("*.npy")):
            return _read_table(path, options)
        check_text_options("archive", options)
        available_names, read_array = _open_archive(path, suffix, str(selectors.get("strong")))
        metadata_json, arrays = (
            str(read_array(METADATA_KEY)) if METADATA_KEY in available_names else None,
            {},
        )
        for name, selector in selectors.items():
            if selector in available_names:
                arrays[name] = read_array(selector)
        return LoadedArrays(arrays, origin, available_names, _parse_view(metadata_json, origin))
    except InputError:
        raise
    except UnicodeError:
        raise InputError(
            f"{path} is not {encoding.removesuffix('-sig')} text. Save it as UTF-8, or name its "
            f"encoding, as in {origin.format_key('encoding')}=cp1252 or utf-16."
        ) from None
    except (pickle.UnpicklingError, *_READ_ERRORS) as error:
        raise origin.make_error(name, _describe_read_error(error, suffix)) from None


def list_input_files(path: Path) -> list[Path]:
    """List the files that `read_arrays` reads for a path.

    Args:
        path: A file, or a directory of .npy files or shards.

    Returns:
        The files, in a deterministic order.
    """
    return (sorted(path.glob("*.npy")) or list_shards(path)) if path.is_dir() else [path]


def fingerprint_input(path: Path) -> str:
    """Compute a digest of the files that `read_arrays` reads for a path.

    Args:
        path: A file, or a directory of .npy files or shards.

    Returns:
        A string that depends on the files' content and, for a directory, on their names.
    """
    files = list_input_files(path)
    names = [file.relative_to(path).with_suffix("").as_posix() for file in files if file != path]
    return digest_files(files) + ",".join(names)


def _read_table(path: Path, options: TableOptions) -> LoadedArrays:
    table = load_table(path, options)
    arrays, origin = extract_arrays(table, options.origin)
    view = _parse_view(table.metadata.get(METADATA_KEY.encode()), origin)
    feature_names = None
    if "strong" in arrays and isinstance(selector := origin.names["strong"], list | tuple):
        columns = match_columns(table.names, "strong", selector)
        feature_names = columns if arrays["strong"][:1].size == len(columns) else None
    return LoadedArrays(arrays, origin, table.names, view, feature_names)


def _describe_read_error(error: Exception, suffix: str) -> str:
    """Convert a reader library's exception to a message for the user."""
    cause = " ".join(str(error).split())
    if isinstance(error, pickle.UnpicklingError):
        return (
            "contains pickled objects, which could run code and are never loaded, or is damaged. "
            "Save a dict of tensors and lists, with no NumPy arrays."
        )
    if "Object arrays" in cause or "Python objects" in cause:
        return (
            "contains pickled objects, which could run code and are never loaded. "
            "Save it again as numbers, or as strings with .astype(str)."
        )
    if isinstance(error, PermissionError):
        return "is not readable. Change its permissions."
    if "pickle" in cause:  # NumPy reports any unrecognized file as a pickle
        cause = "perhaps a pickle, which is never loaded"
    expected = f"a {suffix} file" if suffix else "a table or .npy file"
    return f"is truncated, damaged or not {expected} ({cause:.120}). Save it again."


def _open_archive(
    path: Path, suffix: str, default_name: str
) -> tuple[list[str], Callable[[str], Any]]:
    """Return the array names in an archive, and a function that reads an array by name."""
    if suffix in ("", ".npy"):
        files = (
            {default_name: path}
            if suffix
            else {file.stem: file for file in sorted(path.glob("*.npy"))}
        )
        return list(files), lambda name: np.asarray(np.load(files[name], mmap_mode="r"))
    if suffix == ".npz":

        def read_member(name: str) -> Any:
            with zipfile.ZipFile(path) as archive, archive.open(f"{name}.npy") as file:
                return np.lib.format.read_array(file)

        if path.stat().st_size and not zipfile.is_zipfile(path):
            raise ValueError("not a complete zip archive: truncated, or a pickle")
        with zipfile.ZipFile(path) as archive:
            return [name.removesuffix(".npy") for name in archive.namelist()], read_member
    if suffix == ".safetensors":
        file = safe_open(path, framework="pt")
        metadata, tensor_names = file.metadata() or {}, file.keys()

        def read_entry(name: str) -> Any:
            if name in tensor_names:
                return file.get_tensor(name)
            return metadata[name] if name == METADATA_KEY else json.loads(metadata[name])

        return [*tensor_names, *metadata], read_entry
    loaded = torch.load(path, map_location=HOST, weights_only=True, mmap=zipfile.is_zipfile(path))
    loaded = loaded if isinstance(loaded, Mapping) else {default_name: loaded}
    return [str(name) for name in loaded], loaded.__getitem__


def _parse_view(metadata_json: str | bytes | None, origin: ErrorContext) -> dict[str, Any] | None:
    """Check the stored format version, and return the stored view config if there is one."""
    if metadata_json is None:
        return None
    metadata = json.loads(metadata_json)
    if metadata["format"] > FORMAT_VERSION:
        problem = f"has format {metadata['format']}, and this release reads up to {FORMAT_VERSION}."
        raise origin.make_error(None, f"{problem} Upgrade w2s_torch.")
    return metadata.get("view")
