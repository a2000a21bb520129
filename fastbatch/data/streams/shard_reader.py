"""A rank's own stream as one sequence of items, however many workers read it."""

import warnings
from collections import deque
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any

from fastbatch.data.loader_state import LoaderState
from fastbatch.data.sources.stream import ShardedSource
from fastbatch.data.steps import BatchRequest, StepInfo
from fastbatch.data.streams import compare
from fastbatch.data.streams.reader import BLOCK, NOT_REPEATED, Bookmark, Landmark, Progress
from fastbatch.data.streams.worker import Chunk, ChunkReader, ReadSettings
from fastbatch.data.workers import starting, transport
from fastbatch.data.workers.group import WorkerSettings
from fastbatch.data.workers.pool import WorkerPool
from fastbatch.utils.log import logger

SAMPLED = 512  # items, by which workers or ranks are compared
_WORKER_ATTRIBUTES = frozenset({"id", "num_workers"})  # a stream must read both to split itself among workers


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
        self._chunk_reader = ChunkReader(dl_state.source, dl_state.options, settings, progress.bookmarks)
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
        requests = repeat(StepInfo(0, BatchRequest([], seed=0, start=0, bs=1, shuffle=False), planned=0))
        # They end with the pass, however they were started: one may be waiting for data that never comes.
        settings = WorkerSettings(self.workers, prefetch, one_pass=True)
        with closing(WorkerPool().run(self._chunk_reader, settings, requests, seed=0)) as results:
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


def can_use_workers(dl_state: LoaderState) -> bool:
    """Whether workers can be started to read the stream. If not, warn."""
    if (reason := starting.why_cannot_start(dl_state.builder())) is not None:
        dl_state.warn_once(f"Reading the stream in the main process, and not in workers: {reason}.")
    return reason is None


def _checked(chunk: Chunk) -> Chunk:
    if chunk.error is not None:
        error, trace = chunk.error
        raise error from RuntimeError(f"in the worker that read the stream:\n{trace}")
    return chunk
