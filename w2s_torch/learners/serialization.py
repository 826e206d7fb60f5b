"""Reading and writing learners: safetensors files with a JSON header, and checkpoints."""

import importlib
import json
import pickle
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from w2s_torch.models import Pretrained
from w2s_torch.models.architectures import Architecture
from w2s_torch.utils.devices import HOST
from w2s_torch.utils.errors import InputError, check_type
from w2s_torch.utils.files import to_jsonable, write_atomically
from w2s_torch.utils.registry import find_classes
from w2s_torch.utils.serializable import SerializableConfig

FORMAT = 1


def resolve_path(path: str | Path) -> Path:
    """Return `path` with `~` expanded; raise `InputError` if it is not a string or a path."""
    check_type("path", path, str | PathLike, "a string or a Path")
    return Path(path).expanduser()


def write_learner_file(
    path: str | Path, description: dict[str, Any], tensors: dict[str, Tensor]
) -> None:
    """Write `tensors` to `path` atomically, with `description` in the header."""
    packed = {name: part.detach().cpu().contiguous().clone() for name, part in tensors.items()}
    header = {"w2s_torch": json.dumps(to_jsonable({"format": FORMAT, **description}))}
    with write_atomically(resolve_path(path)) as temporary_path:
        temporary_path.write_bytes(save(packed, header))


def read_learner_file(path: str | Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the description and the tensors in `path`; raise `InputError` if it is unreadable."""
    resolved_path = resolve_path(path)
    try:
        with safe_open(resolved_path, "pt") as file:
            description = json.loads((file.metadata() or {})["w2s_torch"])
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Give the path of a saved learner.") from None
    except (OSError, SafetensorError, KeyError, ValueError) as error:
        raise InputError(f"{path} is damaged, or is not a saved learner ({error}).") from error
    if description["format"] > FORMAT:
        raise InputError(
            f"{path} has format {description['format']}. Upgrade w2s_torch to read it."
        )
    return description, tensors


def read_checkpoint_state(path: str | Path) -> dict[str, Any]:
    """Return the learner's state in a Lightning checkpoint; raise `InputError` if it has none."""
    path = resolve_path(path)
    try:
        return torch.load(path, map_location=HOST, weights_only=True)["state_dict"]["_extra_state"]
    except (OSError, EOFError, RuntimeError, LookupError, pickle.UnpicklingError) as error:
        raise InputError(
            f"{path} is missing or damaged, or is not a learner's checkpoint "
            f"({type(error).__name__})."
        ) from error


def restore_learner(base_class: type, state: Mapping[str, Any], module: object) -> Any:
    """Build a fitted learner.

    Args:
        base_class: `Learner`. The state may name only a subclass of it.
        state: The output of `Learner.get_extra_state`.
        module: The user's own network, a replacement for the stored architecture, or None.

    Returns:
        The learner.

    Raises:
        InputError: A class is not defined, or `module` is required and missing.
    """
    module_types = nn.Module | Architecture | Pretrained | None
    check_type("module", module, module_types, "an nn.Module, an Architecture or a Pretrained")
    for name in ("w2s_torch.solvers", "w2s_torch.learners"):  # define all that a file may name
        package = importlib.import_module(name)
        for export in package.__all__:
            getattr(package, export)
    head_class: Any = find_classes(state, "head", base_class)[0]
    stored = state["settings"]
    if isinstance(module, SerializableConfig) and "module" in stored:
        stored = {**stored, "module": None}
    settings = SerializableConfig.from_description(stored)
    if "module" in settings and settings["module"] is None:
        if module is None:
            raise InputError("This learner was fitted on your own network. Pass it as module=.")
        settings["module"] = module
    learner = head_class(**settings)
    learner.set_extra_state(state)
    return learner
