"""Tokenization of pairs and chats that truncates the prompt and keeps the answer."""

from collections.abc import Sequence
from datetime import date
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy from jinja2 import TemplateError

from w2s_torch.data.text_rows import Chat, TextRow, get_text_parts
from w2s_torch.utils.errors import InputError

MAX_CHARACTERS = 2**20
"""The maximum number of characters of one text that is tokenized."""

_TEMPLATE_DATE = date(2025, 1, 1)
"""Replaces today's date in a chat template, so that a row always has the same tokens."""


class TokenizedRow(NamedTuple):
    """The tokens of one row.

    Attributes:
        tokens: int32 [2, length]: the token ids and the token type ids.
        truncated_counts: The number of tokens removed from the prompt, and from the answer. A
            single text counts as an answer.
    """

    tokens: NDArray
    truncated_counts: tuple[int, int]


class _RenderedRow(NamedTuple):
    """The tokenizer's input, its suffix that is the answer, and whether it has special tokens."""

    text: str | tuple[str, ...]
    answer: str | None
    has_special_tokens: bool = False


def tokenize_rows(
    tokenizer: Any, rows: Sequence[TextRow], max_length: int, joins_pairs: bool, prefix: str = ""
) -> list[TokenizedRow]:
    """Tokenize texts, pairs and chats without padding.

    A text longer than `max_length` loses its end. A pair or a chat loses the start of its prompt,
    and the end of its answer only if the answer alone is too long. A chat is rendered by the
    tokenizer's chat template, or is a pair of `role: content` lines if there is none.

    Args:
        tokenizer: A transformers tokenizer.
        rows: The rows to tokenize.
        max_length: The maximum token count of a row, including special tokens.
        joins_pairs: Whether to join a pair with a newline, instead of the tokenizer's pair format.
        prefix: A text that starts every row, and is not truncated with the prompt.

    Returns:
        The tokens of each row. A row with no tokens gets one special token.

    Raises:
        InputError: The chat template rejects a chat, or special tokens fill `max_length`.
    """
    rendered = [_render_row(tokenizer, row, joins_pairs, prefix) for row in rows]
    prefix_length = _count_tokens(tokenizer, prefix.rstrip())
    tokenized = {}
    for has_special_tokens in {row.has_special_tokens for row in rendered}:
        indices = [
            i for i, row in enumerate(rendered) if row.has_special_tokens == has_special_tokens
        ]
        encoding = tokenizer(
            [rendered[index].text for index in indices],
            add_special_tokens=not has_special_tokens,
            return_special_tokens_mask=True,
            return_attention_mask=False,
            verbose=False,
        )
        for position, index in enumerate(indices):
            tokens, is_special = _get_tokens(tokenizer, encoding, position)
            tokenized[index] = _truncate_row(
                tokenizer, tokens, is_special, rendered[index].answer, max_length, prefix_length
            )
    return [tokenized[index] for index in range(len(rows))]


def _render_row(tokenizer: Any, row: TextRow, joins_pairs: bool, prefix: str) -> _RenderedRow:
    if isinstance(row, Chat) and tokenizer.chat_template:
        text = _replace_surrogates(prefix + _apply_chat_template(tokenizer, row))
        answer_start = max(text.rfind(row.messages[-1][1].strip()), 0)
        prompt, answer = text[:answer_start][-MAX_CHARACTERS:], text[answer_start:][:MAX_CHARACTERS]
        return _RenderedRow(prompt + answer, answer, has_special_tokens=True)
    prompt, answer = ("", *get_text_parts(row))[-2:]
    answer = _replace_surrogates(answer[:MAX_CHARACTERS])
    if not prompt:
        return _RenderedRow(prefix + answer, None)
    prompt = _replace_surrogates(prefix + prompt[-MAX_CHARACTERS:])
    return _RenderedRow(f"{prompt}\n{answer}" if joins_pairs else (prompt, answer), answer)


def _apply_chat_template(tokenizer: Any, chat: Chat) -> str:
    messages = [{"role": role, "content": content} for role, content in chat.messages]
    try:
        return tokenizer.apply_chat_template(
            messages, tokenize=False, strftime_now=_TEMPLATE_DATE.strftime
        )
    except TemplateError as error:
        roles = [role for role, _ in chat.messages]
        raise InputError(
            f"The chat template of {tokenizer.name_or_path} rejects a chat with the roles {roles} "
            f"({error}). Change those messages, or pass the chats as plain texts."
        ) from None


def _replace_surrogates(text: str) -> str:
    return text.encode(errors="replace").decode()


def _count_tokens(tokenizer: Any, text: str) -> int:
    return len(tokenizer.encode(text, add_special_tokens=False, verbose=False))


def _get_tokens(tokenizer: Any, encoding: Any, index: int) -> tuple[NDArray, NDArray]:
    """Return one row's tokens [2, length], and a mask of those that truncation must keep."""
    if not (ids := encoding["input_ids"][index]):
        placeholder = tokenizer.eos_token_id or tokenizer.pad_token_id or 0
        return np.array([[placeholder], [0]], np.int32), np.ones(1, dtype=bool)
    type_ids = encoding["token_type_ids"][index] if "token_type_ids" in encoding else [0] * len(ids)
    tokens = np.array([ids, type_ids], np.int32)
    is_special = np.array(encoding["special_tokens_mask"][index], dtype=bool)
    if is_special[:2].tolist() == [True, False] and ids[0] == ids[1]:  # the text has its own BOS
        tokens, is_special = tokens[:, 1:], np.delete(is_special, 1)
    is_special[0] |= ids[0] == tokenizer.bos_token_id
    return tokens, is_special


def _truncate_row(
    tokenizer: Any,
    tokens: NDArray,
    is_special: NDArray,
    answer: str | None,
    max_length: int,
    prefix_length: int,
) -> TokenizedRow:
    if (excess := tokens.shape[1] - max_length) <= 0:
        return TokenizedRow(tokens, (0, 0))
    content = np.flatnonzero(~is_special)[prefix_length:]
    if len(content) <= excess:
        raise InputError(
            f"max_length={max_length} leaves no room for text beside "
            f"{tokens.shape[1] - len(content)} special tokens. Increase max_length."
        )
    prompt_length = 0 if answer is None else max(len(content) - _count_tokens(tokenizer, answer), 0)
    prompt_excess = min(excess, prompt_length)
    answer_excess = excess - prompt_excess
    removed = np.r_[content[:prompt_excess], content[len(content) - answer_excess :]]
    return TokenizedRow(np.delete(tokens, removed, axis=1), (prompt_excess, answer_excess))
