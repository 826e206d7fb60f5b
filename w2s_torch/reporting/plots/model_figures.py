"""Figures of a sweep over weak and strong models."""

from collections import defaultdict
from itertools import batched
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.lines import Line2D

from w2s_torch.reporting import formatting
from w2s_torch.reporting.model_grid import ModelGrid, rank_models
from w2s_torch.reporting.plots import panels, style

_LINE_STYLES = (("-", "o"), ("--", "^"), (":", "D"), ("-.", "v"))
_MODEL_LABEL_WIDTH = 24


def batch_grids(grids: list[ModelGrid]) -> list[list[ModelGrid]]:
    """Split `grids` into batches for `plot_student_against_ceiling`, each on the same data."""
    grids_by_data: dict[tuple[Any, ...], list[ModelGrid]] = defaultdict(list)
    for grid in grids:
        data_values = (value for key, value in grid.values.items() if key.split(".")[0] == "data")
        grids_by_data[tuple(data_values)].append(grid)
    return [
        list(batch)
        for members in grids_by_data.values()
        for batch in batched(members, len(_LINE_STYLES), strict=False)
    ]


def plot_student_against_ceiling(grids: list[ModelGrid]) -> Axes:
    """Plot each student's accuracy against its own ceiling's, as in Burns et al. (2023).

    Each teacher has a color and each grid a line style. The legend gives each grid's median PGR
    over its pairs of different models.

    Args:
        grids: One batch of `batch_grids`.

    Returns:
        The axes.
    """
    teachers, students = rank_models(grids, "weak"), rank_models(grids, "strong")
    labels = _make_model_labels([*teachers, *students])
    palette = colormaps["viridis"](np.linspace(0, 0.8, len(teachers)))
    legend_height = 0.17 * (len(teachers) + 2 * len(grids) + 2)
    top = 0.25 + 0.04 * max(len(labels[name]) for name in students)
    axes = panels.create_panel(9, top + max(3.9, 0.7 + legend_height), top=top, right=3.7)
    handles = [Line2D([], [], color="black", linewidth=1, label="ceiling: true labels")]
    for (teacher, accuracy), color in zip(teachers.items(), palette, strict=True):
        axes.plot(accuracy, accuracy, "s", color=color, mfc="white", markersize=7, zorder=3)
        label = f"teacher {labels[teacher]} ({accuracy:.1%})"
        handles.append(Line2D([], [], color=color, marker="s", mfc="white", label=label))
        for grid, (line_style, marker) in zip(grids, _LINE_STYLES, strict=False):
            cells = [metrics for (weak, _), metrics in grid.cells.items() if weak == teacher]
            if not cells:
                continue
            cells.sort(key=lambda metrics: metrics.accuracy["ceiling"])
            x = [metrics.accuracy["ceiling"] for metrics in cells]
            mean, low, high = panels.stack_estimates(cells, "student")
            axes.plot(x, mean, color=color, linestyle=line_style, marker=marker)
            axes.vlines(x, low, high, color=color, linewidth=1, alpha=0.45)
    for grid, (line_style, marker) in zip(grids, _LINE_STYLES, strict=False):
        label = _format_grid_legend(grid)
        handles.append(Line2D([], [], color=style.GRAY, ls=line_style, marker=marker, label=label))
    diagonal = [min(*teachers.values(), *students.values()), max(students.values())]
    axes.plot(diagonal, diagonal, color="black", linewidth=1, zorder=1)
    _label_strong_models(axes, students, labels)
    axes.set(xlabel="ceiling accuracy (strong model on true labels)", ylabel="student accuracy")
    for axis in (axes.xaxis, axes.yaxis):
        panels.set_percent_format(axis)
    axes.legend(handles=handles, loc="upper left", bbox_to_anchor=(1.02, 1), handlelength=3)
    return axes


