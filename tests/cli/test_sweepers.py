"""The objective that a job returns to a sweeper that proposes values."""

import sys

import pytest
from hydra.core.plugins import Plugins
from hydra.plugins.sweeper import Sweeper

from w2s_torch.reporting.run_files import read_command, read_result

SWEEPER = "hydra_plugins.halving.HalvingSweeper"


class HalvingSweeper(Sweeper):
    """Proposes alpha = 8, 4, 2, one job at a time, and selects the smallest objective."""

    __module__ = "hydra_plugins.halving"  # Hydra instantiates plugins only from this namespace
    objectives = None

    def __init__(self, **_):
        pass

    def setup(self, *, hydra_context, task_function, config):
        self.launcher = Plugins.instance().instantiate_launcher(
            hydra_context=hydra_context, task_function=task_function, config=config
        )

    def sweep(self, arguments):
        HalvingSweeper.objectives = objectives = []
        for index, alpha in enumerate((8, 4, 2)):
            (job,) = self.launcher.launch([[*arguments, f"strong.solver.alpha={alpha}"]], index)
            objectives.append(job.return_value)
        return min(objectives)


@pytest.fixture
def run_sweeper(run_cli, file_data, monkeypatch):
    monkeypatch.setitem(Plugins.instance().class_name_to_class, SWEEPER, HalvingSweeper)
    monkeypatch.setitem(sys.modules, HalvingSweeper.__module__, sys.modules[__name__])
    overrides = ("weak=ridge", "strong=ridge", f"hydra.sweeper._target_={SWEEPER}")
    return lambda *more: run_cli("w2s", "-m", *file_data, *overrides, *more, check=False)


def read_summaries(tmp_path):
    """Return the summaries of the sweep's jobs, by decreasing alpha."""
    summaries = [read_result(path.parent) for path in tmp_path.glob("multirun/*/*/result.json")]
    return sorted(summaries, key=lambda summary: -summary.config["strong"]["solver"]["alpha"])


def test_sweeper_receives_the_pseudolabel_loss_of_new_and_of_kept_jobs(run_sweeper, tmp_path):
    for kept_count in (0, 3):
        outcome = run_sweeper()
        assert (outcome.code, outcome.out.count("(kept)")) == (0, kept_count)
        summaries = read_summaries(tmp_path)
        assert HalvingSweeper.objectives == [summary.objective for summary in summaries]
    assert len(set(HalvingSweeper.objectives)) == 3
    assert (summaries[0].objective_name, summaries[0].sizes.held_out) == ("pseudolabel_loss", 4)
    job_directory = next(tmp_path.glob("multirun/*/*/result.json")).parent
    assert read_command(job_directory, summaries[0]).endswith(" pool_holdout=0.1")


def test_validation_split_replaces_the_held_out_pool_rows(run_sweeper, tmp_path):
    assert run_sweeper("data.n_validation=10").code == 0
    summaries = read_summaries(tmp_path)
    assert HalvingSweeper.objectives == [summary.objective for summary in summaries]
    assert (summaries[0].objective_name, summaries[0].sizes.held_out) == ("validation_error", None)


def test_grid_sweep_holds_out_no_rows(run_cli, file_data, tmp_path):
    run_cli("w2s", "-m", *file_data, "weak=ridge", "strong=ridge", "strong.solver.alpha=1")
    (summary,) = read_summaries(tmp_path)
    assert summary.objective is None and summary.sizes.m == 90 - 30 - 22


def test_sweeper_error_is_not_reported_as_a_lost_job(run_sweeper):
    outcome = run_sweeper("pool_holdout=0")
    assert outcome.code == 2 and outcome.err.startswith("error: The sweeper failed")
    assert "No job of this sweep has an objective" in outcome.err


def test_failed_jobs_are_reported_in_place_of_the_sweeper_error(run_sweeper):
    outcome = run_sweeper("data.m=-1")
    assert HalvingSweeper.objectives == [None] * 3
    assert outcome.code == 2 and "and 2 more jobs failed: data.m=-1" in outcome.err
