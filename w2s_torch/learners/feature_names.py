"""Matching the columns of a DataFrame to those that a learner was fitted on."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import pandas as pd

from w2s_torch.utils.errors import InputError

_MAX_LISTED_NAMES = 5


def get_feature_names(x: Any) -> list[str] | None:
    """Return the column names of a pandas, Polars or Arrow table; None for other inputs."""
    names = x.column_names if hasattr(type(x), "column_names") else getattr(x, "columns", None)
    return None if names is None else [str(name) for name in names]


def select_features(x: Any, expected: Sequence[str] | None) -> Any:
    """Return the columns `expected` of the table `x`, in that order.

    `x` is returned unchanged, and so matched by position, if either side has no names. Column
    numbers 0, 1, … in order count as no names, unless the other side has those names too.

    Raises:
        InputError: An expected column is missing from `x`, or its name is not unique.
    """
    names = get_feature_names(x)
    if names is None or not expected or names == list(expected):
        return x
    counts = Counter(names)
    if counts.keys().isdisjoint(expected) and (_is_numbered(names) or _is_numbered(expected)):
        return x
    if missing := [name for name in expected if name not in counts]:
        raise InputError(
            f"x lacks {len(missing)} of the {len(expected)} columns that the learner was fitted "
            f"on, such as {missing[:_MAX_LISTED_NAMES]}. Add or rename them, or pass an array to "
            "match columns by position."
        )
    if repeated := [name for name, count in Counter(expected).items() if count * counts[name] > 1]:
        raise InputError(
            f"The column names {repeated[:_MAX_LISTED_NAMES]} are not unique, so x cannot be "
            "matched by name. Pass the columns in the order of the fit."
        )
    if not isinstance(x, pd.DataFrame):
        return x.select(list(expected))
    indices = {name: index for index, name in enumerate(names)}
    return x.iloc[:, [indices[name] for name in expected]]


def _is_numbered(names: Sequence[str]) -> bool:
    return all(name == str(index) for index, name in enumerate(names))
