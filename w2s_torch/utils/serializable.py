"""Settings objects that are serialized to JSON and restored without importing code."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from w2s_torch.utils.errors import InputError
from w2s_torch.utils.registry import MODULE_KEY, Registered, describe_class, find_classes

ABSENT_VALUE = "absent_value"
"""The key of a field's metadata that gives its value in files written before the field existed."""


@dataclass(frozen=True)
class SerializableConfig(Registered):
    """Base of the frozen dataclasses that are saved with a result: solvers, losses, networks.

    A file can name only a subclass that is already defined, so loading one runs no foreign code.
    """

    def describe(self) -> dict[str, Any]:
        """Return the stored class name, under `type`, and all fields as JSON values."""
        values = {entry.name: _serialize_value(getattr(self, entry.name)) for entry in fields(self)}
        return {**describe_class(type(self), "type"), **values}

    @staticmethod
    def from_description(value: Any) -> Any:
        """Deserialize every output of `describe` that is nested in `value`.

        Args:
            value: Parsed JSON.

        Returns:
            `value`, with each dict that has a `type` key replaced by an instance of that class.

        Raises:
            InputError: A class is not defined, or its fields do not match the stored ones.
        """
        if isinstance(value, list):
            return [SerializableConfig.from_description(entry) for entry in value]
        if not isinstance(value, dict):
            return value
        values = {key: SerializableConfig.from_description(entry) for key, entry in value.items()}
        if "type" not in value:
            return values
        values = {key: entry for key, entry in values.items() if key not in ("type", MODULE_KEY)}
        candidates = find_classes(value, "type", SerializableConfig)
        config_class = next(
            (candidate for candidate in candidates if _has_fields(candidate, values)), candidates[0]
        )
        try:
            return config_class(**_get_absent_values(config_class) | values)
        except TypeError as error:
            raise InputError(
                f"The stored settings of {value['type']!r} do not match its definition ({error}). "
                "Import the class that the file was saved with, or upgrade w2s_torch."
            ) from error


def _get_absent_values(config_class: type[SerializableConfig]) -> dict[str, Any]:
    added_fields = (entry for entry in fields(config_class) if ABSENT_VALUE in entry.metadata)
    return {entry.name: entry.metadata[ABSENT_VALUE] for entry in added_fields}


def _has_fields(config_class: type[SerializableConfig], values: Mapping[str, Any]) -> bool:
    """Compare field names, which distinguish same-named classes in files without a module."""
    names = {entry.name for entry in fields(config_class)}
    return names == values.keys() | _get_absent_values(config_class).keys()


def _serialize_value(value: Any) -> Any:
    if isinstance(value, SerializableConfig):
        return value.describe()
    if isinstance(value, list | tuple):
        return [_serialize_value(entry) for entry in value]
    return value.tolist() if hasattr(value, "tolist") else value


@dataclass(frozen=True)
class InputRequirements:
    """The requirements that a learner declares to a data source.

    Attributes:
        rotation_invariant: The fit depends on the rows only through their inner products.
        linear: The scores are an affine function of the features.
        view: Overrides of the source's default encoder settings.
        raw_inputs: The learner takes the texts or images themselves, in place of features.
    """

    rotation_invariant: bool = True
    linear: bool = True
    view: Mapping[str, Any] = field(default_factory=dict)
    raw_inputs: bool = False
