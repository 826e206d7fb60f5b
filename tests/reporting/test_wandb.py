"""W&B runs are written offline and read back with W&B's own reader."""

import json
import re
import shlex
import subprocess
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import create_autospec

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import wandb
from PIL import Image
from wandb.util import get_core_path

from w2s_torch import LinearProbe, load_student, weak_to_strong
from w2s_torch.reporting import WandbRun, wandb_run
from w2s_torch.reporting.disagreements import select_disagreements
from w2s_torch.reporting.summary_values import flatten_mapping
from w2s_torch.solvers import GradientDescent, Ridge
from w2s_torch.sources.builtin import Digits


@pytest.fixture(scope="module", autouse=True)
def isolate_wandb(tmp_path_factory):
    wandb.teardown()
    with pytest.MonkeyPatch.context() as patch:
        for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
            patch.setenv(name, str(tmp_path_factory.mktemp("wandb")))
        yield
        wandb.teardown()


def read_runs(directory):
    def inspect_run(path, *flags):
        command = [get_core_path(), "leet", "inspect", "--no-observability", "--json", *flags]
        command += ["--run-file", path, path.parent.parent]
        return subprocess.run(command, capture_output=True, check=True, timeout=60).stdout

    runs = []
    for path in sorted(directory.rglob("offline-run-*/*.wandb")):
        records = {}
        for record in map(json.loads, inspect_run(path).splitlines()):
            records.setdefault(record["type"], []).append(record[record["type"]])
        state = json.loads(inspect_run(path, "--summary"))
        history = pd.DataFrame([record["item"] for record in records.get("history", [])])
        runs.append(
            SimpleNamespace(**state, records=records, history=history, directory=path.parent)
        )
    return runs


def read_table(run, key="disagreements"):
    table = json.loads((run.directory / "files" / run.summary[key]["path"]).read_text())
    return pd.DataFrame(table["data"], columns=table["columns"])


def test_each_job_is_a_closed_run_even_if_it_raises(run_cli, tmp_path):
    overrides = ("logger=wandb", "weak=ridge", "strong=ridge", "data.m=50,99999,200", "seed=4")
    outcome = run_cli("w2s", "-m", *overrides, "hydra.sweep.dir=study", check=False)
    runs = {run.config["data"]["m"]: run for run in read_runs(tmp_path)}
    assert {m: run.exit_code for m, run in runs.items()} == {50: 0, 99999: 1, 200: 0}
    assert len({run.run_id for run in runs.values()}) == 3 and wandb.run is None
    for run in runs.values():
        assert run.records["run"][0]["run_group"] == "study"
        assert run.config["data"]["seed"] == 4 and run.config["choices"]["strong"] == "ridge"
    for run in (runs[50], runs[200]):
        saved = json.loads((run.directory.parent.parent / "result.json").read_text())
        assert run.summary["accuracy/student"] == saved["accuracy"]["student"]
        assert [run.summary["pgr_low"], run.summary["pgr_high"]] == saved["pgr_interval"]
    printed = {shlex.split(line)[2] for line in re.findall("wandb sync .*", outcome.err)}
    assert {Path(path).resolve() for path in printed} == {run.directory for run in runs.values()}


def test_tracker_receives_each_curve_during_the_fit(result, tmp_path):
    weak, strong = (LinearProbe(GradientDescent(epochs=epochs)) for epochs in (3, 6))
    with WandbRun(directory=tmp_path) as logger:
        fitted = weak_to_strong(result.data, weak, strong, tracker=logger)
        assert logger.run.step == sum(map(len, fitted.summary.curves.values()))
        logger.log(fitted)
    (run,) = read_runs(tmp_path)
    axes = {metric.get("glob_name"): metric.get("step_metric") for metric in run.records["metric"]}
    assert len(fitted.summary.curves) == 4
    for arm, curve in fitted.summary.curves.items():
        sent = run.history.dropna(subset=f"{arm}/loss")
        assert sent[f"{arm}/loss"].tolist() == pytest.approx([point["loss"] for point in curve])
        assert sent[axes[f"{arm}/*"]].tolist() == [
            point.get("step", i) for i, point in enumerate(curve, 1)
        ]


