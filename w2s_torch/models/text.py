"""Pooled features of a transformers text model, computed without padding where possible."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
lazy from transformers import AttentionInterface

from w2s_torch.encoders.shared_prefixes import ATTENTION_WINDOW_SETTINGS
from w2s_torch.models.attention import (
    PACKED_ATTENTION,
    PackedLayout,
    compute_packed_attention,
    find_shared_prefixes,
)
from w2s_torch.models.rows import TokenBatch, collate_tokens
from w2s_torch.utils import devices

_TOKENWISE_MODULES = frozenset(
    {"query", "q_proj", "q_lin"}
    | {"o_proj", "c_proj", "out_proj", "out_lin", "mlp", "ffn", "intermediate", "output"}
)
_MICRO_BATCH_COST = 128  # padding tokens that justify another forward pass on a CPU


class TextFeatures(nn.Module):
    """Maps a `TokenBatch` to pooled features, [row_count, hidden_size].

    It runs length-sorted padded micro-batches until `enable_packing` succeeds.

    Args:
        model: A transformers model that returns `last_hidden_state`.
        pooling: "mean", "max", "cls" or "last".
        uses_type_ids: Whether the model takes token type ids.
    """

    def __init__(self, model: Any, pooling: str, uses_type_ids: bool) -> None:
        super().__init__()
        self.model, self.pooling, self.uses_type_ids = model, pooling, uses_type_ids
        self.is_packed = self.prunes_last_block = self.shares_prefixes = False
        # RoBERTa's positions start after its padding index.
        padding_index = getattr(getattr(model, "embeddings", None), "padding_idx", None)
        self._first_position = 0 if padding_index is None else padding_index + 1
        self._padding_id = getattr(model.config, "pad_token_id", None) or 0

    def enable_packing(
        self, last_block: nn.Module | None, max_length: int, is_causal: bool
    ) -> None:
        """Switch to concatenated rows, if they reproduce the features of separate rows.

        Args:
            last_block: With "cls" or "last" pooling, its queries and its layers after the
                attention then run on the pooled tokens only, subject to the same check.
            max_length: The longest row. A shorter attention window rules packing out.
            is_causal: On a CPU and without dropout, a prefix that rows share is then run once.
        """
        config = self.model.config
        windows = (getattr(config, name, None) for name in ATTENTION_WINDOW_SETTINGS)
        if any(window and np.min(window) < max_length for window in windows):
            return
        if getattr(config, "local_attention", None):
            return
        batch = self._create_check_batch(max_length)
        with torch.no_grad():
            expected = self(batch)
        AttentionInterface.register(PACKED_ATTENTION, compute_packed_attention)
        implementation, config._attn_implementation = config._attn_implementation, PACKED_ATTENTION
        self.is_packed, self.shares_prefixes = True, is_causal
        if last_block is not None and self.pooling in ("cls", "last"):
            pruner = _BlockPruner(last_block)
            self.prunes_last_block = True
            if self._reproduces(batch, expected):
                return
            self.prunes_last_block = False
            pruner.remove()
        if not self._reproduces(batch, expected):
            self.is_packed = self.shares_prefixes = False
            config._attn_implementation = implementation

    def forward(self, batch: TokenBatch) -> Tensor:
        """Return the [row_count, feature_count] features of `batch`."""
        return self._pool(self._compute_states(batch, False), batch.offsets, self.pooling)

    def compute_layer_features(self, batch: TokenBatch) -> tuple[Tensor, Tensor]:
        """Return the features of `batch`, and the mean token state at half of the model's depth."""
        final, middle = self._compute_states(batch, True).chunk(2, 1)
        offsets = batch.offsets
        return self._pool(final, offsets, self.pooling), self._pool(middle, offsets, "mean")

    def _compute_states(self, batch: TokenBatch, include_intermediate: bool) -> Tensor:
        """Return a row of `_run_model` for each token, in the order of `batch.tokens`."""
        compute = self._compute_packed_states if self.is_packed else self._compute_padded_states
        return compute(batch, include_intermediate)

    def _run_model(self, include_intermediate: bool, **inputs: Any) -> Tensor:
        """Return the final states, [token_count, d], or those and the middle ones side by side."""
        if not include_intermediate:
            return self.model(**inputs).last_hidden_state.flatten(0, 1)
        output = self.model(**inputs, output_hidden_states=True)
        final, layers = output.last_hidden_state, output.hidden_states
        middle = layers[(len(layers) - 1) // 2]
        # A model that projects or shortens its states has no middle layer of the final shape.
        return torch.cat([final, middle if middle.shape == final.shape else final], 2).flatten(0, 1)

    def _create_check_batch(self, max_length: int) -> TokenBatch:
        vocabulary_size = self.model.get_input_embeddings().weight.shape[0]
        ids = np.setdiff1d(np.arange(min(vocabulary_size, 2000)), [self._padding_id])
        generator = np.random.default_rng(0)
        rows = [generator.choice(ids, min(length, max_length)) for length in (5, 2, 7)]
        rows[2][:3] = rows[0][:3]
        return collate_tokens([np.stack([row, np.zeros_like(row)]) for row in rows])

    @torch.no_grad()
    def _reproduces(self, batch: TokenBatch, expected: Tensor) -> bool:
        with suppress(Exception):  # an architecture can reject packed inputs in any way
            error = (self(batch) - expected).norm(dim=1)
            return bool((error <= 2e-5 * expected.norm(dim=1)).all())
        return False

    def _get_model_inputs(self, tokens: Tensor, mask: Tensor) -> dict[str, Tensor]:
        inputs = {"input_ids": tokens[0], "attention_mask": mask}
        return inputs | {"token_type_ids": tokens[1]} if self.uses_type_ids else inputs

    def _compute_packed_states(self, batch: TokenBatch, include_intermediate: bool) -> Tensor:
        pooled = self._get_pooled_indices(batch.offsets) if self.prunes_last_block else None
        tokens, prefixes = batch.tokens[:, None], None
        if self.shares_prefixes and tokens.is_cpu and not self.model.training:
            prefixes = find_shared_prefixes(batch.tokens)
        if prefixes is not None:
            tokens = tokens.index_select(2, prefixes.token_indices)
            pooled = None if pooled is None else prefixes.prefix_indices[pooled].unique()
        layout = PackedLayout(batch.offsets, batch.lengths, max(batch.lengths), pooled, prefixes)
        states = self._run_model(
            include_intermediate,
            **self._get_model_inputs(tokens, torch.ones_like(tokens[0])),
            position_ids=tokens[2] + self._first_position,
            packed_layout=layout,
        )
        return states if prefixes is None else states.index_select(0, prefixes.prefix_indices)

    def _compute_padded_states(self, batch: TokenBatch, include_intermediate: bool) -> Tensor:
        lengths, device = np.array(batch.lengths), batch.tokens.device
        starts = lengths.cumsum() - lengths
        states, slots, slot_count = [], np.empty(lengths.sum(), np.int64), 0
        for rows in _group_by_length(
            lengths, devices.scale_chunk_size(_MICRO_BATCH_COST, device, 32)
        ):
            columns = np.arange(lengths[rows].max())
            is_token = columns < lengths[rows, None]
            indices = (starts[rows, None] + columns) * is_token
            mask = torch.from_numpy(is_token).to(device)
            tokens = batch.tokens[:2, torch.from_numpy(indices).to(device)] * mask
            tokens[0].masked_fill_(~mask, self._padding_id)
            inputs = self._get_model_inputs(tokens, mask.long())
            states.append(self._run_model(include_intermediate, **inputs))
            slots[indices[is_token]] = slot_count + np.flatnonzero(is_token)
            slot_count += is_token.size
        return torch.cat(states).index_select(0, torch.from_numpy(slots).to(device))

    def _get_pooled_indices(self, offsets: Tensor) -> Tensor:
        return (offsets[:-1] if self.pooling == "cls" else offsets[1:] - 1).long()

    def _pool(self, states: Tensor, offsets: Tensor, pooling: str) -> Tensor:
        if pooling in ("cls", "last"):
            return states.index_select(0, self._get_pooled_indices(offsets))
        tokens = torch.arange(len(states), device=states.device)
        rows = torch.searchsorted(offsets.long(), tokens, right=True) - 1
        states = states.to(torch.promote_types(states.dtype, torch.float32))
        pooled = states.new_zeros(len(offsets) - 1, states.shape[1])
        if pooling == "max":
            index = rows[:, None].expand_as(states)
            return pooled.scatter_reduce(0, index, states, "amax", include_self=False)
        return pooled.index_put((rows,), states, accumulate=True) / offsets.diff()[:, None]


def _group_by_length(lengths: Sequence[int] | np.ndarray, group_cost: int) -> Iterator[np.ndarray]:
    """Split the rows, longest first, wherever that saves more than `group_cost` padding tokens."""
    order = np.argsort(lengths, kind="stable")[::-1]
    start = 0
    for end, row in enumerate(order):
        if (lengths[order[start]] - lengths[row]) * (len(order) - end) > group_cost:
            yield order[start:end]
            start = end
    yield order[start:]


class _BlockPruner:
    """Runs a block's query projection and its layers after the attention on the pooled tokens only.

    The block reads the indices from its own arguments, so a recomputation under gradient
    checkpointing uses those of its own batch.
    """

    def __init__(self, block: nn.Module) -> None:
        self._block, self._block_forward = block, block.forward
        self._indices: Tensor | None = None
        self._token_count = 0
        self._handles: list[Any] = []
        self._register_hooks(block)
        block.forward = self._forward_block

    def remove(self) -> None:
        self._block.forward = self._block_forward
        for handle in self._handles:
            handle.remove()

    def _register_hooks(self, module: nn.Module) -> None:
        for name, child in module.named_children():
            if name in _TOKENWISE_MODULES:
                self._handles.append(child.register_forward_pre_hook(self._gather))
                self._handles.append(child.register_forward_hook(self._scatter))
            else:
                self._register_hooks(child)

    def _forward_block(self, *args: Any, **kwargs: Any) -> Any:
        self._indices = kwargs["packed_layout"].pooled_indices
        return self._block_forward(*args, **kwargs)

    def _gather(self, module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        assert self._indices is not None
        self._token_count = args[0].shape[1]
        return tuple(tensor.index_select(1, self._indices) for tensor in args)

    def _scatter(self, module: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        assert self._indices is not None
        zeros = output.new_zeros(1, self._token_count, output.shape[2])
        return zeros.index_copy_(1, self._indices, output)
