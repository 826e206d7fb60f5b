"""Per-example gradient rules, by type of autograd node, for operands that all rows share.

Unlike module hooks or function interception, the autograd graph records every use of a weight,
whichever API made it, and a node's gradient is unaffected by later in-place operations.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from w2s_torch.ntk.gradients import (
    ConvolutionInputs,
    DenseGradient,
    EmbeddingInputs,
    FactoredGradient,
    Gradient,
    TokenInputs,
)
from w2s_torch.utils.torch_internals import Node, get_result_shape, get_saved

type SplitFunction = Callable[[Tensor], Tensor]
"""Reshapes [tokens of all rows, ...] to [rows, tokens of one row, ...]."""


@dataclass(frozen=True)
class GradientRule:
    """The computation of one operand's per-example gradient.

    Attributes:
        gradient: Called with the gradient [tokens, ...] at the node's result for each of the k
            outputs, and with the function that splits tokens by row.
        token_ndim: The number of leading dimensions of the result that index the tokens of all
            rows. They are flattened in the gradients passed to `gradient`.
    """

    gradient: Callable[[Sequence[Tensor], SplitFunction], Gradient]
    token_ndim: int = 1


def find_rule(node: Node, operand: int) -> GradientRule | None:
    """Look up the gradient rule for one operand of an autograd node.

    Args:
        node: The autograd node.
        operand: The operand's index in `node.next_functions`.

    Returns:
        The rule, or None if the operation is unsupported or the rows do not share the operand.
    """
    make_rule = _RULE_FACTORIES.get(node.name())
    return make_rule(node, operand) if make_rule else None


def _get_operand_shape(node: Node, operand: int) -> tuple[int, ...]:
    return get_result_shape(*node.next_functions[operand])


def _make_elementwise_rule(
    node: Node,
    operand: int,
    get_factor: Callable[[], Tensor | float] | None = None,
    per_channel: bool = False,
) -> GradientRule | None:
    """Return the rule for an operand that is broadcast over rows, scaled, and added."""
    result_shape, operand_shape = get_result_shape(node), _get_operand_shape(node, operand)
    shape = operand_shape + (1,) * (len(result_shape) - 2) if per_channel else operand_shape
    shape = (1,) * (len(result_shape) - len(shape)) + shape
    if not result_shape or shape[0] != 1 or result_shape[0] == 1:
        return None
    token_ndim = next(
        (axis for axis, size in enumerate(shape) if size != 1), max(len(shape) - 1, 1)
    )
    token_ndim = 1 if per_channel else token_ndim

    def compute_gradient(grads: Sequence[Tensor], split: SplitFunction) -> DenseGradient:
        scale = get_factor() if get_factor else None
        sums = []
        for grad in grads:
            if scale is not None:
                grad = (grad.unflatten(0, result_shape[:token_ndim]) * scale).flatten(
                    0, token_ndim - 1
                )
            rows = split(grad)
            sums.append(
                rows.sum_to_size(len(rows), 1, *shape[token_ndim:]).reshape(
                    len(rows), *operand_shape
                )
            )
        return DenseGradient.from_parameter_shape(torch.stack(sums, 1))

    return GradientRule(compute_gradient, token_ndim)


def _make_add_rule(node: Node, operand: int) -> GradientRule | None:
    is_scaled = operand == 1 and get_saved(node, "alpha") != 1
    return _make_elementwise_rule(
        node, operand, (lambda: get_saved(node, "alpha")) if is_scaled else None
    )


def _make_mul_rule(node: Node, operand: int) -> GradientRule | None:
    return _make_elementwise_rule(
        node, operand, lambda: get_saved(node, "self" if operand else "other")
    )


def _make_matmul_rule(get_inputs: Callable[[], Tensor]) -> GradientRule:
    def compute_gradient(grads: Sequence[Tensor], split: SplitFunction) -> FactoredGradient:
        tokens = TokenInputs(split(get_inputs().detach()))
        return FactoredGradient([split(grad) for grad in grads], tokens, is_transposed=True)

    return GradientRule(compute_gradient)


def _make_mm_rule(node: Node, operand: int) -> GradientRule | None:
    return _make_matmul_rule(lambda: get_saved(node, "self")) if operand == 1 else None


def _make_addmm_rule(node: Node, operand: int) -> GradientRule | None:
    if operand == 1 or get_saved(node, "alpha") != 1 or get_saved(node, "beta") != 1:
        return None
    return (
        _make_matmul_rule(lambda: get_saved(node, "mat1"))
        if operand == 2
        else _make_elementwise_rule(node, 0)
    )


def _make_embedding_rule(node: Node, operand: int) -> GradientRule | None:
    if get_saved(node, "scale_grad_by_freq"):
        return None
    embedding_count = _get_operand_shape(node, 0)[0]

    def compute_gradient(grads: Sequence[Tensor], split: SplitFunction) -> FactoredGradient:
        ids = split(get_saved(node, "indices").reshape(-1, 1).long())
        grads = [split(grad) for grad in grads]
        if 0 <= get_saved(node, "padding_idx") < embedding_count:
            grads = [grad * (ids != get_saved(node, "padding_idx")) for grad in grads]
        return FactoredGradient(grads, EmbeddingInputs(ids, embedding_count), is_transposed=True)

    return GradientRule(compute_gradient, max(len(get_result_shape(node)) - 1, 1))


def _make_convolution_rule(node: Node, operand: int) -> GradientRule | None:
    if operand != 1:
        return _make_elementwise_rule(node, 2, per_channel=True) if operand == 2 else None
    shape = _get_operand_shape(node, 1)
    geometry = [
        tuple(values) * ((len(shape) - 2) // len(values))
        for values in (
            get_saved(node, "stride"),
            get_saved(node, "padding"),
            get_saved(node, "dilation"),
        )
    ]

    def compute_factored_gradient(
        grads: Sequence[Tensor], split: SplitFunction
    ) -> FactoredGradient:
        image = get_saved(node, "input").detach()
        inputs: TokenInputs = ConvolutionInputs(image.movedim(1, -1), shape[2:], *geometry)
        if split(image).shape[1] > 1:  # several images per row, as in video
            inputs = TokenInputs(split(inputs.to_matrix(image.dtype)).flatten(1, 2))
        tokens = [split(grad.movedim(1, -1)).flatten(1, -2) for grad in grads]
        return FactoredGradient(tokens, inputs)

    def compute_grouped_gradient(grads: Sequence[Tensor], split: SplitFunction) -> DenseGradient:
        image = get_saved(node, "input")
        image_count, sums = len(image), []
        for grad in grads:  # each image becomes its own group of channels
            weight = torch.ops.aten.convolution_backward(
                grad.flatten(0, 1)[None],
                image.flatten(0, 1)[None],
                image.new_empty(image_count * shape[0], *shape[1:]),
                None,
                *geometry,
                get_saved(node, "transposed"),
                get_saved(node, "output_padding"),
                image_count * get_saved(node, "groups"),
                (False, True, False),
            )[1]
            sums.append(split(weight.unflatten(0, (image_count, -1))).sum(1))
        return DenseGradient.from_parameter_shape(torch.stack(sums, 1))

    return GradientRule(
        compute_grouped_gradient
        if get_saved(node, "transposed") or get_saved(node, "groups") > 1
        else compute_factored_gradient
    )


def _make_layer_norm_rule(node: Node, operand: int) -> GradientRule | None:
    def normalize_input() -> Tensor:
        return (get_saved(node, "input") - get_saved(node, "result1")).mul_(
            get_saved(node, "result2")
        )

    return (
        _make_elementwise_rule(node, operand, normalize_input if operand == 1 else None)
        if operand
        else None
    )


def _make_rms_norm_rule(node: Node, operand: int) -> GradientRule | None:
    """Return the rule for CUDA's fused node. On a CPU, RMSNorm decomposes into other nodes."""
    if operand == 0:
        return None
    return _make_elementwise_rule(
        node, operand, lambda: get_saved(node, "input") * get_saved(node, "result1")
    )


