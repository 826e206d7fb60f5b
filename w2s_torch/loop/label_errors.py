"""Scores that rank weak labels by how probably they are wrong, from no true label.

A penalized linear discriminant is fitted to the weak labels, and each row is scored by the ridge
fit that omits it. The scores are then calibrated under a model of uniform label noise, which
recovers the class prior that such noise flattens.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from w2s_torch.data.rows import RawRows, Rows, iter_slices
from w2s_torch.evaluation.predictions import Predictions
from w2s_torch.loop.methods.auto.candidates import CandidateFitter
from w2s_torch.loop.methods.sampling import make_permutation
from w2s_torch.utils import blas, devices

_DEGREES_OF_FREEDOM = 100  # for up to ten classes; more would fit a teacher's systematic errors
_MAX_FEATURES = 65_536
_MIN_FIT_ROWS, _MAX_FIT_ROWS, _MAX_FIT_VALUES = 4096, 32_768, 2**25
_CHUNK_SCORES = 2**21
_CALIBRATION_STEPS = 15
_TEACHER_SMOOTHING = 0.05
_EPSILON = 1e-6


@dataclass(frozen=True)
class LabelErrorScores:
    """The ranking of m weak labels.

    Attributes:
        error_scores: [m] values in [0, 1], higher for a label that is more probably wrong; NaN for
            an abstention. They are not calibrated if the teacher's errors are systematic.
        suggested_indices: [m] class indices, or [m, k] label indicators, that the other rows
            predict; −1 for an abstention.
    """

    error_scores: Tensor
    suggested_indices: Tensor


def score_label_errors(rows: Rows, teacher: Predictions) -> LabelErrorScores | None:
    """Score each of a teacher's labels against the labels of the other rows.

    With out-of-fold class probabilities p and the teacher's smoothed probabilities q, the score of
    the label y is 1 − p_y·q_y / Σ p·q. A multilabel row gets the highest score of its labels. A
    random sample of at most 32,768 rows is fitted, and the others are scored by that fit.

    Args:
        rows: [m, d] features.
        teacher: The teacher's predictions for `rows`, on the device that computes the scores.

    Returns:
        The scores, on the CPU; None if `rows` is not a matrix of at most 65,536 columns, or if
        fewer than three rows have a weak label.
    """
    if isinstance(rows, RawRows) or not isinstance(rows.source, Tensor) or len(rows.shape) != 2:
        return None
    task, weak_indices = teacher.task, teacher.class_indices
    labeled = teacher.is_labeled.nonzero()[:, 0]
    if len(labeled) < 3 or rows.shape[1] > _MAX_FEATURES:
        return None

    def encode_labels(indices: Tensor) -> Tensor:
        return task.type.group_probabilities(task.make_hard_targets(weak_indices[indices]).values)

    fit_count = _MAX_FIT_VALUES // max(rows.shape[1], task.outputs)
    fit_count = min(max(fit_count, _MIN_FIT_ROWS), _MAX_FIT_ROWS)
    shuffled = labeled[make_permutation(len(labeled))]
    fitted, others = shuffled[:fit_count].sort().values, shuffled[fit_count:].sort().values
    error_scores = teacher.scores.new_full((len(rows),), math.nan, dtype=torch.float64)
    suggested = torch.full_like(weak_indices, -1)

    def store_scores(indices: Tensor, logits: Tensor) -> None:
        best = logits.argmax(2)
        suggested[indices] = best if task.multilabel else best[:, 0]
        soft_targets = task.make_soft_targets(teacher.probabilities[indices]).values
        probabilities = task.type.group_probabilities(soft_targets).double()
        logits = logits + (probabilities + _TEACHER_SMOOTHING / logits.shape[2]).log()
        wrong_probabilities = (logits.softmax(2) * (1 - encode_labels(indices))).sum(2)
        error_scores[indices] = wrong_probabilities.amax(1).clamp(max=1)

    with devices.use_full_precision():
        labels = encode_labels(fitted)
        discriminant = _LeaveOneOutDiscriminant(
            rows.select(fitted), task.type, device=fitted.device
        )
        scores = discriminant.fit_labels(labels)
        chunk_size = max(_CHUNK_SCORES // labels[0].numel(), _MIN_FIT_ROWS)
        sample = make_permutation(len(fitted))[:chunk_size]
        scale, bias = _calibrate_under_noise(scores[sample], labels[sample])
        for chunk in iter_slices(len(fitted), chunk_size):
            store_scores(fitted[chunk], scale * scores[chunk] + bias)
        for chunk in iter_slices(len(others), chunk_size):
            other_scores = discriminant.score_new_rows(rows.select(others[chunk]))
            store_scores(others[chunk], scale * other_scores + bias)
    return LabelErrorScores(error_scores.cpu(), suggested.cpu())


class _LeaveOneOutDiscriminant(CandidateFitter):
    """Penalized LDA of g groups of c classes, with each row's exact leverage."""

    def fit_labels(self, labels: Tensor) -> Tensor:
        """Fit [m, g, c] one-hot `labels`, and return their [m, g, c] leave-one-out scores.

        With leverage h, the ridge fit without a row predicts (fitted − h·y)/(1 − h) for it. The
        inverse within-class covariance, from all rows, converts predictions to discriminant scores.
        """
        degrees = _DEGREES_OF_FREEDOM * math.sqrt(max(labels.shape[2] / 10, 1))
        degrees = min(degrees, 0.9 * len(self.eigenvalues), self.row_count / 2)
        right_hand_side = self._build_right_hand_side(labels.flatten(1)[None])
        self.weights = self._fit_ridge(right_hand_side, [degrees], 1)
        fitted = self.compute_centered_scores(self.weights)[0].view_as(labels)
        centered = labels - labels.mean(0)
        covariance = torch.diag_embed(labels.mean(0) + _EPSILON)
        covariance = covariance - torch.einsum("nga,ngb->gab", centered, fitted) / self.row_count
        identity = torch.eye(labels.shape[2], dtype=torch.float64, device=labels.device)[None]
        self.inverse_covariance = blas.solve(covariance.double(), identity).float()
        leverage = self._compute_leverage(self._solve_for_penalty(degrees))[:, None, None]
        return self._whiten((fitted - leverage * centered) / (1 - leverage).clamp(min=_EPSILON))

    def score_new_rows(self, rows: Rows) -> Tensor:
        """Return the [n, g, c] scores of `rows` that were not fitted."""
        predictions = self.compute_centered_scores(self.weights, rows)[0]
        return self._whiten(predictions.unflatten(1, self.inverse_covariance.shape[:2]))

    def _whiten(self, predictions: Tensor) -> Tensor:
        scores = torch.einsum("nga,gab->ngb", predictions, self.inverse_covariance)
        return scores - scores.mean(2, keepdim=True)

    def _compute_leverage(self, penalty: float) -> Tensor:
        """Return the [m] diagonal of the hat matrix, including the intercept's 1/m."""
        return self.equations.compute_leverages(penalty).float() + 1 / self.row_count


