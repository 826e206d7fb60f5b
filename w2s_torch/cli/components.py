"""The learners, method and data source of a job, built from its `Settings`.

Each `read_*` function also records which settings the component uses.
"""

import functools
from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

from w2s_torch.cli.instantiation import has_target, instantiate_node
from w2s_torch.cli.ladder import select_model_value
from w2s_torch.cli.settings import Settings
from w2s_torch.cli.trainer_settings import GRADIENT_DESCENT_KEYS
from w2s_torch.sources.raw import RawSource
from w2s_torch.utils.distributed import ProcessGroup
from w2s_torch.utils.errors import InputError
from w2s_torch.utils.serializable import InputRequirements
lazy from w2s_torch import solvers
lazy from w2s_torch.data.module import W2SData
lazy from w2s_torch.learners.trainer import select_device
lazy from w2s_torch.utils import devices

_BINARY_SUFFIXES = (".npz", ".npy", ".pt", ".safetensors", ".parquet", ".arrow", ".xlsx")
_PRETRAINED_VIEW_KEYS = ("name", "max_length", "size", "pooling", "revision", "weights")


def resolve_learner_config(settings: Settings, key: str) -> Any:
    """Return the config of a learner, with the model of a `Pretrained` module filled in.

    The model is that of `data.weak` for the key `weak`, and of `data.strong` for any other key.
    A learning rate that is given by model name is replaced by that model's.

    Raises:
        InputError: That view is not a pretrained model, or has a setting that finetuning ignores.
    """
    config, module = settings.get_value(key), settings.get_value(f"{key}.module")
    if not (has_target(module) and module["_target_"].endswith(".Pretrained")):
        return config
    role = "weak" if key == "weak" else "strong"
    for name in _PRETRAINED_VIEW_KEYS:
        if name in module:
            raise InputError(f"{key}.module.{name} is not a setting. Set data.{role}.{name}.")
    source = build_source(settings)
    if not isinstance(source, RawSource):
        raise InputError(
            f"{key} finetunes a pretrained model, which needs texts or images. "
            "Choose data of that kind, such as data=text or data=image_folder."
        )
    view = source.resolve_view(role, InputRequirements(raw_inputs=True))
    if not view.is_pretrained:
        raise InputError(
            f"{key} finetunes a pretrained model, but data.{role}.name={view.name} is not one. "
            f"Set data.{role}.name to a model's name or directory."
        )
    model_settings = {name: getattr(view, name) for name in _PRETRAINED_VIEW_KEYS}
    config = config | {"module": module | model_settings}
    if solver := config.get("solver"):
        config["solver"] = solver | {
            name: select_model_value(f"{key}.solver.{name}", solver[name], view.name)
            for name in solver.keys() & {"lr", "head_lr"}
        }
    return config


def build_learner(settings: Settings, key: str) -> Any:
    """Build the learner at `key`, without recording a use."""
    return instantiate_node(resolve_learner_config(settings, key), key)


def read_learner(settings: Settings, key: str, unused: Mapping[str, str] | None = None) -> Any:
    """Build the learner at `key`. `unused` is as in `Settings.read`."""
    learner = build_learner(settings, key)
    reasons = _find_unused_solver_settings(learner)
    if uses_gradient_descent(learner):
        _add_gradient_descent_dependencies(settings, key)
        if settings.get_value("trainer.max_epochs") is not None:
            reasons["solver.epochs"] = "trainer.max_epochs replaces it"
        if settings.get_value("trainer.gradient_clip_val") is not None:
            reasons["solver.gradient_clip_norm"] = "trainer.gradient_clip_val replaces it"
    settings.read(key, {**reasons, **(unused or {})})
    return learner


def uses_gradient_descent(learner: Any) -> bool:
    """Return whether the solver of `learner` is `GradientDescent`."""
    return isinstance(getattr(learner, "solver", None), solvers.GradientDescent)


def _add_gradient_descent_dependencies(settings: Settings, key: str) -> None:
    for name in GRADIENT_DESCENT_KEYS:
        settings.add_dependency(key, f"trainer.{name}")


def _find_unused_solver_settings(learner: Any) -> dict[str, str]:
    """Return the solver settings that its other settings disable, with the reason for each."""
    reasons = {}
    match getattr(learner, "solver", None):
        case solvers.Logistic(C=Real()):
            reasons["solver.folds"] = "a single value of C needs no cross-validation"
        case solvers.GradientDescent() as solver:
            if not solver.holdout:
                reasons["solver.patience"] = "early stopping requires solver.holdout above 0"
            if not learner.has_bias:
                reasons["solver.centre"] = "features are centered only for a learner with a bias"
    return reasons


def read_method(settings: Settings) -> Any:
    """Build the method, or return None if none is set."""
    method = instantiate_node(settings.read("method"), "method")
    if any(map(uses_gradient_descent, getattr(method, "links", None) or ())):
        _add_gradient_descent_dependencies(settings, "method")
    return method


@functools.lru_cache(maxsize=1)  # a job requests its source up to ten times
def build_source(settings: Settings) -> Any:
    """Build the data source, without recording a use."""
    return instantiate_node(settings.get_value("data"), "data")


def read_source(settings: Settings) -> Any:
    """Build the data source. Its pretrained encoders default to the trainer's device."""
    source, data = build_source(settings), settings.get_value("data")
    table_path = data.get("table", data.get("path"))
    settings.read("data", {} if data.get("dataset") else find_unused_reader_settings(table_path))
    if isinstance(source, RawSource) and source.device is None:
        return replace(source, device=_select_device(settings.get_value("trainer") or {}))
    return source


def load_data(source: Any, weak: Any, strong: Any, group: ProcessGroup) -> W2SData:
    """Load the inputs that the learners `weak` and `strong` require, encoding across `group`."""
    if isinstance(source, RawSource):
        source = replace(source, group=group)
    return source.load(weak.needs, strong.needs)


def find_unused_reader_settings(path: Any) -> dict[str, str]:
    """Return the settings of the table reader that do not apply to the file at `path`."""
    if path is None:
        return dict.fromkeys(("columns", "encoding"), "the data has no table")
    if Path(str(path)).suffix.lower() in _BINARY_SUFFIXES:
        return {"encoding": "the input is not a text file"}
    return {}


def _select_device(trainer: Mapping[str, Any]) -> str | None:
    """Return the device that `trainer` selects, or None for the process's default device."""
    if trainer.get("accelerator") == "cpu":
        return devices.HOST.type
    match trainer.get("devices"):
        case [int()] if devices.get_default_device().type != "cpu":
            return str(select_device(trainer))
    return None


def select_teacher(settings: Settings, data: W2SData, weak: Any) -> Any:
    """Return the learner `weak`, or None if `data` has its teacher's outputs.

    Raises:
        InputError: `data` has them, and the user configured a teacher.
    """
    if data.clean.weak is not None:
        return weak
    for key in ("weak", "data.weak"):
        settings.mark_unused(key, "the data has the teacher's outputs, so no teacher is fitted")
    settings.check_unused("no learner of this run reads it")
    return None
