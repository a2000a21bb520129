"""Building the batch of one job, with the same result in a worker and in the main process."""

import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from fastai.data.load import SkipItemException
from torch.utils.data import get_worker_info

from fastbatch.data import large
from fastbatch.data.bad_items import BadItem
from fastbatch.data.cache.dataset_cache import DatasetCache
from fastbatch.data.cache.determinism import NotDeterministicError
from fastbatch.data.generators import TOO_MANY, OwnedGenerators
from fastbatch.data.item_pipeline import ItemPipeline
from fastbatch.data.opened_files import Files
from fastbatch.data.options import Options
from fastbatch.data.shared_memory import Bytes
from fastbatch.data.sources import Source
from fastbatch.data.steps import BatchRequest
from fastbatch.plan import derive_seed, item_seeds
from fastbatch.utils import nested, pickling, rng


@dataclass
class BatchResult:
    """The outcome of a job."""

    batch: Any = None  # None if no item was left
    lost: list[int] = field(default_factory=list)  # the positions of skipped and bad items
    bad: list[BadItem] = field(default_factory=list)
    files: Files = field(default_factory=dict)  # those that were read, if the batch was built ahead of its pass
    worker_changed: bool = False  # nothing was built, since the worker's copy of the data has changed itself
    warning: str | None = None

    def pin_memory(self) -> "BatchResult":
        """Called by torch's loader, in its pinning thread."""
        return replace(self, batch=nested.map_tensors(lambda t: t.pin_memory() if t.is_cpu else t, self.batch))


