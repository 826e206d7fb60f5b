"""Principal components of a pool that is given as features or as a kernel matrix."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from w2s_torch.data.rows import Rows
from w2s_torch.solvers import linalg
from w2s_torch.utils import blas, memory
from w2s_torch.utils.errors import InputError, check_flag

_MATRIX_COPIES = 6
_KERNEL_TOLERANCE = 1e-3  # relative to the largest entry or eigenvalue


def read_matrix(name: str, values: Any) -> Tensor:
    """Convert features or kernel values to a float64 matrix on the CPU.

    Args:
        name: The parameter's name, for error messages.
        values: A [rows, columns] array, tensor or `Rows`.

    Returns:
        The [rows, columns] matrix.

    Raises:
        InputError: `values` is not a finite, nonempty matrix, or memory is insufficient.
    """
    rows = values if isinstance(values, Rows) else Rows(values)
    if len(rows.shape) != 2 or 0 in rows.shape:
        raise InputError(f"{name} has shape {list(rows.shape)}. Pass a [rows, columns] matrix.")
    byte_count = 8 * _MATRIX_COPIES * len(rows) * rows.shape[1]
    memory.require_memory(byte_count, f"{name} of shape {list(rows.shape)}", "Pass fewer rows.")
    matrix = torch.as_tensor(rows[:]).detach().cpu().double()
    if not matrix.isfinite().all():
        raise InputError(f"{name} contains NaN or infinite values. Remove those rows.")
    return matrix


@dataclass(frozen=True)
class PrincipalComponents:
    """Coordinates of the centered pool along its r principal axes, by decreasing variance.

    Ridge regression with a bias makes the same predictions from these as from the original input.

    Attributes:
        coordinates: [N, r] coordinates of the pool rows.
        eigenvalues: [r] sums of squares of the columns of `coordinates`.
        mean: [columns] mean of the input's rows.
        projection: [columns, r] map from an input row minus `mean` to its coordinates.
    """

    coordinates: Tensor
    eigenvalues: Tensor
    mean: Tensor
    projection: Tensor

    @classmethod
    def from_pool(cls, pool: Any, kernel: bool) -> PrincipalComponents:
        """Decompose a pool.

        Args:
            pool: [N, d] features, or an [N, N] positive semidefinite kernel matrix.
            kernel: Whether `pool` is a kernel matrix.

        Returns:
            The components whose variance exceeds the rounding error.

        Raises:
            InputError: `pool` is not a valid matrix of its kind, or its rows are all equal.
        """
        check_flag("kernel", kernel)
        matrix = read_matrix("pool", pool)
        if (matrix == matrix[0]).all():
            raise InputError("All rows of pool are equal. Pass features that vary between rows.")
        mean = matrix.mean(0)
        centered = matrix - mean
        if kernel:
            eigenvalues, vectors = _decompose_kernel(matrix, centered)
            projection = (vectors - vectors.mean(0)) / eigenvalues.sqrt()
        elif matrix.shape[1] > len(matrix):
            eigenvalues, vectors = decompose_gram(centered)
            projection = blas.matmul(centered.T, vectors / eigenvalues.sqrt())
        else:
            eigenvalues, projection = decompose_gram(centered.T)
            return cls(blas.matmul(centered, projection), eigenvalues, mean, projection)
        return cls(vectors * eigenvalues.sqrt(), eigenvalues, mean, projection)

    @property
    def total_variance(self) -> float:
        """The trace of the pool's covariance."""
        return float(self.eigenvalues.sum()) / len(self.coordinates)

    def project_rows(self, name: str, values: Any) -> Tensor:
        """Compute the coordinates of other rows.

        Args:
            name: The parameter's name, for error messages.
            values: [rows, d] features, or the [rows, N] kernel between those rows and the pool.

        Returns:
            The [rows, r] coordinates.

        Raises:
            InputError: `values` is invalid, or its column count differs from the pool's.
        """
        matrix = read_matrix(name, values)
        if matrix.shape[1] != len(self.mean):
            raise InputError(
                f"{name} has {matrix.shape[1]} columns, and pool has {len(self.mean)}. Pass the "
                f"same features, or with kernel=True the kernel between {name} and pool."
            )
        return blas.matmul(matrix - self.mean, self.projection)


def decompose_gram(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return the positive eigenvalues [r], descending, and eigenvectors [n, r] of rows·rowsᵀ."""
    return _select_positive(*linalg.decompose_symmetric(blas.compute_gram(rows)))


def _decompose_kernel(matrix: Tensor, column_centered: Tensor) -> tuple[Tensor, Tensor]:
    hint = "With kernel=True, pass the kernel between the pool and itself."
    if matrix.shape[0] != matrix.shape[1]:
        raise InputError(f"pool has shape {list(matrix.shape)}, which is not square. {hint}")
    if (matrix - matrix.T).abs().max() > _KERNEL_TOLERANCE * matrix.abs().max():
        raise InputError(f"pool is not symmetric. {hint}")
    eigenvalues, vectors = blas.eigh(column_centered - column_centered.mean(1, keepdim=True))
    if eigenvalues[0] <= -_KERNEL_TOLERANCE * eigenvalues[-1]:
        raise InputError(f"pool has the negative eigenvalue {eigenvalues[0]:.3g}. {hint}")
    # The most negative eigenvalue measures the rounding error, whatever the kernel's precision.
    noise_level = max(-2 * float(eigenvalues[0]), 1e-13 * float(eigenvalues[-1]))
    return _select_positive(eigenvalues * (eigenvalues > noise_level), vectors)


def _select_positive(eigenvalues: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
    indices = eigenvalues.nonzero()[:, 0].flip(0)
    return eigenvalues[indices], vectors[:, indices]
