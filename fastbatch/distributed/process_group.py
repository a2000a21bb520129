"""Setting this process up as a rank and creating the default process group, however the job was started."""

import atexit
import faulthandler
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache

import torch
import torch.distributed as dist

from fastbatch import environment, fastai_patches, resources
from fastbatch.distributed import rendezvous
from fastbatch.environment import RankInfo
from fastbatch.utils.log import logger

EXIT_SECONDS = 30.0  # for a rank to end after an error
_fit_has_failed = False


def current_rank_info() -> RankInfo:
    """Return this process's rank. A process group that the user has made overrides the launcher's variables."""
    info = environment.find_rank_info()
    if dist.is_initialized() and (dist.get_rank(), dist.get_world_size()) != (info.rank, info.world):
        rank, world = dist.get_rank(), dist.get_world_size()
        local_world = int(os.environ.get("LOCAL_WORLD_SIZE", min(world, torch.cuda.device_count() or world)))
        return RankInfo(rank, world, int(os.environ.get("LOCAL_RANK", rank % local_world)), local_world)
    return info


def checked_rank_info() -> RankInfo:
    """Return `current_rank_info()`, and refuse variables that leave it in doubt. Too slow to call in every step."""
    return current_rank_info() if dist.is_initialized() else environment.require_rank_info()


def check_gpus(ranks: int) -> None:
    """Refuse more ranks on this node than it has GPUs. A node with no GPU trains on its cores."""
    gpus = torch.cuda.device_count()
    if 0 < gpus < ranks:
        raise ValueError(
            f"{ranks} processes on this node need one GPU each, but {gpus} can be seen. Start at most {gpus}, "
            'or set CUDA_VISIBLE_DEVICES="" to train on the CPU.'
        )


def gpu_of(info: RankInfo) -> torch.device:
    """Return the GPU that a rank on this node uses. `Communicator` checks that no other rank has the same one."""
    if (index := resources.gpu_index(info)) is None:
        raise ValueError(
            f"{max(info.local_world, info.local_rank + 1)} processes on this node need one GPU each, but "
            f"{torch.cuda.device_count()} can be seen. Start fewer, let each see only its own GPU, or set "
            'CUDA_VISIBLE_DEVICES="" to train on the CPU. If they are on several nodes, set LOCAL_RANK and '
            "LOCAL_WORLD_SIZE."
        )
    return torch.device("cuda", index)


@cache
def init_rank(info: RankInfo) -> None:
    """Set this process up as a rank, once: export its rank, patch fastai, select its GPU and limit its threads."""
    launcher = environment.launcher_of(info)
    environment.export_rank_info(info)
    fastai_patches.patch_lr_find_on_ranks()
    fastai_patches.disable_gathers()
    device = gpu_of(info) if torch.cuda.device_count() else torch.device("cpu")
    if device.type == "cuda" and not torch.cuda.is_initialized():
        # Otherwise loaders may be on GPU 0, and fastai builds their `Normalize` on the current one. The fit moves all.
        torch.cuda.set_device(device)
    # torchrun sets OMP_NUM_THREADS=1 whatever the machine has. Any other limit is the user's.
    limited_by_torchrun = "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("OMP_NUM_THREADS") == "1"
    cores = resources.cores_per_rank()
    threads = cores if limited_by_torchrun else min(cores, torch.get_num_threads())
    torch.set_num_threads(threads)
    origin = "no launcher's variables" if launcher is None else f"the variables of {launcher.name}"
    logger.debug("Rank %d of %d found %s; device %s, %d threads", info.rank, info.world, origin, device, threads)


def default_backend() -> str:
    """Return the backend for the default group: gloo, with NCCL beside it for tensors on a GPU."""
    return "cpu:gloo,cuda:nccl" if torch.cuda.device_count() and dist.is_nccl_available() else "gloo"


def ensure_group(where: str, info: RankInfo, timeout: timedelta) -> None:
    """Create the default process group unless there is one."""
    if dist.is_initialized():
        return
    backend = default_backend()
    store = rendezvous.open_store(where, info, timeout, backend)
    with rendezvous.connecting(info.rank, "gloo"):  # NCCL connects at its first collective
        dist.init_process_group(backend, store=store, rank=info.rank, world_size=info.world, timeout=timeout)
    atexit.register(_destroy_group, os.getpid())
    fastai_patches.disable_gathers()


@contextmanager
def noting_failure() -> Iterator[None]:
    """Remember whether the block has ended in an error, which the script may catch before it exits."""
    global _fit_has_failed
    _fit_has_failed = False
    try:
        yield
    except Exception:
        _fit_has_failed = True
        raise


def _destroy_group(creator_pid: int) -> None:
    if creator_pid != os.getpid() or not dist.is_initialized():  # forked children inherit exit handlers
        return
    if _fit_has_failed or hasattr(sys, "last_value"):  # Python sets that for an uncaught exception
        # A group waits for its queued collectives when it is destroyed or freed, while the other ranks wait for this
        # one. Aborting does not end gloo's wait, and can hang with NCCL. This timer runs outside the interpreter.
        faulthandler.dump_traceback_later(EXIT_SECONDS, exit=True, file=2)
    dist.destroy_process_group()
