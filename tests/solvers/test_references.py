"""Every solver against scikit-learn or a dense float64 computation."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax, logsumexp, softmax
from sklearn.linear_model import LogisticRegression, RidgeClassifier, RidgeClassifierCV
from sklearn.linear_model import Ridge as RidgeRegressor

from w2s_torch import InputError, LinearProbe
from w2s_torch.solvers import (
    Averaging,
    GradientDescent,
    Logistic,
    MinNorm,
    Ridge,
    Squared,
    features,
)

SHAPES = pytest.mark.parametrize("n, d", [(150, 12), (30, 70)], ids=["tall", "wide"])
GRID = np.logspace(-2, 4, 9)


def make_problem(n, d, k, seed=0, dtype=np.float64):
    generator = np.random.default_rng(seed)
    x = generator.normal(size=(n, d)) * generator.uniform(0.3, 2, d) + 0.5
    y = (x[:, :k] + generator.normal(size=(n, k))).argmax(1)
    y[:k] = np.arange(k)
    return x.astype(dtype), y, generator.uniform(0.2, 2, n)


def assert_matches_reference(probe, reference, atol):
    np.testing.assert_allclose(probe.weight, np.atleast_2d(reference.coef_), atol=atol)
    np.testing.assert_allclose(
        probe.bias, np.ravel(reference.intercept_) + np.zeros(len(probe.bias)), atol=atol
    )


def compute_objective(x, y, weight, bias):
    scores = x.astype(float) @ np.asarray(weight, float).T + np.asarray(bias)
    return (logsumexp(scores, 1) - scores[np.arange(len(y)), y]).sum() + (
        np.asarray(weight, float) ** 2
    ).sum() / 2


@SHAPES
@pytest.mark.parametrize("k", [2, 4])
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_ridge_and_logistic_equal_scikit_learn(n, d, k, bias, dtype):
    x, y, weights = make_problem(n, d, k, dtype=dtype)
    pairs = [
        (Ridge(3.0), RidgeClassifier(3.0), 1e-5 if dtype == np.float32 else 1e-10),
        (Ridge(GRID), RidgeClassifierCV(GRID), 1e-6),
        (Logistic(0.5), LogisticRegression(alpha=2, solver="newton-cg", tol=1e-10), 2e-5),
    ]
    for solver, reference, atol in pairs:
        reference.set_params(fit_intercept=bias).fit(x.astype(float), y, weights)
        assert_matches_reference(LinearProbe(solver, bias).fit(x, y, weights), reference, atol)


@SHAPES
def test_leave_one_out_equals_refitting_without_each_row(n, d):
    x, y, weights = make_problem(n, d, 3)
    x[5, -1], x[:5, -1], x[6:, -1] = 40, 0, 0  # a row whose leverage is nearly 1
    signs = 2 * np.eye(3)[y] - 1
    report = LinearProbe(Ridge([1e-3, 10])).fit(x, y, weights).report
    for alpha, error in zip(report["alphas"], report["left_out_errors"], strict=True):
        errors = []
        for row in range(n):
            is_train = np.arange(n) != row
            fit = RidgeRegressor(alpha).fit(x[is_train], signs[is_train], weights[is_train])
            errors.append(((fit.predict(x[[row]]) - signs[row]) ** 2).sum())
        assert error == pytest.approx(np.average(errors, weights=weights), rel=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_logistic_converges_on_large_nearly_separable_problem(dtype):
    x, _, _ = make_problem(3000, 60, 8, dtype=dtype)
    x = x * 6
    y = x[:, :8].argmax(1)
    reference = LogisticRegression(solver="newton-cholesky", tol=1e-10).fit(x.astype(float), y)
    probe = LinearProbe(Logistic(1.0)).fit(x, y)
    min_objective = compute_objective(x, y, reference.coef_, reference.intercept_)
    assert compute_objective(x, y, probe.weight, probe.bias) <= min_objective * (1 + 2e-6)


def test_soft_targets_equal_rows_repeated_with_weights():
    x, _, _ = make_problem(80, 6, 3)
    soft = softmax(x[:, :3], 1)
    reference = LogisticRegression(solver="newton-cg", tol=1e-10)
    reference.fit(np.repeat(x, 3, 0), np.tile([0, 1, 2], 80), soft.ravel())
    assert_matches_reference(LinearProbe(Logistic(1.0)).fit(x, soft), reference, 2e-5)


def test_multilabel_equals_one_fit_for_each_label():
    x, _, _ = make_problem(90, 6, 3)
    y = (x[:, :3] + x[:, 3:] > 1).astype(int)
    probe = LinearProbe(Logistic(1.0)).fit(x, y)
    for label in range(3):
        reference = LogisticRegression(solver="newton-cg", tol=1e-10).fit(x, y[:, label])
        np.testing.assert_allclose(probe.weight[label], reference.coef_[0], atol=2e-5)


def test_penalty_path_matches_independent_cross_validation():
    from w2s_torch.data.task import parse_targets
    from w2s_torch.solvers.cross_validation import make_stratified_folds

    x, y, _ = make_problem(120, 30, 3)
    grid, losses, accuracies = [1e-3, 1e-1, 10.0], [], []
    for c in grid:
        loss = correct_count = 0
        for is_validation in (
            fold.numpy() for fold in make_stratified_folds(parse_targets(y)[1], 5)
        ):
            fit = LogisticRegression(alpha=1 / c, solver="newton-cg", tol=1e-8).fit(
                x[~is_validation], y[~is_validation]
            )
            log_probabilities = fit.predict_log_proba(x[is_validation])[
                np.arange(is_validation.sum()), y[is_validation]
            ]
            loss -= log_probabilities.clip(min=-16).sum()
            correct_count += (fit.predict(x[is_validation]) == y[is_validation]).sum()
        losses.append(loss / len(y))
        accuracies.append(correct_count / len(y))
    report = LinearProbe(Logistic(grid)).fit(x, y).report
    np.testing.assert_allclose(report["held_out_losses"], losses, rtol=1e-2)
    assert report["C"] == pytest.approx(grid[np.argmin(losses)])
    assert report["held_out_accuracy"] == pytest.approx(accuracies[np.argmin(losses)], abs=0.01)


@pytest.mark.parametrize(("noise_column_count", "scale"), [(3, 300.0), (20, 100.0), (3, 30_000.0)])
@pytest.mark.parametrize("class_count", [2, 10])
@pytest.mark.parametrize("solver", [Logistic(), Ridge()], ids=["logistic", "ridge"])
def test_default_penalty_grid_is_robust_to_high_variance_noise_columns(
    noise_column_count, scale, class_count, solver
):
    generator = np.random.default_rng(0)
    y = generator.integers(class_count, size=2400)
    x = (
        generator.standard_normal((2400, 64))
        + 0.4 * generator.standard_normal((class_count, 64))[y]
    )
    x = np.c_[scale * generator.standard_normal((2400, noise_column_count)), x].astype("f")
    standardized = x / x.std(0)
    reference = (
        LogisticRegression(alpha=10)
        .fit(standardized[:400], y[:400])
        .score(standardized[400:], y[400:])
    )
    predicted = LinearProbe(solver).fit(x[:400], y[:400]).predict(x[400:])
    assert (np.asarray(predicted) == y[400:]).mean() > reference - 0.1


@pytest.mark.parametrize("class_count", [2, 10])
def test_logistic_penalty_selection_is_robust_to_outlier_rows(class_count):
    generator = np.random.default_rng(0)
    y = generator.integers(class_count, size=2400)
    x = (
        generator.standard_normal((2400, 32))
        + 0.3 * generator.standard_normal((class_count, 32))[y]
    )
    reference = LogisticRegression(alpha=10).fit(x[:400], y[:400]).score(x[400:], y[400:])
    x[:12] *= 300
    predicted = LinearProbe(Logistic()).fit(x[:400], y[:400]).predict(x[400:])
    assert (np.asarray(predicted) == y[400:]).mean() > reference - 0.1


def make_heavy_tailed_problem(kind, n, d, k):
    generator = np.random.default_rng(n + k)
    y = generator.permutation(n) % k
    x = generator.standard_normal((n, d)) + 0.4 * generator.standard_normal((k, d))[y]
    if kind == "rows":
        x[:: n // 5] *= 300
    if kind == "cells":
        x += generator.standard_cauchy(x.shape)
    if kind == "separable":
        x = (x + 4 * generator.standard_normal((k, d))[y]) * 10 ** generator.uniform(-2, 3, d)
    weights = np.exp(4 * generator.standard_normal(n)) if kind == "weights" else np.ones(n)
    return x.astype("f"), y, weights


@pytest.mark.filterwarnings("ignore:::sklearn")
@pytest.mark.parametrize("kind", ["rows", "cells", "separable", "weights"])
@pytest.mark.parametrize("shape", [(300, 32, 2), (300, 32, 10), (4000, 100, 3)], ids=str)
def test_logistic_reaches_the_minimum_on_heavy_tails(kind, shape):
    x, y, weights = make_heavy_tailed_problem(kind, *shape)

    def compute_objective(weight, bias):
        scores = x.astype(float) @ weight.T + bias
        scores = np.c_[0 * scores, scores] if shape[2] == 2 else scores
        return -weights @ log_softmax(scores, 1)[np.arange(len(y)), y] + (weight**2).sum() / 2

    reference = LogisticRegression(solver="newton-cholesky", tol=1e-10).fit(
        x.astype(float), y, weights
    )
    fitted = LinearProbe(Logistic(1.0)).fit(x, y, weights).fitted
    actual = compute_objective(fitted["weight"].numpy(), fitted["bias"].numpy())
    assert actual < 1.0001 * compute_objective(reference.coef_, reference.intercept_)


def test_dual_float32_ridge_is_accurate_with_high_variance_columns():
    x, y, _ = make_heavy_tailed_problem("plain", 30, 32, 5)
    x[:, :2] *= 300
    reference = RidgeClassifier(solver="svd").fit(x.astype(float), y).decision_function(x)
    np.testing.assert_allclose(LinearProbe(Ridge(1.0)).fit(x, y)(x), reference, atol=1e-3)


def test_failed_line_search_raises_input_error(monkeypatch):
    monkeypatch.setattr("w2s_torch.solvers.lbfgs._MAX_LINE_SEARCH_STEPS", 0)
    with pytest.raises(InputError, match="far from its minimum"):
        LinearProbe(Logistic(1.0)).fit(*make_problem(120, 30, 3)[:2])


def iter_degenerate_designs():
    generator = np.random.default_rng(1)
    wide, tall = generator.normal(size=(8, 20)), generator.normal(size=(40, 6))
    rotation = np.linalg.qr(generator.normal(size=(6, 6)))[0]
    yield "equal duplicates", np.r_[wide, wide[:2]], np.r_[np.arange(8) % 2, 0, 1]
    yield "conflicting duplicates", np.r_[wide, wide[:2]], np.r_[np.arange(8) % 2, 1, 0]
    yield "rank two", np.arange(1.0, 10).reshape(3, 3), np.array([0, 1, 1])
    yield "constant column", np.c_[tall, np.full(40, 3.0), np.zeros(40)], np.arange(40) % 2
    yield "square", generator.normal(size=(50, 50)), np.arange(50) % 2
    yield "condition 1e9", tall * np.logspace(0, -4.5, 6) @ rotation, np.arange(40) % 2


@pytest.mark.parametrize(
    "name, x, y", list(iter_degenerate_designs()), ids=lambda v: v if isinstance(v, str) else ""
)
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_min_norm_equals_the_pseudo_inverse(name, x, y, bias, dtype):
    x = x.astype(dtype)
    x_float64, signs = x.astype(float), 2.0 * y - 1
    expected = np.linalg.pinv(x_float64 - bias * x_float64.mean(0), 1e-12) @ (
        signs - bias * signs.mean()
    )
    weight = LinearProbe(MinNorm(), bias).fit(x, y).weight[0].numpy()
    assert np.linalg.norm(weight - expected) <= 2e-6 * np.linalg.norm(expected)


def test_float32_ridge_is_accurate_with_ill_conditioned_gram():
    _, x, y = list(iter_degenerate_designs())[-1]
    x = x.astype(np.float32)
    for alpha in (1e-8, 1e-5, 1e-3):
        expected = RidgeClassifier(alpha, solver="svd").fit(x.astype(float), y).coef_.ravel()
        weight = LinearProbe(Ridge(alpha)).fit(x, y).weight[0].numpy()
        assert np.linalg.norm(weight - expected) <= 1e-3 * np.linalg.norm(expected)


@given(
    st.integers(2, 12),
    st.integers(1, 12),
    st.integers(1, 12),
    st.integers(0, 99),
    st.sampled_from([0.0, 0.7]),
)
def test_solve_stack_matches_pseudoinverse_for_any_shape_and_rank(n, d, rank, seed, alpha):
    generator = np.random.default_rng(seed)
    x = generator.normal(size=(3, n, rank)) @ generator.normal(size=(3, rank, d))
    x[0] = generator.normal(size=(n, d))
    y = generator.normal(size=(3, n, 2))
    padded = np.concatenate([x, np.tile(alpha**0.5 * np.eye(d), (3, 1, 1))], 1)
    expected = np.linalg.pinv(padded, 1e-10)[..., :n] @ y
    solver = Ridge(alpha) if alpha else MinNorm()
    weights = solver.solve_stack(torch.tensor(x), torch.tensor(y))
    np.testing.assert_allclose(weights, expected, atol=1e-5 * abs(expected).max())


def test_gradient_descent_starts_at_averaging_and_ends_at_min_norm():
    x, y, _ = make_problem(15, 60, 2)
    average = LinearProbe(Averaging(), bias=False).fit(x, y).weight
    np.testing.assert_allclose(average[0], x.T @ (2 * y - 1) / 15)
    settings = {"loss": Squared(), "batch_size": None, "schedule": "constant"}
    first = LinearProbe(GradientDescent(lr=0.01, epochs=1, **settings), bias=False).fit(x, y)
    np.testing.assert_allclose(first.weight, 0.01 * average)
    last = LinearProbe(GradientDescent(epochs=400, **settings), bias=False).fit(x, y)
    np.testing.assert_allclose(last.weight[0], np.linalg.pinv(x) @ (2 * y - 1), atol=1e-7)


def test_adam_with_a_cosine_schedule_equals_a_plain_torch_loop():
    x, y, _ = make_problem(40, 5, 3)
    layer = torch.nn.Linear(5, 3).double()
    for parameter in layer.parameters():
        torch.nn.init.zeros_(parameter)
    optimizer = torch.optim.Adam(layer.parameters(), 0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12)
    for _ in range(12):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(layer(torch.tensor(x)), torch.tensor(y)).backward()
        optimizer.step()
        schedule.step()
    solver = GradientDescent(optimizer="adam", lr=0.05, epochs=12, batch_size=None, centre=False)
    np.testing.assert_allclose(
        LinearProbe(solver).fit(x, y).weight, layer.weight.detach(), atol=1e-7
    )


def test_early_stopping_restores_best_epoch_on_random_labels():
    x, _, _ = make_problem(200, 300, 2)
    y = np.random.default_rng(3).integers(2, size=200)
    probe = LinearProbe(GradientDescent(epochs=100, holdout=0.3, patience=4)).fit(x, y)
    assert probe.report["epochs"] == probe.report["best_epoch"] + 4 < 20
    overfitted = LinearProbe(GradientDescent(epochs=100)).fit(x, y)
    assert probe.weight.norm() < overfitted.weight.norm() / 3


def test_divergence_error_reports_learning_rate():
    x, y, _ = make_problem(100, 5, 2)
    with pytest.raises(InputError, match="diverged at lr=50"):
        LinearProbe(GradientDescent(Squared(), lr=50.0, epochs=200)).fit(x, y)


@pytest.mark.parametrize(
    "solver", [MinNorm(), Averaging(), Ridge(), Ridge(1.0), Logistic(1.0)], ids=str
)
@pytest.mark.parametrize("batch_size", [7, 50, 99])  # of 101 rows, so the last has 3, 1 or 2
def test_streamed_fits_do_not_depend_on_the_batch_size(solver, batch_size, monkeypatch):
    x, y, weights = make_problem(101, 4, 3)
    expected = LinearProbe(solver).fit(x, y, weights)
    monkeypatch.setattr(features, "_BATCH_VALUES", 4 * batch_size)
    monkeypatch.setattr("w2s_torch.utils.memory._MAX_CACHE_FRACTION", 0)
    streamed = LinearProbe(solver).fit(np.asfortranarray(x), y, weights)
    np.testing.assert_allclose(streamed.weight, expected.weight, atol=1e-7)


@SHAPES
@pytest.mark.parametrize(
    "solver",
    [MinNorm(), Averaging(), Ridge(), Logistic(), GradientDescent()],
    ids=lambda s: type(s).__name__,
)
def test_default_solvers_are_scale_and_translation_invariant(n, d, solver):
    x, y, _ = make_problem(n + 300, d, 3, dtype=np.float32)
    expected = LinearProbe(solver).fit(x[:n], y[:n]).predict(x[n:])
    for transformed in (x * 0.01, x * 100, x + 1000):
        assert (
            LinearProbe(solver).fit(transformed[:n], y[:n]).predict(transformed[n:]) == expected
        ).float().mean() > 0.99


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("solver", [MinNorm(), Ridge(), Ridge(1.0), Logistic(1.0)], ids=str)
def test_half_precision_does_not_overflow(dtype, solver):
    x, y, _ = make_problem(500, 8, 2)
    half = torch.tensor(x * 3000).to(dtype)
    expected = LinearProbe(solver).fit(half.double(), y)(half.double())
    np.testing.assert_allclose(LinearProbe(solver).fit(half, y)(half), expected, atol=1e-4)


@pytest.mark.parametrize(
    "make_solver",
    [
        lambda: Ridge(-1),
        lambda: Ridge([]),
        lambda: Logistic(0),
        lambda: Logistic("a"),
        lambda: GradientDescent(epochs=0),
    ],
)
def test_invalid_settings_raise_input_error(make_solver):
    with pytest.raises(InputError, match="must be"):
        make_solver()
