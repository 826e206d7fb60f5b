import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import binom, multinomial
from sklearn.linear_model import RidgeClassifier
from sklearn.neighbors import KNeighborsClassifier

from w2s_torch import InputError, LinearProbe, W2SData
from w2s_torch.evaluation import proportions
from w2s_torch.loop import cross_validation
from w2s_torch.loop.cross_validation import cross_validate_student
from w2s_torch.solvers import Ridge

GENERATOR = np.random.default_rng(0)
LABELS = GENERATOR.integers(2, size=200)
X = GENERATOR.normal(size=(200, 6)) + np.eye(6)[LABELS]
RIDGE = LinearProbe(Ridge(alpha=1.0))


def test_estimate_equals_a_literal_cross_validation():
    data = W2SData.from_arrays(weak=X[:, :1], strong=X, label=LABELS, n=40, n_test=0)
    estimate = cross_validate_student(data, RIDGE, RIDGE, pseudolabels="hard", folds=4)
    folds, pool = cross_validation._assign_folds(data, 4).numpy(), data.pool.index
    assert np.bincount(folds).tolist() == [10] * 4
    weak_scores, student_scores = [], []
    for fold in range(4):
        training, test = data.clean.index[folds != fold], data.clean.index[folds == fold]
        teacher = RidgeClassifier().fit(X[training, :1], LABELS[training])
        student = RidgeClassifier().fit(X[pool], teacher.predict(X[pool, :1]))
        weak_scores.append(teacher.score(X[test, :1], LABELS[test]))
        student_scores.append(student.score(X[test], LABELS[test]))
    expected = {"weak": np.mean(weak_scores), "student": np.mean(student_scores)}
    assert estimate.accuracy == pytest.approx(expected)
    low, high = proportions.compute_accuracy_interval(
        np.arange(40) < round(40 * expected["student"])
    )
    assert (
        estimate.accuracy_interval["student"][0]
        < low
        < high
        < estimate.accuracy_interval["student"][1]
    )
    assert estimate.gain == pytest.approx(expected["student"] - expected["weak"])


def test_default_student_is_at_chance_on_labels_that_it_could_memorize():
    x, label = GENERATOR.normal(size=(200, 150)), np.where(np.arange(200) < 60, LABELS, np.nan)
    data = W2SData.from_arrays(strong=x, label=label, weak_label=LABELS[::-1], n=60, n_test=0)
    assert cross_validate_student(data, folds=2).accuracy["student"] < 0.7


def test_group_is_not_split_between_folds():
    rows = np.arange(200) // 4  # four copies of each row
    x = GENERATOR.normal(size=(50, 6))[rows]
    data = W2SData.from_arrays(weak=x, strong=x, label=LABELS[rows], group=rows, n=120, n_test=0)
    assert cross_validate_student(data, KNeighborsClassifier(1), RIDGE).accuracy["weak"] < 0.8


def test_several_teachers_are_refitted_without_each_fold():
    data = W2SData.from_arrays(weak=X[:, 2:], strong=X, label=LABELS, n=60, n_test=0)
    teachers = [KNeighborsClassifier(1), KNeighborsClassifier(1, p=1)]
    assert cross_validate_student(data, teachers, RIDGE, folds=2).accuracy["weak"] < 0.7


def test_abstentions_and_unused_labels_are_reported():
    label = np.where(np.arange(200) < 50, LABELS, np.nan)
    weak_label = np.where(np.arange(200) % 2, LABELS, np.nan)
    data = W2SData.from_arrays(strong=X, label=label, weak_label=weak_label, n=25, n_test=25)
    estimate = cross_validate_student(data, strong=RIDGE, folds=2)
    assert estimate.compared_row_count == (data.clean.index % 2).sum()
    assert estimate.accuracy["weak"] == 1 and "set n=50 and n_test=0" in repr(estimate)
    abstaining = replace(data.clean, teacher_probabilities=torch.full((25, 2), torch.nan))
    assert cross_validate_student(replace(data, clean=abstaining), strong=RIDGE).gain is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"folds": 1}, "2 or more"), ({"folds": 21}, "20 clean rows"), ({"max_steps": 3}, "effect")],
)
def test_invalid_arguments_are_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        cross_validate_student(W2SData.from_arrays(weak=X, strong=X, label=LABELS), **arguments)


def test_intervals_have_exact_coverage_near_95_percent_for_independent_rows():
    counts = np.arange(51)
    low, high = np.array([proportions.compute_accuracy_interval(counts[1:] <= c) for c in counts]).T
    for accuracy in np.linspace(0.5, 0.99, 20):
        assert binom.pmf(counts, 50, accuracy) @ ((low <= accuracy) & (accuracy <= high)) > 0.95
    outcomes = [(a, b, 50 - a - b) for a in range(51) for b in range(51 - a)]
    low, high = np.array(
        [proportions.compute_difference_interval(np.repeat([1, -1, 0], row)) for row in outcomes]
    ).T
    for fixed, added in (0.02, 0.02), (0.2, 0.05), (0.1, 0.1), (0.3, 0.01):
        weights = multinomial.pmf(outcomes, 50, [fixed, added, 1 - fixed - added])
        assert weights @ ((low <= fixed - added) & (fixed - added <= high)) > 0.93


def test_command_stores_the_estimate_of_the_python_function(run_cli, tmp_path):
    arrays = {"strong": X, "label": np.where(np.arange(200) < 20, LABELS, np.nan)}
    arrays["weak_label"] = (X[:, 1] > 0.5).astype(int)
    np.savez("rows.npz", **arrays)
    overrides = ("experiment=cross_validation", "data=file", "data.path=rows.npz", "study.folds=2")
    run = run_cli("w2s", *overrides, "hydra.run.dir=out")
    summary = json.loads((tmp_path / "out" / "result.json").read_text())
    expected = cross_validate_student(W2SData.from_arrays(**arrays, n_test=0), folds=2)
    assert summary["cross_validation"]["accuracy"] == expected.accuracy
    assert summary["method"]["used"] == summary["config"]["strong"]["use_clean"] == "train"
    assert repr(expected) in run.out
    headline = f"cross-validated accuracy is {expected.accuracy['student']:.1%}"
    page = (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
    assert headline in run.out and headline in page and "cannot be measured" not in run.out + page
