"""Find named arrays among the columns of a table."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from w2s_torch.data.error_context import ErrorContext, format_values
from w2s_torch.data.io.cells import convert_column, stack_columns
from w2s_torch.data.io.table_files import LoadedTable

_LABEL_ARRAYS = ("label", "weak_label", "weak_votes")
_MULTI_COLUMN_ARRAYS = ("strong", "weak", "weak_probs", *_LABEL_ARRAYS)
"""The arrays that may take several columns, such as strong_0, strong_1, …"""


def extract_arrays(table: LoadedTable, origin: ErrorContext) -> tuple[dict[str, Any], ErrorContext]:
    """Convert the columns of each array in `origin.names` that `table` has.

    Args:
        table: The loaded columns.
        origin: The context for error messages, with the selector of each array.

    Returns:
        The [rows, ...] arrays, and `origin` updated with the table's types and class names.
        Several label sources are a dict of arrays by column name.

    Raises:
        InputError: If a name is duplicated, a listed column is absent, or a cell is invalid.
    """
    origin = replace(origin, is_untyped=table.is_untyped)
    arrays: dict[str, Any] = {}
    matches = {}
    for name, selector in origin.names.items():
        if not (columns := match_columns(table.names, name, selector)):
            continue
        if len(set(map(_normalize_name, columns))) < len(columns):
            raise origin.make_error(name, "two columns have this name. Rename one.")
        if isinstance(selector, list | tuple) and len(columns) < len(selector):
            missing_columns = [
                item for item in selector if not match_columns(columns, name, [item])
            ]
            raise origin.make_error(
                name, f"the file has no column {format_values(missing_columns)}. Fix the list."
            )
        matches[name] = columns
        if len(columns) == 1:
            arrays[name] = convert_column(table.columns[columns[0]], name, origin)
        elif name == "weak_votes" or (
            name == "weak_probs" and _has_list_cells(table, columns[0], origin)
        ):
            arrays[name] = {
                key: convert_column(table.columns[key], name, origin) for key in columns
            }
        else:
            arrays[name] = stack_columns({key: table.columns[key] for key in columns}, origin)
    if "classes" in arrays and arrays["classes"].ndim == 2:  # a table repeats it in every row
        arrays["classes"] = arrays["classes"][0]
    suffixes: tuple[str, ...] = ()
    if isinstance(arrays.get("weak_probs"), np.ndarray) and isinstance(
        prefix := origin.names["weak_probs"], str
    ):
        raw_suffixes = (
            column.strip()[len(prefix.rstrip("_")) :] for column in matches["weak_probs"]
        )
        suffixes = tuple(
            re.sub(r"^[\s_.-]|^\[(?=\d+]$)|(?<=\d)]$", "", suffix) for suffix in raw_suffixes
        )
        if len(suffixes) > 1 and not all(map(str.isdecimal, suffixes)):
            arrays.setdefault("classes", np.array(suffixes))
    class_names = _get_class_label_names(table.metadata, matches)
    return arrays, replace(origin, class_names=class_names, probability_suffixes=suffixes)


def match_columns(columns: list[str], name: str, selector: Any) -> list[str]:
    """Find the columns that make up an array.

    Matching ignores case, and treats spaces and hyphens as underscores.

    Args:
        columns: The table's column names.
        name: The array's standard name.
        selector: A column name, a prefix of numbered columns, or a list of column names.

    Returns:
        The matching column names, in the array's order.
    """
    keys = [(_normalize_name(column), column) for column in columns]
    is_list = isinstance(selector, list | tuple)
    targets = [_normalize_name(item) for item in (selector if is_list else [selector])]
    exact = [column for target in targets for key, column in keys if key == target]
    if exact or is_list or name not in _MULTI_COLUMN_ARRAYS:
        return exact
    prefix = re.escape(targets[0].rstrip("_"))
    numbered = [
        (int(match[1]), column)
        for key, column in keys
        if (match := re.fullmatch(rf"{prefix}[_.\[]?(\d+)]?", key))
    ]
    if numbered or name != "weak_probs":
        return [column for _, column in sorted(numbered)]
    return [column for key, column in keys if re.match(rf"{prefix}[_.].", key)]


def is_column_requested(column: str, selectors: Mapping[str, Any]) -> bool:
    """Return whether `column` matches any of `selectors`, which are keyed by array name."""
    return any(match_columns([column], name, selector) for name, selector in selectors.items())


def _has_list_cells(table: LoadedTable, column: str, origin: ErrorContext) -> bool:
    """Return whether a `weak_probs` column holds all of one source's probabilities in each cell."""
    cells_origin = replace(origin, names={"weak_probs": column})
    return convert_column(table.columns[column], "weak_probs", cells_origin).ndim > 1


def _normalize_name(name: Any) -> str:
    return re.sub(r"[\s_-]+", "_", str(name).strip().casefold())


def _get_class_label_names(
    metadata: Mapping[bytes, bytes], matches: Mapping[str, list[str]]
) -> dict[str, tuple[str, ...]]:
    """Return the Hugging Face ClassLabel names of the label arrays, by class index."""
    features = json.loads(metadata.get(b"huggingface", "{}")).get("info", {}).get("features", {})
    class_names = {}
    for name in _LABEL_ARRAYS:
        feature = features.get(matches[name][0]) if name in matches else None
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
            names = tuple(feature.get("names") or ())
            if names != tuple(map(str, range(len(names)))):  # these only repeat the indices
                class_names[name] = names
    shared_names = next(iter(class_names.values()), None)
    return dict.fromkeys(_LABEL_ARRAYS, shared_names) | class_names if shared_names else {}
