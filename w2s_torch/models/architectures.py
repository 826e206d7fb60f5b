"""Serializable network architectures, built at fit time from the input and output shapes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from os import PathLike
from typing import Any

import torch
from torch import Tensor, nn

from w2s_torch import encoders
from w2s_torch.data.rows import Rows, iter_slices
from w2s_torch.encoders.config import VERSION
from w2s_torch.solvers import FeatureDesign
from w2s_torch.solvers.base import scale_columns
from w2s_torch.solvers.column_scales import Scaling, check_scaling
from w2s_torch.utils.errors import InputError, check_count, check_type
from w2s_torch.utils.serializable import ABSENT_VALUE, SerializableConfig

_CHANNEL_SAMPLE_VALUES = 2**22


@dataclass(frozen=True, kw_only=True)
class Architecture(SerializableConfig):
    """The settings of a network. They are saved with a fitted head, which rebuilds it on load.

    Attributes:
        seed: The seed of the initial weights.
    """

    seed: int = 0

    def __post_init__(self) -> None:
        check_count("module.seed", self.seed, minimum=0)

    @property
    def encoder_overrides(self) -> dict[str, Any]:
        """The encoder settings that this network requires in place of the default features."""
        return {}

    def build_layers(self, shape: Sequence[int], outputs: int) -> list[nn.Module]:
        """Build the layers of the network.

        Args:
            shape: The shape of one input row.
            outputs: The number of outputs.

        Returns:
            The layers, in order.
        """
        raise NotImplementedError

    def build(self, shape: Sequence[int], outputs: int) -> nn.Module:
        """Build the network, with initial weights that depend only on `seed`.

        Args:
            shape: The shape of one input row.
            outputs: The number of outputs.

        Returns:
            A module that maps [b, *shape] inputs to [b, outputs] scores.
        """
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed)
            return nn.Sequential(*self.build_layers(shape, outputs))


class Standardize(nn.Module):
    """A layer that centers inputs on the training mean and divides by their root mean square.

    Args:
        shape: The shape of a row.
        per_column: Divide each column by its own standard deviation instead. None does so only if
            the columns have mixed scales.
        channels: Rows are images, and the columns of one channel share a divisor.
    """

    mean: Tensor
    scale: Tensor

    def __init__(
        self, shape: Sequence[int], per_column: Scaling | None = False, channels: bool = False
    ) -> None:
        super().__init__()
        self.per_column = per_column
        scale_shape = (shape[0], 1, 1) if channels else tuple(shape)
        self.register_buffer("mean", torch.zeros(*shape))
        self.register_buffer("scale", torch.ones(() if per_column is False else scale_shape))

    def fit_statistics(self, rows: Rows) -> None:
        """Set the `mean` and `scale` buffers from the training rows.

        Args:
            rows: [n, *shape] training inputs.
        """
        batch_slices = list(iter_slices(len(rows), max(1, 2**22 // self.mean.numel())))
        mean = sum(rows[batch_slice].cpu().double().sum(0) for batch_slice in batch_slices) / len(
            rows
        )
        squared_error_sum = sum(
            float((rows[batch_slice].cpu().double() - mean).square().sum())
            for batch_slice in batch_slices
        )
        self.mean.copy_(torch.as_tensor(mean))
        self.scale.fill_(math.sqrt(squared_error_sum / math.prod(rows.shape)) or 1)
        columns = self._select_columns(rows, torch.as_tensor(mean))
        design = scale_columns(
            FeatureDesign(columns), self.per_column, center=True, is_default=True
        )
        if isinstance(design, FeatureDesign) and design.scale is not None:
            self.scale.copy_(design.scale.view(self.scale.shape))

    def _select_columns(self, rows: Rows, mean: Tensor) -> Rows:
        """Return rows with one column for each divisor: `rows`, or a sample of centered pixels."""
        if self.scale.shape in ((), self.mean.shape):
            return rows
        stride = max(1, math.prod(rows.shape) // _CHANNEL_SAMPLE_VALUES)
        return Rows((rows[::stride].cpu() - mean).flatten(2).mT.flatten(0, 1))

    def forward(self, x: Tensor) -> Tensor:
        """Return (x − mean) / scale for a [b, *shape] batch `x`."""
        return (x - self.mean) / self.scale


@dataclass(frozen=True)
class MLP(Architecture):
    """A multilayer perceptron with ReLU activations, on standardized features.

    Attributes:
        width: The number of units in each hidden layer.
        depth: The number of hidden layers.
        standardize: Divide each column by its own standard deviation, rather than all by one
            number. None does so only if the columns have mixed scales.
    """

    stored_name = "MLP"

    width: int = 512
    depth: int = 2
    standardize: Scaling | None = field(default=None, metadata={ABSENT_VALUE: False})

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("module.width", self.width)
        check_count("module.depth", self.depth)
        check_scaling("module.standardize", self.standardize)

    def build_layers(self, shape: Sequence[int], outputs: int) -> list[nn.Module]:
        """Build the standardization, hidden and output layers."""
        sizes = pairwise([math.prod(shape), *[self.width] * self.depth])
        hidden = [layer for layer_size in sizes for layer in (nn.Linear(*layer_size), nn.ReLU())]
        inputs = [Standardize(shape, self.standardize), nn.Flatten()]
        return [*inputs, *hidden, nn.Linear(self.width, outputs)]


@dataclass(frozen=True)
class CNN(Architecture):
    """A network of two max-pooled 3 × 3 convolutions and one fully connected hidden layer.

    Attributes:
        channels: The output channels of the first convolution. The second has twice as many.
        width: The number of units in the hidden layer.
        standardize: Divide each input channel by its own standard deviation, rather than all by
            one number. None does so only if the channels have mixed scales.
    """

    stored_name = "CNN"

    channels: int = 32
    width: int = 128
    standardize: Scaling | None = field(default=None, metadata={ABSENT_VALUE: False})

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("module.channels", self.channels)
        check_count("module.width", self.width)
        check_scaling("module.standardize", self.standardize)

    @property
    def encoder_overrides(self) -> dict[str, Any]:
        """Encoder settings that request unflattened pixels."""
        return {"name": "pixels", "flatten": False}

    def build_layers(self, shape: Sequence[int], outputs: int) -> list[nn.Module]:
        """Build the layers for [channels, height, width] images.

        Raises:
            InputError: `shape` is not that of an image of at least 4 × 4 pixels.
        """
        if len(shape) != 3 or min(shape[1:]) < 4:
            raise InputError(
                f"CNN needs images [channels, height, width] of at least 4 × 4, not rows of shape "
                f"{list(shape)}. For vectors use MLP (network=mlp)."
            )
        layers: list[nn.Module] = [Standardize(shape, self.standardize, channels=True)]
        for layer_size in pairwise([shape[0], self.channels, 2 * self.channels]):
            layers += [nn.Conv2d(*layer_size, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()]
        feature_map_size = [side // 4 for side in shape[1:]]
        if max(feature_map_size) > 8:  # so that the hidden layer does not grow with the image
            feature_map_size = [min(side, 8) for side in feature_map_size]
            layers.append(nn.AdaptiveAvgPool2d((feature_map_size[0], feature_map_size[1])))
        hidden = nn.Linear(2 * self.channels * math.prod(feature_map_size), self.width)
        return [*layers, nn.Flatten(), hidden, nn.ReLU(), nn.Linear(self.width, outputs)]


@dataclass(frozen=True)
class LastBlocks(Architecture):
    """The last blocks of a pretrained encoder, its pooling, and a new linear output layer.

    The inputs are the activations that enter those blocks, which a data source computes once.

    Attributes:
        name: The model name or path of the encoder.
        blocks: The number of trainable blocks.
        pooling: As in `EncoderConfig`.
        weights: As in `EncoderConfig`.
        revision: As in `EncoderConfig`.
        version: As in `EncoderConfig`.
    """

    stored_name = "LastBlocks"

    name: str
    blocks: int = 1
    pooling: str | None = None
    weights: str | None = None
    revision: str | None = field(default=None, metadata={ABSENT_VALUE: None})
    version: int = field(default=VERSION, metadata={ABSENT_VALUE: 1})

    def __post_init__(self) -> None:
        super().__post_init__()
        check_type("module.name", self.name, str | PathLike, "a model name or a path")
        check_type("module.pooling", self.pooling, str | None, "a string")
        check_type("module.weights", self.weights, str | PathLike | None, "a path")
        check_count("module.blocks", self.blocks)

    @property
    def encoder_overrides(self) -> dict[str, Any]:
        """Encoder settings that request the input activations of the trainable blocks."""
        keys = ("name", "blocks", "pooling", "weights", "revision", "version")
        return {key: getattr(self, key) for key in keys}

    def build_layers(self, shape: Sequence[int], outputs: int) -> list[nn.Module]:
        """Load the trainable blocks and add the output layer."""
        trainable_blocks = encoders.build_trainable_blocks(**self.encoder_overrides, shape=shape)
        return [trainable_blocks, nn.Linear(trainable_blocks.features, outputs)]
