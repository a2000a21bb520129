"""Reading this process's rank from the environment variables that its launcher has set.

To support another launcher, add an entry to `LAUNCHERS`. Launchers start each other, as when srun starts torchrun or
mpirun starts its daemons with srun, so a process often has the variables of several.
"""

import os
import re
import socket
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

import psutil
import torch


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
    #: Returns the cores that all its ranks on this node have together, or 0. A rank may be bound to only some of them.
    cores_on_node: Callable[[], int] = int
    #: A variable that its ranks have, and the process that starts them on this node has not.
    set_only_in_ranks: str | None = None
    advice: str = "Set both, to the same values on every rank"  # for a job without MASTER_ADDR and MASTER_PORT


def _number(name: str, default: int = 0) -> int:
    value = os.environ.get(name, "").strip()
    try:
        return int(value) if value else default
    except ValueError:
        raise ValueError(f"The environment variable {name} must be a whole number, not {value!r}.") from None


def _is_set(*names: str) -> bool:
    return all(os.environ.get(name) for name in names)


def _reading(*names: str) -> Callable[[], RankInfo]:
    """Return the reader for a launcher that has a variable for each field of `RankInfo`."""
    return lambda: RankInfo(*map(_number, names))


# torch's variables


def _torch_rank_info() -> RankInfo:
    """Read the variables that torchrun sets. Kubeflow and many scripts set only some, so the rest are filled in."""
    # Scripts use -1 for "none", and fastai takes a WORLD_SIZE of 0 for one process.
    rank, world, local_rank = _number("RANK", -1), max(1, _number("WORLD_SIZE")), _number("LOCAL_RANK", -1)
    local_world = _number("LOCAL_WORLD_SIZE")
    if min(rank, local_rank) >= 0 and local_world > 0:
        return RankInfo(rank, world, local_rank, local_world)
    outer = _outer_launcher()
    if outer is not None and outer.rank_info().world == world:
        implied = outer.rank_info()
    elif local_rank >= 0:  # one rank for each GPU is the usual layout
        implied = RankInfo(0, world, local_rank, min(world, max(torch.cuda.device_count() or world, local_rank + 1)))
    elif outer is not None and 1 < outer.rank_info().world < world:  # several steps make one job
        implied = outer.rank_info()
    elif _is_one_pod_of_a_job() and local_world <= 1:
        implied = RankInfo(0, world, 0, 1)
    else:
        implied = RankInfo(0, world, max(0, rank) % (local_world or world), world)
    rank, local_rank = implied.rank if rank < 0 else rank, implied.local_rank if local_rank < 0 else local_rank
    return RankInfo(rank, world, local_rank, local_world or implied.local_world)


def _is_one_pod_of_a_job() -> bool:
    """Whether this is Kubernetes, with the other ranks in other pods. Kubeflow's master may call itself localhost."""
    if not _is_set("KUBERNETES_SERVICE_HOST"):
        return False
    host, master = socket.gethostname(), os.environ.get("MASTER_ADDR", "localhost")
    here = {"localhost", "127.0.0.1", "::1", "0.0.0.0"}
    if _number("RANK") > 0:  # rank 0 is at MASTER_ADDR wherever the others are
        here |= {host, *(each.address for interface in psutil.net_if_addrs().values() for each in interface)}
    return master not in here or (host.endswith("-master-0") and _number("RANK") <= 0)


# Slurm


def _slurm_rank_info() -> RankInfo:
    if _is_set("SLURM_PTY_PORT") and not _number("SLURM_PROCID") and _typed_into_shell(_number("SLURM_TASK_PID")):
        return RankInfo()
    rank, world = _number("SLURM_PROCID"), _number("SLURM_STEP_NUM_TASKS")
    return RankInfo(rank, world, _number("SLURM_LOCALID"), _slurm_tasks_on_node() or world)


@cache
def _typed_into_shell(task: int) -> bool:
    """Whether the process `task` is a shell from `srun --pty`. The other tasks of its step have then ended at once.

    SLURM_PTY_PORT alone would not do: `srun --pty python train.py` sets it too, and an srun typed into the shell hands
    it down. But only the shell is a task with a terminal that runs each command in a process group of its own.
    """
    try:
        return psutil.Process(task).terminal() is not None and os.getpgrp() != os.getpgid(task)
    except (psutil.Error, OSError):  # a container hides the task
        return psutil.Process().terminal() is not None


