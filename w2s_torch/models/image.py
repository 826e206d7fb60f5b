"""Pooled features of a pretrained image model."""

import math

from torch import Tensor, nn

from w2s_torch.encoders.backbone import Backbone

_MAX_INTERMEDIATE_FEATURES = 1024


class ImageFeatures(nn.Module):
    """Maps pixels, [row_count, 3, height, width], to a backbone's pooled features."""

    def __init__(self, backbone: Backbone, pooling: str | None) -> None:
        super().__init__()
        self.model, self._backbone, self._pooling = backbone.model, backbone, pooling

    def forward(self, pixels: Tensor) -> Tensor:
        """Return the [row_count, feature_count] features of `pixels`."""
        return self._backbone.compute_features(pixels, None, self._pooling)

    def compute_layer_features(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features of `pixels`, and the pooled output of the model's middle block.

        Tokens are averaged. A feature map is averaged over the cells of the finest square grid that
        gives at most 1,024 values. A model without such a block repeats its final features.
        """
        blocks, outputs = self._backbone.blocks or [self.model], []

        def record_output(_: nn.Module, __: object, output: object) -> None:
            states = output[0] if isinstance(output, tuple) else output
            if isinstance(states, Tensor) and states.ndim in (3, 4) and len(states) == len(pixels):
                outputs.append(self._pool_intermediate(states))

        with blocks[(len(blocks) - 1) // 2].register_forward_hook(record_output):
            features = self(pixels)
        return features, outputs[0] if outputs else features

    def _pool_intermediate(self, states: Tensor) -> Tensor:
        if states.ndim == 3:
            return states.mean(1)
        maps = states.movedim(3, 1) if self._backbone.channels_last else states
        side = max(math.isqrt(_MAX_INTERMEDIATE_FEATURES // maps.shape[1]), 1)
        return nn.functional.adaptive_avg_pool2d(maps, min(side, *maps.shape[2:])).flatten(1)
