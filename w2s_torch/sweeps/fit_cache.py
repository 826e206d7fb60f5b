"""Fits and checkpoints on disk, under a digest of everything that determines them."""

import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from w2s_torch.learners import Learner
from w2s_torch.utils.devices import HOST
from w2s_torch.utils.files import remove_partial_files, write_atomically, write_torch_file
from w2s_torch.utils.hashing import compute_digest

MIN_CHECKPOINT_INTERVAL = 1.0
"""The minimum number of seconds between checkpoints."""
_WORK_PER_WRITE = 30  # checkpoints take at most a thirtieth of the time
_SHARED_ARMS = ("weak", "ceiling", "strong_clean")


class CacheEntry:
    """The file of one fit: its last checkpoint, and finally its result.

    A damaged file counts as absent and a failed write only warns, since an entry only saves time.

    Args:
        path: The file.
        is_shared: Other jobs of the sweep may need the same fit.
    """

    def __init__(self, path: Path, is_shared: bool) -> None:
        self.path, self.is_shared = path, is_shared
        self._due_time = time.monotonic() + MIN_CHECKPOINT_INTERVAL

    @property
    def is_due(self) -> bool:
        """Whether enough time has passed since the last write for another."""
        return time.monotonic() >= self._due_time

    @property
    def stores_result(self) -> bool:
        """Whether the finished fit is shared, took long, or must replace a checkpoint."""
        return self.is_shared or self.is_due or self.path.exists()

    def read(self) -> dict[str, Any] | None:
        """Return the last content that was written, or None if it is absent or damaged."""
        with suppress(Exception):  # damage can surface as nearly any type
            saved = torch.load(self.path, map_location=HOST, weights_only=True)
            if saved["digest"] == compute_digest(self.path.parent.name, saved["content"]):
                return saved["content"]
        return None

    def write(self, content: dict[str, Any]) -> None:
        """Replace the file with these tensors and plain data."""
        start = time.monotonic()
        saved = {"digest": compute_digest(self.path.parent.name, content), "content": content}
        try:
            with write_atomically(self.path) as temporary_path:
                write_torch_file(temporary_path, saved)
        except OSError as error:
            message = f"Cannot save a fit in {self.path.parents[1]}: {error.strerror}."
            warnings.warn(f"{message} The job continues without this checkpoint.", stacklevel=1)
        now = time.monotonic()
        self._due_time = now + max(MIN_CHECKPOINT_INTERVAL, _WORK_PER_WRITE * (now - start))


@dataclass(frozen=True)
class FitCache:
    """The directories in which one job of a sweep stores its fits.

    Attributes:
        shared: The sweep's directory of teachers and references, which other jobs may need too.
        private: The job's directory for its other fits.
        code: A digest of the code and the libraries.
        models: The digests of the pretrained models of each role, `weak` and `strong`.
        job: A digest of the code, the input files, the models and the job's whole config.
        reused: The names of the fits that were found finished.
        resumed: The names of those that continued from a checkpoint.
    """

    shared: Path
    private: Path
    code: str
    models: Mapping[str, list[str]]
    job: str
    reused: list[str] = field(default_factory=list)
    resumed: list[str] = field(default_factory=list)

    @contextmanager
    def open_entry(
        self, name: str, learner: Learner, *problem: Any, is_shareable: bool = True
    ) -> Iterator[CacheEntry]:
        """Lock the entry of a fit. Another job that needs it waits for the lock, then reads it.

        A shared entry is independent of the arm, so one fit can be a teacher and a ceiling.

        Args:
            name: The name of the fit.
            learner: The unfitted learner.
            *problem: Everything else that determines the fit.
            is_shareable: False if the fit also depends on other settings of the job.

        Yields:
            The entry.
        """
        is_shared = is_shareable and name.startswith(_SHARED_ARMS) and _is_fully_described(learner)
        loads_weights = learner.needs.raw_inputs or "blocks" in learner.needs.view
        models = self.models["weak" if name.startswith("weak") else "strong"]
        context = [self.code, loads_weights and models] if is_shared else [self.job, name]
        key = compute_digest(context, learner.get_identity(), *problem)[:32]
        directory = (self.shared if is_shared else self.private) / key
        with ExitStack() as stack:
            with suppress(OSError):
                directory.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(directory / "lock"))
                remove_partial_files(directory)
            yield CacheEntry(directory / "fit.pt", is_shared)


def _is_fully_described(learner: Learner) -> bool:
    """Return whether `describe` identifies `learner`, so that no part of it is the user's code."""
    is_builtin = type(learner).__module__.startswith("w2s_torch.")
    return is_builtin and learner.get_settings().get("module", "") is not None
