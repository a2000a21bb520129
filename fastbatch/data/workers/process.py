"""What runs inside a worker."""

import gc
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch.utils.data import Dataset, get_worker_info

from fastbatch.data import shared
from fastbatch.data.build import Builder
from fastbatch.data.workers.transport import Parcel
from fastbatch.data.workers.trays import Trays


class Work(Dataset[Parcel]):
    """What torch takes for a dataset: its keys are jobs, and its items are batches."""

    def __init__(self, builder: Builder, trays: Trays | None, forked: bool) -> None:
        self.builder, self.trays, self.forked = builder, trays, forked

    def start(self, worker: int) -> None:
        """Get ready, in a new worker."""
        files = [shelf.store.file, shelf.store.budget.file] if (shelf := self.builder.shelf) else []
        if self.trays is not None:
            self.builder.allocate = partial(self.trays.allocate, worker)
            files.append(self.trays.file)
        shared.close_inherited(kept=files)
        self.builder.source.start_worker(worker)

    def __getitem__(self, job: Any) -> Parcel:
        try:
            built = self.builder(job)
        except (StopIteration, SystemExit) as error:  # torch would take these for the end of the pass, or for a crash
            raise RuntimeError(f"Building a batch raised {error!r}.") from error
        return Parcel(built, by_value=not self.forked, trays=self.trays)

    def __reduce__(self) -> tuple[Any, ...]:
        return Work, (Parcel(self.builder, by_value=True), self.trays, False)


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
    started_by = os.getppid()
    while os.getppid() == started_by:
        received = signal.sigtimedwait([signal.SIGTERM], 0.5)
        if received is not None and received.si_pid == parent.pid:
            break
    os._exit(0)