def test_metrics_added_to_the_last_point_are_sent_once(tmp_path):
    curve = [{"step": 10, "loss": 2.0}, {"step": 20, "loss": 1.0}]
    with WandbRun(directory=tmp_path) as logger:
        logger.log_curve("student", curve)
        curve[-1]["test_accuracy"] = 0.75
        logger.log_curve("student", curve)
        logger.log_curve("student", curve)
    (run,) = read_runs(tmp_path)
    for key, expected in (("loss", [[10, 2], [20, 1]]), ("test_accuracy", [[20, 0.75]])):
        assert run.history[["student/step", f"student/{key}"]].dropna().values.tolist() == expected


def test_inputs_and_student_are_uploaded_only_on_request(result, tmp_path):
    texts = [f"private text {row}" for row in range(700)]
    data = replace(
        result.data, raw_inputs=texts, ids=np.array([f"private id {n}" for n in range(700)])
    )
    replace(result, data=data).to_wandb(directory=tmp_path / "plain")
    (run,) = read_runs(tmp_path / "plain")
    rows = result.predictions().to_pandas().query("split != 'clean' and weak != student")
    actual = read_table(run).sort_values("row").astype(object).fillna(-1)  # NaN equals nothing
    assert actual.values.tolist() == rows.astype(object).fillna(-1).values.tolist()
    assert len(run.history["student/loss"].dropna()) == len(result.summary.curves["student"])
    files = [path for path in run.directory.rglob("*") if path.is_file()]
    assert not any(re.search(b"private (text|id)", path.read_bytes()) for path in files)
    assert "model" not in [artifact["type"] for artifact in run.records["artifact"]]

    options = {"upload_inputs": True, "upload_student": True, "rows": 5}
    replace(result, data=data).to_wandb(directory=tmp_path / "all", **options)
    (run,) = read_runs(tmp_path / "all")
    table = read_table(run)
    assert table.input.tolist() == [texts[row] for row in table.row] and len(table) == 5
    assert set(table.split) == {"test"} and run.summary["disagreements_total"] == len(rows)
    (model,) = (entry for entry in run.records["artifact"] if entry["type"] == "model")
    (tmp_path / "student.safetensors").symlink_to(model["manifest"]["contents"][0]["local_path"])
    assert load_student(tmp_path).weight.equal(result.student.weight)


def test_uploaded_images_match_their_rows(tmp_path):
    data, probe = Digits(m=100, n_test=100).load(), LinearProbe(Ridge(alpha=1.0))
    weak_to_strong(data, probe, probe).to_wandb(directory=tmp_path, upload_inputs=True, rows=3)
    (run,) = read_runs(tmp_path)
    stored = {entry["path"]: entry for entry in run.records["artifact"][0]["manifest"]["contents"]}
    table = json.loads(Path(stored["disagreements.table.json"]["local_path"]).read_text())
    assert len(table["data"]) == 3
    for row, *_, image in table["data"]:
        assert np.array_equal(Image.open(stored[image["path"]]["local_path"]), data.raw_inputs[row])


def test_multilabel_disagreements_use_any_label_and_exclude_abstentions():
    labels = pa.large_list(pa.int8())
    weak = pa.array([[0, 1], [0, 1], None, [1, 1], [1, 1]], labels)
    student = pa.array([[0, 1], [0, 0], [1, 1], [0, 1], [0, 0]], labels)
    split = ["pool", "pool", "pool", "test", "clean"]
    table = pa.table({"row": range(5), "split": split, "weak": weak, "student": student})
    assert select_disagreements(table)["row"].to_pylist() == [3, 1]
    assert (
        len(select_disagreements(table.slice(0, 1)))
        == len(select_disagreements(table.slice(2, 1)))
        == 0
    )


