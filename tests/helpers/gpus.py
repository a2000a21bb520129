"""Running a function on GPUs, in processes of its own.

NCCL refuses two ranks on one GPU of a node. So with fewer GPUs than ranks, each rank is told that it is a node of its
own, and NCCL connects them through loopback.
"""

import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from functools import cache
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

from fastbatch.distributed import process_group
from fastbatch.utils import pickling

GPUS = [name for name in os.environ["FASTBATCH_TEST_GPUS"].split(",") if name]
needs_gpu = [pytest.mark.cuda, pytest.mark.skipif(not GPUS, reason="needs a GPU")]
VISIBLE = {"CUDA_VISIBLE_DEVICES": ",".join(GPUS), "NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}


@cache
def _context():
    """Return a context that forks processes from one that has done the slow imports, and has not touched CUDA."""
    forkserver.set_forkserver_preload(["fastbatch", "fastai.vision.all", "fastai.text.all", "torch._dynamo"])
    with mock.patch.dict(os.environ, VISIBLE, PYTORCH_NVML_BASED_CUDA_CHECK="1", MPLBACKEND="Agg"):
        forkserver.ensure_running()
    return multiprocessing.get_context("forkserver")


def _run(work, rank, world, folder):
    try:
        del os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"]
        multiprocessing.set_start_method("fork", force=True)
        torch.set_num_threads(1)
        torch.backends.cudnn.deterministic, torch.backends.cudnn.allow_tf32 = True, False
        if world > 1:
            local_rank, local_world = (rank, world) if world <= len(GPUS) else (0, 1)
            os.environ.update(RANK=str(rank), WORLD_SIZE=str(world), NCCL_HOSTID=f"node-{rank - local_rank}")
            os.environ.update(LOCAL_RANK=str(local_rank), LOCAL_WORLD_SIZE=str(local_world))
            store = dist.FileStore(str(folder / "store"), world)
            dist.init_process_group(process_group.default_backend(), store=store, rank=rank, world_size=world)
        (folder / f"result-{rank}").write_bytes(pickling.pack(pickle.loads(work)()))
    except BaseException:
        (folder / f"error-{rank}").write_text(f"on rank {rank}:\n{traceback.format_exc()}")
    for worker in psutil.Process().children():
        worker.kill()
    os._exit(0)


def on_gpu_ranks(fn, nprocs, timeout=120):
    """Return the result of `fn()` on each of `nprocs` ranks, with its tensors moved to the CPU."""
    with tempfile.TemporaryDirectory() as name:
        folder, work, deadline = Path(name), pickling.dumps(fn), time.monotonic() + timeout
        ranks = [_context().Process(target=_run, args=(work, rank, nprocs, folder)) for rank in range(nprocs)]
        try:
            for process in ranks:
                process.start()
            for process in ranks:
                process.join(max(0, deadline - time.monotonic()))
            codes = [process.exitcode for process in ranks]
        finally:
            for process in ranks:
                if process.is_alive():
                    process.kill()
        errors = "".join(file.read_text() for file in sorted(folder.glob("error-*")))
        if None in codes:
            raise TimeoutError(f"exit codes {codes}\n{errors}")
        if errors or any(codes):
            raise ChildProcessError(f"exit codes {codes}\n{errors}")
        return [pickling.unpack((folder / f"result-{rank}").read_bytes()) for rank in range(nprocs)]


def on_gpu(fn):
    """Return the result of `fn()` in one process that has a GPU."""
    return on_gpu_ranks(fn, 1)[0]


def limit_memory(megabytes):
    """Have torch's allocator run out at this size."""
    torch.cuda.set_per_process_memory_fraction(megabytes * 2**20 / torch.cuda.mem_get_info()[1])
