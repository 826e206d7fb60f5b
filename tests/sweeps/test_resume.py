"""Finished jobs survive kills, corrupt files and full disks, and a rerun gives equal results."""

import errno
import os
import random
import signal

import pytest
import torch
from lightning import Callback

from tests.sweeps.helpers import (
    RIDGE_OVERRIDES,
    SGD_OVERRIDES,
    SimulatedKill,
    make_arrays,
    read_json,
    read_run_outputs,
    read_sweep_outputs,
    start_python,
    wait_for_exit,
)
from w2s_torch import LinearProbe
from w2s_torch.solvers import GradientDescent, Ridge
from w2s_torch.sweeps.fit_cache import CacheEntry

NETWORK = ("strong.module.width=8", "strong.solver.epochs=4", "strong.solver.batch_size=3")
STUDENTS = {
    "sgd": SGD_OVERRIDES,
    "adam": (*SGD_OVERRIDES, "strong.solver.optimizer=adam", "strong.solver.holdout=0.1"),
    "finetune": (*RIDGE_OVERRIDES, "strong=finetune", *NETWORK),
}


@pytest.mark.parametrize(
    ("student", "kill_at", "arm"),
    [("sgd", 87, "ceiling"), ("adam", 300, "student"), ("finetune", 87, "ceiling")],
)
def test_training_resumes_mid_epoch_and_takes_no_step_twice(sweep, updates, student, kill_at, arm):
    uninterrupted = sweep(*STUDENTS[student], directory_name="uninterrupted")
    expected_count, updates.count, updates.kill_at = updates.count, 0, kill_at
    with pytest.raises(SimulatedKill):
        sweep(*STUDENTS[student])
    assert not list(uninterrupted.directory.parent.glob("sweep/*/result.json"))

    finished = sweep(*STUDENTS[student])
    assert read_run_outputs(get_only_job(finished)) == read_run_outputs(get_only_job(uninterrupted))
    assert 0 <= updates.count - expected_count < 32  # at most the step that was interrupted
    assert read_json(get_only_job(finished), "job")["resumed"] == [arm]
    assert not (get_only_job(finished) / ".resume").exists()


def test_a_checkpoint_is_plain_data_in_a_new_process(sweep, updates, tmp_path):
    updates.kill_at = 100
    with pytest.raises(SimulatedKill):
        sweep(*STUDENTS["adam"])
    path = max(tmp_path.glob("sweep/.fits/*/fit.pt"), key=os.path.getmtime)  # the ceiling's
    script = "import sys, torch; print(torch.load(sys.argv[1], weights_only=True)['content']['checkpoint']['global_step'])"  # noqa: E501
    assert 68 < int(wait_for_exit(start_python("-c", script, path, cwd=tmp_path))[0]) <= 100


def get_only_job(finished):
    (path,) = finished.directory.glob("*/result.json")
    return path.parent


