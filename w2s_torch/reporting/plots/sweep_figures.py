"""Selection and drawing of the figures of a sweep."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import ScaledTranslation

from w2s_torch.reporting import formatting
from w2s_torch.reporting.model_grid import find_model_grids
from w2s_torch.reporting.plots import model_figures, panels, run_figures, style
from w2s_torch.reporting.sweep import SettingSummary, SweepSummary, list_arms

type SeriesByLabel = dict[str, list[SettingSummary]]

MAX_PANELS = 12
_MAX_SETTING_ROWS = 30
_MAX_SPECTRA = 3
_PLAUSIBLE_PGR_RANGE = (-1, 2)
_METRIC_LABELS = {"gain": "gain over the teacher, in points", "pgr": "PGR"}


@dataclass
class SweepFigures:
    """The figures of a sweep.

    Attributes:
        by_kind: The figures of each kind, such as `gain` or `arms`. No list is empty.
        omitted_counts: By kind, the number of figures beyond `MAX_PANELS`, which are not drawn.
        axis_key: The numeric swept key on the x axis of `gain`, `pgr` and `arms`, if there is one.
        spectrum_settings: The setting of each `spectrum` figure.
    """

    by_kind: dict[str, list[Figure]] = field(default_factory=dict)
    omitted_counts: dict[str, int] = field(default_factory=dict)
    axis_key: str | None = None
    spectrum_settings: list[SettingSummary] = field(default_factory=list)

    def add_axes(self, kind: str, axes: Axes) -> None:
        """Append the figure that contains `axes` to the figures of `kind`."""
        self.by_kind.setdefault(kind, []).append(panels.get_figure(axes))

    def limit_panels[T](self, kind: str, items: list[T]) -> list[T]:
        """Return the first `MAX_PANELS` of `items`, and record how many of `kind` are omitted."""
        self.omitted_counts[kind] = len(items[MAX_PANELS:])
        return items[:MAX_PANELS]

    def name_figures(self) -> dict[str, Figure]:
        """Return each figure under the name KIND, or KIND_1, KIND_2, ... if there are several."""
        return {
            kind if len(figures) == 1 else f"{kind}_{number}": figure
            for kind, figures in self.by_kind.items()
            for number, figure in enumerate(figures, 1)
        }


def plot_sweep(sweep: SweepSummary) -> SweepFigures:
    """Draw the figures that apply to a sweep's keys and metrics.

    Args:
        sweep: The grouped jobs.

    Returns:
        The figures.
    """
    figures = SweepFigures()
    with style.use_style():
        grids = find_model_grids(sweep)
        for batch in figures.limit_panels("student_vs_ceiling", model_figures.batch_grids(grids)):
            axes = model_figures.plot_student_against_ceiling(batch)
            figures.add_axes("student_vs_ceiling", axes)
        for grid in figures.limit_panels("pgr_heat_map", grids):
            figures.add_axes("pgr_heat_map", model_figures.plot_pgr_heat_map(grid))
        if scored := [setting for setting in sweep.settings if setting.metrics.accuracy]:
            _add_metric_figures(figures, sweep, scored)
        figures.spectrum_settings = _select_spectrum_settings(sweep)
        for setting in figures.spectrum_settings:
            figures.add_axes("spectrum", run_figures.plot_spectrum(setting.jobs[0].summary))
    return figures


def _add_metric_figures(
    figures: SweepFigures, sweep: SweepSummary, settings: list[SettingSummary]
) -> None:
    key = figures.axis_key = _select_axis_key(sweep, settings)
    series = _group_series(settings, key) if key else {}
    if key:
        labels = figures.limit_panels("arms", list(series))
        arm_axes = [plot_arms(series[label], key, label) for label in labels]
        limits = np.array([axes.get_ylim() for axes in arm_axes])
        for axes in arm_axes:
            axes.set_ylim(limits.min(), limits.max())
            figures.add_axes("arms", axes)
    elif len(settings) <= _MAX_SETTING_ROWS:
        figures.add_axes("arms", plot_setting_rows(settings))

    metric_names = [
        name
        for name in _METRIC_LABELS
        if any(setting.metrics.get_estimate(name)[0] is not None for setting in settings)
    ]
    fits_palette = 0 < len(series) <= len(style.PALETTE)
    if key and fits_palette:
        for name in metric_names:
            figures.add_axes(name, plot_metric_curves(series, key, name))
    elif "gain" in metric_names and len(sweep.keys) > 1:
        for swept_key in sweep.keys:
            if len(values := sweep.get_distinct_values(swept_key)) <= MAX_PANELS:
                figures.add_axes("gain_by_key", plot_gain_by_value(settings, swept_key, values))
    if "pgr" in metric_names:
        groups = series if fits_palette and len(series) > 1 else _group_by_color(settings)
        for name in metric_names:
            figures.add_axes(f"{name}_vs_teacher", plot_metric_against_teacher(groups, name))
    if any(setting.metrics.predicted_accuracy for setting in settings):
        figures.add_axes("theory", plot_against_theory(settings))


def _select_axis_key(sweep: SweepSummary, settings: list[SettingSummary]) -> str | None:
    """Return the numeric key with the most values, among those whose series average 1.5 points."""
    numeric_keys = [
        key
        for key in sweep.keys
        if all(type(value) in (int, float) for value in sweep.get_distinct_values(key))
        and len(settings) >= 1.5 * len(_group_series(settings, key))
    ]
    return max(
        numeric_keys,
        key=lambda key: (len(sweep.get_distinct_values(key)), key == "data.m"),
        default=None,
    )


def _select_spectrum_settings(sweep: SweepSummary) -> list[SettingSummary]:
    """Return the setting with the largest pool, for each of the first few feature sets."""
    selected: dict[str, SettingSummary] = {}
    for setting in sorted(sweep.current_settings, key=lambda s: -s.jobs[0].summary.sizes.m):
        job = setting.jobs[0]
        if spectra := run_figures.get_spectra(job.summary):
            source = [job.config.get(key) for key in ("data._target_", "data.path")]
            feature_counts = [spectrum["features"] for spectrum in spectra.values()]
            views = [job.summary.data.get(key) for key in ("views", "weak", "strong")]
            selected.setdefault(json.dumps([source, feature_counts, views]), setting)
    return list(selected.values())[:_MAX_SPECTRA]


def _group_series(settings: list[SettingSummary], key: str) -> SeriesByLabel:
    """Group `settings` by the values of all swept keys except `key`."""
    series = defaultdict(list)
    for setting in settings:
        series[setting.format_label(excluded_key=key)].append(setting)
    return series


def _group_by_color(settings: list[SettingSummary]) -> SeriesByLabel:
    """Return one group per setting if the palette has enough colors, and otherwise one group."""
    if len(settings) > len(style.PALETTE):
        return {"": settings}
    return {setting.format_label(): [setting] for setting in settings}


def _stack_estimates(settings: list[SettingSummary], name: str) -> np.ndarray:
    return panels.stack_estimates([setting.metrics for setting in settings], name)


def _get_predicted_accuracies(settings: list[SettingSummary], arm: str) -> list[float]:
    return [setting.metrics.predicted_accuracy.get(arm, np.nan) for setting in settings]


def plot_arms(settings: list[SettingSummary], key: str, title: str) -> Axes:
    """Plot each arm's accuracy against a numeric key, with its interval and theoretical value.

    Args:
        settings: One series, sorted by `key`.
        key: The swept key on the x axis.
        title: The values of the other swept keys. If it is empty, the figure has the page's width.

    Returns:
        The axes.
    """
    arms = list_arms(settings)
    has_theory = any(setting.metrics.predicted_accuracy for setting in settings)
    if title:
        labels = [*map(formatting.format_arm, arms)] + ["predicted"] * has_theory
        axes, legend_options = panels.create_legend_panel(labels, title)
    else:
        axes = panels.create_panel(10, 3.6, right=2.0)
        legend_options = {"loc": "center left", "bbox_to_anchor": (1.01, 0.5)}
    x = [setting.values[key] for setting in settings]
    for arm in arms:
        arm_style = panels.get_extended_arm_style(arm)
        mean, low, high = _stack_estimates(settings, arm)
        axes.plot(x, mean, **arm_style)
        axes.fill_between(x, low, high, color=arm_style["color"], alpha=0.15, linewidth=0)
        if has_theory:
            predicted = _get_predicted_accuracies(settings, arm)
            axes.plot(x, predicted, "--", color=arm_style["color"], linewidth=1)
    if has_theory:
        axes.plot([], [], "--", color=style.GRAY, linewidth=1, label="predicted")
    panels.configure_key_axis(axes, key, x)
    panels.set_percent_format(axes.yaxis)
    axes.set_ylabel("test accuracy")
    axes.legend(**legend_options)
    return axes


def plot_metric_curves(series: SeriesByLabel, key: str, metric: str) -> Axes:
    """Plot the gain or the PGR against a numeric key.

    Args:
        series: The settings of each line, sorted by `key`.
        key: The swept key on the x axis.
        metric: `gain` or `pgr`.

    Returns:
        The axes.
    """
    axes, legend_options = _create_metric_panel(series, metric)
    for index, (label, settings) in enumerate(series.items()):
        x = np.array([setting.values[key] for setting in settings], float)
        color, (mean, low, high) = style.PALETTE[index], _stack_estimates(settings, metric)
        previous_artists = set(axes.get_children())
        axes.plot(x, mean, color=color, label=panels.format_label(label, 60))
        _plot_estimates(axes, x, settings, metric, color)
        if len(series) == 1:
            axes.fill_between(x, low, high, color=color, alpha=0.12, linewidth=0)
        offset_inches = 0.04 * (index - (len(series) - 1) / 2)  # so that intervals do not overlap
        offset = ScaledTranslation(offset_inches, 0, axes.figure.dpi_scale_trans)
        for artist in set(axes.get_children()) - previous_artists:
            artist.set_transform(axes.transData + offset)
    values = [setting.values[key] for settings in series.values() for setting in settings]
    panels.configure_key_axis(axes, key, values)
    if len(series) > 1:
        axes.legend(**legend_options)
    return axes


def plot_metric_against_teacher(series: SeriesByLabel, metric: str) -> Axes:
    """Plot the gain or the PGR against the teacher's accuracy, for each setting and each seed.

    Args:
        series: The settings of each color.
        metric: `gain` or `pgr`.

    Returns:
        The axes.
    """
    axes, legend_options = _create_metric_panel(series, metric)
    for color, (label, settings) in zip(style.PALETTE, series.items(), strict=False):
        axes.plot([], [], "o", color=color, label=panels.format_label(label, 60))
        runs = (job.summary for s in settings if len(s.jobs) > 1 for job in s.jobs)
        seed_points = np.array(
            [(run.accuracy["weak"], getattr(run, metric)) for run in runs], float
        )
        axes.plot(*seed_points.reshape(-1, 2).T, ".", color=color, alpha=0.5, markersize=6, mew=0)
        _plot_estimates(axes, _stack_estimates(settings, "weak")[0], settings, metric, color)
    panels.set_percent_format(axes.xaxis)
    axes.set_xlabel("teacher accuracy")
    if len(series) > 1:
        axes.legend(**legend_options)
    return axes


def _plot_estimates(
    axes: Axes, x: np.ndarray, settings: list[SettingSummary], metric: str, color: str
) -> None:
    """Plot points with intervals. An unreliable PGR is hollow, and a triangle if out of range."""
    mean, low, high = _stack_estimates(settings, metric)
    is_reliable = np.array([metric == "gain" or bool(s.metrics.pgr_reliable) for s in settings])
    axes.vlines(x, low, high, color=color, linewidth=1, alpha=0.45)
    for mask, face_color in ((is_reliable, color), (~is_reliable, "white")):
        axes.plot(x[mask], mean[mask], "o", color=color, mfc=face_color, markersize=5)
    if metric == "pgr":
        bottom, top = axes.get_ylim()
        marker_style: dict[str, Any] = {"color": color, "mfc": "white", "clip_on": False}
        for is_outside, limit, marker in ((mean < bottom, bottom, "v"), (mean > top, top, "^")):
            if count := is_outside.sum():
                axes.plot(x[is_outside], [limit] * count, marker, zorder=3, **marker_style)


def _create_metric_panel(series: SeriesByLabel, metric: str) -> tuple[Axes, dict[str, Any]]:
    """Create axes for `metric`. For PGR, the y limits span 0 and the reliable intervals.

    If no PGR is reliable, they span 0, 1 and the values within `_PLAUSIBLE_PGR_RANGE`.
    """
    labels = [panels.format_label(label, 60) for label in series if label]
    axes, legend_options = panels.create_legend_panel(labels)
    axes.axhline(0, color=style.GRAY, linewidth=0.8, zorder=1)
    axes.set_ylabel(_METRIC_LABELS[metric])
    if metric == "gain":
        panels.set_percent_format(axes.yaxis, unit="")
        return axes, legend_options
    settings = [setting for members in series.values() for setting in members]
    if reliable := [setting for setting in settings if setting.metrics.pgr_reliable]:
        values = [0, *_stack_estimates(reliable, metric).ravel()]
    else:
        low, high = _PLAUSIBLE_PGR_RANGE
        values = [0, 1, *(v for v in _stack_estimates(settings, metric)[0] if low <= v <= high)]
    bottom, top = np.nanmin(values), np.nanmax(values)
    padding = max(0.1 * (top - bottom), 0.15)
    axes.set_ylim(bottom - padding, top + padding)
    return axes, legend_options


def plot_setting_rows(settings: list[SettingSummary]) -> Axes:
    """Plot each arm's accuracy and interval, in one row for each of `settings`."""
    keys = list(settings[0].values)
    width = max(75 // max(len(keys), 1) - 3, 8)
    header, *labels = (
        " · ".join(panels.format_label(formatting.format_setting(value), width) for value in row)
        for row in [keys, *(setting.values.values() for setting in settings)]
    )
    left = min(0.25 + panels.INCHES_PER_CHARACTER * max(map(len, [header, *labels])), 6.5)
    axes = panels.create_panel(10, 1.0 + 0.42 * len(settings), left=left, top=0.35)
    arms = list_arms(settings)
    for arm, offset in zip(arms, np.linspace(-0.24, 0.24, len(arms)), strict=True):
        mean, low, high = _stack_estimates(settings, arm)
        y, arm_style = np.arange(len(settings)) + offset, panels.get_extended_arm_style(arm)
        axes.plot(mean, y, linestyle="none", markersize=5, **arm_style)
        axes.hlines(y, low, high, color=arm_style["color"], linewidth=1)
    for index in range(0, len(settings), 2):
        axes.axhspan(index - 0.5, index + 0.5, color="#F5F7F9", zorder=0)
    axes.set_yticks(range(len(settings)), labels)
    axes.annotate(header, (0, 1), (-4, 6), "axes fraction", "offset points", ha="right")
    axes.tick_params(axis="y", length=0)
    axes.grid(visible=False, axis="y")
    axes.set(ylim=(len(settings) - 0.5, -0.5), xlabel="test accuracy")
    panels.set_percent_format(axes.xaxis)
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=len(arms), borderaxespad=0.2)
    return axes


