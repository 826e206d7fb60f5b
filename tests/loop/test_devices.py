"""A run on a simulated accelerator: equal results, few transfers, and no hard-coded device."""

import ast
from pathlib import Path

import numpy as np
import pytest
import torch

import w2s_torch
from tests.simulated_accelerator import simulate_accelerator
from w2s_torch import Choices, LinearProbe, W2SData, weak_to_strong
from w2s_torch.loop import Auto, Chain, CutStatistic, SelfTraining
from w2s_torch.loop.methods.auto import candidates, ensemble, probes
from w2s_torch.solvers import Ridge
from w2s_torch.utils import memory

POOL_ROWS, FEATURES, CLASSES = 300, 12, 4
TWO_ARMS = {"arms": ["weak", "student"]}


@pytest.fixture(autouse=True)
def shorten_runs(monkeypatch):
    """Split the pool into two blocks, and shorten the self-training and the penalty paths."""
    monkeypatch.setattr(ensemble, "_MAX_BLOCK_ROWS", POOL_ROWS // 2)
    monkeypatch.setattr(ensemble, "_DEFAULT_CANDIDATES", ("soft_2", "narrow_1", "wide_2"))
    monkeypatch.setattr(candidates, "_SELF_TRAINING_ROUNDS", (1, 2))
    monkeypatch.setattr(probes, "_INVERSE_CURVATURES", (2,))
    names = (*candidates.CANDIDATE_NAMES[:9], "narrow_1", "narrow_2", "wide_1", "wide_2")
    monkeypatch.setattr(candidates.CandidateFitter.fit_candidates, "__defaults__", (names,))


def make_data(kind):
    generator, row_count = np.random.default_rng(0), POOL_ROWS + 100
    x = generator.normal(size=(row_count, FEATURES)).astype(np.float32)
    scores = x @ generator.normal(size=(FEATURES, CLASSES))
    y = {"binary": scores[:, 0] > 0, "multilabel": scores > 0}.get(kind, scores.argmax(1))
    views = {"weak": x[:, :6], "strong": x}
    if kind == "choice":
        x = generator.normal(size=(row_count, CLASSES, FEATURES)).astype(np.float32)
        y, views = x.sum(2).argmax(1), {"weak": Choices(x[..., :6]), "strong": Choices(x)}
    if kind == "votes":
        votes = (scores[:, None] + 2 * generator.normal(size=(row_count, 3, CLASSES))).argmax(2)
        is_abstention = generator.random(votes.shape) < 0.4
        views = {"weak_votes": np.where(is_abstention, np.nan, votes), "strong": x}
    return W2SData.from_arrays(**views, label=y, n=50, n_test=50)


def compare_with_cpu(data, device_type="xpu", **arguments):
    """Assert that a run equals the CPU's; return it, and the accelerator with its counts."""
    if data.pool.weak is not None:
        arguments["weak"] = LinearProbe(Ridge())
    expected = weak_to_strong(data, accelerator="cpu", **arguments)
    with simulate_accelerator(device_type) as accelerator:
        actual = weak_to_strong(data, **arguments)
        assert actual.student.device == accelerator.device and actual.data is data
        # numpy() raises unless the weights are on the host.
        weights = {arm: probe.weight.numpy() for arm, probe in actual.arms.items()}
    assert actual.accuracy == expected.accuracy
    for arm, probe in expected.arms.items():
        np.testing.assert_allclose(weights[arm], probe.weight, atol=1e-3)
    return actual, expected, accelerator


@pytest.mark.parametrize(
    ("kind", "use_clean"),
    [("binary", "select"), ("multilabel", "train"), ("choice", "train"), ("votes", "select")],
)
def test_auto_equals_the_cpu(kind, use_clean):
    actual, expected, _ = compare_with_cpu(make_data(kind), method=Auto(use_clean), **TWO_ARMS)
    assert list(actual.summary.method["mixture"]) == list(expected.summary.method["mixture"])


@pytest.mark.parametrize("method", [Chain(), CutStatistic(per_class=True), SelfTraining(1)])
def test_method_equals_the_cpu(method):
    compare_with_cpu(make_data("multiclass"), method=method, **TWO_ARMS)


def test_default_run_uploads_features_once_and_downloads_only_pool_predictions():
    actual, expected, accelerator = compare_with_cpu(make_data("multiclass"))
    row_count = POOL_ROWS + 100
    assert [size for size in accelerator.uploads if size >= POOL_ROWS * CLASSES] == [
        row_count * FEATURES,
        row_count * 6,
    ]
    # The teacher's scores and probabilities, which the table of predictions needs.
    large_downloads = [size for size in accelerator.downloads if size > POOL_ROWS]
    assert large_downloads == [POOL_ROWS * CLASSES] * 2
    with simulate_accelerator():
        error_scores = actual.review()["error_score"]
    np.testing.assert_allclose(error_scores, expected.review()["error_score"], atol=1e-4)


def test_pool_that_does_not_fit_is_streamed(monkeypatch):
    monkeypatch.setattr(memory, "get_available_memory", lambda device=None: 1000)
    *_, accelerator = compare_with_cpu(make_data("multiclass"), method=Auto("none"), **TWO_ARMS)
    assert (POOL_ROWS + 100) * FEATURES not in accelerator.uploads


def test_device_without_float64_fits_probes_on_the_host():
    *_, accelerator = compare_with_cpu(
        make_data("multiclass"), "mps", method=Auto("none"), **TWO_ARMS
    )
    assert not accelerator.uploads


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: x.numpy(),
        lambda x: x + torch.ones(2),
        lambda x: torch.cat([x, torch.ones(2)]),
        lambda x: torch.ones(2)[x.long()],
        lambda x: torch.ones(2) * x.sum(),
    ],
)
def test_simulated_accelerator_rejects_mixed_devices(operation):
    with simulate_accelerator() as accelerator, pytest.raises((RuntimeError, TypeError)):
        operation(torch.ones(2).to(accelerator.device))


def find_named_devices(source):
    """Return the lines that pass a device name to a call or assign it, or call `.cuda()`."""
    lines = []
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Call(func=ast.Attribute(attr="cuda" | "xpu")):
                lines.append(node.lineno)
                continue
            case ast.Call():
                values = [*node.args, *(keyword.value for keyword in node.keywords)]
            case ast.Assign() | ast.AnnAssign() | ast.Return():
                values = [node.value]
            case ast.arguments():
                values = [*node.defaults, *node.kw_defaults]
            case _:
                continue
        lines += [
            value.lineno
            for value in values
            if isinstance(value, ast.Constant)
            and str(value.value).partition(":")[0] in ("cpu", "cuda", "gpu", "mps", "xpu")
        ]
    return sorted(lines)


def test_only_the_devices_module_names_a_device():
    sample = 'x.to("cpu")\nx.cuda()\nf(device="cuda:0")\nd = "mps"\nx.device.type == "cuda"'
    assert find_named_devices(sample) == [1, 2, 3, 4]
    root = Path(w2s_torch.__file__).parent
    sources = {path.relative_to(root).as_posix(): path.read_text() for path in root.rglob("*.py")}
    named = {
        name: lines
        for name, source in sources.items()
        if any(word in source for word in ('"cpu', "cuda", '"gpu', '"mps', "xpu"))
        and (lines := find_named_devices(source))
    }
    assert named.keys() == {"utils/devices.py"}, named
