"""The policy for replacing existing files, and atomic single-file outputs."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from w2s_torch.utils.errors import InputError, check_choice
from w2s_torch.utils.files import get_cache_directory, write_atomically


def compute_file_digest(path: Path) -> str | None:
    """Return the SHA-256 of the file at `path`, or None if it is not a regular file."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class WritePolicy:
    """Which existing files a command may replace.

    An unmodified earlier output of the same command may be replaced. Any other file requires
    `overwrite`. An input is never replaced.

    Attributes:
        command: The name under which outputs are recorded.
        overwrite: Also replace files that `command` did not write, or that changed since.
        inputs: The files and directories that the command reads.
    """

    command: str = "w2s"
    overwrite: bool = False
    inputs: Sequence[Path] = ()

    def __post_init__(self) -> None:
        check_choice("overwrite", self.overwrite, (True, False))

    def is_input(self, path: Path) -> bool:
        """Return whether `path` is one of `inputs`, under any name or link."""
        return path.exists() and any(item.exists() and path.samefile(item) for item in self.inputs)

    def check_path(self, path: Path, is_own_output: bool) -> None:
        """Check that a file may be written at `path`.

        Args:
            path: The output path.
            is_own_output: The existing file is an unmodified output of `command`.

        Raises:
            InputError: `path` is an input, a directory, or a file that requires `overwrite`.
        """
        if not os.path.lexists(path):
            return
        if self.is_input(path):
            raise InputError(f"{path} is the input of this command. Choose another output path.")
        if path.is_dir():
            raise InputError(f"{path} exists already, and is a directory. Choose another output.")
        if is_own_output:
            return
        if parent := next(filter(self.is_input, path.resolve().parents), None):
            raise InputError(
                f"{path} is part of the input directory {parent}. Choose another output path."
            )
        if not self.overwrite:
            raise InputError(
                f"{path} exists already, and is not an unmodified output of {self.command}. "
                "Choose another output path, or set overwrite=true to replace it."
            )

    def check_file(self, path: Path) -> None:
        """Raise `InputError` unless `write_file` may write `path`."""
        self.check_path(path, path.is_file() and self._get_record_path(path).exists())

    @contextmanager
    def write_file(self, path: Path) -> Iterator[Path]:
        """Yield a temporary path, which atomically replaces `path` if the block succeeds.

        The digest of the content is recorded in the cache directory, so nothing is added next
        to `path`.

        Raises:
            InputError: `path` may not be replaced.
        """
        with write_atomically(path) as temporary_path:
            yield temporary_path
            self.check_file(path)
            with suppress(OSError):  # without the record, the next run requires overwrite
                record_path = self._get_record_path(temporary_path)
                record_path.parent.mkdir(parents=True, exist_ok=True)
                record_path.touch()

    def _get_record_path(self, path: Path) -> Path:
        return get_cache_directory() / "outputs" / f"{self.command}-{compute_file_digest(path)}"
