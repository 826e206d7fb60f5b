"""Task types, and their conversions between scores, probabilities and labels."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

MIN_PROBABILITY = 1e-7
"""The lower bound that is applied to a probability before taking its logarithm."""
PADDING_SCORE = -1e30
"""The score of a row's padding in the loss of a choice task, where −∞ would give NaN."""


class TaskType(ABC):
    """The interpretation of a model's k outputs.

    The instances are `TaskType.BINARY` (one sigmoid output), `TaskType.MULTICLASS` (one softmax
    over the outputs), `TaskType.MULTILABEL` (a sigmoid for each output) and `TaskType.CHOICE` (one
    softmax over the scores of a row's choices, which are padded with −∞ to k columns).

    Code that is common to all types views the outputs as g groups of c mutually exclusive classes:
    one group of k classes for a softmax, and k groups of two classes for sigmoids.

    Attributes:
        name: The name in reports and stored files.
        uses_softmax: Whether the outputs are the classes of one softmax.
        max_curvature: An upper bound on the eigenvalues of the cross-entropy's Hessian.
        has_class_prior: Whether a column means the same in every row, so that it has a frequency.

    Examples:
        >>> TaskType.MULTICLASS.to_hard_targets(torch.tensor([[2.0, 0.0, 2.0]]))
        tensor([[0.5000, 0.0000, 0.5000]])
    """

    BINARY: ClassVar[TaskType]
    MULTICLASS: ClassVar[TaskType]
    MULTILABEL: ClassVar[TaskType]
    CHOICE: ClassVar[TaskType]

    name: ClassVar[str]
    uses_softmax: ClassVar[bool]
    max_curvature: ClassVar[float]
    has_class_prior: ClassVar[bool] = True

    def __repr__(self) -> str:
        return f"TaskType.{self.name.upper()}"

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (TaskType, self.name.upper())  # copies are the same instance

    def count_outputs(self, class_count: int) -> int:
        """Return the number of outputs, k, for `class_count` classes or labels."""
        return class_count

    def to_class_probabilities(self, probabilities: Tensor) -> Tensor:
        """Convert [n, k] `probabilities` to [n, classes], with a column for each class or label."""
        return probabilities

    def compute_residuals(self, scores: Tensor, regression_targets: Tensor) -> Tensor:
        """Compute the [n, k] errors of `scores` that least squares penalizes."""
        return scores - regression_targets

    def get_uniform_probabilities(self, scores: Tensor) -> Tensor:
        """Return the target of label smoothing, which broadcasts to [..., k] `scores`.

        It is the distribution that zero logits give, and is 0 on the padding of a choice task.
        """
        return self.to_probabilities(scores.new_zeros(scores.shape[-1]))

    @abstractmethod
    def to_probabilities(self, logits: Tensor) -> Tensor:
        """Convert [..., k] `logits` to [..., k] probabilities."""

    @abstractmethod
    def to_logits(self, probabilities: Tensor) -> Tensor:
        """Convert [..., k] `probabilities` to finite [..., k] logits; a softmax's have mean 0."""

    @abstractmethod
    def to_hard_targets(self, scores: Tensor) -> Tensor:
        """Convert [..., k] `scores` to [..., k] targets of 0 and 1; tied classes split the 1."""

    @abstractmethod
    def project_probabilities(self, values: Tensor) -> Tensor:
        """Return the valid [n, k] probabilities nearest to `values` in Euclidean distance."""

    @abstractmethod
    def normalize_probabilities(self, values: Tensor) -> Tensor:
        """Rescale [..., k] `values` in [0, 1] so that each group's probabilities sum to 1."""

    @abstractmethod
    def predict_indices(self, scores: Tensor) -> Tensor:
        """Convert [n, k] `scores` to [n] class indices, or to [n, k] label indicators."""

    @abstractmethod
    def encode_indices(self, class_indices: Tensor, output_count: int) -> Tensor:
        """Convert [n] class indices, or [n, k] label indicators, to float32 [n, k] targets."""

    @abstractmethod
    def find_tied_rows(self, scores: Tensor) -> Tensor:
        """Return the [n] mask of the rows whose [n, k] `scores` have no unique prediction."""

    @abstractmethod
    def compute_cross_entropy(self, logits: Tensor, probabilities: Tensor) -> Tensor:
        """Compute the [n] values −Σ q·log p for [n, k] `logits` of p and `probabilities` q."""

    @abstractmethod
    def group_logits(self, logits: Tensor) -> Tensor:
        """Convert [..., k] `logits` to [..., g, c] logits of a softmax over each group."""

    @abstractmethod
    def group_probabilities(self, probabilities: Tensor) -> Tensor:
        """Convert [..., k] `probabilities` to [..., g, c] values that sum to 1 in each group."""

    @abstractmethod
    def ungroup_probabilities(self, probabilities: Tensor) -> Tensor:
        """Convert grouped [..., g, c] `probabilities` back to [..., k]."""


