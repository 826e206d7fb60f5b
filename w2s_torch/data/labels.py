"""Parse true labels and user-supplied teacher outputs into class indices and probabilities."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from w2s_torch.data.class_names import (
    check_classes,
    check_label_types,
    check_sentinels,
    get_probability_classes,
    infer_class_names,
    read_class_names,
)
from w2s_torch.data.error_context import ErrorContext, format_values
from w2s_torch.data.label_values import FactorizedLabels, factorize_labels, is_missing_marker
from w2s_torch.data.task_type import TaskType
from w2s_torch.data.teacher_outputs import (
    compute_majority_vote,
    merge_weak_labels,
    read_numbers,
    read_probabilities,
    read_source_probabilities,
)
from w2s_torch.utils.errors import InputError


@dataclass(frozen=True)
class Labels:
    """The labels of every input row.

    Attributes:
        classes: The user's class values, sorted; for multilabel data, a name for each column.
        values: [rows] indices into `classes`, or [rows, k] of 0 and 1; 0 for an unlabeled row.
        is_labeled: [rows] whether the row has a true label.
        teacher_probabilities: [rows, k] the user-supplied teacher outputs; NaN where it abstains.
            For several sources, their majority vote.
        notes: Messages about how the labels were interpreted.
        source_outputs: The outputs of several sources; see `Split`.
    """

    classes: tuple[Any, ...]
    values: NDArray
    is_labeled: NDArray
    teacher_probabilities: NDArray | None = None
    notes: tuple[str, ...] = ()
    source_outputs: NDArray | None = None

    @property
    def multilabel(self) -> bool:
        """Whether a row can have several labels."""
        return self.values.ndim == 2


def read_labels(
    arrays: dict[str, NDArray], row_count: int, unlabeled: Any, origin: ErrorContext
) -> Labels:
    """Parse `label`, `weak_label`, `weak_votes`, `weak_probs` and `classes`, where present.

    Args:
        arrays: The annotations, by standard name. Labels are [rows], or [rows, k] if multilabel.
        row_count: The number of input rows.
        unlabeled: A value that marks an unlabeled row, in addition to NaN, null and the empty
            string. With None, an ambiguous value such as -1 raises; with "none", it is a class.
        origin: The context for error messages, with any class names that the file stores.

    Returns:
        The classes, class indices and teacher probabilities.

    Raises:
        InputError: If a label is ambiguous or has an unsupported type, there are fewer than two
            classes, or the arrays are inconsistent with each other.
    """
    if not isinstance(unlabeled, str | int | float | np.generic | None):
        problem = (
            f"{origin.format_key('unlabeled')}={unlabeled!r:.40} must be one label value, or none."
        )
        raise InputError(problem)
    label_arrays: list[str] = [name for name in ("label", "weak_label") if name in arrays]
    _check_source_arrays(arrays, origin)
    if any(arrays[name].ndim > 1 for name in label_arrays):
        return _read_multilabel(arrays, row_count, unlabeled, origin)
    columns, declared_classes = _read_columns(arrays, unlabeled, origin)
    check_label_types(columns, declared_classes, origin)
    observed_labels = set().union(*(column.observed_labels for column in columns.values()))
    notes, probabilities = [], None
    if unlabeled is None:
        check_sentinels(columns, observed_labels, declared_classes, origin)
    elif markers := sorted(
        filter(is_missing_marker, observed_labels - set(declared_classes or ()))
    ):
        notes.append(
            f"{format_values(markers)} in the labels is read as a class, not as a missing label."
        )
    if "weak_probs" in arrays:
        abstains = (
            columns["weak_label"].to_class_indices(list(observed_labels)) < 0
            if "weak_label" in label_arrays
            else None
        )
        probabilities = (
            read_source_probabilities(arrays["weak_probs"], origin)
            if arrays["weak_probs"].ndim == 3
            else read_probabilities(arrays["weak_probs"], origin, TaskType.MULTICLASS, abstains)
        )
        if declared_classes is None:
            declared_classes = infer_class_names(observed_labels, probabilities.shape[-1], origin)
            if isinstance(declared_classes[0], str):
                notes.append(
                    f"The columns of weak_probs are taken to be {format_values(declared_classes)}."
                )
        if len(declared_classes) != probabilities.shape[-1]:
            problem = (
                f"{len(declared_classes)} names for the {probabilities.shape[-1]} columns of "
                "weak_probs."
            )
            raise origin.make_error("classes", f"{problem} Give one name for each column.")
    classes = sorted(observed_labels | set(declared_classes or ()))
    check_classes(classes, columns, declared_classes, row_count, origin)
    if probabilities is not None and declared_classes is not None:
        probabilities = probabilities[
            ..., sorted(range(len(declared_classes)), key=declared_classes.__getitem__)
        ]
    if "weak_label" in columns:
        probabilities = merge_weak_labels(
            columns["weak_label"].to_class_indices(classes), len(classes), probabilities, origin
        )
    source_outputs = None
    if "weak_votes" in columns:
        source_outputs = columns["weak_votes"].to_class_indices(classes).astype(np.int32)
    elif probabilities is not None and probabilities.ndim == 3:
        source_outputs = probabilities
    if source_outputs is not None:
        probabilities = compute_majority_vote(source_outputs, len(classes))
    true_labels = columns["label"].observed_labels if "label" in columns else set()
    for name, column in columns.items():
        teacher_only_labels = column.observed_labels - true_labels - set(declared_classes or ())
        if true_labels and teacher_only_labels:
            notes.append(
                f"{name} contains {format_values(sorted(teacher_only_labels))}, which no "
                "true label does. It counts as a class; an abstention is a null."
            )
    values = (
        columns["label"].to_class_indices(classes) if "label" in columns else np.full(row_count, -1)
    )
    return Labels(
        tuple(classes), values.clip(0), values >= 0, probabilities, tuple(notes), source_outputs
    )


def normalize_labels(
    arrays: dict[str, NDArray], unlabeled: Any, origin: ErrorContext
) -> dict[str, NDArray]:
    """Replace the label arrays, except multilabel ones, by their parsed values.

    Args:
        arrays: The annotations, by standard name.
        unlabeled: The label value that marks an unlabeled row; see `read_labels`.
        origin: The context for error messages, with any class names that the file stores.

    Returns:
        A copy of `arrays` in which `label`, `weak_label` and `weak_votes` are object arrays of
        bool, int or str, with None for no label, and `classes` is set if the input lists them.

    Raises:
        InputError: If a label or class name has an unsupported type.
    """
    normalized = dict(arrays)
    columns, declared_classes = _read_columns(arrays, unlabeled, origin)
    for name, column in columns.items():
        normalized[name] = np.array(column.unique_values, dtype=object)[column.inverse]
    if declared_classes:
        normalized["classes"] = np.array(declared_classes)
    return normalized


def _check_source_arrays(arrays: dict[str, NDArray], origin: ErrorContext) -> None:
    """Raise an InputError if several sources accompany another teacher or multilabel data."""
    teacher_arrays = [name for name in ("weak_votes", "weak_probs", "weak_label") if name in arrays]
    if "weak_votes" not in arrays and np.ndim(arrays.get("weak_probs", 0)) != 3:
        return
    name, *other_names = teacher_arrays
    if other_names:
        hint = f", for example with data.columns.{other_names[0]}=null" if origin.file else ""
        problem = f"holds several sources, so {other_names[0]} would be ignored."
        raise origin.make_error(name, f"{problem} Add it to the sources, or omit it{hint}.")
    if np.ndim(arrays.get("label", 0)) > 1:
        problem = "holds several sources, which require one class per row, and label is multilabel."
        raise origin.make_error(name, f"{problem} Give their mean as [rows, k] weak_probs.")


def _read_columns(
    arrays: dict[str, NDArray], unlabeled: Any, origin: ErrorContext
) -> tuple[dict[str, FactorizedLabels], list[Any] | None]:
    """Return the label arrays that are not multilabel, and the classes if the input lists them."""
    declared_classes = read_class_names(arrays, origin)
    # Codes such as 1.1 and 1.10 stay strings if `classes` lists them.
    parse_cells = origin.is_untyped and not (
        declared_classes and isinstance(declared_classes[0], str)
    )
    columns: dict[str, FactorizedLabels] = {
        name: factorize_labels(arrays[name], name, unlabeled, origin, parse_cells)
        for name in ("label", "weak_label", "weak_votes")
        if name in arrays and (arrays[name].ndim == 1 or name == "weak_votes")
    }
    observed_labels = set().union(*(column.observed_labels for column in columns.values()))
    strings = [value for value in observed_labels if isinstance(value, str)]
    if parse_cells and strings and all(map(is_missing_marker, strings)):
        for column in columns.values():  # a class such as none makes 1 and 2 strings too
            column.unique_values[:] = [
                None if item is None else str(item) for item in column.unique_values
            ]
        observed_labels = set(map(str, observed_labels))
    if declared_classes is None and columns and "weak_probs" in arrays:
        declared_classes = get_probability_classes(observed_labels, origin)
    return columns, declared_classes


def _read_multilabel(
    arrays: dict[str, NDArray], row_count: int, unlabeled: Any, origin: ErrorContext
) -> Labels:
    matrices: dict[str, NDArray] = {}
    for name in ("label", "weak_label"):
        if name in arrays:
            matrix = matrices[name] = read_numbers(arrays[name], name, origin)
            if isinstance(unlabeled, int | float):
                matrix[matrix == unlabeled] = np.nan
            if (is_invalid := ~(np.isin(matrix, (0, 1)).all(1) | np.isnan(matrix).all(1))).any():
                raise origin.make_error(
                    name,
                    "a multilabel row must contain only 0 and 1, or only NaN if it has no label. "
                    f"If another value means no label, set {origin.format_key('unlabeled')} to it.",
                    int(is_invalid.argmax()),
                )
    probabilities = matrices.get("weak_label")
    if "weak_probs" in arrays:
        matrices["weak_probs"] = read_probabilities(
            arrays["weak_probs"], origin, TaskType.MULTILABEL
        )
    declared_classes = read_class_names(arrays, origin)
    column_counts = {name: matrix.shape[1] for name, matrix in matrices.items()}
    column_counts |= {"classes": len(declared_classes)} if declared_classes else {}
    if len(set(column_counts.values())) > 1:
        description = ", ".join(
            f"'{name}' has {column_count}" for name, column_count in column_counts.items()
        )
        raise origin.make_error(
            None, f"Multilabel arrays must have equal column counts: {description}."
        )
    if "weak_probs" in matrices:
        probabilities = matrices["weak_probs"] + (
            0 if probabilities is None else 0 * probabilities
        )  # keeps abstentions
    column_count = max(column_counts.values())
    values = matrices.get("label", np.full((row_count, column_count), np.nan))
    is_labeled = ~np.isnan(values[:, 0])
    notes: tuple[str, ...] = ()
    if is_labeled.any() and (values[is_labeled].sum(1) == 1).all():
        notes = ("label is one-hot, and is read as multilabel. For multiclass, give [rows].",)
    return Labels(
        tuple(declared_classes or range(column_count)),
        np.nan_to_num(values).astype(np.int64),
        is_labeled,
        probabilities,
        notes,
    )
