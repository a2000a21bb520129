"""One set of worker processes, run by torch's own `DataLoader`."""

import multiprocessing.util
import os
import signal
import warnings
import weakref
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import chain, repeat
from typing import Any, NamedTuple

import torch
from fastcore.imports import noop
from torch.utils.data import DataLoader

from fastbatch import compat
from fastbatch.data.build import BatchResult, Builder
from fastbatch.data.steps import StepInfo
from fastbatch.data.workers import starting
from fastbatch.data.workers.failures import CONNECTION_ERRORS, explain_failure
from fastbatch.data.workers.parcel import Parcel
from fastbatch.data.workers.process import WorkerDataset, WorkerMessage, init_worker
from fastbatch.data.workers.shared_buffers import SharedBufferPool
from fastbatch.utils import forking, rng
from fastbatch.utils.log import logger

_EXIT_CODES_WITHOUT_SERVER = {None, 0, 255, -signal.SIGTERM}  # of workers whose fork server SIGTERM has ended
_MAX_RESTARTS = 2  # of such workers, in one pass


class WorkerSettings(NamedTuple):
    """What workers are started with. They serve another pass only if all of it is the same."""

    num_workers: int
    prefetch_factor: int = 2
    pin_memory: bool = False
    persistent: Any = None  # if workers keep their copy of the data, a value that tells which data that is
    one_pass: bool = False  # they end with their pass, even if they were spawned
    method: str = "fork"  # `WorkerPool` fills in these two
    surroundings: Any = None


class _Messages:
    """The sampler of torch's loader, which deals its messages out to the workers in turn, from the first."""

    unsent: Iterable[WorkerMessage | None] = ()

    def __iter__(self) -> Iterator[WorkerMessage | None]:
        return iter(self.unsent)


