"""Figures that compare a linear probe, a linearized network and a finetuned network."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator, PercentFormatter

from w2s_torch.reporting.plots import style

METRIC_LABELS = {
    "trained_gap": "scores, against the linearization trained alike",
    "linearization_gap": "scores, against the expansion at the final weights",
    "kernel_drift": "kernel, against the initial one",
    "weight_movement": "weights, against the initial ones",
}
_HEAD_LABELS = {"probe": "linear probe", "ntk": "linearized", "finetune": "finetuned"}


def plot_bridge(table: pd.DataFrame) -> Figure:
    """Plot the accuracy of each arm and the PGR, for each kind of head.

    Args:
        table: One row per head (`probe`, `ntk`, `finetune`), with a column per arm and `pgr`,
            `pgr_low` and `pgr_high`. Undefined values are NaN.

    Returns:
        A figure with two panels.
    """
    figure = style.create_figure(columns=2)
    accuracy_axes, pgr_axes = figure.axes
    positions = np.arange(len(table))
    for arm in ("ceiling", "student", "strong_clean"):
        accuracy_axes.plot(
            positions, table[arm], linestyle="none", markersize=6, **style.get_arm_style(arm)
        )
    teacher_style: dict[str, Any] = {**style.get_arm_style("weak"), "marker": None}
    accuracy_axes.axhline(table["weak"].iloc[0], linestyle="--", **teacher_style)
    accuracy_axes.yaxis.set_major_formatter(PercentFormatter(1))
    accuracy_axes.set_ylabel("test accuracy")
    figure.legend(loc="outside lower center", ncols=4)

    color = style.ARM_COLORS["student"]
    pgr_axes.vlines(positions, table["pgr_low"], table["pgr_high"], color=color)
    pgr_axes.plot(positions, table["pgr"], "o", color=color, markersize=6)
    pgr_axes.axhline(0, color=style.GRAY, linewidth=0.8)
    for position in positions[table["pgr"].isna()]:
        pgr_axes.text(position, 0, "undefined", ha="center", va="bottom", color=style.GRAY)
    pgr_axes.set_ylabel("PGR, with 95% interval")
    for axes in figure.axes:
        axes.set_xticks(positions, [_HEAD_LABELS[head] for head in table.index])
        axes.set_xlim(-0.5, len(table) - 0.5)
    figure.suptitle("One teacher and one pool, three kinds of student")
    return figure


def plot_width(table: pd.DataFrame) -> Figure:
    """Plot the linearization metrics against hidden width, as mean and range over trials.

    Args:
        table: Indexed by width and trial, with a column for each key of `METRIC_LABELS`.

    Returns:
        A figure with one panel.
    """
    figure = style.create_figure(panel_size=(5.6, 3.8))
    axes, by_width = figure.axes[0], table.groupby("width")
    mean, low, high = by_width.mean(), by_width.min(), by_width.max()
    for name, label in METRIC_LABELS.items():
        (line,) = axes.loglog(mean.index, mean[name], "o-", label=label)
        axes.fill_between(
            mean.index, low[name], high[name], color=line.get_color(), alpha=0.2, lw=0
        )
    axes.set_xticks(mean.index, [f"{size:,}" for size in mean.index])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{100 * value:g}%"))
    axes.set(xlabel="hidden width", ylabel="relative distance after training")
    axes.set_title("How far a trained MLP is from its linearization")
    axes.legend()
    return figure
