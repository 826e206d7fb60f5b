"""`experiment=bridge_pretrained`: one teacher, and each kind of student on one pretrained model."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from w2s_torch import Learner, LinearProbe, W2SData
from w2s_torch.data.task_type import TaskType
from w2s_torch.evaluation.intervals import bootstrap_gain_and_pgr, compute_gain_and_pgr
from w2s_torch.evaluation.metrics import find_labeled_rows, find_scored_rows
from w2s_torch.evaluation.predictions import Predictions
from w2s_torch.loop import (
    FitRunner,
    FittedArm,
    FittedStudent,
    Method,
    fit_reference,
    fit_student,
    fit_teacher,
    generate_pseudolabels,
)
from w2s_torch.solvers import Ridge
from w2s_torch.theory import forecast_accuracy
from w2s_torch.theory.components import read_matrix
from w2s_torch.utils.errors import InputError


class StudentSpec(NamedTuple):
    """A student to compare. The `data` of all students differ only in their strong view."""

    data: W2SData
    strong: Learner
    method: Method | None = None


def compare_students(
    weak: Learner | None,
    students: Mapping[str, StudentSpec],
    pseudolabels: str | None,
    runner: FitRunner,
) -> pd.DataFrame:
    """Fit one teacher and every student, and measure them against one ceiling.

    Each student without a method is also fitted on the true pool labels. The most accurate of
    those fits on the test rows is the ceiling of every PGR.

    Args:
        weak: The teacher's learner, or None if the data has a teacher's outputs.
        students: By name. If the first is a ridge probe, the row `theory` precedes it, with its
            accuracy as `forecast_accuracy` predicts it.
        pseudolabels: As in `weak_to_strong`.
        runner: The execution settings.

    Returns:
        A row for each student: the accuracy of `weak`, of the `student` and of its own `ceiling`;
        and `pgr`, with the 95% interval `pgr_low` to `pgr_high`. Undefined values are NaN.
        `pgr_reliable` is as in a run's summary; `theory` has that of the probe.

    Raises:
        InputError: The data lacks the true labels of the pool or of the test rows.
    """
    first_data = next(iter(students.values())).data
    labels = first_data.ground_truth.test.numpy()
    if not (
        find_labeled_rows(labels).any()
        and find_labeled_rows(first_data.ground_truth.pool.numpy()).all()
    ):
        raise InputError("experiment=bridge_pretrained requires true pool and test labels.")
    teacher = fit_teacher(first_data, weak, runner=runner)
    inputs = {
        id(data): generate_pseudolabels(data, teacher, pseudolabels, runner=runner)
        for data in {id(spec.data): spec.data for spec in students.values()}.values()
    }
    teacher_predictions = inputs[id(first_data)].teacher.predict(first_data.test)
    is_scored = find_scored_rows(labels, teacher_predictions.class_indices.cpu().numpy())

    def compute_row_accuracy(predictions: Predictions) -> np.ndarray:
        is_correct = predictions.class_indices.cpu().numpy() == labels
        return is_correct.reshape(len(labels), -1).mean(1)[is_scored]

    def score_fit(fit: FittedArm | None, data: W2SData) -> np.ndarray:
        assert fit is not None
        scores = runner.compute_scores(fit.learner, data.test.strong)
        return compute_row_accuracy(Predictions.from_scores(fit.learner, scores))

    outcomes: dict[str, np.ndarray] = {}
    ceilings, forecast = {}, None
    for name, (data, strong, method) in students.items():
        student = fit_student(inputs[id(data)], strong, method=method, runner=runner)
        if not outcomes:
            forecast = _forecast_probe(student, data, is_scored)
        outcomes[name] = score_fit(student, data)
        if method is None:
            ceilings[name] = score_fit(fit_reference(data, "ceiling", strong, runner=runner), data)

    weak_outcomes = compute_row_accuracy(teacher_predictions)
    best_ceiling, records = max(ceilings.values(), key=np.mean), {}
    if forecast is not None:
        pgr = compute_gain_and_pgr(weak_outcomes.mean(), forecast, best_ceiling.mean())["pgr"]
        records["theory"] = {"student": forecast, "pgr": pgr}
    for name, student_outcomes in outcomes.items():
        entries = bootstrap_gain_and_pgr(weak_outcomes, student_outcomes, best_ceiling)
        low, high = entries.get("pgr_interval") or (math.nan, math.nan)
        records[name] = {
            "student": student_outcomes.mean(),
            "ceiling": ceilings[name].mean() if name in ceilings else math.nan,
            "pgr": entries["pgr"],
            "pgr_low": low,
            "pgr_high": high,
            "pgr_reliable": bool(entries.get("pgr_reliable")),
        }
    table = pd.DataFrame(records.values(), index=pd.Index(list(records), name="head"))
    columns = ["weak", "student", "ceiling", "pgr", "pgr_low", "pgr_high"]
    numbers = table.assign(weak=weak_outcomes.mean())[columns].astype(float)
    return numbers.assign(pgr_reliable=table["pgr_reliable"].bfill().astype(bool))


def _forecast_probe(student: FittedStudent, data: W2SData, is_scored: np.ndarray) -> float | None:
    """Predict a ridge probe's accuracy at its own penalty; None for any other student."""
    probe, inputs = student.learner, student.inputs
    is_ridge = isinstance(probe, LinearProbe) and type(probe.solver) is Ridge and probe.has_bias
    if not is_ridge or probe.report.get("standardized") or data.task.type is TaskType.CHOICE:
        return None
    pool, test = read_matrix("pool", inputs.pool.strong), read_matrix("test", data.test.strong)
    table = forecast_accuracy(
        pool,
        inputs.targets,
        test[is_scored],
        data.ground_truth.test[is_scored],
        sizes=[len(pool)],
        penalties=[probe.report["alpha"] / float(pool.var(0, correction=0).sum())],
    )
    return float(table["predicted"].iloc[0])
