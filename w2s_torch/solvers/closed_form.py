"""Minimum-norm interpolation, ridge and averaging."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from w2s_torch.data.targets import Targets
from w2s_torch.solvers import linalg
from w2s_torch.solvers.base import ExactSolver, Penalty, Solution, scale_columns, validate_penalty
from w2s_torch.solvers.choices import compute_leave_question_out_errors
from w2s_torch.solvers.column_scales import Scaling, check_scaling
from w2s_torch.solvers.design import Design, compute_weighted_mean
from w2s_torch.solvers.features import FeatureDesign
from w2s_torch.solvers.kernel import KernelDesign
from w2s_torch.solvers.losses import Squared
from w2s_torch.solvers.normal_equations import DualEquations, NormalEquations
from w2s_torch.solvers.penalized import minimize_penalized
from w2s_torch.utils import blas
from w2s_torch.utils.errors import InputError, check_type
from w2s_torch.utils.serializable import ABSENT_VALUE

_GRID_SIZE = 32
_DEFAULT_MIN_EXPONENT, _MIN_EXPONENT = -8.0, -12.0  # base 10, relative to total variance
# Dual weights are a sum of rows. Up to this cancellation, float32 scores are accurate to 10⁻⁴.
_MAX_CANCELLATION = 2e4
_REFINEMENT_TOLERANCE = 1e-3  # the remaining relative error is about its square


@dataclass(frozen=True)
class MinNorm(ExactSolver):
    """Minimum-norm least squares, W = X⁺·y with y = 2p − 1, which interpolates if possible.

    Computed in float64 for any feature dtype. If X is rank deficient, singular values below about
    2·10⁻⁷ of the largest are treated as zero.

    Examples:
        >>> from w2s_torch import LinearProbe
        >>> probe = LinearProbe(MinNorm(), bias=False).fit([[1.0, 0.0], [0.0, 2.0]], [0, 1])
        >>> probe.weight.round(decimals=3).tolist()
        [[-1.0, 0.5]]
    """

    stored_name = "MinNorm"

    def _solve(self, design: Design, targets: Targets, bias: bool) -> Solution:
        return _solve_with_penalty(_to_float64(design), targets, bias, 0.0)

    def solve_stack(self, x: Tensor, y: Tensor) -> Tensor:
        """Solve a batch of independent problems without a bias.

        Args:
            x: [..., n, d] features.
            y: [..., n, k] regression targets.

        Returns:
            [..., d, k] float64 weights.

        Raises:
            InputError: The shapes do not match.
        """
        return _solve_stack(x, y, 0.0)


@dataclass(frozen=True)
class Ridge(ExactSolver):
    """Ridge regression on y = 2p − 1, as in scikit-learn's `RidgeClassifier`.

    Minimizes Σ wᵢ·|yᵢ − Wᵀxᵢ − b|² + alpha·|W|².

    Attributes:
        alpha: The penalty, or a grid from which the value with the lowest exact leave-one-out error
            is selected. None is a grid of 32 values from 10⁻⁸ to 1 times Σ wᵢ·|xᵢ − mean|², or from
            as low as 10⁻¹² if most eigenvalues are that small. A design with neither a covariance
            nor a Gram matrix uses k-fold cross-validation.
        standardize: Divide each column by its standard deviation before the fit. None does so only
            if `alpha` is None and the columns have mixed scales. The weights are returned for the
            original columns. "outliers" gives all but the outlier columns one divisor.

    Examples:
        >>> from w2s_torch import LinearProbe
        >>> probe = LinearProbe(Ridge(alpha=2.0)).fit([[-1.0], [1.0]], [0, 1])
        >>> round(probe.weight.item(), 3)
        0.5
    """

    stored_name = "Ridge"

    alpha: Penalty = None
    standardize: Scaling | None = field(default=None, metadata={ABSENT_VALUE: False})

    def __post_init__(self) -> None:
        object.__setattr__(self, "alpha", validate_penalty("alpha", self.alpha, zero_allowed=True))
        check_scaling("standardize", self.standardize)

    def fix_choices(self, report: Mapping[str, Any]) -> Self:
        """Return a solver with the `alpha` and the column scaling that `report` records."""
        return replace(self, alpha=report["alpha"], standardize=report.get("standardized", False))

    def _scale_columns(self, design: Design, bias: bool) -> Design:
        return scale_columns(design, self.standardize, bias, is_default=self.alpha is None)

    def _solve(self, design: Design, targets: Targets, bias: bool) -> Solution:
        if self.alpha is None or isinstance(self.alpha, tuple):
            return _solve_with_best_penalty(_to_float64(design), targets, bias, self.alpha)
        assert isinstance(self.alpha, float)
        solution = _solve_with_penalty(
            design if self.alpha else _to_float64(design), targets, bias, self.alpha
        )
        return replace(solution, report={**solution.report, "alpha": self.alpha})

    def solve_stack(self, x: Tensor, y: Tensor) -> Tensor:
        """Solve a batch of independent problems without a bias.

        Args:
            x: [..., n, d] features.
            y: [..., n, k] regression targets.

        Returns:
            [..., d, k] float64 weights.

        Raises:
            InputError: `alpha` is not one number, `standardize` is set, or the shapes do not match.
        """
        if not isinstance(self.alpha, float):
            raise InputError("solve_stack requires one penalty. Use Ridge(alpha=NUMBER).")
        if self.standardize:
            raise InputError("solve_stack does not support standardize=True. Omit it.")
        return _solve_stack(x, y, self.alpha)


@dataclass(frozen=True)
class Averaging(ExactSolver):
    """The averaging estimator W = Xᵀ·y/n, the direction of the first gradient step.

    With a bias, X and y are centered and W is rescaled by its least-squares coefficient, so that
    the weights and the bias have the same scale.

    Examples:
        >>> from w2s_torch import LinearProbe
        >>> probe = LinearProbe(Averaging(), bias=False).fit([[-1.0], [3.0]], [0, 1])
        >>> probe.weight.item()
        2.0
    """

    stored_name = "Averaging"

    def _solve(self, design: Design, targets: Targets, bias: bool) -> Solution:
        design = _to_float64(design)
        y, row_weights = targets.residual_targets, targets.row_weights
        normalized_weights = (row_weights / row_weights.sum())[:, None]
        mean_y = compute_weighted_mean(y, row_weights) * bias
        with blas.use_numpy_threads(isinstance(design, FeatureDesign)):
            weights = design.backward((y - mean_y).mul_(normalized_weights))
            if isinstance(design, FeatureDesign):
                design.check_statistic(weights)
            scores = design.forward(weights, targets.outputs).double()
        mean_score = compute_weighted_mean(scores, row_weights) * bias
        score_variance = float(scores.sub_(mean_score).norm(dim=1).square() @ normalized_weights)
        scale = (
            float(scores.mul_(y).sum(1) @ normalized_weights) / score_variance
            if score_variance
            else 1.0
        )
        link = Squared().get_linear_link(targets)
        if bias or targets.offset is not None:
            return Solution(scale * weights, mean_y - scale * mean_score, linear_link=link)
        return Solution(weights, mean_y, linear_link=link and scale)

    def solve_stack(self, x: Tensor, y: Tensor) -> Tensor:
        """Compute Xᵀ·y/n for a batch of independent problems.

        Args:
            x: [..., n, d] features.
            y: [..., n, k] regression targets.

        Returns:
            [..., d, k] weights.

        Raises:
            InputError: The shapes do not match.
        """
        _check_stack(x, y)
        return x.mT @ y / x.shape[-2]


def _to_float64(design: Design) -> Design:
    return design.with_options(torch.float64) if isinstance(design, FeatureDesign) else design


def _check_stack(x: Tensor, y: Tensor) -> None:
    check_type("x", x, Tensor, "a tensor")
    check_type("y", y, Tensor, "a tensor")
    if min(x.ndim, y.ndim) < 2 or x.shape[-2] != y.shape[-2]:
        raise InputError(
            f"x and y must have shapes [..., n, d] and [..., n, k], "
            f"not {list(x.shape)} and {list(y.shape)}."
        )


def _solve_stack(x: Tensor, y: Tensor, penalty: float) -> Tensor:
    _check_stack(x, y)
    x, y = x.double(), y.double()
    if x.shape[-2] > x.shape[-1]:
        return linalg.RegularizedInverse(blas.compute_gram(x.mT), penalty)(x.mT @ y)
    return x.mT @ linalg.RegularizedInverse(blas.compute_gram(x), penalty)(y)


def _solve_with_penalty(design: Design, targets: Targets, bias: bool, penalty: float) -> Solution:
    """Solve in the design's dtype, and again in float64 if iterative refinement fails."""
    if not isinstance(design, FeatureDesign | KernelDesign):
        return minimize_penalized(design, targets, bias, Squared(), penalty)
    with blas.use_numpy_threads():
        equations = NormalEquations.from_design(
            design, targets.residual_targets, targets.row_weights, bias
        )
        inverse = linalg.RegularizedInverse(equations.matrix, penalty, equations.cancellation_scale)
        solution = inverse(equations.right_hand_side)
        cancellation = equations.total_variance * solution.norm() / equations.right_hand_side.norm()
        if isinstance(equations, DualEquations) and cancellation > _MAX_CANCELLATION:
            equations.design = _to_float64(design)
        if design.dtype == torch.float64 or _refine_solution(equations, inverse, solution, penalty):
            return _build_solution(equations, solution, targets)
    return _solve_with_penalty(_to_float64(design), targets, bias, penalty)


