"""The logger interface, and the default logger, which writes curves as CSV."""

import csv
from collections.abc import Sequence
from pathlib import Path
from types import TracebackType
from typing import Any, ClassVar, Protocol, Self

lazy import pyarrow as pa

from w2s_torch.evaluation.summary import Curve, RunSummary
from w2s_torch.reporting.summary_values import extract_penalty_curves
lazy from w2s_torch.data.module import W2SData


class RunOutputs(Protocol):
    """The outputs of a run that a logger may read. `weak_to_strong` returns such an object."""

    @property
    def summary(self) -> RunSummary:
        """The run's metrics and settings."""

    @property
    def data(self) -> W2SData:
        """The dataset, whose raw inputs a logger uploads only on request."""

    @property
    def student(self) -> Any:
        """The fitted student, with a `save(path)` method."""

    def predictions(self) -> pa.Table:
        """Return the predictions table."""


class Logger:
    """Base class of the loggers, which are context managers around one job. It records nothing.

    Pass a logger to `weak_to_strong` as `tracker=` to receive curves while the fits run.

    Attributes:
        output_names: The usual paths that `stage_files` writes, to check before the job starts.
    """

    output_names: ClassVar[tuple[str, ...]] = ()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        return None

    def log_curve(self, name: str, curve: Curve) -> None:
        """Record a curve. A later call with the same `name` passes the extended curve.

        Args:
            name: The name of the fit.
            curve: All points so far. `step` counts optimizer updates.
        """

    def log_curves(self, summary: RunSummary) -> None:
        """Record all training and penalty curves in `summary`, including those of cached fits."""
        for name, curve in summary.curves.items():
            self.log_curve(name, curve)
        for arm, curve in extract_penalty_curves(summary).items():
            self.log_curve(f"{arm}_penalty", curve)

    def log(self, result: RunOutputs) -> None:
        """Record the outputs of a finished run."""
        self.log_curves(result.summary)

    def log_files(self, paths: Sequence[Path]) -> None:
        """Record the figures and tables among the output files `paths`."""

    def stage_files(self, staging: Path, result: RunOutputs | None) -> None:
        """Write this logger's output files, after a job has succeeded.

        Args:
            staging: The staging directory of the job's `OutputDirectory`.
            result: The run's outputs, or None for an experiment of several runs.
        """


class CsvLogger(Logger):
    """Writes `curves/NAME.csv` for each curve of a job."""

    output_names: ClassVar = tuple(
        f"curves/{arm}{suffix}.csv"
        for arm in ("weak", "student", "ceiling", "strong_clean")
        for suffix in ("", "_penalty")
    )

    def __init__(self) -> None:
        self.curves: dict[str, Curve] = {}

    def log_curve(self, name: str, curve: Curve) -> None:
        """Keep `curve` as the latest version of the curve `name`."""
        self.curves[name] = curve

    def stage_files(self, staging: Path, result: RunOutputs | None) -> None:
        """Write one row per point. A point without `step` gets its 1-based index."""
        if result is not None:
            self.log_curves(result.summary)
        for name, curve in self.curves.items():
            columns = dict.fromkeys(["step", *(key for point in curve for key in point)])
            path = staging / "curves" / f"{name}.csv"
            path.parent.mkdir(exist_ok=True)
            with path.open("w", newline="", encoding="utf-8") as file:
                writer = csv.DictWriter(file, columns)
                writer.writeheader()
                writer.writerows({"step": step, **point} for step, point in enumerate(curve, 1))