def corrupt_file(path, mode):
    content = bytearray(path.read_bytes())
    if mode == "truncated":
        del content[len(content) // 2 :]
    else:
        content[16::7] = bytes(byte ^ 1 for byte in content[16::7])
    path.write_bytes(content)


@pytest.mark.parametrize("mode", ["truncated", "flipped"])
def test_corrupt_checkpoints_and_fits_are_recomputed(sweep, updates, tmp_path, mode):
    uninterrupted = sweep(*SGD_OVERRIDES, directory_name="uninterrupted")
    updates.kill_at = updates.count + 300
    with pytest.raises(SimulatedKill):
        sweep(*SGD_OVERRIDES)
    paths = list((tmp_path / "sweep").rglob("fit.pt"))
    assert len(paths) == 4  # the teacher, both references, and part of the student
    for path in paths:
        corrupt_file(path, mode)
    finished = sweep(*SGD_OVERRIDES)
    assert read_run_outputs(get_only_job(finished)) == read_run_outputs(get_only_job(uninterrupted))
    assert (
        read_json(get_only_job(finished), "job")["reused"]
        == read_json(get_only_job(finished), "job")["resumed"]
        == []
    )


def test_cache_entry_detects_single_bit_flips(tmp_path):
    entry = CacheEntry(tmp_path / "key" / "fit.pt", is_shared=True)
    weights = torch.arange(200.0)
    entry.write({"weights": weights, "updates": 7})
    intact, generator, rejected_count = entry.path.read_bytes(), random.Random(0), 0
    for position in generator.sample(range(len(intact)), 300):
        corrupted = bytearray(intact)
        corrupted[position] ^= 1 << generator.randrange(8)
        entry.path.write_bytes(corrupted)
        if (content := entry.read()) is None:
            rejected_count += 1
        else:  # the bit was padding
            assert content["updates"] == 7 and torch.equal(content["weights"], weights)
    assert rejected_count > 100

    entry.path.write_bytes(intact)
    moved = entry.path.parent.rename(tmp_path / "other")
    assert CacheEntry(moved / "fit.pt", is_shared=True).read() is None


def test_corrupt_result_is_recomputed(sweep):
    job = get_only_job(sweep(*RIDGE_OVERRIDES))
    before = read_run_outputs(job)
    for name in ("result.json", "student.safetensors", "predictions.parquet", "job.json"):
        corrupt_file(job / name, "flipped")
        assert "(kept)" not in sweep(*RIDGE_OVERRIDES).out
        assert read_run_outputs(job) == before


def test_full_disk_at_any_write_keeps_finished_jobs(sweep, monkeypatch, tmp_path):
    writes_left, sync = None, os.fsync

    def fsync(descriptor):
        nonlocal writes_left
        if writes_left == 0:
            os.ftruncate(descriptor, 10)
            raise OSError(errno.ENOSPC, "No space left on device")
        writes_left = writes_left and writes_left - 1
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    expected = read_sweep_outputs(
        sweep(*RIDGE_OVERRIDES, "data.m=50,60", directory_name="uninterrupted").directory
    )
    sweep(*RIDGE_OVERRIDES, "data.m=50,60,70")
    for write_limit in range(0, 100, 3):
        for path in (tmp_path / "sweep").glob("data.m-60*/*.*"):
            if path.is_file():
                path.unlink()
        writes_left = write_limit
        finished = sweep(*RIDGE_OVERRIDES, "data.m=50,60", check=False)
        if finished.code == 0:
            break
        assert "No space left" in finished.err and len(finished.err.splitlines()) <= 2
        for path in finished.directory.glob("data.m-[56]0*/result.json"):
            assert read_run_outputs(path.parent) in expected.values()
        assert read_run_outputs(finished.jobs["data.m-50"]) == expected["data.m-50"]
    assert write_limit > 4 and read_run_outputs(finished.jobs["data.m-60"]) == expected["data.m-60"]
    assert not list(finished.directory.rglob(".partial-*"))


def test_unwritable_fit_cache_does_not_change_results(sweep, tmp_path):
    (tmp_path / "sweep").mkdir()
    (tmp_path / "sweep" / ".fits").touch()  # nothing can be written below this
    expected = read_run_outputs(
        get_only_job(sweep(*RIDGE_OVERRIDES, directory_name="uninterrupted"))
    )
    assert read_run_outputs(get_only_job(sweep(*RIDGE_OVERRIDES))) == expected


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_runs_and_sweeps_killed_at_random_times(data, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # CUDA does not survive a fork
    out, _ = wait_for_exit(
        start_python("-m", "tests.sweeps.killer", *data, *SGD_OVERRIDES, cwd=tmp_path)
    )
    assert int(out.split()[-1]) >= 4, "too few processes were killed"


@pytest.mark.parametrize(
    ("signal_number", "expected_error"),
    [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)],
)
def test_a_signal_during_a_fit_is_not_mistaken_for_success(signal_number, expected_error):
    class Interrupt(Callback):
        def on_train_batch_end(self, *_):
            signal.raise_signal(signal_number)

    rows, original = make_arrays(), signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(expected_error) as stop:
            LinearProbe(GradientDescent()).fit(rows["weak"], rows["label"], callbacks=[Interrupt()])
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, original)
    assert expected_error is KeyboardInterrupt or stop.value.code == 143


def test_termination_does_not_wait_for_an_exact_fit_to_end(monkeypatch):
    def solve(*_):
        signal.raise_signal(signal.SIGTERM)
        pytest.fail("The fit continued.")

    monkeypatch.setattr(Ridge, "_solve", solve)
    rows, original = make_arrays(), signal.signal(signal.SIGTERM, signal.SIG_DFL)
    with pytest.raises(SystemExit, match="143"):
        LinearProbe(Ridge()).fit(rows["weak"], rows["label"])
    assert signal.signal(signal.SIGTERM, original) == signal.SIG_DFL
