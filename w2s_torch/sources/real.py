"""The base class of non-synthetic sources, and validation of their paths and column names."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from w2s_torch.data.error_context import ErrorContext
from w2s_torch.data.splits import SplitSizes
from w2s_torch.sources.base import Source
from w2s_torch.utils.errors import InputError, check_choice

ANNOTATION_COLUMNS = (
    "label",
    "weak_label",
    "weak_votes",
    "weak_probs",
    "split",
    "classes",
    "id",
    "group",
)
"""The standard columns that may accompany the inputs of a classification task."""


@dataclass(frozen=True, kw_only=True)
class RealSource(Source):
    """A finite dataset that is divided into clean, pool and test splits.

    Attributes:
        n: The number of clean rows, or "half" for as many as the pool has; None is the default.
        m: The number of pool rows; None selects the default.
        n_test: The number of test rows; None selects the default.
        n_validation: The number of labeled rows to hold out as the validation split, or "all" for
            every row that the input marks so. None holds out no row.
    """

    n: int | str | None = None
    m: int | None = None
    n_test: int | None = None
    n_validation: int | str | None = None

    def __post_init__(self) -> None:
        self.sizes.validate(ErrorContext("data"))

    @property
    def sizes(self) -> SplitSizes:
        """The requested split sizes and the seed."""
        return SplitSizes(self.n, self.m, self.n_test, self.seed, self.n_validation)


def require_existing_path(key: str, path: Any, description: str) -> Path:
    """Validate a setting that must name an existing path.

    Args:
        key: The config key, such as `data.path`.
        path: The setting's value.
        description: What the path should contain, for error messages.

    Returns:
        The path, with `~` expanded.

    Raises:
        InputError: If `path` is None or does not exist.
    """
    if path is None:
        raise InputError(f"{key} is not set. Name {description}, as in {key}=PATH.")
    if not (expanded_path := Path(str(path)).expanduser()).exists():
        raise InputError(f"{key}={path} does not exist. Name {description}.")
    return expanded_path


def resolve_columns(columns: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    """Resolve `data.columns` to a column selector for each array.

    Args:
        columns: The user's overrides: a name, prefix or list of names, or None to omit an array.
        names: The standard array names that the source accepts.

    Returns:
        The selector of each array, by default its standard name. An array is omitted if its
        standard name is the selector of another array.

    Raises:
        InputError: If a key of `columns` is not in `names`.
    """
    for name in columns:
        check_choice("data.columns", name, names)
    selectors = {name: columns.get(name, name) for name in names}
    remapped = [
        selector for name, selector in selectors.items() if selector != name
    ]  # as in weak_label=label
    return {
        name: [str(item) for item in selector]
        if isinstance(selector, list | tuple)
        else str(selector)
        for name, selector in selectors.items()
        if selector is not None and not (selector == name and name in remapped)
    }
