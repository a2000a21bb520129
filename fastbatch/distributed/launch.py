"""Starting local ranks from a script or a notebook.

The ranks and their parent share a private temporary folder. It holds the store through which the ranks find each
other, the files in which they leave the result or an error, and in a notebook their output.
"""

import ctypes
import multiprocessing
import os
import pickle
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import nullcontext, suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import psutil
import torch
import torch.distributed as dist
from fastcore.imports import noop

from fastbatch import environment, fastai_patches
from fastbatch.distributed import imports, notebook, process_group
from fastbatch.distributed.local import lacks_ddp
from fastbatch.environment import RankInfo
from fastbatch.errors import RankError
from fastbatch.output import say
from fastbatch.utils import forking, global_settings, notebook_patches, pickling, rng, signals
from fastbatch.utils.log import logger

T = TypeVar("T")
_GRACE_AFTER_FAILURE = 5.0  # seconds that a rank has to end by itself after another has failed
_GRACE_AFTER_SIGTERM = 30.0  # longer, since it may be writing a checkpoint
#: Processes that free shared memory and semaphores, and then end, once those that used them have gone.
_CLEANERS = ("multiprocessing.resource_tracker", "torch_shm_manager")
_MODEL_STAYED = (
    "fastbatch: the trained model has stayed in the ranks, since the function returned nothing. To have it here, "
    "return learn.model, or launch a method of the learner, as in launch(learn.fine_tune, 3)."
)
_NO_DDP_WARNING = (
    "launch started {} ranks, but a fit had no DDPCallback, so each rank does all the work on a model of its own. "
    "Add DDPCallback() to the learner's cbs. If each rank is meant to fit alone, put the fit in local_only()."
)


class _Job(NamedTuple):
    """What every rank is started with."""

    world: int
    folder: Path
    call: Callable[[], Any] | None  # None if it is pickled in the folder, so that spawned ranks start side by side
    modules: list[str]  # to import before that
    settings: dict[str, Any]
    rng_state: rng.State
    start_method: str | None  # the user's choice, for workers
    output: notebook.CellOutput | None


class _Failure(NamedTuple):
    """The error that ended a rank. The fields are in the order that sorts the root cause first."""

    is_consequence: bool  # a `RankError`, which mostly says that another rank has gone
    time: float
    rank: int
    traceback: str
    error: BaseException


def run_on_ranks(call: Callable[[], T], nprocs: int) -> T:
    """Return what `call()` gives on the first of `nprocs` local ranks, on the CPU, or raise their error."""
    if process_group.current_rank_info().world > 1 or dist.is_initialized():
        raise RuntimeError(
            "launch was called in a process that is already a rank. Call the function directly there. If each task of "
            "srun or mpirun is meant to train a model of its own, set RANK=0 LOCAL_RANK=0 WORLD_SIZE=1."
        )
    environment.warn_of_other_processes()
    process_group.check_gpus(nprocs)
    users_method = multiprocessing.get_start_method(allow_none=True)
    # Merely asking whether CUDA is available makes it unusable in a forked child, so GPUs mean spawning.
    fork = sys.platform == "linux" and users_method in (None, "fork") and not torch.cuda.device_count()
    fork = fork and _backward_works_after_fork()
    method = "fork" if fork else "spawn"
    logger.debug("launch starts %d ranks by %s, with backend %s", nprocs, method, process_group.default_backend())
    if fork:
        _release_openmp()
    elif torch.cuda.is_initialized():
        torch.cuda.empty_cache()  # what an earlier fit in this process has left, and a rank will need
    with tempfile.TemporaryDirectory(prefix="fastbatch-") as name:
        folder = Path(name)
        modules = [] if fork else imports.patching_modules()
        if not fork:
            (folder / "call").write_bytes(_packed_call(call))
        output = notebook.CellOutput(folder / "output") if notebook.in_kernel() else None
        states = global_settings.get_state(), rng.get_state()
        job = _Job(nprocs, folder, call if fork else None, modules, *states, users_method, output)
        target = _run_rank if fork or output is None else notebook.with_shell(_run_rank)
        context: Any = multiprocessing.get_context(method)
        _supervise([context.Process(target=target, args=(rank, job)) for rank in range(nprocs)], job)
        if (folder / "no-ddp").exists():  # a rank's warning does not reach the caller's filters or log
            warnings.warn(_NO_DDP_WARNING.format(nprocs), stacklevel=2)
        result: T = pickling.unpack((folder / "result").read_bytes())
        if result is None and (folder / "trained").exists():
            say(_MODEL_STAYED)
    return result


