"""The key-value store through which the processes of a job form a group and report errors."""

import functools
import itertools
import os
import socket
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from w2s_torch.utils.distributed import ProcessGroup
from w2s_torch.utils.errors import InputError
lazy from w2s_torch.utils.lightning_setup import get_main_endpoint

_LOOPBACK = "127.0.0.1"
_INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
_JOIN_TIMEOUT = timedelta(minutes=10)
_CONNECTION_TIMEOUT = timedelta(minutes=1)
_COLLECTIVE_TIMEOUT = timedelta(days=1)  # for a slow process; a dead one closes its connections
_INPUT_ERROR_PREFIX = "InputError: "
_job_indices = itertools.count()


class Rendezvous:
    """One job's keys in a `TCPStore`. Unpickling a copy connects to the same store.

    Args:
        store: The store, which may serve several jobs.
        prefix: The key prefix of this job.
        is_local: All processes are on one machine, so they use the loopback interface only.
    """

    def __init__(self, store: distributed.TCPStore, prefix: str, is_local: bool) -> None:
        self._state = (store.host, store.port, prefix, is_local)
        self._store, self._is_local = distributed.PrefixStore(prefix, store), is_local

    def __reduce__(self) -> tuple[Any, ...]:
        return _connect_rendezvous, self._state

    @contextmanager
    def join(
        self, group: ProcessGroup, identity: str, check_workers: Callable[[], None] = lambda: None
    ) -> Iterator[None]:
        """Wait for all ranks, and initialize torch's default process group for a `with` block.

        Args:
            group: The rank and device of this process.
            identity: A digest of the job.
            check_workers: Called while waiting. It raises if a rank will never arrive.

        Raises:
            InputError: A rank did not arrive in ten minutes, or has another `identity`.
        """
        self._store.set(f"identity/{group.rank}", identity)
        keys = [f"identity/{rank}" for rank in range(group.world_size)]
        deadline = time.monotonic() + _JOIN_TIMEOUT.total_seconds()
        while not self._store.check(keys):
            check_workers()
            if time.monotonic() > deadline:
                raise InputError(
                    f"Not all {group.world_size} processes joined within {_JOIN_TIMEOUT}. "
                    "Start the same command on every node."
                )
            time.sleep(0.02)
        if len(set(self._store.multi_get(keys))) > 1:
            raise InputError(
                "The processes of this job differ in their settings, data or initial weights. "
                "Give every node the same command, seeds, files and output directory."
            )
        if group.device.index is not None:
            torch.accelerator.set_device_index(group.device.index)
        # Without OMP_NUM_THREADS, Lightning's DDP strategy gives every process all the cores.
        variables = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
        if self._is_local:  # interface 1 is loopback; NCCL reads it only at the first collective
            variables |= dict.fromkeys(_INTERFACE_VARIABLES, socket.if_indextoname(1))
        with _override_environment(variables):
            distributed.init_process_group(
                distributed.get_default_backend_for_device(group.device),
                store=distributed.PrefixStore("group", self._store),
                rank=group.rank,
                world_size=group.world_size,
                timeout=_CONNECTION_TIMEOUT,
            )
            try:
                assert distributed.group.WORLD is not None
                distributed.group.WORLD.set_timeout(_COLLECTIVE_TIMEOUT)
                yield
            except Exception as error:
                self.publish_error(error)  # before the connections close
                raise
            finally:
                with suppress(RuntimeError):  # the group was aborted
                    distributed.destroy_process_group()

    def publish_error(self, error: Exception) -> None:
        """Record `error` as the cause of the job's failure, unless one is recorded already."""
        is_input_error = isinstance(error, InputError)
        message = f"{_INPUT_ERROR_PREFIX}{error}" if is_input_error else traceback.format_exc()
        with suppress(RuntimeError):  # the store's host has exited
            self._store.compare_set("error", "", message)

    def raise_published_error(self) -> None:
        """Raise the error that another process recorded, if there is one."""
        message = ""
        with suppress(RuntimeError):  # the store's host has exited
            message = self._store.get("error").decode() if self._store.check(["error"]) else ""
        if message.startswith(_INPUT_ERROR_PREFIX):
            raise InputError(message.removeprefix(_INPUT_ERROR_PREFIX))
        if message:
            raise RuntimeError(f"Another process of this job failed.\n{message}")


def open_rendezvous(rank: int, node_count: int, is_external: bool) -> Rendezvous:
    """Start the store of a new job, or connect to it.

    Args:
        rank: The rank of this process. Rank 0 hosts the store, unless torchrun does.
        node_count: The number of nodes.
        is_external: An external launcher started other processes of this job.
    """
    if not is_external:
        return Rendezvous(_open_store(_LOOPBACK, 0, is_host=True), "w2s", is_local=True)
    address, port = get_main_endpoint(node_count)
    is_local = node_count == 1 or address in (_LOOPBACK, "localhost")
    is_host = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    prefix = f"w2s/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_job_indices)}"
    store = _open_shared_store(_LOOPBACK if is_local else address, port, is_host)
    return Rendezvous(store, prefix, is_local)


def _connect_rendezvous(address: str, port: int, prefix: str, is_local: bool) -> Rendezvous:
    return Rendezvous(_open_store(address, port, is_host=False), prefix, is_local)


def _open_store(address: str, port: int, is_host: bool) -> distributed.TCPStore:
    if not is_host:
        return distributed.TCPStore(address, port, timeout=_JOIN_TIMEOUT)
    # TCPStore listens on every interface unless it is given a bound socket.
    listener = socket.create_server((address if address == _LOOPBACK else "", port))
    port = listener.getsockname()[1]
    return distributed.TCPStore(
        address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


# It stays open, so that a node that starts the next job early does not connect to a closing port.
_open_shared_store = functools.cache(_open_store)


@contextmanager
def _override_environment(variables: Mapping[str, str]) -> Iterator[None]:
    previous = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(previous)
