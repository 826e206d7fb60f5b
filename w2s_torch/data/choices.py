"""`Choices`, the inputs of a choice task: each row is a question with several candidates."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from w2s_torch.data.choice_layout import ChoiceLayout
from w2s_torch.data.inputs import Texts
from w2s_torch.data.rows import Index, RawRows, Rows, as_tensor, iter_slices
from w2s_torch.data.text_rows import TextRow, get_text_parts, join_prompt, parse_text_row
from w2s_torch.utils import memory
from w2s_torch.utils.errors import InputError

_CHECKSUM_BATCH_SIZE = 256
_MAX_CHOICES = 1024  # ridge solves a k × k system for each question and penalty


class Choices(Rows):
    """The choices of n questions, as features or as texts. Their number may vary by question.

    A learner gives each choice one score, with shared weights, and a softmax over a question's
    scores gives its probabilities. A label is the index of a choice.

    Args:
        choices: Features [n, k, ...]; or for each question an array [count, ...] of features, or a
            list of strings or chats.
        prompts: For texts, each question's string or chat, which precedes each of its choices.

    Attributes:
        flat: The `Rows` or `RawRows` of all N choices.
        layout: The question of each of them.

    Raises:
        InputError: A question has no choice or over 1,024, or the arguments have none of these
            forms.

    Examples:
        >>> from w2s_torch import LinearProbe
        >>> from w2s_torch.solvers import Ridge
        >>> x = Choices([[[0.0], [1.0]], [[5.0], [3.0], [4.0]]])
        >>> LinearProbe(Ridge()).fit(x, [1, 0]).predict(Choices([[[2.0], [9.0], [7.0]]]))
        tensor([1])
    """

    source, index, keep_scales = None, None, False

    def __init__(self, choices: Any, prompts: Any = None) -> None:
        if getattr(choices, "ndim", 0) > 2 and prompts is None:
            features = as_tensor(choices)
            self.flat, counts = Rows(features.flatten(0, 1)), [features.shape[1]] * len(features)
        else:
            questions = [_to_list(f"Row {row}", c) for row, c in _enumerate("choices", choices)]
            self.flat, counts = _flatten(questions, prompts), list(map(len, questions))
        if 0 in counts:
            raise InputError(f"Row {counts.index(0)} has no choice. Remove it.")
        if (width := max(counts, default=0)) > _MAX_CHOICES:
            raise InputError(
                f"Row {counts.index(width)} has {width:,} choices, and the limit is "
                f"{_MAX_CHOICES:,}. Keep the correct choice and a sample of the others."
            )
        description = f"The scores of {len(counts):,} rows, each padded to {width:,} choices,"
        memory.require_memory(32 * len(counts) * width, description, "Use fewer rows or choices.")
        self.layout = ChoiceLayout(torch.tensor(counts, dtype=torch.long))

    @classmethod
    def from_flat(cls, flat: Rows, layout: ChoiceLayout) -> Choices:
        """Group the N rows of `flat` into the questions of `layout`, without reading them."""
        choices = cls.__new__(cls)
        choices.flat, choices.layout = flat, layout
        return choices

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of questions, the number of score columns, and the shape of one choice."""
        return (len(self), self.layout.width, *self.flat.shape[1:])

    @property
    def _first_tensor(self) -> Tensor:
        return self.flat._first_tensor

    def __len__(self) -> int:
        return len(self.layout)

    def __getitem__(self, rows: Index) -> tuple[Rows, Tensor]:
        """Return the choices of a batch of questions, and the number that each question has."""
        batch = self.select(rows)
        return batch.flat, batch.layout.counts

    def __repr__(self) -> str:
        return f"Choices({len(self)} rows, {len(self.flat)} choices)"

    def select(self, rows: Any) -> Choices:
        """Select questions by a slice, a boolean mask or indices, without reading any choice."""
        questions = torch.arange(len(self))[rows.cpu() if isinstance(rows, Tensor) else rows]
        layout, flat_indices = self.layout.select(questions)
        return Choices.from_flat(self.flat.select(flat_indices), layout)

    def is_constant(self) -> bool:
        """Return whether the choices of every question are identical."""
        return all(self.select([row]).flat.is_constant() for row in range(len(self)))

    def compute_canonical_order(self) -> Tensor:
        """Return the [N] flat indices that sort each question's choices by a content checksum."""
        if isinstance(self.flat, RawRows):
            checksums = list(map(zlib.crc32, self.flat.digests))
        else:
            checksums = []
            for rows in iter_slices(len(self.flat), _CHECKSUM_BATCH_SIZE):
                batch = self.flat[rows]
                parts = batch.values() if isinstance(batch, dict) else [batch]
                values = torch.cat([part.reshape(len(part), -1).cpu().float() for part in parts], 1)
                checksums += map(zlib.crc32, values.numpy())
        return ((self.layout.question_indices << 32) + torch.tensor(checksums)).argsort(stable=True)

    def split_values[T](self, values: Sequence[T] | np.ndarray) -> list[Sequence[T]]:
        """Split a sequence with a value for each of the N choices into one for each question."""
        ends = self.layout.counts.cumsum(0).tolist()
        return [values[start:end] for start, end in zip([0, *ends], ends, strict=False)]  # type: ignore[misc]

    def get_texts(self) -> list[Sequence[TextRow]] | None:
        """Return the text rows of each question, or None if the choices are not texts."""
        is_text = isinstance(self.flat, RawRows) and self.flat.kind == "text"
        return self.split_values(self.flat[:].items) if is_text else None

    def get_display_items(self) -> list[str] | None:
        """Return each question's prompt and numbered choices as one string, if they are texts."""
        texts = self.get_texts()
        return None if texts is None else list(map(_format_question, texts))


