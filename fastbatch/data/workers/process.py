"""The code that runs inside a worker."""

import gc
import multiprocessing
import os
import pickle
import signal
import stat
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch.utils.data import Dataset, get_worker_info

from fastbatch.data import shared_memory
from fastbatch.data.build import BatchResult, Builder
from fastbatch.data.steps import BatchRequest
from fastbatch.data.workers.failures import shared_memory_error
from fastbatch.data.workers.parcel import Parcel
from fastbatch.data.workers.shared_buffers import SharedBufferPool
from fastbatch.data.workers.transport import Prepickled
from fastbatch.plan import derive_seed
from fastbatch.utils import forking, rng


class WorkerMessage(NamedTuple):
    """The message that asks a worker for one batch. In its place, None tells the worker to drop its data."""

    request: BatchRequest
    seed: int  # of this rank's pass
    parcel: bytes | None  # the data, for a worker that has none


class WorkerDataset(Dataset[Prepickled]):
    """The dataset of torch's loader. Its keys are `WorkerMessage`s, and its items arrive as `BatchResult`s."""

    def __init__(self, data: Builder | Parcel | None, buffers: SharedBufferPool | None, persistent: bool) -> None:
        self._data, self._buffers, self._persistent = data, buffers, persistent
        self._forked = isinstance(data, Builder)
        self._builder: Builder | None = None

    def __getitem__(self, message: Any) -> Prepickled:
        result = self._drop_data() if message is None else self._build(message)
        return Prepickled(result, by_value=not self._forked, buffers=self._buffers)

    def _build(self, message: WorkerMessage) -> BatchResult:
        try:
            self._builder = self._builder or self._unpack(message)
            return self._builder(message.request)
        except (StopIteration, SystemExit) as error:  # torch would take these for the end of the pass, or for a crash
            raise RuntimeError(f"Building a batch raised {error!r}.") from error
        except Exception as error:
            if (cause := shared_memory_error(error)) not in (None, error):
                raise RuntimeError(str(cause)) from error
            raise

    def _unpack(self, message: WorkerMessage) -> Builder:
        """Return the builder for this worker, with its files and memory prepared and the user's hook called."""
        data: Any = self._data if message.parcel is None else pickle.loads(message.parcel)
        builder: Builder = data if isinstance(data, Builder) else data.open()
        info: Any = get_worker_info()
        own_files = []
        if (cache := builder.dataset_cache) is not None:
            own_files += [cache.store.file, cache.store.budget.file]
            cache.store.for_one_pass = not self._persistent
        if self._buffers is not None:
            builder.allocate = partial(self._buffers.allocate, info.id)
            own_files.append(self._buffers.file)
        if self._forked:
            _reopen_files()
        if self._forked and self._persistent:
            shared_memory.close_inherited(keep=own_files)
        # As in torch, the user's code finds its own dataset here, and a new seed for the generators of other libraries.
        object.__setattr__(info, "dataset", builder.source.dl.dataset)
        object.__setattr__(info, "seed", derive_seed(message.seed, "worker", info.id))
        rng.seed_cpu(info.seed)
        builder.start_worker(info.id)
        return builder

    def _drop_data(self) -> BatchResult:
        self._builder = None
        object.__setattr__(get_worker_info(), "dataset", None)
        gc.collect()
        return BatchResult()


def _reopen_files() -> None:
    """Give a forked worker its own position in each file that the main process had open for reading. Linux only."""
    for link in Path("/proc/self/fd").glob("*"):
        with suppress(OSError):  # such as the descriptor by which the folder was listed
            fd = int(link.name)
            if link.is_file() and not link.lstat().st_mode & stat.S_IWUSR:  # the link has the mode of the descriptor
                reopened = os.open(link, os.O_RDONLY)
                os.lseek(reopened, os.lseek(fd, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(reopened, fd, os.get_inheritable(fd))
                os.close(reopened)


def init_worker(worker_id: int) -> None:
    """Set up a new worker. This is the `worker_init_fn` of torch's loader, and the first of our code to run there."""
    forking.collect_only_new_objects()
    # Ctrl-C and a scheduler's SIGTERM reach the whole job, and it is for the main process to act on them. A program
    # that the dataset runs would inherit a signal that is ignored or blocked, but it does not inherit a handler.
    signal.signal(signal.SIGINT, lambda *_: None)
    if hasattr(signal, "pthread_sigmask"):
        signal.signal(signal.SIGTERM, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        os.register_at_fork(after_in_child=partial(signal.signal, signal.SIGTERM, signal.SIG_DFL))
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """End this worker once the main process has ended, even in the middle of an item."""
    parent: Any = multiprocessing.parent_process()
    # `is_alive` watches a pipe, which the main process's other children may hold open. It must do if the fork server
    # has started this worker, or if the main process has already gone.
    is_child = os.getppid() == parent.pid
    while os.getppid() == parent.pid if is_child else parent.is_alive():
        time.sleep(0.5)
    os._exit(0)
