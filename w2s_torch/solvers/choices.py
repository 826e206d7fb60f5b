"""The parts of an exact fit that treat the choices of a question together.

A solver sees one row for each choice and one output. Only differences between the scores of a
question matter, so the design is centered within each question and there is no intercept.
"""

import torch
from torch import Tensor

from w2s_torch.data.choice_layout import ChoiceLayout
from w2s_torch.data.rows import Index, iter_slices
from w2s_torch.solvers.design import Design, VjpFunction
from w2s_torch.solvers.features import FeatureDesign, get_block_values
from w2s_torch.solvers.kernel import KernelDesign
from w2s_torch.solvers.normal_equations import NormalEquations, PrimalEquations


def center_choices(design: Design, layout: ChoiceLayout) -> Design:
    """Return the linear `design` of N choices, minus its mean over each question of `layout`."""
    if isinstance(design, FeatureDesign | KernelDesign):
        return design.center_choices(layout)
    return _CenteredDesign(design, layout)


class _CenteredDesign(Design):
    """Centers the scores of a design that has neither explicit features nor a kernel."""

    def __init__(self, design: Design, layout: ChoiceLayout) -> None:
        self.design, self.layout = design, layout
        self.dtype, self.device, self.group = design.dtype, design.device, design.group

    def __len__(self) -> int:
        return len(self.design)

    def zeros(self, outputs: int) -> Tensor:
        return self.design.zeros(outputs)

    def evaluate(self, weights: Tensor, rows: Index) -> tuple[Tensor, VjpFunction]:
        scores = self.forward(weights, 1)

        def vjp(residual: Tensor) -> Tensor:
            full_residual = torch.zeros_like(scores)
            full_residual[rows] = residual
            return self.backward(full_residual)

        return scores[rows], vjp

    def forward(self, weights: Tensor, outputs: int) -> Tensor:
        return self.layout.center(self.design.forward(weights, outputs))

    def backward(self, residual: Tensor) -> Tensor:
        return self.design.backward(self.layout.center(residual))


def compute_leave_question_out_errors(
    equations: NormalEquations, layout: ChoiceLayout, penalties: Tensor
) -> Tensor:
    """Compute the exact squared error of each question under the ridge fit without it.

    Leaving out one choice would not do: its centered row is minus the sum of the question's other
    rows. With H the block of the hat matrix and r the residual of a question, its error is
    |(I − H)⁻¹·r|². In the dual form that is |B⁻¹·a|², for the block B of (K + α)⁻¹ and the dual
    coefficients a.

    Args:
        equations: The normal equations of a centered design of N choices, without a bias.
        layout: The question of each choice.
        penalties: [m] positive values of α.

    Returns:
        [m] errors, weighted by the row weights and summed over the questions.
    """
    eigenvalues, eigenvectors = equations.spectrum
    is_primal, group = isinstance(equations, PrimalEquations), equations.design.group
    inverse_eigenvalues = equations.diagonal_form.invert_eigenvalues(penalties)
    coefficients = inverse_eigenvalues * (eigenvectors.T @ equations.right_hand_side)
    total = torch.zeros_like(penalties)
    batch_size = max(get_block_values(penalties.device) // (len(eigenvalues) * layout.width), 1)
    for questions in iter_slices(group.get_shard(len(layout)), batch_size):
        selection, rows = layout.select(questions)
        batch = ChoiceLayout(selection.counts)  # padded to its own widest question only
        if isinstance(equations, PrimalEquations):
            sqrt_weights = equations.row_weights[rows, None].sqrt()
            basis = (equations.design.read_rows(rows) * sqrt_weights) @ eigenvectors
            residuals = equations.y[rows] * sqrt_weights - basis @ coefficients
        else:
            basis = eigenvectors[rows]
            residuals = basis @ coefficients
        basis = batch.pad(basis, 0)
        columns = [(basis * basis[:, [j]]) @ inverse_eigenvalues for j in range(batch.width)]
        blocks = torch.stack(columns, 3).transpose(1, 2)  # [questions, penalties, k, k]
        if is_primal:
            blocks.neg_().diagonal(dim1=2, dim2=3).add_(1)
        else:
            blocks.diagonal(dim1=2, dim2=3).add_(~batch.mask[:, None].to(blocks.device))
        residuals = batch.pad(residuals, 0).transpose(1, 2)[..., None]
        total += torch.linalg.solve_ex(blocks, residuals)[0].square().sum((0, 2, 3))
    return group.all_reduce_sum(total)
