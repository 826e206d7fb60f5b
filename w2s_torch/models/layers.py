"""Faster forward methods for a model's layers. Parameters and their names do not change."""

import math
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from types import MethodType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
lazy from peft.tuners.lora import Linear as LoraLinear
lazy from transformers.activations import NewGELUActivation
lazy from transformers.pytorch_utils import Conv1D

from w2s_torch.utils import blas

_ADAPTER_NAME = "default"
_GELU_SLOPE, _GELU_CUBIC = math.sqrt(8 / math.pi), 0.044715
# With AVX2 alone, oneDNN's float32 product is slower than torch's default.
_USES_ONEDNN = torch.backends.cpu.get_cpu_capability() == "AVX512"


def is_linear(module: nn.Module) -> bool:
    """Return whether `module` is `nn.Linear` or GPT-2's transposed equivalent, not a subclass."""
    return type(module) in (nn.Linear, Conv1D)


def replace_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
    """Make `forward(module, ...)` the forward method of this one instance."""
    module.forward = MethodType(forward, module)


def optimize_layers(model: nn.Module) -> None:
    """Replace the forward methods of the tanh GELU, embedding, linear and LoRA layers."""
    for module in model.modules():
        if type(module) is NewGELUActivation:
            replace_forward(module, _forward_gelu)
        elif type(module) is nn.Embedding and not (module.max_norm or module.scale_grad_by_freq):
            replace_forward(module, partial(_forward_embedding, free_buffers=[]))
        elif is_linear(module):
            replace_forward(module, _forward_linear)
        elif type(module) is LoraLinear and is_linear(module.base_layer):
            replace_forward(module, _forward_lora)


def enable_checkpointing(blocks: Iterable[nn.Module]) -> None:
    """Recompute each block's activations in the backward pass, in evaluation mode too."""
    for block in blocks:
        block.forward = _CheckpointedForward(block.forward)


class _CheckpointedForward:
    def __init__(self, forward: Callable[..., Any]) -> None:
        self.forward = forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.forward(*args, **kwargs)
        return checkpoint(self.forward, *args, use_reentrant=False, **kwargs)


def _forward_gelu(module: nn.Module, x: Tensor) -> Tensor:
    if x.is_cpu and x.dtype == torch.float32 and x.requires_grad and torch.is_grad_enabled():
        return _TanhGelu.apply(x)
    return functional.gelu(x, approximate="tanh")


