"""How the columns of a table form the questions of a choice task."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from w2s_torch.data.error_context import MissingColumnError, format_values
from w2s_torch.data.text_layout import TextLayout, parse_text_cell
from w2s_torch.utils.errors import InputError
lazy from w2s_torch.data.choices import Choices
lazy from w2s_torch.data.io.reading import LoadedArrays

_UNSEPARATED_STRINGS = re.compile(r"""['"]\s+['"]""")


@dataclass(frozen=True)
class ChoiceColumns:
    """The columns that hold each row's prompt and choices.

    Attributes:
        choices: A column of lists, or one column for each choice, of which empty cells at the end
            of a row are skipped.
        prompt: The prompt's column, or None.
        template: A string with `{column}` fields that forms the prompt, in place of `prompt`.
        requires_prompt: Whether a table without the column `prompt` is an error.

    Raises:
        InputError: A setting is not a column name, or the template is malformed.
    """

    choices: str | Sequence[str]
    prompt: str | None = None
    template: str | None = None
    requires_prompt: bool = True

    def __post_init__(self) -> None:
        names = self._choice_names
        if not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
            raise InputError(f"The choice columns {self.choices} must be distinct column names.")
        for key, value in (("columns.prompt", self.prompt), ("template", self.template)):
            if not isinstance(value, str | None):
                raise InputError(
                    f"data.{key}={value} must be one string. To combine columns, write "
                    "\"data.template='{context} {question}'\"."
                )
        prompt_names = self._prompt_layout.column_names if self._prompt_layout else []
        for name in sorted(set(prompt_names) & set(names)):
            raise InputError(
                f"The column {name!r} is both a choice and a part of the prompt, which could "
                "reveal the label. Remove it from data.template or data.columns.prompt."
            )

    @property
    def _choice_names(self) -> list[str]:
        return list(self.choices) if isinstance(self.choices, list | tuple) else [self.choices]  # type: ignore[list-item]

    @cached_property
    def _prompt_layout(self) -> TextLayout | None:
        if self.template is not None:
            return TextLayout(template=self.template)
        return None if self.prompt is None else TextLayout(self.prompt)

    @property
    def selectors(self) -> dict[str, str]:
        """The selectors with which `read_arrays` reads the columns."""
        prompt_selectors = self._prompt_layout.selectors if self._prompt_layout else {}
        return prompt_selectors | {f"text:{name}": name for name in self._choice_names}

    def describe(self, contents: LoadedArrays) -> dict[str, Any]:
        """Return the arguments of the `ChoiceColumns` that reads new rows as `contents` is read."""
        choices = self.choices if isinstance(self.choices, str) else list(self.choices)
        prompt = self.prompt if "text" in contents.arrays else None
        return {"choices": choices, "prompt": prompt, "template": self.template}

    def read_choices(self, contents: LoadedArrays, *, parse_chats: bool = True) -> Choices:
        """Read the questions of a table.

        Args:
            contents: The table, read with `selectors`.
            parse_chats: Whether a cell with the text of a list of messages is a chat.

        Returns:
            The choices of each row, in the table's order.

        Raises:
            InputError: A column is missing, or a row has no choice or one that is not text.
        """
        origin, prompts = contents.origin, None
        has_prompt = self.template is not None or "text" in contents.arrays
        required = self._choice_names + ([self.prompt] if self.requires_prompt else [])
        for name in filter(None, required):
            if f"text:{name}" not in contents.arrays and not (name == self.prompt and has_prompt):
                raise MissingColumnError(
                    f"{origin.file}: there is no {name!r} among "
                    f"{format_values(contents.available_names)}. "
                    f"Set {origin.format_key('columns')} to the table's names."
                )
        if self._prompt_layout and has_prompt:
            prompts = self._prompt_layout.read_rows(
                contents, parse_chats=parse_chats, allow_empty=True
            )
        names = [f"text:{name}" for name in self._choice_names]
        columns = [np.asarray(contents.arrays[name], dtype=object).tolist() for name in names]
        questions = []
        for row, cells in enumerate(zip(*columns, strict=True)):
            if len(names) == 1 and (cells := _parse_list(cells[0])) is None:
                problem = f"{columns[0][row]!r:.40} is not a list. Give a JSON list of choices."
                raise origin.make_error(names[0], problem, row)
            keys = names * len(cells) if len(names) == 1 else names
            choices = [
                parse_text_cell(cell, origin, key, row, parse_chats=parse_chats, allow_numbers=True)
                for key, cell in zip(keys, cells, strict=True)
            ]
            while len(names) > 2 and len(choices) > 1 and choices[-1] == "":
                choices.pop()
            questions.append(choices)
        return Choices(questions, prompts)


def parse_list_column(cells: np.ndarray) -> np.ndarray:
    """Return [rows] objects: each cell's list of items, None if it is empty, or else the cell."""
    values = (None if cell == "" else _parse_list(cell) or cell for cell in cells.tolist())
    return np.fromiter(values, dtype=object, count=len(cells))


def _parse_list(cell: Any) -> Any:
    """Return the items of a list, of its JSON or Python text, or of a struct's field `text`."""
    if isinstance(cell, str):
        with suppress(RecursionError, ValueError):
            return _get_items(json.loads(cell))
        with suppress(MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
            items = _get_items(ast.literal_eval(cell.strip()))
            # NumPy prints no commas, and Python would join those strings into one.
            return (
                None if items and len(items) == 1 and _UNSEPARATED_STRINGS.search(cell) else items
            )
    return _get_items(cell)


def _get_items(value: Any) -> list[Any] | None:
    value = value.get("text") if isinstance(value, Mapping) else value
    return list(value) if isinstance(value, list | tuple | np.ndarray) else None
