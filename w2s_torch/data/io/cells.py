"""Convert table columns to NumPy arrays, parsing numbers and list-valued cells."""

import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from w2s_torch.data.error_context import ErrorContext

_NUMERIC_ARRAYS = ("strong", "weak", "weak_probs")
_LABEL_ARRAYS = ("label", "weak_label", "weak_votes", "classes")
_REPR_WRAPPER = r"\b(?:np\.\w+|array|tensor)\(|,\s*(?:dtype|device)=[^,)]+"
"""What `repr` puts around numbers, as in np.float32(0.5) or array([0.5], dtype=float32)."""
_LIST_ITEM = re.compile(
    r"""'([^']*)'|"([^"]*)"|([+-]?\d+\.?\d*(?:e[+-]?\d+)?|true|false|nan|none|null)\b\.?""",
    re.IGNORECASE,
)
_KEYWORDS = {"true": True, "false": False, "nan": None, "none": None, "null": None}


def convert_column(values: Any, name: str, origin: ErrorContext) -> NDArray:
    """Convert one table column to a NumPy array.

    Args:
        values: A chunked Arrow array, or a list.
        name: The array that it holds, such as `strong` or `label`.
        origin: The context for error messages.

    Returns:
        [rows] scalars, or [rows, d] if the cells are lists or the text of lists.

    Raises:
        InputError: If lists differ in length, or a feature is not a number.
    """
    if isinstance(values, list) and name in _NUMERIC_ARRAYS:
        values = _to_arrow(values, name, origin)
    if isinstance(values, pa.ChunkedArray):
        values = _cast_to_basic_type(values)
        is_list = pa.types.is_nested(values.type) and not pa.types.is_struct(values.type)
        if is_list and not name.startswith("text"):  # chat messages stay lists of any length
            return _stack_lists(values, name, origin)
        if not values.null_count and pa.types.is_primitive(values.type):
            return values.to_numpy()
        if name in _NUMERIC_ARRAYS and _is_text(values):
            return _parse_numeric_text(values, name, origin)
        values = (pc.utf8_ltrim(values, " ") if origin.is_untyped else values).to_pylist()
    if name in _LABEL_ARRAYS:
        values = _parse_label_lists(values)
        if any(isinstance(value, list) for value in values):
            return _stack_lists(_to_arrow(values, name, origin), name, origin)
    return np.fromiter(values, dtype=object, count=len(values))


def stack_columns(columns: dict[str, Any], origin: ErrorContext) -> NDArray:
    """Stack numeric columns into a matrix.

    Args:
        columns: A chunked Arrow array or a list of length `rows` for each column name.
        origin: The context for error messages.

    Returns:
        [rows, len(columns)] numbers, with NaN for an empty cell.

    Raises:
        InputError: If a cell is not a number.
    """
    origin = ErrorContext(origin.file)  # messages name the column, not the array
    arrays = [
        _parse_numbers(_cast_to_basic_type(_to_arrow(values, name, origin)), name, origin, 1)
        for name, values in columns.items()
    ]
    return np.stack(arrays, axis=1)


def _to_arrow(values: Any, name: str, origin: ErrorContext) -> pa.ChunkedArray:
    try:
        return values if isinstance(values, pa.ChunkedArray) else pa.chunked_array([values])
    except pa.ArrowException, OverflowError:
        problem = "must contain a number in every row, or a list of numbers in every row."
        raise origin.make_error(name, problem) from None


def _cast_to_basic_type(values: pa.ChunkedArray) -> pa.ChunkedArray:
    """Cast dictionaries and string views to plain types, which every compute function takes."""
    if pa.types.is_dictionary(values.type):
        values = values.cast(values.type.value_type)
    return values.cast(pa.large_string()) if pa.types.is_string_view(values.type) else values


def _is_text(values: pa.ChunkedArray) -> bool:
    return pa.types.is_string(values.type) or pa.types.is_large_string(values.type)


def _has_match(values: pa.ChunkedArray, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(values, pattern)).as_py())


def _parse_numeric_text(values: pa.ChunkedArray, name: str, origin: ErrorContext) -> NDArray:
    """Parse cells such as 0.1, [0.1, 0.2], [0.1 0.2] or [np.float32(0.1), np.float32(0.2)]."""
    if not _has_match(values, r"[\[{]|\(.*,"):
        return _parse_numbers(values, name, origin, 1)
    if _has_match(values, r"\("):
        values = pc.replace_substring_regex(values, rf"{_REPR_WRAPPER}|[()]", "")
    values = pc.utf8_trim(values, "[]{}, \t\r\n")
    if pc.all(pc.match_substring(values, ",")).as_py():
        return _stack_lists(pc.split_pattern(values, ","), name, origin)
    values = pc.ascii_split_whitespace(pc.replace_substring(values, ",", " "))
    return _stack_lists(values, name, origin)


