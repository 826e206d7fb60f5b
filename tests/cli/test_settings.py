"""A setting that the user gives is used or refused."""

import json
from importlib.resources import files

import numpy as np
import pytest

from tests.sweeps.helpers import make_arrays
from w2s_torch import InputError
from w2s_torch.cli.components import read_source
from w2s_torch.cli.settings import Settings
from w2s_torch.sources.raw import RawSource


def list_options(group):
    return sorted(path.stem for path in (files("w2s_torch.conf") / group).glob("*.yaml"))


class LoadReachedError(Exception):
    """The job accepted its settings and began to load its data."""


@pytest.fixture
def get_error(run_cli, monkeypatch):
    """Return the error message of a command, or None if it gets as far as loading its data."""

    def stop_at_load(*_):
        raise LoadReachedError

    def run_command(command):
        try:
            return run_cli(*command.split(), check=False).err
        except LoadReachedError:
            return None

    monkeypatch.setattr(RawSource, "load", stop_at_load)
    monkeypatch.setattr(RawSource, "export", stop_at_load)
    return run_command


def test_unused_key_is_reported_with_its_reason():
    settings = Settings({"a": {"x": 1, "y": 2}, "b": None}, ["a", "a.y", "b"])
    settings.read("a", {"y": "x is 1"})
    with pytest.raises(InputError, match=r"^a\.y is set but has no effect: x is 1"):
        settings.check_unused()
    settings.read("a.y")
    settings.check_unused()


def test_interpolated_key_is_used_only_while_its_reader_is():
    values = {"weak": {"bias": False}, "bias": False, "biased": 1}
    settings = Settings(values, ["bias"], values | {"weak": {"bias": "${bias}"}})
    settings.read("biased")
    settings.read("weak")
    settings.check_unused()
    settings.mark_unused("weak", "no teacher")
    with pytest.raises(InputError, match=r"^bias is set"):
        settings.check_unused()
    assert settings.describe() == values | {"weak": None}


@pytest.mark.parametrize("learner", ["auto", *list_options("solver"), *list_options("learner")])
def test_max_epochs_is_accepted_only_for_gradient_descent(get_error, models, learner):
    model = f"data.strong.name={models / 'vit'}"
    error = get_error(f"w2s strong={learner} {model} trainer.max_epochs=2")
    if learner in ("sgd", "adamw") or learner.startswith("finetune"):
        assert error is None
    else:
        assert "trainer.max_epochs is set but has no effect" in error


EXPERIMENTS = {
    "bridge": (
        "data=digits data.m=50 network@study.ntk.module=mlp trainer.max_epochs=2",
        ["study.finetune.solver.patience=1", "+study.trials=2"],
    ),
    "bridge_pretrained": (
        "data=digits data.strong.name=torchvision/resnet18 trainer.max_epochs=1",
        ["method=balanced", "save_probs=true"],
    ),
    "cross_validation": (
        "data=digits study.folds=3 strong.use_clean=select",
        ["eval_every=5", "+study.trials=2"],
    ),
    "random_errors": ("strong=sgd method=confidence", ["strong.solver.patience=1"]),
    "real_theory": (
        "strong=ridge weak=ridge seed=1 trainer.accelerator=cpu",
        ["strong=sgd", "strong.solver.alpha=1", "method=balanced", "bias=false", "save_probs=true"],
    ),
    "width": (
        "seed=1 strong.module.depth=2 trainer.accelerator=cpu",
        ["weak=ridge", "pseudolabels=hard", "strong.module.width=8", "trainer.devices=2"],
    ),
}
LADDERS = {"burns", "eleutherai"}  # their jobs are ordinary runs


@pytest.mark.parametrize("experiment", sorted(set(list_options("experiment")) - LADDERS))
def test_experiment_refuses_what_it_does_not_read(get_error, experiment):
    accepted, refused = EXPERIMENTS[experiment]
    command = f"w2s experiment={experiment} {accepted}"
    assert get_error(command) is None
    for override in refused:
        assert override.partition("=")[0].rpartition(".")[2] in get_error(f"{command} {override}")


