"""The objective, optimizer and records of one fit by gradient descent."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from w2s_torch.data.targets import Targets
from w2s_torch.learners.batches import BatchLoader, TrainingBatch
from w2s_torch.learners.choices import ChoiceScorer
from w2s_torch.learners.scorers import Scorer
from w2s_torch.solvers import GradientDescent
from w2s_torch.utils.devices import HOST
from w2s_torch.utils.distributed import ProcessGroup
from w2s_torch.utils.errors import InputError
from w2s_torch.utils.hashing import compute_digest

type CurvePoint = dict[str, float]


@dataclass
class TrainingHistory:
    """The records of a fit so far. Every field is plain data or a tensor, for checkpoints.

    Attributes:
        curve: Points with `step`, `epoch`, the mean `loss` since the previous point, and at the
            end of an epoch perhaps `held_out_loss`.
        loss_sum: The summed loss since the last point. It stays on the device between points.
        row_count: The number of rows in that sum.
        epoch_loss_sum: The summed loss of the current epoch, up to the last point.
        best_epoch: The epoch with the least held-out loss.
        best_loss: That loss.
        best_parameters: The trainable parameters after that epoch.
    """

    curve: list[CurvePoint] = field(default_factory=list)
    loss_sum: Tensor | float = 0.0
    row_count: int = 0
    epoch_loss_sum: float = 0.0
    best_epoch: int | None = None
    best_loss: float = math.inf
    best_parameters: dict[str, Tensor] = field(default_factory=dict)


class Descent(nn.Module):
    """What a learner holds while Lightning trains it: parameters, batches, loss and history.

    Args:
        scorer: The trainable module.
        solver: The settings.
        targets: The targets of all rows.
        batches_per_update: The trainer's `accumulate_grad_batches`.
        group: The processes of the trainer.
        identity: The other values that a resumed fit must share with its checkpoint, by name.

    Attributes:
        metrics: The latest values that callbacks may monitor.
    """

    def __init__(
        self,
        scorer: Scorer,
        solver: GradientDescent,
        targets: Targets,
        batches_per_update: int,
        group: ProcessGroup,
        identity: Mapping[str, Any],
    ) -> None:
        super().__init__()
        self.scorer, self.solver, self.group = scorer, solver, group
        self._identity = identity
        self.trainable = scorer.get_trainable_parameters()
        reference = next(iter(self.trainable.values()))
        self.device, self.dtype = reference.device, reference.dtype
        self._choice_scorer = None
        if targets.choices is not None:
            self._choice_scorer, targets = ChoiceScorer(scorer, targets), targets.pad_choices()
        batch_scorer = self._choice_scorer or scorer
        self._targets_digest = compute_digest(targets.values, targets.weights)
        targets = targets.to(self.device, self.dtype)
        if targets.weights is not None:
            targets = replace(targets, weights=targets.weights / targets.weights.mean())
        self.loader = BatchLoader(
            batch_scorer.load_inputs, targets, solver, batches_per_update, group
        )
        self.total_update_count = solver.epochs * self.loader.updates_per_epoch
        self.parameter_groups = batch_scorer.build_parameter_groups(
            solver, targets, self.loader.indices, self.loader.update_size
        )
        self._initial_values = [
            (parameter, parameter.detach().clone())
            for group_settings in self.parameter_groups
            if group_settings["weight_decay"] and solver.optimizer != "adamw"
            for parameter in group_settings["params"]
        ]
        self.history, self.metrics = TrainingHistory(), dict[str, Tensor]()
        self._pending_losses: list[tuple[Tensor, int]] = []
        scorer.train()

    @property
    def epoch(self) -> float:
        """The number of finished epochs, with the finished fraction of the current one."""
        return self.loader.update_count / self.loader.updates_per_epoch

    @property
    def is_stalled(self) -> bool:
        """Whether `patience` epochs have passed without a lower held-out loss."""
        best_epoch = self.history.best_epoch
        return best_epoch is not None and self.epoch - best_epoch >= self.solver.patience

    def build_optimizer(self, name_prefix: str, allow_fused: bool) -> dict[str, Any]:
        """Return the optimizer and its schedule, in the form of `configure_optimizers`."""
        solver, total = self.solver, self.total_update_count
        groups = [group | {"name": name_prefix + group["name"]} for group in self.parameter_groups]
        if solver.optimizer != "adamw":  # the penalty is a term of the loss
            groups = [group | {"weight_decay": 0.0} for group in groups]
        is_fused = allow_fused and self.scorer.supports_fused_optimizer
        optimizer: torch.optim.Optimizer
        if solver.optimizer == "sgd":
            optimizer = torch.optim.SGD(groups, momentum=solver.momentum, fused=is_fused or None)
        else:
            adam_class = torch.optim.AdamW if solver.optimizer == "adamw" else torch.optim.Adam
            optimizer = adam_class(groups, betas=(solver.momentum, 0.999), fused=is_fused or None)
        scheduler = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda index: solver.compute_lr_factor(index, total)
        )
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }

    def compute_loss(self, batch: TrainingBatch) -> Tensor:
        """Return the loss of `batch`, scaled for gradient accumulation and DDP.

        Lightning divides it by `accumulate_grad_batches`, and DDP averages over the processes.
        The resulting gradient is that of the summed loss of an update's rows, over their count.
        """
        with self._seed_dropout() if self.scorer.uses_dropout else nullcontext():
            progress = self.loader.update_count / self.total_update_count
            loss_sum = self._compute_loss_sum(batch, progress)
        self._pending_losses.append((loss_sum.detach(), len(batch)))
        divisor = batch.update_size if self.scorer.averages_short_batch else self.loader.update_size
        loss = loss_sum / (divisor / self.loader.batches_per_update)
        if self._initial_values and len(self._pending_losses) == 1:
            penalty = sum((p - initial).square().sum() for p, initial in self._initial_values)
            loss = loss + penalty * (self.solver.weight_decay / 2 * self.loader.batches_per_update)
        if self.group.world_size > 1:  # DDP awaits the gradients of unused parameters too
            loss = loss + 0 * sum(parameter.sum() for parameter in self.trainable.values())
        return loss

    def _compute_loss_sum(self, batch: TrainingBatch, progress: float) -> Tensor:
        with self.scorer.use_kernels():
            scores = (self._choice_scorer or self.scorer)(batch.inputs).to(self.dtype)
        if self.group.world_size > 1:
            scores = self._gather_scores(scores, len(batch))
        targets = batch.targets
        if targets.offset is not None:
            scores = scores + targets.offset
        with torch.autocast(self.device.type, enabled=False):
            losses = self.solver.loss(scores, targets, progress)
            return (losses if targets.weights is None else losses * targets.weights).sum()

    def _gather_scores(self, scores: Tensor, row_count: int) -> Tensor:
        """Return the whole batch's scores; this shard's carry `world_size` times their gradient."""
        shard = self.group.get_shard(row_count)
        scores = scores[: shard.stop - shard.start]
        all_scores = self.group.all_gather_rows(scores.detach(), row_count)
        all_scores[shard] += (scores - scores.detach()) * self.group.world_size
        return all_scores

    @contextmanager
    def _seed_dropout(self) -> Iterator[None]:
        """Derive the masks from the position in the fit, so that a resumed fit draws the same."""
        position = (self.loader.update_count, len(self._pending_losses), self.group.rank)
        accelerators = [] if self.device.type == "cpu" else [self.device]
        with torch.random.fork_rng(accelerators):
            seed = hash((self.solver.seed, *position)) % 2**32
            torch.default_generator.manual_seed(seed)
            if accelerators:
                torch.get_device_module(self.device).manual_seed(seed)
            yield

    def finish_update(self, curve_interval: int) -> CurvePoint | None:
        """Count an update. Return a new curve point every `curve_interval` updates and epoch.

        Only a curve point makes the host wait for the device.

        Raises:
            InputError: The loss is not finite.
        """
        history, (losses, row_counts) = self.history, zip(*self._pending_losses, strict=True)
        self._pending_losses = []
        loss_sum, row_count = sum(losses[1:], losses[0]), sum(row_counts)
        history.loss_sum, history.row_count = (
            history.loss_sum + loss_sum,
            history.row_count + row_count,
        )
        self.metrics["loss"] = loss_sum / row_count
        self.loader.update_count += 1
        update_index = self.loader.update_count % self.loader.updates_per_epoch
        if update_index and (not curve_interval or self.loader.update_count % curve_interval):
            return None
        point = self.add_curve_point()
        if not update_index:
            self.metrics["loss"] = torch.tensor(history.epoch_loss_sum / len(self.loader.indices))
            history.epoch_loss_sum = 0.0
            point |= self._update_best_epoch()
        return point

    def get_current_point(self) -> CurvePoint:
        """Return the curve point of the last update, without recording it."""
        history = self.history
        if not history.row_count and history.curve:
            return dict(history.curve[-1])
        loss = float(history.loss_sum) / max(history.row_count, 1)
        return {"step": self.loader.update_count, "epoch": self.epoch, "loss": loss}

    def add_curve_point(self) -> CurvePoint:
        """Record and return the point of the updates since the last one."""
        history, point = self.history, self.get_current_point()
        if not math.isfinite(point["loss"]):
            lr = self.parameter_groups[0]["lr"]
            raise InputError(f"Training diverged at lr={lr:.3g}. Lower the solver's lr.")
        history.epoch_loss_sum += point["loss"] * history.row_count
        history.loss_sum, history.row_count = 0.0, 0
        history.curve.append(point)
        return point

    def evaluate_held_out_rows(self) -> CurvePoint:
        """Return their mean loss as `held_out_loss`, or nothing if no row is held out."""
        indices = self.loader.held_out_indices
        if not len(indices):
            return {}
        with torch.no_grad(), self.use_evaluation_mode():
            batches = self.loader.load_batches(indices, self.scorer.evaluation_batch_size)
            loss = sum(float(self._compute_loss_sum(batch, 1.0)) for batch in batches)
        self.metrics["held_out_loss"] = torch.tensor(loss / len(indices))
        return {"held_out_loss": loss / len(indices)}

    def _update_best_epoch(self) -> CurvePoint:
        history, values = self.history, self.evaluate_held_out_rows()
        if values and values["held_out_loss"] < history.best_loss:
            history.best_epoch, history.best_loss = math.ceil(self.epoch), values["held_out_loss"]
            history.best_parameters = {
                name: p.detach().to(HOST, copy=True) for name, p in self.trainable.items()
            }
        return values

    @contextmanager
    def use_evaluation_mode(self) -> Iterator[None]:
        """Disable dropout inside a `with` block."""
        was_training = self.scorer.training
        self.scorer.eval()
        try:
            yield
        finally:
            self.scorer.train(was_training)

    def finish(self) -> CurvePoint | None:
        """End the fit with the best epoch's parameters. Return a last curve point if one is due."""
        point = self.add_curve_point() if self.history.row_count else None
        if self.epoch % 1:  # stopped within an epoch
            self.history.curve[-1] |= self._update_best_epoch()
        self._load_parameters(self.history.best_parameters)
        self.scorer.eval().zero_grad()
        return point

    def build_report(self) -> dict[str, Any]:
        """Return the learning rates, the epochs and updates made, and the last and best losses."""
        history = self.history
        report = {
            "lr": self.parameter_groups[0]["lr"],
            "epochs": math.ceil(self.epoch),
            "updates": self.loader.update_count,
            "last_loss": history.curve[-1]["loss"] if history.curve else None,
        }
        if self.parameter_groups[-1]["name"] == "head":
            report["head_lr"] = self.parameter_groups[-1]["lr"]
        if history.best_epoch is not None:
            report |= {"best_epoch": history.best_epoch, "held_out_loss": history.best_loss}
        return report

    def get_resume_state(self) -> dict[str, Any]:
        """Return what a checkpoint needs beside the optimizer's state. It has no frozen weight."""
        must_copy = self.history.best_epoch is not None  # `finish` overwrites the parameters
        parameters = {
            name: p.detach().to(HOST, copy=must_copy) for name, p in self.trainable.items()
        }
        curve = [dict(point) for point in self.history.curve]
        return {
            "problem": self._describe_problem(),
            "updates": self.loader.update_count,
            "parameters": parameters,
            "history": vars(self.history) | {"curve": curve},
        }

    def load_resume_state(self, state: Mapping[str, Any]) -> None:
        """Continue from the result of `get_resume_state`.

        Raises:
            InputError: The state belongs to a fit with other data, parameters or settings.
        """
        for name, value in self._describe_problem().items():
            if state["problem"].get(name) != value:
                raise InputError(
                    f"ckpt_path is a checkpoint of another fit: it differs in {name}. Resume with "
                    "the original data and settings, or omit ckpt_path."
                )
        self._load_parameters(state["parameters"])
        self.loader.update_count = state["updates"]
        self.history = TrainingHistory(**state["history"])

    @cached_property
    def _identity_digests(self) -> dict[str, str]:
        """Computed on first use, so that a fit without checkpoints does not hash its rows."""
        return {name: compute_digest(value) for name, value in self._identity.items()}

    def _describe_problem(self) -> dict[str, Any]:
        settings = self.solver.describe()
        del settings["epochs"], settings["patience"]  # a resumed fit may train for longer
        return settings | {
            "targets": self._targets_digest,
            "parameter shapes": [list(parameter.shape) for parameter in self.trainable.values()],
            "accumulate_grad_batches": self.loader.batches_per_update,
            **self._identity_digests,
        }

    def _load_parameters(self, values: Mapping[str, Tensor]) -> None:
        with torch.no_grad():
            for name, value in values.items():
                self.trainable[name].copy_(value)
