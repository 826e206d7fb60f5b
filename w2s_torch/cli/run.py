"""`w2s`: one weak → pseudolabel → strong run, a named experiment, or a sweep of either."""

import inspect
import tempfile

import hydra
from omegaconf import DictConfig, OmegaConf

from w2s_torch.cli.components import build_source, resolve_learner_config
from w2s_torch.cli.config_groups import register_learners
from w2s_torch.cli.instantiation import has_target
from w2s_torch.cli.job_outputs import open_job_outputs
from w2s_torch.cli.ladder import read_pair
from w2s_torch.cli.launch import create_settings, get_output_directory, is_multirun, launch_command
from w2s_torch.cli.settings import Settings
from w2s_torch.cli.sweep import SweepRunner
from w2s_torch.cli.tracking import create_tracker, read_logger
from w2s_torch.utils import cluster
from w2s_torch.utils.errors import InputError, check_choice, check_count
from w2s_torch.utils.output_directory import OutputDirectory
lazy from w2s_torch import Result
lazy from w2s_torch.cli.job import Job
lazy from w2s_torch.cli.single_run import run_single
lazy from w2s_torch.sweeps.fit_cache import FitCache

_TOP_LEVEL_KEYS = (
    "data",
    "weak",
    "strong",
    "method",
    "pseudolabels",
    "bias",
    "seed",
    "arms",
    "ceiling_split",
    "pool_holdout",
    "eval_every",
    "save_probs",
    "overwrite",
    "trainer",
    "logger",
    "study",
)


def main() -> None:
    """Run the `w2s` command."""
    register_learners()
    sweep = SweepRunner(_check_sweep_config, _run_primary, _run_secondary)
    launch_command(
        "config", lambda config: (sweep.run_job if is_multirun() else run_job)(config), sweep
    )


def run_job(config: DictConfig) -> None:
    """Run one job outside a sweep, write its output directory, and print its summary."""
    check_config(config)
    if cluster.is_secondary_rank(config.trainer):
        return _run_secondary(config)
    if result := _run_primary(config):
        print(result)
    print(f"Saved in {get_output_directory()}")


def check_config(config: DictConfig) -> None:
    """Validate what can be validated without importing torch.

    Raises:
        InputError: A key is unknown, or a value is invalid.
    """
    for key in config:
        if key not in _TOP_LEVEL_KEYS:
            raise InputError(
                f"{key!s} is not a setting. The top-level ones are: {', '.join(_TOP_LEVEL_KEYS)}."
            )
    check_count("seed", config.seed, minimum=0)
    check_choice("pseudolabels", config.pseudolabels, ("hard", "soft", "logits"))
    check_choice("ceiling_split", config.ceiling_split, ("pool", "clean"))
    check_choice("save_probs", config.save_probs, (True, False))
    check_choice("overwrite", config.overwrite, (True, False))
    if config.eval_every is not None:
        check_count("eval_every", config.eval_every)
    cluster.check_layout(config.trainer)
    settings = create_settings(config)
    if OmegaConf.is_interpolation(config, "weak"):
        _check_same_teacher(settings)
    build_source(settings)
    for role in ("weak", "strong"):
        resolve_learner_config(settings, role)


def _check_same_teacher(settings: Settings) -> None:
    """Refuse what `weak=same` cannot do."""
    if settings.get_value("weak._target_") == "w2s_torch.loop.Auto":
        raise InputError("weak=same cannot be used with strong=auto. Set weak=logistic.")


def _check_sweep_config(config: DictConfig) -> None:
    """Call `check_config`, and log a refused job as a failed run of the sweep's group."""
    try:
        check_config(config)
    except Exception:
        if not cluster.is_secondary_rank(config.trainer):
            with create_tracker(config):
                raise
        raise


def _run_primary(config: DictConfig, fit_cache: FitCache | None = None) -> Result | None:
    """Compute and write the outputs, as rank 0. An experiment returns None."""
    with create_tracker(config) as tracker:
        with open_job_outputs(config, "w2s") as outputs:
            outputs.check_names(tracker.output_names)
            result = _dispatch_job(Job(create_settings(config), outputs, tracker, fit_cache))
            tracker.stage_files(outputs.staging, result)
        if result is None:
            directory = get_output_directory()
            tracker.log_files([path for path in outputs.published if path.parent == directory])
        else:
            tracker.log(result)
    return result


def _run_secondary(config: DictConfig) -> None:
    """Compute and discard the outputs, in another process that an external launcher started."""
    with tempfile.TemporaryDirectory() as directory, OutputDirectory(directory) as outputs:
        _dispatch_job(Job(create_settings(config), outputs))


def _dispatch_job(job: Job) -> Result | None:
    """Run a single run or the experiment of `study`. Either stages its own files."""
    settings, study = job.settings, job.settings.get_value("study")
    read_logger(settings, has_result=not has_target(study))
    for key in ("overwrite", "study._target_"):
        settings.read(key)
    if not has_target(study):
        if study:
            read_pair(settings)
        return run_single(job)
    arguments = dict(study)
    for name, value in arguments.items():
        if not has_target(value):  # the experiment reads its own components
            settings.read(f"study.{name}")
    run_study = hydra.utils.get_object(arguments.pop("_target_"))
    try:
        inspect.signature(run_study).bind(job, **arguments)
    except TypeError as error:
        raise InputError(f"in study: {error}. --cfg job lists the settings.") from None
    run_study(job, **arguments)
    return None
