"""The expected accuracy of a ridge student on m random rows of a real pool.

No subset is sampled or fitted. The mean and covariance of each test row's scores over all subsets
follow from the cavity (leave-one-out) approximation, which assumes nothing about the distribution
of the features or the pseudolabels. For a pool of N rows, a penalty α and p = (m − 1)/(N − 1):

1. The mean fit is a ridge fit with unit penalty and row weights λᵢ = p/(α + (1 − p)·cᵢ). Here
   cᵢ = hᵢ/(λᵢ·(1 − hᵢ)), and hᵢ is row i's leverage in that fit, so λ is a fixed point.
2. Including or omitting row i perturbs its weighted residual, with covariance
   Dᵢ = gᵢ·(rᵢrᵢᵀ + Vᵢ), where gᵢ = (1 − p)/(p·(1 − hᵢ)²) and r is the residual. With H the
   hat matrix, Vᵢ = Σⱼ≠ᵢ Hᵢⱼ²·Dⱼ is due to the other rows.
3. The scores of a test row x are Gaussian, with covariance Σᵢ H(x, i)²·(1 + ρᵢ)·Dᵢ. ρᵢ is the
   relative variance of cᵢ + α over subsets, which matters at small m.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product
from typing import Any

import pandas as pd
import torch
from scipy.optimize import brentq
from torch import Tensor

from w2s_torch.data.rows import as_array, iter_slices
from w2s_torch.data.targets import Targets
from w2s_torch.data.task import Task, parse_targets
from w2s_torch.data.task_type import TaskType
from w2s_torch.solvers.base import validate_penalty
from w2s_torch.theory.components import PrincipalComponents, decompose_gram
from w2s_torch.utils import blas, memory
from w2s_torch.utils.errors import InputError, check_count, check_number, check_type
from w2s_torch.utils.progress import track_progress

_MAX_ITERATIONS = 6
_WEIGHT_TOLERANCE = 0.03  # root mean square change of the log row weights
_MIN_PENALTY = 1e-14  # relative to the total variance; replaces a penalty of 0
_MIN_ROTATED_COMPONENTS = 256
_FLUCTUATION_ROW_COUNT = 1024
_NOISE_SAMPLE_COUNT = 2**17  # over all test rows; the standard error is at most 0.14 points
_CHUNK_SIZE = 2**22  # values


def forecast_accuracy(
    pool: Any,
    pseudolabels: Any,
    test: Any,
    test_labels: Any,
    *,
    sizes: Iterable[int],
    penalties: Iterable[float],
    kernel: bool = False,
    classes: Any = None,
) -> pd.DataFrame:
    """Predict the test accuracy of ridge regression with a bias, fitted on m random pool rows.

    The result is the expectation over subsets, from the formulas in the module docstring.

    Args:
        pool: The student's [N, d] pool features, or its [N, N] kernel matrix.
        pseudolabels: [N] labels, [N, k] probabilities or label indicators, or `Targets`.
        test: [T, d] test features, or the [T, N] kernel between the test rows and the pool.
        test_labels: [T] true labels, or [T, k] indicators. Class indices if `pseudolabels` is
            `Targets`. They are used only to count correct predictions.
        sizes: The training set sizes m, each from 2 to N.
        penalties: In units of the pool's total variance. 0 is minimum-norm interpolation.
        kernel: Whether `pool` and `test` are kernel matrices.
        classes: All class values, if `pseudolabels` omits some or has a column for each.

    Returns:
        A row for each (`m`, `penalty`), with the absolute penalty `alpha`, as `Ridge` takes it, and
        the `predicted` accuracy in [0, 1]. Multilabel accuracy is the mean over the labels.

    Raises:
        InputError: An argument is invalid, the shapes do not match, or memory is insufficient.

    Examples:
        >>> x = torch.randn(900, 20, generator=torch.Generator().manual_seed(0))
        >>> y, pseudolabels = x[:, 0] > 0, x[:, 0] + x[:, 1] / 2 > 0
        >>> table = forecast_accuracy(
        ...     x[:600], pseudolabels[:600], x[600:], y[600:], sizes=[10, 200], penalties=[1]
        ... )
        >>> table["predicted"].round(1).tolist()
        [0.6, 0.9]
    """
    check_type("sizes", sizes, Iterable, "a list of integers")
    check_type("penalties", penalties, Iterable, "a list of numbers")
    sizes, penalties = list(sizes), list(penalties)
    for penalty in penalties:
        check_number("penalties", penalty)
        validate_penalty("penalties", penalty, True)
    task, targets = _parse_pseudolabels(pseudolabels, classes)
    for size in sizes:
        check_count("sizes", size, minimum=2)
        if size > len(targets):
            raise InputError(f"sizes has {size}, but there are {len(targets):,} pseudolabels.")
    components = PrincipalComponents.from_pool(pool, kernel)
    if len(targets) != len(components.coordinates):
        raise InputError(
            f"pseudolabels has {len(targets)} rows, and pool has {len(components.coordinates)}."
        )
    test_coordinates = components.project_rows("test", test)
    class_indices = _encode_test_labels(test_labels, task, len(test_coordinates))
    memory.require_memory(
        32 * len(targets) * targets.outputs**2,
        f"The covariances of {targets.outputs:,} outputs in {len(targets):,} rows",
        "Use fewer pool rows or classes.",
    )

    y, records = targets.regression_targets.detach().cpu().double(), []
    for m, penalty in track_progress(list(product(sizes, penalties)), "Forecast"):
        alpha = max(penalty, _MIN_PENALTY) * components.total_variance
        fit = _solve_mean_fit(components, (m - 1) / (len(y) - 1), alpha)
        accuracy = _predict_accuracy(fit, y, test_coordinates, class_indices, task.type)
        records.append((m, float(penalty), penalty * components.total_variance, accuracy))
    return pd.DataFrame(records, columns=["m", "penalty", "alpha", "predicted"])


def _parse_pseudolabels(pseudolabels: Any, classes: Any) -> tuple[Task, Targets]:
    if not isinstance(pseudolabels, Targets):
        return parse_targets(pseudolabels, classes=classes)
    if not (classes is None and pseudolabels.weights is None and pseudolabels.offset is None):
        raise InputError("With Targets as pseudolabels, classes, weights and offset must be None.")
    is_multilabel = pseudolabels.task_type is TaskType.MULTILABEL and pseudolabels.outputs > 1
    return Task(tuple(range(max(pseudolabels.outputs, 2))), is_multilabel), pseudolabels


def _encode_test_labels(test_labels: Any, task: Task, row_count: int) -> Tensor:
    labels = as_array("test_labels", test_labels)
    shape = (row_count, task.outputs) if task.multilabel else (row_count,)
    if labels.shape != shape:
        raise InputError(f"test_labels has shape {list(labels.shape)}; expected {list(shape)}.")
    indices = {
        value: index for index, value in enumerate((0, 1) if task.multilabel else task.classes)
    }
    try:
        return torch.tensor([indices[value] for value in labels.ravel().tolist()]).view(shape)
    except KeyError as error:
        raise InputError(
            f"test_labels has {error}, which is not a class of pseudolabels. "
            "Remove those rows, or list all classes in classes=."
        ) from error


class _WeightedBasis:
    """The principal axes of the pool under row weights of mean 1, and the bias as the last axis.

    Only the leading `rotated_count` axes are recomputed. The others are shrunk so strongly that
    their coupling is negligible, so they are only rescaled.
    """

    def __init__(
        self, components: PrincipalComponents, weights: Tensor, rotated_count: int
    ) -> None:
        self.weights, self.rotated_count = weights, rotated_count
        self.mean = weights @ components.coordinates / len(weights)
        rows = (components.coordinates - self.mean).mul_(weights.sqrt()[:, None])
        leading_values, self.rotation = (
            decompose_gram(rows[:, :rotated_count].T)
            if rotated_count
            else (rows.new_empty(0), rows.new_empty(0, 0))
        )
        self.eigenvalues = torch.cat([leading_values, rows[:, rotated_count:].square().sum(0)])
        self.vectors = self._normalize_rows(rows, weights.sqrt())

    def project_rows(self, coordinates: Tensor) -> Tensor:
        return self._normalize_rows(coordinates - self.mean, coordinates.new_ones(len(coordinates)))

    def compute_shrinkage(self, kappa: float) -> Tensor:
        """Return the factor by which ridge scales each axis; it is 1 for the bias."""
        return torch.cat([self.eigenvalues / (self.eigenvalues + kappa), self.mean.new_ones(1)])

    def _normalize_rows(self, rows: Tensor, bias_column: Tensor) -> Tensor:
        leading = blas.matmul(rows[:, : self.rotated_count], self.rotation)
        columns = torch.cat([leading, rows[:, self.rotated_count :], bias_column[:, None]], 1)
        return columns.div_(torch.cat([self.eigenvalues, self.weights.sum()[None]]).sqrt())


@dataclass(frozen=True)
class _MeanFit:
    """The weighted ridge fit whose hat matrix is vectors·diag(shrinkage)·vectorsᵀ."""

    basis: _WeightedBasis
    shrinkage: Tensor
    leverages: Tensor
    inclusion_probability: float


def _solve_mean_fit(components: PrincipalComponents, p: float, alpha: float) -> _MeanFit:
    """Iterate λ = weights/κ to its fixed point, solving for the scale κ exactly at each step."""
    weights, rotated_count = components.coordinates.new_ones(len(components.coordinates)), 0
    for _ in range(_MAX_ITERATIONS):
        basis = _WeightedBasis(components, weights, rotated_count)
        squares = basis.vectors.square()
        kappa = alpha if p == 1 else _solve_kappa(basis, weights @ squares, p, alpha)
        shrinkage = basis.compute_shrinkage(kappa)
        leverages = squares @ shrinkage
        cavity_variances = kappa / weights * leverages / (1 - leverages).clamp(min=1e-6)
        weights = 1 / (alpha + (1 - p) * cavity_variances)
        weights /= weights.mean()
        if (weights / basis.weights).log().square().mean().sqrt() < _WEIGHT_TOLERANCE:
            break
        rotated_count = max(_MIN_ROTATED_COMPONENTS, round(3 * p * len(weights)))
    return _MeanFit(basis, shrinkage, leverages, p)


def _solve_kappa(basis: _WeightedBasis, axis_weights: Tensor, p: float, alpha: float) -> float:
    """Solve Σ hᵢ + α·Σ λᵢ·(1 − hᵢ) = p·N, the sum of the rows' fixed-point equations."""
    row_count = len(basis.weights)

    def compute_residual(log_kappa: float) -> float:
        shrinkage = basis.compute_shrinkage(kappa := math.exp(log_kappa))
        unexplained = max(row_count - float(shrinkage @ axis_weights), 0)
        return float(shrinkage.sum()) + alpha / kappa * unexplained - p * row_count

    upper_bound = 2 * (float(basis.eigenvalues.sum()) + alpha * row_count) / (p * row_count - 1)
    return math.exp(brentq(compute_residual, math.log(alpha) - 20, math.log(upper_bound)))


