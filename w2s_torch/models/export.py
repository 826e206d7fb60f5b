"""Writing a trained network in the format of its own library."""

import inspect
import json
import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
lazy from torchvision import models as torchvision_models

from w2s_torch.encoders.loading import load_backbone
from w2s_torch.encoders.transformers_models import get_size_options, silence_transformers
from w2s_torch.encoders.weights import import_optional
from w2s_torch.models.adapters import create_peft_config, ignore_layout_warning
from w2s_torch.models.network import PretrainedNetwork
from w2s_torch.utils import devices
from w2s_torch.utils.errors import InputError
from w2s_torch.utils.files import write_json

_METADATA_FILE = "w2s_torch.json"
_HEAD_FILE = "head.safetensors"
_MODEL_FILES = ("config.json", "model*.safetensors*", "adapter_*", _HEAD_FILE)


@dataclass
class _LibraryModel:
    """A model as its library builds it.

    Attributes:
        model: The whole model.
        body: Its submodule that corresponds to `network.features.model`.
        head_names: For each layer of `network.head`, its name in `model`. Empty if it has no head.
        compute_logits: Runs a model of this class on the network's sample input.
        save: Writes such a model, and its preprocessing, into a directory.
        task_type: The peft task.
    """

    model: nn.Module
    body: nn.Module
    head_names: dict[str, str]
    compute_logits: Callable[[nn.Module], Tensor]
    save: Callable[[Any, Path], None]
    task_type: str | None = None


def export_network(network: PretrainedNetwork, directory: str | Path, merge: bool = False) -> None:
    """Write `network` into `directory`, after checking that the copy gives the same logits.

    | Base model | Load it with |
    |---|---|
    | transformers | `AutoModelForSequenceClassification` or `AutoModelForImageClassification` |
    | transformers, with LoRA | `peft.PeftModel.from_pretrained(classifier, directory)` |
    | timm | `timm.create_model(f"local-dir:{directory}", pretrained=True)` |
    | torchvision | `get_model(name, num_classes=...).load_state_dict(load_file(...))` |

    If the library has no classifier with the network's pooling and head, as for T5's encoder, the
    directory holds the model without a head, and `head.safetensors` holds the head.
    `w2s_torch.json` records the base model, the output count and the pooling.

    Args:
        network: The network. It is not changed.
        directory: It is created if necessary. An earlier export in it is replaced.
        merge: Add LoRA's update to the weights and write the whole model. This is always done
            for timm and torchvision models.

    Raises:
        InputError: If `directory` holds a model that this function did not write.
    """
    directory = Path(directory).expanduser()
    existing_files = [path for pattern in _MODEL_FILES for path in directory.glob(pattern)]
    is_export = (directory / _METADATA_FILE).exists() and directory.resolve() != network.path
    if directory.is_file() or (existing_files and not is_export):
        raise InputError(f"{directory} is a file or holds another model. Choose a new directory.")
    if network.path.is_file():
        load = _load_torchvision
    elif "architecture" in json.loads((network.path / "config.json").read_bytes()):
        load = _load_timm
    else:
        load = _load_transformers
    with torch.random.fork_rng(devices=[]), torch.no_grad(), devices.use_full_precision():
        library = load(network, True)
        model = library and _copy_weights(network, library)
        if not (library and model and _has_same_logits(network, library.compute_logits(model))):
            library = load(network, False)
            assert library is not None
            model = _copy_weights(network, library)
        if network.config.lora is not None and (merge or load is not _load_transformers):
            model = model.merge_and_unload()
    metadata = {"pooling": getattr(network.features, "pooling", network.config.pooling)}
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=directory) as name:
        staging = Path(name)  # so that a failed write leaves an earlier export intact
        library.save(model, staging)
        if not library.head_names:
            head = {key: tensor.cpu() for key, tensor in network.head.state_dict().items()}
            save_file(head, staging / _HEAD_FILE)
        write_json(directory / _METADATA_FILE, network.describe() | metadata)
        for path in existing_files:
            path.unlink()
        for path in [path for path in staging.rglob("*") if path.is_file()]:
            destination = directory / path.relative_to(staging)
            destination.parent.mkdir(parents=True, exist_ok=True)
            if not (path.name == "README.md" and destination.exists()):  # the user's model card
                path.replace(destination)


