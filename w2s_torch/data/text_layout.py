"""How the columns of a table form text rows: one column, a pair of columns, or a template."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from string import Formatter
from typing import Any

import numpy as np

from w2s_torch.data.error_context import ErrorContext, MissingColumnError, format_values
from w2s_torch.data.text_rows import (
    TextRow,
    parse_serialized_chat,
    parse_text_row,
)
from w2s_torch.utils.errors import InputError
lazy from w2s_torch.data.io.reading import LoadedArrays

type _Segments = list[tuple[str, str | None]]
"""Literal texts, each with the column whose cell follows it."""


@dataclass(frozen=True)
class TextLayout:
    """The columns that form each row, and how they are combined.

    Attributes:
        columns: One column, or the prompt's and the answer's. Not used with a `template`.
        template: A string with `{column}` fields, or one for the prompt and one for the answer.
            `{{` and `}}` are literal braces. A field is only a column name; nothing is evaluated.

    Raises:
        InputError: There are more than two parts, or the template is malformed or has no field.

    Examples:
        >>> TextLayout(template="Q: {question} A: {answer}").column_names
        ['question', 'answer']
    """

    columns: str | Sequence[str] = "text"
    template: str | Sequence[str] | None = None

    def __post_init__(self) -> None:
        if not self.column_names:
            raise InputError(
                f"data.template={self.template!r} names no column. Put each column's name in "
                "braces, as in \"data.template='Q: {question} A: {answer}'\"."
            )

    @cached_property
    def _parts(self) -> list[_Segments]:
        if self.template is None:
            return [[("", column)] for column in _list_parts("columns.text", self.columns)]
        return [_parse_template(part) for part in _list_parts("template", self.template)]

    @property
    def column_names(self) -> list[str]:
        """The distinct columns that the layout reads, in order."""
        return list(dict.fromkeys(name for part in self._parts for _, name in part if name))

    @property
    def is_single_column(self) -> bool:
        """Whether each row is one cell, unchanged."""
        return self.template is None and len(self._parts) == 1

    @property
    def selectors(self) -> dict[str, str]:
        """The selectors with which `read_arrays` reads the columns."""
        return {
            "text" if self.is_single_column else f"text:{name}": name for name in self.column_names
        }

    def describe(self) -> dict[str, Any]:
        """Return the entries of a student's `view` from which `TextLayout(**layout)` is built."""
        key, value = (
            ("columns", self.columns) if self.template is None else ("template", self.template)
        )
        layout = {key: value if isinstance(value, str) else list(value)}
        return {} if self.is_single_column else {"layout": layout}

    def read_rows(self, contents: LoadedArrays, **options: bool) -> list[TextRow]:
        """Return one string, pair or chat per row. The arguments are those of `read_cells`."""
        records = self.read_cells(contents, **options)
        return [self.format_row(record, contents.origin, row) for row, record in enumerate(records)]

    def read_cells(
        self, contents: LoadedArrays, *, parse_chats: bool = True, allow_empty: bool = False
    ) -> list[dict[str, TextRow]]:
        """Read the layout's columns. Cells are stripped, and a null is an empty string.

        Args:
            contents: The table, read with `selectors`.
            parse_chats: Whether a cell with the text of a list of messages is a chat.
            allow_empty: Whether one of several columns may be entirely empty.

        Returns:
            The cells of each row, by column name.

        Raises:
            InputError: A column is missing or empty, or a cell cannot be used as text.
        """
        origin, cells = contents.origin, {}
        options = {"parse_chats": parse_chats, "allow_numbers": not self.is_single_column}
        for name, column in self.selectors.items():
            if self.is_single_column:
                contents.require_array(name)
            elif name not in contents.arrays:
                raise MissingColumnError(
                    f"{origin.file}: there is no {column!r} among "
                    f"{format_values(contents.available_names)}. Each row is built from the "
                    f"columns {format_values(self.column_names)}."
                )
            values = np.asarray(contents.arrays[name], dtype=object).tolist()
            cells[column] = [
                parse_text_cell(value, origin, name, row, **options)
                for row, value in enumerate(values)
            ]
            if not any(cells[column]) and (self.is_single_column or not allow_empty):
                raise origin.make_error(name, "is empty. Select a column that contains text.")
        return [dict(zip(cells, row, strict=True)) for row in zip(*cells.values(), strict=True)]

    def format_row(self, cells: dict[str, Any], origin: ErrorContext, row: int) -> TextRow:
        """Combine the cells of one row.

        Args:
            cells: The text row in each column, by name.
            origin: The context for error messages.
            row: The row's index, for error messages.

        Returns:
            A string, a pair or a chat.

        Raises:
            InputError: A pair or a chat would have to be embedded in other text.
        """
        parts: list[Any] = []
        for part in self._parts:
            pieces = [
                piece for text, name in part for piece in (text, name and cells[name]) if piece
            ]
            is_text = all(isinstance(piece, str) for piece in pieces)
            parts.append("".join(pieces) if is_text else pieces[0] if len(pieces) == 1 else None)
        if (text_row := parse_text_row(parts[0] if len(parts) == 1 else parts)) is None:
            problem = "a list of messages or a pair cannot be combined with other text."
            hint = "Use its column alone, or a column of messages as one side of a pair."
            raise origin.make_error(None, f"{problem} {hint}", row)
        return text_row


def parse_text_cell(
    value: Any, origin: ErrorContext, name: str, row: int, *, parse_chats: bool, allow_numbers: bool
) -> TextRow:
    """Convert a table's cell to a stripped string, pair or chat. A null is an empty string.

    Args:
        value: The cell.
        origin: The context for error messages.
        name: The cell's array, for error messages.
        row: The cell's row index, for error messages.
        parse_chats: Whether the text of a list of messages is a chat.
        allow_numbers: Whether a number is converted to text.

    Returns:
        The text row.

    Raises:
        InputError: The cell cannot be used as text.
    """
    if value is None or (isinstance(value, float) and np.isnan(value)):
        return ""
    if isinstance(value, Real) and allow_numbers:
        return str(value)
    if (cell := parse_text_row(value)) is None:
        problem = f"{value!r:.40} is not a string. Give strings, or lists of chat messages."
        raise origin.make_error(name, problem, row)
    if isinstance(cell, tuple):
        prompt, answer = map(_normalize_text, cell)
        return prompt, answer
    if not isinstance(cell, str):
        return cell
    return parse_serialized_chat(_normalize_text(cell)) if parse_chats else _normalize_text(cell)


def _normalize_text(text: str) -> str:
    return text.replace("\r\n", "\n").strip()


def _list_parts(key: str, value: Any) -> list[str]:
    parts = [value] if isinstance(value, str) else value
    if not (
        isinstance(parts, Sequence)
        and len(parts) in (1, 2)
        and all(isinstance(part, str) and part for part in parts)
    ):
        hint = (
            "Quote it, as in \"data.template='{title}: {body}'\"."
            if key == "template"
            else "Combine more columns with data.template."
        )
        raise InputError(
            f"data.{key}={value!r} must be one string, or two for a prompt and an answer. {hint}"
        )
    return list(parts)


def _parse_template(template: str) -> _Segments:
    try:
        segments = list(Formatter().parse(template))
        if any(
            name == "" or specifier or conversion for _, name, specifier, conversion in segments
        ):
            raise ValueError("a field must be a column name and nothing else")
    except ValueError as error:
        raise InputError(
            f"data.template={template!r} is malformed ({error}). Write each field as {{column}}, "
            "and a literal brace as {{ or }}."
        ) from None
    return [(text, name) for text, name, _, _ in segments]