class Builder:
    """Builds the batches of one pass over a source, each by the shortest way that gives the same batch."""

    def __init__(
        self,
        source: Source,
        options: Options,
        pipeline: ItemPipeline | None = None,
        dataset_cache: DatasetCache | None = None,
    ) -> None:
        self.source, self.options = source, options
        self.pipeline, self.dataset_cache = pipeline, dataset_cache  # without them, the source makes each item itself
        self.allocate: Callable[[int], Bytes] = large.recycled  # for a large batch
        self._fetch = source.fetcher() if pipeline is None else None

    def __call__(self, request: BatchRequest) -> BatchResult:
        if not len(request.keys):
            return BatchResult()
        if (batch := self._at_once(request)) is not None:
            return BatchResult(batch)
        self.source.begin(request)
        with rng.as_in_a_worker(), self._generators.kept(), self.source.sized_for(request):
            return self._fetched(request) or self._item_by_item(request, request.keys, self._item)

    @cached_property
    def _generators(self) -> OwnedGenerators:
        return OwnedGenerators(self.source)  # in the process that builds, and so after `worker_init_fn`

    @cached_property
    def _whole_batch(self) -> Callable[[BatchRequest], Any]:
        return self.source.batcher()

    def _at_once(self, request: BatchRequest) -> Any:
        """The batch, or None. An error is left for the way item by item, which tells whose it is."""
        try:
            return (
                self._whole_batch(request)
                if self.dataset_cache is None
                else self._from_cache(self.dataset_cache, request)
            )
        except Exception:
            return None

    def _from_cache(self, dataset_cache: DatasetCache, request: BatchRequest) -> Any:
        lacking = dataset_cache.lacking(request.keys)
        if lacking is None or (lacking and not dataset_cache.serves_alone(request.bs)):
            return None
        if lacking:
            with rng.as_in_a_worker():
                for key in lacking:
                    dataset_cache.item(key, request.seed)
        return dataset_cache.batch(request.keys)

    def _fetched(self, request: BatchRequest) -> BatchResult | None:
        """By the dataset's `__getitems__`, unless that draws random numbers: each item has its own seed."""
        if self._fetch is None or self._generators:
            return None
        try:
            fetched, drew = rng.watched(_batch_seed(request), partial(self._fetch, list(request.keys)))
        except Exception:
            return None
        if not isinstance(fetched, list) or len(fetched) != len(request.keys):
            batch = self.source.collate_fetched(fetched)
            return None if batch is None else BatchResult(batch)
        if drew:
            self._fetch = None
            return None
        return self._item_by_item(request, fetched, lambda item, seed: self.source.transform(item))

    def load_item(self, key: Any, seed: int) -> Any:
        """One item by itself, or None if it is skipped or fails to load."""
        with rng.as_in_a_worker(), self._generators.kept():
            items = self._items(BatchRequest([key], seed, 0, 1, False), [key], self._item, BatchResult())
        return items[0] if items else None

    def _item(self, key: Any, seed: int) -> Any:
        if self.pipeline is None:
            return self.source.item(key)
        return self.pipeline.finish(
            self.pipeline.start(key) if self.dataset_cache is None else self.dataset_cache.item(key, seed)
        )

    def _item_by_item(
        self, request: BatchRequest, inputs: Sequence[Any], make: Callable[[Any, int], Any]
    ) -> BatchResult:
        built = BatchResult(warning=TOO_MANY if self._generators.too_many else None)
        if items := self._items(request, inputs, make, built):
            self._generators.seed(_batch_seed(request))
            built.batch = self._collate(items)
            self._check_rows(request, items, built.batch)
        return built

    def _items(
        self, request: BatchRequest, inputs: Sequence[Any], make: Callable[[Any, int], Any], built: BatchResult
    ) -> list[Any]:
        """The items that load. The others are noted in `built`."""
        items = []
        seeds = item_seeds(request.seed, request.start, request.start + len(request.keys))
        for position, (key, given, seed) in enumerate(zip(request.keys, inputs, seeds, strict=True), request.start):
            try:
                item = self._seeded(make, given, seed)
            except (MemoryError, NotDeterministicError):
                raise
            except SkipItemException:
                item = None
            except Exception as error:
                item = None
                built.bad.append(self._bad_item(key, position, error))
            if item is None:
                built.lost.append(position)
            else:
                items.append(item)
        return items

    def _seeded(self, make: Callable[[Any, int], Any], given: Any, seed: int) -> Any:
        self._generators.seed(seed)
        item = make(given, seed)
        return self._seeded(make, given, seed) if self._generators.found_more() else item

    def _check_rows(self, request: BatchRequest, items: list[Any], batch: Any) -> None:
        """Refuse a batch that has the size which its loader was made with, whatever items it is given."""
        own, count = self.source.own_bs, len(items)
        resized = request.bs != own or not request.whole
        if not resized or own in (None, count) or nested.count_rows(batch) != own:
            return
        if nested.count_items([batch], count) == count:
            return
        # A collate function may make several rows of an item, or put the time axis first.
        other = self._collate(items[:1] if count > 1 else items * 2)
        if [t.shape for t in nested.tensors(other)] == [t.shape for t in nested.tensors(batch)]:
            raise ValueError(
                f"This loader made a batch of {own} rows from {count} items, so rows would be lost or repeated. It "
                f"seems to keep its own copy of the batch size. Have it go by the items that it is given or by "
                f"`self.bs`, or build it with the size that you want and use one process."
            )

    def _collate(self, items: list[Any]) -> Any:
        """The source's collation, except that we stack large images ourselves."""
        if all(type(item) is tuple and len(item) > 1 for item in items) and self.source.stacks():
            images = large.stacked([item[0] for item in items], self.allocate)
            if images is not None:
                return images, *self.source.collate([item[1:] for item in items])
        return self.source.collate(items)

    def _bad_item(self, key: Any, position: int, error: Exception) -> BadItem:
        trace = "".join(traceback.format_exception(error))
        cause = error if get_worker_info() is None else pickling.portable(error)
        return BadItem(self.source.describe(key, position), f"{type(error).__name__}: {error}", trace, cause)


def _batch_seed(request: BatchRequest) -> int:
    return derive_seed(request.seed, "collate", request.start)
