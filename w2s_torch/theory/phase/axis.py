"""The values that one setting takes in a parameter grid."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from w2s_torch.theory.checks import check_real, validate_integer
from w2s_torch.theory.settings import ModelSettings
from w2s_torch.utils.errors import InputError, check_choice

_EXPONENT_KEYS = tuple(f"{role}.{name}" for role in ("strong", "weak") for name in "pqr")
AXIS_KEYS = ("u", *_EXPONENT_KEYS, "n", "m", "k", "t", "middle", "spread", "correlation", "alpha")
_INTEGER_KEYS = ("n", "m", "k")
_MAX_STEPS = 1000


@dataclass(frozen=True)
class Axis:
    """One varied setting. n, m and alpha are spaced geometrically, and the others linearly.

    Attributes:
        key: Name of the setting, one of `AXIS_KEYS`.
        range: First and last value. The default depends on the model.
        steps: Number of values in `range`.
        values: Explicit values, which replace `range` and `steps`.
    """

    key: str
    range: Sequence[float] | None = None
    steps: int = 21
    values: Sequence[float] | None = None

    @property
    def is_logarithmic(self) -> bool:
        """Whether the spacing is geometric."""
        return self.key in ("n", "m", "alpha")

    def get_points(self, model: ModelSettings, name: str) -> list[float]:
        """Return the distinct values of the setting, in ascending order.

        Args:
            model: The model from which the default range is derived.
            name: Name of this axis in error messages: `x` or `y`.

        Raises:
            InputError: If a setting of the axis is invalid, or it has fewer than two values.
        """
        check_choice(f"{name}.key", self.key, AXIS_KEYS)
        setting = "values" if self.values is not None else "range"
        values = getattr(self, setting)
        if values is None:
            values = self._get_default_range(model)
        if isinstance(values, str) or not isinstance(values, Sequence):
            raise InputError(f"{name}.{setting}={values} must be a list, such as [1,2].")
        for value in values:
            check_real(f"{name}.{setting}", value, 1e-100 if self.is_logarithmic else 0)
        if setting == "range":
            if len(values) != 2:
                raise InputError(f"{name}.range={values} must have two numbers: [first,last].")
            steps = validate_integer(f"{name}.steps", self.steps, 2)
            check_real(f"{name}.steps", steps, 2, _MAX_STEPS)
            values = self.interpolate_points(values[0], values[1], steps)
        is_integer = self.key in _INTEGER_KEYS
        points = sorted({round(x) if is_integer else float(f"{x:.12g}") for x in values})
        if len(points) < 2:
            raise InputError(
                f"{name}.{setting} gives only {self.key}={points}. Give at least two values."
            )
        return points

    def interpolate_points(self, first: float, last: float, steps: int) -> list[float]:
        """Return `steps` values from `first` to `last`, evenly spaced on this axis's scale."""
        if self.is_logarithmic:
            return np.geomspace(float(first), float(last), steps).tolist()
        return np.linspace(float(first), float(last), steps).tolist()

    def _get_default_range(self, model: ModelSettings) -> tuple[float, float]:
        check_real("n", model.n)
        strong, weak = model.get_exponents("strong"), model.get_exponents("weak")
        for role, exponents in {"strong": strong, "weak": weak}.items():
            for name in "pqr":
                check_real(f"{role}.{name}", exponents.get(name))
        ranges = {
            "u": (0.5, strong["p"] - 0.1),
            "n": (50, 1e9),
            "m": (model.n, abs(model.n) ** min(strong["p"], 10)),
            "strong.p": (max(weak["p"], strong["q"] + strong["r"]), strong["p"] + 1),
            "strong.q": (0.1, strong["p"] - strong["r"]),
            "strong.r": (weak["r"], min(0.95, strong["p"] - strong["q"])),
            "weak.p": (max(1.05, weak["q"] + weak["r"]), strong["p"]),
            "weak.q": (1 - weak["r"], weak["p"] - weak["r"]),
            "weak.r": (0, min(strong["r"], weak["p"] - weak["q"])),
            "k": (2, 10),
            "t": (0, weak["r"]),
            "middle": (0, strong["p"] - strong["q"] - strong["r"]),
            "alpha": (1, abs(model.n) ** min(strong["p"] + 1, 10)),
        }
        return ranges.get(self.key, (0, 1))
