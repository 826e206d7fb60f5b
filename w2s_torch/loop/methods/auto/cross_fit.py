"""Cross-fitting of the teacher, so that the clean rows can validate its students."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from w2s_torch.data.module import Split
from w2s_torch.data.rows import Rows
from w2s_torch.evaluation.predictions import Predictions
from w2s_torch.loop.label_model import LabelModel
from w2s_torch.loop.method import MethodInput
from w2s_torch.loop.methods.auto import prior
from w2s_torch.loop.methods.auto.refits import predict_with_refits
from w2s_torch.loop.methods.sampling import sample_indices
from w2s_torch.solvers.cross_validation import make_stratified_folds

_FOLD_COUNT = 5
_MAX_VALIDATION_ROWS = 5000

type RefitCache = dict[int, tuple[Tensor, Tensor, Tensor]]
"""The predictions of one teacher's refits, by the size of the pool's first block.

Fits of `Auto` may share it if they differ only in their strong features.
"""


def to_pseudolabel_logits(predictions: Predictions, pseudolabels: str) -> Tensor:
    """Convert a teacher's predictions to the logits of its pseudolabels.

    Args:
        predictions: The predictions for n rows.
        pseudolabels: With `hard`, the teacher's confidence is discarded.

    Returns:
        [n, k] finite logits, with 0 for an abstention.
    """
    task_type = predictions.task.type
    if pseudolabels == "hard":
        values = task_type.to_hard_targets(predictions.scores)
    else:
        values = predictions.to_targets("soft").values
    return task_type.to_logits(values.float()).masked_fill_(~predictions.is_labeled[:, None], 0)


class CrossFit:
    """The logits of the teacher and of its refits without each fold of the clean rows.

    Validating students on the teacher's training rows would favor those that imitate it. Students
    are therefore fitted in batches of f: entry 0 depends on all the clean rows, and entry 1 + i on
    those outside fold i, on which it is validated. A label model is refitted in the same way. A
    user-supplied teacher was not fitted on the clean rows, and needs folds only if
    `trains_on_clean`.

    Args:
        inputs: The teacher, the clean rows and the pool.
        pool_indices: [m] the pool rows to label.
        predict_student: Returns a student's [n, k] probabilities for its argument, or with None for
            `pool_indices`. They reduce the variance of `clean_prior`.
        trains_on_clean: The student will also be fitted on the clean rows.
        refit_cache: Holds the refits' predictions for later fits.

    Attributes:
        labels: The targets of all clean rows.
        folds: A validation mask of the clean rows for each fold; possibly empty.
        pool_logits: [f, m, k] each teacher's logits for `pool_indices`.
        teacher_priors: [f, k] each teacher's mean probabilities for `pool_indices`.
        validation_indices: [v] the clean rows that validate students; at most 5,000.
        validation_logits: [v, k] the teachers' out-of-fold logits for those rows.
        clean_prior: [k] the class prior of the distribution of the clean rows.
        has_label_shift: The clean rows' class counts do not estimate the pool's prior: they are
            equal, or the teacher's or the student's outputs show label shift.
    """

    def __init__(
        self,
        inputs: MethodInput,
        pool_indices: Tensor,
        predict_student: Callable[[Rows | None], Tensor],
        trains_on_clean: bool,
        refit_cache: RefitCache | None = None,
    ) -> None:
        labels = self.labels = inputs.task.make_hard_targets(inputs.clean_labels)
        teacher = inputs.teacher
        needs_folds = trains_on_clean or teacher.learner is not None or teacher.label_model
        self.folds = make_stratified_folds(labels, _FOLD_COUNT) if needs_folds else []
        self.validation_indices = sample_indices(len(inputs.clean), _MAX_VALIDATION_ROWS)
        batch_indices = torch.zeros_like(self.validation_indices)
        for batch_index, mask in enumerate(self.folds, 1):
            batch_indices[mask[self.validation_indices]] = batch_index
        self._batch_indices = batch_indices.to(inputs.runner.data_device)
        self._row_indices = torch.arange(len(batch_indices), device=self._batch_indices.device)
        cache = {} if refit_cache is None else refit_cache
        if len(pool_indices) not in cache:
            cache[len(pool_indices)] = self._predict_teachers(inputs, pool_indices)
        self.pool_logits, self.validation_logits, is_labeled = cache[len(pool_indices)]

        pool_probabilities = labels.task_type.to_probabilities(self.pool_logits)
        self.teacher_priors = pool_probabilities.mean(1)
        teacher_probabilities = (
            labels.task_type.to_probabilities(self.validation_logits[is_labeled]),
            (pool_probabilities[1:] if self.folds else pool_probabilities).flatten(0, 1),
        )
        student_probabilities = predict_student(inputs.clean.strong), predict_student(None)
        self.has_label_shift = (
            prior.has_equal_class_counts(labels)
            or prior.detect_label_shift(*teacher_probabilities)
            or prior.detect_label_shift(*student_probabilities)
        )
        if self.has_label_shift:
            self.clean_prior = prior.compute_class_frequencies(labels)
        else:
            self.clean_prior = prior.estimate_prior(labels, *student_probabilities)

    def select_out_of_fold(self, scores: Tensor) -> Tensor:
        """Select from [f, v, k] `scores` the [v, k] of the model not fitted on each row."""
        return scores[self._batch_indices, self._row_indices]

    def _predict_teachers(
        self, inputs: MethodInput, pool_indices: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return `pool_logits`, `validation_logits` and the [v] mask of non-abstentions."""

        def stack_logits(*batch: Predictions) -> Tensor:
            return torch.stack([to_pseudolabel_logits(each, inputs.pseudolabels) for each in batch])

        learner, clean, pool = inputs.teacher.learner, inputs.clean, inputs.pool
        pool_predictions = inputs.teacher_predictions.select(pool_indices)
        validation = clean.select(self.validation_indices)
        if learner is None and inputs.teacher.label_model is None:
            predictions = inputs.teacher.predict(validation)
            pool_logits = stack_logits(pool_predictions).expand(1 + len(self.folds), -1, -1)
            return pool_logits, stack_logits(predictions)[0], predictions.is_labeled
        if learner is None:
            pool_refits, validation_refits = _predict_with_label_model_refits(
                inputs, self.folds, pool.select(pool_indices), validation
            )
        else:
            assert clean.weak is not None and pool.weak is not None and validation.weak is not None
            pool_refits, validation_refits = predict_with_refits(
                "weak_refits",
                inputs.runner,
                learner,
                clean.weak,
                self.labels,
                self.folds,
                pool.weak.select(pool_indices),
                validation.weak,
            )
        return (
            stack_logits(pool_predictions, *pool_refits),
            stack_logits(*validation_refits)[self._batch_indices - 1, self._row_indices],
            torch.ones_like(self._row_indices, dtype=torch.bool),
        )


def _predict_with_label_model_refits(
    inputs: MethodInput, folds: list[Tensor], *queries: Split
) -> list[list[Predictions]]:
    """Refit the label model without each fold; return predictions by query and then by fold."""
    outputs, labels = inputs.clean.source_outputs, inputs.clean_labels.cpu()
    k = len(inputs.task.classes)
    assert outputs is not None
    models = [LabelModel.fit(outputs[~mask], labels[~mask], k) for mask in folds]
    teachers = [replace(inputs.teacher, label_model=model) for model in models]
    return [[teacher.predict(query) for teacher in teachers] for query in queries]
