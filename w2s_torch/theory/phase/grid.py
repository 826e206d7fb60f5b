"""Simulated and predicted metrics over a one- or two-dimensional grid of Gaussian models."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import batched, product
from typing import Any, NamedTuple

import pandas as pd

from w2s_torch.theory import theorems
from w2s_torch.theory.checks import validate_integer
from w2s_torch.theory.measures import ArmMetrics
from w2s_torch.theory.phase.axis import Axis
from w2s_torch.theory.prediction import Prediction
from w2s_torch.theory.procedure import ARMS, Procedure
from w2s_torch.theory.settings import ProcedureSettings
from w2s_torch.theory.simulation import plan_sketch, simulate_grid
from w2s_torch.utils.errors import InputError, check_choice
from w2s_torch.utils.progress import track_progress
from w2s_torch.utils.statistics import compute_t_interval

METRICS = tuple(item.name for item in fields(ArmMetrics))
_MARGIN_COLUMNS = ("published", "derived", "clean", "inside", "disputed")
_MAX_CELLS = 20_000
_CELLS_PER_BATCH = 256  # cells whose trials are in memory at the same time


class _Cell(NamedTuple):
    """One grid point: its descriptive table columns, and its procedure or validation error."""

    columns: dict[str, Any]
    procedure: Procedure | InputError


@dataclass(frozen=True)
class ParameterGrid:
    """A model with one or two of its settings varied.

    Attributes:
        model: The settings that are held fixed.
        x: The first varied setting.
        y: The second varied setting, or None for a curve.
        arms: Arms to evaluate, from `weak`, `student`, `ceiling` and `strong_clean`.
        trials: Simulated trials per cell. At 0, cells are only predicted.
        max_rows: A cell whose sketch has more rows is only predicted. The cost of a trial is cubic
            in the number of rows.
        n_test: Rows sampled per trial for exact match and multiclass accuracy.
        seed: Random seed.

    Raises:
        InputError: If a setting is invalid, the grid has over 20,000 cells, or no cell is valid.

    Examples:
        >>> grid = ParameterGrid(ProcedureSettings(), Axis("m", values=[50, 161]), trials=0)
        >>> grid.compute_table()["accuracy_predicted"].round(2).tolist()
        [0.61, 0.64, 0.61, 0.67]
    """

    model: ProcedureSettings
    x: Axis
    y: Axis | None = None
    arms: Sequence[str] = ("weak", "student")
    trials: int = 64
    max_rows: int = 256
    n_test: int = 2000
    seed: int = 0

    def __post_init__(self) -> None:
        if isinstance(self.arms, str) or not self.arms:
            raise InputError(f"arms={self.arms} must be a list, such as [weak,student].")
        for arm in self.arms:
            check_choice("arms", arm, ARMS)
        for key, minimum in (("trials", 0), ("max_rows", 1), ("n_test", 1), ("seed", 0)):
            object.__setattr__(self, key, validate_integer(key, getattr(self, key), minimum))
        if self.y is not None and self.y.key == self.x.key:
            raise InputError(f"x.key and y.key are both {self.x.key}. For a curve set y.key=null.")
        for key in {"m", "u"} & set(self.points):
            if self.model.m is not None or self.model.u is not None:
                raise InputError(f"An axis sets {key}, so m and u must be left null.")
        if math.prod(map(len, self.points.values())) > _MAX_CELLS:
            raise InputError(f"The grid has over {_MAX_CELLS:,} cells. Lower x.steps or y.steps.")
        errors = [cell.procedure for cell in self._cells if isinstance(cell.procedure, InputError)]
        if len(errors) == len(self._cells):
            raise errors[len(errors) // 2]

    @cached_property
    def points(self) -> dict[str, list[float]]:
        """The values of each varied setting, by key."""
        axes = {"x": self.x} | ({"y": self.y} if self.y else {})
        return {axis.key: axis.get_points(self.model, name) for name, axis in axes.items()}

    def compute_table(self) -> pd.DataFrame:
        """Simulate and predict every cell.

        Returns:
            One row per cell and arm. Each metric M has the columns M (the simulated mean), M_low
            and M_high (its 95% t interval) and M_predicted. `status` is `simulated`, `predicted`,
            `skipped` (neither is possible) or `invalid` (not an ensemble), with a `reason`. Valid
            cells also have `u_clean` and the columns of `summarize_verdicts`.
        """
        batches = batched(self._cells, _CELLS_PER_BATCH, strict=False)
        return pd.DataFrame([row for batch in batches for row in self._compute_rows(batch)])

    def compute_regions(self) -> pd.DataFrame:
        """Evaluate the theorems on a finer grid over the same ranges.

        Returns:
            One row per point, with its coordinates and five margins, NaN for an invalid ensemble.
            `published`, `derived` and `clean` are u minus each threshold, `clean` only where
            `clean_binary` applies. `inside` is positive where the paper's main theorem applies.
            `disputed` is positive where its verdict is failure and the derived verdict is success.
        """
        steps = 400 if self.y is None else 60
        fine_points = {
            axis.key: axis.interpolate_points(values[0], values[-1], steps)
            for axis, values in zip((self.x, self.y), self.points.values(), strict=False)
            if axis
        }
        rows = []
        for coordinates, model in self._iter_models(fine_points):
            margins = dict.fromkeys(_MARGIN_COLUMNS, math.nan)
            with suppress(InputError):
                margins = _compute_margins(model)
            rows.append(coordinates | margins)
        return pd.DataFrame(rows)

    def _iter_models(
        self, points: dict[str, list[float]]
    ) -> Iterator[tuple[dict[str, float], ProcedureSettings]]:
        for values in product(*points.values()):
            model = self.model
            for key, value in zip(points, values, strict=True):
                model = model.replace_value(key, value)
            yield dict(zip(points, map(float, values), strict=True)), model

    @cached_property
    def _cells(self) -> list[_Cell]:
        cells = []
        for coordinates, model in self._iter_models(self.points):
            try:
                procedure = model.build_procedure()
            except InputError as error:
                cells.append(_Cell(coordinates, error))
                continue
            ensemble = model.build_ensemble()
            columns = {
                **coordinates,
                "n": float(procedure.n),
                "m": float(procedure.m),
                "k": procedure.spectrum.k,
                **theorems.summarize_verdicts(ensemble, model.get_pool_exponent()),
                "u_clean": theorems.u_clean(ensemble.strong),
            }
            cells.append(_Cell(columns, procedure))
        return cells

    def _compute_rows(self, cells: Sequence[_Cell]) -> list[dict[str, Any]]:
        procedures = [cell.procedure for cell in cells if isinstance(cell.procedure, Procedure)]
        skip_reasons = {key: self._get_skip_reason(*key) for key in product(procedures, self.arms)}
        simulated: dict[tuple[Procedure, str], ArmMetrics] = {}
        for arm in self.arms:
            simulations = simulate_grid(
                [procedure for procedure in procedures if not skip_reasons[procedure, arm]],
                trials=self.trials or 1,
                seed=self.seed,
                n_test=self.n_test,
                arms=[arm],
            )
            simulated |= {(item.procedure, arm): item.arm(arm) for item in simulations}

        rows = []
        for cell, arm in track_progress(list(product(cells, self.arms)), "Predicting"):
            row, procedure = {**cell.columns, "arm": arm}, cell.procedure
            if isinstance(procedure, InputError):
                rows.append(row | {"status": "invalid", "reason": str(procedure)})
                continue
            row |= {"status": "skipped", "reason": skip_reasons[procedure, arm]}
            if procedure.spectrum.labels != "multiclass":
                predicted = Prediction(procedure).arm(arm).to_dict()
                row |= {f"{name}_predicted": value for name, value in predicted.items()}
                row["status"] = "predicted"
            if (procedure, arm) in simulated:
                row |= {"status": "simulated", **_summarize_trials(simulated[procedure, arm])}
            rows.append(row)
        return rows

    def _get_skip_reason(self, procedure: Procedure, arm: str) -> str:
        """Return the reason why `arm` is not simulated, or "" if it is."""
        if not self.trials:
            return "trials=0"
        for name in ("weak", "student") if arm == "student" else (arm,):
            sketch = plan_sketch(procedure, name)
            if sketch.row_count > self.max_rows:
                return f"The sketch has {sketch.row_count:.3g} rows, and max_rows={self.max_rows}."
            try:
                sketch.check_feasible()
            except InputError as error:
                return str(error)
        return ""


def _compute_margins(model: ProcedureSettings) -> dict[str, float]:
    ensemble, u = model.build_ensemble(), model.get_pool_exponent()
    published = theorems.weak_to_strong_binary(ensemble, u)
    derived = theorems.weak_to_strong_derived(ensemble, u)
    clean = theorems.clean_binary(ensemble.strong, u)
    inside = -1.0 if ensemble.labels == "multiclass" else published.margin  # no one-hot theorem
    return {
        "published": published.threshold.margin,
        "derived": u - theorems.u_derived(ensemble),
        "clean": clean.threshold.margin if clean.margin > 0 else math.nan,
        "inside": inside,
        "disputed": min(
            inside, -published.threshold.margin, derived.margin, derived.threshold.margin
        ),
    }


def _summarize_trials(metrics: ArmMetrics) -> dict[str, float]:
    row: dict[str, float] = {}
    for name, values in metrics.to_dict().items():
        low, high = compute_t_interval(values) or (math.nan, math.nan)
        row |= {name: float(values.mean()), f"{name}_low": low, f"{name}_high": high}
    return row
