"""The algorithms that only large problems select, against dense float64 references."""

import numpy as np
import pytest
import torch
from scipy.special import log_softmax, softmax
from sklearn.linear_model import RidgeClassifierCV

from tests.solvers.test_references import make_problem
from w2s_torch import LinearProbe
from w2s_torch.solvers import FeatureDesign, Logistic, Ridge, objective, reduced_forms
from w2s_torch.solvers.normal_equations import NormalEquations
from w2s_torch.solvers.reduced_forms import TridiagonalForm
from w2s_torch.utils import blas


@pytest.fixture
def force_tridiagonal_form(monkeypatch):
    monkeypatch.setattr(reduced_forms, "_MIN_TRIDIAGONAL_SIZE", 2)
    monkeypatch.setattr(reduced_forms, "_MIN_VALUES_PER_QUERY", 0)


@pytest.mark.usefixtures("force_tridiagonal_form")
@pytest.mark.parametrize("n, d", [(150, 12), (30, 70)], ids=["tall", "wide"])
@pytest.mark.parametrize("class_count", [2, 28])
@pytest.mark.parametrize("has_duplicates", [False, True])
def test_tridiagonal_leave_one_out_equals_scikit_learn(n, d, class_count, has_duplicates):
    x, _, weights = make_problem(n, d, 2)
    y, grid = np.arange(n) % class_count, np.logspace(-2, 4, 5)
    if has_duplicates:
        x[0], x[:, 0] = x[1], x[:, 1]
    reference = RidgeClassifierCV(grid, store_cv_results=True).fit(x, y, weights)
    probe = LinearProbe(Ridge(grid)).fit(x, y, weights)
    expected_errors = reference.cv_results_.sum((0, 1)) / weights.sum()
    np.testing.assert_allclose(probe.report["left_out_errors"], expected_errors, rtol=1e-5)
    np.testing.assert_allclose(probe.weight, np.atleast_2d(reference.coef_), atol=1e-8)


@pytest.mark.usefixtures("force_tridiagonal_form")
def test_negligible_penalty_on_singular_matrix_gives_the_pseudoinverse():
    x, y, _ = make_problem(150, 12, 2)
    x[:, 0] = x[:, 1]
    expected = np.linalg.pinv(x - x.mean(0), 1e-12) @ (2.0 * y - 1)
    np.testing.assert_allclose(LinearProbe(Ridge([1e-20])).fit(x, y).weight[0], expected, atol=1e-8)


@pytest.mark.usefixtures("force_tridiagonal_form")
@pytest.mark.parametrize("n, d", [(150, 12), (30, 70)], ids=["tall", "wide"])
@pytest.mark.parametrize("scale, dtype", [(1.0, torch.float32), (300.0, torch.float64)])
def test_reduced_form_is_float32_only_if_well_conditioned(n, d, scale, dtype):
    x = make_problem(n, d, 2, dtype=np.float32)[0]
    x[:, 0] *= scale * 3
    y, ones = torch.linspace(-1, 1, n).double()[:, None], torch.ones(n).double()
    equations = NormalEquations.from_design(FeatureDesign(x), y, ones, bias=False)
    assert isinstance(equations.reduced_form, TridiagonalForm)
    assert equations.reduced_form.basis.dtype == dtype
    x, penalty = torch.tensor(x).double(), 2 * scale**2
    inverse = torch.linalg.solve(x.T @ x + penalty * torch.eye(d), x.T)
    weights = equations.recover_weights(
        equations.solve_with_spectrum(equations.right_hand_side, penalty)
    )
    assert (weights - inverse @ y).norm() < 1e-3 * (inverse @ y).norm()
    np.testing.assert_allclose(
        equations.compute_leverages(penalty), (x @ inverse).diag(), atol=1e-4
    )


def compute_relative_duality_gap(x, y, probe):
    """Bound the distance to the minimum at C = 1 by ½·|gradient|², which needs no other solver."""
    x, weight = x.astype(float), probe.fitted["weight"].numpy()
    scores, labels = x @ weight.T, np.eye(len(weight))[y]
    value = -(labels * log_softmax(scores, 1)).sum() + (weight**2).sum() / 2
    return (((softmax(scores, 1) - labels).T @ x + weight) ** 2).sum() / 2 / value


@pytest.mark.parametrize("n, d", [(500, 600), (700, 640)], ids=["wide", "tall"])
def test_low_rank_preconditioner_reaches_the_minimum(n, d, monkeypatch):
    monkeypatch.setattr(objective, "_BLOCK_SCORES", 999)
    x, y, _ = make_problem(n, d, 5, dtype=np.float32)
    probe = LinearProbe(Logistic(1.0), bias=False).fit(x, y)
    assert probe.report["form"] == "primal"
    assert compute_relative_duality_gap(x, y, probe) < 1e-4


@pytest.mark.parametrize("n, d", [(500, 600), (700, 640)], ids=["wide", "tall"])
def test_dominant_columns_do_not_stop_the_fit_early(n, d):
    x, y, _ = make_problem(n, d, 5, dtype=np.float32)
    plain = LinearProbe(Logistic(1.0)).fit(x[:, :-2], y)
    x[:, -2:] *= 3000
    scaled = LinearProbe(Logistic(1.0)).fit(x, y)

    def compute_objective(probe, features):
        losses = -probe(features).double().log_softmax(1)[np.arange(n), y]
        return losses.sum() + probe.weight.square().sum() / 2

    assert compute_objective(scaled, x) < compute_objective(plain, x[:, :-2])  # a larger model


def test_blocked_gram_equals_the_product():
    a = torch.randn(70, 300, generator=torch.Generator().manual_seed(0)).T
    torch.testing.assert_close(blas.compute_blocked_gram(a), a @ a.T, atol=1e-4, rtol=1e-5)
