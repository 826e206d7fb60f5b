"""The settings of a pretrained model and of its LoRA adapters."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass

from w2s_torch.encoders import EncoderConfig
from w2s_torch.utils.errors import InputError, check_choice, check_count
from w2s_torch.utils.serializable import SerializableConfig


@dataclass(frozen=True)
class LoRA(SerializableConfig):
    """Low-rank adapters (Hu et al., 2021): a frozen weight W acts as W + (alpha / rank)·B·A.

    Args:
        rank: The inner dimension of B·A.
        alpha: Defaults to 2·rank.
        targets: Names of the modules to adapt, or their last components, such as "q_proj".
            Defaults to every linear layer, and to a convolutional network's convolutions too.

    Raises:
        InputError: If a setting is out of range.
    """

    stored_name = "LoRA"

    rank: int = 8
    alpha: float | None = None
    targets: Sequence[str] | None = None

    def __post_init__(self) -> None:
        check_count("lora.rank", self.rank)
        if self.alpha is not None and not (
            isinstance(self.alpha, int | float) and 0 < self.alpha < math.inf
        ):
            raise InputError(f"lora.alpha={self.alpha!r} must be a positive number.")
        if self.targets is not None:
            is_list = isinstance(self.targets, Sequence) and not isinstance(self.targets, str)
            targets = tuple(self.targets) if is_list else (self.targets,)
            if not targets or not all(isinstance(target, str) for target in targets):
                raise InputError(f"lora.targets={self.targets!r} must list module names.")
            object.__setattr__(self, "targets", targets)

    @property
    def scale(self) -> float:
        """The factor alpha / rank."""
        return 2.0 if self.alpha is None else self.alpha / self.rank


@dataclass(frozen=True)
class Pretrained(SerializableConfig):
    """A pretrained model to finetune under a new head. Creating one loads nothing.

    Args:
        name: A transformers model or `timm/NAME` on Hugging Face, `torchvision/NAME`, or a
            directory that holds a transformers or timm model.
        lora: The adapters to train. None trains every weight.
        max_length: The maximum token count of a row. Defaults to the model's own, at most 512.
        revision: A branch, tag or commit on Hugging Face.
        pooling: "mean", "max", "cls" or "last", followed by a linear head. None selects the
            pooling and head of the model's own classification class.
        size: The side, in pixels, that images are resized to. Defaults to the model's own.
        dropout: Apply the model's dropout in training mode.
        gradient_checkpointing: Recompute each block in the backward pass, to save memory.
        weights: A file of weights for a torchvision model.

    Raises:
        InputError: If a setting has the wrong type or is out of range.

    Examples:
        >>> Pretrained("distilbert/distilgpt2", lora=LoRA(rank=4)).lora.scale
        2.0
    """

    stored_name = "Pretrained"

    name: str
    lora: LoRA | None = None
    max_length: int | None = None
    revision: str | None = None
    pooling: str | None = None
    size: int | None = None
    dropout: bool = False
    gradient_checkpointing: bool = False
    weights: str | None = None

    def __post_init__(self) -> None:
        for key in ("name", "weights"):
            if isinstance(path := getattr(self, key), os.PathLike):
                object.__setattr__(self, key, os.fspath(path))
        if (
            not isinstance(self.name, str)
            or not self.name
            or not EncoderConfig(self.name).is_pretrained
        ):
            raise InputError(
                f"name={self.name!r} is not a pretrained model. Give a model's name or directory."
            )
        if not isinstance(self.lora, LoRA | None):
            raise InputError(f"lora={self.lora!r} must be LoRA(...), or None to train all weights.")
        for key in ("max_length", "size"):
            if (value := getattr(self, key)) is not None:
                check_count(key, value)
        for key in ("dropout", "gradient_checkpointing"):
            if not isinstance(value := getattr(self, key), bool):
                raise InputError(f"{key}={value!r} must be True or False.")
        if self.pooling is not None:
            check_choice("pooling", self.pooling, ("mean", "max", "cls", "last"))

    def to_view(self) -> EncoderConfig:
        """Return the settings that `encoders` needs to find and load the model."""
        keys = ("name", "max_length", "revision", "pooling", "size", "weights")
        return EncoderConfig.from_settings({key: getattr(self, key) for key in keys}, "Pretrained")
