"""Batches of any size from a few items of a loader: typical ones for speed, and the longest for memory."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import cycle, islice
from time import perf_counter
from typing import Any

import numpy as np

from fastbatch.data.build import Builder
from fastbatch.data.loader_state import LoaderState
from fastbatch.data.sources.text import SortedSource
from fastbatch.data.steps import BatchRequest
from fastbatch.plan import Shard
from fastbatch.tune.trial.stopwatch import OFF, Stopwatch
from fastbatch.utils import nested
from fastbatch.utils.patches import patched

_TYPICAL = 64  # items from which typical batches are made


def loads_in_step(dl_state: LoaderState) -> bool:
    """Whether building a batch counts as part of the step, since no worker could take it over."""
    return dl_state.source.in_workers and dl_state.source.in_memory()


class Samples:
    """Reads items for at most `seconds`, to find the longest. Each rank shuffles them in its own way."""

    def __init__(self, dl_state: LoaderState, seconds: float, rank: int = 0) -> None:
        self.dl_state = replace(dl_state, shard=Shard(), options=replace(dl_state.options, drop_last=False))
        self.source, self.seed = dl_state.source, rank
        self.typical: list[Any] = []
        self.longest: list[Any] = []  # for each tensor of a batch, the key that makes it largest
        self.read, self.unread_lengths = 0, False  # the latter: items differ in size, and not all were seen
        self._builder = Builder(self.source, self.dl_state.options)  # a cache or fast_images would change no size
        self._loaded: dict[int, Any] = {}
        if self.source.in_workers:  # otherwise the loader makes its batches itself
            self._scan(perf_counter() + seconds)

    def _keys(self) -> Iterator[Any]:
        if isinstance(self.source, SortedSource):  # it knows the lengths, and puts similar ones together
            by_length = np.argsort(self.source.dl.res).tolist()
            yield from by_length[max(0, len(by_length) - _TYPICAL) // 2 :][:_TYPICAL]
        else:
            for step_info in self.source.steps(self.dl_state.layout, self.seed)[1]:
                yield from step_info.request.keys

    def _scan(self, deadline: float) -> None:
        largest: dict[int, tuple[int, Any]] = {}
        seen = set()
        for key in self._keys():
            if (batch := self._build([key])) is None:
                continue
            self.read += 1
            self.typical += [key][: _TYPICAL - len(self.typical)]
            seen.add(sizes := tuple(t.numel() for t in nested.tensors(batch)))
            for place, size in enumerate(sizes):
                if size > largest.get(place, (-1,))[0]:
                    largest[place] = size, key
            if perf_counter() > deadline or (not sizes and self.read >= _TYPICAL):
                self.unread_lengths = len(seen) > 1
                break
        if not self.typical:
            raise ValueError("No item could be loaded: all were skipped.")
        self.longest = [key for _, key in largest.values()] if len(seen) > 1 else self.typical
        if isinstance(self.source, SortedSource):
            self.longest, self.unread_lengths = [int(np.argmax(self.source.dl.res))], False

    def _build(self, keys: list[Any]) -> Any:
        dl_state = self.dl_state
        built = self._builder(BatchRequest(keys, self.seed, 0, dl_state.layout.bs, False))
        dl_state.bad_item_log.add(built.bad, dl_state.options.max_bad_items)
        return built.pin_memory().batch if dl_state.pinned else built.batch

    def _held_batch(self, keys: list[Any], size: int) -> Any:
        """A batch for which each item is loaded just once."""
        if not self.source.in_workers:
            dl_state = replace(self.dl_state, options=replace(self.dl_state.options, bs=size, num_workers=0))
            return self._builder(next(self.source.steps(dl_state.layout, self.seed)[1]).request).batch
        load = self.source.item

        def item(key: Any) -> Any:
            if id(key) not in self._loaded:  # by identity, since a stream's keys are its raw items
                self._loaded[id(key)] = load(key)
            return self._loaded[id(key)]

        with patched(self.source, item=item):
            return self._build(keys)

    def batches(self, size: int, longest: bool = False) -> Callable[[Stopwatch], Any]:
        """A function that gives a batch of `size`, on the device and transformed, each time it is called."""
        keys = list(islice(cycle(self.longest if longest else self.typical), size))
        with_loading = loads_in_step(self.dl_state)
        held = cache(partial(self._held_batch, keys, size))  # built at the first call, inside the trial

        def fresh() -> Any:  # batch transforms may work in place
            return nested.map_tensors(lambda t: t if self.dl_state.pinned else t.clone(), held())

        def batch(watch: Stopwatch) -> Any:
            built = watch.run("data", self._build, keys) if with_loading else watch.run(OFF, fresh)
            watch.switch("transfer")
            return self.dl_state.finish(built)

        return batch