def _slurm_tasks_on_node() -> int:
    """Return the number of tasks on this node, or 0 if it is unknown. Slurm lists them as in "4(x2),3"."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    per_node = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    node = _number("SLURM_NODEID")
    return per_node[node] if node < len(per_node) else 0


def _slurm_cores_on_node() -> int:
    return _number("SLURM_CPUS_ON_NODE") or _number("SLURM_CPUS_PER_TASK") * _slurm_tasks_on_node()


def _slurm_rendezvous() -> dict[str, str]:
    """Return the first node of a list such as "gpu[03-05],gpu09", and a port derived from the job's number."""
    found = {}
    if nodes := os.environ.get("SLURM_STEP_NODELIST"):
        found["MASTER_ADDR"] = re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]
    if _is_set("SLURM_JOB_ID"):
        found["MASTER_PORT"] = str(15000 + (_number("SLURM_JOB_ID") * 16 + _number("SLURM_STEP_ID")) % 15000)
    return found


# The table

_OPEN_MPI = tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
_HYDRA = ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")  # `srun --mpi=pmi2` sets only the first two

#: `accelerate launch`, Kubeflow and fastbatch's `launch` set these variables too.
TORCHRUN = Launcher("torchrun", ("WORLD_SIZE",), _torch_rank_info, set_only_in_ranks="TORCHELASTIC_RUN_ID")
# SLURM_NTASKS would not do: a batch script that never calls srun has it too, and is one process.
SLURM = Launcher(
    "Slurm", ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID"), _slurm_rank_info, _slurm_rendezvous, _slurm_cores_on_node
)
#: From the innermost. The first that is recognised gives the rank.
LAUNCHERS = (
    TORCHRUN,
    Launcher(
        "Open MPI",
        _OPEN_MPI,
        _reading(*_OPEN_MPI),
        set_only_in_ranks="OMPI_COMM_WORLD_RANK",
        advice="Pass both: mpirun -x MASTER_ADDR=<the host of rank 0> -x MASTER_PORT=29500",
    ),
    Launcher(
        "MPICH",
        _HYDRA,
        _reading(*_HYDRA),
        set_only_in_ranks="MPI_LOCALRANKID",
        advice="Pass both: mpiexec -genv MASTER_ADDR <the host of rank 0> -genv MASTER_PORT 29500",
    ),
    SLURM,
)

#: Signs of a job of several processes, from launchers that are not in the table or have left out a variable.
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "MV2_COMM_WORLD_RANK", "FLUX_TASK_RANK")
_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "FLUX_JOB_SIZE", "PET_NNODES")
#: These come with no size, so rank 0 cannot tell whether it is alone. It runs, and any other rank stops.
_RANKS_WITHOUT_SIZE = ("PMIX_RANK", "PMI_ID", "PALS_RANKID", "ALPS_APP_PE")
_UNREAD = "fastbatch cannot read its rank and the number of ranks from this launcher"


def _recognised() -> list[Launcher]:
    return [launcher for launcher in LAUNCHERS if _is_set(*launcher.recognised_by)]


def _outer_launcher() -> Launcher | None:
    """Return the launcher that is left when torch's variables are set aside, which a script or fastbatch may set."""
    return next((launcher for launcher in _recognised() if launcher is not TORCHRUN), None)


def find_launcher() -> Launcher | None:
    """Return the launcher whose variables are set, if there is one."""
    return next(iter(_recognised()), None)


def find_rank_info() -> RankInfo:
    """Return this process's rank according to its launcher. Without a launcher it is rank 0 of 1.

    That is enough for sharing out a node's cores and memory. What shards data calls `require_rank_info`.
    """
    launcher = find_launcher()
    return RankInfo() if launcher is None else launcher.rank_info()


def require_rank_info() -> RankInfo:
    """Return this process's rank, and refuse variables that leave it in doubt."""
    info = find_rank_info()
    if doubt := _doubt_about(info):
        raise ValueError(
            f"This process seems to be one of several, but {doubt}. It has {describe_variables()}. Start the job with "
            "torchrun, or give each process its own RANK and LOCAL_RANK, and the job's WORLD_SIZE, LOCAL_WORLD_SIZE, "
            "MASTER_ADDR and MASTER_PORT. If it is meant to work alone, set RANK=0 LOCAL_RANK=0 WORLD_SIZE=1."
        )
    on_one_node = _is_set("TORCHELASTIC_RUN_ID") and _number("GROUP_WORLD_SIZE") == 1
    if on_one_node and not info.rank and (outer := _outer_launcher()) and (tasks := outer.rank_info().world) > 1:
        warnings.warn(
            f"{outer.name} has started {tasks} processes, but the torchrun in this one has joined no other, so "
            "each trains a model of its own. For one model, start one torchrun on each node, with --nnodes and "
            "--rdzv-endpoint.",
            stacklevel=1,  # so that it shows once
        )
    return info


def warn_of_other_processes() -> None:
    """Warn if a process that is about to start its own ranks may be one of several that all do so."""
    if doubt := _doubt_about(find_rank_info()):
        warnings.warn(
            f"This process seems to be one of several, but {doubt}. It has {describe_variables()}. The ranks that it "
            "starts train a model of their own. If that is meant, set RANK=0 LOCAL_RANK=0 WORLD_SIZE=1.",
            stacklevel=3,
        )


