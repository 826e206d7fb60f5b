"""A Gaussian problem of fixed size: feature levels and label directions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from w2s_torch.theory.checks import check_real, validate_integer
from w2s_torch.utils.errors import InputError, check_choice

type Array = NDArray[np.float64]

type Weights = list[Array]
"""k linear functions of the whitened coordinates z: an array [draws, width, k] for each level.

Each level is rotated so that the label coordinates come first. Coordinates beyond `width` have zero
weight and are not stored, so the size does not depend on the number of features.
"""

LABEL_TYPES = ("binary", "multilabel", "multiclass")


@dataclass(frozen=True)
class Level:
    """Group of independent Gaussian coordinates with equal eigenvalues.

    Attributes:
        count: Number of coordinates.
        strong: Eigenvalue in the student's features.
        weak: Eigenvalue in the teacher's features, 0 if the teacher does not use them.
        signal: Fraction of a label direction's squared norm in this level.

    Raises:
        InputError: If `count` is not a positive integer, or another value is out of range.
    """

    count: int
    strong: float
    weak: float = 0.0
    signal: float = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "count", validate_integer("count", self.count))
        check_real("strong", self.strong, 0)
        check_real("weak", self.weak, 0)
        check_real("signal", self.signal, 0, 1)


@dataclass(frozen=True)
class Spectrum:
    """Gaussian problem defined by a list of levels, accepted wherever an ensemble is.

    Attributes:
        levels: Feature levels, whose `signal` values sum to 1.
        labels: `binary` or `multilabel` (signs of the k true scores), or `multiclass` (their
            argmax).
        k: Number of label directions.
        correlation: Inner product of any two label directions.
        whitened: Whether pseudolabels come from ⟨f, z⟩, the teacher's weights applied to the
            unscaled coordinates.

    Raises:
        InputError: If the signal does not sum to 1, a level with signal has fewer than k
            coordinates, a learner has no features, or the label settings are inconsistent.

    Examples:
        >>> Spectrum([Level(5, strong=80, weak=6, signal=1), Level(300, strong=2)]).counts
        (5, 300)
    """

    levels: Sequence[Level]
    labels: str = "binary"
    k: int = 1
    correlation: float = 0.0
    whitened: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "levels", tuple(self.levels))
        object.__setattr__(self, "k", validate_integer("k", self.k))
        check_labels(self.labels, self.k, self.correlation)
        if not math.isclose(total := sum(level.signal for level in self.levels), 1):
            raise InputError(f"The levels' signal values add up to {total:g}; expected 1.")
        if any(level.signal and level.count < self.k for level in self.levels):
            raise InputError(f"A level with signal > 0 requires count ≥ k={self.k}.")
        for role in ("weak", "strong"):
            if not any(self.get_eigenvalues(role)):
                raise InputError(f"Every level has {role}=0. Set {role} > 0 in at least one.")

    def at(self, n: int) -> Spectrum:
        """Return this spectrum, which does not depend on `n`."""
        return self

    @property
    def counts(self) -> tuple[int, ...]:
        """The number of coordinates in each level."""
        return tuple(level.count for level in self.levels)

    def get_eigenvalues(self, role: str) -> tuple[float, ...]:
        """Return the eigenvalue of each level for one learner.

        Args:
            role: `weak` or `strong`.
        """
        return tuple(getattr(level, role) for level in self.levels)

    def build_label_directions(self) -> Weights:
        """Return the unit label directions, one array [1, k or 0, k] per level."""
        k, rho = self.k, self.correlation
        independent_scale = math.sqrt(1 - rho)
        correlation_root = (
            independent_scale * np.eye(k) + (math.sqrt(1 + (k - 1) * rho) - independent_scale) / k
        )
        return [
            math.sqrt(level.signal) * correlation_root[None, : k if level.signal else 0]
            for level in self.levels
        ]

    def build_pseudolabel_weights(self, teacher: Weights) -> Weights:
        """Convert the teacher's weights to those of the function that generates pseudolabels.

        Args:
            teacher: The teacher's Λ^½·f, one array [draws, width, k] per level.

        Returns:
            f if `whitened`, otherwise `teacher` unchanged.
        """
        if not self.whitened:
            return teacher
        scales = (math.sqrt(level.weak) or 1.0 for level in self.levels)
        return [part / scale for part, scale in zip(teacher, scales, strict=True)]


def check_labels(labels: str, k: int, correlation: float, prefix: str = "") -> None:
    """Check that the label settings are consistent.

    Args:
        labels: `binary`, `multilabel` or `multiclass`.
        k: Number of label directions.
        correlation: Inner product of any two label directions.
        prefix: Prefix of setting names in error messages.

    Raises:
        InputError: If `labels` is unknown, or `k` or `correlation` is invalid for it.
    """
    check_choice(f"{prefix}labels", labels, LABEL_TYPES)
    check_real(f"{prefix}correlation", correlation, 0, 1)
    if labels == "binary" and (k != 1 or correlation):
        raise InputError(
            f"Binary labels have one direction. For {prefix}k, {prefix}t or {prefix}correlation, "
            f"set {prefix}labels=multilabel or multiclass."
        )
    if labels != "binary" and k < 2:
        raise InputError(
            f"{prefix}labels={labels} requires k ≥ 2, got k={k}. "
            f"Set {prefix}k, or a larger {prefix}t for k = c_k·⌊n^t⌋."
        )
    if labels == "multiclass" and correlation == 1:
        raise InputError(f"Multiclass labels require {prefix}correlation < 1, got 1.")


def compute_score_covariance(a: Weights, b: Weights) -> Array:
    """Compute the covariance between the scores of two sets of linear functions.

    Args:
        a: One array [draws or 1, width, k] per level.
        b: The same levels, possibly with other widths.

    Returns:
        aᵀb summed over levels, [draws, k, k].
    """
    widths = (min(x.shape[1], y.shape[1]) for x, y in zip(a, b, strict=True))
    parts = (transpose(x[:, :j]) @ y[:, :j] for x, y, j in zip(a, b, widths, strict=True))
    return sum(parts, np.zeros(()))


def transpose(stack: Array) -> Array:
    """Return `stack` [..., a, b] with its last two axes swapped, [..., b, a]."""
    return stack.swapaxes(-1, -2)
