"""Batches of any size from a few items of a loader: typical ones for speed, and the longest for memory."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import cycle, islice
from time import perf_counter
from typing import Any

import numpy as np

from fastbatch.data.build import Builder
from fastbatch.data.loader_state import Feed
from fastbatch.data.sources.text import SortedSource
from fastbatch.data.steps import Job
from fastbatch.plan import Shard
from fastbatch.tune.trial.stopwatch import OFF, Stopwatch
from fastbatch.utils import nested
from fastbatch.utils.patches import patched

_TYPICAL = 64  # items from which typical batches are made


def loads_in_step(feed: Feed) -> bool:
    """Whether building a batch counts as part of the step, since no worker could take it over."""
    return feed.source.in_workers and feed.source.in_memory()


class Samples:
    """Reads items for at most `seconds`, to find the longest. Each rank shuffles them in its own way."""

    def __init__(self, feed: Feed, seconds: float, rank: int = 0) -> None:
        self.feed = replace(feed, shard=Shard(), options=replace(feed.options, drop_last=False))
        self.source, self.seed = feed.source, rank
        self.typical: list[Any] = []
        self.longest: list[Any] = []  # for each tensor of a batch, the key that makes it largest
        self.read, self.unread_lengths = 0, False  # the latter: items differ in size, and not all were seen
        self._builder = Builder(self.source, self.feed.options)  # a cache or fast_images would change no size
        self._loaded: dict[int, Any] = {}
        if self.source.in_workers:  # otherwise the loader makes its batches itself
            self._scan(perf_counter() + seconds)

    def _keys(self) -> Iterator[Any]:
        if isinstance(self.source, SortedSource):  # it knows the lengths, and puts similar ones together
            by_length = np.argsort(self.source.dl.res).tolist()
            yield from by_length[max(0, len(by_length) - _TYPICAL) // 2 :][:_TYPICAL]
        else:
            for task in self.source.tasks(self.feed.layout, self.seed)[1]:
                yield from task.job.keys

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
        feed = self.feed
        built = self._builder(Job(keys, self.seed, 0, feed.layout.bs, False))
        feed.ledger.add(built.bad, feed.options.max_bad_items)
        return built.pin_memory().batch if feed.pinned else built.batch

    def _held_batch(self, keys: list[Any], size: int) -> Any:
        """A batch for which each item is loaded just once."""
        if not self.source.in_workers:
            feed = replace(self.feed, options=replace(self.feed.options, bs=size, num_workers=0))
            return self._builder(next(self.source.tasks(feed.layout, self.seed)[1]).job).batch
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
        with_loading = loads_in_step(self.feed)
        held = cache(partial(self._held_batch, keys, size))  # built at the first call, inside the trial

        def fresh() -> Any:  # batch transforms may work in place
            return nested.map_tensors(lambda t: t if self.feed.pinned else t.clone(), held())

        def batch(watch: Stopwatch) -> Any:
            built = watch.run("data", self._build, keys) if with_loading else watch.run(OFF, fresh)
            watch.switch("transfer")
            return self.feed.finish(built)

        return batch