class _TanhGelu(torch.autograd.Function):
    """y = x·sigmoid(s·x·(1 + c·x²)), which is the tanh GELU. It saves dy/dx in place of x.

    On a CPU, one sigmoid costs less than half as much as torch's tanh in both passes.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        slope = torch.addcmul(x.new_tensor(_GELU_SLOPE), x, x, value=_GELU_SLOPE * _GELU_CUBIC)
        gate = (slope * x).sigmoid_()
        output = x * gate
        torch.add(x.new_tensor(-2 * _GELU_SLOPE), slope, alpha=3, out=slope)  # s·(1 + 3c·x²)
        ctx.save_for_backward(slope.mul_(output).lerp_(x.new_ones(()), gate))
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient * ctx.saved_tensors[0]


def _forward_embedding(
    module: nn.Embedding, input: Tensor, *, free_buffers: list[NDArray]
) -> Tensor:
    return lookup_embeddings(input, module.weight, module.padding_idx, free_buffers)


def lookup_embeddings(
    ids: Tensor, weight: Tensor, padding_index: int | None, free_buffers: list[NDArray]
) -> Tensor:
    """Return `weight[ids]`. On a CPU, `free_buffers` recycles the memory of the gradient."""
    if weight.is_cpu and weight.dtype == torch.float32 and weight.requires_grad:
        return _Embedding.apply(ids, weight, padding_index, free_buffers)
    return functional.embedding(ids, weight, padding_index)


class _Embedding(torch.autograd.Function):
    """An embedding that reuses the memory of a dense gradient once nothing refers to it.

    Mapping new pages for a whole vocabulary at each step costs several times more than zeroing.
    """

    @staticmethod
    def forward(
        ctx: Any,
        ids: Tensor,
        weight: Tensor,
        padding_index: int | None,
        free_buffers: list[NDArray],
    ) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.shape, ctx.padding_index, ctx.free_buffers = weight.shape, padding_index, free_buffers
        return functional.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        buffer = ctx.free_buffers.pop() if ctx.free_buffers else np.empty(ctx.shape, np.float32)
        ctx.free_buffers.clear()
        view = buffer.view()  # the tensor's storage holds the only reference to this view
        weakref.finalize(view, ctx.free_buffers.append, buffer)
        weight_gradient = torch.from_numpy(view).zero_()
        weight_gradient.index_add_(0, ctx.saved_tensors[0].flatten(), gradient.flatten(0, -2))
        if ctx.padding_index is not None:
            weight_gradient[ctx.padding_index] = 0
        return None, weight_gradient, None, None


def _forward_lora(module: Any, x: Tensor) -> Tensor:
    down, up = module.lora_A[_ADAPTER_NAME].weight, module.lora_B[_ADAPTER_NAME].weight
    return _forward_linear(module.base_layer, x, down, up, module.scaling[_ADAPTER_NAME])


def _forward_linear(
    module: Any, x: Tensor, down: Tensor | None = None, up: Tensor | None = None, scale: float = 1.0
) -> Tensor:
    operands = [x.reshape(-1, x.shape[-1]), module.weight, module.bias, down, up]
    if torch.is_autocast_enabled(x.device.type):
        dtype = torch.get_autocast_dtype(x.device.type)
        operands = [operand if operand is None else operand.to(dtype) for operand in operands]
    output = _AdaptedLinear.apply(*operands, scale, isinstance(module, nn.Linear))
    return output.view(*x.shape[:-1], output.shape[-1])


def _multiply(a: Tensor, b: Tensor) -> Tensor:
    """Return a·b, contiguous. It is differentiable only when gradient mode is on."""
    if torch.is_grad_enabled() or not a.is_cpu or a.dtype != torch.float32 or not _USES_ONEDNN:
        return a @ b
    return blas.matmul(a.detach().contiguous(), b.detach())


def _project(x: Tensor, factor: Tensor) -> Tensor:
    """Return x·factorᵀ for a factor of few rows. A CPU computes its transpose twice as fast."""
    return (factor.contiguous() @ x.T).T if x.is_cpu else x @ factor.T


class _AdaptedLinear(torch.autograd.Function):
    """y = x·W + bias + scale·(x·downᵀ)·upᵀ, where W is `weight` or its transpose.

    The large products use `blas.matmul`, and the low-rank terms are accumulated in place.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        down: Tensor | None,
        up: Tensor | None,
        scale: float,
        is_transposed: bool,
    ) -> Tensor:
        matrix = weight.T if is_transposed else weight
        if bias is None:
            output = _multiply(x, matrix)
        else:
            output = _multiply(x, matrix).add_(bias) if x.is_cpu else torch.addmm(bias, x, matrix)
        projected = None
        if down is not None and up is not None:
            projected = _project(x, down)
            output.addmm_(projected, up.T, alpha=scale)
        needs_input = ctx.needs_input_grad[1] or down is not None
        ctx.save_for_backward(x if needs_input else None, weight, down, up, projected)
        ctx.scale, ctx.is_transposed = scale, is_transposed
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, down, up, projected = ctx.saved_tensors
        x_gradient = weight_gradient = bias_gradient = down_gradient = up_gradient = None
        if ctx.needs_input_grad[0]:
            x_gradient = _multiply(gradient, weight if ctx.is_transposed else weight.T)
        if ctx.needs_input_grad[1]:
            left, right = (gradient, x) if ctx.is_transposed else (x, gradient)
            weight_gradient = _multiply(left.T, right)
        if ctx.needs_input_grad[2]:
            bias_gradient = gradient.sum(0)
        if down is not None:
            if torch.is_grad_enabled():  # a second derivative needs the graph of `projected`
                projected = x @ down.T
            projected_gradient = _project(gradient, up.T) * ctx.scale
            down_gradient = projected_gradient.T @ x
            up_gradient = (projected.T @ gradient).T * ctx.scale
            if x_gradient is not None:
                x_gradient.addmm_(projected_gradient, down)
        return x_gradient, weight_gradient, bias_gradient, down_gradient, up_gradient, None, None
