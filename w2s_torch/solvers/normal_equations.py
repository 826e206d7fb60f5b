"""Penalized least squares, Σ wᵢ·|yᵢ − Wᵀxᵢ − b|² + α·|W|², in its primal and its dual form."""

from abc import ABC, abstractmethod
from functools import cached_property

import torch
from torch import Tensor

from w2s_torch.data.rows import iter_slices
from w2s_torch.solvers import linalg
from w2s_torch.solvers.design import Design, center_residual, compute_weighted_mean
from w2s_torch.solvers.features import FeatureDesign, get_block_values
from w2s_torch.solvers.kernel import KernelDesign
from w2s_torch.solvers.reduced_forms import DiagonalForm, ReducedForm, TridiagonalForm
from w2s_torch.utils import blas
from w2s_torch.utils.progress import track_progress

_HIGH_LEVERAGE = 0.9


class NormalEquations(ABC):
    """The system (matrix + α·I)·solution = right_hand_side, reusable across penalties and targets.

    Args:
        design: A linear design with n rows.
        y: [n, k] float64 regression targets.
        row_weights: [n] float64 row weights.
        bias: Fit an intercept, by centering the rows and the targets.

    Attributes:
        matrix: The centered, weighted covariance [d, d] or Gram matrix [n, n], in float64.
        right_hand_side: The right-hand side for `y`.
        cancellation_scale: The magnitude of the term that centering subtracted from a Gram matrix.
    """

    matrix: Tensor
    right_hand_side: Tensor
    cancellation_scale: float = 0.0
    coupled_outputs: int = 1

    def __init__(self, design: Design, y: Tensor, row_weights: Tensor, bias: bool) -> None:
        self.design, self.y, self.row_weights, self.has_bias = design, y, row_weights, bias

    @staticmethod
    def from_design(
        design: FeatureDesign | KernelDesign, y: Tensor, row_weights: Tensor, bias: bool
    ) -> NormalEquations:
        """Build the smaller of the primal and the dual system.

        Args:
            design: Explicit features or a kernel, with n rows.
            y: [n, k] float64 regression targets.
            row_weights: [n] float64 row weights.
            bias: Fit an intercept.

        Returns:
            The primal equations for features with n > d, and the dual equations otherwise.
        """
        if isinstance(design, FeatureDesign) and len(design) > design.feature_count:
            return PrimalEquations(design, y, row_weights, bias)
        return DualEquations(design, y, row_weights, bias)

    @abstractmethod
    def build_right_hand_side(self, y: Tensor) -> Tensor:
        """Build the right-hand side for other [n, k] targets `y`."""

    @abstractmethod
    def recover_weights(self, solution: Tensor) -> Tensor:
        """Convert a `solution` of the equations to the design's weights."""

    @abstractmethod
    def compute_leave_one_out_errors(self, penalties: Tensor) -> Tensor:
        """Compute the exact leave-one-out error Σ wᵢ·|yᵢ − f₋ᵢ(xᵢ)|², where f₋ᵢ omits row i.

        Args:
            penalties: [m] positive values of α.

        Returns:
            [m] errors.
        """

    @property
    def total_variance(self) -> float:
        """The weighted total variance Σ wᵢ·|xᵢ − mean|²."""
        return float(self.matrix.trace())

    @cached_property
    def spectrum(self) -> tuple[Tensor, Tensor]:
        """The ascending eigenvalues of `matrix`, and its eigenvectors."""
        return linalg.decompose_symmetric(self.matrix, self.cancellation_scale)

    @property
    def diagonal_form(self) -> DiagonalForm:
        """The `spectrum`, whose null space a primal right-hand side has no component in."""
        return DiagonalForm(*self.spectrum, ignore_null_space=isinstance(self, PrimalEquations))

    @cached_property
    def reduced_form(self) -> ReducedForm:
        """The fastest reduction of `matrix`; in float32 only if the design is, and if accurate."""
        is_tridiagonal = TridiagonalForm.is_faster(self.matrix, len(self.y))
        if not is_tridiagonal or self.coupled_outputs > 1 or "spectrum" in vars(self):
            return self.diagonal_form
        if self.design.dtype == torch.float32:
            form = TridiagonalForm(self.matrix.float(), self.cancellation_scale)
            if form.is_accurate(0.0):
                return form
        return TridiagonalForm(self.matrix, self.cancellation_scale)

    def _select_form(self, penalties: Tensor) -> ReducedForm:
        form = self.reduced_form
        if isinstance(form, TridiagonalForm) and not form.is_accurate(float(penalties.min())):
            return self.diagonal_form
        return form

    def solve_with_spectrum(self, right_hand_side: Tensor, penalty: float) -> Tensor:
        """Solve the equations with two matrix products, using the cached `reduced_form`.

        Args:
            right_hand_side: [r, k] values, for an [r, r] `matrix`.
            penalty: The value of α.

        Returns:
            The [r, k] solution. Its component in the null space of `matrix`, if any, does not
            affect `recover_weights`.
        """
        penalties = self.matrix.new_full((1,), penalty)
        form = self._select_form(penalties)
        if isinstance(form, DiagonalForm):
            form = DiagonalForm(*self.spectrum, ignore_null_space=True)
        coordinates = form.solve(form.to_coordinates(right_hand_side), penalties)
        return form.from_coordinates(coordinates[:, 0])

    def compute_leverages(self, penalty: float) -> Tensor:
        """Compute the [n] diagonal of the hat matrix at `penalty`, without a bias or weights."""
        penalties = self.matrix.new_full((1,), penalty)
        form = self._select_form(penalties)
        if isinstance(self, PrimalEquations):
            projections = self.design.forward(form.basis, len(form.basis))
            return form.compute_quadratic_forms(projections, penalties)[:, 0]
        return 1 - penalty * form.compute_quadratic_forms(form.basis, penalties)[:, 0]

    def compute_bias(self, weights: Tensor, y: Tensor) -> Tensor:
        """Compute the optimal [k] bias for `weights` and [n, k] targets `y`, or zeros."""
        if not self.has_bias:
            return y.new_zeros(y.shape[1])
        return compute_weighted_mean(y, self.row_weights) - self._compute_mean_score(
            weights, y.shape[1]
        )

    def _compute_mean_score(self, weights: Tensor, outputs: int) -> Tensor:
        return compute_weighted_mean(
            self.design.forward(weights, outputs).double(), self.row_weights
        )

    def _center(self, y: Tensor) -> Tensor:
        return y - compute_weighted_mean(y, self.row_weights) if self.has_bias else y


