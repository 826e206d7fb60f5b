"""Row sharding and collective operations among the processes of one job.

Every process holds the same data and runs the same code. A pass over rows covers `get_shard(n)`,
and `all_reduce_sum` or `all_gather_rows` then gives every process the full result. No row is padded
or repeated.
"""

from dataclasses import dataclass
from typing import Any

lazy import torch
lazy from torch import Tensor

lazy from w2s_torch.utils.devices import get_default_device
lazy from w2s_torch.utils.lightning_setup import FixedRankEnvironment

type _Device = torch.device  # evaluated lazily; `dataclass` evaluates a field's own annotation


@dataclass(frozen=True)
class ProcessGroup:
    """The processes that share one job, as seen from one of them.

    With `world_size > 1` it stands for torch's default process group, which `launcher.launch`
    initializes, and every process must call the same collective operations in the same order.
    With `world_size == 1` they return their input.

    Attributes:
        rank: The index of this process. Only rank 0 writes files and runs callbacks.
        world_size: The number of processes.
        assigned_device: The device that the launcher assigned to this process, if any.

    Examples:
        >>> ProcessGroup(rank=1, world_size=2).get_shard(5)
        slice(2, 5, None)
    """

    rank: int = 0
    world_size: int = 1
    assigned_device: _Device | None = None

    @property
    def device(self) -> torch.device:
        """The assigned device, or else the current accelerator, or else the CPU."""
        return self.assigned_device or get_default_device()

    def get_shard(self, row_count: int) -> slice:
        """Return this process's contiguous, possibly empty, slice of `row_count` rows."""
        return slice(
            row_count * self.rank // self.world_size, row_count * (self.rank + 1) // self.world_size
        )

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        """Sum a tensor over the processes.

        Args:
            tensor: This process's term, of the same shape on every process. It is not modified.

        Returns:
            The sum, on the device of `tensor`.
        """
        if self.world_size == 1:
            return tensor
        total = tensor.detach().to(self.device, copy=True).contiguous()
        torch.distributed.all_reduce(total)
        return total.to(tensor.device)

    def all_gather_rows(self, shard_rows: Tensor, row_count: int) -> Tensor:
        """Concatenate the shards of all processes.

        Args:
            shard_rows: [shard size, ...] values of the rows in `get_shard(row_count)`.
            row_count: The total number of rows.

        Returns:
            The [row_count, ...] values, in row order.
        """
        if self.world_size == 1:
            return shard_rows
        rows = shard_rows.new_zeros((row_count, *shard_rows.shape[1:]))
        rows[self.get_shard(row_count)] = shard_rows
        return self.all_reduce_sum(rows)

    def broadcast[T](self, value: T) -> T:
        """Return the `value` of rank 0, which must be picklable."""
        values = [value]
        if self.world_size > 1:
            torch.distributed.broadcast_object_list(values, src=0, device=self.device)
        return values[0]

    def barrier(self) -> None:
        """Block until every process has called this method."""
        if self.world_size > 1:
            self.all_reduce_sum(torch.zeros(1)).item()

    def get_trainer_settings(self, *, ddp: bool = True) -> dict[str, Any]:
        """Return the keyword arguments that place a Lightning `Trainer` in this group.

        The trainer starts no process and reads no cluster variable. Each process is presented as
        a node with one device, so it does not need to see the devices of the others.

        Args:
            ddp: If false, the trainer runs on this process's device alone.

        Returns:
            `plugins`, a list; `accelerator` and `devices` if a device is assigned; and `strategy`
            and `num_nodes` if `ddp` is true and `world_size > 1`.
        """
        settings: dict[str, Any] = {"plugins": [FixedRankEnvironment()]}
        if device := self.assigned_device:
            settings["accelerator"] = device.type
            settings["devices"] = 1 if device.index is None else [device.index]
        if ddp and self.world_size > 1:
            settings["plugins"] = [FixedRankEnvironment(self.rank)]
            settings |= {"strategy": "ddp", "num_nodes": self.world_size}
        return settings


SINGLE_PROCESS = ProcessGroup()
"""The default group: one process that handles all rows."""
