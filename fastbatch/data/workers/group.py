"""One set of worker processes, run by torch's own `DataLoader`."""

import os
import signal
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch.utils.data import DataLoader

from fastbatch import compat
from fastbatch.data import opened_files
from fastbatch.data.build import BatchResult, Builder
from fastbatch.data.steps import StepInfo
from fastbatch.data.workers import starting
from fastbatch.data.workers.failures import explain_failure
from fastbatch.data.workers.process import WorkerDataset, WorkerMessage, WorkerSettings, no_collections, start_worker
from fastbatch.data.workers.shared_buffers import SharedBufferPool
from fastbatch.utils import rng

#: The exit codes of workers whose fork server SIGTERM has ended, and how often they are then replaced in one pass.
_WITHOUT_SERVER, _MOST_REPLACEMENTS = {None, 0, 255, -signal.SIGTERM}, 2


class _Queue:
    """What torch takes for a sampler. Tasks wait here while their jobs are with the workers."""

    def __init__(self) -> None:
        self.steps: Iterator[StepInfo] = iter(())
        self.sent: deque[StepInfo] = deque()
        self.passes, self.ahead = 0, False
        self.failed = False  # drawing a task has raised, as a stream may

    def __iter__(self) -> Iterator[WorkerMessage]:
        try:
            for step_info in self.steps:
                self.sent.append(step_info)
                yield WorkerMessage(step_info.request, self.passes, self.ahead)
        except (ConnectionError, EOFError, FileNotFoundError):
            self.failed = True
            raise


def _unchanged(parcel: Any) -> Any:
    return parcel


class WorkerGroup:
    """A set of workers that hold one builder."""

    def __init__(self, builder: Builder, settings: WorkerSettings) -> None:
        self.builder, self.settings, self.owner = builder, settings, os.getpid()
        self.loaded: Hashable = None  # names the pass that the workers have been given
        self.changes_itself = False  # a worker's self-check has failed
        self._queue, self._replacements = _Queue(), 0
        self._method = starting.method_for(builder.source)
        self._loader: Any = None
        self._iterator: Any = None
        self._end: Callable[[], Any] | None = None

    def _new_loader(self) -> Any:
        settings, method = self.settings, self._method
        trays = SharedBufferPool.if_possible(settings.num_workers, settings.prefetch_factor + 1)
        return DataLoader(
            WorkerDataset(self.builder, trays, method == "fork", settings),
            batch_size=None,
            sampler=self._queue,
            num_workers=settings.num_workers,
            collate_fn=_unchanged,
            pin_memory=settings.pin_memory,
            timeout=self.builder.source.dl.timeout,
            worker_init_fn=start_worker,
            multiprocessing_context=method,
            generator=torch.Generator().manual_seed(0),
            prefetch_factor=settings.prefetch_factor,
            persistent_workers=True,
        )

    def load(self, steps: Iterator[StepInfo], name: Hashable, ahead: bool = False) -> None:
        """Set the workers going on a pass, which with `ahead` has not been asked for yet."""
        queue = self._queue
        queue.steps, queue.sent, queue.passes, queue.ahead = steps, deque(), queue.passes + 1, ahead
        self.loaded, self._replacements = name, 0
        self._send()
        queue.ahead = False

    def _send(self) -> None:
        """Hand out the tasks that have no result yet, to new workers if there are none."""
        queue = self._queue
        queue.steps, queue.sent = chain(queue.sent, queue.steps), deque()
        with self._handling_deaths(), warnings.catch_warnings(), rng.fork_rng(), no_collections():
            warnings.filterwarnings("ignore", "This DataLoader will create")  # more workers than cores suits I/O
            if self._loader is not None:
                iter(self._loader)
                return
            self._loader = self._new_loader()
            with starting.sigterm_held(self._method):
                self._iterator = iter(self._loader)
                # This keeps the iterator out of the garbage: collected in a cycle, it would find its queues already
                # closed, and wait five seconds for each worker.
                self._end = weakref.finalize(self, _end_workers, self._iterator, os.getpid())

    def results(self) -> Iterator[tuple[StepInfo, BatchResult]]:
        """Each task of the loaded pass with its batch. One that was built from outdated data is built again."""
        self.loaded = None
        self.watch(True)
        while True:
            with self._handling_deaths():
                if (built := next(self._iterator, None)) is None:
                    return
                if built.worker_changed:
                    self.changes_itself = True
                    self.close()
                if built.worker_changed or opened_files.changed(built.files):
                    self._send()
                else:
                    yield self._queue.sent.popleft(), built

    @contextmanager
    def _handling_deaths(self) -> Iterator[None]:
        """Replace workers that have lost their fork server, and say why any other has failed."""
        try:
            yield
        except (RuntimeError, ConnectionError, EOFError, FileNotFoundError) as error:
            if self._queue.failed or (explained := explain_failure(error, self.settings.num_workers)) is None:
                raise
            codes = set() if self._iterator is None else set(compat.exit_codes(self._iterator))
            lost_server = self._method == "forkserver" and codes <= _WITHOUT_SERVER
            if not lost_server or self._replacements == _MOST_REPLACEMENTS:
                raise explained from error
            self._replacements += 1
            self.close()
            self._send()

    def watch(self, on: bool) -> None:
        """Set whether a worker's death raises an error at once. Between passes that would be in the user's code."""
        compat.watch_workers(self._iterator, on)

    @property
    def sound(self) -> bool:
        """Whether no worker has died."""
        return self._iterator is None or compat.workers_alive(self._iterator)

    def close(self) -> None:
        """End the workers."""
        if self._end is not None:
            self._end()
        self._iterator = self._loader = self._end = None


_inherited: list[Any] = []


def _end_workers(iterator: Any, owner: int) -> None:
    if os.getpid() == owner:
        compat.watch_workers(iterator, False)
        compat.stop_workers(iterator)
    else:  # in a forked child, where collecting it would try to end the parent's workers
        _inherited.append(iterator)
