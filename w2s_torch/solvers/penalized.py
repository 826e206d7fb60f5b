"""Convex fits at a given penalty, or at a cross-validated one."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from w2s_torch.data.targets import Targets
from w2s_torch.solvers.base import Penalty, Solution
from w2s_torch.solvers.cross_validation import cross_validate
from w2s_torch.solvers.design import Design, compute_weighted_mean
from w2s_torch.solvers.features import FeatureDesign
from w2s_torch.solvers.kernel import KernelDesign
from w2s_torch.solvers.lbfgs import LBFGS, MAX_STEPS
from w2s_torch.solvers.losses import ConvexLoss
from w2s_torch.solvers.preconditioner import BANDWIDTH_OUTPUTS
from w2s_torch.utils import blas
from w2s_torch.utils.errors import InputError

_MAX_FLOAT32_GAP = 1e-5  # relative to the objective; above it, the fit resumes in float64
_MAX_ACCEPTED_GAP = 1e-2  # relative to the loss at zero weights; above it, the fit raises an error
_MAX_SMALL_PROBLEM_SIZE = 2**20  # rows × weights
_TYPICAL_STEPS = 40


def minimize_penalized(
    design: Design,
    targets: Targets,
    bias: bool,
    loss: ConvexLoss,
    penalty: Penalty,
    folds: int = 5,
    tolerance: float | None = None,
) -> Solution:
    """Minimize Σ wᵢ·lossᵢ + ½·penalty·|W|² with L-BFGS.

    Kernels, and features with fewer rows than columns, are fitted on a factor of the Gram matrix.
    At one penalty, many such rows are first tried without it.

    Args:
        design: A linear design with n rows.
        targets: [n, k] targets.
        bias: Fit an intercept.
        loss: The loss of each row.
        penalty: The L2 penalty. A grid, or None for the default grid, is cross-validated.
        folds: The number of cross-validation folds.
        tolerance: The relative gap at which to stop; None depends on the problem size.

    Returns:
        The solution, with `form`, `penalty` and `iterations` in its report.

    Raises:
        InputError: The fit overflows or does not converge.
    """
    if isinstance(design, FeatureDesign) and len(design) < design.feature_count:
        if isinstance(penalty, float) and (max_steps := _count_primal_steps(design, targets)):
            with suppress(InputError):  # the Gram matrix solves an ill-conditioned problem
                return _minimize_primal(
                    design, targets, bias, loss, penalty, folds, tolerance, max_steps
                )
        with blas.use_numpy_threads():
            float64_design: Design = design.with_options(torch.float64)
            gram = design.with_options(torch.float64).compute_gram()
            kernel_design = KernelDesign(gram, group=design.group)
            factor_design, to_dual = kernel_design.to_feature_design(center=bias)
        assert isinstance(factor_design, FeatureDesign)
        factor_design = factor_design.with_options(design.dtype)
    elif isinstance(design, KernelDesign):
        float64_design, (factor_design, to_dual) = design, design.to_feature_design(center=bias)
    else:
        return _minimize_primal(design, targets, bias, loss, penalty, folds, tolerance)
    solution = _minimize_primal(factor_design, targets, bias, loss, penalty, folds, tolerance)
    with blas.use_numpy_threads():
        weights = float64_design.backward(to_dual(solution.weights))
        score_difference = factor_design.forward(
            solution.weights, targets.outputs
        ) - design.forward(weights, targets.outputs)
    bias_correction = compute_weighted_mean(score_difference, targets.row_weights) * bias
    return replace(
        solution,
        weights=weights,
        bias=solution.bias + bias_correction,
        report={**solution.report, "form": "dual"},
    )


def _is_small(design: Design, targets: Targets) -> bool:
    return len(design) * design.zeros(targets.outputs).numel() <= _MAX_SMALL_PROBLEM_SIZE


def _count_primal_steps(design: FeatureDesign, targets: Targets) -> int:
    """Return the number of steps to try on wide features before computing their Gram matrix."""
    n, d = len(design), design.feature_count
    break_even_steps = n * (d + n / 3) / (2 * (d - n) * (targets.outputs + BANDWIDTH_OUTPUTS / 2))
    if _is_small(design, targets) or break_even_steps < _TYPICAL_STEPS / 2:
        return 0
    return min(int(break_even_steps) + 2 * _TYPICAL_STEPS, MAX_STEPS)


def _minimize_primal(
    design: Design,
    targets: Targets,
    bias: bool,
    loss: ConvexLoss,
    penalty: Penalty,
    folds: int,
    tolerance: float | None,
    max_steps: int = MAX_STEPS,
) -> Solution:
    """Fit small problems in float64, and large ones in float32 and then in their own dtype.

    A fit also resumes in float64 if rounding error stops it early in float32.
    """
    fast_design = design
    is_small = _is_small(design, targets)
    if isinstance(design, FeatureDesign):
        design = design.with_options(torch.float64 if is_small else None)
        fast_design = design.with_options(None if is_small else torch.float32).materialize()
    tolerance = tolerance or (1e-12 if is_small else 5e-8)
    report: dict[str, Any] = {"form": "primal"}
    with blas.use_numpy_threads(
        isinstance(fast_design, FeatureDesign) and fast_design.dtype == torch.float64
    ):
        start = None
        if penalty is None or isinstance(penalty, Sequence):
            path_report, start = cross_validate(fast_design, targets, bias, loss, penalty, folds)
            report, penalty = report | path_report, float(path_report["penalty"])
        optimizer = LBFGS(fast_design, targets, bias, loss)
        if start is not None:
            optimizer.objective.move_to(start)
        optimizer.minimize(penalty, tolerance, max_steps)
    needs_float64 = optimizer.gap > max(tolerance, _MAX_FLOAT32_GAP) * optimizer.value
    if needs_float64 and isinstance(design, FeatureDesign):
        design = design.with_options(torch.float64)
    if fast_design.dtype != design.dtype:
        with blas.use_numpy_threads():
            optimizer = LBFGS(design, targets, bias, loss, warm_start=optimizer)
            optimizer.minimize(penalty, tolerance, max_steps)
    initial_loss = float(loss(torch.zeros_like(targets.values), targets) @ targets.row_weights)
    if optimizer.gap > max(tolerance, _MAX_ACCEPTED_GAP) * max(initial_loss, optimizer.value):
        raise InputError(
            f"Rounding error stopped the fit at penalty {penalty:.3g} far from its minimum. "
            "Use a stronger penalty, or standardize the features."
        )
    weights, intercept = optimizer.objective.get_weights_and_bias()
    if bias and targets.task_type.uses_softmax and loss.shift_invariant:
        intercept = intercept - intercept.mean()
    report |= {"penalty": penalty, "iterations": optimizer.iterations}
    return Solution(weights, intercept, report, loss.get_linear_link(targets))
