import multiprocessing
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest
import torch

from w2s_torch import InputError
from w2s_torch.data.rows import iter_slices
from w2s_torch.encoders import Encoder, EncoderConfig, Texts
from w2s_torch.utils.distributed import SINGLE_PROCESS, ProcessGroup

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and file size limits")
NUMBERS = Texts(map(str, range(100)))


class MultiplesEncoder(Encoder):
    """Encodes "3" as [3, 6, 9, ...] in batches of ten. SIGKILL after `kill_after` rows."""

    def __init__(self, kill_after=None):
        super().__init__(EncoderConfig("multiples"))
        self.kill_after = kill_after

    def make_batches(self, inputs, rows):
        return [rows[span] for span in iter_slices(len(rows), 10)]

    def encode_batch(self, inputs):
        if self.encoded_row_count == self.kill_after:
            os.kill(os.getpid(), signal.SIGKILL)
        return torch.from_numpy(compute_expected(inputs))


def compute_expected(inputs):
    return np.outer([float(text) for text in inputs.items], np.arange(1, 65)).astype(np.float32)


def count_cache_misses(inputs=NUMBERS, group=SINGLE_PROCESS):
    """Encode `inputs` with a new encoder, check the result, and return the cache miss count."""
    encoder = MultiplesEncoder()
    np.testing.assert_array_equal(encoder(inputs, group=group)[:].numpy(), compute_expected(inputs))
    return encoder.encoded_row_count


def start_child_process(target):
    child = multiprocessing.get_context("fork").Process(target=target)
    child.start()
    return child


def test_only_new_content_is_encoded():
    assert count_cache_misses(Texts(["1", "2", "1"])) == 2
    assert count_cache_misses() == 98
    assert count_cache_misses(NUMBERS.select(range(99, -1, -1))) == 0


@linux_only
def test_killed_job_resumes_from_cache():
    child = start_child_process(lambda: MultiplesEncoder(kill_after=30)(NUMBERS))
    child.join()
    assert child.exitcode == -signal.SIGKILL
    assert count_cache_misses() == 70


@linux_only
def test_two_jobs_share_one_cache(cache_directory):
    children = [
        start_child_process(lambda rows=rows: MultiplesEncoder()(NUMBERS.select(rows)))
        for rows in (range(80), range(99, 19, -1))
    ]
    for child in children:
        child.join()
        assert child.exitcode == 0
    assert count_cache_misses() == 0
    assert next(cache_directory.rglob("*.values")).stat().st_size == 100 * 64 * 4  # no row twice


@pytest.mark.parametrize("suffix", ["values", "index"])
@pytest.mark.parametrize("corruption", ["flip", "zero", "truncate", "extend", "shift", "delete"])
def test_corrupt_rows_are_encoded_again(cache_directory, suffix, corruption):
    count_cache_misses()
    path = next(cache_directory.rglob(f"*.{suffix}"))
    original = path.read_bytes()
    midpoint = len(original) // 2 + 3
    corrupted, expected_miss_count = {
        "flip": (
            original[:midpoint] + bytes([original[midpoint] ^ 1]) + original[midpoint + 1 :],
            1,
        ),
        "zero": (original[:midpoint].ljust(len(original), b"\0"), 50),
        "truncate": (original[:midpoint], 50),
        "extend": (original + b"half a record", 0),
        "shift": (original[len(original) // 100 :], 100),
        "delete": (None, 100),
    }[corruption]
    path.unlink() if corrupted is None else path.write_bytes(corrupted)
    assert count_cache_misses() == expected_miss_count
    assert count_cache_misses(Texts(["100", "5"])) == 1
    assert count_cache_misses() == 0


@linux_only
def test_full_disk_preserves_cached_rows():
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def target():
        resource.setrlimit(resource.RLIMIT_FSIZE, (45 * 64 * 4 + 7, limits[1]))
        with pytest.raises(InputError, match="set W2S_CACHE"):
            MultiplesEncoder()(NUMBERS)

    child = start_child_process(target)
    child.join()
    assert child.exitcode == 0
    assert count_cache_misses() == 60


def test_each_rank_encodes_one_shard():
    rank_barrier = Barrier(3, timeout=30)

    class ThreadGroup(ProcessGroup):
        def barrier(self):
            rank_barrier.wait()

    def target(rank):
        return count_cache_misses(group=ThreadGroup(rank, world_size=3))

    with ThreadPoolExecutor(3) as executor:
        assert list(executor.map(target, range(3))) == [33, 33, 34]
