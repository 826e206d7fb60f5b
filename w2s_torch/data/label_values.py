"""Normalize the values of one label array, whether numbers, strings or spreadsheet cells."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from w2s_torch.data.error_context import ErrorContext

_NAN_MARKERS = {"nan", "na", "n/a", "#n/a", "<na>"}
"""How NumPy, R, spreadsheets and pandas write a missing number."""
_MISSING_MARKERS = _NAN_MARKERS | {"null", "none", "?", "-"}
"""Strings that may be a class or a missing label."""
_INTEGER = re.compile(r"[+-]?(0|[1-9]\d*)")
_REAL_NUMBER = re.compile(
    r"[+-]?((0|[1-9]\d*)?[.,]\d+(e[+-]?\d+)?|\de[+-]\d+|(0|[1-9]\d*)\.0*e\+\d+)"
)


class FactorizedLabels(NamedTuple):
    """A factorized label array: entry i has `unique_values[inverse[i]]`, or None if unlabeled."""

    inverse: NDArray
    unique_values: list[Any]

    @property
    def observed_labels(self) -> set[Any]:
        """The distinct labels, without None."""
        return set(self.unique_values) - {None}

    def find_first_row(self, value: Any) -> int:
        """Return the index of the first row whose label is `value`."""
        is_match = np.array([item == value for item in self.unique_values])[self.inverse]
        return int(np.unravel_index(is_match.argmax(), is_match.shape)[0])

    def to_class_indices(self, classes: Sequence[Any]) -> NDArray:
        """Return each row's index in `classes`, or −1 if its label is not among them."""
        class_indices = {value: index for index, value in enumerate(classes)}
        return np.array([class_indices.get(value, -1) for value in self.unique_values])[
            self.inverse
        ]


def factorize_labels(
    values: NDArray, name: str, unlabeled: Any, origin: ErrorContext, parse_cells: bool
) -> FactorizedLabels:
    """Normalize each distinct value of the array `name`; raise `InputError` for an invalid type."""
    try:
        inverse, raw_values = pd.factorize(values.ravel())
    except TypeError:
        problem = "contains lists. For multilabel data, give a [rows, k] array of 0 and 1."
        raise origin.make_error(name, problem) from None
    unique_values = [
        None if _is_unlabeled(value, unlabeled) else value
        for value in map(normalize_label, raw_values)
    ]
    unique_values = _convert_numeric_cells(unique_values, unlabeled, parse_cells)
    if names := origin.class_names.get(name):
        by_index = {-1: None} | {
            index: None if _is_unlabeled(item, unlabeled) else normalize_label(item)
            for index, item in enumerate(names)
        }
        unique_values = [by_index.get(value, value) for value in unique_values]
    # pd.factorize gives nulls the index -1.
    column = FactorizedLabels(inverse.reshape(values.shape), [*unique_values, None])
    for value in unique_values:
        if not isinstance(value, int | str | None):
            problem = "is not a valid class. Use integers, booleans or strings."
            hint = " A teacher's probabilities go in weak_probs." * (name != "label")
            if parse_cells and name == "label":
                hint = " Codes such as 1.2 are strings in Parquet, or if 'classes' lists them."
            raise origin.make_error(
                name, f"{value!r} {problem}{hint}", column.find_first_row(value)
            )
    return column


def is_missing_marker(value: Any) -> bool:
    """Return whether `value` is a string such as NA, which may be a class or a missing label."""
    return isinstance(value, str) and value.lower() in _MISSING_MARKERS


def normalize_label(value: Any) -> Any:
    """Convert a label to a Python bool, int, float or str, or to None if it is empty."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value).strip() or None  # é has two encodings
    return int(value) if isinstance(value, float) and value.is_integer() else value


def parse_cell(cell: Any) -> Any:
    """Return the number or boolean that `cell` spells, or else `cell`. 007 stays a string."""
    if not isinstance(cell, str):
        return cell
    text = cell.lower().replace("−", "-")
    if _INTEGER.fullmatch(text):
        return int(text)
    if _REAL_NUMBER.fullmatch(text) and not text.endswith(",000"):  # 1,000 may be a thousand
        return normalize_label(float(text.replace(",", ".")))
    return {"true": True, "false": False}.get(text, cell)


def _is_unlabeled(value: Any, unlabeled: Any) -> bool:
    if unlabeled is None or unlabeled == "none":
        return False
    marker = str(normalize_label(unlabeled))
    # Hydra parses NaN as a float, and unlabeled=none is reserved, so match these ignoring case.
    if marker.lower() in ("nan", "null", "none"):
        return str(value).lower() == marker.lower()
    return str(value) == marker


def _convert_numeric_cells(cells: list[Any], unlabeled: Any, parse_cells: bool) -> list[Any]:
    """If `cells` are all numbers, booleans or missing markers, replace missing numbers by None.

    With `parse_cells` the other cells become numbers and booleans too.
    """
    parsed = [parse_cell(cell) for cell in cells]
    if any(isinstance(value, str) and not is_missing_marker(value) for value in parsed):
        return cells
    if not parse_cells or (unlabeled == "none" and -1 not in parsed):
        markers = {"nan"}
    else:
        markers = _NAN_MARKERS if unlabeled in (None, "none") else _MISSING_MARKERS
    return [
        None if str(value).lower() in markers or _is_unlabeled(value, unlabeled) else value
        for value in (parsed if parse_cells else cells)
    ]
