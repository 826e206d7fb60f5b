"""An on-disk feature cache, keyed by the content digest of each input row.

Each encoder has a directory with two append-only files. `SHAPE.values` holds the float32 rows,
which readers memory-map. `SHAPE.index` holds one record per row: its digest, and a CRC-32 of the
digest and the values. A row is valid only if its checksum matches, so an interrupted write or later
corruption invalidates only the affected rows.
"""

import hashlib
import json
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from w2s_torch.data.inputs import DIGEST_BYTES
from w2s_torch.utils.errors import InputError
from w2s_torch.utils.files import get_cache_directory

_FORMAT_VERSION = 1
"""Increment this when the file layout or the features of any encoder change."""
_RECORD_BYTES = DIGEST_BYTES + 4


class FeatureCache:
    """The cached features of one encoder. Several processes can share it.

    Args:
        identity: A JSON-serializable description of everything that determines the features.
    """

    def __init__(self, identity: Any) -> None:
        key = hashlib.sha256(json.dumps([_FORMAT_VERSION, identity], sort_keys=True).encode())
        self.directory = get_cache_directory() / "features" / key.hexdigest()[:32]
        self._row_shape: tuple[int, ...] = ()
        self._row_count = 0
        self._verified: dict[bytes, int] = {}
        self._unverified: dict[bytes, tuple[int, bytes]] = {}

    def find_rows(self, digests: Sequence[bytes]) -> NDArray:
        """Look up rows, and verify their checksums on first access.

        Args:
            digests: The content digests of n input rows.

        Returns:
            Indices [n] into `map_values()`, with -1 for a missing or corrupt row.
        """
        self._refresh_index()
        if pending := self._unverified.keys() & set(digests):
            values = self.map_values()
            for digest in sorted(pending, key=self._unverified.__getitem__):
                row_index, checksum = self._unverified.pop(digest)
                if _compute_checksum(digest, values[row_index]) == checksum:
                    self._verified[digest] = row_index
        return np.array([self._verified.get(digest, -1) for digest in digests], dtype=np.int64)

    def map_values(self) -> NDArray:
        """Return a read-only memory map [row_count, ...] of the rows that `find_rows` indexes."""
        shape = (self._row_count, *self._row_shape)
        return np.asarray(np.memmap(self._get_path("values"), "<f4", "r", shape=shape))

    def add_rows(self, digests: Sequence[bytes], values: NDArray) -> None:
        """Append rows, and overwrite any partial record of an interrupted writer.

        Args:
            digests: The content digests of n input rows.
            values: Their features [n, ...].

        Raises:
            InputError: The cache directory is not writable, or the disk is full.
        """
        values = np.ascontiguousarray(values, dtype="<f4")
        records = b"".join(
            digest + _compute_checksum(digest, row)
            for digest, row in zip(digests, values, strict=True)
        )
        with self.lock("write"):
            self._row_shape = values.shape[1:]
            self._refresh_index()
            for suffix, bytes_per_row, data in (
                ("index", _RECORD_BYTES, b""),  # first drop records that have no values
                ("values", values[0].nbytes, values.data),
                ("index", _RECORD_BYTES, records),
            ):
                with self._get_path(suffix).open("ab") as file:
                    file.truncate(self._row_count * bytes_per_row)
                    file.write(data)

    @contextmanager
    def lock(self, name: str) -> Iterator[None]:
        """Hold an inter-process lock, which is also released if the process is killed.

        Args:
            name: The name of the lock file, without its suffix.

        Raises:
            InputError: An `OSError` occurred while locking, or inside the `with` block.
        """
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            with FileLock(self.directory / f"{name}.lock"):
                yield
        except OSError as error:
            raise InputError(
                f"Cannot write to the feature cache {self.directory}: {error.strerror or error}. "
                "Free disk space, or set W2S_CACHE to another directory. Cached rows are kept."
            ) from None

    def _get_path(self, suffix: str) -> Path:
        return self.directory / f"{'x'.join(map(str, self._row_shape))}.{suffix}"

    def _refresh_index(self) -> None:
        """Read the index records that were appended since the previous call."""
        if not self._row_shape and (index_path := next(self.directory.glob("*.index"), None)):
            self._row_shape = tuple(map(int, index_path.stem.split("x")))
        try:
            row_count = min(
                self._get_path("index").stat().st_size // _RECORD_BYTES,
                self._get_path("values").stat().st_size // (4 * prod(self._row_shape)),
            )
        except FileNotFoundError, NotADirectoryError:
            row_count = 0
        if row_count < self._row_count:  # another process deleted or truncated the files
            self._row_count, self._verified, self._unverified = 0, {}, {}
        if row_count > self._row_count:
            with self._get_path("index").open("rb") as file:
                file.seek(self._row_count * _RECORD_BYTES)
                for row_index in range(self._row_count, row_count):
                    digest, checksum = file.read(DIGEST_BYTES), file.read(4)
                    self._unverified[digest] = (row_index, checksum)
            self._row_count = row_count


def _compute_checksum(digest: bytes, row: NDArray) -> bytes:
    return zlib.crc32(row.data, zlib.crc32(digest)).to_bytes(4, "little")