def _packed_call(call: Callable[[], Any]) -> bytes:
    """Return `call` and a notebook's patches in one piece, so that they go on sharing objects and global variables."""
    patches = notebook_patches.find(object)
    try:
        return pickling.pack((call, patches), outward=True)
    except Exception as error:  # an object's own `__reduce__` may raise anything
        patched = "".join(f", the patch of {cls.__name__}.{name or member.__name__}" for cls, name, member in patches)
        raise pickle.PicklingError(
            f"The ranks are new processes here, and launch cannot send them the learner{patched} or the function: "
            f"{error}. Launch a function that makes that object itself, and builds the learner."
        ) from error


def _backward_works_after_fork() -> bool:
    """Try it. torch refuses once autograd has started threads, as it does after `torch.compile` even without a GPU."""
    with forking.gc_disabled():
        if not (pid := os.fork()):
            code = 1
            try:
                with torch.inference_mode(False), torch.enable_grad():
                    torch.ones((), requires_grad=True).neg().backward()
                code = 0
            finally:
                os._exit(code)
    return os.waitpid(pid, 0)[1] == 0


def _release_openmp() -> None:
    """End GNU OpenMP's threads. A forked child that finds the parent's pool waits for them for ever."""
    maps = Path("/proc/self/maps").read_bytes().splitlines()  # psutil's `memory_maps` would also count every page
    for path in {os.fsdecode(line.split(maxsplit=5)[5]) for line in maps if b"libgomp" in line}:
        with suppress(OSError, AttributeError):
            ctypes.CDLL(path).omp_pause_resource_all(1)


# In each rank


def _run_rank(rank: int, job: _Job) -> None:
    code = 1
    try:
        forking.collect_only_new_objects()
        multiprocessing.set_start_method(job.start_method, force=True)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        threading.Thread(target=_exit_with_parent, args=(job.folder,), daemon=True, name="fastbatch-parent").start()
        with nullcontext() if job.output is None else job.output.capturing(rank):
            result = _call_as_rank(rank, job)
            if rank == 0:
                (job.folder / "result").write_bytes(_packed(result))
        code = 0
    except BaseException as error:  # the parent raises it
        trace = traceback.format_exc()
        failure = _Failure(isinstance(error, RankError), time.time(), rank, trace, pickling.picklable_error(error))
        (job.folder / f"error-{rank}").write_bytes(pickling.dumps(failure))
        if isinstance(error, KeyboardInterrupt):  # once this rank has gone, the parent cannot find what it has started
            _kill(_descendants([os.getpid()]))
    finally:
        _exit_now(code)


def _packed(result: Any) -> bytes:
    try:
        return pickling.pack(result)
    except (pickle.PicklingError, TypeError) as error:
        raise pickle.PicklingError(
            f"The function has finished, but launch cannot send back its result, a {type(result).__name__}: {error}. "
            "Return only what can be pickled, such as learn.model, or export the learner inside the function."
        ) from error


def _call_as_rank(rank: int, job: _Job) -> Any:
    imports.import_all(job.modules)
    _join_process_group(rank, job.world, job.folder)
    if (call := job.call) is None:  # what was on the caller's GPU goes to this rank's
        call, patches = pickling.unpack((job.folder / "call").read_bytes(), move=lambda storage: storage.cuda())
        notebook_patches.apply(patches)
    global_settings.set_state(job.settings)  # after the imports, since fastai's turns on `cudnn.benchmark`
    rng.set_state(job.rng_state)
    with rng.fork_rng():  # so the parent's `set_seed` governs the GPU too
        torch.cuda.manual_seed_all(rng.draw_seed())
    _watch_fits(job.world, job.folder)
    result = call()
    # An NCCL collective returns once it is queued, and the other ranks would wait for ever for one that never runs.
    # Destroying the group would also wait for it, but could hang on a rank that expects a further call from this one.
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return result


def _exit_with_parent(folder: Path) -> None:
    """End this rank and all that it has started once the parent has gone, whatever the main thread is waiting for."""
    parent: Any = multiprocessing.parent_process()
    started_by = os.getppid()
    while os.getppid() == started_by and parent.is_alive():  # a forked sibling keeps the pipe behind `is_alive` open
        time.sleep(0.2)
    try:
        _kill(_descendants([os.getpid()]))
        shutil.rmtree(folder, ignore_errors=True)
    finally:
        os._exit(1)