def test_run_is_offline_and_does_not_prompt_without_login(monkeypatch, tmp_path, capsys):
    login = create_autospec(wandb.login, return_value=False)
    init = create_autospec(wandb.init, side_effect=wandb.init)
    monkeypatch.setattr(wandb_run, "is_online", lambda: True)
    monkeypatch.setattr(wandb, "login", login)
    monkeypatch.setattr(wandb, "init", init)
    with WandbRun(directory=tmp_path):
        pass
    login.assert_called_once_with(prompt=False, verify=False)
    assert init.call_args.kwargs["mode"] == "offline" and "wandb sync" in capsys.readouterr().err


def test_only_command_outputs_are_uploaded(run_cli, tmp_path):
    Path("salaries.csv").write_text("name,salary\na,1\n")
    Image.new("L", (2, 2)).save("passport.png")
    run_cli("w2s-phase", "logger=wandb", "x.steps=2", "y.key=null", "trials=0", "hydra.run.dir=.")
    (run,) = read_runs(tmp_path)
    assert {key for key in run.summary if "/" in key} == {"figures/phase", "tables/phase"}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, ("lab", "week", "trial", ["a", "b"])),
        ({"project": "p", "group": 7, "name": "n", "tags": ["c"]}, ("p", "7", "n", ["c"])),
    ],
)
def test_environment_overrides_defaults_but_not_arguments(
    monkeypatch, tmp_path, arguments, expected
):
    variables = {"PROJECT": "lab", "RUN_GROUP": "week", "NAME": "trial", "TAGS": "a,b"}
    for name, value in variables.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    wandb.teardown()  # W&B reads its variables once
    try:
        defaults = {"group": "sweep", "name": "job", "dir": tmp_path}
        with WandbRun(**arguments, defaults=defaults) as logger:
            run = logger.run
            assert (run.project, run.group, run.name, list(run.tags)) == expected
    finally:
        wandb.teardown()


def test_every_dashboard_key_is_logged(run_cli, tmp_path):
    pytest.importorskip("wandb_workspaces")
    from w2s_torch.reporting.dashboard import build_workspace

    short_fits = ("weak=sgd", "strong=sgd", "weak.solver.epochs=2", "strong.solver.epochs=2")
    run_cli("w2s", "logger=wandb", "data.m=100", "eval_every=1", *short_fits)
    run_cli("w2s", "logger=wandb", "data=gaussian")
    run_cli("w2s-phase", "logger=wandb", "x.steps=3", "y.steps=2", "trials=0")
    runs = digits, gaussian, phase = read_runs(tmp_path)
    assert abs(gaussian.summary["theory/accuracy/student"] - 0.67) < 0.1
    assert len(read_table(phase, "tables/phase")) and len(read_table(digits))

    view = build_workspace("w2s", "someone", "View")
    assert "config:sizes.value.m" in view._to_model().model_dump_json()
    for panel in (panel for section in view.sections for panel in section.panels):
        expected_keys = []
        for name in ("x", "y", "metrics", "groupby", "media_keys", "table_name"):
            value = getattr(panel, name, None) or []
            expected_keys += value if isinstance(value, list) else [value]
        assert expected_keys
        assert any(all(has_key(run, key) for key in expected_keys) for run in runs), expected_keys


def has_key(run, key):
    names = flatten_mapping(run.config) if type(key).__name__ == "Config" else run.summary
    return getattr(key, "name", key) in names


def test_dashboard_command_requires_login_and_saves_the_view(run_cli, monkeypatch):
    pytest.importorskip("wandb_workspaces")
    from w2s_torch.reporting import dashboard

    outcome = run_cli("w2s-dashboard", check=False)
    assert outcome.code and "wandb login" in outcome.err and outcome.err.count("\n") == 1

    def save(view):
        return SimpleNamespace(url=f"{view.entity}/{view.project}/{len(view.sections)}")

    monkeypatch.setattr(dashboard.workspaces.Workspace, "save", save)
    for name in ("is_online", "has_login"):
        monkeypatch.setattr(dashboard, name, lambda: True)
    assert "team/2027/6" in run_cli("w2s-dashboard", "project=2027", "entity=team").out
