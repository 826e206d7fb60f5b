"""Plots of a metric of the Gaussian model over two settings, with the theorem's regions."""

from collections import defaultdict
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure

from w2s_torch.reporting.plots import phase_legends as legends
from w2s_torch.reporting.plots.phase_legends import Series
from w2s_torch.reporting.plots.style import ARM_LABELS, GRAY

_MISSING_COLOR = "#CFCFCF"
_CONTOUR_COLOR = "#7A3E9D"
_COLORMAP = ListedColormap(colormaps["YlGnBu"](np.linspace(0, 0.68, 256)))  # omits dark colors
_REGIME_COLORS = {"success": "#CDEBDD", "failure": "#F8DCCB"}
_CLEAN_THRESHOLD_STYLE: dict[str, Any] = {
    "color": GRAY,
    "linestyle": ":",
    "label": r"$u_\mathrm{clean}$",
}
_MAX_MARGIN = 1e3  # upper contour level, above every margin between exponents


def plot_diagram(axes: Axes, series: Series, x: str, y: str, regions: pd.DataFrame | None) -> None:
    """Plot a heatmap of the simulated mean, with contours of the prediction.

    Cells that were not simulated show the prediction and are marked with a dot.

    Args:
        axes: Axes to draw on.
        series: Sweep results. The student arm is plotted if present, otherwise the first arm.
        x: Column on the x axis.
        y: Column on the y axis.
        regions: The table of `ParameterGrid.compute_regions`, or None to omit the theorem.
    """
    series, colorbar_label = _select_arm(series)
    coordinates = series.table[[x, y]]
    simulated, predicted = series.get_column(), series.get_column("_predicted")
    displayed = series.get_displayed_values()

    xs, ys, values = _pivot_to_grid(coordinates, displayed)
    edges = _compute_cell_edges(xs, axes.get_xscale()), _compute_cell_edges(ys, axes.get_yscale())
    axes.pcolormesh(*edges, values, cmap=_COLORMAP, rasterized=True).set_gid(colorbar_label)
    axes.set(
        xlabel=legends.get_axis_label(x), ylabel=legends.get_axis_label(y), facecolor=_MISSING_COLOR
    )
    axes.set(xlim=xs[[0, -1]], ylim=ys[[0, -1]])
    axes.grid(False)
    legends.set_decimal_ticks(axes)
    if displayed.isna().any():
        legends.add_legend_patch(axes, "no value", color=_MISSING_COLOR)
    if (is_prediction_only := simulated.isna() & predicted.notna()).any():
        line_style: dict[str, Any] = {
            "color": "black",
            "marker": ".",
            "markersize": 2,
            "linestyle": "",
        }
        axes.plot(
            coordinates[x][is_prediction_only],
            coordinates[y][is_prediction_only],
            clip_on=False,
            **line_style,
        )
        legends.add_legend_line(axes, "prediction alone", **line_style)
    _annotate_interval(axes, series)
    if predicted.notna().any():
        levels = [0.6, 0.75, 0.9] if series.metric in ("accuracy", "agreement") else 4
        lines = axes.contour(
            *_pivot_to_grid(coordinates, predicted), levels, colors=_CONTOUR_COLOR, linewidths=0.7
        )
        axes.clabel(lines, fontsize=6.5)
        legends.add_legend_line(axes, "predicted", color=_CONTOUR_COLOR, linewidth=0.7)
    if regions is not None:
        _draw_theorem(axes, regions, x, y)


def plot_regimes(axes: Axes, series: Series, x: str, y: str, regions: pd.DataFrame) -> None:
    """Fill the regions of the paper's verdicts, and plot the metric of each cell as a marker.

    Simulated cells are circles, and cells that are only predicted are squares.

    Args:
        axes: Axes to draw on.
        series: Sweep results. The student arm is plotted if present, otherwise the first arm.
        x: Column on the x axis.
        y: Column on the y axis.
        regions: The table of `ParameterGrid.compute_regions`.
    """
    for outcome, sign in (("success", 1), ("failure", -1)):
        margin = regions["inside"].clip(upper=sign * regions["published"])
        color = _REGIME_COLORS[outcome]
        axes.contourf(*_pivot_to_grid(regions[[x, y]], margin), [0, _MAX_MARGIN], colors=color)
        legends.add_legend_patch(axes, f"theorem: {outcome}", color=color)
    _draw_threshold(axes, regions[[x, y]], regions["clean"], _CLEAN_THRESHOLD_STYLE)
    _draw_theorem(axes, regions, x, y)

    series, colorbar_label = _select_arm(series)
    values = series.get_displayed_values()
    for status, marker in (("simulated", "o"), ("predicted", "s")):
        cells = series.table[series.table["status"] == status]
        if len(cells):
            axes.scatter(
                cells[x],
                cells[y],
                c=values[cells.index],
                s=55,
                marker=marker,
                cmap=_COLORMAP,
                edgecolors="black",
                linewidths=0.4,
                clip_on=False,
                zorder=3,
                gid=colorbar_label,
            )
            legends.add_legend_line(axes, status, color=GRAY, marker=marker, linestyle="")
    _annotate_interval(axes, series)
    axes.set(xlabel=legends.get_axis_label(x), ylabel=legends.get_axis_label(y))
    axes.set_title(axes.get_title(), size=axes.title.get_fontsize(), pad=9)
    axes.tick_params(length=6)
    axes.grid(False)