def _refine_solution(
    equations: NormalEquations, inverse: linalg.RegularizedInverse, solution: Tensor, penalty: float
) -> bool:
    """Apply iterative refinement to `solution` in place, and return whether it converged.

    The residual is computed from the rows, not from their rounded Gram matrix, so each correction
    both estimates the error and reduces it.
    """
    max_error = 0.0 if inverse.is_singular.any() else 0.1
    while max_error:
        fitted = equations.design.forward(equations.recover_weights(solution), equations.y.shape[1])
        correction = inverse(
            equations.build_right_hand_side(equations.y - fitted) - penalty * solution
        )
        error = float(correction.norm() / solution.norm())
        if not error < max_error:
            break
        solution += correction
        if error < _REFINEMENT_TOLERANCE:
            return True
        max_error = error / 10
    return False


def _solve_with_best_penalty(
    design: Design, targets: Targets, bias: bool, grid: tuple[float, ...] | None
) -> Solution:
    if not isinstance(design, FeatureDesign | KernelDesign):
        result = minimize_penalized(design, targets, bias, Squared(), grid)
        return replace(result, report={**result.report, "alpha": result.report["penalty"]})
    with blas.use_numpy_threads():
        if isinstance(design, FeatureDesign) and len(design) <= design.feature_count:
            design = design.materialize()  # one conversion serves three passes
        equations = NormalEquations.from_design(
            design, targets.residual_targets, targets.row_weights, bias
        )
        form = equations.reduced_form if targets.choices is None else equations.diagonal_form
        penalties = (
            _build_default_grid(form.eigenvalues, equations.total_variance)
            if grid is None
            else torch.tensor(grid, dtype=torch.float64)
        )
        penalties = penalties.to(design.device)
        if targets.choices is None:
            errors = equations.compute_leave_one_out_errors(penalties)
        else:
            errors = compute_leave_question_out_errors(equations, targets.choices, penalties)
        errors = (errors / targets.row_weights.sum()).nan_to_num(torch.inf, torch.inf)
        alpha = float(penalties[int(errors.argmin())])
        result = _build_solution(
            equations, equations.solve_with_spectrum(equations.right_hand_side, alpha), targets
        )
    penalty_path = {"alphas": penalties.tolist(), "left_out_errors": errors.tolist()}
    return replace(result, report={**result.report, "alpha": alpha, **penalty_path})


def _build_default_grid(eigenvalues: Tensor, total_variance: float) -> Tensor:
    """Build a penalty grid that extends below the median eigenvalue, even if a few dominate."""
    if not total_variance > 0:  # constant features, whose rounding errors may sum to less than 0
        eigenvalues, total_variance = eigenvalues[:0], 1.0
    median_eigenvalue = (
        float(eigenvalues[eigenvalues > 0].median()) if eigenvalues.any() else total_variance
    )
    min_exponent = max(
        min(math.log10(0.1 * median_eigenvalue / total_variance), _DEFAULT_MIN_EXPONENT),
        _MIN_EXPONENT,
    )
    return torch.logspace(min_exponent, 0, _GRID_SIZE, dtype=torch.float64) * total_variance


def _build_solution(equations: NormalEquations, solution: Tensor, targets: Targets) -> Solution:
    weights = equations.recover_weights(solution)
    report = {"form": "dual" if isinstance(equations, DualEquations) else "primal"}
    bias = equations.compute_bias(weights, equations.y)
    return Solution(weights, bias, report, Squared().get_linear_link(targets))
