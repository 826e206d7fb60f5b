"""Validation of trainer settings, and the quiet Lightning trainer that learners create."""

import signal
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from threading import current_thread, main_thread
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.fabric.loggers import Logger
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import (
    Checkpoint,
    EarlyStopping,
    LearningRateMonitor,
    ProgressBar,
    Timer,
)

from w2s_torch.utils.distributed import SINGLE_PROCESS, ProcessGroup
from w2s_torch.utils.errors import InputError, check_count, check_type
from w2s_torch.utils.lightning_setup import cache_entry_points, silence_lightning

_DEFAULTS: dict[str, Any] = {
    "accelerator": "auto",
    "devices": 1,
    "logger": False,
    "enable_model_summary": False,
    "inference_mode": False,  # it would drop the tangents of forward-mode differentiation
    "num_sanity_val_steps": 0,
}
_GRADIENT_SETTINGS = (
    "max_epochs",
    "max_steps",
    "max_time",
    "min_epochs",
    "min_steps",
    "accumulate_grad_batches",
    "gradient_clip_val",
    "gradient_clip_algorithm",
    "log_every_n_steps",
)
_VALIDATION_HINT = "the fit has no validation or test loader. Set GradientDescent's holdout"
_BATCHES_HINT = "the solver forms the batches. Pass fewer rows, or set max_steps"
_UNUSED_SETTINGS = {
    "fast_dev_run": _BATCHES_HINT,
    "overfit_batches": _BATCHES_HINT,
    "limit_train_batches": _BATCHES_HINT,
    "limit_predict_batches": "every row is scored. Omit it",
    "limit_val_batches": _VALIDATION_HINT,
    "limit_test_batches": _VALIDATION_HINT,
    "val_check_interval": _VALIDATION_HINT,
    "check_val_every_n_epoch": _VALIDATION_HINT,
    "num_sanity_val_steps": _VALIDATION_HINT,
    "reload_dataloaders_every_n_epochs": "the solver reads the rows itself. Omit it",
    "use_distributed_sampler": "the solver shards the rows itself. Omit it",
    "sync_batchnorm": "batch normalization keeps its statistics. Omit it",
    "inference_mode": "the head sets the autograd mode itself. Omit it",
    "model_registry": "no checkpoint is uploaded. Call save on the fitted learner",
}
_COLLECTIVE_CALLBACKS = (Checkpoint, EarlyStopping, Timer)


def to_list(value: Any) -> list[Any]:
    """Return a trainer setting that is None, one object or a sequence of them, as a list."""
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _needs_gradient_steps(callback: Any) -> bool:
    return isinstance(callback, EarlyStopping | LearningRateMonitor | Timer) or (
        isinstance(callback, Checkpoint) and getattr(callback, "monitor", None) is not None
    )


