"""Starting local ranks from a script or a notebook."""

# %% ../../nbs/distributed.ipynb #api
import ctypes
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import start_processes

from fastbatch.distributed import process_group, unshared
from fastbatch.errors import RankError
from fastbatch.resources import RankInfo
from fastbatch.utils import checks, pickling, rng, signals

T = TypeVar("T")
_GRACE = 5.0  # seconds that a rank has to end by itself after another has failed
_SAVING = 30.0  # and after SIGTERM, on which it may be writing a checkpoint


def launch(
    fn: Callable[..., T],  # Builds the loaders and the learner, and trains; it may be defined in a notebook
    *args: Any,
    nprocs: int | None = None,  # One for each GPU unless given; 1 without any
) -> T:
    """Run `fn(*args)` on `nprocs` local ranks. Return rank 0's result, on the CPU, or raise the first real error."""
    if not callable(fn):
        raise TypeError(f"launch takes a function, not {type(fn).__name__}. Write launch(train), not launch(train()).")
    nprocs = max(1, torch.cuda.device_count()) if nprocs is None else checks.whole_number("nprocs", nprocs)
    if nprocs == 1:
        return fn(*args)
    if process_group.current_rank_info().world > 1 or dist.is_initialized():
        raise RuntimeError("launch was called in a process that is already a rank. Call the function directly there.")
    if torch.cuda.is_initialized():
        raise RuntimeError(
            "CUDA is already initialised in this process, so it holds a GPU that a rank needs. Restart the kernel, and "
            "create the loaders and the learner inside the function that you pass to launch."
        )
    process_group.check_gpus(nprocs)
    chosen = multiprocessing.get_start_method(allow_none=True)
    # Merely asking whether CUDA is available makes it unusable in a forked child, so GPUs mean spawning.
    fork = sys.platform == "linux" and chosen in (None, "fork") and not torch.cuda.device_count()
    work = (fn, args) if fork else pickling.dumps((fn, args))
    if fork:
        _release_openmp()
    with tempfile.TemporaryDirectory(prefix="fastbatch-") as folder:
        shared = (nprocs, Path(folder), work, rng.get_state(), chosen)
        context: Any = start_processes(_run_rank, shared, nprocs, join=False, start_method="fork" if fork else "spawn")
        _supervise(context.processes, Path(folder))
        if (Path(folder) / "unshared").exists():  # a rank's warning does not reach the caller's filters or log
            warnings.warn(unshared.message(nprocs), stacklevel=2)
        result: T = pickling.unpack((Path(folder) / "result").read_bytes())
    return result


def _release_openmp() -> None:
    """End GNU OpenMP's threads. A forked child that finds the parent's pool waits for them for ever."""
    for path in {m.path for m in psutil.Process().memory_maps() if "libgomp" in m.path}:
        with suppress(OSError, AttributeError):
            ctypes.CDLL(path).omp_pause_resource_all(1)


def _run_rank(rank: int, world: int, folder: Path, work: Any, state: rng.State, start_method: str | None) -> None:
    try:
        multiprocessing.set_start_method(start_method, force=True)  # for workers, as the parent would start them
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if session := getattr(sys.stdout, "session", None):
            session.pid = os.getpid()  # or Jupyter drops this rank's progress bars, as messages "from fork"
        loopback = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None)
        if loopback:
            os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
        process_group.claim(RankInfo(rank, world, rank, world))
        # A file, since a TCPStore listens on every interface.
        store = dist.FileStore(str(folder / "store"), world)
        dist.init_process_group(process_group.default_backend(), store=store, rank=rank, world_size=world)
        fn, args = pickle.loads(work) if isinstance(work, bytes) else work
        rng.set_state(state)
        torch.cuda.manual_seed_all(torch.initial_seed())  # so that the parent's `set_seed` governs the GPU too
        unshared.warn_of_unshared_fits(world, (folder / "unshared").touch)
        result = fn(*args)
        if rank == 0:
            (folder / "result").write_bytes(pickling.pack(result))
    except BaseException as error:
        report = (isinstance(error, RankError), time.time(), rank, traceback.format_exc(), pickling.portable(error))
        (folder / f"error-{rank}").write_bytes(pickling.dumps(report))
        _end(1)
    _end(0)


def _end(code: int) -> None:
    """Leave at once. An orderly exit would wait for collectives that can no longer finish."""
    for child in multiprocessing.active_children():
        child.kill()
        child.join()
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    os._exit(code)


def _supervise(ranks: list[Any], folder: Path) -> None:
    """Wait until all ranks have ended, or end them and raise once one has failed."""

    def leave() -> None:
        raise signals.terminated()

    patience = _GRACE
    with signals.on_sigterm(leave):
        try:
            while (running := [p for p in ranks if p.exitcode is None]) and not any(p.exitcode for p in ranks):
                wait([p.sentinel for p in running], timeout=0.2)  # a rank's workers keep its sentinel open
            failed = {rank: p.exitcode for rank, p in enumerate(ranks) if p.exitcode}
        except SystemExit:
            patience = _SAVING
            raise
        finally:
            _stop(ranks, patience)
    if failed or not (folder / "result").exists():
        raise _first_error(folder, failed)


def _stop(ranks: list[Any], patience: float) -> None:
    deadline = time.monotonic() + patience
    try:
        for process in ranks:
            process.terminate()
        while any(p.is_alive() for p in ranks) and time.monotonic() < deadline:
            time.sleep(0.02)
    finally:
        for process in ranks:
            process.kill()
            process.join()


def _first_error(folder: Path, failed: dict[int, int]) -> BaseException:
    """The cause, and not another rank's complaint about having lost contact."""
    reports: list[tuple[bool, float, int, str, BaseException]] = []
    for file in folder.glob("error-*"):
        with suppress(EOFError, pickle.UnpicklingError):  # cut short when the rank was ended
            reports.append(pickle.loads(file.read_bytes()))
    silent = {rank: code for rank, code in failed.items() if not (folder / f"error-{rank}").exists()}
    if silent or not reports:
        rank, code = next(iter((silent or failed or {0: 0}).items()))
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
        hint = " That is often the system running out of memory." if code == -9 else ""
        return RankError(f"Rank {rank} {how} before it finished.{hint}")
    _, _, rank, trace, error = min(reports)
    error.__cause__ = RuntimeError(f"on rank {rank}:\n{trace}")
    return error
