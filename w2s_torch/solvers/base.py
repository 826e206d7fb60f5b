"""The solver interface and its argument validation."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from w2s_torch.data.rows import as_array
from w2s_torch.data.targets import Targets
from w2s_torch.solvers.choices import center_choices
from w2s_torch.solvers.column_scales import Scaling
from w2s_torch.solvers.design import Design
from w2s_torch.solvers.features import FeatureDesign
from w2s_torch.utils.errors import InputError, check_flag, check_type
from w2s_torch.utils.serializable import SerializableConfig


@dataclass(frozen=True)
class Solution:
    """The result of a fit, whose scores are design(weights) + bias + the targets' offset.

    Attributes:
        weights: The weights, in the shape of `Design.zeros`.
        bias: [k] intercepts; zero if none was fitted.
        report: JSON-compatible details of the fit, such as the selected penalty.
        linear_link: None if the scores are logits; otherwise the c for which c·scores estimates 2p
            − 1.
    """

    weights: Tensor
    bias: Tensor
    report: dict[str, Any] = field(default_factory=dict)
    linear_link: float | None = None

    def remove_shift(self, design: Design) -> Solution:
        """Fold the design's shift and scale into the weights and the bias.

        Args:
            design: The design that was fitted.

        Returns:
            A solution that gives the same scores on the original rows.
        """
        if not isinstance(design, FeatureDesign):
            return self
        weights, bias, report = self.weights, self.bias, self.report
        if design.shift is not None:
            bias = bias - design.shift.double() @ weights.double()
        if design.scale is not None:
            weights = weights / design.scale[:, None]
        if design.scaling:
            report = {**report, "standardized": design.scaling}
        return replace(self, weights=weights, bias=bias, report=report)


@dataclass(frozen=True)
class Solver(SerializableConfig, ABC):
    """The settings of an algorithm that fits the weights of a design."""

    @property
    def rotation_invariant(self) -> bool:
        """Whether the fit depends on the rows only through their inner products."""
        return True

    def fix_choices(self, report: Mapping[str, Any]) -> Self:
        """Fix the hyperparameters that a fit selected, so that a refit does not search again.

        Args:
            report: The `Solution.report` of a fit with this solver.

        Returns:
            A solver with the penalty, epochs and column scaling of `report`.
        """
        return self

    @abstractmethod
    def solve(self, design: Design, targets: Targets, bias: bool = True) -> Solution:
        """Fit the weights of `design`.

        Args:
            design: The map from weights to [n, k] scores.
            targets: [n, k] targets.
            bias: Fit an unpenalized intercept.

        Returns:
            The fitted weights, bias and report.

        Raises:
            InputError: The arguments are invalid, or the fit does not converge.
        """


@dataclass(frozen=True)
class ExactSolver(Solver):
    """A solver for linear designs whose solution does not depend on an optimization schedule."""

    def solve(self, design: Design, targets: Targets, bias: bool = True) -> Solution:
        """Fit the weights; see `Solver.solve`. Choices are centered, and get no bias."""
        check_problem(design, targets, bias)
        if not design.linear:
            raise InputError(f"{type(self).__name__} cannot train a network. Use GradientDescent.")
        if (layout := targets.choices) is not None:
            design, bias = center_choices(design, layout), False
            if targets.offset is not None:
                targets = replace(targets, offset=layout.center(targets.offset.double()))
        design = self._scale_columns(design, bias)
        if bias and isinstance(design, FeatureDesign):
            design = design.shift_to_origin()
        targets = targets.to(design.device, torch.float64)
        return self._solve(design, targets, bias).remove_shift(design)

    def _scale_columns(self, design: Design, bias: bool) -> Design:
        return design

    @abstractmethod
    def _solve(self, design: Design, targets: Targets, bias: bool) -> Solution: ...


def check_problem(design: Design, targets: Targets, bias: bool) -> None:
    """Validate the arguments of `Solver.solve`.

    Args:
        design: Must be a `Design`.
        targets: Must be `Targets` with as many rows as `design`.
        bias: Must be a boolean.

    Raises:
        InputError: An argument is invalid.
    """
    check_type("design", design, Design, "a Design, such as FeatureDesign(x)")
    check_type("targets", targets, Targets, "Targets")
    check_flag("bias", bias)
    if len(design) != len(targets):
        raise InputError(f"design has {len(design)} rows, and targets has {len(targets)}.")


def scale_columns(
    design: Design, standardize: Scaling | None, center: bool, is_default: bool
) -> Design:
    """Apply a solver's `standardize` setting to `design`.

    Args:
        design: The design to fit.
        standardize: A `Scaling` forces the choice. None standardizes explicit features of mixed
            scales if `is_default`.
        center: The fit centers the columns.
        is_default: The solver chooses its own penalty or learning rate.

    Returns:
        The rescaled design, or `design` if no scaling applies.

    Raises:
        InputError: `standardize` is requested and the design has no explicit columns.
    """
    if isinstance(design, FeatureDesign) and (is_default if standardize is None else standardize):
        return design.standardize(center, standardize)
    if standardize:
        raise InputError(
            f"standardize={standardize} requires the features of a LinearProbe. Omit it."
        )
    return design


type Penalty = float | Sequence[float] | None


def validate_penalty(name: str, value: Any, zero_allowed: bool) -> Penalty:
    """Validate and normalize a penalty setting.

    Args:
        name: The parameter name for the error message.
        value: None, a number or a sequence of numbers.
        zero_allowed: Accept a scalar 0.

    Returns:
        None, a float or a tuple of positive floats.

    Raises:
        InputError: `value` is empty, not numeric, not finite or not positive.
    """
    if value is None:
        return None
    array = as_array(name, value)
    if array.dtype.kind in "iuf" and array.size and array.ndim < 2:
        minimum = array.min()
        if math.isfinite(array.max()) and (
            minimum > 0 or (minimum == 0 and zero_allowed and not array.ndim)
        ):
            return tuple(array.astype(float).tolist()) if array.ndim else float(array)
    raise InputError(f"{name}={value} must be a positive number, a list of them, or None.")


@dataclass(frozen=True)
class AutoMixture(Solver):
    """Identifies a probe whose weights are the mixture of linear students that `Auto` fitted.

    The mixture depends on a teacher and on the clean rows, so features and targets alone cannot
    refit it. The probe's `report["mixture"]` holds the mixture weights.
    """

    stored_name = "AutoMixture"

    def solve(self, design: Design, targets: Targets, bias: bool = True) -> Solution:
        """Raise `InputError`, since a mixture cannot be refitted from features and targets."""
        raise InputError(
            "A probe with solver=AutoMixture() cannot be refitted from features and labels. "
            "Call weak_to_strong(data, strong=Auto()), or fit a new LinearProbe(Ridge())."
        )
