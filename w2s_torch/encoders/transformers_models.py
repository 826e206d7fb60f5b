"""Loading a transformers model, and the backbone of a vision model."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from w2s_torch.data.inputs import Images
from w2s_torch.encoders.backbone import Backbone, Batch, UnmaskedPooling
from w2s_torch.encoders.config import EncoderConfig
from w2s_torch.encoders.weights import import_optional
from w2s_torch.utils.errors import InputError

_OPTIONAL_WEIGHTS = ("pooler.", "decoder.", "embeddings.mask_token")

NO_HUB_KERNELS = {"use_kernels": False, "attn_implementation": None, "experts_implementation": None}
"""Arguments of `from_pretrained` that disable kernels, which are code downloaded from the Hub.

None overrides an implementation that is named in the model's config.json.
"""


@contextmanager
def silence_transformers() -> Iterator[None]:
    """Suppress transformers' progress bars and warnings inside a `with` block."""
    logging = import_optional("transformers").logging
    verbosity, had_progress_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bar:
            logging.enable_progress_bar()


def load_encoder_model(
    view: EncoderConfig, kind: str, directory: Path, eager_attention: bool, config: Any = None
) -> tuple[Any, set[str]]:
    """Load the encoder part of a transformers model. No code from its repository is run.

    Args:
        view: The encoder settings.
        kind: `image` or `text`, which selects the tower of a two-tower model.
        directory: The model directory.
        eager_attention: Whether to disable fused attention kernels.
        config: The model config, or None to read it from `directory`.

    Returns:
        The float32 model in evaluation mode, and the names of the missing optional weights.

    Raises:
        InputError: A required weight is missing, or the model does not accept inputs of `kind`.
    """
    transformers = import_optional("transformers")
    config = config or transformers.AutoConfig.from_pretrained(directory, trust_remote_code=False)
    model_class = transformers.AutoModel
    if type(config) not in transformers.MODEL_MAPPING:  # one tower, such as SiglipTextModel
        model_class = getattr(transformers, config.architectures[0])
    model, loading_info = model_class.from_pretrained(
        directory,
        config=config,
        dtype=torch.float32,
        trust_remote_code=False,
        output_loading_info=True,
        **NO_HUB_KERNELS | {"attn_implementation": "eager" if eager_attention else None},
    )
    missing_keys = set(loading_info["missing_keys"])
    if missing_required := sorted(
        key for key in missing_keys if not key.startswith(_OPTIONAL_WEIGHTS)
    ):
        raise InputError(
            f"{view.name} lacks the weights {missing_required[0]}. Save the full model."
        )
    model = getattr(model, "vision_model" if kind == "image" else "text_model", model)
    # The config of a T5 encoder checkpoint says that it has no decoder, but AutoModel builds one.
    if model.config.is_encoder_decoder or {"encoder", "decoder"} <= model._modules.keys():
        model = model.get_encoder()
    elif missing_decoder := sorted(key for key in missing_keys if key.startswith("decoder.")):
        raise InputError(
            f"{view.name} lacks the weights {missing_decoder[0]}. Save the full model."
        )
    parameters = inspect.signature(model.forward).parameters
    check_input_kind(view, kind, "image" if "pixel_values" in parameters else "text")
    return model.eval(), missing_keys


def check_input_kind(view: EncoderConfig, kind: str, model_kind: str) -> None:
    """Raise an `InputError` unless the inputs' `kind` is `model_kind`."""
    if kind != model_kind:
        raise InputError(f"{view.name} does not encode {kind}s. Name a model that does.")


