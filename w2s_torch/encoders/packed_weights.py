"""Frozen float32 linear layers whose weights are reordered once into oneDNN's blocked layout.

torch's default product on a CPU reorders the weight in every call.
"""

import platform
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
lazy from transformers.pytorch_utils import Conv1D

from w2s_torch.utils import memory
from w2s_torch.utils.torch_internals import compute_onednn_linear, pack_onednn_weight


def pack_linear_weights(model: nn.Module) -> None:
    """Make the linear layers of a frozen float32 CPU `model` multiply by packed copies of weights.

    The outputs change only by rounding. Nothing is packed on processors other than x86-64, if
    torch lacks the oneDNN operators, or if the copies need over a quarter of the available memory.
    """
    layers: list[Any] = [layer for layer in model.modules() if type(layer) in (nn.Linear, Conv1D)]
    byte_count = sum(layer.weight.nbytes for layer in layers)
    if platform.machine().lower() not in ("x86_64", "amd64") or not memory.can_cache(byte_count):
        return
    for layer in layers:
        packed = pack_onednn_weight(layer.weight if type(layer) is nn.Linear else layer.weight.T)
        if packed is not None:
            layer.forward = partial(_multiply, packed, layer.bias, layer.forward)


def _multiply(
    packed_weight: Tensor,
    bias: Tensor | None,
    default_forward: Callable[[Tensor], Tensor],
    x: Tensor,
) -> Tensor:
    if torch.is_grad_enabled() or not x.numel():  # the operator has no derivative
        return default_forward(x)
    return compute_onednn_linear(x, packed_weight, bias)
