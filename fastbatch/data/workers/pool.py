"""Worker processes that outlive a pass, run by torch's own `DataLoader`."""

import os
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import DataLoader

from fastbatch import _private, rng
from fastbatch.data.build import Builder, Built
from fastbatch.data.tasks import Job, Task
from fastbatch.data.workers import starting
from fastbatch.data.workers.failures import explain_failure
from fastbatch.data.workers.process import Work, no_collections, start_worker
from fastbatch.data.workers.trays import Trays


class _Queue:
    """What torch takes for a sampler. Tasks wait here while their jobs are with the workers."""

    def __init__(self) -> None:
        self.tasks: Iterator[Task] = iter(())
        self.sent: deque[Task] = deque()
        self.failed = False  # drawing a task has raised, as a stream may

    def __iter__(self) -> Iterator[Job]:
        try:
            for task in self.tasks:
                self.sent.append(task)
                yield task.job
        except (ConnectionError, EOFError, FileNotFoundError):
            self.failed = True
            raise


def _unchanged(parcel: Any) -> Any:
    return parcel


class _Crew:
    """A set of workers that hold one builder."""

    def __init__(self, builder: Builder, count: int, pin_memory: bool, key: Hashable) -> None:
        self.key, self.count = key, count
        self.loaded: Hashable = None  # names the pass that the workers have been given
        self.queue = _Queue()
        self.iterator: Any = None
        self._end: Callable[[], Any] | None = None
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")  # more workers than cores suits I/O
            self.loader: Any = DataLoader(
                Work(
                    builder,
                    Trays.if_possible(count, builder.options.prefetch_factor + 1),
                    forked=starting.start_method() == "fork",
                ),
                batch_size=None,
                sampler=self.queue,
                num_workers=count,
                collate_fn=_unchanged,
                pin_memory=pin_memory,
                timeout=builder.source.dl.timeout,
                worker_init_fn=start_worker,
                multiprocessing_context=starting.start_method(),
                generator=torch.Generator().manual_seed(0),
                prefetch_factor=builder.options.prefetch_factor,
                persistent_workers=True,
            )

    def load(self, tasks: Iterator[Task], name: Hashable) -> None:
        """Set the workers going on a pass."""
        self.queue.tasks, self.queue.sent, self.loaded = tasks, deque(), name
        with warnings.catch_warnings(), rng.aside(), no_collections():
            warnings.filterwarnings("ignore", "This DataLoader will create")
            self.iterator = iter(self.loader)
        # This keeps the iterator out of the garbage: collected in a cycle, it would find its queues already closed,
        # and wait five seconds for each worker.
        self._end = self._end or weakref.finalize(self, _end_workers, self.iterator, os.getpid())

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Say why a worker has failed. torch reports that from a signal handler, so also while workers start or end."""
        try:
            yield
        except (RuntimeError, ConnectionError, EOFError, FileNotFoundError) as error:
            if self.queue.failed or (explained := explain_failure(error, self.count)) is None:
                raise
            raise explained from error

    @property
    def sound(self) -> bool:
        """Whether no worker has died."""
        return self.iterator is None or _private.workers_alive(self.iterator)

    def close(self) -> None:
        """End the workers."""
        if self._end is not None:
            self._end()
        self.iterator = self.loader = None


_inherited: list[Any] = []


def _end_workers(iterator: Any, owner: int) -> None:
    if os.getpid() == owner:
        _private.stop_workers(iterator)
    else:  # in a forked child, where collecting it would try to end the parent's workers
        _inherited.append(iterator)


class Pool:
    """Keeps a loader's workers between passes."""

    def __init__(self) -> None:
        self._idle: _Crew | None = None

    def _take(self, builder: Builder, count: int, pin_memory: bool, state: Hashable) -> _Crew:
        """The waiting crew if it is up to date, or a new one. A pass within a pass finds none waiting."""
        key = (state, count, pin_memory, builder.options.prefetch_factor, os.getpid())
        if self._idle is not None and (self._idle.key != key or not self._idle.sound):
            self.close()
        crew, self._idle = self._idle, None
        return crew or _Crew(builder, count, pin_memory, key)

    def _put(self, crew: _Crew) -> None:
        self.close()
        self._idle = crew

    def prime(
        self, builder: Builder, count: int, pin_memory: bool, state: Hashable, tasks: Iterator[Task], name: Hashable
    ) -> None:
        """Start on a pass before it is asked for. `run` takes it up if `state` and `name` still match."""
        crew = self._take(builder, count, pin_memory, state)
        if crew.loaded != name:
            with crew.explaining():
                crew.load(tasks, name)
        self._put(crew)

    def run(
        self, builder: Builder, count: int, pin_memory: bool, state: Hashable, tasks: Iterator[Task], name: Hashable
    ) -> Generator[tuple[Task, Built], None, None]:
        """Each task with its batch, in order. Workers are restarted if `state` is not what they were started with."""
        crew, keep = self._take(builder, count, pin_memory, state), False
        with crew.explaining():
            try:
                if crew.loaded != name:
                    crew.load(tasks, name)
                crew.loaded = None
                while (built := next(crew.iterator, None)) is not None:
                    yield crew.queue.sent.popleft(), built
                keep = True
            except GeneratorExit:  # the pass was left early, and the workers are sound
                keep = True
                raise
            finally:
                if keep and builder.options.persistent_workers:
                    self._put(crew)
                else:
                    crew.close()

    def close(self) -> None:
        """End the waiting workers. The next pass starts new ones."""
        crew, self._idle = self._idle, None
        if crew is not None:
            crew.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Pool, ()