def _make_batch_norm_rule(node: Node, operand: int) -> GradientRule | None:
    if operand == 0 or get_saved(node, "training"):
        return None

    def normalize_input() -> Tensor:
        mean, variance = get_saved(node, "running_mean"), get_saved(node, "running_var")
        eps = get_saved(node, "epsilon" if node.name().startswith("Cudnn") else "eps")
        return torch.nn.functional.batch_norm(get_saved(node, "input"), mean, variance, eps=eps)

    return _make_elementwise_rule(
        node, operand, normalize_input if operand == 1 else None, per_channel=True
    )


def _make_group_norm_rule(node: Node, operand: int) -> GradientRule | None:
    def normalize_input() -> Tensor:
        mean, scale = get_saved(node, "result1")[..., None], get_saved(node, "result2")[..., None]
        groups = get_saved(node, "input").reshape(*mean.shape[:2], -1)
        return ((groups - mean) * scale).view(get_result_shape(node))

    if operand == 0:
        return None
    return _make_elementwise_rule(
        node, operand, normalize_input if operand == 1 else None, per_channel=True
    )


_RULE_FACTORIES: dict[str, Callable[[Node, int], GradientRule | None]] = {
    "AddBackward0": _make_add_rule,
    "AddmmBackward0": _make_addmm_rule,
    "ConvolutionBackward0": _make_convolution_rule,
    "CudnnBatchNormBackward0": _make_batch_norm_rule,
    "EmbeddingBackward0": _make_embedding_rule,
    "ExpandBackward0": _make_elementwise_rule,
    "FusedRmsNormBackward0": _make_rms_norm_rule,
    "MmBackward0": _make_mm_rule,
    "MulBackward0": _make_mul_rule,
    "NativeBatchNormBackward0": _make_batch_norm_rule,
    "NativeGroupNormBackward0": _make_group_norm_rule,
    "NativeLayerNormBackward0": _make_layer_norm_rule,
}
