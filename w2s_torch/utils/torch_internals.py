"""Wrappers for the private torch APIs that this package uses, each with its fallback."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor

try:
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
except ImportError:  # Fallback: modes intercept nothing, so no pass is accelerated or cached.
    TorchDispatchMode = nullcontext  # type: ignore[assignment,misc]

type Node = Any
"""An autograd node."""


class PrivateAPIError(RuntimeError):
    """This version of torch lacks a private attribute. Callers use a slower exact backend."""


def get_saved(node: Node, name: str) -> Any:
    """Return the value `name` that `node` saved for its backward pass. Fallback: `vmap(grad)`."""
    return _get_private_attribute(node, f"_saved_{name}")


def get_result_shape(node: Node, result: int = 0) -> tuple[int, ...]:
    """Return the shape of a result of the operation behind `node`. Fallback: `vmap(grad)`."""
    return tuple(_get_private_attribute(node, "_input_metadata")[result].shape)


def get_leaf_tensor(node: Node) -> Tensor | None:
    """Return the tensor whose gradient `node` accumulates, or None for any other node.

    Fallback: no parameter is found, the kernel fails its self-check, and `vmap(grad)` is used.
    """
    return getattr(node, "variable", None)


def get_pytree() -> Any:
    """Return torch's utilities for nested containers. Fallback: frozen layers are not cached."""
    return _get_private_attribute(torch.utils, "_pytree")


def get_softmax_backward() -> Callable[..., Tensor] | None:
    """Return the fused backward kernel of softmax. Fallback: None, for torch's own JVP rule."""
    return getattr(torch, "_softmax_backward_data", None)


def is_inside_custom_function() -> bool:
    """Return whether the `forward` of a `torch.autograd.Function` is running.

    It disables both modes of differentiation, whereas `no_grad` disables reverse mode only.
    Fallback: any block without gradients counts as one.
    """
    is_forward_mode_enabled = getattr(torch._C, "_is_fwd_grad_enabled", lambda: False)
    is_disabled = not torch.is_grad_enabled() and not is_forward_mode_enabled()
    return is_disabled and not torch.is_inference_mode_enabled()


def disable_compilation() -> AbstractContextManager[Any]:
    """Return a context in which compiled code runs eagerly, with an ordinary autograd graph.

    The compiler takes seconds to import, and nothing is compiled before it is.
    Fallback: compiled code is an opaque autograd node, whose parameters use a slow backend.
    """
    is_imported = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if is_imported else nullcontext()


def unwrap_compiled(function: Any) -> Any:
    """Return the callable that `torch.compile` wrapped, or else `function`.

    Fallback: the wrapper stays bound to the original module, which `check_graph` refuses.
    """
    while getattr(function, "__dict__", {}).get("_torchdynamo_wrapper_id") == id(function):
        if (original := vars(function).get("_torchdynamo_orig_callable")) is None:
            break
        function = original
    return function


def supports_cpu_bfloat16() -> bool:
    """Return whether the CPU has AVX-512 bfloat16 instructions. Fallback: False."""
    return getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()


def pack_onednn_weight(weight: Tensor) -> Tensor | None:
    """Reorder a [k, d] float32 CPU `weight` for `compute_onednn_linear`. Fallback: None."""
    with suppress(AttributeError, RuntimeError):
        if hasattr(torch.ops.mkldnn, "_linear_pointwise"):
            return torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous())
    return None


def compute_onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute x·weightᵀ + bias with oneDNN, without a gradient. Fallback: torch's default."""
    operator = getattr(torch.ops.mkldnn, "_linear_pointwise", None)
    if operator is None:
        return torch.nn.functional.linear(x, weight, bias)
    return operator(x.contiguous(), weight, bias, "none", [], "")


def abort_process_group() -> None:
    """Interrupt the default group's pending collectives. Fallback: they wait for their timeout."""
    getattr(torch.distributed.distributed_c10d, "_abort_process_group", lambda: None)()


def _get_private_attribute(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError as error:
        raise PrivateAPIError(f"torch {torch.__version__} has no {name} on {owner!r}.") from error
