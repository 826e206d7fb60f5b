"""Pretrained text and vision models as trainable networks, with or without LoRA."""

lazy from w2s_torch.models.config import LoRA, Pretrained
lazy from w2s_torch.models.network import PretrainedNetwork, TrainingDefaults
lazy from w2s_torch.models.rows import ImageRows, TokenBatch, TokenRows

__all__ = [
    "ImageRows",
    "LoRA",
    "Pretrained",
    "PretrainedNetwork",
    "TokenBatch",
    "TokenRows",
    "TrainingDefaults",
]
