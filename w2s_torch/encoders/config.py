"""Encoder settings and their validation. This module does not import torch."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

from w2s_torch.utils.errors import InputError, check_choice, check_count

VERSION = 2
"""The current defaults. A stored view with no `version` has version 1."""

_BUILTIN_SETTINGS = {
    ("image", "pixels"): {"size", "flatten"},
    ("image", "pooled"): {"size", "flatten"},
    ("image", "random"): {"size", "features"},
    ("text", "tfidf"): {"features", "version"},
}
_MODEL_SETTINGS = {"layer", "pooling", "blocks", "precision", "device", "revision", "version"}
_PRETRAINED_SETTINGS = {
    "image": _MODEL_SETTINGS | {"size", "weights"},
    "text": _MODEL_SETTINGS | {"max_length", "truncation_side", "prompt"},
}
_CHOICES = {
    "pooling": ("mean", "max", "cls", "last"),
    "precision": ("float32", "bfloat16"),
    "truncation_side": ("right", "left"),
    "version": (1, VERSION),
}


@dataclass(frozen=True)
class EncoderConfig:
    """The settings of an encoder, called a view in configs. None selects the default.

    Attributes:
        name: `pixels`, `pooled`, `random`, `tfidf`, `torchvision/NAME`, the name of a model on
            Hugging Face (`timm/NAME` for timm's), or a model directory.
        size: The side, in pixels, that images are resized to.
        features: The output dimension of `random`, or the maximum vocabulary size of `tfidf`.
        layer: The number of blocks to run; -1 runs all of them, and -2 all but the last.
        pooling: `mean`, `max`, `cls` (the first token) or `last` (the last token).
        max_length: The maximum number of tokens per text.
        weights: A file of weights for a torchvision model.
        precision: The dtype of matrix products: `float32`, the default, or `bfloat16`.
        device: The device of a pretrained model. The default is the accelerator, if any.
        flatten: False keeps pixels as [channels, height, width].
        blocks: Output the unpooled input activations of the model's last `blocks` blocks.
        prompt: Prepended to every text. "" disables a sentence-transformers model's default.
        truncation_side: `right` keeps the start of a long text, and `left` keeps its end.
        revision: The branch, tag or commit of a model on Hugging Face.
        version: 1 selects the first release's pooling, tokenization, layers and precision.
    """

    name: str
    size: int | None = None
    features: int | None = None
    layer: int | None = None
    pooling: str | None = None
    max_length: int | None = None
    weights: str | None = None
    precision: str | None = None
    device: str | None = None
    flatten: bool | None = None
    blocks: int | None = None
    prompt: str | None = None
    truncation_side: str | None = None
    revision: str | None = None
    version: int | None = None

    @staticmethod
    def from_settings(value: EncoderConfigLike, key: str = "view") -> EncoderConfig:
        """Build the config from a name, a mapping of fields, or another config.

        Args:
            value: The settings.
            key: The config key of the encoder, such as `data.strong`, for messages.

        Returns:
            A new config, whose values are not validated yet.

        Raises:
            InputError: A field is unknown, or `name` is not a string.
        """
        settings = get_settings(value)
        for setting in settings:
            check_choice(
                f"{key}: the setting", setting, [field.name for field in fields(EncoderConfig)]
            )
        if not isinstance(settings.get("name"), str):
            raise InputError(f"{key}.name must name an encoder, a model or a model directory.")
        return EncoderConfig(**settings)

    @property
    def settings(self) -> dict[str, Any]:
        """The fields that are not None."""
        return get_settings(asdict(self))

    @property
    def is_pretrained(self) -> bool:
        """Whether `name` is a pretrained model rather than a built-in encoder."""
        return all(self.name != name for _, name in _BUILTIN_SETTINGS)

    @property
    def is_legacy(self) -> bool:
        """Whether the view has the defaults of `version=1`."""
        return self.version == 1

    def with_settings(self, changes: EncoderConfigLike, key: str = "view") -> EncoderConfig:
        """Return a copy with `changes` applied.

        Args:
            changes: The fields to override. If `name` changes, all other fields are reset.
            key: The config key of the encoder, for messages.

        Raises:
            InputError: A field is unknown, or `name` is not a string.
        """
        settings = get_settings(changes)
        is_same_encoder = settings.get("name", self.name) == self.name
        return EncoderConfig.from_settings(
            self.settings | settings if is_same_encoder else settings, key
        )

    def check_input_kind(self, kind: str, key: str = "view") -> None:
        """Validate the settings for this encoder and input kind.

        Args:
            kind: `image` or `text`.
            key: The config key of the encoder, for messages.

        Raises:
            InputError: The encoder does not accept `kind`, or a setting is inapplicable or invalid.
        """
        if not self.is_pretrained and (kind, self.name) not in _BUILTIN_SETTINGS:
            builtin_names = ", ".join(
                name for input_kind, name in _BUILTIN_SETTINGS if input_kind == kind
            )
            raise InputError(
                f"{key}.name={self.name} takes no {kind}s. Use {builtin_names} or a model."
            )
        allowed = _BUILTIN_SETTINGS.get((kind, self.name), _PRETRAINED_SETTINGS[kind])
        allowed = allowed - {"revision" if self.name.startswith("torchvision/") else "weights"}
        for setting in sorted(self.settings.keys() - allowed - {"name"}):
            raise InputError(
                f"{key}.{setting} does not apply to {self.name}, "
                f"which takes {', '.join(sorted(allowed))}."
            )
        self.check_values(key)

    def check_values(self, key: str = "view") -> None:
        """Validate the types and ranges that are common to all encoders.

        Args:
            key: The config key of the encoder, for messages.

        Raises:
            InputError: A value is invalid, or both `layer` and `blocks` are set.
        """
        for setting in ("size", "features", "max_length", "blocks"):
            if (value := getattr(self, setting)) is not None:
                check_count(f"{key}.{setting}", value)
        if not isinstance(self.layer, int | None):
            raise InputError(f"{key}.layer={self.layer} must be an integer; -1 is the last.")
        if self.layer is not None and self.blocks is not None:
            raise InputError(f"{key}.layer cannot be combined with tuning the last blocks.")
        for setting, choices in _CHOICES.items():
            if (value := getattr(self, setting)) is not None:
                check_choice(f"{key}.{setting}", value, choices)
        for setting in ("prompt", "revision"):
            if not isinstance(value := getattr(self, setting), str | None):
                raise InputError(f"{key}.{setting}={value} must be a string. Put it in quotes.")


type EncoderConfigLike = EncoderConfig | str | Mapping[str, Any]


def get_settings(view: EncoderConfigLike) -> dict[str, Any]:
    """Return the non-None fields of `view`, which is a config, a mapping or a name."""
    if isinstance(view, EncoderConfig):
        return view.settings
    if not isinstance(view, Mapping):
        return {"name": str(view)}
    return {setting: value for setting, value in view.items() if value is not None}
