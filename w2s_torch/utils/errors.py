"""The exception for invalid user input, and argument validators."""

import math
from collections.abc import Collection
from numbers import Real
from types import UnionType

lazy import numpy as np

WARNING_PREFIX = "Warning: "
"""Starts an entry of a result's `notes` that reports a possibly misleading number."""


class InputError(ValueError):
    """A setting or an input is invalid. The message names the cause and the fix."""


def check_choice(key: str, value: object, choices: Collection[object]) -> None:
    """Validate that a setting is one of the allowed values.

    Args:
        key: The parameter name for the message.
        value: The value to validate.
        choices: The allowed values.

    Raises:
        InputError: `value` is not in `choices`.
    """
    if value not in list(choices):
        raise InputError(f"{key}={value} is unknown. Choose from: {', '.join(map(str, choices))}.")


def check_count(key: str, value: object, minimum: int = 1) -> None:
    """Validate an integer setting.

    Args:
        key: The parameter name for the message.
        value: The value to validate.
        minimum: The smallest allowed value.

    Raises:
        InputError: `value` is a boolean, is not an integer, or is too small.
    """
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < minimum:
        raise InputError(f"{key}={value} must be a whole number, {minimum} or more.")


def check_number(key: str, value: object, optional: bool = False) -> None:
    """Validate a real-valued setting.

    Args:
        key: The parameter name for the message.
        value: The value to validate.
        optional: Also accept None.

    Raises:
        InputError: `value` is not a finite real number.
    """
    if optional and value is None:
        return
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise InputError(f"{key}={value!r} must be a finite number.")


def check_flag(key: str, value: object, optional: bool = False) -> None:
    """Validate a boolean setting.

    Args:
        key: The parameter name for the message.
        value: The value to validate.
        optional: Also accept None.

    Raises:
        InputError: `value` is not a Python or NumPy boolean.
    """
    if optional and value is None:
        return
    if not isinstance(value, bool) and not isinstance(value, np.bool_):
        raise InputError(f"{key}={value!r} must be True or False.")


def check_type(key: str, value: object, expected: type | UnionType, description: str) -> None:
    """Validate the type of an argument.

    Args:
        key: The parameter name for the message.
        value: The value to validate.
        expected: The allowed type or union of types.
        description: How the message names `expected`, such as "a tensor".

    Raises:
        InputError: `value` is not an instance of `expected`.
    """
    if not isinstance(value, expected):
        actual = f"the class {value.__name__}" if isinstance(value, type) else type(value).__name__
        raise InputError(f"{key} must be {description}, not {actual}.")
