"""Tokenization with a prompt, truncation, and a bound on the cost of long texts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from w2s_torch.data.text_rows import TextRow
from w2s_torch.encoders.row_tokenization import MAX_CHARACTERS, TokenizedRow, tokenize_rows

_CHARACTERS_PER_TOKEN = 8
_MARGIN_TOKENS = 128
"""The number of tokens discarded at a substring's boundary, where tokenization can differ."""


def shorten_text(text: str, tokenizer: Any, max_length: int) -> str:
    """Shorten `text` without changing its truncated tokenization.

    Args:
        text: Any string.
        tokenizer: A transformers tokenizer.
        max_length: The token count that the text will be truncated to.

    Returns:
        A prefix of `text`, or a suffix if `tokenizer.truncation_side` is "left". It has more than
        `max_length` tokens, unless it is the entire text or has `MAX_CHARACTERS` characters.
    """
    token_count = max_length + _MARGIN_TOKENS
    character_count = token_count * _CHARACTERS_PER_TOKEN
    while len(text) > (character_count := min(character_count, MAX_CHARACTERS)):
        keeps_end = tokenizer.truncation_side == "left"
        substring = text[-character_count:] if keeps_end else text[:character_count]
        ids = tokenizer(substring, truncation=True, max_length=token_count)["input_ids"]
        if len(ids) == token_count or character_count == MAX_CHARACTERS:
            return substring
        character_count *= 4
    return text


def collate_rows(rows: Sequence[NDArray]) -> dict[str, Tensor]:
    """Right-pad b rows of `TextTokenizer.tokenize_with_types` with zeros to the longest, T.

    Returns:
        The model's arguments, each [b, T]: `input_ids`; `token_type_ids` if a type is not 0; and
        `attention_mask` if a row is padded.
    """
    lengths = np.array([row.shape[1] for row in rows])
    tokens = np.zeros((2, len(rows), lengths.max()), np.int64)
    for index, row in enumerate(rows):
        tokens[: len(row), index, : row.shape[1]] = row
    arguments = {"input_ids": tokens[0]}
    if tokens[1].any():
        arguments["token_type_ids"] = tokens[1]
    if lengths.min() < lengths.max():
        arguments["attention_mask"] = (np.arange(lengths.max()) < lengths[:, None]).astype(np.int64)
    return {name: torch.from_numpy(values) for name, values in arguments.items()}


@dataclass
class TextTokenizer:
    """The tokenization of one view.

    Attributes:
        tokenizer: The model's transformers tokenizer.
        tokenize: Maps texts and a maximum length to token ids, with the prompt and special tokens.
        max_length: The maximum number of tokens in a row.
        prompt: The text that `tokenize` prepends, which truncation must keep.
        joins_pairs: Whether a pair is joined with a newline, as for a causal model.
        uses_type_ids: Whether the model distinguishes the texts of a pair by token type ids.
    """

    tokenizer: Any
    tokenize: Callable[[list[str], int], list[list[int]]]
    max_length: int
    prompt: str = ""
    joins_pairs: bool = False
    uses_type_ids: bool = False

    def __call__(self, rows: Sequence[TextRow], max_length: int | None = None) -> list[list[int]]:
        """Tokenize `rows` without padding.

        Args:
            rows: The strings, pairs or chats to tokenize. See `tokenize_rows` for the last two.
            max_length: An optional token limit below `self.max_length`.

        Returns:
            The token ids of each row. A row with no tokens gets one special token.
        """
        return [tokens[0].tolist() for tokens in self.tokenize_with_types(rows, max_length)]

    def tokenize_with_types(
        self, rows: Sequence[TextRow], max_length: int | None = None
    ) -> list[NDArray]:
        """Tokenize `rows` as `__call__` does.

        Returns:
            For each row of T tokens, int32 [1, T] with the token ids, or [2, T] with the ids and
            the token types if it is a pair or a chat and the model uses types.
        """
        max_length = min(max_length or self.max_length, self.max_length)
        texts = self._tokenize_texts([row for row in rows if isinstance(row, str)], max_length)
        pairs = self._tokenize_pairs([row for row in rows if not isinstance(row, str)], max_length)
        text_tokens = (np.array(ids, np.int32)[None] for ids in texts)
        pair_tokens = (pair.tokens[: 2 if self.uses_type_ids else 1] for pair in pairs)
        return [next(text_tokens if isinstance(row, str) else pair_tokens) for row in rows]

    def is_truncated(self, row: TextRow) -> bool:
        """Return whether `row` has more than `max_length` tokens."""
        if isinstance(row, str):
            return len(self._tokenize_shortened([row], self.max_length + 1)[0]) > self.max_length
        return any(self._tokenize_pairs([row], self.max_length)[0].truncated_counts)

    def _tokenize_pairs(self, rows: Sequence[TextRow], max_length: int) -> list[TokenizedRow]:
        if not rows:
            return []
        return tokenize_rows(self.tokenizer, rows, max_length, self.joins_pairs, self.prompt)

    def _tokenize_texts(self, texts: list[str], max_length: int) -> list[list[int]]:
        rows = self._tokenize_shortened(texts, max_length) if texts else []
        if self.prompt and self.tokenizer.truncation_side == "left":
            prefix = self._prompt_ids[:max_length]
            rows = [prefix + ids[len(prefix) :] if len(ids) == max_length else ids for ids in rows]
        placeholder = [self.tokenizer.eos_token_id or self.tokenizer.pad_token_id or 0]
        return [ids or placeholder for ids in rows]

    def _tokenize_shortened(self, texts: list[str], max_length: int) -> list[list[int]]:
        substrings = [shorten_text(text, self.tokenizer, max_length) for text in texts]
        return self.tokenize(substrings, max_length)

    @cached_property
    def _prompt_ids(self) -> list[int]:
        """The leading special tokens and the prompt: the ids that do not depend on the text."""
        pairs = zip(*self.tokenize(["", "a"], MAX_CHARACTERS), strict=False)
        return [first for first, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
