"""Input error messages that name the file, the array or column, and the row."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from w2s_torch.utils.errors import InputError


class MissingColumnError(InputError):
    """A file lacks a required array or column."""


@dataclass(frozen=True)
class ErrorContext:
    """The source of a set of arrays, used to parse them and to locate errors in them.

    Attributes:
        file: The file or directory; empty for arrays passed in Python.
        names: The file's name, column prefix or column list for each standard array name.
        is_untyped: Whether the file is CSV, TSV or a workbook, in which 1 and "1" are equal.
        key_prefix: The prefix of config keys in messages, such as `data.` in `data.n`.
        class_names: For `label` and `weak_label`, the name of each class index, if stored.
        probability_suffixes: The text after the prefix in the name of each `weak_probs` column.
    """

    file: str = ""
    names: Mapping[str, object] = field(default_factory=dict)
    is_untyped: bool = False
    key_prefix: str = "data."
    class_names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    probability_suffixes: tuple[str, ...] = ()

    def format_key(self, name: str) -> str:
        """Format a setting's name as the user types it.

        Args:
            name: The setting, such as `n`.

        Returns:
            The config key, such as `data.n`, for a file; `name` for arrays passed in Python.
        """
        return self.key_prefix + name if self.file else name

    def get_renamed_columns(self, *names: str) -> dict[str, object]:
        """Look up the arrays that have a nonstandard name in the file.

        Args:
            *names: Standard array names, such as `strong`.

        Returns:
            The file's name for each of `names` that the user remapped.
        """
        return {name: self.names[name] for name in names if self.names.get(name, name) != name}

    def make_error(self, name: str | None, message: str, row: int | None = None) -> InputError:
        """Build an error whose message starts with the file, the array and the row.

        Args:
            name: The standard name of the invalid array; None if the error concerns the whole
                input.
            message: What is invalid, and how to fix it.
            row: The zero-based index of the invalid row, if there is one.

        Returns:
            The exception, for the caller to raise.
        """
        parts = [
            self.file,
            f"'{self.names.get(name) or name}'" if name else "",
            "" if row is None else f"row {row} (counting from 0)",
        ]
        location = ", ".join(filter(None, parts))
        return InputError(f"{location}: {message}" if location else message)


def format_values(values: Iterable[object], max_count: int = 8) -> str:
    """Format the first values of an iterable for a message.

    Args:
        values: The values. Each `repr` is truncated to 40 characters.
        max_count: The maximum number of values to show.

    Returns:
        A comma-separated list, which ends in an ellipsis if values were omitted.
    """
    items = [repr(item)[:40] for item in values]
    return ", ".join(items[:max_count]) + (", …" if len(items) > max_count else "")
