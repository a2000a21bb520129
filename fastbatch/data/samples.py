"""A sample of the items that a loader really gives, by which two ranks or two runs can compare their data."""

from functools import partial
from typing import Any

import torch

from fastbatch.data.build import Builder
from fastbatch.data.loader_state import LoaderState
from fastbatch.data.options import Options
from fastbatch.data.sources import Source
from fastbatch.data.steps import BatchRequest
from fastbatch.data.workers import starting
from fastbatch.data.workers.probe import call_in_a_worker
from fastbatch.utils import rng, summaries

Sample = list[summaries.Summary]
_NAMED = 3  # differences in a message


def load_sample(dl_state: LoaderState, count: int) -> Sample:
    """The summaries of up to `count` evenly spaced items, each loaded from a fixed seed.

    It is empty for a stream, which reading may use up, and for a loader that makes its own batches. Of those, the first
    item that a pass reads is part of `EpochIterator.digest`.
    """
    dl_state.source.set_split()
    keys = _keys(dl_state, count)
    return dl_state.probe(partial(_load, dl_state.source, dl_state.options, keys)) if keys else []


def sample_differences(dl_state: LoaderState, ours: Sample, theirs: Sample) -> list[str]:
    """A few of the places at which another sample differs from `ours`, which `dl_state` has given.

    Values that the loader does not repeat when asked again in a new process are left out: a process id, a time, or
    the draw of a generator that no seed reaches.
    """
    if len(ours) != len(theirs):
        return ["the number of items"]
    found = [summaries.differences(a, b) for a, b in zip(ours, theirs, strict=True)]
    if not any(found):
        return []
    dl_state.source.set_split()
    keys = _keys(dl_state, len(ours))
    load = partial(_load, dl_state.source, dl_state.options, keys)
    forks = starting.method_for(dl_state.source) == "fork" and not torch.cuda.is_initialized()
    again = call_in_a_worker(dl_state.source, dl_state.options, load) if forks else dl_state.probe(load)
    unsteady = {place for a, b in zip(ours, again, strict=False) for place in summaries.differences(a, b)}
    named = [(key, [at for at in places if at not in unsteady]) for key, places in zip(keys, found, strict=False)]
    return [f"item {key} at {places[0]}".removesuffix(" at ") for key, places in named if places][:_NAMED]


def _keys(dl_state: LoaderState, count: int) -> list[Any]:
    keys = dl_state.source.sample_keys()
    count = min(count, len(keys))
    return [keys[i * (len(keys) - 1) // max(1, count - 1)] for i in range(count)]


def _load(source: Source, options: Options, keys: list[Any]) -> Sample:
    builder = Builder(source, options)
    with rng.fork_rng(0):
        return [summaries.summarize(_one(builder, key, position)) for position, key in enumerate(keys)]


def _one(builder: Builder, key: Any, position: int) -> Any:
    source = builder.source
    rng.seed_cpu(position)
    try:
        return source.sample(key, lambda: builder(BatchRequest([key], 0, position, 1, False)).batch)
    except Exception:  # such as a collate function that needs several items; a pass reports a real fault
        return builder.load_item(key, position)
