"""Approximate inverse Hessians of an `Objective`, which precondition L-BFGS.

For explicit features, the Hessian of one output is Σ cᵢ·zᵢ·zᵢᵀ + penalty, with zᵢ = [xᵢ − mean, 1]
and curvatures c. Rows are sampled in proportion to c, so a nearly separable fit reads few of them.
Costs are estimates of time, in L-BFGS steps.
"""

import math
from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor

from w2s_torch.data.rows import iter_slices
from w2s_torch.solvers import linalg
from w2s_torch.solvers.features import FeatureDesign
from w2s_torch.solvers.objective import Objective
from w2s_torch.utils import blas

_MAX_FEATURES = 8192
_SHARED_ROWS_PER_FEATURE = 8  # rows per feature in the matrix that all outputs share
_OUTPUT_ROWS_PER_FEATURE = 3  # rows per feature that each output adds to it
_MAX_HESSIAN_VALUES = 2**27
BANDWIDTH_OUTPUTS = 20  # the outputs whose arithmetic takes as long as reading the features
_LOW_RANK_COST = 2.0
_INITIAL_BUDGET = 8.0  # the cost that is accepted before the first step
_MAX_SHIFT_RATIO = 1e5  # above it, a low-rank inverse needs too many steps
_MIN_CURVATURE = 1e-12
_MIN_RELATIVE_SHIFT = 1e-5  # of the trace; bounds the cancellation in the Woodbury identity


class Preconditioner(ABC):
    """An approximate inverse of the Hessian at the current point of `objective`.

    Attributes:
        is_complete: Whether it models the curvature in every direction, so that it gives a
            reliable estimate of the distance to the minimum.
        shift_ratio: The curvature that it assumes in the other directions, divided by the penalty.
            It may underestimate that distance by this factor.
    """

    is_complete: ClassVar[bool] = False
    shift_ratio: float = 1.0

    @abstractmethod
    def __call__(self, gradient: Tensor) -> Tensor:
        """Multiply a `gradient`, in the layout of `Objective.point`, by the inverse Hessian."""


def build_preconditioner(
    objective: Objective, penalty: float, gradient: Tensor, step_count: float
) -> Preconditioner:
    """Build the most accurate preconditioner that costs no more than the steps taken so far.

    Args:
        objective: The objective, at the point of the estimate.
        penalty: Its L2 penalty, which does not apply to the bias.
        gradient: Its gradient.
        step_count: The number of steps taken so far.
    """
    design, curvature = objective.design, objective.compute_curvature()
    if not isinstance(design, FeatureDesign):
        return _ScalarInverse(objective, curvature, penalty, gradient)
    assert objective.mean is not None
    if (cost := estimate_cost(objective, per_output=False)) > max(step_count, _INITIAL_BUDGET):
        inverse = _LowRankInverse(design, objective.mean, curvature, penalty)
        has_alternative = cost < math.inf and len(design) >= design.feature_count
        if not (has_alternative and inverse.shift_ratio > _MAX_SHIFT_RATIO):
            return inverse
    per_output = estimate_cost(objective, per_output=True) <= step_count
    return _CholeskyInverse(design, objective.mean, curvature, penalty, per_output)


def estimate_cost(objective: Objective, per_output: bool) -> float:
    """Estimate the cost of a complete preconditioner.

    Args:
        objective: The objective.
        per_output: Each output has its own matrix.

    Returns:
        The cost; infinite if such matrices are unavailable, redundant or too large.
    """
    design, outputs = objective.design, objective.targets.outputs
    if not isinstance(design, FeatureDesign) or design.feature_count > _MAX_FEATURES:
        return math.inf
    n, d = len(design), design.feature_count
    if per_output and (outputs == 1 or outputs * d * d > _MAX_HESSIAN_VALUES):
        return math.inf
    work = min(n, _SHARED_ROWS_PER_FEATURE * d) + d / 3
    work += per_output * outputs * (min(n, _OUTPUT_ROWS_PER_FEATURE * d) + d / 3)
    return work * d / (2 * n * (outputs + BANDWIDTH_OUTPUTS))


class _ScalarInverse(Preconditioner):
    """One scale for the weights, from the curvature along their gradient, and one for the bias."""

    def __init__(
        self, objective: Objective, curvature: Tensor, penalty: float, gradient: Tensor
    ) -> None:
        weight_gradient = gradient.clone()
        weight_gradient[objective.weight_count :].zero_()
        squared_norm = weight_gradient @ weight_gradient
        score_curvature = (curvature * objective.compute_scores(weight_gradient).square()).sum()
        total = score_curvature + penalty * squared_norm
        self.diagonal = (squared_norm / total).where(total != 0, 0).repeat(len(gradient))
        self.diagonal[objective.weight_count :] = 1 / curvature.sum(0).mean()

    def __call__(self, gradient: Tensor) -> Tensor:
        return gradient * self.diagonal


