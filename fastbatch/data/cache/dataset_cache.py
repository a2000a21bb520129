"""Keeping items in shared memory, as far along their pipeline as they are deterministic."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from fastbatch import resources
from fastbatch.data import shared_memory
from fastbatch.data.cache import packing
from fastbatch.data.cache.determinism import SpotCheck, UncacheableError, spot_check, start_deterministically
from fastbatch.data.cache.files import ItemFiles
from fastbatch.data.cache.key import CacheKey
from fastbatch.data.cache.store import Budget, Store, Usage
from fastbatch.data.item_pipeline import ItemPipeline
from fastbatch.data.sources import Source, stock
from fastbatch.environment import find_rank_info
from fastbatch.output import say
from fastbatch.utils import rng
from fastbatch.utils.log import LogOnce, logger
from fastbatch.utils.summaries import differences, summarize

_RESETS_BEFORE_WARNING = 3
_RELOADED_ITEMS = 8  # before each pass
_DEFAULT_SHARE, _MAX_SHARE = 0.5, 0.8  # of the memory that is available when the cache is first used


@dataclass
class DatasetCache:
    """The results of `pipeline.start` for the items of one dataset. An item is stored when it is first loaded."""

    pipeline: ItemPipeline
    store: Store
    for_stacking: bool  # no transform is left to apply, and collation only stacks the items
    reads_batches: bool  # the items that were checked can also be read a batch at a time
    _log_once: LogOnce = field(default_factory=LogOnce)

    def item(self, key: Any, seed: int) -> Any:
        """Return `pipeline.start(key)`, from the cache if it is there. Loading leaves the generators at `seed`."""
        if not self._is_index(key):
            self._log_once.debug("Items whose key is no index of the dataset, such as %r, are not cached.", key)
            return self.pipeline.start(key)
        if offset := self.store.offsets.item(key):
            return packing.unpack(self.store.bytes, offset, self.store.read)
        item = start_deterministically(self.pipeline, key, seed)
        try:
            record = packing.pack(item, self.for_stacking)
        except Exception:  # the item's own `__reduce__` may raise anything
            self._log_once.debug("Items that cannot be pickled, such as item %d, are not cached.", key, exc_info=True)
            return item
        if not self.store.put(key, record):
            self._log_once.debug("The cache has no room for item %d, and others like it are loaded in each pass.", key)
        return item

    def _is_index(self, key: Any) -> bool:
        return type(key) is int and 0 <= key < self.store.n

    def missing_keys(self, keys: Sequence[Any]) -> list[int] | None:
        """Return those of `keys` that are not cached yet, or None if `batch` could not read them anyway."""
        if not self.reads_batches or not self._is_index(keys[0]):
            return None
        indices = np.asarray(keys)
        if indices.dtype.kind != "i" or indices.min() < 0 or indices.max() >= self.store.n:
            return None
        missing: list[int] = indices[self.store.offsets[indices] == 0].tolist()
        return missing

    def batch(self, keys: Sequence[int]) -> Any:
        """Return the collated batch of `keys`, or None unless all are cached and have the same types and shapes."""
        offsets = self.store.offsets[keys]
        return packing.unpack_stacked(self.store.bytes, offsets) if offsets.all() else None

    def is_up_to_date(self, seed: int) -> bool:
        """Whether a few cached items, chosen by `seed`, equal what the pipeline gives now."""
        cached = np.flatnonzero(self.store.offsets)
        keys = np.random.default_rng(seed).choice(cached, min(_RELOADED_ITEMS, len(cached)), replace=False).tolist()
        with rng.as_in_a_worker():
            try:
                pairs = [(self.pipeline.start(key), self.item(key, seed)) for key in keys]
            except Exception:  # the pass meets the same error, and reports it
                logger.debug("An item that is in the cache no longer loads.", exc_info=True)
                return False
        return not any(differences(summarize(now), summarize(before)) for now, before in pairs)

    def needs_no_workers(self, bs: int) -> bool:
        """Whether batches only need copying out of the cache, which costs less than receiving them from a worker."""
        # `drop_last` leaves up to a batch of items unseen in the first epoch.
        return self.reads_batches and self.store.missing < min(bs, self.store.n / 2)


def _key(source: Source) -> tuple[int, Any]:
    # `tta` goes through a validation set as if it were training, and so needs a cache of its own.
    return id(source.dl.dataset), getattr(source.dl.dataset, "split_idx", None)


@dataclass
class _Entry:
    """A cache, and what tells whether it is still up to date."""

    cache: DatasetCache
    checked: SpotCheck
    key: CacheKey
    files: ItemFiles
    dataset: Any  # held, so that its id is not reused
    resets: int  # how often the cache of this dataset has been emptied
    reloads: int = 0  # how often some of its items have been loaded again and compared
    offered: bool = False  # to other ranks
    training: bool | None = None  # None until a pass over the dataset has ended


class CacheRegistry:
    """The caches of the loaders of one `DataLoaders`, which share a budget."""

    def __init__(self) -> None:
        self._entries: dict[tuple[int, Any], _Entry] = {}
        self._budget: Budget | None = None
        self._memory = 0  # the bytes that were available to this rank at first use
        self._reported = False

    def dataset_cache(
        self, source: Source, pipeline: ItemPipeline, budget: bool | int, probe: Callable[[Any], Any]
    ) -> DatasetCache:
        """Return the cache for the next pass over `source`: an empty one if anything behind its items has changed.

        `budget` is the `cache` option. `probe(f)` returns `f()`, called in a process that may load items.
        """
        if not shared_memory.SUPPORTED:
            raise UncacheableError("it needs Linux or macOS")
        for_stacking = not pipeline.remaining_tfms and stock.only_stacks(source.dl)
        take_key = partial(CacheKey, source, pipeline.cached_steps, type(pipeline.get), for_stacking, budget)
        key, resets = _key(source), 0
        if (entry := self._entries.get(key)) is not None:
            if (reason := _why_outdated(entry, take_key(), pipeline, probe)) is None:
                return replace(entry.cache, pipeline=pipeline)
            logger.debug("Emptying the cache: %s.", reason)
            resets = self._entries.pop(key).resets + 1
        checked = probe(partial(spot_check, source, pipeline, for_stacking))
        files = ItemFiles(source.dl.dataset)
        store = self._new_store(len(source.dl.dataset), budget)
        cache = DatasetCache(pipeline, store, for_stacking, reads_batches=for_stacking and checked.stackable)
        # The key is taken last: loading the first items may have changed the dataset, by opening a file for instance.
        self._entries[key] = _Entry(cache, checked, take_key(), files, source.dl.dataset, resets)
        how = "a batch at a time" if cache.reads_batches else "one by one"
        logger.debug("Caching %d items within %d bytes, to be read %s.", store.n, store.limit, how)
        if resets == _RESETS_BEFORE_WARNING:
            warnings.warn(
                f"The cache has been emptied {resets} times, because the dataset or a transform had changed. If "
                "the dataset changes itself as it is read, by counting calls for instance, `cache` gains nothing.",
                stacklevel=2,
            )
        return cache

    def report_once(self, source: Source, training: bool) -> None:
        """Say how much is cached, after a pass over `source`. The first training pass waits for validation."""
        if self._reported:
            return
        entry = self._entries.get(_key(source))
        waits = training and (entry is None or entry.training is None)
        if entry is not None:
            entry.training = training
        stores = [(each.training, each.cache.store) for each in self._entries.values() if each.training is not None]
        if stores and not waits:
            self._reported = True
            usages = [("training" if trains else "validation", store.usage) for trains, store in stores]
            say(_report(usages, stores[0][1].limit, find_rank_info().local_world), mid_pass=True)

    def clear(self) -> None:
        """Free all caches. The next pass fills a new one."""
        self._entries.clear()

    def drop(self, source: Source) -> None:
        """Free the caches of the dataset of `source`."""
        for key in [key for key, entry in self._entries.items() if entry.dataset is source.dl.dataset]:
            store = self._entries.pop(key).cache.store
            store.budget.spent[store.account] = 0

    def share(self, source: Source, all_gather_object: Callable[[Any], Sequence[Any]]) -> None:
        """Have the ranks on a node that load the same items use one store. All ranks must call this."""
        entry = self._entries.get(_key(source))
        # A store is offered once: if some ranks later see a change and others do not, their items differ.
        if entry is None or entry.offered:
            all_gather_object(None)
            return
        entry.offered = True
        store, digest = entry.cache.store, entry.checked.digest
        for offered_digest, address in filter(None, all_gather_object((digest, store.file.address))):
            if offered_digest == digest and store.move_to(address):
                logger.debug("Using the cache at %s, the first on this node with the same items.", address.path)
                return

    def _new_store(self, n: int, budget: bool | int) -> Store:
        ranks = find_rank_info().local_world
        if self._budget is None:
            self._budget, self._memory = Budget(), resources.available_memory() // ranks
        if len(self._entries) == Budget.ACCOUNTS:
            logger.debug("Dropping the oldest cache: %d datasets have one already.", Budget.ACCOUNTS)
            del self._entries[next(iter(self._entries))]
        in_use = {entry.cache.store.account for entry in self._entries.values()}
        free = [account for account in range(Budget.ACCOUNTS) if account not in in_use]
        self._budget.spent[free] = 0
        limit = self._memory * _DEFAULT_SHARE if budget is True else min(budget, self._memory * _MAX_SHARE)
        return Store(n, self._budget, account=free[0], limit=int(limit), ranks=ranks)


def _why_outdated(entry: _Entry, key: CacheKey, pipeline: ItemPipeline, probe: Callable[[Any], Any]) -> str | None:
    """Return the reason why a cache must be emptied. Otherwise forget the items whose files have changed."""
    if not key.matches(entry.key):
        return "the dataset, a transform or the budget has changed"
    store, changed = entry.cache.store, entry.files.changed_items()
    if changed is None or len(changed) > store.n / 2:  # the room of a forgotten item is not used again
        return "files that the dataset reads have changed"
    store.offsets[changed] = 0
    if key.is_complete:
        return None
    up_to_date = probe(partial(replace(entry.cache, pipeline=pipeline).is_up_to_date, seed=entry.reloads))
    entry.reloads += 1
    return None if up_to_date else "an item that was loaded again differs from its cached copy"


def _report(usages: Sequence[tuple[str, Usage]], limit: int, ranks: int) -> str:
    """Return the line that says how much the stores hold, within `limit` bytes for each of a node's `ranks`."""
    shares = " and ".join(f"{usage.held:,} of {usage.n:,} {kind} items" for kind, usage in usages)
    line = f"fastbatch: the cache holds {shares}, in {_size(sum(usage.held_bytes for _, usage in usages))}."
    if not any(usage.refused for _, usage in usages):
        return line
    needed = sum(u.n * (u.held_bytes + u.refused_bytes) / max(1, u.held + u.refused) for _, u in usages)
    return f"{line} Its budget is {_size(limit)}{' for each rank' * (ranks > 1)}; all would take about {_size(needed)}."


def _size(size: float) -> str:
    power = min((len(str(int(float(f"{size:.3g}")))) - 1) // 3, 4)
    return f"{size / 1000**power:.3g} {('bytes', 'kB', 'MB', 'GB', 'TB')[power]}"
