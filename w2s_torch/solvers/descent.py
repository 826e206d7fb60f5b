"""The settings of minibatch gradient descent. `learners` runs it in a Lightning trainer."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, Self

from w2s_torch.data.targets import Targets
from w2s_torch.solvers.base import Solver
from w2s_torch.solvers.column_scales import Scaling, check_scaling
from w2s_torch.solvers.design import Design
from w2s_torch.solvers.losses import CrossEntropy, Loss
from w2s_torch.utils.errors import InputError, check_choice, check_count, check_flag, check_number
from w2s_torch.utils.serializable import ABSENT_VALUE

SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}


@dataclass(frozen=True)
class GradientDescent(Solver):
    """Minimize the mean loss + ½·weight_decay·|W|² by minibatch updates from W = 0.

    For a network, W is the displacement from its initial weights.

    Args:
        loss: `CrossEntropy()`, `Squared()` or another `Loss`.
        optimizer: `sgd`, `adam` or `adamw`.
        lr: The peak learning rate. None is 0.001 for Adam (0.03 on standardized columns), for SGD
            a stable rate that is measured on the data, and for a `Pretrained` model its default.
        momentum: SGD's momentum, or Adam's β₁.
        epochs: The number of passes over the rows.
        batch_size: The rows in a batch, over all processes; None for all the rows.
        schedule: `cosine`, `linear` or `constant`.
        warmup: The fraction of the updates over which the rate rises to its peak.
        weight_decay: The penalty on W, not on a probe's bias. Under `adamw` it is PyTorch's
            decoupled decay, toward zero, in place of the penalty.
        holdout: The fraction of the training rows to hold out for early stopping. The epoch with
            the least loss on their targets (pseudolabels, for a student) is kept.
        patience: Stop after this many epochs without a lower held-out loss.
        centre: With a bias, train on centered features.
        seed: Seeds the row order, dropout and the initialization of adapters.
        standardize: Divide each column by its standard deviation before the fit. None does so only
            if `lr` is None and the columns have mixed scales. The weights are returned for the
            original columns. "outliers" gives all but the outlier columns one divisor.
        head_lr: For `FineTune`, the peak learning rate of the last layer. None is `lr`; if that is
            None too, a `Pretrained` model's default.
        gradient_clip_norm: The maximum norm of an update's gradient. The trainer's
            `gradient_clip_val` replaces it.

    Raises:
        InputError: A setting has the wrong type or is out of range.
    """

    stored_name = "GradientDescent"

    loss: Loss = field(default_factory=CrossEntropy)
    optimizer: str = "sgd"
    lr: float | None = None
    momentum: float = 0.9
    epochs: int = 20
    batch_size: int | None = 128
    schedule: str = "cosine"
    warmup: float = 0.0
    weight_decay: float = 0.0
    holdout: float = 0.0
    patience: int = 3
    centre: bool = True
    seed: int = 0
    standardize: Scaling | None = field(default=None, metadata={ABSENT_VALUE: False})
    head_lr: float | None = field(default=None, metadata={ABSENT_VALUE: None})
    gradient_clip_norm: float | None = field(default=None, metadata={ABSENT_VALUE: None})

    def __post_init__(self) -> None:
        check_choice("optimizer", self.optimizer, ["sgd", "adam", "adamw"])
        check_choice("schedule", self.schedule, SCHEDULES)
        check_count("epochs", self.epochs)
        check_count("patience", self.patience)
        check_count("batch_size", 1 if self.batch_size is None else self.batch_size)
        check_count("seed", self.seed, minimum=0)
        check_flag("centre", self.centre)
        check_scaling("standardize", self.standardize)
        for name in ("lr", "head_lr", "gradient_clip_norm"):
            check_number(name, value := getattr(self, name), optional=True)
            if value is not None and not value > 0:
                raise InputError(f"{name}={value} must be positive.")
        check_number("weight_decay", self.weight_decay)
        if not isinstance(self.loss, Loss):
            raise InputError(
                f"loss={self.loss} must be a Loss, such as CrossEntropy() or Squared()."
            )
        for name in ("momentum", "warmup", "holdout"):
            check_number(name, getattr(self, name))
            if not 0 <= getattr(self, name) < 1:
                raise InputError(f"{name}={getattr(self, name)} must be at least 0 and below 1.")
        if not self.weight_decay >= 0:
            raise InputError(f"weight_decay={self.weight_decay} must not be negative.")

    @property
    def rotation_invariant(self) -> bool:
        """Whether the updates are independent of the coordinates: true of SGD, not of Adam."""
        return self.optimizer == "sgd"

    def fix_choices(self, report: Mapping[str, Any]) -> Self:
        """Return a solver with the epochs and column scaling of the fit that gave `report`."""
        epochs = report.get("max_epochs", self.epochs)
        return replace(self, epochs=epochs, standardize=report.get("standardized", False))

    def compute_lr_factor(self, update_index: int, update_count: int) -> float:
        """Return the learning rate of an update, as a fraction of the peak rate.

        Args:
            update_index: The number of earlier updates.
            update_count: The number of updates in all epochs.
        """
        progress = update_index / update_count
        if progress < self.warmup:
            return min((update_index + 1) / (self.warmup * update_count), 1.0)
        return SCHEDULES[self.schedule]((progress - self.warmup) / (1 - self.warmup))

    def solve(self, design: Design, targets: Targets, bias: bool = True) -> NoReturn:
        """Raise `InputError`, since the updates run in a learner's Lightning trainer."""
        raise InputError(
            "GradientDescent trains a learner, and does not solve a design directly. "
            "Call LinearProbe(solver).fit(x, y)."
        )