def _calibrate_under_noise(scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Fit P(true class) = softmax(scale·scores + bias) to labels with uniform flips, by EM.

    Args:
        scores: [n, g, c] out-of-fold scores.
        labels: [n, g, c] one-hot weak labels.

    Returns:
        The [g, 1] positive scale and the [g, c] bias.
    """
    class_count = labels.shape[2]

    def match_prior(logits: Tensor, prior: Tensor) -> Tensor:
        return ((prior + _EPSILON) / (logits.softmax(2).mean(0) + _EPSILON)).log()

    scale, bias = scores.new_ones(labels.shape[1], 1), (labels.mean(0) + _EPSILON).log()
    for _ in range(_CALIBRATION_STEPS):
        bias = bias + match_prior(scores + bias, labels.mean(0))
    flip_rate = ((scores + bias).argmax(2) != labels.argmax(2)).float().mean(0)[:, None] / 2
    for _ in range(_CALIBRATION_STEPS):
        flip_rate = flip_rate.clamp(0.01, 0.9 * (1 - 1 / class_count))
        likelihood = labels * (1 - flip_rate) + (1 - labels) * flip_rate / (class_count - 1)
        p = (scale * scores + bias).softmax(2)
        posterior = p * likelihood
        posterior /= posterior.sum(2, keepdim=True)
        flip_rate = 1 - (posterior * labels).sum(2, keepdim=True).mean(0)
        deviations = scores - (p * scores).sum(2, keepdim=True)
        curvature = (p * deviations.square()).sum(2, keepdim=True).sum(0) + _EPSILON
        newton_step = (posterior * deviations).sum(2, keepdim=True).sum(0) / curvature
        scale = scale + newton_step.clamp(-scale / 2, scale)
        bias = bias + match_prior(scale * scores + bias, posterior.mean(0))
    return scale, bias
