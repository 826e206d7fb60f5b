"""`W2SData`, the container of clean, pool and test splits that every data source returns."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
lazy import pandas as pd

from w2s_torch.data.choice_task import ChoiceTask
from w2s_torch.data.choices import Choices, get_flat_rows
from w2s_torch.data.error_context import ErrorContext
from w2s_torch.data.inputs import Inputs
from w2s_torch.data.rows import RawRows, Rows
from w2s_torch.data.splits import SplitSizes
from w2s_torch.data.task import Task
from w2s_torch.utils.errors import WARNING_PREFIX
lazy from w2s_torch.data.choice_splits import split_choices
lazy from w2s_torch.data.features import hash_rows, read_role_inputs
lazy from w2s_torch.data.labeled_splits import LabeledSplits, split_rows


@dataclass(frozen=True)
class Split:
    """The inputs of the clean, pool or test split, without labels.

    Attributes:
        strong: [rows, ...] the student's features, or `RawRows` of its texts or images.
        weak: [rows, ...] the teacher's inputs; None if the user supplied the teacher's outputs.
        teacher_probabilities: [rows, classes] the user-supplied teacher outputs, one-hot for hard
            labels. A row of NaN is an abstention. For several sources, their majority vote.
        index: [rows] each row's index in the input; None for synthetic data.
        source_outputs: For several sources, their [rows, sources] class indices with −1 for an
            abstention, or their [rows, sources, classes] probabilities with NaN.
    """

    strong: Rows
    weak: Rows | None = None
    teacher_probabilities: Tensor | None = None
    index: np.ndarray | None = None
    source_outputs: Tensor | None = None

    def __len__(self) -> int:
        return len(self.strong)

    def select(self, rows: Tensor) -> Split:
        """Select a subset of the rows.

        Args:
            rows: [rows] boolean mask, or [count] integer indices.

        Returns:
            A split with the selected rows of every field.
        """
        rows = rows.cpu()
        return Split(
            self.strong.select(rows),
            None if self.weak is None else self.weak.select(rows),
            None if self.teacher_probabilities is None else self.teacher_probabilities[rows],
            None if self.index is None else self.index[rows.numpy()],
            None if self.source_outputs is None else self.source_outputs[rows],
        )


@dataclass(frozen=True)
class GroundTruthLabels:
    """The true labels of the pool, test and validation rows.

    Only the evaluation and the ceiling read them. They are never passed to a method.

    Attributes:
        pool: [m] class indices, or [m, k] of 0 and 1 for multilabel data; −1 where unlabeled.
        test: [n_test] or [n_test, k], encoded in the same way.
        validation: [n_validation] or [n_validation, k]; None without a validation split.
    """

    pool: Tensor
    test: Tensor
    validation: Tensor | None = None


class ExactEvaluator(ABC):
    """Exact population metrics and theoretical predictions for synthetic data."""

    @abstractmethod
    def compute_metrics(self, arms: Mapping[str, Any]) -> dict[str, Any]:
        """Compute exact metrics, which replace the estimates from the test rows.

        Args:
            arms: The fitted learner of each arm, by name.

        Returns:
            Entries of `result.json`. If every arm can be scored exactly, they include `accuracy`,
            `agreement` and `errors` (as fractions of all rows), and no test rows are needed.
        """

    @abstractmethod
    def predict_theory(self, weak: Any, strong: Any, pseudolabels: str) -> dict[str, Any] | None:
        """Compute the theoretical prediction of each arm's accuracy.

        Args:
            weak: The teacher's learner.
            strong: The student's learner.
            pseudolabels: The pseudolabel type, `hard`, `soft` or `logits`.

        Returns:
            The `theory` entry of `result.json`, with `accuracy.ARM`; None if the theory does not
            cover these learners.
        """


@dataclass(frozen=True, repr=False)
class W2SData:
    """Clean, pool and test splits, each with a weak and a strong view.

    Attributes:
        task: The classes and the task type.
        clean: The n labeled rows on which the teacher is fitted.
        pool: The m rows that the teacher pseudolabels for the student.
        test: The n_test held-out rows.
        clean_labels: [n] class indices, or [n, k] of 0 and 1 for multilabel data.
        ground_truth: The true labels of the pool and test rows.
        exact_evaluator: Exact metrics and theoretical predictions, for the Gaussian model.
        view: A JSON-serializable description of the preprocessing from raw inputs to strong
            features. It is saved with the student.
        ids: The user's identifier of every input row, indexed by `Split.index`.
        raw_inputs: Every input row's text, image array or image path, indexed by `Split.index`.
        notes: Messages to report with the result.
        metadata: JSON-serializable values for the `data` entry of `result.json`.
        validation: Labeled rows for choosing between runs, which no method receives; None unless
            `n_validation` is set.
        source_names: The name of each source in `Split.source_outputs`.
        groups: The group index of every input row, indexed by `Split.index`; or None.
    """

    task: Task
    clean: Split
    pool: Split
    test: Split
    clean_labels: Tensor
    ground_truth: GroundTruthLabels
    exact_evaluator: ExactEvaluator | None = None
    view: dict[str, Any] | None = None
    ids: np.ndarray | None = None
    raw_inputs: Sequence[Any] | np.ndarray | None = None
    notes: tuple[str, ...] = ()
    metadata: dict[str, Any] = field(default_factory=dict)
    validation: Split | None = None
    source_names: tuple[str, ...] = ()
    groups: np.ndarray | None = None

    @staticmethod
    def from_arrays(
        *,
        strong: ArrayLike | Mapping[str, ArrayLike] | Rows | Inputs,
        weak: ArrayLike | Mapping[str, ArrayLike] | Rows | Inputs | None = None,
        label: ArrayLike | None = None,
        weak_label: ArrayLike | None = None,
        weak_votes: ArrayLike | Mapping[str, ArrayLike] | None = None,
        weak_probs: ArrayLike | Mapping[str, ArrayLike] | None = None,
        split: ArrayLike | None = None,
        classes: ArrayLike | None = None,
        id: ArrayLike | None = None,
        group: ArrayLike | None = None,
        n: int | str | None = None,
        m: int | None = None,
        n_test: int | None = None,
        n_validation: int | str | None = None,
        seed: int = 0,
        unlabeled: str | float | None = None,
    ) -> W2SData:
        """Split arrays, tensors, lists or pandas objects into clean, pool and test rows.

        Rows are aligned by position; a pandas index is not used.

        Args:
            strong: [rows, ...] the student's inputs, or a dict of them. A memory map is not
                copied. A DataFrame's column names are saved with the student. For a learner on
                a `Pretrained` model: a list of texts, pairs or chats, or `Texts` or `Images`.
                `Choices` poses a choice task, whose labels are the indices of choices.
            weak: [rows, ...] the teacher's inputs, in any of the same forms.
            label: [rows] integers, booleans or strings, or [rows, k] of 0 and 1 for multilabel
                data. NaN, None and "" mark an unlabeled row.
            weak_label: Instead of `weak`, an existing teacher's labels. A null is an abstention.
            weak_votes: Instead of `weak`, the labels of several sources: [rows, sources], or a
                dict of [rows]. A null is an abstention. Keys or column names name the sources.
            weak_probs: Instead of `weak`, its probabilities: [rows, k], or [rows] for the second
                of two classes. For several sources, [rows, sources, k] or a dict.
            split: [rows] of `clean`, `pool`, `test`, `validation`, or `train`, which `seed`
                divides between clean and pool.
            classes: [k] names of the columns of `weak_probs`, or of a multilabel `label`.
            id: [rows] identifiers, copied to the predictions.
            group: [rows] keys. Rows with the same key go to the same split.
            n: The number of clean rows, or "half" for as many as the pool has. Default: a tenth of
                the rows.
            m: The number of pool rows. Default: all remaining rows.
            n_test: The number of test rows. Default: a quarter of the rows, at most 10,000.
            n_validation: The number of labeled rows to hold out as `validation`, or "all" for every
                row that `split` marks so. Default: none.
            seed: The seed of the shuffle that assigns rows to splits.
            unlabeled: A label value that marks an unlabeled row, such as -1, or "none" if every
                value is a class. By default a value such as -1 or "NA" raises an InputError.

        Returns:
            The three splits, with the pool and test labels stored separately in `ground_truth`.

        Raises:
            InputError: If an argument has the wrong type or length, a feature is not finite, a
                label is ambiguous, or a size exceeds the available rows.

        Examples:
            >>> x = np.random.default_rng(0).normal(size=(200, 8))
            >>> data = W2SData.from_arrays(strong=x, weak=x[:, :2], label=x[:, 0] > 0)
            >>> len(data.clean), len(data.pool), len(data.test)
            (20, 130, 50)
        """
        arrays = {
            "strong": strong,
            "weak": weak,
            "label": label,
            "weak_label": weak_label,
            "weak_votes": weak_votes,
            "weak_probs": weak_probs,
            "split": split,
            "classes": classes,
            "id": id,
            "group": group,
        }
        provided = {name: values for name, values in arrays.items() if values is not None}
        sizes = SplitSizes(n, m, n_test, seed, n_validation)
        return split_arrays(provided, sizes, unlabeled, ErrorContext())

    def __repr__(self) -> str:
        sizes = f"n={len(self.clean)}, m={len(self.pool)}, n_test={len(self.test)}"
        sizes += f", n_validation={len(self.validation)}" if self.validation else ""
        return f"W2SData({self.task.kind}, {len(self.task.classes)} classes, {sizes})"


def split_arrays(
    arrays: Mapping[str, Any], sizes: SplitSizes, unlabeled: Any, origin: ErrorContext
) -> W2SData:
    """Validate named arrays and split them into clean, pool and test rows.

    Args:
        arrays: The array arguments of `W2SData.from_arrays` that were given, by name.
        sizes: The requested split sizes and the seed.
        unlabeled: The label value that marks an unlabeled row; see `read_labels`.
        origin: The context for error messages.

    Returns:
        The three splits, which share memory with the feature arrays where possible.

    Raises:
        InputError: If an array is missing or invalid, both or neither of the teacher's features and
            outputs are given, or a size exceeds the available rows.
    """
    weak, strong = read_role_inputs(arrays, origin)
    if isinstance(strong, Choices):
        labeled_splits = split_choices(arrays, strong, sizes, unlabeled, origin)
    else:
        labeled_splits = split_rows(arrays, len(strong), sizes, unlabeled, origin)
    used_indices = labeled_splits.indices.all_indices
    used_strong = strong.select(used_indices)
    data = assemble_data(
        labeled_splits,
        None if weak is None else weak.select(used_indices),
        used_strong,
        hash_rows(used_strong),
    )
    if isinstance(flat_rows := get_flat_rows(strong), RawRows):
        assert isinstance(strong, RawRows | Choices)
        return replace(data, view=flat_rows.describe(), raw_inputs=strong.get_display_items())
    view = {"kind": "embedding", "features": list(flat_rows.shape[1:])}
    if isinstance(arrays["strong"], pd.DataFrame):
        view["feature_names"] = [str(name) for name in arrays["strong"].columns]
    return replace(data, view=view)


def assemble_data(
    labeled_splits: LabeledSplits, weak: Rows | None, strong: Rows, row_hashes: NDArray
) -> W2SData:
    """Combine labeled splits with their features, and count duplicated test rows.

    The features and hashes list the clean, pool, test and validation rows, in that order.

    Args:
        labeled_splits: The labels, and the row indices of each split.
        weak: [rows, ...] the teacher's inputs; None if its outputs were supplied.
        strong: [rows, ...] the student's inputs.
        row_hashes: [rows] values that are equal for duplicate rows.

    Returns:
        The three splits, with a note if a test row duplicates a clean or pool row.
    """
    labels, split_indices = labeled_splits.labels, labeled_splits.indices
    splits, split_labels, start = [], [], 0
    for index in split_indices:
        row_slice = slice(start, start := start + len(index))
        probabilities, source_outputs = (
            None if outputs is None else torch.from_numpy(outputs[index])
            for outputs in (labels.teacher_probabilities, labels.source_outputs)
        )
        splits.append(
            Split(
                strong.select(row_slice),
                None if weak is None else weak.select(row_slice),
                probabilities,
                index,
                source_outputs,
            )
        )
        values = labels.values[index]
        values[~labels.is_labeled[index]] = -1
        split_labels.append(torch.from_numpy(values))
    training_row_count = split_indices.get_training_row_count("strong")
    test_hashes = row_hashes[training_row_count:][: len(split_indices.test)]
    duplicate_count = int(np.isin(test_hashes, row_hashes[:training_row_count]).sum())
    notes = labeled_splits.notes
    if duplicate_count:
        notes += (
            f"{WARNING_PREFIX}{duplicate_count:,} of the {len(split_indices.test):,} test rows "
            "duplicate a clean or pool row, which may inflate every score.",
        )
    clean, pool, test, validation = splits
    metadata = {"rows": len(labels.is_labeled), "duplicate_test_rows": duplicate_count}
    return W2SData(
        (ChoiceTask if isinstance(strong, Choices) else Task)(labels.classes, labels.multilabel),
        clean,
        pool,
        test,
        clean_labels=split_labels[0],
        ground_truth=GroundTruthLabels(*split_labels[1 : 4 if validation else 3]),
        groups=labeled_splits.groups,
        ids=labeled_splits.ids,
        notes=notes,
        metadata=metadata | ({"n_validation": len(validation)} if validation else {}),
        validation=validation or None,
        source_names=labeled_splits.source_names,
    )
