"""The `study._target_` of each `experiment=`: it reads the settings, and stages the outputs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from w2s_torch import FineTune, Learner, Result
from w2s_torch.cli.components import (
    build_learner,
    load_data,
    read_learner,
    read_source,
    select_teacher,
)
from w2s_torch.cli.job import Job
from w2s_torch.cli.settings import Settings
from w2s_torch.cli.single_run import UNUSED_REASON, RunComponents
from w2s_torch.cli.trainer_settings import read_trainer
from w2s_torch.experiments import bridge, random_errors, real_theory, width
from w2s_torch.learners import MLP
from w2s_torch.loop.runner import FitRunner
from w2s_torch.reporting.plots import forecast as forecast_figures
from w2s_torch.reporting.plots import network_figures, style
from w2s_torch.reporting.run_files import RUN_FILES
from w2s_torch.sources.raw import RawSource
from w2s_torch.utils.distributed import SINGLE_PROCESS, ProcessGroup
from w2s_torch.utils.errors import InputError, check_count

_SUFFIXES = ("csv", "png", "pdf")
_BRIDGE_STUDENT_KEYS = {"probe": "strong", "ntk": "study.ntk", "finetune": "study.finetune"}


def run_bridge(job: Job, ntk: object, finetune: object) -> None:
    """Run `experiment=bridge`. `ntk` and `finetune` are the configs of two of its students."""
    job.outputs.check_names(f"bridge.{suffix}" for suffix in _SUFFIXES)
    job.outputs.check_names(f"{name}/{file}" for name in _BRIDGE_STUDENT_KEYS for file in RUN_FILES)
    runs = {
        name: RunComponents.read(job.settings, key) for name, key in _BRIDGE_STUDENT_KEYS.items()
    }
    trainer = read_trainer(job.settings)
    job.settings.check_unused(UNUSED_REASON)
    results = job.launch(_compute_bridge, trainer)
    for name, result in results.items():
        result.summary.inputs = runs[name].compute_inputs_digest()
        result.summary.config = runs[name].describe(result)
        result.stage_files(job.outputs.staging / name, job.settings.read("save_probs"))
    table = bridge.tabulate_heads(results)
    _write_table(table, job.outputs.staging / "bridge.csv")
    with style.use_style():
        style.save_figure(network_figures.plot_bridge(table), job.outputs.staging / "bridge")


def _compute_bridge(
    settings: Settings, *, group: ProcessGroup, **options: Any
) -> dict[str, Result]:
    students = {}
    for name, key in _BRIDGE_STUDENT_KEYS.items():
        components = RunComponents.read(settings, key)
        data, weak = components.load(group)
        students[name] = data, components.strong
    return bridge.compare_heads(weak, students, group=group, **components.options, **options)


def run_width(job: Job, widths: Sequence[int], trials: int) -> None:
    """Run `experiment=width`, with `trials` initializations at each of the `widths`."""
    settings = job.settings
    check_count("study.trials", trials)
    job.outputs.check_names(f"width.{suffix}" for suffix in _SUFFIXES)
    strong = read_learner(settings, "strong", {"module.width": "study.widths replaces it"})
    arguments = strong.get_settings() if isinstance(strong, FineTune) else {}
    if not isinstance(arguments.get("module"), MLP):
        raise InputError("experiment=width needs strong=finetune, with the network mlp.")
    source, trainer = read_source(settings), read_trainer(settings, is_distributable=False)
    if isinstance(source, RawSource):
        settings.mark_unused("data.weak", "experiment=width fits no teacher")
    settings.check_unused("experiment=width does not read it")
    data = load_data(source, build_learner(settings, "weak"), strong, SINGLE_PROCESS)
    table = width.measure_linearization_gap(
        data, arguments["module"], arguments["solver"], widths, trials, **trainer
    )
    _write_table(table, job.outputs.staging / "width.csv")
    with style.use_style():
        style.save_figure(network_figures.plot_width(table), job.outputs.staging / "width")


def _write_table(table: pd.DataFrame, path: Path) -> None:
    """Write `table` as CSV, and print its means by the first index level."""
    table.to_csv(path)
    print(table.groupby(level=0, sort=False).mean().to_string(float_format="{:.4f}".format))


def run_real_theory(
    job: Job, sizes: Sequence[int] | None, penalties: Sequence[float], trials: int
) -> None:
    """Run `experiment=real_theory`. The arguments are those of `compare_ridge_forecast`."""
    settings = job.settings
    real_theory.check_grid(sizes, penalties, trials)
    job.outputs.check_names(f"real_theory.{suffix}" for suffix in _SUFFIXES)
    strong = _read_ridge_student(settings)
    torch.manual_seed(seed := settings.read("seed"))  # for a user-defined network
    weak, source = read_learner(settings, "weak"), read_source(settings)
    trainer = read_trainer(settings, is_distributable=False)
    pseudolabels = settings.read("pseudolabels")
    settings.check_unused("experiment=real_theory does not read it")
    data = load_data(source, weak, strong, SINGLE_PROCESS)
    table = real_theory.compare_ridge_forecast(
        data,
        select_teacher(settings, data, weak),
        strong,
        sizes=sizes,
        penalties=penalties,
        trials=trials,
        pseudolabels=pseudolabels,
        seed=seed,
        runner=FitRunner(data.task, trainer, fit_cache=job.fit_cache, tracker=job.tracker),
    )
    table.to_csv(job.outputs.staging / "real_theory.csv", index=False)
    with style.use_style():
        figure = forecast_figures.plot_forecast(table)
        style.save_figure(figure, job.outputs.staging / "real_theory")
    errors = (100 * table["error"].abs()).groupby(table["m"]).agg(["mean", "max"])
    print("The prediction's error over the penalties, in points of accuracy:")
    print(errors.to_string(float_format="{:.2f}".format))


def _read_ridge_student(settings: Settings) -> Learner:
    """Return `strong`, which must be a student that the forecast models."""
    strong = build_learner(settings, "strong")
    real_theory.check_student(strong)
    names = settings.get_value("strong.solver").keys() - {"_target_"}
    reason = "experiment=real_theory fits its own students, at study.penalties"
    settings.read("strong", {f"solver.{name}": reason for name in names})
    return strong


def run_random_errors(job: Job) -> None:
    """Run `experiment=random_errors`, into the subdirectories `real` and `control`."""
    job.outputs.check_names(f"{name}/{file}" for name in ("real", "control") for file in RUN_FILES)
    components = RunComponents.read(job.settings)
    trainer = read_trainer(job.settings)
    job.settings.check_unused(UNUSED_REASON)
    inputs_digest = components.compute_inputs_digest()
    results = job.launch(_compute_random_errors, trainer)
    results["real"].summary.config = components.describe(results["real"])
    for name, result in results.items():
        result.summary.inputs = inputs_digest
        result.stage_files(job.outputs.staging / name, job.settings.read("save_probs"))
        print(f"{name}: {result}\n")


def _compute_random_errors(
    settings: Settings, *, group: ProcessGroup, **options: Any
) -> dict[str, Result]:
    components = RunComponents.read(settings)
    data, weak = components.load(group)
    options |= components.options | {"seed": settings.read("seed"), "group": group}
    return random_errors.compare_random_errors(data, weak, components.strong, **options)
