"""Reconstruction of command lines from the records that Hydra writes in a job's directory."""

import math
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml


def read_hydra_record(directory: Path, name: str) -> Any:
    """Read `.hydra/NAME.yaml` in a job's directory.

    Args:
        directory: The job's output directory.
        name: `overrides`, `config` or `hydra`.

    Returns:
        The parsed content, or None if the file does not exist.
    """
    path = directory / ".hydra" / f"{name}.yaml"
    return yaml.load(path.read_bytes(), yaml.CSafeLoader) if path.is_file() else None


def read_overrides(run_directory: Path) -> tuple[list[str] | None, dict[str, Any]]:
    """Read the command-line arguments of the `w2s` job that wrote a run.

    Args:
        run_directory: The job's directory, or a subdirectory in which an experiment saved a run.

    Returns:
        The arguments after `w2s`, and the selected option of each config group. They are None and
        empty if `w2s` did not write the run.
    """
    is_job_directory = (run_directory / ".hydra").is_dir()
    job_directory = run_directory if is_job_directory else run_directory.absolute().parent
    hydra = (read_hydra_record(job_directory, "hydra") or {}).get("hydra")
    if not hydra or hydra["job"]["name"] != "w2s":
        return None, {}
    flags = [
        f"--config-dir={source['path']}"
        for source in hydra["runtime"]["config_sources"]
        if source["provider"] == "command-line"
    ]
    choices = hydra["runtime"]["choices"]
    group_choices = {group: option for group, option in choices.items() if "/" not in group}
    return [*flags, *read_hydra_record(job_directory, "overrides")], group_choices


def format_command(overrides: Sequence[str]) -> str:
    """Return the `w2s` command with the arguments `overrides`, quoted for a POSIX shell."""
    return shlex.join(["w2s", *overrides])


def format_sweep_commands(job_overrides: Sequence[Sequence[str]]) -> list[str]:
    """Format the commands that reproduce a set of jobs.

    Args:
        job_overrides: The command-line arguments of each job.

    Returns:
        One `w2s -m` command for each group of jobs that forms a complete grid, and one `w2s`
        command for each other job.
    """
    jobs_by_keys: dict[tuple[str, ...], dict[tuple[str, ...], None]] = {}
    for overrides in job_overrides:
        keys = tuple(item.partition("=")[0] for item in overrides)
        jobs_by_keys.setdefault(keys, {})[tuple(overrides)] = None
    commands = []
    for jobs in jobs_by_keys.values():
        columns = [list(dict.fromkeys(column)) for column in zip(*jobs, strict=True)]
        if len(jobs) > 1 and math.prod(map(len, columns)) == len(jobs):
            grid_overrides = (
                ",".join([first, *(item.partition("=")[2] for item in rest)])
                for first, *rest in columns
            )
            commands.append(format_command(["-m", *grid_overrides]))
        else:
            commands += map(format_command, jobs)
    return commands
