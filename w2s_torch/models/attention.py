"""Attention over concatenated rows, in which no token attends to another row."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
lazy from torch.nn.attention.varlen import varlen_attn

PACKED_ATTENTION = "w2s_packed"
_UNSUPPORTED_ARGUMENTS = ("softcap", "s_aux", "position_bias", "alibi", "head_mask")


class SharedPrefixes(NamedTuple):
    """The distinct prefixes of a batch's rows. In a causal model, a prefix determines a state.

    Attributes:
        prefix_indices: [token_count]: the prefix that ends at each token.
        token_indices: [prefix_count]: the first token at which each prefix ends.
    """

    prefix_indices: Tensor
    token_indices: Tensor


def find_shared_prefixes(tokens: Tensor) -> SharedPrefixes | None:
    """Return the prefix tree of `TokenBatch.tokens`, or None if it saves under 3% of the tokens."""
    nodes: dict[tuple[int, int, int], int] = {}
    token_indices: list[int] = []
    prefix_indices, node = [], -1
    for index, (token, token_type, position) in enumerate(tokens.T.tolist()):
        node = nodes.setdefault((node if position else -1, token, token_type), len(nodes))
        prefix_indices.append(node)
        if node == len(token_indices):
            token_indices.append(index)
    if len(token_indices) > 0.97 * len(prefix_indices):
        return None
    return SharedPrefixes(torch.tensor(prefix_indices), torch.tensor(token_indices))


class PackedLayout(NamedTuple):
    """Where the rows are in a packed sequence.

    Attributes:
        offsets: int32 [row_count + 1]: the row boundaries.
        lengths: The row lengths on the host. Only `_attend_by_row` reads them.
        max_length: An upper bound on the row lengths.
        pooled_indices: [row_count]: the only tokens whose final states are read, or None for all.
        prefixes: Set if the model runs on the distinct prefixes in place of all the tokens.
    """

    offsets: Tensor
    lengths: Sequence[int]
    max_length: int
    pooled_indices: Tensor | None
    prefixes: SharedPrefixes | None = None


def compute_packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    packed_layout: PackedLayout,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Compute softmax(scaling·QKᵀ)·V within each row, as a `transformers.AttentionInterface`.

    Args:
        module: The calling attention layer.
        query: [1, heads, token_count, head_size].
        key: [1, key_value_heads, token_count, head_size].
        value: Shaped as `key`.
        attention_mask: Must be None.
        packed_layout: The row boundaries.
        dropout: The dropout probability of the attention weights.
        scaling: Defaults to head_size^(-1/2).
        is_causal: Defaults to `module.is_causal`.
        **kwargs: Other arguments of the model's forward pass.

    Returns:
        The output, [1, token_count, heads, head_size], and None for the attention weights.

    Raises:
        NotImplementedError: If the layer has a mask, a bias, attention sinks or a logit cap.
    """
    if attention_mask is not None or any(
        kwargs.get(name) is not None for name in _UNSUPPORTED_ARGUMENTS
    ):
        raise NotImplementedError(f"{type(module).__name__} modifies its attention logits.")
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    # Under autocast, a rotary embedding promotes the query and the key to float32.
    query, key, value = (
        part.squeeze(0).transpose(0, 1).to(value.dtype) for part in (query, key, value)
    )
    if (prefixes := packed_layout.prefixes) is not None:
        query, key, value = (
            part.index_select(0, prefixes.prefix_indices) for part in (query, key, value)
        )
    if (group_size := query.shape[1] // key.shape[1]) > 1:
        key, value = (
            part.unsqueeze(2).expand(-1, -1, group_size, -1).flatten(1, 2) for part in (key, value)
        )
    arguments, output = (query, key, value, packed_layout, dropout, scaling, is_causal), None
    if not dropout and _supports_flash_attention(query, value):
        shape = tuple(query.shape[1:])
        if _verify_flash_attention(query.device, query.dtype, shape, scaling, is_causal):
            with suppress(Exception):  # any other error recurs in the padded kernel
                output = _attend_flash(*arguments)
    if output is None:
        output = (_attend_by_row if query.is_cpu else _attend_padded)(*arguments)
    if prefixes is not None:
        output = output.index_select(0, prefixes.token_indices)
    return output[None], None


def _supports_flash_attention(query: Tensor, value: Tensor) -> bool:
    return (
        query.is_cuda
        and query.dtype in (torch.bfloat16, torch.float16)
        and query.shape == value.shape
        and query.shape[-1] in range(8, 193, 8)
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(query.device) >= (8, 0)
    )


@cache
def _verify_flash_attention(
    device: torch.device,
    dtype: torch.dtype,
    head_shape: tuple[int, ...],
    scale: float | None,
    is_causal: bool,
) -> bool:
    """Return whether `_attend_flash` reproduces the output and gradients of separate rows."""
    lengths = (5, 1, 150, 30)
    with (
        suppress(Exception),  # the kernel's interface and its hardware support vary
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        saved_tensors_hooks(Tensor.detach, Tensor.detach),  # hides the check from checkpointing
    ):
        offsets = torch.tensor((0, *lengths)).cumsum(0).to(device, torch.int32)
        layout = PackedLayout(offsets, lengths, 256, None)
        generator = torch.Generator().manual_seed(0)
        values = torch.randn(sum(lengths), 4, *head_shape, generator=generator)
        values[:, 0] /= (scale or head_shape[-1] ** -0.5) * head_shape[-1] ** 0.5  # unit logits
        values, results = values.to(device, dtype), []
        for kernel, kernel_dtype in ((_attend_flash, dtype), (_attend_by_row, torch.float32)):
            *operands, gradient = values.to(kernel_dtype).detach().requires_grad_().unbind(1)
            query, key, value = operands
            output = kernel(query, key, value, layout, 0.0, scale, is_causal)
            results.append((output, *torch.autograd.grad(output, operands, gradient)))
        return all(
            (actual - expected).norm() <= 0.03 * expected.norm()
            for actual, expected in zip(*results, strict=True)
        )
    return False


def _attend_by_row(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: PackedLayout,
    dropout: float,
    scale: float | None,
    is_causal: bool,
) -> Tensor:
    """Call the fused kernel once for each row. Operands are [token_count, heads, head_size]."""
    rows = (part[None].split(list(layout.lengths), dim=1) for part in (query, key, value))
    outputs = [
        scaled_dot_product_attention(
            q.transpose(1, 2),
            k.transpose(1, 2),
            v.transpose(1, 2),
            dropout_p=dropout,
            is_causal=is_causal,
            scale=scale,
        ).transpose(1, 2)
        for q, k, v in zip(*rows, strict=True)
    ]
    return torch.cat(outputs, dim=1).squeeze(0)


def _attend_flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: PackedLayout,
    dropout: float,
    scale: float | None,
    is_causal: bool,
) -> Tensor:
    """Call FlashAttention's variable-length kernel."""
    boundaries = (layout.offsets, layout.offsets, layout.max_length, layout.max_length)
    window_size = (-1, 0 if is_causal else -1)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # cuDNN builds a plan for each new shape
        output = varlen_attn(query, key, value, *boundaries, scale=scale, window_size=window_size)
    assert isinstance(output, Tensor)
    return output


def _attend_padded(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: PackedLayout,
    dropout: float,
    scale: float | None,
    is_causal: bool,
) -> Tensor:
    """Pad the rows for the attention alone, without synchronizing with the device."""
    offsets, token_count = layout.offsets.long(), len(query)
    row_count, width = len(offsets) - 1, layout.max_length
    tokens = torch.arange(token_count, device=query.device)
    rows = torch.searchsorted(offsets, tokens, right=True) - 1
    slots = rows * width + tokens - offsets[rows]
    query, key, value = (
        part.new_zeros(row_count * width, *part.shape[1:])
        .index_copy(0, slots, part)
        .unflatten(0, (row_count, width))
        .transpose(1, 2)
        for part in (query, key, value)
    )
    is_token = torch.arange(width, device=query.device) < offsets.diff()[:, None]
    mask = None if is_causal else is_token[:, None, None]
    output = scaled_dot_product_attention(query, key, value, mask, dropout, is_causal, scale=scale)
    return output.transpose(1, 2).flatten(0, 1).index_select(0, slots)
