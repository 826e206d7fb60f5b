import json
from importlib.resources import files

import numpy as np
import pandas as pd
import pytest

PRETRAINED_METHODS = {"kernel_auto", "relabel"}  # tested in test_derived_features.py
METHODS = sorted(
    {path.stem for path in (files("w2s_torch.conf") / "method").iterdir()} - PRETRAINED_METHODS
)
EXPECTED_LOSSES = {
    "confidence": "Confidence",
    "cross_entropy": "CrossEntropy",
    "entropy": "Entropy",
    "product": "Product",
    "reverse_kl": "ReverseKL",
    "window": "Window",
}
EXPECTED_METHODS = dict.fromkeys(EXPECTED_LOSSES, "WithLoss") | {
    "balanced": "Balanced",
    "chain": "Chain",
    "cut_statistic": "CutStatistic",
    "most_confident": "MostConfident",
    "plain": "Plain",
    "self_training": "SelfTraining",
}
SMALL_RUN_OVERRIDES = (
    "data.strong.name=pixels",
    "data.m=250",
    "data.n_test=300",
    "weak.solver.C=1",
)


def read_summary(output_directory):
    return json.loads((output_directory / "result.json").read_text())


@pytest.mark.parametrize("method", METHODS)
def test_method_override_selects_method_loss_and_solver(run_cli, method):
    result = read_summary(run_cli("w2s", f"method={method}", *SMALL_RUN_OVERRIDES).output_directory)
    solver = result["arms"]["student"]["learner"]["settings"]["solver"]
    expected_loss = EXPECTED_LOSSES.get(method)
    assert result["method"]["type"] == EXPECTED_METHODS[method]
    assert solver.get("loss", {}).get("type") == expected_loss
    assert solver["type"] == ("GradientDescent" if expected_loss else "Ridge")
    assert result["accuracy"]["student"] > 0.3


def test_auto_is_the_default_and_reports_its_true_label_count(run_cli):
    run = run_cli("w2s", "strong.use_clean=train", *SMALL_RUN_OVERRIDES)
    result = read_summary(run.output_directory)
    assert "100 true labels" in run.out and "student_none" in run.out
    assert result["method"]["used"] == "train" and result["gain"] > 0.05
    assert 0 < result["spectrum"]["overlap"]["share"] <= 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["strong=auto", "method=chain"], "cannot be combined"),
        (["strong.use_clean=yes"], "select, train, none"),
        (["strong=ridge", "method=product"], "strong=sgd"),
        (["method=cut_statistic", "method.keep=0"], "keep=0"),
        (["experiment=real_theory", "study.sizes=[900]"], "study.sizes"),
    ],
)
def test_invalid_override_gives_a_clear_error(run_cli, arguments, message):
    run = run_cli("w2s", *arguments, *SMALL_RUN_OVERRIDES, check=False)
    assert run.code and message in run.err


def test_the_forecast_experiment_writes_its_table_and_figure(run_cli):
    study = ("study.sizes=[30,100]", "study.penalties=[0.1,1]", "study.trials=4")
    output_directory = run_cli(
        "w2s", "experiment=real_theory", *study, *SMALL_RUN_OVERRIDES
    ).output_directory
    table = pd.read_csv(output_directory / "real_theory.csv")
    np.testing.assert_allclose(table["error"], table["predicted"] - table["measured"], atol=1e-12)
    assert len(table) == 4 and table["error"].abs().max() < 0.12
    assert (output_directory / "real_theory.png").stat().st_size > 10_000


def test_the_control_experiment_matches_the_teacher(run_cli):
    output_directory = run_cli(
        "w2s", "experiment=random_errors", *SMALL_RUN_OVERRIDES
    ).output_directory
    real, control = (
        read_summary(output_directory / "real"),
        read_summary(output_directory / "control"),
    )
    assert real["accuracy"]["weak"] == control["accuracy"]["weak"]
    assert any("control" in note for note in control["notes"])
