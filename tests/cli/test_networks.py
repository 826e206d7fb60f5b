import json

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn

from w2s_torch import FineTune, LinearProbe, NTKHead, W2SData, load_student, weak_to_strong
from w2s_torch.solvers import GradientDescent, Ridge

SMALL_DATA = ("data.n=60", "data.m=120", "data.n_test=80")


def read_result(output_directory):
    return json.loads((output_directory / "result.json").read_text())


def compute_reload_agreement(output_directory, inputs):
    table = pd.read_parquet(output_directory / "predictions.parquet").head(20)
    predicted = load_student(output_directory).predict(inputs[table["row"].to_numpy()])
    return (np.asarray(predicted) == table["student"]).mean()


def skip_unless_available(model):
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download(model, "config.json")
    except hub.errors.LocalEntryNotFoundError as error:  # offline; a wrong name must fail
        pytest.skip(f"{model} cannot be downloaded: {error}")


@pytest.mark.parametrize("network", ["mlp", "cnn"])
@pytest.mark.parametrize("head", ["ntk", "finetune"])
def test_each_head_learns_digits_and_reloads(run_cli, head, network):
    overrides = (f"strong={head}", f"network@strong.module={network}", "strong.module.width=64")
    output_directory = run_cli("w2s", *overrides, "weak=ridge", *SMALL_DATA).output_directory
    assert read_result(output_directory)["accuracy"]["ceiling"] > 0.6
    assert compute_reload_agreement(output_directory, load_digits().images) == 1


def test_both_heads_run_on_the_gaussian_model_in_either_role(run_cli):
    for weak, strong in (("finetune", "ntk"), ("ntk", "finetune")):
        overrides = (f"weak={weak}", f"strong={strong}", "data.n=20", "data.n_test=500")
        result = read_result(run_cli("w2s", "data=gaussian", *overrides).output_directory)
        assert result["accuracy"]["ceiling"] > 0.55
        assert (
            "kernel_drift" in result["arms"]["weak" if weak == "finetune" else "student"]["report"]
        )


@pytest.mark.pretrained
@pytest.mark.parametrize("head", ["ntk", "finetune"])
def test_last_block_of_resnet18_learns_and_reloads(run_cli, head):
    skip_unless_available("timm/resnet18.a1_in1k")
    overrides = [f"strong={head}", "network@strong.module=resnet18", "weak=ridge", *SMALL_DATA]
    overrides += ["data.strong.name=timm/resnet18.a1_in1k", "data.strong.size=32"]
    if head == "finetune":  # a high rate, since there are only 18 updates
        overrides += [
            "strong.solver.epochs=3",
            "strong.solver.batch_size=20",
            "strong.solver.lr=0.01",
        ]
    output_directory = run_cli("w2s", *overrides).output_directory
    result = read_result(output_directory)
    assert result["arms"]["student"]["report"]["parameters"] > 4_700_000
    assert result["accuracy"]["ceiling"] > 0.6
    assert compute_reload_agreement(output_directory, load_digits().images) == 1


@pytest.mark.pretrained
@pytest.mark.parametrize("head", ["ntk", "finetune"])
def test_last_block_of_minilm_learns_and_reloads(run_cli, tmp_path, head):
    skip_unless_available("sentence-transformers/all-MiniLM-L6-v2")
    adjectives = {
        "good": ["lovely", "great", "fine", "superb"],
        "bad": ["awful", "dull", "poor", "vile"],
    }
    nouns = ["film", "meal", "long day out", "book", "song and dance", "trip", "play", "room"]
    lines = [
        (f"A {w} {t}.", label) for label in adjectives for w in adjectives[label] for t in nouns
    ]
    table = pd.DataFrame(lines, columns=["text", "label"])
    table.to_csv(tmp_path / "reviews.csv", index=False)
    data = ("data=text", "data.path=reviews.csv", "data.n=20", "data.n_test=16", "weak=ridge")
    output_directory = run_cli(
        "w2s", *data, f"strong={head}", "network@strong.module=minilm"
    ).output_directory
    assert read_result(output_directory)["accuracy"]["ceiling"] > 0.75
    assert compute_reload_agreement(output_directory, table["text"].to_numpy(dtype=object)) == 1


@pytest.mark.parametrize("head", [NTKHead, FineTune])
def test_custom_module_trains_in_weak_to_strong_and_reloads(head, tmp_path):
    images, y = load_digits(return_X_y=True)
    x = torch.tensor(images[:300] / 16).float()
    data = W2SData.from_arrays(weak=x[:, ::3], strong=x, label=y[:300], n=60, n_test=80)
    module = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
    result = weak_to_strong(data, LinearProbe(Ridge()), head(module, GradientDescent(epochs=5)))
    result.save(tmp_path)
    torch.testing.assert_close(load_student(tmp_path, module=module)(x), result.student(x))


def test_width_experiment_gap_shrinks_with_width(run_cli):
    overrides = ("study.widths=[8,1024]", "study.trials=1", "data.n=40", "strong.solver.epochs=30")
    output_directory = run_cli("w2s", "experiment=width", *overrides).output_directory
    narrow, wide = pd.read_csv(output_directory / "width.csv")["trained_gap"]
    assert wide < 0.05 and narrow > 0.1
    assert (output_directory / "width.png").stat().st_size > 10_000


def test_bridge_experiment_table_matches_each_run(run_cli):
    overrides = (
        "data=digits",
        "network@study.ntk.module=mlp",
        "study.ntk.module.width=32",
        "trainer.max_steps=10",
        *SMALL_DATA,
    )
    output_directory = run_cli(
        "w2s", "experiment=bridge", "weak=ridge", *overrides
    ).output_directory
    table = pd.read_csv(output_directory / "bridge.csv", index_col="head")
    assert table["weak"].nunique() == 1
    for head, name in {"probe": "LinearProbe", "ntk": "NTKHead", "finetune": "FineTune"}.items():
        result = read_result(output_directory / head)
        assert result["arms"]["student"]["learner"]["head"] == name
        assert table.loc[head, "student"] == pytest.approx(result["accuracy"]["student"])
    assert (output_directory / "bridge.png").stat().st_size > 10_000
