"""Published losses for training on a weak teacher's pseudolabels.

p is the student's probability vector and w is the teacher's; a bar denotes a detached value. The
labels of a multilabel task are independent binary problems, whose losses are summed.
"""

from dataclasses import dataclass, replace

from torch import Tensor

from w2s_torch.data.targets import Targets
from w2s_torch.data.task_type import MIN_PROBABILITY, PADDING_SCORE
from w2s_torch.solvers.class_prior import assign_labels
from w2s_torch.solvers.losses import CrossEntropy, Loss
from w2s_torch.utils.errors import InputError


@dataclass(frozen=True)
class Confidence(Loss):
    """Cross-entropy to (1 − a)·w + a·h̄: the auxiliary confidence loss of Burns et al. (2023).

    h is the student's hard label, after an offset that matches the teacher's class prior on the
    batch. For two classes that is the published threshold. Here a rises linearly to `weight`.
    In openai/weak-to-strong it rises to `weight`·`warmup`, and then jumps to `weight`.
    A choice task has no class prior, and so no offset.

    Attributes:
        weight: The final value of a, in [0, 1].
        warmup: The fraction of training over which a rises from 0.

    Raises:
        InputError: `weight` or `warmup` is outside [0, 1].
    """

    stored_name = "Confidence"

    weight: float = 0.5
    warmup: float = 0.1

    def __post_init__(self) -> None:
        check_fraction("weight", self.weight)
        check_fraction("warmup", self.warmup)

    def __call__(self, scores: Tensor, targets: Targets, progress: float = 1.0) -> Tensor:
        """Compute the [b] losses of the [b, k] logits `scores` at the given `progress`."""
        weight = self.weight * (progress / self.warmup if progress < self.warmup else 1.0)
        student_labels = assign_labels(scores.detach(), targets.values.mean(0), targets.task_type)
        mixed_values = targets.values.lerp(student_labels.to(targets.values), weight)
        return CrossEntropy()(scores, replace(targets, values=mixed_values))


@dataclass(frozen=True)
class Product(Loss):
    """Cross-entropy to the normalized product w·p̄ (Burns et al., 2023)."""

    stored_name = "Product"

    def __call__(self, scores: Tensor, targets: Targets, progress: float = 1.0) -> Tensor:
        """Compute the [b] losses of the [b, k] logits `scores`."""
        log_p, w = _group_distributions(scores, targets)
        return -((w.log() + log_p.detach()).softmax(2) * log_p).sum((1, 2))


@dataclass(frozen=True)
class ReverseKL(Loss):
    """KL(p ‖ w) (Mulgund & Pabbaraju, 2025), with w clamped to at least 10⁻⁷."""

    stored_name = "ReverseKL"

    def __call__(self, scores: Tensor, targets: Targets, progress: float = 1.0) -> Tensor:
        """Compute the [b] losses of the [b, k] logits `scores`."""
        log_p, w = _group_distributions(scores, targets)
        return (log_p.exp() * (log_p - w.clamp(min=MIN_PROBABILITY).log())).sum((1, 2))


@dataclass(frozen=True)
class Entropy(Loss):
    """(1 − weight)·cross-entropy + weight·H(p), differentiated through both factors of H.

    EleutherAI/w2s has the same value after its warm-up, but detaches p in the target. The entropy
    term then has zero gradient, so that code trains on cross-entropy scaled by 1 − weight.

    Attributes:
        weight: The coefficient of H(p). It is constant: there is no warm-up.

    Raises:
        InputError: `weight` is outside [0, 1].
    """

    stored_name = "Entropy"

    weight: float = 0.5

    def __post_init__(self) -> None:
        check_fraction("weight", self.weight)

    def __call__(self, scores: Tensor, targets: Targets, progress: float = 1.0) -> Tensor:
        """Compute the [b] losses of the [b, k] logits `scores`."""
        log_p, w = _group_distributions(scores, targets)
        return -(((1 - self.weight) * w + self.weight * log_p.exp()) * log_p).sum((1, 2))


@dataclass(frozen=True)
class Window(Loss):
    """Cross-entropy on the rows where the student's confidence is low (EleutherAI).

    With c classes, a row is included if max p < 1/c + 2·radius·(1 − 1/c). For two classes that is
    max p < ½ + radius.

    Attributes:
        radius: The half-width of the window, in (0, 0.5].

    Raises:
        InputError: `radius` is outside (0, 0.5].
    """

    stored_name = "Window"

    radius: float = 0.15

    def __post_init__(self) -> None:
        check_fraction("radius", self.radius, maximum=0.5, zero_allowed=False)

    def __call__(self, scores: Tensor, targets: Targets, progress: float = 1.0) -> Tensor:
        """Compute the [b] losses of the [b, k] logits `scores`."""
        log_p, w = _group_distributions(scores, targets)
        uniform = 1 / (log_p > PADDING_SCORE / 2).sum(2).to(log_p)
        is_in_window = log_p.detach().amax(2).exp() < uniform + 2 * self.radius * (1 - uniform)
        return -((w * log_p).sum(2) * is_in_window).sum(1)


def _group_distributions(scores: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
    """Return log p and w, each [b, groups, classes]."""
    log_p = targets.task_type.group_logits(scores).log_softmax(2)
    return log_p, targets.task_type.group_probabilities(targets.values)


def check_fraction(
    key: str, value: object, maximum: float = 1.0, zero_allowed: bool = True
) -> None:
    """Validate that a setting is a number from 0 to `maximum`.

    Args:
        key: The parameter name for the error message.
        value: The setting.
        maximum: The inclusive upper bound.
        zero_allowed: Accept 0.

    Raises:
        InputError: `value` is not a number in that range.
    """
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if not (is_number and 0 <= value <= maximum and (value or zero_allowed)):  # type: ignore[operator]
        relation = "at least" if zero_allowed else "above"
        raise InputError(f"{key}={value} must be a number {relation} 0 and at most {maximum:g}.")
