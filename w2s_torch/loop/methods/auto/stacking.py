"""Stacking: non-negative weights for a sum of candidates' out-of-fold scores."""

import torch
from scipy.optimize import nnls
from torch import Tensor

from w2s_torch.data.targets import Targets
from w2s_torch.solvers.class_prior import match_class_prior

_PENALTY = 16.0
_MAX_STEPS = 30


def fit_stacking_weights(
    scores: Tensor,
    targets: Targets,
    class_prior: Tensor,
    default_weights: Tensor,
    fit_bias: bool = False,
) -> Tensor:
    """Minimize the cross-entropy of logit(class_prior) + Σ aᵢ·scoresᵢ over weights a ≥ 0.

    The weights are not normalized, so they also calibrate. Few rows cannot distinguish correlated
    candidates, so the penalty 8·|a/t − default_weights|² is added, where t is the
    `fit_temperature` of the default mixture.

    Args:
        scores: [c, n, k] out-of-fold scores of c candidates.
        targets: [n, k] true labels.
        class_prior: [k] the class prior of these rows.
        default_weights: [c] the mixture toward which a is regularized, on the CPU.
        fit_bias: Replace logit(class_prior) by a fitted bias for each class.

    Returns:
        The [c] float64 weights a, on the CPU.
    """
    default_scores = torch.tensordot(default_weights.to(scores), scores, 1)
    scale = fit_temperature(default_scores, targets, class_prior, fit_bias)
    center, penalty = scale * default_weights.double(), _PENALTY / max(scale, 0.3) ** 2
    return _minimize_cross_entropy(scores, targets, class_prior, center, penalty, fit_bias)


def fit_temperature(
    scores: Tensor, targets: Targets, class_prior: Tensor, fit_bias: bool = False
) -> float:
    """Minimize the cross-entropy of logit(class_prior) + t·scores over the inverse temperature t.

    Args:
        scores: [n, k] scores.
        targets: [n, k] labels.
        class_prior: [k] the class prior of these rows.
        fit_bias: Replace logit(class_prior) by a fitted bias for each class.

    Returns:
        t, clamped to at least 0.05.
    """
    center = torch.ones(1).double()
    scale = _minimize_cross_entropy(scores[None], targets, class_prior, center, 1e-3, fit_bias)
    return max(float(scale), 0.05)


def _minimize_cross_entropy(
    scores: Tensor,
    targets: Targets,
    class_prior: Tensor,
    center: Tensor,
    penalty: float,
    fit_bias: bool,
) -> Tensor:
    """Minimize cross-entropy + penalty·|a − center|²/2 by non-negative Newton steps.

    As in Platt scaling, label smoothing of 1/(n + 1) keeps the weights finite on separable rows.
    The c weights and their c × c system are on the host, and the scores stay on their device.
    """
    task_type, scores, class_prior = (
        targets.task_type,
        scores.double(),
        class_prior.to(scores.device, torch.float64),
    )
    y = targets.values.double().lerp(class_prior, 1 / (len(targets) + 1))
    if fit_bias:  # centering decorrelates the weights from the bias, which the Hessian omits
        scores = scores - scores.mean(1, keepdim=True)
    prior_logits, flat_scores = task_type.to_logits(class_prior), scores.flatten(1)

    def compute_logits(weights: Tensor) -> Tensor:
        logits = prior_logits + (weights.to(scores) @ flat_scores).view(scores.shape[1:])
        if fit_bias:
            logits += match_class_prior(logits, y.mean(0), task_type)
        return logits

    def compute_objective(weights: Tensor) -> float:
        loss = task_type.compute_cross_entropy(compute_logits(weights), y).sum().cpu()
        return float(loss + penalty * (weights - center).square().sum() / 2)

    weights, objective = center, compute_objective(center)
    for _ in range(_MAX_STEPS):
        p = task_type.to_probabilities(compute_logits(weights))
        gradient = (flat_scores @ (p - y).flatten()).cpu() + penalty * (weights - center)
        if task_type.uses_softmax:
            jacobian = (scores - torch.einsum("cnk,nk->cn", scores, p)[..., None]).mul_(p.sqrt())
        else:
            jacobian = scores * (p * (1 - p)).sqrt()
        hessian = (jacobian.flatten(1) @ jacobian.flatten(1).T).cpu()
        hessian.diagonal().mul_(1 + 1e-12).add_(penalty)  # definite even for collinear candidates
        step = _solve_nonnegative_step(hessian, gradient, weights)
        if -float(gradient @ step) < 1e-4:
            break
        while (trial := compute_objective(weights + step)) > objective and step.abs().max() > 1e-9:
            step /= 2
        weights, objective = weights + step, trial
    return weights


def _solve_nonnegative_step(hessian: Tensor, gradient: Tensor, weights: Tensor) -> Tensor:
    """Minimize gradient·s + sᵀ·hessian·s/2 subject to weights + s ≥ 0."""
    factor = torch.linalg.cholesky(hessian)
    whitened_gradient = torch.linalg.solve_triangular(factor, gradient[:, None], upper=False)[:, 0]
    right_hand_side = factor.T @ weights - whitened_gradient
    return torch.from_numpy(nnls(factor.T.numpy(), right_hand_side.numpy())[0]) - weights