def plot_pgr_heat_map(grid: ModelGrid) -> Axes:
    """Plot PGR by weak model (rows) and strong model (columns), each ordered by accuracy.

    Each cell shows its PGR and 95% interval. Only a reliable PGR is colored, on a fixed scale from
    −1 (red) to 1 (blue). A pair that was not run is blank.

    Args:
        grid: The settings to show.

    Returns:
        The axes.
    """
    teachers, students = list(rank_models([grid], "weak")), list(rank_models([grid], "strong"))
    labels = _make_model_labels([*teachers, *students])
    left = 0.45 + panels.INCHES_PER_CHARACTER * max(len(labels[name]) for name in teachers)
    bottom = 0.55 + 0.035 * max(len(labels[name]) for name in students)
    width, top = max(4.8, left + 0.2 + 1.0 * len(students)), 0.55 if grid.label else 0.3
    axes = panels.create_panel(width, bottom + top + 0.55 * len(teachers), left, bottom, top)
    colormap, normalize = colormaps["RdBu"], Normalize(-1, 1)
    for (weak, strong), metrics in grid.cells.items():
        x, y, pgr = students.index(strong), teachers.index(weak), metrics.pgr
        cell_color: Any = "#EDEFF1"
        text_color, text = style.GRAY, "undefined"
        if pgr is not None:
            text = formatting.format_ratio(pgr) + ("" if metrics.pgr_reliable else " †")
            if metrics.pgr_reliable:
                cell_color = colormap(normalize(pgr))
                text_color = "white" if abs(pgr) > 0.6 else "black"
        axes.bar(x, 0.96, width=0.98, bottom=y - 0.48, color=cell_color)
        text_style: dict[str, Any] = {"ha": "center", "va": "center", "color": text_color}
        axes.text(x, y - 0.14 * bool(metrics.pgr_interval), text, size=10, **text_style)
        if metrics.pgr_interval:
            low, high = map(formatting.format_ratio, metrics.pgr_interval)
            axes.text(x, y + 0.2, f"[{low}, {high}]", size=7, **text_style)
    axes.set_xticks(
        range(len(students)),
        [labels[name] for name in students],
        rotation=25,
        rotation_mode="anchor",
        ha="right",
    )
    axes.set_yticks(range(len(teachers)), [labels[name] for name in teachers])
    axes.set(xlim=(-0.5, len(students) - 0.5), ylim=(len(teachers) - 0.5, -0.5))
    axes.set(xlabel="strong model", ylabel="weak model", frame_on=False)
    axes.tick_params(length=0)
    axes.grid(visible=False)
    has_unreliable = any(metrics.pgr_reliable is False for metrics in grid.cells.values())
    title = "PGR, with 95% interval" + " († unreliable)" * has_unreliable
    subtitle = panels.format_label(grid.label, int(width / panels.INCHES_PER_CHARACTER))
    axes.figure.text(0.02, 0.98, f"{title}\n{subtitle}".strip(), va="top")
    return axes


def _make_model_labels(names: list[str]) -> dict[str, str]:
    """Label each model by the last component of its name, or by all of it if that is ambiguous."""
    labels = {
        name: panels.format_label(name.rstrip("/").rpartition("/")[2], _MODEL_LABEL_WIDTH)
        for name in names
    }
    if len(set(labels.values())) == len(labels):
        return labels
    return {name: panels.format_label(name, 2 * _MODEL_LABEL_WIDTH) for name in names}


def _format_grid_legend(grid: ModelGrid) -> str:
    pgrs = grid.list_distinct_pair_pgrs()
    median = formatting.format_ratio(float(np.median(pgrs))) if pgrs else "undefined"
    statistic = f"median PGR {median}, of {len(pgrs)} pair{'s' * (len(pgrs) != 1)}"
    return f"{panels.format_label(grid.label, 48)}\n{statistic}".strip()


def _label_strong_models(axes: Axes, ceilings: dict[str, float], labels: dict[str, str]) -> None:
    """Name each strong model at its mean ceiling accuracy, moving labels apart if they overlap."""
    left, right = axes.get_xlim()
    x, transform = -np.inf, axes.get_xaxis_transform()
    for name, ceiling in ceilings.items():
        x = max(ceiling, x + 0.05 * (right - left))
        axes.axvline(ceiling, color=style.GRAY, linewidth=0.6, linestyle=":", zorder=0)
        axes.text(x, 1.01, labels[name], size=8, rotation=35, va="bottom", transform=transform)
