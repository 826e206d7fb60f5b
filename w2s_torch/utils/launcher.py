"""Execution of one job on several processes.

The caller is the first rank of its node, so that callbacks, loggers and the result stay in its
process. Unless torchrun or srun started the other ranks, it starts them with torchelastic's
subprocess handler. They receive the pickled job, not the command line, so no other part of a
script, notebook or sweep runs twice.
"""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from threadpoolctl import threadpool_limits
from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler
from tqdm import tqdm

from w2s_torch.utils import cluster
from w2s_torch.utils.distributed import ProcessGroup
from w2s_torch.utils.errors import InputError
from w2s_torch.utils.rendezvous import Rendezvous, open_rendezvous
from w2s_torch.utils.torch_internals import abort_process_group
lazy from w2s_torch.utils.lightning_setup import resolve_devices

_LAYOUT_KEYS = ("devices", "num_nodes", "strategy")
_RANK_ZERO_KEYS = ("callbacks", "logger", "profiler", "enable_checkpointing", "enable_progress_bar")


def is_distributed(trainer: Mapping[str, Any]) -> bool:
    """Return whether the trainer settings, or torchrun, ask for more than one process.

    Inside a process group, torchrun's processes are in use already, so only the settings count.

    Raises:
        InputError: The layout is invalid, or the devices are not available.
    """
    cluster.check_layout(trainer)
    devices, node_count = cluster.get_layout(trainer)
    if torch.distributed.is_initialized():
        devices, node_count = trainer.get("devices", 1), trainer.get("num_nodes", 1)
    accelerator = trainer.get("accelerator", "auto")
    return node_count > 1 or (devices != 1 and len(resolve_devices(accelerator, devices)) > 1)


