"""Memory checks that reject a computation before it allocates more than is available."""

import functools
from contextlib import suppress
from pathlib import Path

import psutil
lazy import torch

from w2s_torch.utils.errors import InputError

_MIN_CHECKED_BYTES = 2**26
_MAX_CACHE_FRACTION = 0.25  # the fits need the rest
_PROC_SELF = Path("/proc/self")
_LIMIT_FILES = {"cgroup": "memory.limit_in_bytes", "cgroup2": "memory.max"}


def get_available_memory(device: torch.device | None = None) -> int:
    """Return the number of additional bytes that this process may allocate.

    It is the minimum over physical memory, cgroup limits and ulimits, each less this process's
    usage. Other processes are ignored, so that the result does not depend on the machine's load.

    Args:
        device: If it is a CUDA device, its memory is a further limit.
    """
    process = psutil.Process()
    usage = process.memory_info()
    private_bytes = usage.rss - getattr(usage, "shared", 0)
    remaining = [psutil.virtual_memory().total - private_bytes]
    if psutil.LINUX:
        remaining += [byte_count - private_bytes for byte_count in _read_cgroup_limits()]
        for resource, used_bytes in (
            (psutil.RLIMIT_AS, usage.vms),
            (psutil.RLIMIT_DATA, usage.data),
        ):
            soft_limit = process.rlimit(resource)[0]
            if soft_limit != psutil.RLIM_INFINITY:
                remaining.append(soft_limit - used_bytes)
    if device is not None and device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        remaining.append(total - torch.cuda.memory_allocated(device))
    return max(min(remaining), 0)


def _read_cgroup_limits() -> list[int]:
    """Return the memory limits, in bytes, of this process's cgroup and all its ancestors.

    Slurm limits the job's cgroup, and runs each task in a descendant that has no limit of its own.
    """
    limits = []
    for path in _find_limit_files(_PROC_SELF):
        with suppress(OSError, ValueError):  # no memory controller at this level, or "max"
            limits.append(int(path.read_text()))
    return limits


@functools.cache
def _find_limit_files(process_directory: Path) -> list[Path]:
    try:
        memberships = (process_directory / "cgroup").read_text().splitlines()
        mounts = (process_directory / "mountinfo").read_text(errors="replace").splitlines()
    except OSError:
        return []
    cgroups = {}
    for _, controllers, path in (line.split(":", 2) for line in memberships):
        if not controllers or "memory" in controllers.split(","):
            cgroups["cgroup" if controllers else "cgroup2"] = Path(path)
    paths: list[Path] = []
    for mount in mounts:
        root, mount_point = mount.split()[3:5]
        if (cgroup := cgroups.get(filesystem := mount.partition(" - ")[2].split()[0])) is None:
            continue
        # A container may mount only its own subtree, so paths are relative to the mount's root.
        relative = cgroup.relative_to(root) if cgroup.is_relative_to(root) else Path()
        ancestors = (relative, *relative.parents)
        paths += (Path(mount_point, item, _LIMIT_FILES[filesystem]) for item in ancestors)
    return paths


def can_cache(byte_count: float, device: torch.device | None = None) -> bool:
    """Return whether an optional copy takes at most a quarter of `get_available_memory(device)`."""
    return byte_count <= _MAX_CACHE_FRACTION * get_available_memory(device)


def require_memory(
    byte_count: float, description: str, hint: str, device: torch.device | None = None
) -> None:
    """Check that an allocation fits in memory. Allocations of up to 64 MiB always pass.

    Args:
        byte_count: The size of the allocation.
        description: What is allocated, as the subject of the error message.
        hint: A sentence that tells the user how to reduce the size.
        device: The device of the allocation; by default the CPU.

    Raises:
        InputError: `byte_count` exceeds `get_available_memory(device)`.
    """
    if byte_count > _MIN_CHECKED_BYTES and byte_count > (available := get_available_memory(device)):
        raise InputError(
            f"{description} would need {byte_count / 1e9:,.1f} GB, but {available / 1e9:,.1f} GB "
            f"is available. {hint}"
        )
