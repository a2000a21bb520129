"""A rank's own stream as one sequence of items, however many workers read it."""

import warnings
from collections import deque
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from itertools import repeat
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from fastbatch.data.build import BatchResult, Builder
from fastbatch.data.loader_state import LoaderState
from fastbatch.data.options import Options
from fastbatch.data.sources import stock
from fastbatch.data.sources.stream import ShardedSource, Transformed
from fastbatch.data.steps import BatchRequest, StepInfo
from fastbatch.data.streams import compare
from fastbatch.data.streams.reader import BLOCK, NOT_REPEATED, Bookmark, Landmark, Progress, StreamReader
from fastbatch.data.workers import transport
from fastbatch.data.workers.failures import Failure
from fastbatch.data.workers.group import WorkerSettings
from fastbatch.data.workers.pool import WorkerPool
from fastbatch.plan import derive_seed
from fastbatch.utils import rng
from fastbatch.utils.log import logger

SAMPLED = 512  # items, by which workers or ranks are compared
_WORKER_ATTRIBUTES = frozenset({"id", "num_workers"})  # a stream must read both to split itself among workers


class Chunk(NamedTuple):
    """Consecutive items from one reader. There are none once its stream has ended."""

    reader: int
    start: int = 0
    items: Any = ()
    sample: compare.Sample = ()  # of these items before their transforms, if they are among the first
    landmark: Landmark | None = None  # if there is a new one, at or before `start`
    asked: frozenset[str] = frozenset()  # the attributes of `get_worker_info()` that the stream has read
    repeated: bool = True  # False if resuming has not found the items of the earlier run
    error: Failure | None = None  # what a worker has raised instead


class ReadSettings(NamedTuple):
    """How the readers of one pass go about it."""

    seed: int  # the same on all ranks, whose streams may shuffle a list of files before each takes its share
    rank: int
    sampled: int  # how many items each reader samples
    owned_seed: int | None  # as for a `Builder`
    probing: bool = False  # only samples are wanted, and all readers draw the same random numbers


class _ChunkReader(Builder):
    """Answers each request to a worker with the next `Chunk` of that worker's copy of the stream, packed."""

    source: ShardedSource

    def __init__(
        self, source: ShardedSource, options: Options, settings: ReadSettings, bookmarks: list[Bookmark]
    ) -> None:
        self.settings, self.bookmarks = settings, bookmarks
        self.index = 0  # among the readers
        self._asked: set[str] = set()
        self._sent: Landmark | None = None
        self._repeated = True
        super().__init__(source, options)

    def start_worker(self, worker: int) -> None:
        self.index, info = worker, get_worker_info()
        object.__setattr__(info, "seed", self.settings.seed + worker)  # as torch derives it
        _note_reads(info, self._asked)
        super().start_worker(worker)

    @cached_property
    def _reader(self) -> StreamReader:
        training, worker = self.options.training, 0 if self.settings.probing else self.index
        reader = self.source.reader(self.settings.seed, training, resumable=training, worker=worker)
        self._repeated = reader.seek(self.bookmarks[self.index])
        return reader

    def __call__(self, request: BatchRequest) -> BatchResult:
        try:
            chunk = self.read(BLOCK)
        except Exception as error:  # `ShardReader` raises it
            chunk = Chunk(self.index, error=Failure.of(error))
        return BatchResult(transport.pack(chunk))

    def read(self, count: int) -> Chunk:
        """Return up to `count` items, and none beyond the end of the present block."""
        reader, settings = self._reader, self.settings
        start, landmark = reader.position, reader.landmark
        items = reader.read(min(count, BLOCK - start % BLOCK))
        sample = list(map(compare.checksums, items[: max(0, settings.sampled - start)]))
        items = [None] * len(items) if settings.probing else self._transformed(items, start)
        is_new, self._sent = landmark is not self._sent, landmark
        return Chunk(
            self.index, start, items, sample, landmark if is_new else None, frozenset(self._asked), self._repeated
        )

    def _transformed(self, items: list[Any], start: int) -> list[Any]:
        """Apply the item transforms. An item on which they fail stays as it is, for its batch to try and report."""
        if not stock.transforms(self.source.dl.after_item):
            return items
        seed, results = derive_seed(self.settings.seed, self.settings.rank, self.index), []
        if self.settings.owned_seed is not None:
            self.owned_seed = derive_seed(self.settings.owned_seed, self.settings.rank, self.index)
        with rng.as_in_a_worker(), self._generators.restored():
            for position, item in enumerate(items, start):
                built, request = BatchResult(), BatchRequest([item], seed, position, bs=1, shuffle=False)
                made = self._items(request, [item], self._item, built)
                results.append(Transformed(made[0]) if made else item if built.bad else None)
        return results


@dataclass
class _Queue:
    """What one reader has sent, and how much of that has been used."""

    used: int = 0
    received: int = 0
    landmark: Landmark | None = None
    items: deque[Any] = field(default_factory=deque)  # the rest of the chunk in use
    chunks: deque[Chunk] = field(default_factory=deque)  # those after it
    ended: bool = False  # its last chunk has arrived


