"""Exact test metrics of linear learners on Gaussian data, and their theoretical predictions."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np
from scipy.special import owens_t
from torch import Tensor, nn

from w2s_torch.data.module import ExactEvaluator
from w2s_torch.data.task import Task
from w2s_torch.data.task_type import TaskType
from w2s_torch.theory.ensembles import SubsetEnsemble
from w2s_torch.theory.measures import compute_gram_root, compute_survival_contamination
from w2s_torch.theory.prediction import predict
from w2s_torch.theory.procedure import ARMS
from w2s_torch.theory.spectrum import Array, Weights, compute_score_covariance
from w2s_torch.theory.theorems import summarize_verdicts
from w2s_torch.utils.errors import InputError
from w2s_torch.utils.serializable import InputRequirements

_BATCH_COUNT, _BATCH_ROWS = 25, 10_000  # a standard error of at most 0.001


class Model(Protocol):
    """The interface that the evaluator requires of every learner."""

    @property
    def needs(self) -> InputRequirements:
        """The learner's requirements on its features."""

    @property
    def task(self) -> Task:
        """The task that the learner was fitted on."""


@runtime_checkable
class LinearModel(Protocol):
    """The interface of a learner whose scores are x·weightᵀ + bias.

    Attributes:
        solver: The solver that fits the weights.
        has_bias: Whether the bias is fitted, and not fixed at 0.
    """

    solver: Any
    has_bias: bool

    @property
    def weight(self) -> Tensor:
        """The weights [k, d]."""

    @property
    def bias(self) -> Tensor:
        """The bias [k]."""

    def to_linear(self) -> nn.Linear:
        """Return a layer with the same scores."""


@dataclass(frozen=True)
class _AffineScores:
    """The affine scores ⟨weights, z⟩ + bias."""

    weights: Weights
    bias: Array


@dataclass(frozen=True)
class GaussianEvaluator(ExactEvaluator):
    """Evaluator that computes test metrics from a linear learner's weights, without test rows.

    Attributes:
        ensemble: The Gaussian model.
        n: Number of clean rows.
        m: Number of pool rows.
        widths: Number of feature columns in each level.
        compressed: Whether the levels were replaced by their Bartlett factors.
        has_test_rows: Whether the dataset has test rows, which nonlinear learners require.
        seed: Seed of the Monte Carlo estimates.
    """

    ensemble: SubsetEnsemble
    n: int
    m: int
    widths: tuple[int, ...]
    compressed: bool
    has_test_rows: bool
    seed: int

    def compute_metrics(self, arms: Mapping[str, Model]) -> dict[str, Any]:
        """Compute the metrics of the fitted arms from their weights.

        Per-label metrics have closed forms. Metrics of all k outputs jointly are estimated from
        250,000 samples of the jointly Gaussian scores.

        Args:
            arms: Fitted learners by arm name, including `weak` and `student`.

        Returns:
            Entries of `result.json`: survival and contamination of the linear arms, and the test
            metrics if all arms are linear.

        Raises:
            InputError: If the features are compressed and a learner is not linear and rotation
                invariant, or a nonlinear learner has no test rows.
        """
        linear = {
            name: self._extract_scores(name, arm)
            for name, arm in arms.items()
            if isinstance(arm, LinearModel)
        }
        invariant = all(arm.needs.rotation_invariant for arm in arms.values())
        if (self.compressed and not invariant) or (
            len(linear) < len(arms) and (self.compressed or not self.has_test_rows)
        ):
            raise InputError(
                "The Gaussian features were drawn for other learners. "
                "Draw them with Gaussian(...).load(weak.needs, strong.needs)."
            )
        true_scores = self._build_true_scores()
        is_multiclass = arms["student"].task.type is TaskType.MULTICLASS
        components = {
            name: compute_survival_contamination(scores.weights, true_scores.weights, is_multiclass)
            for name, scores in linear.items()
        }
        metrics: dict[str, Any] = {
            key: {name: float(pair[i].mean()) for name, pair in components.items()}
            for i, key in enumerate(("survival", "contamination"))
        }
        if len(linear) < len(arms):
            return metrics
        if len(true_scores.bias) > 1:
            metrics |= _estimate_joint_metrics(linear, true_scores, is_multiclass, self.seed)
        if not is_multiclass:
            metrics |= _compute_binary_metrics(linear, true_scores)
        metrics["balanced_accuracy"] = metrics["accuracy"]  # the classes are equally likely
        return metrics

    def predict_theory(
        self, weak: Model, strong: Model, pseudolabels: str
    ) -> dict[str, Any] | None:
        """Predict the mean metrics over seeds with the finite-n formula.

        Args:
            weak: The teacher's learner.
            strong: The student's learner.
            pseudolabels: Pseudolabel type. The formula supports "hard" and "logits".

        Returns:
            The `theory` entry of `result.json`, with the theorem's verdicts if both solvers are
            MNI. None if the formula does not support the configuration.
        """
        if not (isinstance(weak, LinearModel) and isinstance(strong, LinearModel)):
            return None
        if weak.has_bias or strong.has_bias:
            return None
        try:
            expected = predict(
                self.ensemble,
                self.n,
                self.m,
                solver=strong.solver,
                weak_solver=weak.solver,
                pseudolabels=pseudolabels,
            )
        except InputError:  # unsupported solver, pseudolabel type or label type
            return None
        metrics: dict[str, Any] = {
            key: {name: getattr(expected.arm(name), key) for name in ARMS}
            for key in ("accuracy", "survival", "contamination")
        }
        metrics["agreement"] = expected.arm("student").agreement
        if expected.procedure.weak.name == expected.procedure.strong.name == "mni":
            metrics |= summarize_verdicts(self.ensemble, math.log(self.m, self.n))
        return metrics

    def _build_true_scores(self) -> _AffineScores:
        spectrum = self.ensemble.at(self.n)
        true_scores = spectrum.build_label_directions()
        if spectrum.labels == "multiclass" and spectrum.k == 2:  # two classes have one output
            true_scores = [np.diff(part) for part in true_scores]
        return _AffineScores(true_scores, np.zeros(true_scores[0].shape[2]))

    def _extract_scores(self, arm: str, probe: LinearModel) -> _AffineScores:
        spectrum = self.ensemble.at(self.n)
        values = spectrum.get_eigenvalues("weak" if arm == "weak" else "strong")
        ends = np.cumsum(
            [width * (value > 0) for width, value in zip(self.widths, values, strict=True)]
        )
        parts = np.split(probe.weight.double().numpy().T[None], ends[:-1], 1)
        weights = [math.sqrt(value) * part for value, part in zip(values, parts, strict=True)]
        weights = spectrum.build_pseudolabel_weights(weights) if arm == "weak" else weights
        return _AffineScores(weights, probe.bias.double().numpy())


