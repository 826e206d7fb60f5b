import json
import subprocess
import sys
from itertools import product

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from tests.theory.literal import (
    build_columns,
    compute_metrics,
    compute_min_p_value,
    simulate_literal,
    solve,
)
from w2s_torch import LinearProbe, weak_to_strong
from w2s_torch.data.task_type import TaskType
from w2s_torch.solvers import Averaging, GradientDescent, MinNorm, Ridge
from w2s_torch.sources.gaussian import Gaussian
from w2s_torch.theory import BiLevel, simulate
from w2s_torch.theory.procedure import ARMS
from w2s_torch.utils.errors import InputError
from w2s_torch.utils.serializable import InputRequirements

SMALL = {"n": 6, "strong": BiLevel(1.7, 0.6, 0.65), "weak": BiLevel(1.6, 0.8, 0.4)}  # d = 21


def run_loop(source, solver, bias=False, pseudolabels="hard"):
    probe = LinearProbe(solver, bias=bias)
    data = source.load(probe.needs, probe.needs)
    return data, weak_to_strong(data, probe, probe, pseudolabels=pseudolabels)


@pytest.mark.parametrize("m", [4, 17])
def test_compressed_features_match_literal_distribution(m):
    """The m = 17 case detects an error of one degree of freedom."""
    ensemble = Gaussian(**SMALL).ensemble
    strong, weak, _ = build_columns(ensemble, 6)
    compressed_weights = {"weak": [], "student": []}
    for seed in range(1500):
        data = Gaussian(**SMALL, m=m, seed=seed).load()
        teacher = solve(data.clean.weak[:].numpy(), 2.0 * data.clean_labels.numpy() - 1, "mni")
        labels = np.sign(data.pool.weak[:].numpy() @ teacher)
        student = solve(data.pool.strong[:].numpy(), labels, "mni")
        compressed_weights["weak"].append(teacher * weak[weak > 0][: len(teacher)])
        compressed_weights["student"].append(student * strong[: len(student)])
    weights, directions = simulate_literal(ensemble, 6, m, 6000)
    for arm, v in compressed_weights.items():
        actual = compute_metrics(np.array(v)[..., None], directions[: len(v[0])])
        assert compute_min_p_value(actual, compute_metrics(weights[arm], directions)) > 1e-3


@pytest.mark.parametrize(
    ("solver", "expected"), [(MinNorm(), (0.6142, 0.6732)), (Averaging(), (0.6130, 0.7341))]
)
def test_loop_matches_reference_values(solver, expected):
    runs = [run_loop(Gaussian(m=161, seed=seed), solver)[1].accuracy for seed in range(30)]
    for arm, value in zip(("weak", "student"), expected, strict=True):
        values = np.array([accuracy[arm] for accuracy in runs])
        assert abs(values.mean() - value) < 3 * values.std() / np.sqrt(len(values))


@pytest.mark.parametrize(
    ("settings", "bias"),
    [
        ({}, False),
        ({"spread": 0.3, "middle": 0.3}, True),
        ({"whitened": True}, False),
        ({"labels": "multilabel", "k": 2, "correlation": 0.5}, True),
        ({"labels": "multiclass", "t": 0.45}, True),
        ({"labels": "multiclass", "k": 2}, False),
    ],
)
def test_exact_metrics_match_empirical_metrics(settings, bias):
    source = Gaussian(**SMALL | {"n": 16}, m=20, n_test=30_000, seed=3, **settings)
    data, result = run_loop(source, Ridge(1.0), bias)
    scores = result.student.compute_scores(data.test.strong)
    predictions = (
        data.task.predict_indices(result.teacher.compute_scores(data.test.weak)),
        data.task.predict_indices(scores),
    )
    weak, student = ((prediction == data.ground_truth.test).numpy() for prediction in predictions)
    summary = result.summary
    exact = summary["accuracy"]["weak"], summary["accuracy"]["student"], summary["agreement"]
    empirical = weak.mean(), student.mean(), (predictions[0] == predictions[1]).numpy().mean()
    assert exact == pytest.approx(empirical, abs=0.01)
    errors = [summary["errors"][name] for name in ("copied", "fixed", "added")]
    empirical = (~weak & ~student).mean(), (~weak & student).mean(), (weak & ~student).mean()
    assert errors == pytest.approx(empirical, abs=0.01)
    if data.task.type is TaskType.MULTILABEL:
        assert summary["exact_match"]["student"] == pytest.approx(student.all(1).mean(), abs=0.01)
    if data.task.type is TaskType.BINARY:
        auc = roc_auc_score(data.ground_truth.test, scores[:, 0])
        assert summary["auc"]["student"] == pytest.approx(auc, abs=0.01)


