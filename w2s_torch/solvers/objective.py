"""The penalized objective of a linear design, evaluated without leaving its device."""

from dataclasses import replace

import torch
from torch import Tensor

from w2s_torch.data.rows import iter_slices
from w2s_torch.data.targets import Targets
from w2s_torch.solvers.design import Design, center_residual, compute_weighted_mean
from w2s_torch.solvers.features import FeatureDesign
from w2s_torch.solvers.losses import ConvexLoss
from w2s_torch.utils import devices

_BIAS_PENALTY = 1e-10  # times the total row weight; keeps the bias of an absent class finite
_BLOCK_SCORES = 2**17  # scores whose intermediate results fit in a CPU cache
_MIN_ROW_MAJOR_OUTPUTS = 32  # fewer outputs are stored column-major, to vectorize over the rows


class Objective:
    """The function Σ wᵢ·loss(scoresᵢ) + ½·penalty·|W|², and a current point.

    A point is the flattened weights followed by the bias. With a bias, the design's scores are
    centered.

    Args:
        design: A linear design with n rows.
        targets: [n, k] targets.
        bias: Fit an intercept.
        loss: The loss of each row.

    Attributes:
        point: The [weight_count + k] current parameters, initially zero.
        scores: The [n, k] scores at `point`, including the targets' offset.
        mean: The [d] mean that centers explicit features, or None for another design.
        is_shift_invariant: Whether the loss ignores a constant that is added to a row's scores.
    """

    def __init__(self, design: Design, targets: Targets, bias: bool, loss: ConvexLoss) -> None:
        self.design, self.has_bias, self.loss = design, bias, loss
        self.is_shift_invariant = targets.task_type.uses_softmax and loss.shift_invariant
        targets = targets.to(design.device, design.dtype)
        self.targets = targets = replace(targets, values=_to_score_layout(targets.values))
        self.row_weights = targets.row_weights
        positive_rates = compute_weighted_mean(targets.values, self.row_weights)
        negative_rates = compute_weighted_mean(1 - targets.values, self.row_weights)
        is_absent = torch.minimum(positive_rates, negative_rates) < _BIAS_PENALTY
        zeros = design.zeros(targets.outputs)
        self.weight_shape, self.weight_count = zeros.shape, zeros.numel()
        self.mean = None
        if isinstance(design, FeatureDesign):
            self.mean = design.compute_mean(self.row_weights) * bias
        self.point = zeros.new_zeros(self.weight_count + targets.outputs)
        self.penalties = torch.zeros_like(self.point)
        self.penalties[self.weight_count :] = _BIAS_PENALTY * self.row_weights.sum() * is_absent
        self.scores = torch.zeros_like(targets.values)
        if targets.offset is not None:
            self.scores += targets.offset
        self._score_gradients = torch.empty_like(self.scores)
        block_size = devices.scale_chunk_size(_BLOCK_SCORES, design.device, 2**10)
        slices = list(iter_slices(len(targets), max(block_size // targets.outputs, 1)))
        self._blocks = (
            [(slice(None), targets)]
            if len(slices) == 1 or targets.choices is not None
            else [(rows, targets.select(rows)) for rows in slices]
        )

    def set_penalty(self, penalty: float) -> None:
        """Set the L2 penalty of the weights."""
        self.penalties[: self.weight_count].fill_(penalty)

    def move_to(self, point: Tensor) -> None:
        """Replace the current point by `point`, which may have another dtype."""
        self.point = point.to(self.point)
        self.scores = self.compute_scores(self.point)
        if self.targets.offset is not None:
            self.scores += self.targets.offset

    def get_weights_and_bias(self) -> tuple[Tensor, Tensor]:
        """Return the current weights and the [k] bias for the design's uncentered scores."""
        weights, bias = self._split_point(self.point)
        if self.mean is not None:
            return weights, bias.double() - self.mean.double() @ weights.double()
        mean_score = compute_weighted_mean(
            self.design.forward(weights, len(bias)), self.row_weights
        )
        return weights, bias.double() - mean_score * self.has_bias

    def compute_scores(self, point: Tensor) -> Tensor:
        """Compute the [n, k] scores of `point`, without the targets' offset."""
        weights, bias = self._split_point(point)
        scores = _to_score_layout(self.design.forward(weights, len(bias)))
        if not self.has_bias:
            return scores
        if self.mean is not None:
            return scores.add_(bias - self.mean @ weights)
        return scores.add_(bias - compute_weighted_mean(scores, self.row_weights))

    def evaluate(self) -> Tensor:
        """Compute the scalar objective at the current point."""
        total = (self.penalties * self.point) @ self.point / 2
        for rows, targets in self._blocks:
            loss, gradient = self.loss.compute_loss_and_gradient(self.scores[rows], targets)
            self._score_gradients[rows] = gradient
            total += loss
        return total

    def evaluate_step(
        self, direction: Tensor, score_direction: Tensor, step_size: float
    ) -> tuple[Tensor, Tensor]:
        """Compute the objective and its slope at point + step_size·direction.

        Args:
            direction: A change of the point.
            score_direction: Its [n, k] `compute_scores`.
            step_size: The multiple of `direction`.

        Returns:
            The scalar objective, and its scalar derivative with respect to `step_size`.
        """
        point = torch.add(self.point, direction, alpha=step_size)
        penalty_gradient = self.penalties * point
        values, slopes = [penalty_gradient @ point / 2], [penalty_gradient @ direction]
        for rows, targets in self._blocks:
            scores = torch.add(self.scores[rows], score_direction[rows], alpha=step_size)
            loss, gradient = self.loss.compute_loss_and_gradient(scores, targets)
            self._score_gradients[rows] = gradient
            values.append(loss)
            slopes.append(gradient.mul_(score_direction[rows]).sum())
        return torch.stack(values).sum(), torch.stack(slopes).sum()

    def take_step(self, direction: Tensor, score_direction: Tensor, step_size: float) -> None:
        """Move the current point; the arguments are those of the last `evaluate_step`."""
        self.point = torch.add(self.point, direction, alpha=step_size)
        self.scores.add_(score_direction, alpha=step_size)

    def compute_gradient(self) -> Tensor:
        """Compute the gradient at the current point, after `evaluate` or `take_step`."""
        residual = self._score_gradients
        bias_gradient = residual.sum(0) * self.has_bias
        if self.mean is not None:
            gradient = self.design.backward(residual).addr_(self.mean, bias_gradient, alpha=-1)
        elif self.has_bias:
            gradient = self.design.backward(center_residual(residual, self.row_weights))
        else:
            gradient = self.design.backward(residual)
        return torch.cat([gradient.flatten(), bias_gradient]).addcmul_(self.penalties, self.point)

    def compute_curvature(self) -> Tensor:
        """Compute the [n, k] weighted second derivatives of the loss at the current scores."""
        curvature = torch.empty_like(self.scores)
        for rows, targets in self._blocks:
            diagonal = self.loss.compute_hessian_diagonal(self.scores[rows], targets)
            torch.mul(diagonal, self.row_weights[rows, None], out=curvature[rows])
        return curvature

    def _split_point(self, point: Tensor) -> tuple[Tensor, Tensor]:
        return point[: self.weight_count].view(self.weight_shape), point[self.weight_count :]


def _to_score_layout(values: Tensor) -> Tensor:
    if values.shape[1] >= _MIN_ROW_MAJOR_OUTPUTS:
        return values.contiguous()
    return values.T.contiguous().T
