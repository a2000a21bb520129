"""Telling one stream from another. Reading may use a stream up, so a first run only notes the batches that it gets."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import Any

from fastbatch.checkpoint import owners
from fastbatch.data.epoch_iterator import EpochIterator
from fastbatch.data.epoch_seed import EpochSeed
from fastbatch.data.loader_state import LoaderState
from fastbatch.plan import Shard
from fastbatch.utils import nested, rng, summaries
from fastbatch.utils.rollback import rolled_back

BATCHES, _ROWS = 2, 32


class _FixedEpochSeed(EpochSeed):
    def peek(self) -> int:
        return self.seed


def start_of(turn: EpochIterator) -> dict[str, Any] | None:
    """What it takes to run the pass again, with room for its first batches. None if items can be sampled by key."""
    dl_state = turn.dl_state
    if len(dl_state.source.sample_keys()):
        return None
    # A loader that makes its own batches seeds its own workers, so what it gives depends on their number.
    options = {
        "bs": dl_state.options.bs,
        "num_workers": 0 if dl_state.source.in_workers else dl_state.options.num_workers,
    }
    shard = dl_state.shard.world, dl_state.shard.split
    return {
        "seed": turn.seed,
        "passes": dl_state.epoch_seed.passes - 1,
        "options": options,
        "shard": shard,
        "batches": [],
    }


def summary(batch: Any) -> summaries.Summary:
    """That of the first rows."""
    return summaries.summarize(nested.take_rows(batch, slice(_ROWS), nested.count_rows(batch) or 0))


def differences(saved: Mapping[str, Any], dl_state: LoaderState) -> list[str]:
    """Where the stream no longer begins as it did, leaving out what it draws at random."""
    parts = owners.parts_of(dl_state.source)
    held = [value for part in parts for value in vars(part).values()]
    if any(isinstance(value, Iterator) for value in held) or len(dl_state.source.sample_keys()):
        return []  # it may be one that can be read only once

    def read(seed: int, reseed: bool) -> list[summaries.Summary]:
        epoch_seed, options = (
            _FixedEpochSeed(saved["seed"], saved["passes"]),
            replace(dl_state.options, **saved["options"]),
        )
        fork_rng = replace(dl_state, epoch_seed=epoch_seed, options=options, shard=Shard(0, *saved["shard"]))
        with rolled_back(*parts), rng.fork_rng(seed, cuda=True):
            for generator in filter(rng.is_generator, held * reseed):
                rng.seed_generator(generator, seed)
            with closing(EpochIterator(fork_rng).batches()) as batches:
                return [summary(batch) for batch in islice(batches, len(saved["batches"]))]

    ours = read(0, reseed=False)
    found = [summaries.differences(a, b) for a, b in zip(ours, saved["batches"], strict=False)]
    if not any(found):
        return []
    unsteady = {at for a, b in zip(ours, read(1, reseed=True), strict=False) for at in summaries.differences(a, b)}
    return [f"batch {i} at {at}" for i, places in enumerate(found) for at in places if at not in unsteady][:1]
