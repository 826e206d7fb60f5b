"""What each command may replace, and the formats of predicted labels."""

import csv
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.sweeps.helpers import make_arrays
from w2s_torch import InputError, Learner, LinearProbe, W2SData, weak_to_strong
from w2s_torch.solvers import Ridge
from w2s_torch.utils.output_manifest import MANIFEST

RIDGE = ("weak=ridge", "strong=ridge")
PIXELS = ("data.strong.name=pixels", "data.m=20", "data.n_test=20")


def read_tree(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def fit_result(**changes):
    data = W2SData.from_arrays(**make_arrays(rows=90) | changes, n=30)
    return weak_to_strong(data, LinearProbe(Ridge(1.0)), LinearProbe(Ridge(1.0)))


@pytest.mark.parametrize(
    ("command", "path"),
    [
        ("w2s hydra.run.dir=out", "out/report.html"),
        ("w2s hydra.run.dir=out", "out/.hydra/config.yaml"),
        ("w2s hydra.run.dir=out", "out/curves/student.csv"),
        ("w2s -m hydra.sweep.dir=out", "out/runs.parquet"),
        ("w2s -m hydra.sweep.dir=out", "out/multirun.yaml"),
        ("w2s experiment=width hydra.run.dir=out", "out/width.png"),
        ("w2s experiment=real_theory hydra.run.dir=out", "out/real_theory.csv"),
        ("w2s experiment=random_errors hydra.run.dir=out", "out/control/result.json"),
        ("w2s experiment=bridge hydra.run.dir=out", "out/bridge.pdf"),
        ("w2s-phase hydra.run.dir=out", "out/phase.csv"),
        ("w2s-embed", "embeddings.npz"),
        ("w2s-embed output=out", "out/weak.npy"),
    ],
)
def test_user_file_is_refused_before_any_fit(run_cli, monkeypatch, tmp_path, command, path):
    monkeypatch.delattr(Learner, "fit_targets")
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("user")
    outcome = run_cli(*command.split(), check=False)
    assert outcome.code == 2 and f"{path} exists already" in outcome.err
    assert read_tree(tmp_path) == {tmp_path / path: b"user"}


def test_failed_rerun_changes_nothing_and_successful_rerun_keeps_user_files(run_cli, file_data):
    command = ("w2s", *file_data, "weak=ridge", "hydra.run.dir=run")
    run_cli(*command, "strong=sgd", "strong.solver.epochs=2")
    Path("run/curves/analysis.csv").write_text("user")
    before = read_tree("run")
    assert run_cli(*command, "strong=ridge", "data.m=9999", check=False).code == 2
    assert read_tree("run") == before

    for name in (MANIFEST, "review.csv"):  # version 0.1 wrote neither
        Path("run", name).unlink()
    run_cli(*command, "strong=ridge")
    assert "strong=ridge" in Path("run/.hydra/overrides.yaml").read_text()
    assert Path("run/curves/analysis.csv").exists() and not Path("run/curves/student.csv").exists()


def test_run_never_replaces_its_input(run_cli, tmp_path):
    pd.DataFrame({name: list(values) for name, values in make_arrays().items()}).to_parquet(
        "predictions.parquet"
    )
    before = read_tree(tmp_path)
    command = "w2s data=file data.path=predictions.parquet hydra.run.dir=. overwrite=true"
    assert "is the input" in run_cli(*command.split(), check=False).err
    assert read_tree(tmp_path) == before


def test_result_save_requires_overwrite_for_user_file(tmp_path, file_data):
    result = fit_result()
    (tmp_path / "result.json").write_text("{}")
    with pytest.raises(InputError, match=r"result\.json exists already"):
        result.save(tmp_path)
    assert not (tmp_path / "student.safetensors").exists()
    result.save(tmp_path, overwrite=True)
    result.save(tmp_path, save_probs=True)
    assert "student_probs" in pd.read_parquet(tmp_path / "predictions.parquet")


def test_report_requires_overwrite_for_user_file(run_cli, file_data, tmp_path):
    fit_result().save(tmp_path / "runs" / "first")
    Path("runs/report.html").write_text("user")
    assert "report.html exists already" in run_cli("w2s-report", "runs=runs", check=False).err
    assert Path("runs/report.html").read_text() == "user" and not Path("runs/runs.parquet").exists()
    run_cli("w2s-report", "runs=runs", "overwrite=true")
    run_cli("w2s-report", "runs=runs")
    assert len(pd.read_parquet("runs/runs.parquet")) == 1


def test_predict_replaces_only_its_unmodified_output(run_cli, file_data, tmp_path):
    fit_result().save(tmp_path / "run")
    command = ("w2s-predict", "model=run", "input=e.npz", "output=labels.csv")
    run_cli(*command)
    run_cli(*command, "save_probs=true")
    edited = Path("labels.csv").read_text() + "90,0,\n"
    Path("labels.csv").write_text(edited)
    assert "overwrite=true" in run_cli(*command, check=False).err
    assert Path("labels.csv").read_text() == edited
    run_cli(*command, "overwrite=true")
    assert len(pd.read_csv("labels.csv")) == 90


@pytest.mark.parametrize("output", ["e.npz", "arrays"])
def test_embed_replaces_its_earlier_output(run_cli, output):
    for row_count in (20, 30):
        run_cli("w2s-embed", *PIXELS, f"data.n={row_count}", f"output={output}")
    strong = np.load("arrays/strong.npy") if output == "arrays" else np.load(output)["strong"]
    assert strong.shape == (70, 64)


def test_csv_and_json_lines_match_parquet_and_csv_escapes_formulas(run_cli, file_data, tmp_path):
    escaped = {"=1+1": "'=1+1", "+5": "+5", 'é,"b"\nc': 'é,"b"\nc'}
    fit_result(label=np.array(list(escaped))[make_arrays(rows=90)["label"]]).save(tmp_path / "run")
    np.savez("new.npz", strong=make_arrays(rows=90)["strong"], id=[f"@{row}" for row in range(90)])
    for suffix in ("parquet", "jsonl", "csv"):
        run_cli(
            "w2s-predict", "model=run", "input=new.npz", "save_probs=true", f"output=o.{suffix}"
        )
    expected = pd.read_parquet("o.parquet")
    assert set(expected["student"]) == set(escaped)
    lines = [json.loads(line) for line in Path("o.jsonl").read_text().splitlines()]
    with Path("o.csv").open(encoding="utf-8", newline="") as file:
        records = list(csv.DictReader(file))
    for row, line, record in zip(expected.itertuples(), lines, records, strict=True):
        assert (line["row"], line["id"], line["student"]) == (row.row, row.id, row.student)
        assert (record["id"], record["student"]) == (f"'{row.id}", escaped[row.student])
        probabilities = row.student_probs.tolist()
        assert line["student_probs"] == json.loads(record["student_probs"]) == probabilities


def test_relative_inputs_are_found_under_chdir(run_cli, file_data):
    run_cli("w2s", *file_data, *RIDGE, "hydra.job.chdir=true", "hydra.run.dir=run")
    run_cli("w2s-predict", "model=run", "input=e.npz", "hydra.job.chdir=true", "hydra.run.dir=out")
    assert len(pd.read_parquet("out/labelled.parquet")) == 90