class PrimalEquations(NormalEquations):
    """The d × d normal equations, accumulated in one pass over the rows."""

    design: FeatureDesign

    def __init__(self, design: FeatureDesign, y: Tensor, row_weights: Tensor, bias: bool) -> None:
        super().__init__(design, y, row_weights, bias)
        self.matrix, self.right_hand_side, self.mean = design.compute_moments(y, row_weights, bias)

    def build_right_hand_side(self, y: Tensor) -> Tensor:
        """Compute the [d, k] product Xᵀ·diag(w)·y, with `y` centered if a bias is fitted."""
        return self.design.backward(self._center(y) * self.row_weights[:, None]).double()

    def recover_weights(self, solution: Tensor) -> Tensor:
        """Return `solution`, which already is the [d, k] weights."""
        return solution

    def _compute_mean_score(self, weights: Tensor, outputs: int) -> Tensor:
        return self.mean @ weights

    def compute_leave_one_out_errors(self, penalties: Tensor) -> Tensor:
        """Compute the [m] leave-one-out errors from the residuals rᵢ/(1 − hᵢ), with leverages h.

        This takes a second pass in float32. Rows whose leverage is near 1 are recomputed in
        float64.
        """
        form, y = self._select_form(penalties), self._center(self.y)
        coordinates = form.to_coordinates(self.right_hand_side)
        unfitted = y.new_zeros(len(y), 1)  # each row's squared residual outside the fitted outputs
        if y.shape[1] > 2 * len(coordinates):  # the scores of all penalties span only d dimensions
            output_basis = torch.linalg.qr(coordinates.T).Q
            full_y, y = y, blas.matmul(y, output_basis)
            unfitted = blas.matmul(y, output_basis.T).sub_(full_y).square_().sum(1, keepdim=True)
            coordinates = coordinates @ output_basis
        coefficients = form.solve(coordinates, penalties).flatten(1)
        float64_factors = (form.basis.double(), coefficients)
        float32_factors = tuple(factor.float() for factor in float64_factors)
        total = torch.zeros_like(penalties)
        bias_leverage = self.has_bias / float(self.row_weights.sum())

        def compute_errors(
            x: Tensor, rows: Tensor, factors: tuple[Tensor, ...]
        ) -> tuple[Tensor, Tensor]:
            projections, weight = blas.matmul(x, factors[0]), self.row_weights[rows, None].to(x)
            fitted = blas.matmul(projections, factors[1]).unflatten(1, (len(penalties), -1))
            leverage = weight * (
                form.compute_quadratic_forms(projections, penalties) + bias_leverage
            )
            errors = fitted.sub_(y[rows, None].to(x)).norm(dim=2).square_().add_(unfitted[rows])
            return weight * errors / (1 - leverage).square(), leverage.amax(1)

        centered_design = self.design.with_options(torch.float32, self.mean)
        batch_size = max(
            get_block_values(y.device) // max(coefficients.shape), 256, len(coefficients) // 2
        )
        for batch_slice in track_progress(
            list(iter_slices(self.design.group.get_shard(len(y)), batch_size)), "Leave-one-out"
        ):
            rows = torch.arange(batch_slice.start, batch_slice.stop, device=y.device)
            row_errors, leverage = compute_errors(
                centered_design.read_rows(batch_slice), rows, float32_factors
            )
            has_high_leverage = ~(leverage < _HIGH_LEVERAGE)
            total += row_errors.masked_fill_(has_high_leverage[:, None], 0).sum(
                0, dtype=total.dtype
            )
            if has_high_leverage.any():
                x = self.design.read_rows(rows[has_high_leverage]) - self.mean
                total += compute_errors(x, rows[has_high_leverage], float64_factors)[0].sum(0)
        return self.design.group.all_reduce_sum(total)