@pytest.mark.parametrize("settings", [{}, {"whitened": True}, {"spread": 0.3, "middle": 0.4}])
@pytest.mark.parametrize("pseudolabels", ["hard", "logits"])
def test_summary_metrics_match_theory_predictions(settings, pseudolabels):
    source = Gaussian(
        n=100, m=300, strong=BiLevel(1.6, 0.5, 0.2), weak=BiLevel(1.3, 0.7, 0.2), **settings
    )
    summary = run_loop(source, MinNorm(), pseudolabels=pseudolabels)[1].summary
    trials = simulate(source.ensemble, 100, 300, pseudolabels=pseudolabels, trials=40)
    for key, arm in product(("survival", "contamination", "accuracy"), ARMS):
        deviation = getattr(trials.arm(arm), key).std()
        assert abs(summary[key][arm] - summary["theory"][key][arm]) < 4 * deviation, (key, arm)


def test_predict_theory_returns_none_for_unsupported_settings():
    evaluator, mni_probe = Gaussian().load().exact_evaluator, LinearProbe(MinNorm(), bias=False)
    assert evaluator.predict_theory(mni_probe, mni_probe, "hard")["u_published"] == 1
    assert evaluator.predict_theory(mni_probe, mni_probe, "soft") is None
    assert evaluator.predict_theory(mni_probe, LinearProbe(MinNorm()), "hard") is None
    assert evaluator.predict_theory(mni_probe, LinearProbe(Ridge(), bias=False), "hard") is None


def test_compression_requires_rotation_invariant_linear_learners():
    def get_sizes(needs):
        data = Gaussian().load(InputRequirements(), needs)
        return data.pool.strong.shape[1], len(data.test)

    assert get_sizes(InputRequirements())[0] < 500 and get_sizes(InputRequirements())[1] == 0
    assert get_sizes(InputRequirements(rotation_invariant=False)) == (2500, 0)
    assert get_sizes(InputRequirements(rotation_invariant=False, linear=False)) == (2500, 2000)
    adam = LinearProbe(GradientDescent(optimizer="adam", epochs=1))
    with pytest.raises(InputError, match="drawn for other learners"):
        weak_to_strong(Gaussian().load(), LinearProbe(MinNorm()), adam)


def test_smaller_pool_is_prefix_of_larger_pool_for_same_seed():
    small, large = (Gaussian(m=m, seed=0).load() for m in (30, 90))
    a, b = small.pool.strong[:], large.pool.strong[:30]
    assert torch.allclose(a @ a.T, b @ b.T) and torch.equal(small.clean_labels, large.clean_labels)
    assert not torch.equal(a, Gaussian(m=30, seed=1).load().pool.strong[:])


def test_features_exceeding_memory_raise_input_error():
    with pytest.raises(InputError, match=r"GB.*compressed"):
        Gaussian(n=1000, strong=BiLevel(3, 1, 0.6)).load(
            InputRequirements(), InputRequirements(rotation_invariant=False)
        )
    with pytest.raises(InputError, match=r"GB.*data\.m"):
        Gaussian(n=10**5, u=1.5).load()


def test_nonlinear_learner_is_evaluated_on_test_rows(run_cli):
    output_directory = run_cli(
        "w2s", "data=gaussian", "data.n=10", "data.n_test=300", "strong=ntk"
    ).output_directory
    result = json.loads((output_directory / "result.json").read_text())
    assert result["sizes"]["n_test"] == 300 and result["gain_interval"] is not None
    assert list(result["survival"]) == ["weak"]


@pytest.mark.parametrize(
    ("override", "expected_key"),
    [
        ("data.strong.q=1.9", "data.strong.q + data.strong.r"),
        ("data.weak.p=2.5", "data.weak.p"),
        ("data.weak.p=2", "data.weak.p"),
        ("data.strong.r=high", "data.strong.r"),
        ("data.k=3", "data.labels"),
        ("data.c_k=2", "data.t"),
        ("data.m=0", "data.m"),
        ("data.n=1", "data.n"),
    ],
)
def test_invalid_override_error_names_key(run_cli, override, expected_key):
    result = run_cli("w2s", "data=gaussian", override, check=False)
    assert result.code and expected_key in result.err and len(result.err.splitlines()) <= 2


SCRIPT = """
import sys
from w2s_torch import theory
from w2s_torch.cli import phase, run

def run_command(module, line):
    sys.argv[1:] = line.split()
    try:
        module.main()
    except SystemExit:
        pass

run_command(run, "data=gaussian data.strong.q=5")
run_command(phase, "x.steps=2 y.key=null trials=0")
assert "torch" not in sys.modules
run_command(phase, "x.steps=2 y.key=null trials=2")
assert "torch" in sys.modules and "lightning" not in sys.modules
run_command(run, "data=gaussian data.n=300 data.strong.p=3 hydra.run.dir=large")
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_imports_are_lazy_and_27_million_features_fit_in_2_gb(tmp_path):
    process = subprocess.run(
        [sys.executable, "-c", SCRIPT], cwd=tmp_path, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert int(process.stdout.split()[-1]) < 2e6
    result = json.loads((tmp_path / "large" / "result.json").read_text())
    assert result["data"]["strong"]["d"] == 27_000_000
    assert result["accuracy"]["weak"] == pytest.approx(
        result["theory"]["accuracy"]["weak"], abs=0.02
    )
