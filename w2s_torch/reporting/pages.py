"""Rendering of Jinja templates to self-contained HTML pages."""

import base64
import functools
import io
from pathlib import Path
from typing import Any

import jinja2
import matplotlib as mpl
from matplotlib.figure import Figure

from w2s_torch.reporting import formatting
from w2s_torch.reporting.candidates import describe_candidate
from w2s_torch.reporting.plots import style
from w2s_torch.utils.files import write_atomically


def render_template(template: str, **context: Any) -> str:
    """Render a template with autoescaping.

    Args:
        template: File name in the package's `templates` directory.
        **context: Template variables.

    Returns:
        The HTML text.
    """
    return _get_environment().get_template(template).render(context)


def write_html(path: Path, page: str) -> None:
    """Write HTML text atomically as UTF-8.

    Args:
        path: Output file.
        page: HTML text.
    """
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(page, encoding="utf-8", errors="replace")


def _to_data_uri(figure: Figure) -> str:
    """Encode a figure as an SVG data URI, with text left for the browser to render."""
    svg = io.BytesIO()
    with style.use_style(), mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "w2s"}):
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"


@functools.cache
def _get_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("w2s_torch.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "arm_label": formatting.format_arm,
        "candidate_description": describe_candidate,
        "cross_validation": formatting.format_cross_validation,
        "data_uri": _to_data_uri,
        "learner": formatting.format_learner,
        "number": formatting.format_number,
        "percent": formatting.format_percent,
        "points": formatting.format_points,
        "pool_size": formatting.format_pool_size,
        "ratio": formatting.format_ratio,
        "setting": formatting.format_setting,
        "split_note": formatting.split_note,
        "truncated": formatting.truncate_text,
    }
    return environment