class _Multiclass(TaskType):
    name = "multiclass"
    uses_softmax = True
    max_curvature = 0.5

    def to_probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1)

    def to_logits(self, probabilities: Tensor) -> Tensor:
        log_probabilities = probabilities.clamp(min=MIN_PROBABILITY).log_()
        return log_probabilities - log_probabilities.mean(-1, keepdim=True)

    def to_hard_targets(self, scores: Tensor) -> Tensor:
        is_maximum = (scores == scores.amax(-1, keepdim=True)).to(scores)
        return is_maximum.div_(is_maximum.sum(-1, keepdim=True).clamp_(min=1))

    def project_probabilities(self, values: Tensor) -> Tensor:
        ranks = torch.arange(1, values.shape[1] + 1, device=values.device)
        thresholds = (values.sort(1, descending=True).values.cumsum(1) - 1) / ranks
        return (values - thresholds.amax(1, keepdim=True)).clamp(min=0)

    def normalize_probabilities(self, values: Tensor) -> Tensor:
        return values / values.sum(-1, keepdim=True)

    def predict_indices(self, scores: Tensor) -> Tensor:
        return scores.argmax(1)

    def encode_indices(self, class_indices: Tensor, output_count: int) -> Tensor:
        values = torch.zeros(len(class_indices), output_count, device=class_indices.device)
        return values.scatter_(1, class_indices[:, None].long(), 1.0)

    def find_tied_rows(self, scores: Tensor) -> Tensor:
        return (scores == scores.amax(1, keepdim=True)).sum(1) > 1

    def compute_cross_entropy(self, logits: Tensor, probabilities: Tensor) -> Tensor:
        return -(probabilities * logits.log_softmax(1)).sum(1)

    def group_logits(self, logits: Tensor) -> Tensor:
        return logits.unsqueeze(-2)

    def group_probabilities(self, probabilities: Tensor) -> Tensor:
        return probabilities.unsqueeze(-2)

    def ungroup_probabilities(self, probabilities: Tensor) -> Tensor:
        return probabilities.squeeze(-2)


class _Choice(_Multiclass):
    name = "choice"
    has_class_prior = False

    def get_uniform_probabilities(self, scores: Tensor) -> Tensor:
        return self.to_probabilities(scores.masked_fill(scores > PADDING_SCORE / 2, 0))

    def compute_residuals(self, scores: Tensor, regression_targets: Tensor) -> Tensor:
        is_choice = scores > PADDING_SCORE
        residuals = (scores - regression_targets).where(is_choice, 0)
        mean = residuals.sum(1, keepdim=True) / is_choice.sum(1, keepdim=True)
        return (residuals - mean) * is_choice

    def compute_cross_entropy(self, logits: Tensor, probabilities: Tensor) -> Tensor:
        return super().compute_cross_entropy(logits.clamp(min=PADDING_SCORE), probabilities)


class _Multilabel(TaskType):
    name = "multilabel"
    uses_softmax = False
    max_curvature = 0.25

    def to_probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def to_logits(self, probabilities: Tensor) -> Tensor:
        return probabilities.logit(MIN_PROBABILITY)

    def to_hard_targets(self, scores: Tensor) -> Tensor:
        return scores.sign().add_(1).div_(2)

    def project_probabilities(self, values: Tensor) -> Tensor:
        return values.clamp(0, 1)

    def normalize_probabilities(self, values: Tensor) -> Tensor:
        return values

    def predict_indices(self, scores: Tensor) -> Tensor:
        return (scores > 0).long()

    def encode_indices(self, class_indices: Tensor, output_count: int) -> Tensor:
        return class_indices.reshape(len(class_indices), output_count).float()

    def find_tied_rows(self, scores: Tensor) -> Tensor:
        return (scores == 0).any(1)

    def compute_cross_entropy(self, logits: Tensor, probabilities: Tensor) -> Tensor:
        losses = functional.binary_cross_entropy_with_logits(
            logits, probabilities, reduction="none"
        )
        return losses.sum(1)

    def group_logits(self, logits: Tensor) -> Tensor:
        return torch.stack([torch.zeros_like(logits), logits], -1)

    def group_probabilities(self, probabilities: Tensor) -> Tensor:
        return torch.stack([1 - probabilities, probabilities], -1)

    def ungroup_probabilities(self, probabilities: Tensor) -> Tensor:
        return probabilities[..., 1]


class _Binary(_Multilabel):
    """A single sigmoid output, which is positive for the second of two classes."""

    name = "binary"

    def count_outputs(self, class_count: int) -> int:
        return 1

    def to_class_probabilities(self, probabilities: Tensor) -> Tensor:
        return torch.cat([1 - probabilities, probabilities], 1)

    def predict_indices(self, scores: Tensor) -> Tensor:
        return super().predict_indices(scores)[:, 0]


TaskType.BINARY = _Binary()
TaskType.MULTICLASS = _Multiclass()
TaskType.MULTILABEL = _Multilabel()
TaskType.CHOICE = _Choice()