def _compute_binary_metrics(
    arms: dict[str, _AffineScores], true_scores: _AffineScores
) -> dict[str, Any]:
    """Compute the closed-form metrics of binary labels, averaged over the labels."""
    by_label = {name: _compute_sign_agreement(scores, true_scores) for name, scores in arms.items()}
    accuracy = {name: float(values.mean()) for name, values in by_label.items()}
    agreement = float(_compute_sign_agreement(arms["weak"], arms["student"]).mean())
    weak_error, student_error = 1 - accuracy["weak"], 1 - accuracy["student"]
    # Where the two predictions differ, exactly one is wrong.
    copied = max((weak_error + student_error - (1 - agreement)) / 2, 0)
    errors = {
        "copied": copied,
        "fixed": max(weak_error - copied, 0),
        "added": max(student_error - copied, 0),
    }
    metrics: dict[str, Any] = {"accuracy": accuracy, "agreement": agreement, "errors": errors}
    errors["copied_exactly"] = copied
    if len(true_scores.bias) > 1:
        metrics["label_accuracy"] = {name: values.tolist() for name, values in by_label.items()}
    else:
        metrics["auc"] = {
            name: 0.5
            + 2 / math.pi * math.asin(_standardize(scores, true_scores)[2][0] / math.sqrt(2))
            for name, scores in arms.items()
        }
    return metrics


def _standardize(a: _AffineScores, b: _AffineScores) -> tuple[Array, Array, Array]:
    """Return each score's bias divided by its standard deviation, and their correlation."""
    aa, bb, ab = (
        np.diagonal(compute_score_covariance(x.weights, y.weights)[0])
        for x, y in ((a, a), (b, b), (a, b))
    )
    std_a, std_b = np.sqrt(aa).clip(1e-150), np.sqrt(bb).clip(1e-150)
    return a.bias / std_a, b.bias / std_b, (ab / std_a / std_b).clip(-1, 1)


def _compute_sign_agreement(a: _AffineScores, b: _AffineScores) -> Array:
    """Compute P(sign a = sign b) for each label, using Owen's T function."""
    h, k, rho = _standardize(a, b)
    h, k = (np.where(x == 0, 1e-100, x).clip(-40, 40) for x in (h, k))
    conditional_std = np.sqrt((1 - rho) * (1 + rho)).clip(1e-100)
    owen = owens_t(h, (k / h - rho) / conditional_std) + owens_t(k, (h / k - rho) / conditional_std)
    return 1 - 2 * owen - (h * k < 0)


def _estimate_joint_metrics(
    arms: dict[str, _AffineScores], true_scores: _AffineScores, is_multiclass: bool, seed: int
) -> dict[str, Any]:
    """Estimate by Monte Carlo the metrics that depend on all k scores jointly."""
    functions, k = [true_scores, *arms.values()], len(true_scores.bias)
    covariance = np.block(
        [[compute_score_covariance(a.weights, b.weights)[0] for b in functions] for a in functions]
    )
    scale = np.sqrt(np.diagonal(covariance)).clip(1e-150)
    factor = compute_gram_root(covariance / np.outer(scale, scale)) * scale
    bias = np.concatenate([f.bias for f in functions])
    rng = np.random.default_rng(seed)
    argmaxes, matches = [], []
    for _ in range(_BATCH_COUNT):
        scores = (rng.standard_normal((_BATCH_ROWS, len(bias))) @ factor + bias).reshape(
            _BATCH_ROWS, -1, k
        )
        argmaxes.append(scores.argmax(2))
        matches.append(((scores[:, 1:] > 0) == (scores[:, :1] > 0)).all(2))
    expected, *arm_predictions = np.concatenate(argmaxes).T
    predictions = dict(zip(arms, arm_predictions, strict=True))
    accuracy = {
        name: float((predicted == expected).mean()) for name, predicted in predictions.items()
    }
    if not is_multiclass:
        exact_match = dict(zip(arms, np.concatenate(matches).mean(0).tolist(), strict=True))
        return {"argmax_accuracy": accuracy, "exact_match": exact_match}
    weak, student = predictions["weak"], predictions["student"]
    error_masks = {
        "copied": (weak != expected) & (student != expected),
        "copied_exactly": (weak != expected) & (student == weak),
        "fixed": (weak != expected) & (student == expected),
        "added": (weak == expected) & (student != expected),
    }
    errors = {name: float(mask.mean()) for name, mask in error_masks.items()}
    return {"accuracy": accuracy, "agreement": float((weak == student).mean()), "errors": errors}
