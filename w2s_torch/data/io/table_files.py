"""Load the columns of a table, from a file of any supported format or a directory of shards."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import zipfile
from collections.abc import Callable
from compression import zstd
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
lazy import pyarrow.dataset as ds

from w2s_torch.data.io.delimited import TableOptions, read_delimited, read_workbook
from w2s_torch.data.splits import SPLIT_NAMES
from w2s_torch.utils.errors import InputError

TABLE_FORMATS = {
    **dict.fromkeys((".csv", ".tsv", ".txt"), "delimited"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), "workbook"),
}
"""The format of each suffix. Files with other suffixes are identified by their first bytes."""
_SIGNATURES = {
    b"PAR1": "parquet",
    b"ARROW1": "arrow",
    b"\xff\xff\xff\xff": "arrow",
    b"PK\x03\x04": "workbook",
    b"{": "json",
    b"[": "json",
}
_SIDECAR_SUFFIXES = ("", ".json", ".md", ".txt", ".yaml", ".lock")


class LoadedTable(NamedTuple):
    """The columns of a table.

    Attributes:
        columns: An Arrow array or a list for each name. Unrequested columns may be absent.
        names: The names of all columns, in file order, with any duplicates.
        metadata: The Arrow schema's metadata.
        is_untyped: Whether the format stores every cell as text.
    """

    columns: dict[str, Any]
    names: list[str]
    metadata: dict[bytes, bytes]
    is_untyped: bool = False


def load_table(path: Path, options: TableOptions) -> LoadedTable:
    """Load a table from a file, which may be compressed, or from a directory of shards.

    Args:
        path: The file or directory.
        options: How to read the table.

    Returns:
        The requested columns, the names of all columns, and the schema metadata.

    Raises:
        InputError: If the format is unknown, an option does not apply to it, or parsing fails.
    """
    if path.is_dir():
        check_text_options("shards", options)
        return _wrap_table(*_read_shards(path, options))
    suffix, source = _decompress(path)
    file_format = TABLE_FORMATS.get(suffix) or _detect_format(source, options)
    check_text_options(file_format, options)
    if file_format in ("parquet", "arrow"):
        return _wrap_table(*_read_columnar(source, file_format, options))
    content = source.read_bytes() if isinstance(source, Path) else source
    if file_format == "workbook":
        table = read_workbook(content, options)
    else:
        content = content.decode(options.encoding).lstrip("\ufeff").encode()
        if file_format == "json":
            columns = _parse_json(content, path)
            return LoadedTable(columns, list(columns), {})
        table = read_delimited(content, suffix, options)
    return _wrap_table(table, table.column_names)._replace(is_untyped=True)


def check_text_options(file_format: str, options: TableOptions) -> None:
    """Check that `options.header` and `options.encoding` apply to a format.

    Args:
        file_format: A value of `TABLE_FORMATS`, `shards` or `archive`.
        options: How to read the table.

    Raises:
        InputError: If the encoding is unknown, or an option is set that the format does not use.
    """
    origin = options.origin
    try:
        is_utf8 = codecs.lookup(str(options.encoding)).name.startswith("utf-8")
    except LookupError:
        setting = f"{origin.format_key('encoding')}={options.encoding}"
        raise InputError(f"{setting} is unknown. Try utf-8, cp1252 or utf-16.") from None
    if not is_utf8 and file_format not in ("delimited", "json"):
        problem = f"{origin.format_key('encoding')} applies only to CSV, TSV and JSON files."
        raise origin.make_error(None, f"{problem} Remove it.")
    if options.header is not None and file_format not in ("delimited", "workbook"):
        problem = f"{origin.format_key('header')} applies only to CSV, TSV and workbooks."
        raise origin.make_error(
            None, f"{problem} Use {origin.format_key('columns')} to map column names."
        )


def list_shards(directory: Path) -> list[Path]:
    """List the Parquet and Arrow files of a directory, recursively.

    Args:
        directory: The table's root directory.

    Returns:
        The files in natural order, with part 2 before part 10.
    """
    shards = [path for path in _list_data_files(directory) if _is_shard(path)]
    return sorted(
        shards, key=lambda path: re.sub(r"\d+", lambda match: match[0].zfill(20), str(path))
    )


def is_table_directory(path: Path) -> bool:
    """Check whether a path is a sharded table.

    Args:
        path: The path to inspect.

    Returns:
        Whether it is a directory that contains only Parquet or Arrow shards and their metadata.
    """
    files = _list_data_files(path)
    return any(map(_is_shard, files)) and all(
        _is_shard(file) or file.suffix.lower() in _SIDECAR_SUFFIXES for file in files
    )


def _list_data_files(directory: Path) -> list[Path]:
    """List files, except hidden ones, Spark's markers and the caches of Hugging Face datasets."""
    return [
        path
        for path in directory.rglob("*")
        if path.is_file()
        and not path.match("cache-*.arrow")
        and not any(part.startswith((".", "_")) for part in path.relative_to(directory).parts)
    ]


