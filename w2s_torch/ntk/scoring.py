"""Scores J(x)·w for many sets of weights, from one set of per-example gradients."""

from contextlib import suppress

import torch
from torch import Tensor

from w2s_torch.data.rows import Rows, iter_slices
from w2s_torch.ntk.gradients import DenseGradient, EmbeddingInputs, Gradient
from w2s_torch.ntk.jacobian import GradientBackend, GraphChangedError, Jacobian
from w2s_torch.ntk.network import Network, enable_gradients
from w2s_torch.ntk.self_check import verify_scores
from w2s_torch.utils import blas, devices
from w2s_torch.utils.torch_internals import PrivateAPIError

_BLOCK_BYTES = 2**27
_CHUNK_ELEMENTS = 2**23


def compute_scores_from_gradients(
    network: Network, cotangents: Tensor, rows: Rows, weights: Tensor
) -> Tensor | None:
    """Compute the scores Σ_s C[s]·J(x)·w[c, s] with one forward pass and r backward passes.

    `JacobianDesign` computes the same scores with k·r forward-mode passes.

    Args:
        network: The network at its initial parameters.
        cotangents: C, [r, outputs].
        rows: The n input rows.
        weights: w, [k, r, parameters], with the network's dtype and device.

    Returns:
        The scores [n, k], or None if a parameter has no gradient rule or the self-check fails.
    """
    dense_weights = {
        name: DenseGradient.from_parameter_shape(part).values
        for name, part in network.split_parameters(weights).items()
    }
    with enable_gradients(), suppress(GraphChangedError, PrivateAPIError):
        jacobian = Jacobian(network, cotangents, rows, GradientBackend.LAYERS)
        if jacobian.slow_parameters:
            return None
        scores = weights.new_zeros(len(rows), len(weights))
        budget = devices.scale_chunk_size(_BLOCK_BYTES, weights.device)
        chunk_size = jacobian.get_chunk_size(budget, len(rows))
        for row_slice, block in jacobian.iter_blocks(rows, 0, budget):
            for name, gradient in block.items():
                scores[row_slice] += _contract_gradient(gradient, dense_weights[name])
        if verify_scores(scores, network, cotangents, rows, weights, chunk_size):
            return scores
    return None


def _contract_gradient(gradient: Gradient, weights: Tensor) -> Tensor:
    """Return Σ_s ⟨gradient[i, s], weights[c, s]⟩, [n, k], for weights in the dense layout."""
    if isinstance(gradient, DenseGradient):
        return blas.matmul(gradient.values.flatten(1), weights.flatten(1).T)
    row_count, token_count, _, unit_count = gradient.shape
    inputs, width = gradient.inputs, gradient.inputs.width
    is_embedding = isinstance(inputs, EmbeddingInputs)
    if token_count > 1 and not is_embedding:  # k + T products per weight, instead of k·T
        chunk_elements = devices.scale_chunk_size(_CHUNK_ELEMENTS, weights.device)
        chunks = iter_slices(row_count, max(1, chunk_elements // weights[0].numel()))
        return torch.cat(
            [_contract_gradient(gradient.select(chunk).to_dense(), weights) for chunk in chunks]
        )
    if gradient.is_transposed:
        matrices = weights.unflatten(2, (width, unit_count))
    else:
        matrices = weights.unflatten(2, (unit_count, width)).mT
    tokens = inputs.values.flatten() if is_embedding else inputs.to_matrix(weights.dtype)[:, 0]
    scores = weights.new_zeros(len(weights), row_count)
    for column, class_matrices in zip(scores, matrices, strict=True):
        for grad, matrix in zip(gradient.grads, class_matrices, strict=True):
            tangent = matrix[tokens] if is_embedding else blas.matmul(tokens, matrix)
            column += tangent.reshape(grad.shape).mul_(grad).sum((1, 2))
    return scores.T
