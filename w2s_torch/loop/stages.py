"""The stages of a run: fit a teacher, generate pseudolabels, fit a student, and evaluate.

A stage takes settings of Lightning's `Trainer` as keyword arguments, or a `runner` that holds them
with a process group, a fit cache and a tracker. It modifies none of its arguments, so the output
of one stage can be passed to any number of later ones.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

lazy from sklearn.base import BaseEstimator

from w2s_torch.data.module import W2SData
from w2s_torch.data.task import Task
from w2s_torch.evaluation.arms import (
    add_spectrum,
    add_theory,
    evaluate_arms,
    find_missing_labels_reason,
)
from w2s_torch.evaluation.label_sources import summarize_label_sources
from w2s_torch.evaluation.summary import Curve, RunSummary
from w2s_torch.evaluation.teacher_check import check_teacher_outputs
from w2s_torch.learners import Learner
from w2s_torch.loop import arguments
from w2s_torch.loop.label_model import LabelModel
from w2s_torch.loop.method import Method, MethodInput, MethodOutput, Plain
from w2s_torch.loop.methods.auto.method import Auto
from w2s_torch.loop.placement import transfer_data, transfer_split
from w2s_torch.loop.result import ArmPredictor, Result
from w2s_torch.loop.runner import FitRunner
from w2s_torch.loop.teacher import Teacher
from w2s_torch.utils import devices
from w2s_torch.utils.errors import InputError, check_choice, check_type
from w2s_torch.utils.files import to_jsonable

_EXTERNAL_STUDENT_NOTE = (
    "The student was passed to evaluate without its pseudolabels, so this result does not record "
    "how it was trained."
)


@dataclass(frozen=True, repr=False)
class FittedArm:
    """A fitted learner with the records of its fit.

    Attributes:
        name: The arm that it was fitted as. `evaluate` accepts it as any arm.
        learner: The fitted learner.
        curves: The metrics of each step, by the name of the fit.
        timings: Seconds, by the name of the fit or phase.
    """

    name: str
    learner: Learner
    curves: Mapping[str, Curve]
    timings: Mapping[str, float]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}, {self.learner!r})"


@dataclass(frozen=True, repr=False)
class FittedStudent(FittedArm):
    """A fitted student with the method that trained it.

    Attributes:
        method: The method.
        inputs: The pseudolabels that the method received.
        output: The method's report, notes and extra students.
    """

    method: Method
    inputs: MethodInput
    output: MethodOutput


class _RestrictedRunner(FitRunner):
    """The runner that a method receives. Its `monitors` and `curves` stay empty.

    Those of the wrapped runner, which does the fits, may hold test labels and test metrics.
    """

    def __init__(self, runner: FitRunner) -> None:
        super().__init__(runner.task, runner.trainer_settings, group=runner.group)
        self.device = runner.device
        self.timings, self._fit_with_records = runner.timings, runner.fit

    def fit(self, *args: Any, **kwargs: Any) -> Learner:
        return self._fit_with_records(*args, **kwargs)


def fit_teacher(
    data: W2SData,
    weak: Learner | BaseEstimator | None = None,
    *,
    runner: FitRunner | None = None,
    **trainer: Any,
) -> FittedArm | None:
    """Fit a copy of `weak` on the weak view of the clean rows.

    Args:
        data: The splits.
        weak: The teacher's learner or scikit-learn classifier. Default: a cross-validated
            logistic probe.
        runner: The execution settings, in place of `trainer`.
        **trainer: Settings of Lightning's `Trainer`.

    Returns:
        The fitted teacher, or None if `data` holds a teacher's outputs.

    Raises:
        InputError: An argument is invalid, or `weak` is given with a teacher's outputs.

    Examples:
        >>> x = [[i % 2 + i / 200] for i in range(100)]
        >>> data = W2SData.from_arrays(weak=x, strong=x, label=["no", "yes"] * 50, n=30)
        >>> fit_teacher(data).learner.predict([[0.0], [1.5]]).tolist()
        ['no', 'yes']
    """
    arguments.check_data(data)
    weak = arguments.resolve_teacher(data, weak)
    runner = build_runner(data.task, runner, trainer, [] if weak is None else [weak])
    if weak is None or data.clean.weak is None:
        return None
    targets = data.task.make_hard_targets(data.clean_labels)
    learner = runner.fit("weak", weak, data.clean.weak, targets)
    return FittedArm("weak", learner, dict(runner.curves), dict(runner.timings))


def generate_pseudolabels(
    data: W2SData,
    teacher: FittedArm | Learner | None,
    pseudolabels: str | None = None,
    *,
    runner: FitRunner | None = None,
    **trainer: Any,
) -> MethodInput:
    """Label the pool with a fitted teacher, and drop the rows on which it abstains.

    Several sources are combined as in `build_teacher`.

    Args:
        data: The splits. The true pool and test labels are not read.
        teacher: A model fitted on the weak view; None if `data` holds a teacher's outputs.
        pseudolabels: `hard`, `soft` or `logits`. Default: `hard` for the Gaussian model, and
            `soft` otherwise.
        runner: The execution settings, in place of `trainer`.
        **trainer: Settings of Lightning's `Trainer`, for scoring.

    Returns:
        The input of `fit_student`.

    Raises:
        InputError: An argument is invalid, the teacher labels no pool row, or the outputs in
            `data` are significantly below chance on the clean rows.

    Examples:
        >>> x = [[i % 2 + i / 200] for i in range(100)]
        >>> data = W2SData.from_arrays(weak=x, strong=x, label=["no", "yes"] * 50, n=30)
        >>> generate_pseudolabels(data, fit_teacher(data), "hard")
        MethodInput(45 hard pseudolabels, n=30)
    """
    arguments.check_data(data)
    pseudolabels = arguments.resolve_pseudolabels(data, pseudolabels)
    runner = build_runner(data.task, runner, trainer)
    model = build_teacher(data, teacher, runner)
    data = transfer_data(data, runner.data_device)
    notes: tuple[str, ...] = ()
    if model.learner is None and len(data.clean):
        notes = check_teacher_outputs(Teacher(runner, None).predict(data.clean), data.clean_labels)
    predictions = model.predict(data.pool)
    is_labeled = predictions.is_labeled
    if not is_labeled.any():
        raise InputError("The teacher labels no pool row, so the student has no training rows.")
    return MethodInput(
        runner=runner,
        teacher=model,
        clean=data.clean,
        clean_labels=data.clean_labels.to(runner.data_device),
        pool=data.pool if is_labeled.all() else data.pool.select(is_labeled),
        teacher_predictions=predictions.select(is_labeled),
        pseudolabels=pseudolabels,
        view=data.view,
        is_synthetic=data.exact_evaluator is not None,
        notes=notes,
        full_pool=None if data.pool.source_outputs is None else data.pool,
    )


def fit_student(
    inputs: MethodInput,
    strong: Learner | Auto | None = None,
    *,
    method: Method | None = None,
    runner: FitRunner | None = None,
    **trainer: Any,
) -> FittedStudent:
    """Fit a copy of `strong` on the pseudolabeled pool.

    Args:
        inputs: The output of `generate_pseudolabels`.
        strong: The student's learner, or `Auto()`. Default: the method's own, or `Auto()` on real
            data if there is no method.
        method: The training algorithm. Default: `Plain()`.
        runner: The execution settings, in place of `trainer`.
        **trainer: Settings of Lightning's `Trainer`.

    Returns:
        The fitted student.

    Raises:
        InputError: An argument is invalid.

    Examples:
        >>> x = [[i % 2 + i / 200] for i in range(100)]
        >>> data = W2SData.from_arrays(weak=x, strong=x, label=["no", "yes"] * 50, n=30)
        >>> student = fit_student(generate_pseudolabels(data, fit_teacher(data)))
        >>> student.learner.predict([[0.0], [1.5]]).tolist()
        ['no', 'yes']
    """
    check_type("inputs", inputs, MethodInput, "the output of generate_pseudolabels")
    strong, method = arguments.resolve_student(
        strong, method, inputs.pool.strong, inputs.is_synthetic
    )
    runner = build_runner(inputs.task, runner, trainer, method.get_learners(strong))
    runner.timings.update(inputs.runner.timings)  # the teacher's scoring of the pool
    restricted = _RestrictedRunner(runner)
    inputs = replace(
        inputs,
        runner=restricted,
        teacher=replace(inputs.teacher, runner=restricted),
        clean_labels=inputs.clean_labels.to(runner.data_device),
        teacher_predictions=inputs.teacher_predictions.to(runner.data_device),
    )
    inputs = method.prepare_inputs(inputs)
    with devices.use_full_precision():
        output = method.fit_student(inputs, strong)
    output.student.view = inputs.view
    curves, timings = dict(runner.curves), dict(runner.timings)
    return FittedStudent("student", output.student, curves, timings, method, inputs, output)


def fit_reference(
    data: W2SData,
    arm: str,
    strong: Learner | Auto | None = None,
    *,
    method: Method | None = None,
    ceiling_split: str = "pool",
    runner: FitRunner | None = None,
    **trainer: Any,
) -> FittedArm | None:
    """Fit a copy of `strong` on true labels, for comparison with a student.

    Args:
        data: The splits.
        arm: `ceiling` to fit on the pool, or `strong_clean` to fit on the clean rows.
        strong: As in `fit_student`.
        method: As in `fit_student`. It may choose the reference's learner, as `Auto` does.
        ceiling_split: `clean` fits the ceiling on the clean rows too.
        runner: The execution settings, in place of `trainer`.
        **trainer: Settings of Lightning's `Trainer`.

    Returns:
        The fitted reference, or None if `data` lacks the true labels of those rows.

    Raises:
        InputError: An argument is invalid.
    """
    arguments.check_data(data)
    check_choice("arm", arm, ("ceiling", "strong_clean"))
    check_choice("ceiling_split", ceiling_split, ("pool", "clean"))
    strong, method = arguments.resolve_student(
        strong, method, data.pool.strong, data.exact_evaluator is not None
    )
    runner = build_runner(data.task, runner, trainer, [strong])
    uses_pool = arm == "ceiling" and ceiling_split == "pool"
    if find_missing_labels_reason(data, "ceiling" if uses_pool else "strong_clean"):
        return None
    split = transfer_split(data.pool if uses_pool else data.clean, runner.data_device)
    labels = (data.ground_truth.pool if uses_pool else data.clean_labels).to(runner.data_device)
    with devices.use_full_precision():
        learner = method.fit_reference(arm, runner, strong, split, labels)
    return FittedArm(arm, learner, dict(runner.curves), dict(runner.timings))


def evaluate(
    data: W2SData,
    teacher: FittedArm | Learner | None,
    student: FittedArm | Learner,
    *,
    ceiling: FittedArm | Learner | None = None,
    strong_clean: FittedArm | Learner | None = None,
    runner: FitRunner | None = None,
    **trainer: Any,
) -> Result:
    """Score fitted models on the same test rows, and compute the gain and PGR.

    Args:
        data: The splits and their true labels. No model may have been fitted on its test rows.
        teacher: A model of the weak view; None if `data` holds a teacher's outputs.
        student: A model of the strong view. Unless it is the output of `fit_student`, the
            summary's `method` and `pseudolabels` are "unknown".
        ceiling: A model of the strong view fitted on true labels. PGR requires it.
        strong_clean: A model of the strong view fitted on the clean rows.
        runner: The execution settings, in place of `trainer`.
        **trainer: Settings of Lightning's `Trainer`, for scoring.

    Returns:
        The models and their metrics.

    Raises:
        InputError: A model is unfitted or has other classes than `data`, or `student` was fitted
            on the pseudolabels of another teacher.

    Examples:
        >>> x = [[i % 2 + i / 200] for i in range(100)]
        >>> data = W2SData.from_arrays(weak=x, strong=x, label=["no", "yes"] * 50, n=30)
        >>> teacher = fit_teacher(data)
        >>> student = fit_student(generate_pseudolabels(data, teacher))
        >>> evaluate(data, teacher, student).accuracy["student"]
        1.0
    """
    arguments.check_data(data)
    runner = build_runner(data.task, runner, trainer)
    models = {"weak": teacher, "student": student, "ceiling": ceiling, "strong_clean": strong_clean}
    weak = build_teacher(data, teacher, runner)
    if isinstance(student, FittedStudent) and student.inputs.teacher.label_model is None:
        weak = replace(weak, label_model=None)
    learners = {} if weak.learner is None else {"weak": weak.learner}
    for arm, model in models.items():
        if arm == "student" or (arm != "weak" and model is not None):
            learners[arm] = _get_fitted_learner(arm, model, data.task)
    predictor = ArmPredictor(data, learners, runner, weak.label_model)
    if isinstance(student, FittedStudent):
        summary = _evaluate_with_method(student, predictor)
    else:
        summary = evaluate_arms(data, learners, predictor.predict, [_EXTERNAL_STUDENT_NOTE])
    if data.source_names:
        weights = None if weak.label_model is None else weak.label_model.weights.tolist()
        majority_vote = Teacher(runner, None).predict(data.test).to(devices.HOST)
        summary.label_sources = summarize_label_sources(data, majority_vote, weights)
        summary.notes.append(_describe_aggregation(data, weak))
    with runner.measure_time("spectrum"):
        add_spectrum(summary, data, runner.data_device)
    add_fit_records(summary, models, runner.timings)
    # The process group ends with the job, so later predictions run in this process alone.
    predictor.runner = FitRunner(data.task, runner.trainer_settings)
    return Result(RunSummary.from_dict(to_jsonable(summary)), learners, data, predictor)


def build_teacher(data: W2SData, teacher: FittedArm | Learner | None, runner: FitRunner) -> Teacher:
    """Wrap the fitted `teacher`, or the outputs in `data`, for prediction through `runner`.

    The outputs of several sources are combined by a `LabelModel` if there are at least two clean
    rows to fit it on, and otherwise by majority vote.

    Raises:
        InputError: `teacher` is missing, unfitted, has other classes, or would be ignored.
    """
    if data.pool.weak is not None:
        return Teacher(runner, _get_fitted_learner("teacher", teacher, data.task))
    if teacher is not None:
        raise InputError(
            "teacher would be ignored: data has a teacher's outputs (weak_label, weak_votes or "
            "weak_probs). Pass teacher=None."
        )
    outputs = data.clean.source_outputs
    if outputs is None or len(outputs) < 2:
        return Teacher(runner, None)
    return Teacher(runner, None, LabelModel.fit(outputs, data.clean_labels, len(data.task.classes)))


def _get_fitted_learner(name: str, model: Any, task: Task) -> Learner:
    learner = model.learner if isinstance(model, FittedArm) else model
    check_type(name, learner, Learner, "a fitted Learner, or the output of a stage that fits one")
    if learner.task != task:
        raise InputError(
            f"{name} was fitted for the {learner.task.kind} classes {list(learner.task.classes)}, "
            f"but data has the {task.kind} classes {list(task.classes)}. Pass classes= to its fit."
        )
    return learner


def build_runner(
    task: Task,
    template: FitRunner | None,
    trainer: dict[str, Any],
    learners: Iterable[Learner] = (),
) -> FitRunner:
    """Return a runner with empty records, from `template` or from the settings for `learners`."""
    check_type("runner", template, FitRunner | None, "a FitRunner")
    if template is None:
        runner = FitRunner(task, trainer)
        runner.check_settings(learners)
        return runner
    if trainer:
        raise InputError(
            f"{', '.join(trainer)} would be ignored, because runner= holds the trainer settings. "
            "Pass them to FitRunner."
        )
    runner = FitRunner(
        task,
        template.trainer_settings,
        group=template.group,
        fit_cache=template.fit_cache,
        tracker=template.tracker,
    )
    runner.monitors, runner.device = template.monitors, template.device
    return runner


def _evaluate_with_method(student: FittedStudent, predictor: ArmPredictor) -> RunSummary:
    """Evaluate the predictor's arms and the method's extra students, and describe the method."""
    data, learners = predictor.data, predictor.learners
    inputs, output = student.inputs, student.output
    if inputs.teacher.learner is not learners.get("weak"):
        raise InputError(
            "student was fitted on the pseudolabels of another teacher. Pass that teacher, or "
            "pass student.learner to compare the two models regardless."
        )
    learners |= output.extra_students
    if inputs.pool is data.pool:
        predictor.cache["pool", "weak"] = inputs.teacher_predictions.to(devices.HOST)
    summary = evaluate_arms(data, learners, predictor.predict, (*inputs.notes, *output.notes))
    summary.pseudolabels = inputs.pseudolabels
    summary.sizes.pseudolabelled = int(inputs.teacher_predictions.is_labeled.sum())
    summary.method = student.method.describe() | output.report
    if isinstance(student.method, Plain):
        add_theory(summary, data, learners)
    return summary


def _describe_aggregation(data: W2SData, teacher: Teacher) -> str:
    sources = f"{len(data.source_names):,} source" + "s" * (len(data.source_names) > 1)
    if teacher.label_model is None:
        return f"The teacher is the majority vote of {sources}, which reads no true label."
    return (
        f"The teacher is a label model of {sources}, fitted on the {len(data.clean):,} clean rows. "
        "Auto(use_clean='none') and student_none use the majority vote instead."
    )


def add_fit_records(
    summary: RunSummary, models: Mapping[str, object], timings: Mapping[str, float]
) -> None:
    """Add to `curves` and `timings`. Each model's records are renamed to its arm in this run."""
    total_seconds: Any = Counter(summary.timings)
    for arm, model in models.items():
        if isinstance(model, FittedArm):
            for name, curve in model.curves.items():
                summary.curves[arm if name == model.name else name] = curve
            for name, seconds in model.timings.items():
                total_seconds[arm if name == model.name else name] += seconds
    total_seconds.update(timings)
    summary.timings = dict(total_seconds)