def drop_gradient_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings` without the entries and callbacks that only gradient descent uses."""
    remaining = {name: value for name, value in settings.items() if name not in _GRADIENT_SETTINGS}
    if callbacks := to_list(settings.get("callbacks")):
        remaining["callbacks"] = [item for item in callbacks if not _needs_gradient_steps(item)]
    return remaining


def select_scoring_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries and callbacks of `settings` that apply to a scoring pass."""
    remaining = drop_gradient_settings(settings) | {"logger": False, "enable_checkpointing": False}
    remaining.pop("ckpt_path", None)
    callbacks = to_list(remaining.get("callbacks"))
    return remaining | {"callbacks": [c for c in callbacks if not isinstance(c, Checkpoint)]}


def check_trainer_settings(settings: Mapping[str, Any], uses_gradients: bool = True) -> None:
    """Refuse trainer settings that have the wrong type or that no fit would use.

    Args:
        settings: Keyword arguments of Lightning's `Trainer`.
        uses_gradients: At least one fit uses `GradientDescent`.

    Raises:
        InputError: A setting is invalid or would have no effect.
    """
    given = {name: value for name, value in settings.items() if value is not None}
    for name, hint in _UNUSED_SETTINGS.items():
        if name in given:
            raise InputError(f"trainer.{name}={given[name]} would have no effect: {hint}.")
    for name in ("max_epochs", "accumulate_grad_batches", "log_every_n_steps"):
        check_count(f"trainer.{name}", given.get(name, 1))
    if given.get("max_steps", -1) != -1:
        check_count("trainer.max_steps", given["max_steps"])
    callbacks = to_list(given.get("callbacks"))
    for callback in callbacks:
        check_type("trainer.callbacks", callback, Callback, "Lightning callbacks")
    if not isinstance(given.get("logger"), bool):
        for logger in to_list(given.get("logger")):
            check_type("trainer.logger", logger, Logger, "a Lightning logger or a boolean")
    unused = [f"trainer.{name}={given[name]}" for name in _GRADIENT_SETTINGS if name in given]
    unused += [type(callback).__name__ for callback in callbacks if _needs_gradient_steps(callback)]
    if unused and not uses_gradients:
        raise InputError(
            f"{unused[0]} would have no effect: no solver takes gradient steps. "
            "Omit it, or use GradientDescent."
        )
    if "gradient_clip_algorithm" in given and "gradient_clip_val" not in given:
        raise InputError(
            "trainer.gradient_clip_algorithm would have no effect without gradient_clip_val. "
            "Set both."
        )


def select_device(
    settings: Mapping[str, Any], group: ProcessGroup = SINGLE_PROCESS
) -> torch.device:
    """Return the device on which `open_trainer` runs this process's fits.

    Args:
        settings: Keyword arguments of Lightning's `Trainer`; `accelerator` and `devices` are read.
        group: The processes of the job. Its assigned device, if any, takes precedence.

    Raises:
        InputError: The device is not available, or `settings` asks for more than one.
    """
    placement = {name: settings[name] for name in ("accelerator", "devices") if name in settings}
    with open_trainer(group=group, **placement) as trainer:
        return trainer.strategy.root_device


@contextmanager
def open_trainer(
    *, group: ProcessGroup = SINGLE_PROCESS, use_ddp: bool = False, **settings: Any
) -> Iterator[Trainer]:
    """Create a trainer on this process's device, and silence Lightning inside a `with` block.

    Args:
        group: The processes of the job. Cluster variables are ignored.
        use_ddp: Train with DDP across `group`. Every process then gets the callbacks of rank 0
            that use collective operations.
        **settings: Keyword arguments of Lightning's `Trainer`.

    Yields:
        The trainer.

    Raises:
        InputError: A setting is invalid, has no effect or asks for more processes.
    """
    check_trainer_settings(settings)
    callbacks = to_list(settings.get("callbacks"))
    if use_ddp:
        shared = group.broadcast([c for c in callbacks if isinstance(c, _COLLECTIVE_CALLBACKS)])
        if group.rank:
            callbacks = [c for c in callbacks if not isinstance(c, _COLLECTIVE_CALLBACKS)] + shared
    group_settings = group.get_trainer_settings(ddp=use_ddp)
    settings = {
        **_DEFAULTS,
        "enable_checkpointing": any(isinstance(c, Checkpoint) for c in callbacks),
        "enable_progress_bar": any(isinstance(c, ProgressBar) for c in callbacks),
        **{name: value for name, value in settings.items() if value is not None},
        **group_settings,
        "callbacks": callbacks,
        "plugins": [*to_list(settings.get("plugins")), *group_settings["plugins"]],
    }
    settings.pop("ckpt_path", None)  # an argument of `Trainer.fit`
    with silence_lightning():
        try:
            with cache_entry_points():
                trainer = Trainer(**settings)
        except (TypeError, ValueError, MisconfigurationException) as error:
            raise InputError(f"A trainer setting is wrong: {error}") from error
        if trainer.num_devices * trainer.num_nodes > (group.world_size if use_ddp else 1):
            raise InputError(
                "fit runs on one device. Pass devices= to weak_to_strong, or to your own Trainer."
            )
        with _propagate_signals(trainer):
            yield trainer


@contextmanager
def _propagate_signals(trainer: Trainer) -> Iterator[None]:
    """Let SIGINT and SIGTERM end a fit immediately, with a failure status.

    Lightning defers SIGTERM to the end of a step, which may be the whole fit, and then exits with
    status 0. It also ignores SIGINT after the first one.
    """
    sigint_handler = signal.getsignal(signal.SIGINT)
    with ExitStack() as restore:
        if current_thread() is main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, _exit_terminated)
            restore.callback(signal.signal, signal.SIGTERM, signal.SIG_DFL)
        try:
            yield
        except SystemExit as stop:
            if isinstance(stop.__context__, KeyboardInterrupt):
                signal.signal(signal.SIGINT, sigint_handler)
                raise KeyboardInterrupt from None
            if not trainer.received_sigterm:
                raise
    if trainer.received_sigterm:
        _exit_terminated()


def _exit_terminated(*_: object) -> None:
    sys.exit(128 + signal.SIGTERM)
