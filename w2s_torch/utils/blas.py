"""Dense linear algebra that dispatches large CPU operations to the fastest BLAS backend.

With AVX-512, torch's default product can run at half the speed of oneDNN's (float32) or NumPy's
(float64). With AVX2, it is as fast as either, unless the result has few columns. It has no
symmetric product (SYRK). Small, batched, differentiable and non-CPU operations use torch.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

import numpy as np
import torch
from torch import Tensor

from w2s_torch.utils.torch_internals import compute_onednn_linear

_MIN_MULTIPLY_ADDS = 2**20  # multiply-adds below which dispatch overhead exceeds the gain
_NARROW_COLUMNS = 32  # columns of a result below which the operand order affects the speed
_GRAM_BLOCK_COUNT, _MIN_GRAM_BLOCK_ROWS = 8, 128
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
_MAX_SYRK_ROWS = 8192  # multithreaded OpenBLAS SYRK crashes above about 15,000 rows


class _TorchThreads(threading.local):
    """The thread count that `use_numpy_threads` took from torch, or 0 outside such a block.

    It is thread-local because `torch.set_num_threads` is.
    """

    saved_count = 0


_torch_threads = _TorchThreads()


@contextmanager
def _use_torch_threads(thread_count: int) -> Iterator[None]:
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


@contextmanager
def use_numpy_threads(enabled: bool = True) -> Iterator[None]:
    """Limit torch to one thread within a block, and run large CPU products in NumPy.

    Use it around mostly float64 or symmetric products. Idle threads of NumPy and of torch both
    busy-wait, so alternating between the libraries can halve the speed of each.

    Args:
        enabled: If false, the context manager does nothing.
    """
    if not enabled:
        yield
        return
    outer_count = _torch_threads.saved_count
    _torch_threads.saved_count = outer_count or torch.get_num_threads()
    try:
        with _use_torch_threads(1):
            yield
    finally:
        _torch_threads.saved_count = outer_count


def _should_dispatch(a: Tensor, b: Tensor) -> bool:
    return (
        a.ndim == b.ndim == 2
        and a.is_cpu
        and a.dtype in (torch.float32, torch.float64)
        and a.numel() * b.shape[1] > _MIN_MULTIPLY_ADDS
        and not (a.requires_grad or b.requires_grad)
    )


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Compute `a @ b`.

    A transposed `b` needs no copy. For speed, `a` should be contiguous, or both operands
    transposed.

    Args:
        a: [..., n, d] left operand.
        b: [..., d, k] right operand.

    Returns:
        The [..., n, k] product.
    """
    if not _should_dispatch(a, b):
        return a @ b
    if a.dtype == torch.float32 and not _torch_threads.saved_count:
        if a.T.is_contiguous() and a.numel() > b.numel():
            return _matmul_float32(b.T, a.T).T
        return _matmul_float32(a, b)
    if len(a) > _MAX_SYRK_ROWS and a.data_ptr() == b.data_ptr():
        b = b.clone()  # otherwise NumPy dispatches to SYRK
    if a.shape[0] > b.shape[1] and b.shape[1] < _NARROW_COLUMNS:
        return torch.from_numpy(b.numpy().T @ a.numpy().T).T
    return torch.from_numpy(a.numpy() @ b.numpy())


def _matmul_float32(a: Tensor, b: Tensor) -> Tensor:
    is_narrow = 1 < b.shape[1] < _NARROW_COLUMNS and a.is_contiguous()
    if not (torch.backends.mkldnn.is_available() and (_HAS_AVX512 or is_narrow)):
        return a @ b
    weight = b.T if b.is_contiguous() else b.T.contiguous()
    return compute_onednn_linear(a, weight)


def compute_gram(a: Tensor) -> Tensor:
    """Compute the Gram matrix a·aᵀ, at half the cost of a general product.

    Args:
        a: [..., n, d] rows.

    Returns:
        The [..., n, n] inner products.
    """
    if not _should_dispatch(a, a.mT):
        return a @ a.mT
    if len(a) > _MAX_SYRK_ROWS:
        return matmul(a, a.T)
    array = a.numpy()
    return torch.from_numpy(array @ array.T)


def compute_blocked_gram(a: Tensor) -> Tensor:
    """Compute a·aᵀ for [n, d] rows `a`, from the blocks of its lower triangle.

    It takes about 60% of the time of a general product. Unlike `compute_gram`, it does not start
    NumPy's threads, so it suits a loop of torch operations.
    """
    block_size = max(len(a) // _GRAM_BLOCK_COUNT, _MIN_GRAM_BLOCK_ROWS)
    if _torch_threads.saved_count or not _should_dispatch(a, a.T):
        return compute_gram(a)
    gram = a.new_empty(len(a), len(a))
    for start in range(0, len(a), block_size):
        stop = start + block_size
        block = matmul(a[:stop], a[start:stop].T)
        gram[:stop, start:stop], gram[start:stop, :stop] = block, block.T
    return gram


def eigh(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the eigendecomposition of symmetric matrices.

    Args:
        matrix: [..., n, n] symmetric matrices.

    Returns:
        The [..., n] ascending eigenvalues and the [..., n, n] eigenvectors, as columns.
    """
    if not _should_dispatch(matrix, matrix):
        return torch.linalg.eigh(matrix)
    eigenvalues, eigenvectors = np.linalg.eigh(matrix.numpy())
    return torch.from_numpy(eigenvalues), torch.from_numpy(eigenvectors)


def cholesky(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the Cholesky factorization L·Lᵀ without raising on failure.

    Args:
        matrix: [..., n, n] symmetric matrices.

    Returns:
        The [..., n, n] lower factors, and a [...] mask of those that are valid.
    """
    thread_count, exceeds_syrk_limit = _torch_threads.saved_count, matrix.shape[-1] > _MAX_SYRK_ROWS
    if (
        thread_count
        and _should_dispatch(matrix, matrix)
        and len(matrix) > 1024
        and not exceeds_syrk_limit
    ):
        with suppress(np.linalg.LinAlgError):
            return torch.from_numpy(np.linalg.cholesky(matrix.numpy())), torch.tensor(True)
        return matrix, torch.tensor(False)
    with _use_torch_threads(thread_count) if thread_count and exceeds_syrk_limit else nullcontext():
        factor, status = torch.linalg.cholesky_ex(matrix.mT)  # column-major, as in LAPACK
    return factor, status == 0


def solve(matrix: Tensor, right_hand_side: Tensor) -> Tensor:
    """Solve a batch of square linear systems.

    CPU inputs use NumPy: once `torch.set_num_threads` has been called, torch's multithreaded
    batched LU hangs or returns wrong values from about 150 columns.

    Args:
        matrix: [..., n, n] invertible matrices.
        right_hand_side: [..., n, k] right-hand sides.

    Returns:
        The [..., n, k] solutions.
    """
    if not matrix.is_cpu:
        return torch.linalg.solve(matrix, right_hand_side)
    return torch.from_numpy(np.linalg.solve(matrix.numpy(), right_hand_side.numpy()))


def sort_values(values: Tensor) -> Tensor:
    """Sort `values` along the last dimension. On a CPU, NumPy's sort is about 20 times faster."""
    return torch.from_numpy(np.sort(values.numpy())) if values.is_cpu else values.sort().values
