"""Preconditioned L-BFGS for a convex loss of a linear design."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from w2s_torch.data.targets import Targets
from w2s_torch.solvers.design import Design
from w2s_torch.solvers.losses import ConvexLoss
from w2s_torch.solvers.objective import Objective
from w2s_torch.solvers.preconditioner import Preconditioner, build_preconditioner, estimate_cost
from w2s_torch.utils.errors import InputError

MAX_STEPS = 5000
_FALLBACK_TOLERANCE = 1e-6  # relative gap accepted at the step limit
_REUSE_STEPS = 12  # steps before a warm-start preconditioner is rebuilt
_MAX_FIRST_INTERVAL = 8  # steps between the first two preconditioners
_DELAY_DIVISOR = (
    6  # the last sixth of the steps estimates the gap without a complete preconditioner
)
_TRUSTED_SHIFT_RATIO = 10.0  # a larger `shift_ratio` inflates the gap
_MAX_STALLED_STEPS = 30  # consecutive steps without a new lowest objective
_MAX_LINE_SEARCH_STEPS = 60


class LBFGS:
    """Warm-started L-BFGS for an `Objective`.

    A step costs one `forward` and one `backward` of the design. An iteration tries one step size,
    and reads the scalars that decide on it from the device in one transfer. Most steps take one
    iteration, and further ones need no pass over the features.

    Args:
        design: A linear design with n rows.
        targets: [n, k] targets.
        bias: Fit an intercept.
        loss: The loss of each row.
        warm_start: An optimizer of the same problem in lower precision, to resume from.

    Attributes:
        iterations: The number of iterations in all calls of `minimize`.
        value: The objective after the last call of `minimize`.
        gap: The estimated distance of `value` to the minimum. Rounding error may leave it above the
            tolerance.
    """

    def __init__(
        self,
        design: Design,
        targets: Targets,
        bias: bool,
        loss: ConvexLoss,
        warm_start: LBFGS | None = None,
    ) -> None:
        self.objective = Objective(design, targets, bias, loss)
        self.inverse_hessian: Preconditioner | None = None
        self.iterations, self.penalty = 0, math.nan
        self.value = self.gap = math.inf
        self._preconditioner_age = 0  # steps since `inverse_hessian` was estimated
        self._scale = 1.0  # of `inverse_hessian`, adapted so that most step sizes are near 1
        if warm_start is not None:
            self.objective.move_to(warm_start.objective.point)
            self.iterations = warm_start.iterations
            self.inverse_hessian, self.penalty = warm_start.inverse_hessian, warm_start.penalty

    def minimize(self, penalty: float, tolerance: float, max_steps: int = MAX_STEPS) -> None:
        """Iterate from the current parameters until the gap ½·gᵀ·H·g is within tolerance twice.

        Args:
            penalty: The L2 penalty of the weights.
            tolerance: The largest accepted gap, as a fraction of the objective.
            max_steps: The step limit.

        Raises:
            InputError: The objective overflows, or the step limit is reached.
        """
        objective = self.objective
        objective.set_penalty(penalty)
        [self.value] = self._read_scalars(objective.evaluate())
        noise_floor = self.value * torch.finfo(objective.point.dtype).eps ** 2 * 100
        gradient, history = objective.compute_gradient(), LBFGSHistory(objective.point)
        cost = estimate_cost(objective, per_output=False)
        interval = max(2, min(cost, _MAX_FIRST_INTERVAL))
        next_update = reuse_steps = rebuild_cost = 0.0
        if self.inverse_hessian is not None:
            rebuild_cost = cost if self.inverse_hessian.is_complete else 0
            next_update = reuse_steps = max(_REUSE_STEPS, rebuild_cost)
            if penalty != self.penalty:  # reuse it until the steps cost as much as a rebuild
                next_update -= _REUSE_STEPS + self._preconditioner_age
        self.penalty, best, was_converged = penalty, (self.value, 0), False
        decreases: list[float] = []
        for step in range(max_steps):
            if step >= next_update:
                self.inverse_hessian = build_preconditioner(
                    objective, penalty, gradient, max(step, rebuild_cost)
                )
                next_update = max(2 * step + interval, reuse_steps)
                self._preconditioner_age, self._scale = 0, 1.0
            assert self.inverse_hessian is not None
            self._preconditioner_age += 1
            direction = history.compute_direction(gradient, self._precondition)
            slope, max_gap = gradient @ direction, tolerance * self.value + noise_floor
            if was_converged:  # probably the last step, so test before the pass over the features
                self.gap = self._estimate_gap(*self._read_scalars(slope))
                if self.gap <= max_gap:
                    return
            step_size = self._search_line(direction, slope)
            best = min(best, (self.value, step))
            if step_size is None or step > best[1] + _MAX_STALLED_STEPS:
                return
            previous_gradient, gradient = gradient, objective.compute_gradient()
            history.add_pair(step_size * direction, gradient - previous_gradient)
            was_converged = self.gap <= max_gap
            if not self.inverse_hessian.is_complete:
                decreases.append(step_size * self.gap)
                was_converged = sum(decreases[-1 - step // _DELAY_DIVISOR :]) <= max_gap
                self._scale *= math.sqrt(step_size)
        if not self.gap < _FALLBACK_TOLERANCE * self.value:
            raise InputError(
                f"The fit did not converge in {max_steps:,} steps at penalty {penalty:.3g}. "
                "Use a stronger penalty."
            )

    def _read_scalars(self, *scalars: Tensor) -> list[float]:
        """Copy `scalars` to the host, which is the one synchronization of an iteration."""
        self.iterations += 1
        return torch.stack(scalars).tolist()

    def _estimate_gap(self, slope: float) -> float:
        """Convert the `slope` along the quasi-Newton direction to the distance to the minimum."""
        assert self.inverse_hessian is not None
        inflation = self.inverse_hessian.shift_ratio / self._scale / _TRUSTED_SHIFT_RATIO
        return abs(slope) / 2 * max(inflation, 1)

    def _precondition(self, vector: Tensor) -> Tensor:
        assert self.inverse_hessian is not None
        objective, result = self.objective, self.inverse_hessian(vector)
        if objective.is_shift_invariant and objective.mean is not None:
            columns = result.view(-1, objective.targets.outputs)
            columns -= columns.mean(1, keepdim=True)
        if not objective.has_bias:
            result[objective.weight_count :].zero_()
        return result.mul_(self._scale)

    def _search_line(self, direction: Tensor, initial_slope: Tensor) -> float | None:
        """Take a step whose |slope| is at most ⅓ of `initial_slope` (strong Wolfe); set `gap`.

        Returns:
            The step size, or None if no step was taken.
        """
        line = direction, self.objective.compute_scores(direction)
        evaluate_step = partial(self.objective.evaluate_step, *line)
        step_size, low, high, high_slope = 1.0, 0.0, math.inf, 0.0
        slope, value, trial_slope = self._read_scalars(initial_slope, *evaluate_step(step_size))
        if not math.isfinite(slope):
            raise InputError("The fit overflowed. Check the inputs for NaN and huge values.")
        self.gap, low_slope = self._estimate_gap(slope), slope
        for _ in range(_MAX_LINE_SEARCH_STEPS if slope < 0 else 0):
            has_decreased = value <= self.value * (1 + 1e-5)
            if abs(trial_slope) <= -slope / 3 and has_decreased:
                self.objective.take_step(*line, step_size)
                self.value = value
                return step_size
            if trial_slope < 0:
                low, low_slope = step_size, trial_slope
            else:
                high, high_slope = step_size, trial_slope
            if high == math.inf:
                step_size *= min(slope / min(slope - trial_slope, slope / 1e9), 8)
            else:
                fraction = low_slope / (low_slope - high_slope) if 0 < high_slope < math.inf else 0
                step_size = low + (high - low) * min(
                    max(fraction, 0.1), 0.9 if has_decreased else 0.5
                )
            value, trial_slope = self._read_scalars(*evaluate_step(step_size))
        return None


_HISTORY_SIZE = 10


class LBFGSHistory:
    """A ring buffer of the last steps s and gradient changes y, applied in compact form.

    The compact representation is that of Byrd, Nocedal and Schnabel (1994).

    Args:
        reference: A [p] vector that sets the size, dtype and device of the buffers.
    """

    def __init__(self, reference: Tensor) -> None:
        self.s, self.y = reference.new_zeros(2, _HISTORY_SIZE, len(reference))
        # sᵢ·yⱼ if pair i is no newer than pair j, else 0: triangular up to a cyclic permutation
        self.products = torch.eye(_HISTORY_SIZE, dtype=reference.dtype, device=reference.device)
        self.pair_count = 0

    def add_pair(self, step: Tensor, gradient_change: Tensor) -> None:
        """Replace the oldest pair by a new one, scaled so that s·y = 1, or by zeros if s·y ≤ 0.

        Args:
            step: [p] change s of the parameters.
            gradient_change: [p] change y of the gradient.
        """
        scale = (step @ gradient_change).rsqrt().nan_to_num(0.0, 0.0, 0.0)
        index, self.pair_count = self.pair_count % _HISTORY_SIZE, self.pair_count + 1
        torch.mul(step, scale, out=self.s[index])
        torch.mul(gradient_change, scale, out=self.y[index])
        self.products[index].zero_()
        self.products[:, index] = self.s @ self.y[index]
        self.products[index, index].fill_(1)

    def compute_direction(
        self, gradient: Tensor, precondition: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Compute the quasi-Newton search direction.

        Args:
            gradient: [p] gradient at the current point.
            precondition: Applies the initial inverse Hessian H₀ to a [p] vector.

        Returns:
            The [p] direction −H·gradient, where H is H₀ updated with the stored pairs.
        """
        inverse = torch.linalg.inv_ex(self.products)[0]
        alpha = inverse @ (self.s @ gradient)
        preconditioned = precondition(gradient - alpha @ self.y)
        correction = (alpha - self.y @ preconditioned) @ inverse
        return -(preconditioned + correction @ self.s)
