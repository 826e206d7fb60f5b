"""Loading of a backbone and its preprocessing from torchvision, timm or transformers."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
lazy from torchvision import models
lazy from torchvision.transforms import Compose

from w2s_torch.data.inputs import Images
from w2s_torch.encoders.backbone import Backbone, capture_activations
from w2s_torch.encoders.config import EncoderConfig
from w2s_torch.encoders.text_models import load_text_backbone
from w2s_torch.encoders.transformers_models import (
    check_input_kind,
    load_vision_backbone,
    silence_transformers,
)
from w2s_torch.encoders.weights import (
    get_torchvision_weights,
    import_optional,
    read_json,
    summarize_error,
)
from w2s_torch.utils.devices import HOST
from w2s_torch.utils.errors import InputError


def load_backbone(
    view: EncoderConfig, kind: str, model_path: Path, eager_attention: bool = False
) -> Backbone:
    """Load a pretrained model on the CPU, in float32 and evaluation mode.

    Args:
        view: The encoder settings.
        kind: The input kind, `image` or `text`.
        model_path: The result of `locate_model(view)`.
        eager_attention: Whether to disable fused attention kernels. Eager attention is slower, but
            supports forward-mode and higher-order derivatives.

    Returns:
        The model with its preprocessing.

    Raises:
        InputError: The files cannot be loaded, or the model does not accept inputs of `kind`.
    """
    try:
        with torch.random.fork_rng(devices=[]):  # loading must not advance the global RNG
            if model_path.is_file():
                backbone = _load_torchvision_backbone(view, kind, model_path)
            elif "architecture" in read_json(model_path / "config.json"):
                backbone = _load_timm_backbone(view, kind, model_path)
            else:
                load_function = load_vision_backbone if kind == "image" else load_text_backbone
                with silence_transformers():
                    backbone = load_function(view, model_path, eager_attention)
    except InputError:
        raise
    except Exception as error:  # each library raises other types for an invalid file
        raise InputError(
            f"{view.name} cannot be loaded from {model_path} ({summarize_error(error)}).\n"
            "Check that the files are complete and belong to this model."
        ) from error
    backbone.model.eval()
    if eager_attention:
        for module in backbone.model.modules():
            if hasattr(module, "fused_attn"):
                module.fused_attn = False  # type: ignore[assignment]
    return backbone


def _load_torchvision_backbone(view: EncoderConfig, kind: str, weights_path: Path) -> Backbone:
    check_input_kind(view, kind, "image")
    name = view.name.removeprefix("torchvision/").partition(".")[0]
    is_safetensors = weights_path.suffix == ".safetensors"
    state_dict = (
        load_file(weights_path)
        if is_safetensors
        else torch.load(weights_path, map_location=HOST, weights_only=True)
    )
    is_inception = name in ("googlenet", "inception_v3")  # they need transform_input
    model = models.get_model(
        name, **({"transform_input": True, "init_weights": False} if is_inception else {})
    )
    if name.startswith("densenet"):  # its published weights spell `norm1` as `norm.1`
        state_dict = {
            re.sub(r"\.(norm|conv)\.(\d)", r".\1\2", k): value for k, value in state_dict.items()
        }
    classifier_names = [
        key for key, module in model.named_modules() if isinstance(module, nn.Linear)
    ][-1:]
    for classifier_name in classifier_names:
        model.set_submodule(classifier_name, nn.Identity())
        state_dict = {
            key: value
            for key, value in state_dict.items()
            if not key.startswith(f"{classifier_name}.")
        }
    model.load_state_dict(state_dict)
    transform = get_torchvision_weights(view.name).transforms()
    if view.size is not None:
        transform.resize_size = [
            round(view.size * transform.resize_size[0] / transform.crop_size[0])
        ]
        transform.crop_size = [view.size]
    return Backbone(
        view,
        model,
        lambda images: torch.stack(
            images.map_images(lambda image: transform(image.convert("RGB")))
        ),
        pooling="cls" if name.startswith("vit") else "mean",
        compute_states=None if view.is_legacy else _find_final_map(name, model),
        compute_pooled=model if classifier_names else None,
        channels_last=name.startswith("swin"),
    )


def _find_final_map(name: str, model: Any) -> Callable[[Tensor], Tensor] | None:
    """Return a function for the pooled feature map, unless it is the last block's output."""
    if name in ("googlenet", "inception_v3"):
        return lambda x: capture_activations(model, x, model.avgpool, is_output=False)
    if name.startswith("shufflenet"):
        return lambda x: capture_activations(model, x, model.conv5, is_output=True)
    if name.startswith("densenet"):
        return lambda x: model.features(x).relu()
    return None


def _load_timm_backbone(view: EncoderConfig, kind: str, directory: Path) -> Backbone:
    check_input_kind(view, kind, "image")
    timm = import_optional("timm")
    has_fixed_size = (
        read_json(directory / "config.json").get("pretrained_cfg", {}).get("fixed_input_size")
    )
    size_options = {"img_size": view.size} if has_fixed_size and view.size else {}
    model = timm.create_model(
        f"local-dir:{directory}", pretrained=True, num_classes=0, **size_options
    )
    data_config = timm.data.resolve_data_config(model=model)
    if view.size is not None:
        data_config["input_size"] = (3, view.size, view.size)
    *spatial_transforms, _, normalize = timm.data.create_transform(**data_config).transforms

    def prepare(images: Images) -> torch.Tensor:
        """Apply timm's transform, with tensor conversion and normalization batched."""
        crops = images.map_images(lambda image: Compose(spatial_transforms)(image).convert("RGB"))
        return normalize(torch.from_numpy(np.stack(crops)).permute(0, 3, 1, 2) / 255)

    return Backbone(
        view,
        model,
        prepare,
        pooling="cls" if getattr(model, "global_pool", None) == "token" else "mean",
        compute_states=model.forward_features,
        compute_pooled=model,
        channels_last=getattr(model, "output_fmt", None) == "NHWC",
    )