@pytest.mark.parametrize(
    ("command", "key"),
    [
        ("w2s weak=ntk bias=false", "bias"),
        ("w2s weak.solver.C=1 weak.solver.folds=3", "weak.solver.folds"),
        ("w2s strong=sgd strong.solver.epochs=3 trainer.max_epochs=2", "strong.solver.epochs"),
        ("w2s strong=ridge eval_every=5", "eval_every"),
        ("w2s arms=[weak,student] ceiling_split=clean", "ceiling_split"),
        ("w2s experiment=random_errors arms=[weak,student]", "arms"),
        ("w2s trainer.precision=bf16-mixed", "trainer.precision"),
        ("w2s trainer.accumulate_grad_batches=2", "trainer.accumulate_grad_batches"),
        ("w2s trainer.gradient_clip_val=1", "trainer.gradient_clip_val"),
        ("w2s trainer.max_time=00:00:01:00", "trainer.max_time"),
        ("w2s data=gaussian save_probs=true", "save_probs"),
        ("w2s hydra.sweep.dir=out", "hydra.sweep.dir"),
        ("w2s -m hydra.run.dir=out", "hydra.run.dir"),
        ("w2s-embed weak=ntk", "weak"),
        ("w2s-report runs=. +seed=1", "seed"),
        ("w2s-phase experiment=sharpening n=100", "n"),
        ("w2s-phase experiment=tail trials=3", "trials"),
        ("w2s-phase weak.q=1.5", "weak.q"),
        ("w2s-phase x.values=[1,2] x.steps=3", "x.steps"),
    ],
)
def test_command_refuses_a_key_without_effect(get_error, command, key):
    error = get_error(command)
    assert error.startswith(f"error: {key} ") and "no effect" in error


def test_unused_key_in_a_user_file_is_refused(get_error, tmp_path):
    (tmp_path / "conf" / "strong").mkdir(parents=True)
    (tmp_path / "conf" / "strong" / "base.yaml").write_text("solver: {patience: 2}")
    (tmp_path / "conf" / "strong" / "mine.yaml").write_text("defaults: [sgd, base]")
    command = "w2s --config-dir conf strong=mine"
    expected = f"strong.solver.patience is set in {tmp_path / 'conf/strong/base.yaml'} but"
    assert expected in get_error(command)
    assert get_error(f"{command} strong.solver.holdout=0.1") is None


def test_given_teacher_refuses_weak_and_config_describes_the_run(run_cli, file_data):
    rows = make_arrays(rows=90)
    np.savez("e.npz", strong=rows["strong"], label=rows["label"], weak_label=rows["label"])
    command = ("w2s", *file_data, "strong=sgd", "trainer.max_epochs=2")
    assert "no teacher is fitted" in run_cli(*command, "weak=ridge", check=False).err
    config = json.loads((run_cli(*command).output_directory / "result.json").read_text())["config"]
    assert config["weak"] is None and config["strong"]["solver"]["epochs"] == 2


def test_encoders_default_to_the_trainer_accelerator():
    data = {"_target_": "w2s_torch.sources.builtin.Mnist"}
    source = read_source(Settings({"data": data, "trainer": {"accelerator": "cpu"}}))
    assert source.resolve_view("strong").device == "cpu"


@pytest.mark.parametrize("experiment", ["real_theory study.sizes=[20]", "width study.widths=[4]"])
def test_experiment_passes_the_accelerator_to_its_fits(run_cli, monkeypatch, experiment):
    def check_accelerator(*_, **trainer):
        assert trainer["accelerator"] == "cpu"
        raise LoadReachedError

    monkeypatch.setattr("w2s_torch.Learner.fit_targets", check_accelerator)
    command = f"experiment={experiment} data.strong.name=pixels trainer.accelerator=cpu"
    with pytest.raises(LoadReachedError):
        run_cli("w2s", *command.split())
