"""Content digests of files, memoized while a file is unchanged."""

import functools
import hashlib
import time
from collections.abc import Iterable
from pathlib import Path


def digest_files(paths: Iterable[Path]) -> str:
    """Hash the contents of files. Digests of large, unchanged files are memoized.

    Args:
        paths: The files. Their order affects the digest, and their names do not.

    Returns:
        A hexadecimal SHA-256 digest.
    """
    hasher = hashlib.sha256()
    for path in paths:
        stat = path.stat()
        file_signature = (
            stat.st_dev,
            stat.st_ino,
            stat.st_size,
            stat.st_mtime_ns,
            stat.st_ctime_ns,
        )
        # A second write within the timestamp resolution would not change the signature.
        is_cacheable = time.time() - max(stat.st_mtime, stat.st_ctime) > 3
        hash_file = _hash_file_cached if is_cacheable and stat.st_size > 2**20 else _hash_file
        hasher.update(hash_file(path, file_signature))
    return hasher.hexdigest()


def _hash_file(path: Path, file_signature: tuple[int, ...]) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


_hash_file_cached = functools.lru_cache(_hash_file)
