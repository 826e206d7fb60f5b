"""A scikit-learn classifier as a `Learner`, so that it can be the teacher."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
lazy import joblib
lazy from sklearn.base import clone, is_classifier
lazy from sklearn.dummy import DummyClassifier

from w2s_torch.data.inputs import Inputs, wrap_raw_inputs
from w2s_torch.data.rows import Batch, RawRows, Rows
from w2s_torch.data.targets import Targets
from w2s_torch.learners.learner import Learner
from w2s_torch.learners.training import FitProblem
from w2s_torch.solvers import Design, ExactSolver, Solution
from w2s_torch.utils.devices import HOST
from w2s_torch.utils.distributed import ProcessGroup
from w2s_torch.utils.errors import InputError
from w2s_torch.utils.serializable import InputRequirements

_PREDICTED_CLASS_WEIGHT = 0.51  # above one half, so that the predicted class is the most probable
_NOT_STORED = (
    "A scikit-learn classifier cannot be saved or loaded here, because that requires pickle. "
    "Pass its learner's .classifier to joblib.dump."
)


@dataclass(frozen=True)
class _ClassifierFit(ExactSolver):
    """The solver of a learner that calls its classifier's own `fit`."""

    stored_name = "ClassifierFit"

    def _solve(self, design: Design, targets: Targets, bias: bool) -> Solution:
        raise NotImplementedError


class SklearnClassifier(Learner):
    """A learner that fits a clone of a scikit-learn classifier on hard labels.

    The clone receives a NumPy array, or a list of texts, and the user's class values. Each
    `random_state` that is None is set to 0. The probabilities are those of `predict_proba`, or
    one-hot without that method. Where `predict` names another class than the most probable one,
    they are mixed with its one-hot row, so that the labels are always those of `predict`.

    Args:
        estimator: A classifier, or a pipeline that ends in one. It is not modified.

    Attributes:
        classifier: The fitted clone; None before a fit.

    Raises:
        InputError: `estimator` is not a scikit-learn classifier.

    Examples:
        >>> from sklearn.tree import DecisionTreeClassifier
        >>> learner = SklearnClassifier(DecisionTreeClassifier())
        >>> learner.fit([[0.0], [1.0]], ["no", "yes"]).predict([[2.0]]).tolist()
        ['yes']
    """

    stored_name = "SklearnClassifier"
    is_storable = False

    def __init__(self, estimator: Any) -> None:
        if not (_is_estimator(estimator) and is_classifier(estimator)):
            raise InputError(
                f"{estimator!r} is not a scikit-learn classifier. "
                "Pass one such as LogisticRegression()."
            )
        super().__init__(_ClassifierFit())
        self.estimator, self.classifier = estimator, None

    @property
    def needs(self) -> InputRequirements:
        """Texts are accepted as well as features: a pipeline may vectorize them."""
        return InputRequirements(rotation_invariant=False, linear=False, raw_inputs=True)

    def get_settings(self) -> dict[str, Any]:
        """Return the estimator's `repr`."""
        return {"estimator": " ".join(repr(self.estimator).split())}

    def get_identity(self) -> list[Any]:
        """Return `describe()` and a digest of all the estimator's parameters."""
        return [self.describe(), joblib.hash(clone(self.estimator))]

    def save(self, path: str | Path) -> None:
        """Raise `InputError`: the fit is a Python object, and no stored file holds a pickle."""
        raise InputError(_NOT_STORED)

    def set_extra_state(self, state: Mapping[str, Any]) -> None:
        """Raise `InputError`, as `save` does."""
        raise InputError(_NOT_STORED)

    def _get_clone_memo(self) -> dict[int, Any]:
        shared = {id(self.estimator): self.estimator, id(self.classifier): None}
        return super()._get_clone_memo() | shared

    def _to_rows(self, x: Any, is_training: bool = True) -> Rows:
        if isinstance(x, Rows):
            return x
        inputs = wrap_raw_inputs(x)
        return Rows(x) if inputs is None else RawRows(inputs)

    def _solve(self, problem: FitProblem) -> None:
        task, targets = problem.task, problem.targets
        if not task.type.has_class_prior:
            raise InputError(f"{self!r} cannot fit a {task.kind} task. Use a LinearProbe.")
        if targets.weights is not None or (targets.values != targets.values.round()).any():
            raise InputError(
                f"{self!r} takes hard labels without weights. Use it as weak=, or pass "
                "pseudolabels='hard'."
            )
        y = np.asarray(task.decode_labels(task.predict_indices(targets.regression_targets).cpu()))
        has_one_class = not task.multilabel and (y == y[0]).all()  # as in a fold of few rows
        classifier = DummyClassifier() if has_one_class else clone(self.estimator)
        seeds = {
            name: 0
            for name, value in classifier.get_params().items()
            if name.rpartition("__")[2] == "random_state" and value is None
        }
        try:
            self.classifier = classifier.set_params(**seeds).fit(_to_samples(problem.rows[:]), y)
        except ValueError as error:
            raise InputError(f"{self!r} cannot be fitted on {len(y):,} rows: {error}") from error
        self.fitted = {"row_count": torch.tensor(len(y))}

    def _compute_scores(self, batch: Batch) -> Tensor:
        task, x = self.task, _to_samples(batch)
        classifier: Any = self.classifier
        predicted = np.asarray(classifier.predict(x))
        probabilities = (
            classifier.predict_proba(x) if hasattr(classifier, "predict_proba") else None
        )
        if task.multilabel:
            if isinstance(probabilities, list):  # a [b, classes] array for each label
                pairs = zip(probabilities, classifier.classes_, strict=True)
                probabilities = np.stack([values @ (classes == 1) for values, classes in pairs], 1)
            hard = predicted.astype(float)
            soft = hard if probabilities is None else probabilities
            differs = (soft - 0.5) * (hard - 0.5) <= 0
        else:
            classes = np.asarray(task.classes)
            hard = (predicted.reshape(-1, 1) == classes).astype(float)
            soft = hard
            if probabilities is not None:  # a class without training rows has no column
                soft = probabilities @ (np.asarray(classifier.classes_)[:, None] == classes)
            differs = ((soft * (1 - hard)).max(1) >= (soft * hard).sum(1))[:, None]
        mixed = soft + differs * _PREDICTED_CLASS_WEIGHT * (hard - soft)
        return task.to_logits(torch.from_numpy(mixed))

    def _build_design(
        self, rows: Rows, targets: Targets, group: ProcessGroup
    ) -> tuple[Design, Targets]:
        raise NotImplementedError  # `_solve` uses no design

    def _extract_state(self, solution: Solution, design: Design) -> dict[str, Tensor]:
        raise NotImplementedError


def wrap_classifier(model: Any) -> Any:
    """Return a scikit-learn estimator as a `SklearnClassifier`, and any other `model` unchanged.

    Raises:
        InputError: `model` is an estimator but not a classifier.
    """
    return SklearnClassifier(model) if _is_estimator(model) else model


def _is_estimator(model: Any) -> bool:
    return hasattr(type(model), "__sklearn_tags__")


def _to_samples(batch: Batch) -> Any:
    """Return a writable copy of a batch: a list of raw inputs, or [b, d] features."""
    if isinstance(batch, Inputs):
        return list(batch.items)
    if not isinstance(batch, Tensor):
        raise InputError("A scikit-learn classifier takes one array of features, not a dict.")
    dtype = torch.float32 if batch.dtype in (torch.float16, torch.bfloat16) else batch.dtype
    return batch.reshape(len(batch), -1).to(HOST, dtype, copy=True).numpy()
