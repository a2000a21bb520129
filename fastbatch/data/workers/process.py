"""The code that runs inside a worker."""

import gc
import multiprocessing
import os
import signal
import stat
import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch.utils.data import Dataset, get_worker_info

from fastbatch.data import memory_reuse, shared_memory
from fastbatch.data.build import BatchResult, Builder
from fastbatch.data.changes import THOROUGH, opened_files
from fastbatch.data.steps import BatchRequest
from fastbatch.data.workers.failures import shared_memory_error
from fastbatch.data.workers.shared_buffers import SharedBufferPool
from fastbatch.data.workers.transport import Prepickled


class WorkerSettings(NamedTuple):
    """The settings that workers are started with. They serve another pass only if all of these are the same."""

    num_workers: int
    prefetch_factor: int = 2
    pin_memory: bool = False
    persistent: bool = False  # the workers are kept after a pass
    self_check: bool = False  # at each new pass, a worker checks that loading items has not changed its data
    works_ahead: bool = False  # a pass may be prefetched before it is asked for
    state: Hashable = None  # changes whenever the dataset, a transform or the cache does


class WorkerMessage(NamedTuple):
    """The message that asks a worker for one batch."""

    request: BatchRequest
    pass_number: int  # counts the passes that these workers have been given
    prefetching: bool  # the pass has not been asked for yet, so files may still change before the batch is used


class WorkerDataset(Dataset[Prepickled]):
    """The dataset of torch's loader. Its keys are `WorkerMessage`s, and its items arrive as `BatchResult`s."""

    def __init__(
        self, builder: Builder, settings: WorkerSettings, buffers: SharedBufferPool | None, forked: bool
    ) -> None:
        self.builder, self.settings, self.buffers, self.forked = builder, settings, buffers, forked
        self._checked_pass: int | None = None  # the last pass at whose start the data was unchanged
        self._signature: int | None = None  # of the data before any item was loaded

    def start(self, worker_id: int) -> None:
        """Prepare the files and memory of a new worker, and then call the user's `worker_init_fn`."""
        own_files = []
        if (cache := self.builder.dataset_cache) is not None:
            own_files += [cache.store.file, cache.store.budget.file]
        if self.buffers is not None:
            self.builder.allocate = partial(self.buffers.allocate, worker_id)
            own_files.append(self.buffers.file)
        if self.settings.persistent:
            shared_memory.close_inherited(keep=own_files)
        if self.forked:
            _reopen_files()
            memory_reuse.release_inherited()
        self.builder.source.start_worker(worker_id)

    def __getitem__(self, message: Any) -> Prepickled:
        changed = self._data_changed(message.pass_number)
        result = BatchResult(worker_changed=True) if changed else self._build(message)
        return Prepickled(result, by_value=not self.forked, buffers=self.buffers)

    def _data_changed(self, pass_number: int) -> bool:
        """Whether earlier passes have changed this worker's copy of the data. Stock workers get a new copy instead."""
        if not self.settings.self_check or pass_number == self._checked_pass:
            return False
        signature = self.builder.source.scan(THOROUGH).signature
        if self._signature not in (None, signature):
            return True
        self._checked_pass, self._signature = pass_number, signature
        return False

    def _build(self, message: WorkerMessage) -> BatchResult:
        files: opened_files.Files = {}
        try:
            with opened_files.recorded(files) if message.prefetching else nullcontext():
                return replace(self.builder(message.request), files=files)
        except (StopIteration, SystemExit) as error:  # torch would take these for the end of the pass, or for a crash
            raise RuntimeError(f"Building a batch raised {error!r}.") from error
        except Exception as error:
            if (cause := shared_memory_error(error)) not in (None, error):
                raise RuntimeError(str(cause)) from error
            raise

    def __reduce__(self) -> tuple[Any, ...]:
        forked = False  # or it would have been inherited, and not pickled
        return WorkerDataset, (Prepickled(self.builder, by_value=True), self.settings, self.buffers, forked)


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


@contextmanager
def gc_disabled() -> Iterator[None]:
    """Disable garbage collection while workers are forked. `init_worker` enables it in each, for new objects only.

    Freeing an inherited tensor that is pinned or on a GPU would abort the worker, and any collection copies the pages
    that it goes through.
    """
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def init_worker(worker_id: int) -> None:
    """Set up a new worker. This is the `worker_init_fn` of torch's loader, and the first of our code to run there."""
    gc.freeze()
    gc.enable()
    # Ctrl-C and a scheduler's SIGTERM reach the whole job, and it is for the main process to act on them.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "sigtimedwait"):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_exit_with_parent, daemon=True).start()
    info: Any = get_worker_info()
    worker_dataset: WorkerDataset = info.dataset
    # The user's code expects its own dataset in `get_worker_info()`.
    object.__setattr__(info, "dataset", worker_dataset.builder.source.dl.dataset)
    worker_dataset.start(worker_id)


def _exit_with_parent() -> None:
    """End this worker once the main process has ended or has sent it SIGTERM. Any other SIGTERM is ignored."""
    parent: Any = multiprocessing.parent_process()
    started_by = os.getppid()  # under forkserver that is the server, which may end before the main process does
    while os.getppid() == started_by or (started_by != parent.pid and parent.is_alive()):
        received = signal.sigtimedwait([signal.SIGTERM], 0.5)
        if received is not None and received.si_pid == parent.pid:
            break
    os._exit(0)
