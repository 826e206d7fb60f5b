import pytest
import torch

from tests.ntk import zoo
from tests.ntk.zoo import compute_relative_error
from w2s_torch import NTKHead
from w2s_torch.data.rows import Rows
from w2s_torch.ntk import rules
from w2s_torch.ntk.jacobian import Jacobian
from w2s_torch.ntk.kernel import TangentKernel
from w2s_torch.ntk.network import Network, copy_module, flatten_tensors
from w2s_torch.ntk.primal import compute_primal_weights
from w2s_torch.ntk.scoring import compute_scores_from_gradients
from w2s_torch.solvers import Ridge


def compute_random_scores(module, x):
    """Return the scores for three classes with random weights, and their dense reference."""
    network, cotangents = Network(copy_module(module), Rows(x)), torch.randn(2, 2).double()
    sets = [[torch.randn_like(p) for p in module.parameters()] for _ in range(6)]
    weights = torch.stack([flatten_tensors(parts) for parts in sets]).unflatten(0, (3, 2))
    row_major = torch.stack([torch.cat([part.flatten() for part in parts]) for parts in sets])
    expected = torch.einsum(
        "so,iop,csp->ic", cotangents, zoo.compute_jacobian(module, x), row_major.view(3, 2, -1)
    )
    return compute_scores_from_gradients(network, cotangents, Rows(x), weights), expected


@pytest.mark.parametrize("name", zoo.RULE_MODULES)
def test_scores_match_the_dense_jacobian(name):
    actual, expected = compute_random_scores(*zoo.build_case(name, rows=4))
    assert compute_relative_error(actual, expected) < 1e-12


@pytest.mark.parametrize("name", ["an unknown operation", "rows sorted inside"])
def test_scores_are_none_for_an_unsupported_module(name):
    assert compute_random_scores(*zoo.build_case(name))[0] is None


def test_self_check_rejects_scores_from_a_wrong_rule(monkeypatch):
    def make_wrong_rule(node, operand):
        if operand != 2:
            return rules._make_addmm_rule(node, operand)
        return rules._make_matmul_rule(lambda: 1.001 * node._saved_mat1)

    monkeypatch.setitem(rules._RULE_FACTORIES, "AddmmBackward0", make_wrong_rule)
    assert compute_random_scores(*zoo.build_case("wide layers"))[0] is None


def test_dual_fit_computes_the_gradients_once(monkeypatch):
    row_counts, compute_chunk = [], Jacobian.compute_chunk

    def count_rows(self, rows):
        row_counts.append(len(rows))
        return compute_chunk(self, rows)

    monkeypatch.setattr(Jacobian, "compute_chunk", count_rows)
    module, x = zoo.build_case("wide convolutions")
    NTKHead(module, Ridge(1.0)).fit(x, torch.arange(len(x)) % 3)
    assert row_counts == [len(x)]


@pytest.mark.parametrize("is_retained", [False, True])
@pytest.mark.parametrize("cancellation", [0, 1e6])
def test_float32_primal_weights_are_accurate_when_coefficients_cancel(cancellation, is_retained):
    torch.manual_seed(0)
    x, alpha = torch.randn(8, 50), torch.randn(8, 2).double()
    x[1] = x[0]
    alpha[:2] += cancellation * torch.tensor([[1], [-1]])
    rows = Rows(x)
    kernel = TangentKernel(Network(copy_module(torch.nn.Linear(50, 1, bias=False)), rows))
    kernel.retains_gradients = is_retained
    weights = compute_primal_weights(kernel, rows, alpha, kernel(rows, dtype=torch.float64))
    assert compute_relative_error(weights[:, 0], alpha.T @ x.double()) < 1e-6
