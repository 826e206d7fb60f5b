"""Inner products between two blocks of gradients, by the cheapest algorithm per parameter."""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from w2s_torch.data.rows import iter_slices
from w2s_torch.ntk import jacobian
from w2s_torch.ntk.gradients import (
    FactoredGradient,
    Gradient,
    compute_token_products,
    concatenate_parts,
    get_elementwise_cost,
)
from w2s_torch.utils import blas, devices
from w2s_torch.utils.progress import track_progress

type Block = Mapping[str, Gradient]
"""The gradients of some rows, by parameter name. An absent parameter has a zero gradient."""

_TILE_SIZE = 1024  # the side of a square tile of inner products that fits in the CPU cache
_GRADIENT_TILE_BYTES = 2**27  # the size of a tile of materialized per-example gradients
_MIN_PANEL_ROWS = 64  # shorter panels make matrix products inefficient
_MIN_PANEL_MULTIPLICATIONS = 2**24  # smaller panels save less than their dispatch overhead
_MIN_PARALLEL_OUTPUTS = 2**10  # the entries of a matrix product that occupy all cores
_MIN_SPLIT_LENGTH = 512  # the shortest part of an inner dimension that is split


def accumulate_kernel(
    out: Tensor, left: Block, right: Block, bias_names: Mapping[str, str], budget: float
) -> None:
    """Add the kernel between two blocks of gradients to `out`.

    Args:
        out: [n, c, m, c]. With c = 1 the products are summed over the k outputs; with c = k, each
            pair of outputs has its own entry.
        left: The gradients of n rows.
        right: The gradients of m rows. If it is `left`, only the entries on and above the diagonal
            of `out` are complete.
        bias_names: Maps a weight to the bias that has the same output gradients.
        budget: The bytes for one block, which also limit the temporary tiles.
    """
    remaining_names = dict.fromkeys(name for name in left if name in right)
    for name in track_progress(list(remaining_names), "Kernel"):
        a, b = left[name], right[name]
        if not (
            isinstance(a, FactoredGradient)
            and isinstance(b, FactoredGradient)
            and a.is_transposed == b.is_transposed
        ):
            continue
        del remaining_names[name]
        if _estimate_token_pair_cost(out, a, b) <= _estimate_materialized_cost(out, a, b):
            bias_name = bias_names.get(name, "")
            has_bias = (  # a scalar bias is broadcast over the units
                bias_name in remaining_names
                and left[bias_name].to_dense().values.shape[2] == a.shape[3]
            )
            if has_bias:
                del remaining_names[bias_name]
            _add_token_pairs(out, a, b, has_bias)
        else:
            tile_units = get_tile_units(budget, a, b)
            right_tiles = iter_gradient_tiles(b, tile_units, out.dtype)
            for tile in iter_gradient_tiles(a, tile_units, out.dtype):
                _add_products(out, tile, tile if a is b else next(right_tiles))
    _add_dense_gradients(out, left, right, list(remaining_names))


def _add_dense_gradients(out: Tensor, left: Block, right: Block, names: list[str]) -> None:
    """Add the kernel of the parameters `names`, with one product for all the small ones."""
    small_pairs: list[tuple[Tensor, Tensor]] = []
    for name in track_progress(names, "Kernel"):
        values = left[name].to_dense().values
        pair = values, values if left is right else right[name].to_dense().values
        if values.shape[2] < devices.scale_chunk_size(_TILE_SIZE, out.device):
            small_pairs.append(pair)
        else:
            _add_products(out, *pair)
    if small_pairs:
        left_values = concatenate_parts([a for a, _ in small_pairs], 2)
        _add_products(
            out,
            left_values,
            left_values if left is right else concatenate_parts([b for _, b in small_pairs], 2),
        )


