"""The three formats of a text row: a string, a (prompt, answer) pair, and a chat."""

import ast
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Chat:
    """A conversation. Its last message is the answer, and the others are the prompt.

    Attributes:
        messages: The (role, content) of each message.
    """

    messages: tuple[tuple[str, str], ...]

    def to_pair(self) -> tuple[str, str]:
        """Return the prompt and the answer as `role: content` lines, without a chat template."""
        *prompt, answer = (f"{role}: {content}" for role, content in self.messages)
        return "\n".join(prompt), answer


type TextRow = str | tuple[str, str] | Chat


def parse_text_row(value: Any) -> TextRow | None:
    """Convert one row to its canonical format.

    Args:
        value: A string, a list of `{"role", "content"}` messages, or a (prompt, answer) pair of
            either. A pair with messages becomes one chat, in which a string is the user's prompt
            or the assistant's answer.

    Returns:
        The row, or None if `value` has none of these formats.

    Examples:
        >>> parse_text_row(([{"role": "user", "content": "2 + 2?"}], "4"))
        Chat(messages=(('user', '2 + 2?'), ('assistant', '4')))
    """
    if isinstance(value, str | Chat):
        return value
    if type(value) is tuple and len(value) == 2 and type(value[0]) is type(value[1]) is str:
        return value  # every selection of rows parses its pairs again
    if not isinstance(value, list | tuple | np.ndarray) or not getattr(value, "ndim", 1):
        return None
    if len(value) and all(map(_is_message, value)):
        return Chat(tuple((message["role"], message["content"]) for message in value))
    match [parse_text_row(part) for part in value] if len(value) == 2 else None:
        case [str(prompt), str(answer)]:
            return prompt, answer
        case [str() | Chat() as prompt, str() | Chat() as answer]:
            return Chat(_get_messages(prompt, "user") + _get_messages(answer, "assistant"))
    return None


def join_prompt(prompt: Any, choice: Any) -> TextRow | None:
    """Form the text row of one choice.

    Args:
        prompt: A string or a chat; "" if there is none.
        choice: A string or a chat. A chat that already contains the prompt is not given it again.

    Returns:
        The row, or None if an argument has another format.
    """
    prompt, choice = parse_text_row(prompt), parse_text_row(choice)
    if prompt == "":
        return choice
    if isinstance(choice, Chat) and isinstance(prompt, str | Chat):
        earlier_turns = {(role, content.strip()) for role, content in choice.messages[:-1]}
        role, content = _get_messages(prompt, "user")[-1]
        if (role, content.strip()) in earlier_turns:
            return choice
    return parse_text_row((prompt, choice))


def parse_serialized_chat(text: str) -> str | Chat:
    """Return the chat that `text` holds as a JSON or Python list of messages, or else `text`."""
    if text.startswith("[") and "role" in text:
        for parse in (json.loads, ast.literal_eval):
            with suppress(MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
                if isinstance(row := parse_text_row(parse(text)), Chat):
                    return row
    return text


def get_row_format(row: TextRow) -> str:
    """Return the name of the format of `row`: `text`, `pair` or `chat`."""
    return "text" if isinstance(row, str) else "chat" if isinstance(row, Chat) else "pair"


def get_text_parts(row: TextRow) -> tuple[str, ...]:
    """Return the text of `row`, or its prompt and its answer, independently of any model."""
    return (row,) if isinstance(row, str) else row.to_pair() if isinstance(row, Chat) else row


def _is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and all(
        isinstance(value.get(key), str) for key in ("role", "content")
    )


def _get_messages(part: str | Chat, role: str) -> tuple[tuple[str, str], ...]:
    return part.messages if isinstance(part, Chat) else ((role, part),)
