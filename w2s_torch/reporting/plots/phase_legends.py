"""Axis labels and legends shared by the Gaussian model's curves and heatmaps."""

from typing import Any, NamedTuple

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import LogLocator, NullFormatter

from w2s_torch.reporting.plots.style import PALETTE


class Series(NamedTuple):
    """One sweep's results, as input to a plot.

    Attributes:
        table: One row per cell and arm.
        label: Legend label.
        metric: Name of the column to plot.
    """

    table: pd.DataFrame
    label: str
    metric: str

    def get_column(self, suffix: str = "") -> pd.Series:
        """Return the column named `metric + suffix`, or NaNs if the table has no such column."""
        name = self.metric + suffix
        return self.table.reindex(columns=[name])[name]

    def get_displayed_values(self) -> pd.Series:
        """Return the simulated means, with missing values filled from the predictions."""
        return self.get_column().fillna(self.get_column("_predicted"))


FRACTION_METRICS = ("accuracy", "agreement", "exact_match", "argmax_accuracy")
THRESHOLD_STYLES: dict[str, dict[str, Any]] = {  # in drawing order: the two lines may coincide
    "derived": {"color": "black", "linestyle": "-", "label": r"$u_\mathrm{derived}$"},
    "published": {"color": PALETTE[4], "linestyle": "--", "label": r"$u_\mathrm{published}$"},
}
HATCH_STYLES: dict[str, dict[str, Any]] = {
    "outside": {"hatch": "///", "edgecolor": "#00000038", "label": "outside the theorem"},
    "disputed": {
        "hatch": "|||",
        "edgecolor": PALETTE[4] + "70",
        "label": "theorem: failure\nderived: success",
    },
}

_AXIS_LABELS = {
    "u": "$u$, for $m = n^u$ pseudolabels",
    "n": "clean labels $n$",
    "m": "pseudolabels $m$",
    "k": "labels or classes $k$",
    "t": "$t$, for $k = c_k n^t$",
    "accuracy": "test accuracy",
    "agreement": "agreement with the teacher",
    "argmax_accuracy": "multiclass accuracy",
}
_SHARED_LEGEND_GID = "shared"


def get_axis_label(key: str) -> str:
    """Return the axis label for the setting or metric `key`."""
    role, _, exponent = key.partition(".")
    if exponent:
        return rf"${exponent}_\mathrm{{{role}}}$"
    return _AXIS_LABELS.get(key, key.replace("_", " "))


def add_legend_line(axes: Axes, label: str, **artist_options: Any) -> None:
    """Add a line or marker entry to the figure's shared legend.

    Args:
        axes: Any axes of the figure.
        label: Legend label.
        **artist_options: Passed to `Axes.plot`.
    """
    axes.plot([], [], label=label, gid=_SHARED_LEGEND_GID, **artist_options)


def add_legend_patch(axes: Axes, label: str, **artist_options: Any) -> None:
    """Add a filled patch entry to the figure's shared legend.

    Args:
        axes: Any axes of the figure.
        label: Legend label.
        **artist_options: Passed to `Rectangle`.
    """
    nan_position = (float("nan"),) * 2
    axes.add_artist(
        Rectangle(nan_position, 0, 0, label=label, gid=_SHARED_LEGEND_GID, **artist_options)
    ).set_in_layout(False)


def get_hatch_margins(regions: pd.DataFrame) -> dict[str, pd.Series]:
    """Return a margin that is positive in each nonempty hatched region.

    Args:
        regions: The table of `ParameterGrid.compute_regions`.

    Returns:
        The margins, by key of `HATCH_STYLES`.
    """
    # A point with inside = 0 violates a strict inequality, so it is outside the theorem.
    margins = {"outside": 1e-9 - regions["inside"], "disputed": regions["disputed"]}
    return {name: margin for name, margin in margins.items() if (margin > 0).any()}


def draw_panel_legend(axes: Axes) -> None:
    """Draw a legend below `axes` with the entries that are not in the shared legend."""
    handles = [
        artist
        for artist in axes.get_legend_handles_labels()[0]
        if artist.get_gid() != _SHARED_LEGEND_GID
    ]
    column_count = (
        3 if len(handles) == 3 and all(len(str(h.get_label())) < 14 for h in handles) else 2
    )
    axes.legend(
        handles=handles, loc="upper center", bbox_to_anchor=(0.5, -0.17), ncols=column_count
    )


def set_decimal_ticks(axes: Axes) -> None:
    """Use decimal ticks (50, 100, 200) on each log axis of `axes` that spans under two decades."""
    for axis in (axes.xaxis, axes.yaxis):
        low, high = axis.get_view_interval()
        if axis.get_scale() == "log" and high < 100 * low:
            axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter(NullFormatter())


def draw_shared_legend(figure: Figure) -> None:
    """Draw the shared legend below the panels of `figure`, with one entry per label."""
    artists = (
        artist
        for axes in figure.axes
        for artist in axes.get_children()
        if artist.get_gid() == _SHARED_LEGEND_GID
    )
    if handles := list({artist.get_label(): artist for artist in artists}.values()):
        column_count = 4 if len(handles) == 4 else int(figure.get_figwidth() / 1.65)
        figure.legend(handles=handles, loc="outside lower center", ncols=column_count)
