"""`WeakToStrongClassifier`, the `Auto` student as a scikit-learn classifier."""

import threading
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy.special import expit, softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import Tags, _safe_indexing, indexable
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import (
    check_consistent_length,
    check_is_fitted,
    column_or_1d,
    validate_data,
)

from w2s_torch.data.module import W2SData
from w2s_torch.data.rows import Rows
from w2s_torch.learners import Learner, LinearProbe
from w2s_torch.loop.methods.auto.method import Auto
from w2s_torch.loop.methods.auto.probes import fit_tuned_probes
from w2s_torch.loop.runner import FitRunner
from w2s_torch.loop.stages import fit_student, fit_teacher, generate_pseudolabels
from w2s_torch.utils.errors import InputError

_UNLABELED = -1
_FEATURE_CHECKS: dict[str, Any] = {"accept_sparse": "csr", "dtype": [np.float64, np.float32]}
# A fit changes and restores log levels and warning filters, which concurrent fits would interleave.
_FIT_LOCK = threading.RLock()


class WeakToStrongClassifier(ClassifierMixin, BaseEstimator):
    """A linear classifier that `Auto` fits on weak labels and on the few true labels in `y`.

    The labeled rows are the clean rows, and the others are the pool. If most rows are labeled, all
    rows are the pool. With every row labeled and no teacher given, the fit is a logistic regression
    with a cross-validated penalty. The fit is deterministic.

    Args:
        weak: The teacher to fit on the labeled rows of `weak_features`, or of X without them: a
            scikit-learn classifier or a `Learner`. Default: a cross-validated logistic probe. It
            must be None if `fit` receives a teacher's outputs.
        use_clean: The use of the true labels: `train`, `select` or `none`, as in `Auto`.
        classes: All the classes, in the order of the columns of `weak_probs`. Default: the sorted
            values of `y` and of the weak labels. If it lists −1, then −1 is a class.

    Attributes:
        classes_: [k] the sorted classes.
        coef_: [k, d] weights; [1, d] for two classes.
        intercept_: [k] or [1] intercepts.
        student_: The same model as a `LinearProbe`, whose `save` writes a file without pickle.
        notes_: Messages about the labels and the fit.
        n_features_in_: The number of features, d.
        feature_names_in_: [d] the column names, if X had string column names.

    Examples:
        >>> X = [[i % 2 + i / 200] for i in range(100)]
        >>> y = [0, 1] * 5 + [-1] * 90
        >>> noisy = [(i + (i % 7 == 0)) % 2 for i in range(100)]
        >>> WeakToStrongClassifier().fit(X, y, weak_label=noisy).predict([[0.0], [1.5]])
        array([0, 1])
    """

    __metadata_request__fit: ClassVar = dict.fromkeys(
        ("weak_label", "weak_votes", "weak_probs", "weak_features"), True
    )

    def __init__(
        self,
        weak: BaseEstimator | Learner | None = None,
        *,
        use_clean: str = "train",
        classes: ArrayLike | None = None,
    ) -> None:
        self.weak, self.use_clean, self.classes = weak, use_clean, classes

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike | None = None,
        *,
        weak_label: ArrayLike | None = None,
        weak_votes: ArrayLike | None = None,
        weak_probs: ArrayLike | None = None,
        weak_features: ArrayLike | None = None,
    ) -> Self:
        """Fit the student. Rows are aligned by position, and one teacher argument may be given.

        Args:
            X: [n, d] the student's features. A sparse matrix is converted to a dense one.
            y: [n] true labels, with −1 for an unlabeled row. With a teacher argument, None and NaN
                also mark one, and `y` may be omitted. Without one, a `y` of only −1 and 1 has
                two classes.
            weak_label: [n] a teacher's labels, with −1, None or NaN for an abstention.
            weak_votes: [n, sources] the labels of several sources, in the same form.
            weak_probs: [n, k] a teacher's probabilities, or [n] for the second of two classes.
            weak_features: [n, ...] the features or texts on which `weak` is fitted.

        Returns:
            This estimator.

        Raises:
            ValueError: A parameter or an array is invalid, or there are fewer than two classes.
        """
        method = Auto(self.use_clean)
        given = {
            "weak_label": weak_label,
            "weak_votes": weak_votes,
            "weak_probs": weak_probs,
            "weak": weak_features,
        }
        teacher_arrays = {name: values for name, values in given.items() if values is not None}
        if teacher_arrays:
            x = validate_data(self, X, ensure_min_samples=2, **_FEATURE_CHECKS)
            labels = np.full(x.shape[0], None) if y is None else _to_label_vector(y)
            check_consistent_length(x, labels, *teacher_arrays.values())
        else:
            x, labels = validate_data(self, X, y, ensure_min_samples=2, **_FEATURE_CHECKS)
        is_signed = not teacher_arrays and set(labels.tolist()) == {-1, 1}
        is_signed |= self.classes is not None and _UNLABELED in np.ravel(self.classes).tolist()
        is_labeled = _find_labeled_rows(labels, is_signed)
        if is_labeled.any():
            check_classification_targets(np.array(labels[is_labeled].tolist()))
        is_supervised = not teacher_arrays and self.weak is None and is_labeled.all()

        with _FIT_LOCK:
            unlabeled = "none" if is_signed else _UNLABELED
            data = self._build_data(x, labels, is_labeled, teacher_arrays or {"weak": x}, unlabeled)
            if is_supervised and self.use_clean == "train":
                runner, notes = FitRunner(data.task, {}), data.notes
                student = fit_tuned_probes("student", runner, data.clean.strong, data.clean_labels)[
                    0
                ]
                student.view = data.view
            else:
                inputs = generate_pseudolabels(data, fit_teacher(data, self.weak))
                student, notes = fit_student(inputs, method).learner, (*data.notes, *inputs.notes)
        assert isinstance(student, LinearProbe)
        self.classes_ = np.array(data.task.classes)
        self.coef_, self.intercept_ = student.weight.numpy(), student.bias.numpy()
        self.student_, self.notes_ = student.cpu(), notes
        return self

    def _build_data(
        self,
        x: Any,
        labels: NDArray,
        is_labeled: NDArray,
        teacher_arrays: dict[str, Any],
        unlabeled: int | str,
    ) -> W2SData:
        """Make the labeled rows clean and the rest the pool, which may repeat the labeled rows."""
        arrays = {"label": labels, "split": np.where(is_labeled, "clean", "pool"), **teacher_arrays}
        rows = Rows(x)
        if 2 * is_labeled.sum() > len(labels):
            indices = np.append(np.arange(len(labels)), np.flatnonzero(is_labeled))
            rows = rows.select(indices)
            arrays = {
                name: _safe_indexing(indexable(values)[0], indices)
                for name, values in arrays.items()
            }
            arrays["split"][len(labels) :] = "pool"
        data = W2SData.from_arrays(strong=rows, classes=self.classes, unlabeled=unlabeled, **arrays)
        if changed := set(labels[is_labeled].tolist()) - set(data.task.classes):
            raise InputError(
                f"y has the label {changed.pop()!r}, which is not among the classes "
                f"{list(data.task.classes)}. Remove its surrounding whitespace, or rename it."
            )
        if not hasattr(self, "feature_names_in_"):
            return data
        names = self.feature_names_in_.tolist()
        return replace(data, view={**(data.view or {}), "feature_names": names})

    def decision_function(self, X: ArrayLike) -> NDArray:
        """Return the [n, k] logits of [n, d] features; for two classes, [n] log-odds."""
        check_is_fitted(self, "coef_")
        x = validate_data(self, X, reset=False, **_FEATURE_CHECKS)
        scores = x @ self.coef_.T.astype(np.float64) + self.intercept_
        return scores[:, 0] if len(self.classes_) == 2 else scores

    def predict_proba(self, X: ArrayLike) -> NDArray:
        """Return the [n, k] probabilities of [n, d] features, in the order of `classes_`."""
        scores = self.decision_function(X)
        return expit(np.stack([-scores, scores], 1)) if scores.ndim == 1 else softmax(scores, 1)

    def predict(self, X: ArrayLike) -> NDArray:
        """Return the [n] most probable classes of [n, d] features."""
        scores = self.decision_function(X)
        return self.classes_[(scores > 0).astype(int) if scores.ndim == 1 else scores.argmax(1)]

    def score(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
    ) -> float:
        """Compute the accuracy on the labeled rows, so that `cross_val_score` takes a partial `y`.

        Args:
            X: [n, d] features.
            y: [n] true labels, with −1, None or NaN for an unlabeled row.
            sample_weight: [n] row weights.

        Returns:
            The weighted fraction of correct predictions.

        Raises:
            ValueError: No row is labeled, or the lengths differ.
        """
        predicted, labels = self.predict(X), _to_label_vector(y)
        check_consistent_length(predicted, labels, sample_weight)
        is_labeled = _find_labeled_rows(labels, _UNLABELED in self.classes_.tolist())
        if not is_labeled.any():
            raise InputError(f"None of the {len(labels):,} rows of y is labeled. Use fewer folds.")
        weights = None if sample_weight is None else np.asarray(sample_weight)[is_labeled]
        expected, predicted = labels[is_labeled].tolist(), predicted[is_labeled].tolist()
        return float(accuracy_score(expected, predicted, sample_weight=weights))


def _to_label_vector(y: Any) -> NDArray:
    """Return [n] labels, without casting NaN to a string or nullable booleans to floats."""
    may_be_cast = isinstance(y, list | tuple | pd.Series)
    return column_or_1d(np.array(y, dtype=object) if may_be_cast else y, warn=True)


def _find_labeled_rows(labels: NDArray, is_signed: bool) -> NDArray:
    """Mask the rows that are not null, empty or, unless it is a class, −1 as a number or string."""
    markers = [""] if is_signed else ["", _UNLABELED, str(_UNLABELED)]
    return ~(pd.isna(labels) | pd.Series(labels).isin(markers).to_numpy())
