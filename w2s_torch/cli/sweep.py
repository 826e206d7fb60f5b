"""`w2s -m`: a failed job does not stop the others, and the sweep ends by writing its report."""

import json
import sys
import traceback
import uuid
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from hydra.plugins.launcher import Launcher
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
lazy from joblib import cpu_count, effective_n_jobs

from w2s_torch.cli.components import build_learner, build_source
from w2s_torch.cli.errors import USER_ERRORS, exit_with_error, format_error
from w2s_torch.cli.instantiation import has_target, iter_target_nodes
from w2s_torch.cli.job_outputs import open_job_outputs
from w2s_torch.cli.ladder import check_models, format_pair_override
from w2s_torch.cli.launch import create_settings, get_output_directory
from w2s_torch.cli.sweep_names import compute_config_digest, find_swept_keys, select_swept_overrides
from w2s_torch.utils import cluster
from w2s_torch.utils.errors import InputError
from w2s_torch.utils.files import is_disk_full, set_error_filename, write_json
from w2s_torch.utils.output_directory import OutputDirectory
from w2s_torch.utils.output_manifest import read_hydra_record
from w2s_torch.utils.write_policy import WritePolicy
lazy from w2s_torch.reporting import write_report
lazy from w2s_torch.reporting.run_files import REPORT_FILES, RESULT, read_result
lazy from w2s_torch.sweeps.fit_cache import FitCache
lazy from w2s_torch.sweeps.identity import (
    JobIdentity,
    compute_code_digest,
    compute_inputs_digest,
    compute_model_digests,
)
lazy from w2s_torch.sweeps.jobs import complete_job, is_job_finished
lazy from w2s_torch.utils.launcher import limit_threads

FAILURE = "failure.json"
_GRID_SWEEPER = "hydra._internal.core_plugins.basic_sweeper.BasicSweeper"
_TUNING_POOL_HOLDOUT = 0.1


class SweepStartCallback(Callback):
    """Passes the config of the whole sweep to its `SweepRunner`, before the first job.

    Args:
        runner: From the resolver `w2s.sweep_runner`. None outside a sweep.
    """

    def __init__(self, runner: SweepRunner | None) -> None:
        self.runner = runner

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        """Call `SweepRunner.start`, and exit if it refuses the sweep."""
        assert self.runner is not None
        try:
            self.runner.start(config)
        except InputError as error:  # Hydra would convert it to a warning
            exit_with_error(error)


