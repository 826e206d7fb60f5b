"""The study that `w2s-phase` runs: one figure of panels, each of one or more series."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from matplotlib.axes import Axes

from w2s_torch.reporting.plots import phase_curves, phase_diagram, style
from w2s_torch.reporting.plots.phase_legends import Series, draw_shared_legend
from w2s_torch.theory.phase.axis import Axis
from w2s_torch.theory.phase.grid import METRICS, ParameterGrid
from w2s_torch.theory.phase.spectrum_and_tail import GramSpectrumJob, TailProbabilityJob
from w2s_torch.theory.settings import ProcedureSettings
from w2s_torch.utils.errors import InputError, check_choice, check_count
from w2s_torch.utils.files import write_atomically

type Job = ParameterGrid | GramSpectrumJob | TailProbabilityJob

_PANEL_KINDS = ("sweep", "regimes", "gram", "tail", "tail_ratio")
_COMMAND_KEYS = ("panels", "columns", "logger", "overwrite")
_DISPLAY_KEYS = ("metric", "log", "theorem")
_PANEL_DEFAULTS = {
    "kind": "sweep",
    "title": "",
    "series": None,
    "label": "",
    "rho": None,
    "delta": None,
}
_LABEL_TYPES_BY_METRIC = {
    "exact_match": ("multilabel",),
    "argmax_accuracy": ("multilabel", "multiclass"),
}


class SeriesSpec(NamedTuple):
    """One series of a panel.

    Attributes:
        settings: The panel's settings, with the overrides of the series applied.
        job: The job that computes the table of the series.
    """

    settings: Mapping[str, Any]
    job: Job


@dataclass(frozen=True)
class Panel:
    """One subplot.

    Attributes:
        settings: The study's settings, with the overrides of the panel applied.
        series: The series, by name.
    """

    settings: Mapping[str, Any]
    series: dict[str, SeriesSpec]


@dataclass(frozen=True)
class PhaseStudy:
    """A validated figure specification. Nothing is computed until `run` is called.

    Attributes:
        panels: The panels, by name.
        column_count: Number of panels in each row of the figure.
        used_keys: The dotted keys of the settings that at least one series uses.
    """

    panels: dict[str, Panel]
    column_count: int
    used_keys: frozenset[str] = frozenset()

    @staticmethod
    def from_settings(config: Mapping[str, Any]) -> PhaseStudy:
        """Validate the settings and build the job of each series.

        Args:
            config: The settings of conf/phase.yaml. Each entry of `panels` overrides them, and each
                entry of a panel's `series` overrides that panel's.

        Returns:
            The study.

        Raises:
            InputError: If a key is unknown or a value is invalid.
        """
        base = _PANEL_DEFAULTS | {key: config[key] for key in config if key not in _COMMAND_KEYS}
        known_keys = {
            *_get_field_names(ProcedureSettings),
            *_get_field_names(ParameterGrid),
            *_PANEL_DEFAULTS,
            *_DISPLAY_KEYS,
        }
        for key in set(base) - known_keys:
            raise InputError(f"{key} is not a setting. --help lists them.")
        panels, used_keys = {}, {"panels", "columns"}
        for name, panel_overrides in (config["panels"] or {"main": {}}).items():
            panel_settings = _apply_overrides(base, panel_overrides, f"panels.{name}")
            check_choice(f"panels.{name}.kind", panel_settings["kind"], _PANEL_KINDS)
            series = {}
            for key, overrides in (panel_settings["series"] or {"main": {}}).items():
                path = f"panels.{name}.series.{key}"
                settings = _apply_overrides(panel_settings, overrides, path)
                series[key] = SeriesSpec(settings, _build_job(settings))
                overridden_keys = _list_keys(panel_overrides) | _list_keys(overrides)
                used_keys |= _find_used_keys(*series[key]) - overridden_keys
            if len(series) > 1 and any(getattr(spec.job, "y", None) for spec in series.values()):
                raise InputError(f"The diagram panels.{name} can show one series. Set y.key=null.")
            panels[name] = Panel(panel_settings, series)
        check_count("columns", config["columns"])
        return PhaseStudy(panels, min(config["columns"], len(panels)), frozenset(used_keys))

    def run(self, output_directory: str | Path) -> tuple[pd.DataFrame, list[Path]]:
        """Compute every series, and write phase.csv, phase.png and phase.pdf.

        Args:
            output_directory: An existing directory.

        Returns:
            The content of phase.csv, and the paths of the two figure files.
        """
        jobs = {
            (name, key): spec.job
            for name, panel in self.panels.items()
            for key, spec in panel.series.items()
        }
        distinct_jobs = {repr(job): job for job in jobs.values()}  # panels may share a job
        computed = {identity: job.compute_table() for identity, job in distinct_jobs.items()}
        tables = {key: computed[repr(job)] for key, job in jobs.items()}
        table = pd.concat(tables, names=["panel", "series"]).reset_index([0, 1])
        with write_atomically(Path(output_directory) / "phase.csv") as temporary_path:
            table.to_csv(temporary_path, index=False)

        with style.use_style():
            panel_size = (6.0, 4.4) if len(self.panels) == 1 else (4.2, 3.7)
            row_count = math.ceil(len(self.panels) / self.column_count)
            figure = style.create_figure(row_count, self.column_count, panel_size)
            for unused_axes in figure.axes[len(self.panels) :]:
                unused_axes.remove()
            for axes, (name, panel) in zip(list(figure.axes), self.panels.items(), strict=True):
                _draw_panel(axes, panel, {key: tables[name, key] for key in panel.series})
            phase_diagram.add_colorbars(figure)
            draw_shared_legend(figure)
            paths = style.save_figure(figure, Path(output_directory) / "phase")
        return table.reset_index(drop=True), paths

    @staticmethod
    def format_summary(table: pd.DataFrame) -> str:
        """Summarize a study for the console.

        Args:
            table: The table that `run` returns.

        Returns:
            The number of rows of each status, the error of the prediction, and the number of rows
            on which the paper's verdict and the derived verdict are opposite.
        """
        if "status" not in table:
            return f"{len(table):,} rows."
        counts = table["status"].value_counts()
        lines = [
            "Rows of phase.csv, one for each grid cell and arm: "
            + ", ".join(f"{count:,} {status}" for status, count in counts.items())
            + "."
        ]
        for status in ("predicted", "skipped", "invalid"):
            for reason in table["reason"][table["status"] == status].head(1):
                lines.append(f"Why the first {status} row was not simulated: {reason}")
        if {"accuracy", "accuracy_predicted"} <= set(table):
            error = 100 * (table["accuracy"] - table["accuracy_predicted"]).abs()
            lines.append(
                f"Simulated and predicted accuracy differ by {error.mean():.2f} points on average "
                f"and {error.max():.2f} at most, sampling noise included."
            )
        disputed = table.query("arm == 'student' and theorem == 'failure' and derived == 'success'")
        if len(disputed):
            lines.append(
                f"In {len(disputed):,} of the cells, the paper's theorem predicts failure and the "
                "derived threshold success. See the columns theorem and derived."
            )
        return "\n".join(lines)


def _apply_overrides(base: Mapping[str, Any], overrides: Any, path: str) -> dict[str, Any]:
    """Merge `overrides` into `base` recursively. `path` is their dotted key in error messages."""
    if not isinstance(overrides, Mapping):
        raise InputError(f"{path} must be a mapping of settings, such as {{n: 100}}.")
    merged = dict(base)
    for key, value in overrides.items():
        if key not in base:
            raise InputError(f"{path}.{key} is not a setting. Choose from: {', '.join(base)}.")
        is_nested = isinstance(base[key], Mapping) and key != "series"
        merged[key] = _apply_overrides(base[key], value, f"{path}.{key}") if is_nested else value
    return merged


def _list_keys(settings: Mapping[str, Any]) -> set[str]:
    """Return the dotted keys of settings that are nested at most two levels deep."""
    nested = {key: value for key, value in settings.items() if isinstance(value, Mapping)}
    return {
        *(settings.keys() - nested),
        *(f"{key}.{name}" for key in nested for name in nested[key]),
    }


def _find_used_keys(settings: Mapping[str, Any], job: Job) -> set[str]:
    """Return the dotted keys in a series' `settings` that affect its table or its figure."""
    names = _get_field_names(job) | {"kind", "title", "series", "label"}
    if not isinstance(job, TailProbabilityJob):
        names |= _get_field_names(ProcedureSettings)
    unused = set()
    if isinstance(job, ParameterGrid):
        names |= set(_DISPLAY_KEYS)
        unused = {*job.points, *(["log"] if job.y else [])}
        if settings["kind"] == "regimes":
            unused.add("theorem")
        for name, axis in {"x": job.x, "y": job.y}.items():
            if axis is None or axis.values is not None:
                unused |= {f"{name}.range", f"{name}.steps"}
            if axis is None:
                unused.add(f"{name}.values")
    return _list_keys({name: settings[name] for name in names & settings.keys()}) - unused


