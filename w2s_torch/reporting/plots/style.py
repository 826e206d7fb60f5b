"""Matplotlib style, arm colors and labels, and figure creation and saving.

Figures are created without pyplot, so they need no display and leave no global state. Typical use:

    with use_style():
        figure = create_figure(columns=2)
        figure.axes[0].plot(m, accuracy, **get_arm_style("student"))
        save_figure(figure, output_directory / "curve")  # curve.png and curve.pdf
"""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from w2s_torch.utils.files import write_atomically

PALETTE = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9", "#000000")
"""The Okabe-Ito palette, which is colorblind-safe."""

GRAY = "#6B6B6B"
ARM_COLORS = dict(zip(("student", "weak", "ceiling", "strong_clean"), PALETTE, strict=False))
ARM_MARKERS = {"weak": "s", "student": "o", "ceiling": "^", "strong_clean": "D"}
ARM_LABELS = {
    "weak": "teacher",
    "student": "student",
    "ceiling": "ceiling",
    "strong_clean": "strong on clean rows",
}

_STYLE: dict[Any, Any] = {
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.prop_cycle": cycler(color=PALETTE),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 10,
    "errorbar.capsize": 0,
    "figure.titlesize": 11,
    "font.size": 9,
    "grid.color": "#E8E8E8",
    "grid.linewidth": 0.6,
    "image.cmap": "viridis",
    "legend.fontsize": 8,
    "legend.frameon": False,
    "lines.linewidth": 1.5,
    "lines.markersize": 4,
    "pdf.fonttype": 42,  # TrueType, which publishers require
    "savefig.dpi": 160,
}


@contextmanager
def use_style() -> Iterator[None]:
    """Apply the project's matplotlib settings, and ignore warnings about missing glyphs."""
    with mpl.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def create_figure(
    rows: int = 1,
    columns: int = 1,
    panel_size: tuple[float, float] = (4.0, 3.1),
    **subplot_options: Any,
) -> Figure:
    """Create a figure with a grid of axes and constrained layout.

    Args:
        rows: Number of subplot rows.
        columns: Number of subplot columns.
        panel_size: Width and height of each subplot, in inches.
        **subplot_options: Passed to `Figure.subplots`.

    Returns:
        The figure, with `axes` in row-major order.
    """
    figure = Figure(figsize=(panel_size[0] * columns, panel_size[1] * rows), layout="constrained")
    figure.subplots(rows, columns, **subplot_options)
    return figure


def get_arm_style(arm: str) -> dict[str, Any]:
    """Return the `color`, `marker` and `label` plot keywords of an arm.

    Args:
        arm: `weak`, `student`, `ceiling` or `strong_clean`.
    """
    return {"color": ARM_COLORS[arm], "marker": ARM_MARKERS[arm], "label": ARM_LABELS[arm]}


def escape_mathtext(text: object) -> str:
    """Return `str(text)` with dollar signs escaped, so that it is not parsed as mathtext."""
    return str(text).replace("$", r"\$")


def save_figure(
    figure: Figure, stem: str | Path, formats: Sequence[str] = ("png", "pdf")
) -> list[Path]:
    """Write a figure atomically in each format.

    Args:
        figure: Figure to save.
        stem: Output path without an extension.
        formats: File extensions.

    Returns:
        The written paths, in the order of `formats`.
    """
    paths = [Path(f"{stem}.{suffix}") for suffix in formats]
    with use_style():
        for path in paths:
            with write_atomically(path) as temporary_path:
                metadata = {"CreationDate": None} if path.suffix == ".pdf" else None
                figure.savefig(temporary_path, metadata=metadata)
    return paths
