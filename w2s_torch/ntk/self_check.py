"""Randomized checks of results from per-example gradients against ordinary backward passes."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from w2s_torch.data.rows import Rows, iter_slices
from w2s_torch.ntk.network import Network, flatten_tensors
from w2s_torch.utils import devices
from w2s_torch.utils.errors import InputError


def verify_kernel(
    kernel: Tensor, network: Network, cotangents: Tensor, sides: Sequence[Rows], chunk_size: int
) -> bool:
    """Compare uᵀKv with ⟨∇ uᵀf, ∇ vᵀf⟩, for random u and v that are nonzero on a few rows.

    It synchronizes only at the end, so an accelerator still computes `kernel` while the backward
    passes are queued.

    Args:
        kernel: K, [n, c, m, c]. With c = 1 it is summed over the k cotangents; otherwise c = k.
        network: The network f.
        cotangents: [k, outputs].
        sides: The n rows and the m rows, or only one set if K is symmetric.
        chunk_size: The number of rows per pass.

    Returns:
        Whether the two values agree within the rounding error of the network's dtype.

    Raises:
        InputError: `kernel` is not finite.
    """
    generator, width = torch.Generator().manual_seed(0), kernel.shape[1]
    samples, vjps = [], []
    for rows in sides:
        indices, vector = _draw_sparse_vector(len(rows), width, generator, kernel)
        samples.append((devices.transfer_indices(indices, kernel.device), vector))
        weights = [vector.to(group) @ group for group in cotangents.split(width)]
        vjps.append(_iter_vjps(network, rows.select(indices), weights, chunk_size))
    products = []
    for gradients in zip(*vjps, strict=True):
        flattened = [[part.flatten() for part in side] for side in gradients]
        a, b = flattened[0], flattened[-1]
        inner = _compute_inner_product(a, b)
        norms = [inner if a is b else _compute_inner_product(side, side) for side in (a, b)]
        products.append(torch.stack([inner, *norms]))
    (row_indices, u), (column_indices, v) = samples[0], samples[-1]
    terms = kernel[row_indices[:, None], :, column_indices]
    terms = terms * u[:, None, :, None] * v[None, :, None, :]
    total, actual, term_norm, expected, left_squared_norm, right_squared_norm = torch.stack(
        [kernel.sum(), terms.sum(), terms.norm(), *torch.stack(products).to(kernel).sum(0)]
    ).tolist()
    if not math.isfinite(total):
        raise InputError(
            "The tangent kernel is not finite. Check the inputs and the module's weights for "
            "NaN, infinite or very large values."
        )
    eps = torch.finfo(cotangents.dtype).eps
    tolerance = 3 * math.sqrt(eps * left_squared_norm * right_squared_norm) + 100 * eps * term_norm
    return abs(actual - expected) <= tolerance


def verify_scores(
    scores: Tensor,
    network: Network,
    cotangents: Tensor,
    rows: Rows,
    weights: Tensor,
    chunk_size: int,
) -> bool:
    """Compare uᵀ·scores with Σ_s ⟨∇ uᵀf·C[s], w[c, s]⟩, for a random u on a few rows.

    Args:
        scores: [n, k].
        network: The network f.
        cotangents: C, [r, outputs].
        rows: The n rows.
        weights: w, [k, r, parameters].
        chunk_size: The number of rows per pass.

    Returns:
        Whether the two vectors [k] agree within the rounding error of the network's dtype.
    """
    indices, u = _draw_sparse_vector(len(rows), 1, torch.Generator().manual_seed(0), scores)
    vjps = _iter_vjps(network, rows.select(indices), [u * row for row in cotangents], chunk_size)
    pairs = zip(weights.unbind(1), vjps, strict=True)
    expected = torch.stack([part @ flatten_tensors(grads) for part, grads in pairs]).sum(0)
    terms = scores[indices] * u
    tolerance = 3 * torch.finfo(scores.dtype).eps ** 0.5 * terms.norm()
    return bool((terms.sum(0) - expected).norm() <= tolerance)


def _draw_sparse_vector(
    row_count: int, width: int, generator: torch.Generator, like: Tensor
) -> tuple[Tensor, Tensor]:
    """Return max(3, row_count // 32) random row indices, and `width` normal values for each."""
    indices = torch.randperm(row_count, generator=generator)[: max(3, row_count // 32)]
    values = torch.randn(len(indices), width, generator=generator)
    return indices, values.to(like, non_blocking=like.is_cuda)


def _iter_vjps(
    network: Network, rows: Rows, cotangents: Sequence[Tensor], chunk_size: int
) -> Iterator[list[Tensor]]:
    """Yield the gradients of Σ cotangent · f(rows) for each cotangent [rows, outputs]."""
    compute_outputs = lru_cache(1)(lambda chunk: network(rows[chunk]))  # reused for a single chunk
    for cotangent in cotangents:
        total: list[Tensor] = []
        for chunk in iter_slices(len(rows), max(chunk_size, 3)):
            grads = network.compute_vjp(compute_outputs(chunk), cotangent[chunk])
            parts = [grad.to_dense() for grad in grads]
            total = [a + b for a, b in zip(total, parts, strict=True)] if total else parts
        yield total


def _compute_inner_product(a: list[Tensor], b: list[Tensor]) -> Tensor:
    return torch.stack([p @ q for p, q in zip(a, b, strict=True)]).sum()
