"""The lower tail of the maximum of N standard Gaussians with equal correlation ρ.

By Slepian's lemma it bounds the tail of any N whose correlations are at most ρ.
"""

import math

from scipy.integrate import quad
from scipy.optimize import brentq
from scipy.special import erfcx, log_ndtr

from w2s_torch.theory.checks import check_real, validate_integer
from w2s_torch.utils.errors import InputError

_MAX_LOG_DROP = 45.0  # integration stops where the integrand is e^−45 times its maximum


def log_max_cdf(t: float, count: int, rho: float) -> float:
    """Compute log P(max ≤ t) = log E Φ((t − √ρ·Z)/√(1 − ρ))^N, with Z standard normal.

    The integrand is log-concave, so it is normalized by its maximum and integrated outward from
    there.

    Args:
        t: Threshold, in [−1000, 1000].
        count: Number N of standard Gaussians.
        rho: Their pairwise correlation ρ, in [0, 1].

    Returns:
        The log probability.

    Raises:
        InputError: If an argument is out of range.

    Examples:
        >>> round(log_max_cdf(0.0, count=3, rho=0.5), 4)  # log(1/4)
        -1.3863
    """
    check_real("t", t, -1e3, 1e3)
    check_real("rho", rho, 0, 1)
    size = float(validate_integer("count", count))
    if rho in (0, 1):
        return float(log_ndtr(t)) * (1 if rho else size)
    shared_std, independent_std = math.sqrt(rho), math.sqrt(1 - rho)

    def compute_log_integrand(z: float) -> float:
        return size * float(log_ndtr((t - shared_std * z) / independent_std)) - z * z / 2

    def compute_derivative(z: float) -> float:
        hazard = math.sqrt(2 / math.pi) / float(
            erfcx((shared_std * z - t) / independent_std / math.sqrt(2))
        )
        return -z - size * shared_std / independent_std * hazard

    left = -1.0
    while compute_derivative(left) < 0:
        left *= 2
    peak = brentq(compute_derivative, left, 0, xtol=1e-14, maxiter=1000)
    log_peak = compute_log_integrand(peak)

    # Split the domain at fixed drops of the log integrand, to resolve arbitrarily steep decay.
    area, drops = 0.0, (1e-12, 1e-9, 1e-6, 1e-3, 0.1, 1, 4, 16, _MAX_LOG_DROP)
    for sign in (-1, 1):
        start = peak
        for drop in drops:
            if drop < 1e-13 * abs(log_peak):  # below the rounding error of the maximum
                continue
            bound = peak + sign * (math.sqrt(2 * drop) + 1)
            end = brentq(
                lambda z, drop=drop: max(compute_log_integrand(z) - log_peak + drop, -1e3),
                peak,
                bound,
            )
            result = quad(
                lambda z: math.exp(compute_log_integrand(z) - log_peak),
                *sorted((start, end)),
                epsabs=0,
                epsrel=1e-10,
                full_output=True,  # suppresses the roundoff warning
            )
            area, start = area + result[0], end
    return min(log_peak + math.log(area or 1) - math.log(2 * math.pi) / 2, 0.0)


def max_cdf(t: float, count: int, rho: float) -> float:
    """Compute P(max ≤ t) for equicorrelated standard Gaussians.

    Args:
        t: Threshold, in [−1000, 1000].
        count: Number N of Gaussians.
        rho: Their pairwise correlation, in [0, 1].

    Returns:
        The probability. It underflows below about 1e-308; use `log_max_cdf` there.

    Raises:
        InputError: If an argument is out of range.

    Examples:
        >>> round(max_cdf(0.0, count=3, rho=0.5), 6)
        0.25
    """
    return math.exp(log_max_cdf(t, count, rho))


def tail_threshold(count: int, rho: float, delta: float) -> float:
    """Compute t = δ·√(2(1 − ρ)·log N), the fraction δ of the typical maximum.

    Args:
        count: Number N of Gaussians.
        rho: Their pairwise correlation ρ, in [0, 1].
        delta: The fraction δ.

    Returns:
        The threshold t.

    Raises:
        InputError: If `count` or `rho` is out of range.

    Examples:
        >>> round(tail_threshold(100, rho=0.5, delta=0.5), 3)
        1.073
    """
    check_real("rho", rho, 0, 1)
    return delta * math.sqrt(2 * (1 - rho) * math.log(validate_integer("count", count)))


def log_tail_rate(count: int, rho: float, delta: float) -> float:
    """Compute the log of the asymptotic rate of P(max ≤ `tail_threshold`).

    Up to a constant factor, the rate is N^(−(1−δ)²(1−ρ)/ρ) · (log N)^((1 − ρ(2 − δ) − δ)/(2ρ)).
    The paper's constant, √(ρ/(1 − ρ)), is not applied because it is too small for ρ < ½: at
    ρ = ⅓, δ = 0 and N = 10⁴ the exact probability is 6.4 times that bound.

    Args:
        count: Number N of Gaussians, at least 2.
        rho: Their pairwise correlation ρ, in (0, 1).
        delta: Fraction δ of the typical maximum, in [0, 1).

    Returns:
        The log rate, without the constant.

    Raises:
        InputError: If an argument is out of range.

    Examples:
        >>> round(log_tail_rate(100, rho=0.5, delta=0.0), 3)
        -4.605
    """
    check_real("rho", rho)
    check_real("delta", delta)
    if not (0 < rho < 1 and 0 <= delta < 1):
        raise InputError(f"Expected 0 < rho < 1 and 0 ≤ delta < 1, got {rho=}, {delta=}.")
    log_count = math.log(validate_integer("count", count, 2))
    power = (1 - rho * (2 - delta) - delta) / (2 * rho)
    return -((1 - delta) ** 2) * (1 - rho) / rho * log_count + power * math.log(log_count)
