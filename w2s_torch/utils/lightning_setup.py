"""Adapters to Lightning's cluster environments, device parsing and logging."""

import functools
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib.metadata import entry_points
from typing import Any
from unittest.mock import patch

import torch
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments import (
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning.fabric.utilities import registry
from lightning.fabric.utilities.exceptions import MisconfigurationException

from w2s_torch.utils.errors import InputError

_find_entry_points = functools.cache(entry_points)


class FixedRankEnvironment(LightningEnvironment):
    """A cluster environment of one-device nodes that reads no environment variable.

    Args:
        rank: The global rank of this process.
    """

    def __init__(self, rank: int = 0) -> None:
        super().__init__()
        self._rank = rank

    @property
    def creates_processes_externally(self) -> bool:
        """True, so that Lightning starts no process."""
        return True

    def local_rank(self) -> int:
        """Return 0, the index of the only device of this node."""
        return 0

    def node_rank(self) -> int:
        """Return the global rank."""
        return self._rank

    def teardown(self) -> None:
        """Keep `WORLD_SIZE`, which the base class deletes and the next job needs."""


class _SlurmEnvironment(SLURMEnvironment):
    @staticmethod
    def _validate_srun_variables() -> None:
        """Accept `srun --ntasks`, which Lightning refuses: `assign_ranks` validates the count."""


def get_main_endpoint(node_count: int) -> tuple[str, int]:
    """Return the address and port of rank 0, from `MASTER_ADDR`, `MASTER_PORT` or Slurm.

    Raises:
        InputError: `node_count > 1`, and neither `MASTER_ADDR` nor Slurm names the first node.
    """
    is_slurm = "SLURM_JOB_ID" in os.environ
    if node_count > 1 and not is_slurm and "MASTER_ADDR" not in os.environ:
        raise InputError(f"trainer.num_nodes={node_count} needs the first node in MASTER_ADDR.")
    with silence_lightning():
        environment = _SlurmEnvironment() if is_slurm else TorchElasticEnvironment()
        return environment.main_address, environment.main_port


def resolve_devices(accelerator: Any, devices: Any) -> list[torch.device]:
    """Return the devices of this node that Lightning's `accelerator` and `devices` select.

    Raises:
        InputError: They are invalid or not available.
    """
    try:
        with silence_lightning():
            fabric = Fabric(accelerator=accelerator, devices=1, plugins=[FixedRankEnvironment()])
        backend = fabric.accelerator
        requested = backend.auto_device_count() if devices == "auto" else devices
        return backend.get_parallel_devices(backend.parse_devices(requested))
    except (TypeError, ValueError, RuntimeError, MisconfigurationException) as error:
        raise InputError(
            f"trainer.devices={devices} is not available with trainer.accelerator={accelerator}: "
            f"{' '.join(str(error).split())}"
        ) from error


def cache_entry_points() -> AbstractContextManager[Any]:
    """Return a context in which Lightning looks up its callback plugins once for each process.

    Otherwise every new trainer reads the metadata of all installed packages, which takes longer
    than a small fit.
    """
    return patch.object(registry, "entry_points", _find_entry_points, create=True)


@contextmanager
def silence_lightning() -> Iterator[None]:
    """Suppress Lightning's warnings and informational logs inside a `with` block."""
    loggers = [logging.getLogger(f"lightning.{name}") for name in ("pytorch", "fabric")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"lightning\.")
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        try:
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)
