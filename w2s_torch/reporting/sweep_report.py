"""The report on the jobs below a directory: an HTML page, tables and PDF figures."""

from pathlib import Path

from matplotlib.figure import Figure
from pyarrow import parquet

from w2s_torch.data.io.label_writing import write_labels
from w2s_torch.reporting import commands, console, pages, run_files, run_page, tables
from w2s_torch.reporting.jobs import FinishedJob
from w2s_torch.reporting.plots import run_figures, style, sweep_figures
from w2s_torch.reporting.sweep import SettingSummary, SweepSummary
from w2s_torch.utils.errors import InputError
from w2s_torch.utils.output_directory import OutputDirectory
from w2s_torch.utils.write_policy import WritePolicy


def write_report(directory: str | Path, overwrite: bool = False) -> Path:
    """Write the report on the jobs below a directory, and print its summary.

    The files are `report.html`, `runs.parquet`, `settings.csv`, `settings.tex` and
    `figures/NAME.pdf`. Figures of an earlier report that no longer apply are deleted.

    Args:
        directory: A directory with runs at or below it. The files are written there.
        overwrite: Replace files of those names that are not unmodified earlier outputs.

    Returns:
        The path of `report.html`.

    Raises:
        InputError: `directory` has no runs, or a user's file would be replaced without `overwrite`.
    """
    directory = Path(directory).expanduser()
    if not directory.is_dir():
        raise InputError(f"runs={directory} is not a directory. Name one that contains runs.")
    sweep = SweepSummary.from_directory(directory)
    match sweep.jobs:
        case [] if not (directory / "multirun.yaml").exists():
            raise InputError(f"runs={directory} contains no run: it has no result.json below it.")
        case [FinishedJob(name=".", summary=summary, command=command)]:
            figures = run_figures.plot_run(summary)
            page = run_page.render_run_page(summary, command, figures)
        case _:
            plots = sweep_figures.plot_sweep(sweep)
            figures = plots.name_figures()
            page = render_sweep_page(sweep, directory.resolve().name, plots)

    with OutputDirectory(
        directory, WritePolicy(overwrite=overwrite), remove_stale=False
    ) as outputs:
        outputs.check_names(run_files.REPORT_FILES)
        staging, latex_table = outputs.staging, tables.format_latex_table(sweep)
        parquet.write_table(tables.build_runs_table(sweep), staging / run_files.RUNS_TABLE)
        write_labels(staging / run_files.SETTINGS_CSV, tables.build_settings_table(sweep))
        (staging / run_files.SETTINGS_LATEX).write_text(latex_table, encoding="utf-8")
        pages.write_html(staging / run_files.PAGE, page)
        _write_figures(directory / run_files.FIGURE_DIRECTORY, figures, overwrite)
    print(console.format_sweep(sweep))
    return directory / run_files.PAGE


def _write_figures(directory: Path, figures: dict[str, Figure], overwrite: bool) -> None:
    """Publish NAME.pdf in a transaction of its own, which deletes only stale report figures."""
    if figures or directory.is_dir():
        with OutputDirectory(directory, WritePolicy("w2s-report", overwrite)) as outputs:
            for name, figure in figures.items():
                style.save_figure(figure, outputs.staging / name, ["pdf"])


def render_sweep_page(sweep: SweepSummary, name: str, plots: sweep_figures.SweepFigures) -> str:
    """Render a sweep's `report.html`.

    Args:
        sweep: The grouped jobs.
        name: The sweep's name, for the title.
        plots: The output of `plot_sweep(sweep)`.

    Returns:
        A self-contained HTML document.
    """
    error_totals = [sum(setting.metrics.error_rates.values()) for setting in sweep.settings]
    overrides = [job.overrides for job in sweep.jobs if job.overrides is not None]
    return pages.render_template(
        "sweep.html",
        name=name,
        sweep=sweep,
        best=sweep.select_headline_setting(),
        gain_limits=_compute_gain_limits(sweep.settings),
        max_error_rate=max(error_totals, default=0),
        plots=plots,
        spectra=[run_figures.get_spectra(s.jobs[0].summary) for s in plots.spectrum_settings],
        notes=sweep.count_notes(),
        commands=commands.format_sweep_commands(overrides),
    )


def _compute_gain_limits(settings: list[SettingSummary]) -> tuple[float, float]:
    """Return limits that span 0, every gain, and intervals up to one range of gains beyond them."""
    gains = [0, *(setting.metrics.gain or 0 for setting in settings)]
    values = gains + [bound for s in settings for bound in s.metrics.gain_interval or ()]
    margin = max(gains) - min(gains) or 0.01
    return max(min(values), min(gains) - margin), min(max(values), max(gains) + margin)
