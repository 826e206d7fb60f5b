"""The registry of the classes that a stored file can name: configs and learners."""

from collections.abc import Mapping
from typing import Any

from w2s_torch.utils.errors import InputError

MODULE_KEY = "defined_in"
"""The key of a description that holds the module of a user's class. Built-in classes have none."""

_classes: list[type] = []


class Registered:
    """Base of the classes that a file can name. Defining a subclass registers it.

    A built-in class declares its name in files with the line `stored_name = "Name"`, so renaming
    the class changes no file. Subclasses do not inherit that name. A user's class is stored under
    its `__name__` and its module, and so never replaces a built-in class of the same name.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _classes.append(cls)


def get_stored_name(registered_class: type) -> str:
    """Return the name of `registered_class` in stored files."""
    return vars(registered_class).get("stored_name", registered_class.__name__)


def describe_class(registered_class: type, name_key: str) -> dict[str, str]:
    """Build the entries that identify a class in a stored file.

    Args:
        registered_class: A subclass of `Registered`.
        name_key: The key of the class name.

    Returns:
        The stored name under `name_key` and, for a user's class, its module under `MODULE_KEY`.
    """
    entries = {name_key: get_stored_name(registered_class)}
    if not _is_builtin(registered_class):
        entries[MODULE_KEY] = registered_class.__module__
    return entries


def find_classes[T](description: Mapping[str, Any], name_key: str, base: type[T]) -> list[type[T]]:
    """Return the defined subclasses of `base` that `description` may name, the best match first.

    Nothing is imported. A description without a module names a built-in class, or else a user's
    class: earlier files record no module. One with a module names a user's class in that module,
    where a script's `__main__` matches any module. Later definitions come before earlier ones.

    Args:
        description: A mapping with the entries of `describe_class`.
        name_key: The key of the class name.
        base: The required base class, such as `SerializableConfig` or `Learner`.

    Returns:
        A non-empty list of classes.

    Raises:
        InputError: No such class is defined.
    """
    name, module = description[name_key], description.get(MODULE_KEY)
    matches = [
        candidate
        for candidate in reversed(_classes)
        if get_stored_name(candidate) == name and base in candidate.__mro__
    ]
    if module is None:
        matches.sort(key=lambda candidate: not _is_builtin(candidate))
    else:
        matches = [candidate for candidate in matches if not _is_builtin(candidate)]
        matches = [candidate for candidate in matches if candidate.__module__ == module] or [
            candidate for candidate in matches if "__main__" in (module, candidate.__module__)
        ]
    if not matches:
        qualified_name = name if module is None else f"{module}.{name}"
        raise InputError(
            f"The file names {qualified_name!r}, which is not defined. "
            "If that class is yours, import its module before loading."
        )
    return matches


def _is_builtin(registered_class: type) -> bool:
    return registered_class.__module__.partition(".")[0] == "w2s_torch"
