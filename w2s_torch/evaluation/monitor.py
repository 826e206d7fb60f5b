"""Test metrics of a learner during its fit, for `eval_every`."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from w2s_torch.data.rows import Rows
from w2s_torch.data.task import Task
from w2s_torch.evaluation import metrics
from w2s_torch.evaluation.predictions import Predictions

TEST_METRICS = ("test_accuracy", "teacher_agreement")


@dataclass(frozen=True)
class EvaluationMonitor:
    """Computes the `test_accuracy` and `teacher_agreement` of a training curve.

    They use the same rows and tie-breaking as `accuracy` and `agreement` in `result.json`. The
    runner only appends them to the curve; it does not pass them to a solver or a callback.

    Attributes:
        every: The number of optimizer steps between evaluations.
        task: The classes and the task type.
        rows: [n_test, ...] the monitored learner's test inputs.
        labels: [n_test] or [n_test, k] true labels; −1 where unlabeled.
        teacher_indices: The teacher's predictions, of the same shape; −1 for an abstention. None
            if the monitored learner is the teacher.
    """

    every: int
    task: Task
    rows: Rows
    labels: Tensor
    teacher_indices: Tensor | None = None

    def __call__(self, score: Callable[[Rows], Tensor]) -> dict[str, float]:
        """Evaluate the learner's current weights.

        Args:
            score: Returns the current [rows, outputs] scores of its argument.

        Returns:
            `test_accuracy` if a test row is labeled, and `teacher_agreement` if the teacher
            labels one.
        """
        scores = score(self.rows).cpu()
        predictions = Predictions(self.task, scores, self.task.to_probabilities(scores))
        predicted, labels = predictions.class_indices.numpy(), self.labels.numpy()
        teacher = None if self.teacher_indices is None else self.teacher_indices.numpy()
        is_scored = metrics.find_scored_rows(labels, teacher)
        values = {
            "test_accuracy": metrics.compute_agreement(labels[is_scored], predicted[is_scored])
        }
        if teacher is not None:
            values["teacher_agreement"] = metrics.compute_agreement(teacher, predicted)
        return {name: value for name, value in values.items() if value is not None}
