"""The memory limit, on simulated cgroup file systems."""

import psutil
import pytest

from w2s_torch.utils import memory

GIB = 2**30
JOB = "slurm/uid_1/job_7"
V1_UNLIMITED = 2**63 - 4096


@pytest.mark.skipif(not psutil.LINUX, reason="cgroups are specific to Linux")
@pytest.mark.parametrize(
    ("filesystem", "membership", "mount_root", "limits"),
    [
        ("cgroup2", "0::/", "/", {".": 4 * GIB}),
        ("cgroup2", f"0::/{JOB}/step_0/task_0", "/", {JOB: 4 * GIB, f"{JOB}/step_0/task_0": "max"}),
        ("cgroup2", f"0::/{JOB}/step_0", "/", {JOB: 8 * GIB, f"{JOB}/step_0": 4 * GIB}),
        ("cgroup", f"5:cpu:/other\n4:memory:/{JOB}/step_0\n0::/", "/", {JOB: 4 * GIB, "other": 1}),
        ("cgroup", f"4:cpu,memory:/{JOB}", "/", {".": V1_UNLIMITED, JOB: 4 * GIB}),
        ("cgroup", "4:memory:/docker/abc/app", "/docker/abc", {".": 8 * GIB, "app": 4 * GIB}),
    ],
    ids=["v2 container", "v2 job", "v2 step", "v1 job", "v1 joint mount", "v1 container"],
)
def test_limit_is_the_minimum_over_the_cgroup_ancestors(
    monkeypatch, tmp_path, filesystem, membership, mount_root, limits
):
    mount_point = tmp_path / "mount"
    file_name = "memory.max" if filesystem == "cgroup2" else "memory.limit_in_bytes"
    for cgroup, value in limits.items():
        (mount_point / cgroup).mkdir(parents=True, exist_ok=True)
        (mount_point / cgroup / file_name).write_text(f"{value}\n")
    (tmp_path / "cgroup").write_text(f"{membership}\n")
    (tmp_path / "mountinfo").write_text(
        "1 0 8:1 / / rw - ext4 /dev/sda1 rw\n"
        f"2 1 0:30 {mount_root} {mount_point} rw shared:9 - {filesystem} cgroup rw\n"
    )
    machine_memory = psutil.virtual_memory()._replace(total=64 * GIB)
    process_memory = psutil.Process().memory_info()._replace(rss=GIB, shared=0)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: machine_memory)
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: process_memory)
    monkeypatch.setattr(memory, "_PROC_SELF", tmp_path)
    assert memory.get_available_memory() == 3 * GIB
    monkeypatch.setattr(memory, "_PROC_SELF", tmp_path / "absent")
    assert memory.get_available_memory() == 63 * GIB
