"""Rank assignment and the address of rank 0, under simulated launchers."""

import os
from unittest.mock import patch

import pytest
from lightning import Trainer

from w2s_torch.utils import cluster, launcher
from w2s_torch.utils.distributed import SINGLE_PROCESS
from w2s_torch.utils.errors import InputError
from w2s_torch.utils.lightning_setup import get_main_endpoint

CPU = {"accelerator": "cpu"}
SLURM_JOB = {"SLURM_JOB_ID": "120007", "SLURM_NODELIST": "127.0.0.[3-4]", "SLURM_NTASKS": "2"}


def make_srun_variables(rank, task_count, local_rank):
    values = {"PROCID": rank, "STEP_NUM_TASKS": task_count, "LOCALID": local_rank}
    return {f"SLURM_{name}": str(value) for name, value in values.items()}


def make_torchrun_variables(rank, local_world_size, node_count):
    values = {
        "TORCHELASTIC_RUN_ID": "none",
        "RANK": rank,
        "LOCAL_RANK": rank % local_world_size,
        "WORLD_SIZE": local_world_size * node_count,
        "LOCAL_WORLD_SIZE": local_world_size,
        "GROUP_WORLD_SIZE": node_count,
    }
    return {name: str(value) for name, value in values.items()}


@pytest.mark.parametrize(
    ("variables", "node_count", "expected"),
    [
        ({}, 1, {0: 0, 1: 1}),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}, 1, {0: 0, 1: 1}),  # a batch script
        ({"NODE_RANK": "2"}, 3, {4: 0, 5: 1}),
        ({"NODE_RANK": "2", "LOCAL_RANK": "1"}, 3, {5: 1}),
        ({"RANK": "3", "WORLD_SIZE": "4"}, 2, {3: 1}),
        (make_srun_variables(1, 3, 0), 3, {2: 0, 3: 1}),
        (make_srun_variables(1, 6, 0), 3, {1: 0}),  # --distribution=cyclic
        (make_srun_variables(4, 6, 1), 3, {4: 1}),
        (make_torchrun_variables(1, 1, 2), 2, {2: 0, 3: 1}),
        (make_torchrun_variables(3, 2, 2), 2, {3: 1}),
    ],
)
def test_assign_ranks_for_two_devices_per_node(variables, node_count, expected):
    with patch.dict(os.environ, variables):
        assert cluster.assign_ranks(2, node_count) == expected
        assert cluster.is_secondary_rank({"devices": 2, "num_nodes": node_count}) == (
            min(expected) > 0
        )


@pytest.mark.parametrize(
    "variables",
    [{}, make_srun_variables(0, 5, 0), make_srun_variables(1, 2, 1), make_srun_variables(2, 4, 2)],
    ids=["no launcher", "five tasks", "two tasks on one node", "three tasks on one node"],
)
def test_assign_ranks_rejects_other_layouts(variables):
    with patch.dict(os.environ, variables), pytest.raises(InputError, match="one process for each"):
        cluster.assign_ranks(2, 2)


def test_torchrun_supplies_the_default_layout():
    with patch.dict(os.environ, make_torchrun_variables(5, 3, 2)):
        Trainer(**CPU, logger=False, **SINGLE_PROCESS.get_trainer_settings()).strategy.teardown()
        assert cluster.get_layout({}) == (3, 2)
        assert cluster.is_secondary_rank({}) and launcher.is_distributed(CPU)
        with pytest.raises(InputError, match=r"num_nodes=4, but torchrun has --nnodes=2"):
            cluster.check_layout({"num_nodes": 4})
    with patch.dict(os.environ, make_torchrun_variables(0, 1, 1)):
        assert not launcher.is_distributed(CPU)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (SLURM_JOB, ("127.0.0.3", 15007)),
        (SLURM_JOB | {"MASTER_ADDR": "127.0.0.9"}, ("127.0.0.9", 15007)),
        ({"MASTER_ADDR": "127.0.0.9"}, ("127.0.0.9", 12910)),
        ({"MASTER_ADDR": "127.0.0.9", "MASTER_PORT": "1234"}, ("127.0.0.9", 1234)),
    ],
)
def test_get_main_endpoint(variables, expected):
    with patch.dict(os.environ, variables):
        assert get_main_endpoint(2) == expected


def test_several_nodes_require_an_address():
    with pytest.raises(InputError, match="MASTER_ADDR"):
        get_main_endpoint(2)


def test_device_settings_on_a_cpu():
    assert not launcher.is_distributed(CPU | {"devices": "auto"})
    with pytest.raises(InputError, match=r"trainer.devices=\[0, 1\] is not available"):
        launcher.is_distributed(CPU | {"devices": [0, 1]})