def _join_process_group(rank: int, world: int, folder: Path) -> None:
    """Join the other ranks on loopback only. The store is a file, since a `TCPStore` listens on every interface."""
    if loopback := next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None):
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    process_group.init_rank(RankInfo(rank, world, local_rank=rank, local_world=world))
    store = dist.FileStore(str(folder / "store"), world)
    dist.init_process_group(process_group.default_backend(), store=store, rank=rank, world_size=world)


def _watch_fits(world: int, folder: Path) -> None:
    """Note that a fit has begun, and warn of the first one that has no `DDPCallback`."""
    warned = False

    def check(learn: Any, cbs: list[Any]) -> None:
        nonlocal warned
        if "lr_finder" not in vars(learn):
            (folder / "trained").touch()
        if not warned and lacks_ddp(learn, cbs):
            warned = True
            warnings.warn(_NO_DDP_WARNING.format(world), stacklevel=3)
            (folder / "no-ddp").touch()

    fastai_patches.call_before_every_fit(check)


def _exit_now(code: int) -> None:
    """End this rank and its workers at once. An orderly exit would wait for collectives that can no longer finish."""
    try:
        for child in multiprocessing.active_children():
            child.kill()
            child.join()
        for stream in (sys.stdout, sys.stderr):
            with suppress(AttributeError, OSError, ValueError):  # it is None, broken or closed
                stream.flush()
    finally:
        os._exit(code)


# In the parent


def _supervise(ranks: list[Any], job: _Job) -> None:
    """Start the ranks and wait until all have ended. Once one has failed, end the others and raise its error."""

    def on_sigterm() -> None:
        raise signals.terminated()

    grace, show_output = _GRACE_AFTER_FAILURE, noop if job.output is None else job.output.show
    with signals.on_sigterm(on_sigterm):
        try:
            with forking.gc_disabled():
                for process in ranks:
                    process.start()
            while (running := [p for p in ranks if p.exitcode is None]) and not any(p.exitcode for p in ranks):
                wait([p.sentinel for p in running], timeout=0.2)  # a rank's workers keep its sentinel open
                show_output()
            exit_codes = {rank: p.exitcode for rank, p in enumerate(ranks) if p.exitcode}
        except SystemExit:
            grace = _GRACE_AFTER_SIGTERM
            raise
        finally:
            _stop([p for p in ranks if p.is_alive()], grace)
            show_output()
    if exit_codes or not (job.folder / "result").exists():
        raise _root_cause(job.folder, exit_codes)


def _stop(ranks: list[Any], grace: float) -> None:
    """Send the ranks SIGTERM. After `grace` seconds kill those that are left, and all that any of them has started."""
    deadline, started = time.monotonic() + grace, []
    try:
        started = _descendants([p.pid for p in ranks])
        for process in ranks:
            process.terminate()
        while any(p.is_alive() for p in ranks) and time.monotonic() < deadline:
            time.sleep(0.02)
    finally:
        started += _descendants([p.pid for p in ranks if p.is_alive()])
        for process in ranks:
            process.kill()
            process.join()
        _kill(started)


def _descendants(pids: list[int]) -> list[psutil.Process]:
    found = []
    for pid in pids:
        with suppress(psutil.Error):  # it has just ended
            found += psutil.Process(pid).children(recursive=True)
    return found


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):  # it has ended; psutil does not mistake a new process with its id for it
            if not any(name in part for part in process.cmdline() for name in _CLEANERS):
                process.kill()


def _root_cause(folder: Path, exit_codes: dict[int, int]) -> BaseException:
    """Return the error that ended the job, and not another rank's complaint about having lost contact."""
    for rank, code in exit_codes.items():
        if not (folder / f"error-{rank}").exists():
            return _exit_error(rank, code)
    failures: list[_Failure] = []
    for file in folder.glob("error-*"):
        with suppress(EOFError, pickle.UnpicklingError):  # cut short when the rank was ended
            failures.append(pickle.loads(file.read_bytes()))
    if not failures:
        rank = min(exit_codes, default=0)
        return _exit_error(rank, exit_codes.get(rank, 0))
    first = min(failures)
    first.error.__cause__ = RuntimeError(f"on rank {first.rank}:\n{first.traceback}")
    return first.error


def _exit_error(rank: int, code: int) -> RankError:
    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
    hint = " That is often the system running out of memory." if code == -9 else ""
    return RankError(f"Rank {rank} {how} before it finished.{hint}")
