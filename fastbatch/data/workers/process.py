"""What runs inside a worker."""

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

from fastbatch.data import opened_files, shared_memory
from fastbatch.data.build import BatchResult, Builder
from fastbatch.data.changes import THOROUGH
from fastbatch.data.steps import BatchRequest
from fastbatch.data.workers.failures import shared_memory_error
from fastbatch.data.workers.shared_buffers import SharedBufferPool
from fastbatch.data.workers.transport import Parcel


class WorkerSettings(NamedTuple):
    """What workers are started with. They serve another pass only if all of it is the same."""

    num_workers: int
    prefetch_factor: int = 2
    pin_memory: bool = False
    persistent: bool = False
    self_check: bool = False  # at each new pass, a worker checks that loading items has not changed its data
    works_ahead: bool = False  # a pass may be begun before it is asked for
    state: Hashable = None  # changes with the data and the transforms


class WorkerMessage(NamedTuple):
    """What a worker is sent."""

    request: BatchRequest
    passes: int  # how many the worker has been given, with this job's
    ahead: bool  # the pass has not been asked for yet


class WorkerDataset(Dataset[Parcel]):
    """What torch takes for a dataset: its keys are requests, and its items are batches."""

    def __init__(
        self, builder: Builder, trays: SharedBufferPool | None, forked: bool, settings: WorkerSettings
    ) -> None:
        self.builder, self.trays, self.forked, self.settings = builder, trays, forked, settings
        self._checked: int | None = None  # the last pass at whose start the data was as at first
        self._signature: int | None = None

    def start(self, worker: int) -> None:
        """Get ready, in a new worker."""
        files = (
            [dataset_cache.store.file, dataset_cache.store.budget.file]
            if (dataset_cache := self.builder.dataset_cache)
            else []
        )
        if self.trays is not None:
            self.builder.allocate = partial(self.trays.allocate, worker)
            files.append(self.trays.file)
        if self.settings.persistent:
            shared_memory.close_inherited(kept=files)
        if self.forked:
            _reopen_files()
        self.builder.source.start_worker(worker)

    def __getitem__(self, message: Any) -> Parcel:
        built = BatchResult(worker_changed=True) if self._has_changed(message.passes) else self._build(message)
        return Parcel(built, by_value=not self.forked, trays=self.trays)

    def _has_changed(self, passes: int) -> bool:
        """Whether earlier passes have left their mark on the data, which a new worker would get without it."""
        if not self.settings.self_check or passes == self._checked:
            return False
        signature = self.builder.source.scan(THOROUGH).signature
        if self._signature not in (None, signature):
            return True
        self._checked, self._signature = passes, signature
        return False

    def _build(self, message: WorkerMessage) -> BatchResult:
        files: opened_files.Files = {}
        try:
            with opened_files.recorded(files) if message.ahead else nullcontext():
                return replace(self.builder(message.request), files=files)
        except (StopIteration, SystemExit) as error:  # torch would take these for the end of the pass, or for a crash
            raise RuntimeError(f"Building a batch raised {error!r}.") from error
        except Exception as error:
            if (cause := shared_memory_error(error)) not in (None, error):
                raise RuntimeError(str(cause)) from error
            raise

    def __reduce__(self) -> tuple[Any, ...]:
        return WorkerDataset, (Parcel(self.builder, by_value=True), self.trays, False, self.settings)


def _reopen_files() -> None:
    """Give a forked worker its own position in each file that the main process had open for reading. Linux only."""
    for link in Path("/proc/self/fd").glob("*"):
        with suppress(OSError):  # such as the descriptor by which the folder was listed
            fd = int(link.name)
            if link.is_file() and not link.lstat().st_mode & stat.S_IWUSR:  # the link has the mode of the descriptor
                own = os.open(link, os.O_RDONLY)
                os.lseek(own, os.lseek(fd, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(own, fd, os.get_inheritable(fd))
                os.close(own)


@contextmanager
def no_collections() -> Iterator[None]:
    """For forking: a worker must collect nothing until `start_worker` has set aside what it has inherited.

    Freeing a pinned tensor or one on a GPU would abort it, and any collection copies the pages that it goes through.
    """
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def start_worker(worker: int) -> None:
    """The first of our code to run in a worker."""
    gc.freeze()
    gc.enable()
    # Ctrl-C and a scheduler's SIGTERM reach the whole job, and it is for the main process to act on them.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "sigtimedwait"):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_end_with_parent, daemon=True).start()
    info: Any = get_worker_info()
    work = info.dataset
    # The user's hooks look for their own dataset here.
    object.__setattr__(info, "dataset", work.builder.source.dl.dataset)
    work.start(worker)


def _end_with_parent() -> None:
    parent: Any = multiprocessing.parent_process()
    started_by = os.getppid()  # under forkserver that is the server, which may end before the main process does
    while os.getppid() == started_by or (started_by != parent.pid and parent.is_alive()):
        received = signal.sigtimedwait([signal.SIGTERM], 0.5)
        if received is not None and received.si_pid == parent.pid:
            break
    os._exit(0)
