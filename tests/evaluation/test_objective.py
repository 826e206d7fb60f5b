"""The objective of a run, and the pool rows that are held out for it."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import log_loss

from tests.sweeps.helpers import make_arrays
from w2s_torch import InputError, LinearProbe, W2SData, weak_to_strong
from w2s_torch.evaluation.objective import hold_out_pool_rows
from w2s_torch.solvers import Logistic
from w2s_torch.sources.gaussian import Gaussian

PROBE = LinearProbe(Logistic(C=0.1))


def run_probes(data):
    return weak_to_strong(data, PROBE, PROBE, arms=["weak", "student"])


def test_run_without_held_out_rows_has_no_objective():
    summary = run_probes(W2SData.from_arrays(**make_arrays(), n=40)).summary
    assert "objective" not in summary and "held_out" not in summary["sizes"]


@pytest.mark.parametrize("class_count", [2, 3])
def test_pseudolabel_loss_is_computed_on_rows_that_no_arm_was_fitted_on(class_count):
    values = make_arrays(classes=class_count)
    original = W2SData.from_arrays(**values, n=40)
    data = hold_out_pool_rows(original, 0.2)
    rows, result = data.validation.index, run_probes(data)
    assert sorted([*rows, *data.pool.index]) == sorted(original.pool.index)
    assert data.ground_truth.pool.tolist() == values["label"][data.pool.index].tolist()
    assert (result.summary.sizes.m, result.summary.sizes.held_out) == (112, 28)

    teacher = result.teacher.probabilities(values["weak"][rows]).numpy()
    student = result.student.probabilities(values["strong"][rows]).numpy()
    classes = np.tile(np.arange(class_count), len(rows))
    expected = log_loss(classes, student.repeat(class_count, 0), sample_weight=teacher.ravel())
    assert result.summary.objective == pytest.approx(expected)
    assert "loss on 28 held-out pseudolabels" in repr(result)

    labels = data.ground_truth
    other_labels = replace(labels, pool=labels.pool.flip(0), test=data.clean_labels)
    other = run_probes(replace(data, ground_truth=other_labels, test=data.clean))
    assert other.summary.objective == result.summary.objective


def test_validation_error_counts_its_labels():
    values = make_arrays()
    data = W2SData.from_arrays(**values, n=40, n_validation=30)
    rows, result = data.validation.index, run_probes(data)
    is_wrong = result.student.predict(values["strong"][rows]).numpy() != values["label"][rows]
    assert result.summary.objective == pytest.approx(is_wrong.mean()) and is_wrong.any()
    assert result.summary.sizes.labels_used == 70
    assert "70 true labels (40 clean, 30 validation)" in repr(result)
    with pytest.raises(InputError, match="Remove pool_holdout or n_validation"):
        hold_out_pool_rows(data)


def test_held_out_rows_share_no_group_with_the_pool():
    groups = np.arange(240) // 4
    data = hold_out_pool_rows(W2SData.from_arrays(**make_arrays(), group=groups, n=40), 0.2)
    assert not set(groups[data.validation.index]) & set(groups[data.pool.index])
    assert len(data.validation) == 28


def test_teacher_that_abstains_on_every_held_out_row_gives_a_reason():
    values = make_arrays()
    data = W2SData.from_arrays(
        strong=values["strong"], label=values["label"], weak_label=values["label"], n=40
    )
    data = hold_out_pool_rows(data)
    data.validation.teacher_probabilities.fill_(np.nan)
    summary = weak_to_strong(data, strong=PROBE, arms=["weak", "student"]).summary
    assert summary["objective"] is None and "abstains" in summary.reasons["objective"]


def test_gaussian_run_with_held_out_rows_has_no_prediction_for_the_whole_pool():
    summary = weak_to_strong(
        hold_out_pool_rows(Gaussian().load(PROBE.needs, PROBE.needs)), PROBE, PROBE
    ).summary
    assert summary.objective > 0 and summary["theory"] is None
    assert "held out" in summary.reasons["theory"]


@pytest.mark.parametrize("fraction", [0, -0.1, 0.999, 1, 20, "half"])
def test_invalid_fraction_is_refused(fraction):
    with pytest.raises(InputError, match="pool_holdout"):
        hold_out_pool_rows(W2SData.from_arrays(**make_arrays()), fraction)
