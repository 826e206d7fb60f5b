"""Identification of the input version that each job read, so that versions are never pooled."""

import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pyarrow import parquet

from w2s_torch.reporting import commands
from w2s_torch.reporting.jobs import FinishedJob
from w2s_torch.reporting.run_files import PREDICTIONS

_PATH_KEYS = ("data.path", "data.table")
_DIGEST_LENGTH = 8


@dataclass(frozen=True)
class InputVersion:
    """One version of the content of a data source.

    Attributes:
        name: The start of the `inputs` digest in `result.json`, or `unrecorded-N` without one.
        is_latest: Whether the source's most recent job read this content.
        last_used: When the last job on this content finished, in seconds since the epoch.
    """

    name: str
    is_latest: bool
    last_used: float

    @property
    def label(self) -> str:
        """The name, and whether it is the latest version."""
        return f"{self.name} ({'latest' if self.is_latest else 'earlier'})"

    def format_last_used(self) -> str:
        """Return `last_used` in local time."""
        return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(self.last_used))


def identify_inputs(jobs: list[FinishedJob]) -> dict[str, InputVersion]:
    """Return the input version of each finished job, by job name.

    Versions are compared among jobs that name the same data and models. A result without an
    `inputs` digest is compared by its recorded properties; see `_InputEvidence`.
    """
    sources: dict[Any, list[FinishedJob]] = defaultdict(list)
    for job in sorted(jobs, key=lambda job: job.finished_at):
        sources[_get_source_key(job)].append(job)
    versions = {}
    for members in sources.values():
        evidence: list[_InputEvidence] = []
        names = [_assign_version_name(job, evidence) for job in members]
        last_used = {name: job.finished_at for name, job in zip(names, members, strict=True)}
        for name, job in zip(names, members, strict=True):
            versions[job.name] = InputVersion(name, name == names[-1], last_used[name])
    return versions


def _get_source_key(job: FinishedJob) -> Any:
    """Return the settings that name the job's data and pretrained models.

    Without a `data` config, two jobs share a source only if all their settings are equal.
    """
    if job.summary.config is None:
        return job.name
    names = frozenset(
        (key, value)
        for key, value in job.config.items()
        if isinstance(value, str) and (key.startswith("data.") or ".module." in key)
    )
    return names or job.setting_key


def _assign_version_name(job: FinishedJob, earlier: list[_InputEvidence]) -> str:
    """Name the job's input version. Evidence of a new unrecorded one is appended to `earlier`."""
    if "compressed" in job.summary.data:  # the Gaussian model reads no file
        return "synthetic"
    if digest := job.summary.inputs:
        return str(digest)[:_DIGEST_LENGTH]
    evidence = _InputEvidence.from_job(job)
    index = next((i for i, other in enumerate(earlier) if other.matches(evidence)), len(earlier))
    if index == len(earlier):
        earlier.append(evidence)
    else:
        earlier[index].rows.update(evidence.rows)
    return f"unrecorded-{index + 1}"


@dataclass(frozen=True)
class _InputEvidence:
    """The properties of its input that a result without a digest records.

    Attributes:
        signature: The row count; and for input files, the classes and whether each file was
            modified after the job finished.
        rows: For input files, the label of each row and a given teacher's, by column and row.
    """

    signature: list[Any]
    rows: dict[tuple[str, int], Any]

    @classmethod
    def from_job(cls, job: FinishedJob) -> _InputEvidence:
        signature: list[Any] = [job.summary.data.get("rows")]
        rows: dict[tuple[str, int], Any] = {}
        if paths := [str(job.config[key]) for key in _PATH_KEYS if job.config.get(key)]:
            hydra = (commands.read_hydra_record(job.directory, "hydra") or {}).get("hydra", {})
            directory = Path(hydra.get("runtime", {}).get("cwd", "."))
            files = [directory / Path(path).expanduser() for path in paths]
            signature.append(job.summary.task)
            signature += [
                file.exists() and file.stat().st_mtime > job.finished_at for file in files
            ]
            if (path := job.directory / PREDICTIONS).is_file():
                columns = ["label"] if "weak" in job.summary.arms else ["label", "weak"]
                table = parquet.read_table(path, columns=["row", *columns]).to_pydict()
                for column in columns:
                    pairs = zip(table["row"], table[column], strict=True)
                    rows |= {(column, row): value for row, value in pairs}
        return cls(signature, rows)

    def matches(self, other: _InputEvidence) -> bool:
        return self.signature == other.signature and all(
            self.rows.get(key, value) == value for key, value in other.rows.items()
        )
