import logging
import os
import pickle
import random
import signal
import warnings
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
import sklearn
import threadpoolctl
import torch
from scipy import sparse
from sklearn.base import clone
from sklearn.model_selection import KFold, cross_val_score
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from w2s_torch import Auto, InputError, W2SData, load_student, weak_to_strong
from w2s_torch.estimators import WeakToStrongClassifier

GENERATOR = np.random.default_rng(0)
TRUTH = GENERATOR.integers(2, size=240)
X = GENERATOR.normal(size=(240, 5)) + 3 * np.eye(5)[TRUTH]
NOISY = np.where(GENERATOR.random(240) < 0.25, 1 - TRUTH, TRUTH)
Y = np.where(np.arange(240) % 8 == 0, TRUTH, -1)
NAMES = np.array(["ham", "spam"], dtype=object)


@pytest.fixture(scope="module")
def fitted():
    return WeakToStrongClassifier().fit(X, Y, weak_label=NOISY)


def test_passes_check_estimator():
    results = check_estimator(WeakToStrongClassifier(), on_skip=None)
    not_passed = {result["check_name"] for result in results if result["status"] != "passed"}
    assert len(results) > 50 and not_passed <= {"check_array_api_input"}


def test_equals_auto_with_use_clean_train(fitted):
    data = W2SData.from_arrays(strong=X, label=Y, weak_label=NOISY, unlabeled=-1, n=30, n_test=0)
    student = weak_to_strong(data, strong=Auto("train"), arms=["weak", "student"]).student
    np.testing.assert_allclose(fitted.predict_proba(X), student.probabilities(X), atol=1e-6)
    assert fitted.score(X, TRUTH) > 0.95


@pytest.mark.parametrize(
    "teacher",
    [
        {"weak_label": np.where(np.arange(240) % 3, NOISY, -1)},
        {"weak_probs": 0.1 + 0.8 * np.eye(2)[NOISY]},
        {"weak_votes": np.stack([NOISY, np.where(X[:, 1] > 2, 1, -1), X[:, 0] < 1], 1)},
    ],
    ids=lambda teacher: next(iter(teacher)),
)
def test_fits_without_true_labels(teacher):
    classifier = WeakToStrongClassifier().fit(sparse.csr_array(X), **teacher)
    assert classifier.classes_.tolist() == [0, 1] and classifier.score(X, TRUTH) > 0.93


def test_weak_is_fitted_on_weak_features_and_is_not_modified():
    classifier = WeakToStrongClassifier(GaussianNB(), use_clean="none")
    assert classifier.fit(X, Y, weak_features=X[:, :1]).score(X, TRUTH) > 0.93
    assert classifier.fit(X, Y, weak_features=X[:, 3:]).score(X, TRUTH) < 0.9  # noise columns
    assert not hasattr(classifier.weak, "classes_")


@pytest.mark.parametrize("marker", [None, np.nan, -1])
def test_dataframe_and_string_labels(marker, tmp_path):
    frame = pd.DataFrame(X, columns=list("abcde"), index=np.arange(240)[::-1])
    y = pd.Series(np.where(Y < 0, marker, NAMES[TRUTH]), dtype=object)
    classifier = WeakToStrongClassifier(use_clean="none").fit(frame, y, weak_label=NAMES[NOISY])
    predicted = classifier.predict(frame)
    assert classifier.score(frame, y) == (predicted == NAMES[TRUTH])[Y >= 0].mean() > 0.9
    with pytest.raises(ValueError, match="feature names"):
        classifier.predict(frame[list("edcba")])
    classifier.student_.save(tmp_path / "student.safetensors")
    assert (load_student(tmp_path).predict(frame[list("edcba")]) == predicted).all()


@pytest.mark.parametrize("uses_routing", [False, True])
def test_cross_val_score_splits_weak_labels_and_scores_labeled_rows(uses_routing):
    pipeline = make_pipeline(StandardScaler(), WeakToStrongClassifier(use_clean="none"))
    key = "weak_label" if uses_routing else "weaktostrongclassifier__weak_label"
    with sklearn.config_context(enable_metadata_routing=uses_routing):
        scores = cross_val_score(pipeline, X, Y, params={key: NOISY}, cv=KFold(2))
        expected = []
        for training, test in KFold(2).split(X):
            model = clone(pipeline).fit(X[training], Y[training], **{key: NOISY[training]})
            expected.append((model.predict(X[test]) == Y[test])[Y[test] >= 0].mean())
    assert scores.tolist() == expected and min(expected) > 0.8


