"""What this process may really use: its place in the job, cores, memory and shared memory."""

import math
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
SHARED_MEMORY = Path("/dev/shm")
MOST_AUTO_WORKERS = 16


@dataclass(frozen=True)
class RankInfo:
    """Where a launcher has put this process."""

    rank: int = 0
    world: int = 1
    local_rank: int = 0
    local_world: int = 1


def find_rank_info() -> RankInfo:
    """Read the variables of `torchrun`, `accelerate launch` and `launch`, or else those of Slurm's `srun`."""
    env = os.environ
    if "WORLD_SIZE" in env:
        rank, world = int(env.get("RANK", 0)), int(env["WORLD_SIZE"])
        local_rank = int(env.get("LOCAL_RANK", env.get("SLURM_LOCALID", rank)))
        return RankInfo(rank, world, local_rank, int(env.get("LOCAL_WORLD_SIZE", 0)) or _slurm_tasks_here() or world)
    # SLURM_NTASKS would not do: a batch script that never calls srun has it too, and is one process.
    if "SLURM_STEP_NUM_TASKS" in env and "SLURM_PROCID" in env:
        world = int(env["SLURM_STEP_NUM_TASKS"])
        return RankInfo(int(env["SLURM_PROCID"]), world, int(env.get("SLURM_LOCALID", 0)), _slurm_tasks_here() or world)
    return RankInfo()


def _slurm_tasks_here() -> int:
    """Slurm lists tasks per node as in "4(x2),3"."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    per_node = [int(steps) for steps, nodes in runs for _ in range(int(nodes or 1))]
    node = int(os.environ.get("SLURM_NODEID", 0))
    return per_node[node] if node < len(per_node) else 0


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders, in cgroup v1 or v2, whose limits bind this process."""
    for line in _words(CGROUP_MEMBERSHIP):
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            root, own = CGROUP_ROOT / (controller if controllers else ""), Path(group.lstrip("/"))
            yield from (root / folder for folder in (own, *own.parents))


def cpu_count() -> int:
    """The cores that affinity and the cgroup quota allow."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder in _cgroups("cpu"):
        quota = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0].isdigit():
            cores = min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return max(1, cores)


def cores_per_rank() -> int:
    """This rank's share of the cores on its node."""
    return max(1, cpu_count() // find_rank_info().local_world)


def available_memory() -> int:
    """Bytes that can be allocated without swapping and without meeting a cgroup limit."""
    free = int(psutil.virtual_memory().available)
    for folder in _cgroups("memory"):
        limit = _words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes")
        used = _words(folder / "memory.current") or _words(folder / "memory.usage_in_bytes")
        if limit and used and limit[0].isdigit():
            stat = _words(folder / "memory.stat")
            reclaimable = int(stat[stat.index("inactive_file") + 1]) if "inactive_file" in stat else 0
            free = min(free, int(limit[0]) - int(used[0]) + reclaimable)
    return max(0, free)


def free_shared_memory() -> int:
    """Bytes through which workers can hand over batches."""
    memory = available_memory()
    return min(memory, shutil.disk_usage(SHARED_MEMORY).free) if SHARED_MEMORY.is_dir() else memory


def auto_workers(batches: int, batch_bytes: int, prefetch_factor: int) -> int:
    """How many workers a rank should start for a pass of `batches`."""
    cores = cores_per_rank()
    if cores == 1 or batches < 2:  # nothing could overlap
        return 0
    # A quarter for each loader leaves half when training and validation both hold prefetched batches.
    room = free_shared_memory() // (4 * find_rank_info().local_world)
    return min(cores, MOST_AUTO_WORKERS, batches, room // max(1, batch_bytes * (prefetch_factor + 1)))
