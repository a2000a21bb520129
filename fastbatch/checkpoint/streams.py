"""Telling one stream from another. Reading may use a stream up, so a first run only notes the batches that it gets."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import Any

from fastbatch.checkpoint import owners
from fastbatch.data.epoch_iterator import Pass
from fastbatch.data.epoch_seed import Clock
from fastbatch.data.loader_state import Feed
from fastbatch.plan import Shard
from fastbatch.utils import nested, rng, summaries
from fastbatch.utils.rollback import rolled_back

BATCHES, _ROWS = 2, 32


class _FixedClock(Clock):
    def peek(self) -> int:
        return self.seed


def start_of(turn: Pass) -> dict[str, Any] | None:
    """What it takes to run the pass again, with room for its first batches. None if items can be sampled by key."""
    feed = turn.feed
    if len(feed.source.sample_keys()):
        return None
    # A loader that makes its own batches seeds its own workers, so what it gives depends on their number.
    options = {"bs": feed.options.bs, "num_workers": 0 if feed.source.in_workers else feed.options.num_workers}
    shard = feed.shard.world, feed.shard.split
    return {"seed": turn.seed, "passes": feed.clock.passes - 1, "options": options, "shard": shard, "batches": []}


def summary(batch: Any) -> summaries.Summary:
    """That of the first rows."""
    return summaries.summarize(nested.take_rows(batch, slice(_ROWS), nested.count_rows(batch) or 0))


def differences(saved: Mapping[str, Any], feed: Feed) -> list[str]:
    """Where the stream no longer begins as it did, leaving out what it draws at random."""
    parts = owners.parts_of(feed.source)
    held = [value for part in parts for value in vars(part).values()]
    if any(isinstance(value, Iterator) for value in held) or len(feed.source.sample_keys()):
        return []  # it may be one that can be read only once

    def read(seed: int, reseed: bool) -> list[summaries.Summary]:
        clock, options = _FixedClock(saved["seed"], saved["passes"]), replace(feed.options, **saved["options"])
        aside = replace(feed, clock=clock, options=options, shard=Shard(0, *saved["shard"]))
        with rolled_back(*parts), rng.aside(seed, cuda=True):
            for generator in filter(rng.is_generator, held * reseed):
                rng.seed_generator(generator, seed)
            with closing(Pass(aside).batches()) as batches:
                return [summary(batch) for batch in islice(batches, len(saved["batches"]))]

    ours = read(0, reseed=False)
    found = [summaries.differences(a, b) for a, b in zip(ours, saved["batches"], strict=False)]
    if not any(found):
        return []
    unsteady = {at for a, b in zip(ours, read(1, reseed=True), strict=False) for at in summaries.differences(a, b)}
    return [f"batch {i} at {at}" for i, places in enumerate(found) for at in places if at not in unsteady][:1]
