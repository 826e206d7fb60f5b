"""Asymptotic conditions of Wu and Sahai (2025), evaluated for given exponents.

The failure half of their main theorem does not hold in our simulations, so each of its verdicts
includes the verdict derived from the finite-n formula. We have not read the paper's proof.
"""

from dataclasses import dataclass, field, replace

from w2s_torch.theory.checks import check_real
from w2s_torch.theory.ensembles import BiLevel, SubsetEnsemble


@dataclass(frozen=True)
class Condition:
    """An inequality between exponents.

    Attributes:
        statement: The inequality as text.
        margin: Difference of its two sides, signed to be positive where it holds.
        strict: Whether a zero margin violates it.
    """

    statement: str
    margin: float
    strict: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "margin", _round_exponent(self.margin))

    @property
    def holds(self) -> bool:
        """Whether the inequality is true."""
        return self.margin > 0 if self.strict else self.margin >= 0


@dataclass(frozen=True)
class Verdict:
    """Result of applying a theorem to a set of exponents.

    Attributes:
        assumptions: Conditions under which the theorem applies.
        threshold: The error tends to 0 if this holds, and to chance if its reverse holds.
        desiderata: Conditions that make success nontrivial. They do not affect `outcome`.
        derived: For the paper's main theorem, the verdict of `weak_to_strong_derived`. It is
            printed too if its outcome differs.
    """

    assumptions: dict[str, Condition]
    threshold: Condition
    desiderata: dict[str, Condition] = field(default_factory=dict)
    derived: Verdict | None = None

    @property
    def outcome(self) -> str:
        """`success`, `failure`, or `outside` (the theorem does not apply, as at the threshold)."""
        if not all(item.holds for item in self.assumptions.values()):
            return "outside"
        if self.threshold.margin < 0:
            return "failure"
        return "success" if self.threshold.holds else "outside"

    @property
    def margin(self) -> float:
        """Smallest margin to the boundary of the theorem's domain; negative outside it."""
        return min(c.margin for c in self.assumptions.values() if c.strict or not c.holds)

    def __str__(self) -> str:
        groups = {
            "assumes": self.assumptions.values(),
            "threshold": [self.threshold],
            "desideratum": self.desiderata.values(),
        }
        heading = self.outcome
        if self.derived and self.derived.outcome != self.outcome:
            heading += f" by the paper's theorem; {self.derived.outcome} by the derived condition"
            groups["derived threshold"] = [self.derived.threshold]
        lines = (
            f"  {'yes' if item.holds else 'no ':<3} {item.margin:+7.3f}  {kind}: {item.statement}"
            for kind, items in groups.items()
            for item in items
        )
        return "\n".join([heading, *lines])


def u_published(ensemble: SubsetEnsemble) -> float:
    """Compute the paper's threshold q_w + r_w − min(1 − r, τ_strong).

    Args:
        ensemble: Exponents of the teacher and the student.

    Returns:
        The threshold on u, where m = n^u.

    Examples:
        >>> u_published(SubsetEnsemble(BiLevel(3, 1.8, 0.2), BiLevel(2, 1.45, 0.15)))
        1.6
    """
    return _round_exponent(
        ensemble.weak.q + ensemble.weak.r - _compute_threshold_reduction(ensemble.strong)
    )


def u_derived(ensemble: SubsetEnsemble) -> float:
    """Compute the finite-n formula's threshold 1 − min(τ_weak, 0) − min(1 − r, τ_strong).

    For a teacher that tends to chance, it is below `u_published` by p_w − q_w − r_w. Simulations
    match this threshold, or `u_published` if the teacher is whitened.

    Args:
        ensemble: Exponents of the teacher and the student.

    Returns:
        The threshold on u, where m = n^u.

    Examples:
        >>> u_derived(SubsetEnsemble(BiLevel(3, 1.8, 0.2), BiLevel(2, 1.45, 0.15)))
        1.2
    """
    return _round_exponent(
        1 - min(ensemble.weak.tau, 0) - _compute_threshold_reduction(ensemble.strong)
    )


def u_clean(level: BiLevel) -> float:
    """Compute the paper's threshold for MNI on m = n^u clean binary labels, 2(q + r) − p.

    Args:
        level: The learner's ensemble.

    Returns:
        The threshold on u. It equals 1 − τ.

    Examples:
        >>> u_clean(BiLevel(3, 1.8, 0.2))
        1.0
    """
    return _round_exponent(1 - level.tau)


