import os
import subprocess
import sys

import pytest
import torch

from w2s_torch.utils import blas

LARGE_GRAM_SCRIPT = """
import torch
from w2s_torch.utils import blas
rows = torch.arange(20_000.0).double()
gram = blas.compute_gram(rows[:, None].repeat(1, 400))
assert torch.equal(gram[-1], 400 * rows[-1] * rows)
"""
BATCHED_SOLVE_SCRIPT = """
import torch
from w2s_torch.utils import blas
torch.set_num_threads(2)
matrices = torch.randn(6, 300, 300, generator=torch.Generator().manual_seed(0)).double()
identity = torch.eye(300).double()[None]
assert (matrices @ blas.solve(matrices, identity) - identity).abs().max() < 1e-8
"""


def test_batched_solve_is_correct_after_set_num_threads():
    assert subprocess.run([sys.executable, "-c", BATCHED_SOLVE_SCRIPT], timeout=120).returncode == 0


def test_large_gram_does_not_crash_multithreaded_openblas():
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "2"}
    environment.pop("OPENBLAS_CORETYPE", None)
    assert (
        subprocess.run([sys.executable, "-c", LARGE_GRAM_SCRIPT], env=environment).returncode == 0
    )


def test_large_cholesky_is_correct_and_restores_thread_count(monkeypatch):
    monkeypatch.setattr(blas, "_MAX_SYRK_ROWS", 100)
    x, thread_count = torch.randn(200, 300, dtype=torch.float64), torch.get_num_threads()
    with blas.use_numpy_threads():
        factor, succeeded = blas.cholesky(blas.compute_gram(x))
        assert succeeded and torch.get_num_threads() == 1
    torch.testing.assert_close(factor @ factor.T, x @ x.T)
    assert torch.get_num_threads() == thread_count


@pytest.mark.parametrize("has_operators", [True, False])
def test_narrow_float32_product_equals_float64(monkeypatch, has_operators):
    if not has_operators:
        monkeypatch.setattr(torch.ops, "mkldnn", None)
    a, b = torch.randn(600, 300), torch.randn(300, 10)
    expected = (a.double() @ b.double()).float()
    torch.testing.assert_close(blas.matmul(a, b), expected, atol=1e-4, rtol=0)
