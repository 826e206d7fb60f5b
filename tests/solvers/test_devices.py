"""The solvers on a simulated accelerator."""

import pytest
import torch

from tests.simulated_accelerator import simulate_accelerator
from tests.solvers.test_references import make_problem
from w2s_torch.data.task import parse_targets
from w2s_torch.solvers import (
    Averaging,
    CrossEntropy,
    FeatureDesign,
    Logistic,
    MinNorm,
    Ridge,
    features,
)
from w2s_torch.solvers.lbfgs import LBFGS


@pytest.mark.parametrize("n, d", [(60, 5), (12, 20)], ids=["tall", "wide"])
@pytest.mark.parametrize(
    "solver", [MinNorm(), Averaging(), Ridge(), Ridge(1.0), Logistic([0.1, 1.0], 2)], ids=str
)
def test_solution_is_on_the_device_of_the_features(n, d, solver):
    x, y, weights = make_problem(n, d, 3)
    targets = parse_targets(y, weights)[1]
    expected = solver.solve(FeatureDesign(x), targets)
    with simulate_accelerator() as accelerator:
        actual = solver.solve(FeatureDesign(torch.tensor(x).to(accelerator.device)), targets)
        assert actual.weights.device == actual.bias.device == accelerator.device
        torch.testing.assert_close(actual.weights.cpu(), expected.weights, atol=1e-6, rtol=0)


def test_lbfgs_synchronizes_once_an_iteration():
    x, y, _ = make_problem(200, 8, 3)
    with simulate_accelerator() as accelerator:
        design = FeatureDesign(torch.tensor(x).to(accelerator.device))
        optimizer = LBFGS(design, parse_targets(y)[1], True, CrossEntropy())
        optimizer.minimize(1.0, 1e-2)  # builds the preconditioner, which the next call reuses
        before = accelerator.synchronization_count, optimizer.iterations
        optimizer.minimize(1.0, 1e-8)
        assert accelerator.synchronization_count - before[0] == optimizer.iterations - before[1] > 3


@pytest.mark.parametrize("available_bytes, slice_count", [(4 * 800, 1), (4 * 800 - 1, 10)])
def test_resident_copy_is_limited_by_available_memory(available_bytes, slice_count, monkeypatch):
    monkeypatch.setattr(features.memory, "get_available_memory", lambda device: available_bytes)
    monkeypatch.setattr(features, "_BATCH_VALUES", 20)
    design = FeatureDesign(torch.ones(100, 2).half()).materialize()
    assert len(design.iter_local_slices()) == slice_count
