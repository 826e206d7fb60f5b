"""Read the labels of a choice task, and assign its questions to splits."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from w2s_torch.data.choice_layout import ChoiceLayout
from w2s_torch.data.choice_task import pad_choice_values
from w2s_torch.data.choices import Choices
from w2s_torch.data.error_context import ErrorContext
from w2s_torch.data.labeled_splits import (
    LabeledSplits,
    check_row_count,
    split_rows,
    validate_annotations,
)
from w2s_torch.data.labels import Labels, normalize_labels
from w2s_torch.data.splits import (
    CLEAN,
    POOL,
    SPLIT_NAMES,
    TEST,
    TRAIN,
    VALIDATION,
    SplitIndices,
    SplitSizes,
)
from w2s_torch.data.task_type import TaskType
from w2s_torch.data.teacher_outputs import merge_weak_labels, read_probabilities
from w2s_torch.data.text_rows import TextRow, get_text_parts

CHOICE_ANNOTATIONS = ("label", "weak_label", "weak_probs", "split", "id", "group")
"""The optional arrays that accompany `Choices`."""
_SPLIT_PRIORITY = (POOL, TRAIN, CLEAN, VALIDATION, TEST)
_MAX_QUESTION_FRACTION, _MIN_INSTRUCTION_ROWS = 0.1, 20


def split_choices(
    arrays: Mapping[str, Any],
    choices: Choices,
    sizes: SplitSizes,
    unlabeled: Any,
    origin: ErrorContext,
) -> LabeledSplits:
    """Parse the labels of a choice task, and assign the questions to splits.

    For texts, a row with two identical choices is excluded. Without a `group`, rows with the same
    prompt stay in one split; see `find_question_keys`.

    Args:
        arrays: Any of `CHOICE_ANNOTATIONS`, by name.
        choices: The choices of all input rows.
        sizes: The requested split sizes and the seed.
        unlabeled: The label value that marks an unlabeled row, or None.
        origin: The context for error messages.

    Returns:
        The labels, whose classes are the choice indices, the identifiers and the split indices.

    Raises:
        InputError: A row has one choice, a label is not the index of a choice of its row, or an
            annotation or a size is invalid.
    """
    for name in sorted(arrays.keys() - {"strong", "weak", *CHOICE_ANNOTATIONS}):
        raise origin.make_error(name, "does not apply to a choice task. Omit it.")
    if (is_single := choices.layout.counts < 2).any():
        row = int(is_single.int().argmax())
        raise origin.make_error(None, "has one choice. Add another, or drop the row.", row)
    annotations = validate_annotations(
        {name: values for name, values in arrays.items() if name != "weak_probs"},
        len(choices),
        origin,
    )
    labels = _read_labels(annotations, arrays.get("weak_probs"), choices.layout, unlabeled, origin)
    columns = {name: annotations[name] for name in annotations.keys() & {"split", "group"}}
    # `split_rows` checks the classes of [rows] labels. Of a matrix it reads only which are NaN.
    columns["label"] = np.where(labels.is_labeled[:, None], np.ones(2), np.nan)
    if labels.teacher_probabilities is not None:
        columns["weak_label"] = labels.teacher_probabilities[:, :2] * 0
    exclusions = {}
    if (texts := choices.get_texts()) is not None:
        exclusions["have two identical choices"] = np.array([len(set(t)) < len(t) for t in texts])
        if "group" not in columns:
            columns["group"] = find_question_keys(texts)
            if "split" in columns:
                exclusions["repeat a question of a split that has priority, such as test"] = (
                    _find_repeated_questions(columns["group"], columns["split"])
                )
    kept = np.flatnonzero(~np.any([np.zeros(len(choices), bool), *exclusions.values()], axis=0))
    if not len(kept):
        raise origin.make_error(None, "Every row has two identical choices. Check the columns.")
    splits = split_rows({k: v[kept] for k, v in columns.items()}, len(kept), sizes, None, origin)
    notes = tuple(_format_note(mask, reason) for reason, mask in exclusions.items() if mask.any())
    groups = None
    if splits.groups is not None:
        groups = np.zeros(len(choices), dtype=splits.groups.dtype)
        groups[kept] = splits.groups
    return replace(
        splits,
        labels=labels,
        groups=groups,
        indices=SplitIndices(*(kept[indices] for indices in splits.indices)),
        ids=annotations.get("id"),
        notes=notes + splits.notes,
    )


def exclude_rows(splits: LabeledSplits, is_excluded: NDArray, reason: str) -> LabeledSplits:
    """Remove rows from their splits, and add a note that counts them.

    Args:
        splits: The splits.
        is_excluded: A mask over `splits.indices.all_indices`.
        reason: What the rows have in common, as a predicate.

    Returns:
        The remaining rows.
    """
    if not is_excluded.any():
        return splits
    excluded = splits.indices.all_indices[is_excluded]
    indices = SplitIndices(*(np.setdiff1d(rows, excluded) for rows in splits.indices))
    return replace(
        splits, indices=indices, notes=(*splits.notes, _format_note(is_excluded, reason))
    )


def _format_note(is_excluded: NDArray, reason: str) -> str:
    return f"{is_excluded.sum():,} of the {len(is_excluded):,} rows {reason}, and are excluded."


def find_question_keys(texts: Sequence[Sequence[TextRow]]) -> NDArray:
    """Identify the rows that are made from one question.

    The key of a row is its prompt, ignoring case and spacing. If it has none, or if the prompt is
    an instruction that over 20 rows and over a tenth of the rows share, the key is its set of
    choices.

    Args:
        texts: The text rows of the choices of each of n rows.

    Returns:
        [n] integers that are equal for rows with the same key.
    """
    parts = [
        sorted(tuple(" ".join(p.casefold().split()) for p in get_text_parts(row)) for row in rows)
        for rows in texts
    ]
    prompts = ["".join(row_parts[0][:-1]) for row_parts in parts]
    row_counts = Counter(prompts)
    limit = max(_MAX_QUESTION_FRACTION * len(texts), _MIN_INSTRUCTION_ROWS)
    indices: dict[Any, int] = {}
    keys = (
        prompt if prompt and row_counts[prompt] <= limit else tuple(row_parts)
        for prompt, row_parts in zip(prompts, parts, strict=True)
    )
    return np.array([indices.setdefault(key, len(indices)) for key in keys])


def _find_repeated_questions(keys: NDArray, split_names: NDArray) -> NDArray:
    """Return the mask of the rows whose key also occurs in a split of higher priority."""
    splits = [SPLIT_NAMES.get(str(name).strip().lower(), TEST) for name in split_names]
    priorities = pd.Series(list(map(_SPLIT_PRIORITY.index, splits)))
    return (priorities < priorities.groupby(keys).transform("max")).to_numpy()


def _read_labels(
    annotations: dict[str, NDArray],
    weak_probs: Any,
    layout: ChoiceLayout,
    unlabeled: Any,
    origin: ErrorContext,
) -> Labels:
    normalized = normalize_labels(annotations, unlabeled, replace(origin, class_names={}))
    indices = {
        name: _parse_indices(normalized[name], name, layout, origin)
        for name in ("label", "weak_label")
        if name in normalized
    }
    probabilities = None
    if weak_probs is not None:
        check_row_count("weak_probs", len(weak_probs), len(layout), origin)
        matrix = pad_choice_values(weak_probs, layout, "weak_probs")
        abstains = indices["weak_label"] < 0 if "weak_label" in indices else None
        probabilities = read_probabilities(matrix, origin, TaskType.CHOICE, abstains=abstains)
    if "weak_label" in indices:
        probabilities = merge_weak_labels(
            indices["weak_label"], layout.width, probabilities, origin
        )
    values = indices.get("label", np.full(len(layout), -1))
    return Labels(tuple(range(layout.width)), values.clip(0), values >= 0, probabilities)


def _parse_indices(
    cells: NDArray, name: str, layout: ChoiceLayout, origin: ErrorContext
) -> NDArray:
    """Return each row's choice index, or −1 if it is unlabeled."""
    indices = np.full(len(layout), -1)
    for row, (cell, count) in enumerate(zip(cells.tolist(), layout.counts.tolist(), strict=True)):
        if cell is None:
            continue
        if type(cell) is int or (isinstance(cell, str) and cell.isdecimal()):
            indices[row] = min(max(int(cell), -1), count)
        elif isinstance(cell, str) and len(cell) == 1 and cell.isupper():
            indices[row] = ord(cell) - ord("A")
        if not 0 <= indices[row] < count:
            raise origin.make_error(
                name,
                f"{cell!r:.40} is not one of the row's {count} choices. Give an index from 0 to "
                f"{count - 1}, or a letter from A. If it means no label, set "
                f"{origin.format_key('unlabeled')} to it.",
                row,
            )
    return indices
