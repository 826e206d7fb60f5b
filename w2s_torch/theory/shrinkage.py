"""Effective regularization of a least-squares fit, for any covariance spectrum."""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import brentq


class Regularization(NamedTuple):
    """Effective regularization of a fit on m rows.

    Attributes:
        kappa: An eigendirection with eigenvalue λ is shrunk by h = λ/(λ + kappa).
        inflation: Factor 1/(1 − Σh²/m) by which label noise is amplified.
    """

    kappa: float
    inflation: float


def compute_regularization(
    eigenvalues: Any, m: int, alpha: float = 0.0, counts: Any = None
) -> Regularization:
    """Solve Σ λ/(λ + κ) + alpha/κ = m for the effective regularization κ.

    Args:
        eigenvalues: Covariance eigenvalues λ [levels]. Nonpositive ones are ignored.
        m: Number of training rows.
        alpha: Ridge penalty, or 0 for MNI.
        counts: Multiplicity of each eigenvalue [levels]. Defaults to 1.

    Returns:
        κ and the noise inflation. For MNI with d features, κ is 0 for m ≥ d, and the inflation is
        infinite at m = d.
    """
    values = np.asarray(eigenvalues, dtype=float)
    positive_indices = np.flatnonzero(values > 0)
    sizes = (
        [1] * len(positive_indices)
        if counts is None
        else [int(counts[i]) for i in positive_indices]
    )
    values, multiplicities, dimension_gap = (
        values[positive_indices],
        np.array(sizes, dtype=float),
        sum(sizes) - m,
    )
    if alpha == 0 and dimension_gap <= 0:
        return Regularization(0.0, m / -dimension_gap if dimension_gap else math.inf)

    def compute_residual(log_kappa: float) -> float:
        kappa = math.exp(log_kappa)
        if dimension_gap < m:  # Σh is close to d: sum 1 − h instead to avoid cancellation
            return dimension_gap - multiplicities @ (kappa / (values + kappa)) + alpha / kappa
        return multiplicities @ (values / (values + kappa)) + alpha / kappa - m

    lower_bound = max(alpha / m, values.min() * dimension_gap / m if dimension_gap > 0 else 0)
    upper_bound = (multiplicities @ values + alpha) / m
    kappa = math.exp(
        brentq(compute_residual, math.log(lower_bound) - 1, math.log(upper_bound) + 1, xtol=1e-13)
    )
    # m − Σh², computed as Σh(1 − h) + α/κ to avoid cancellation.
    residual_degrees = (
        multiplicities @ (values / (values + kappa) * (kappa / (values + kappa))) + alpha / kappa
    )
    return Regularization(kappa, float(m / residual_degrees))
