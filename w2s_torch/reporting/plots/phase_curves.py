"""Line plots for the Gaussian model: metrics, Gram spectra and tail probabilities."""

from collections.abc import Sequence
from itertools import cycle

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from w2s_torch.reporting.plots import phase_legends as legends
from w2s_torch.reporting.plots.phase_legends import Series
from w2s_torch.reporting.plots.style import ARM_COLORS, ARM_LABELS, ARM_MARKERS, GRAY, PALETTE

_HATCH_HEIGHTS = {"outside": 1.0, "disputed": 0.06}  # fractions of the axes' height


def plot_curves(axes: Axes, series: Sequence[Series], x: str, regions: pd.DataFrame | None) -> None:
    """Plot simulated means as markers with intervals, and predictions as lines.

    Args:
        axes: Axes to draw on.
        series: Sweep results. Each arm of each series gives one curve.
        x: Column on the x axis.
        regions: The table of `ParameterGrid.compute_regions`, or None to omit the theorem.
    """
    arm_series = [
        (str(arm), item._replace(table=rows))
        for item in series
        for arm, rows in item.table.groupby("arm", sort=False)
    ]
    arm_series = [
        (arm, part) for arm, part in arm_series if part.get_displayed_values().notna().any()
    ]
    arm_colors = {arm: ARM_COLORS[arm] for arm, _ in arm_series}  # for each arm's first curve
    reserved_colors = {*arm_colors.values(), ARM_COLORS["weak"]}
    extra_colors = cycle([color for color in PALETTE if color not in reserved_colors])
    has_multiple_arms = len(arm_colors) > 1
    for arm, part in arm_series:
        name = ARM_LABELS[arm] if has_multiple_arms or not part.label else ""
        label = ", ".join(dict.fromkeys(filter(None, (name, part.label))))
        _plot_curve(
            axes, part, x, arm_colors.pop(arm, "") or next(extra_colors), ARM_MARKERS[arm], label
        )
    axes.set(xlabel=legends.get_axis_label(x))
    axes.set(
        ylabel=" or ".join(dict.fromkeys(legends.get_axis_label(item.metric) for item in series))
    )
    if axes.get_yscale() == "linear" and all(
        item.metric in legends.FRACTION_METRICS for item in series
    ):
        axes.set_ylim(min(axes.get_ylim()[0], 0.48), 1.02)
    if regions is not None:
        _draw_theorem(axes, regions, x)
    legends.set_decimal_ticks(axes)
    legends.draw_panel_legend(axes)


def _plot_curve(axes: Axes, part: Series, x: str, color: str, marker: str, label: str) -> None:
    x_values, mean, predicted = part.table[x], part.get_column(), part.get_column("_predicted")
    axes.plot([], [], color=color, marker=marker if mean.notna().any() else "", label=label)
    if predicted.notna().any():
        axes.plot(x_values, predicted, color=color)
        legends.add_legend_line(axes, "predicted", color=GRAY)
    else:
        axes.plot(x_values, mean, color=color, linestyle="--", linewidth=0.7)
    if mean.notna().any():
        axes.vlines(
            x_values, part.get_column("_low"), part.get_column("_high"), color=color, linewidth=1
        )
        axes.plot(x_values, mean, marker, color=color, markersize=3.5)
        legends.add_legend_line(
            axes, "simulated, 95% interval", color=GRAY, marker="o", linestyle=""
        )
    if x == "k" and part.metric in ("exact_match", "argmax_accuracy"):
        chance = 1 / x_values if part.metric == "argmax_accuracy" else 0.5**x_values
        axes.plot(x_values, chance, color=GRAY, linestyle=":")
        legends.add_legend_line(axes, "$1/k$ and $2^{-k}$", color=GRAY, linestyle=":")


def _draw_theorem(axes: Axes, regions: pd.DataFrame, x: str) -> None:
    x_values = regions[x].to_numpy()
    for name, line_style in legends.THRESHOLD_STYLES.items():
        gap = regions[name].to_numpy()
        for i in np.flatnonzero(((gap[:-1] > 0) != (gap[1:] > 0)) & np.isfinite(np.diff(gap))):
            step = x_values[i + 1] - x_values[i]
            crossing = x_values[i] + step * gap[i] / (gap[i] - gap[i + 1])
            axes.axvline(
                crossing,
                color=line_style["color"],
                linestyle=line_style["linestyle"],
                linewidth=1.2,
            )
            legends.add_legend_line(axes, **line_style)
    for name, margin in legends.get_hatch_margins(regions).items():
        hatch_style = legends.HATCH_STYLES[name]
        axes.fill_between(
            x_values,
            0,
            _HATCH_HEIGHTS[name],
            where=(margin > 0).tolist(),
            transform=axes.get_xaxis_transform(),
            facecolor="none",
            edgecolor=hatch_style["edgecolor"],
            hatch=hatch_style["hatch"],
            linewidth=0,
        )
        legends.add_legend_patch(axes, fill=False, **hatch_style)


def plot_gram_spectrum(axes: Axes, series: Sequence[Series]) -> None:
    """Plot the eigenvalues of Gram matrices against their rank.

    Args:
        axes: Axes to draw on.
        series: Tables with columns `rank`, `eigenvalue` and `pca_share`.
    """
    for table, label, _ in series:
        pca_label = f"PCA finds {table['pca_share'].iloc[0]:.0%}"
        axes.plot(
            table["rank"],
            table["eigenvalue"],
            label=f"{label}: {pca_label}" if label else pca_label,
        )
    axes.set(xscale="log", xlabel="rank", ylabel="Gram eigenvalue / $d$")
    axes.set_ylim(bottom=0)
    axes.legend()


def plot_tail_probability(axes: Axes, series: Sequence[Series], ratio: bool) -> None:
    """Plot the lower tail probability of a maximum of N Gaussians against N.

    Args:
        axes: Axes to draw on.
        series: Tables with columns `N`, `exact`, `rate` and `ratio`, and optionally `sampled`,
            `sampled_low` and `sampled_high`.
        ratio: Whether to plot the ratio to the asymptotic rate instead of the probability.
    """
    for (table, label, _), color in zip(series, cycle(PALETTE)):
        axes.plot(
            table["N"], table["ratio" if ratio else "exact"], color=color, label=label or "exact"
        )
        if not ratio:
            sampled = table.reindex(columns=["sampled", "sampled_low", "sampled_high"]).T.to_numpy()
            axes.plot(table["N"], table["rate"], color=color, linestyle="--", linewidth=1)
            axes.plot(table["N"], sampled[0], "o", color=color)
            axes.vlines(table["N"], sampled[1], sampled[2], color=color, linewidth=1)
    if not ratio:
        legends.add_legend_line(axes, "exact", color=GRAY)
        legends.add_legend_line(axes, "rate, without its constant", color=GRAY, linestyle="--")
        legends.add_legend_line(
            axes, "Monte Carlo, 95% interval", color=GRAY, marker="o", linestyle=""
        )
    probability_label = r"$P\,(\max \leq \delta\sqrt{2(1-\rho)\log N})$"
    axes.set(xscale="log", yscale="log", xlabel="number of Gaussians $N$")
    axes.set_ylabel("exact / rate" if ratio else probability_label)
    legends.set_decimal_ticks(axes)
    legends.draw_panel_legend(axes)
