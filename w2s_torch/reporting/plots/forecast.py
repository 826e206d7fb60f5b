"""Figure of measured and predicted accuracy on real features."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from w2s_torch.reporting.plots import style

_MAX_CURVES = 4


def plot_forecast(table: pd.DataFrame) -> Figure:
    """Plot measured and predicted accuracy against m and the penalty, and their difference.

    Args:
        table: One row per point of a complete (m, penalty) grid, with columns `m`, `penalty`,
            `measured`, `standard_error`, `predicted` and `error`.

    Returns:
        A figure with three panels.
    """
    figure = style.create_figure(columns=3, panel_size=(3.7, 3.3))
    size_axes, penalty_axes, error_axes = figure.axes
    _plot_curves(size_axes, table, "m", "penalty", "penalty {:g}")
    size_axes.set(xscale="log", xlabel="pseudolabeled rows, m", ylabel="test accuracy")
    _plot_curves(penalty_axes, table, "penalty", "m", "m = {:,}")
    min_penalty = min(table["penalty"][table["penalty"] > 0], default=1.0)
    penalty_axes.set_xscale("symlog", linthresh=min_penalty, linscale=0.7)
    penalty_axes.set_xlabel("penalty ÷ total variance")

    error_points = 100 * table["error"]
    error_axes.axhline(0, color=style.GRAY, linewidth=0.8)
    error_axes.plot(table["m"], error_points, "o", color=style.GRAY, alpha=0.6)
    error_axes.set(
        xscale="log", xlabel="pseudolabeled rows, m", ylabel="predicted − measured, points"
    )
    error_axes.set_title(
        f"Error: mean {error_points.abs().mean():.1f}, largest {error_points.abs().max():.1f}"
    )
    figure.suptitle("A ridge student: measured (points, ± 2 standard errors) and predicted (lines)")
    return figure


def _plot_curves(
    axes: Axes, table: pd.DataFrame, x_column: str, group_column: str, label_format: str
) -> None:
    values = np.sort(table[group_column].unique())
    selected_values = values[
        np.unique(np.linspace(0, len(values) - 1, _MAX_CURVES).round().astype(int))
    ]
    for value, color in zip(selected_values, style.PALETTE, strict=False):
        group = table[table[group_column] == value]
        axes.plot(
            group[x_column], group["predicted"], color=color, label=label_format.format(value)
        )
        axes.errorbar(
            group[x_column], group["measured"], 2 * group["standard_error"], fmt="o", color=color
        )
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.legend()
