"""Discovery of the finished, failed and unfinished jobs below a directory."""

import json
import os
import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from pyarrow import parquet

from w2s_torch.evaluation import chance
from w2s_torch.evaluation.summary import RunSummary
from w2s_torch.reporting import commands, formatting
from w2s_torch.reporting.run_files import PREDICTIONS, RESULT, read_result
from w2s_torch.reporting.summary_values import flatten_mapping, flatten_metrics

FAILURE = "failure.json"
_IGNORED_CONFIG_KEYS = ("logger", "overwrite", "save_probs", "study")


@dataclass(frozen=True, kw_only=True)
class Job:
    """One job's output directory.

    Attributes:
        directory: Its path.
        name: Its path relative to the directory that was searched.
        status: `finished`, `failed`, `unfinished` or `unreadable`.
        overrides: The arguments after `w2s`; None for a run saved from Python.
        error: The reason why the job has no result.
        traceback: The traceback of a failed job.
    """

    directory: Path
    name: str
    status: str
    overrides: list[str] | None = None
    error: str | None = None
    traceback: str | None = None

    @property
    def command(self) -> str | None:
        """The command that runs this job alone."""
        return None if self.overrides is None else commands.format_command(self.overrides)

    @cached_property
    def parsed_overrides(self) -> dict[str, Any]:
        """The overrides by key, with JSON scalars parsed and other values left as strings."""
        items = (item.lstrip("+~").partition("=") for item in self.overrides or ())
        return _normalize_settings({key: _parse_value(value) for key, _, value in items})

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Every known setting of the job, by dotted key."""
        return self.parsed_overrides


@dataclass(frozen=True, kw_only=True)
class FinishedJob(Job):
    """A job with a readable `result.json`.

    Attributes:
        summary: The content of that file.
        choices: The selected option of each config group, such as {"strong": "ridge"}.
    """

    summary: RunSummary
    choices: dict[str, Any] = field(default_factory=dict)
    status: str = "finished"

    @cached_property
    def config(self) -> dict[str, Any]:
        """The config values that can change the result, by dotted key."""
        return _normalize_settings(flatten_mapping(self.summary.config or {}))

    @cached_property
    def setting_key(self) -> frozenset[tuple[str, Any]]:
        """The items of `config` other than seeds."""
        return frozenset(item for item in self.config.items() if not is_seed_key(item[0]))

    @cached_property
    def finished_at(self) -> float:
        """The modification time of `result.json`, in seconds since the epoch."""
        return (self.directory / RESULT).stat().st_mtime

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The overrides, choices, config and recipe. An unset size is the run's row count."""
        values, sizes = self.choices | self.config, self.summary.sizes
        row_counts = {"data.m": sizes.m, "data.n": sizes.n, "data.n_test": sizes.n_test}
        values |= {key: count for key, count in row_counts.items() if values.get(key) is None}
        return self.parsed_overrides | values | {"recipe": formatting.format_recipe(self.summary)}

    def read_test_rows(self) -> np.ndarray | None:
        """Return the input indices of the test rows, or None without a predictions file."""
        if not (path := self.directory / PREDICTIONS).is_file():
            return None
        table = parquet.read_table(path, columns=["row"], filters=[("split", "=", "test")])
        return table["row"].to_numpy()


def is_seed_key(key: str) -> bool:
    """Return whether the dotted config `key` names a seed."""
    return key.rpartition(".")[2] == "seed"


def find_jobs(root: Path) -> list[Job]:
    """Find every job at or below a directory, skipping hidden directories.

    Args:
        root: The directory to search.

    Returns:
        The jobs, in natural order of their paths.
    """
    jobs = []
    for path, subdirectories, _ in os.walk(root):
        visible = (name for name in subdirectories if not name.startswith("."))
        subdirectories[:] = sorted(visible, key=_get_natural_sort_key)
        directory = Path(path)
        name = directory.relative_to(root).as_posix()
        try:
            job = _read_job(directory, name)
        except (OSError, ValueError, LookupError, TypeError, yaml.YAMLError) as error:
            message = f"{type(error).__name__}: {error}"
            job = Job(directory=directory, name=name, status="unreadable", error=message)
        if job:
            jobs.append(job)
    return jobs


def _read_job(directory: Path, name: str) -> Job | None:
    if (directory / FAILURE).is_file():
        failure = json.loads((directory / FAILURE).read_bytes())
        details = {key: failure[key] for key in ("overrides", "error", "traceback")}
        return Job(directory=directory, name=name, status="failed", **details)
    if (directory / RESULT).is_file():
        return _read_finished_job(directory, name)
    config = commands.read_hydra_record(directory, "config") or {}
    is_single_run = "study" in config and "_target_" not in (config["study"] or {})
    if "strong" in config and is_single_run:
        return Job(
            directory=directory,
            name=name,
            status="unfinished",
            overrides=commands.read_hydra_record(directory, "overrides"),
            error="It has no result.json: it was stopped or refused, or it is still running.",
        )
    return None


def _read_finished_job(directory: Path, name: str) -> FinishedJob:
    summary = read_result(directory)
    # These raise on malformed values, which makes this job unreadable and spares the report.
    flatten_metrics(summary)
    formatting.format_recipe(summary)
    if summary.student_at_chance is None and summary.predicted_classes is None:  # version 0.1
        chance.mark_at_chance(summary, chance.estimate_at_chance(summary))
    has_config = summary.config is not None
    overrides, choices = commands.read_overrides(directory) if has_config else (None, {})
    return FinishedJob(
        directory=directory,
        name=name,
        overrides=overrides,
        choices=_normalize_settings(choices),
        summary=summary,
    )


def _normalize_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Drop the keys that cannot change a result, and make lists hashable as JSON strings."""
    return {
        key: json.dumps(value) if isinstance(value, list) else value
        for key, value in settings.items()
        if key.partition(".")[0] not in _IGNORED_CONFIG_KEYS
    }


def _parse_value(text: str) -> Any:
    try:
        value = json.loads(text)
    except ValueError:
        return text
    return text if isinstance(value, dict) else value


def _get_natural_sort_key(name: str) -> list[str]:
    """Return a key under which "2" sorts before "10"."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]
