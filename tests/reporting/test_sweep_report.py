import itertools
import json
import os
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from w2s_torch.reporting import commands, write_report
from w2s_torch.reporting.plots import sweep_figures
from w2s_torch.reporting.sweep import SweepSummary


def test_sweep_with_failed_jobs_writes_its_report(run_cli, tmp_path, read_figure_texts):
    overrides = ("data=gaussian", "data.m=40,-1,160", "seed=0,1")
    outcome = run_cli("w2s", "-m", *overrides, "hydra.sweep.dir=runs", check=False)
    table = pd.read_parquet(tmp_path / "runs/runs.parquet")
    assert table.groupby("status")["data.m"].apply(sorted).to_dict() == {
        "failed": [-1, -1],
        "finished": [40, 40, 160, 160],
    }
    for _, row in table.query("status == 'finished'").iterrows():
        run = json.loads((tmp_path / "runs" / row.folder / "result.json").read_text())
        assert (row["accuracy.student"], row.seed) == (
            run["accuracy"]["student"],
            run["config"]["seed"],
        )
    mean = table[table["data.m"] == 160].mean(numeric_only=True)
    pgr = mean["gain"] / (mean["accuracy.ceiling"] - mean["accuracy.weak"])
    (line,) = (line for line in outcome.out.splitlines() if line.startswith("160 "))
    assert f"{mean['gain']:+.4f} [" in line and f" {pgr:.2f}" in line

    page = (tmp_path / "runs/report.html").read_text(encoding="utf-8")
    assert "No result from 2 of 6 jobs" in page and table.error.dropna().iloc[0][:12] in page
    labels = {text for figure in read_figure_texts(page) for text in figure}
    assert {"data.m", "PGR", "teacher accuracy", "predicted", "rank"} <= labels


def test_report_does_not_import_torch(add_job, tmp_path):
    add_job({"data.m": 10}), add_job({"data.m": 20})
    script = (
        "import sys; from w2s_torch.cli.report import main; main();"
        "assert not {'torch', 'lightning', 'wandb'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, "runs=runs"], cwd=tmp_path, check=True)
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]
    assert len(pd.read_parquet(tmp_path / "runs/runs.parquet")) == 2


@pytest.mark.parametrize(
    ("overrides", "message"),
    [([], "not set"), (["runs=x"], "not a directory"), (["runs=."], "no run")],
)
def test_invalid_directory_gives_a_one_line_error(run_cli, overrides, message):
    outcome = run_cli("w2s-report", *overrides, check=False)
    assert outcome.code and message in outcome.err and outcome.err.count("\n") == 1


def test_config_group_is_one_key_and_all_seed_keys_are_pooled(add_job, tmp_path):
    for strong, seed in itertools.product(["ridge", "sgd"], range(3)):
        solver = {"_target_": strong, "lr": strong == "sgd", "seed": seed}
        add_job({"strong": strong, "data.seed": seed}, solver=solver, logger={"name": seed})
    sweep = SweepSummary.from_directory(tmp_path / "runs")
    assert sweep.keys == ["strong"] and [len(setting.jobs) for setting in sweep.settings] == [3, 3]


def test_runs_that_differ_without_an_override_are_not_pooled(add_job, tmp_path):
    add_job({"seed": 0}, bias=True), add_job({"seed": 1}, bias=False)
    assert SweepSummary.from_directory(tmp_path / "runs").keys == ["bias"]


def test_duplicate_job_counts_once(add_job, tmp_path):
    os.utime(add_job({"seed": 0}, student=0.1) / "result.json", (0, 0))
    add_job({"seed": 0}, student=0.7), add_job({"seed": 1}, student=0.8)
    sweep = SweepSummary.from_directory(tmp_path / "runs")
    (setting,) = sweep.settings
    assert setting.metrics.seeds == 2 and setting.metrics.accuracy["student"] == 0.75
    assert [job.name for job in sweep.duplicates] == ["0"]


def test_python_runs_are_pooled_only_with_a_config(result, tmp_path):
    result.save(tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert SweepSummary.from_directory(tmp_path).keys == ["folder"]
    for seed, name in enumerate("ab"):
        summary = result.summary.to_dict() | {"config": {"seed": seed}}
        (tmp_path / name / "result.json").write_text(json.dumps(summary))
    (setting,) = SweepSummary.from_directory(tmp_path).settings
    assert (
        setting.metrics.seeds == 2
    )  # with the same test rows, so the interval equals a single run's
    assert setting.metrics.gain_interval == pytest.approx(result.summary["gain_interval"])


def test_unreadable_and_unfinished_jobs_are_listed(add_job, tmp_path):
    add_job({"seed": 0})
    (add_job({"seed": 1}) / "result.json").write_text('{"format": 1, "accur')
    (add_job({"seed": 2}) / "result.json").write_text('{"format": 1, "loss": 3}')
    killed = add_job({"seed": 3})
    (killed / "result.json").unlink()
    (killed / ".hydra/config.yaml").write_text("{strong: {}, study: null}")
    add_job({"seed": 4}, name=".hidden")
    page = write_report(tmp_path / "runs").read_text(encoding="utf-8")
    statuses = pd.read_parquet(tmp_path / "runs/runs.parquet").status.tolist()
    assert statuses == ["finished", "unreadable", "unreadable", "unfinished"]
    assert "No result from 3 of 4 jobs" in page and "w2s seed=3" in page


def test_report_is_written_if_every_job_failed(tmp_path):
    (tmp_path / "0").mkdir()
    failure = {"error": "No <b>result</b>.", "traceback": "", "overrides": ["seed=1"]}
    (tmp_path / "0/failure.json").write_text(json.dumps(failure))
    assert "No &lt;b&gt;result" in write_report(tmp_path).read_text(encoding="utf-8")


def test_report_of_one_run_directory_is_the_run_page(result, tmp_path):
    before = (result.save(tmp_path) / "report.html").read_bytes()
    assert write_report(tmp_path).read_bytes() == before


def test_curves_show_means_sorted_by_the_key(add_job, tmp_path):
    for m, kind, seed in itertools.product([1000, 10, 100], "ab", range(2)):
        student = 0.6 + m / 1e4 * (1 + (kind == "b")) + seed / 50
        add_job({"kind": kind, "data.m": m, "seed": seed}, student=student)
    figures = sweep_figures.plot_sweep(SweepSummary.from_directory(tmp_path / "runs")).by_kind
    (axes,) = figures["gain"][0].axes
    lines = {line.get_label(): line.get_xydata() for line in axes.lines}
    assert lines["kind=b"] == pytest.approx(np.array([[10, 0.012], [100, 0.03], [1000, 0.21]]))
    assert axes.get_xscale() == "log" and len(figures["arms"]) == 2


def test_every_swept_key_has_a_gain_figure(add_job, tmp_path, read_figure_texts):
    for a, b, c, d in itertools.product([None, 1], "xy", [True, False], ["$1", "_z"]):
        add_job({"a": a, "b": b, "c": c, "d": d})
    page = write_report(tmp_path / "runs").read_text(encoding="utf-8")
    assert {*"abcd", "$1"} <= {text for figure in read_figure_texts(page) for text in figure}


def test_only_a_complete_grid_becomes_one_command():
    grid = [["path='a b'", f"c={c}", f"seed={s}"] for c in ("[1,2]", "3") for s in (0, 1)]
    (line,) = commands.format_sweep_commands(grid)
    assert shlex.split(line) == ["w2s", "-m", "path='a b'", "c=[1,2],3", "seed=0,1"]
    assert [shlex.split(line)[1:] for line in commands.format_sweep_commands(grid[:3])] == grid[:3]
