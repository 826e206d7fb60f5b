"""Digests of files and of values."""

import os
import time
from types import SimpleNamespace

import torch

from w2s_torch.data.rows import Rows
from w2s_torch.utils import file_digests
from w2s_torch.utils.hashing import compute_digest


def test_cached_digest_detects_a_rewrite_with_the_same_size_and_mtime(tmp_path, monkeypatch):
    path, digests = tmp_path / "large", set()
    monkeypatch.setattr(file_digests, "time", SimpleNamespace(time=lambda: time.time() + 60))
    for byte in b"ab":
        time.sleep(0.02)
        path.write_bytes(bytes([byte]) * 2**21)
        os.utime(path, (0, 0))
        digests |= {file_digests.digest_files([path]), file_digests.digest_files([path])}
    assert len(digests) == 2


def test_digest_depends_on_content_and_not_on_memory_layout():
    x = torch.arange(12.0).reshape(4, 3)
    assert compute_digest(Rows(x.T.contiguous().T, [0, 2])) == compute_digest(Rows(x[::2].numpy()))
    assert compute_digest({"a": 1, "b": x[:, 0]}) == compute_digest({"b": x[:, 0].clone(), "a": 1})
    values = [x, x.double(), x.bfloat16(), x.reshape(3, 4), x[:0], x[0, 0], x > 0, None, "None"]
    values += [1, 1.0, "1", True, [1, 2], [[1], 2], [12], {"a": 1}, [["a", 1]]]
    assert len(set(map(compute_digest, values))) == len(values)