def snr_exponent(ensemble: SubsetEnsemble, u: float) -> float:
    """Compute the growth exponent of the MNI student's signal-to-noise ratio.

    The result is derived from the finite-n formula, not taken from the paper.

    Args:
        ensemble: Exponents of the teacher and the student.
        u: Pool size exponent. The derivation assumes r < u < p.

    Returns:
        e such that (SU/CN)² grows as n^e.
    """
    strong, weak = ensemble.strong, ensemble.weak
    p, spike = strong.p, strong.q + strong.r
    signal = -abs(weak.q + weak.r - 1) if ensemble.whitened else min(weak.tau, 0)
    return _round_exponent(
        min(
            signal + u - strong.r,  # label noise in the favored features
            signal + p - u + 2 * min(0, u - spike),  # label noise in the unfavored features
            signal + 2 * (p - max(u, spike)),  # imitation of the teacher's unfavored weights
            1 - weak.r,  # imitation of the teacher's favored weights
        )
    )


def clean_binary(level: BiLevel, u: float = 1.0) -> Verdict:
    """Evaluate the theorem for MNI on m = n^u clean binary labels: success if u > `u_clean`.

    For u = 1 the condition is τ > 0. The assumptions r < u < q + r are those of that case, with m
    in place of n.

    Args:
        level: The learner's ensemble.
        u: Exponent of the number of labels.

    Returns:
        The verdict.

    Raises:
        InputError: If `u` is negative or not finite.

    Examples:
        >>> [clean_binary(BiLevel(2, 1.45, 0.15), u).outcome for u in (1, 1.3)]
        ['failure', 'success']
    """
    check_real("u", u, 0)
    return Verdict(
        {
            "flat_spectrum": Condition(f"q + r > u = {u:g}", level.q + level.r - u),
            "enough_rows": Condition(f"r < u = {u:g}", u - level.r),
        },
        Condition(f"u > 2(q + r) − p = {u_clean(level):g}", u - u_clean(level)),
    )


def clean_multiclass(level: BiLevel, t: float) -> Verdict:
    """Evaluate the threshold for MNI on n clean one-hot labels.

    Success requires t < min(1 − r, p + 1 − 2·max(1, q + r)); in failure the error is 1 − Θ(1/k).
    The paper states the threshold for q + r > 1; the other case is recalled from earlier
    literature. Simulations match it only up to logarithmic factors.

    Args:
        level: The learner's ensemble.
        t: Exponent of the number of classes, k = c_k·⌊n^t⌋. The factor c_k has no effect.

    Returns:
        The verdict.

    Raises:
        InputError: If `t` is negative or not finite.
    """
    check_real("t", t, 0)
    limit = min(1 - level.r, level.p + 1 - 2 * max(1, level.q + level.r))
    return Verdict(
        {"favoured_labels": Condition("t < r", level.r - t)},
        Condition("t < min(1 − r, p + 1 − 2·max(1, q + r))", limit - t),
    )


def weak_to_strong_binary(ensemble: SubsetEnsemble, u: float) -> Verdict:
    """Evaluate the paper's main theorem: MNI student, MNI teacher, hard binary pseudolabels.

    `outcome` is the theorem's statement. Its failure half does not hold in our simulations, where
    the student succeeds between `u_derived` and `u_published`; `derived.outcome` matches them.

    Args:
        ensemble: Exponents of the teacher and the student.
        u: Pool size exponent, m = n^u.

    Returns:
        The verdict, with threshold u > `u_published`.

    Raises:
        InputError: If `u` is negative or not finite.

    Examples:
        >>> ensemble = SubsetEnsemble(BiLevel(3, 1.8, 0.2), BiLevel(2, 1.45, 0.15))
        >>> weak_to_strong_binary(ensemble, u=1.8).outcome
        'success'
        >>> verdict = weak_to_strong_binary(ensemble, u=1.4)
        >>> verdict.outcome, verdict.derived.outcome
        ('failure', 'success')
    """
    derived = weak_to_strong_derived(ensemble, u)
    strong, weak = ensemble.strong, ensemble.weak
    spike, weak_spike = strong.q + strong.r, weak.q + weak.r
    return Verdict(
        assumptions={
            "flat_teacher": Condition("q_w + r_w > 1", weak_spike - 1),
            "flat_student": Condition("u < q + r", spike - u),
            "few_pseudolabels": Condition(
                "u < (p + 1 + q + r − q_w − r_w)/2", (strong.p + 1 + spike - weak_spike) / 2 - u
            ),
            **_make_model_assumptions(ensemble),
        },
        threshold=Condition(
            f"u > u_published = {u_published(ensemble):g}", u - u_published(ensemble)
        ),
        desiderata=derived.desiderata,
        derived=derived,
    )