class ShardReader:
    """Takes a block of items from each worker in turn, so the order depends on their number, but not on their speed."""

    def __init__(self, dl_state: LoaderState, settings: ReadSettings, progress: Progress) -> None:
        assert isinstance(dl_state.source, ShardedSource)
        self.workers = progress.workers
        self.sample: list[compare.Checksums] = []  # of the first items that were taken
        self._chunk_reader = _ChunkReader(dl_state.source, dl_state.options, settings, progress.bookmarks)
        self._queues = [_Queue(position, position, landmark) for position, landmark in progress.bookmarks]
        blocks_per_batch = -(-dl_state.layout.bs // (BLOCK * dl_state.shard.world))
        self._from_workers = self._run_workers(dl_state.options.prefetch_factor * blocks_per_batch)
        self._warned = False

    @classmethod
    def start(cls, dl_state: LoaderState, settings: ReadSettings, workers: int) -> "ShardReader":
        """Return a reader with up to `workers` workers: as many as are seen to give each item once."""

        def with_workers(count: int, settings: ReadSettings = settings) -> ShardReader:
            return cls(dl_state, settings, Progress([Bookmark()] * max(1, count), count))

        dataset, probed = dl_state.source.dl.dataset, dl_state.probed
        if workers > 1 and (probed.stream_splits is None or probed.stream_splits[0] != id(dataset)):
            single = with_workers(1)
            if not single.first_chunks()[0].asked & _WORKER_ATTRIBUTES:
                logger.debug("One worker reads the stream, which does not ask which worker it is in.")
                return single  # it goes on, since what it has read may not come again
            single.close()
            with closing(with_workers(2, settings._replace(sampled=SAMPLED, probing=True))) as probe:
                probed.stream_splits = id(dataset), probe._splits_among_workers()
        while workers > 1 and probed.stream_splits == (id(dataset), True):
            reader = with_workers(workers)
            failed = [chunk.reader for chunk in reader.first_chunks() if chunk.error]
            if not failed:
                return reader
            # webdataset raises in a worker that has no shard. A real fault comes up again with fewer workers.
            logger.debug("Worker %d of %d could not begin to read the stream, so fewer will.", failed[0], workers)
            reader.close()
            workers = failed[0]
        return with_workers(min(workers, 1))

    def _splits_among_workers(self) -> bool:
        """Whether this probe's two workers ask which they are, and both get items, and not the same ones."""
        firsts = self.first_chunks()
        told = {"id"} if self._chunk_reader.source.has_worker_hook() else set()  # a hook gets it as its argument
        splits = all(chunk.items and chunk.asked | told >= _WORKER_ATTRIBUTES for chunk in firsts)
        while splits and not all(queue.ended or queue.received >= SAMPLED for queue in self._queues):
            self._receive(BLOCK)
        samples = [[item for chunk in queue.chunks for item in chunk.sample] for queue in self._queues]
        splits = splits and not compare.may_overlap(*samples)
        logger.debug("Two workers %s each read their own share of the stream.", "do" if splits else "do not")
        return splits

    def _run_workers(self, prefetch: int) -> Generator[Chunk, None, None]:
        # They end with the pass, however they were started: one may be waiting for data that never comes.
        settings = WorkerSettings(self.workers, prefetch, one_pass=True)
        with closing(WorkerPool().run(self._chunk_reader, settings, repeat(StepInfo.empty()), seed=0)) as results:
            for _, result in results:
                yield transport.unpack(result.batch)

    def _receive(self, wanted: int) -> None:
        """Get one chunk. The main process reads no more than the `wanted` items, since the rest might be lost."""
        chunk = next(self._from_workers) if self.workers else self._chunk_reader.read(wanted)
        queue = self._queues[chunk.reader]
        if queue.ended or (chunk.items and chunk.start < queue.received):  # a restarted worker begins again
            return
        queue.chunks.append(chunk)
        queue.received, queue.ended = chunk.start + len(chunk.items), not chunk.items
        if not chunk.repeated and not self._warned:
            self._warned = True
            warnings.warn(NOT_REPEATED, stacklevel=2)

    def first_chunks(self) -> list[Chunk]:
        """Return the first chunk of each reader, without using it. Call this before `take`."""
        while not all(queue.chunks for queue in self._queues):
            self._receive(BLOCK)
        return [queue.chunks[0] for queue in self._queues]

    def first_sample(self) -> compare.Sample:
        """Return a sample of the first items of the first reader that has any, without using them."""
        return next((chunk.sample for chunk in map(_checked, self.first_chunks()) if chunk.items), ())

    def take(self, count: int) -> list[Any]:
        """Return the next `count` items, or all that are left."""
        taken: list[Any] = []
        while len(taken) < count:
            waiting = [queue for queue in self._queues if queue.items or queue.chunks or not queue.ended]
            if not waiting:
                break
            queue = min(waiting, key=lambda queue: queue.used // BLOCK)
            if queue.items:
                size = min(count - len(taken), len(queue.items))
                taken += [queue.items.popleft() for _ in range(size)]
                queue.used += size
            elif queue.chunks:
                chunk = _checked(queue.chunks.popleft())
                queue.items, queue.landmark = deque(chunk.items), chunk.landmark or queue.landmark
                self.sample += chunk.sample[: SAMPLED - len(self.sample)]
            else:
                self._receive(count - len(taken))
        return taken

    @property
    def progress(self) -> Progress:
        """How much has been taken from each reader. What the workers have read ahead does not count."""
        return Progress([Bookmark(queue.used, queue.landmark) for queue in self._queues], self.workers)

    def close(self) -> None:
        """Stop the workers."""
        self._from_workers.close()


def _checked(chunk: Chunk) -> Chunk:
    if chunk.error is not None:
        chunk.error.reraise()
    return chunk


def _note_reads(obj: Any, names: set[str]) -> None:
    """From now on, add to `names` each attribute that is read from `obj`."""

    def get(self: Any, name: str) -> Any:
        names.add(name)
        return object.__getattribute__(self, name)

    noting = type(type(obj).__name__, (type(obj),), {"__slots__": (), "__getattribute__": get})
    object.__setattr__(obj, "__class__", noting)
