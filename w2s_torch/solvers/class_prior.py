"""Per-class score offsets that make the predictions match a given class prior."""

import torch
from torch import Tensor

from w2s_torch.data.task_type import TaskType
from w2s_torch.utils import blas

_MIN_DERIVATIVE = 1e-30
_INVERSE_TEMPERATURES = (2.0, 7.0, 30.0)
_MIN_RELATIVE_LOGIT = -50.0  # relative to the row maximum; avoids subnormal numbers


def match_class_prior(
    logits: Tensor, class_prior: Tensor, task_type: TaskType, steps: int = 20
) -> Tensor:
    """Solve for the offset b at which the mean probability of `logits` + b is `class_prior`.

    A softmax uses Sinkhorn iterations. A sigmoid uses Newton steps, clipped to ±2.

    Args:
        logits: [..., n, k] logits.
        class_prior: [..., k] the required mean probabilities.
        task_type: The interpretation of the k outputs.
        steps: The number of Sinkhorn iterations, or twice the number of Newton steps.

    Returns:
        The [..., 1, k] offset.
    """
    class_prior = class_prior.to(logits).unsqueeze(-2)
    if task_type.uses_softmax:
        return _run_sinkhorn(logits.mT.contiguous(), class_prior, steps)
    offset = _match_quantiles(logits, class_prior.squeeze(-2))
    for _ in range(steps // 2):
        p = (logits + offset).sigmoid_()
        derivative = (p * (1 - p)).mean(-2, keepdim=True) + _MIN_DERIVATIVE
        offset += ((class_prior - p.mean(-2, keepdim=True)) / derivative).clamp(-2, 2)
    return offset


def match_label_counts(scores: Tensor, class_prior: Tensor, task_type: TaskType) -> Tensor:
    """Solve for the offset b at which the hard labels of `scores` + b follow `class_prior`.

    A sigmoid output uses a quantile, which is exact to one row. A softmax runs Sinkhorn iterations
    at decreasing temperatures, which is accurate to about 1% of the rows.

    Args:
        scores: [..., n, k] scores.
        class_prior: [..., k] the required class frequencies.
        task_type: The interpretation of the k outputs.

    Returns:
        The [..., 1, k] offset.
    """
    if not task_type.uses_softmax:
        return _match_quantiles(scores, class_prior)
    class_scores, class_prior = scores.mT.contiguous(), class_prior.to(scores).unsqueeze(-2)
    offset = -class_scores.mean(-1, keepdim=True)
    deviation = (class_scores + offset).square_().mean((-2, -1), keepdim=True).sqrt() + 1e-12
    for inverse_temperature in _INVERSE_TEMPERATURES:
        logits = (class_scores + offset).mul_(inverse_temperature / deviation)
        correction = _run_sinkhorn(logits, class_prior, 10).mT
        offset = offset + correction * (deviation / inverse_temperature)
    return offset.mT


def assign_labels(scores: Tensor, class_prior: Tensor, task_type: TaskType) -> Tensor:
    """Convert scores to hard targets whose class frequencies follow `class_prior`.

    Args:
        scores: [..., n, k] scores.
        class_prior: [..., k] the required class frequencies.
        task_type: The interpretation of the k outputs.

    Returns:
        The [..., n, k] hard targets of `scores` + `match_label_counts`; of `scores` alone for a
        choice task, which has no class prior.
    """
    if not task_type.has_class_prior:
        return task_type.to_hard_targets(scores)
    return task_type.to_hard_targets(scores + match_label_counts(scores, class_prior, task_type))


def _match_quantiles(scores: Tensor, class_prior: Tensor) -> Tensor:
    """Return the [..., 1, k] offset that makes the fraction `class_prior` of `scores` positive."""
    ordered = blas.sort_values(scores.mT)
    padded = torch.cat([ordered[..., :1] - 1, ordered, ordered[..., -1:] + 1], -1)
    negative_count = ((1 - class_prior.to(scores)) * scores.shape[-2]).round().long()
    index = negative_count.unsqueeze(-1).expand_as(ordered[..., :1])
    return -(padded.gather(-1, index) + padded.gather(-1, index + 1)).mT / 2


def _run_sinkhorn(logits: Tensor, class_prior: Tensor, steps: int) -> Tensor:
    """Return the [..., 1, k] offset for [..., k, n] `logits`, a layout that vectorizes over n."""
    kernel = (logits - logits.amax(-2, keepdim=True)).clamp_(min=_MIN_RELATIVE_LOGIT).exp_()
    scale = torch.ones_like(kernel[..., :1].mT)
    for _ in range(steps):
        scale = class_prior / ((scale @ kernel).reciprocal_() @ kernel.mT)
        scale = (scale / scale.amax(-1, keepdim=True)).clamp_(min=1e-7)
    return scale.log()
