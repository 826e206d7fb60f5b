"""Read the labels and assign rows to splits, before any feature is read or computed."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from w2s_torch.data.error_context import ErrorContext, format_values
from w2s_torch.data.labels import Labels, read_labels
from w2s_torch.data.splits import (
    SPLIT_NAMES,
    SPLITS,
    TEST,
    TRAIN,
    VALIDATION,
    SplitIndices,
    SplitSizes,
    draw_split_indices,
)
from w2s_torch.utils import memory

TEACHER_ARRAYS = ("weak_label", "weak_votes", "weak_probs")
"""The arrays that hold the outputs of existing teachers."""
ANNOTATIONS = ("label", *TEACHER_ARRAYS, "split", "classes", "id", "group")
"""The optional arrays that accompany the features, images or texts."""
_SOURCE_OUTPUT_BYTES = 40  # the peak for each vote or probability, while they are parsed


@dataclass(frozen=True)
class LabeledSplits:
    """The labels, identifiers and split assignment of all input rows.

    Attributes:
        labels: The parsed labels and teacher outputs.
        indices: The row indices of each split.
        ids: [rows] the user's identifiers, if given.
        notes: Messages to report with the result.
        groups: [rows] group indices, if `group` is given.
        source_names: The name of each source in `labels.source_outputs`.
    """

    labels: Labels
    indices: SplitIndices
    ids: NDArray | None
    notes: tuple[str, ...]
    groups: NDArray | None = None
    source_names: tuple[str, ...] = ()


def has_teacher_outputs(arrays: Mapping[str, Any]) -> bool:
    """Check whether the user supplied a teacher's outputs.

    Args:
        arrays: The input arrays, by standard name.

    Returns:
        Whether one of the `TEACHER_ARRAYS` is among them.
    """
    return any(name in arrays for name in TEACHER_ARRAYS)


def validate_annotations(
    arrays: Mapping[str, Any], row_count: int, origin: ErrorContext
) -> dict[str, NDArray]:
    """Convert the `ANNOTATIONS` among `arrays` to NumPy, and validate their shapes.

    Args:
        arrays: The input arrays, by standard name.
        row_count: The number of input rows.
        origin: The context for error messages.

    Returns:
        Each annotation that is present, as [row_count, ...], or [k] for `classes`.

    Raises:
        InputError: If an annotation is not array-like, or has the wrong shape.
    """
    converted = {
        name: _stack_sources(arrays[name], name, row_count, origin)
        if name in ("weak_votes", "weak_probs")
        else _to_numpy(arrays[name], name, origin)
        for name in ANNOTATIONS
        if name in arrays
    }
    for name in sorted(converted.keys() - {"classes"}):
        check_row_count(name, len(converted[name]), row_count, origin)
        if converted[name].ndim > 1 and name in ("split", "id", "group"):
            raise origin.make_error(
                name, f"has the shape {converted[name].shape}. Give one value per row."
            )
        if name in ("split", "group") and not all(map(pd.api.types.is_hashable, converted[name])):
            raise origin.make_error(
                name, "contains lists or dicts. Give one string or number per row."
            )
    if "id" in converted and pd.api.types.infer_dtype(converted["id"]).startswith("mixed"):
        converted["id"] = converted["id"].astype(str)  # an Arrow column needs a single type
    if origin.is_untyped and "id" in converted:
        with suppress(OverflowError, ValueError):  # 007 and A7 stay strings
            integer_ids = converted["id"].astype(np.int64)
            converted["id"] = (
                integer_ids
                if (integer_ids.astype(str) == converted["id"]).all()
                else converted["id"]
            )
    return converted


def check_row_count(name: str, row_count: int, expected_count: int, origin: ErrorContext) -> None:
    """Check that an array has one entry for each input row.

    Args:
        name: The array's standard name.
        row_count: The array's length.
        expected_count: The number of input rows.
        origin: The context for error messages.

    Raises:
        InputError: If the two counts differ.
    """
    if row_count != expected_count:
        problem = (
            f"has {row_count:,} rows, and the strong features or inputs have {expected_count:,}."
        )
        raise origin.make_error(name, f"{problem} Give every array one entry for each row.")


def split_rows(
    arrays: Mapping[str, Any],
    row_count: int,
    sizes: SplitSizes,
    unlabeled: Any,
    origin: ErrorContext,
) -> LabeledSplits:
    """Parse the labels among `arrays`, and assign the rows to splits.

    Args:
        arrays: The input arrays, by standard name. Only the `ANNOTATIONS` are read.
        row_count: The number of input rows.
        sizes: The requested split sizes and the seed.
        unlabeled: The label value that marks an unlabeled row; see `read_labels`.
        origin: The context for error messages.

    Returns:
        The labels, identifiers and split indices.

    Raises:
        InputError: If an annotation is invalid, a size exceeds the available rows, the clean rows
            cannot train a teacher, or the supplied teacher abstains on every pool row.
    """
    converted = validate_annotations(arrays, row_count, origin)
    labels = read_labels(converted, row_count, unlabeled, origin)
    split_ids = _parse_split_names(converted["split"], origin) if "split" in converted else None
    groups = _encode_groups(converted["group"]) if "group" in converted else None
    is_validation, default_split = np.zeros(row_count, dtype=bool), TRAIN
    if split_ids is not None:
        is_validation = split_ids == VALIDATION
        default_split = TRAIN if labels.is_labeled[split_ids == TEST].any() else TEST
        split_ids[is_validation] = default_split
    split_indices = draw_split_indices(
        labels.is_labeled, sizes, origin, split_ids, groups, is_validation
    )
    is_validation[split_indices.validation] = False
    split_notes = []
    if remaining_count := is_validation.sum():
        other = "other " if len(split_indices.validation) else ""
        split_notes.append(
            f"The {other}{remaining_count:,} validation rows are used as "
            f"{SPLITS[default_split]} rows."
        )
    notes = [*labels.notes, *split_notes, *_check_teacher(labels, split_indices, origin)]
    unlabeled_test_count = (
        0 if split_ids is None else int(((split_ids == TEST) & ~labels.is_labeled).sum())
    )
    if unlabeled_test_count and labels.is_labeled[split_indices.test].any():
        notes.append(f"{unlabeled_test_count:,} test rows have no label, and are excluded.")
    source_names: tuple[str, ...] = ()
    if labels.source_outputs is not None:
        source_names = _get_source_names(arrays, labels.source_outputs.shape[1], origin)
    return LabeledSplits(
        labels, split_indices, converted.get("id"), tuple(notes), groups, source_names
    )


def _stack_sources(values: Any, name: str, row_count: int, origin: ErrorContext) -> NDArray:
    """Convert `weak_votes` or `weak_probs`, which may be a dict or a list of sources."""
    if isinstance(values, pd.Series) and all(map(pd.api.types.is_list_like, values)):
        values = values.tolist()
    is_source_list = (
        isinstance(values, list | tuple)
        and len(values) != row_count
        and all(hasattr(item, "__len__") and len(item) == row_count for item in values)
        # A list of probability vectors may be the transposed classes of one source.
        and (name == "weak_votes" or all(np.ndim(item[:1]) == 2 for item in values))
    )
    if isinstance(values, Mapping) or is_source_list:
        items = values.values() if isinstance(values, Mapping) else values
        sources = [_to_numpy(item, name, origin) for item in items]
        if len({source.shape for source in sources}) != 1:
            shapes = format_values(source.shape for source in sources)
            raise origin.make_error(name, f"the sources must have one shape (got [{shapes}]).")
        _require_source_memory(name, (row_count, len(sources), *sources[0].shape[1:]))
        if name == "weak_probs":
            array = np.stack([source.reshape(len(source), -1) for source in sources], axis=1)
        else:  # NumPy would cast NaN to a string
            array = np.stack([source.astype(object) for source in sources], axis=1)
    else:
        _require_source_memory(name, getattr(values, "shape", ()))  # before it is made dense
        array = _to_numpy(values, name, origin)
    if name == "weak_votes" and (array.ndim > 2 or 0 in array.shape[1:]):
        raise origin.make_error(name, f"has the shape {array.shape}. Give [rows, sources].")
    return array[:, None] if name == "weak_votes" and array.ndim == 1 else array


def _require_source_memory(name: str, shape: Sequence[int]) -> None:
    hint = "Use fewer rows or sources, or pass the sources' combined label as weak_label."
    description = f"{name} of shape {list(shape)}"
    memory.require_memory(_SOURCE_OUTPUT_BYTES * math.prod(shape), description, hint)


def _get_source_names(
    arrays: Mapping[str, Any], source_count: int, origin: ErrorContext
) -> tuple[str, ...]:
    """Return the sources' keys or column names, or else `source_0`, `source_1`, and so on."""
    name = "weak_votes" if "weak_votes" in arrays else "weak_probs"
    values = arrays[name]
    names = values.keys() if isinstance(values, Mapping | pd.DataFrame) else origin.names.get(name)
    if isinstance(names, Collection) and not isinstance(names, str):
        distinct_names = tuple(dict.fromkeys(map(str, names)))
        if len(distinct_names) == source_count:
            return distinct_names
    return tuple(f"source_{index}" for index in range(source_count))