def _compute_cavity_fluctuations(fit: _MeanFit, gains: Tensor) -> Tensor:
    """Return ρᵢ = Σⱼ≠ᵢ Hᵢⱼ⁴·gⱼ/(p·(1 − hᵢ))², estimating the sum from a fixed sample of rows j."""
    vectors, p = fit.basis.vectors.float(), fit.inclusion_probability
    generator = torch.Generator().manual_seed(0)
    indices = torch.randperm(len(vectors), generator=generator)[:_FLUCTUATION_ROW_COUNT]
    hat_columns = blas.matmul(vectors, (vectors[indices] * fit.shrinkage.float()).T)
    hat_columns[indices, torch.arange(len(indices))] = 0
    sums = hat_columns.square_().square_() @ gains[indices].float() * (len(vectors) / len(indices))
    return sums / (p * (1 - fit.leverages.clamp(max=p))).square().clamp(min=1e-24)


def _compute_row_covariances(fit: _MeanFit, residuals: Tensor) -> Tensor:
    """Return the [N, k²] covariances Dᵢ, taking each Vᵢ as Σⱼ≠ᵢ Hᵢⱼ² times one shared matrix."""
    p, leverages = fit.inclusion_probability, fit.leverages
    gains = (1 - p) / p / (1 - leverages.clamp(max=p)).square().clamp(min=1e-24)
    couplings = fit.basis.vectors.square() @ fit.shrinkage.square() - leverages.square()
    # At the fixed point hᵢ ≤ p, so that gᵢ·Σⱼ≠ᵢ Hᵢⱼ² ≤ 1. Rows with rare features converge slowly.
    couplings = couplings.minimum(1 / gains).clamp_(min=1e-30)
    direct = (residuals[:, :, None] * residuals[:, None, :]).flatten(1).mul_(gains[:, None])
    shares = couplings / couplings.sum()
    feedback = float(shares @ (gains * couplings))  # reaches 1 at the interpolation threshold
    direct.addr_(gains * couplings, shares @ direct / max(1 - feedback, 1e-6))
    fluctuations = _compute_cavity_fluctuations(fit, gains).clamp_(max=1)  # a first-order term
    return direct.mul_(1 + fluctuations[:, None])


