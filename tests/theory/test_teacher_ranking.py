"""`rank_teachers` against students that scikit-learn fits."""

import numpy as np
import pytest
from scipy.stats import spearmanr
from sklearn.datasets import load_digits
from sklearn.linear_model import RidgeClassifier, RidgeCV

from w2s_torch.theory import rank_teachers
from w2s_torch.utils.errors import InputError


@pytest.fixture(scope="module")
def candidates():
    x, y = load_digits(return_X_y=True)
    generator = np.random.default_rng(0)
    rows = generator.permutation(len(y))
    x, y = x[rows] / 16, y[rows]
    pseudolabels = {"constant": np.full(500, 3)}
    for count in (4, 6, 9, 13, 19, 27, 40):
        view = x[:, generator.choice(64, count, replace=False)]
        pseudolabels[count] = RidgeClassifier().fit(view[-200:], y[-200:]).predict(view[:500])
    return x[:500], pseudolabels, x[500:1500], y[500:1500]


def test_scores_correlate_with_student_accuracy(candidates):
    pool, pseudolabels, test, test_labels = candidates
    ranking = rank_teachers(pool, pseudolabels)
    accuracies = [
        RidgeClassifier().fit(pool, pseudolabels[name]).score(test, test_labels)
        for name in ranking["teacher"][:-1]
    ]
    assert ranking["teacher"].iloc[-1] == "constant"
    assert spearmanr(ranking["score"][:-1], accuracies)[0] > 0.9


def test_scores_match_scikit_learn_leave_one_out_for_features_and_kernel(candidates):
    pool, pseudolabels = candidates[0], {key: candidates[1][key] for key in (9, 19, 40)}
    alphas, scores = np.logspace(-3, 2, 11) * pool.var(0).sum(), {}
    for name, labels in pseudolabels.items():
        ridge = RidgeCV(alphas, scoring="neg_mean_squared_error", store_cv_results=True)
        ridge.fit(pool, np.eye(10)[labels])
        scores[name] = ridge.cv_results_[:, :, np.argmin(abs(alphas - ridge.alpha_))]
    expected = {}
    for name, own in scores.items():
        others = sum(each - each.mean(0) for key, each in scores.items() if key != name)
        expected[name] = np.mean(own.argmax(1) == others.argmax(1))
    for ranking in (
        rank_teachers(pool, pseudolabels),
        rank_teachers(pool @ pool.T, pseudolabels, kernel=True),
    ):
        assert dict(ranking.values) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("pseudolabels", "message"),
    [
        ([[0, 1, 1]] * 3, "mapping"),
        ({"a": [0, 1, 1], "b": [1, 1, 0]}, "at least 3"),
        ({"a": [0, 1, 1], "b": [1, 1, 0], "c": [0, 1]}, r"\['c'\] has shape \[2\]"),
        ({"a": [0, 1, 1], "b": [1, 1, 0], "c": ["0", "1", "1"]}, "numbers or both strings"),
    ],
)
def test_invalid_pseudolabels_raise_input_error(pseudolabels, message):
    with pytest.raises(InputError, match=message):
        rank_teachers(np.eye(3), pseudolabels)