class DualEquations(NormalEquations):
    """The n × n normal equations; nk × nk for a kernel whose k outputs share their weights.

    Centering makes the matrix singular along the constant vector, to which centered targets are
    orthogonal. That direction gets the eigenvalue `constant_eigenvalue`, so that the Cholesky
    factorization exists.
    """

    def __init__(
        self, design: FeatureDesign | KernelDesign, y: Tensor, row_weights: Tensor, bias: bool
    ) -> None:
        super().__init__(design, y, row_weights, bias)
        n = len(design)
        self.coupled_outputs = design.coupled_outputs if isinstance(design, KernelDesign) else 1
        gram = design.matrix.clone() if isinstance(design, KernelDesign) else design.compute_gram()
        blocks = gram.view(n, self.coupled_outputs, n, self.coupled_outputs)
        self.normalized_weights, self.sqrt_weights = (
            row_weights / row_weights.sum(),
            row_weights.sqrt(),
        )
        if bias:
            means = (self.normalized_weights @ blocks.flatten(1)).view(blocks.shape[1:])
            self.cancellation_scale = float(
                (self.normalized_weights @ means).max() * row_weights.mean()
            )
            blocks -= means
            blocks -= torch.einsum("iajb,j->iab", blocks, self.normalized_weights)[:, :, None]
        if (row_weights != 1).any():
            blocks *= self.sqrt_weights[:, None, None, None]
            blocks *= self.sqrt_weights[:, None]
        self._total_variance = float(gram.trace()) / self.coupled_outputs
        self.constant_eigenvalue = self._total_variance / n * bias
        for output in range(self.coupled_outputs if bias else 0):
            blocks[:, output, :, output].addr_(
                self.normalized_weights.sqrt(),
                self.normalized_weights.sqrt(),
                alpha=self.constant_eigenvalue,
            )
        self.matrix = gram
        self.right_hand_side = self.build_right_hand_side(y)

    @property
    def total_variance(self) -> float:
        """The weighted total variance, averaged over coupled outputs."""
        return self._total_variance

    def build_right_hand_side(self, y: Tensor) -> Tensor:
        """Compute √w·y in the shape of the system, with `y` centered if a bias is fitted."""
        return (self._center(y) * self.sqrt_weights[:, None]).reshape(len(self.matrix), -1)

    def recover_weights(self, solution: Tensor) -> Tensor:
        """Convert the dual `solution` to the design's weights."""
        dual = solution.reshape(len(self.sqrt_weights), -1) * self.sqrt_weights[:, None]
        dual = center_residual(dual, self.row_weights) if self.has_bias else dual
        return self.design.backward(dual).double()

    def compute_leave_one_out_errors(self, penalties: Tensor) -> Tensor:
        """Compute the [m] leave-one-out errors from the diagonal of G = (matrix + α)⁻¹.

        The residual of row i under the fit without it is Gᵢᵢ⁻¹·(G·y)ᵢ.
        """
        form = self._select_form(penalties)
        n, block_size = len(self.sqrt_weights), self.coupled_outputs
        coefficients = form.solve(form.to_coordinates(self.right_hand_side), penalties).flatten(1)
        solutions = (
            form.from_coordinates(coefficients)
            .view(n, block_size, len(penalties), -1)
            .transpose(1, 2)
        )
        if block_size == 1:
            diagonal = form.compute_quadratic_forms(form.basis, penalties)[:, :, None, None]
        else:
            inverse_eigenvalues = self.diagonal_form.invert_eigenvalues(penalties)
            blocks = form.basis.reshape(n, block_size, -1)
            columns = [
                blas.matmul((blocks * blocks[:, [output]]).flatten(0, 1), inverse_eigenvalues)
                for output in range(block_size)
            ]
            diagonal = torch.stack(columns, 2).view(n, block_size, -1, block_size).transpose(1, 2)
        if self.has_bias:
            diagonal.diagonal(dim1=2, dim2=3).sub_(
                (self.normalized_weights[:, None] / (self.constant_eigenvalue + penalties))[
                    ..., None
                ]
            )
        residuals = solutions / diagonal if block_size == 1 else blas.solve(diagonal, solutions)
        return residuals.square().sum((0, 2, 3))
