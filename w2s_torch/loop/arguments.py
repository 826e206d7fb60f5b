"""Defaults and validation of the arguments of the stages and of `weak_to_strong`."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from w2s_torch.data.choices import get_flat_rows
from w2s_torch.data.module import W2SData
from w2s_torch.data.rows import RawRows, Rows
from w2s_torch.data.task_type import TaskType
from w2s_torch.evaluation.monitor import TEST_METRICS
from w2s_torch.evaluation.predictions import PSEUDOLABELS
from w2s_torch.learners import Learner, LinearProbe
from w2s_torch.learners.sklearn_classifier import wrap_classifier
from w2s_torch.learners.trainer import to_list
from w2s_torch.loop.method import Method, Plain
from w2s_torch.loop.methods.auto.method import Auto
from w2s_torch.solvers import Logistic
from w2s_torch.theory import ARMS
from w2s_torch.utils.errors import InputError, check_choice, check_count, check_type

type TeacherCollection = Sequence[Any] | Mapping[str, Any]
"""Several learners or scikit-learn classifiers, in a list or by name."""

_LEARNER_DESCRIPTION = "a Learner, such as LinearProbe(Ridge())"


def check_data(data: object) -> None:
    """Raise `InputError` unless `data` is a `W2SData`."""
    check_type(
        "data", data, W2SData, "a W2SData, from W2SData.from_arrays(...) or a source's load()"
    )


def resolve_teacher(data: W2SData, weak: Any) -> Learner | None:
    """Return `weak` or its default, or None if `data` holds a teacher's outputs.

    Raises:
        InputError: `weak` is not a learner, would be ignored, or cannot take the weak view.
    """
    weak = wrap_classifier(weak)
    check_type("weak", weak, Learner | None, _LEARNER_DESCRIPTION)
    if data.clean.weak is None:
        if weak is not None:
            raise InputError(
                "weak= would be ignored: data has a teacher's outputs (weak_label, weak_votes or "
                "weak_probs). Omit weak=, or give the data weak features in place of those outputs."
            )
        return None
    weak = LinearProbe(Logistic()) if weak is None else weak
    if not weak.needs.raw_inputs:
        _require_features("weak", type(weak).__name__, data.clean.weak)
    return weak


def resolve_teachers(data: W2SData, weak: TeacherCollection) -> dict[str, Learner]:
    """Return the learners of `weak` by name; those of a list are `weak_0`, `weak_1` and so on.

    Raises:
        InputError: `weak` is empty or has an invalid name or learner, or `data` is synthetic
            or is not binary or multiclass.
    """
    check_type("weak", weak, list | tuple | Mapping, "a list or a dict of learners")
    if not isinstance(weak, Mapping):
        weak = {f"weak_{index}": learner for index, learner in enumerate(weak)}
    if not weak:
        raise InputError("weak= has no learner. Add one, or omit weak=.")
    if (
        data.task.type not in (TaskType.BINARY, TaskType.MULTICLASS)
        or data.exact_evaluator is not None
    ):
        raise InputError(
            "Several teachers require a binary or multiclass task on real data. Pass one learner "
            "as weak=."
        )
    learners = {}
    for name, item in weak.items():
        if not isinstance(name, str) or not name.isidentifier() or name in (*ARMS, "student_none"):
            raise InputError(
                f"weak= has the key {name!r}. A teacher's name is used in file names, so it must "
                "be a Python identifier, and must differ from the names of the arms."
            )
        check_type(f"weak[{name!r}]", wrap_classifier(item), Learner, _LEARNER_DESCRIPTION)
        learner = resolve_teacher(data, item)
        assert learner is not None
        learners[name] = learner
    return learners


def resolve_student(
    strong: Learner | Auto | None, method: Method | None, rows: Rows, is_synthetic: bool
) -> tuple[Learner, Method]:
    """Apply the defaults of `strong` and `method`. `Auto` may be passed as either, but only alone.

    Args:
        strong: The student's learner, `Auto()` or None.
        method: The method, or None.
        rows: The strong view of any split.
        is_synthetic: Whether the data has an exact evaluator. The default is then `Plain`.

    Returns:
        The unfitted learner and the method.

    Raises:
        InputError: An argument has the wrong type, `Auto` is combined with another student or
            method, or `rows` are raw inputs and features are required.
    """
    check_type("strong", strong, Learner | Auto | None, f"Auto() or {_LEARNER_DESCRIPTION}")
    check_type("method", method, Method | None, "a Method, such as SelfTraining()")
    if isinstance(strong, Auto) and (method is None or isinstance(method, Plain)):
        strong, method = None, strong
    if method is None:
        method = Auto() if strong is None and not is_synthetic else Plain()
    if isinstance(strong, Auto) or (isinstance(method, Auto) and strong is not None):
        raise InputError(
            "auto is a student and a method in one, so it cannot be combined with another. "
            "Leave out the method, or name a student such as strong=ridge."
        )
    strong = method.build_default_learner() if strong is None else strong
    if method.requires_features:
        _require_features("strong", type(method).__name__, rows)
    for learner in method.get_learners(strong):
        if not learner.needs.raw_inputs:
            _require_features("strong", type(learner).__name__, rows)
    return strong, method


def resolve_pseudolabels(data: W2SData, pseudolabels: str | None) -> str:
    """Return `pseudolabels`, by default `hard` for the Gaussian model and `soft` otherwise.

    Raises:
        InputError: `pseudolabels` is not `hard`, `soft`, `logits` or None.
    """
    if pseudolabels is None:
        return "soft" if data.exact_evaluator is None else "hard"
    check_type("pseudolabels", pseudolabels, str, f"one of {', '.join(PSEUDOLABELS)}")
    check_choice("pseudolabels", pseudolabels, PSEUDOLABELS)
    return pseudolabels


def resolve_references(arms: Collection[str] | None) -> list[str]:
    """Return the reference arms among `arms`; by default `ceiling` and `strong_clean`.

    Raises:
        InputError: `arms` is not a list of arm names that includes `weak` and `student`.
    """
    arms = ARMS if arms is None else arms
    check_type("arms", arms, list | tuple | set, "a list, such as ['weak', 'student', 'ceiling']")
    for arm in arms:
        check_choice("arms", arm, ARMS)
    if "weak" not in arms or "student" not in arms:
        raise InputError(
            f"arms={list(arms)} must include weak and student. "
            "Only ceiling and strong_clean can be skipped."
        )
    return [arm for arm in ("ceiling", "strong_clean") if arm in arms]


def check_eval_every(eval_every: int, data: W2SData, learners: Collection[Learner]) -> None:
    """Validate that `eval_every` adds a value to the curve of one of the unfitted `learners`.

    Raises:
        InputError: `eval_every` is not a positive integer, no learner takes optimizer steps, or
            `data` has no test rows.
    """
    check_count("eval_every", eval_every)
    if not any(learner.is_gradient_trained for learner in learners):
        raise InputError(
            f"eval_every={eval_every} would have no effect: no arm takes optimizer steps. "
            "Leave it out, or use a learner with GradientDescent, such as strong=sgd."
        )
    if not len(data.test):
        raise InputError(
            f"eval_every={eval_every} requires test rows, and the data has none. Set n_test."
        )


def check_monitored_metrics(callbacks: object) -> None:
    """Raise `InputError` if one of the Lightning `callbacks` monitors a test metric."""
    for callback in to_list(callbacks):
        metric = getattr(callback, "monitor", None)
        if isinstance(metric, str) and metric.rpartition("/")[2] in TEST_METRICS:
            raise InputError(
                f"{type(callback).__name__} cannot monitor {metric}: test rows must not affect a "
                "fit. Set GradientDescent's holdout, and monitor held_out_loss."
            )


def _require_features(role: str, name: str, rows: Rows) -> None:
    if isinstance(rows := get_flat_rows(rows), RawRows):
        raise InputError(
            f"{name} requires features, but the {role} view holds raw {rows.kind}s. Encode them "
            f"first, or use a learner that takes them, such as {role}=FineTune(Pretrained(name))."
        )
