"""The interface of a method, which fits a student on a teacher's pseudolabels."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from torch import Tensor

from w2s_torch.data.module import Split
from w2s_torch.data.targets import Targets
from w2s_torch.data.task import Task
from w2s_torch.evaluation.predictions import Predictions
from w2s_torch.learners import Learner, LinearProbe
from w2s_torch.loop.runner import FitRunner
from w2s_torch.loop.teacher import Teacher
from w2s_torch.solvers import Ridge
from w2s_torch.utils.serializable import SerializableConfig


@dataclass(frozen=True, repr=False)
class MethodInput:
    """The pseudolabeled pool and the clean rows. It holds no true label of a pool or test row.

    The labels and predictions are on `runner.data_device`, and so are features that fit there.

    Attributes:
        runner: Fits and scores learners.
        teacher: The teacher, fitted on all the clean rows.
        clean: The n clean rows.
        clean_labels: [n] their class indices, or [n, k] label indicators.
        pool: The pool, without the rows on which the teacher abstains, unless the method's
            `prepare_inputs` replaced it by `full_pool`.
        teacher_predictions: The teacher's predictions for `pool`.
        pseudolabels: The type of `targets`: `hard`, `soft` or `logits`.
        view: `W2SData.view`, which is saved with the student.
        is_synthetic: Whether the data has an exact evaluator, which changes the default student.
        notes: Warnings about the teacher, to report with the result.
        full_pool: For several sources, the pool including the rows on which all of them abstain.
    """

    runner: FitRunner
    teacher: Teacher
    clean: Split
    clean_labels: Tensor
    pool: Split
    teacher_predictions: Predictions
    pseudolabels: str
    view: dict[str, Any] | None = None
    is_synthetic: bool = False
    notes: tuple[str, ...] = ()
    full_pool: Split | None = None

    @property
    def task(self) -> Task:
        """The classes and the task type."""
        return self.runner.task

    @property
    def targets(self) -> Targets:
        """The [len(pool), outputs] pseudolabels."""
        return self.teacher_predictions.to_targets(self.pseudolabels)

    def with_majority_vote(self) -> MethodInput:
        """Return these inputs with the label model, which read the clean labels, removed."""
        if self.teacher.label_model is None:
            return self
        teacher = replace(self.teacher, label_model=None)
        return replace(self, teacher=teacher, teacher_predictions=teacher.predict(self.pool))

    def __repr__(self) -> str:
        return (
            f"MethodInput({len(self.pool)} {self.pseudolabels} pseudolabels, n={len(self.clean)})"
        )


@dataclass(frozen=True)
class MethodOutput:
    """The return value of `Method.fit_student`.

    Attributes:
        student: The fitted student.
        report: JSON-serializable values for the `method` entry of `result.json`.
        extra_students: Other fitted learners to evaluate, by arm name.
        notes: Messages to report with the result.
    """

    student: Learner
    report: dict[str, Any] = field(default_factory=dict)
    extra_students: dict[str, Learner] = field(default_factory=dict)
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Method(SerializableConfig, ABC):
    """An algorithm that fits a student on pseudolabels.

    A subclass is a frozen dataclass of settings that implements `fit_student`.

    Attributes:
        requires_features: Whether the method reads the strong view as a feature matrix, and so
            cannot take raw texts or images.
    """

    requires_features: ClassVar[bool] = False

    @abstractmethod
    def fit_student(self, inputs: MethodInput, strong: Learner, /) -> MethodOutput:
        """Fit a student through `inputs.runner`.

        Args:
            inputs: The pseudolabeled pool and the clean rows.
            strong: The unfitted strong learner, which must not be modified.

        Returns:
            The fitted student and the method's report.
        """

    def check_task(self, task: Task) -> None:
        """Raise `InputError` if the method does not support `task`. It runs before any fit."""

    def prepare_inputs(self, inputs: MethodInput) -> MethodInput:
        """Return the inputs to pass to `fit_student`. Their teacher is evaluated as `weak`."""
        return inputs

    def build_default_learner(self) -> Learner:
        """Return the strong learner to use if the caller passes none."""
        return LinearProbe(Ridge())

    def get_learners(self, strong: Learner) -> tuple[Learner, ...]:
        """Return the unfitted learners that `fit_student` trains, for validation before any fit."""
        return (strong,)

    def fit_reference(
        self, name: str, runner: FitRunner, strong: Learner, split: Split, labels: Tensor, /
    ) -> Learner:
        """Fit the strong learner on true labels.

        Args:
            name: The arm, `ceiling` or `strong_clean`.
            runner: Fits and scores learners.
            strong: The unfitted strong learner.
            split: The training rows.
            labels: [rows] their class indices, or [rows, k] label indicators.

        Returns:
            The fitted learner.
        """
        return runner.fit(name, strong, split.strong, runner.task.make_hard_targets(labels))


@dataclass(frozen=True)
class Plain(Method):
    """Fit the student once, on all the pseudolabels."""

    stored_name = "Plain"

    def fit_student(self, inputs: MethodInput, strong: Learner) -> MethodOutput:
        """Fit a copy of `strong` on `inputs.targets`."""
        student = inputs.runner.fit("student", strong, inputs.pool.strong, inputs.targets)
        return MethodOutput(student)
