import csv

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.linear_model import Ridge as RidgeRegression
from sklearn.metrics import average_precision_score
from sklearn.model_selection import LeaveOneOut, cross_val_predict

from w2s_torch import InputError, LinearProbe, W2SData, weak_to_strong
from w2s_torch.data.rows import Rows
from w2s_torch.data.task import Task
from w2s_torch.evaluation.predictions import Predictions
from w2s_torch.loop import label_errors
from w2s_torch.solvers import Ridge


def make_noisy_rows(row_count=400, feature_count=12, class_count=3):
    generator = np.random.default_rng(0)
    truth = generator.integers(class_count, size=row_count)
    x = generator.normal(size=(row_count, feature_count)) + 3 * np.eye(feature_count)[truth]
    shifts = generator.integers(1, class_count, row_count) * (generator.random(row_count) < 0.2)
    return x, truth, (truth + shifts) % class_count


def score_hard_labels(x, labels, class_count=3):
    task, one_hot = Task(tuple(range(class_count))), torch.eye(class_count)[labels]
    teacher = Predictions(task, task.to_logits(one_hot), one_hot)
    return label_errors.score_label_errors(Rows(x), teacher)


def run_ridge(**arrays):
    data = W2SData.from_arrays(**arrays)
    return weak_to_strong(data, strong=LinearProbe(Ridge()), arms=["weak", "student"])


@pytest.mark.parametrize("feature_count", [6, 50], ids=["primal", "dual"])
def test_scores_equal_those_of_refits_without_each_row(feature_count):
    x, _, noisy = make_noisy_rows(30, feature_count)
    discriminant = label_errors._LeaveOneOutDiscriminant(Rows(x), Task((0, 1, 2)).type)
    actual = discriminant.fit_labels(torch.eye(3)[noisy][:, None])
    penalty = discriminant._solve_for_penalty(min(0.9 * feature_count, 15))
    y = np.eye(3)[noisy] - np.eye(3)[noisy].mean(0)
    refits = cross_val_predict(RidgeRegression(penalty), x, y, cv=LeaveOneOut())
    expected = discriminant._whiten(torch.tensor(refits).float()[:, None])
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("class_count", [2, 4])
def test_ranking_is_as_precise_as_cross_validated_logistic_regression(class_count):
    x, truth, noisy = make_noisy_rows(class_count=class_count)
    scores = score_hard_labels(x, noisy, class_count)
    probabilities = cross_val_predict(LogisticRegression(), x, noisy, method="predict_proba")
    baseline = average_precision_score(noisy != truth, -probabilities[np.arange(400), noisy])
    assert average_precision_score(noisy != truth, scores.error_scores) > baseline - 0.005 > 0.8
    assert (scores.suggested_indices.numpy() == truth).mean() > 0.9


def test_labels_that_features_can_memorize_are_not_confirmed():
    generator = np.random.default_rng(0)
    x, labels = generator.normal(size=(200, 400)), generator.integers(3, size=200)
    assert (score_hard_labels(x, labels).suggested_indices.numpy() == labels).mean() < 0.45


def test_rows_beyond_the_fitted_sample_are_ranked(monkeypatch):
    for name, value in {"_MIN_FIT_ROWS": 64, "_MAX_FIT_ROWS": 200, "_CHUNK_SCORES": 450}.items():
        monkeypatch.setattr(label_errors, name, value)
    x, truth, noisy = make_noisy_rows(1000)
    assert average_precision_score(noisy != truth, score_hard_labels(x, noisy).error_scores) > 0.93


@pytest.mark.parametrize("labels", [[0] * 9, [0] * 8 + [2], [0, 1, 2]])
@pytest.mark.parametrize("scale", [0, 1])
def test_scores_are_finite_for_missing_classes_and_constant_features(labels, scale):
    scores = score_hard_labels(scale * make_noisy_rows(len(labels))[0], labels).error_scores
    assert ((scores >= 0) & (scores <= 1)).all()


def test_review_does_not_depend_on_true_labels():
    x, truth, noisy = make_noisy_rows()
    split = np.repeat(["pool", "test"], [300, 100])
    first, second = (
        run_ridge(strong=x, weak_label=noisy, label=label, split=split).review()
        for label in (truth, truth[::-1])
    )
    assert first == second and len(first) > 40


def test_saved_review_lists_the_changed_labels_and_escapes_formulas(tmp_path):
    x, truth, noisy = make_noisy_rows()
    names = np.array(["=SUM(A1)", "b", "c"], dtype=object)
    weak_label = np.where(np.arange(400) < 10, None, names[noisy])
    texts = [f'@text {row}, "quoted"\nline' for row in range(400)]
    result = run_ridge(strong=x, weak_label=weak_label, id=[f"+id{row}" for row in range(400)])
    object.__setattr__(result.data, "raw_inputs", texts)
    result.save(tmp_path)
    predictions = pd.read_parquet(tmp_path / "predictions.parquet")
    assert (predictions["error_score"].isna() == predictions["weak"].isna()).all()
    expected = predictions.dropna(subset="weak").query("weak != suggested")
    expected = expected.sort_values("error_score", ascending=False)
    with (tmp_path / "review.csv").open(newline="") as file:
        records = list(csv.DictReader(file))
    assert [int(record["row"]) for record in records] == expected["row"].tolist()
    for record in records:
        assert record["input"] == f"'{texts[int(record['row'])]}"
        assert record["id"] == f"'+id{record['row']}"
        assert record["weak"] in ("'=SUM(A1)", "b", "c")
    assert (expected["suggested"] == names[truth[expected["row"]]])[:30].all()


def test_multilabel_review_finds_flipped_labels():
    generator = np.random.default_rng(0)
    truth = generator.integers(2, size=(300, 3))
    noisy = truth ^ (generator.random(truth.shape) < 0.05)
    review = run_ridge(strong=truth + 0.1 * generator.normal(size=truth.shape), weak_label=noisy)
    table = review.review().to_pydict()
    assert sorted(table["row"]) == np.flatnonzero((noisy != truth).any(1)).tolist()
    assert table["suggested"] == truth[table["row"]].tolist()


def test_run_is_saved_if_the_ranking_does_not_fit_in_memory(tmp_path, monkeypatch):
    def refuse_memory(*_, **__):
        raise InputError("not enough memory")

    x, _, noisy = make_noisy_rows()
    result = run_ridge(strong=x, weak_label=noisy)
    monkeypatch.setattr(label_errors._LeaveOneOutDiscriminant, "__init__", refuse_memory)
    with pytest.warns(UserWarning, match="not ranked: not enough memory"):
        result.save(tmp_path)
    assert (tmp_path / "student.safetensors").exists() and not (tmp_path / "review.csv").exists()


def test_run_without_a_feature_matrix_has_no_review(tmp_path):
    x, _, noisy = make_noisy_rows()
    result = run_ridge(strong=x.reshape(400, 3, 4), weak_label=noisy)
    assert not (result.save(tmp_path) / "review.csv").exists()
    with pytest.raises(InputError, match=r"shape \[rows, d\]"):
        result.review()
