"""PGR in AUROC, within a run and over seeds."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from tests.evaluation.test_seeds import build_run
from w2s_torch.evaluation import choices, metrics, seeds
from w2s_torch.reporting import console

SIGNALS = {"weak": 0.2, "student": 0.45, "ceiling": 0.7}


def draw_scores(row_count, seed=0):
    """Return labels, and each arm's correlated scores, rounded so that some are tied."""
    generator = np.random.default_rng(seed)
    labels, shared = generator.integers(2, size=row_count), generator.normal(size=row_count)
    return labels, {
        arm: (signal * (2 * labels - 1) + shared + 0.5 * generator.normal(size=row_count)).round(1)
        for arm, signal in SIGNALS.items()
    }


def compute_binary_entries(labels, scores):
    return metrics.compute_metrics(labels, {arm: s > 0 for arm, s in scores.items()}, scores)


def compute_pair_entries(labels, scores):
    scores = {arm: np.c_[np.zeros_like(values), values] for arm, values in scores.items()}
    entries = {"accuracy": {}, "reasons": {}}
    return choices.replace_class_metrics(entries, labels, np.full(len(labels), 2), scores)


def compute_pgr(aucs):
    return (aucs["student"] - aucs["weak"]) / (aucs["ceiling"] - aucs["weak"])


@pytest.mark.parametrize("compute_entries", [compute_binary_entries, compute_pair_entries])
def test_interval_matches_a_literal_bootstrap_of_the_rows(compute_entries):
    labels, scores = draw_scores(400)
    entries = compute_entries(labels, scores)
    assert entries["auc_pgr"] == pytest.approx(compute_pgr(entries["auc"]))
    counts = np.random.default_rng(0).multinomial(400, np.full(400, 1 / 400), 2000).astype(float)
    aucs = {}
    for arm, values in scores.items():
        if compute_entries is compute_pair_entries:
            margins = values * (2 * labels - 1)
            positive, negative, differences = counts, counts, margins[:, None] + margins
        else:
            positive, negative = counts * labels, counts * (1 - labels)
            differences = values[:, None] - values
        wins = (positive @ np.heaviside(differences, 0.5) * negative).sum(1)
        aucs[arm] = wins / positive.sum(1) / negative.sum(1)
    expected = np.quantile(compute_pgr(aucs), [0.025, 0.975])
    assert entries["auc_pgr_interval"] == pytest.approx(expected, abs=0.015)
    assert entries["auc_pgr_reliable"]


def test_undefined_and_unreliable_values_have_reasons():
    labels, scores = draw_scores(400)
    entries = compute_binary_entries(labels, scores | {"ceiling": -scores["ceiling"]})
    assert entries["auc_pgr"] is None and "no gap" in entries["reasons"]["auc_pgr"]
    ceiling = scores["weak"] + 0.13 * labels + np.random.default_rng(1).normal(size=400)
    entries = compute_binary_entries(labels, scores | {"ceiling": ceiling})
    assert entries["auc_pgr"] > 0 and entries["auc_pgr_interval"] is None
    assert "within noise" in entries["reasons"]["auc_pgr_reliable"]
    del scores["ceiling"]
    assert "auc_pgr" not in compute_binary_entries(labels, scores)


def test_seeds_give_the_ratio_of_mean_differences():
    samples = [draw_scores(300, seed) for seed in range(4)]
    entries = [compute_binary_entries(*sample) for sample in samples]
    runs = [build_run(entry["accuracy"], 300, entry | {"agreement": 0.5}) for entry in entries]
    means = {arm: np.mean([roc_auc_score(y, s[arm]) for y, s in samples]) for arm in SIGNALS}
    aggregate = seeds.aggregate_seeds(runs)
    low, high = aggregate["auc_pgr_interval"]
    assert low < aggregate["auc_pgr"] == pytest.approx(compute_pgr(means)) and high > compute_pgr(
        means
    )
    assert seeds.aggregate_seeds(runs[:1])["auc_pgr_interval"] == runs[0].auc_pgr_interval
    assert f"PGR in AUC  {runs[0].auc_pgr:.3f}  [" in console.format_summary(runs[0])
