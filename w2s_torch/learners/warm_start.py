"""Finetuning from given tensors, and the features of a finetuned model."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from w2s_torch.data.rows import RawRows
from w2s_torch.data.targets import Targets
from w2s_torch.learners.finetune import FineTune
from w2s_torch.learners.pretrained import PretrainedHead, PretrainedScorer
from w2s_torch.learners.scorers import Scorer
from w2s_torch.learners.training import FitProblem
from w2s_torch.models import Pretrained
from w2s_torch.models.network import PretrainedNetwork
from w2s_torch.solvers import GradientDescent
from w2s_torch.utils import devices
from w2s_torch.utils.distributed import ProcessGroup
from w2s_torch.utils.progress import track_progress


class WarmStartFineTune(PretrainedHead, FineTune):
    """`FineTune(Pretrained(...))` that starts from given values of some trainable parameters.

    Args:
        module: The model and its adapters.
        solver: The training settings.
        initial_state: The initial value of each parameter that it names.
    """

    stored_name = "WarmStartFineTune"

    def __init__(
        self, module: Pretrained, solver: GradientDescent, initial_state: Mapping[str, Tensor]
    ) -> None:
        super().__init__(module, solver)
        self.initial_state = initial_state

    def get_identity(self) -> list[Any]:
        """Return `describe()` and the initial tensors."""
        return [self.describe(), dict(self.initial_state)]

    def to_finetune(self, state: Mapping[str, Tensor]) -> FineTune:
        """Return this fit as a plain `FineTune`, with the tensors of `state` replaced."""
        learner = FineTune(self._initial_module, self.solver)  # type: ignore[arg-type]
        learner.set_extra_state(self.get_extra_state() | {"fitted": {**self.fitted, **state}})
        learner.curve = self.curve
        return learner.to(self.device)

    def _get_clone_memo(self) -> dict[int, Any]:
        return super()._get_clone_memo() | {id(self.initial_state): self.initial_state}

    def _build_scorer(self, problem: FitProblem, solver: GradientDescent) -> tuple[Scorer, Targets]:
        scorer, targets = super()._build_scorer(problem, solver)
        self._cache["module"].load_state_dict(self.initial_state, strict=False)
        return scorer, targets


def compute_features(
    network: PretrainedNetwork,
    rows: RawRows,
    group: ProcessGroup,
    include_intermediate: bool = False,
) -> list[Tensor]:
    """Compute the pooled features of `rows`, on the network's device and in full precision.

    Args:
        network: The network, in evaluation mode.
        rows: n texts or images.
        group: The processes that share the rows. Each of them must make this call.
        include_intermediate: Also pool the states at half of the network's depth, in the same pass.

    Returns:
        The [n, d] final features, then any intermediate ones; float32 and on the CPU.
    """

    def compute_batch(batch: Any) -> list[Tensor]:
        module = network.features
        with torch.no_grad(), devices.use_full_precision():
            layers = (
                module.compute_layer_features(batch) if include_intermediate else [module(batch)]
            )
        return [layer.float().cpu() for layer in layers]

    shard = rows.select(group.get_shard(len(rows)))
    if len(shard):
        scorer = PretrainedScorer(network, shard.inputs)
        index_batches = torch.arange(len(shard)).split(scorer.evaluation_batch_size)
        batches = zip(
            track_progress(index_batches, "Features"),
            scorer.load_inputs(index_batches),
            strict=True,
        )
        parts = [compute_batch(batch) for _, batch in batches]
    else:  # a sample row gives the widths
        sample = network.prepare_rows(network.create_sample_inputs()).get_batch()
        device = next(network.parameters()).device
        parts = [[layer[:0] for layer in compute_batch(sample.to(device))]]
    return [group.all_gather_rows(torch.cat(part), len(rows)) for part in zip(*parts, strict=True)]
