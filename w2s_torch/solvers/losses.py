"""The loss interface, and the two convex losses."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from w2s_torch.data.targets import Targets
from w2s_torch.utils.serializable import SerializableConfig

_MAX_VALIDATION_LOGIT = 16.0  # bounds validation probabilities below by about 10⁻⁷


@dataclass(frozen=True)
class Loss(SerializableConfig, ABC):
    """A differentiable loss for each row of a batch."""

    @abstractmethod
    def __call__(self, scores: Tensor, targets: Targets, progress: float = 1.0) -> Tensor:
        """Compute the unweighted loss of each row.

        Args:
            scores: [b, k] scores.
            targets: [b, k] targets.
            progress: The completed fraction of training, from 0 to 1.

        Returns:
            [b] losses.
        """

    def get_smoothness(self, targets: Targets) -> float:
        """Return an upper bound on the second derivative with respect to the scores."""
        return targets.task_type.max_curvature

    def get_linear_link(self, targets: Targets) -> float | None:
        """Return the `Solution.linear_link` of scores that minimize this loss."""
        return None


@dataclass(frozen=True)
class ConvexLoss(Loss):
    """A loss with closed-form derivatives, for full-batch L-BFGS."""

    shift_invariant: ClassVar[bool] = False
    """Whether a multiclass row's loss is invariant to adding a constant to all its scores."""

    @abstractmethod
    def compute_loss_and_gradient(self, scores: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
        """Compute the total loss, weighted by the row weights, and its gradient.

        Args:
            scores: [b, k] scores.
            targets: [b, k] targets.

        Returns:
            The scalar loss, and its [b, k] gradient with respect to `scores`.
        """

    @abstractmethod
    def compute_hessian_diagonal(self, scores: Tensor, targets: Targets) -> Tensor:
        """Compute the diagonal of each row's unweighted Hessian with respect to its scores.

        Args:
            scores: [b, k] scores.
            targets: [b, k] targets.

        Returns:
            [b, k] second derivatives.
        """

    def compute_validation_loss(self, scores: Tensor, targets: Targets) -> Tensor:
        """Compute the loss that cross-validation uses to select a penalty.

        Args:
            scores: [b, k] scores.
            targets: [b, k] targets.

        Returns:
            [b] losses.
        """
        return self(scores, targets)


@dataclass(frozen=True)
class Squared(ConvexLoss):
    """The squared loss ½·|scores − t|², where t is 2p − 1 or the teacher's logits."""

    stored_name = "Squared"

    def __call__(self, scores: Tensor, targets: Targets, progress: float = 1.0) -> Tensor:
        """Compute the [b] squared losses of [b, k] `scores`."""
        residuals = targets.task_type.compute_residuals(scores, targets.regression_targets)
        return residuals.square().sum(1) / 2

    def compute_loss_and_gradient(self, scores: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
        """Compute the weighted total loss and its [b, k] gradient, w·(scores − t)."""
        residual = scores - targets.regression_targets
        gradient = _apply_row_weights(residual, targets)
        return (gradient * residual).sum() / 2, gradient

    def compute_hessian_diagonal(self, scores: Tensor, targets: Targets) -> Tensor:
        """Return [b, k] ones."""
        return torch.ones_like(scores)

    def get_smoothness(self, targets: Targets) -> float:
        """Return 1, the exact second derivative."""
        return 1.0

    def get_linear_link(self, targets: Targets) -> float | None:
        """Return 1 if the scores estimate 2p − 1, and None if they estimate logits."""
        return 1.0 if targets.logits is None else None


@dataclass(frozen=True)
class CrossEntropy(ConvexLoss):
    """The cross-entropy −Σ q·log p between hard or soft targets q and predictions p."""

    stored_name = "CrossEntropy"

    shift_invariant = True

    def __call__(self, scores: Tensor, targets: Targets, progress: float = 1.0) -> Tensor:
        """Compute the [b] cross-entropies of the [b, k] logits `scores`."""
        if targets.choices is not None:
            return -(targets.values * targets.choices.log_softmax(scores))[:, 0]
        return targets.task_type.compute_cross_entropy(scores, targets.values)

    def compute_loss_and_gradient(self, scores: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
        """Compute the weighted total loss and its [b, k] gradient, w·(p − q)."""
        if not targets.task_type.uses_softmax:
            loss = self(scores, targets) @ targets.row_weights
            residuals = _to_probabilities(scores, targets).sub_(targets.values)
            return loss, _apply_row_weights(residuals, targets)
        is_row_major = scores.stride(1) == 1
        log_probabilities = scores.log_softmax(1) if is_row_major else scores.T.log_softmax(0).T
        gradient = log_probabilities.clamp(min=-40).exp_().sub_(targets.values)
        if targets.weights is not None:  # in place: allocation dominates with many classes
            gradient *= targets.weights[:, None]
            log_probabilities *= targets.weights[:, None]
        return -log_probabilities.mul_(targets.values).sum(), gradient

    def compute_hessian_diagonal(self, scores: Tensor, targets: Targets) -> Tensor:
        """Compute the [b, k] values p·(1 − p)."""
        probabilities = _to_probabilities(scores, targets)
        return probabilities * (1 - probabilities)

    def compute_validation_loss(self, scores: Tensor, targets: Targets) -> Tensor:
        """Compute [b] losses with p clamped to at least 10⁻⁷, so that no outlier row dominates."""
        if (layout := targets.choices) is not None:
            return self(layout.log_softmax(scores).clamp(min=-_MAX_VALIDATION_LOGIT), targets)
        if targets.task_type.uses_softmax:
            return self(scores.log_softmax(1).clamp(min=-_MAX_VALIDATION_LOGIT), targets)
        return self(scores.clamp(-_MAX_VALIDATION_LOGIT, _MAX_VALIDATION_LOGIT), targets)


def _to_probabilities(scores: Tensor, targets: Targets) -> Tensor:
    if targets.choices is not None:
        return targets.choices.log_softmax(scores).exp_()
    return targets.task_type.to_probabilities(scores)


def _apply_row_weights(values: Tensor, targets: Targets) -> Tensor:
    return values if targets.weights is None else values * targets.weights[:, None]
