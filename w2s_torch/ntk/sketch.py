"""A random projection of the gradients, whose inner products estimate the tangent kernel."""

import torch
from torch import Tensor

from w2s_torch.data.rows import Rows
from w2s_torch.ntk import products
from w2s_torch.ntk.gradients import FactoredGradient, Gradient
from w2s_torch.ntk.jacobian import GradientBackend, GraphChangedError, Jacobian
from w2s_torch.ntk.kernel import TangentKernel
from w2s_torch.ntk.network import enable_gradients
from w2s_torch.utils import memory

_BLOCK_BYTES = 2**27


def compute_count_sketch(kernel: TangentKernel, rows: Rows, width: int) -> Tensor:
    """Compute a count sketch: add each gradient entry, with a random sign, to one feature.

    The inner product of rows i and j is an unbiased estimate of K[i, j], with a standard deviation
    of about √(K[i, i]·K[j, j]/width). The projection has a fixed seed.

    Args:
        kernel: The kernel K to approximate.
        rows: The n input rows.
        width: The number of features.

    Returns:
        The features, [n, width].

    Raises:
        InputError: The features do not fit in memory.
    """
    network, k = kernel.network, len(kernel.cotangents)
    generator, device = torch.Generator().manual_seed(0), network.reference_tensor.device
    description = f"The projected gradients ({len(rows):,} rows, projection={width:,})"
    memory.require_memory(4 * len(rows) * width, description, "Lower projection.", device)
    kernel(rows.select(slice(0, None, -(-len(rows) // 8))))  # its self-check picks the backend
    buckets = torch.randint(2 * width, (network.parameter_count,), generator=generator).to(device)
    buckets_by_name = {
        name: part.flatten() for name, part in network.split_parameters(buckets).items()
    }
    signs = (2 * torch.randint(2, (k, width), generator=generator) - 1).to(network.reference_tensor)
    features = network.reference_tensor.new_empty(len(rows), width)
    try:
        with enable_gradients():
            jacobian = Jacobian(network, kernel.cotangents, rows, kernel.backend)
            for row_slice, block in jacobian.iter_blocks(rows, 0, _BLOCK_BYTES):
                sums = features.new_zeros(row_slice.stop - row_slice.start, k, 2 * width)
                for name, gradient in block.items():
                    _scatter_add_gradient(sums, gradient, buckets_by_name[name])
                features[row_slice] = ((sums[..., :width] - sums[..., width:]) * signs).sum(1)
    except GraphChangedError:
        kernel.backend = GradientBackend.VMAP
        return compute_count_sketch(kernel, rows, width)
    return features


def _scatter_add_gradient(sums: Tensor, gradient: Gradient, buckets: Tensor) -> None:
    if isinstance(gradient, FactoredGradient) and not gradient.is_transposed:
        tiles = products.iter_gradient_tiles(
            gradient, products.get_tile_units(4 * _BLOCK_BYTES, gradient), sums.dtype
        )
    else:
        tiles = iter([gradient.to_dense().values])
    for tile in tiles:
        sums.scatter_add_(2, buckets[: tile.shape[2]].expand_as(tile), tile)
        buckets = buckets[tile.shape[2] :]
