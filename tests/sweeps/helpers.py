"""Helpers of the sweep tests. Workers and child processes import this module by name."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from safetensors.torch import load_file

from w2s_torch.reporting.plots.sweep_figures import SweepFigures

ROOT = Path(__file__).parents[2]
SIZE_OVERRIDES = ("data.n=31", "data.n_test=51")
RIDGE_OVERRIDES = ("weak=ridge", "strong=ridge", *SIZE_OVERRIDES)
SGD_OVERRIDES = (
    "weak=ridge",
    "strong=sgd",
    "strong.solver.epochs=4",
    "strong.solver.batch_size=3",
    *SIZE_OVERRIDES,
)


class SimulatedKill(BaseException):
    """Bypasses every `except Exception`, to simulate a killed process."""


@contextmanager
def skip_html_rendering():
    """Skip HTML rendering, which takes most of the time of a small job."""
    with (
        patch("w2s_torch.reporting.run_page.render_run_page", return_value=""),
        patch("w2s_torch.reporting.sweep_report.render_sweep_page", return_value=""),
        patch("w2s_torch.reporting.plots.sweep_figures.plot_sweep", return_value=SweepFigures()),
    ):
        yield


def make_arrays(seed=0, rows=240, classes=3, dtype=np.float64):
    generator = np.random.default_rng(seed)
    label = np.arange(rows) % classes
    strong = generator.normal(size=(rows, 12)) + 1.2 * np.eye(12)[label]
    weak = strong[:, :4] + generator.normal(size=(rows, 4))
    return {"weak": weak.astype(dtype), "strong": strong.astype(dtype), "label": label}


def find_job_directories(sweep):
    """Return each job's directory, by its swept values. Without any, the key is empty."""
    directories = (path for path in Path(sweep).glob("[!.]*/") if path.name != "figures")
    return {path.name.rpartition("_")[0]: path for path in directories}


def read_json(directory, name):
    return json.loads((directory / f"{name}.json").read_text())


def read_run_outputs(directory):
    """Return the outputs that must not depend on how a run was launched or interrupted."""
    summary = read_json(directory, "result")
    tensors = load_file(directory / "student.safetensors")
    return {
        **{key: summary[key] for key in ("accuracy", "pgr", "pgr_interval", "arms", "curves")},
        "student": {name: tensor.tolist() for name, tensor in tensors.items()},
        "predictions": (directory / "predictions.parquet").read_bytes(),
    }


def read_sweep_outputs(sweep):
    """Return each job's outputs. Fails if there is no job, since two empty results are equal."""
    directories = find_job_directories(sweep)
    assert directories, f"{sweep} contains no job directory"
    return {name: read_run_outputs(directory) for name, directory in directories.items()}


def assert_runs_close(directory, other):
    """Assert that two runs are equal, up to the order of summation."""
    actual, expected = read_run_outputs(directory), read_run_outputs(other)
    assert actual["accuracy"] == expected["accuracy"]
    tables = (pd.read_parquet(path / "predictions.parquet") for path in (directory, other))
    pd.testing.assert_frame_equal(*tables, rtol=1e-4, atol=1e-6)
    torch.testing.assert_close(actual["student"], expected["student"], rtol=1e-7, atol=1e-9)


def start_python(*arguments, cwd, **environment):
    """Start a Python process that can import these tests."""
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": str(ROOT)} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def start_w2s(*arguments, cwd, **environment):
    script = "from w2s_torch.cli.run import main; main()"
    return start_python("-c", script, *arguments, cwd=cwd, **environment)


def wait_for_exit(process, code=0):
    try:
        out, err = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == code, err
    return out, err
