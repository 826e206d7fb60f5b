"""Transactional replacement of a command's files in a directory."""

import json
import os
import shutil
import uuid
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

lazy from filelock import FileLock, Timeout

from w2s_torch.utils.errors import InputError
from w2s_torch.utils.files import set_error_filename, write_json
from w2s_torch.utils.output_manifest import MANIFEST, Manifest, is_contained, read_manifest
from w2s_torch.utils.write_policy import WritePolicy, compute_file_digest

MARKER_SUFFIX = ".last"
"""Stage NAME.last to publish NAME after all other files, so that NAME marks a complete output."""

_COMMIT_LOCK = ".w2s-outputs.lock"
_TRANSACTION_PREFIX = ".w2s-staging-"
_OWNER_LOCK, _JOURNAL = "owner.lock", "journal.json"


class OutputDirectory:
    """A context that publishes the files written to `staging` if, and only if, it succeeds.

    The commit consists of renames under a lock, so concurrent commands leave the files of one.
    An error during the commit rolls it back. If the process is killed during the renames, the
    next transaction in the directory rolls it back. A manifest records the digest of each output.
    Files that it does not list are never deleted.

    Args:
        path: The output directory. It is created if necessary.
        policy: Decides which existing files may be replaced.
        remove_stale: Delete the command's earlier outputs that are not written again.

    Attributes:
        staging: The directory to write to, inside the block.
        published: The paths of the published files, after the block.
    """

    def __init__(
        self, path: str | Path, policy: WritePolicy | None = None, *, remove_stale: bool = True
    ) -> None:
        self.path = Path(path).expanduser()
        self.policy, self.remove_stale = policy or WritePolicy(), remove_stale
        self._transaction = self.path / f"{_TRANSACTION_PREFIX}{uuid.uuid4().hex[:12]}"
        self.staging = self._transaction / "new"
        self.published: list[Path] = []

    def check_names(self, names: Iterable[str]) -> None:
        """Raise `InputError` now if the commit would refuse one of these relative paths."""
        names = list(names)
        try:
            self._check_names(names, read_manifest(self.path))
        except InputError, FileNotFoundError:
            if not (self.path / _COMMIT_LOCK).exists():
                raise
            with FileLock(self.path / _COMMIT_LOCK):  # another commit may have been in progress
                self._recover_abandoned()
                self._check_names(names, read_manifest(self.path))

    def __enter__(self) -> Self:
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} exists already, and is not a directory. Choose another.")
        with ExitStack() as cleanup:
            cleanup.push(lambda _, error, __: set_error_filename(error, self.path))
            if not self.path.exists():
                cleanup.callback(_remove_if_empty, self.path)
            if any(self.path.glob(f"{_TRANSACTION_PREFIX}*")):
                with FileLock(self.path / _COMMIT_LOCK):
                    self._recover_abandoned()
            cleanup.callback(self._discard_transaction)
            cleanup.enter_context(FileLock(self._transaction / _OWNER_LOCK))
            self.staging.mkdir(parents=True)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, error_type: Any, error: BaseException | None, traceback: Any) -> None:
        with self._cleanup:
            set_error_filename(error, self.path)
            if error is None:
                self._commit()

    def _discard_transaction(self) -> None:
        if not (self._transaction / _JOURNAL).exists():  # otherwise it holds the earlier outputs
            shutil.rmtree(self._transaction, ignore_errors=True)

    def _is_own_output(self, name: str, manifest: Manifest) -> bool:
        return name in manifest and manifest[name] == self._describe_file(self.path / name)

    def _describe_file(self, path: Path) -> dict[str, Any]:
        return {"command": self.policy.command, "sha256": compute_file_digest(path)}

    def _check_names(self, names: Iterable[str], manifest: Manifest) -> None:
        for name in names:
            self.policy.check_path(self.path / name, self._is_own_output(name, manifest))

    def _commit(self) -> None:
        staged = self._collect_staged_files()
        entries = {name: self._describe_file(path) for name, path in staged.items()}
        self.check_names(staged)  # a refusal leaves no lock file
        with FileLock(self.path / _COMMIT_LOCK):
            self._recover_abandoned()
            manifest = read_manifest(self.path)
            self._check_names(staged, manifest)
            stale = [
                name for name in manifest if name not in staged and self._is_stale(name, manifest)
            ]
            kept = {name: manifest[name] for name in manifest if name not in (*stale, *staged)}
            write_json(self.staging / MANIFEST, {"format": 1, "files": kept | entries})
            order = [MANIFEST, *stale, *staged]  # reversed, so that markers are removed first
            self._apply_renames(
                [name for name in reversed(order) if os.path.lexists(self.path / name)],
                {MANIFEST: self.staging / MANIFEST} | staged,
            )
            for name in stale:
                if (parent := (self.path / name).parent) != self.path:
                    _remove_if_empty(parent)
        self.published = [self.path / name for name in staged]

    def _is_stale(self, name: str, manifest: Manifest) -> bool:
        is_removable = self.remove_stale and not self.policy.is_input(self.path / name)
        return is_removable and self._is_own_output(name, manifest)

    def _collect_staged_files(self) -> dict[str, Path]:
        """Flush the staged files to disk, and return them by final name, with markers last."""
        paths = [path for path in sorted(self.staging.rglob("*")) if path.is_file()]
        paths.sort(key=lambda path: path.suffix == MARKER_SUFFIX)
        for path in paths:
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        return {
            path.relative_to(self.staging).as_posix().removesuffix(MARKER_SUFFIX): path
            for path in paths
        }

    def _apply_renames(self, removed: list[str], added: dict[str, Path]) -> None:
        renames = [
            (name, f"{self._transaction.name}/old-{index}") for index, name in enumerate(removed)
        ]
        renames += [(path.relative_to(self.path).as_posix(), name) for name, path in added.items()]
        write_json(self._transaction / _JOURNAL, renames)
        try:
            for name in added:
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            for source, destination in renames:
                (self.path / source).replace(self.path / destination)
            (self._transaction / _JOURNAL).unlink()
        finally:
            _roll_back(self._transaction)

    def _recover_abandoned(self) -> None:
        """Roll back and delete the transactions of dead processes. Requires the commit lock."""
        for staging in self.path.glob(f"{_TRANSACTION_PREFIX}*/new"):
            if (transaction := staging.parent) != self._transaction:
                with suppress(Timeout):
                    with FileLock(transaction / _OWNER_LOCK, blocking=False):
                        _roll_back(transaction)
                    shutil.rmtree(transaction, ignore_errors=True)


def _roll_back(transaction: Path) -> None:
    """Undo the renames in the journal of an incomplete commit, if there is one."""
    if not (journal := transaction / _JOURNAL).exists():
        return
    for names in reversed(json.loads(journal.read_bytes())):
        source, destination = (transaction.parent / name for name in names)
        is_applied = os.path.lexists(destination) and not os.path.lexists(source)
        if is_applied and all(map(is_contained, names)):
            destination.replace(source)
    journal.unlink()


def _remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()
