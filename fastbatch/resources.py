"""The cores, memory and GPU that this process may really use, which in a container or a job is less than it sees."""

import math
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from fastbatch import environment
from fastbatch.environment import RankInfo, find_rank_info

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
SHARED_MEMORY = Path("/dev/shm")
MOST_AUTO_WORKERS = 16


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _cgroups(controller: str) -> Iterator[Path]:
    """Yield the folders, in cgroup v1 or v2, whose limits bind this process."""
    for line in _words(CGROUP_MEMBERSHIP):
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            root, own = CGROUP_ROOT / (controller if controllers else ""), Path(group.lstrip("/"))
            yield from (root / folder for folder in (own, *own.parents))


def _within_quota(cores: int) -> int:
    for folder in _cgroups("cpu"):
        quota = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0].isdigit():
            cores = min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return cores


def cpu_count() -> int:
    """Return the number of cores that affinity and the cgroup quota allow."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, _within_quota(cores))


def cores_per_rank() -> int:
    """Return this rank's share of the cores on its node. Cores that the launcher has bound it to are its own."""
    info, own = find_rank_info(), cpu_count()
    on_node = max(own, _within_quota(_cores_of_launcher(info)))
    return max(1, min(own, on_node // info.local_world))


def _cores_of_launcher(info: RankInfo) -> int:
    """Return the cores that the launcher has for all its ranks on this node, or 0 if that is unknown."""
    if (launcher := environment.launcher_of(info)) is None:
        return 0
    if (starter := environment.starting_process(launcher)) is not None and hasattr(starter, "cpu_affinity"):
        with suppress(psutil.Error):
            return len(starter.cpu_affinity())
    return launcher.cores_on_node()


def gpu_index(info: RankInfo) -> int | None:
    """Return the index of a rank's GPU, or None if there are too few. A rank that sees only one takes that one."""
    gpus = torch.cuda.device_count()
    if gpus == 1:
        return 0
    return info.local_rank if max(info.local_world, info.local_rank + 1) <= gpus else None


def select_gpu() -> None:
    """Make this rank's GPU the current one, unless CUDA is in use. Otherwise every rank would take memory on GPU 0."""
    info = find_rank_info()
    if info.world > 1 and not torch.cuda.is_initialized() and (index := gpu_index(info)):
        torch.cuda.set_device(index)


def available_memory() -> int:
    """Return the bytes that can be allocated without swapping and without reaching a cgroup limit."""
    free = int(psutil.virtual_memory().available)
    for folder in _cgroups("memory"):
        limit = _words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes")
        used = _words(folder / "memory.current") or _words(folder / "memory.usage_in_bytes")
        if limit and used and limit[0].isdigit():
            stat = _words(folder / "memory.stat")
            # In cgroup v1 the usage includes the groups below, and only the first of these names does too.
            name = next((name for name in ("total_inactive_file", "inactive_file") if name in stat), None)
            reclaimable = 0 if name is None else int(stat[stat.index(name) + 1])
            free = min(free, int(limit[0]) - int(used[0]) + reclaimable)
    return max(0, free)


def free_shared_memory() -> int:
    """Return the free bytes of shared memory, through which workers hand over their batches."""
    memory = available_memory()
    return min(memory, shutil.disk_usage(SHARED_MEMORY).free) if SHARED_MEMORY.is_dir() else memory


def auto_workers(batches: int) -> int:
    """Return how many workers a rank's cores allow for a pass of `batches` batches."""
    cores = cores_per_rank()
    return 0 if cores == 1 or batches < 2 else min(cores, MOST_AUTO_WORKERS, batches)  # with one, nothing overlaps


def workers_that_fit(free_bytes: int, batch_bytes: int, prefetch_factor: int) -> int:
    """Return how many of a rank's workers can keep their prefetched batches in what is free on the node."""
    # A quarter for each loader leaves half when training and validation both hold prefetched batches.
    return free_bytes // (4 * find_rank_info().local_world) // max(1, batch_bytes * (prefetch_factor + 1))
