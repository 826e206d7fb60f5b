"""Predefined W&B workspace for the keys that `WandbRun` logs."""

from typing import Any

import wandb
import wandb_workspaces.reports.v2 as panels
import wandb_workspaces.workspaces as workspaces

from w2s_torch.reporting import formatting
from w2s_torch.reporting.wandb_run import has_login, is_online
from w2s_torch.theory import ARMS
from w2s_torch.utils.errors import InputError


def save_dashboard(project: str, entity: str | None, name: str) -> str:
    """Save the workspace as a new view of a W&B project.

    Args:
        project: W&B project name.
        entity: W&B user or team, or None for the account's default.
        name: Name of the view.

    Returns:
        The URL of the view.

    Raises:
        InputError: If W&B is offline, no user is logged in, or the request fails.
    """
    if not (is_online() and has_login()):
        raise InputError(
            "Saving a dashboard needs a W&B account: run `wandb login`, with WANDB_MODE unset. "
            "For a local HTML report instead, run w2s-report runs=DIRECTORY."
        )
    try:
        return build_workspace(project, entity or wandb.Api().default_entity or "", name).save().url
    except wandb.Error as error:
        raise InputError(
            f"W&B did not save the dashboard: {error} Check project={project} and entity."
        ) from error


def build_workspace(project: str, entity: str, name: str) -> workspaces.Workspace:
    """Build the workspace locally, which requires no W&B account.

    Args:
        project: W&B project name.
        entity: W&B user or team.
        name: Name of the view.

    Returns:
        The unsaved workspace.
    """
    pool_size = panels.Config("sizes.m")
    accuracy = {arm: f"accuracy/{arm}" for arm in ARMS}
    sections: dict[str, list[Any]] = {
        "Pool size": [
            _make_scatter_plot("PGR against m", pool_size, "pgr", log_x=True),
            _make_scatter_plot("Gain against m", pool_size, "gain", log_x=True),
            *(
                _make_scatter_plot(
                    f"Accuracy against m: {formatting.format_arm(arm)}", pool_size, key, log_x=True
                )
                for arm, key in accuracy.items()
            ),
        ],
        "Methods": [
            _make_bar_plot("Gain over the teacher", ["gain"]),
            _make_bar_plot("Mean of per-run PGR", ["pgr"]),
            _make_bar_plot("Accuracy", list(accuracy.values())),
            _make_scatter_plot("PGR against the teacher's accuracy", accuracy["weak"], "pgr"),
        ],
        "Models": [
            _make_scatter_plot(
                "Student accuracy against ceiling accuracy",
                accuracy["ceiling"],
                accuracy["student"],
            ),
            _make_bar_plot("Mean of per-run PGR, by weak and strong model", ["pgr"], "model_pair"),
            _make_bar_plot("Gain, by weak and strong model", ["gain"], "model_pair"),
        ],
        "Theory": [
            panels.MediaBrowser(title="Phase diagram", media_keys=["figures/phase"]),
            _make_scatter_plot(
                "Measured against predicted", "theory/accuracy/student", accuracy["student"]
            ),
        ],
        "Training": [
            _make_curve_plot("Test accuracy", "student", "test_accuracy"),
            _make_curve_plot("Agreement with the teacher", "student", "teacher_agreement"),
            _make_curve_plot("Test accuracy", "ceiling", "test_accuracy"),
            *(_make_curve_plot("Loss", arm, "loss") for arm in ARMS),
        ],
        "Each run": [
            panels.MediaBrowser(title="Arms", media_keys=["figures/arms"]),
            panels.MediaBrowser(title="Spectrum", media_keys=["figures/spectrum"]),
            panels.WeavePanelSummaryTable(table_name="disagreements"),
        ],
    }
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name=name,
        sections=[
            workspaces.Section(name=title, panels=content, is_open=True)
            for title, content in sections.items()
        ],
    )


def _make_scatter_plot(
    title: str, x: str | panels.Config, y: str, log_x: bool = False
) -> panels.ScatterPlot:
    x_metric = panels.SummaryMetric(x) if isinstance(x, str) else x
    return panels.ScatterPlot(title=title, x=x_metric, y=panels.SummaryMetric(y), log_x=log_x)


def _make_curve_plot(title: str, arm: str, metric: str) -> panels.LinePlot:
    return panels.LinePlot(
        title=f"{title}: {formatting.format_arm(arm)}",
        x=f"{arm}/step",
        y=[f"{arm}/{metric}"],
        title_x="optimizer step",
    )


def _make_bar_plot(title: str, keys: list[str], group_key: str = "recipe") -> panels.BarPlot:
    return panels.BarPlot(
        title=title,
        metrics=[panels.SummaryMetric(key) for key in keys],
        groupby=panels.Config(group_key),
        groupby_aggfunc="mean",
        groupby_rangefunc="stderr",
    )
