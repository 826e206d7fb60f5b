"""The figures of one run, drawn from its `RunSummary`."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from w2s_torch.evaluation.seeds import compute_wilson_interval
from w2s_torch.evaluation.spectra import find_domain_violations
from w2s_torch.evaluation.summary import Curve, RunSummary
from w2s_torch.reporting.plots import panels, style
from w2s_torch.reporting.summary_values import extract_penalty_curves, flatten_mapping

_MAX_CURVE_POINTS = 400
_ROLE_ARMS = {"weak": "weak", "strong": "student"}


def plot_run(summary: RunSummary) -> dict[str, Figure]:
    """Draw the figures for which a run has data.

    Args:
        summary: The run's summary.

    Returns:
        Those of `arms`, `training`, `test_curves`, `penalties` and `spectrum` that apply.
    """
    axes_by_name = {}
    with style.use_style():
        if any(value is not None for value in summary.accuracy.values()):
            axes_by_name["arms"] = plot_arms(summary)
        if _has_metric(summary.curves, "loss"):
            axes_by_name["training"] = plot_training(summary.curves)
        if any(_has_metric(summary.curves, key) for key in ("test_accuracy", "teacher_agreement")):
            axes_by_name["test_curves"] = plot_test_curves(summary)
        if penalty_curves := extract_penalty_curves(summary):
            axes_by_name["penalties"] = plot_penalties(penalty_curves)
        if get_spectra(summary):
            axes_by_name["spectrum"] = plot_spectrum(summary)
    return {name: panels.get_figure(axes) for name, axes in axes_by_name.items()}


def plot_arms(summary: RunSummary) -> Axes:
    """Plot each scored arm's accuracy, with its Wilson interval or its theoretical value."""
    accuracy = {arm: value for arm, value in summary.accuracy.items() if value is not None}
    predicted = (summary.theory or {}).get("accuracy", {})
    height = 0.95 + 0.38 * len(accuracy)
    axes = panels.create_panel(height=height, left=1.65, top=0.3 if predicted else 0.1)
    labels = []
    for index, (arm, value) in enumerate(accuracy.items()):
        arm_style = panels.get_extended_arm_style(arm)
        labels.append(arm_style.pop("label"))
        axes.plot(value, index, markersize=7, **arm_style)
        if interval := compute_wilson_interval(summary, arm):
            axes.plot(interval, [index, index], color=arm_style["color"])
    if points := [(predicted[arm], i) for i, arm in enumerate(accuracy) if arm in predicted]:
        axes.plot(*np.array(points, float).T, "k|", ms=13, label="predicted mean over seeds")
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), borderaxespad=0)
    if "weak" in accuracy:
        axes.axvline(accuracy["weak"], color=style.ARM_COLORS["weak"], ls=":", lw=1, zorder=1)
    axes.set_yticks(range(len(accuracy)), labels)
    axes.tick_params(axis="y", length=0)
    axes.set(ylim=(len(accuracy) - 0.5, -0.5), xlabel="test accuracy")
    panels.set_percent_format(axes.xaxis)
    return axes


def plot_training(curves: dict[str, Curve]) -> Axes:
    """Plot the training and held-out loss of each fit in `curves` against the optimizer step."""
    lines = [
        line
        for name, curve in curves.items()
        for line in (
            _make_line(name, curve, "loss", "", "-"),
            _make_line(name, curve, "held_out_loss", ", held out", "--"),
        )
    ]
    axes = _plot_lines(lines, _get_x_key([point for curve in curves.values() for point in curve]))
    axes.set_ylabel("loss on the arm's own targets")
    return axes


def plot_test_curves(summary: RunSummary) -> Axes:
    """Plot each fit's test accuracy and the student's agreement with the teacher by step.

    A horizontal line marks the teacher's final accuracy. A student that overfits the pseudolabels
    loses accuracy while its agreement rises.

    Args:
        summary: The summary of a run with `eval_every`.

    Returns:
        The axes.
    """
    curves = summary.curves
    lines = [_make_line(name, curve, "test_accuracy", "", "-") for name, curve in curves.items()]
    student_curve = curves.get("student", [])
    lines.append(_make_line("student", student_curve, "teacher_agreement", ", agreement", "--"))
    if (teacher_accuracy := summary.accuracy["weak"]) is not None:
        steps = np.concatenate([points[:, 0] for points, _ in lines])
        if len(steps):
            points = np.array([(steps.min(), teacher_accuracy), (steps.max(), teacher_accuracy)])
            color = style.ARM_COLORS["weak"]
            lines.append((points, {"color": color, "ls": ":", "label": "teacher, final"}))
    axes = _plot_lines(lines, "step")
    axes.set_ylabel("test accuracy, agreement with the teacher")
    panels.set_percent_format(axes.yaxis)
    return axes


def _has_metric(curves: dict[str, Curve], key: str) -> bool:
    return any(point.get(key) is not None for curve in curves.values() for point in curve)


