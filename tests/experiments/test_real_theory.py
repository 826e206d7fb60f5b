"""`experiment=real_theory` against the library's own students, fitted on the same subsets."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_digits

from tests.loop.methods.test_derived_features import TEXTS, Y
from w2s_torch import LinearProbe, NTKHead, W2SData
from w2s_torch.experiments.real_theory import compare_ridge_forecast
from w2s_torch.loop import fit_teacher, generate_pseudolabels
from w2s_torch.solvers import Ridge


def build_student(kind, alpha=None):
    if kind == "probe":
        return LinearProbe(Ridge(alpha))
    torch.manual_seed(0)
    layers = torch.nn.Linear(64, 16), torch.nn.Tanh(), torch.nn.Linear(16, 2)
    return NTKHead(torch.nn.Sequential(*layers), Ridge(alpha))


@pytest.mark.parametrize("kind", ["probe", "ntk"])
def test_measured_accuracy_is_that_of_the_student_at_alpha(kind):
    x, y = load_digits(return_X_y=True)
    x = (x / 16).astype(np.float32)
    data = W2SData.from_arrays(weak=x[:, ::2], strong=x, label=y, n=100, m=200, n_test=300)
    weak = LinearProbe(Ridge())
    (row,) = compare_ridge_forecast(
        data, weak, build_student(kind), sizes=[100], penalties=[1], trials=3
    ).itertuples()

    inputs = generate_pseudolabels(data, fit_teacher(data, weak), "hard")
    pseudolabels = inputs.teacher_predictions.to_targets("hard").values.argmax(1)
    accuracies = []
    for seed in range(3):
        indices = torch.randperm(200, generator=torch.Generator().manual_seed(seed))[:100]
        student = build_student(kind, row.alpha)
        student.fit(inputs.pool.strong[indices], pseudolabels[indices], classes=range(10))
        is_correct = student.predict(data.test.strong[:]) == data.ground_truth.test
        accuracies.append(float(is_correct.double().mean()))
    assert row.measured == pytest.approx(np.mean(accuracies))
    assert abs(row.error) < 0.04


def test_command_runs_for_an_ntk_student(run_cli):
    grid = "study.sizes=[60]", "study.penalties=[0,1]", "data.m=200", "data.n_test=200"
    run_cli("w2s", "experiment=real_theory", "strong=ntk", "hydra.run.dir=out", *grid)
    table = pd.read_csv("out/real_theory.csv")
    assert len(table) == 2 and table["error"].abs().max() < 0.05


@pytest.mark.parametrize(
    "override", ["strong.offset=true", "strong.kernel=full", "strong.bias=false"]
)
def test_command_rejects_an_ntk_student_that_is_not_modeled(run_cli, override):
    run = run_cli("w2s", "experiment=real_theory", "strong=ntk", override, check=False)
    assert run.code and "models ridge with a bias" in run.err


def test_command_runs_for_the_lora_kernel(run_cli, models):
    pd.DataFrame({"text": TEXTS, "label": Y}).to_csv("texts.csv")
    data = f"data=text data.path=texts.csv data.n=30 data.strong.name={models / 'bert'}".split()
    grid = "study.sizes=[40]", "study.penalties=[1]", "study.trials=30"
    run_cli("w2s", "experiment=real_theory", "strong=ntk_lora", "hydra.run.dir=out", *data, *grid)
    table = pd.read_csv("out/real_theory.csv")
    assert table["measured"][0] > 0.5 and abs(table["error"][0]) < 0.05
