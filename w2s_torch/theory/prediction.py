"""Finite-n accuracy from a formula, without sampling data or importing torch.

The weights fitted on m rows labeled by a unit direction w are approximately independent Gaussians:
v_j has mean c·h_j·w_j and variance h_j²·E/m, where

    h_j = λ_j/(λ_j + κ),    E = (1 − c² + c²·Σ(1 − h_j)²·w_j²)/(1 − Σh_j²/m).

c is √(2/π) for hard labels and 1 for logits. For averaging, h_j = λ_j and E = 1. The exact accuracy
is averaged over this distribution by quasi-Monte Carlo on fixed points. Each sample of the
teacher's v serves as w for the student.
"""

import itertools
import math
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import gammaincinv, ndtr, ndtri
from scipy.stats import qmc

from w2s_torch.theory.checks import check_real
from w2s_torch.theory.ensembles import Ensemble
from w2s_torch.theory.measures import ArmMetrics, compute_arm_metrics
from w2s_torch.theory.procedure import Outcome, Procedure, Stage
from w2s_torch.theory.shrinkage import compute_regularization
from w2s_torch.theory.spectrum import Array, Spectrum, Weights, compute_score_covariance
from w2s_torch.utils.errors import InputError

_QMC_POINT_COUNT = 4096
_EMPTY_BLOCK = np.empty((_QMC_POINT_COUNT, 0, 1))
_SOBOL_DIMENSIONS = 64  # Sobol dimensions; further ones use pseudorandom sampling


@dataclass(frozen=True)
class Prediction(Outcome):
    """Expected metrics of a procedure.

    `.student` is the student's accuracy, and `.arm("student")` has all of its metrics.

    Raises:
        InputError: If the labels are multiclass.
    """

    _arms: dict[str, ArmMetrics] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    def __post_init__(self) -> None:
        if self.procedure.spectrum.labels == "multiclass":
            raise InputError("predict does not support labels=multiclass. Simulate it instead.")

    @cached_property
    def _binary_spectrum(self) -> Spectrum:
        """The binary problem to which each label of a multilabel problem reduces."""
        return replace(self.procedure.spectrum, labels="binary", k=1, correlation=0.0)

    def arm(self, name: str) -> ArmMetrics:
        """Return the expected metrics of one arm, as floats.

        Args:
            name: `weak`, `student`, `ceiling` or `strong_clean`.

        Raises:
            InputError: If `name` is not an arm.
        """
        if name not in self._arms:
            stage, directions = (
                self.procedure.get_stage(name),
                self._binary_spectrum.build_label_directions(),
            )
            teacher = _sample_teacher_weights(
                self._binary_spectrum, self.procedure.get_stage("weak")
            )
            if name == "student":
                weights = _sample_weights(stage, teacher, offset=1)
                metrics = compute_arm_metrics(weights, directions, teacher).mean()
            else:
                weights = teacher if name == "weak" else _sample_weights(stage, directions, 1)
                metrics = compute_arm_metrics(weights, directions).mean()
            is_square = stage.row_count == stage.feature_count
            if is_square and stage.solver_spec.name == "mni" and stage.targets == "signs":
                # Contamination is finite in each trial, but its expectation diverges at m = d.
                metrics = replace(metrics, contamination=math.inf)
            self._arms[name] = metrics
        return self._arms[name]


def predict(
    ensemble: Ensemble,
    n: int,
    m: int | None = None,
    *,
    u: float | None = None,
    solver: Any = "mni",
    weak_solver: Any = None,
    pseudolabels: str = "hard",
) -> Prediction:
    """Predict the accuracy, survival and contamination of every arm by the finite-n formula.

    Args:
        ensemble: A `SubsetEnsemble` or a `Spectrum`, with binary or multilabel labels.
        n: Number of clean rows.
        m: Number of pseudolabels.
        u: Alternative to `m`, which sets m = ⌊n^u⌋.
        solver: `MinNorm()`, `Averaging()`, `Ridge(alpha)`, "mni" or "averaging".
        weak_solver: The teacher's solver. Defaults to `solver`.
        pseudolabels: "hard" or "logits".

    Returns:
        The expected metrics. Each arm is computed on first access.

    Raises:
        InputError: If an argument is invalid, or the solver or label type is unsupported.

    Examples:
        >>> from w2s_torch.theory import BiLevel, SubsetEnsemble
        >>> ensemble = SubsetEnsemble(BiLevel(3, 1.8, 0.2), BiLevel(2, 1.45, 0.15))
        >>> expected = predict(ensemble, n=1e9, u=1.4)
        >>> expected.weak < 0.6 < 0.9 < expected.student
        True
    """
    return Prediction(
        Procedure.from_arguments(ensemble, n, m, u, solver, weak_solver, pseudolabels)
    )