class SweepRunner:
    """A context manager around one launch of a command, which has no effect without `-m`.

    A launcher may pickle it to other processes and machines.

    Args:
        check_config: Raises if a job's config is invalid.
        run_primary: Runs a job as rank 0, with a fit cache, and writes its output directory.
        run_secondary: Runs a job in another process that an external launcher started.
    """

    def __init__(
        self,
        check_config: Callable[[DictConfig], None],
        run_primary: Callable[[DictConfig, FitCache], Any],
        run_secondary: Callable[[DictConfig], None],
    ) -> None:
        self._check_config = check_config
        self._run_primary, self._run_secondary = run_primary, run_secondary
        self._launch_id = uuid.uuid4().hex
        self._swept_keys: list[str] = []
        self._report_directory: Path | None = None
        self._overwrite = False

    def start(self, config: DictConfig) -> None:
        """Record what the jobs and the report need from the config of the whole sweep.

        Raises:
            InputError: `study.models` is invalid, or the write policy refuses a file of the sweep.
        """
        check_models(config)
        self._swept_keys = find_swept_keys(config)
        if not cluster.is_secondary_rank(config.trainer):
            directory = _get_sweep_directory(config.hydra)
            policy = WritePolicy(overwrite=config.overwrite)
            record = directory / "multirun.yaml"  # Hydra writes it next
            policy.check_path(record, _is_sweep_record(record, config))
            OutputDirectory(directory, policy).check_names(REPORT_FILES)
            self._report_directory, self._overwrite = directory, config.overwrite

    def run_job(self, config: DictConfig) -> float | None:
        """Run one job unless it is finished, and print its accuracies or record its failure.

        Returns:
            For Hydra's sweeper, the `objective` of the job's summary, whether the job ran now or
            in an earlier launch. None if the job failed or has no objective.
        """
        directory, overrides = get_output_directory(), list(HydraConfig.get().overrides.task)
        name = self._get_job_name()
        is_primary = not cluster.is_secondary_rank(config.trainer)
        try:
            _set_default_pool_holdout(config)
            self._check_config(config)
            has_run = self._complete_job(config, is_primary)
        except Exception as error:
            if is_disk_full(error):  # the remaining jobs would train, and then fail too
                exit_with_error(error)
            if is_primary:
                prefix = "" if isinstance(error, USER_ERRORS) else f"{type(error).__name__}: "
                failure = {
                    "format": 1,
                    "error": prefix + format_error(error),
                    "traceback": traceback.format_exc(),
                    "job": name,
                    "overrides": overrides,
                    "launch": self._launch_id,
                }
                write_json(directory / FAILURE, failure)
            return None
        if not is_primary:
            return None
        (directory / FAILURE).unlink(missing_ok=True)
        print(f"{name}: {_format_metrics(directory)}{'' if has_run else ' (kept)'}", flush=True)
        return read_objective(directory)

    def _get_job_name(self) -> str:
        """Return the running job's swept overrides, with a ladder's pair as `weak -> strong`."""
        overrides = select_swept_overrides(HydraConfig.get().overrides.task, self._swept_keys)
        return " ".join(map(format_pair_override, overrides)) or "The job"

    def _complete_job(self, config: DictConfig, is_primary: bool) -> bool:
        """Run this process's part of an unfinished job, and return whether it ran."""
        identity, directory = _compute_identity(config), get_output_directory()
        if is_primary:
            sweep_directory = _get_sweep_directory(HydraConfig.get())
            run_job = partial(self._record_and_run, config)
            return complete_job(run_job, identity, directory, sweep_directory, _get_thread_count())
        if is_job_finished(identity, directory):
            return False
        with limit_threads(_get_thread_count()):
            self._run_secondary(config)
        return True

    def _record_and_run(self, config: DictConfig, fit_cache: FitCache) -> None:
        """Publish `.hydra/` first, so that the report lists a killed job as unfinished."""
        if any("module" in config[role] for role in ("weak", "strong")):  # it may take hours
            number = HydraConfig.get().job.num + 1
            print(f"[{number}] {self._get_job_name()} started", file=sys.stderr, flush=True)
        if not any((get_output_directory() / name).exists() for name in (".hydra", RESULT)):
            with open_job_outputs(config, "w2s"):
                pass
        self._run_primary(config, fit_cache)

    def __enter__(self) -> Self:
        """Make this runner the argument of `SweepStartCallback`."""
        OmegaConf.register_new_resolver(
            "w2s.sweep_runner",
            lambda mode: self if mode == RunMode.MULTIRUN else None,
            replace=True,
        )
        return self

    def __exit__(self, error_type: object, error: BaseException | None, trace: object) -> None:
        """Write the report, and raise if a job, the launcher or the sweeper failed."""
        directory = self._report_directory
        is_interrupted = not isinstance(error, Exception | None)
        if directory is None or is_interrupted or isinstance(error, HydraException):
            return
        if is_disk_full(error):
            return set_error_filename(error, directory)
        failures = _read_failures(directory, self._launch_id)
        has_only_failures = failures and not any(directory.rglob(RESULT))
        try:
            with redirect_stdout(None) if has_only_failures else nullcontext():
                print(f"Report: {write_report(directory, self._overwrite)}")
        except USER_ERRORS:
            if not (error or failures):  # otherwise, report the earlier error
                raise
        unexpected_error = None if isinstance(error, USER_ERRORS) else error
        if unexpected_error and _is_launcher_error(unexpected_error):
            raise ChildProcessError(
                f"The launcher lost a job: {format_error(unexpected_error)}\n"
                "Finished jobs are kept, and the same command runs the rest."
            ) from error
        if failures:
            other_count = len(failures) - 1
            others = f" and {other_count} more job{'s' * (other_count > 1)}" * (other_count > 0)
            raise InputError(f"{failures[0]['job']}{others} failed: {failures[0]['error']}")
        if unexpected_error:
            objectives = (read_objective(path.parent) for path in directory.glob(f"*/{RESULT}"))
            has_objective = any(objective is not None for objective in objectives)
            hint = "" if has_objective else "\nNo job of this sweep has an objective to optimize."
            raise InputError(
                f"The sweeper failed: {format_error(unexpected_error)}{hint}"
            ) from error


