"""`forecast_accuracy` against scikit-learn's ridge, fitted on random subsets."""

import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.linear_model import Ridge
from sklearn.metrics.pairwise import rbf_kernel

from w2s_torch.theory import forecast_accuracy
from w2s_torch.utils.errors import InputError

POOL_SIZE = 500


@pytest.fixture(scope="module")
def digits():
    """Return features, true labels, and pseudolabels from a probe of every fourth pixel."""
    x, y = load_digits(return_X_y=True)
    rows = np.random.default_rng(0).permutation(len(y))[:1100]
    x, y = x[rows] / 16, y[rows]
    teacher = Ridge().fit(x[-200:, 1::4], np.eye(10)[y[-200:]])
    return x[:900], y[:900], teacher.predict(x[:POOL_SIZE, 1::4]).argmax(1)


def measure_accuracy(x, targets, test_labels, m, alpha, trial_count, decode):
    generator, accuracies = np.random.default_rng(0), []
    for _ in range(trial_count):
        rows = generator.choice(POOL_SIZE, m, replace=False)
        scores = Ridge(max(alpha, 1e-9)).fit(x[rows], targets[rows]).predict(x[POOL_SIZE:])
        accuracies.append(np.mean(decode(scores) == test_labels))
    return np.mean(accuracies)


@pytest.mark.parametrize("kind", ["multiclass", "binary", "multilabel"])
def test_forecast_matches_mean_accuracy_over_subsets(digits, kind):
    x, y, pseudolabels = digits
    if kind == "multiclass":
        targets, decode = np.eye(10)[pseudolabels], lambda scores: scores.argmax(1)
    else:
        bits = 1 if kind == "binary" else np.array([1, 2, 4])
        y, pseudolabels = (np.bitwise_and.outer(each, bits) > 0 for each in (y, pseudolabels))
        targets, decode = 1.0 * pseudolabels, lambda scores: scores > 0.5
    pool, test, test_labels = x[:POOL_SIZE], x[POOL_SIZE:], y[POOL_SIZE:]
    table = forecast_accuracy(
        pool, pseudolabels, test, test_labels, sizes=[30, 150], penalties=[0, 0.1]
    )
    assert table["alpha"].tolist() == pytest.approx(table["penalty"] * pool.var(0).sum())
    expected = [
        measure_accuracy(x, targets, test_labels, row.m, row.alpha, 80, decode)
        for row in table.itertuples()
    ]
    assert table["predicted"].tolist() == pytest.approx(expected, abs=0.02)


def test_forecast_for_whole_pool_equals_its_fit(digits):
    x, y, pseudolabels = digits
    names = np.array(list("abcdefghij"))
    arguments = x[:POOL_SIZE], names[pseudolabels], x[POOL_SIZE:], names[y[POOL_SIZE:]]
    for row in forecast_accuracy(*arguments, sizes=[POOL_SIZE], penalties=[0, 1]).itertuples():
        expected = measure_accuracy(
            x, np.eye(10)[pseudolabels], y[POOL_SIZE:], row.m, row.alpha, 1, lambda s: s.argmax(1)
        )
        assert row.predicted == pytest.approx(expected)


def test_full_rank_kernel_matches_its_features_and_subset_fits(digits):
    x, y, pseudolabels = digits
    kernel = rbf_kernel(x, gamma=0.05)
    features = np.linalg.cholesky(kernel)
    grid = {"sizes": [50], "penalties": [0, 1]}
    pool, test, test_labels = slice(POOL_SIZE), slice(POOL_SIZE, None), y[POOL_SIZE:]
    table = forecast_accuracy(
        kernel[pool, pool], pseudolabels, kernel[test, pool], test_labels, kernel=True, **grid
    )
    primal = forecast_accuracy(features[pool], pseudolabels, features[test], test_labels, **grid)
    assert table["predicted"].tolist() == pytest.approx(primal["predicted"].tolist(), abs=0.005)
    targets = np.eye(10)[pseudolabels]
    expected = [
        measure_accuracy(features, targets, test_labels, 50, alpha, 60, lambda s: s.argmax(1))
        for alpha in table["alpha"]
    ]
    assert table["predicted"].tolist() == pytest.approx(expected, abs=0.03)


def test_interpolation_threshold_gives_chance_accuracy_and_extreme_sizes_are_finite():
    x = np.random.default_rng(0).normal(size=(900, 40))
    y = x[:, 0] + x[:, 1] > 0
    table = forecast_accuracy(x[:600], y[:600], x[600:], y[600:], sizes=[2, 42, 600], penalties=[0])
    assert table["predicted"].tolist() == pytest.approx([0.52, 0.5, 0.92], abs=0.06)


X = np.random.default_rng(0).normal(size=(6, 3))
LABELS = np.array([0, 1, 0, 1, 0, 1])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sizes": [7]}, "sizes has 7"),
        ({"sizes": 3}, "sizes"),
        ({"penalties": [-1]}, "penalties"),
        ({"penalties": [None]}, "penalties"),
        ({"pseudolabels": LABELS[:5]}, "pseudolabels has 5 rows"),
        ({"test": X[:, :2]}, "test has 2 columns"),
        ({"test": X * np.nan}, "NaN"),
        ({"test_labels": LABELS - 1}, "test_labels has -1"),
        ({"test_labels": LABELS[:5]}, "test_labels has shape"),
        ({"pool": np.ones((6, 3))}, "rows of pool are equal"),
        ({"kernel": True}, "not square"),
        ({"kernel": True, "pool": np.triu(X @ X.T)}, "not symmetric"),
        ({"kernel": True, "pool": -X @ X.T}, "negative eigenvalue"),
    ],
)
def test_invalid_arguments_raise_input_error(changes, message):
    arguments = {"pool": X, "pseudolabels": LABELS, "test": X, "test_labels": LABELS}
    with pytest.raises(InputError, match=message):
        forecast_accuracy(**arguments | {"sizes": [3], "penalties": [1]} | changes)