def iter_gradient_tiles(
    gradient: FactoredGradient, tile_units: int, dtype: torch.dtype
) -> Iterator[Tensor]:
    """Materialize a factored gradient, a range of the layer's units at a time.

    Args:
        gradient: The factored gradients of n rows and k outputs.
        tile_units: The number of units per tile.
        dtype: The type of the tiles.

    Yields:
        Tiles [n, k, units * width]. They share one buffer, so each overwrites the previous one.
    """
    (n, _, k, unit_count), width = gradient.shape, gradient.inputs.width
    buffer = jacobian.allocate_empty(
        (n * k * min(tile_units, unit_count) * width,), gradient.grads[0].new_empty(0, dtype=dtype)
    )
    for unit_slice in iter_slices(unit_count, tile_units):
        tile = buffer[: n * k * (unit_slice.stop - unit_slice.start) * width].view(n, k, -1, width)
        yield gradient.write_units(tile, unit_slice).flatten(2)


def get_tile_units(budget: float, *gradients: FactoredGradient) -> int:
    """Choose the tile size for `iter_gradient_tiles`.

    It is large enough for efficient matrix products, provided that a tile takes no more memory than
    the factors or a fixed size, whichever is larger.

    Args:
        budget: The bytes for one block. The fixed size is at most a quarter of them.
        *gradients: Factored gradients of one parameter, which are to use the same tile size.

    Returns:
        The number of units per tile, a power of two.
    """
    unit_counts = []
    for gradient in gradients:
        n, _, k, _ = gradient.shape
        device = gradient.grads[0].device
        tile_bytes = min(devices.scale_chunk_size(_GRADIENT_TILE_BYTES, device, 32), budget / 4)
        max_units = max(tile_bytes, gradient.nbytes) / (n * k * gradient.inputs.width * 4)
        unit_counts.append(min(max_units, devices.scale_chunk_size(256, device) / k))
    return _round_down_to_power_of_two(min(unit_counts))


def _round_down_to_power_of_two(value: float) -> int:
    return 1 << (max(int(value), 1).bit_length() - 1)


def _estimate_token_pair_cost(out: Tensor, a: FactoredGradient, b: FactoredGradient) -> float:
    """Estimate the cost of `_add_token_pairs` per pair of rows, in multiplications."""
    (_, token_count, k, unit_count), coupled_outputs = a.shape, out.shape[1]
    grad_cost = k * unit_count + get_elementwise_cost(out.device) * coupled_outputs
    return token_count * b.shape[1] * (a.inputs.cost + coupled_outputs * grad_cost)


def _estimate_materialized_cost(out: Tensor, a: FactoredGradient, b: FactoredGradient) -> float:
    """Estimate the cost per pair of rows of materializing and multiplying the gradients.

    Materializing takes small matrix products, which run at a third of the speed of large ones on a
    CPU, and at two thirds on an accelerator.
    """
    (n, token_count, k, unit_count), (m, right_token_count) = a.shape, b.shape[:2]
    materialization_cost = (token_count + 16) / m + (right_token_count + 16) / n
    slowdown = 3 if out.is_cpu else 1.5
    return k * unit_count * a.inputs.width * (out.shape[1] + slowdown * materialization_cost)


def _iter_tile_slices(
    n: int, m: int, height: int, width: int, symmetric: bool
) -> Iterator[tuple[slice, slice]]:
    for rows in iter_slices(n, height):
        for columns in iter_slices(slice(rows.start if symmetric else 0, m), width):
            yield rows, columns


def _get_panel_height(out: Tensor, cost: float) -> int:
    """Choose the rows per panel of a symmetric `out`, at `cost` multiplications per pair of rows.

    Each panel starts at the diagonal, so eight panels compute 56% of the entries.
    """
    n, coupled_outputs = out.shape[:2]
    step = math.ceil(devices.scale_chunk_size(_MIN_PANEL_ROWS, out.device, 2) / coupled_outputs)
    min_cost = devices.scale_chunk_size(_MIN_PANEL_MULTIPLICATIONS, out.device, 512)
    return step * math.ceil(max(n / 8, min_cost / (n * cost + 1)) / step)