def _parse_label_lists(cells: list[Any]) -> list[Any]:
    """Parse `cells` if each one is empty or the text of a list; otherwise return them as is."""
    parsed: dict[str, list[Any] | None] = {"": None, "nan": None, "NaN": None, "NA": None}
    has_lists = False
    for cell in cells:
        if cell is None or (isinstance(cell, str) and cell in parsed):
            continue
        if not isinstance(cell, str) or (items := _parse_list(cell)) is None:
            return cells
        parsed[cell], has_lists = items, True
    return [parsed.get(cell) for cell in cells] if has_lists else cells


def _parse_list(cell: str) -> list[Any] | None:
    """Parse a list or tuple of literals. Return None for other text, such as (0, 5] or [spam]."""
    if not re.fullmatch(r"\[.*]|\(.*,.*\)|(array|tensor)\(\[.*\)", cell.strip(), re.DOTALL):
        return None
    text = re.sub(_REPR_WRAPPER, "", re.sub(r"\bnp\.(True|False)_", r"\1", cell))
    if re.search(r"[^\[\](),\s]", _LIST_ITEM.sub("", text)) or re.search(r"\[\d+-\d+]", text):
        return None
    items: list[Any] = []
    for single_quoted, double_quoted, literal in _LIST_ITEM.findall(text):
        if not literal:
            items.append(single_quoted or double_quoted)
        else:
            items.append(_KEYWORDS[word] if (word := literal.lower()) in _KEYWORDS else float(word))
    return items


def _stack_lists(values: pa.ChunkedArray, name: str, origin: ErrorContext) -> NDArray:
    lengths = pc.list_value_length(values).fill_null(0).to_numpy()
    width = int(np.bincount(lengths[lengths > 0], minlength=1).argmax())
    is_missing = (lengths == 0) & (name not in _NUMERIC_ARRAYS)
    if (is_ragged := (lengths != width) & ~is_missing).any():
        row = int(is_ragged.argmax())
        problem = f"has {lengths[row]} values where most rows have {width}. Use equal lengths."
        hint = " A multilabel row has a 0 or 1 for every class." if name.endswith("label") else ""
        raise origin.make_error(name, problem + hint, row)
    flat = _cast_to_basic_type(pc.list_flatten(values))
    if pa.types.is_nested(flat.type):
        raise origin.make_error(name, "contains lists of lists. Give one flat list in each row.")
    items = (
        _parse_numbers(flat, name, origin, width) if name in _NUMERIC_ARRAYS else flat.to_numpy()
    )
    if not is_missing.any():
        return items.reshape(len(lengths), width)
    padded = np.full((len(lengths), width), None)
    padded[~is_missing] = items.reshape((~is_missing).sum(), width)
    return padded


def _parse_numbers(values: pa.ChunkedArray, name: str, origin: ErrorContext, width: int) -> NDArray:
    """Return the cells as numbers, and empty ones as NaN. Each row has `width` cells."""
    if not _is_text(values):
        return values.to_numpy()
    cells = values = pc.utf8_trim_whitespace(values)
    try:
        return cells.cast(pa.float64()).to_numpy()
    except pa.ArrowInvalid:
        pass
    # A comma is a decimal mark if no cell has a point, and some cell cannot mean thousands.
    if _has_match(cells, r",(\d{0,2}|\d{4,})($|[eE])|^[+−-]?0,|\d{4},") and not _has_match(
        cells, r"\."
    ):
        cells = pc.replace_substring(cells, ",", ".")
    for pattern, replacement in (
        ("−", "-"),
        ("^(|NA)$", "nan"),
        ("(?i)^true$", "1"),
        ("(?i)^false$", "0"),
    ):
        cells = pc.replace_substring_regex(cells, pattern, replacement)
    is_valid = pc.match_substring_regex(
        cells, r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|nan|inf(inity)?)$"
    )
    if (index := pc.index(is_valid, False).as_py()) >= 0:
        cell = values[index].as_py()
        hint = "Use the format -1234.5."
        if cell == "...":
            hint = "The array was abbreviated when printed. Save it with .tolist(), or as Parquet."
        raise origin.make_error(name, f"{cell!r:.40} is not a valid number. {hint}", index // width)
    return cells.cast(pa.float64()).to_numpy()
