"""A pretrained model under a new head, as a trainable module."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from w2s_torch.encoders import Images
from w2s_torch.encoders.backbone import Backbone
from w2s_torch.encoders.loading import load_backbone
from w2s_torch.encoders.weights import digest_model, get_revision, locate_model
from w2s_torch.models.adapters import find_lora_targets, inject_adapters
from w2s_torch.models.config import Pretrained
from w2s_torch.models.embeddings import RestrictedEmbedding
from w2s_torch.models.heads import HeadLayout, build_head, find_head_layout
from w2s_torch.models.image import ImageFeatures
from w2s_torch.models.layers import enable_checkpointing, optimize_layers
from w2s_torch.models.memory import require_training_memory, require_weight_memory
from w2s_torch.models.rows import ImageRows, TokenBatch, TokenRows
from w2s_torch.models.text import TextFeatures
from w2s_torch.models.tokenization import RowTokenizer
from w2s_torch.utils import devices
from w2s_torch.utils.errors import InputError, check_choice, check_count
from w2s_torch.utils.serializable import SerializableConfig

_SAMPLE_TEXT = "The results of the second experiment were better than expected."


@dataclass(frozen=True)
class TrainingDefaults:
    """AdamW settings that suit a network.

    Attributes:
        lr: The peak learning rate of everything but the head's output layer.
        head_lr: The peak learning rate of that layer.
        weight_decay: Applied to matrices, and not to biases, norms or the head's output layer.
        schedule: The decay after the warm-up.
        warmup_fraction: The fraction of all updates over which the rates rise linearly.
        epochs: Passes over the training rows.
        batch_size: Rows in each update.
        gradient_clip_norm: The maximum norm of an update's gradient.
    """

    lr: float
    head_lr: float
    weight_decay: float = 0.0
    schedule: str = "cosine"
    warmup_fraction: float = 0.1
    epochs: int = 3
    batch_size: int = 32
    gradient_clip_norm: float = 1.0


class PretrainedNetwork(nn.Module):
    """Maps a batch of `prepare_rows` to float32 scores, [row_count, output_count].

    The network is built on the CPU with float32 weights, and its scores start at zero. Exactly
    the parameters that require grad affect the scores and are trained. Batch normalization keeps
    its pretrained statistics, so a row's score never depends on its batch.

    Args:
        config: The model and its adapters.
        kind: "text" or "image".
        output_count: The number of scores: 1 for a binary or a choice task.
        seed: Initializes the adapters. The global generators are left unchanged.
        optimize: Use packed rows and fused layers. False gives the library's own
            layers and eager attention, which `torch.func` and forward-mode derivatives need.

    Attributes:
        features: Maps a batch to pooled features, [row_count, feature_count].
        head: Maps those to scores. Its last layer, `head.output`, is linear.
        defaults: Suggested training settings.

    Raises:
        InputError: If the model cannot be loaded, or a setting does not apply to it.
    """

    features: TextFeatures | ImageFeatures

    def __init__(
        self, config: Pretrained, kind: str, output_count: int, seed: int = 0, optimize: bool = True
    ) -> None:
        super().__init__()
        check_choice("kind", kind, ("text", "image"))
        check_count("output_count", output_count)
        self.config, self.kind, self.output_count = config, kind, output_count
        self.seed, self.optimize = seed, optimize
        view = config.to_view()
        view.check_input_kind(kind, "Pretrained")
        self.path = locate_model(view)
        require_weight_memory(config.name, self.path)
        self.revision = get_revision(view, self.path)
        self.head_layout: HeadLayout | None = None
        self._whole_embeddings: dict[str, nn.Embedding] = {}
        with (
            torch.random.fork_rng(devices=[]),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(devices.HOST.type, enabled=False),
            devices.use_full_precision(),
        ):
            torch.default_generator.manual_seed(seed)
            self._build(load_backbone(view, kind, self.path, not optimize))
        self.train()

    def forward(self, batch: TokenBatch | Tensor) -> Tensor:
        """Return the [row_count, output_count] scores of `batch`."""
        features = self.features(batch)
        with torch.autocast(features.device.type, enabled=False):
            return self.head(features.to(next(self.head.parameters()).dtype))

    def train(self, mode: bool = True) -> Self:
        """Set the mode. The base model stays in evaluation mode unless `config.dropout` is set."""
        super().train(mode)
        self.features.model.train(mode and self.config.dropout)
        for module in self.features.modules():
            if getattr(module, "running_mean", None) is not None:
                module.eval()
        return self

    def prepare_rows(self, inputs: Any) -> TokenRows | ImageRows:
        """Return `inputs` as a dataset, for `DataLoader(rows, collate_fn=rows.collate)`.

        Args:
            inputs: Texts or (prompt, answer) pairs; or whatever `encoders.Images` accepts.

        Raises:
            InputError: If a row is not of the network's kind.
        """
        if self.kind == "text":
            return self.tokenizer.tokenize(inputs)
        images = inputs if isinstance(inputs, Images) else Images(inputs)
        return ImageRows(images, self._transform, np.arange(len(images)))

    def create_sample_inputs(self) -> Any:
        """Return one fixed input for `prepare_rows`, for shape inference and self-checks."""
        if self.kind == "text":
            return [_SAMPLE_TEXT]
        return np.random.default_rng(0).integers(256, size=(1, 8, 8, 3), dtype=np.uint8)

    def get_trainable_parameters(self) -> dict[str, nn.Parameter]:
        """Return the parameters that training changes, by name."""
        return {name: p for name, p in self.named_parameters() if p.requires_grad}

    def restrict_embeddings(self, rows: TokenRows) -> None:
        """Train only the token embeddings that `rows` reads, until `merge_embeddings` is called.

        Without weight decay, training on `rows` then gives the same weights at a lower cost.
        Nothing changes if the table is frozen, or if the model also reads it in another way.
        Call it while the network is on the CPU.
        """
        if not isinstance(self.features, TextFeatures) or not self.features.is_packed:
            return
        table = self.features.model.get_input_embeddings()
        if type(table) is not nn.Embedding or table.max_norm or table.scale_grad_by_freq:
            return
        restricted = RestrictedEmbedding(table, rows.values[0])
        if not table.weight.requires_grad or not len(restricted.trained_rows):
            return
        name = next(name for name, module in self.named_modules() if module is table)
        self.set_submodule(name, restricted)
        self._whole_embeddings[name] = table
        sample = self.prepare_rows(self.create_sample_inputs()).get_batch()
        with torch.enable_grad(), torch.random.fork_rng(devices=[]):
            is_read_elsewhere = id(table.weight) in _find_used_parameters(self.features(sample))
        table.weight.requires_grad_(False)
        if is_read_elsewhere:
            self.merge_embeddings()

    def merge_embeddings(self) -> None:
        """Undo `restrict_embeddings`, and keep the trained values."""
        while self._whole_embeddings:
            name, table = self._whole_embeddings.popitem()
            restricted: Any = self.get_submodule(name)
            restricted.write_rows()
            table.weight = restricted.weight.requires_grad_(True)
            self.set_submodule(name, table)

    def get_trained_tensors(self) -> dict[str, Tensor]:
        """Return the trained tensors by name, without copying. An embedding table is whole."""
        tensors = self.get_trainable_parameters()
        for name in self._whole_embeddings:
            restricted: Any = self.get_submodule(name)
            restricted.write_rows()
            del tensors[f"{name}.trained_rows"]
            tensors[f"{name}.weight"] = restricted.weight
        return {name: tensor.detach() for name, tensor in tensors.items()}

    def get_parameter_groups(
        self, lr: float, head_lr: float, weight_decay: float = 0.0
    ) -> list[dict[str, Any]]:
        """Return optimizer groups named "matrices", "vectors" (no decay) and "head" (no decay).

        Raises:
            InputError: If their gradients and optimizer state would not fit on their device.
        """
        require_training_memory(self.config.name, list(self.get_trainable_parameters().values()))
        groups: dict[str, dict[str, Any]] = {
            "matrices": {"params": [], "lr": lr, "weight_decay": weight_decay},
            "vectors": {"params": [], "lr": lr, "weight_decay": 0.0},
            "head": {"params": [], "lr": head_lr, "weight_decay": 0.0},
        }
        for name, parameter in self.get_trainable_parameters().items():
            group = "matrices" if parameter.ndim > 1 else "vectors"
            groups["head" if name.startswith("head.output.") else group]["params"].append(parameter)
        return [group | {"name": name} for name, group in groups.items() if group["params"]]

    @cached_property
    def digest(self) -> str:
        """The SHA-256 digest of the base model's weights, tokenizer and preprocessing."""
        return digest_model(self.path)

    def describe(self) -> dict[str, Any]:
        """Return the JSON metadata that `restore` needs, with the base model pinned."""
        config = replace(self.config, revision=self.revision)
        if config.weights is not None:
            config = replace(config, weights=str(self.path))
        elif Path(config.name).expanduser().is_dir():
            config = replace(config, name=str(self.path))
        keys = ("kind", "output_count", "seed", "digest")
        return {"config": config.describe()} | {key: getattr(self, key) for key in keys}

    def get_trained_state(self) -> dict[str, Tensor]:
        """Return contiguous CPU copies of the trainable parameters, and no frozen weight."""
        return {
            name: tensor.to(devices.HOST, copy=True, memory_format=torch.contiguous_format)
            for name, tensor in self.get_trained_tensors().items()
        }

    def load_trained_state(self, state: Mapping[str, Tensor]) -> None:
        """Copy the result of `get_trained_state` into the network.

        Raises:
            InputError: If a tensor is missing, unexpected or of another shape.
        """
        parameters = self.get_trained_tensors()
        expected, given = ({(n, t.shape) for n, t in part.items()} for part in (parameters, state))
        if expected != given:
            raise InputError(
                f"The trained state does not match {self.config.name} at the tensor "
                f"{min(expected ^ given)[0]}. Use the settings that it was trained with."
            )
        self.load_state_dict(state, strict=False)

    @classmethod
    def restore(
        cls, description: Mapping[str, Any], state: Mapping[str, Tensor], optimize: bool = True
    ) -> Self:
        """Rebuild a trained network, on the CPU and in evaluation mode.

        Args:
            description: The result of `describe`. Its "config" may be a `Pretrained`.
            state: The result of `get_trained_state`.
            optimize: As in the constructor.

        Raises:
            InputError: If the base model's files differ from those it was trained on.
        """
        settings = {key: description[key] for key in ("kind", "output_count", "seed")}
        network = cls(
            SerializableConfig.from_description(description["config"]),
            optimize=optimize,
            **settings,
        )
        if network.digest != description["digest"]:
            raise InputError(
                f"The base model at {network.path} has the digest {network.digest[:12]}, but the "
                f"network was trained on {description['digest'][:12]}. Restore the original files."
            )
        network.load_trained_state(state)
        return network.eval()

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        # A backbone holds closures over its model: a field-by-field copy would share that model.
        device = next(self.head.parameters()).device
        arguments = (self.describe(), self.get_trained_state(), self.optimize)
        return _unpickle_network, (*arguments, device, self.training)

    def _build(self, backbone: Backbone) -> None:
        config, model = self.config, backbone.model.requires_grad_(True)
        blocks, weight_count = backbone.blocks, sum(p.numel() for p in model.parameters())
        self.lora_targets = [] if config.lora is None else find_lora_targets(model, config.lora)
        if config.lora is not None:
            inject_adapters(model, config.lora, self.lora_targets)
        model.eval()
        if self.optimize:
            optimize_layers(model)
        if self.kind == "text":
            self.features = self._build_text_features(backbone)
        else:
            model.to(memory_format=torch.channels_last)
            self.features = ImageFeatures(backbone, config.pooling)
            self._transform = backbone.prepare
            if not isinstance(self._transform(Images(self.create_sample_inputs())), Tensor):
                raise InputError(
                    f"{config.name} takes images of varying shapes, which finetuning does not "
                    "support. Use its fixed-resolution variant."
                )
        features = self.features(self.prepare_rows(self.create_sample_inputs()).get_batch())
        if not features.requires_grad:
            raise InputError(
                f"lora={config.lora} adapts no layer that {config.name} calls. "
                "Choose other targets, or set lora=None."
            )
        _freeze_unused_parameters(model, features)
        if config.gradient_checkpointing:
            if not blocks:
                raise InputError(f"{config.name} has no blocks. Set gradient_checkpointing=False.")
            enable_checkpointing(blocks)
        self.head = build_head(model, self.head_layout, features.shape[1], self.output_count)
        self.defaults = self._suggest_defaults(weight_count, self.head[:-1](features).detach())

    def _build_text_features(self, backbone: Backbone) -> TextFeatures:
        config = self.config
        model: Any = backbone.model
        tokenizer, max_length = backbone.prepare.tokenizer, backbone.prepare.max_length
        self.tokenizer = RowTokenizer(tokenizer, max_length, backbone.causal, self.digest)
        self.head_layout = find_head_layout(
            model.config.model_type, backbone.causal, config.pooling
        )
        pooling = self.head_layout.pooling if self.head_layout else config.pooling
        uses_type_ids = backbone.prepare.uses_type_ids
        features = TextFeatures(model, pooling or backbone.pooling, uses_type_ids)
        if self.optimize:
            last_block = next(reversed(backbone.blocks), None)
            features.enable_packing(last_block, max_length, backbone.causal)
        return features

    def _suggest_defaults(self, weight_count: int, head_input: Tensor) -> TrainingDefaults:
        """Scale the rate with the model's size, and the head's with the size of its input.

        An Adam step of rate r changes a score by up to r·‖x‖₁, for the output layer's input x.
        """
        lr = min(5e-5 * (1e8 / weight_count) ** 0.5, 2e-4)
        if self.config.lora is not None:
            lr = min(20 * lr / self.config.lora.scale, 2e-3)
        head_lr = float((0.5 / head_input.abs().sum()).clamp(1e-4, 1e-2))
        return TrainingDefaults(lr=float(f"{lr:.1e}"), head_lr=float(f"{head_lr:.1e}"))


def _unpickle_network(
    description: dict[str, Any],
    state: dict[str, Tensor],
    optimize: bool,
    device: torch.device,
    is_training: bool,
) -> PretrainedNetwork:
    return PretrainedNetwork.restore(description, state, optimize).to(device).train(is_training)


def _find_used_parameters(output: Tensor) -> set[int]:
    """Return the `id` of each leaf in the autograd graph of `output`."""
    nodes, stack = set(), [output.grad_fn]
    while stack:
        if (node := stack.pop()) is not None and node not in nodes:
            nodes.add(node)
            stack.extend(parent for parent, _ in node.next_functions)
    return {id(node.variable) for node in nodes if hasattr(node, "variable")}


def _freeze_unused_parameters(model: nn.Module, output: Tensor) -> None:
    """Freeze what `output` does not depend on: DistributedDataParallel awaits every gradient."""
    used = _find_used_parameters(output)
    for name, parameter in model.named_parameters():
        if id(parameter) not in used and "expert" not in name:  # other inputs reach other experts
            parameter.requires_grad_(False)
