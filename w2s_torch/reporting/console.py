"""Terminal summaries of a run and of a sweep."""

import io
from collections import Counter
from collections.abc import Iterable, Mapping

from rich import box
from rich.console import Console
from rich.table import Table

from w2s_torch.evaluation.summary import RunSummary
from w2s_torch.reporting import formatting, headlines
from w2s_torch.utils.errors import WARNING_PREFIX
lazy from w2s_torch.reporting.sweep import SettingSummary, SweepSummary

_MAX_SETTING_ROWS = 24
_MAX_SWEEP_WARNINGS = 3


def format_summary(summary: RunSummary) -> str:
    """Format a run's headline, row counts, table of arms, gain, PGR and notes.

    Args:
        summary: The run's summary.

    Returns:
        Plain text without color codes.
    """
    lines = [headlines.describe_run(summary).text, _format_row_counts(summary), ""]
    estimate = summary.get("cross_validation")
    if summary.accuracy["student"] is not None or not estimate:
        lines += [_format_arm_table(summary), *_format_comparison(summary)]
    if estimate:
        lines.append(formatting.format_cross_validation(estimate))
    notes = map(formatting.split_note, summary.notes)
    return "\n".join([*lines, *(f"{level.capitalize()}: {text}" for level, text in notes)])


def _format_arm_table(summary: RunSummary) -> str:
    metrics: dict[str, Mapping[str, float | None] | None] = {
        "accuracy": summary.accuracy,
        "balanced": None if summary.exact else summary.balanced_accuracy,
        "AUC": summary.auc,
        "exact match": summary.exact_match,
        "survival": summary.survival,
        "contamination": summary.contamination,
    }
    columns: list[tuple[str, Mapping[str, float | None]]] = []
    for title, values in metrics.items():
        if values:
            columns.append((title, values))
            if predicted := (summary.theory or {}).get(title):
                columns.append(("(theory)", predicted))
    if all_rows := summary.all_test_rows:
        columns.append((f"accuracy, all {all_rows.rows:,} rows", all_rows.accuracy))
    table = Table(
        "arm", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True
    )
    for title, _ in columns:
        table.add_column(title, justify="right")
    for arm in summary.accuracy:
        cells = (formatting.format_estimate(values.get(arm), None, ".4f") for _, values in columns)
        table.add_row(arm, *cells)
    text = io.StringIO()
    Console(file=text, width=120, markup=False, force_jupyter=False, color_system=None).print(table)
    return text.getvalue()


def _format_row_counts(summary: RunSummary) -> str:
    sizes = summary.sizes
    test = "exact test error" if summary.exact else f"{sizes.scored or 0:,} test rows scored"
    return f"{formatting.format_clean_size(sizes)}, {formatting.format_pool_size(sizes)}, {test}"


def _format_comparison(summary: RunSummary) -> list[str]:
    reasons, lines = summary.reasons, []
    if summary.gain is not None:
        gain = formatting.format_estimate(summary.gain, summary.gain_interval, "+.4f")
        lines.append(f"gain  {gain}".replace(" [", "  ["))
    if summary.pgr is None:
        lines.append(f"PGR   undefined. {reasons['pgr']}")
    else:
        pgr = formatting.format_estimate(summary.pgr, summary.pgr_interval, ".3f")
        warning = "" if summary.pgr_reliable else f"  unreliable. {reasons['pgr_reliable']}"
        lines.append(f"PGR   {pgr}".replace(" [", "  [") + warning)
    if summary.auc_pgr is not None:
        pgr = formatting.format_estimate(summary.auc_pgr, summary.auc_pgr_interval, ".3f")
        warning = "" if summary.auc_pgr_reliable else f"  unreliable. {reasons['auc_pgr_reliable']}"
        lines.append(f"PGR in AUC  {pgr}".replace(" [", "  [") + warning)
    elif "auc_pgr" in reasons:
        lines.append(f"PGR in AUC  undefined. {reasons['auc_pgr']}")
    if objective := formatting.format_objective(summary):
        lines.append(objective)
    if errors := summary.errors:
        spec = ".1%" if summary.exact else ","
        lines += [
            f"Errors: {errors.fixed:{spec}} by the teacher only, {errors.copied:{spec}} by both, "
            f"{errors.added:{spec}} by the student only.",
            f"Student and teacher agree on {summary.agreement:.1%} of their predictions.",
        ]
    if summary.gain_interval:
        lines.append(f"Intervals: {summary.intervals}.")
    elif summary.exact:
        lines.append(reasons["gain_interval"])
    return lines


def format_sweep(sweep: SweepSummary) -> str:
    """Format a sweep's headline, its first settings, its warnings, and the jobs without a result.

    Args:
        sweep: The grouped jobs.

    Returns:
        Plain text without color codes.
    """
    lines = [sweep.headline.text]
    if settings := sweep.settings[:_MAX_SETTING_ROWS]:
        titles = {"pgr": "PGR"} | ({"auc_pgr": "PGR in AUC"} if sweep.has_auc_pgr else {})
        header = [*sweep.keys, "seeds", "weak", "student", "ceiling", "gain", *titles.values(), ""]
        rows = [header, *(_format_setting_cells(setting, titles) for setting in settings)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows]
        lines += ["", table[0], "─" * max(map(len, table)), *table[1:], ""]
        if omitted_count := len(sweep.settings) - len(settings):
            lines.append(f"The report has {omitted_count:,} more settings.")
        has_unreliable_pgr = any(
            False in (setting.metrics.pgr_reliable, setting.metrics.auc_pgr_reliable)
            for setting in settings
        )
        lines.append(
            "Values are means over seeds, with 95% intervals. With one seed, an interval covers "
            "only the sampling of test rows." + " ? marks an unreliable PGR." * has_unreliable_pgr
        )
    if warning := sweep.describe_input_versions():
        lines.append(WARNING_PREFIX + warning)
    lines += [
        f"{note} ({count:,} job{'s' * (count > 1)})"
        for note, count in sweep.count_notes()[:_MAX_SWEEP_WARNINGS]
        if note.startswith(WARNING_PREFIX)
    ]
    if sweep.duplicates:
        lines.append(f"{len(sweep.duplicates):,} jobs are repeated by later ones and not counted.")
    if failures := sweep.failures:
        lines.append(f"{len(failures):,} of {len(sweep.jobs):,} jobs have no result:")
        errors = Counter(formatting.truncate_text(job.error, 200) for job in failures)
        lines += [f"  {count} × {error}" for error, count in errors.most_common(3)]
    return "\n".join(lines)


def _format_setting_cells(setting: SettingSummary, pgr_names: Iterable[str]) -> list[str]:
    metrics = setting.metrics
    values = map(formatting.format_setting, setting.values.values())
    accuracies = map(metrics.accuracy.get, ("weak", "student", "ceiling"))
    return [
        *(formatting.truncate_text(value, 28) for value in values),
        str(metrics.seeds),
        *(formatting.format_estimate(accuracy, None, ".4f") for accuracy in accuracies),
        formatting.format_estimate(metrics.gain, metrics.gain_interval, "+.4f"),
        *(
            formatting.format_estimate(*metrics.get_estimate(name), ".2f")
            + " ?" * (getattr(metrics, f"{name}_reliable") is False)
            for name in pgr_names
        ),
        ", ".join(metrics.list_warnings()),
    ]
