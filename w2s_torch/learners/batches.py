"""The training batches of gradient descent, as a function of the seed and the update count."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from w2s_torch.data.rows import iter_slices
from w2s_torch.data.targets import Targets
from w2s_torch.solvers import GradientDescent
from w2s_torch.utils.distributed import ProcessGroup


class TrainingBatch:
    """The argument of `training_step`. It is not a collection, so Lightning does not convert it.

    Attributes:
        inputs: The inputs of this process's shard of the batch.
        targets: The targets of the whole batch, with weights whose mean over all rows is 1.
        indices: [b] indices of the rows of the whole batch.
        update_size: The number of rows in the update that the batch belongs to.
    """

    def __init__(self, inputs: Any, targets: Targets, indices: Tensor, update_size: int) -> None:
        self.inputs, self.targets, self.indices = inputs, targets, indices
        self.update_size = update_size

    def __len__(self) -> int:
        return len(self.indices)


class BatchLoader:
    """Iterates over the batches that remain in the current epoch.

    Its position is `update_count` alone, so a resumed fit reads each remaining row once. Every
    process gets every batch, and reads the inputs of its own shard.

    Args:
        load_inputs: Maps a sequence of row index tensors to their inputs.
        targets: The targets of all rows, on the training device.
        solver: Gives the seed, the batch size and the held-out fraction.
        batches_per_update: The trainer's `accumulate_grad_batches`.
        group: The processes that share each batch.

    Attributes:
        update_count: The number of finished updates. The owner advances it.
        update_size: The number of rows in a full update.
    """

    def __init__(
        self,
        load_inputs: Callable[[Sequence[Tensor]], Iterator[Any]],
        targets: Targets,
        solver: GradientDescent,
        batches_per_update: int,
        group: ProcessGroup,
    ) -> None:
        self._load_inputs, self.targets, self.group = load_inputs, targets, group
        self.seed, self.batches_per_update, self.update_count = solver.seed, batches_per_update, 0
        order = torch.randperm(len(targets), generator=torch.Generator().manual_seed(solver.seed))
        held_out_count = min(math.ceil(solver.holdout * len(targets)), len(targets) - 1)
        self.held_out_indices, self.indices = order[:held_out_count], order[held_out_count:]
        self.batch_size = min(solver.batch_size or len(self.indices), len(self.indices))
        self.update_size = min(self.batch_size * batches_per_update, len(self.indices))
        self.updates_per_epoch = math.ceil(len(self.indices) / self.update_size)

    def __len__(self) -> int:
        return math.ceil(len(self.indices) / self.batch_size)

    def __iter__(self) -> Iterator[TrainingBatch]:
        epoch, update_index = divmod(self.update_count, self.updates_per_epoch)
        generator = torch.Generator().manual_seed(hash((self.seed, epoch)) % 2**32)
        order = self.indices[torch.randperm(len(self.indices), generator=generator)]
        yield from self.load_batches(order[update_index * self.update_size :], self.batch_size)

    def load_batches(self, indices: Tensor, batch_size: int) -> Iterator[TrainingBatch]:
        """Yield the rows `indices` in order, `batch_size` at a time."""
        slices, targets = list(iter_slices(len(indices), batch_size)), self.targets.select(indices)
        batches = indices.split(batch_size)
        all_inputs = self._load_inputs([self._select_shard(batch) for batch in batches])
        for rows, batch, inputs in zip(slices, batches, all_inputs, strict=True):
            remaining_count = len(indices) - rows.start // self.update_size * self.update_size
            update_size = min(self.update_size, remaining_count)
            yield TrainingBatch(inputs, targets.select(rows), batch, update_size)

    def _select_shard(self, indices: Tensor) -> Tensor:
        """An empty shard reads one row, whose score is discarded, so that DDP gets gradients."""
        if self.group.world_size == 1:
            return indices
        shard = indices[self.group.get_shard(len(indices))]
        return shard if len(shard) else indices[:1]
