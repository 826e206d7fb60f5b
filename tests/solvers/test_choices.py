import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from scipy.special import log_softmax

from w2s_torch.data.choices import Choices
from w2s_torch.data.targets import Targets
from w2s_torch.data.task_type import PADDING_SCORE, TaskType
from w2s_torch.solvers import (
    Averaging,
    CrossEntropy,
    FeatureDesign,
    KernelDesign,
    Logistic,
    MinNorm,
    Ridge,
    Squared,
)
from w2s_torch.solvers.cross_validation import make_stratified_folds
from w2s_torch.solvers.weak_losses import Confidence, Entropy, Product, ReverseKL, Window


def make_problem(row_count, feature_count):
    """Questions of 2 to 4 choices that share a large prompt component, with soft labels."""
    generator = np.random.default_rng(0)
    counts = generator.integers(2, 5, row_count)
    x = [
        generator.normal(size=(count, feature_count)) + 5 * generator.normal(size=feature_count)
        for count in counts
    ]
    q = [generator.dirichlet(np.exp(features[:, 0] - features[:, 0].max())) for features in x]
    weights, choices = generator.uniform(0.5, 2, row_count), Choices(x)
    values = choices.layout.pad(torch.from_numpy(np.concatenate(q)), 0)
    targets = Targets(values, TaskType.CHOICE, weights=torch.from_numpy(weights))
    return x, q, weights, choices, targets.flatten_choices(choices.layout)


def solve(solver, choices, targets, uses_kernel=False):
    features = choices.flat[:]
    if not uses_kernel:
        solution = solver.solve(FeatureDesign(features), targets)
        return solution.weights[:, 0].numpy(), solution
    solution = solver.solve(KernelDesign(features @ features.T), targets)
    return (features.T @ solution.weights)[:, 0].numpy(), solution


def fit_ridge(x, q, weights, alpha):
    """Dense least squares, with an unpenalized intercept for each question."""
    scale = np.repeat(np.sqrt(weights), list(map(len, q)))
    intercepts = np.repeat(np.eye(len(x)), list(map(len, q)), axis=0)
    feature_count = x[0].shape[1]
    matrix = np.hstack([np.vstack(x), intercepts]) * scale[:, None]
    penalty = np.sqrt(alpha) * np.eye(feature_count, matrix.shape[1])
    y = np.r_[2 * np.concatenate(q) * scale, np.zeros(feature_count)]
    return np.linalg.lstsq(np.vstack([matrix, penalty]), y)[0][:feature_count]


FORMS = pytest.mark.parametrize(
    ("shape", "uses_kernel"), [((30, 5), False), ((8, 40), False), ((8, 40), True), ((30, 5), True)]
)


@FORMS
def test_logistic_equals_conditional_logit(shape, uses_kernel):
    x, q, weights, choices, targets = make_problem(*shape)

    def compute_objective(w):
        log_p = [log_softmax(features @ w) for features in x]
        rows = list(zip(weights, x, q, log_p, strict=True))
        value = -sum(weight * target @ row for weight, _, target, row in rows)
        gradient = sum(weight * (np.exp(row) - target) @ f for weight, f, target, row in rows)
        return 3 * value + w @ w / 2, 3 * gradient + w

    expected = minimize(compute_objective, np.zeros(shape[1]), jac=True, tol=1e-12).x
    actual, solution = solve(Logistic(C=3.0), choices, targets, uses_kernel)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert not solution.bias.any()


@FORMS
def test_ridge_selects_its_penalty_by_leaving_out_whole_questions(shape, uses_kernel):
    x, q, weights, choices, targets = make_problem(*shape)
    alphas, errors = [0.1, 10.0, 1000.0], np.zeros(3)
    for index, alpha in enumerate(alphas):
        for row in range(len(x)):
            others = (x[:row] + x[row + 1 :], q[:row] + q[row + 1 :], np.delete(weights, row))
            residual = x[row] @ fit_ridge(*others, alpha) - 2 * q[row]
            errors[index] += weights[row] * np.square(residual - residual.mean()).sum()
    actual, solution = solve(Ridge(alphas), choices, targets, uses_kernel)
    expected_errors = errors / float(targets.weights.sum())
    np.testing.assert_allclose(solution.report["left_out_errors"], expected_errors, rtol=1e-6)
    np.testing.assert_allclose(actual, fit_ridge(x, q, weights, alphas[errors.argmin()]), atol=1e-8)


@FORMS
def test_min_norm_is_the_limit_of_ridge(shape, uses_kernel):
    x, q, weights, choices, targets = make_problem(*shape)
    actual = solve(MinNorm(), choices, targets, uses_kernel)[0]
    np.testing.assert_allclose(actual, fit_ridge(x, q, weights, 1e-9), atol=1e-6)


def test_averaging_follows_the_centered_features():
    x, q, weights, choices, targets = make_problem(10, 4)
    expected = sum(w * p @ (f - f.mean(0)) for w, f, p in zip(weights, x, q, strict=True))
    actual = solve(Averaging(), choices, targets)[0]
    np.testing.assert_allclose(actual / np.linalg.norm(actual), expected / np.linalg.norm(expected))


def test_folds_keep_the_choices_of_a_question_together():
    *_, choices, targets = make_problem(20, 2)
    folds = torch.stack(make_stratified_folds(targets, 4)).int().argmax(0)
    assert folds.unique().tolist() == [0, 1, 2, 3]
    assert all(len(set(part)) == 1 for part in choices.split_values(folds.tolist()))


@pytest.mark.parametrize(
    "loss", [CrossEntropy(), Squared(), Confidence(), Product(), ReverseKL(), Entropy(), Window()]
)
def test_padding_and_a_shift_change_no_loss_or_gradient(loss):
    def evaluate(scores, values):
        scores = torch.tensor([scores], requires_grad=True)
        value = loss(scores, Targets(torch.tensor([values]), TaskType.CHOICE))
        return value.detach(), torch.autograd.grad(value.sum(), scores)[0][0]

    expected, expected_gradient = evaluate([0.5, 0.0], [0.25, 0.75])
    actual, gradient = evaluate([2.5, 2.0, PADDING_SCORE, PADDING_SCORE], [0.25, 0.75, 0.0, 0.0])
    assert expected_gradient.any()
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(gradient, torch.cat([expected_gradient, torch.zeros(2)]))


def test_confidence_loss_applies_no_offset_to_a_position():
    scores, values = torch.tensor([[1.0, 0.0], [2.0, 0.0]]), torch.full((2, 2), 0.5)
    actual = Confidence(weight=1.0)(scores, Targets(values, TaskType.CHOICE))
    torch.testing.assert_close(actual, -scores.log_softmax(1)[:, 0])
