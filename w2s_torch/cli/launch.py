"""The Hydra application that every command runs in."""

import functools
import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from w2s_torch.cli.errors import USER_ERRORS, exit_with_error
from w2s_torch.cli.settings import Settings, iter_leaves
from w2s_torch.cli.sweep_names import register_resolvers
from w2s_torch.cli.user_configs import find_user_keys
from w2s_torch.utils.errors import InputError

CONFIG_PACKAGE = "w2s_torch.conf"
_MULTIRUN_FLAGS = {"-m", "--multirun"}
_PATH_KEYS = ("path", "root", "table", "weights", "model", "input", "encoder", "runs")
_SWEEP_KEYS = ("launcher=", "hydra/launcher", "hydra/sweeper", "hydra.launcher", "hydra.sweep")


def launch_command(
    config_name: str,
    run_job: Callable[[DictConfig], Any],
    context: AbstractContextManager | None = None,
) -> None:
    """Run a job for each config that the command line composes.

    A user error exits with status 2 and a short message, unless `HYDRA_FULL_ERROR` is set.

    Args:
        config_name: The primary config in `CONFIG_PACKAGE`.
        run_job: Called with each config. Its return value goes to Hydra's sweeper.
        context: Entered once, around all jobs.
    """
    register_resolvers()
    # Hydra's parser rejects a -m between two overrides.
    arguments = map(_normalize_argument, sys.argv[1:])
    sys.argv[1:] = sorted(arguments, key=lambda argument: argument not in _MULTIRUN_FLAGS)
    handled_errors = () if "HYDRA_FULL_ERROR" in os.environ else USER_ERRORS

    @functools.wraps(run_job)
    def run_checked_job(config: DictConfig) -> Any:
        try:
            _check_sweep_keys()
            _resolve_input_paths(config)
            return run_job(config)
        except handled_errors as error:
            if is_multirun():
                raise
            exit_with_error(error)  # before Hydra prints its own line

    try:
        has_run_directory = any(argument.startswith("hydra.run.dir=") for argument in sys.argv)
        if has_run_directory and _MULTIRUN_FLAGS & set(sys.argv):
            raise InputError("hydra.run.dir has no effect with -m. Set hydra.sweep.dir.")
        # With this variable, Hydra raises an error instead of printing it.
        with patch.dict(os.environ, HYDRA_FULL_ERROR="1"), context or nullcontext():
            decorate = hydra.main(f"pkg://{CONFIG_PACKAGE}", config_name, version_base="1.3")
            decorate(run_checked_job)()
    except handled_errors as error:
        exit_with_error(error)
    except KeyboardInterrupt:
        sys.exit(130)


def is_multirun() -> bool:
    """Return whether the running job is part of a sweep."""
    return HydraConfig.get().mode == RunMode.MULTIRUN


def get_output_directory() -> Path:
    """Return the absolute output directory of the running job."""
    return Path(HydraConfig.get().runtime.output_dir)


def create_settings(config: DictConfig) -> Settings:
    """Return the running job's `Settings`, with the keys of its command line and own files."""
    given_keys: list[str] = []
    overrides = OverridesParser.create().parse_overrides(list(HydraConfig.get().overrides.task))
    for override in overrides:
        if not override.is_delete():
            key = (override.package or override.key_or_group).replace("/", ".")
            given_keys += (leaf for leaf, _ in iter_leaves(override.value(), key))
    unresolved: Any = OmegaConf.to_container(config)
    return Settings(resolve_config(config), given_keys, unresolved, find_user_keys(unresolved))


def resolve_config(config: DictConfig) -> dict[str, Any]:
    """Return `config` as plain containers, with its interpolations resolved."""
    values: Any = OmegaConf.to_container(config, resolve=True)
    return values


def _check_sweep_keys() -> None:
    """Refuse the launcher and the other settings of a sweep in a single run."""
    if is_multirun():
        return
    overrides = HydraConfig.get().overrides
    for override in (*overrides.hydra, *overrides.task):
        key, _, value = (text := override.lstrip("+")).partition("=")
        if text.startswith(_SWEEP_KEYS) and value != "null":
            raise InputError(f"{key} has no effect without -m. Add -m, or remove it.")


def _resolve_input_paths(config: DictConfig) -> None:
    """Under `hydra.job.chdir`, make input paths absolute from the original working directory."""
    if not HydraConfig.get().job.chdir:
        return
    for key, value in iter_leaves(resolve_config(config)):
        parent, _, name = key.rpartition(".")
        if value is None or parent.endswith("columns") or key.startswith("trainer."):
            continue
        if name in (*_PATH_KEYS, "name"):
            path = Path(hydra.utils.get_original_cwd(), Path(str(value)).expanduser())
            if name != "name" or any(path.glob("*config.json")):  # a name may be a hub's model
                OmegaConf.update(config, key, str(path))


def _normalize_argument(argument: str) -> str:
    """Quote a path that Hydra's grammar rejects, and allow any trainer key without a +."""
    key, separator, value = argument.partition("=")
    if not separator or key.startswith("-"):
        return argument
    if key.startswith("trainer."):
        key = f"++{key}"
    try:
        OverridesParser.create().parse_overrides([argument])
    except HydraException:
        if not value.startswith(("[", "{", "'", '"')):
            parts = value.split(",") if _MULTIRUN_FLAGS & set(sys.argv) else [value]
            value = ",".join(QuotedString(part, Quote.single).with_quotes() for part in parts)
    return f"{key}={value}"