def _copy_weights(network: PretrainedNetwork, library: _LibraryModel) -> Any:
    """Load the trained tensors into `library.model`, and return it, inside peft's if adapted."""
    for layer_name, name in library.head_names.items():
        target = library.model.get_submodule(name)
        for key, tensor in network.head.get_submodule(layer_name).named_parameters():
            # DINOv2's classifier also reads the mean patch token, which gets zero weights.
            padding = target.get_parameter(key).shape[1] - tensor.shape[1] if tensor.ndim > 1 else 0
            padded = nn.functional.pad(tensor, (0, padding))
            target.get_parameter(key).copy_(padded.view_as(target.get_parameter(key)))
    model, trained = library.model, _get_trained_weights(network)
    if (lora := network.config.lora) is not None:
        prefix = next(name for name, module in model.named_modules() if module is library.body)
        adapted = [
            name for name in network.lora_targets if f"{name}.lora_A.default.weight" in trained
        ]
        config = create_peft_config(
            lora,
            [f"{prefix}.{name}".lstrip(".") for name in adapted],
            task_type=library.task_type,
            # peft saves RoBERTa's "classifier" as a whole.
            modules_to_save=sorted(
                {
                    "classifier" if name.startswith("classifier.") else name
                    for name in library.head_names.values()
                }
            ),
        )
        with ignore_layout_warning():
            model = import_optional("peft").get_peft_model(model, config)
        config.base_model_name_or_path = network.describe()["config"]["name"]
        config.revision = network.revision
    library.body.load_state_dict(trained, strict=False)
    return model.eval()


def _has_same_logits(network: PretrainedNetwork, logits: Tensor) -> bool:
    batch = network.prepare_rows(network.create_sample_inputs()).get_batch()
    device, was_training = next(network.head.parameters()).device, network.training
    with torch.autocast(device.type, enabled=False):
        expected = network.eval()(batch.to(device)).cpu()
    network.train(was_training)
    return logits.shape == expected.shape and torch.allclose(logits, expected, 1e-3, 1e-3)


def _create_sample_pixels(network: PretrainedNetwork) -> Any:
    return network.prepare_rows(network.create_sample_inputs()).get_batch()


def _find_last_linear(model: nn.Module) -> str | None:
    names = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    return names[-1] if names else None


def _load_transformers(network: PretrainedNetwork, with_head: bool) -> _LibraryModel | None:
    transformers = import_optional("transformers")
    is_text, layout = network.kind == "text", network.head_layout
    auto_class, settings = transformers.AutoModel, {}
    if with_head:
        if is_text:
            auto_class = transformers.AutoModelForSequenceClassification
            is_supported = layout is not None
            mapping = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
        else:
            auto_class = transformers.AutoModelForImageClassification
            is_supported = network.config.pooling is None
            mapping = transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
        config = transformers.AutoConfig.from_pretrained(network.path, trust_remote_code=False)
        if not is_supported or type(config) not in mapping:
            return None
        labels = {index: f"LABEL_{index}" for index in range(network.output_count)}
        config.id2label, config.label2id = labels, {name: i for i, name in labels.items()}
        config.problem_type = None
        settings = {"config": config, "ignore_mismatched_sizes": True}
    loader = transformers.AutoTokenizer if is_text else transformers.AutoImageProcessor
    with silence_transformers():
        model = auto_class.from_pretrained(
            network.path, dtype=torch.float32, trust_remote_code=False, **settings
        )
        processor = loader.from_pretrained(network.path, trust_remote_code=False)
    body = _find_body(model, network)
    head_names = {}
    if with_head:
        head_names = {"output": layout.output if layout else _find_last_linear(model) or ""}
        if layout and layout.projection:
            head_names["projection"] = layout.projection
        if not set(head_names.values()) <= dict(model.named_modules()).keys():
            return None
    if is_text:
        processor.model_max_length = network.tokenizer.max_length
        processor.pad_token = processor.pad_token or processor.eos_token
        model.config.pad_token_id = processor.pad_token_id
        inputs = processor(network.create_sample_inputs(), truncation=True, return_tensors="pt")
        inputs = {"input_ids": inputs["input_ids"]}
    else:
        inputs = {"pixel_values": _create_sample_pixels(network)}
        if network.config.size is not None:
            _resize_processor(processor, network.config.size)
            if "interpolate_pos_encoding" in inspect.signature(body.forward).parameters:
                inputs["interpolate_pos_encoding"] = True

    def save(model: Any, directory: Path) -> None:
        is_adapter = hasattr(model, "active_peft_config")
        with silence_transformers():
            model.save_pretrained(
                directory, **{"save_embedding_layers": False} if is_adapter else {}
            )
            processor.save_pretrained(directory)

    task_type = "SEQ_CLS" if with_head and is_text else None
    return _LibraryModel(model, body, head_names, lambda m: m(**inputs).logits, save, task_type)


