"""Test metrics of linear functions of Gaussian features, computed from their weights."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from w2s_torch.theory.spectrum import Array, Weights, compute_score_covariance, transpose

_MAX_BATCH_SCORES = 2**20  # maximum number of sampled scores in memory


@dataclass(frozen=True)
class ArmMetrics:
    """Metrics of one arm, each an array [trials] or a mean over trials.

    Below, v = Λ^½·f for weights f, and v* is the unit label direction. With several labels,
    survival, contamination and multilabel accuracy are means over the labels.

    Attributes:
        accuracy: Probability of a correct label: 1 − arccos(SU/|v|)/π, except for multiclass.
        survival: SU = ⟨v, v*⟩, the component along the label direction.
        contamination: CN = √(|v|² − SU²), the norm of the orthogonal component.
        agreement: Probability of predicting the teacher's label (student only).
        exact_match: Probability that all k labels are correct (multilabel only).
        argmax_accuracy: Probability that the predicted and true scores have the same argmax (k > 1
            only).
    """

    accuracy: Any
    survival: Any
    contamination: Any
    agreement: Any = None
    exact_match: Any = None
    argmax_accuracy: Any = None

    def to_dict(self) -> dict[str, Any]:
        """Return the metrics that are not None, by name."""
        values = {item.name: getattr(self, item.name) for item in fields(self)}
        return {name: value for name, value in values.items() if value is not None}

    def mean(self) -> ArmMetrics:
        """Return the mean of each metric over trials."""
        return ArmMetrics(**{name: float(np.mean(value)) for name, value in self.to_dict().items()})


def compute_arm_metrics(
    weights: Weights,
    label_directions: Weights,
    teacher: Weights | None = None,
    is_multiclass: bool = False,
    n_test: int = 2000,
    seed: Any = 0,
) -> ArmMetrics:
    """Compute the test metrics of each draw of `weights`.

    Args:
        weights: Λ^½·f, one array [draws, width, k] per level.
        label_directions: True directions, one array [1, width, k] per level.
        teacher: Pseudolabel weights, shaped like `weights`. If set, agreement is computed.
        is_multiclass: Whether the k outputs are mutually exclusive classes.
        n_test: Number of rows sampled for the metrics that have no closed form.
        seed: Seed of that sample, as accepted by `numpy.random.default_rng`.

    Returns:
        Metrics of shape [draws].
    """
    rng = np.random.default_rng(seed)
    survival, contamination = compute_survival_contamination(
        weights, label_directions, is_multiclass
    )
    values = {"accuracy": _compute_sign_agreement(survival, contamination)}
    if survival.shape[1] > 1:
        exact_match, values["argmax_accuracy"] = _estimate_agreement(
            weights, label_directions, n_test, rng
        )
        values |= (
            {"accuracy": values["argmax_accuracy"]}
            if is_multiclass
            else {"exact_match": exact_match}
        )
    if teacher is not None and is_multiclass:
        values["agreement"] = _estimate_agreement(weights, teacher, n_test, rng)[1]
    elif teacher is not None:
        values["agreement"] = _compute_sign_agreement(
            *compute_survival_contamination(weights, teacher)
        )
    return ArmMetrics(survival=survival.mean(1), contamination=contamination.mean(1), **values)


def compute_gram_root(gram: Array) -> Array:
    """Compute a square root of positive semidefinite matrices, which may be singular.

    Args:
        gram: Matrices [..., k, k].

    Returns:
        R [..., k, k] with RᵀR = `gram`.
    """
    values, vectors = np.linalg.eigh(gram)
    return np.sqrt(values.clip(0))[..., None] * transpose(vectors)


def _center_outputs(weights: Weights) -> Weights:
    return [part - part.mean(-1, keepdims=True) for part in weights]


def compute_survival_contamination(
    weights: Weights, direction: Weights, is_multiclass: bool = False
) -> tuple[Array, Array]:
    """Decompose each function into components parallel and orthogonal to its direction.

    Args:
        weights: Λ^½·f, one array [draws, width, k] per level.
        direction: Reference directions, one array [draws or 1, width, k] per level.
        is_multiclass: Whether to subtract the mean over the k outputs, which does not affect the
            argmax.

    Returns:
        Survival SU = ⟨v, v*⟩/|v*| and contamination √(|v|² − SU²), each [draws, k].
    """
    if is_multiclass:
        weights, direction = _center_outputs(weights), _center_outputs(direction)
    pairs = ((weights, direction), (weights, weights), (direction, direction))
    cross, squared_norm, direction_squared_norm = (
        np.diagonal(compute_score_covariance(*pair), axis1=1, axis2=2) for pair in pairs
    )
    parallel = cross / np.sqrt(np.where(direction_squared_norm > 0, direction_squared_norm, 1))
    return parallel, np.sqrt((squared_norm - parallel**2).clip(0))


def _compute_sign_agreement(parallel: Array, orthogonal: Array) -> Array:
    """Return ½ + arctan(SU/CN)/π, averaged over labels. The zero function scores ½."""
    return (0.5 + np.arctan2(parallel, orthogonal) / np.pi).mean(1)


def _estimate_agreement(
    a: Weights, b: Weights, row_count: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Estimate the probabilities that all k signs agree and that the argmaxes agree."""
    aa, ab, bb = np.broadcast_arrays(
        compute_score_covariance(a, a),
        compute_score_covariance(a, b),
        compute_score_covariance(b, b),
    )
    draws, k, _ = aa.shape
    match_counts = np.zeros((2, draws))
    batch_size = max(_MAX_BATCH_SCORES // (2 * k), 1)
    for draw in range(draws):
        covariance = np.block([[aa[draw], ab[draw]], [ab[draw].T, bb[draw]]])
        scale = np.sqrt(np.diagonal(covariance).reshape(2, k).mean(1)).repeat(k)
        scale[scale == 0] = 1
        factor = compute_gram_root(covariance / np.outer(scale, scale))
        for start in range(0, row_count, batch_size):
            x, y = np.split(
                factor.T @ rng.standard_normal((2 * k, min(batch_size, row_count - start))), 2
            )
            match_counts[0, draw] += ((x > 0) == (y > 0)).all(0).sum()
            match_counts[1, draw] += (x.argmax(0) == y.argmax(0)).sum()
    return match_counts[0] / row_count, match_counts[1] / row_count
