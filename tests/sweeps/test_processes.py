"""Two CPU processes on the loopback interface give the result of one."""

import os
from functools import partial
from itertools import takewhile
from unittest.mock import patch

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

from tests.sweeps.helpers import (
    RIDGE_OVERRIDES,
    SGD_OVERRIDES,
    SimulatedKill,
    assert_runs_close,
    find_job_directories,
    make_arrays,
    read_json,
    start_python,
    wait_for_exit,
)
from w2s_torch import FineTune, LinearProbe, NTKHead, W2SData, weak_to_strong
from w2s_torch.encoders import Images, make_encoder
from w2s_torch.learners import MLP
from w2s_torch.loop import Auto, Chain, CutStatistic, Plain, SelfTraining
from w2s_torch.solvers import Averaging, GradientDescent, Logistic, MinNorm, Ridge, Squared
from w2s_torch.utils import launcher
from w2s_torch.utils.distributed import SINGLE_PROCESS
from w2s_torch.utils.errors import InputError

TWO_DEVICES = {"accelerator": "cpu", "devices": 2}
TWO_DEVICE_OVERRIDES = ("trainer.accelerator=cpu", "trainer.devices=2")
DESCENT = GradientDescent(epochs=2, batch_size=25)  # of 101 rows, the last batch has one
ADAM = GradientDescent(optimizer="adam", epochs=2, holdout=0.1)
LEARNERS = {
    "mni": LinearProbe(MinNorm()),
    "averaging": LinearProbe(Averaging()),
    "ridge": LinearProbe(Ridge()),
    "fixed_ridge": LinearProbe(Ridge(1.0), bias=False),
    "logistic": LinearProbe(Logistic(1.0, tolerance=1e-13)),
    "sgd": LinearProbe(DESCENT),
    "adam": LinearProbe(ADAM),
    "squared": LinearProbe(GradientDescent(Squared(), epochs=2, batch_size=None)),
    "ntk_dual": NTKHead(MLP(8), Ridge()),
    "ntk_primal": NTKHead(MLP(8), Ridge(10.0), kernel="full", form="primal", offset=True),
    "ntk_sgd": NTKHead(MLP(8), DESCENT),
    "ntk_projected": NTKHead(MLP(8), Ridge(), projection=16),
    "finetune": FineTune(MLP(8), DESCENT),
}
METHODS = {
    "plain": Plain(),
    "auto": Auto(),
    "auto_train": Auto("train"),
    "cut_statistic": CutStatistic(),
    "self_training": SelfTraining(),
    "chain": Chain(),
}
SHAPES = {"tall": (101, 3), "wide": (7, 2), "one_row": (1, 3)}


def compute_cases(cache_directory, group=SINGLE_PROCESS, **trainer):
    """Run every learner, the encoder and every method. With one row, rank 0 has an empty shard."""
    results, trainer = {}, {"group": group, **trainer}
    for name, learner in LEARNERS.items():
        for shape, (row_count, class_count) in SHAPES.items():
            columns = make_arrays(classes=class_count)
            x, y, weights = columns["strong"], columns["label"], 1 + np.arange(row_count) % 3
            fitted = learner.clone().fit(
                x[:row_count], y[:row_count], weights, classes=range(class_count), **trainer
            )
            results[name, shape] = torch.cat(
                [fitted.compute_scores(x[-3:], **trainer), fitted.compute_scores(x[-1:])]
            )

    pixels = np.random.default_rng(0).integers(255, size=(7, 4, 4), dtype=np.uint8)
    images = Images([Image.fromarray(image) for image in pixels])
    encoder = make_encoder("pixels", "image")
    encoder.fit(images)
    with patch.dict(os.environ, W2S_CACHE=str(cache_directory)):
        results |= {
            "features": encoder(images, group=group)[:],
            "encoded": encoder.encoded_row_count,
        }

    data = W2SData.from_arrays(**make_arrays(), n=31, m=101, n_test=51)
    for name, method in METHODS.items():
        results[name] = weak_to_strong(data, method=method, **trainer)
    return results


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    """The results of one process and of two. The latter job ends with an error on rank 1."""
    expected, actual = compute_cases(tmp_path_factory.mktemp("single"), accelerator="cpu"), {}
    compute_distributed = partial(compute_cases, tmp_path_factory.mktemp("distributed"))

    def job(**settings):
        actual.update(compute_distributed(**settings))
        columns = make_arrays()
        probe = LinearProbe(Ridge()).fit(columns["strong"], columns["label"])
        columns["strong"][200, 5] = np.nan  # in the shard of rank 1
        probe.compute_scores(columns["strong"], **settings)

    with pytest.raises(InputError, match="nan in row 200, column 5"):
        launcher.launch(job, TWO_DEVICES, "")
    return expected, actual


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", LEARNERS)
def test_learner_matches_one_process_on_uneven_and_empty_shards(cases, name, shape):
    expected, actual = (results[name, shape] for results in cases)
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-6)


def test_encoding_shards_the_rows_and_preserves_their_order(cases):
    expected, actual = cases
    assert torch.equal(actual["features"], expected["features"])
    assert (expected["encoded"], actual["encoded"]) == (7, 3)


@pytest.mark.parametrize("name", METHODS)
def test_weak_to_strong_matches_one_process(cases, name):
    expected, actual = (results[name] for results in cases)
    assert actual.accuracy == expected.accuracy and actual.pgr == expected.pgr
    actual_table, expected_table = (
        result.predictions(True).to_pandas() for result in (actual, expected)
    )
    assert actual_table.row.is_unique and len(actual_table) == 31 + 101 + 51
    assert actual_table[["row", "weak", "student"]].equals(
        expected_table[["row", "weak", "student"]]
    )
    for column in ("weak_probs", "student_probs"):
        np.testing.assert_allclose(
            np.stack(actual_table[column]), np.stack(expected_table[column]), atol=1e-4
        )