class WorkerGroup:
    """Workers that start with their first pass. They end with it, unless they are persistent or can be sent data."""

    def __init__(self, settings: WorkerSettings, buffers: SharedBufferPool | None, timeout: float) -> None:
        self.settings, self._buffers, self._timeout = settings, buffers, timeout
        self.persistent_data: Builder | Parcel | None = None  # what persistent workers were started with
        self._parent_pid = os.getpid()
        self._sampler = _Messages()
        self._source_failed = False  # a connection error came from the user's stream or sampler, not from a worker
        self._loader: Any = None
        self._iterator: Any = None
        self._finalizer: Any = None

    def run(
        self, data: Builder | Parcel, steps: Iterator[StepInfo], seed: int
    ) -> Generator[tuple[StepInfo, BatchResult], None, None]:
        """Yield each step with its batch."""
        self.persistent_data, healthy = data if self.settings.persistent else None, False
        try:
            yield from self._results(data, steps, seed)
            healthy = True
        except GeneratorExit:  # the pass was left early, which does the workers no harm
            healthy = True
            raise
        finally:
            self._sampler.unsent = ()
            running = self._finalizer is not None and self._finalizer.still_active()  # not so once Python exits
            if not (healthy and running and self._loader.persistent_workers):
                self._stop()
            else:
                compat.watch_workers(self._iterator, False)  # or a death would raise an error in the user's code
                if not self.settings.persistent:
                    self._take_back_data()

    def _results(
        self, data: Builder | Parcel, steps: Iterator[StepInfo], seed: int
    ) -> Iterator[tuple[StepInfo, BatchResult]]:
        in_flight: deque[StepInfo] = deque()
        self._source_failed = False
        for restarts_left in range(_MAX_RESTARTS, -1, -1):
            steps, in_flight = chain(in_flight, steps), deque()
            try:
                self._send(self._messages(data, steps, seed, in_flight), data)
                compat.watch_workers(self._iterator, True)
                for result in self._iterator:
                    yield in_flight.popleft(), result
                return
            except (RuntimeError, *CONNECTION_ERRORS) as error:
                explained = None if self._source_failed else explain_failure(error, self.settings.num_workers)
                if explained is None:
                    raise
                if not (restarts_left and self._lost_server()):
                    raise explained from error
                self._stop()

    def _messages(
        self, data: Builder | Parcel, steps: Iterator[StepInfo], seed: int, in_flight: deque[StepInfo]
    ) -> Iterator[WorkerMessage]:
        """Yield a message for each step, and keep the step `in_flight`. A worker's first one has the data."""
        try:
            for count, step_info in enumerate(steps):
                in_flight.append(step_info)
                sends = count < self.settings.num_workers and self.can_send(data)
                parcel = data.for_one_worker() if sends and isinstance(data, Parcel) else None
                yield WorkerMessage(step_info.request, seed, parcel)
        except CONNECTION_ERRORS:
            self._source_failed = True
            raise

    def can_send(self, data: Builder | Parcel | None) -> bool:
        """Whether `data` goes to running workers in a message. Otherwise they get it as they start."""
        one_copy_each = self.settings.persistent or self.settings.one_pass
        return isinstance(data, Parcel) and not (one_copy_each or data.only_at_start)

    def _take_back_data(self) -> None:
        """Have the workers drop their copy, with the files and the memory that it holds."""
        with suppress(RuntimeError, *CONNECTION_ERRORS), ExitStack() as unless_done:  # a worker may have died
            unless_done.callback(self._stop)
            self._send(repeat(None, self.settings.num_workers))
            deque(self._iterator, maxlen=0)
            unless_done.pop_all()

    def is_running(self) -> bool:
        """Whether this process has started the workers, and none has ended."""
        return self._iterator is not None and self._parent_pid == os.getpid() and compat.workers_alive(self._iterator)

    def end(self) -> SharedBufferPool | None:
        """Stop the workers, and return their buffers for others to use."""
        self._stop()
        return self._buffers if self._parent_pid == os.getpid() else None

    def _stop(self) -> None:
        if self._finalizer is not None:
            self._finalizer()
        self._iterator = self._loader = self._finalizer = None

    def _lost_server(self) -> bool:
        exit_codes = set() if self._iterator is None else set(compat.exit_codes(self._iterator))
        return self.settings.method == "forkserver" and exit_codes <= _EXIT_CODES_WITHOUT_SERVER

    def _send(self, messages: Iterable[WorkerMessage | None], data: Builder | Parcel | None = None) -> None:
        """Have the workers drop any earlier messages and answer these. Start workers if there are none."""
        self._sampler.unsent = messages
        with warnings.catch_warnings(), rng.fork_rng(), forking.gc_disabled():
            warnings.filterwarnings("ignore", "This DataLoader will create")  # more workers than cores suits I/O
            if self._loader is None:
                self._start(data)
            else:
                iter(self._loader)  # resets the iterator that a loader with persistent workers keeps

    def _start(self, data: Builder | Parcel | None) -> None:
        settings = self.settings
        logger.debug("Starting %d workers by %s.", settings.num_workers, settings.method)
        self._loader = DataLoader(
            WorkerDataset(None if self.can_send(data) else data, self._buffers, bool(settings.persistent)),
            batch_size=None,
            sampler=self._sampler,
            num_workers=settings.num_workers,
            collate_fn=noop,
            pin_memory=settings.pin_memory,
            timeout=self._timeout,
            worker_init_fn=init_worker,
            multiprocessing_context=settings.method,
            generator=torch.Generator(),
            prefetch_factor=settings.prefetch_factor,
        )
        with starting.starting_workers(settings.method):
            self._iterator = iter(self._loader)
            if settings.persistent or self.can_send(data):
                compat.keep_workers(self._loader, self._iterator)
            # This keeps the iterator out of the garbage: collected in a cycle, it would find its queues already
            # closed, and wait five seconds for each worker.
            stop = weakref.finalize(self, _stop_workers, self._iterator, os.getpid())
            # At exit, multiprocessing sends its children SIGTERM, which workers ignore, and waits for them.
            self._finalizer = multiprocessing.util.Finalize(self, stop, exitpriority=100)


#: Iterators that a forked child has inherited. It keeps them, since collecting one would stop its parent's workers.
_inherited: list[Any] = []


def _stop_workers(iterator: Any, parent_pid: int) -> None:
    if os.getpid() == parent_pid:
        compat.watch_workers(iterator, False)
        compat.stop_workers(iterator)
    else:
        _inherited.append(iterator)
