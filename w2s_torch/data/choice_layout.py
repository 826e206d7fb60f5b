"""Conversions between one value for each choice and a padded row of values for each question."""

import math

import torch
from torch import Tensor

from w2s_torch.utils.devices import transfer_indices


class ChoiceLayout:
    """The arrangement of the N choices of n questions.

    In the flat form, [N, ...], the choices of each question are consecutive. In the padded form,
    [n, k, ...], they fill the first columns of its row, and the other columns are padding.

    Args:
        counts: [n] the number of choices of each question.
        width: k; by default the largest count.

    Attributes:
        mask: [n, k] False for padding.
        question_indices: [N] the question of each choice.

    Examples:
        >>> ChoiceLayout(torch.tensor([2, 1])).pad(torch.tensor([1, 2, 3]), 0)
        tensor([[1, 2],
                [3, 0]])
    """

    def __init__(self, counts: Tensor, width: int | None = None) -> None:
        self.counts = counts
        self.width = width or (int(counts.max()) if len(counts) else 1)
        self.mask = torch.arange(self.width) < counts[:, None]
        self.question_indices = torch.repeat_interleave(counts)
        self._starts = counts.cumsum(0) - counts
        self._padded_indices = self.mask.flatten().nonzero()[:, 0]  # a mask would synchronize

    def __len__(self) -> int:
        return len(self.counts)

    def select(self, questions: slice | Tensor) -> tuple[ChoiceLayout, Tensor]:
        """Return the layout of some `questions`, and the flat indices of their choices."""
        layout = ChoiceLayout(self.counts[questions], self.width)
        return layout, (self._starts[questions, None] + torch.arange(self.width))[layout.mask]

    def pad(self, values: Tensor, padding: float) -> Tensor:
        """Convert [N, ...] `values` to [n, k, ...]. The result is differentiable."""
        padded = values.new_full((self.mask.numel(), *values.shape[1:]), padding)
        padded[transfer_indices(self._padded_indices, values.device)] = values
        return padded.unflatten(0, self.mask.shape)

    def flatten(self, values: Tensor) -> Tensor:
        """Convert [n, k, ...] `values` to [N, ...]."""
        return values.flatten(0, 1)[transfer_indices(self._padded_indices, values.device)]

    def expand(self, values: Tensor) -> Tensor:
        """Repeat each question's [n, ...] `values` for each of its choices, as [N, ...]."""
        return values[transfer_indices(self.question_indices, values.device)]

    def compute_means(self, values: Tensor) -> Tensor:
        """Compute the [n, c] mean over each question's choices of [N, c] `values`."""
        sums = values.new_zeros(len(self), values.shape[1])
        sums.index_add_(0, transfer_indices(self.question_indices, values.device), values)
        return sums / transfer_indices(self.counts[:, None], values.device)

    def center(self, values: Tensor) -> Tensor:
        """Subtract from [N, c] `values` their mean over each question's choices."""
        return values - self.expand(self.compute_means(values))

    def log_softmax(self, scores: Tensor) -> Tensor:
        """Compute the [N, 1] log-softmax of [N, 1] `scores` over each question's choices."""
        return self.flatten(self.pad(scores, -math.inf).log_softmax(1))
