"""The Lightning hooks that fit a learner, in its own trainer or in the user's."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from lightning import LightningModule
from torch import Tensor, nn
from torch.utils.data import DistributedSampler

from w2s_torch.data.rows import Rows
from w2s_torch.data.targets import Targets
from w2s_torch.data.task import Task, parse_targets
from w2s_torch.learners import lightning_internals
from w2s_torch.learners.batches import TrainingBatch
from w2s_torch.learners.descent import CurvePoint, Descent
from w2s_torch.learners.scorers import Scorer
from w2s_torch.solvers import GradientDescent, Solver
from w2s_torch.utils import devices
from w2s_torch.utils.distributed import SINGLE_PROCESS, ProcessGroup
from w2s_torch.utils.errors import InputError

_UNSET_MAX_EPOCHS = (-1, 1000)  # what Lightning substitutes for max_epochs=None
_RESUME_KEY = "descent"


@dataclass(frozen=True)
class FitProblem:
    """The data of one fit.

    Attributes:
        rows: The n inputs.
        targets: Their [n, k] targets.
        task: The classes.
        group: The processes that share the rows.
        log_prefix: Precedes the name of each metric that a Lightning logger receives.
    """

    rows: Rows
    targets: Targets
    task: Task
    group: ProcessGroup = SINGLE_PROCESS
    log_prefix: str = ""


class TrainingModule(LightningModule):
    """The training half of `Learner`.

    Under `GradientDescent`, one Lightning step is one batch, and `global_step` counts updates. Any
    other solver runs as a single step. Callbacks can monitor `loss` (also named `train_loss`), and
    with held-out rows `held_out_loss` (also `val_loss`, unless there is a validation loader).

    Attributes:
        descent: The parameters and records of a running fit by gradient descent, or None.
        curve: The training curve of the running or last fit; see `TrainingHistory.curve`.
    """

    solver: Solver
    fitted: dict[str, Tensor]

    def __init__(self) -> None:
        super().__init__()
        self.strict_loading = False  # a checkpoint has no frozen weight
        self.descent: Descent | None = None
        self.curve: list[CurvePoint] = []
        self._problem: FitProblem | None = None
        self._train_loader: Iterable[Any] | None = None
        self._is_in_own_trainer = False
        self._resume_state: dict[str, Any] = {}

    def __setattr__(self, name: str, value: Any) -> None:
        # Lightning sets this twice for each hook, and nn.Module's checks would slow a probe by 15%.
        if name == "_current_fx_name":
            vars(self)[name] = value
        else:
            super().__setattr__(name, value)

    @property
    def is_gradient_trained(self) -> bool:
        """Whether the solver is `GradientDescent`."""
        return isinstance(self.solver, GradientDescent)

    @property
    def _trains_in_float64(self) -> bool:
        return self.is_gradient_trained and self.trainer.precision == "64-true"

    @contextmanager
    def _use_full_precision(self) -> Iterator[None]:
        """Disable autocast and TF32, whatever the trainer's or torch's settings are."""
        with torch.autocast(self.device.type, enabled=False), devices.use_full_precision():
            yield

    def store_current_weights(self) -> None:
        """During gradient descent, make the scoring methods use the current parameters."""
        if self.descent is not None:
            self._store_descent(self.descent, is_final=False)

    # Implemented by `Learner`.

    def describe(self) -> dict[str, Any]:
        """Return the head and its settings as plain data."""
        raise NotImplementedError

    def _to_rows(self, x: Any, is_training: bool = True) -> Rows:
        """Return the inputs `x` of a fit, or of a scoring pass, as `Rows`."""
        raise NotImplementedError

    def _begin_fit(self, problem: FitProblem) -> FitProblem:
        """Validate `problem`, discard the last fit, and return the rows that have a weight."""
        raise NotImplementedError

    def _solve(self, problem: FitProblem) -> None:
        """Fit with a solver other than `GradientDescent`."""
        raise NotImplementedError

    def _build_scorer(self, problem: FitProblem, solver: GradientDescent) -> tuple[Scorer, Targets]:
        """Return the head's trainable module, on `self.device`, and the targets with any offset."""
        raise NotImplementedError

    def _store_descent(self, descent: Descent, is_final: bool) -> None:
        """Set `fitted` and `report` from the current parameters."""
        raise NotImplementedError

    def _end_fit(self) -> None:
        """Release what only a running fit needs."""
        self.descent = self._problem = self._train_loader = None
        self._is_in_own_trainer = False

    # Lightning's hooks, in the order of their calls.

    def setup(self, stage: str) -> None:
        """Build the parameters and the batches, before Lightning restores and distributes them."""
        if stage != "fit":
            return
        trainer, self._resume_state, self.curve = self.trainer, {}, []
        self.descent = self._train_loader = None
        self.to(trainer.strategy.root_device)
        if not self._is_in_own_trainer:
            self._problem = self._read_user_loader()
        assert self._problem is not None
        problem = self._problem = self._begin_fit(self._problem)
        if not isinstance(solver := self.solver, GradientDescent):
            if trainer.world_size > 1:  # DDP refuses a module without parameters
                self.placeholder = nn.Parameter(torch.zeros(()))
            self._train_loader = [0]
            return
        if trainer.precision in ("16-true", "bf16-true"):
            raise InputError(
                f"precision={trainer.precision!r} would round small updates to zero. "
                f"Use {trainer.precision.replace('true', 'mixed')!r}."
            )
        if not self._is_in_own_trainer and trainer.max_epochs in _UNSET_MAX_EPOCHS:
            trainer.fit_loop.max_epochs = solver.epochs
        solver = replace(solver, epochs=trainer.max_epochs or solver.epochs)
        accumulation = trainer.accumulate_grad_batches
        identity = {"inputs": problem.rows, "module": self.describe()["settings"].get("module")}
        with self._use_full_precision():
            scorer, targets = self._build_scorer(problem, solver)
            self.descent = Descent(scorer, solver, targets, accumulation, problem.group, identity)
        self.curve = self.descent.history.curve
        self._train_loader = self.descent.loader

    def train_dataloader(self) -> Iterable[Any]:
        """Return the solver's batches, which `setup` has formed."""
        if self._train_loader is None:
            raise InputError("Trainer.fit needs a loader of (x, y) batches, or a data module.")
        return self._train_loader

    def _read_user_loader(self) -> FitProblem:
        """Collect the (x, y[, weight]) batches of the loader that was given to `Trainer.fit`."""
        trainer: Any = self.trainer
        loader = lightning_internals.take_train_loader(trainer)
        if trainer.global_step:
            raise InputError(
                f"This Trainer has already made {trainer.global_step} steps. Create a new one, "
                "and pass ckpt_path to continue a fit."
            )
        if not trainer.fast_dev_run and (
            trainer.overfit_batches or repr(trainer.limit_train_batches) != "1.0"
        ):
            raise InputError(
                "limit_train_batches and overfit_batches are not supported, since the solver "
                "forms the batches. Pass fewer rows, or set max_steps."
            )
        if not self.is_gradient_trained and (
            trainer.gradient_clip_val or trainer.accumulate_grad_batches > 1
        ):
            raise InputError(
                "gradient_clip_val and accumulate_grad_batches have no effect on "
                f"{type(self.solver).__name__}, which takes no gradient steps. Omit them."
            )
        if isinstance(getattr(loader, "sampler", None), DistributedSampler):
            raise InputError(
                "The loader's DistributedSampler would pad the rows. Omit it: the learner shards "
                "each batch itself."
            )
        group = ProcessGroup(trainer.global_rank, trainer.world_size, trainer.strategy.root_device)
        columns = None
        if group.rank == 0:  # another process may shuffle the rows differently
            columns = list(map(_concatenate, zip(*map(check_batch, loader), strict=True)))
        x, y, *weights = group.broadcast(columns) or check_batch(None)
        task, targets = parse_targets(y, *weights)
        return FitProblem(self._to_rows(x), targets, task, group)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """When resuming gradient descent, restore its parameters, position and history."""
        if self.descent is None:
            return
        if _RESUME_KEY not in checkpoint:
            raise InputError(
                "ckpt_path has no state of gradient descent, so it cannot be resumed. "
                "Read it with load_from_checkpoint."
            )
        self.descent.load_resume_state(checkpoint[_RESUME_KEY])
        self.curve, self.trainer.should_stop = self.descent.history.curve, self.descent.is_stalled
        self._train_loader = lightning_internals.align_loop_progress(
            self.trainer, checkpoint, self.descent.loader
        )
        checkpoint["state_dict"] = {}

    def configure_optimizers(self) -> Any:
        """Return the solver's optimizer and schedule, or None if it takes no gradient steps."""
        if self.descent is None or self._problem is None:
            return None
        # A fused optimizer unscales float16 gradients itself, which is too late for clipping.
        allow_fused = self.trainer.precision != "16-mixed"
        return self.descent.build_optimizer(self._problem.log_prefix, allow_fused)

    def on_train_start(self) -> None:
        """After resuming, set the learning rates from this fit's schedule, which may be longer."""
        if (descent := self.descent) is not None:
            index, total = descent.loader.update_count, descent.total_update_count
            for group in self.trainer.optimizers[0].param_groups:
                group["lr"] = group["initial_lr"] * descent.solver.compute_lr_factor(index, total)

    def on_train_epoch_start(self) -> None:
        """Refuse a change of `accumulate_grad_batches`, which the schedule does not follow."""
        accumulation = self.trainer.accumulate_grad_batches
        if self.descent is not None and accumulation != self.descent.loader.batches_per_update:
            raise InputError(
                f"accumulate_grad_batches changed to {accumulation} during the fit. "
                "Keep it constant."
            )

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        """Leave a `TrainingBatch` to its scorer, which moves only what it reads."""
        if isinstance(batch, TrainingBatch):
            return batch
        return super().transfer_batch_to_device(batch, device, dataloader_idx)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor | None:
        """Return the loss of a `TrainingBatch`, or run a solver that takes no gradient steps."""
        if self.descent is not None:
            return self.descent.compute_loss(batch)
        assert self._problem is not None
        if not self.fitted:
            self._solve(self._problem)
        self.trainer.should_stop = True
        return 0 * self.placeholder if self.trainer.world_size > 1 else None

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """Run the backward pass with the kernels of the forward pass."""
        if self.descent is None:
            return super().backward(loss, *args, **kwargs)
        with self.descent.scorer.use_kernels():
            return super().backward(loss, *args, **kwargs)

    def configure_gradient_clipping(
        self,
        optimizer: torch.optim.Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        """Clip by the trainer's settings, or else by the solver's `gradient_clip_norm`."""
        if (descent := self.descent) is None:
            return
        # Lightning's own clipping refuses a fused optimizer under mixed precision.
        if gradient_clip_val is None:
            gradient_clip_val, gradient_clip_algorithm = descent.solver.gradient_clip_norm, "norm"
        if gradient_clip_val and gradient_clip_algorithm == "value":
            nn.utils.clip_grad_value_(descent.trainable.values(), gradient_clip_val)
        elif gradient_clip_val:
            nn.utils.clip_grad_norm_(descent.trainable.values(), gradient_clip_val)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        """Make an update and record it, before any callback can save a checkpoint."""
        super().optimizer_step(*args, **kwargs)
        if (descent := self.descent) is None:
            return
        point = descent.finish_update(self.trainer.log_every_n_steps)  # type: ignore[attr-defined]
        self._publish_metrics(descent, point)
        if point and descent.is_stalled:
            self.trainer.should_stop = True

    def on_train_batch_end(self, *_: Any) -> None:
        """Stop every process if a callback stopped one."""
        if self.descent is not None and self.trainer.world_size > 1:
            strategy, should_stop = self.trainer.strategy, self.trainer.should_stop
            self.trainer.should_stop = strategy.reduce_boolean_decision(should_stop, all=False)

    def _publish_metrics(self, descent: Descent, point: CurvePoint | None) -> None:
        """Give callbacks the latest metrics, and loggers and progress bars a new curve point."""
        trainer, metrics = self.trainer, descent.metrics
        monitored = metrics | {"train_loss": metrics["loss"]} if "loss" in metrics else {**metrics}
        if "held_out_loss" in metrics and not trainer.enable_validation:
            monitored["val_loss"] = metrics["held_out_loss"]
        trainer.callback_metrics.update(monitored)  # `self.log` takes longer than a probe's update
        if point and self._problem is not None:
            trainer.progress_bar_metrics["loss"], prefix = point["loss"], self._problem.log_prefix
            values = {prefix + name: value for name, value in point.items() if name != "step"}
            for logger in trainer.loggers:
                logger.log_metrics(values, step=int(point["step"]))

    def on_validation_start(self) -> None:
        """Make validation during a fit see the current parameters."""
        if not self.trainer.sanity_checking:
            self.store_current_weights()

    def on_train_epoch_end(self) -> None:
        """Synchronize the stop flag, and supply and check the metrics that callbacks monitor."""
        self.on_train_batch_end()
        if self.descent is not None and self.descent.epoch % 1:
            self.descent.evaluate_held_out_rows()
            self._publish_metrics(self.descent, None)
        if not self.trainer.enable_validation:  # Lightning would only warn, and save nothing
            available = sorted({*self.trainer.callback_metrics, "epoch", "step"})
            for callback in self.trainer.checkpoint_callbacks:
                if (monitor := getattr(callback, "monitor", None)) not in (None, *available):
                    raise InputError(
                        f"{type(callback).__name__}(monitor={monitor!r}) names no metric of this "
                        f"fit. Choose one of {available}, or set GradientDescent's holdout."
                    )

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Store the learner as `save` would, and the state that resuming needs."""
        self.store_current_weights()
        state = self._resume_state if self.descent is None else self.descent.get_resume_state()
        checkpoint["state_dict"] = {"_extra_state": self.get_extra_state()}
        if state:
            checkpoint[_RESUME_KEY] = state

    def on_train_end(self) -> None:
        """Finish a fit by gradient descent, whether it was complete or was stopped early."""
        if (descent := self.descent) is not None:
            if not self._is_in_own_trainer:  # for a later `Trainer.save_checkpoint`
                self._resume_state = descent.get_resume_state()
            self._publish_metrics(descent, descent.finish())
            self._store_descent(descent, is_final=True)
        self._parameters.pop("placeholder", None)
        self._end_fit()

    def on_fit_end(self) -> None:
        """Finish a fit whose checkpoint left nothing to train, so that no epoch started."""
        if self._problem is not None:
            self.to(self.trainer.strategy.root_device)
            self.on_train_end()


def check_batch(batch: Any) -> Any:
    """Return a batch of the user's loader; raise `InputError` unless it has 2 or 3 items."""
    if not isinstance(batch, list | tuple) or len(batch) not in (2, 3):
        raise InputError("Each batch of the data loader must be (x, y) or (x, y, weight).")
    return batch


def _concatenate(parts: tuple[Any, ...]) -> Any:
    if isinstance(parts[0], Mapping):
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    if isinstance(parts[0], list | tuple):
        return [row for part in parts for row in part]
    return torch.cat(parts) if isinstance(parts[0], Tensor) else np.concatenate(parts)