def _get_field_names(dataclass_or_instance: Any) -> set[str]:
    return {item.name for item in fields(dataclass_or_instance)}


def _instantiate[T](dataclass_type: type[T], settings: Mapping[str, Any]) -> T:
    """Construct a dataclass from the entries of `settings` that are its fields."""
    return dataclass_type(**{name: settings[name] for name in _get_field_names(dataclass_type)})


def _build_job(settings: Mapping[str, Any]) -> Job:
    check_count("seed", settings["seed"], 0)
    if settings["kind"].startswith("tail"):
        return _instantiate(TailProbabilityJob, settings)
    model = _instantiate(ProcedureSettings, settings)
    if settings["kind"] == "gram":
        return GramSpectrumJob(model, settings["seed"])
    for name in "xy":
        if not isinstance(settings[name], Mapping):
            raise InputError(
                f"{name}={settings[name]} must be a mapping. Set {name}.key=u or another setting; "
                "for a curve, y.key=null."
            )
    x, y = (Axis(**_apply_overrides(vars(Axis("u")), settings[name], name)) for name in "xy")
    if settings["kind"] == "regimes" and not y.key:
        raise InputError("kind=regimes requires two axes, got y.key=null. Set y.key.")
    grid = _instantiate(
        ParameterGrid, {**settings, "model": model, "x": x, "y": y if y.key else None}
    )
    metric = settings["metric"]
    check_choice("metric", metric, METRICS)
    if metric == "agreement" and "student" not in grid.arms:
        raise InputError("metric=agreement is defined only for the student. Add student to arms.")
    if (label_types := _LABEL_TYPES_BY_METRIC.get(metric)) and model.labels not in label_types:
        raise InputError(f"metric={metric} requires labels={' or '.join(label_types)}.")
    return grid


