"""A job's settings, with a record of which ones it uses."""

import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from w2s_torch.utils.errors import InputError

_INTERPOLATION = re.compile(r"\$\{([\w.]+)\}")


def iter_leaves(node: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of each leaf of nested mappings. A list is a leaf."""
    if isinstance(node, Mapping) and node:
        for name, child in node.items():
            yield from iter_leaves(child, f"{key}.{name}" if key else str(name))
    else:
        yield key, node


def _keys_overlap(key: str, other: str) -> bool:
    """Return whether two dotted keys are equal, or one contains the other."""
    return f"{key}.".startswith(f"{other}.") or f"{other}.".startswith(f"{key}.")


class Settings:
    """Plain nested settings that record each read, so that an ignored one is an error.

    A job calls `read` for what it uses, and `check_unused` before its long computation.

    Args:
        values: The resolved settings.
        given_keys: The dotted keys that the user set.
        unresolved: The settings before interpolation. Using `a: ${b}` also uses `b`.
        key_files: Further keys that the user set, with the config file of each.
    """

    def __init__(
        self,
        values: dict[str, Any],
        given_keys: Sequence[str] = (),
        unresolved: Mapping[str, Any] | None = None,
        key_files: Mapping[str, str] | None = None,
    ) -> None:
        self._key_files = {k: file for k, file in (key_files or {}).items() if k not in given_keys}
        self.values, self.given_keys = values, [*given_keys, *self._key_files]
        self._used: set[str] = set()
        self._reasons: dict[str, str] = {}
        self._dependencies = [
            (key, target)
            for key, value in iter_leaves(unresolved or {})
            for target in _INTERPOLATION.findall(str(value))
        ]

    def get_value(self, key: str) -> Any:
        """Return the value of a dotted key, or None if it is absent. This records no use."""
        node: Any = self.values
        for name in key.split("."):
            node = node.get(name) if isinstance(node, Mapping) else None
        return node

    def read(self, key: str, unused: Mapping[str, str] | None = None) -> Any:
        """Return the value of a dotted key, and record its use.

        Args:
            key: The key.
            unused: The keys below `key` that this reader does not use, with the reason for each.
        """
        reasons = {f"{key}.{name}": reason for name, reason in (unused or {}).items()}
        self._reasons |= reasons
        value = self.get_value(key)
        for leaf, _ in iter_leaves(value, key):
            if not any(f"{leaf}.".startswith(f"{excluded}.") for excluded in reasons):
                self._used.add(leaf)
        return value

    def add_dependency(self, key: str, target: str) -> None:
        """Count `target` as used for as long as `key` is."""
        self._dependencies.append((key, target))

    def mark_unused(self, key: str, reason: str) -> None:
        """Withdraw every use of `key`, for a `reason` that the error message states."""
        self._used = {leaf for leaf in self._used if not _keys_overlap(leaf, key)}
        self._reasons[key] = reason

    def check_unused(self, default_reason: str = "this command does not read it") -> None:
        """Raise `InputError` if the user set a key, to other than null, that nothing uses."""
        used = self._collect_used()
        for key in self.given_keys:
            if self.get_value(key) is None or any(_keys_overlap(key, leaf) for leaf in used):
                continue
            reasons = (text for other, text in self._reasons.items() if _keys_overlap(key, other))
            reason = next(reasons, default_reason)
            location = f" in {self._key_files[key]}" if key in self._key_files else ""
            raise InputError(f"{key} is set{location} but has no effect: {reason}. Remove it.")

    def describe(self) -> dict[str, Any]:
        """Return a copy of the settings in which each entirely unused mapping is None."""
        used = self._collect_used()

        def prune_node(node: Any, key: str) -> Any:
            if not isinstance(node, Mapping):
                return copy.deepcopy(node)
            if not any(_keys_overlap(key, leaf) for leaf in used):
                return None
            return {name: prune_node(child, f"{key}.{name}") for name, child in node.items()}

        return {key: prune_node(node, key) for key, node in self.values.items()}

    def _collect_used(self) -> set[str]:
        used, count = set(self._used), -1
        while count != len(used):
            count = len(used)
            for key, target in self._dependencies:
                if any(_keys_overlap(key, leaf) for leaf in used):
                    used.add(target)
        return used
