"""Intermediate activations, pooling and trainable last blocks of a pretrained model."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from w2s_torch.encoders.config import EncoderConfig
from w2s_torch.utils.errors import InputError

_FINAL_NORMS = ("norm", "layernorm", "ln_f", "encoder.ln", "post_layernorm", "final_layer_norm")

type Batch = Tensor | dict[str, Tensor]
"""A model's input: pixels, or the keyword arguments of a text or variable-resolution model."""


class Pooling(nn.Module):
    """Pooling over tokens or spatial positions.

    Args:
        mode: `mean`, `max`, `cls` (the first token) or `last` (the last unmasked token).
        channels_last: Whether feature maps are [b, H, W, d] rather than [b, d, H, W].
    """

    def __init__(self, mode: str, channels_last: bool = False) -> None:
        super().__init__()
        self.mode, self.channels_last = mode, channels_last

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Pool `x` over its tokens or positions.

        Args:
            x: Token states [b, T, d], or feature maps [b, d, H, W] or [b, H, W, d].
            mask: [b, T], 1 on tokens and 0 on right padding. None means no padding.

        Returns:
            Features [b, d].

        Raises:
            InputError: `mode` is `cls` or `last`, and `x` is a feature map.
        """
        if x.ndim == 4:
            if self.mode in ("cls", "last"):
                raise InputError(
                    f"pooling={self.mode} needs tokens, but the model outputs feature maps. "
                    "Use pooling=mean or pooling=max."
                )
            x = x.flatten(1, 2) if self.channels_last else x.flatten(2).mT
        if self.mode == "cls":
            return x[:, 0]
        mask = torch.ones_like(x[..., :1]) if mask is None else mask[..., None]
        if self.mode == "max":
            return x.masked_fill(mask == 0, -torch.inf).amax(1)
        if self.mode == "last":
            mask = mask - nn.functional.pad(mask[:, 1:], (0, 0, 0, 1))
        return (x * mask).sum(1) / mask.sum(1)


class UnmaskedPooling(nn.Module):
    """An adapter from a vision model's `pooler` module to the interface of `Pooling`."""

    def __init__(self, pooler: nn.Module) -> None:
        super().__init__()
        self.pooler = pooler

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return `pooler(x)`, [b, d], for token states `x` [b, T, d]. `mask` is unused."""
        return self.pooler(x)


class _StopForwardError(Exception):
    """Raised by a hook to stop the forward pass once the activations are captured."""


def capture_activations(
    forward: Callable[[Any], Any], x: Batch, module: nn.Module, is_output: bool
) -> Tensor:
    """Run `forward(x)` up to `module`, and skip the remaining computation.

    Args:
        forward: A function that calls `module`.
        x: The argument of `forward`.
        module: The module to hook.
        is_output: Whether to capture the output of `module` rather than its input.

    Returns:
        The activations of the first call of `module`.
    """
    captured = []

    def capture_and_stop(values: Tensor) -> None:
        captured.append(values)
        raise _StopForwardError

    if is_output:
        hook = module.register_forward_hook(lambda _, args, output: capture_and_stop(output))
    else:
        hook = module.register_forward_pre_hook(
            lambda _, args, kwargs: capture_and_stop(args[0] if args else kwargs["hidden_states"]),
            with_kwargs=True,
        )
    with hook, suppress(_StopForwardError):
        forward(x)
    return captured[0]


@dataclass
class Backbone:
    """A loaded pretrained model with its preprocessing and default pooling.

    Attributes:
        view: The encoder settings that the model was loaded with.
        model: The model, in evaluation mode.
        prepare: Maps `Images` to a batch, or a list of strings to lists of token ids.
        pooling: The default pooling mode.
        compute_states: Maps a batch to the final unpooled activations, if the model exposes them.
        compute_pooled: Maps a batch to the model's own features [b, d], if it has such an output.
        channels_last: Whether feature maps are [b, H, W, d].
        causal: Whether a token's state is independent of later tokens.
        pooler: The model's pooling module, if no `pooling` mode is equivalent to it.
        compute_hidden_states: Maps a batch to the activations of every layer, if supported.
        max_length: The maximum number of tokens per row that `prepare` returns.
        padded_length: The number of tokens that `compute_states` pads each row to, or 0.
    """

    view: EncoderConfig
    model: nn.Module
    prepare: Any
    pooling: str
    compute_states: Callable[[Any], Tensor] | None = None
    compute_pooled: Callable[[Any], Tensor] | None = None
    channels_last: bool = False
    causal: bool = False
    pooler: nn.Module | None = None
    compute_hidden_states: Callable[[Any], Sequence[Tensor] | None] | None = None
    max_length: int | None = None
    padded_length: int = 0
    _depth_by_layer: dict[int, int] = field(default_factory=dict, init=False)
    _mismatched_depths: set[int] = field(default_factory=set, init=False)

    @cached_property
    def blocks(self) -> list[nn.Module]:
        """The residual blocks of a ResNet, or else the module list with the most parameters."""
        if hasattr(self.model, "layer4"):
            stages = (self.model.get_submodule(f"layer{stage}") for stage in range(1, 5))
            return [block for stage in stages for block in stage.children()]
        containers = [
            module
            for name, module in self.model.named_modules()
            if name
            and isinstance(module, nn.ModuleList | nn.Sequential)
            and "classifier" not in name
        ]
        largest = max(
            containers, key=lambda module: sum(p.numel() for p in module.parameters()), default=()
        )
        return list(largest)

    @cached_property
    def norm(self) -> nn.Module:
        """The normalization after the last block, or `nn.Identity`."""
        modules = dict(self.model.named_modules())
        return next((modules[name] for name in _FINAL_NORMS if name in modules), nn.Identity())

    def build_pooling(self, mode: str | None, is_final: bool = True) -> nn.Module:
        """Build the pooling module.

        Args:
            mode: A pooling mode, or None for the model's default.
            is_final: Whether the input is the final layer. A trained pooler applies to no other.

        Returns:
            A module that maps activations and an optional mask [b, T] to features [b, d].
        """
        pooler = self.pooler if mode is None else None
        if pooler is not None and (is_final or not list(pooler.parameters())):
            return pooler
        return Pooling(mode or self.pooling, self.channels_last)

    def compute_features(self, x: Batch, layer: int | None, pooling: str | None) -> Tensor:
        """Compute the pooled activations after `layer` blocks.

        Args:
            x: A batch of b rows.
            layer: The number of blocks to run. None and -1 run all of them.
            pooling: A pooling mode, or None for the model's default.

        Returns:
            Features [b, d].

        Raises:
            InputError: `layer` is out of range, or the model does not support `layer` or `pooling`.
        """
        arguments = x if isinstance(x, dict) else {}
        mask = arguments.get("attention_mask", arguments.get("pixel_attention_mask"))
        if layer not in (None, -1) and (states := self._compute_layer_output(x, layer)) is not None:
            return self.build_pooling(pooling, is_final=False)(states.float(), mask)
        if pooling is None and self.compute_pooled is not None:
            return self.compute_pooled(x)
        states = (
            self.compute_states(x)
            if self.compute_states
            else self.norm(self._capture_at_depth(x, len(self.blocks)))
        )
        return self.build_pooling(pooling)(states.float(), mask)

    def compute_block_inputs(self, x: Batch, blocks: int) -> Tensor:
        """Compute the input of the last `blocks` blocks.

        Args:
            x: A batch of b rows.
            blocks: The number of trailing blocks to skip.

        Returns:
            Token states [b, T, d], or feature maps in the model's layout.

        Raises:
            InputError: The model has fewer than `blocks` blocks, or its blocks require a patch
                mask.
        """
        if blocks > (block_count := len(self.blocks)):
            raise InputError(
                f"blocks={blocks} is too many: {self.view.name} has {block_count} blocks."
            )
        if isinstance(x, dict) and "pixel_attention_mask" in x:
            raise InputError(f"The blocks of {self.view.name} need a patch mask. Remove `blocks`.")
        return self._capture_at_depth(x, block_count - blocks)

    def _compute_layer_output(self, x: Batch, layer: Any) -> Tensor | None:
        """Return the activations after `layer` blocks, or None if that is after all of them.

        The first call runs a transformers model to its end, because its `hidden_states` define the
        layers. If the requested one equals a block's input, later calls stop at that block.
        """
        if layer in self._depth_by_layer:
            activations = self._capture_at_depth(x, self._depth_by_layer[layer])
            ids = x.get("input_ids") if isinstance(x, dict) else None
            if ids is None or activations.shape[:2] == ids.shape:  # Longformer pads some lengths
                return activations
        states = (
            self.compute_hidden_states(x)
            if self.compute_hidden_states and not self.view.is_legacy
            else None
        )
        if states is None and not (self.view.is_legacy or self._blocks_span_model):
            raise InputError(
                f"layer={layer} is not supported for {self.view.name}, which is not one sequence "
                "of blocks. Remove `layer`."
            )
        layer_count = len(self.blocks) if states is None else len(states) - 1
        if not -layer_count - 1 <= layer <= layer_count:
            raise InputError(
                f"layer={layer} is out of range for {self.view.name}. Use 0 to {layer_count}."
            )
        if (index := layer % (layer_count + 1)) == layer_count:
            return None
        if states is None:
            return self._capture_at_depth(x, index)
        if self._is_block_input(x, index, states[index]):
            self._depth_by_layer[layer] = index
        return states[index]

    def _is_block_input(self, x: Batch, depth: int, states: Tensor) -> bool:
        """Return whether `states` is exactly the input of block `depth`."""
        if depth >= len(self.blocks) or depth in self._mismatched_depths or states.shape[1] == 1:
            return False  # with one token, a sequence-first layout can equal a batch-first one
        with suppress(IndexError, KeyError, TypeError):  # the block is not called with one tensor
            if torch.equal(self._capture_at_depth(x, depth), states):
                return True
        self._mismatched_depths.add(depth)
        return False

    @cached_property
    def _blocks_span_model(self) -> bool:
        """Whether `blocks` hold most of the model's layers, and are not one stage or branch."""

        def count_layers(module: nn.Module) -> int:
            return sum(isinstance(layer, nn.Conv2d | nn.Linear) for layer in module.modules())

        return 2 * sum(map(count_layers, self.blocks)) > count_layers(self.model)

    def _capture_at_depth(self, x: Batch, depth: int) -> Tensor:
        is_output = depth == len(self.blocks)
        block = self.blocks[-1 if is_output else depth]
        return capture_activations(self.compute_states or self.model, x, block, is_output)


