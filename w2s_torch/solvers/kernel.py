"""A design that is known only through the inner products of its rows."""

from collections.abc import Callable

import torch
from torch import Tensor

from w2s_torch.data.choice_layout import ChoiceLayout
from w2s_torch.data.rows import Index
from w2s_torch.solvers import linalg
from w2s_torch.solvers.design import Design, VjpFunction
from w2s_torch.solvers.features import FeatureDesign
from w2s_torch.utils import blas, devices
from w2s_torch.utils.distributed import SINGLE_PROCESS, ProcessGroup
from w2s_torch.utils.errors import check_type


class KernelDesign(Design):
    """A linear design with scores K·a, for dual coefficients a of shape [n, k].

    `backward` returns the dual coefficients of the gradient, which equal the residual. Solvers that
    need weight norms use `to_feature_design`.

    Args:
        gram: The kernel matrix K: [n, n] if every output has the same kernel, or [n, k, n, k] if
            the outputs share their weights.
        device: The compute device; None uses that of `gram`.
        group: The processes that share the passes over the rows of `to_feature_design`.
    """

    dtype = torch.float64

    def __init__(
        self, gram: Tensor, device: torch.device | None = None, group: ProcessGroup = SINGLE_PROCESS
    ) -> None:
        check_type("gram", gram, Tensor, "a tensor")
        self.device, self.group = devices.get_float64_device(device or gram.device), group
        self.coupled_outputs = gram.shape[1] if gram.ndim == 4 else 1
        size = len(gram) * self.coupled_outputs
        self.matrix = gram.to(self.device).double().reshape(size, size)
        self._choices: ChoiceLayout | None = None

    def __len__(self) -> int:
        return len(self.matrix) // self.coupled_outputs

    def zeros(self, outputs: int) -> Tensor:
        """Return [n, outputs] zero dual coefficients."""
        return self.matrix.new_zeros(len(self), outputs)

    def evaluate(self, weights: Tensor, rows: Index) -> tuple[Tensor, VjpFunction]:
        """Compute the [b, k] scores of `rows` and their VJP function; see `Design.evaluate`."""

        def vjp(residual: Tensor) -> Tensor:
            gradient = torch.zeros_like(weights)
            gradient[rows] = residual
            return gradient

        return self.forward(weights, weights.shape[1])[rows], vjp

    def forward(self, weights: Tensor, outputs: int) -> Tensor:
        """Compute the [n, outputs] scores K·weights."""
        return blas.matmul(self.matrix, weights.reshape(len(self.matrix), -1)).reshape(-1, outputs)

    def backward(self, residual: Tensor) -> Tensor:
        """Return the [n, k] `residual` in float64, as the dual coefficients of the gradient."""
        residual = residual.double()
        return residual if self._choices is None else self._choices.center(residual)

    def center_choices(self, layout: ChoiceLayout) -> KernelDesign:
        """Return the kernel of these rows minus the mean of their question in `layout`.

        Its dual coefficients sum to 0 over each question, so they apply to the original kernel too.
        """
        design = KernelDesign(layout.center(layout.center(self.matrix).T), group=self.group)
        design._choices = layout
        return design

    def to_feature_design(self, center: bool) -> tuple[Design, Callable[[Tensor], Tensor]]:
        """Factorize the kernel as K = Φ·Φᵀ, and return a design with the explicit features Φ.

        Args:
            center: Add a constant feature. This does not change a fit with a bias, and keeps the
                kernel of centered rows invertible.

        Returns:
            The design, and a function from its weights to [n, k] dual coefficients.
        """
        matrix = self.matrix
        if center and self.coupled_outputs == 1:
            matrix = matrix + matrix.diagonal().mean() / len(matrix)
        factor, is_invertible = linalg.factorize_cholesky(matrix)
        if not is_invertible:
            eigenvalues, eigenvectors = linalg.decompose_symmetric(matrix)
            nullity = min(int((eigenvalues == 0).sum()), len(eigenvalues) - 1)
            factor = eigenvectors[:, nullity:] * eigenvalues[nullity:].sqrt()
            pseudoinverse = factor * linalg.invert_eigenvalues(eigenvalues[nullity:], 0)

        def to_dual(weights: Tensor) -> Tensor:
            if is_invertible:
                dual = torch.linalg.solve_triangular(factor.T, weights.double(), upper=True)
            else:
                dual = pseudoinverse @ weights.double()
            return self.backward(dual.reshape(len(self), -1))

        if self.coupled_outputs == 1:
            return FeatureDesign(factor.contiguous(), group=self.group), to_dual
        jacobian = factor.reshape(len(self), self.coupled_outputs, -1).contiguous()
        return _SharedWeightDesign(jacobian, self.group), to_dual


class _SharedWeightDesign(Design):
    """Scores J·θ for a Jacobian J of shape [n, k, r] and weights θ of shape [r, 1]."""

    dtype = torch.float64

    def __init__(self, jacobian: Tensor, group: ProcessGroup) -> None:
        self.group = group
        self.jacobian, self.device, self.batch_size = jacobian, jacobian.device, len(jacobian)

    def __len__(self) -> int:
        return len(self.jacobian)

    def zeros(self, outputs: int) -> Tensor:
        return self.jacobian.new_zeros(self.jacobian.shape[2], 1)

    def evaluate(self, weights: Tensor, rows: Index) -> tuple[Tensor, VjpFunction]:
        flat_jacobian = self.jacobian[rows].flatten(0, 1)
        scores = blas.matmul(flat_jacobian, weights).reshape(-1, self.jacobian.shape[1])
        return scores, lambda residual: blas.matmul(flat_jacobian.T, residual.reshape(-1, 1))
