"""Process management, on the loopback interface. The jobs import only torch, to start quickly."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

from w2s_torch.utils import launcher
from w2s_torch.utils.errors import InputError

TWO_DEVICES = {"accelerator": "cpu", "devices": 2}
SECOND_NODE_SCRIPT = """
import torch
from w2s_torch.utils import launcher
from w2s_torch.utils.errors import InputError

def job(group, **_):
    group.broadcast(None)
    group.all_gather_rows(torch.tensor([2, 3]), 3)
    raise InputError("invalid on the second node")

for identity in ("other", "same"):
    try:
        launcher.launch(job, {"accelerator": "cpu", "num_nodes": 2}, identity)
    except InputError as error:
        print(error)
"""


def get_socket_addresses():
    return {item.laddr.ip.removeprefix("::ffff:") for item in psutil.Process().net_connections()}


@pytest.mark.parametrize(
    ("stage", "message"),
    [("job", "was killed by signal 9"), ("unpickling", "exited with status 3")],
)
def test_worker_exit_raises_with_the_cause_and_restores_the_caller(stage, message, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "eth7")
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)

    class Job:
        def __call__(self, group, **_):
            loopback = socket.if_indextoname(1)
            assert os.environ["GLOO_SOCKET_IFNAME"] == os.environ["NCCL_SOCKET_IFNAME"] == loopback
            if group.rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            group.barrier()

        def __reduce__(self):
            return (os._exit, (3,)) if stage == "unpickling" else (type(self), ())

    def get_state():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        return psutil.Process().children(), dict(os.environ), torch.get_num_threads(), handlers

    previous_state = get_state()
    with pytest.raises(ChildProcessError, match=f"Process 1 of this job {message}"):
        launcher.launch(Job(), TWO_DEVICES, "")
    assert get_state() == previous_state and not torch.distributed.is_initialized()


def test_two_nodes_reject_different_jobs_then_communicate_and_share_errors(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        monkeypatch.setenv("MASTER_PORT", str(server.getsockname()[1]))
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("NODE_RANK", "0")
    trainer, previous_addresses = {"accelerator": "cpu", "num_nodes": 2}, get_socket_addresses()

    def job(group, **settings):
        assert settings == {"accelerator": "cpu"} and not launcher.is_distributed(settings)
        assert group.broadcast("value") == "value"
        assert get_socket_addresses() - previous_addresses <= {"127.0.0.1"}
        assert group.all_gather_rows(torch.tensor([1]), 3).tolist() == [1, 2, 3]

    with subprocess.Popen(
        [sys.executable, "-c", SECOND_NODE_SCRIPT],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"NODE_RANK": "1"},
        stdout=subprocess.PIPE,
        text=True,
    ) as second_node:
        try:
            with pytest.raises(InputError, match="differ in their settings"):
                launcher.launch(job, trainer, "same")
            with pytest.raises(InputError, match="invalid on the second node"):
                launcher.launch(job, trainer, "same")
            assert "differ in their settings" in second_node.communicate(timeout=60)[0]
        finally:
            second_node.kill()
