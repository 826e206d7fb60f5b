"""One job of a sweep, which is skipped if its directory holds its finished results."""

import json
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from w2s_torch.reporting import run_files
from w2s_torch.sweeps.fit_cache import FitCache
from w2s_torch.sweeps.identity import JobIdentity
from w2s_torch.utils.file_digests import digest_files
from w2s_torch.utils.files import remove_partial_files, write_json
from w2s_torch.utils.launcher import limit_threads

RECORD = "job.json"
_RESULT_FILES = (run_files.RESULT, run_files.PREDICTIONS, run_files.STUDENT)


def complete_job(
    run_job: Callable[[FitCache], Any],
    identity: JobIdentity,
    output_directory: Path,
    sweep_directory: Path,
    thread_count: int,
) -> bool:
    """Run a job under a lock, unless it is finished, and record it in `job.json`.

    Args:
        run_job: Writes the results to `output_directory`. Its argument is the job's fit cache.
        identity: The job's identity. Results and checkpoints of another identity are not reused.
        output_directory: The job's directory, which must exist.
        sweep_directory: The directory whose `.fits/` holds the fits that jobs share.
        thread_count: The maximum number of threads.

    Returns:
        True if the job ran, and False if it was already finished.
    """
    with FileLock(output_directory / ".lock"):  # two launches may reach the same job
        if is_job_finished(identity, output_directory):
            return False
        checkpoint_directory = output_directory / ".resume"
        if _read_record(output_directory).get("identity") != identity.digest:
            shutil.rmtree(checkpoint_directory, ignore_errors=True)
        remove_partial_files(output_directory)
        record = {"format": 1, "identity": identity.digest, "threads": thread_count, "files": None}
        write_json(output_directory / RECORD, record)
        fit_cache = FitCache(
            sweep_directory / ".fits",
            checkpoint_directory,
            identity.code,
            identity.models,
            identity.digest,
        )
        with limit_threads(thread_count):
            run_job(fit_cache)
        record |= {
            "files": _digest_results(output_directory),
            "reused": fit_cache.reused,
            "resumed": fit_cache.resumed,
        }
        write_json(output_directory / RECORD, record)
        shutil.rmtree(checkpoint_directory, ignore_errors=True)
    return True


def is_job_finished(identity: JobIdentity, output_directory: Path) -> bool:
    """Return whether `output_directory` holds the unmodified results of the job `identity`."""
    record = _read_record(output_directory)
    is_same_job = record.get("identity") == identity.digest
    return is_same_job and record.get("files") == _digest_results(output_directory)


def _read_record(output_directory: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((output_directory / RECORD).read_bytes()))
    return {}


def _digest_results(output_directory: Path) -> dict[str, str]:
    paths = (output_directory / name for name in _RESULT_FILES)
    return {path.name: digest_files([path]) for path in paths if path.exists()}