class TrainableBlocks(nn.Module):
    """The last blocks of a pretrained model, followed by its final norm and pooling.

    Args:
        backbone: The loaded model, whose modules are shared and not copied.
        blocks: The number of trailing blocks.
        pooling: A pooling mode, or None for the model's default.
        is_text: Whether the inputs are token states with a mask channel.

    Attributes:
        features: The output dimension.
    """

    features: int

    def __init__(self, backbone: Backbone, blocks: int, pooling: str | None, is_text: bool) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(backbone.blocks[-blocks:])
        self.norm, self.pool = backbone.norm, backbone.build_pooling(pooling)
        self.is_text, self.causal = is_text, backbone.causal
        self.accepts_mask = "attention_mask" in inspect.signature(self.blocks[0].forward).parameters

    def forward(self, x: Tensor) -> Tensor:
        """Run the blocks and pool their output.

        Args:
            x: The input of the first block. For text it is [b, T, d + 1], and the last channel is 1
                on tokens and 0 on padding.

        Returns:
            Features [b, features].
        """
        mask = None
        kwargs: dict[str, Any] = {"attention_mask": None} if self.accepts_mask else {}
        if self.is_text:
            x, mask = x[..., :-1].contiguous(), x[..., -1]
            key_mask = mask[:, None, None, :].expand(-1, 1, mask.shape[1], -1)
            kwargs["attention_mask"] = (1 - (key_mask.tril() if self.causal else key_mask)) * -1e9
        for block in self.blocks:
            output = block(x, **kwargs)
            x = output[0] if isinstance(output, tuple) else output
        return self.pool(self.norm(x), mask)
