"""The keyword arguments of Lightning's `Trainer`, built from the `trainer` node."""

import copy
import inspect
from pathlib import Path
from typing import Any

import hydra

from w2s_torch.cli.instantiation import has_target, instantiate_node, iter_target_nodes
from w2s_torch.cli.settings import Settings
from w2s_torch.utils.errors import InputError
lazy from w2s_torch.learners.trainer import open_trainer

GRADIENT_DESCENT_KEYS = (
    "max_epochs",
    "min_epochs",
    "max_steps",
    "min_steps",
    "max_time",
    "precision",
    "accumulate_grad_batches",
    "gradient_clip_val",
    "gradient_clip_algorithm",
    "log_every_n_steps",
)
"""The trainer settings that only a fit by gradient descent uses."""

_PROCESS_KEYS = ("devices", "num_nodes", "strategy")
_OUTPUT_KEYS = ("callbacks", "logger", "profiler", "enable_checkpointing", "default_root_dir")
_DIRECTORY_ARGUMENTS = ("dirpath", "save_dir", "root_dir", "log_dir", "dir")


def read_trainer(
    settings: Settings, output_directory: Path | None = None, *, is_distributable: bool = True
) -> dict[str, Any]:
    """Return the keyword arguments of a `Trainer`, with a new object for each `_target_`.

    Args:
        settings: The job's settings.
        output_directory: The base of the relative output paths of callbacks and loggers. None, for
            a job of several runs, refuses them.
        is_distributable: Whether the job can run in several processes.

    Raises:
        InputError: The trainer or one of its objects rejects a setting.
    """
    config = copy.deepcopy(settings.get_value("trainer"))
    unused = dict.fromkeys(
        GRADIENT_DESCENT_KEYS, "no learner of this run is trained by gradient descent"
    )
    output_keys = [key for key in _OUTPUT_KEYS if config.get(key)]
    if output_keys and output_directory is None:
        raise InputError(
            f"trainer.{output_keys[0]} is not supported in an experiment, whose runs would share "
            "it. Remove it, or launch the runs as a sweep."
        )
    if output_keys and output_directory is not None:
        _resolve_output_paths(config, output_directory)
    if isinstance(callbacks := config.get("callbacks"), dict):
        named_callbacks = [callbacks] if has_target(callbacks) else callbacks.values()
        config["callbacks"] = [callback for callback in named_callbacks if callback is not None]
    trainer = instantiate_node(config, "trainer")
    single_process = {key: value for key, value in trainer.items() if key not in _PROCESS_KEYS}
    with open_trainer(**single_process):
        pass
    if not is_distributable:
        unused |= {
            key: "this experiment runs in one process"
            for key in _PROCESS_KEYS
            if trainer.get(key) != 1
        }
    settings.read("trainer", unused)
    return trainer if is_distributable else single_process


def _resolve_output_paths(config: dict[str, Any], output_directory: Path) -> None:
    """Make the output directories in the trainer's `config` absolute, in place."""

    def resolve_path(path: Any) -> str:
        return str(path) if "://" in str(path) else str(output_directory / Path(path).expanduser())

    config["default_root_dir"] = resolve_path(config.get("default_root_dir") or ".")
    for node in iter_target_nodes(config):
        try:
            target = hydra.utils.get_object(node["_target_"])
        except (ImportError, ValueError) as error:
            raise InputError(
                f"in trainer: _target_={node['_target_']} cannot be imported. Check its spelling."
            ) from error
        if "save_dir" in inspect.signature(target).parameters:
            node["save_dir"] = node.get("save_dir") or "."
        node |= {key: resolve_path(str(node[key])) for key in _DIRECTORY_ARGUMENTS if node.get(key)}
