import json
import subprocess
import sys

import numpy as np
import pytest


def read_summary(run):
    return json.loads((run.output_directory / "result.json").read_text())


def test_default_run_is_reproducible_and_beats_its_teacher(run_cli):
    first, repeated, other = run_cli("w2s"), run_cli("w2s", "seed=0"), run_cli("w2s", "seed=1")
    assert first.err == "" and all(
        word in first.out for word in ("weak", "ceiling", "PGR", str(first.output_directory))
    )
    assert len({first.output_directory, repeated.output_directory, other.output_directory}) == 3
    assert (
        read_summary(first)["accuracy"]
        == read_summary(repeated)["accuracy"]
        != read_summary(other)["accuracy"]
    )
    assert read_summary(first)["gain_interval"][0] > 0
    names = {path.name for path in first.output_directory.iterdir()}
    assert {"result.json", "predictions.parquet", "student.safetensors", "report.html"} <= names


@pytest.mark.parametrize("solver", ["mni", "averaging", "ridge", "logistic", "sgd"])
def test_every_solver_is_teacher_and_student(run_cli, solver):
    run = run_cli(
        "w2s",
        f"weak={solver}",
        f"strong={solver}",
        "data.strong.features=64",
        *["trainer.max_epochs=5"] * (solver == "sgd"),
    )
    assert min(read_summary(run)["accuracy"][arm] for arm in ("weak", "student", "ceiling")) > 0.3


EXPECTED_ERRORS = {
    "data=gaussian data.strong.q=5": "data.strong.q",
    "data=gaussian data.weak.p=4": "data.weak",
    "data=mnist data.m=70000": "data.m",
    "data.nn=3": "Did you mean data.n?",
    "+data.color=3": "data.color",
    "+sede=3": "sede",
    "strong=rigde": "ridge",
    "eval_every=0": "eval_every",
    "weak=finetune_full": "Set data.weak.name",
    "data=gaussian strong=finetune_lora": "needs texts or images",
    "pseudolabels=fuzzy": "hard, soft, logits",
}


def test_config_errors_and_help_do_not_import_torch(tmp_path):
    script = """
import io, json, sys
from contextlib import redirect_stderr, redirect_stdout
from w2s_torch.cli.run import main
outcomes = []
for arguments in json.loads(sys.argv[1]):
    sys.argv = ["w2s", *arguments.split()]
    with redirect_stderr(io.StringIO()) as err, redirect_stdout(io.StringIO()):
        try:
            main()
        except SystemExit as error:
            outcomes.append((error.code, err.getvalue(), "torch" in sys.modules))
print(json.dumps(outcomes))
"""
    command = [sys.executable, "-c", script, json.dumps([*EXPECTED_ERRORS, "--help"])]
    *outcomes, help_outcome = json.loads(subprocess.check_output(command, cwd=tmp_path))
    assert help_outcome == [0, "", False]
    for (code, message, has_torch), expected in zip(
        outcomes, EXPECTED_ERRORS.values(), strict=True
    ):
        assert code and expected in message and len(message.splitlines()) <= 2 and not has_torch


@pytest.mark.parametrize(
    "setting", ["trainer.color=red", "trainer.max_steps=1", "weak.solver.C=-1"]
)
def test_invalid_solver_or_trainer_setting_is_named(run_cli, setting):
    run = run_cli("w2s", setting, check=False)
    assert (
        run.code
        and setting.split("=")[0].split(".")[-1] in run.err
        and len(run.err.splitlines()) == 1
    )


@pytest.mark.parametrize("path", ["~/e.npz", "josé/e.npz", "emb (1).npz"])
def test_paths_outside_the_hydra_grammar_are_accepted(run_cli, path, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "josé").mkdir()
    x = np.random.default_rng(0).normal(size=(300, 4))
    np.savez(tmp_path / path.removeprefix("~/"), weak=x[:, :2], strong=x, label=x.sum(1) > 0)
    run = run_cli("w2s", "data=file", f"data.path={path}", "data.n=40", "data.n_test=60")
    assert read_summary(run)["sizes"]["m"] == 200


def test_result_records_a_digest_of_the_input_content(run_cli):
    x = np.random.default_rng(0).normal(size=(100, 4))
    digests = []
    for seed, threshold in [(0, 0), (1, 0), (0, 0.5)]:
        np.savez("e.npz", strong=x, weak_label=x[:, 0] > 0, label=x.sum(1) > threshold)
        run = run_cli("w2s", "data=file", "data.path=e.npz", "strong=ridge", f"seed={seed}")
        digests.append(read_summary(run)["inputs"])
    assert digests[0] == digests[1] != digests[2]
