"""Finetuning a `Pretrained` model on texts or images."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from w2s_torch.data.inputs import Images, Inputs, Texts
from w2s_torch.data.rows import Batch, RawRows, Rows
from w2s_torch.data.targets import Targets
from w2s_torch.learners.descent import Descent
from w2s_torch.learners.learner import Learner
from w2s_torch.learners.network_head import NetworkHead
from w2s_torch.learners.scorers import ParameterGroups, Scorer
from w2s_torch.learners.trainer import open_trainer
from w2s_torch.learners.training import FitProblem
from w2s_torch.models import Pretrained
from w2s_torch.solvers import GradientDescent
from w2s_torch.utils.distributed import ProcessGroup
from w2s_torch.utils.errors import InputError
from w2s_torch.utils.serializable import InputRequirements, SerializableConfig
lazy from w2s_torch.models.export import export_network
lazy from w2s_torch.models.network import PretrainedNetwork
lazy from w2s_torch.models.rows import TokenRows

DEFAULT_SOLVER = GradientDescent(
    optimizer="adamw", epochs=3, batch_size=32, warmup=0.1, gradient_clip_norm=1.0
)
"""The solver of `FineTune(Pretrained(...))`. Its rates come from `PretrainedNetwork.defaults`."""

_LOG_INTERVAL = 10
_EVALUATION_BATCH_SIZE = 32
_MAX_WORKERS = 8
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif")


class PretrainedScorer(Scorer):
    """The scores of a pretrained network, which is trained in place.

    Args:
        network: The network.
        inputs: The texts or images that row indices refer to.
    """

    evaluation_batch_size = _EVALUATION_BATCH_SIZE
    supports_fused_optimizer = True
    averages_short_batch = True

    def __init__(self, network: PretrainedNetwork, inputs: Inputs) -> None:
        super().__init__()
        self.network, self.uses_dropout = network, network.config.dropout
        self.rows = network.prepare_rows(inputs)

    @property
    def device(self) -> torch.device:
        """The network's device."""
        return next(self.network.parameters()).device

    def load_inputs(self, index_batches: Sequence[Tensor]) -> Iterator[Any]:
        """Yield batches of tokens or pixels. Workers decode images while an accelerator trains."""
        device = self.device
        is_cuda, worker_count = device.type == "cuda", 0
        if is_cuda and self.network.kind == "image" and sys.platform == "linux":
            worker_count = min(
                (os.process_cpu_count() or 1) - 1, _MAX_WORKERS, len(index_batches) - 1
            )
        loader = DataLoader(
            self.rows,
            batch_sampler=[indices.tolist() for indices in index_batches],
            collate_fn=self.rows.collate,
            num_workers=worker_count,
            multiprocessing_context="fork" if worker_count else None,  # needs no __main__ guard
            pin_memory=is_cuda,
            generator=torch.Generator(),  # leaves the global generator unchanged
        )
        return (batch.to(device, non_blocking=is_cuda) for batch in loader)

    def forward(self, inputs: Any) -> Tensor:
        """Return the [b, k] scores."""
        return self.network(inputs)

    def use_kernels(self) -> Any:
        """Keep torch's own settings for TF32 and cuDNN."""
        return nullcontext()

    def build_parameter_groups(
        self, solver: GradientDescent, targets: Targets, indices: Tensor, update_size: int
    ) -> ParameterGroups:
        """Return the network's groups, at its default rates unless the solver gives others."""
        if solver.lr is None and solver.optimizer == "sgd":
            raise InputError(
                "A Pretrained model has no default lr for optimizer='sgd'. Set lr, or use "
                "optimizer='adamw'."
            )
        defaults = self.network.defaults
        lr, head_lr = solver.lr or defaults.lr, solver.head_lr or solver.lr or defaults.head_lr
        return self.network.get_parameter_groups(lr, head_lr, solver.weight_decay)


