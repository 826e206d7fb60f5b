"""The logger that records one job as one Weights & Biases run."""

import os
import shlex
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import pandas as pd
import wandb

from w2s_torch.evaluation.summary import Curve, RunSummary
from w2s_torch.reporting import formatting, run_page
from w2s_torch.reporting.loggers import Logger, RunOutputs
from w2s_torch.reporting.plots import run_figures, style
from w2s_torch.reporting.run_files import STUDENT
from w2s_torch.reporting.summary_values import flatten_metrics, get_model_name
from w2s_torch.utils.errors import check_choice, check_count
lazy from w2s_torch.reporting.disagreements import get_raw_input, select_disagreements

_THUMBNAIL_SIZE = (256, 256)
_VARIABLE_NAMES = {"group": "WANDB_RUN_GROUP"}  # every other key NAME has WANDB_NAME
# The console is not sent by default, because a message may quote a user's row.
_SETTINGS = {"console": "off", "silent": True, "save_code": False}


def is_online() -> bool:
    """Return whether the user's W&B settings allow network access."""
    return wandb.setup().settings.mode in ("online", "shared", "run")


def has_login() -> bool:
    """Return whether W&B has credentials, without prompting or contacting the service."""
    return wandb.login(prompt=False, verify=False)


def _omit_environment_keys(defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `defaults` whose W&B environment variable is unset."""
    return {
        key: value
        for key, value in defaults.items()
        if not os.environ.get(_VARIABLE_NAMES.get(key, f"WANDB_{key.upper()}"))
    }


@dataclass
class WandbRun(Logger):
    """A context manager that opens a W&B run and always closes it.

        with WandbRun(project="w2s") as run:
            run.log(weak_to_strong(data, tracker=run))

    With `tracker=run`, curves are sent while the fits run; otherwise `log` sends them.
    Without a login the run is written offline, and the command that uploads it is printed.

    Attributes:
        project, entity, group, name, tags, config, job_type: As in `wandb.init`.
            One left unset comes from its W&B environment variable, such as `WANDB_PROJECT`.
        directory: The parent of W&B's `wandb/` directory.
        defaults: Arguments of `wandb.init` that apply if neither the attribute nor the variable
            is set. `project` and `job_type` default to "w2s".
        rows: The maximum row count of the table of disagreements, test rows first.
        upload_inputs: Add those rows' texts or images, and their ids.
        upload_student: Add the saved student, as an artifact.
    """

    project: str | None = None
    _: KW_ONLY
    entity: str | None = None
    group: str | None = None
    name: str | None = None
    tags: Sequence[str] = ()
    config: dict[str, Any] = field(default_factory=dict)
    job_type: str | None = None
    directory: str | Path | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)
    rows: int = 1000
    upload_inputs: bool = False
    upload_student: bool = False

    def __post_init__(self) -> None:
        check_count("logger.rows", self.rows, minimum=0)
        check_choice("logger.upload_inputs", self.upload_inputs, (True, False))
        check_choice("logger.upload_student", self.upload_student, (True, False))

    def __enter__(self) -> Self:
        lacks_login = is_online() and wandb.run is None and not has_login()
        arguments = _omit_environment_keys({"project": "w2s", "job_type": "w2s", **self.defaults})
        explicit_arguments = {
            key: getattr(self, key) for key in ("project", "entity", "group", "name", "job_type")
        }
        for key, value in (explicit_arguments | {"dir": self.directory}).items():
            if value is not None:
                arguments[key] = str(value)  # Hydra reads group=7 as a number
        tags = self.tags if isinstance(self.tags, list | tuple) else [self.tags]
        self.run = wandb.init(
            **arguments,
            tags=list(map(str, tags)) or None,
            config=self.config,
            mode="offline" if lacks_login else None,
            reinit="create_new",
            settings=wandb.Settings(**_omit_environment_keys(_SETTINGS)),
        )
        self._last_points: dict[str, tuple[int, dict[str, float]]] = {}
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self.run.offline:
            sync_command = shlex.join(["wandb", "sync", str(Path(self.run.dir).parent)])
            message = f"W&B logged offline. Upload after `wandb login` with: {sync_command}"
        else:
            message = "W&B is disabled." if self.run.disabled else f"W&B run: {self.run.url}"
        self.run.finish(exit_code=int(error is not None))
        print(message, file=sys.stderr)

    def log_curve(self, name: str, curve: Curve) -> None:
        """Send the unsent values of `curve` as NAME/METRIC, against NAME/step or NAME/penalty."""
        if curve and name not in self._last_points:
            x_key = f"{name}/penalty" if "penalty" in curve[0] else f"{name}/step"
            self.run.define_metric(f"{name}/*", step_metric=x_key)
        last_index, sent = self._last_points.get(name, (0, {}))
        for index in range(last_index, len(curve)):  # the last point may have new test metrics
            point = curve[index]
            if unsent := {key: value for key, value in point.items() if sent.get(key) != value}:
                unsent["step"] = point.get("step", index + 1)
                self.run.log({f"{name}/{key}": value for key, value in unsent.items()})
            self._last_points[name], sent = (index, dict(point)), {}

    def log(self, result: RunOutputs) -> None:
        """Send a run's curves, metrics, figures, HTML report and table of disagreements.

        Args:
            result: The return value of `weak_to_strong`.
        """
        summary = result.summary
        self.log_curves(summary)
        self._update_config(summary)
        self.run.summary.update(flatten_metrics(summary, "/"))
        figures = run_figures.plot_run(summary)
        page = run_page.render_run_page(summary, figures=figures)
        with tempfile.TemporaryDirectory() as temporary_directory:
            media: dict[str, Any] = {"report": wandb.Html(page, inject=False)}
            for name, figure in figures.items():
                (path,) = style.save_figure(figure, Path(temporary_directory, name), ["png"])
                media[f"figures/{name}"] = wandb.Image(str(path))
            if result.data.pool.index is not None:
                media["disagreements"] = self._build_disagreement_table(result)
            self.run.log(media)
        if self.upload_student:
            result.student.save(path := Path(self.run.dir).parent / STUDENT)
            self.run.log_artifact(path, name=f"student-{self.run.id}", type="model")

    def log_files(self, paths: Sequence[Path]) -> None:
        """Send each NAME.png in `paths` as figures/NAME, and each NAME.csv as tables/NAME."""
        figures = {
            f"figures/{path.stem}": wandb.Image(str(path))
            for path in paths
            if path.suffix == ".png"
        }
        tables = {
            f"tables/{path.stem}": wandb.Table(dataframe=pd.read_csv(path))
            for path in paths
            if path.suffix == ".csv"
        }
        self.run.log(figures | tables)

    def _update_config(self, summary: RunSummary) -> None:
        """Add the keys that the dashboard groups by, and the config's effective values."""
        values = {
            "sizes": summary.sizes.to_dict(),
            "recipe": formatting.format_recipe(summary),
            "model_pair": " → ".join(get_model_name(summary, role) for role in ("weak", "strong")),
            "learners": {name: arm.learner for name, arm in summary.arms.items()},
        }
        effective_config = (summary.config or {}).items()
        values |= {key: value for key, value in effective_config if key in self.config}
        self.run.config.update(values, allow_val_change=True)

    def _build_disagreement_table(self, result: RunOutputs) -> wandb.Table:
        table = select_disagreements(result.predictions())
        self.run.summary["disagreements_total"] = len(table)
        columns = table.slice(0, self.rows).to_pydict()
        if not self.upload_inputs:
            columns.pop("id", None)
        elif result.data.raw_inputs is not None:
            items = (get_raw_input(result.data, row, _THUMBNAIL_SIZE) for row in columns["row"])
            columns["input"] = [
                item if isinstance(item, str) else wandb.Image(item) for item in items
            ]
        rows = [list(row) for row in zip(*columns.values(), strict=True)]
        return wandb.Table(columns=list(columns), data=rows)
