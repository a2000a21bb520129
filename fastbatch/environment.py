"""Reading this process's rank from the environment variables that its launcher has set.

To support another launcher, add an entry to `LAUNCHERS`.
"""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class RankInfo:
    """A process's rank and the number of ranks, in the whole job and on its own node."""

    rank: int = 0
    world: int = 1
    local_rank: int = 0
    local_world: int = 1


@dataclass(frozen=True)
class Launcher:
    """A program that starts ranks, and how to read the variables that it gives them."""

    name: str
    recognised_by: tuple[str, ...]  # variables that are all set in a process that it has started
    rank_info: Callable[[], RankInfo]
    #: Returns MASTER_ADDR and MASTER_PORT, as far as its variables tell them. Not needed if it sets those two itself.
    rendezvous: Callable[[], dict[str, str]] = dict


def _torchrun_rank_info() -> RankInfo:
    rank, world = int(os.environ.get("RANK", 0)), int(os.environ["WORLD_SIZE"])
    # A script under srun may have set only RANK and WORLD_SIZE by hand.
    local_rank = int(os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", rank)))
    local_world = int(os.environ.get("LOCAL_WORLD_SIZE", 0)) or _slurm_tasks_on_node() or world
    return RankInfo(rank, world, local_rank, local_world)


def _slurm_rank_info() -> RankInfo:
    rank, world = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_STEP_NUM_TASKS"])
    return RankInfo(rank, world, int(os.environ.get("SLURM_LOCALID", 0)), _slurm_tasks_on_node() or world)


def _slurm_tasks_on_node() -> int:
    """Return the number of tasks on this node, or 0 if it is unknown. Slurm lists them as in "4(x2),3"."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    per_node = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    node = int(os.environ.get("SLURM_NODEID", 0))
    return per_node[node] if node < len(per_node) else 0


def _slurm_rendezvous() -> dict[str, str]:
    """Return the first node of a list such as "gpu[03-05],gpu09", and a port derived from the job's number."""
    found = {}
    if first_node := re.match(r"([^,\[]+)(?:\[(\d+)[^\]]*\]([^,]*))?", os.environ.get("SLURM_STEP_NODELIST", "")):
        found["MASTER_ADDR"] = "".join(first_node.groups(default=""))
    if "SLURM_JOB_ID" in os.environ:
        job, step = int(os.environ["SLURM_JOB_ID"]), int(os.environ.get("SLURM_STEP_ID", 0))
        found["MASTER_PORT"] = str(15000 + (job * 16 + step) % 15000)
    return found


#: The first that is recognised gives the rank. torchrun comes first because it is often itself started by another.
LAUNCHERS = (
    # `accelerate launch` and fastbatch's `launch` set the same variables.
    Launcher("torchrun", ("WORLD_SIZE",), _torchrun_rank_info),
    # SLURM_NTASKS would not do: a batch script that never calls srun has it too, and is one process.
    Launcher("Slurm", ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID"), _slurm_rank_info, _slurm_rendezvous),
)


def find_launcher() -> Launcher | None:
    """Return the launcher whose variables are set, if there is one."""
    for launcher in LAUNCHERS:
        if all(name in os.environ for name in launcher.recognised_by):
            return launcher
    return None


def find_rank_info() -> RankInfo:
    """Return this process's rank according to its launcher. Without a launcher it is rank 0 of 1."""
    launcher = find_launcher()
    return RankInfo() if launcher is None else launcher.rank_info()


def export_rank_info(info: RankInfo) -> None:
    """Set the variables that torchrun sets. fastai reads them to let only rank 0 save and log."""
    os.environ.update(RANK=str(info.rank), WORLD_SIZE=str(info.world))
    os.environ.update(LOCAL_RANK=str(info.local_rank), LOCAL_WORLD_SIZE=str(info.local_world))


def export_rendezvous() -> None:
    """Set MASTER_ADDR and MASTER_PORT, where they are missing and a launcher's variables tell them."""
    for launcher in LAUNCHERS:  # all of them, since after `export_rank_info` every job looks like torchrun's
        for name, value in launcher.rendezvous().items():
            os.environ.setdefault(name, value)