def get_flat_rows(rows: Rows) -> Rows:
    """Return the rows that a model reads one at a time: `rows`, or all of their choices."""
    return rows.flat if isinstance(rows, Choices) else rows


def _format_question(rows: Sequence[TextRow]) -> str:
    parts = list(map(get_text_parts, rows))
    prompt = parts[0][:-1] if len({part[:-1] for part in parts}) == 1 else ()
    lines = (f"{index}: {' '.join(part[len(prompt) :])}" for index, part in enumerate(parts))
    return "\n".join([*filter(None, prompt), *lines])


def _to_list(name: str, values: Any) -> list[Any]:
    is_table = isinstance(values, Mapping) or hasattr(values, "columns")
    if is_table or isinstance(values, str | bytes | set) or not hasattr(values, "__len__"):
        raise InputError(f"{name} must be a list or an array (got {values!r:.40}).")
    return list(values)


def _enumerate(name: str, values: Any) -> enumerate[Any]:
    return enumerate(_to_list(name, values))


def _flatten(questions: list[list[Any]], prompts: Any) -> Rows:
    flat = [choice for choices in questions for choice in choices]
    if prompts is None and flat and parse_text_row(flat[0]) is None:
        try:
            features = torch.stack([as_tensor(choice) for choice in flat])
        except InputError, RuntimeError:
            raise InputError(
                "Each choice must be a string, a chat, or an array of features, all of one shape. "
                "Give features as [rows, choices, features]."
            ) from None
        return Rows(features)
    prompts = [""] * len(questions) if prompts is None else _to_list("prompts", prompts)
    if len(prompts) != len(questions):
        raise InputError(f"prompts has {len(prompts)} rows, and choices has {len(questions)}.")
    texts = []
    for row, (prompt, choices) in enumerate(zip(prompts, questions, strict=True)):
        for choice in choices:
            if (text := join_prompt(prompt, choice)) is None:
                raise InputError(
                    f"Row {row} has the prompt {prompt!r:.40} and the choice {choice!r:.40}. "
                    "Each must be a string or a list of chat messages."
                )
            texts.append(text)
    return RawRows(Texts(texts))
