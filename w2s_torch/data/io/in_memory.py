"""Read named arrays from a Hugging Face dataset, a DataFrame or a dict of columns."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from w2s_torch.data.error_context import ErrorContext
from w2s_torch.data.io.column_matching import extract_arrays, is_column_requested
from w2s_torch.data.io.reading import LoadedArrays
from w2s_torch.data.io.table_files import LoadedTable, find_split_name
from w2s_torch.utils.errors import InputError


def read_in_memory(table: Any, selectors: Mapping[str, Any], name: str) -> LoadedArrays:
    """Read named arrays from a table that is a Python object.

    Args:
        table: A Hugging Face `Dataset` or `DatasetDict`, a DataFrame, or a dict of columns. The
            parts of a `DatasetDict` are concatenated, and their keys become the column `split`.
        selectors: For each standard array name, the table's column name, prefix or column list.
        name: What error messages call the table.

    Returns:
        The requested arrays that the table has.

    Raises:
        InputError: `table` has another type or no rows, or a cell is invalid.
    """
    if isinstance(table, Mapping) and table and all(map(_is_dataset, table.values())):
        loaded = _concatenate_datasets(table, selectors)
    elif _is_dataset(table):
        loaded = _concatenate_datasets({"train": table}, selectors)
    elif isinstance(table, Mapping | pd.DataFrame):
        try:
            frame = pd.DataFrame(table).astype(object)
        except (TypeError, ValueError) as error:
            raise InputError(f"{name} must have columns of equal length ({error}).") from None
        columns = frame.where(frame.notna(), None).rename(columns=str).to_dict("list")
        loaded = LoadedTable(columns, list(map(str, frame.columns)), {})
    else:
        raise InputError(
            f"{name} must be a Dataset, a DatasetDict, a DataFrame or a dict of columns "
            f"(got {type(table).__name__}). Load a streaming dataset with streaming=False."
        )
    arrays, origin = extract_arrays(loaded, ErrorContext(name, dict(selectors)))
    if arrays and not any(map(len, arrays.values())):
        raise InputError(f"{name} has no rows.")
    return LoadedArrays(arrays, origin, loaded.names)


def _is_dataset(value: Any) -> bool:
    return hasattr(value, "features") and hasattr(value, "__len__")


def _concatenate_datasets(parts: Mapping[str, Any], selectors: Mapping[str, Any]) -> LoadedTable:
    names = list(dict.fromkeys(name for part in parts.values() for name in part.column_names))
    columns: dict[str, list[Any]] = {
        name: [] for name in names if is_column_requested(name, selectors)
    }
    for part in parts.values():
        present_names = [name for name in columns if name in part.column_names]
        values = part.with_format(None).select_columns(present_names)[:]
        for name, column in columns.items():
            column.extend(values.get(name, [None] * len(part)))
    if len(parts) > 1 and "split" not in map(str.lower, names):
        names.append("split")
        columns["split"] = [
            split
            for key, part in parts.items()
            for split in [find_split_name(key) or key] * len(part)
        ]
    return LoadedTable(columns, names, next(iter(parts.values())).features.arrow_schema.metadata)
