"""Penalty selection by k-fold cross-validation along a warm-started regularization path."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from w2s_torch.data.targets import Targets
from w2s_torch.solvers.design import Design, compute_weighted_mean
from w2s_torch.solvers.features import FeatureDesign
from w2s_torch.solvers.lbfgs import LBFGS
from w2s_torch.solvers.losses import ConvexLoss
from w2s_torch.utils.errors import InputError
from w2s_torch.utils.progress import track_progress

_DEFAULT_GRID = (-0.5, -12.0, 24)  # torch.logspace arguments, relative to the total variance
_MIN_PATH_LENGTH = 16  # longer if the validation loss has not fallen yet, or is still falling
_TARGET_VALIDATION_ROWS = 5000
_PATH_TOLERANCE = 3e-4
_OVERFIT_RATIO = 0.25  # training squared error divided by validation squared error


class _Fold:
    """The fits without the rows of `mask`, and the `scores`, `targets` and `weights` to validate.

    Explicit features are split, so that the steps skip the validation rows. Any other design gives
    them zero weight.
    """

    scores: Tensor

    def __init__(
        self, design: Design, targets: Targets, bias: bool, loss: ConvexLoss, mask: Tensor
    ) -> None:
        self.validation_design = None
        if isinstance(design, FeatureDesign) and targets.choices is None:
            training_design = design.select(~mask).materialize()
            self.optimizer = LBFGS(training_design, targets.select(~mask), bias, loss)
            self.validation_design = design.select(mask).materialize()
            targets = targets.select(mask)
            self.weights = targets.row_weights
        else:
            self.weights = mask.to(design.device) * targets.row_weights
            training_targets = replace(targets, weights=targets.row_weights - self.weights)
            self.optimizer = LBFGS(design, training_targets, bias, loss)
        self.targets = targets.to(design.device, design.dtype)

    def fit(self, penalty: float) -> None:
        self.optimizer.minimize(penalty, _PATH_TOLERANCE)
        self.scores = self.optimizer.objective.scores
        if self.validation_design is not None:
            weights, bias = self.optimizer.objective.get_weights_and_bias()
            self.scores = self.validation_design.forward(weights, len(bias)).add_(bias.to(weights))
            if self.targets.offset is not None:
                self.scores += self.targets.offset


def cross_validate(
    design: Design,
    targets: Targets,
    bias: bool,
    loss: ConvexLoss,
    grid: Sequence[float] | None,
    folds: int,
) -> tuple[dict[str, Any], Tensor]:
    """Select the penalty with the lowest mean validation loss.

    Penalties are fitted from strongest to weakest. The path stops after the minimum only once the
    training error is far below the validation error. Before that, a rising loss may be due to a few
    high-variance noise directions, and weaker penalties may still fit the signal.

    Args:
        design: A linear design with n rows.
        targets: [n, k] targets.
        bias: Fit an intercept.
        loss: The training loss.
        grid: The candidate penalties; None scales a default grid to the features.
        folds: The number of folds.

    Returns:
        Report entries: the `penalties` that were fitted, their `held_out_losses`, the best
        `penalty` and its `held_out_accuracy`. Then the folds' mean `Objective.point` at that
        penalty, from which the fit to all rows can start.

    Raises:
        InputError: There are fewer than 2 rows, or a fit does not converge.
    """
    if len(targets.choices or targets) < 2:
        raise InputError("Cross-validation requires at least 2 rows. Set the penalty, or add rows.")
    row_weights = targets.row_weights
    if grid is None:
        penalty_scale = design.compute_total_variance(
            row_weights, targets.outputs, bias
        ) * loss.get_smoothness(targets)
        penalties = (
            torch.logspace(*_DEFAULT_GRID, dtype=torch.float64) * (penalty_scale or 1.0)
        ).tolist()
    else:
        penalties = sorted(grid, reverse=True)
    scored_folds = [
        _Fold(design, targets, bias, loss, mask) for mask in select_scored_folds(targets, folds)
    ]
    total_weight = sum(fold.weights.sum() for fold in scored_folds)

    def compute_validation_mean(metric: Callable[[Tensor, Targets], Tensor]) -> float:
        totals = (
            metric(fold.scores, fold.targets).double() @ fold.weights for fold in scored_folds
        )
        return float(sum(totals) / total_weight)

    def compute_squared_errors(scores: Tensor, fold_targets: Targets) -> Tensor:
        return (
            loss.compute_loss_and_gradient(scores, replace(fold_targets, weights=None))[1]
            .square_()
            .sum(1)
        )

    losses: list[float] = []
    first_objective = scored_folds[0].optimizer.objective
    for penalty in track_progress(penalties, "Penalty path"):
        for fold in scored_folds:
            fold.fit(penalty)
        losses.append(compute_validation_mean(loss.compute_validation_loss))
        if all(losses[-1] < earlier for earlier in losses[:-1]):
            mean_point = torch.stack(
                [fold.optimizer.objective.point for fold in scored_folds]
            ).mean(0)
            best = {
                "penalty": penalty,
                "held_out_accuracy": compute_validation_mean(_compute_row_accuracy),
            }
        if min(losses[-2:]) > 1.001 * min(losses) or losses[-1] > 1.05 * min(losses):
            training_error = compute_weighted_mean(
                compute_squared_errors(first_objective.scores, first_objective.targets),
                first_objective.row_weights,
            )
            if training_error < _OVERFIT_RATIO * compute_validation_mean(compute_squared_errors):
                break
        if grid is None and len(losses) >= _MIN_PATH_LENGTH:
            has_improved = min(losses) < 0.95 * losses[0]
            if has_improved and losses[-1] > 0.999 * losses[-2]:
                break
    return {"penalties": penalties[: len(losses)], "held_out_losses": losses, **best}, mean_point


def _compute_row_accuracy(scores: Tensor, targets: Targets) -> Tensor:
    """Return the [n] fraction of each row's most probable labels that `scores` predict."""
    if (layout := targets.choices) is not None:  # weighted so that the questions count equally
        is_correct = _compute_row_accuracy(
            layout.pad(scores[:, 0], -torch.inf), targets.pad_choices()
        )
        return layout.expand(is_correct * (len(targets) / len(layout) / layout.counts).to(scores))
    if targets.task_type.uses_softmax:
        return scores.argmax(1) == targets.values.argmax(1)
    return ((scores > 0) == (targets.values > 0.5)).float().mean(1)


