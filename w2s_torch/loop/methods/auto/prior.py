"""Estimation of the pool's class prior."""

from statistics import NormalDist

import torch
from torch import Tensor

from w2s_torch.data.targets import Targets
from w2s_torch.data.task_type import TaskType
from w2s_torch.solvers.class_prior import match_class_prior

_LOG_CONCENTRATION_GRID = (-0.5, 3.5, 33)  # the arguments of torch.logspace
_TEST_LEVEL = 0.005
_PSEUDOCOUNT = 1.0
_MIN_CLASS_COUNT = 3
_MAX_PRIOR_RATIO = 10.0
_EM_STEPS = 100
_BIAS_STEPS = 100
_MIN_PRIOR = 1e-6


def shrink_prior(frequencies: Tensor, sample_size: float, task_type: TaskType) -> Tensor:
    """Shrink class frequencies toward the uniform distribution, according to their sampling error.

    Args:
        frequencies: [k] observed class frequencies.
        sample_size: The effective number of rows in which they were observed.
        task_type: The interpretation of the k outputs.

    Returns:
        The [k] posterior mean under a symmetric Dirichlet prior of log-uniform concentration.
    """
    counts = sample_size * task_type.group_probabilities(frequencies.double())
    concentration = torch.logspace(*_LOG_CONCENTRATION_GRID).to(counts)[:, None, None]
    total = counts.shape[1] * concentration
    log_evidence = ((counts + concentration).lgamma() - concentration.lgamma()).sum(2, keepdim=True)
    log_evidence += total.lgamma() - (sample_size + total).lgamma()
    mean = (log_evidence.softmax(0) * (counts + concentration) / (sample_size + total)).sum(0)
    return task_type.ungroup_probabilities(mean.float())


def estimate_prior(
    labels: Targets, clean_probabilities: Tensor, pool_probabilities: Tensor
) -> Tensor:
    """Estimate the pool's class prior, with a student's probabilities as a control variate.

    The student's mean on the pool plus its mean residual on the clean rows is unbiased if both
    have one distribution. If its variance is not below that of the label frequencies, those are
    used instead.

    Args:
        labels: [n, k] true labels of the clean rows.
        clean_probabilities: [n, k] the student's probabilities for the clean rows.
        pool_probabilities: [m, k] its probabilities for the pool.

    Returns:
        The [k] estimate, after `shrink_prior` at its effective sample size.
    """
    y, n, task_type = labels.values.float(), len(labels), labels.task_type
    label_variance, residuals = float(y.var(0).sum()), y - clean_probabilities
    variance = float(residuals.var(0).sum()) / n + label_variance / len(pool_probabilities)
    if variance >= label_variance / n:
        return shrink_prior(y.mean(0), n, task_type)
    estimate = (pool_probabilities.mean(0) + residuals.mean(0)).clamp(0.25 / n, 1 - 0.25 / n)
    estimate = task_type.normalize_probabilities(estimate)
    return shrink_prior(estimate, label_variance / variance, task_type)


def clip_prior(class_prior: Tensor, labeler_priors: Tensor, task_type: TaskType) -> Tensor:
    """Limit each class's prior to ten times its mean probability under a labeler.

    This prevents assigning rows to a class that the labeler cannot predict.

    Args:
        class_prior: [k] the estimated prior.
        labeler_priors: [f, k] the mean probabilities of f labelers.
        task_type: The interpretation of the k outputs.

    Returns:
        [f, k] priors.
    """
    clipped = torch.minimum(class_prior, _MAX_PRIOR_RATIO * labeler_priors)
    if task_type.uses_softmax:
        return task_type.normalize_probabilities(clipped)
    return torch.maximum(clipped, 1 - _MAX_PRIOR_RATIO * (1 - labeler_priors))


def has_equal_class_counts(labels: Targets) -> bool:
    """Return whether the class counts of `labels` differ by at most 1, as when sampled by class."""
    counts = labels.task_type.group_probabilities(labels.values).sum(0)
    if len(counts) > 1:  # several independent labels
        return False
    counts = counts[counts > 0]
    return len(counts) > 1 and bool(counts.min() >= (counts.max() - 1).clamp(min=_MIN_CLASS_COUNT))


