"""Keeping items in shared memory, as far along their pipeline as they are deterministic."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from fastbatch import resources
from fastbatch.data import changes, opened_files
from fastbatch.data.cache import packing
from fastbatch.data.cache.determinism import UncacheableError, spot_check, start_without_draws
from fastbatch.data.cache.store import Budget, Store
from fastbatch.data.item_pipeline import ItemPipeline
from fastbatch.data.shared_memory import SUPPORTED
from fastbatch.data.sources import Source
from fastbatch.utils import rng
from fastbatch.utils.summaries import differences, summarize

_SUSPICIOUS_RENEWALS = 3
_RELOADED = 8  # items in each pass, where a scan cannot tell whether the dataset has changed
_DEFAULT_SHARE, _LARGEST_SHARE = 0.5, 0.8  # of the memory that is available when the cache is first used


@dataclass
class DatasetCache:
    """The cached items of one dataset under one recipe."""

    pipeline: ItemPipeline
    store: Store
    for_stacking: bool  # the items are finished, and are collated in the usual way
    rows: bool  # and those that were checked can be read a batch at a time
    digest: str  # of the items that were checked

    def item(self, key: Any, seed: int) -> Any:
        """What `pipeline.start(key)` gives, with the generators at `seed` if anything is left to do."""
        if not self._holds(key):
            return self.pipeline.start(key)
        if offset := self.store.offsets.item(key):
            return packing.unpack(self.store.bytes, offset)
        started = start_without_draws(self.pipeline, key, seed)
        try:
            record = packing.pack(started, self.for_stacking)
        except Exception:  # an odd item that cannot be pickled is loaded each time
            return started
        self.store.put(key, record)
        return started

    def _holds(self, key: Any) -> bool:
        return type(key) is int and 0 <= key < self.store.n

    def lacking(self, keys: Sequence[Any]) -> list[int] | None:
        """Those of `keys` that have no record, or None if they cannot be read as a batch at all."""
        indices = np.asarray(keys) if self.rows and self._holds(keys[0]) else None
        if indices is None or indices.dtype.kind != "i" or indices.min() < 0 or indices.max() >= self.store.n:
            return None
        lacking: list[int] = indices[self.store.offsets[indices] == 0].tolist()
        return lacking

    def batch(self, keys: Sequence[int]) -> Any:
        """The batch of `keys` in one go, or None."""
        offsets = self.store.offsets[keys]
        return packing.unpack_stacked(self.store.bytes, offsets) if offsets.all() else None

    def is_up_to_date(self, seed: int) -> bool:
        """Whether a random few of the items that are held are what the recipe gives now."""
        held = np.flatnonzero(self.store.offsets)
        keys = np.random.default_rng(seed).choice(held, min(_RELOADED, len(held)), replace=False).tolist()
        with rng.as_in_a_worker():
            try:
                pairs = [(self.pipeline.start(key), self.item(key, seed)) for key in keys]
            except Exception:  # it did load before; the pass reports the error
                return False
        return not any(differences(summarize(now), summarize(kept)) for now, kept in pairs)

    def serves_alone(self, bs: int) -> bool:
        """Whether batches are only copied out, which costs less than taking them from a worker."""
        # `drop_last` leaves up to a batch of items unseen in the first epoch.
        return self.rows and self.store.missing < min(bs, self.store.n / 2)


@dataclass
class _Entry:
    dataset_cache: DatasetCache
    state: int  # the signature of all that its items depend on
    conclusive: bool  # any change to the items would alter that
    files: opened_files.Files  # those that the checked items have read, which takes in any that all items read
    dataset: Any  # held, so that its id is not reused
    renewals: int  # how often the shelf has been emptied
    checks: int = 0  # how often some of its items have been loaded again
    offered: bool = False  # to other ranks


class CacheRegistry:
    """The shelves of loaders that share a budget."""

    def __init__(self) -> None:
        self._entries: dict[tuple[int, Any], _Entry] = {}
        self._budget: Budget | None = None
        self._memory = 0

    def dataset_cache(
        self, source: Source, pipeline: ItemPipeline, budget: bool | int, probe: Callable[[Any], Any]
    ) -> DatasetCache:
        """The shelf for the next pass over `source`: an empty one if anything that its items depend on has changed.

        Where a scan cannot tell, some items are loaded again and compared. `probe` calls a function that loads items.
        """
        if not SUPPORTED:
            raise UncacheableError("it needs Linux or macOS")
        for_stacking = not pipeline.fresh and source.stacks()
        depends_on = source.getters(), pipeline.fixed, type(pipeline.get), for_stacking, repr(budget)
        scan = partial(changes.Scan, depends_on, changes.THOROUGH, ignored=[source.dl])
        entry, now = self._entries.get(place := _place(source)), scan()
        same = entry is not None and entry.state == now.signature and not opened_files.changed(entry.files)
        if entry is not None and same and not now.conclusive:
            same = probe(partial(replace(entry.dataset_cache, pipeline=pipeline).is_up_to_date, entry.checks))
            entry.checks += 1
        if entry is None or not same:
            self._entries.pop(place, None)
            rows, digest, files = probe(partial(spot_check, source, pipeline, for_stacking, now.reach.users_code))
            dataset_cache = DatasetCache(
                pipeline, self._new_store(len(source.dl.dataset), budget), for_stacking, rows, digest
            )
            renewals = 0 if entry is None else entry.renewals + 1
            entry = self._entries[place] = _Entry(
                dataset_cache, scan().signature, now.conclusive, files, source.dl.dataset, renewals
            )
            if renewals == _SUSPICIOUS_RENEWALS:
                warnings.warn(
                    f"The cache has been emptied {renewals} times, because the dataset or a transform had changed. If "
                    "the dataset changes itself as it is read, by counting calls for instance, `cache` gains nothing.",
                    stacklevel=2,
                )
        return replace(entry.dataset_cache, pipeline=pipeline)

    def is_settled(self, source: Source) -> bool:
        """Whether `dataset_cache` can be called for `source` at any time, without loading an item to compare it."""
        entry = self._entries.get(_place(source))
        return entry is not None and entry.conclusive

    def _new_store(self, n: int, budget: bool | int) -> Store:
        ranks = resources.find_rank_info().local_world
        if self._budget is None:
            self._budget, self._memory = Budget(), resources.available_memory() // ranks
        if len(self._entries) == Budget.ACCOUNTS:
            del self._entries[next(iter(self._entries))]
        taken = {entry.dataset_cache.store.account for entry in self._entries.values()}
        free = [account for account in range(Budget.ACCOUNTS) if account not in taken]
        self._budget.spent[free] = 0
        limit = self._memory * _DEFAULT_SHARE if budget is True else min(budget, self._memory * _LARGEST_SHARE)
        return Store(n, self._budget, free[0], int(limit), ranks)

    def drop(self, source: Source) -> None:
        """Free what is held for the dataset of `source`."""
        for place in [place for place in self._entries if place[0] == id(source.dl.dataset)]:
            store = self._entries.pop(place).dataset_cache.store
            store.budget.spent[store.account] = 0

    def share(self, source: Source, all_gather_object: Callable[[Any], Sequence[Any]]) -> None:
        """Have the ranks on each node use one store. All ranks must call this."""
        entry = self._entries.get(_place(source))
        # A store is offered once: if some ranks later see a change and others do not, their items differ.
        if entry is None or entry.offered:
            all_gather_object(None)
            return
        entry.offered, dataset_cache = True, entry.dataset_cache
        for digest, address in filter(
            None, all_gather_object((dataset_cache.digest, dataset_cache.store.file.address))
        ):
            if digest == dataset_cache.digest and dataset_cache.store.move_to(address):
                return


def _place(source: Source) -> tuple[int, Any]:
    """`tta` goes through a validation set as if it were training, and so has a shelf of its own."""
    return id(source.dl.dataset), getattr(source.dl.dataset, "split_idx", None)
