"""Orthogonal reductions A = Q·M·Qᵀ, from which (A + α·I)⁻¹ is cheap to apply for many α."""

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
lazy from scipy.linalg import eigvalsh_tridiagonal, lapack

from w2s_torch.solvers import linalg
from w2s_torch.utils import blas

_MIN_TRIDIAGONAL_SIZE = 512
_MIN_VALUES_PER_QUERY = 256  # below it, the recurrences cost more than the eigenvectors
_MAX_CONDITIONS = {torch.float32: 1e5, torch.float64: 1e10}
_LAPACK_BLOCK_SIZE = 64


class ReducedForm(ABC):
    """A positive semidefinite [r, r] matrix as Q·M·Qᵀ, for an orthogonal Q and a sparse M.

    Attributes:
        eigenvalues: The [r] ascending eigenvalues; those at the level of rounding error are 0.
        basis: The [r, r] matrix Q.
    """

    eigenvalues: Tensor
    basis: Tensor

    def to_coordinates(self, values: Tensor) -> Tensor:
        """Compute Qᵀ·values in float64, for [r, k] `values`."""
        return blas.matmul(self.basis.T, values.to(self.basis)).double()

    def from_coordinates(self, coordinates: Tensor) -> Tensor:
        """Compute Q·coordinates in float64, for [r, k] `coordinates`."""
        return blas.matmul(self.basis, coordinates.to(self.basis)).double()

    @abstractmethod
    def solve(self, coordinates: Tensor, penalties: Tensor) -> Tensor:
        """Compute the [r, m, k] values (M + α·I)⁻¹·C for [r, k] `coordinates` C and [m] α."""

    @abstractmethod
    def compute_quadratic_forms(self, coordinates: Tensor, penalties: Tensor) -> Tensor:
        """Compute the [b, m] values cᵀ·(M + α·I)⁻¹·c for each row c of [b, r] `coordinates`."""


class DiagonalForm(ReducedForm):
    """The eigendecomposition.

    Args:
        eigenvalues: [r] ascending eigenvalues.
        basis: [r, r] eigenvectors, as columns.
        ignore_null_space: Use 0 in place of 1/α for a zero eigenvalue.
    """

    def __init__(self, eigenvalues: Tensor, basis: Tensor, ignore_null_space: bool) -> None:
        self.eigenvalues, self.basis, self.ignore_null_space = eigenvalues, basis, ignore_null_space

    def invert_eigenvalues(self, penalties: Tensor) -> Tensor:
        """Compute the [r, m] values 1/(λ + α) for [m] `penalties` α."""
        if self.ignore_null_space:
            return linalg.invert_eigenvalues(self.eigenvalues[:, None], penalties)
        return 1 / (self.eigenvalues[:, None] + penalties)

    def solve(self, coordinates: Tensor, penalties: Tensor) -> Tensor:
        """Divide by the penalized eigenvalues; see `ReducedForm.solve`."""
        return self.invert_eigenvalues(penalties)[:, :, None] * coordinates[:, None]

    def compute_quadratic_forms(self, coordinates: Tensor, penalties: Tensor) -> Tensor:
        """Compute Σ cⱼ²/(λⱼ + α); see `ReducedForm.compute_quadratic_forms`."""
        return blas.matmul(coordinates.square(), self.invert_eigenvalues(penalties).to(coordinates))


class TridiagonalForm(ReducedForm):
    """The Householder tridiagonalization, which takes about half the time of `DiagonalForm`.

    It uses LAPACK through SciPy, since torch exposes no tridiagonalization.

    Args:
        matrix: An [r, r] matrix in host memory, whose dtype is that of `basis`.
        cancellation_scale: See `linalg`.
    """

    def __init__(self, matrix: Tensor, cancellation_scale: float) -> None:
        self._workspace_size = _LAPACK_BLOCK_SIZE * len(matrix)
        sytrd, self._orgqr = lapack.get_lapack_funcs(("sytrd", "orgqr"), (matrix.numpy(),))
        self._reflectors, diagonal, off_diagonal, self._scales, _ = sytrd(
            matrix.numpy().T, lower=True, lwork=self._workspace_size
        )
        self._diagonal, self._off_diagonal = diagonal.astype(float), off_diagonal.astype(float)
        eigenvalues = eigvalsh_tridiagonal(
            self._diagonal, self._off_diagonal, lapack_driver="sterf"
        )
        self.eigenvalues = linalg.clip_eigenvalues(
            torch.from_numpy(eigenvalues), cancellation_scale
        )
        self._min_eigenvalue = (
            max(eigenvalues[-1], cancellation_scale) / _MAX_CONDITIONS[matrix.dtype]
        )

    @staticmethod
    def is_faster(matrix: Tensor, query_count: int) -> bool:
        """Return whether this form suits `matrix`, for `query_count` rows of quadratic forms."""
        min_values = max(_MIN_TRIDIAGONAL_SIZE**2, _MIN_VALUES_PER_QUERY * query_count)
        return matrix.is_cpu and matrix.numel() >= min_values

    def is_accurate(self, penalty: float) -> bool:
        """Return whether the smallest eigenvalue plus `penalty` far exceeds the rounding error."""
        return bool(self.eigenvalues[0] + penalty > self._min_eigenvalue)

    @cached_property
    def basis(self) -> Tensor:  # type: ignore[override]
        """The product Q of the reflectors, which leave the first coordinate unchanged."""
        reflectors = np.roll(self._reflectors, 1, axis=1)
        scales = np.insert(self._scales, 0, 0)
        basis = self._orgqr(reflectors, scales, self._workspace_size, overwrite_a=True)[0]
        return torch.from_numpy(basis)

    def solve(self, coordinates: Tensor, penalties: Tensor) -> Tensor:
        """Solve a tridiagonal system for each penalty; see `ReducedForm.solve`."""
        columns = np.asfortranarray(coordinates.numpy(), float)
        solutions = [lapack.dpttrs(*factors, columns)[0] for factors in self._factorize(penalties)]
        return torch.from_numpy(np.stack(solutions, 1))

    def compute_quadratic_forms(self, coordinates: Tensor, penalties: Tensor) -> Tensor:
        """Compute |u|² by forward substitution in L·√D·u = c, where M + α·I = L·D·Lᵀ."""
        pivots, multipliers = map(np.stack, zip(*self._factorize(penalties), strict=True))
        scales, decays = pivots**-0.5, np.zeros_like(pivots)
        decays[:, 1:] = -multipliers * scales[:, 1:] / scales[:, :-1]
        scale_rows, decay_rows = (
            torch.from_numpy(values.T[:, :, None].copy()).to(coordinates)
            for values in (scales, decays)
        )
        u, total = coordinates.new_zeros(2, len(penalties), len(coordinates))
        for column, scale, decay in zip(
            coordinates.T.contiguous(), scale_rows, decay_rows, strict=True
        ):
            total.addcmul_(u.mul_(decay).addcmul_(scale, column), u)
        return total.T

    def _factorize(self, penalties: Tensor) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return the diagonal of D and the subdiagonal of L for each penalty."""
        return [
            lapack.dpttrf(self._diagonal + penalty, self._off_diagonal)[:2]
            for penalty in penalties.tolist()
        ]
