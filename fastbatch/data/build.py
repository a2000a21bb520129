"""Building the batch of one job, with the same result in a worker and in the main process."""

import pickle
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from fastbatch import nested, rng
from fastbatch.data.bad_items import BadItem
from fastbatch.data.options import Options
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


@contextmanager
def as_in_a_worker() -> Iterator[None]:
    """One torch thread, since sums differ in the last bit between thread counts, and generators of its own."""
    threads = torch.get_num_threads()
    with rng.aside():
        if threads > 1:
            torch.set_num_threads(1)
        try:
            yield
        finally:
            if threads > 1:
                torch.set_num_threads(threads)


class Builder:
    """Builds the batches of one pass over a source."""

    def __init__(self, source: Source, options: Options) -> None:
        self.source, self.options = source, options

    def __call__(self, job: Job) -> Built:
        if not len(job.keys):
            return Built()
        self.source.begin(job)
        if (batch := self.source.whole_batch(job)) is not None:
            return Built(batch)
        with as_in_a_worker():
            return self._item_by_item(job)

    def _item_by_item(self, job: Job) -> Built:
        built, items = Built(), []
        seeds = item_seeds(job.seed, job.start, job.start + len(job.keys))
        for position, (key, seed) in enumerate(zip(job.keys, seeds, strict=True), job.start):
            rng.seed_cpu(seed)
            try:
                item = self.source.item(key)
            except MemoryError:
                raise
            except Exception as error:
                item = None
                built.bad.append(self._bad_item(key, position, error))
            if item is None:
                built.lost.append(position)
            else:
                items.append(item)
        if items:
            rng.seed_cpu(derive_seed(job.seed, "collate", job.start))
            built.batch = self.source.collate(items)
        return built

    def _bad_item(self, key: Any, position: int, error: Exception) -> BadItem:
        trace = "".join(traceback.format_exception(error))
        cause: Exception | None = error
        if torch.utils.data.get_worker_info() is not None:
            try:
                cause = pickle.loads(pickle.dumps(error))
            except Exception:  # not every exception survives the trip from a worker
                cause = None
        return BadItem(self.source.describe(key, position), f"{type(error).__name__}: {error}", trace, cause)
