"""Joining the process group, however the job was started."""

import atexit
import os
import re
from datetime import timedelta
from functools import cache

import torch
import torch.distributed as dist

from fastbatch import resources
from fastbatch.distributed import fastai_patches
from fastbatch.resources import RankInfo


def current_rank_info() -> RankInfo:
    """This process's place. A group that the user has made counts above the launcher's variables."""
    place = resources.find_rank_info()
    if dist.is_initialized() and (dist.get_rank(), dist.get_world_size()) != (place.rank, place.world):
        rank, world = dist.get_rank(), dist.get_world_size()
        local_world = int(os.environ.get("LOCAL_WORLD_SIZE", min(world, torch.cuda.device_count() or world)))
        return RankInfo(rank, world, int(os.environ.get("LOCAL_RANK", rank % local_world)), local_world)
    return place


def publish(place: RankInfo) -> None:
    """Set the variables that `torchrun` sets. fastai reads them to let only rank 0 save and log."""
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    values = (place.rank, place.world, place.local_rank, place.local_world)
    os.environ.update({name: str(value) for name, value in zip(names, values, strict=True)})


def check_gpus(ranks: int) -> None:
    """Refuse more ranks on this node than it has GPUs. A node with none trains on its cores."""
    gpus = torch.cuda.device_count()
    if 0 < gpus < ranks:
        raise ValueError(
            f"{ranks} processes on this node need one GPU each, but {gpus} can be seen. Start at most {gpus}, "
            'or set CUDA_VISIBLE_DEVICES="" to train on the CPU.'
        )


def gpu_of(place: RankInfo) -> torch.device:
    """The GPU of a rank."""
    if torch.cuda.device_count() == 1 and "SLURM_GPUS_PER_TASK" in os.environ:  # each task sees only its own
        return torch.device("cuda", 0)
    check_gpus(max(place.local_world, place.local_rank + 1))
    return torch.device("cuda", place.local_rank)


@cache
def claim(place: RankInfo) -> None:
    """Take this rank's GPU and its share of the cores, once."""
    publish(place)
    fastai_patches.stop_gathers()
    if torch.cuda.device_count():
        torch.cuda.set_device(gpu_of(place))
    # torchrun sets OMP_NUM_THREADS=1 whatever the machine has. Any other limit is the user's.
    torchruns = "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("OMP_NUM_THREADS") == "1"
    share = resources.cores_per_rank()
    torch.set_num_threads(share if torchruns else min(share, torch.get_num_threads()))


def default_backend() -> str:
    """gloo, and NCCL beside it for tensors on a GPU."""
    return "cpu:gloo,cuda:nccl" if torch.cuda.device_count() and dist.is_nccl_available() else "gloo"


def _slurm_meeting_point() -> None:
    """The first node of the step, and a port that follows from the job's number."""
    nodes = re.match(r"([^,\[]+)(?:\[(\d+)[^\]]*\]([^,]*))?", os.environ.get("SLURM_STEP_NODELIST", ""))
    if nodes:
        os.environ.setdefault("MASTER_ADDR", "".join(part or "" for part in nodes.groups()))
    if "SLURM_JOB_ID" in os.environ:
        step = int(os.environ.get("SLURM_STEP_ID", 0))
        os.environ.setdefault("MASTER_PORT", str(15000 + (int(os.environ["SLURM_JOB_ID"]) * 16 + step) % 15000))


def ensure_group(place: RankInfo, timeout: timedelta) -> None:
    """Create the default process group unless there is one."""
    if dist.is_initialized():
        return
    _slurm_meeting_point()
    if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if name not in os.environ]:
        raise ValueError(
            f"This process is rank {place.rank} of {place.world}, but has no {' or '.join(missing)} to find the others "
            "by. Start the job with torchrun, set those variables, or unset WORLD_SIZE to train in one process."
        )
    store = next(dist.rendezvous("env://", place.rank, place.world, timeout=timeout))[0]
    store.set_timeout(timeout)
    # torchrun's store outlives a restart, with the addresses of the dead ranks still in it.
    store = dist.PrefixStore(f"fastbatch/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    dist.init_process_group(default_backend(), store=store, rank=place.rank, world_size=place.world, timeout=timeout)
    atexit.register(_leave, os.getpid())
    fastai_patches.stop_gathers()


def _leave(pid: int) -> None:
    if pid == os.getpid() and dist.is_initialized():
        dist.destroy_process_group()
