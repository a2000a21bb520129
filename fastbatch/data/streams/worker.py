"""Reading a rank's own stream in chunks, with the same result in a worker and in the main process."""

import traceback
from functools import cached_property
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from fastbatch.data.build import BatchResult, Builder
from fastbatch.data.options import Options
from fastbatch.data.sources import stock
from fastbatch.data.sources.stream import ShardedSource, Transformed
from fastbatch.data.steps import BatchRequest
from fastbatch.data.streams import compare
from fastbatch.data.streams.reader import BLOCK, Bookmark, Landmark, StreamReader
from fastbatch.data.workers import transport
from fastbatch.plan import derive_seed
from fastbatch.utils import pickling, rng


class Chunk(NamedTuple):
    """Consecutive items from one reader. There are none once its stream has ended."""

    reader: int
    start: int = 0
    items: Any = ()
    sample: compare.Sample = ()  # of these items before their transforms, if they are among the first
    landmark: Landmark | None = None  # if there is a new one, at or before `start`
    asked: frozenset[str] = frozenset()  # the attributes of `get_worker_info()` that the stream has read
    repeated: bool = True  # False if resuming has not found the items of the earlier run
    error: tuple[BaseException, str] | None = None  # what a worker has raised instead, and its traceback


class ReadSettings(NamedTuple):
    """How the readers of one pass go about it."""

    seed: int  # the same on all ranks, whose streams may shuffle a list of files before each takes its share
    rank: int
    sampled: int  # how many items each reader samples
    resumable: bool = False
    probing: bool = False  # only samples are wanted, and all readers draw the same random numbers
    owned_seed: int | None = None  # as for a `Builder`


class ChunkReader(Builder):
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
        settings, worker = self.settings, 0 if self.settings.probing else self.index
        reader = self.source.reader(settings.seed, self.options.training, settings.resumable, worker)
        self._repeated = reader.seek(self.bookmarks[self.index])
        return reader

    def __call__(self, request: BatchRequest) -> BatchResult:
        try:
            chunk = self.read(BLOCK)
        except Exception as error:  # `ShardReader` raises it; torch would rebuild it from its text
            chunk = Chunk(self.index, error=(pickling.picklable_error(error), traceback.format_exc()))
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


def _note_reads(obj: Any, names: set[str]) -> None:
    """From now on, add to `names` each attribute that is read from `obj`."""

    def get(self: Any, name: str) -> Any:
        names.add(name)
        return object.__getattribute__(self, name)

    noting = type(type(obj).__name__, (type(obj),), {"__slots__": (), "__getattribute__": get})
    object.__setattr__(obj, "__class__", noting)
