"""Write a table of predicted labels as Parquet, CSV or JSON Lines."""

import csv
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from w2s_torch.utils.errors import InputError
from w2s_torch.utils.files import to_jsonable

_SUFFIXES = (".parquet", ".csv", ".jsonl")
_FORMULA_START = re.compile(r"[\t\r\n]|\s*[-=+@\uff0d\uff1d\uff0b\uff20]")
_SIGNED_NUMBER = re.compile(r"[-+][0-9]+(\.[0-9]+)?")
_BATCH_ROW_COUNT = 65_536


def check_label_format(path: Path) -> None:
    """Check that `write_labels` supports an output path.

    Args:
        path: The output file.

    Raises:
        InputError: If the suffix is not .parquet, .csv or .jsonl.
    """
    if path.suffix.lower() not in _SUFFIXES:
        raise InputError(f"output={path} must end in .parquet, .csv or .jsonl.")


def write_labels(path: Path, table: pa.Table) -> int:
    """Write `table` in the format that the suffix of `path` names.

    In CSV, a list is a JSON array, and a string that a spreadsheet would evaluate as a formula is
    prefixed with an apostrophe. The other formats store every value unchanged.

    Args:
        path: The output file.
        table: The predictions, one row per input.

    Returns:
        The number of CSV cells that were prefixed.

    Raises:
        InputError: If the suffix is not .parquet, .csv or .jsonl.
    """
    check_label_format(path)
    if path.suffix.lower() == ".parquet":
        parquet.write_table(table, path)
        return 0
    escaped_count = 0
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix.lower() == ".jsonl":
            for row in _iter_rows(table):
                file.write(json.dumps(to_jsonable(row), default=str) + "\n")
            return 0
        writer = csv.writer(file, quoting=csv.QUOTE_STRINGS, lineterminator="\n")
        csv.writer(file, lineterminator="\n").writerow(map(_format_cell, table.column_names))
        for batch in table.to_batches(_BATCH_ROW_COUNT):
            columns, counts = zip(*map(_format_column, batch.columns), strict=True)
            escaped_count += sum(counts)
            writer.writerows(zip(*columns, strict=True))
    return escaped_count


def _format_column(column: pa.Array) -> tuple[Iterable[Any], int]:
    """Return the CSV cells of `column`, and the number of them that are prefixed."""
    values = column.to_pylist()
    if pa.types.is_primitive(column.type):
        return values, 0
    if hasattr(column, "value_lengths") and not column.null_count:
        items = column.flatten()
        if pa.types.is_floating(items.type) and np.isfinite(items.to_numpy(False)).all():
            return map(str, values), 0  # equal to their JSON
    return map(_format_cell, values), sum(map(_is_formula, values))


def _iter_rows(table: pa.Table) -> Iterator[dict[str, Any]]:
    for batch in table.to_batches(_BATCH_ROW_COUNT):
        yield from batch.to_pylist()


def _is_formula(value: Any) -> bool:
    is_candidate = isinstance(value, str) and _FORMULA_START.match(value) is not None
    return is_candidate and not _SIGNED_NUMBER.fullmatch(value)


def _format_cell(value: Any) -> Any:
    if isinstance(value, list):
        return json.dumps(to_jsonable(value), default=str)
    return f"'{value}" if _is_formula(value) else value
