"""95% intervals for an accuracy and for a paired difference that hold for few rows."""

import math

import numpy as np
lazy from scipy.stats import binomtest

from w2s_torch.evaluation.intervals import Z_95
from w2s_torch.evaluation.summary import Interval


def compute_accuracy_interval(row_accuracy: np.ndarray, variance_factor: float = 1.0) -> Interval:
    """Compute the Wilson score interval, with continuity correction, of a mean accuracy.

    Args:
        row_accuracy: [n] 0 or 1; for several labels, each row's fraction of correct labels. A row
            then counts as one trial, which is conservative.
        variance_factor: The variance of the mean, relative to that of independent rows.

    Returns:
        The lower and upper bounds.
    """
    total = round(float(row_accuracy.sum()), 9)
    level = math.erf(Z_95 * math.sqrt(variance_factor / 2))
    low, high = (
        binomtest(count, len(row_accuracy)).proportion_ci(level, method="wilsoncc")
        for count in (math.floor(total), math.ceil(total))
    )
    return [float(low.low), float(high.high)]


def compute_difference_interval(differences: np.ndarray) -> Interval:
    """Compute the adjusted Wald interval of a mean paired difference of accuracies.

    The differences +1 and −1 are added as two pseudo-rows (Bonett and Price's adjustment), so the
    interval has a positive width even if the two models agree on every row.

    Args:
        differences: [n] values in [−1, 1].

    Returns:
        The lower and upper bounds, within [−1, 1].
    """
    padded = np.append(differences, [1.0, -1.0])
    half_width = Z_95 * padded.std() / math.sqrt(len(padded))
    return np.clip([padded.mean() - half_width, padded.mean() + half_width], -1, 1).tolist()
