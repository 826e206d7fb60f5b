"""The pooled features of a pretrained model, as the input of a linear head."""

from dataclasses import replace

import torch
from torch import Tensor

from w2s_torch.encoders.backbone import Backbone
from w2s_torch.models.network import PretrainedNetwork
from w2s_torch.models.text import TextFeatures
from w2s_torch.utils import blas

_BIAS_PENALTY = 1e-9  # relative to the trace of the features' second moment


class LinearHeadNetwork(PretrainedNetwork):
    """A `PretrainedNetwork` whose head is one linear layer on the features that a probe gets.

    If `config.pooling` is None, a text model uses its encoder's default pooling, and not the head
    of its library's classifier. `config` then names that pooling, so a `PretrainedNetwork` that is
    built from it has the same parameters.
    """

    def build_head_state(self, weight: Tensor, bias: Tensor, features: Tensor) -> dict[str, Tensor]:
        """Convert a linear model of the pooled features to the head's parameters.

        A causal model's head has no bias. There the bias is added along the direction u that
        minimizes |features·u − 1|, which is exact after a final layer normalization.

        Args:
            weight: [k, d] weights.
            bias: [k] intercepts.
            features: [n, d] the features of the training rows.

        Returns:
            The head's float32 tensors, by parameter name.
        """
        if self.head.output.bias is not None:  # type: ignore[union-attr]
            return {"head.output.weight": weight.float(), "head.output.bias": bias.float()}
        x = features.double()
        moment = x.T @ x
        moment.diagonal().add_(_BIAS_PENALTY * moment.trace() / len(moment))
        direction = blas.solve(moment, x.sum(0)[:, None])[:, 0]
        return {"head.output.weight": (weight + torch.outer(bias.double(), direction)).float()}

    def _build_text_features(self, backbone: Backbone) -> TextFeatures:
        self.config = replace(self.config, pooling=self.config.pooling or backbone.pooling)
        return super()._build_text_features(backbone)
