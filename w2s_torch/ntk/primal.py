"""Conversion of a kernel fit's dual coefficients to weights in parameter space."""

from collections.abc import Iterator
from itertools import product

import torch
from torch import Tensor

from w2s_torch.data.rows import Rows, iter_slices
from w2s_torch.ntk.gradients import DenseGradient, EmbeddingInputs, Gradient
from w2s_torch.ntk.jacobian import GradientBackend, GraphChangedError, Jacobian
from w2s_torch.ntk.kernel import TangentKernel
from w2s_torch.ntk.network import enable_gradients, flatten_tensors
from w2s_torch.ntk.products import Block
from w2s_torch.utils import blas, devices

_BLOCK_BYTES = 2**27
_CHUNK_ELEMENTS = 2**22
_MAX_CANCELLATION = 16  # a sum that is this much smaller than its terms loses four bits


def compute_primal_weights(
    kernel: TangentKernel, rows: Rows, coefficients: Tensor, gram: Tensor
) -> Tensor:
    """Return Jᵀα, from the same per-example gradients as `kernel`.

    The coefficients of an ill-conditioned kernel are large and nearly cancel, so float32 would lose
    the result. Such sums are accumulated in float64, and others in the network's dtype.

    Args:
        kernel: The kernel of the fit, with cotangents C [r, outputs].
        rows: The n training rows.
        coefficients: α, [n, k].
        gram: The float64 kernel matrix of `rows`, at any scale: [n, n], or [n·k, n·k] if full.

    Returns:
        On the CPU and in the network's dtype, w[c, s] = Σ_i α[i, c]·C[s]·J(x_i), of shape
        [k, r, parameters]. For the full kernel, Σ_c w[c, c], of shape [1, 1, parameters].
    """
    network, is_full = kernel.network, kernel.kind == "full"
    alpha = coefficients.to(gram)
    if _is_sum_stable(alpha, gram, network.reference_tensor.dtype):
        alpha = alpha.to(network.reference_tensor)
    shape = (1, 1) if is_full else (alpha.shape[1], len(kernel.cotangents))
    totals = {name: alpha.new_zeros(*shape, p.numel()) for name, p in network.parameters.items()}
    try:
        with enable_gradients():
            for row_slice, block in _iter_blocks(kernel, rows):
                for name, gradient in block.items():
                    for index in range(len(kernel.cotangents)):
                        columns = alpha[row_slice, index, None] if is_full else alpha[row_slice]
                        part = _sum_weighted_gradients(gradient, index, columns)
                        totals[name][:, 0 if is_full else index] += part
    except GraphChangedError:
        kernel.backend = GradientBackend.VMAP
        return compute_primal_weights(kernel, rows, coefficients, gram)
    shaped = [
        DenseGradient(totals[name]).to_parameter_shape(p.shape)
        for name, p in network.parameters.items()
    ]
    weights = torch.empty(*shape, network.parameter_count, dtype=network.reference_tensor.dtype)
    for position in product(*map(range, shape)):
        weights[position] = flatten_tensors(part[position] for part in shaped)
    return weights


def _is_sum_stable(alpha: Tensor, gram: Tensor, dtype: torch.dtype) -> bool:
    """Return whether |Σ_i α_i·J_i|² = αᵀKα is comparable to Σ_i α_i²·K_ii, and α suits `dtype`."""
    columns, limits = alpha.reshape(len(gram), -1), torch.finfo(dtype)
    squared_norms = (columns * blas.matmul(gram, columns)).sum(0)
    squared_term_norms = gram.diagonal() @ columns.square()
    is_in_range = limits.tiny < float(columns.square().max()) < limits.max
    return is_in_range and bool((squared_term_norms <= _MAX_CANCELLATION**2 * squared_norms).all())


def _iter_blocks(kernel: TangentKernel, rows: Rows) -> Iterator[tuple[slice, Block]]:
    """Yield the gradients of `rows` in small blocks, recomputing them only if necessary."""
    budget = devices.scale_chunk_size(_BLOCK_BYTES, kernel.cotangents.device)
    if kernel.retained_gradients and kernel.retained_gradients[0] is rows:
        block = kernel.retained_gradients[1]
        block_bytes = sum(gradient.nbytes for gradient in block.values())
        for part in iter_slices(len(rows), max(1, len(rows) * budget // (block_bytes + 1))):
            yield part, {name: gradient.select(part) for name, gradient in block.items()}
    else:
        jacobian = Jacobian(kernel.network, kernel.cotangents, rows, kernel.backend)
        yield from jacobian.iter_blocks(rows, 0, min(budget, kernel.block_budget))


def _sum_weighted_gradients(gradient: Gradient, index: int, alpha: Tensor) -> Tensor:
    """Return Σ_i alpha[i, c]·gradient[i, index] for each c, in `DenseGradient`'s layout."""
    if isinstance(gradient, DenseGradient):
        return blas.matmul(alpha.T, gradient.values[:, index].to(alpha))
    row_count, token_count, _, unit_count = gradient.shape
    width, grads = gradient.inputs.width, gradient.grads[index].to(alpha)
    total = alpha.new_zeros(alpha.shape[1], unit_count, width)
    if isinstance(gradient.inputs, EmbeddingInputs):
        token_ids = gradient.inputs.values.flatten().to(alpha.device)
        for column, weights in zip(alpha.T, total, strict=True):
            weights.index_add_(1, token_ids, (grads * column[:, None, None]).flatten(0, 1).T)
    else:
        # Weighting the factors costs k·T products per weight, and forming the gradients k + T.
        is_factored = token_count == 1 or alpha.shape[1] == 1
        row_size = width * (token_count if is_factored else token_count + unit_count)
        for row_slice in iter_slices(row_count, max(1, _CHUNK_ELEMENTS // row_size)):
            inputs = gradient.inputs.select(row_slice).to_matrix(gradient.grads[0].dtype).to(alpha)
            if is_factored:
                for column, weights in zip(alpha[row_slice].T, total, strict=True):
                    weighted = (grads[row_slice] * column[:, None, None]).flatten(0, 1)
                    weights += blas.matmul(weighted.T, inputs.flatten(0, 1))
            else:
                per_example = torch.bmm(grads[row_slice].mT, inputs).flatten(1)
                total.flatten(1).addmm_(alpha[row_slice].T, per_example)
    return (total.mT if gradient.is_transposed else total).flatten(1)
