"""The candidate linear students of `Auto`, all fitted from one eigendecomposition of the pool.

Every operation is batched over f labelers, such as the teacher and its cross-validation refits. On
an accelerator, whose time depends on the number of operations, it is also batched over penalties.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import brentq
from torch import Tensor

from w2s_torch.data.rows import Rows, iter_slices
from w2s_torch.data.task_type import TaskType
from w2s_torch.solvers import FeatureDesign
from w2s_torch.solvers.class_prior import assign_labels, match_class_prior
from w2s_torch.solvers.normal_equations import NormalEquations
from w2s_torch.utils import blas, devices
from w2s_torch.utils.distributed import SINGLE_PROCESS, ProcessGroup

_PENALTY_COUNT = 4
_SELF_TRAINING_CAPACITIES = {"narrow": (80, 0.7), "wide": (200, 0.95)}
"""The degrees of freedom of each self-training run, and their limit as a fraction of the rank."""
_SELF_TRAINING_ROUNDS = (3, 8)
_ANCHOR_WEIGHT = 1.5
_MIN_SMOOTHING = 0.01
_EPSILON = 1e-6
_MIN_TIED_FRACTION = 0.01
_MAX_ACCELERATOR_BATCH_SCORES = 2**25
_EIGENVALUE_TOLERANCES = {torch.float32: 1e-7, torch.float64: 1e-13}  # relative to the largest

CANDIDATE_NAMES = (
    *(f"{kind}_{level}" for kind in ("soft", "hard") for level in range(_PENALTY_COUNT)),
    "logits",
    *(f"{run}_{rounds}" for run in _SELF_TRAINING_CAPACITIES for rounds in _SELF_TRAINING_ROUNDS),
)

type Whitener = Callable[[Tensor], Tensor]
"""Multiplies by an inverse within-class covariance. It may overwrite its argument."""


class BatchedLinearWeights(NamedTuple):
    """A batch of f linear models with scores x·weights + bias.

    Attributes:
        weights: [f, d, k] float64 weights.
        bias: [f, 1, k] float64 intercepts.
    """

    weights: Tensor
    bias: Tensor

    def select_first(self) -> BatchedLinearWeights:
        """Return a batch that contains only the first model."""
        return BatchedLinearWeights(self.weights[:1], self.bias[:1])

    def split(self, count: int) -> list[BatchedLinearWeights]:
        """Split the models into `count` consecutive batches of equal size."""
        parts = zip(self.weights.chunk(count), self.bias.chunk(count), strict=True)
        return [BatchedLinearWeights(*part) for part in parts]


class CandidateFitter:
    """Fits penalized linear discriminants of pseudolabels on m in-memory rows.

    A penalty α is specified by its degrees of freedom Σ λ/(λ + α), which are invariant to the
    feature scale and robust to a few large eigenvalues λ. Columns of mixed scales are standardized
    for the fit; all weights apply to the original columns.

    Args:
        rows: [m, d] pool features.
        task_type: The interpretation of the k outputs.
        group: The processes that share each pass over the rows.
        device: The device of the fits, and of all tensor arguments; None uses that of `rows`.

    Attributes:
        mean: [d] the mean of `rows`.
        scale: [d, 1] the column divisors.
        eigenvalues: The numerically nonzero eigenvalues of the scatter matrix, ascending.
    """

    def __init__(
        self,
        rows: Rows,
        task_type: TaskType,
        group: ProcessGroup = SINGLE_PROCESS,
        device: torch.device | None = None,
    ) -> None:
        self.task_type, self.row_count = task_type, len(rows)
        design = FeatureDesign(rows, device, group)
        design = design.standardize(center=True).shift_to_origin()
        ones = torch.ones(len(rows), dtype=torch.float64, device=design.device)
        centered = design.with_options(torch.float32, design.compute_mean(ones.float()))
        assert centered.shift is not None
        self.design = centered.materialize()
        scale = ones.new_ones(design.feature_count) if design.scale is None else design.scale
        self.mean, self.scale = centered.shift.double() * scale, scale[:, None]
        for dtype, tolerance in _EIGENVALUE_TOLERANCES.items():
            design = self.design.with_options(dtype)
            self.equations = NormalEquations.from_design(design, ones[:, None], ones, bias=False)
            eigenvalues = self.equations.reduced_form.eigenvalues.cpu().numpy()
            self.eigenvalues = eigenvalues[eigenvalues > tolerance * eigenvalues[-1]]
            # A low rank in float32 may be rounding error due to a few large eigenvalues.
            if 2 * len(self.eigenvalues) > len(eigenvalues):
                break
        self._penalties: dict[float, float] = {}

    def count_concurrent_fits(self, column_count: int) -> int:
        """Return how many fits of `column_count` score columns to batch: one on a CPU."""
        score_count = column_count * max(self.row_count, self.design.feature_count)
        factor = max(_MAX_ACCELERATOR_BATCH_SCORES // score_count, 1)
        return devices.scale_chunk_size(1, self.design.device, factor)

    def fit_candidates(
        self, logits: Tensor, class_prior: Tensor, names: Collection[str] = CANDIDATE_NAMES
    ) -> Iterator[tuple[str, BatchedLinearWeights]]:
        """Fit candidates to the pseudolabels of f labelers.

        Args:
            logits: [f, m, k] pseudolabel logits.
            class_prior: [f, k] the class prior to which the pseudolabels are shifted.
            names: The candidates to fit, from `CANDIDATE_NAMES`.

        Yields:
            Each name, and its f models in the form of `normalize_weights`.
        """
        task_type, output_count = self.task_type, logits.shape[2]
        logits = logits + match_class_prior(logits, class_prior, task_type)
        soft_targets = task_type.to_probabilities(logits)
        hard_targets = torch.where(
            _find_repeated_logits(logits, task_type),
            soft_targets,
            assign_labels(logits, class_prior, task_type),
        )
        class_count = output_count if task_type.uses_softmax else 2
        rank = min(len(self.eigenvalues), self.row_count / 2)
        max_degrees = 0.95 * rank
        min_degrees = min(max(2 * class_count, 16), max_degrees / 4)
        grid = np.geomspace(min_degrees or 1, max_degrees or 1, _PENALTY_COUNT).tolist()
        batch_size = self.count_concurrent_fits(len(logits) * output_count)
        for kind, y in (("soft", soft_targets), ("hard", hard_targets)):
            if levels := [level for level in range(len(grid)) if f"{kind}_{level}" in names]:
                right_hand_side = self._build_right_hand_side(y)
                for batch in (levels[part] for part in iter_slices(len(levels), batch_size)):
                    count, degrees = len(batch), [grid[level] for level in batch]
                    weights, scores, _ = self._fit_discriminant(
                        _repeat(y, count), _repeat(right_hand_side, count, dim=1), degrees
                    )
                    models = self.normalize_weights(weights, scores, _repeat(class_prior, count))
                    for level, level_models in zip(batch, models.split(count), strict=True):
                        yield f"{kind}_{level}", level_models
        if "logits" in names:
            y = self._smooth_logits(logits, logits.new_full((), 1e-3))
            weights = self._fit_ridge(self._build_right_hand_side(y), grid[-1:], len(y))
            scores = self.compute_centered_scores(weights)
            yield "logits", self.normalize_weights(weights, scores, class_prior)
        run_degrees = {
            run: min(base_degrees * math.sqrt(max(class_count / 10, 1)), rank_fraction * rank)
            for run, (base_degrees, rank_fraction) in _SELF_TRAINING_CAPACITIES.items()
            if any(f"{run}_{count}" in names for count in _SELF_TRAINING_ROUNDS)
        }
        for part in iter_slices(len(run_degrees), batch_size):
            runs = list(run_degrees)[part]
            fits = self._run_self_training(
                _repeat(logits, len(runs)),
                _repeat(hard_targets, len(runs)),
                _repeat(class_prior, len(runs)),
                [run_degrees[run] for run in runs],
                [n for n in _SELF_TRAINING_ROUNDS if any(f"{run}_{n}" in names for run in runs)],
            )
            models_by_round = {count: models.split(len(runs)) for count, models in fits}
            for index, run in enumerate(runs):
                for round_count, run_models in models_by_round.items():
                    if f"{run}_{round_count}" in names:
                        yield f"{run}_{round_count}", run_models[index]

    def compute_centered_scores(self, weights: Tensor, rows: Rows | None = None) -> Tensor:
        """Compute (x − mean)·weights.

        Args:
            weights: [f, d, k] weights.
            rows: [n, d] features x; None uses the pool.

        Returns:
            [f, n, k] scores.
        """
        design = self.design
        if rows is not None:
            scaled = FeatureDesign(rows, design.device, design.group).rescale(design.scale)
            design = scaled.with_options(design.dtype, design.shift)
        flat_weights = (weights * self.scale).float().transpose(0, 1).flatten(1)
        scores = design.forward(flat_weights, flat_weights.shape[1])
        return scores.unflatten(1, (len(weights), -1)).transpose(0, 1).contiguous()

    def compute_scores(self, models: BatchedLinearWeights, rows: Rows | None = None) -> Tensor:
        """Compute x·weights + bias.

        Args:
            models: f linear models.
            rows: [n, d] features x; None uses the pool.

        Returns:
            [f, n, k] scores.
        """
        scores_at_mean = models.bias + self.mean[None] @ models.weights
        return self.compute_centered_scores(models.weights, rows).add_(scores_at_mean.float())

    def normalize_weights(
        self, weights: Tensor, scores: Tensor, class_prior: Tensor
    ) -> BatchedLinearWeights:
        """Convert weights to log-likelihood ratios, scaled to unit variance on the pool.

        The bias matches `class_prior` on the pool, and the logits of the prior are subtracted.

        Args:
            weights: [f, d, k] weights.
            scores: [f, m, k] their `compute_centered_scores` on the pool.
            class_prior: [f, k] the pool's class prior.

        Returns:
            The f normalized models.
        """
        prior_logits = self.task_type.to_logits(class_prior)[:, None]
        bias = match_class_prior(scores, class_prior, self.task_type) - prior_logits
        if self.task_type.uses_softmax:  # which is invariant to a common offset
            bias = bias - (class_prior[:, None] * bias).sum(2, keepdim=True)
        deviation = scores.square().mean((1, 2), keepdim=True).sqrt().double() + _EPSILON
        bias = bias - self.mean[None] @ weights.double()
        return BatchedLinearWeights(weights / deviation, bias / deviation)

    def _run_self_training(
        self,
        logits: Tensor,
        y: Tensor,
        class_prior: Tensor,
        degrees_of_freedom: Sequence[float],
        round_counts: list[int],
    ) -> Iterator[tuple[int, BatchedLinearWeights]]:
        """Relabel by the sum of the student's and the labeler's logits; yield at `round_counts`.

        The student's logits are approximate leave-one-out scores, which take each row's leverage to
        be the mean leverage, degrees_of_freedom/m.
        """
        anchor = None
        leverages = y.new_tensor(degrees_of_freedom) / self.row_count
        leverages = leverages.repeat_interleave(len(y) // len(leverages))[:, None, None]
        for round_count in range(round_counts[-1] + 1):
            weights, scores, whiten = self._fit_discriminant(
                y, self._build_right_hand_side(y), degrees_of_freedom
            )
            if round_count in round_counts:
                yield round_count, self.normalize_weights(weights, scores, class_prior)
            if round_count == round_counts[-1]:
                return
            left_out_scores = scores.addcmul_(whiten(y - y.mean(1, True)), leverages, value=-1)
            if anchor is None:
                student_labels = assign_labels(left_out_scores, class_prior, self.task_type)
                anchor = _ANCHOR_WEIGHT * self._calibrate_logits(logits, y, student_labels)
            y = assign_labels(left_out_scores.add_(anchor), class_prior, self.task_type)

    def _calibrate_logits(self, logits: Tensor, labels: Tensor, student_labels: Tensor) -> Tensor:
        """Smooth `logits` so that their mean confidence does not exceed the labels' agreement."""
        to_groups = self.task_type.group_probabilities
        probabilities = to_groups(self.task_type.to_probabilities(logits))
        agreement = (to_groups(student_labels) * to_groups(labels)).sum(3).mean((1, 2))
        overconfidence = probabilities.amax(3).mean((1, 2)) - agreement
        smoothing = (overconfidence / (1 - 1 / probabilities.shape[3])).clamp(_MIN_SMOOTHING, 1)
        return self._smooth_logits(logits, smoothing[:, None, None])

    def _smooth_logits(self, logits: Tensor, smoothing: Tensor) -> Tensor:
        """Apply label smoothing to the probabilities of `logits`, and return their logits."""
        uniform = self.task_type.get_uniform_probabilities(logits)
        probabilities = self.task_type.to_probabilities(logits)
        return self.task_type.to_logits(probabilities.lerp(uniform, smoothing))

    def _build_right_hand_side(self, y: Tensor) -> Tensor:
        centered = y - y.mean(1, keepdim=True)
        return self.equations.build_right_hand_side(centered.transpose(0, 1).flatten(1))

    def _fit_ridge(
        self, right_hand_side: Tensor, degrees_of_freedom: Sequence[float], labeler_count: int
    ) -> Tensor:
        """Return [f, d, k] weights. Each of `degrees_of_freedom` applies to an equal part of f."""
        parts = right_hand_side.chunk(len(degrees_of_freedom), 1)
        solutions = [
            self.equations.solve_with_spectrum(part, self._solve_for_penalty(degrees))
            for part, degrees in zip(parts, degrees_of_freedom, strict=True)
        ]
        weights = self.equations.recover_weights(torch.cat(solutions, 1)) / self.scale
        return weights.float().unflatten(1, (labeler_count, -1)).transpose(0, 1)

    def _solve_for_penalty(self, degrees_of_freedom: float) -> float:
        eigenvalues = self.eigenvalues
        if not len(eigenvalues):
            return 1.0

        def compute_residual(log_penalty: float) -> float:
            return (eigenvalues / (eigenvalues + math.exp(log_penalty))).sum() - degrees_of_freedom

        bounds = math.log(eigenvalues[0]) - 10, math.log(eigenvalues[-1] * len(eigenvalues)) + 10
        if degrees_of_freedom not in self._penalties:
            self._penalties[degrees_of_freedom] = math.exp(brentq(compute_residual, *bounds))
        return self._penalties[degrees_of_freedom]

    def _fit_discriminant(
        self, y: Tensor, right_hand_side: Tensor, degrees_of_freedom: Sequence[float]
    ) -> tuple[Tensor, Tensor, Whitener]:
        """Fit penalized LDA; return its weights, its scores and the whitening of [f, m, k] values.

        The weights are the ridge weights times (diag(mean y) − yᵀ·scores/m)⁻¹, which replaces the
        total covariance by the within-class covariance. The whitening multiplies by that matrix.
        """
        weights = self._fit_ridge(right_hand_side, degrees_of_freedom, len(y))
        mean = y.mean(1, keepdim=True)
        is_low_rank = y.shape[2] > 2 * weights.shape[1] and self.row_count > weights.shape[1]
        if self.task_type.uses_softmax and is_low_rank:
            weights, whiten = self._whiten_low_rank(weights, mean, right_hand_side)
            return weights, self.compute_centered_scores(weights), whiten
        scores, centered = self.compute_centered_scores(weights), y - mean
        if self.task_type.uses_softmax:
            covariance = torch.diag_embed(mean[:, 0] + _EPSILON)
            covariance = covariance - centered.mT @ scores / self.row_count
            identity = torch.eye(y.shape[2], dtype=torch.float64, device=y.device)
            inverse = blas.solve(covariance.double(), identity[None])
            inverse = (inverse - inverse.mean(2, keepdim=True)).float()
            return weights @ inverse, scores @ inverse, lambda values: values @ inverse
        variance = mean * (1 - mean) - (centered * scores).mean(1, keepdim=True)
        variance = variance.clamp(min=0) + _EPSILON
        return weights / variance, scores / variance, lambda values: values / variance

    def _whiten_low_rank(
        self, weights: Tensor, mean: Tensor, right_hand_side: Tensor
    ) -> tuple[Tensor, Whitener]:
        """Multiply by the inverse covariance (D − A·W)⁻¹ through a d × d system, for k > d.

        With A = yᵀ·X/m and the weights W, the Woodbury identity gives W·(D − A·W)⁻¹ = V, where
        (I − W·D⁻¹·A)·V = W·D⁻¹, and (D − A·W)⁻¹ = D⁻¹·(I + A·V).
        """
        diagonal = mean + _EPSILON
        cross = (right_hand_side * self.scale).unflatten(1, (len(weights), -1)).permute(1, 2, 0)
        cross, weights = cross / self.row_count, weights.double() / diagonal
        system = -weights @ cross
        system.diagonal(dim1=1, dim2=2).add_(1)
        solution = blas.solve(system, weights).float()

        def whiten(values: Tensor) -> Tensor:
            values.div_(diagonal).baddbmm_(values @ cross.float(), solution)
            return values.sub_(values.mean(2, keepdim=True))

        return solution - solution.mean(2, keepdim=True), whiten


def _repeat(values: Tensor, count: int, dim: int = 0) -> Tensor:
    return values if count == 1 else torch.cat([values] * count, dim)


def _find_repeated_logits(logits: Tensor, task_type: TaskType) -> Tensor:
    """Mask the [f, m, k] `logits` that occur in over 1% of the rows, as hard pseudolabels do.

    A threshold assigns all tied rows to one class, so it cannot match the class prior.
    """
    if task_type.uses_softmax:  # hash each row to one value
        factors = torch.arange(1, logits.shape[2] + 1, device=logits.device).sqrt()
        logits = (logits * factors).sum(2, keepdim=True)
    keys = logits.mT.contiguous()
    ordered = keys.sort().values
    counts = torch.searchsorted(ordered, keys, right=True) - torch.searchsorted(ordered, keys)
    return counts.mT > max(1, _MIN_TIED_FRACTION * keys.shape[2])
