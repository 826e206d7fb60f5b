"""The head that trains a network's own weights."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from w2s_torch.data.rows import Batch, Rows
from w2s_torch.data.targets import Targets
from w2s_torch.learners.descent import Descent
from w2s_torch.learners.laziness import compute_laziness_metrics
from w2s_torch.learners.network_head import NetworkHead
from w2s_torch.learners.pretrained import DEFAULT_SOLVER, PretrainedHead
from w2s_torch.learners.scorers import NetworkScorer, Scorer
from w2s_torch.learners.training import FitProblem
from w2s_torch.models import Pretrained
from w2s_torch.models.architectures import Architecture
from w2s_torch.ntk.designs import NetworkDesign
from w2s_torch.ntk.network import copy_module
from w2s_torch.ntk.prefix import cache_frozen_prefix
from w2s_torch.solvers import GradientDescent
from w2s_torch.utils.errors import InputError, check_flag


class FineTune(NetworkHead):
    """Trains the parameters that require grad in a copy of `module`.

    Unless `module` is `Pretrained`, `report` measures how lazy the training was. With f and K the
    scores and the traced kernel of up to 64 training rows, and J their Jacobian at θ₀:

    - `linearization_gap`: |f(θ) − f(θ₀) − J·(θ − θ₀)| / |f(θ) − f(θ₀)|
    - `weight_movement`: |θ − θ₀| / |θ₀|
    - `kernel_drift`: |K(θ) − K(θ₀)| / |K(θ₀)|

    A measure that cannot be computed is None, and `diagnostics_error` gives the cause.

    Args:
        module: An `nn.Module`, copied as it is now; an `Architecture` such as `MLP()`; or a
            `Pretrained` model, which takes texts or images.
        solver: Optional for a `Pretrained` model, whose default is AdamW at rates that suit it.
        dropout: Apply the module's dropout while training. Batch normalization keeps its
            statistics either way.

    Raises:
        InputError: `solver` is not `GradientDescent`, or `module` cannot be trained.

    Examples:
        >>> FineTune(Pretrained("distilbert/distilgpt2")).solver.optimizer
        'adamw'
    """

    stored_name = "FineTune"

    def __new__(cls, module: Any = None, *_: Any, **__: Any) -> Self:
        """Select the subclass for a `Pretrained` model."""
        is_pretrained = cls is FineTune and isinstance(module, Pretrained)
        head_class: Any = _PretrainedFineTune if is_pretrained else cls
        return super().__new__(head_class)

    def __init__(
        self,
        module: nn.Module | Architecture | Pretrained,
        solver: GradientDescent | None = None,
        dropout: bool = False,
    ) -> None:
        check_flag("dropout", dropout)
        if isinstance(module, Pretrained):
            solver = DEFAULT_SOLVER if solver is None else solver
            module, dropout = replace(module, dropout=module.dropout or dropout), False
        if not isinstance(solver, GradientDescent):
            raise InputError(
                f"solver={solver!r} cannot train a network. "
                "Use GradientDescent, or give an exact solver to NTKHead."
            )
        if solver.standardize:
            raise InputError(
                f"standardize={solver.standardize} requires the features of a LinearProbe. Omit it."
            )
        super().__init__(module, solver, bias=False)  # type: ignore[arg-type]
        self.uses_dropout = dropout

    def get_settings(self) -> dict[str, Any]:
        """Return the constructor's arguments. A user's own `module` is given as None."""
        return super().get_settings() | ({"dropout": True} if self.uses_dropout else {})

    def to_module(self) -> nn.Module:
        """Return a copy of the trained network, on the CPU and in evaluation mode."""
        self._check_fitted()
        module = self._cache.get("module") or self._restore_module()
        return copy_module(module).cpu().to(memory_format=torch.contiguous_format)

    def save_pretrained(self, directory: str | Path, merge: bool = False) -> None:
        """Write a directory that transformers, peft, timm or torchvision loads by itself.

        Args:
            directory: The output directory.
            merge: Add LoRA adapters to the base weights, and write a whole model.

        Raises:
            InputError: The learner is not fitted, or its module is not `Pretrained`.
        """
        raise InputError(
            "save_pretrained requires FineTune(Pretrained(...)). Call save or to_module."
        )

    def _build_scorer(self, problem: FitProblem, solver: GradientDescent) -> tuple[Scorer, Targets]:
        rows, targets = problem.rows, problem.targets
        network = self._match_outputs(self._build_network(rows, targets.outputs), targets.outputs)
        if not self.uses_dropout:  # cached outputs would skip the frozen layers' dropout
            network = cache_frozen_prefix(network, rows)
        design = NetworkDesign(network, network.prepare_rows(rows), problem.group)
        return NetworkScorer(design, self.uses_dropout), targets

    def _store_parameters(self, descent: Descent, is_final: bool) -> None:
        scorer = descent.scorer
        assert isinstance(scorer, NetworkScorer)
        self.report["parameters"] = scorer.design.network.parameter_count
        if is_final:
            trained_row_count = round(descent.epoch * len(descent.loader.indices))
            self.report |= compute_laziness_metrics(scorer.design, trained_row_count)
        self.fitted = self._extract_network_state()

    def _compute_scores(self, batch: Batch) -> Tensor:
        return self._get_network(batch).compute_outputs(Rows(batch))


class _PretrainedFineTune(PretrainedHead, FineTune):
    """The class of `FineTune(Pretrained(...))`. Its files name `FineTune`."""

    stored_name = "PretrainedFineTune"

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"head": FineTune.stored_name}
