from contextlib import nullcontext

import numpy as np
import pytest

from tests.sweeps.helpers import (
    SimulatedKill,
    find_job_directories,
    make_arrays,
    skip_html_rendering,
)
from w2s_torch.learners.descent import Descent
from w2s_torch.sweeps import fit_cache


@pytest.fixture
def data(tmp_path):
    """The overrides for a small embeddings file, which is `e.npz` in `tmp_path`."""
    np.savez(tmp_path / "e.npz", **make_arrays())
    return "data=file", f"data.path={tmp_path / 'e.npz'}"


@pytest.fixture
def sweep(run_cli, data, tmp_path):
    """Runs a sweep of that file below `tmp_path`. The result has `directory` and `jobs`."""

    def launch(*overrides, directory_name="sweep", check=True, render_html=False):
        directory = tmp_path / directory_name
        directory_override = f"hydra.sweep.dir={directory}"
        with nullcontext() if render_html else skip_html_rendering():
            finished = run_cli("w2s", "-m", directory_override, *data, *overrides, check=check)
        finished.directory, finished.jobs = directory, find_job_directories(directory)
        return finished

    return launch


@pytest.fixture
def updates(monkeypatch):
    """Counts gradient updates, with a checkpoint at every curve point. Raises at `kill_at`."""

    class Counter:
        count, kill_at = 0, None

    def count_update(self, batch):
        if Counter.count == Counter.kill_at:
            Counter.kill_at = None
            raise SimulatedKill
        Counter.count += 1
        return update(self, batch)

    update = Descent.compute_loss
    monkeypatch.setattr(Descent, "compute_loss", count_update)
    monkeypatch.setattr(fit_cache.CacheEntry, "is_due", True)
    return Counter
