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
from fastcore.imports import noop
from torch.utils.data import DataLoader

from fastbatch import compat
from fastbatch.data.build import BatchResult, Builder
from fastbatch.data.changes import opened_files
from fastbatch.data.steps import StepInfo
from fastbatch.data.workers import starting
from fastbatch.data.workers.failures import CONNECTION_ERRORS, explain_failure
from fastbatch.data.workers.process import WorkerDataset, WorkerMessage, WorkerSettings, gc_disabled, init_worker
from fastbatch.data.workers.shared_buffers import SharedBufferPool
from fastbatch.utils import rng
from fastbatch.utils.log import logger

_EXIT_CODES_WITHOUT_SERVER = {None, 0, 255, -signal.SIGTERM}  # of workers whose fork server SIGTERM has ended
_MAX_RESTARTS = 2  # of such workers, in one pass


class _RequestSampler:
    """The sampler of torch's loader. It yields a message for each step, and keeps the step until its batch is back."""

    def __init__(self) -> None:
        self.unsent: Iterator[StepInfo] = iter(())
        self.in_flight: deque[StepInfo] = deque()
        self.pass_number = 0
        self.prefetching = False
        self.source_failed = False  # a connection error came from the user's stream or sampler, not from a worker

    def __iter__(self) -> Iterator[WorkerMessage]:
        try:
            for step_info in self.unsent:
                self.in_flight.append(step_info)
                yield WorkerMessage(step_info.request, self.pass_number, self.prefetching)
        except CONNECTION_ERRORS:
            self.source_failed = True
            raise


class WorkerGroup:
    """Workers that each hold a copy of one `builder`. They start with the first pass, and can serve later ones."""

    def __init__(self, builder: Builder, settings: WorkerSettings) -> None:
        self.builder, self.settings = builder, settings
        self.parent_pid = os.getpid()
        self.pending_pass: Hashable = None  # the id of the pass that has been submitted, until its results are read
        self.changes_itself = False  # loading items has changed a worker's copy of the data
        self._sampler = _RequestSampler()
        self._start_method = starting.method_for(builder.source)
        self._restarts = 0
        self._loader: Any = None
        self._iterator: Any = None
        self._finalizer: Callable[[], Any] | None = None

    def submit(self, steps: Iterator[StepInfo], pass_id: Hashable, prefetching: bool = False) -> None:
        """Have the workers begin a pass, and drop any earlier one. `prefetching` says that nobody waits for it yet."""
        sampler = self._sampler
        sampler.unsent, sampler.in_flight = steps, deque()
        sampler.pass_number += 1
        self.pending_pass, self._restarts = pass_id, 0
        # torch sends `prefetch_factor` requests to each worker at once, and no more until a result has been read.
        sampler.prefetching = prefetching
        self._send()
        sampler.prefetching = False

    def results(self) -> Iterator[tuple[StepInfo, BatchResult]]:
        """Yield each step of the submitted pass with its batch. A batch made from outdated data is built again."""
        self.pending_pass = None
        self.watch(True)
        while True:
            with self._handling_deaths():
                result = next(self._iterator, None)
                if result is None:
                    return
                if result.worker_changed:
                    self.changes_itself = True
                    self.close("loading items has changed their copy of the data")
                    self._send()
                elif opened_files.changed(result.files):
                    logger.debug("Building the prefetched batches again: a file that they read has changed.")
                    self._send()
                else:
                    yield self._sampler.in_flight.popleft(), result

    def watch(self, on: bool) -> None:
        """Set whether a worker's death raises an error at once. Between passes, that would be in the user's code."""
        compat.watch_workers(self._iterator, on)

    def all_alive(self) -> bool:
        """Whether no worker has died."""
        return self._iterator is None or compat.workers_alive(self._iterator)

    def close(self, reason: str) -> None:
        """Stop the workers, and log the `reason`."""
        if self._finalizer is not None:
            logger.debug("Stopping %d workers: %s.", self.settings.num_workers, reason)
            self._finalizer()
        self._iterator = self._loader = self._finalizer = None

    def _send(self) -> None:
        """Send the steps that have no result yet, those in flight included. Start workers if there are none."""
        sampler = self._sampler
        sampler.unsent, sampler.in_flight = chain(sampler.in_flight, sampler.unsent), deque()
        with self._handling_deaths(), warnings.catch_warnings(), rng.fork_rng(), gc_disabled():
            warnings.filterwarnings("ignore", "This DataLoader will create")  # more workers than cores suits I/O
            if self._loader is None:
                self._start()
            else:
                iter(self._loader)  # resets the iterator that a loader with persistent workers keeps

    def _start(self) -> None:
        settings, method, dl = self.settings, self._start_method, self.builder.source.dl
        logger.debug("Starting %d workers by %s for a %s.", settings.num_workers, method, type(dl).__name__)
        buffers = SharedBufferPool.if_possible(settings.num_workers, per_worker=settings.prefetch_factor + 1)
        self._loader = DataLoader(
            WorkerDataset(self.builder, settings, buffers, forked=method == "fork"),
            batch_size=None,
            sampler=self._sampler,
            num_workers=settings.num_workers,
            collate_fn=noop,
            pin_memory=settings.pin_memory,
            timeout=dl.timeout,
            worker_init_fn=init_worker,
            multiprocessing_context=method,
            generator=torch.Generator().manual_seed(0),
            prefetch_factor=settings.prefetch_factor,
            persistent_workers=True,
        )
        with starting.sigterm_blocked(method):
            self._iterator = iter(self._loader)
            # This keeps the iterator out of the garbage: collected in a cycle, it would find its queues already
            # closed, and wait five seconds for each worker.
            self._finalizer = weakref.finalize(self, _stop_workers, self._iterator, os.getpid())

    @contextmanager
    def _handling_deaths(self) -> Iterator[None]:
        """Restart workers that have lost their fork server. For any other death, raise an error that explains it."""
        try:
            yield
        except (RuntimeError, *CONNECTION_ERRORS) as error:
            explained = None if self._sampler.source_failed else explain_failure(error, self.settings.num_workers)
            if explained is None:
                raise
            exit_codes = set() if self._iterator is None else set(compat.exit_codes(self._iterator))
            lost_server = self._start_method == "forkserver" and exit_codes <= _EXIT_CODES_WITHOUT_SERVER
            if not lost_server or self._restarts == _MAX_RESTARTS:
                raise explained from error
            self._restarts += 1
            self.close("their fork server has ended")
            self._send()


#: Iterators that a forked child has inherited. It keeps them, since collecting one would stop its parent's workers.
_inherited: list[Any] = []


def _stop_workers(iterator: Any, parent_pid: int) -> None:
    if os.getpid() == parent_pid:
        compat.watch_workers(iterator, False)
        compat.stop_workers(iterator)
    else:
        _inherited.append(iterator)