def add_colorbars(figure: Figure) -> None:
    """Add one colorbar per metric to `figure`, with a scale shared by that metric's panels."""
    groups: dict[Any, list[Any]] = defaultdict(list)
    for mesh in (artist for axes in figure.axes for artist in axes.collections if artist.get_gid()):
        groups[mesh.get_gid()].append(mesh)
    for label, meshes in groups.items():
        values = np.ma.concatenate([mesh.get_array().ravel() for mesh in meshes]).compressed()
        is_fraction = not label.endswith(("survival", "contamination"))
        low = min(0.5, values.min(initial=1).round(1)) if is_fraction else 0
        for mesh in meshes:
            mesh.set_norm(Normalize(low, 1 if is_fraction else values.max(initial=0)))
        figure.colorbar(
            meshes[0], ax=[mesh.axes for mesh in meshes], label=label, aspect=30, pad=0.02
        )


def _select_arm(series: Series) -> tuple[Series, str]:
    """Return the rows of the student, or else of the first arm, and their colorbar label."""
    table = series.table
    arm = "student" if "student" in set(table["arm"]) else table["arm"].iloc[0]
    label = f"{ARM_LABELS[arm]}'s {legends.get_axis_label(series.metric)}"
    return series._replace(table=table[table["arm"] == arm]), label


def _annotate_interval(axes: Axes, series: Series) -> None:
    if np.isfinite(half_width := (series.get_column("_high") - series.get_column()).max()):
        note = f"95% intervals within ±{max(half_width, 0.001):.3f}"
        axes.annotate(
            note, (1, 0), (0, -36), "axes fraction", "offset points", ha="right", size=6.5
        )


def _pivot_to_grid(
    coordinates: pd.DataFrame, values: pd.Series
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    x, y = coordinates.columns
    grid = coordinates.assign(value=values).pivot(index=y, columns=x, values="value")
    return grid.columns.to_numpy(), grid.index.to_numpy(), np.ma.masked_invalid(grid.to_numpy())


def _compute_cell_edges(centers: np.ndarray, scale: str) -> np.ndarray:
    if scale == "log":
        return np.exp(_compute_cell_edges(np.log(centers), "linear"))
    padded = np.pad(centers.astype(float), 1, "reflect", reflect_type="odd")
    return (padded[1:] + padded[:-1]) / 2


def _draw_threshold(
    axes: Axes, coordinates: pd.DataFrame, margin: pd.Series, line_style: dict[str, Any]
) -> None:
    if margin.min() < 0 < margin.max():
        axes.contour(
            *_pivot_to_grid(coordinates, margin),
            [0],
            colors=line_style["color"],
            linestyles=line_style["linestyle"],
            linewidths=1.7,
        )
        legends.add_legend_line(axes, **line_style)


def _draw_theorem(axes: Axes, regions: pd.DataFrame, x: str, y: str) -> None:
    for name, margin in legends.get_hatch_margins(regions).items():
        hatch_style = legends.HATCH_STYLES[name]
        grid = _pivot_to_grid(regions[[x, y]], margin)
        region = axes.contourf(
            *grid, [1e-10, _MAX_MARGIN], colors="none", hatches=[hatch_style["hatch"]]
        )
        region.set(edgecolor=hatch_style["edgecolor"], linewidth=0)
        legends.add_legend_patch(axes, fill=False, **hatch_style)
    for name, line_style in legends.THRESHOLD_STYLES.items():
        _draw_threshold(axes, regions[[x, y]], regions[name], line_style)
