"""The adapters for iterable datasets. data/streams/ reads them."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from fastai.data.load import DataLoader, SkipItemException
from torch.utils import data

from fastbatch import compat
from fastbatch.data.options import Options
from fastbatch.data.owned import find_generators
from fastbatch.data.sources import stock
from fastbatch.data.sources.base import Source
from fastbatch.data.sources.set_epoch import note_calls, set_epoch, unshare_epoch
from fastbatch.data.steps import BatchRequest, Layout, PlannedSteps, StepInfo
from fastbatch.data.streams.reader import NOT_REPEATED, Bookmark, Progress, StreamReader, has_state_dict, too_short
from fastbatch.plan import Plan, batch_bounds
from fastbatch.utils import summaries


def no_length_error(dataset: Any, option: str = "n") -> TypeError:
    """Return the error for a stream whose length `option` would have given."""
    return TypeError(
        f"{type(dataset).__name__} is a stream with no length, and fastai must know the steps in an epoch to run its "
        f"schedules. Pass {option}=, the number of items in one epoch, to dls_from_dsets, rebatch or test_dl, or "
        "give the dataset a `__len__`."
    )


class StreamSource(Source):
    """Reads the whole stream in the main process of each rank. Workers transform and collate that rank's share.

    Reading in one place is what makes each item come once, whether or not the dataset knows about workers.
    """

    n_is_given = False  # the user has passed `n` or `val_n`, so `dl.n` is not the stream's own `__len__`
    resume_from: Progress | None = None  # for the next pass that starts in the middle
    _reads_to_the_end = False  # as a torch loader does, whatever length the stream reports

    @classmethod
    def accepts(cls, dl: Any) -> bool:
        if isinstance(dl, DataLoader):
            return not dl.indexed and stock.iterates_as_usual(dl)
        iterable = isinstance(dl, data.DataLoader) and isinstance(dl.dataset, data.IterableDataset)
        return iterable and stock.iterates_as_usual(dl)

    @classmethod
    def wrap(cls, dl: Any) -> Source:
        self = cls.around(dl)
        if self.dl.n is None:
            raise no_length_error(dl.dataset)
        return self

    @classmethod
    def around(cls, dl: Any) -> "StreamSource":
        """Return an adapter around a fastai or torch loader, whose stream need not have a length."""
        note_calls(dl.dataset)
        if isinstance(dl, DataLoader):
            return cls(dl)
        self = cls(stock.from_torch(dl))
        self.torch_collation = True
        self._reads_to_the_end, self.worker_init_fn = True, dl.worker_init_fn if dl.num_workers else None
        self.start_method = dl.multiprocessing_context and dl.multiprocessing_context.get_start_method()
        return self

    def with_settings(self, n: int | None, sharded: bool) -> "StreamSource":
        """Return an adapter around a copy of the loader, with `n` items in an epoch if that is given."""
        source = (ShardedSource if sharded else StreamSource)(self.dl)
        vars(source).update(vars(self.clone()))
        if n is not None:
            source.dl.n, source.n_is_given = n, True
        return source

    def new_loader(self, dataset: Any, **kwargs: Any) -> Any:
        if compat.knows_types(self.dl):
            return super().new_loader(dataset, **kwargs)
        # fastai would fail to load an item to learn the types. The new loader learns them from its first batch.
        template = self.clone()
        compat.skip_type_probe(template.dl)
        new = template.new_loader(dataset, **kwargs)
        for name in vars(template.dl).keys() & compat.LOADER_NOTES - vars(self.dl).keys():
            vars(new).pop(name, None)
        return new

    def check(self, options: Options) -> None:
        if options.shuffle:
            raise ValueError("shuffle=True cannot apply to a stream. Leave it out, and shuffle inside the dataset.")

    def plain_order(self) -> bool:
        return True

    def can_plan_ahead(self) -> bool:
        return False

    def order_state(self) -> list[Any]:
        return [self.dl.dataset, self._told]

    def bounds(self, layout: Layout) -> Plan:
        """Return where the batches of a pass begin and end. The plan has no keys, of which there may be billions."""
        return Plan(np.empty(0, np.int64), batch_bounds(self.dl.n, layout.bs, layout.drop_last, layout.min_tail))

    def begin_pass(self, layout: Layout, first_step: int) -> Progress | None:
        """Tell the stream of a training pass its epoch, and return where a resumed pass had come to."""
        if layout.training:
            if layout.shard.world > 1:
                unshare_epoch(self.dl.dataset)
            set_epoch(self.dl.dataset, self.epoch, self._told)
        return vars(self).pop("resume_from", None) if first_step else None

    def reader(self, seed: int, training: bool, resumable: bool, worker: int = 0) -> StreamReader:
        """Return a reader of the raw items, which gives None for each that is skipped."""
        repeating = [] if training else find_generators(self.dl.dataset)
        return StreamReader(self.dl.dataset, self._items_of, seed, resumable, worker, repeating)

    def _items_of(self, dataset: Any) -> Iterator[Any]:
        # A copy reads, so that the iterator it holds is never pickled for a worker or shared with another pass.
        dl = stock.clone(self.dl)
        dl.dataset, dl.it = dataset, iter(dataset)
        try:
            while True:
                try:
                    item = dl.create_item(None)
                    yield Transformed(None) if item is None and self.collates_none() else item
                except SkipItemException:
                    yield None
                except StopIteration:
                    return
        finally:
            del dl.it

    def steps(self, layout: Layout, seed: int, first_step: int = 0) -> PlannedSteps:
        progress, plan = self.begin_pass(layout, first_step), self.bounds(layout)
        reader = self.reader(seed, layout.training, resumable=layout.training and has_state_dict(self.dl.dataset))
        if progress is not None and progress.bookmarks[0].position == plan.span(first_step)[0]:
            if not reader.seek(progress.bookmarks[0]):
                warnings.warn(NOT_REPEATED, stacklevel=2)
            steps = self._share(reader, [], plan, layout, seed, first_step, progress.digest)
            return PlannedSteps(progress.digest, steps, len(plan))
        head = reader.read(min(1, self.dl.n))
        keyed = plan if self.n_is_given else replace(plan, order=np.arange(self.dl.n))  # as older checkpoints have it
        digest = keyed.digest() + summaries.digest(summaries.summarize(head))
        steps = self._share(reader, head, plan, layout, seed, 0, digest)
        return PlannedSteps(digest, islice(steps, first_step, None), len(plan))

    def _share(
        self, reader: StreamReader, head: list[Any], plan: Plan, layout: Layout, seed: int, first_step: int, digest: str
    ) -> Iterator[StepInfo]:
        per_step = 1 if layout.sliced else layout.shard.world
        earlier: list[Any] = []
        for step in range(first_step, layout.steps_per_rank(len(plan))):
            first, last = plan.span(step * per_step)[0], plan.span((step + 1) * per_step - 1)[1]
            read, head = head + reader.read(last - first - len(head)), []
            end = first + len(read)
            if end < last and self.n_is_given:
                yield StepInfo.empty(too_short(end, self.dl.n, layout.training))
                return
            if end < last:
                warnings.warn(f"The stream ended after {end} items, though its length is {self.dl.n}.", stacklevel=2)
            if read:
                batch = layout.batch_of(step)
                whole = [min(position, end) for position in plan.span(batch)]
                start, stop = layout.part(*whole)
                own = read[start - first : stop - first]
                request = BatchRequest(own, seed, start, layout.bs, shuffle=False, whole=[start, stop] == whole)
                if layout.sliced and (isinstance(read[0], Mapping) or not self.builds_rows_alike(may_pad=False)):
                    request = request._replace(around=(read[: start - first], read[stop - first :]))
                progress = reader.landmark and Progress([Bookmark(end, reader.landmark)], digest=digest)
                yield StepInfo(batch, request, whole[1] - whole[0], read + earlier, read[0], progress=progress)
            if end < last:
                return
            earlier = read
        yield from self._check_the_end(reader, layout)

    def _check_the_end(self, reader: StreamReader, layout: Layout) -> Iterator[StepInfo]:
        n = self.dl.n
        if self.n_is_given:  # the dropped tail and one more item are read, so that a stream of `n` gets to its end
            reader.read(max(0, n + 1 - reader.position))
            if reader.position < n:
                yield StepInfo.empty(too_short(reader.position, n, layout.training))
        elif self._reads_to_the_end and reader.position == n and reader.read(1):
            warnings.warn(
                f"The stream has more items than its length of {n}, and a pass ends there. To use all of them, have "
                "`__len__` return their number.",
                stacklevel=2,
            )

    def item(self, key: Any) -> Any:
        if key is None:
            raise SkipItemException
        return key.item if type(key) is Transformed else self.dl.after_item(key)

    def safe_to_read_here(self) -> bool:
        return True

    def in_memory(self) -> bool:
        return not stock.transforms(self.dl.after_item)

    def sample_keys(self) -> Sequence[Any]:
        return ()  # reading may use a stream up

    def item_makers(self) -> Any:
        return self.dl.after_item, self.dl.before_batch, self.dl.create_batch

    def describe(self, key: Any, position: int) -> str:
        return f"item {position} of the stream"


class Transformed(NamedTuple):
    """An item that needs no more transforms: those of a sharded stream are applied where it is read."""

    item: Any


class ShardedSource(StreamSource):
    """A stream of which each rank has its own share. Workers read and transform; the main process collates.

    `EpochIterator` takes its steps from a `ShardedPass`. `steps` is only for looking at a few of this rank's items.
    """

    def in_memory(self) -> bool:
        return False