def detect_label_shift(clean_probabilities: Tensor, pool_probabilities: Tensor) -> bool:
    """Test whether a model's mean probabilities differ between the clean rows and the pool.

    Args:
        clean_probabilities: [n, k] probabilities for the clean rows.
        pool_probabilities: [m, k] probabilities for the pool.

    Returns:
        Whether a two-sided z-test finds a difference above 0.01 in any output, at the
        Bonferroni-corrected level 0.005.
    """
    n, output_count = clean_probabilities.shape
    if n < 2:
        return False
    variance = torch.maximum(clean_probabilities.var(0), pool_probabilities.var(0, correction=0))
    standard_error = (variance * (1 / n + 1 / len(pool_probabilities))).sqrt()
    threshold = -NormalDist().inv_cdf(_TEST_LEVEL / 2 / output_count)
    difference = (clean_probabilities.mean(0) - pool_probabilities.mean(0)).abs()
    return bool((difference > threshold * standard_error + 0.01).any())


def estimate_shifted_prior(
    clean_logits: Tensor, pool_logits: Tensor, labels: Targets, fallback: Tensor
) -> Tensor:
    """Estimate the pool's class prior by the EM iteration of Saerens et al. (2002).

    The likelihood ratios are calibrated on n rows, so the pool counts as the effective sample
    size 1/Σ(π²/count) of those, beside a Dirichlet prior of one row per class with the mean
    `fallback`. Without that prior, calibration error drives rare classes to 0. A class with no
    clean row cannot be calibrated: it keeps its value in `fallback`.

    Args:
        clean_logits: [n, k] out-of-fold logits of the clean rows, calibrated up to a bias.
        pool_logits: [m, k] logits of the pool, on the same scale.
        labels: The n true labels.
        fallback: [k] the prior estimated without true labels.

    Returns:
        The [k] mean posterior probabilities of the pool, after `shrink_prior` at the sample size
        n·R²/(1 − R²), where R² is the variance of `labels` that `clean_logits` explain.
    """
    task_type, y = labels.task_type, labels.values.float()
    counts = task_type.group_probabilities(y).sum(0)
    clean_prior = compute_class_frequencies(labels)
    bias = match_class_prior(clean_logits, clean_prior, task_type, _BIAS_STEPS)
    log_ratios = task_type.group_logits(pool_logits + bias - task_type.to_logits(clean_prior))
    ratios = log_ratios.masked_fill(counts == 0, -torch.inf).softmax(-1).clamp(min=1e-20)

    fallback_logits = pool_logits + match_class_prior(pool_logits, fallback, task_type, _BIAS_STEPS)
    absent = task_type.group_logits(fallback_logits).softmax(-1) * (counts == 0)
    pseudocounts = _PSEUDOCOUNT * counts.shape[1] * task_type.group_probabilities(fallback)
    present = _run_em(ratios, 1 - absent.sum(-1), counts, pseudocounts + _MIN_PRIOR)
    estimate = task_type.ungroup_probabilities(present + absent.mean(0))
    estimate = estimate.clamp(_MIN_PRIOR, 1 - _MIN_PRIOR)

    residuals = y - task_type.to_probabilities(clean_logits + bias)
    variance_ratio = float(y.var(0).sum()) / (float(residuals.var(0).sum()) + _MIN_PRIOR)
    return shrink_prior(estimate, max(len(y) * (variance_ratio - 1), len(y) / 4), task_type)


def compute_class_frequencies(labels: Targets) -> Tensor:
    """Return the [k] class frequencies of `labels`, bounded away from 0 and 1."""
    return labels.values.float().mean(0).clamp(_MIN_PRIOR, 1 - _MIN_PRIOR)


def _run_em(ratios: Tensor, row_weights: Tensor, counts: Tensor, pseudocounts: Tensor) -> Tensor:
    """Return the [g, c] mean posterior of [m, g, c] likelihood `ratios` at the MAP prior.

    `row_weights` is [m, g]. `counts` and `pseudocounts` are [g, c], for the clean rows and the
    Dirichlet prior.
    """
    ratios, row_weights = ratios.permute(1, 2, 0).contiguous(), row_weights.T[:, None]
    estimate = counts / counts.sum(-1, keepdim=True)
    for _ in range(_EM_STEPS):
        normalizers = row_weights / (estimate[:, None] @ ratios)
        posterior = estimate * (normalizers @ ratios.mT)[:, 0] / ratios.shape[2]
        effective_size = 1 / (estimate.square() / counts.clamp(min=1)).sum(-1, keepdim=True)
        estimate = (effective_size * posterior + pseudocounts) * (counts > 0)
        estimate = estimate / estimate.sum(-1, keepdim=True)
    return posterior
