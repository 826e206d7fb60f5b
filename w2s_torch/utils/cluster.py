"""The ranks that torchrun, srun or the user assign to this process. Reading them needs no torch."""

import os
from collections.abc import Mapping
from typing import Any

from w2s_torch.utils.errors import InputError, check_choice, check_count

_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),  # a batch script has no step
)


def check_layout(trainer: Mapping[str, Any]) -> None:
    """Validate the `devices`, `num_nodes` and `strategy` of trainer settings.

    Raises:
        InputError: A value is invalid on any hardware, or `num_nodes` contradicts torchrun.
    """
    devices, node_count = trainer.get("devices", 1), trainer.get("num_nodes", 1)
    if devices not in ("auto", -1) and not hasattr(devices, "__len__"):
        check_count("trainer.devices", devices)
    check_count("trainer.num_nodes", node_count)
    check_choice("trainer.strategy", trainer.get("strategy", "auto"), ("auto", "ddp"))
    if node_count not in (1, launched_count := get_layout(trainer)[1]):
        raise InputError(
            f"trainer.num_nodes={node_count}, but torchrun has --nnodes={launched_count}. "
            "Omit trainer.num_nodes."
        )


def get_layout(trainer: Mapping[str, Any]) -> tuple[Any, int]:
    """Return Lightning's `devices` and `num_nodes`. torchrun's values replace the default of 1."""
    devices, node_count = trainer.get("devices", 1), trainer.get("num_nodes", 1)
    if "TORCHELASTIC_RUN_ID" in os.environ:
        local_world_size = int(os.environ["LOCAL_WORLD_SIZE"])
        node_count = int(os.environ["GROUP_WORLD_SIZE"])
        devices = local_world_size if devices == 1 else devices
    return devices, node_count


def is_secondary_rank(trainer: Mapping[str, Any]) -> bool:
    """Return whether this process was launched as a rank above 0, which writes no file."""
    devices, node_count = get_layout(trainer)
    return (devices, node_count) != (1, 1) and _read_rank_variables(1, node_count)[0] > 0


def assign_ranks(device_count: int, node_count: int) -> dict[int, int]:
    """Find the ranks that this process is responsible for.

    An external launcher starts one process for each device, or one for each node.

    Args:
        device_count: The number of devices on each node.
        node_count: The number of nodes.

    Returns:
        The local rank for each global rank: first of this process, then of the workers that it
        must start.

    Raises:
        InputError: The launched processes match neither the devices nor the nodes.
    """
    index, process_count, local_index = _read_rank_variables(device_count, node_count)
    if process_count == device_count * node_count and local_index < device_count:
        return {index: local_index}
    if process_count == node_count and local_index == 0:
        return {index * device_count + local_rank: local_rank for local_rank in range(device_count)}
    raise InputError(
        f"trainer.devices={device_count} and trainer.num_nodes={node_count} need one process for "
        f"each node or each device, but {process_count} started, and this one has local rank "
        f"{local_index}.\n"
        "Use srun or torchrun, or set NODE_RANK and MASTER_ADDR on every node."
    )


def _read_rank_variables(device_count: int, node_count: int) -> tuple[int, int, int]:
    """Return the index, count and node-local index of the processes that run this command."""
    for index_name, count_name, local_name in _RANK_VARIABLES:
        if index_name in os.environ and count_name in os.environ:
            index, count = int(os.environ[index_name]), int(os.environ[count_name])
            return (
                index,
                count,
                int(os.environ.get(local_name, index % max(count // node_count, 1))),
            )
    if node_count > 1 and "NODE_RANK" not in os.environ:
        return 0, 1, 0
    node_rank = int(os.environ["NODE_RANK"]) if node_count > 1 else 0
    if "LOCAL_RANK" not in os.environ:
        return node_rank, node_count, 0
    local_rank = int(os.environ["LOCAL_RANK"])
    return node_rank * device_count + local_rank, node_count * device_count, local_rank