def _to_numpy(values: Any, name: str, origin: ErrorContext) -> NDArray:
    if isinstance(values, str | bytes | Mapping | Set | Iterator) or not (
        hasattr(values, "__len__") or hasattr(values, "shape")
    ):
        problem = f"must be an array, tensor, list or Series (got {values!r:.40})."
        raise origin.make_error(name, problem)
    try:
        return _convert_array(values)
    except TypeError, ValueError:
        raise origin.make_error(name, "must be a dense array with rows of equal length.") from None


def _convert_array(values: Any) -> NDArray:
    if hasattr(values, "detach"):
        values = values.detach().cpu().to_dense()
        values = values.float() if values.is_floating_point() and values.itemsize < 4 else values
    if isinstance(values, list | tuple):  # NumPy would cast ["cat", 1] or ["cat", NaN] to strings
        items = [item.tolist() if hasattr(item, "tolist") else item for item in values]
        values = np.array(items, dtype=object)
    array = np.atleast_1d(values.toarray() if hasattr(values, "toarray") else np.asarray(values))
    array = np.char.decode(array, errors="replace") if array.dtype.kind == "S" else array
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    return array[:, 0] if array.shape[1:] == (1,) else array


def _parse_split_names(values: NDArray, origin: ErrorContext) -> NDArray:
    """Convert split names to the constants CLEAN, POOL, TEST, TRAIN and VALIDATION."""
    inverse, unique_values = pd.factorize(values, use_na_sentinel=False)
    names = [str(value).strip().lower() for value in unique_values]
    for index, name in enumerate(names):
        if name not in SPLIT_NAMES:
            problem = f"{name!r} is not a split. Use clean, pool, test, validation, or train."
            raise origin.make_error("split", problem, int((inverse == index).argmax()))
    return np.array([SPLIT_NAMES[name] for name in names])[inverse]


