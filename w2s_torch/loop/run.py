"""`weak_to_strong`, which runs all the stages."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

lazy from sklearn.base import BaseEstimator

from w2s_torch.data.module import W2SData
from w2s_torch.evaluation.arms import mark_clean_ceiling
from w2s_torch.evaluation.monitor import EvaluationMonitor
from w2s_torch.evaluation.summary import ArmSummary
from w2s_torch.learners import Learner
from w2s_torch.loop import arguments
from w2s_torch.loop.method import Method
from w2s_torch.loop.methods.auto.method import Auto
from w2s_torch.loop.placement import transfer_data
from w2s_torch.loop.result import Result
from w2s_torch.loop.runner import FitRunner, FitStore
from w2s_torch.loop.several_teachers import fit_teachers
from w2s_torch.loop.stages import (
    FittedArm,
    add_fit_records,
    evaluate,
    fit_reference,
    fit_student,
    fit_teacher,
    generate_pseudolabels,
)
from w2s_torch.reporting.loggers import Logger
from w2s_torch.utils import launcher
from w2s_torch.utils.distributed import SINGLE_PROCESS, ProcessGroup
from w2s_torch.utils.errors import InputError, check_choice
from w2s_torch.utils.files import to_jsonable
from w2s_torch.utils.hashing import compute_digest


def weak_to_strong(
    data: W2SData,
    weak: Learner | BaseEstimator | arguments.TeacherCollection | None = None,
    strong: Learner | Auto | None = None,
    *,
    method: Method | None = None,
    pseudolabels: str | None = None,
    arms: Collection[str] | None = None,
    ceiling_split: str = "pool",
    eval_every: int | None = None,
    group: ProcessGroup = SINGLE_PROCESS,
    fit_cache: FitStore | None = None,
    tracker: Logger | None = None,
    **trainer: Any,
) -> Result:
    """Fit a teacher, pseudolabel the pool, fit a student and its references, and evaluate them.

    The learners are copied before fitting. All arguments are validated before the first fit.

    Args:
        data: The splits.
        weak: The teacher's learner or scikit-learn classifier, or a list or dict of them as in
            `fit_teachers`. Default: a cross-validated logistic probe. It must be None if `data`
            holds a teacher's outputs.
        strong: The student's learner, or `Auto()`. Default: the method's own, or `Auto()` on real
            data if there is no method.
        method: The student's training algorithm. Default: `Plain()`.
        pseudolabels: `hard`, `soft` or `logits`. Default: `hard` for the Gaussian model, as in
            the paper, and `soft` otherwise.
        arms: `weak` and `student`, with any of `ceiling` and `strong_clean`. Default: all four.
        ceiling_split: The rows on whose true labels the ceiling is fitted: `pool`, or `clean` as
            in Burns et al. (2023).
        eval_every: Add `test_accuracy` and `teacher_agreement` to the curves after this many
            optimizer steps, and at the end of each fit. They do not affect the fit.
        group: The processes that already share this run.
        fit_cache: Stores fits for reuse and resuming, as in a sweep.
        tracker: A `reporting` logger that receives the curves during the fits.
        **trainer: Settings of Lightning's `Trainer`. With `devices` or `num_nodes` above 1, the
            rows are sharded over that many processes.

    Returns:
        The fitted arms and their metrics.

    Raises:
        InputError: An argument is invalid or would have no effect, or the teacher's outputs in
            `data` are significantly below chance on the clean rows.

    Examples:
        >>> x = [[i % 2 + i / 200] for i in range(100)]
        >>> data = W2SData.from_arrays(weak=x, strong=x, label=["no", "yes"] * 50, n=30)
        >>> result = weak_to_strong(data, arms=["weak", "student"])
        >>> result.accuracy["student"], result.accuracy["ceiling"]
        (1.0, None)
    """
    arguments.check_data(data)
    references = arguments.resolve_references(arms)
    check_choice("ceiling_split", ceiling_split, ("pool", "clean"))
    if ceiling_split != "pool" and "ceiling" not in references:
        raise InputError(
            f"ceiling_split={ceiling_split} would have no effect, because arms omits the ceiling. "
            "Add ceiling to arms, or leave out ceiling_split."
        )
    pseudolabels = arguments.resolve_pseudolabels(data, pseudolabels)
    if isinstance(weak, list | tuple | Mapping):
        weak = arguments.resolve_teachers(data, weak)
        weak_learners = list(weak.values())
    else:
        weak = arguments.resolve_teacher(data, weak)
        weak_learners = [] if weak is None else [weak]
    strong_learner, resolved_method = arguments.resolve_student(
        strong, method, data.pool.strong, data.exact_evaluator is not None
    )
    resolved_method.check_task(data.task)
    learners = [*weak_learners, *resolved_method.get_learners(strong_learner)]
    arguments.check_monitored_metrics(trainer.get("callbacks"))
    FitRunner(data.task, trainer).check_settings(learners)
    if eval_every is not None:
        monitored = [] if isinstance(weak, Mapping) else weak_learners
        arguments.check_eval_every(eval_every, data, [*monitored, strong_learner])
    job = _Job(
        partial(
            _run_stages,
            data,
            weak,
            strong,
            method,
            pseudolabels,
            references,
            ceiling_split,
            eval_every,
        ),
        partial(FitRunner, data.task),
        {"fit_cache": fit_cache, "tracker": tracker},
    )
    if group.world_size > 1 or not launcher.is_distributed(trainer):
        return job(group=group, **trainer)
    settings = [resolved_method.describe(), pseudolabels, references, ceiling_split, eval_every]
    identities = [learner.get_identity() for learner in learners]
    digest = compute_digest(settings, identities, data.clean_labels, vars(data.ground_truth))
    return launcher.launch(job, trainer, digest)


def _run_stages(
    data: W2SData,
    weak: Learner | Mapping[str, Learner] | None,
    strong: Learner | Auto | None,
    method: Method | None,
    pseudolabels: str,
    reference_arms: list[str],
    ceiling_split: str,
    eval_every: int | None,
    runner: FitRunner,
) -> Result:
    teacher_arms: Mapping[str, FittedArm] = {}
    if isinstance(weak, Mapping):
        teachers = fit_teachers(data, weak, runner=runner)
        data, teacher_arms, weak = teachers.data, teachers.arms, None
    original_data, data = data, transfer_data(data, runner.data_device)
    if eval_every and data.test.weak is not None:
        monitor = EvaluationMonitor(eval_every, data.task, data.test.weak, data.ground_truth.test)
        runner.monitors = {"weak": monitor}
    teacher = fit_teacher(data, weak, runner=runner)
    inputs = generate_pseudolabels(data, teacher, pseudolabels, runner=runner)
    if eval_every:
        teacher_indices = inputs.teacher.predict(data.test).class_indices.cpu()
        monitor = EvaluationMonitor(
            eval_every, data.task, data.test.strong, data.ground_truth.test, teacher_indices
        )
        runner.monitors = dict.fromkeys(["student", *reference_arms], monitor)
    # The ceiling is the largest fit, so a memory error is raised before the student is fitted.
    references = {
        arm: fit_reference(
            data, arm, strong, method=method, ceiling_split=ceiling_split, runner=runner
        )
        for arm in reference_arms
    }
    student = fit_student(inputs, strong, method=method, runner=runner)
    result = evaluate(data, teacher, student, **references, runner=runner)
    if ceiling_split == "clean":
        mark_clean_ceiling(result.summary)
    add_fit_records(result.summary, teacher_arms, {})
    for name, arm in teacher_arms.items():
        learner = result.arms[name] = arm.learner
        entry = {"learner": learner.describe(), "report": learner.report}
        result.summary.arms[name] = ArmSummary.from_dict(to_jsonable(entry))
    return result._replace_data(original_data)  # so that a result holds no accelerator memory


@dataclass(frozen=True)
class _Job:
    """One process's part of a run. `writers`, which only rank 0 uses, are not pickled."""

    run_stages: Callable[[FitRunner], Result]
    build_runner: Callable[..., FitRunner]
    writers: dict[str, Any]

    def __call__(self, *, group: ProcessGroup, **trainer: Any) -> Result:
        return self.run_stages(self.build_runner(trainer, group=group, **self.writers))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Job, (self.run_stages, self.build_runner, {})
