"""Worker processes that outlive a pass, run by torch's own `DataLoader`."""

import gc
import multiprocessing
import os
import signal
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterator
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from fastbatch import _private, pickling, rng
from fastbatch.data import store
from fastbatch.data.build import Builder, Built
from fastbatch.data.tasks import Job, Task
from fastbatch.data.transport import Parcel
from fastbatch.data.trays import Trays


def start_method() -> str:
    """How this program starts processes, without settling the choice if it is still open."""
    return multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]


def obstacle(builder: Builder) -> str | None:
    """Why no worker can be started for `builder`, if none can."""
    if multiprocessing.current_process().daemon:
        return "this process is a daemon, which may have no children"
    if start_method() != "fork":
        try:
            with open(os.devnull, "wb") as sink:
                pickling.Pickler(sink).dump(builder.source)
        except Exception as error:
            return f"workers are started by {start_method()}, and the data cannot be pickled for them ({error})"
    return None


class _Work(Dataset[Parcel]):
    """What torch takes for a dataset: its keys are jobs, and its items are batches."""

    def __init__(self, builder: Builder, trays: Trays | None, forked: bool) -> None:
        self.builder, self.trays, self.forked = builder, trays, forked

    def start(self, worker: int) -> None:
        """Get ready, in a new worker."""
        files = [shelf.store.file, shelf.store.budget.file] if (shelf := self.builder.shelf) else []
        if self.trays is not None:
            self.builder.allocate = partial(self.trays.allocate, worker)
            files.append(self.trays.file)
        store.close_inherited(kept=files)
        self.builder.source.start_worker(worker)

    def __getitem__(self, job: Any) -> Parcel:
        return Parcel(self.builder(job), by_value=not self.forked, trays=self.trays)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Work, (Parcel(self.builder, by_value=True), self.trays, False)


class _Feed:
    """What torch takes for a sampler. Tasks wait here while their jobs are with the workers."""

    def __init__(self) -> None:
        self.tasks: Iterator[Task] = iter(())
        self.sent: deque[Task] = deque()

    def __iter__(self) -> Iterator[Job]:
        for task in self.tasks:
            self.sent.append(task)
            yield task.job


def _unchanged(parcel: Any) -> Any:
    return parcel


def _start_worker(worker: int) -> None:
    gc.freeze()  # a collection would write to every inherited object, and so copy its page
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


class _Crew:
    """A set of workers that hold one builder."""

    def __init__(self, builder: Builder, count: int, pin_memory: bool, key: Hashable) -> None:
        self.key = key
        self.loaded: Hashable = None  # names the pass that the workers have been given
        self.feed = _Feed()
        self.iterator: Any = None
        self._end: Callable[[], Any] | None = None
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")  # more workers than cores suits I/O
            self.loader: Any = DataLoader(
                _Work(
                    builder,
                    Trays.if_possible(count, builder.options.prefetch_factor + 1),
                    forked=start_method() == "fork",
                ),
                batch_size=None,
                sampler=self.feed,
                num_workers=count,
                collate_fn=_unchanged,
                pin_memory=pin_memory,
                timeout=builder.source.dl.timeout,
                worker_init_fn=_start_worker,
                multiprocessing_context=start_method(),
                generator=torch.Generator().manual_seed(0),
                prefetch_factor=builder.options.prefetch_factor,
                persistent_workers=True,
            )

    def load(self, tasks: Iterator[Task], name: Hashable) -> None:
        """Set the workers going on a pass."""
        self.feed.tasks, self.feed.sent, self.loaded = tasks, deque(), name
        with warnings.catch_warnings(), rng.aside():
            warnings.filterwarnings("ignore", "This DataLoader will create")
            self.iterator = iter(self.loader)
        # This keeps the iterator out of the garbage: collected in a cycle, it would find its queues already closed,
        # and wait five seconds for each worker.
        self._end = self._end or weakref.finalize(self, _end_workers, self.iterator, os.getpid())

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
            crew.load(tasks, name)
        self._put(crew)

    def run(
        self, builder: Builder, count: int, pin_memory: bool, state: Hashable, tasks: Iterator[Task], name: Hashable
    ) -> Generator[tuple[Task, Built], None, None]:
        """Each task with its batch, in order. Workers are restarted if `state` is not what they were started with."""
        crew, keep = self._take(builder, count, pin_memory, state), False
        try:
            if crew.loaded != name:
                crew.load(tasks, name)
            crew.loaded = None
            while (built := _next(crew, count)) is not None:
                yield crew.feed.sent.popleft(), built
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


def _next(crew: _Crew, count: int) -> Built | None:
    try:
        built: Built | None = next(crew.iterator, None)
    except (RuntimeError, ConnectionError, EOFError, FileNotFoundError) as error:
        if (explained := explain_failure(error, count)) is None:
            raise
        raise explained from error
    return built


def explain_failure(error: BaseException, count: int) -> RuntimeError | None:
    """An error that names the cause and the setting to change, if `error` is torch's report of a failed worker."""
    text = str(error)
    if text.startswith(("Shared memory ran out", "A loader worker died")):
        return None
    if any(sign in text for sign in ("shared memory", "Bus error", "No space left on device", "/torch_")):
        return RuntimeError(
            f"Shared memory ran out while {count} workers were handing over batches. Lower num_workers, "
            "prefetch_factor or bs (num_workers=0 needs none), or enlarge /dev/shm (for Docker: --shm-size)."
        )
    lost_contact = isinstance(error, ConnectionError | EOFError | FileNotFoundError) and "worker process" not in text
    if lost_contact or "DataLoader worker (pid" in text:
        guard = "" if start_method() == "fork" else ' A script also needs an `if __name__ == "__main__":` guard.'
        sign = text.strip().splitlines()[-1].strip() if text else type(error).__name__
        return RuntimeError(
            f"A loader worker died ({sign}). If it was killed, memory has probably run out: lower "
            f"num_workers={count} or prefetch_factor. Otherwise num_workers=0 shows the crash in this process.{guard}"
        )
    return None
