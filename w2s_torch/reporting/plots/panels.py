"""Axes helpers for the figures of the HTML reports.

A report is written for every job, so these figures use fixed margins and plain tick labels. A
layout engine and mathtext exponents would each double the rendering time.
"""

import textwrap
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from w2s_torch.reporting import formatting
from w2s_torch.reporting.plots import style
lazy from w2s_torch.reporting.setting_metrics import SettingMetrics

INCHES_PER_CHARACTER = 0.076
"""An upper estimate of the mean character width in tick labels."""


def create_panel(
    width: float = 4.8,
    height: float = 3.2,
    left: float = 0.7,
    bottom: float = 0.5,
    top: float = 0.1,
    right: float = 0.2,
) -> Axes:
    """Create a figure with one axes and fixed margins. All sizes are in inches.

    Args:
        width: Figure width.
        height: Figure height.
        left: Left margin.
        bottom: Bottom margin.
        top: Top margin.
        right: Right margin.

    Returns:
        The axes.
    """
    box = (left / width, bottom / height, 1 - (left + right) / width, 1 - (bottom + top) / height)
    axes = Figure(figsize=(width, height)).add_axes(box)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10]))
    return axes


def create_legend_panel(names: Sequence[str], title: str = "") -> tuple[Axes, dict[str, Any]]:
    """Create axes of the default size with space for a legend above them.

    Args:
        names: Legend labels, which determine the space reserved.
        title: Text above the legend, wrapped to the figure's width.

    Returns:
        The axes, and the keyword arguments for `Axes.legend`.
    """
    column_count = max(1, min(3, 72 // (max(map(len, names), default=0) + 6)))
    top = 0.15 + 0.18 * -(-len(names) // column_count)
    title_lines = textwrap.wrap(formatting.truncate_text(title, 200), 68)
    top += 0.16 * len(title_lines)
    placement = {"loc": "lower left", "bbox_to_anchor": (-0.02, 1), "borderaxespad": 0.2}
    axes = create_panel(height=3.1 + top, top=top)
    if title_lines:
        axes.figure.text(0.02, 0.99, style.escape_mathtext("\n".join(title_lines)), va="top")
    return axes, {**placement, "ncols": column_count}


def get_figure(axes: Axes) -> Figure:
    """Return the figure that contains `axes`."""
    return cast(Figure, axes.figure)


def stack_estimates(settings: Sequence[SettingMetrics], name: str) -> np.ndarray:
    """Collect one metric of several settings.

    Args:
        settings: The metrics of each setting.
        name: `gain`, `pgr`, or an arm for its accuracy.

    Returns:
        [3, settings] values, lower bounds and upper bounds, with NaN where undefined.
    """
    estimates = (metrics.get_estimate(name) for metrics in settings)
    return np.array([(value, *(bounds or (None, None))) for value, bounds in estimates], float).T


def configure_key_axis(axes: Axes, key: str, values: list[float]) -> None:
    """Configure the x axis for a swept key, with a log scale if that spaces it more evenly.

    Args:
        axes: Axes with their data already plotted.
        key: Config key, used as the axis label.
        values: Swept values.
    """
    x = np.array(sorted(set(values)), float)
    positions = x
    if (
        len(x) > 2
        and x[0] > 0
        and x[-1] / x[0] >= 4
        and _compute_max_relative_gap(np.log(x)) < _compute_max_relative_gap(x)
    ):
        set_log_scale(axes, "x")
        positions = np.log(x)
    if len(x) > 1 and np.diff(positions).min() >= np.ptp(positions) / 9:
        axes.set_xticks(x)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.7g}"))
    axes.set_xlabel(format_label(key))


def _compute_max_relative_gap(positions: np.ndarray) -> float:
    return np.diff(positions).max() / np.ptp(positions)


def set_log_scale(axes: Axes, axis_name: str) -> None:
    """Set a log scale on an axis, if its data is positive and not constant.

    Args:
        axes: Axes with their data already plotted.
        axis_name: "x" or "y".
    """
    axis = getattr(axes, f"{axis_name}axis")
    low, high = axis.get_data_interval()
    if not 0 < low < high:
        return
    axes.set(**{f"{axis_name}scale": "log"})
    is_narrow_range = high / low < 100
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if is_narrow_range else (1,), numticks=6))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: formatting.format_number(value)))


def set_percent_format(axis: Axis, unit: str = "%") -> None:
    """Format an axis of fractions as percentages.

    Args:
        axis: Axis to format.
        unit: Suffix of each tick label. Use "" for percentage points.
    """
    axis.set_major_formatter(
        FuncFormatter(lambda value, _: f"{round(100 * value, 6) + 0:g}{unit}".replace("-", "−"))
    )


def get_extended_arm_style(arm: str) -> dict[str, Any]:
    """Return an arm's `color`, `marker` and `label` plot keywords.

    Args:
        arm: A standard arm, or an extra arm of a method, whose color is derived from its name.
    """
    if arm in style.ARM_COLORS:
        return style.get_arm_style(arm)
    color = style.PALETTE[4 + sum(arm.encode()) % 3]  # the same in every figure
    return {"color": color, "marker": "v", "label": format_label(formatting.format_arm(arm))}


def format_label(text: object, width: int = 40) -> str:
    """Return `text` truncated to `width` characters, with mathtext escaped."""
    return style.escape_mathtext(formatting.truncate_text(text, width))
