"""The trainable modules of gradient descent: each maps a batch of inputs to scores."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from w2s_torch.data.targets import Targets
from w2s_torch.ntk.designs import JacobianDesign, NetworkDesign
from w2s_torch.ntk.dispatch_modes import FastMatmulMode
from w2s_torch.solvers import Design, FeatureDesign, GradientDescent, KernelDesign, Solution
from w2s_torch.solvers.base import scale_columns
from w2s_torch.solvers.step_size import estimate_stable_learning_rate
from w2s_torch.utils import devices
from w2s_torch.utils.errors import InputError

type ParameterGroups = list[dict[str, Any]]

_ADAM_LR, _STANDARDIZED_ADAM_LR = 1e-3, 3e-2


class Scorer(nn.Module):
    """Holds the parameters that gradient descent trains, and reads the inputs of training rows.

    Attributes:
        evaluation_batch_size: The number of held-out rows that are scored at once.
        uses_dropout: The forward pass is random in training mode.
        supports_fused_optimizer: Parameters and gradients are dense and have equal layouts.
        averages_short_batch: A short last update takes the mean over its own rows. Otherwise its
            sum is divided by the full row count, so that every row has the same weight.
    """

    evaluation_batch_size: int
    uses_dropout = False
    supports_fused_optimizer = False
    averages_short_batch = False

    def load_inputs(self, index_batches: Sequence[Tensor]) -> Iterator[Any]:
        """Yield the argument of `forward` for each tensor of row indices."""
        raise NotImplementedError

    def build_parameter_groups(
        self, solver: GradientDescent, targets: Targets, indices: Tensor, update_size: int
    ) -> ParameterGroups:
        """Return optimizer groups with a `name`, a peak `lr` and a `weight_decay`.

        Args:
            solver: The settings.
            targets: The targets of all rows.
            indices: The training rows, in random order.
            update_size: The number of rows in an update.
        """
        raise NotImplementedError

    def get_trainable_parameters(self) -> dict[str, nn.Parameter]:
        """Return the parameters that require grad, by name."""
        return {name: p for name, p in self.named_parameters() if p.requires_grad}

    def use_kernels(self) -> AbstractContextManager[None]:
        """Return a context that selects the kernels of a forward or backward pass."""
        return devices.use_full_precision()


class DesignScorer(Scorer):
    """The scores design(weights) + bias of a linear design, from zero weights.

    Args:
        design: Explicit features, a kernel, a Jacobian or another linear design.
        solver: Decides how features are centered and standardized.
        targets: The targets of all rows.
        has_bias: Train an intercept.
        dtype: Replaces the dtype of explicit features.

    Raises:
        InputError: A setting of `solver` does not apply to `design`.
    """

    supports_fused_optimizer = True

    def __init__(
        self,
        design: Design,
        solver: GradientDescent,
        targets: Targets,
        has_bias: bool,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if solver.head_lr is not None:
            raise InputError(
                f"head_lr={solver.head_lr} has no effect on a linear learner. Set lr, or use "
                "FineTune."
            )
        self.original_design, is_centered = design, has_bias and solver.centre
        self._to_dual: Callable[[Tensor], Tensor] | None = None
        design = scale_columns(design, solver.standardize, is_centered, solver.lr is None)
        if isinstance(design, KernelDesign):
            if not solver.rotation_invariant:
                raise InputError("Adam depends on the coordinates, so it cannot run on a kernel.")
            design, self._to_dual = design.to_feature_design(center=False)
        if isinstance(design, FeatureDesign):
            design = design.with_options(dtype)
            mean = design.compute_mean(targets.row_weights.to(design.device, design.dtype))
            design = design.with_options(shift=mean if is_centered else None).materialize()
        self.design, self.evaluation_batch_size = design, design.batch_size
        self.weights = nn.Parameter(design.zeros(targets.outputs))
        self.bias = nn.Parameter(self.weights.new_zeros(targets.outputs), requires_grad=has_bias)

    def load_inputs(self, index_batches: Sequence[Tensor]) -> Iterator[Any]:
        """Yield features, a network's inputs, or for any other design the indices themselves."""
        if isinstance(self.design, FeatureDesign):
            return map(self.design.read_rows, index_batches)
        if isinstance(self.design, JacobianDesign):
            return map(self.design.rows.__getitem__, index_batches)
        return iter(index_batches)

    def use_kernels(self) -> AbstractContextManager[None]:
        """Leave a probe's one product to torch's own matmul precision."""
        return nullcontext() if isinstance(self.design, FeatureDesign) else super().use_kernels()

    def forward(self, inputs: Any) -> Tensor:
        """Return the [b, k] scores."""
        design = self.design
        if isinstance(design, FeatureDesign):
            return torch.addmm(self.bias, inputs, self.weights)
        evaluate = design.evaluate_batch if isinstance(design, JacobianDesign) else design.evaluate
        return _EvaluateDesign.apply(self.weights, evaluate, inputs) + self.bias

    def build_parameter_groups(
        self, solver: GradientDescent, targets: Targets, indices: Tensor, update_size: int
    ) -> ParameterGroups:
        """Return the groups "weights" and "bias"; see `Scorer.build_parameter_groups`."""
        lr, bias_lr = _choose_learning_rates(self.design, solver, targets, indices, update_size)
        decay = solver.weight_decay
        groups = [
            {"name": "weights", "params": [self.weights], "lr": lr, "weight_decay": decay},
            {"name": "bias", "params": [self.bias], "lr": bias_lr, "weight_decay": 0.0},
        ]
        return groups if self.bias.requires_grad else groups[:1]

    def build_solution(self, report: dict[str, Any], linear_link: float | None) -> Solution:
        """Return the current weights as a solution of `original_design`."""
        weights, bias = self.weights.detach(), self.bias.detach().double()
        solution = Solution(weights, bias, report, linear_link).remove_shift(self.design)
        return replace(solution, weights=self._to_dual(weights)) if self._to_dual else solution


