"""Construction of an encoder, its features or its trainable blocks from encoder settings."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from w2s_torch.data.inputs import Images, Inputs, Texts
from w2s_torch.encoders.backbone import TrainableBlocks
from w2s_torch.encoders.builtin import PixelEncoder, RandomConvolutionEncoder, TfidfEncoder
from w2s_torch.encoders.config import EncoderConfig, EncoderConfigLike
from w2s_torch.encoders.encoder import Encoder, check_inputs_type
from w2s_torch.encoders.loading import load_backbone
from w2s_torch.encoders.pretrained import ImageEncoder, PretrainedEncoder, TextEncoder
from w2s_torch.encoders.transformers_models import silence_transformers
from w2s_torch.encoders.weights import import_optional, locate_model, read_json
from w2s_torch.utils.errors import InputError, check_choice

_BUILTIN_ENCODERS: dict[str, type[Encoder]] = {
    "pixels": PixelEncoder,
    "pooled": PixelEncoder,
    "random": RandomConvolutionEncoder,
    "tfidf": TfidfEncoder,
}


def make_encoder(
    view: EncoderConfigLike, kind: str, state: dict[str, Any] | None = None
) -> Encoder:
    """Build an encoder. No model is loaded yet.

    Args:
        view: An encoder name, an `EncoderConfig`, or a mapping of its fields.
        kind: The input kind, `image` or `text`.
        state: The `Encoder.state` of a fitted encoder, to restore it.

    Returns:
        The encoder.

    Raises:
        InputError: `kind` is unknown, or a setting is invalid for this encoder.
    """
    check_choice("kind", kind, ("image", "text"))
    view = EncoderConfig.from_settings(view)
    view.check_input_kind(kind)
    return _BUILTIN_ENCODERS.get(view.name, ImageEncoder if kind == "image" else TextEncoder)(
        view, state
    )


def encode(inputs: Inputs, name: str | Path, **settings: Any) -> torch.Tensor:
    """Fit an encoder on `inputs` and compute their features.

    Args:
        inputs: `Images` or `Texts` with n rows.
        name: `pixels`, `pooled`, `random`, `tfidf`, or a pretrained model's name or directory.
        **settings: Other fields of `EncoderConfig`, such as `size`, `layer` or `pooling`.

    Returns:
        A float32 tensor [n, d] in memory. With `flatten=False` or `blocks`, rows have several axes.

    Raises:
        InputError: `inputs` is empty or of another type, a setting is invalid, or the model cannot
            be loaded.

    Examples:
        >>> import numpy as np
        >>> from w2s_torch.encoders import Images, Texts, encode
        >>> encode(Images(np.zeros((5, 28, 28))), "random", features=90).shape
        torch.Size([5, 90])
        >>> encode(Texts(["good film", "bad film"]), "tfidf").shape
        torch.Size([2, 3])
    """
    check_inputs_type(inputs)
    name = str(name) if isinstance(name, Path) else name
    encoder = make_encoder({"name": name, **settings}, inputs.kind)
    encoder.fit(inputs)
    return encoder(inputs)[:]


def _is_text_model(model_path: Path, shape: Sequence[int] | None) -> bool:
    """Return whether the model encodes text. For a two-tower model, `shape` decides."""
    config = read_json(model_path / "config.json")
    if shape is not None and {"text_config", "vision_config"} <= config.keys():
        with silence_transformers():
            model_config = import_optional("transformers").AutoConfig.from_pretrained(
                model_path, trust_remote_code=False
            )
        return bool(shape[-1] == model_config.text_config.hidden_size + 1)  # with the mask channel
    return any(model_path.glob("tokenizer*.json"))


def build_trainable_blocks(
    name: str, blocks: int, shape: Sequence[int] | None = None, **settings: Any
) -> TrainableBlocks:
    """Build the last blocks of a pretrained model with its pooling.

    The module is verified on one input to reproduce the features of the full model.

    Args:
        name: The name or directory of the model.
        blocks: The number of trailing blocks.
        shape: The shape of one input row, which selects the tower of a model such as CLIP.
        **settings: Other fields of `EncoderConfig`.

    Returns:
        A trainable module in evaluation mode. It maps the output of `encode(inputs, name,
        blocks=blocks, **settings)` to features [b, d].

    Raises:
        InputError: The encoder is not pretrained, or its last blocks cannot run in isolation.
    """
    view = EncoderConfig.from_settings({**settings, "name": name, "blocks": blocks})
    if not view.is_pretrained:
        raise InputError(f"{name} has no blocks to tune. Set name to a pretrained model.")
    model_path = locate_model(view)
    is_text = model_path.is_dir() and _is_text_model(model_path, shape)
    inputs: Inputs = (
        Texts(["A short sentence to check with."])
        if is_text
        else Images(np.random.default_rng(0).random((1, 32, 32, 3)))
    )
    view.check_input_kind(inputs.kind)
    backbone = load_backbone(view, inputs.kind, model_path, eager_attention=True)
    state = {"tokens": max(24, backbone.padded_length)}
    encoder: PretrainedEncoder = TextEncoder(view, state) if is_text else ImageEncoder(view)
    module = TrainableBlocks(backbone, blocks, view.pooling, is_text).eval().requires_grad_()
    unsupported_error = InputError(
        f"The last blocks of {name} cannot run apart from the rest of the model. "
        "Use a ResNet, a ViT, or a model like BERT or GPT-2."
    )
    with torch.no_grad():
        x = encoder.prepare(backbone, inputs)
        expected = backbone.compute_features(x, None, view.pooling)
        block_inputs = encoder.pack_activations(backbone.compute_block_inputs(x, blocks))
        try:
            actual = module(block_inputs)
        except (AttributeError, RuntimeError, TypeError, ValueError) as error:
            raise unsupported_error from error
    if actual.shape != expected.shape or (actual - expected).norm() > 1e-3 * expected.norm():
        raise unsupported_error
    module.features = expected.shape[1]
    return module
