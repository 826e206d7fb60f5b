"""The manifest that lists the outputs of w2s_torch in a directory."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

lazy import yaml
lazy from pyarrow import parquet

from w2s_torch.utils.write_policy import compute_file_digest

MANIFEST = ".w2s-outputs.json"

type Manifest = dict[str, dict[str, Any]]

_READ_ERRORS = (OSError, ValueError, LookupError, TypeError, AttributeError)


def read_manifest(directory: Path) -> Manifest:
    """Return the `command` and `sha256` of each output in `directory`, by relative path.

    Version 0.1 wrote no manifest. Its outputs are recognized by the content of their index files.
    """
    with suppress(*_READ_ERRORS):
        files = json.loads((directory / MANIFEST).read_bytes())["files"]
        return {name: entry for name, entry in files.items() if is_contained(name)}
    return {
        name: {"command": command, "sha256": digest}
        for command, name in _recognize_outputs(directory)
        if is_contained(name) and (digest := compute_file_digest(directory / name))
    }


def is_contained(name: str) -> bool:
    """Return whether the path `name` stays inside the directory that it is relative to."""
    return not PurePath(name).anchor and ".." not in PurePath(name).parts


def read_hydra_record(path: Path) -> dict[str, Any] | None:
    """Return the `hydra` node of the YAML file at `path`, if a w2s_torch command wrote it."""
    if path.is_file():
        with suppress(*_READ_ERRORS, yaml.YAMLError):
            record = yaml.load(path.read_bytes(), yaml.CSafeLoader)["hydra"]
            return record if record["job"]["name"].startswith("w2s") else None
    return None


def _recognize_outputs(directory: Path) -> Iterator[tuple[str, str]]:
    """Yield the command and the relative path of the outputs in a directory with no manifest."""
    yield from (("w2s", name) for name in _recognize_run(directory))
    if (directory / "runs.parquet").is_file():
        with suppress(*_READ_ERRORS):
            columns = parquet.read_schema(directory / "runs.parquet").names
            if columns[:4] in (["folder"], ["folder", "status", "error", "command"]):
                yield from (("w2s", name) for name in ("runs.parquet", "report.html"))
    if record := read_hydra_record(directory / ".hydra" / "hydra.yaml"):
        command = record["job"]["name"]
        names = [f".hydra/{name}.yaml" for name in ("config", "hydra", "overrides")]
        choices = record.get("runtime", {}).get("choices", {})
        if stem := "phase" if command == "w2s-phase" else choices.get("experiment"):
            names += [f"{stem}.{suffix}" for suffix in ("csv", "png", "pdf")]
            names += [f"curves/{arm}.csv" for arm in ("weak", "student", "ceiling", "strong_clean")]
            for run in ("probe", "ntk", "finetune", "real", "control"):
                names += [f"{run}/{name}" for name in _recognize_run(directory / run)]
        yield from ((command, name) for name in names)


def _recognize_run(directory: Path) -> list[str]:
    with suppress(*_READ_ERRORS):
        summary = json.loads((directory / "result.json").read_bytes())
        if {"format", "accuracy", "pgr"} <= summary.keys():
            curves = [*summary["curves"], *(f"{arm}_penalty" for arm in summary["arms"])]
            names = ["student.safetensors", "predictions.parquet", "report.html", "result.json"]
            return [*(f"curves/{curve}.csv" for curve in curves), *names]
    return []
