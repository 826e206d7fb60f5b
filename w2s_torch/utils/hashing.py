"""Content digests of settings and tensors. Importing this module does not import torch."""

import hashlib
from collections.abc import Iterator, Mapping
from math import prod
from typing import Any

lazy import torch

_BATCH_VALUES = 2**22


def compute_digest(*values: Any) -> str:
    """Compute the SHA-256 of the content of `values`.

    Args:
        *values: Tensors, `Rows`, or objects with a stable `repr`, nested in lists and mappings.

    Returns:
        The hexadecimal digest. It does not depend on key order, devices or memory layout.

    Examples:
        >>> compute_digest({"a": 1, "b": 2}) == compute_digest({"b": 2, "a": 1})
        True
    """
    digest = hashlib.sha256()
    for chunk in _iter_chunks(values):
        digest.update(chunk)
    return digest.hexdigest()


def _iter_chunks(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping):
        yield b"dict"
        yield from _iter_chunks(sorted(value.items(), key=lambda item: str(item[0])))
    elif isinstance(value, list | tuple):
        yield b"list %d " % len(value)
        for item in value:
            yield from _iter_chunks(item)
    elif hasattr(value, "numpy"):
        yield f"{value.dtype}{tuple(value.shape)}".encode()
        if value.numel():
            flat = torch.empty(value.numel(), dtype=value.dtype)
            flat.view(value.shape).copy_(value.detach())
            yield flat.view(torch.uint8).numpy()
    elif hasattr(value, "source"):
        batch_size = max(_BATCH_VALUES // max(prod(value.shape[1:]), 1), 1)
        for start in range(0, len(value), batch_size):
            yield from _iter_chunks(value[start : start + batch_size])
    else:
        yield f"{value!r},".encode()
