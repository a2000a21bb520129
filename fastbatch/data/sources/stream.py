"""The adapter for iterable datasets."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

from fastai.data.load import DataLoader, SkipItemException
from torch.utils import data

from fastbatch.data.options import Options
from fastbatch.data.sources import stock
from fastbatch.data.sources.base import Source
from fastbatch.data.steps import BatchRequest, Layout, PlannedSteps, StepInfo
from fastbatch.plan import Plan
from fastbatch.utils import summaries
from fastbatch.utils.rng import PrivateRNG


class StreamSource(Source):
    """Reads the whole stream in the main process of each rank. Workers transform and collate that rank's share.

    Reading in one place is what makes each item come once, whether or not the dataset knows about workers.
    """

    dl_gives_the_same_items = True
    _reads_to_the_end = False  # as a torch loader does, whatever length the stream reports

    @classmethod
    def accepts(cls, dl: Any) -> bool:
        if isinstance(dl, DataLoader):
            return not dl.indexed and stock.iterates_as_usual(dl)
        iterable = isinstance(dl, data.DataLoader) and isinstance(dl.dataset, data.IterableDataset)
        return iterable and stock.iterates_as_usual(dl)

    @classmethod
    def wrap(cls, dl: Any) -> Source:
        self = cls(dl if isinstance(dl, DataLoader) else stock.from_torch(dl))
        self._reads_to_the_end = not isinstance(dl, DataLoader)
        if self.dl.n is None:
            raise TypeError(
                f"{type(dl.dataset).__name__} is a stream with no length, and fastai must know the steps in an epoch "
                "to run its schedules. Give the dataset a `__len__` that returns the number of items in one epoch."
            )
        return self

    def check(self, options: Options) -> None:
        if options.shuffle:
            raise ValueError("shuffle=True cannot apply to a stream. Leave it out, and shuffle inside the dataset.")

    def plain_order(self) -> bool:
        return True

    def order_state(self) -> list[Any]:
        return [self.dl.dataset]

    def _read(self, check_end: bool) -> Iterator[Any]:
        """Yield the raw items, with None for each that is skipped."""
        self.dl.it = iter(self.dl.dataset)
        try:
            for _ in range(self.dl.n):
                try:
                    yield self.dl.create_item(None)
                except SkipItemException:
                    yield None
                except StopIteration:
                    return
            if check_end and list(islice(self.dl.it, 1)):
                warnings.warn(
                    f"The stream has more items than its length of {self.dl.n}, and a pass ends there. To use all of "
                    "them, have `__len__` return their number.",
                    stacklevel=2,
                )
        finally:
            vars(self.dl).pop("it", None)

    def steps(self, layout: Layout, seed: int, first_step: int = 0) -> PlannedSteps:
        # A copy reads, so that the iterator it holds is never pickled for a worker or shared with another pass.
        reader = StreamSource(stock.clone(self.dl))._read(self._reads_to_the_end)
        random_state = PrivateRNG(seed)
        with random_state.resumed():
            head = list(islice(reader, 1))
        plan = layout.cut(self.order(layout, seed))
        steps = self._share(chain(head, reader), random_state, plan, layout, seed)
        digest = plan.digest() + summaries.digest(summaries.summarize(head))
        return PlannedSteps(digest, islice(steps, first_step, None), len(plan))

    def _share(
        self, items: Iterator[Any], state: PrivateRNG, plan: Plan, layout: Layout, seed: int
    ) -> Iterator[StepInfo]:
        per_step = 1 if layout.sliced else layout.shard.world
        earlier: list[Any] = []
        for step in range(layout.steps_per_rank(len(plan))):
            first, last = plan.span(step * per_step)[0], plan.span((step + 1) * per_step - 1)[1]
            with state.resumed():
                read = list(islice(items, last - first))
            end = first + len(read)
            if end < last:
                warnings.warn(f"The stream ended after {end} items, though its length is {self.dl.n}.", stacklevel=2)
            if read:
                batch = layout.batch_of(step)
                whole = [min(position, end) for position in plan.span(batch)]
                start, stop = layout.part(*whole)
                own = read[start - first : stop - first]
                request = BatchRequest(own, seed, start, layout.bs, shuffle=False, whole=[start, stop] == whole)
                if layout.sliced and isinstance(read[0], Mapping):  # only their collators ask for the other rows
                    request = request._replace(around=(read[: start - first], read[stop - first :]))
                yield StepInfo(batch, request, planned=whole[1] - whole[0], spare=read + earlier, read=read[0])
            if end < last:
                return
            earlier = read
        if plan.span(len(plan))[0] == self.dl.n:  # no tail was dropped, so let the reader check that the stream ends
            with state.resumed():
                next(items, None)

    def item(self, key: Any) -> Any:
        try:
            return None if key is None else self.dl.after_item(key)
        except SkipItemException:
            return None

    def stacks(self) -> bool:
        return stock.only_stacks(self.dl)

    def safe_to_read_here(self) -> bool:
        return True

    def in_memory(self) -> bool:
        return not stock.transforms(self.dl.after_item)

    def sample_keys(self) -> Sequence[Any]:
        return ()  # reading may use a stream up

    def watched(self) -> Any:
        return self.dl.after_item, self.dl.before_batch, self.dl.create_batch

    def describe(self, key: Any, position: int) -> str:
        return f"item {position} of the stream"
