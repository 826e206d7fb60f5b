"""Families of Gaussian problems whose sizes are powers of n. Does not import torch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from w2s_torch.theory.checks import TOLERANCE, check_real, floor_power, validate_integer
from w2s_torch.theory.spectrum import Level, Spectrum, check_labels
from w2s_torch.utils.errors import InputError, check_choice


class BiLevelSizes(NamedTuple):
    """Dimensions and eigenvalues of a bi-level ensemble at one n.

    Attributes:
        d: Number of features.
        s: Number of favored features.
        favoured: Eigenvalue λ_F of the favored features. The name is a key of `result.json`.
        unfavoured: Eigenvalue λ_U of the other features. The name is a key of `result.json`.
    """

    d: int
    s: int
    favoured: float
    unfavoured: float


@dataclass(frozen=True)
class BiLevel:
    """Bi-level ensemble: a Gaussian feature covariance with two distinct eigenvalues.

    Of d = ⌊n^p⌋ features, s = ⌊n^r⌋ favored ones hold the fraction a = n^−q of the total variance
    d.

    Attributes:
        p: Exponent of the number of features, above 1.
        q: Decay exponent of the favored variance fraction, with q > 0 and q + r ≤ p.
        r: Exponent of the number of favored features, in [0, 1).
        prefix: Prefix of setting names in error messages.

    Raises:
        InputError: If an exponent is out of range.

    Examples:
        >>> sizes = BiLevel(p=2, q=0.6, r=0.5).at(100)
        >>> sizes.d, sizes.s
        (10000, 10)
    """

    p: float
    q: float
    r: float
    prefix: str = field(default="", repr=False, compare=False, kw_only=True)

    def __post_init__(self) -> None:
        p, q, r = (self.prefix + name for name in "pqr")
        for key, value in ((p, self.p), (q, self.q), (r, self.r)):
            check_real(key, value)
        if self.p <= 1:
            raise InputError(f"{p}={self.p} must be above 1, for more features than clean rows.")
        if self.q <= TOLERANCE:
            raise InputError(f"{q}={self.q} must be above 0.")
        if not 0 <= self.r < 1:
            raise InputError(f"{r}={self.r} must be at least 0 and below 1.")
        if self.q + self.r > self.p + TOLERANCE:
            raise InputError(
                f"{q} + {r} = {self.q + self.r:g} exceeds {p}={self.p}, so no feature is "
                f"favored. Lower {q} or {r}, or raise {p}."
            )

    @property
    def tau(self) -> float:
        """τ = p + 1 − 2(q + r). MNI on n clean labels succeeds where it is positive."""
        return self.p + 1 - 2 * (self.q + self.r)

    def at(self, n: int) -> BiLevelSizes:
        """Compute the sizes at n, with λ_F = a·d/s and λ_U = (1 − a)·d/(d − s).

        Args:
            n: Number of clean rows.

        Returns:
            The dimensions d and s and the two eigenvalues.

        Raises:
            InputError: If `n` is not an integer of at least 2, or d exceeds 1e100.
        """
        n = validate_integer("n", n, 2)
        d = floor_power(n, self.p, self.prefix + "p")
        s = min(floor_power(n, self.r), d - 1)
        log_a = -self.q * math.log(n)
        return BiLevelSizes(d, s, math.exp(log_a) * d / s, -math.expm1(log_a) * d / (d - s))


@dataclass(frozen=True, kw_only=True)
class EnsembleOptions:
    """The keyword settings of a `SubsetEnsemble`. The defaults give the paper's binary model.

    Attributes:
        labels: `binary`, `multilabel` or `multiclass`.
        k: Number of labels or classes.
        t: Alternative to `k`, which sets k = c_k·⌊n^t⌋.
        c_k: Positive integer factor of that k. It requires `t`.
        correlation: Inner product of any two label directions.
        spread: Fraction of a label direction's squared norm in the teacher's unfavored coordinates.
            At 0 the labels are one-sparse.
        middle: If set, the student's eigenvalue on the teacher's unfavored coordinates is n^middle
            (the tri-level ensemble).
        whitened: Whether pseudolabels come from ⟨f, z⟩, the teacher's weights applied to the
            unscaled coordinates.
    """

    labels: str = "binary"
    k: int | None = None
    t: float | None = None
    c_k: int = 1
    correlation: float = 0.0
    spread: float = 0.0
    middle: float | None = None
    whitened: bool = False


@dataclass(frozen=True)
class SubsetEnsemble(EnsembleOptions):
    """Pair of bi-level ensembles in which the teacher uses a subset of the student's coordinates.

    Each learner scales its coordinates by its own eigenvalues. `EnsembleOptions` documents the
    keyword arguments.

    Attributes:
        strong: The student's ensemble, or a dict of p, q and r.
        weak: The teacher's ensemble, or a dict of p, q and r.
        prefix: Prefix of setting names in error messages.

    Raises:
        InputError: If a setting is out of range, or the weak p or r exceeds the strong one.

    Examples:
        >>> strong, weak = BiLevel(2, 0.6, 0.6), BiLevel(1.4, 0.9, 0.5)
        >>> SubsetEnsemble(strong, weak, labels="multiclass", t=0.25, c_k=2).at(100).k
        6
    """

    strong: BiLevel
    weak: BiLevel
    prefix: str = field(default="", repr=False, compare=False, kw_only=True)

    def __post_init__(self) -> None:
        prefix = self.prefix
        for role in ("strong", "weak"):
            object.__setattr__(self, role, _parse_bilevel(getattr(self, role), prefix + role))
        for name in "pr":
            weak, strong = getattr(self.weak, name), getattr(self.strong, name)
            if weak > strong + TOLERANCE:
                raise InputError(
                    f"{prefix}weak.{name}={weak} exceeds {prefix}strong.{name}={strong}, so "
                    "the weak features are no subset of the strong ones. "
                    f"Lower {prefix}weak.{name}."
                )
        if self.k is not None and self.t is not None:
            raise InputError(f"Set {prefix}k or {prefix}t, not both (k = c_k·⌊n^t⌋).")
        if self.t is not None:
            check_real(prefix + "t", self.t, 0, 1)
        object.__setattr__(self, "c_k", validate_integer(prefix + "c_k", self.c_k))
        if self.c_k != 1 and self.t is None:
            raise InputError(
                f"{prefix}c_k={self.c_k} is the factor in k = c_k·⌊n^t⌋. Set {prefix}t."
            )
        k = (
            validate_integer(prefix + "k", self.k)
            if self.k is not None
            else 1
            if self.t is None
            else 2
        )
        check_labels(self.labels, k, self.correlation, prefix)
        check_real(prefix + "spread", self.spread, 0, 1)
        check_choice(prefix + "whitened", self.whitened, (True, False))
        if self.middle is not None:
            max_middle = self.strong.p - self.strong.q - self.strong.r
            check_real(prefix + "middle", self.middle, 0, max_middle + TOLERANCE)

    @property
    def tau_w2s(self) -> float:
        """τ_w2s = p + 1 − (q + r + q_w + r_w).

        It is not a hypothesis of the paper's theorem, but no u has the verdict success unless it is
        positive.
        """
        return self.strong.p + 1 - (self.strong.q + self.strong.r + self.weak.q + self.weak.r)

    @staticmethod
    def from_settings(settings: Mapping[str, Any], prefix: str = "") -> SubsetEnsemble:
        """Build an ensemble from a mapping of settings.

        Args:
            settings: Field values by name. Keys that are not fields are ignored.
            prefix: Prefix of setting names in error messages.

        Returns:
            The validated ensemble.
        """
        names = {item.name for item in fields(SubsetEnsemble)} & set(settings)
        return SubsetEnsemble(**{name: settings[name] for name in names}, prefix=prefix)

    def at(self, n: int) -> Spectrum:
        """Build the spectrum at n.

        Args:
            n: Number of clean rows.

        Returns:
            Up to four levels: favored before unfavored, and within each, the coordinates shared
            with the teacher first.

        Raises:
            InputError: If at this `n` the teacher has more unfavored features than the student, or
                too few features for k label directions.
        """
        prefix = self.prefix
        n = validate_integer(prefix + "n", n, 2)
        strong, weak = self.strong.at(n), self.weak.at(n)
        weak_unfavored, strong_unfavored = weak.d - weak.s, strong.d - strong.s
        if weak_unfavored > strong_unfavored:
            raise InputError(
                f"At {prefix}n={n} the teacher has {weak_unfavored:,} unfavored features and "
                f"the student {strong_unfavored:,}, so the weak features are no subset of the "
                f"strong ones. Lower {prefix}weak.p."
            )
        k = int(self.k or 1) if self.t is None else self.c_k * floor_power(n, self.t)
        check_labels(self.labels, k, self.correlation, prefix)
        if k > (max_k := min(weak.s, weak_unfavored) if self.spread else weak.s):
            key = prefix + ("k" if self.t is None else "t" if self.c_k == 1 else "c_k")
            raise InputError(
                f"At {prefix}n={n} the teacher's features have room for {max_k} label directions, "
                f"not {k}. Lower {key}, or raise {prefix}weak.r or {prefix}n."
            )
        middle = strong.unfavoured if self.middle is None else float(n) ** self.middle
        level_fields = (
            (weak.s, strong.favoured, weak.favoured, 1 - self.spread),
            (strong.s - weak.s, strong.favoured, 0.0, 0.0),
            (weak_unfavored, middle, weak.unfavoured, self.spread),
            (strong_unfavored - weak_unfavored, strong.unfavoured, 0.0, 0.0),
        )
        levels = [Level(*values) for values in level_fields if values[0] > 0]
        return Spectrum(levels, self.labels, k, self.correlation, self.whitened)


type Ensemble = SubsetEnsemble | Spectrum


def _parse_bilevel(value: Any, key: str) -> BiLevel:
    if isinstance(value, BiLevel):
        return value
    if not isinstance(value, Mapping) or set(value) != set("pqr"):
        raise InputError(f"{key} requires three exponents: set {key}.p, {key}.q and {key}.r.")
    return BiLevel(**value, prefix=f"{key}.")
