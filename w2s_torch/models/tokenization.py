"""The one tokenization path for training and inference, and its disk cache."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from itertools import batched
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from w2s_torch.data.inputs import Texts
from w2s_torch.data.text_rows import TextRow
from w2s_torch.encoders.row_tokenization import tokenize_rows
from w2s_torch.models.rows import TokenRows
from w2s_torch.utils.errors import InputError
from w2s_torch.utils.files import get_cache_directory, write_atomically

_CACHE_FORMAT = 1
_MIN_CACHED_ROWS = 1000
_CHUNK_SIZE = 1024


@dataclass(frozen=True)
class RowTokenizer:
    """Tokenizes texts, (prompt, answer) pairs and chats with `tokenize_rows`.

    Attributes:
        tokenizer: A transformers tokenizer.
        max_length: The maximum token count of a row, special tokens included.
        joins_pairs: Join a pair with a newline, in place of the tokenizer's pair template.
        digest: Identifies the tokenizer's files in the cache key.
    """

    tokenizer: Any
    max_length: int
    joins_pairs: bool
    digest: str

    def tokenize(self, inputs: Any) -> TokenRows:
        """Tokenize `inputs`, or read the result of an earlier call from the disk cache.

        Args:
            inputs: A sequence of strings, (prompt, answer) pairs or chats, or `encoders.Texts`.

        Raises:
            InputError: If a row is not a string, a pair or a chat.
        """
        rows = _validate_rows(inputs)
        if len(rows) < _MIN_CACHED_ROWS:
            return TokenRows(**self._encode(rows))
        settings = [_CACHE_FORMAT, version("transformers"), self.max_length, self.joins_pairs]
        key = hashlib.sha256(json.dumps([settings, self.digest]).encode())
        for chunk in batched(rows, _CHUNK_SIZE, strict=False):
            key.update(json.dumps(chunk, default=vars).encode())
        path = get_cache_directory() / "tokens" / f"{key.hexdigest()[:32]}.safetensors"
        with suppress(OSError, SafetensorError):
            return TokenRows(**load_file(path))
        arrays = self._encode(rows)
        with suppress(OSError, SafetensorError), write_atomically(path) as temporary_path:
            save_file(arrays, temporary_path)
        return TokenRows(**arrays)

    def _encode(self, rows: Sequence[Any]) -> dict[str, NDArray]:
        chunks = batched(rows, _CHUNK_SIZE, strict=False)
        encoded = [
            row
            for chunk in chunks
            for row in tokenize_rows(self.tokenizer, chunk, self.max_length, self.joins_pairs)
        ]
        lengths = np.array([tokens.shape[1] for tokens, _ in encoded], dtype=np.int64)
        values = np.hstack([np.empty((2, 0), np.int32), *(tokens for tokens, _ in encoded)])
        return {
            "values": np.ascontiguousarray(values),
            "starts": lengths.cumsum() - lengths,
            "lengths": lengths,
            "truncated_counts": np.array([count for _, count in encoded], np.int64).reshape(-1, 2),
        }


def _validate_rows(inputs: Any) -> list[TextRow]:
    """Return each row as a string, a pair or a chat."""
    if isinstance(inputs, str) or (hasattr(inputs, "keys") and getattr(inputs, "ndim", 2) != 1):
        raise InputError(
            f"inputs is a {type(inputs).__name__}. Pass a list of texts or (prompt, answer) pairs."
        )
    return (inputs if isinstance(inputs, Texts) else Texts(inputs)).items