class _EvaluateDesign(torch.autograd.Function):
    """Connects the scores and the VJP function of `Design.evaluate` to autograd."""

    @staticmethod
    def forward(context: Any, weights: Tensor, evaluate: Any, inputs: Any) -> Tensor:
        scores, context.compute_vjp = evaluate(weights.detach(), inputs)
        return scores.detach().to(weights.dtype)

    @staticmethod
    def backward(context: Any, score_gradients: Tensor) -> tuple[Tensor, None, None]:
        gradient = context.compute_vjp(score_gradients)
        del context.compute_vjp  # frees the network's activations
        return gradient, None, None


class NetworkScorer(Scorer):
    """The outputs of a network, which is trained in place.

    Args:
        design: The network and its training rows.
        uses_dropout: Put the layers without running statistics in training mode.
    """

    def __init__(self, design: NetworkDesign, uses_dropout: bool) -> None:
        super().__init__()
        self.design, self.module = design, design.network.module
        self.evaluation_batch_size, self.uses_dropout = design.batch_size, uses_dropout
        for layer in self.module.modules():
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
                layer.sparse = False  # Adam and clipping need dense gradients

    def train(self, mode: bool = True) -> Self:
        """Set the mode. Without dropout, the network stays in evaluation mode."""
        self.training = mode
        self.module.train(mode and self.uses_dropout)
        for layer in self.module.modules():
            if getattr(layer, "running_mean", None) is not None:
                layer.eval()
        return self

    def load_inputs(self, index_batches: Sequence[Tensor]) -> Iterator[Any]:
        """Yield batches of the network's inputs, or of its frozen layers' cached outputs."""
        return map(self.design.rows.__getitem__, index_batches)

    def forward(self, inputs: Any) -> Tensor:
        """Return the [b, k] scores."""
        return self.design.network(inputs)

    @contextmanager
    def use_kernels(self) -> Iterator[None]:
        """Also route a CPU's large matrix products to the faster BLAS."""
        is_cpu = self.design.device.type == "cpu"
        with super().use_kernels(), FastMatmulMode() if is_cpu else nullcontext():
            yield

    def build_parameter_groups(
        self, solver: GradientDescent, targets: Targets, indices: Tensor, update_size: int
    ) -> ParameterGroups:
        """Return the group "weights", and with `head_lr` the last trainable layer as "head"."""
        lr = _choose_learning_rates(self.design, solver, targets, indices, update_size)[0]
        self.design.network.load_parameters(self.design.initial_weights)  # the estimate moved them
        parameters = self.design.network.parameters
        head_name = next(reversed(parameters)).rpartition(".")[0] if solver.head_lr else None
        groups = {"weights": (lr, list[Tensor]()), "head": (solver.head_lr or lr, list[Tensor]())}
        for name, parameter in parameters.items():
            is_head = name.rpartition(".")[0] == head_name
            groups["head" if is_head else "weights"][1].append(parameter)
        return [
            {"name": name, "params": members, "lr": rate, "weight_decay": solver.weight_decay}
            for name, (rate, members) in groups.items()
            if members
        ]


def _choose_learning_rates(
    design: Design, solver: GradientDescent, targets: Targets, indices: Tensor, update_size: int
) -> tuple[float, float]:
    """Return the peak rates of the weights and of the bias, whose curvature has no data scale."""
    if solver.lr is not None or solver.optimizer != "sgd":
        is_standardized = isinstance(design, FeatureDesign) and design.scale is not None
        lr = solver.lr or (_STANDARDIZED_ADAM_LR if is_standardized else _ADAM_LR)
        return lr, lr
    smoothness = solver.loss.get_smoothness(targets)
    noise = (1 / update_size - 1 / len(indices)) / (1 - solver.momentum)
    sample = indices[: max(update_size, 32)]
    lr = estimate_stable_learning_rate(design, sample, targets.outputs, noise) / smoothness
    return 1 / (1 / lr + solver.weight_decay), (1 - solver.momentum) / smoothness / 2
