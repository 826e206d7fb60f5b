"""Atomic file writes, strict JSON, and the location of the cache."""

import errno
import json
import math
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeGuard

lazy import torch
lazy from platformdirs import user_cache_path


def get_cache_directory() -> Path:
    """Return the directory for features and downloads: `$W2S_CACHE`, or the user cache."""
    return Path(os.environ.get("W2S_CACHE") or user_cache_path("w2s_torch")).expanduser()


def is_disk_full(error: BaseException | None) -> TypeGuard[OSError]:
    """Return whether `error` reports a full file system or an exceeded quota."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def set_error_filename(error: BaseException | None, path: Path) -> None:
    """Make a full-disk `error` name `path`, in place of a temporary file or of no file."""
    if is_disk_full(error):
        error.filename = str(path)


@contextmanager
def write_atomically(path: str | Path) -> Iterator[Path]:
    """Write a file so that readers see either its previous or its complete content.

    Args:
        path: The destination. Its parent directories are created.

    Yields:
        A temporary path with the same suffix, which replaces `path` if the block succeeds.
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".partial-{uuid.uuid4().hex[:12]}{path.suffix}")
    try:
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        set_error_filename(error, path)
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def write_torch_file(path: Path, value: Any) -> None:
    """Call `torch.save`, but raise a failed write's `OSError`, which torch would replace."""
    with path.open("wb") as file:
        try:
            torch.save(value, file)
        except RuntimeError as error:
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def remove_partial_files(directory: Path) -> None:
    """Delete the temporary files of killed writers. `directory` must have no active writer."""
    for path in directory.glob(".partial-*"):
        path.unlink(missing_ok=True)


def write_json(path: str | Path, value: Any) -> None:
    """Write `to_jsonable(value)` to `path` as strict JSON, atomically."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(to_jsonable(value), indent=2) + "\n", encoding="utf-8")


def to_jsonable(value: Any) -> Any:
    """Convert nested containers and arrays to JSON values, with None for NaN and infinity."""
    if isinstance(value, Mapping):
        return {str(key): to_jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_jsonable(item) for item in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    return to_jsonable(value.tolist()) if hasattr(value, "tolist") else value