def read_objective(output_directory: Path) -> float | None:
    """Return the `objective` of a job's summary, or None if it has no summary or no objective."""
    if not (output_directory / RESULT).exists():  # an experiment writes other files
        return None
    return read_result(output_directory).get("objective")


def _is_sweep_record(path: Path, config: DictConfig) -> bool:
    """Return whether `path` is a sweep's `multirun.yaml`, or the start of that of `config`.

    Hydra does not write it atomically, so a kill or a full disk can truncate it.
    """
    if read_hydra_record(path) is not None:
        return True
    return path.is_file() and OmegaConf.to_yaml(config).encode().startswith(path.read_bytes())


def _set_default_pool_holdout(config: DictConfig) -> None:
    """Hold out pool rows if the sweeper is not Hydra's grid, and the job has no other objective."""
    is_tuned = HydraConfig.get().sweeper["_target_"] != _GRID_SWEEPER
    is_experiment = "_target_" in (config.study or {})
    has_validation_split = config.data.get("n_validation")
    if is_tuned and config.pool_holdout is None and not (is_experiment or has_validation_split):
        config.pool_holdout = _TUNING_POOL_HOLDOUT


def _compute_identity(config: DictConfig) -> JobIdentity:
    settings = create_settings(config)
    targets = {node["_target_"] for node in iter_target_nodes(settings.values)}
    user_objects = [
        hydra.utils.get_object(name) for name in targets if not name.startswith("w2s_torch.")
    ]
    learners = [(role, build_learner(settings, role)) for role in ("weak", "strong")]
    for name, node in (settings.get_value("study") or {}).items():
        if has_target(node) and "module" in node:  # a further student, with its own network
            learners.append(("strong", build_learner(settings, f"study.{name}")))
    source = build_source(settings)
    return JobIdentity(
        compute_code_digest(user_objects),
        compute_inputs_digest(source, learners),
        compute_config_digest(config, resolve=True),
        compute_model_digests(source, learners),
    )


def _get_thread_count() -> int:
    """Return the number of cores divided by the number of jobs that the launcher runs at once."""
    launcher = HydraConfig.get().launcher
    if "cpus_per_task" in launcher:
        return launcher.cpus_per_task or 1
    return max(cpu_count() // effective_n_jobs(launcher.get("n_jobs", 1)), 1)


def _get_sweep_directory(hydra_config: Any) -> Path:
    return Path(hydra_config.runtime.cwd, hydra_config.sweep.dir)


def _is_launcher_error(error: BaseException) -> bool:
    """Return whether `error` passed through the launcher, rather than arising in the sweeper."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(isinstance(frame.f_locals.get("self"), Launcher) for frame in frames)


def _read_failures(sweep_directory: Path, launch_id: str) -> list[dict[str, Any]]:
    failures = []
    for path in sorted(sweep_directory.rglob(FAILURE)):
        with suppress(OSError, ValueError):
            failures.append(json.loads(path.read_bytes()))
    return [failure for failure in failures if failure.get("launch") == launch_id]


def _format_metrics(output_directory: Path) -> str:
    if not (output_directory / RESULT).exists():
        return "finished"
    accuracy = read_result(output_directory).accuracy
    metrics = {arm: accuracy[arm] for arm in ("weak", "student", "ceiling")}
    metrics["objective"] = read_objective(output_directory)
    parts = [f"{name} {value:.3f}" for name, value in metrics.items() if value is not None]
    return ", ".join(parts) or "finished"
