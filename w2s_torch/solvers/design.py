"""The design interface: a differentiable map from weights to the scores of the training rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import cached_property

import torch
from torch import Tensor

from w2s_torch.data.rows import Index, iter_slices
from w2s_torch.solvers.linalg import draw_gaussian
from w2s_torch.utils.distributed import SINGLE_PROCESS, ProcessGroup

type VjpFunction = Callable[[Tensor], Tensor]


class Design(ABC):
    """A map from one tensor of weights to the [n, k] scores of n rows.

    A subclass implements `__len__`, `zeros` and `evaluate`. The other methods shard the rows across
    processes and return the full result on each, so solvers do not depend on the world size.

    Attributes:
        linear: Whether the scores are linear in the weights.
        batch_size: The number of rows that a full pass evaluates at once.
        dtype: The dtype of the computation.
        group: The processes that share the rows.
    """

    linear: bool = True
    batch_size: int = 256
    dtype: torch.dtype = torch.float32
    group: ProcessGroup = SINGLE_PROCESS

    @cached_property
    def device(self) -> torch.device:
        """The device of the computation; that of `zeros` unless a subclass assigns it."""
        return self.zeros(1).device

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def zeros(self, outputs: int) -> Tensor:
        """Return the initial, all-zero weights for `outputs` score columns."""

    @abstractmethod
    def evaluate(self, weights: Tensor, rows: Index) -> tuple[Tensor, VjpFunction]:
        """Compute the scores of a batch and their vector-Jacobian product (VJP) function.

        Args:
            weights: Weights in the shape of `zeros`.
            rows: A slice or [b] row indices.

        Returns:
            The [b, k] scores, and a function from a [b, k] residual r to ∇ Σ r·scores.
        """

    def iter_local_slices(self) -> Iterable[slice]:
        """Return the batch slices that cover this process's shard of the rows."""
        return iter_slices(self.group.get_shard(len(self)), self.batch_size)

    def forward(self, weights: Tensor, outputs: int) -> Tensor:
        """Compute the scores of all rows.

        Args:
            weights: Weights in the shape of `zeros`.
            outputs: The number of score columns, k.

        Returns:
            [n, k] scores.
        """
        batches = [self.evaluate(weights, rows)[0] for rows in self.iter_local_slices()]
        return self._gather_scores(batches, len(self), outputs)

    def backward(self, residual: Tensor) -> Tensor:
        """Apply the transpose of a linear design's `forward`.

        Args:
            residual: [n, k] gradient with respect to the scores.

        Returns:
            The gradient with respect to the weights, in the shape of `zeros`.
        """
        initial_weights = self.zeros(residual.shape[1])
        gradient = torch.zeros_like(initial_weights)
        for rows in self.iter_local_slices():
            gradient += self.evaluate(initial_weights, rows)[1](residual[rows].to(self.dtype))
        return self.group.all_reduce_sum(gradient)

    def evaluate_minibatch(
        self, weights: Tensor, rows: Tensor, outputs: int
    ) -> tuple[Tensor, VjpFunction]:
        """Run `evaluate` with the batch sharded across processes.

        Args:
            weights: Weights in the shape of `zeros`.
            rows: [b] row indices, equal on all processes.
            outputs: The number of score columns, k.

        Returns:
            The [b, k] scores, and a VJP function that sums over processes.
        """
        if self.group.world_size == 1:
            return self.evaluate(weights, rows)
        shard = self.group.get_shard(len(rows))
        if shard.start == shard.stop:
            zero_gradient = torch.zeros_like(weights)
            return self._gather_scores([], len(rows), outputs), lambda _: self.group.all_reduce_sum(
                zero_gradient
            )
        scores, vjp = self.evaluate(weights, rows[shard])
        return (
            self._gather_scores([scores], len(rows), outputs),
            lambda residual: self.group.all_reduce_sum(vjp(residual[shard])),
        )

    def compute_total_variance(self, row_weights: Tensor, outputs: int, center: bool) -> float:
        """Estimate Σ wᵢ·|xᵢ − mean|², the scale of the default penalties.

        The base class uses Hutchinson's trace estimator with four Gaussian vectors.

        Args:
            row_weights: [n] weights w.
            outputs: The number of score columns, k.
            center: If false, use 0 in place of the weighted mean.

        Returns:
            The weighted total variance, averaged over the outputs.
        """
        random_vectors = draw_gaussian((4, len(self), outputs), row_weights)
        total = 0.0
        for vector in random_vectors * row_weights.sqrt()[:, None]:
            residual = center_residual(vector, row_weights) if center else vector
            total += float(self.backward(residual).square().sum())
        return total / (len(random_vectors) * outputs)

    def _gather_scores(self, batches: list[Tensor], row_count: int, outputs: int) -> Tensor:
        batches = batches or [torch.zeros(0, outputs, dtype=self.dtype, device=self.device)]
        return self.group.all_gather_rows(
            batches[0] if len(batches) == 1 else torch.cat(batches), row_count
        )


def compute_weighted_mean(values: Tensor, row_weights: Tensor) -> Tensor:
    """Compute Σ wᵢ·valuesᵢ / Σ wᵢ.

    Args:
        values: [n] or [n, k] values.
        row_weights: [n] weights w.

    Returns:
        A scalar or [k] tensor.
    """
    return (row_weights / row_weights.sum()).to(values) @ values


def center_residual(residual: Tensor, row_weights: Tensor) -> Tensor:
    """Apply the transpose of weighted centering, so that `backward` acts on centered rows.

    Args:
        residual: [n, k] values r.
        row_weights: [n] weights w.

    Returns:
        The [n, k] values rᵢ − wᵢ·Σr / Σw.
    """
    normalized_weights = (row_weights / row_weights.sum()).to(residual)
    return torch.addcmul(residual, normalized_weights[:, None], residual.sum(0), value=-1)
