"""The experiment tracker that the `logger` node of a config selects."""

from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from w2s_torch.cli.launch import get_output_directory, is_multirun, resolve_config
from w2s_torch.cli.settings import Settings
from w2s_torch.reporting.loggers import CsvLogger, Logger
from w2s_torch.utils.errors import check_choice
lazy from w2s_torch.reporting.wandb_run import WandbRun

_RESULT_KEYS = ("rows", "upload_inputs", "upload_student")
_KEYS = {"csv": (), "wandb": ("project", "entity", "group", "name", "tags", *_RESULT_KEYS)}


def read_logger(settings: Settings, *, has_result: bool) -> None:
    """Record which logger settings a job uses. `has_result` is false for an experiment."""
    reason = "this job logs only figures and tables"
    settings.read("logger", {} if has_result else dict.fromkeys(_RESULT_KEYS, reason))


def create_tracker(config: DictConfig) -> Logger:
    """Return the running job's tracker, a context manager.

    Raises:
        InputError: `logger` has an unknown kind or setting.
    """
    check_choice("logger.kind", config.logger.kind, _KEYS)
    for key in config.logger:
        check_choice("logger: the setting", key, ("kind", *_KEYS[config.logger.kind]))
    if config.logger.kind == "csv":
        return CsvLogger()

    values, hydra, directory = resolve_config(config), HydraConfig.get(), get_output_directory()
    logger_settings = values.pop("logger")
    del logger_settings["kind"]
    choices = hydra.runtime.choices.items()
    values["choices"] = {group: name for group, name in choices if group in values}
    overrides = [item for item in hydra.overrides.task if not item.startswith("logger")]
    defaults = {
        "name": " ".join(overrides) or directory.name,
        "job_type": hydra.job.name,
        "dir": directory,
    }
    if is_multirun():
        defaults["group"] = Path(hydra.runtime.cwd, hydra.sweep.dir).resolve().name
    return WandbRun(**logger_settings, config=values, defaults=defaults)
