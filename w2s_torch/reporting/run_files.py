"""Names, writing and reading of the files in a run's output directory."""

import json
from collections.abc import Callable
from pathlib import Path

import pyarrow as pa
from pyarrow import parquet

from w2s_torch.evaluation.summary import FORMAT, RunSummary
from w2s_torch.utils.errors import InputError
from w2s_torch.utils.files import write_json
from w2s_torch.utils.output_directory import MARKER_SUFFIX
lazy from w2s_torch.reporting import commands, pages, run_page

RESULT, PREDICTIONS, STUDENT = "result.json", "predictions.parquet", "student.safetensors"
PAGE, RUNS_TABLE = "report.html", "runs.parquet"
SETTINGS_CSV, SETTINGS_LATEX, FIGURE_DIRECTORY = "settings.csv", "settings.tex", "figures"
REVIEW = "review.csv"
RUN_FILES = (RESULT, PREDICTIONS, STUDENT, PAGE, REVIEW)
REPORT_FILES = (PAGE, RUNS_TABLE, SETTINGS_CSV, SETTINGS_LATEX)


def stage_run(
    staging: Path,
    summary: RunSummary,
    predictions: pa.Table | None,
    save_student: Callable[[Path], None],
) -> None:
    """Write a run's files. `result.json` is published last, so it marks a complete run.

    Args:
        staging: The staging directory of an `OutputDirectory`.
        summary: The run's summary.
        predictions: The predictions table, or None for synthetic rows.
        save_student: Writes the student to a path.
    """
    save_student(staging / STUDENT)
    if predictions is not None:
        parquet.write_table(predictions, staging / PREDICTIONS)
    write_page(staging, summary)
    write_json(staging / f"{RESULT}{MARKER_SUFFIX}", summary)


def read_command(run_directory: Path, summary: RunSummary) -> str | None:
    """Return the command that wrote the run in `run_directory`, or None if none is recorded."""
    overrides = None if summary.config is None else commands.read_overrides(run_directory)[0]
    return None if overrides is None else commands.format_command(overrides)


def write_page(run_directory: Path, summary: RunSummary) -> None:
    """Write the `report.html` of `summary` in `run_directory`."""
    page = run_page.render_run_page(summary, read_command(run_directory, summary))
    pages.write_html(run_directory / PAGE, page)


def read_result(run_directory: Path) -> RunSummary:
    """Read a run's `result.json`.

    Args:
        run_directory: The run's output directory.

    Returns:
        The run's summary.

    Raises:
        InputError: The file is missing, is not a result, or has a newer format.
    """
    path = run_directory / RESULT
    try:
        values = json.loads(path.read_text(encoding="utf-8"))
        if values["format"] <= FORMAT:
            return RunSummary.from_dict(values)
    except (OSError, ValueError, KeyError, TypeError, InputError) as error:
        raise InputError(f"{path} is missing, damaged or not a result ({error}).") from error
    raise InputError(f"{path} has format {values['format']}. Upgrade w2s_torch to read it.")