def _doubt_about(info: RankInfo) -> str | None:
    """Return why `info` cannot be trusted, or None if it can."""
    launcher, outer = find_launcher(), _outer_launcher()
    if not 0 <= info.rank < info.world:
        return f"there is no rank {info.rank} in a job of {info.world}"
    if launcher is TORCHRUN:
        return _doubt_about_torch_variables(info, outer)
    if launcher is None:
        unread = _has_signs_of_several() or _largest("LOCAL_RANK") > 0
    else:  # srun gives all these its own rank, if it sets them. Another value comes from a launcher inside the task.
        names = [name for name in (*_RANK_VARIABLES, *_RANKS_WITHOUT_SIZE) if name != "LOCAL_RANK"]
        unread = launcher is SLURM and any(_largest(name) not in (0, info.rank) for name in names)
    return _UNREAD if unread else None


def _has_signs_of_several() -> bool:
    """Whether any variable gives a size above 1 or a rank above 0. LOCAL_RANK may only name a GPU."""
    ranks = [name for name in (*_RANK_VARIABLES, *_RANKS_WITHOUT_SIZE, "SLURM_PROCID") if name != "LOCAL_RANK"]
    return any(_largest(name) > 1 for name in _SIZE_VARIABLES) or any(map(_largest, ranks))


def _doubt_about_torch_variables(info: RankInfo, outer: Launcher | None) -> str | None:
    name, task = ("", RankInfo()) if outer is None else (outer.name, outer.rank_info())
    if _is_set("TORCHELASTIC_RUN_ID"):
        return None
    if task.world == info.world and task.rank and not info.rank:
        return f"RANK is 0 in {name}'s process {task.rank}, as happens when it is exported before the ranks start"
    if _is_set("RANK", "LOCAL_RANK"):
        return None
    if info.world == 1 and outer is None and _has_signs_of_several():
        return _UNREAD
    is_part_of_job = task.world < info.world and _is_set("RANK") and info.rank >= task.rank
    if task.world not in (1, info.world) and not is_part_of_job:
        return f"WORLD_SIZE is {info.world}, and {name} has started {task.world} processes"
    if info.world > 1 and task.world == 1 and not _is_set("RANK"):
        return "it has a WORLD_SIZE and no RANK"
    if os.environ.get("PET_NNODES", "").isdigit() and _number("PET_NNODES") != info.world:
        return "Kubeflow expects torchrun to start several in each pod"
    return None


def _largest(name: str) -> int:
    """Return the largest count in a variable such as "4" or "2:4", or 0. Some other program may own the name."""
    return max((int(part) for part in os.environ.get(name, "").split(":") if part.isdigit()), default=0)


def describe_variables() -> str:
    """Return the variables that say anything about this process's rank, for an error message."""
    names = [name for launcher in LAUNCHERS for name in launcher.recognised_by]
    names += [*_RANK_VARIABLES, *_SIZE_VARIABLES, *_RANKS_WITHOUT_SIZE]
    names += ["LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"]
    return ", ".join(f"{name}={os.environ[name]}" for name in dict.fromkeys(names) if name in os.environ)


# The launcher's side of a rank


def launcher_of(info: RankInfo) -> Launcher | None:
    """Return the launcher that has started exactly these ranks, also after `export_rank_info` has hidden it."""
    outer = None if _is_set("TORCHELASTIC_RUN_ID") else _outer_launcher()
    return outer if outer is not None and outer.rank_info().world == info.world else find_launcher()


def starting_process(launcher: Launcher) -> psutil.Process | None:
    """Return the launcher's process that has started all its ranks on this node, if it can be seen."""
    if launcher.set_only_in_ranks is not None and launcher.set_only_in_ranks in os.environ:
        with suppress(psutil.Error):  # a rank may be wrapped in scripts, so this is not always its parent
            return next((p for p in psutil.Process().parents() if launcher.set_only_in_ranks not in p.environ()), None)
    return None


def export_rank_info(info: RankInfo) -> None:
    """Set the variables that torchrun sets. fastai reads them to let only rank 0 save and log."""
    os.environ.update(RANK=str(info.rank), WORLD_SIZE=str(info.world))
    os.environ.update(LOCAL_RANK=str(info.local_rank), LOCAL_WORLD_SIZE=str(info.local_world))


def export_rendezvous() -> None:
    """Set MASTER_ADDR and MASTER_PORT, where they are missing and the launcher's variables tell them."""
    # Not any launcher's: under mpirun, Slurm's variables describe MPI's daemons, and differ from node to node.
    # A batch script that starts the ranks itself has no launcher, and its job's number still gives a port.
    for name, value in (_outer_launcher() or SLURM).rendezvous().items():
        os.environ[name] = os.environ.get(name) or value