def test_weak_labels_are_used_if_every_row_is_labeled():
    classifier = WeakToStrongClassifier(use_clean="none")
    coefficients = classifier.fit(X, TRUTH, weak_label=pd.Series(NOISY)).coef_
    np.testing.assert_allclose(coefficients, clone(classifier).fit(X, weak_label=NOISY).coef_)


@pytest.mark.parametrize(("classes", "dtype"), [([-1, 1], "Int64"), ([False, True], "boolean")])
def test_nullable_labels_keep_their_classes(classes, dtype):
    values = np.array(classes)
    y = pd.Series(values[TRUTH], dtype=dtype).mask(Y < 0)
    classifier = WeakToStrongClassifier(use_clean="none", classes=classes)
    predicted = classifier.fit(X, y, weak_label=values[NOISY]).predict(X)
    assert predicted.dtype == values.dtype
    assert classifier.score(X, y) == (predicted == values[TRUTH])[Y >= 0].mean() > 0.9


def test_pickle_and_joblib_keep_predictions(fitted, tmp_path):
    joblib.dump(fitted, tmp_path / "model.joblib")
    for restored in pickle.loads(pickle.dumps(fitted)), joblib.load(tmp_path / "model.joblib"):
        np.testing.assert_array_equal(restored.predict_proba(X), fitted.predict_proba(X))


def get_process_settings():
    loggers = [logging.root, *map(logging.getLogger, list(logging.root.manager.loggerDict))]
    return {
        "torch threads": (torch.get_num_threads(), torch.get_num_interop_threads()),
        "BLAS threads": [pool["num_threads"] for pool in threadpoolctl.threadpool_info()],
        "random states": pickle.dumps((random.getstate(), np.random.get_state())),
        "torch random state": torch.get_rng_state().tolist(),
        "torch modes": (
            torch.is_grad_enabled(),
            torch.get_default_dtype(),
            torch.get_float32_matmul_precision(),
            torch.are_deterministic_algorithms_enabled(),
            torch.backends.cudnn.deterministic,
            torch.backends.cudnn.benchmark,
        ),
        "warnings": list(warnings.filters),
        "logging": {item.name: (item.level, list(item.handlers)) for item in loggers},
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "environment": dict(os.environ),
        "files": list(Path().iterdir()),
    }


@pytest.mark.parametrize("thread_count", [1, 2])
def test_fit_changes_no_process_wide_setting(fitted, thread_count, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    expected = get_process_settings()
    with warnings.catch_warnings():  # scikit-learn's own filters race between threads
        models = joblib.Parallel(thread_count, backend="threading")(
            joblib.delayed(WeakToStrongClassifier().fit)(X, Y, weak_label=NOISY)
            for _ in range(thread_count)
        )
        assert thread_count > 1 or warnings.filters == expected["warnings"]
    assert get_process_settings() == expected
    assert capfd.readouterr() == ("", "")
    for model in models:
        np.testing.assert_allclose(model.coef_, fitted.coef_, rtol=1e-5)


@pytest.mark.parametrize(
    ("parameters", "y", "teacher", "message"),
    [
        ({"use_clean": "all"}, Y, {"weak_label": NOISY}, "use_clean=all"),
        ({"weak": GaussianNB()}, Y, {"weak_label": NOISY}, "weak= would be ignored"),
        ({}, Y, {"weak_label": NOISY, "weak_features": X}, "not both"),
        ({}, Y, {"weak_label": NOISY[1:]}, "inconsistent numbers"),
        ({}, np.full(240, -1), {}, "label|class"),
        ({}, np.array(["a ", "b"])[TRUTH], {}, "whitespace"),
    ],
)
def test_invalid_arguments_are_refused(parameters, y, teacher, message):
    with pytest.raises(ValueError, match=message):
        WeakToStrongClassifier(**parameters).fit(X, y, **teacher)


def test_score_refuses_rows_without_labels(fitted):
    with pytest.raises(InputError, match="None of the 7 rows"):
        fitted.score(X[1:8], Y[1:8])