class PretrainedHead(NetworkHead):
    """The methods of `FineTune` for a `Pretrained` model.

    `fitted` holds only the trained tensors. `report["base_model"]` has the name, revision and
    digest of the model that they belong to.
    """

    _initial_module: Any

    @property
    def needs(self) -> InputRequirements:
        """Raw texts or images, in place of features."""
        return InputRequirements(rotation_invariant=False, linear=False, raw_inputs=True)

    def get_settings(self) -> dict[str, Any]:
        """Return the constructor's arguments. After a fit, the model's revision is pinned."""
        pinned = SerializableConfig.from_description(
            self.report.get("base_model", {}).get("config")
        )
        return {"module": pinned or self._initial_module, "solver": self.solver}

    def get_identity(self) -> list[Any]:
        """Return `describe()`."""
        return [self.describe()]

    def set_extra_state(self, state: Mapping[str, Any]) -> None:
        """Restore a fit. The base model is loaded, and its digest checked, on first use."""
        Learner.set_extra_state(self, state)
        self.release_memory()

    def to_module(self) -> nn.Module:
        """Return a copy of the trained `PretrainedNetwork`, on the CPU and in evaluation mode."""
        self._check_fitted()
        return self._restore_module()

    def save_pretrained(self, directory: str | Path, merge: bool = False) -> None:
        """Write a directory that the model's own library loads; see `FineTune.save_pretrained`."""
        self._check_fitted()
        export_network(self._restore_module(), directory, merge)

    def _copy_initial_module(self, module: Pretrained) -> Pretrained:
        return module

    def _get_trainer_defaults(
        self, given: Mapping[str, Any], group: ProcessGroup
    ) -> dict[str, Any]:
        defaults = super()._get_trainer_defaults(given, group)
        placement = {name: given[name] for name in ("accelerator", "devices") if name in given}
        with open_trainer(group=group, **placement) as trainer:
            device = trainer.strategy.root_device
        if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8:
            defaults["precision"] = "bf16-mixed"
        return defaults | {"log_every_n_steps": _LOG_INTERVAL}

    def _to_rows(self, x: Any, is_training: bool = True) -> Rows:
        if isinstance(x, RawRows):
            return x
        if isinstance(x, Rows) or (getattr(x, "ndim", 1) == 2 and x.shape[1] != 2):
            raise InputError(
                "FineTune(Pretrained(...)) takes texts or images, not features. Pass those, or use "
                "LinearProbe."
            )
        if isinstance(x, Inputs):
            return RawRows(x)
        if not _is_image_input(x):
            return RawRows(Texts(x))
        if is_training or self.report["base_model"]["kind"] != "image":
            return RawRows(Images(x))
        return RawRows(Images.from_description(x, self.report["inputs"]))

    def _build_scorer(self, problem: FitProblem, solver: GradientDescent) -> tuple[Scorer, Targets]:
        rows = problem.rows
        assert isinstance(rows, RawRows)
        self.release_memory()
        network = PretrainedNetwork(
            self._initial_module, rows.kind, problem.targets.outputs, solver.seed
        )
        scorer = PretrainedScorer(network, rows.inputs)
        if isinstance(scorer.rows, TokenRows) and not solver.weight_decay:
            network.restrict_embeddings(scorer.rows)
        network.to(self.device, torch.float64 if self._trains_in_float64 else None)
        self._cache = {"module": network}
        return scorer, problem.targets

    def _store_parameters(self, descent: Descent, is_final: bool) -> None:
        rows = self._problem and self._problem.rows
        assert isinstance(rows, RawRows)
        network = self._cache["module"]
        if is_final:
            network.merge_embeddings()
        parameters = network.get_trained_tensors()
        self.report |= {
            "parameters": sum(parameter.numel() for parameter in parameters.values()),
            "precision": self.trainer.precision,
            "base_model": network.describe(),
            "inputs": rows.inputs.describe(),
        }
        self.fitted = {name: parameter.cpu() for name, parameter in parameters.items()}

    def _restore_module(self) -> PretrainedNetwork:
        description = self.report["base_model"] | {"config": self._initial_module}
        return PretrainedNetwork.restore(description, self.fitted)

    def _compute_scores(self, batch: Batch) -> Tensor:
        if batch.kind != (kind := self.report["base_model"]["kind"]):
            raise InputError(f"The learner was fitted on {kind}s, and x holds {batch.kind}s.")
        if "module" not in self._cache:
            self._cache = {"module": self._restore_module()}
        scorer = PretrainedScorer(self._cache["module"].to(self.device), batch)
        index_batches = torch.arange(len(batch)).split(scorer.evaluation_batch_size)
        return torch.cat([scorer(inputs) for inputs in scorer.load_inputs(index_batches)])


def _is_image_input(x: Any) -> bool:
    """Return whether the first row of `x` is pixels, an image, or the path of an image file."""
    if not hasattr(x, "__iter__"):
        raise InputError(f"x={x!r:.40} must be a sequence of texts or images.")
    first = next(iter(x), "")
    if isinstance(first, str):
        return first.lower().endswith(_IMAGE_SUFFIXES) and Path(first).is_file()
    is_pair_or_chat = isinstance(first, tuple | list | np.ndarray) and any(
        isinstance(part, str | Mapping) for part in first
    )
    return not is_pair_or_chat