def pseudolabels_needed(ensemble: Ensemble, n: int, accuracy: float, **options: Any) -> int | None:
    """Find the smallest m at which the predicted student accuracy reaches a target.

    Accuracy is not monotone in m: that of MNI drops to chance near m = d, so a larger pool than the
    result can perform worse.

    Args:
        ensemble: A `SubsetEnsemble` or a `Spectrum`.
        n: Number of clean rows.
        accuracy: Target accuracy, in [0, 1].
        **options: `solver`, `weak_solver` and `pseudolabels`, as in `predict`.

    Returns:
        The pool size, or None if no size reaches the target.

    Raises:
        InputError: If an argument is invalid or unsupported by `predict`.

    Examples:
        >>> from w2s_torch.theory import Level, Spectrum
        >>> spectrum = Spectrum([Level(1, strong=1, weak=1, signal=1), Level(9, 1, 1)])
        >>> pseudolabels_needed(spectrum, n=5, accuracy=0.99) is None
        True
    """
    check_real("accuracy", accuracy, 0, 1)
    procedure = Procedure.from_arguments(ensemble, n, m=1, **options)

    def compute_margin(m: int) -> float:
        return Prediction(replace(procedure, m=m)).student - accuracy

    # Upper bound of the search: accuracy has converged in m well before this size.
    teacher, student = procedure.get_stage("weak"), procedure.get_stage("student")
    min_eigenvalue = min(filter(None, student.eigenvalues))
    scale = student.feature_count + student.solver_spec.alpha / min_eigenvalue
    decades = min(math.log10(scale * teacher.feature_count) + 8, 100)
    sizes = sorted({int(10 ** (step / 4)) for step in range(int(4 * decades))})
    margins: list[float] = []
    for i, m in enumerate(sizes):
        margins.append(compute_margin(m))
        if margins[i] >= 0:
            return _bisect_min_size(compute_margin, sizes[i - 1] if i else 0, m)
        if i > 1 and margins[i - 2] + 1e-9 < margins[i - 1] > margins[i]:  # a local maximum
            bounds = math.log(sizes[i - 2]), math.log(m)
            peak = minimize_scalar(lambda x: -compute_margin(round(math.exp(x))), bounds=bounds)
            if peak.fun <= 0:
                return _bisect_min_size(compute_margin, sizes[i - 2], round(math.exp(peak.x)))
    return None


def _bisect_min_size(compute_margin: Any, low: int, high: int) -> int:
    """Bisect (low, high] for the smallest m with margin ≥ 0. m may exceed 2⁶³."""
    while high - low > max(1, high >> 40):
        middle = (low + high) // 2
        low, high = (low, middle) if compute_margin(middle) >= 0 else (middle, high)
    return high


@lru_cache(maxsize=8)
def _sample_teacher_weights(spectrum: Spectrum, stage: Stage) -> Weights:
    return spectrum.build_pseudolabel_weights(
        _sample_weights(stage, spectrum.build_label_directions(), offset=0)
    )