def _predict_accuracy(
    fit: _MeanFit, y: Tensor, test: Tensor, class_indices: Tensor, task_type: TaskType
) -> float:
    vectors, shrinkage, k = fit.basis.vectors, fit.shrinkage[:, None], y.shape[1]
    y = y * fit.basis.weights.sqrt()[:, None]
    coefficients = shrinkage * (vectors.T @ y)
    # One Jacobi step corrects for the coupling of the axes that were not recomputed.
    coefficients = shrinkage * (coefficients + vectors.T @ (y - vectors @ coefficients))
    row_covariances = _compute_row_covariances(fit, y - vectors @ coefficients).float()
    shrunk_vectors = (vectors * fit.shrinkage).float()

    generator, correct_count = torch.Generator().manual_seed(0), 0
    sample_count = math.ceil(_NOISE_SAMPLE_COUNT / len(test))
    for rows in iter_slices(len(test), max(_CHUNK_SIZE // max(len(y), k * sample_count), 1)):
        projected = fit.basis.project_rows(test[rows])
        hat_rows = blas.matmul(projected.float(), shrunk_vectors.T)
        covariances = blas.matmul(hat_rows.square_(), row_covariances).reshape(-1, k, k)
        variances, axes = torch.linalg.eigh(covariances.double())
        noise = torch.randn(len(axes), sample_count, k, generator=generator)
        noise = (noise * variances.clamp(min=0).sqrt()[:, None]) @ axes.mT
        scores = (projected @ coefficients)[:, None] + noise
        expected = class_indices[rows].repeat_interleave(sample_count, 0)
        correct_count += int((task_type.predict_indices(scores.flatten(0, 1)) == expected).sum())
    return correct_count / (sample_count * class_indices.numel())
