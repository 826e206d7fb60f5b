"""Torch dispatch and function modes that accelerate a network without changing its values."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from w2s_torch.ntk.gradients import find_nonzero_rows
from w2s_torch.utils import blas, devices
from w2s_torch.utils.torch_internals import TorchDispatchMode, get_softmax_backward

_MIN_BLAS_MULTIPLICATIONS = 2**23


class FastMatmulMode(TorchDispatchMode):
    """A dispatch mode that routes large matrix products to `blas.matmul` and skips zero rows.

    It runs below autograd, so the graph is unchanged and the backward pass is accelerated too. With
    CLS pooling, almost all rows of the last block's output gradients are zero.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default) and not kwargs:
            *bias, a, b = args
            # On an accelerator, finding the zero rows costs a synchronization.
            min_size = devices.scale_chunk_size(_MIN_BLAS_MULTIPLICATIONS, a.device, 512)
            if a.layout == b.layout == torch.strided and len(a) * b.numel() > min_size:
                product = _multiply_nonzero_rows(a.detach(), b.detach()).contiguous()
                return product.add_(bias[0]) if bias else product
        if func is torch.ops.aten.gather.default and _is_channels_last_gather(*args):
            return func(args[0].mT, 1, args[2].mT).mT
        return func(*args, **(kwargs or {}))


def use_fast_matmul(device: torch.device) -> AbstractContextManager[Any]:
    """Return `FastMatmulMode` for a CPU. On an accelerator it would delay every kernel launch."""
    return FastMatmulMode() if device.type == "cpu" else nullcontext()


def _is_channels_last_gather(values: Tensor, dim: int, *_: Any) -> bool:
    """Detect the gather in max pooling's JVP, which is slow in a channels-last layout."""
    return values.ndim == 3 and dim in (-1, 2) and values.stride(1) == 1


def _multiply_nonzero_rows(a: Tensor, b: Tensor) -> Tensor:
    if a[:, 0].count_nonzero() < len(a) / 4:
        nonzero_indices = find_nonzero_rows(a).nonzero()[:, 0]
        if len(nonzero_indices) < len(a) / 2:
            return a.new_zeros(len(a), b.shape[1]).index_copy_(
                0, nonzero_indices, blas.matmul(a[nonzero_indices], b)
            )
    return blas.matmul(a, b)


class FusedTangentMode(TorchFunctionMode):
    """A function mode that computes the JVPs of common layers with their fused kernels.

    It covers linear layers, convolutions, softmax and layer normalization. Torch's built-in rules
    make several passes over the activations, record a graph for the tangent, and convolve a missing
    tangent as zeros.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _JVP_RULES:
            primals, tangents = zip(*map(_unpack_dual, (*args, *kwargs.values())), strict=True)
            if (dual := _JVP_RULES[func](func, primals, tangents, tuple(kwargs))) is not None:
                return dual
        return func(*args, **kwargs)


def _unpack_dual(value: Any) -> tuple[Any, Tensor | None]:
    return forward_ad.unpack_dual(value) if isinstance(value, Tensor) else (value, None)


def _compute_bilinear_jvp(
    func: Any, primals: tuple, tangents: tuple, keywords: tuple
) -> Tensor | None:
    """Return the dual of f(x, W, b), with tangent f(x, Ẇ, ḃ) + f(ẋ, W); None if unsupported."""
    if keywords or len(primals) < 3 or tangents[1] is None:
        return None
    (x, weight, _, *options), (dx, dweight, dbias, *_) = primals, tangents
    with torch.no_grad():
        tangent = func(x, dweight, dbias, *options)
        if dx is not None:
            tangent += func(dx, weight, None, *options)
    return forward_ad.make_dual(func(*primals), tangent.detach())


def _compute_softmax_jvp(
    func: Any, primals: tuple, tangents: tuple, keywords: tuple
) -> Tensor | None:
    """Return the dual of softmax. Its Jacobian is symmetric, so the backward kernel is its JVP."""
    if keywords not in ((), ("dim",)) or len(primals) != 2 or tangents[0] is None:
        return None
    if (backward := get_softmax_backward()) is None:
        return None
    result = func(*primals)
    with torch.no_grad():
        tangent = backward(tangents[0], result, primals[1], result.dtype)
    return forward_ad.make_dual(result, tangent)


def _compute_layer_norm_jvp(
    func: Any, primals: tuple, tangents: tuple, keywords: tuple
) -> Tensor | None:
    """Return the dual of layer_norm, whose Jacobian is symmetric before the affine transform."""
    if keywords != ("weight", "bias", "eps") or tangents[2] is None:
        return None
    (x, shape, weight, _, eps), (dx, _, dweight, dbias, _) = primals, tangents
    with torch.no_grad():
        tangent, *moments = torch.native_layer_norm(x, shape, dweight, dbias, eps)
        if dx is not None:
            backward, output_mask = torch.ops.aten.native_layer_norm_backward, (True, False, False)
            tangent.addcmul_(backward(dx, x, shape, *moments, None, None, output_mask)[0], weight)
    return forward_ad.make_dual(func(*primals), tangent)


_JVP_RULES = {
    **dict.fromkeys(
        (functional.linear, torch.conv1d, torch.conv2d, torch.conv3d), _compute_bilinear_jvp
    ),
    **dict.fromkeys((torch.softmax, Tensor.softmax), _compute_softmax_jvp),
    functional.layer_norm: _compute_layer_norm_jvp,
}
