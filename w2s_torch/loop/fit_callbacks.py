"""The Lightning callbacks and plugins with which `FitRunner` observes and checkpoints a fit."""

import copy
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

from lightning import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO
from torch import Tensor

from w2s_torch.data.rows import Rows
from w2s_torch.learners import Learner
from w2s_torch.utils.distributed import ProcessGroup
from w2s_torch.utils.progress import track_progress

type Curve = list[dict[str, float]]

CACHE_PATH = "fit-cache.ckpt"
"""The checkpoint path that `CacheCheckpointIO` redirects to a cache entry."""
_LOG_INTERVAL_SECONDS = 10.0


class Monitor(Protocol):
    """Evaluates a fit while it runs. Its values reach only the curve, never the fit."""

    @property
    def every(self) -> int:
        """The number of updates between evaluations."""

    def __call__(self, score: Callable[[Rows], Tensor]) -> dict[str, float]:
        """Return named metrics, given a function from rows to their current scores."""


class FitCacheEntry(Protocol):
    """The stored state of one fit: its last checkpoint, or its result."""

    @property
    def is_due(self) -> bool:
        """Whether enough time has passed for another checkpoint."""

    @property
    def stores_result(self) -> bool:
        """Whether the finished fit is worth writing."""

    def read(self) -> dict[str, Any] | None:
        """Return the last content that was written, if it is intact."""

    def write(self, content: dict[str, Any]) -> None:
        """Replace the content with these tensors and plain data."""


class CurveRecorder(Callback):
    """Follows a fit by gradient descent: its monitor, its curve, and its progress on stderr.

    Args:
        name: The name of the fit.
        group: The processes of the fit.
        monitor: Evaluated every `monitor.every` updates and at the end.
        publish: Receives the curve whenever it has grown.

    Attributes:
        monitor_points: The curve points that hold the monitor's values.
        cache_entry: If set, it receives a checkpoint at each curve point at which one is due.
    """

    def __init__(
        self,
        name: str,
        group: ProcessGroup,
        monitor: Monitor | None,
        publish: Callable[[Curve], None] | None,
    ) -> None:
        self._name, self._group, self._monitor, self._publish = name, group, monitor, publish
        self.cache_entry: FitCacheEntry | None = None
        self.monitor_points: Curve = []
        self._step = self._total_steps = 0
        self._next_log_time = time.monotonic() + _LOG_INTERVAL_SECONDS
        self._progress: Iterator[int] = iter(())

    def on_train_start(self, trainer: Trainer, learner: Any) -> None:
        """Start the progress bar. A network's first loss is logged without delay."""
        self._step, self._total_steps = trainer.global_step, learner.descent.total_update_count
        if trainer.max_steps > 0:
            self._total_steps = min(self._total_steps, trainer.max_steps)
        self._progress = iter(track_progress(range(self._step, self._total_steps), self._name))
        next(self._progress, None)
        if not learner.needs.linear:
            self._next_log_time = 0.0

    def on_train_batch_end(self, trainer: Trainer, learner: Any, *_: Any) -> None:
        """After an update, run the monitor, publish the curve and save a checkpoint, if due."""
        if trainer.global_step == self._step:
            return
        self._step = trainer.global_step
        next(self._progress, None)
        is_monitored = self._monitor is not None and self._step % self._monitor.every == 0
        if is_monitored:
            learner.store_current_weights()
            self._run_monitor(learner, learner.descent.get_current_point())
        if is_monitored or (learner.curve and learner.curve[-1]["step"] == self._step):
            self._log_progress(learner.descent.get_current_point())
            if self._publish:
                self._publish(self._merge_points(learner.curve))
            if self._group.broadcast(self.cache_entry is not None and self.cache_entry.is_due):
                trainer.save_checkpoint(CACHE_PATH)

    def finish(self, learner: Learner) -> Curve:
        """Evaluate the fitted `learner` with the monitor, and return the complete curve."""
        self._progress = iter(())
        if self._monitor is not None and learner.curve:
            last_point = learner.curve[-1]
            is_evaluated = any(p["step"] == last_point["step"] for p in self.monitor_points[-1:])
            if not is_evaluated or "best_epoch" in learner.report:
                self._run_monitor(learner, last_point)
        return self._merge_points(learner.curve)

    def _run_monitor(self, learner: Learner, point: dict[str, float]) -> None:
        assert self._monitor is not None
        values = self._monitor(lambda rows: learner.compute_scores(rows, group=self._group).cpu())
        self.monitor_points.append(point | values)

    def _merge_points(self, curve: Curve) -> Curve:
        points: dict[float, dict[str, float]] = {}
        for point in (*self.monitor_points, *curve):
            points.setdefault(point["step"], {}).update(point)
        return [points[step] for step in sorted(points)]

    def _log_progress(self, point: dict[str, float]) -> None:
        """Print a line where there is no progress bar, at most once in the log interval."""
        if self._group.rank or time.monotonic() < self._next_log_time or sys.stderr.isatty():
            return
        self._next_log_time = time.monotonic() + _LOG_INTERVAL_SECONDS
        line = f"{self._name}: step {self._step}/{self._total_steps}, loss {point['loss']:.4f}"
        print(line, file=sys.stderr, flush=True)


class CacheCheckpointIO(TorchCheckpointIO):
    """Keeps the checkpoint at `CACHE_PATH` in a cache entry, and all others in files.

    Args:
        checkpoint: The checkpoint to resume from, if any.
        recorder: Has the cache entry, and the monitor points to store beside each checkpoint.
    """

    def __init__(self, checkpoint: Any, recorder: CurveRecorder) -> None:
        super().__init__()
        self._checkpoint, self._recorder = checkpoint, recorder

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, *args: Any, **kwargs: Any
    ) -> None:
        """Write `checkpoint` to the entry or to the file `path`."""
        if path != CACHE_PATH:
            super().save_checkpoint(checkpoint, path, *args, **kwargs)
        elif (entry := self._recorder.cache_entry) is not None:
            content: dict[str, Any] = checkpoint | {"state_dict": {}}  # resuming does not read it
            entry.write({"checkpoint": content, "curve": self._recorder.monitor_points})

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Return the entry's checkpoint, or read the file `path`."""
        if path == CACHE_PATH:
            return self._checkpoint
        return super().load_checkpoint(path, *args, **kwargs)


def isolate_callback(callback: Callback, name: str, root_directory: str | Path) -> Callback:
    """Return the instance of a user's callback for one fit.

    Args:
        callback: A callback from the trainer settings.
        name: The name of the fit, which becomes the subdirectory of a `ModelCheckpoint`.
        root_directory: Holds `checkpoints`, for a `ModelCheckpoint` without a `dirpath`.

    Returns:
        A copy if the callback is one of Lightning's or has a `state_dict`; otherwise `callback`.
    """
    if not (type(callback).__module__.startswith("lightning.") or callback.state_dict()):
        return callback
    callback = copy.deepcopy(callback)
    if isinstance(callback, ModelCheckpoint):
        directory = callback.dirpath or Path(root_directory, "checkpoints").resolve()
        callback.dirpath = f"{directory}/{name}"
    return callback


def describe_setting(value: Any) -> Any:
    """Return a trainer setting in a form whose digest is the same in another process."""
    if isinstance(value, list | tuple):
        return [describe_setting(item) for item in value]
    if type(value).__repr__ is not object.__repr__:
        return value
    plain_types = str | int | float | Path | None
    attributes = {k: v for k, v in vars(value).items() if isinstance(v, plain_types)}
    return [type(value).__qualname__, attributes]