def _sample_weights(stage: Stage, source: Weights, offset: int) -> Weights:
    """Sample v = Λ^½·f for a fit to the targets generated by the weights `source`."""
    m, hard = float(stage.row_count), stage.targets == "signs"
    c = math.sqrt(2 / math.pi) if hard else 1.0
    norm = np.sqrt(compute_score_covariance(source, source))
    unit = [part / norm for part in source]
    # For each level: standard normals on w's coordinates, and the norm of the remaining ones.
    dimensions, noise, tail_norms = itertools.count(offset, 2), [], []
    for count, value, part in zip(stage.counts, stage.eigenvalues, unit, strict=True):
        width = part.shape[1]
        noise.append(
            np.concatenate(
                [_EMPTY_BLOCK, *(_sample_normal(next(dimensions)) for _ in range(width))], 1
            )
        )
        tail_norms.append(
            _sample_chi(count - width, next(dimensions))
            if value and count > width
            else _EMPTY_BLOCK
        )

    shrinkage, residual_fraction, inflation = _compute_shrinkage(stage, next(dimensions))
    residual = [fraction * part for fraction, part in zip(residual_fraction, unit, strict=True)]
    residual_norm = np.sqrt(compute_score_covariance(residual, residual))
    residual_direction = [part / np.where(residual_norm > 0, residual_norm, 1) for part in residual]

    # Along the residual (1 − h)·w, the noise is that of the sample mean of y·⟨w, z⟩. It is skewed
    # for small m, so it is modeled as a gamma variable, which is exact for logits.
    parallel_noise = compute_score_covariance(noise, residual_direction)
    degrees_of_freedom = 2 * m * c**2 / (1 - c**2) if hard else m
    gamma = _normal_to_chi_square(degrees_of_freedom, parallel_noise) / degrees_of_freedom
    noise_std = np.sqrt(
        inflation * (1 - c**2 + (c * residual_norm) ** 2 if hard else residual_norm**2 * gamma) / m
    )
    shift = (
        np.sqrt(inflation) * (c if hard else residual_norm) * (gamma - 1)
        - noise_std * parallel_noise
    )

    scale = 1.0 if hard else norm
    return [
        scale
        * h
        * np.concatenate([c * w + shift * e + noise_std * level_noise, noise_std * tail_norm], 1)
        for h, w, e, level_noise, tail_norm in zip(
            shrinkage, unit, residual_direction, noise, tail_norms, strict=True
        )
    ]


def _compute_shrinkage(stage: Stage, dimension: int) -> tuple[Array, Array, Any]:
    """Return h and 1 − h for each level, and the noise inflation factor."""
    values, m = np.array(stage.eigenvalues, dtype=float), stage.row_count
    if stage.solver_spec.name == "averaging":
        return values, np.ones_like(values), 1.0
    kappa, inflation = compute_regularization(values, m, stage.solver_spec.alpha, stage.counts)
    shrinkage = values / np.where(values > 0, values + kappa, 1)
    residual_fraction = np.divide(kappa, values + kappa, out=np.ones_like(values), where=values > 0)
    if stage.solver_spec.name == "ridge":
        return shrinkage, residual_fraction, inflation
    # Near m = d, MNI's inflation is itself random. This distribution is exact for a single level.
    dimension_gap = abs(stage.feature_count - m)
    return (
        shrinkage,
        residual_fraction,
        (inflation * dimension_gap if dimension_gap else float(m))
        / _sample_chi(dimension_gap + 1, dimension) ** 2,
    )


@lru_cache(maxsize=1)
def _get_sobol_points() -> Array:
    # The offset keeps every point above 0, where the normal quantile is infinite.
    return qmc.Sobol(_SOBOL_DIMENSIONS, rng=0).random(_QMC_POINT_COUNT) + 2.0**-31


def _sample_uniform(dimension: int) -> Array:
    """Return one dimension of the fixed points: even for the teacher, odd for the student."""
    points = (
        _get_sobol_points()[:, dimension]
        if dimension < _SOBOL_DIMENSIONS
        else np.random.default_rng(dimension).random(_QMC_POINT_COUNT)
    )
    return points.reshape(_QMC_POINT_COUNT, 1, 1)


@lru_cache(maxsize=_SOBOL_DIMENSIONS)
def _sample_normal(dimension: int) -> Array:
    return ndtri(_sample_uniform(dimension))


@lru_cache(maxsize=256)
def _sample_chi(degrees_of_freedom: int, dimension: int) -> Array:
    return np.sqrt(_normal_to_chi_square(float(degrees_of_freedom), _sample_normal(dimension)))


def _normal_to_chi_square(degrees_of_freedom: float, normal: Array) -> Array:
    """Map normal values to χ² values of equal quantile (Wilson-Hilferty from 30 degrees up)."""
    if degrees_of_freedom < 30:
        return 2 * gammaincinv(degrees_of_freedom / 2, ndtr(normal))
    variance = 2 / (9 * degrees_of_freedom)
    return degrees_of_freedom * (1 - variance + math.sqrt(variance) * normal) ** 3