class _LowRankInverse(Preconditioner):
    """(Zᵀ·Z + μ)⁻¹ for a few sampled rows Z, applied by the Woodbury identity.

    The shift μ is the penalty plus the curvature that such a sample cannot resolve.
    """

    def __init__(
        self, design: FeatureDesign, mean: Tensor, curvature: Tensor, penalty: float
    ) -> None:
        n, outputs = curvature.shape
        sample_size = math.sqrt(2 * n * (outputs + BANDWIDTH_OUTPUTS) * _LOW_RANK_COST)
        row_curvature = curvature.mean(1) + _MIN_CURVATURE
        rows, weights = _sample_rows(row_curvature, min(sample_size, n / 3 + 1))
        self.rows = design.read_rows(rows).sub_(mean).mul_(weights.sqrt()[:, None])
        gram = blas.compute_blocked_gram(self.rows)
        unresolved = (gram.diagonal() * (1 - row_curvature[rows] / weights)).mean()
        self.shift = (penalty + unresolved).maximum(_MIN_RELATIVE_SHIFT * gram.trace())
        self.shift_ratio = float(self.shift) / penalty
        gram.diagonal().add_(self.shift)
        self.factor, self.bias_curvature = blas.cholesky(gram)[0], row_curvature.sum()

    def __call__(self, gradient: Tensor) -> Tensor:
        columns = gradient.view(self.rows.shape[1] + 1, -1).to(self.rows)
        coefficients = linalg.solve_cholesky(self.factor, blas.matmul(self.rows, columns[:-1]))
        weights = (columns[:-1] - blas.matmul(self.rows.T, coefficients)) / self.shift
        return torch.cat([weights.flatten(), columns[-1] / self.bias_curvature]).to(gradient)


class _CholeskyInverse(Preconditioner):
    """One matrix from the outputs' mean curvature, or one for each output.

    The matrix of an output is exact on its highest-curvature rows, and shared on the others.
    """

    is_complete = True

    def __init__(
        self,
        design: FeatureDesign,
        mean: Tensor,
        curvature: Tensor,
        penalty: float,
        per_output: bool,
    ) -> None:
        self.design, self.mean = design, mean
        if per_output:
            top_curvature, rows = curvature.T.topk(
                min(len(design), _OUTPUT_ROWS_PER_FEATURE * design.feature_count), sorted=False
            )
            threshold = top_curvature.amin(1)
            clipped_curvature = torch.minimum(curvature, threshold) + _MIN_CURVATURE
            shared = self._sample_hessian(clipped_curvature.mean(1))
            scales = clipped_curvature.sum(0) / clipped_curvature.mean(1).sum()
            hessian = scales[:, None, None] * shared
            for output, block in enumerate(hessian):
                block += self._sum_outer_products(
                    rows[output], top_curvature[output] - threshold[output]
                )
        else:
            hessian = self._sample_hessian(curvature.mean(1) + _MIN_CURVATURE)
        diagonal = hessian.diagonal(dim1=-2, dim2=-1)
        diagonal[..., :-1] += penalty
        is_positive_definite = False
        jitter = 10 * torch.finfo(hessian.dtype).eps
        while not is_positive_definite and jitter < 1e3:
            diagonal *= 1 + jitter
            self.factor, succeeded = blas.cholesky(hessian)
            is_positive_definite, jitter = bool(succeeded.all()), 30 * jitter

    def _sample_hessian(self, curvature: Tensor) -> Tensor:
        sample_size = _SHARED_ROWS_PER_FEATURE * self.design.feature_count
        return self._sum_outer_products(*_sample_rows(curvature, sample_size))

    def _sum_outer_products(self, rows: Tensor, weights: Tensor) -> Tensor:
        total = self.mean.new_zeros(len(self.mean) + 1, len(self.mean) + 1)
        for batch_slice in iter_slices(len(rows), self.design.batch_size):
            z = self.mean.new_ones(batch_slice.stop - batch_slice.start, len(total))
            torch.sub(self.design.read_rows(rows[batch_slice]), self.mean, out=z[:, :-1])
            z *= weights[batch_slice, None].sqrt()
            total += blas.compute_blocked_gram(z.T)
        return total

    def __call__(self, gradient: Tensor) -> Tensor:
        columns = gradient.view(self.factor.shape[-1], -1).to(self.factor)
        if self.factor.ndim == 2:
            return linalg.solve_cholesky(self.factor, columns).to(gradient).flatten()
        solutions = linalg.solve_cholesky(self.factor, columns.T[:, :, None])
        return solutions[:, :, 0].T.to(gradient).flatten()


def _sample_rows(curvature: Tensor, sample_size: float) -> tuple[Tensor, Tensor]:
    """Draw a systematic sample in proportion to [n] `curvature`; return its indices and weights."""
    probabilities = (curvature.double() * (sample_size / curvature.sum())).clamp(max=1)
    sample_counts = probabilities.cumsum(0).add(0.5).floor()
    rows = sample_counts.diff(prepend=sample_counts.new_zeros(1)).nonzero()[:, 0]
    return rows, (curvature / probabilities)[rows].to(curvature)
