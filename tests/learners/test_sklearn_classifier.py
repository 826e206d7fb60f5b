import json

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.multiclass import OneVsRestClassifier
from sklearn.naive_bayes import GaussianNB, MultinomialNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

from w2s_torch import InputError, LinearProbe, W2SData, fit_teacher, load_student, weak_to_strong
from w2s_torch.learners.sklearn_classifier import SklearnClassifier
from w2s_torch.solvers import Ridge
from w2s_torch.sweeps.fit_cache import FitCache

X = np.random.default_rng(0).normal(size=(200, 5))
LABELS = np.array(["a", "b", "c"])[X[:, :3].argmax(1)]
ARMS = ["weak", "student"]


@pytest.mark.parametrize(
    ("estimator", "y"),
    [
        (LinearSVC(class_weight={"a": 5}), LABELS),
        (KNeighborsClassifier(4), LABELS),  # its probabilities tie
        (FixedThresholdClassifier(GaussianNB(), threshold=0.9), X[:, 0] + X[:, 4] > 0),
        (RandomForestClassifier(4, random_state=1), (X[:, :3] > 0).astype(int)),
        (OneVsRestClassifier(GaussianNB()), (X[:, :3] > 0).astype(int)),
    ],
)
def test_labels_equal_those_of_the_classifier(estimator, y):
    expected = clone(estimator).fit(X[:60, :4], y[:60]).predict(X[:, :4])
    actual = SklearnClassifier(estimator).fit(X[:60, :4], y[:60]).predict(X[:, :4])
    assert actual.tolist() == expected.tolist()


def test_class_without_training_rows_has_probability_zero():
    rows = LABELS != "b"
    learner = SklearnClassifier(GaussianNB()).fit(X[rows], LABELS[rows], classes=["a", "b", "c"])
    expected = np.insert(GaussianNB().fit(X[rows], LABELS[rows]).predict_proba(X), 1, 0, axis=1)
    np.testing.assert_allclose(learner.probabilities(X), expected, atol=1e-6)


def test_auto_refits_the_classifier_and_no_file_holds_it(tmp_path, monkeypatch):
    row_counts, fit = [], RandomForestClassifier.fit
    monkeypatch.setattr(
        RandomForestClassifier,
        "fit",
        lambda self, x, y: row_counts.append(len(x)) or fit(self, x, y),
    )
    data = W2SData.from_arrays(weak=X[:, :2], strong=X, label=LABELS, n=50)
    result = weak_to_strong(data, RandomForestClassifier(3), arms=ARMS)
    assert row_counts == [50] + [40] * 5
    forest = RandomForestClassifier(3, random_state=0)
    forest.fit(X[data.clean.index, :2], LABELS[data.clean.index])
    expected = forest.score(X[data.test.index, :2], LABELS[data.test.index])
    assert result.accuracy["weak"] == pytest.approx(expected)
    result.save(tmp_path)
    stored = json.loads((tmp_path / "result.json").read_text())["arms"]["weak"]["learner"]
    assert stored["settings"] == {"estimator": "RandomForestClassifier(n_estimators=3)"}
    assert load_student(tmp_path).predict(X).tolist() == result.student.predict(X).tolist()
    assert not any(b"sklearn.ensemble" in path.read_bytes() for path in tmp_path.glob("*.*"))
    with pytest.raises(InputError, match="requires pickle"):
        result.teacher.save(tmp_path / "teacher.safetensors")


def test_run_with_a_fit_cache_can_be_repeated(tmp_path):
    data = W2SData.from_arrays(weak=X[:, :2], strong=X, label=LABELS, n=50)
    models = {"weak": [], "strong": []}
    cache = FitCache(tmp_path / "shared", tmp_path / "private", "code", models, "job")
    first, second = (
        weak_to_strong(data, GaussianNB(), LinearProbe(Ridge()), arms=ARMS, fit_cache=cache)
        for _ in range(2)
    )
    assert first.accuracy == second.accuracy


def test_pipeline_receives_texts():
    texts = [f"word_{label} row" for label in LABELS]
    data = W2SData.from_arrays(weak=texts, strong=X, label=LABELS, n=30)
    pipeline = make_pipeline(CountVectorizer(), MultinomialNB())
    assert weak_to_strong(data, pipeline, LinearProbe(Ridge()), arms=ARMS).accuracy["weak"] == 1


@pytest.mark.parametrize("is_text", [False, True])
def test_auto_uses_the_clean_rows_with_a_classifier_as_teacher(is_text):
    weak = [f"word_{label} row" for label in LABELS] if is_text else X[:, :2]
    teacher = make_pipeline(CountVectorizer(), MultinomialNB()) if is_text else GaussianNB()
    data = W2SData.from_arrays(weak=weak, strong=X, label=LABELS, n=30)
    report = weak_to_strong(data, teacher, arms=ARMS).summary.method
    assert (report["used"], report["true_labels"]) == ("select", 30)


def test_invalid_estimators_and_targets_are_refused():
    data = W2SData.from_arrays(weak=X, strong=X, label=LABELS, n=30)
    with pytest.raises(InputError, match="not a scikit-learn classifier"):
        fit_teacher(data, LinearRegression())
    with pytest.raises(InputError, match="cannot be fitted on 30 rows"):
        fit_teacher(data, MultinomialNB())
    with pytest.raises(InputError, match="takes hard labels"):
        SklearnClassifier(LogisticRegression()).fit(X, np.linspace(0, 1, 200))