def _add_token_pairs(out: Tensor, a: FactoredGradient, b: FactoredGradient, has_bias: bool) -> None:
    """Add Σ_tu (⟨a_it, a_ju⟩ + has_bias) ⟨g_it, g_ju⟩ to K[i, j], for inputs a and gradients g."""
    n, coupled_outputs, m, _ = out.shape
    tile_height = tile_width = max(
        1,
        devices.scale_chunk_size(_TILE_SIZE, out.device)
        // (coupled_outputs * max(a.shape[1], b.shape[1])),
    )
    if a is b and a.shape[1] > 1:  # smaller tiles waste less below the diagonal
        max_size = min(tile_width, max(tile_width // 3, n // 6))
        tile_height = tile_width = jacobian.balance_chunk_size(n, max_size)
    elif a is b:
        tile_height = min(tile_height, _get_panel_height(out, _estimate_token_pair_cost(out, a, b)))

    def stack_output_grads(gradient: FactoredGradient) -> Tensor:
        by_output = concatenate_parts(gradient.grads, 2).unflatten(2, (coupled_outputs, -1))
        return by_output.flatten(1, 2).to(out.dtype)

    for rows, columns in _iter_tile_slices(n, m, tile_height, tile_width, a is b):
        left = a.select(rows)
        right = left if a is b and rows == columns else b.select(columns)
        input_products = left.inputs.compute_products(right.inputs, out.dtype)
        if has_bias:
            input_products += 1
        left_grads = stack_output_grads(left)
        pairs = compute_token_products(
            left_grads, left_grads if left is right else stack_output_grads(right)
        )
        left_tokens, height, right_tokens, width = input_products.shape
        pairs = pairs.view(
            left_tokens, coupled_outputs, height, right_tokens, coupled_outputs, width
        )
        pairs *= input_products[:, None, :, :, None]
        tile = pairs[0, :, :, 0] if left_tokens == right_tokens == 1 else pairs.sum(0).sum(2)
        out[rows, :, columns] += tile.permute(1, 0, 3, 2)


def _add_products(out: Tensor, a: Tensor, b: Tensor) -> None:
    """Add ⟨a_i, b_j⟩ to K[i, j], for per-example gradients a [n, k, p] and b [m, k, p]."""
    n, coupled_outputs, m, _ = out.shape
    flattened = a.reshape(n, coupled_outputs, -1), b.reshape(m, coupled_outputs, -1)
    inner_size = flattened[0].shape[2]
    tile_size = devices.scale_chunk_size(_TILE_SIZE, out.device)
    inner_step = inner_size if a.dtype == out.dtype else min(2 * tile_size, inner_size)
    tile_height = tile_width = max(1, tile_size // coupled_outputs)
    if a is b:
        tile_height = min(tile_height, _get_panel_height(out, coupled_outputs**2 * inner_step))
    for inner_slice in iter_slices(inner_size, inner_step):
        left = flattened[0][..., inner_slice].to(out.dtype)
        right = left if a is b else flattened[1][..., inner_slice].to(out.dtype)
        for rows, columns in _iter_tile_slices(n, m, tile_height, tile_width, a is b):
            tile = _compute_row_products(left[rows].flatten(0, 1), right[columns].flatten(0, 1))
            target = out[rows, :, columns]
            target += tile.reshape(target.shape)


def _compute_row_products(a: Tensor, b: Tensor) -> Tensor:
    """Return a·bᵀ. If it is too small to occupy the device, split the inner dimension (split-K)."""
    min_outputs = devices.scale_chunk_size(_MIN_PARALLEL_OUTPUTS, a.device, 2**15)
    max_splits = min(min_outputs / (len(a) * len(b)), a.shape[1] / _MIN_SPLIT_LENGTH)
    split_count = math.gcd(a.shape[1], _round_down_to_power_of_two(max_splits))
    if split_count == 1:  # a tall result is faster than a wide one
        return blas.matmul(b, a.T).T if len(a) < len(b) else blas.matmul(a, b.T)
    left, right = (side.unflatten(1, (split_count, -1)).transpose(0, 1) for side in (a, b))
    return torch.bmm(left, right.mT).sum(0)
