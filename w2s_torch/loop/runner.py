"""The runner of every fit and scoring pass of one job, which also keeps their records."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any, Protocol

import torch
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint
from lightning.pytorch.plugins import CheckpointIO
from torch import Tensor

from w2s_torch.data.rows import Rows
from w2s_torch.data.targets import Targets
from w2s_torch.data.task import Task
from w2s_torch.learners import Learner
from w2s_torch.learners.trainer import (
    check_trainer_settings,
    drop_gradient_settings,
    select_device,
    to_list,
)
from w2s_torch.loop.fit_callbacks import (
    CACHE_PATH,
    CacheCheckpointIO,
    Curve,
    CurveRecorder,
    FitCacheEntry,
    Monitor,
    describe_setting,
    isolate_callback,
)
from w2s_torch.reporting.loggers import Logger
from w2s_torch.utils import devices
from w2s_torch.utils.distributed import SINGLE_PROCESS, ProcessGroup
from w2s_torch.utils.errors import InputError
from w2s_torch.utils.serializable import SerializableConfig

_OUTPUT_SETTINGS = ("logger", "default_root_dir")  # they do not affect a fit


class FitStore(Protocol):
    """A cache of fits and of their checkpoints."""

    @property
    def reused(self) -> list[str]:
        """The names of the fits that were found finished."""

    @property
    def resumed(self) -> list[str]:
        """The names of the fits that continued from a checkpoint."""

    def open_entry(
        self, name: str, learner: Learner, *problem: Any, is_shareable: bool = True
    ) -> AbstractContextManager[FitCacheEntry]:
        """Lock and return the entry of `learner` on `problem`."""


class FitRunner:
    """Fits copies of learners, and scores rows, with one set of trainer settings.

    Each fit gets the settings that it uses, its own copies of stateful callbacks, and its own
    checkpoint directory.

    Args:
        task: The classes.
        trainer_settings: Keyword arguments of Lightning's `Trainer`. With `ckpt_path="last"`,
            each fit resumes from the last checkpoint in its directory.
        group: The processes that share each fit. Each of them must make the same calls.
        fit_cache: Supplies finished fits and checkpoints. Only rank 0 uses it.
        tracker: Receives each curve as it grows. Only rank 0 uses it.

    Attributes:
        monitors: The monitor of each fit that is not given one, by name.
        curves: The curve of each fit by gradient descent, by name. Fits of one name are joined.
        timings: Seconds, by the name of the fit or the phase.
    """

    def __init__(
        self,
        task: Task,
        trainer_settings: dict[str, Any],
        *,
        group: ProcessGroup = SINGLE_PROCESS,
        fit_cache: FitStore | None = None,
        tracker: Logger | None = None,
    ) -> None:
        self.task, self.trainer_settings = task, {"accelerator": "auto", **trainer_settings}
        self.group = group
        self.fit_cache, self.tracker = (None, None) if group.rank else (fit_cache, tracker)
        self.monitors: Mapping[str, Monitor] = {}
        self.curves: dict[str, Curve] = defaultdict(list)
        self.timings: dict[str, float] = defaultdict(float)
        self._fit_counts: Counter[str] = Counter()

    @cached_property
    def device(self) -> torch.device:
        """The device of this process's fits and scoring passes, from the trainer settings."""
        return select_device(self.trainer_settings, self.group)

    @property
    def data_device(self) -> torch.device:
        """The device of features, scores and targets: `device`, or the CPU if it has no float64."""
        return devices.get_float64_device(self.device)

    def check_settings(self, learners: Iterable[Learner]) -> None:
        """Raise `InputError` if a trainer setting is invalid or none of `learners` uses it."""
        uses_gradients = any(learner.is_gradient_trained for learner in learners)
        check_trainer_settings(self.trainer_settings, uses_gradients)

    def fit(
        self,
        name: str,
        learner: Learner,
        rows: Rows,
        targets: Targets,
        monitor: Monitor | None = None,
    ) -> Learner:
        """Fit a copy of `learner`, or read or resume that fit if it is in the cache.

        Args:
            name: Labels the fit's curve, time, logged metrics and checkpoint directory.
            learner: The unfitted learner. It is not modified.
            rows: The n inputs.
            targets: Their [n, k] targets.
            monitor: Adds its values to the curve of a fit by gradient descent.

        Returns:
            The fitted copy.

        Raises:
            InputError: The data or a trainer setting is invalid.
        """
        cache, fitted = self.fit_cache if learner.is_storable else None, learner.clone()
        monitor = (monitor or self.monitors.get(name)) if learner.is_gradient_trained else None
        settings = self._select_settings(name, learner)
        described = {
            k: describe_setting(v) for k, v in settings.items() if k not in _OUTPUT_SETTINGS
        }
        problem = (rows, vars(targets), self.task.describe(), described, monitor and monitor.every)
        entry_context: AbstractContextManager[FitCacheEntry | None] = (
            cache.open_entry(name, learner, *problem, is_shareable=monitor is None)
            if cache
            else nullcontext()
        )
        with self.measure_time(name), entry_context as entry:
            saved = self.group.broadcast(None if entry is None else entry.read() or {})
            if cache and saved:
                (cache.reused if "fit" in saved else cache.resumed).append(name)
            if saved and "fit" in saved:
                state, curve = saved["fit"], saved["curve"]
                fitted.solver = SerializableConfig.from_description(state["settings"]["solver"])
                fitted.set_extra_state(state)
            else:
                publish = partial(self._publish_curve, name) if self.tracker else None
                recorder = CurveRecorder(name, self.group, monitor, publish)
                if learner.is_gradient_trained:
                    settings["callbacks"] = [*settings["callbacks"], recorder]
                    if saved is not None:
                        settings = _attach_cache_entry(settings, recorder, entry, saved)
                fitted.fit_targets(
                    rows, targets, self.task, group=self.group, log_prefix=f"{name}/", **settings
                )
                curve = recorder.finish(fitted)
                if entry and entry.stores_result:
                    entry.write({"fit": fitted.get_extra_state(), "curve": curve})
        if curve:
            self._publish_curve(name, curve)
            self.curves[name] += curve
        _release_network(fitted)
        return fitted

    def _select_settings(self, name: str, learner: Learner) -> dict[str, Any]:
        """Return the trainer settings that `learner` uses, with this fit's own callbacks."""
        settings, self._fit_counts[name] = dict(self.trainer_settings), self._fit_counts[name] + 1
        if settings.get("ckpt_path") not in (None, "last"):
            raise InputError(
                f"ckpt_path={settings['ckpt_path']} names one checkpoint, and a run has several "
                "fits. Pass ckpt_path='last' with ModelCheckpoint(save_last=True)."
            )
        callbacks = to_list(settings.get("callbacks"))
        if settings.get("enable_checkpointing") and not any(
            isinstance(callback, Checkpoint) for callback in callbacks
        ):
            callbacks.append(ModelCheckpoint())
        if self._fit_counts[name] > 1:
            name = f"{name}_{self._fit_counts[name]}"
        root_directory = settings.get("default_root_dir") or "."
        settings["callbacks"] = [isolate_callback(c, name, root_directory) for c in callbacks]
        if learner.is_gradient_trained:
            return settings
        return drop_gradient_settings(settings) | {"enable_checkpointing": None}

    def _publish_curve(self, name: str, curve: Curve) -> None:
        if self.tracker:
            self.tracker.log_curve(name, self.curves.get(name, []) + curve)

    def compute_scores(self, learner: Learner, rows: Rows) -> Tensor:
        """Return the fitted `learner`'s [n, outputs] scores of `rows`, on `data_device`."""
        with self.measure_time("scoring"):
            scores = learner.compute_scores(
                rows, group=self.group, output_device=self.data_device, **self.trainer_settings
            )
        _release_network(learner)
        return scores

    @contextmanager
    def measure_time(self, name: str) -> Iterator[None]:
        """Add the seconds of a `with` block to `timings[name]`."""
        start = time.perf_counter()
        yield
        self.timings[name] += time.perf_counter() - start


def _attach_cache_entry(
    settings: dict[str, Any],
    recorder: CurveRecorder,
    entry: FitCacheEntry | None,
    saved: Mapping[str, Any],
) -> dict[str, Any]:
    """Return `settings` for a fit that resumes from `saved` and checkpoints to `entry`."""
    plugins = to_list(settings.get("plugins"))
    if any(isinstance(plugin, CheckpointIO) for plugin in plugins):  # a trainer takes only one
        return settings
    recorder.cache_entry, recorder.monitor_points = entry, saved.get("curve", [])
    plugins.append(CacheCheckpointIO(saved.get("checkpoint"), recorder))
    return settings | {"plugins": plugins} | ({"ckpt_path": CACHE_PATH} if saved else {})


def _release_network(learner: Learner) -> None:
    """Free a pretrained model or accelerator memory, so that one arm's is held at a time."""
    if learner.needs.raw_inputs or learner.device.type != devices.HOST.type:
        learner.release_memory()