def launch[T](job: Callable[..., T], trainer: Mapping[str, Any], identity: str) -> T:
    """Call `job(group=group, **settings)` in every process of a new process group.

    Args:
        job: A function that cloudpickle can serialize. `settings` is `trainer` without `devices`,
            `num_nodes` and `strategy`; ranks above 0 also get no callbacks and no logger.
        trainer: Keyword arguments of Lightning's `Trainer`.
        identity: A digest of the job, which must be equal on all nodes.

    Returns:
        The value of `job` in this process.

    Raises:
        InputError: The layout is invalid, the nodes differ, or `job` raised it in any process.
        ChildProcessError: A worker was killed, or exited without an exception.
        RuntimeError: `job` raised another exception in another process.
    """
    if torch.distributed.is_initialized():
        raise InputError("This process is in a process group already. Pass devices=1.")
    requested_devices, node_count = cluster.get_layout(trainer)
    devices = resolve_devices(trainer.get("accelerator", "auto"), requested_devices)
    world_size = len(devices) * node_count
    group, *worker_groups = (
        ProcessGroup(rank, world_size, devices[local_rank])
        for rank, local_rank in cluster.assign_ranks(len(devices), node_count).items()
    )
    process_count = 1 + len(worker_groups)
    rendezvous = open_rendezvous(group.rank, node_count, is_external=process_count < world_size)
    settings = {key: value for key, value in trainer.items() if key not in _LAYOUT_KEYS}
    worker_job = partial(job, **{k: v for k, v in settings.items() if k not in _RANK_ZERO_KEYS})
    with ExitStack() as stack:
        stack.enter_context(limit_threads(max(torch.get_num_threads() // process_count, 1)))
        with tempfile.TemporaryDirectory(prefix="w2s-") as directory:
            if worker_groups:
                _save_job(Path(directory), worker_job, rendezvous, identity, worker_groups)
            workers = {
                other.rank: stack.enter_context(_start_worker(directory, other))
                for other in worker_groups
            }
            check_workers = partial(_raise_worker_failure, workers, rendezvous)
            stack.enter_context(rendezvous.join(group, identity, check_workers))
        try:
            result = worker_job(group=group) if group.rank else job(group=group, **settings)
            group.barrier()
        except RuntimeError:  # possibly a connection that a failed process closed
            for worker in workers.values():
                with suppress(subprocess.TimeoutExpired):
                    worker.wait(1 / len(workers))
            check_workers()
            raise
    return result


@contextmanager
def limit_threads(thread_count: int) -> Iterator[None]:
    """Limit torch and the BLAS libraries to at most `thread_count` threads in a `with` block."""
    previous_count = torch.get_num_threads()
    with threadpool_limits(min(thread_count, previous_count)):
        torch.set_num_threads(min(thread_count, previous_count))
        try:
            yield
        finally:
            torch.set_num_threads(previous_count)


def _save_job(
    directory: Path,
    job: Callable[..., Any],
    rendezvous: Rendezvous,
    identity: str,
    groups: list[ProcessGroup],
) -> None:
    """Write the job to a file that all workers memory-map, so that they share its tensors."""
    state = (torch.get_default_dtype(), torch.get_rng_state(), torch.get_num_threads())
    setup = (rendezvous, identity, {group.rank: group for group in groups}, state)
    try:
        torch.save(setup, directory / "setup", pickle_module=cloudpickle)
        torch.save(job, directory / "job", pickle_module=cloudpickle)
    except (TypeError, RuntimeError, cloudpickle.pickle.PicklingError) as error:
        raise InputError(
            f"The job cannot be copied to its workers through {directory.parent}: {error}\n"
            "Learners must be picklable, and TMPDIR must have space for the data."
        ) from error


@contextmanager
def _start_worker(directory: str, group: ProcessGroup) -> Iterator[subprocess.Popen]:
    """Run `_run_worker` in a new session, and kill it when the block exits."""
    arguments = ("-P", "-m", __name__, directory, os.getpid())
    variables = {"PYTHONPATH": os.pathsep.join(sys.path), "RANK": str(group.rank)}
    handler = SubprocessHandler(sys.executable, arguments, variables, None, None, group.rank, None)
    is_closing = threading.Event()

    def abort_on_failure() -> None:
        """Unblock the caller: unlike Gloo, NCCL does not detect a dead peer."""
        if handler.proc.wait() and not is_closing.is_set() and torch.distributed.is_initialized():
            abort_process_group()

    if group.device.type == "cuda":
        threading.Thread(target=abort_on_failure, daemon=True).start()
    with handler.proc as process:
        try:
            yield process
        finally:
            is_closing.set()
            with suppress(ProcessLookupError):
                handler.close(signal.SIGKILL)


def _raise_worker_failure(workers: Mapping[int, subprocess.Popen], rendezvous: Rendezvous) -> None:
    """Raise the cause of a failure, if any. A signal comes first, as it causes errors in peers."""
    exit_codes = {rank: code for rank, worker in workers.items() if (code := worker.poll())}
    for rank, code in exit_codes.items():
        if code < 0:
            raise ChildProcessError(
                f"Process {rank} of this job was killed by signal {-code}. "
                "If memory ran out, lower trainer.devices."
            )
    rendezvous.raise_published_error()
    for rank, code in exit_codes.items():
        raise ChildProcessError(f"Process {rank} of this job exited with status {code}.")


def _run_worker(directory: Path, parent_pid: int) -> None:
    """Run the job that the parent process saved in its private `directory`."""

    def exit_with_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.1)
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    tqdm.set_lock(threading.RLock())  # the default lock leaks a semaphore when the worker is killed
    rendezvous, identity, groups, state = torch.load(directory / "setup", weights_only=False)
    group, (dtype, rng_state, thread_count) = groups[int(os.environ["RANK"])], state
    with ExitStack() as stack:
        try:
            job = torch.load(directory / "job", weights_only=False, mmap=True)
            torch.set_default_dtype(dtype)
            torch.set_rng_state(rng_state)
            stack.enter_context(limit_threads(thread_count))
            stack.enter_context(rendezvous.join(group, identity))
            job(group=group)
            group.barrier()
        except Exception as error:
            rendezvous.publish_error(error)
            os._exit(1)  # destroying an NCCL group can block while peers are in a collective


if __name__ == "__main__":
    _run_worker(Path(sys.argv[1]), int(sys.argv[2]))