def _is_shard(path: Path) -> bool:
    return TABLE_FORMATS.get(path.suffix.lower()) in ("parquet", "arrow")


def _decompress(path: Path) -> tuple[str, Path | bytes]:
    """Return the table's own suffix, and its decompressed bytes or else `path`."""
    decompressors: dict[str, Callable[[bytes], bytes]] = {
        ".gz": gzip.decompress,
        ".bz2": bz2.decompress,
        ".xz": lzma.decompress,
        ".zst": zstd.decompress,
    }
    suffix = path.suffix.lower()
    if suffix in decompressors:
        return Path(path.stem).suffix.lower(), decompressors[suffix](path.read_bytes())
    if suffix != ".zip":
        return suffix, path
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not re.search(r"^__MACOSX|/$", name)]
        if len(names) != 1:
            raise InputError(f"{path} contains {len(names)} files. Extract it, and name one table.")
        return Path(names[0]).suffix.lower(), archive.read(names[0])


def _open_source(source: Path | bytes) -> pa.NativeFile:
    return pa.OSFile(str(source)) if isinstance(source, Path) else pa.BufferReader(source)


def _detect_format(source: Path | bytes, options: TableOptions) -> str:
    with _open_source(source) as file:
        prefix = file.read(1024).removeprefix(codecs.BOM_UTF8).lstrip()
    for signature, file_format in _SIGNATURES.items():
        if prefix.startswith(signature):
            return file_format
    if re.search("[\0-\x08]", prefix.decode(options.encoding, errors="replace")):
        raise InputError(
            f"{options.origin.file} has an unknown format. Give one of "
            f"{', '.join(TABLE_FORMATS)}, .npz, .safetensors, .pt, or a directory of .npy files."
        )
    return "delimited"


def _wrap_table(table: pa.Table, names: list[str]) -> LoadedTable:
    columns = dict(zip(table.column_names, table.columns, strict=True))
    return LoadedTable(columns, names, table.schema.metadata or {})


def _read_columnar(
    source: Path | bytes, file_format: str, options: TableOptions
) -> tuple[pa.Table, list[str]]:
    """Return the requested columns of a Parquet or Arrow file, and the names of all columns."""
    with _open_source(source) as file:
        if file_format == "parquet":
            parquet = pq.ParquetFile(file)
            names = parquet.schema_arrow.names
            table = parquet.read(list(filter(options.is_requested, names)))
        else:
            is_stream = file.read(6) != b"ARROW1"
            file.seek(0)
            table = (pa.ipc.open_stream if is_stream else pa.ipc.open_file)(file).read_all()
            names = table.column_names
            table = table.select([i for i, name in enumerate(names) if options.is_requested(name)])
    for index in (table.schema.pandas_metadata or {}).get("index_columns", []):
        # pandas stores a RangeIndex in the metadata, and any other index as a column.
        if isinstance(index, dict) and index["name"] not in (None, *names):
            values = range(index["start"], index["stop"], index["step"])
            if len(values) == len(table):
                table = table.append_column(str(index["name"]), pa.array(values))
                names = [*names, str(index["name"])]
    return table, names


