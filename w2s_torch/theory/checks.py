"""Validation of the numeric settings of the Gaussian model."""

import math
from numbers import Real
from typing import Any

from w2s_torch.utils.errors import InputError, check_count

TOLERANCE = 1e-9
"""Absolute tolerance for comparing exponents, so that 0.9 + 0.5 equals 1.4."""

_MAX_LOG10_SIZE = 100  # squares of sizes must stay finite in float64


def check_real(key: str, value: Any, low: float = -math.inf, high: float = math.inf) -> None:
    """Check that a setting is a finite number in [low, high].

    Args:
        key: Setting name for error messages.
        value: Value to check.
        low: Inclusive lower bound.
        high: Inclusive upper bound.

    Raises:
        InputError: If `value` is not a finite number within the bounds.
    """
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise InputError(f"{key}={value} must be a finite number.")
    if not low <= float(value) <= high:
        expected = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
        raise InputError(f"{key}={value} must be {expected}.")


def validate_integer(key: str, value: Any, minimum: int = 1) -> int:
    """Convert a setting to a Python integer, accepting integral floats such as 1e9.

    Args:
        key: Setting name for error messages.
        value: Value to convert.
        minimum: Inclusive lower bound.

    Returns:
        The value as an `int`, which cannot overflow.

    Raises:
        InputError: If `value` is not an integer from `minimum` to 1e100.
    """
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    check_count(key, value, minimum)
    if value > 10**_MAX_LOG10_SIZE:
        raise InputError(f"{key} is beyond 1e{_MAX_LOG10_SIZE}. Use a smaller value.")
    return int(value)


def floor_power(n: int, exponent: float, key: str = "the exponent") -> int:
    """Compute ⌊n^exponent⌋, correcting for floating-point rounding.

    Args:
        n: Base.
        exponent: Exponent.
        key: Name of the exponent for error messages.

    Returns:
        The integer part of the power, such as 10 for n=1000 and exponent=1/3.

    Raises:
        InputError: If the power exceeds 1e100.
    """
    if exponent * math.log10(n) > _MAX_LOG10_SIZE:
        raise InputError(f"{n}^{exponent} is beyond 1e{_MAX_LOG10_SIZE}. Lower {key}.")
    value = float(n) ** exponent
    return round(value) if math.isclose(value, round(value), rel_tol=1e-13) else math.floor(value)


def resolve_pool_size(
    n: int, m: Any, u: Any, prefix: str = "", default: float | None = None
) -> int:
    """Resolve the number of pseudolabels from either `m` or `u`.

    Args:
        n: Number of clean rows.
        m: Pool size, or None.
        u: Pool size exponent, or None.
        prefix: Prefix of setting names in error messages.
        default: Value of `u` when both `m` and `u` are None.

    Returns:
        `m`, or ⌊n^u⌋.

    Raises:
        InputError: If both or neither are set, or the value is out of range.
    """
    u = default if m is None and u is None else u
    if (m is None) == (u is None):
        raise InputError(f"Set exactly one of {prefix}m and {prefix}u (pool size m = n^u).")
    if m is not None:
        return validate_integer(f"{prefix}m", m)
    check_real(f"{prefix}u", u, 0)
    return floor_power(n, u, f"{prefix}u")
