"""Setting this process up as a rank and creating the default process group, however the job was started."""

import atexit
import os
from datetime import timedelta
from functools import cache

import torch
import torch.distributed as dist

from fastbatch import environment, fastai_patches, resources
from fastbatch.environment import RankInfo
from fastbatch.utils.log import logger


def current_rank_info() -> RankInfo:
    """Return this process's rank. A process group that the user has made overrides the launcher's variables."""
    info = environment.find_rank_info()
    if dist.is_initialized() and (dist.get_rank(), dist.get_world_size()) != (info.rank, info.world):
        rank, world = dist.get_rank(), dist.get_world_size()
        local_world = int(os.environ.get("LOCAL_WORLD_SIZE", min(world, torch.cuda.device_count() or world)))
        return RankInfo(rank, world, int(os.environ.get("LOCAL_RANK", rank % local_world)), local_world)
    return info


def check_gpus(ranks: int) -> None:
    """Refuse more ranks on this node than it has GPUs. A node with no GPU trains on its cores."""
    gpus = torch.cuda.device_count()
    if 0 < gpus < ranks:
        raise ValueError(
            f"{ranks} processes on this node need one GPU each, but {gpus} can be seen. Start at most {gpus}, "
            'or set CUDA_VISIBLE_DEVICES="" to train on the CPU.'
        )


def gpu_of(info: RankInfo) -> torch.device:
    """Return the GPU that a rank on this node uses."""
    if torch.cuda.device_count() == 1 and "SLURM_GPUS_PER_TASK" in os.environ:  # each task sees only its own
        return torch.device("cuda", 0)
    check_gpus(max(info.local_world, info.local_rank + 1))
    return torch.device("cuda", info.local_rank)


@cache
def init_rank(info: RankInfo) -> None:
    """Set this process up as a rank, once: export its rank, patch fastai, select its GPU and limit its threads."""
    launcher = environment.find_launcher()
    environment.export_rank_info(info)
    fastai_patches.patch_lr_find_on_ranks()
    fastai_patches.disable_gathers()
    device = gpu_of(info) if torch.cuda.device_count() else torch.device("cpu")
    if device.type == "cuda":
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


def ensure_group(info: RankInfo, timeout: timedelta) -> None:
    """Create the default process group unless there is one."""
    if dist.is_initialized():
        return
    environment.export_rendezvous()
    if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if name not in os.environ]:
        raise ValueError(
            f"This process is rank {info.rank} of {info.world}, but has no {' or '.join(missing)} to find the others "
            "by. Start the job with torchrun, set those variables, or unset WORLD_SIZE to train in one process."
        )
    backend, address, port = default_backend(), os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]
    logger.debug("Rank %d joins the process group at %s:%s, with backend %s", info.rank, address, port, backend)
    store, _, _ = next(dist.rendezvous("env://", info.rank, info.world, timeout=timeout))
    store.set_timeout(timeout)
    # torchrun's store outlives a restart, with the addresses of the dead ranks still in it.
    store = dist.PrefixStore(f"fastbatch/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    dist.init_process_group(backend, store=store, rank=info.rank, world_size=info.world, timeout=timeout)
    atexit.register(_destroy_group, os.getpid())
    fastai_patches.disable_gathers()


def _destroy_group(creator_pid: int) -> None:
    if creator_pid == os.getpid() and dist.is_initialized():  # forked children inherit exit handlers
        dist.destroy_process_group()