def plot_gain_by_value(settings: list[SettingSummary], key: str, values: list[Any]) -> Axes:
    """Plot the gains of `settings` and their median, in one row for each of `values` of `key`."""
    axes = panels.create_panel(height=0.95 + 0.34 * len(values), left=1.6, top=0.3)
    for index, value in enumerate(values):
        members = (setting.metrics for setting in settings if setting.values[key] == value)
        if gains := [metrics.gain for metrics in members if metrics.gain is not None]:
            offsets = np.linspace(-0.28, 0.28, len(gains) + 2)[1:-1]
            axes.plot(gains, index + offsets, "o", color=style.PALETTE[0], alpha=0.5, mew=0)
            axes.plot(np.median(gains), index, "k|", markersize=16, markeredgewidth=1.5)
    axes.axvline(0, color=style.GRAY, linewidth=0.8, zorder=1)
    labels = [panels.format_label(formatting.format_setting(value), 18) for value in values]
    axes.set_yticks(range(len(values)), labels)
    axes.set(ylim=(len(values) - 0.5, -0.5), xlabel=_METRIC_LABELS["gain"])
    axes.set_title(panels.format_label(key), loc="left", weight="bold")
    panels.set_percent_format(axes.xaxis, unit="")
    return axes


def plot_against_theory(settings: list[SettingSummary]) -> Axes:
    """Plot the measured accuracy of each arm of `settings` against its theoretical value."""
    arms = [arm for arm in list_arms(settings) if arm in style.ARM_COLORS]
    axes, legend_options = panels.create_legend_panel([*map(formatting.format_arm, arms)])
    for arm in arms:
        x, arm_style = _get_predicted_accuracies(settings, arm), style.get_arm_style(arm)
        mean, low, high = _stack_estimates(settings, arm)
        axes.plot(x, mean, linestyle="none", **arm_style)
        axes.vlines(x, low, high, color=arm_style["color"], linewidth=1, alpha=0.45)
    axes.axline((axes.get_xlim()[0],) * 2, slope=1, color=style.GRAY, linewidth=0.8, zorder=1)
    axes.set(xlabel="predicted accuracy", ylabel="measured accuracy")
    for axis in (axes.xaxis, axes.yaxis):
        panels.set_percent_format(axis)
    axes.legend(**legend_options)
    return axes