SCRIPT = """
import time
import torch
from lightning import Callback
from tests.sweeps.helpers import make_arrays
from w2s_torch import NTKHead, W2SData, weak_to_strong
from w2s_torch.solvers import Ridge
from w2s_torch.utils import launcher

class Network(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x.tanh())

class PrintOnFit(Callback):
    def on_fit_start(self, trainer, module):
        print("fit")

def block(group, **_):
    if group.rank == 1:
        print("blocked", flush=True)
    time.sleep(900)

print("start")
data = W2SData.from_arrays(**make_arrays(), n=31, m=101, n_test=51)
head = NTKHead(Network(12, 3).double(), Ridge())
actual = weak_to_strong(data, strong=head, accelerator="cpu", devices=2, callbacks=[PrintOnFit()])
expected = weak_to_strong(data, strong=head, accelerator="cpu")
assert not torch.distributed.is_initialized() and actual.accuracy == expected.accuracy
torch.testing.assert_close(actual.student(data.test.strong), expected.student(data.test.strong))
print("equal", flush=True)
launcher.launch(block, {"accelerator": "cpu", "devices": 2}, "")
"""


def test_script_without_main_guard_runs_once_on_loopback_and_leaves_no_orphan(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    with start_python("script.py", cwd=tmp_path) as caller:
        try:
            lines = list(takewhile(lambda line: line != "blocked\n", caller.stdout))
            assert "equal\n" in lines, caller.stderr.read()
            processes = [psutil.Process(caller.pid), *psutil.Process(caller.pid).children()]
            connections = [item for process in processes for item in process.net_connections()]
        finally:
            caller.kill()
        assert caller.communicate(timeout=60) == ("", "")  # the worker holds the pipes open
    assert lines == ["start\n", *["fit\n"] * 4, "equal\n"]
    assert {item.laddr.ip.removeprefix("::ffff:") for item in connections} == {"127.0.0.1"}
    assert [path.name for path in tmp_path.iterdir()] == ["script.py"]


def test_resumed_sweep_on_two_devices_starts_workers_for_each_job(sweep, updates):
    overrides = (*SGD_OVERRIDES, "strong.solver.epochs=2", "data.m=23,101")
    expected = sweep(*overrides, directory_name="single")
    updates.count, updates.kill_at = 0, 2 * (8 + 8 + 11 + 34) + 40  # in the second job's student
    with pytest.raises(SimulatedKill):
        sweep(*overrides, *TWO_DEVICE_OVERRIDES)
    resumed = sweep(*overrides, *TWO_DEVICE_OVERRIDES)
    assert resumed.out.count("(kept)") == 1
    record = read_json(resumed.jobs["data.m-101"], "job")
    assert record["reused"] == ["weak", "ceiling", "strong_clean"]
    assert record["resumed"] == ["student"]
    for name, directory in expected.jobs.items():
        assert_runs_close(resumed.jobs[name], directory)


# torchrun's store would listen on every interface. It reuses this one, which is bound to loopback.
TORCHRUN_SCRIPT = """
import socket, sys
from torch.distributed import TCPStore, run

listener = socket.create_server(("127.0.0.1", 0))
port = listener.getsockname()[1]
store = TCPStore(
    "127.0.0.1", port, is_master=True, wait_for_workers=False, multi_tenant=True,
    master_listen_fd=listener.detach(),
)
run.main(["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}", *sys.argv[1:]])
"""
RANK_SCRIPT = """
import contextlib, os
from tests.sweeps.helpers import skip_html_rendering
from w2s_torch.cli.run import main

os.chdir(os.environ["RANK"])
with skip_html_rendering(), contextlib.suppress(SystemExit):  # torchrun would kill the other rank
    main()
"""


def test_sweep_under_torchrun_shares_each_job_and_writes_on_rank_zero(sweep, data, tmp_path):
    overrides = (*RIDGE_OVERRIDES, "trainer.accelerator=cpu", "data.m=9999,51")
    expected = sweep(*overrides, directory_name="single", check=False)
    (tmp_path / "rank.py").write_text(RANK_SCRIPT)
    for rank in "01":
        (tmp_path / rank).mkdir()
    arguments = ("-c", TORCHRUN_SCRIPT, "rank.py", "-m", *data, *overrides)
    _, stderr = wait_for_exit(start_python(*arguments, cwd=tmp_path, OMP_NUM_THREADS="1"))
    assert stderr.count("data.m=9999 failed") == 1
    written = {path.name for path in (tmp_path / "1").rglob("*") if path.is_file()}
    assert written <= {"multirun.yaml"}  # Hydra writes it before any job
    (directory,) = tmp_path.glob("0/multirun/*")
    assert_runs_close(find_job_directories(directory)["data.m-51"], expected.jobs["data.m-51"])


def test_one_device_is_independent_of_other_slurm_tasks(run_cli, data, monkeypatch):
    columns = make_arrays()
    expected = LinearProbe(DESCENT).fit(columns["strong"], columns["label"])
    slurm = {"NTASKS": 4, "STEP_NUM_TASKS": 4, "PROCID": 2, "LOCALID": 2, "NODEID": 0, "JOB_ID": 7}
    for name, value in slurm.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert torch.equal(
        expected.clone().fit(columns["strong"], columns["label"]).weight, expected.weight
    )
    assert (run_cli("w2s", *data, *RIDGE_OVERRIDES).output_directory / "result.json").exists()
