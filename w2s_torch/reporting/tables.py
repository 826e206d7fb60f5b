"""A sweep's tables: one row per job, and one row per setting as Arrow or LaTeX."""

import json
import re
from typing import Any

import pyarrow as pa

from w2s_torch.reporting import formatting
from w2s_torch.reporting.jobs import FinishedJob
from w2s_torch.reporting.summary_values import flatten_metrics
from w2s_torch.reporting.sweep import SettingSummary, SweepSummary

_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "`": r"\textasciigrave{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "'": r"\textquotesingle{}",
        '"': r"{\ttfamily\char34}",
        "[": "{[}",  # at the start of a row, `[` and `*` would be arguments of the preceding `\\`
        "*": "{*}",
    }
)
_LATEX_PREAMBLE = r"""% Requires \usepackage{booktabs}.
% Means over seeds, with 95% intervals; for one seed, the interval over its test rows.
% Accuracies are in percent, and gains in percentage points. A dagger marks an unreliable PGR."""


def build_runs_table(sweep: SweepSummary) -> pa.Table:
    """Build the content of `runs.parquet`.

    Args:
        sweep: The grouped jobs.

    Returns:
        One row per job, with its status, settings, scalar metrics and input version.
    """
    rows = []
    for job in sweep.jobs:
        row: dict[str, Any] = {"folder": job.name, "status": job.status, "error": job.error}
        row |= {"command": job.command} | job.settings | {"pgr": None}
        if isinstance(job, FinishedJob):
            version = sweep.input_versions[job.name]
            row |= flatten_metrics(job.summary)
            row |= {"input_version": version.name, "is_latest_input": version.is_latest}
        rows.append(row)
    return _build_table(rows, empty_column="folder")


def build_settings_table(sweep: SweepSummary) -> pa.Table:
    """Build the content of `settings.csv`.

    Args:
        sweep: The grouped jobs.

    Returns:
        One row per setting, with the swept keys, `seeds`, `accuracy.ARM`, `gain` and `pgr`, the
        bounds of their 95% intervals as `*_low` and `*_high`, `pgr_reliable` and `warnings`.
        A binary task adds `auc.ARM`, and `auc_pgr` with its bounds and `auc_pgr_reliable`.
    """
    columns = {arm: f"accuracy.{arm}" for arm in sweep.arms} | {"gain": "gain", "pgr": "pgr"}
    rows = []
    for setting in sweep.settings:
        metrics = setting.metrics
        row: dict[str, Any] = {"seeds": metrics.seeds}
        for name, column in columns.items():
            row[column], interval = metrics.get_estimate(name)
            row[f"{column}_low"], row[f"{column}_high"] = interval or (None, None)
        row |= {"pgr_reliable": metrics.pgr_reliable}
        row |= {f"auc.{arm}": value for arm, value in metrics.auc.items()}
        if sweep.has_auc_pgr:
            low, high = metrics.auc_pgr_interval or (None, None)
            row |= {"auc_pgr": metrics.auc_pgr, "auc_pgr_low": low, "auc_pgr_high": high}
            row |= {"auc_pgr_reliable": metrics.auc_pgr_reliable}
        row |= {"warnings": ", ".join(metrics.list_warnings())}
        values = setting.values.items()
        rows.append({f"config.{key}" if key in row else key: value for key, value in values} | row)
    return _build_table(rows, empty_column="seeds")


def format_latex_table(sweep: SweepSummary) -> str:
    """Format the content of `settings.tex`.

    Args:
        sweep: The grouped jobs.

    Returns:
        A booktabs `tabular` with one row per setting. Keys and values are escaped.
    """
    arms = [arm for arm in ("weak", "student", "ceiling") if arm in sweep.arms]
    titles = {arm: formatting.format_arm(arm).capitalize() for arm in arms} | {"gain": "Gain"}
    if "ceiling" in arms:
        titles["pgr"] = "PGR"
    if sweep.has_auc_pgr:
        titles["auc_pgr"] = "PGR (AUROC)"
    header = [*map(escape_latex, sweep.keys), "Seeds", *titles.values()]
    rows = [
        [
            *(escape_latex(formatting.format_setting(value)) for value in setting.values.values()),
            str(setting.metrics.seeds),
            *(_format_latex_estimate(setting, name) for name in titles),
        ]
        for setting in sweep.settings
    ]
    header_line, *body_lines = (" & ".join(cells) + r" \\" for cells in [header, *rows])
    alignment = "l" * len(sweep.keys) + "r" * (1 + len(titles))
    lines = [_LATEX_PREAMBLE, rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", header_line]
    return "\n".join([*lines, r"\midrule", *body_lines, r"\bottomrule", r"\end{tabular}", ""])


def escape_latex(text: object) -> str:
    r"""Return LaTeX source that typesets `str(text)` literally, on one line.

    Examples:
        >>> print(escape_latex(r"a_b--\c"))
        a\_b-{}-\textbackslash{}c
    """
    escaped = formatting.replace_unprintable(text).translate(_LATEX_ESCAPES)
    return re.sub(r"([-,])(?=\1)", r"\1{}", escaped)  # `--` and `,,` are ligatures


def _format_latex_estimate(setting: SettingSummary, name: str) -> str:
    metrics = setting.metrics
    value, interval = metrics.get_estimate(name)
    if value is None:
        return "--"
    is_reliable = {"pgr": metrics.pgr_reliable, "auc_pgr": metrics.auc_pgr_reliable}
    scale, spec = (1, ".2f") if name in is_reliable else (100, "+.2f" if name == "gain" else ".1f")
    dagger = "" if is_reliable.get(name, True) else r"^\dagger"
    cell = f"${scale * value:{spec}}{dagger}$"
    if interval:
        low, high = (f"{scale * bound:{spec}}" for bound in interval)
        cell += rf" {{\scriptsize $[{low}, {high}]$}}"
    if name == "gain" and (warnings := metrics.list_warnings()):
        cell += rf" {{\scriptsize ({', '.join(warnings)})}}"
    return cell


def _build_table(rows: list[dict[str, Any]], empty_column: str) -> pa.Table:
    names = dict.fromkeys(name for row in rows for name in row) or [empty_column]
    return pa.table({name: _build_column([row.get(name) for row in rows]) for name in names})


def _build_column(values: list[Any]) -> pa.Array:
    """Build an integer, boolean or float column; for any other mix of types, a string column."""
    types = {type(value) for value in values if value is not None}
    if types in ({int}, {bool}) and all(abs(value or 0) < 2**63 for value in values):
        return pa.array(values)
    if types <= {int, float}:
        return pa.array([None if value is None else float(value) for value in values], pa.float64())
    texts = [v if v is None or isinstance(v, str) else json.dumps(v) for v in values]
    return pa.array(texts, pa.string())