def _get_x_key(curve: Curve) -> str:
    """Return "step", or "epoch" for a curve of version 0.1, which has no step count."""
    return "step" if all("step" in point for point in curve) else "epoch"


def _make_line(
    name: str, curve: Curve, key: str, label_suffix: str, line_style: str
) -> tuple[np.ndarray, dict[str, Any]]:
    """Return the [points, 2] coordinates of the metric `key`, and their plot keywords."""
    x_key = _get_x_key(curve)
    points = [(p.get(x_key, i), p[key]) for i, p in enumerate(curve) if p.get(key) is not None]
    options = panels.get_extended_arm_style(name)
    options |= {"label": options["label"] + label_suffix, "ls": line_style}
    options["marker"] = "o" if len(points) == 1 else None
    return np.array(points, float).reshape(-1, 2), options


def _plot_lines(lines: list[tuple[np.ndarray, dict[str, Any]]], x_key: str) -> Axes:
    lines = [(points, options) for points, options in lines if len(points)]
    axes, legend_options = panels.create_legend_panel([options["label"] for _, options in lines])
    for points, options in lines:
        axes.plot(*_downsample_points(points).T, **options)
    axes.set_xlabel("optimizer step" if x_key == "step" else x_key)
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=True))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.10g}"))
    axes.legend(**legend_options)
    return axes


def _downsample_points(points: np.ndarray) -> np.ndarray:
    """Average adjacent [points, 2] coordinates, and insert NaN where x restarts for a new fit."""
    fits = np.split(points, np.flatnonzero(np.diff(points[:, 0]) <= 0) + 1)
    max_bin_count = max(_MAX_CURVE_POINTS // len(fits), 2)
    segments = []
    for fit in fits:
        bins = np.array_split(fit, min(max_bin_count, len(fit)))
        segments += [*(values.mean(0) for values in bins), np.full(2, np.nan)]
    return np.array(segments)


def plot_penalties(curves: dict[str, Curve]) -> Axes:
    """Plot the output of `extract_penalty_curves`, with a marker at each arm's minimum."""
    styles = {arm: panels.get_extended_arm_style(arm) for arm in curves}
    axes, legend_options = panels.create_legend_panel([s["label"] for s in styles.values()])
    for arm, curve in curves.items():
        x, y = np.array([(point["penalty"], point["held_out_loss"]) for point in curve], float).T
        best_index = int(np.nan_to_num(y, nan=np.inf).argmin())
        axes.plot(x, y, markevery=[best_index], markersize=6, **styles[arm])
    for axis_name in "xy":
        panels.set_log_scale(axes, axis_name)
    axes.set(xlabel="penalty", ylabel="held-out loss on the arm's own targets")
    axes.legend(**legend_options)
    return axes


def plot_spectrum(summary: RunSummary) -> Axes:
    """Plot the covariance eigenvalues in `get_spectra(summary)`, and their bi-level fits."""
    axes = panels.create_panel()
    for role, spectrum in get_spectra(summary).items():
        options: dict[str, Any] = {
            "color": style.ARM_COLORS[_ROLE_ARMS[role]],
            "label": f"{role} features",
        }
        if "eigenvalues" in spectrum:
            values = np.array(spectrum["eigenvalues"], float)
            is_resolved = values > 1e-7 * values.max(initial=0)  # the rest is rounding error
            axes.plot(np.array(spectrum["ranks"])[is_resolved], values[is_resolved], **options)
            options |= {"ls": "--", "lw": 1, "label": f"{role} bi-level fit"}
        if levels := spectrum["bilevel"]:
            boundary, high, low = levels["s"] + 0.5, levels["favoured"], levels["rest"]
            ranks = [1, boundary, boundary, spectrum["features"]]
            axes.plot(ranks, [high, high, low, low], **options)
    for axis_name in "xy":
        panels.set_log_scale(axes, axis_name)
    axes.set(xlabel="rank", ylabel="covariance eigenvalue")
    axes.legend(loc="lower left" if summary.spectrum else "upper right")
    return axes


def get_spectra(summary: RunSummary) -> dict[str, dict[str, Any]]:
    """Return the covariance spectrum of a run's `weak` and `strong` features.

    Args:
        summary: The run's summary.

    Returns:
        By role, the measured spectrum, or the two levels of the Gaussian model. It is empty if
        neither exists.
    """
    if measured := summary.spectrum:
        return {  # results of version 0.1 lack `bilevel_violations`
            role: spectrum | {"bilevel_violations": find_domain_violations(spectrum["bilevel"])}
            for role in _ROLE_ARMS
            if (spectrum := measured.get(role))
        }
    if flatten_mapping(summary.config or {}).get("data.middle"):  # a model with three levels
        return {}
    return {
        role: {"features": levels["d"], "bilevel": {**levels, "rest": levels["unfavoured"]}}
        for role in _ROLE_ARMS
        if (levels := summary.data.get(role))
    }