def _find_body(model: nn.Module, network: PretrainedNetwork) -> nn.Module:
    """Return the first submodule of `model` that has every layer that `network` trains."""
    names = {re.sub(r"\.lora_[AB]\..*", ".weight", name) for name in _get_trained_weights(network)}
    return next(module for module in model.modules() if names <= module.state_dict().keys())


def _get_trained_weights(network: PretrainedNetwork) -> dict[str, nn.Parameter]:
    """Return the base model's trainable parameters, by their names in that model."""
    return {name: p for name, p in network.features.model.named_parameters() if p.requires_grad}


def _resize_processor(processor: Any, size: int) -> None:
    for name, value in get_size_options(processor, size).items():
        setattr(processor, name, value)


def _load_timm(network: PretrainedNetwork, with_head: bool) -> _LibraryModel | None:
    if with_head and network.config.pooling is not None:
        return None
    timm, size = import_optional("timm"), network.config.size
    config = json.loads((network.path / "config.json").read_bytes())
    arguments = config.get("model_args", {})
    if size and config.get("pretrained_cfg", {}).get("fixed_input_size"):
        arguments["img_size"] = size
    model = timm.create_model(
        f"local-dir:{network.path}", pretrained=True, num_classes=0, **arguments
    )
    head_names = {}
    if with_head:
        model.reset_classifier(network.output_count)
        classifier = model.get_classifier()
        names = [name for name, module in model.named_modules() if module is classifier]
        if not names:
            return None
        head_names = {"output": names[0]}
    stale_keys = ("label_names", "label_descriptions", "file", "test_input_size")
    model.pretrained_cfg = {k: v for k, v in model.pretrained_cfg.items() if k not in stale_keys}
    model.pretrained_cfg["num_classes"] = model.num_classes
    if size:
        model.pretrained_cfg["input_size"] = (3, size, size)

    def save(model: nn.Module, directory: Path) -> None:
        model.to(memory_format=torch.contiguous_format)
        import_optional("timm.models._hub").save_for_hf(
            model, directory, model_args=arguments, safe_serialization=True
        )

    pixels = _create_sample_pixels(network)
    return _LibraryModel(model, model, head_names, lambda m: m(pixels), save)


def _load_torchvision(network: PretrainedNetwork, with_head: bool) -> _LibraryModel | None:
    view = network.config.to_view()
    model = load_backbone(view, "image", network.path).model
    head_names = {}
    if with_head:
        with torch.device("meta"):
            name = view.name.removeprefix("torchvision/").partition(".")[0]
            settings = {"init_weights": False} if name in ("googlenet", "inception_v3") else {}
            output_name = _find_last_linear(torchvision_models.get_model(name, **settings))
        if output_name is None or network.config.pooling is not None:
            return None
        feature_count = network.head.get_parameter("output.weight").shape[1]
        model.set_submodule(output_name, nn.Linear(feature_count, network.output_count))
        head_names = {"output": output_name}

    def save(model: nn.Module, directory: Path) -> None:
        state = {name: tensor.contiguous() for name, tensor in model.state_dict().items()}
        save_file(state, directory / "model.safetensors")

    pixels = _create_sample_pixels(network)
    return _LibraryModel(model, model, head_names, lambda m: m(pixels), save)
