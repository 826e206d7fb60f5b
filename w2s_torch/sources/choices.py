"""`data=multiple_choice` and `data=preference`: choice tasks from a table or a dataset."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
lazy import torch

from w2s_torch.data.choice_columns import ChoiceColumns, parse_list_column
from w2s_torch.data.error_context import ErrorContext
from w2s_torch.sources.raw import RawData
from w2s_torch.sources.real import resolve_columns
from w2s_torch.sources.text import TextTable
from w2s_torch.utils.errors import InputError
lazy from w2s_torch.data.choice_task import pad_choice_values
lazy from w2s_torch.data.choices import Choices
lazy from w2s_torch.data.teacher_outputs import read_numbers

_SHARED_COLUMNS = ("prompt", "weak_label", "weak_probs", "split", "id", "group")
_LIST_CELLS = "text lists"  # the readers do not convert an array whose name starts with "text"
_SIDES = ("chosen", "rejected")
_SHUFFLE_STREAM = 1  # keeps the coin flips independent of the permutation that draws the splits


@dataclass(frozen=True, kw_only=True)
class _ChoiceTable(TextTable):
    column_names: ClassVar[tuple[str, ...]]

    @abstractmethod
    def _pop_choice_columns(self, selectors: dict[str, Any]) -> Any:
        """Remove the selectors of the choices, and return them as `ChoiceColumns.choices`."""

    def _resolve_layout(self) -> tuple[ChoiceColumns, dict[str, Any]]:
        selectors = resolve_columns(self.columns, self.column_names)
        prompt = selectors.pop("prompt", None)
        is_renamed = prompt not in (None, "prompt")
        if self.template is not None and is_renamed:
            raise InputError(
                f"data.columns.prompt={prompt} has no effect, because data.template forms the "
                "prompt. Remove one of them."
            )
        choices = self._pop_choice_columns(selectors)
        prompt = prompt if self.template is None else None
        return ChoiceColumns(choices, prompt, self.template, is_renamed), selectors  # type: ignore[arg-type]

    def _select_lists(self, selectors: dict[str, Any]) -> dict[str, Any]:
        """Return selectors that read a column of `weak_probs` as lists of any lengths."""
        return {}

    def _read_choices(self) -> tuple[Choices, dict[str, Any], ErrorContext, dict[str, Any]]:
        """Return the choices, the annotations, their context, and the student's description."""
        columns, selectors = self._resolve_layout()
        contents = self._read_table(columns.selectors, selectors | self._select_lists(selectors))
        if _LIST_CELLS in contents.arrays:
            contents.arrays["weak_probs"] = parse_list_column(contents.arrays.pop(_LIST_CELLS))
        choices = columns.read_choices(contents)
        for name, selector in selectors.items():
            if selector != name:
                contents.require_array(name)
        arrays = {name: contents.arrays[name] for name in contents.arrays.keys() & selectors}
        return choices, arrays, contents.origin, {"choice_columns": columns.describe(contents)}


@dataclass(frozen=True, kw_only=True)
class MultipleChoice(_ChoiceTable):
    """A table with `choices`, the index or letter of the correct one, and an optional `prompt`.

    `columns["choices"]` is a column of lists, or a list of columns. The number of choices may vary
    by row. `template` forms the prompt from several columns. A teacher's `weak_label` has the form
    of `label`, and its `weak_probs` has a probability for each choice.

    Examples:
        >>> table = {"prompt": ["2 + 2?"], "choices": [["3", "4"]], "label": [1]}
        >>> MultipleChoice(dataset=table).read().inputs.items
        [('2 + 2?', '3'), ('2 + 2?', '4')]
    """

    column_names: ClassVar = ("choices", "label", *_SHARED_COLUMNS)

    def _pop_choice_columns(self, selectors: dict[str, Any]) -> Any:
        return selectors.pop("choices", None)

    def _select_lists(self, selectors: dict[str, Any]) -> dict[str, Any]:
        name = selectors.get("weak_probs")  # with "_" it matches numbered columns only
        return {_LIST_CELLS: name, "weak_probs": f"{name}_"} if isinstance(name, str) else {}

    def read(self) -> RawData:
        """Read the table.

        Returns:
            The text of each choice, and the annotations of each row.

        Raises:
            InputError: The table is invalid or lacks a column.
        """
        choices, arrays, origin, description = self._read_choices()
        return RawData(choices.flat[:], arrays, origin, (), description, choices.layout)


@dataclass(frozen=True, kw_only=True)
class Preference(_ChoiceTable):
    """A table with a `chosen` and a `rejected` text or chat, and an optional `prompt`.

    A seeded coin flip orders the two sides of each row, and the label is the index of `chosen`.
    A teacher's `weak_label` is the word `chosen` or `rejected`. Its `weak_probs` is the
    probability that `chosen` is better, or the probabilities of `chosen` and `rejected`.

    Examples:
        >>> raw = Preference(dataset={"chosen": ["kind"], "rejected": ["rude"]}).read()
        >>> raw.inputs.items[raw.arrays["label"][0]]
        'kind'
    """

    column_names: ClassVar = (*_SIDES, *_SHARED_COLUMNS)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_defaults(("unlabeled",), "every row of data=preference has a label")

    def _pop_choice_columns(self, selectors: dict[str, Any]) -> Any:
        return [selectors.pop(side, None) for side in _SIDES]

    def read(self) -> RawData:
        """Read the table, and shuffle the sides.

        Returns:
            The text of each side, and the annotations of each row.

        Raises:
            InputError: The table is invalid or lacks a column.
        """
        choices, arrays, origin, description = self._read_choices()
        label = np.random.default_rng([self.seed, _SHUFFLE_STREAM]).integers(2, size=len(choices))
        rows, sides = np.arange(len(label))[:, None], np.stack([label, 1 - label], 1)
        arrays["label"] = label
        if "weak_label" in arrays:
            arrays["weak_label"] = np.abs(_parse_sides(arrays["weak_label"], origin) - label)
        if "weak_probs" in arrays:
            values = read_numbers(arrays["weak_probs"], "weak_probs", origin, np.float64)
            values = np.hstack([values, 1 - values]) if values.shape[1] == 1 else values
            values = pad_choice_values(values, choices.layout, "weak_probs")
            arrays["weak_probs"] = values[rows, sides]
        inputs = choices.flat[torch.from_numpy(2 * rows + sides).flatten()]
        return RawData(inputs, arrays, origin, (), description, choices.layout)


def _parse_sides(cells: np.ndarray, origin: ErrorContext) -> np.ndarray:
    """Return 0 for `chosen`, 1 for `rejected`, and NaN for an abstention."""
    indices = {"": np.nan, "none": np.nan, "nan": np.nan} | {s: i for i, s in enumerate(_SIDES)}
    words = [str(cell).strip().lower() for cell in cells]
    for row, word in enumerate(words):
        if word not in indices:
            problem = f"{word!r:.40} is not a side. Give chosen, rejected, or null to abstain."
            raise origin.make_error("weak_label", problem, row)
    return np.array([indices[word] for word in words], dtype=float)
