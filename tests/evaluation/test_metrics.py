"""Metrics, intervals, chance tests and tie-breaking, against SciPy and scikit-learn."""

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn import metrics

from w2s_torch.data.task import Task
from w2s_torch.evaluation import chance, intervals
from w2s_torch.evaluation.metrics import compute_metrics
from w2s_torch.evaluation.predictions import Predictions


def test_pgr_interval_matches_scipy_paired_bootstrap():
    draws = np.random.default_rng(0).random(1500)
    rows = [(draws < 0.6) * 1.0, ((draws > 0.05) & (draws < 0.8)) * 1.0, (draws < 0.95) * 1.0]
    expected = stats.bootstrap(
        rows,
        lambda w, s, c, axis: (s - w).mean(axis) / (c - w).mean(axis),
        paired=True,
        method="percentile",
        n_resamples=3000,
        rng=0,
    ).confidence_interval
    entries = intervals.bootstrap_gain_and_pgr(*rows)
    np.testing.assert_allclose(entries["pgr_interval"], expected, atol=0.008)
    assert entries["pgr_reliable"]


@pytest.mark.parametrize(
    ("row_count", "correct_counts", "reason"),
    [(100, (50, 95, 100), "only 100"), (1000, (800, 822, 803), "within noise")],
)
def test_pgr_reliable_is_false_for_few_rows_or_a_small_gap(row_count, correct_counts, reason):
    weak, student, ceiling = ((np.arange(row_count) < count) * 1.0 for count in correct_counts)
    entries = intervals.bootstrap_gain_and_pgr(weak, student, np.roll(ceiling, 40))
    assert not entries["pgr_reliable"] and reason in entries["reasons"]["pgr_reliable"]
    assert np.isfinite(entries["pgr_interval"]).all()


def test_below_chance_p_value_matches_fishers_exact_test():
    table = [[14, 26], [22, 18]]
    labels, predicted = (np.repeat(side, np.ravel(table)) for side in ([0, 0, 1, 1], [0, 1, 0, 1]))
    expected = stats.fisher_exact(table, alternative="less").pvalue
    assert chance.compute_below_chance_p_value(labels, predicted) == pytest.approx(
        expected, abs=0.02
    )


@pytest.mark.parametrize("prior", [[0.5, 0.5], [0.95, 0.05], [0.6, 0.3, 0.08, 0.02]])
def test_independent_predictions_are_at_chance_at_the_nominal_rate(prior):
    pairs = np.random.default_rng(0).choice(len(prior), (400, 2, 300), p=prior)
    assert np.mean([chance.is_at_chance(*pair) for pair in pairs]) >= 0.955
    assert chance.is_at_chance(pairs[0, 0], pairs[0, 0]) is False
    assert chance.is_at_chance(np.zeros(9, int), np.zeros(9, int)) is None


@pytest.mark.parametrize(
    ("task", "probabilities", "expected"),
    [
        (Task((0, 1)), [0.5, 0.5], [0.5]),
        (Task((0, 1, 2)), [0.4, 0.2, 0.4], [0.5, 0, 0.5]),
        (Task((0, 1, 2)), [1 / 3] * 3, [1 / 3] * 3),
        (Task((0, 1, 2), multilabel=True), [0.9, 0.5, 0.2], [1, 0.5, 0]),
    ],
)
def test_tied_classes_share_hard_targets_and_predictions(task, probabilities, expected):
    values = torch.tensor([probabilities] * 3000)
    predictions = Predictions(task, task.to_logits(values), values)
    np.testing.assert_allclose(predictions.to_targets("hard").values, [expected] * 3000, atol=1e-7)
    np.testing.assert_allclose(
        task.make_hard_targets(predictions.class_indices).values.mean(0), expected, atol=0.03
    )


def test_balanced_accuracy_ignores_classes_absent_from_the_test_rows():
    labels, predicted = np.array([0, 0, 0, 2]), np.array([0, 1, 0, 2])
    entries = compute_metrics(labels, {"student": predicted}, {})
    assert entries["balanced_accuracy"]["student"] == pytest.approx((2 / 3 + 1) / 2)
    labels, predicted = np.random.default_rng(0).integers(2, size=(2, 50, 3))
    expected = np.mean(
        list(map(metrics.balanced_accuracy_score, labels.T, predicted.T, strict=True))
    )
    entries = compute_metrics(labels, {"student": predicted}, {})
    assert entries["balanced_accuracy"]["student"] == pytest.approx(expected)