def _draw_panel(axes: Axes, panel: Panel, tables: Mapping[str, pd.DataFrame]) -> None:
    settings = panel.settings
    series = [
        Series(
            tables[key],
            style.escape_mathtext(spec.settings["label"] or (key if len(tables) > 1 else "")),
            spec.settings["metric"],
        )
        for key, spec in panel.series.items()
    ]
    axes.set_title(style.escape_mathtext(settings["title"]))
    grids = [spec.job for spec in panel.series.values() if isinstance(spec.job, ParameterGrid)]
    if settings["kind"] == "gram":
        phase_curves.plot_gram_spectrum(axes, series)
    elif grids:
        _draw_grids(axes, settings, grids, series)
    else:
        phase_curves.plot_tail_probability(axes, series, ratio=settings["kind"] == "tail_ratio")


def _draw_grids(
    axes: Axes, settings: Mapping[str, Any], grids: list[ParameterGrid], series: list[Series]
) -> None:
    x, y, is_regime_plot = grids[0].x, grids[0].y, settings["kind"] == "regimes"
    if not settings["title"]:
        axes.set_title(_format_caption(grids[0]), size=8.5)
    regions = [grid.compute_regions() for grid in grids if settings["theorem"] or is_regime_plot]
    shared_regions = regions[0] if regions and all(map(regions[0].equals, regions)) else None
    axes.set_xscale("log" if x.is_logarithmic else "linear")
    axes.set_yscale("log" if (y.is_logarithmic if y else settings["log"]) else "linear")
    if y is None:
        phase_curves.plot_curves(axes, series, x.key, shared_regions)
    elif is_regime_plot:
        phase_diagram.plot_regimes(axes, series[0], x.key, y.key, regions[0])
    else:
        phase_diagram.plot_diagram(axes, series[0], x.key, y.key, shared_regions)


def _format_caption(grid: ParameterGrid) -> str:
    """List the settings that `grid` holds fixed, with a letter for each varied exponent."""
    model = grid.model
    sizes = {key: getattr(model, key) for key in ("n", "m", "u") if key not in grid.points}
    parts = [f"{key} = {value:g}" for key, value in sizes.items() if value is not None]
    for role in ("strong", "weak"):
        values = model.get_exponents(role)
        exponents = (key if f"{role}.{key}" in grid.points else f"{values[key]:g}" for key in "pqr")
        parts.append(f"{role} ({', '.join(exponents)})")
    return re.sub(r"(?<= )1e\+0?(\d+)", r"$10^{\1}$", ";  ".join([*parts, model.student]))
