"""Methods that select or weight the pool's rows, and then fit the student once."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from w2s_torch.data.rows import Rows, iter_slices
from w2s_torch.data.task import Task
from w2s_torch.learners import Learner
from w2s_torch.loop.method import Method, MethodInput, MethodOutput
from w2s_torch.loop.methods.sampling import sample_indices, select_lowest
from w2s_torch.solvers import FeatureDesign
from w2s_torch.solvers.weak_losses import check_fraction
from w2s_torch.utils import blas, memory
from w2s_torch.utils.distributed import SINGLE_PROCESS, ProcessGroup
from w2s_torch.utils.errors import WARNING_PREFIX, InputError, check_count
from w2s_torch.utils.progress import track_progress

_MAX_SEARCH_ROWS = 50_000
_BLOCK_VALUES = 2**24


@dataclass(frozen=True)
class Filter(Method):
    """Fit the student on the pool rows with the lowest noise scores.

    Attributes:
        keep: The fraction of the rows to keep. The row count is rounded up.
        per_class: Keep that fraction of each pseudolabel's rows, so that no class is dropped.

    Raises:
        InputError: `keep` is outside (0, 1].
    """

    stored_name = "Filter"

    keep: float = 0.5
    per_class: bool = False

    def __post_init__(self) -> None:
        check_fraction("keep", self.keep, zero_allowed=False)

    def check_task(self, task: Task) -> None:
        """Raise `InputError` if `per_class` is set and `task` is a choice task."""
        if self.per_class:
            _require_class_prior("method.per_class=true", task)

    @abstractmethod
    def compute_noise_scores(self, inputs: MethodInput) -> Tensor:
        """Compute [m] scores, which are low for the pool rows with reliable pseudolabels."""

    def fit_student(self, inputs: MethodInput, strong: Learner) -> MethodOutput:
        """Fit `strong` on `select_rows`, and report their count; see `Method.fit_student`."""
        with inputs.runner.measure_time("filter"):
            indices = self.select_rows(inputs)
        rows, targets = inputs.pool.strong.select(indices), inputs.targets.select(indices)
        student = inputs.runner.fit("student", strong, rows, targets)
        labels = inputs.teacher_predictions.class_indices
        has_classes = labels.ndim == 1 and inputs.task.type.has_class_prior
        dropped_count = has_classes and len(labels.unique()) - len(labels[indices].unique())
        note = (
            f"{WARNING_PREFIX}The filter kept no row of {dropped_count} of the classes. "
            "Set per_class=true to keep every class."
        )
        return MethodOutput(student, {"kept": len(indices)}, notes=(note,) if dropped_count else ())

    def select_rows(self, inputs: MethodInput) -> Tensor:
        """Return the sorted indices of the pool rows to keep. Ties are broken at random."""
        self.check_task(inputs.task)
        labels = inputs.teacher_predictions.class_indices if self.per_class else None
        return select_lowest(self.compute_noise_scores(inputs), self.keep, labels)


@dataclass(frozen=True)
class MostConfident(Filter):
    """Keep the rows with the highest teacher confidence, max w, averaged over multiple labels."""

    stored_name = "MostConfident"

    def compute_noise_scores(self, inputs: MethodInput) -> Tensor:
        """Compute the negative teacher confidence.

        Args:
            inputs: The teacher's predictions for the m pool rows.

        Returns:
            [m] noise scores.

        Raises:
            InputError: The confidence is constant, and `keep` is below 1.
        """
        targets = inputs.teacher_predictions.to_targets("soft")
        confidence = targets.task_type.group_probabilities(targets.values).amax(2).mean(1)
        if len(confidence) > 1 and self.keep < 1 and confidence.min() == confidence.max():
            raise InputError(
                "method=most_confident cannot rank the rows: the teacher's confidence is constant. "
                "Give weak_probs instead of weak_label, or use method=cut_statistic."
            )
        return -confidence


@dataclass(frozen=True)
class CutStatistic(Filter):
    """Keep the rows whose strong-view neighbors have the same pseudolabel (Lang et al., 2022).

    A row's nearest neighbors have the weights v = 1/(1 + distance), and J sums the weights of those
    with another pseudolabel. With P the frequency of the row's class, its noise score is
    (J − (1 − P)·Σv)/√(P(1 − P)·Σv²), averaged over the labels of a multilabel task.

    Attributes:
        neighbours: The number of neighbors; see `find_nearest_neighbors`.

    Raises:
        InputError: `neighbours` is not a positive integer.
    """

    stored_name = "CutStatistic"

    neighbours: int = 20
    requires_features: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("neighbours", self.neighbours)

    def check_task(self, task: Task) -> None:
        """Raise `InputError` if `task` is a choice task."""
        _require_class_prior("method=cut_statistic", task)

    def compute_noise_scores(self, inputs: MethodInput) -> Tensor:
        """Compute the [m] cut statistics of the pool rows."""
        labels = inputs.teacher_predictions.class_indices.reshape(len(inputs.pool), -1)
        distances, neighbors = find_nearest_neighbors(
            inputs.pool.strong, self.neighbours, inputs.runner.group, inputs.runner.data_device
        )
        weights = 1 / (1 + distances.double())
        total = weights.new_zeros(len(labels))
        for label in labels.T:
            frequency = label.bincount()[label].double() / len(label)
            cut = (weights * (label[neighbors] != label[:, None])).sum(1)
            expected_cut = (1 - frequency) * weights.sum(1)
            variance = frequency * (1 - frequency) * weights.square().sum(1)
            total += torch.where(variance > 0, (cut - expected_cut) / variance.sqrt(), 0)
        return total / labels.shape[1]


@dataclass(frozen=True)
class Balanced(Method):
    """Weight the rows so that every pseudolabel that occurs has the same total weight."""

    stored_name = "Balanced"

    def check_task(self, task: Task) -> None:
        """Raise `InputError` if `task` is multilabel, or a choice task."""
        _require_class_prior("method=balanced", task)
        if task.multilabel:
            raise InputError(
                "method=balanced requires one class for each row: row weights cannot balance a "
                "multilabel task. Use method=self_training or strong=auto."
            )

    def fit_student(self, inputs: MethodInput, strong: Learner) -> MethodOutput:
        """Fit `strong` with the row weights m/(number of classes · count of the row's class).

        Args:
            inputs: The teacher's predictions for the m pool rows.
            strong: The unfitted strong learner.

        Returns:
            The fitted student.

        Raises:
            InputError: The task is multilabel, or a choice task.
        """
        self.check_task(inputs.task)
        labels = inputs.teacher_predictions.class_indices
        counts = labels.bincount().double()
        weights = len(labels) / (counts.count_nonzero() * counts[labels])
        targets = replace(inputs.targets, weights=weights)
        return MethodOutput(inputs.runner.fit("student", strong, inputs.pool.strong, targets))


def _require_class_prior(setting: str, task: Task) -> None:
    if not task.type.has_class_prior:
        raise InputError(
            f"{setting} groups the rows by class, and a choice task has no classes: the index of "
            "a choice means nothing. Use method=most_confident or method=self_training."
        )


def find_nearest_neighbors(
    rows: Rows,
    neighbor_count: int,
    group: ProcessGroup = SINGLE_PROCESS,
    device: torch.device | None = None,
) -> tuple[Tensor, Tensor]:
    """Find each row's nearest other rows, after standardizing columns of mixed scales.

    Args:
        rows: [m, d] features. With over 50,000 rows, a random 50,000 are searched.
        neighbor_count: The number of neighbors, which is limited to m − 1.
        group: The processes that share the queries.
        device: The device of the search and of its results; None uses that of `rows`.

    Returns:
        The Euclidean distances and the row indices, each [m, neighbor_count].

    Raises:
        InputError: The searched rows do not fit in memory.
    """
    design = FeatureDesign(rows, device, group).standardize(center=True)
    row_count, device = len(design), design.device
    key_indices = sample_indices(row_count, _MAX_SEARCH_ROWS).to(device)
    byte_count = 16 * len(key_indices) * design.feature_count
    memory.require_memory(byte_count, "The nearest-neighbor search", "Use fewer features.", device)
    design = design.with_options(shift=design.compute_mean(torch.ones(row_count, device=device)))
    keys, neighbor_count = design.read_rows(key_indices), min(neighbor_count, len(key_indices) - 1)
    key_norms = keys.square().sum(1)
    key_of_row = key_indices.new_full((row_count,), -1)
    key_of_row[key_indices] = torch.arange(len(keys), device=device)
    distances = [keys.new_zeros(0, neighbor_count)]
    neighbors = [key_indices.new_zeros(0, neighbor_count)]
    batches = list(iter_slices(group.get_shard(row_count), _BLOCK_VALUES // len(keys)))
    for batch in track_progress(batches, "Neighbors"):
        queries, own_keys = design.read_rows(batch), key_of_row[batch]
        offsets = blas.matmul(-2 * queries, keys.T).add_(key_norms)  # distance² − |query|²
        searched_queries = (own_keys >= 0).nonzero()[:, 0]
        offsets[searched_queries, own_keys[searched_queries]] = torch.inf
        min_offsets, nearest_keys = offsets.topk(neighbor_count, largest=False)
        distances.append((min_offsets + queries.square().sum(1, keepdim=True)).clamp(min=0).sqrt())
        neighbors.append(key_indices[nearest_keys])
    return (
        group.all_gather_rows(torch.cat(distances), row_count),
        group.all_gather_rows(torch.cat(neighbors), row_count),
    )
