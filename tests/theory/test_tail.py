import math

import mpmath
import numpy as np
import pytest
from scipy.stats import norm

from w2s_torch.theory import log_max_cdf, log_tail_rate, max_cdf, tail_threshold
from w2s_torch.utils.errors import InputError


@pytest.mark.parametrize("count", [1, 2, 1000, 10**9, 1e16])
def test_cdf_at_zero_is_reciprocal_for_rho_one_half(count):
    assert max_cdf(0, count, 0.5) * (count + 1) == pytest.approx(1, rel=1e-9)


@pytest.mark.parametrize("rho", [0, 1e-9, 0.3, 1 - 1e-9, 1])
def test_closed_forms(rho):
    for t in (-300, -30, 0.5, 6):
        assert log_max_cdf(t, 1, rho) == pytest.approx(norm.logcdf(t), rel=1e-9, abs=1e-11)
    assert max_cdf(0, 2, rho) == pytest.approx(1 / 4 + math.asin(rho) / (2 * math.pi), rel=1e-9)


@pytest.mark.parametrize(("t", "count", "rho"), [(-5, 10**16, 0.1), (2, 10**12, 0.3)])
def test_far_tail_matches_mpmath(t, count, rho):
    def compute_log_integrand(z):
        x = (t - math.sqrt(rho) * z) / math.sqrt(1 - rho)
        return count * mpmath.log1p(-mpmath.ncdf(-x)) - z * z / 2

    grid = np.arange(-60, 0, 0.01)
    log_values = count * norm.logcdf((t - rho**0.5 * grid) / (1 - rho) ** 0.5) - grid**2 / 2
    peak = grid[log_values.argmax()]
    with mpmath.workdps(25):
        area = mpmath.fsum(
            mpmath.exp(compute_log_integrand(mpmath.mpf(z)))
            for z in peak + np.arange(-400, 200) / 50
        )
        expected = float(mpmath.log(area / 50 / mpmath.sqrt(2 * mpmath.pi)))
    assert log_max_cdf(t, count, rho) == pytest.approx(expected, abs=1e-8)


def test_equal_correlation_maximizes_cdf():
    rng = np.random.default_rng(0)

    def estimate_cdf(loadings):
        shared, independent = rng.standard_normal((100_000, 1)), rng.standard_normal((100_000, 20))
        return ((loadings * shared + np.sqrt(1 - loadings**2) * independent).max(1) <= 0.5).mean()

    exact = max_cdf(0.5, 20, 0.6)
    assert estimate_cdf(np.full(20, 0.6**0.5)) == pytest.approx(exact, abs=0.005)
    assert estimate_cdf(np.linspace(0.3, 0.6, 20) ** 0.5) < exact


@pytest.mark.parametrize(("rho", "delta"), [(0.7, 0), (0.5, 0.5), (0.25, 0.3)])
def test_ratio_to_rate_converges(rho, delta):
    first, second = (
        log_max_cdf(tail_threshold(count, rho, delta), count, rho)
        - log_tail_rate(count, rho, delta)
        for count in (1e16, 1e64)
    )
    assert abs(second - first) < 0.1


def test_published_constant_is_too_small_for_rho_one_third():
    rho, count = 1 / 3, 10**4
    bound = math.sqrt(rho / (1 - rho)) * math.exp(log_tail_rate(count, rho, 0))
    assert max_cdf(0, count, rho) / bound == pytest.approx(6.4, abs=0.05)


def test_log_tail_rate_rejects_delta_one():
    with pytest.raises(InputError, match="delta < 1"):
        log_tail_rate(100, 0.5, 1)
