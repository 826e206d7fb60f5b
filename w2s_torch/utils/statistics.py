"""Student's t interval of a mean. Does not import torch."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import stdtrit


def compute_t_factor(sample_count: int) -> float:
    """Compute t₀.₉₇₅(n − 1)/√n, the half-width of a mean's 95% interval in standard deviations.

    Args:
        sample_count: Number n of independent samples, at least 2.

    Returns:
        The factor by which the sample standard deviation is multiplied.
    """
    return float(stdtrit(sample_count - 1, 0.975)) / math.sqrt(sample_count)


def compute_t_interval(values: Sequence[float] | np.ndarray) -> list[float] | None:
    """Compute Student's 95% t interval of the mean.

    Args:
        values: Independent samples [n].

    Returns:
        [low, high], or None for fewer than two samples.

    Examples:
        >>> [round(bound, 2) for bound in compute_t_interval([1, 2, 3])]
        [-0.48, 4.48]
    """
    if len(values) < 2:
        return None
    half_width = compute_t_factor(len(values)) * np.std(values, ddof=1)
    return [float(np.mean(values) - half_width), float(np.mean(values) + half_width)]
