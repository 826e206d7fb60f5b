"""Determine the classes and their column order, and refuse ambiguous ones."""

import re
import unicodedata
from typing import Any

from numpy.typing import NDArray

from w2s_torch.data.error_context import ErrorContext, format_values
from w2s_torch.data.label_values import (
    FactorizedLabels,
    is_missing_marker,
    normalize_label,
    parse_cell,
)


def read_class_names(arrays: dict[str, NDArray], origin: ErrorContext) -> list[Any] | None:
    """Return the normalized values of the array `classes`, or None if there is none."""
    if "classes" not in arrays:
        return None
    declared_classes = [normalize_label(value) for value in arrays["classes"].ravel()]
    if origin.is_untyped and all(isinstance(parse_cell(value), int) for value in declared_classes):
        declared_classes = [parse_cell(value) for value in declared_classes]
    value_types = {type(value) for value in declared_classes}
    if value_types not in ({int}, {str}, {bool}) or len(set(declared_classes)) < len(
        declared_classes
    ):
        raise origin.make_error(
            "classes", f"{format_values(declared_classes)} must be distinct, and of one type."
        )
    if value_types == {int} and (names := origin.class_names.get("label")):
        return [
            normalize_label(names[index]) for index in declared_classes if 0 <= index < len(names)
        ]
    return declared_classes


def get_probability_classes(observed_labels: set[Any], origin: ErrorContext) -> list[Any] | None:
    """Return the class of each `weak_probs` column, if column names or metadata determine it."""
    suffixes = origin.probability_suffixes
    classes = list(origin.class_names.get("label", ()))
    if (
        len(suffixes) == 1
        and len(observed_labels) == 2
        and suffixes[0] in set(map(str, observed_labels)) - {"1"}
    ):
        # A single column is the last class's probability. Its suffix 1 may be an index.
        return sorted(observed_labels, key=lambda value: str(value) == suffixes[0])
    if classes or len(suffixes) < 2 or not _are_integer_strings(set(map(str, observed_labels))):
        return classes or None
    label_by_integer, label_type = (
        {int(value): value for value in observed_labels},
        type(next(iter(observed_labels))),
    )
    if len(label_by_integer) == len(observed_labels) and label_by_integer.keys() <= set(
        map(int, suffixes)
    ):
        return [label_by_integer.get(int(suffix), label_type(suffix)) for suffix in suffixes]
    return (
        sorted(observed_labels, key=int)
        if len(observed_labels) == len(suffixes) and label_type is str
        else None
    )


def infer_class_names(
    observed_labels: set[Any], column_count: int, origin: ErrorContext
) -> list[Any]:
    """Infer the class of each `weak_probs` column from the observed labels."""
    if len(observed_labels) == column_count:
        if _are_integer_strings(observed_labels) and sorted(observed_labels) != sorted(
            observed_labels, key=int
        ):
            raise origin.make_error(
                "weak_probs",
                f"the labels {format_values(sorted(observed_labels), 4)} sort differently as "
                "strings and as numbers, so the column order is ambiguous. "
                "Name the columns in 'classes'.",
            )
        return sorted(observed_labels)
    if observed_labels <= set(range(column_count)):
        return list(range(column_count))
    raise origin.make_error(
        "weak_probs",
        f"has {column_count} columns, and the labels are {format_values(sorted(observed_labels))}. "
        "Name the columns in 'classes'.",
    )


def check_label_types(
    columns: dict[str, FactorizedLabels], declared_classes: list[Any] | None, origin: ErrorContext
) -> None:
    """Raise an InputError if the labels and class names mix strings with numbers."""
    reference = ("classes", declared_classes[0]) if declared_classes else None
    for name, column in columns.items():
        for value in (value for value in column.unique_values if value is not None):
            reference = reference or (name, value)
            if isinstance(value, str) != isinstance(reference[1], str):
                problem = f"contains {value!r}, while '{reference[0]}' contains {reference[1]!r}."
                hint = "Use strings for all labels, or numbers for all labels."
                raise origin.make_error(name, f"{problem} {hint}", column.find_first_row(value))


def check_sentinels(
    columns: dict[str, FactorizedLabels],
    observed_labels: set[Any],
    declared_classes: list[Any] | None,
    origin: ErrorContext,
) -> None:
    """Raise an InputError if a label such as -1 or NA could be a class or a missing value."""
    if observed_labels in ({-1, 1}, {"-1", "1"}, {"-1", "+1"}, {"-", "+"}):
        return
    for name, column in columns.items():
        for value in sorted(
            column.observed_labels - set(declared_classes or origin.class_names.get(name, ()))
        ):
            if (is_missing_marker(value) or str(value) == "-1") and len(observed_labels) > 1:
                key = origin.format_key("unlabeled")
                other_labels = format_values(sorted(observed_labels - {value}), 3)
                # Hydra parses a bare null as unset, and a bare none means "no missing marker".
                overrides = {"null": "\"'null'\"" if origin.file else "'null'", "none": "None"}
                raise origin.make_error(
                    name,
                    f"{value!r} together with {other_labels} is ambiguous. Set "
                    f"{key}={overrides.get(str(value).lower(), value)} if it means no label, "
                    f"or {key}=none if it is a class.",
                    column.find_first_row(value),
                )


def check_classes(
    classes: list[Any],
    columns: dict[str, FactorizedLabels],
    declared_classes: list[Any] | None,
    row_count: int,
    origin: ErrorContext,
) -> None:
    """Raise an InputError for too few or too many classes, or an undeclared or misspelled one."""
    array_name = next(iter(columns), "label")
    if not classes:
        raise origin.make_error(
            array_name, "no row has a label. Label some, or give a teacher's outputs."
        )
    if len(classes) == 1:
        raise origin.make_error(
            array_name, f"has one class only, {classes[0]!r}. At least two are required."
        )
    if declared_classes is None and len(classes) > max(row_count // 2, 20):
        problem = f"has {len(classes):,} different values in {row_count:,} rows."
        raise origin.make_error(array_name, f"{problem} Use a categorical column as the label.")
    spellings: dict[str, Any] = {}
    for name, column in columns.items():
        for value in (value for value in column.unique_values if value is not None):
            if declared_classes is not None:
                if value not in declared_classes:
                    problem = (
                        f"{value!r} is not among the classes {format_values(declared_classes)}."
                    )
                    hint = "Fix the label, or add it to 'classes'."
                    raise origin.make_error(name, f"{problem} {hint}", column.find_first_row(value))
            elif isinstance(value, str) and len(value) > 1:  # a and A may be distinct classes
                normalized = unicodedata.normalize("NFKC", value).casefold().removesuffix(".")
                first_spelling = spellings.setdefault(" ".join(normalized.split()), value)
                if first_spelling != value:
                    problem = f"{value!r} and {first_spelling!r} look like one class."
                    hint = "Use one spelling, or list both in 'classes'."
                    raise origin.make_error(name, f"{problem} {hint}", column.find_first_row(value))


def _are_integer_strings(values: set[Any]) -> bool:
    return bool(values) and all(
        isinstance(value, str) and re.fullmatch(r"[+-]?\d+", value) for value in values
    )
