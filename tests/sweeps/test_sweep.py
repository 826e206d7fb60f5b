"""Directory names, resuming, cached fits and failures, with Hydra's basic launcher."""

import sys
from collections import Counter

import numpy as np
import pandas as pd
import pytest

from tests.sweeps.helpers import (
    RIDGE_OVERRIDES,
    find_job_directories,
    make_arrays,
    read_json,
    read_run_outputs,
    read_sweep_outputs,
    skip_html_rendering,
    start_python,
    wait_for_exit,
)
from w2s_torch import Learner
from w2s_torch.solvers import Ridge
from w2s_torch.sweeps import identity


@pytest.fixture
def fit_counts(monkeypatch):
    """Count the fits that run, by the shape of their rows."""
    counts, fit = Counter(), Learner.fit_targets

    def count_fit(self, rows, *arguments, **trainer):
        counts[rows.shape] += 1
        return fit(self, rows, *arguments, **trainer)

    monkeypatch.setattr(Learner, "fit_targets", count_fit)
    return counts


def test_same_command_reuses_its_directory_and_skips_finished_jobs(
    run_cli, data, tmp_path, fit_counts
):
    first = run_cli("w2s", "-m", *data, *RIDGE_OVERRIDES, "seed=0,1")
    (directory,) = tmp_path.glob("multirun/*")
    assert directory.name.startswith("file_seed_") and set(find_job_directories(directory)) == {
        "seed-0",
        "seed-1",
    }
    assert str(directory / "report.html") in first.out
    modification_times = {path: path.stat().st_mtime_ns for path in directory.glob("*/result.json")}
    fit_counts.clear()

    with skip_html_rendering():
        relaunch = run_cli("w2s", "seed=0,1", *RIDGE_OVERRIDES, "-m", *data)
    assert not fit_counts and relaunch.out.count("(kept)") == 2
    assert {
        path: path.stat().st_mtime_ns for path in tmp_path.rglob("result.json")
    } == modification_times


def test_extended_sweep_counts_each_job_once(sweep, fit_counts):
    sweep(*RIDGE_OVERRIDES, "data.m=50,60")
    fit_counts.clear()
    launch = sweep(*RIDGE_OVERRIDES, "data.m=50,60", "seed=0,1,1")
    assert len(launch.jobs) == len(pd.read_parquet(launch.directory / "runs.parquet")) == 4
    assert fit_counts[50, 12] == fit_counts[60, 12] == 2


def test_arms_independent_of_the_swept_key_are_fitted_once(sweep, run_cli, data, fit_counts):
    launch = sweep(*RIDGE_OVERRIDES, "data.m=50,101", "pseudolabels=hard,soft")
    assert fit_counts == {(31, 4): 1, (31, 12): 1, (50, 12): 3, (101, 12): 3}
    last = launch.jobs["data.m-101_pseudolabels-soft"]
    assert read_json(last, "job")["reused"] == ["weak", "ceiling", "strong_clean"]
    assert read_run_outputs(last) == read_run_outputs(
        run_cli("w2s", *data, *RIDGE_OVERRIDES, "data.m=101").output_directory
    )


@pytest.mark.parametrize(
    "student",
    [
        (*RIDGE_OVERRIDES, "strong=sgd", "trainer.max_epochs=2"),
        (*RIDGE_OVERRIDES, "strong=ntk", "strong.module.width=8"),
        (*RIDGE_OVERRIDES, "strong=finetune", "strong.module.width=8", "strong.solver.epochs=2"),
    ],
    ids=["sgd", "ntk", "finetune"],
)
def test_cached_fit_equals_a_new_fit(sweep, student):
    first, second = sweep(*student, "save_probs=false,true").jobs.values()
    assert sorted(len(read_json(job, "job")["reused"]) for job in (first, second)) == [0, 3]
    assert {**read_run_outputs(first), "predictions": 0} == {
        **read_run_outputs(second),
        "predictions": 0,
    }


@pytest.mark.parametrize("array", ["weak", "strong", "label"])
def test_changed_input_file_invalidates_results(sweep, tmp_path, array):
    before = read_sweep_outputs(sweep(*RIDGE_OVERRIDES).directory)
    np.savez(tmp_path / "e.npz", **make_arrays() | {array: np.roll(make_arrays()[array], 1, 0)})
    assert (
        before
        != read_sweep_outputs(sweep(*RIDGE_OVERRIDES).directory)
        == read_sweep_outputs(sweep(*RIDGE_OVERRIDES, directory_name="new").directory)
    )


def test_changed_teacher_or_encoder_is_refitted(run_cli, tmp_path):
    swept = ("weak.solver.alpha=1,1000", "data.weak.size=2,4", "data.strong.features=64")
    with skip_html_rendering():
        run_cli("w2s", "-m", "hydra.sweep.dir=s", *RIDGE_OVERRIDES, "data.m=50", *swept)
    reused = [
        read_json(job, "job")["reused"] for job in find_job_directories(tmp_path / "s").values()
    ]
    assert sorted(reused) == [[], *[["ceiling", "strong_clean"]] * 3]


