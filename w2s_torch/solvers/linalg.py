"""Float64 solvers for single or batched positive semidefinite systems.

`cancellation_scale` is the magnitude of any term that was subtracted from a matrix's entries, as in
centering. It is a lower bound on the scale of their rounding error.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from w2s_torch.utils import blas

_MAX_INVERSE_NORM = 1e11


def draw_gaussian(shape: Sequence[int], reference: Tensor) -> Tensor:
    """Draw standard normal values with seed 0, which are equal on every device.

    Args:
        shape: The shape of the result.
        reference: A tensor with the dtype and the device of the result.
    """
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape, generator=generator, device=generator.device).to(reference)


def factorize_cholesky(matrix: Tensor, cancellation_scale: float = 0.0) -> tuple[Tensor, Tensor]:
    """Compute Cholesky factors, and test whether each matrix is numerically invertible.

    Rounding error can let a singular matrix factorize. Solving for random vectors detects that,
    independently of the scale of each column.

    Args:
        matrix: [..., r, r] positive semidefinite matrices.
        cancellation_scale: See the module docstring.

    Returns:
        The [..., r, r] lower factors, and a [...] mask of the invertible matrices.
    """
    factor, succeeded = blas.cholesky(matrix)
    scale = matrix.diagonal(dim1=-2, dim2=-1).clamp(min=cancellation_scale).sqrt()[..., None]
    random_vectors = draw_gaussian((matrix.shape[-1], 3), matrix)
    inverse_norm = (scale * solve_cholesky(factor, scale * random_vectors)).norm(dim=(-2, -1))
    return factor, succeeded & (inverse_norm < _MAX_INVERSE_NORM)


def solve_cholesky(factor: Tensor, right_hand_side: Tensor) -> Tensor:
    """Compute (L·Lᵀ)⁻¹·B. Unlike `torch.cholesky_solve`, this does not copy L.

    Args:
        factor: [..., r, r] lower Cholesky factors L.
        right_hand_side: [..., r, k] matrices B.

    Returns:
        The [..., r, k] solutions.
    """
    intermediate = torch.linalg.solve_triangular(factor, right_hand_side, upper=False)
    return torch.linalg.solve_triangular(factor.mT, intermediate, upper=True)


def decompose_symmetric(matrix: Tensor, cancellation_scale: float = 0.0) -> tuple[Tensor, Tensor]:
    """Compute an eigendecomposition, and zero the eigenvalues below 8·√r·ε·λ_max.

    Args:
        matrix: [..., r, r] positive semidefinite matrices.
        cancellation_scale: Replaces λ_max in the threshold if it is larger.

    Returns:
        The [..., r] ascending eigenvalues and the [..., r, r] eigenvectors, as columns.
    """
    eigenvalues, eigenvectors = blas.eigh(matrix)
    return clip_eigenvalues(eigenvalues, cancellation_scale), eigenvectors


def clip_eigenvalues(eigenvalues: Tensor, cancellation_scale: float) -> Tensor:
    """Zero the [..., r] ascending `eigenvalues` below the threshold of `decompose_symmetric`."""
    scale = eigenvalues[..., -1:].abs().clamp(min=cancellation_scale)
    threshold = 8 * math.sqrt(eigenvalues.shape[-1]) * torch.finfo(eigenvalues.dtype).eps * scale
    return eigenvalues * (eigenvalues > threshold)


def invert_eigenvalues(eigenvalues: Tensor, penalty: float | Tensor) -> Tensor:
    """Compute 1/(λ + penalty) for each eigenvalue λ > 0, and 0 on the null space.

    Args:
        eigenvalues: Nonnegative eigenvalues.
        penalty: A number, or a tensor that broadcasts with `eigenvalues`.

    Returns:
        A tensor of the broadcast shape.
    """
    return torch.where(eigenvalues > 0, 1 / (eigenvalues + penalty), 0)


class RegularizedInverse:
    """The pseudoinverse (matrix + penalty·I)⁺, factorized once and applied by calling.

    Numerically singular matrices use an eigendecomposition instead of the Cholesky factor.

    Args:
        matrix: [..., r, r] positive semidefinite matrices.
        penalty: The value added to the diagonal.
        cancellation_scale: See the module docstring.
    """

    def __init__(self, matrix: Tensor, penalty: float, cancellation_scale: float = 0.0) -> None:
        regularized = matrix
        if penalty:
            regularized = matrix.clone()
            regularized.diagonal(dim1=-2, dim2=-1).add_(penalty)
        self.factor, is_invertible = factorize_cholesky(regularized, cancellation_scale)
        self.is_singular = ~is_invertible
        if self.is_singular.any():
            eigenvalues, self.eigenvectors = decompose_symmetric(
                matrix[self.is_singular].squeeze(0), cancellation_scale
            )
            self.inverse_eigenvalues = invert_eigenvalues(eigenvalues, penalty)[..., None]

    def __call__(self, right_hand_side: Tensor) -> Tensor:
        """Return the [..., r, k] solutions for a [..., r, k] `right_hand_side`."""
        solution = solve_cholesky(self.factor, right_hand_side)
        if self.is_singular.any():
            coefficients = self.eigenvectors.mT @ right_hand_side[self.is_singular]
            solution[self.is_singular] = self.eigenvectors @ (
                self.inverse_eigenvalues * coefficients
            )
        return solution