def load_vision_backbone(view: EncoderConfig, directory: Path, eager_attention: bool) -> Backbone:
    """Load a transformers vision model with its image processor.

    Args:
        view: The encoder settings.
        directory: The model directory.
        eager_attention: Whether to disable fused attention kernels.

    Returns:
        The backbone, whose `prepare` maps `Images` to a batch.

    Raises:
        InputError: A required weight is missing, or the model does not accept images.
    """
    model, missing_keys = load_encoder_model(view, "image", directory, eager_attention)
    processor = import_optional("transformers").AutoImageProcessor.from_pretrained(
        directory, trust_remote_code=False
    )
    parameters = inspect.signature(model.forward).parameters
    size_options = {} if view.size is None else get_size_options(processor, view.size)
    interpolates = view.size is not None and "interpolate_pos_encoding" in parameters
    forward_options = {"interpolate_pos_encoding": True} if interpolates else {}
    masks_patches = hasattr(model.config, "mask_ratio") and "noise" in parameters
    if disables_masking := masks_patches and not view.is_legacy:
        model.config.mask_ratio = 0.0

    def prepare(images: Images) -> Batch:
        rows = images.map_images(
            lambda image: processor(
                images=image.convert("RGB"), return_tensors="pt", **size_options
            )
        )
        if len({row["pixel_values"].shape for row in rows}) > 1:
            raise InputError(f"{view.name} keeps each image's shape. Crop them to one shape.")
        batch = {key: torch.cat([row[key] for row in rows]) for key in rows[0] if key in parameters}
        return batch if "spatial_shapes" in batch else batch["pixel_values"]

    def run_model(x: Batch, **options: Any) -> Any:
        if isinstance(x, dict):
            return model(**x, **options)
        if disables_masking:  # ViT-MAE sorts the patches by `noise`, which is random by default
            patch_count = x[0, 0].numel() // model.config.patch_size**2
            options["noise"] = torch.arange(patch_count, device=x.device).expand(len(x), -1)
        return model(x, **forward_options, **options)

    pooler = None if view.is_legacy else _find_pooler(model, missing_keys)
    has_pooler_weights = any(name.startswith("pooler.") for name, _ in model.named_parameters())

    def compute_pooled(x: Batch) -> Tensor:
        output = run_model(x)
        features = getattr(output, "pooler_output", None)
        if features is not None and (pooler is not None or not has_pooler_weights):
            return features.flatten(1)
        return backbone.build_pooling(None)(output.last_hidden_state)

    has_class_token = any(
        "cls_token" in name or "class_embedding" in name for name, _ in model.named_parameters()
    )
    backbone = Backbone(
        view,
        model,
        prepare,
        pooling="cls" if has_class_token else "mean",
        compute_states=lambda x: run_model(x).last_hidden_state,
        compute_pooled=compute_pooled,
        pooler=pooler,
        compute_hidden_states=lambda x: run_model(x, output_hidden_states=True).hidden_states,
    )
    return backbone


def get_size_options(processor: Any, size: int) -> dict[str, Any]:
    """Return the processor's arguments that scale its output to `size` pixels a side."""
    if hasattr(processor, "max_num_patches"):  # NaFlex keeps the aspect ratio and bounds the area
        return {"max_num_patches": max(size // processor.patch_size, 1) ** 2}
    sizes = {"size": dict(processor.size)}
    if getattr(processor, "do_center_crop", False):
        sizes["crop_size"] = dict(processor.crop_size)
    scale = size / min(sizes.get("crop_size", sizes["size"]).values())
    return {key: {k: round(v * scale) for k, v in sides.items()} for key, sides in sizes.items()}


def _find_pooler(model: Any, missing_keys: set[str]) -> nn.Module | None:
    """Return the trained module that pools the tokens: SigLIP's head, or BEiT's mean and norm.

    ViT's dense pooler is excluded: classifiers bypass it, so its weights are usually untrained.
    """
    if getattr(model, "use_head", False):
        return UnmaskedPooling(model.head)
    pooler = getattr(model, "pooler", None)
    if not isinstance(pooler, nn.Module) or any(key.startswith("pooler.") for key in missing_keys):
        return None
    is_dense = any(isinstance(module, nn.Linear | nn.Conv2d) for module in pooler.modules())
    return UnmaskedPooling(pooler) if list(pooler.parameters()) and not is_dense else None
