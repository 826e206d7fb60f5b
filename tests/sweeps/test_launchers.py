"""Parallel jobs, under the joblib and submitit launchers."""

import hydra
import joblib
import pytest
import threadpoolctl
import torch

from tests.sweeps.helpers import (
    RIDGE_OVERRIDES,
    assert_runs_close,
    find_job_directories,
    read_json,
    start_w2s,
    wait_for_exit,
)
from w2s_torch.cli.config_groups import register_learners
from w2s_torch.cli.launch import CONFIG_PACKAGE
from w2s_torch.cli.sweep_names import register_resolvers
from w2s_torch.utils.launcher import limit_threads

pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
pytest.importorskip("hydra_plugins.hydra_submitit_launcher")


@pytest.mark.parametrize("launcher", ["launcher=local", "hydra/launcher=submitit_local"])
def test_parallel_jobs_share_cores_and_fits_and_continue_after_a_failure(
    sweep, data, tmp_path, launcher
):
    swept = (*RIDGE_OVERRIDES, "data.m=51,0,101")
    sequential = sweep(*swept, directory_name="alone", check=False)
    job_limit = (
        ["hydra.launcher.n_jobs=2"] if joblib.cpu_count() > 2 and "/" not in launcher else []
    )
    process = start_w2s(
        "-m", *data, *swept, launcher, *job_limit, cwd=tmp_path, OMP_NUM_THREADS="64"
    )
    assert wait_for_exit(process, code=2)[1] == sequential.err

    (directory,) = tmp_path.glob("multirun/*")
    assert "data.m=0" in (directory / "report.html").read_text()
    records = [
        read_json(find_job_directories(directory)[name], "job")
        for name in ("data.m-51", "data.m-101")
    ]
    assert sorted(records[0]["reused"] + records[1]["reused"]) == ["strong_clean", "weak"]
    assert sum(record["threads"] for record in records) <= max(joblib.cpu_count(), 2)
    for name in ("data.m-51", "data.m-101"):
        assert_runs_close(find_job_directories(directory)[name], sequential.jobs[name])


def compose_hydra_config(*overrides):
    register_learners()
    register_resolvers()
    with hydra.initialize_config_module(CONFIG_PACKAGE, version_base="1.3"):
        return hydra.compose("config", list(overrides), return_hydra_config=True).hydra


def test_sweep_name_does_not_depend_on_the_launcher():
    default, slurm = (
        compose_hydra_config("seed=1").sweep,
        compose_hydra_config("seed=1", "launcher=slurm").sweep,
    )
    assert (default.dir, default.subdir) == (slurm.dir, slurm.subdir)
    assert default.dir != compose_hydra_config("seed=2").sweep.dir


def test_launcher_configs_follow_the_trainer():
    def compose_launcher(*overrides):
        return compose_hydra_config(*overrides).launcher

    slurm = compose_launcher("launcher=slurm", "trainer.num_nodes=3", "trainer.devices=2")
    assert (slurm["nodes"], slurm["tasks_per_node"]) == (3, 1)
    assert compose_launcher("launcher=local")["n_jobs"] == joblib.cpu_count()
    assert compose_launcher("launcher=local", "trainer.devices=999")["n_jobs"] == 1


def test_thread_limit_applies_to_every_library_and_is_restored():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    with limit_threads(1):
        pools = {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
        assert pools | {torch.get_num_threads()} == {1}
    assert torch.get_num_threads() == 2
    torch.set_num_threads(before)
