"""The cross-validated reference probes of `Auto`."""

import pytest

from w2s_torch import LinearProbe
from w2s_torch.loop.methods.auto import probes
from w2s_torch.solvers import Ridge


@pytest.mark.parametrize("class_count", [2, 4])
def test_iterative_ridge_accuracy_equals_that_of_exact_refits(
    class_count, make_blobs, make_inputs, monkeypatch
):
    inputs, data = make_inputs(**make_blobs(class_count, feature_count=40, row_count=1500), n=600)
    runner, rows = inputs.runner, data.clean.strong
    labels = data.clean_labels.to(runner.data_device)
    targets = runner.task.make_hard_targets(labels)
    ridge = runner.fit("ridge", LinearProbe(Ridge(standardize=True)), rows, targets)
    expected = probes._cross_validate_ridge("ridge", runner, ridge, rows, labels)
    monkeypatch.setattr(probes, "_ITERATIVE_FEATURE_COUNTS", range(1000))
    actual = probes._cross_validate_ridge("ridge", runner, ridge, rows, labels)
    assert actual == pytest.approx(expected, abs=0.005)
