"""Building the batch of one job, with the same result in a worker and in the main process."""

import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from fastai.data.load import SkipItemException
from torch.utils.data import get_worker_info

from fastbatch import nested, pickling, rng
from fastbatch.data import large
from fastbatch.data.bad_items import BadItem
from fastbatch.data.cache.determinism import NotDeterministicError
from fastbatch.data.cache.shelves import Shelf
from fastbatch.data.options import Options
from fastbatch.data.recipe import Recipe
from fastbatch.data.shared import Bytes
from fastbatch.data.sources import Source
from fastbatch.data.tasks import Job
from fastbatch.plan import derive_seed, item_seeds


@dataclass
class Built:
    """The outcome of a job."""

    batch: Any = None  # None if no item was left
    lost: list[int] = field(default_factory=list)  # the positions of skipped and bad items
    bad: list[BadItem] = field(default_factory=list)

    def pin_memory(self) -> "Built":
        """Called by torch's loader, in its pinning thread."""
        return replace(self, batch=nested.map_tensors(lambda t: t.pin_memory() if t.is_cpu else t, self.batch))


class Builder:
    """Builds the batches of one pass over a source, each by the shortest way that gives the same batch."""

    def __init__(
        self, source: Source, options: Options, recipe: Recipe | None = None, shelf: Shelf | None = None
    ) -> None:
        self.source, self.options = source, options
        self.recipe, self.shelf = recipe, shelf  # without them, the source makes each item itself
        self.allocate: Callable[[int], Bytes] = large.recycled  # for a large batch
        self._fetch = source.fetcher() if recipe is None else None

    def __call__(self, job: Job) -> Built:
        if not len(job.keys):
            return Built()
        if (batch := self._at_once(job)) is not None:
            return Built(batch)
        self.source.begin(job)
        with rng.as_in_a_worker():
            return self._fetched(job) or self._item_by_item(job, job.keys, self._item)

    @cached_property
    def _whole_batch(self) -> Callable[[Job], Any]:
        return self.source.batcher()

    def _at_once(self, job: Job) -> Any:
        """The batch, or None. An error is left for the way item by item, which tells whose it is."""
        try:
            return self._whole_batch(job) if self.shelf is None else self._from_shelf(self.shelf, job)
        except Exception:
            return None

    def _from_shelf(self, shelf: Shelf, job: Job) -> Any:
        lacking = shelf.lacking(job.keys)
        if lacking is None or (lacking and not shelf.serves_alone(job.bs)):
            return None
        if lacking:
            with rng.as_in_a_worker():
                for key in lacking:
                    shelf.item(key, job.seed)
        return shelf.batch(job.keys)

    def _fetched(self, job: Job) -> Built | None:
        """By the dataset's `__getitems__`, unless that draws random numbers: each item has its own seed."""
        if self._fetch is None:
            return None
        try:
            fetched, drew = rng.watched(_batch_seed(job), partial(self._fetch, list(job.keys)))
        except Exception:
            return None
        if not isinstance(fetched, list) or len(fetched) != len(job.keys):
            batch = self.source.collate_fetched(fetched)
            return None if batch is None else Built(batch)
        if drew:
            self._fetch = None
            return None
        return self._item_by_item(job, fetched, lambda item, seed: self.source.transform(item))

    def load_item(self, key: Any, seed: int) -> Any:
        """One item by itself, or None if it is skipped or fails to load."""
        with rng.as_in_a_worker():
            items = self._items(Job([key], seed, 0, 1, False), [key], self._item, Built())
        return items[0] if items else None

    def _item(self, key: Any, seed: int) -> Any:
        if self.recipe is None:
            return self.source.item(key)
        return self.recipe.finish(self.recipe.start(key) if self.shelf is None else self.shelf.item(key, seed))

    def _item_by_item(self, job: Job, inputs: Sequence[Any], make: Callable[[Any, int], Any]) -> Built:
        built = Built()
        if items := self._items(job, inputs, make, built):
            rng.seed_cpu(_batch_seed(job))
            built.batch = self._collate(items)
        return built

    def _items(self, job: Job, inputs: Sequence[Any], make: Callable[[Any, int], Any], built: Built) -> list[Any]:
        """The items that load. The others are noted in `built`."""
        items = []
        seeds = item_seeds(job.seed, job.start, job.start + len(job.keys))
        for position, (key, given, seed) in enumerate(zip(job.keys, inputs, seeds, strict=True), job.start):
            rng.seed_cpu(seed)
            try:
                item = make(given, seed)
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


def _batch_seed(job: Job) -> int:
    return derive_seed(job.seed, "collate", job.start)
