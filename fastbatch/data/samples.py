"""A sample of the items that a loader really gives, by which two ranks or two runs can compare their data."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fastbatch.data.build import Builder
from fastbatch.data.loader_state import LoaderState
from fastbatch.data.options import Options
from fastbatch.data.sources import Source
from fastbatch.data.sources.text import LanguageSource
from fastbatch.data.steps import BatchRequest
from fastbatch.data.workers import starting
from fastbatch.utils import rng, summaries
from fastbatch.utils.log import logger

Sample = list[summaries.Summary]
_NAMED = 3  # the most differences that a message names


def load_sample(dl_state: LoaderState, count: int) -> Sample:
    """Return the summaries of up to `count` evenly spaced items, each loaded from a fixed seed.

    The sample is empty for a stream, which reading may use up, and for a loader that makes its own batches. Ranks
    compare those by `EpochIterator.digest`, which includes the first item that a pass reads.
    """
    dl_state.source.set_split()
    if not (keys := _keys(dl_state, count)):
        return []
    load = partial(_load, dl_state.source, dl_state.options, keys)
    only_copies = dl_state.source.in_memory() and dl_state.source.safe_to_read_here()
    return load() if only_copies or not dl_state.worker_count() else dl_state.in_a_worker(load)


def sample_differences(dl_state: LoaderState, ours: Sample, theirs: Sample) -> list[str]:
    """Name a few of the places at which another sample differs from `ours`, which `dl_state` has given."""
    if len(ours) != len(theirs):
        return ["the number of items"]
    keys = _keys(dl_state, len(ours))

    def load_again() -> Sample:
        """Load in a new process if that is cheap, so that a process id is seen not to repeat."""
        dl_state.source.set_split()
        load = partial(_load, dl_state.source, dl_state.options, keys)
        forks = starting.method_for(dl_state.source) == "fork" and not torch.cuda.is_initialized()
        return dl_state.in_a_worker(load) if forks else dl_state.probe(load)

    found = zip(keys, repeatable_differences(ours, theirs, load_again), strict=False)
    return [f"item {key} at {places[0]}".removesuffix(" at ") for key, places in found if places][:_NAMED]


def repeatable_differences(ours: Sample, theirs: Sample, load_again: Callable[[], Sample]) -> list[list[str]]:
    """Return, for each item, the places at which `theirs` differs from `ours`.

    If any does, `load_again` is called, and the places at which it does not repeat `ours` are left out: they hold a
    process id, a time, or the draw of a generator that no seed reaches.
    """
    found = [summaries.differences(a, b) for a, b in zip(ours, theirs, strict=False)]
    if not any(found):
        return found
    unsteady = {place for a, b in zip(ours, load_again(), strict=False) for place in summaries.differences(a, b)}
    return [[place for place in places if place not in unsteady] for places in found]


def _keys(dl_state: LoaderState, count: int) -> list[Any]:
    keys = dl_state.source.sample_keys()
    count = min(count, len(keys))
    return [keys[i * (len(keys) - 1) // max(1, count - 1)] for i in range(count)]


def _load(source: Source, options: Options, keys: list[Any]) -> Sample:
    builder = Builder(source, options)
    with rng.fork_rng(0):
        return [summaries.summarize(_load_one(builder, key, position)) for position, key in enumerate(keys)]


def _load_one(builder: Builder, key: Any, position: int) -> Any:
    source = builder.source
    rng.seed_cpu(position)
    try:
        if isinstance(source, LanguageSource):  # a document, since its sequences depend on the batch size
            return source.dl.items.coll[key]
        return builder(BatchRequest([key], 0, position, bs=1, shuffle=False)).batch  # some load as they collate
    except Exception:  # such as a collate function that needs several items; a pass reports a real fault
        logger.debug("Sampling item %s without collating it: a batch of one has failed", key, exc_info=True)
        return builder.load_item(key, position)
