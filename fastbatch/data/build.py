"""Building the batch of a request, with the same result in a worker and in the main process."""

import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from fastai.data.load import SkipItemException
from fastcore.imports import noop
from torch.utils.data import get_worker_info

from fastbatch import compat
from fastbatch.data import mappings, memory_reuse
from fastbatch.data.bad_items import BadItem
from fastbatch.data.cache.dataset_cache import DatasetCache
from fastbatch.data.cache.determinism import NotDeterministicError
from fastbatch.data.generators import TOO_MANY, OwnedGenerators, Seeds
from fastbatch.data.item_pipeline import ItemPipeline
from fastbatch.data.options import Options
from fastbatch.data.shared_memory import Bytes
from fastbatch.data.sources import Source, stock
from fastbatch.data.sources.base import Batcher
from fastbatch.data.steps import BatchRequest
from fastbatch.plan import derive_seed, item_seeds
from fastbatch.utils import nested, pickling, rng
from fastbatch.utils.log import logger

_LOST = object()  # in place of an item that was skipped, or has failed to load


@dataclass
class BatchResult:
    """A built batch, with what went wrong while it was built."""

    batch: Any = None  # None if no item was left
    lost: list[int] = field(default_factory=list)  # the positions of skipped and bad items
    bad: list[BadItem] = field(default_factory=list)
    warning: str | None = None

    def pin_memory(self) -> "BatchResult":
        """Return a copy with the batch in page-locked memory. torch's loader calls this in its pinning thread."""
        return replace(self, batch=nested.map_tensors(lambda t: t.pin_memory() if t.is_cpu else t, self.batch))


