"""Device selection, device-dependent chunk sizes and floating-point settings."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import backends

HOST = torch.device("cpu")
"""The device of main memory, which holds files' contents, row indices and NumPy's arrays."""

_FP32_BACKENDS = (
    backends.cuda.matmul,
    backends.cudnn.conv,  # type: ignore[attr-defined]
    backends.mkldnn.matmul,  # type: ignore[attr-defined]
    backends.mkldnn.conv,  # type: ignore[attr-defined]
)


def get_default_device() -> torch.device:
    """Return the current accelerator, or else the CPU."""
    return torch.accelerator.current_accelerator(check_available=True) or HOST


def get_float64_device(device: torch.device) -> torch.device:
    """Return `device` if it supports float64, and the CPU for MPS, which does not."""
    return HOST if device.type == "mps" else device


def scale_chunk_size(chunk_size: int, device: torch.device, accelerator_factor: int = 8) -> int:
    """Scale a chunk size that is tuned for a CPU cache to `device`.

    Args:
        chunk_size: The chunk size on a CPU, in any unit.
        device: The device that processes the chunks.
        accelerator_factor: The multiplier on other devices.

    Returns:
        `chunk_size` on a CPU, and `chunk_size * accelerator_factor` otherwise.
    """
    return chunk_size if device.type == "cpu" else chunk_size * accelerator_factor


def transfer_indices(indices: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy host `indices` to `device`, without waiting for the queued work of a CUDA device."""
    return indices.to(device, non_blocking=device.type == "cuda")


@contextmanager
def override_attribute(backend: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute inside a `with` block, and restore it on exit.

    Args:
        backend: The object to modify, such as `torch.backends.cudnn`.
        name: The attribute name.
        value: The temporary value.
    """
    previous_value = getattr(backend, name)
    setattr(backend, name, value)
    try:
        yield
    finally:
        setattr(backend, name, previous_value)


@contextmanager
def use_full_precision() -> Iterator[None]:
    """Use IEEE float32 products and deterministic cuDNN inside a `with` block.

    By default cuDNN rounds convolution operands to TF32. `torch.set_float32_matmul_precision` can
    also reduce the precision of matrix products, including on a CPU.
    """
    with ExitStack() as stack:
        for backend in _FP32_BACKENDS:
            if backend.fp32_precision not in ("none", "ieee"):
                stack.enter_context(override_attribute(backend, "fp32_precision", "ieee"))
        stack.enter_context(override_attribute(backends.cudnn, "deterministic", True))
        yield