def _encode_groups(values: NDArray) -> NDArray:
    """Return group indices in order of first appearance. Each row without a key is a group."""
    inverse, unique_values = pd.factorize(values)
    keys = np.array([*(str(value).strip() for value in unique_values), ""], dtype=object)[inverse]
    return pd.factorize(np.where(keys == "", np.arange(len(keys)), keys))[0]


def _check_teacher(labels: Labels, split_indices: SplitIndices, origin: ErrorContext) -> list[str]:
    """Check that a teacher is supplied or can be fitted, and return notes for the result."""
    if labels.teacher_probabilities is not None:
        if np.isnan(labels.teacher_probabilities[split_indices.pool, 0]).all():
            name = "weak_label"
            if labels.source_outputs is not None:
                name = "weak_votes" if labels.source_outputs.ndim == 2 else "weak_probs"
            raise origin.make_error(name, "the teacher abstains on every pool row. Label some.")
        note = "The given teacher must not have been trained or tuned on the clean or test rows."
        return [note] if labels.is_labeled.any() else []
    hint = f"Increase {origin.format_key('n')}, or label more rows."
    if not len(split_indices.clean):
        raise origin.make_error(None, f"There are no clean rows to fit the teacher on. {hint}")
    if labels.multilabel:
        return []
    clean_classes = set(labels.values[split_indices.clean].tolist())
    if len(clean_classes) == 1:
        problem = f"the {len(split_indices.clean)} clean rows have one class only"
        raise origin.make_error(
            "label", f"{problem}, {labels.classes[clean_classes.pop()]!r}. {hint}"
        )
    missing_classes = [
        name for index, name in enumerate(labels.classes) if index not in clean_classes
    ]
    return (
        [f"No clean row has the class {format_values(missing_classes)}. {hint}"]
        if missing_classes
        else []
    )