class Builder:
    """Builds the batches of one pass: whole if possible, else with `__getitems__`, else item by item."""

    def __init__(
        self,
        source: Source,
        options: Options,
        pipeline: ItemPipeline | None = None,
        dataset_cache: DatasetCache | None = None,
        owned_seed: int | None = None,  # takes the place of the pass's seed for the generators that the data owns
    ) -> None:
        self.source, self.options, self.owned_seed = source, options, owned_seed
        self.pipeline, self.dataset_cache = pipeline, dataset_cache  # without them, the source makes each item itself
        self.allocate: Callable[[int], Bytes] = memory_reuse.reusable_bytes  # gives the memory for a large batch
        self._fetch = stock.fetcher(source.dl) if pipeline is None else None
        self._whole_batch = pipeline.whole_batch if pipeline and dataset_cache is None else None

    def start_worker(self, worker: int) -> None:
        """Call the loader's own hooks for a new worker."""
        self.source.dl.wif()
        if self.source.worker_init_fn is not None:
            self.source.worker_init_fn(worker)

    def __call__(self, request: BatchRequest) -> BatchResult:
        if not len(request.keys):
            return BatchResult()
        if (batch := self._at_once(request)) is not None:
            return BatchResult(batch)
        self.source.begin(request)
        with rng.as_in_a_worker(), self._generators.restored(), stock.sized_for(self.source.dl, request):
            built = self._from_pipeline(request) or self._fetched(request)
            return built or self._item_by_item(request, request.keys, self._item)

    @cached_property
    def _generators(self) -> OwnedGenerators:
        return OwnedGenerators(self.source)  # in the process that builds, and so after `worker_init_fn`

    @cached_property
    def _batcher(self) -> Batcher | None:
        return self.source.batcher()

    def _at_once(self, request: BatchRequest) -> Any:
        """Return the whole batch from the cache or from the source's batcher, or None if neither can give it."""
        try:
            if self.dataset_cache is not None:
                return self._from_cache(self.dataset_cache, request)
            return None if self._batcher is None else self._batcher(request)
        except Exception:  # a fault in the data comes up again item by item, where the error can name the item
            logger.debug("Building this batch item by item: building it whole has failed", exc_info=True)
            return None

    def _from_cache(self, dataset_cache: DatasetCache, request: BatchRequest) -> Any:
        lacking = dataset_cache.missing_keys(request.keys)
        if lacking is None or (lacking and not dataset_cache.needs_no_workers(request.bs)):
            return None
        if lacking:
            with rng.as_in_a_worker():
                for key in lacking:
                    dataset_cache.item(key, request.seed)
        return dataset_cache.batch(request.keys)

    def _from_pipeline(self, request: BatchRequest) -> BatchResult | None:
        """Build the batch with the pipeline's `whole_batch`, or return None if that cannot be used."""
        if self._whole_batch is None or self._generators or self._generators.too_many:
            return None
        try:
            batch, drew = rng.call_seeded(_batch_seed(request), partial(self._whole_batch, request.keys, self.allocate))
        except Exception:  # as in `_at_once`
            logger.debug("Building this batch item by item: building it whole has failed", exc_info=True)
            return None
        if drew or self._generators.found_more():
            logger.debug("No longer building whole batches: the dataset draws random numbers")
            self._whole_batch = None
            return None
        return BatchResult(batch)

    def _fetched(self, request: BatchRequest) -> BatchResult | None:
        """Build the batch with the dataset's `__getitems__`, or return None if that cannot be used."""
        if self._fetch is None or self._generators:
            return None
        try:
            fetched, drew = rng.call_seeded(_batch_seed(request), partial(self._fetch, list(request.keys)))
        except Exception:  # as in `_at_once`
            logger.debug("Loading this batch item by item: __getitems__ has failed", exc_info=True)
            return None
        if not isinstance(fetched, list) or len(fetched) != len(request.keys):
            batch = self.source.collate(fetched) if self.source.collates_fetched else None
            return None if batch is None else BatchResult(batch)
        if drew:
            logger.debug("No longer using __getitems__: it draws random numbers, and each item must have its own seed")
            self._fetch = None
            return None
        after_item = self.source.dl.after_item if stock.transforms(self.source.dl.after_item) else noop
        return self._item_by_item(request, fetched, lambda item, seed: after_item(item))

    def load_item(self, key: Any, seed: int) -> Any:
        """Return one item without collating it, or None if it is skipped or fails to load."""
        request = BatchRequest([key], seed, start=0, bs=1, shuffle=False)
        with rng.as_in_a_worker(), self._generators.restored():
            items = self._items(request, [key], self._item, BatchResult())
        return items[0] if items else None

    def _item(self, key: Any, seed: int) -> Any:
        if self.pipeline is None:
            return self.source.item(key)
        started = self.pipeline.start(key) if self.dataset_cache is None else self.dataset_cache.item(key, seed)
        return self.pipeline.finish(started)

    def _item_by_item(
        self, request: BatchRequest, inputs: Sequence[Any], make: Callable[[Any, int], Any]
    ) -> BatchResult:
        built = BatchResult(warning=TOO_MANY if self._generators.too_many else None)
        items = self._items(request, inputs, make, built)
        nones = sum(item is None for item in items)
        try:
            built.batch = self._collate_seeded(request, items) if items else None
        except Exception:
            if nones < len(items):  # otherwise the collate function has dropped them all, as may happen to a slice
                raise
        if built.batch is not None:
            self._check_rows(request, items, built.batch)
        if nones and (built.batch is None or nested.count_rows(built.batch) == len(items) - nones):
            loaded = [at for at in range(request.start, request.start + len(request.keys)) if at not in built.lost]
            built.lost += [at for at, item in zip(loaded, items, strict=True) if item is None or built.batch is None]
        return built

    def _collate_seeded(self, request: BatchRequest, items: list[Any]) -> Any:
        """Collate from the seed of the batch. A mapping gets the same draws and padding on any number of ranks."""
        seed = _batch_seed(request)
        seeds = Seeds(seed, seed if self.owned_seed is None else _batch_seed(request._replace(seed=self.owned_seed)))
        self._generators.seed(seeds)
        batch = self._collate(items)
        if request.cut_from_whole and any(map(len, request.around)):
            return self._cut_from_whole(request, len(items)) or batch
        if not isinstance(batch, Mapping):
            return batch
        if self._generators.found_more_in_collating():
            return self._collate_seeded(request, items)
        if not any(map(len, request.around)):
            return batch
        drew = self._generators.drew_since(seeds)
        if drew or (mappings.padding_may_matter(batch) and not stock.only_stacks(self.source.dl)):
            return self._cut_from_whole(request, len(items)) or batch
        return batch

    def _cut_from_whole(self, request: BatchRequest, count: int) -> Any:
        """Build the whole batch as one process would, and return the `count` rows of this slice, if it has rows."""
        before, after = request.around
        keys = [*before, *request.keys, *after]
        whole = self(request._replace(keys=keys, start=request.start - len(before), whole=True, around=((), ())))
        first = len(before) - sum(position < request.start for position in whole.lost)
        return nested.slice_of(whole.batch, slice(first, first + count), len(keys) - len(whole.lost))

    def _items(
        self, request: BatchRequest, inputs: Sequence[Any], make: Callable[[Any, int], Any], built: BatchResult
    ) -> list[Any]:
        """Return the items that load, and record the others in `built`."""
        items = []
        span = request.start, request.start + len(request.keys)
        of_pass = item_seeds(request.seed, *span)
        seeds = map(Seeds, of_pass, of_pass if self.owned_seed is None else item_seeds(self.owned_seed, *span))
        keeps_none = self.source.collates_none()
        for position, (key, given, seed) in enumerate(zip(request.keys, inputs, seeds, strict=True), request.start):
            try:
                item = self._seeded(make, given, seed)
            except (MemoryError, NotDeterministicError):
                raise
            except SkipItemException:
                item = _LOST
            except Exception as error:  # `BadItemLog` raises it, or warns of it if `max_bad_items` allows
                item = _LOST
                built.bad.append(self._bad_item(key, position, error))
            if item is _LOST or (item is None and not keeps_none):
                built.lost.append(position)
            else:
                items.append(item)
        return items

    def _seeded(self, make: Callable[[Any, int], Any], given: Any, seeds: Seeds) -> Any:
        """Make an item from its seed. If that has created new random generators, make it again with those seeded."""
        self._generators.seed(seeds)
        item = make(given, seeds.of_globals)
        return self._seeded(make, given, seeds) if self._generators.found_more() else item

    def _check_rows(self, request: BatchRequest, items: list[Any], batch: Any) -> None:
        """Raise if a loader has ignored the number of items, and made a batch of the size that it was built with."""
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
        """Collate as the source does, except that large images are stacked straight into reusable memory."""
        if all(type(item) is tuple and len(item) > 1 for item in items) and stock.only_stacks(self.source.dl):
            images = memory_reuse.stack_uint8([item[0] for item in items], self.allocate)
            if images is not None:
                others = [item[1:] for item in items]
                return images, *(memory_reuse.stack_targets(others) or self.source.collate(others))
        if isinstance(items[0], Mapping):
            return mappings.collate_copies(self.source.collate, items)
        return self.source.collate(items)

    def _bad_item(self, key: Any, position: int, error: Exception) -> BadItem:
        trace = "".join(traceback.format_exception(error))
        cause = error if get_worker_info() is None else pickling.picklable_error(error)
        return BadItem(self.source.describe(key, position), f"{type(error).__name__}: {error}", trace, cause)


def is_on_device(x: Any, device: torch.device) -> bool:
    """Whether all tensors in the batch `x` are on `device`."""
    if type(x) is torch.Tensor:
        return x.device == device
    if isinstance(x, tuple):  # the usual batch, for which `nested` would take as long as building one of a table
        return all(is_on_device(part, device) for part in x)
    return all(compat.retyped(t, torch.Tensor).device == device for t in nested.tensors(x))


def _batch_seed(request: BatchRequest) -> int:
    return derive_seed(request.seed, "collate", request.start)