def _read_shards(directory: Path, options: TableOptions) -> tuple[pa.Table, list[str]]:
    """Concatenate the shards. Hive partition keys and the splits in their paths become columns."""
    if not (paths := list_shards(directory)):
        raise InputError(
            f"{directory} is a directory with no .npy, Parquet or Arrow files. Name one file."
        )
    splits = [find_split_name(path.relative_to(directory).as_posix()) for path in paths]
    has_splits = len(set(splits)) > 1
    tables = []
    all_names: dict[str, None] = {}
    first_shards: dict[str | None, tuple[Path, set[str]]] = {}
    for path, split, keys in zip(paths, splits, _get_partition_keys(paths, directory), strict=True):
        table, names = _read_columnar(path, TABLE_FORMATS[path.suffix.lower()], options)
        first_path, first_names = first_shards.setdefault(split, (path, set(names)))
        if set(names) != first_names:
            raise InputError(
                f"{path} and {first_path} have different columns, so they are not shards of one "
                "table. Name one file, or move the other out of the directory."
            )
        if has_splits:
            keys = {"split": split or path.relative_to(directory).as_posix()} | keys
        for name, value in keys.items():
            if name not in map(str.lower, names):
                table = table.append_column(name, pa.repeat(value, len(table)))
        tables.append(table)
        all_names |= dict.fromkeys([*names, *table.column_names])
    return pa.concat_tables(tables, promote_options="permissive"), list(all_names)


def find_split_name(name: str) -> str | None:
    """Return the first word of `name` that names a split, as in `train-00000`, or None."""
    words = re.findall("[a-z]+", name.lower())
    return next((word for word in words if word in SPLIT_NAMES), None)


def _get_partition_keys(paths: list[Path], directory: Path) -> list[dict[str, Any]]:
    if not any("=" in str(path.parent.relative_to(directory)) for path in paths):
        return [{} for _ in paths]
    dataset = ds.dataset(
        [str(path.absolute()) for path in paths],
        format=TABLE_FORMATS[paths[0].suffix.lower()],
        partitioning="hive",
        partition_base_dir=str(directory.absolute()),
    )
    return [
        ds.get_partition_keys(fragment.partition_expression) for fragment in dataset.get_fragments()
    ]


def _parse_json(content: bytes, path: Path) -> dict[str, list[Any]]:
    """Return the columns of JSON Lines, or of one JSON document of records or of columns."""
    try:
        records = _extract_records(json.loads(content), path)
    except json.JSONDecodeError as error:
        if content.lstrip().startswith((b"[", b"{\n", b"{\r")):
            problem = f"{path}, line {error.lineno}: invalid JSON ({error.msg})."
            raise InputError(f"{problem} Check that the file is complete.") from None
        records = _parse_json_lines(content, path)
    if not records:
        raise InputError(f"{path} is empty.")
    names = dict.fromkeys(name for record in records for name in record)
    return {str(name): [record.get(name) for record in records] for name in names}


def _parse_json_lines(content: bytes, path: Path) -> list[dict[str, Any]]:
    records = []
    for line_number, line in enumerate(io.TextIOWrapper(io.BytesIO(content), "utf-8"), 1):
        if line.strip():
            try:
                records.append(dict(json.loads(line).items()))
            except AttributeError, ValueError:
                problem = f"{path}, line {line_number}: not a complete JSON object."
                raise InputError(f"{problem} Write one object per line.") from None
    return records


def _extract_records(document: Any, path: Path) -> list[dict[str, Any]]:
    """Return a dict for each row of `document`, in any layout of `DataFrame.to_json` but index."""
    match document:
        case {"columns": list(names), "data": list(rows)}:
            return [dict(zip(names, row, strict=True)) for row in rows]
        case {"data": [dict(), *_] as rows} | ([*_] as rows):
            if not all(isinstance(row, dict) for row in rows):
                raise InputError(f"{path}: each item of the JSON list must be an object.")
            return list(rows)
        case dict() if path.suffix.lower() in (".jsonl", ".ndjson"):
            return [document]
        case dict() if all(isinstance(column, dict) for column in document.values()):
            keys = dict.fromkeys(key for column in document.values() for key in column)
            return [{name: column.get(key) for name, column in document.items()} for key in keys]
        case dict() if all(isinstance(column, list) for column in document.values()):
            classes = {"classes": document.pop("classes")} if "classes" in document else {}
            if len({len(column) for column in document.values()}) > 1:
                raise InputError(f"{path}: the JSON lists differ in length. Give one item per row.")
            rows = zip(*document.values(), strict=True)
            return [dict(zip(document, row, strict=True)) | classes for row in rows]
        case dict():
            return [document]
    raise InputError(f"{path} contains no table. Write a JSON list with an object for each row.")