def select_scored_folds(targets: Targets, folds: int) -> list[Tensor]:
    """Select the first stratified folds that together contain about 5,000 rows, or all folds.

    Args:
        targets: [n, k] targets.
        folds: The number of folds to split the rows into.

    Returns:
        One [n] boolean validation mask for each selected fold.
    """
    masks = make_stratified_folds(targets, folds)
    return masks[: -(-_TARGET_VALIDATION_ROWS * len(masks) // len(targets.choices or targets))]


def make_stratified_folds(targets: Targets, folds: int, seed: int = 0) -> list[Tensor]:
    """Split the rows into folds, stratified by the most probable class.

    A class may have fewer rows than there are folds. Multilabel targets use the first label. The
    questions of a choice task are not stratified, and their choices stay together.

    Args:
        targets: [n, k] targets.
        folds: The number of folds; at most n are returned.
        seed: The seed of the shuffle.

    Returns:
        One [n] boolean validation mask for each fold, in host memory.
    """
    if (layout := targets.choices) is not None:
        return list(map(layout.expand, make_stratified_folds(targets.pad_choices(), folds, seed)))
    values = targets.values
    classes = values.argmax(1) if targets.task_type.uses_softmax else (values[:, 0] > 0.5).long()
    classes = classes.cpu() * targets.task_type.has_class_prior
    order = torch.randperm(len(values), generator=torch.Generator().manual_seed(seed))
    ranks = order[classes[order].argsort(stable=True)].argsort()
    return [ranks % folds == fold for fold in range(min(folds, len(values)))]