def test_changed_package_digest_invalidates_all_fits(sweep, monkeypatch, fit_counts):
    sweep(*RIDGE_OVERRIDES)
    monkeypatch.setattr(identity, "_compute_package_digest", lambda: "another")
    sweep(*RIDGE_OVERRIDES)
    assert fit_counts.total() == 8


def test_changed_user_defined_network_invalidates_results(sweep, tmp_path, monkeypatch):
    source = """import torch
class Net(torch.nn.Linear):
    def __init__(self, scale):
        super().__init__(12, 3, dtype=torch.float64)
        self.scale = scale
    def forward(self, x):
        return super().forward(torch.{}(self.scale * x))
"""
    monkeypatch.syspath_prepend(tmp_path)
    network_overrides = ("strong=ntk", "~strong.module", "+strong.module._target_=user_network.Net")
    ceilings = []
    for function in ("cos", "tanh"):
        (tmp_path / "user_network.py").write_text(source.format(function))
        launch = sweep(*RIDGE_OVERRIDES, *network_overrides, "+strong.module.scale=1,9")
        del sys.modules["user_network"]
        ceilings += [
            str(read_json(job, "result")["arms"]["ceiling"]) for job in launch.jobs.values()
        ]
    assert len(set(ceilings)) == 4


def test_failed_job_does_not_stop_other_jobs_or_the_report(sweep, monkeypatch, fit_counts):
    def solve_or_raise(self, design, *arguments):
        if len(design) == 60:
            raise ZeroDivisionError("a bug")
        return original_solve(self, design, *arguments)

    original_solve = Ridge.solve
    with monkeypatch.context() as patch:
        patch.setattr(Ridge, "solve", solve_or_raise)
        batches = "hydra.sweeper.max_batch_size=1"
        launch = sweep(*RIDGE_OVERRIDES, "data.m=50,60,70", batches, check=False, render_html=True)
    assert (launch.code, launch.err) == (2, "error: data.m=60 failed: ZeroDivisionError: a bug\n")
    assert "in solve_or_raise" in read_json(launch.jobs["data.m-60"], "failure")["traceback"]
    assert "a bug" in (launch.directory / "report.html").read_text()
    assert len(list(launch.directory.glob("*/result.json"))) == 2

    sweep(*RIDGE_OVERRIDES, "data.m=50")  # a failure of an earlier launch does not fail this one
    fit_counts.clear()
    sweep(*RIDGE_OVERRIDES, "data.m=50,60,70")
    assert fit_counts == {(60, 12): 2} and not list(launch.directory.glob("*/failure.json"))


def test_temporarily_missing_input_loses_no_result(sweep, tmp_path, fit_counts):
    before = read_sweep_outputs(sweep(*RIDGE_OVERRIDES).directory)
    (tmp_path / "e.npz").rename(tmp_path / "moved")
    assert "does not exist" in sweep(*RIDGE_OVERRIDES, check=False).err
    (tmp_path / "moved").rename(tmp_path / "e.npz")
    assert (
        read_sweep_outputs(sweep(*RIDGE_OVERRIDES).directory) == before and fit_counts.total() == 4
    )


def test_config_errors_are_one_line_and_do_not_import_torch(tmp_path):
    script = """
import sys
from w2s_torch.cli.run import main
for override in sys.argv[1:]:
    sys.argv[1:] = ["-m", "seed=0,1", override]
    try:
        main()
    except SystemExit as stop:
        assert stop.code == 2
assert "torch" not in sys.modules
"""
    expected_messages = {
        "data.n=-1": "seed=0 and 1 more job failed: data.n=-1 must be",
        "data.nn=5": "Did you mean data.n",
        "strong=rigde,mni": "strong=rigde is unknown",
        "trainer.devices=0": "trainer.devices=0 must be",
        "trainer.strategy=fsdp": "Choose from: auto, ddp",
        "launcher=cloud": "Choose from: local, slurm",
    }
    out, err = wait_for_exit(start_python("-c", script, *expected_messages, cwd=tmp_path))
    assert not out
    for line, expected in zip(err.splitlines(), expected_messages.values(), strict=True):
        assert expected in line


def test_special_characters_are_removed_from_directory_names(run_cli, tmp_path):
    for name in ("emb (1).npz", "josé.npz"):
        np.savez(tmp_path / name, **make_arrays())
    with skip_html_rendering():
        run_cli("w2s", "-m", "data=file", *RIDGE_OVERRIDES, "data.path=emb (1).npz,./josé.npz")
    (directory,) = tmp_path.glob("multirun/*")
    assert set(read_sweep_outputs(directory)) == {"data.path-emb-1-.npz", "data.path-.-jos-.npz"}


def test_runs_within_one_second_get_distinct_directories(run_cli, tmp_path):
    for _ in range(4):  # each takes a fraction of a second, so two share one
        run_cli("w2s", "seed=-1", check=False)
    assert len(list(tmp_path.glob("outputs/*/*"))) == 4