def weak_to_strong_multilabel(ensemble: SubsetEnsemble, u: float) -> Verdict:
    """Evaluate the paper's theorem for k = c_k·⌊n^t⌋ labels, which may be correlated.

    Success means an exact match of all labels, which also solves the multiclass problem. In failure
    the exact-match error is at least ½.

    Args:
        ensemble: Exponents of the teacher and the student, and `t`.
        u: Pool size exponent, m = n^u.

    Returns:
        The verdict of `weak_to_strong_binary`, with the additional assumption t ≤ r_w.

    Raises:
        InputError: If `u` is negative or not finite.
    """
    binary, t = weak_to_strong_binary(ensemble, u), ensemble.t or 0.0
    labels_favored = Condition("t ≤ r_w: the labels are favored", ensemble.weak.r - t, strict=False)
    one_hot_fails = Condition(
        "the strong model fails on n clean one-hot labels",
        -clean_multiclass(ensemble.strong, t).threshold.margin,
    )
    return replace(
        binary,
        assumptions={**binary.assumptions, "favoured_labels": labels_favored},
        desiderata={**binary.desiderata, "one_hot_fails": one_hot_fails},
    )


def weak_to_strong_derived(ensemble: SubsetEnsemble, u: float) -> Verdict:
    """Evaluate the success condition derived from the finite-n formula (not from the paper).

    Args:
        ensemble: Exponents of the teacher and the student.
        u: Pool size exponent, m = n^u.

    Returns:
        The verdict, with threshold `snr_exponent` > 0.

    Raises:
        InputError: If `u` is negative or not finite.
    """
    check_real("u", u, 0)
    return Verdict(
        assumptions={
            "enough_rows": Condition("u > r", u - ensemble.strong.r),
            "interpolates": Condition("u < p", ensemble.strong.p - u),
            **_make_model_assumptions(ensemble),
        },
        threshold=Condition("e > 0, where (SU/CN)² ≈ n^e", snr_exponent(ensemble, u)),
        desiderata=_make_desiderata(ensemble, u),
    )


def summarize_verdicts(ensemble: SubsetEnsemble, u: float) -> dict[str, float | str]:
    """Summarize the published and the derived thresholds and outcomes.

    Args:
        ensemble: Exponents of the teacher and the student.
        u: Pool size exponent, m = n^u.

    Returns:
        A dict with `u`, `u_published`, `u_derived`, and the outcomes `theorem` and `derived`.
    """
    theorem = weak_to_strong_binary if ensemble.labels == "binary" else weak_to_strong_multilabel
    is_covered = ensemble.labels != "multiclass"  # one-hot pseudolabels have no theorem
    return {
        "u": u,
        "u_published": u_published(ensemble),
        "u_derived": u_derived(ensemble),
        "theorem": theorem(ensemble, u).outcome if is_covered else "outside",
        "derived": weak_to_strong_derived(ensemble, u).outcome if is_covered else "outside",
    }


def _make_desiderata(ensemble: SubsetEnsemble, u: float) -> dict[str, Condition]:
    strong, weak = ensemble.strong, ensemble.weak
    return {
        "teacher_fails": Condition("τ_weak < 0: the teacher tends to chance", -weak.tau),
        "represents_teacher": Condition(
            "p_w ≤ p and r_w ≤ r: the student can represent the teacher",
            min(strong.p - weak.p, strong.r - weak.r),
            strict=False,
        ),
        "pca_fails": Condition(
            "u < q + r, so that PCA cannot find the spike", strong.q + strong.r - u
        ),
        "clean_labels_fail": Condition(
            "τ_strong < 0: the strong model fails on the n clean labels", -strong.tau
        ),
    }


def _make_model_assumptions(ensemble: SubsetEnsemble) -> dict[str, Condition]:
    return {
        "one_sparse": Condition("one-sparse labels (spread = 0)", -ensemble.spread, strict=False),
        "bi_level": Condition("two levels (middle = 0)", -(ensemble.middle or 0), strict=False),
    }


def _compute_threshold_reduction(strong: BiLevel) -> float:
    return min(1 - strong.r, strong.tau)


def _round_exponent(exponent: float) -> float:
    """Round to 10 decimals and normalize −0.0, so that 0.9 + 0.5 − 1.4 is exactly 0.0."""
    return round(exponent, 10) + 0.0
