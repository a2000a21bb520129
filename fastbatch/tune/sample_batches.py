"""Making batches of any size by repeating a few items: typical ones to measure speed, the longest for memory."""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import replace
from functools import cache
from itertools import cycle, islice
from time import perf_counter
from typing import Any

import numpy as np

from fastbatch.data.build import Builder
from fastbatch.data.loader_state import LoaderState
from fastbatch.data.sources.text import SortedSource
from fastbatch.data.steps import BatchRequest
from fastbatch.plan import Shard
from fastbatch.tune.stopwatch import UNTIMED, Stopwatch
from fastbatch.utils import nested

#: Returns a batch, on the device and transformed, and charges the time for that to the stopwatch.
BatchMaker = Callable[[Stopwatch], Any]
_TYPICAL_ITEMS = 64


def loads_in_step(dl_state: LoaderState) -> bool:
    """Whether building a batch counts as part of the step: the items are in memory, so no worker would do it."""
    return dl_state.source.in_workers and dl_state.source.in_memory()


class SampleBatches:
    """Reads a loader's items for at most `seconds`, in an order set by `seed`, and makes batches from some of them."""

    def __init__(self, dl_state: LoaderState, seconds: float, seed: int) -> None:
        self.dl_state = replace(dl_state, shard=Shard(), options=replace(dl_state.options, drop_last=False))
        self.source, self.seed = dl_state.source, seed
        self.typical_keys: list[Any] = []
        self.longest_keys: list[Any] = []  # for each tensor of a batch, the key that makes it largest
        self.items_read = 0
        self.may_miss_longest = False  # items differ in size, and there was no time to read them all
        self._builder = Builder(self.source, self.dl_state.options)  # a cache or fast_images would change no size
        self._loaded: dict[int, Any] = {}  # by the key's id, since a stream's keys are its raw items
        self.source.set_split()
        if self.source.in_workers:  # otherwise the loader makes its batches itself
            self._scan(perf_counter() + seconds)

    def batch_maker(self, size: int, longest: bool = False) -> BatchMaker:
        """Return a function that gives a batch of `size` typical items, or of the longest ones."""
        keys = list(islice(cycle(self.longest_keys if longest else self.typical_keys), size))
        rebuild = loads_in_step(self.dl_state)
        stored = cache(lambda: self._repeated_items(keys, size))  # built inside the trial, which counts its memory

        def copied() -> Any:  # batch transforms may work in place
            return nested.map_tensors(lambda t: t if self.dl_state.pinned else t.clone(), stored())

        def make(watch: Stopwatch) -> Any:
            batch = watch.run("data", self._build, self._builder, keys) if rebuild else watch.run(UNTIMED, copied)
            watch.switch("transfer")
            return self.dl_state.finish(batch)

        return make

    def _keys(self) -> Iterator[Any]:
        if isinstance(self.source, SortedSource):  # its batches hold similar lengths, so the median length is typical
            by_length = np.argsort(self.source.dl.res).tolist()
            yield from by_length[max(0, len(by_length) - _TYPICAL_ITEMS) // 2 :][:_TYPICAL_ITEMS]
        else:
            for step_info in self.source.steps(self.dl_state.layout, self.seed)[1]:
                yield from step_info.request.keys

    def _scan(self, deadline: float) -> None:
        largest: dict[int, tuple[int, Any]] = {}  # by a tensor's position in the batch: its largest size, and the key
        sizes_seen = set()
        for key in self._keys():
            if (batch := self._build(self._builder, [key])) is None:
                continue
            self.items_read += 1
            if len(self.typical_keys) < _TYPICAL_ITEMS:
                self.typical_keys.append(key)
            sizes = tuple(t.numel() for t in nested.tensors(batch))
            sizes_seen.add(sizes)
            for position, size in enumerate(sizes):
                if position not in largest or size > largest[position][0]:
                    largest[position] = size, key
            if perf_counter() > deadline or (not sizes and self.items_read >= _TYPICAL_ITEMS):
                self.may_miss_longest = len(sizes_seen) > 1
                break
        if not self.typical_keys:
            raise ValueError("No item could be loaded: all were skipped.")
        self.longest_keys = [key for _, key in largest.values()] if len(sizes_seen) > 1 else self.typical_keys
        if isinstance(self.source, SortedSource):
            self.longest_keys, self.may_miss_longest = [int(np.argmax(self.source.dl.res))], False

    def _build(self, builder: Builder, keys: list[Any]) -> Any:
        result = builder(BatchRequest(keys, self.seed, 0, self.dl_state.layout.bs, False))
        self.dl_state.bad_item_log.add(result.bad, self.dl_state.options.max_bad_items)
        return result.pin_memory().batch if self.dl_state.pinned else result.batch

    def _repeated_items(self, keys: list[Any], size: int) -> Any:
        """Build a batch from `keys`, loading each item only once however often its key repeats."""
        if not self.source.in_workers:
            dl_state = replace(self.dl_state, options=replace(self.dl_state.options, bs=size, num_workers=0))
            return self._builder(next(self.source.steps(dl_state.layout, self.seed)[1]).request).batch
        source: Any = copy(self.source)
        load = source.item

        def load_once(key: Any) -> Any:
            if id(key) not in self._loaded:
                self._loaded[id(key)] = load(key)
            return self._loaded[id(key)]

        source.item = load_once
        return self._build(Builder(source, self.dl_state.options), keys)
