"""The figure of `experiment=bridge_pretrained`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from w2s_torch.reporting.plots import style

_STUDENT_LABELS = {
    "theory": "probe,\npredicted",
    "ntk": "LoRA,\nlinearized",
    "lora": "LoRA",
    "full": "whole\nmodel",
}


def plot_students(tables: Mapping[str, pd.DataFrame]) -> Figure:
    """Plot each student's accuracy, beside its fit on true labels and the teacher's accuracy.

    Args:
        tables: The results of `compare_students`, by panel title.

    Returns:
        A figure with a panel for each table. A student is annotated with its PGR, if it is defined.
    """
    figure = style.create_figure(columns=len(tables), panel_size=(5.4, 4.0))
    for axes, (title, table) in zip(figure.axes, tables.items(), strict=True):
        _draw_panel(axes, table)
        axes.set_title(title)
    has_unreliable = not all(table["pgr_reliable"].all() for table in tables.values())
    figure.suptitle(
        "Each number is the student's PGR against the best ceiling"
        + "\n† unreliable: too few test rows for this gap" * has_unreliable
    )
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


def _draw_panel(axes: Axes, table: pd.DataFrame) -> None:
    positions = np.arange(len(table))
    for arm in ("ceiling", "student"):
        axes.plot(positions, table[arm], linestyle="none", markersize=7, **style.get_arm_style(arm))
    teacher_style: dict[str, Any] = {**style.get_arm_style("weak"), "marker": None}
    axes.axhline(table["weak"].iloc[0], linestyle="--", **teacher_style)
    for position, (_, row) in enumerate(table.iterrows()):
        if not np.isnan(row["pgr"]):
            text = f"{row['pgr']:.2f}{'' if row['pgr_reliable'] else '†'}"
            axes.annotate(text, (position, row["student"]), (7, -3), textcoords="offset points")
    axes.set_xticks(positions, [_STUDENT_LABELS.get(name, name) for name in table.index])
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set(xlim=(-0.5, len(table) - 0.4), ylabel="test accuracy")
