"""Comparing the data of two runs by what their loaders give, so that a checkpoint is not continued on other data.

Items that can be loaded by key are sampled before the fit. Reading may use a stream up, so of a stream the first run
only records the first batches that it trains on, and a rerun reads those again.
"""

import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from fastbatch.checkpoint.identity import columns
from fastbatch.checkpoint.state.owners import loader_parts, loader_rolled_back
from fastbatch.data.epoch_iterator import EpochIterator
from fastbatch.data.epoch_seed import EpochSeed
from fastbatch.data.loader_state import LoaderState
from fastbatch.data.samples import Sample, load_sample, repeatable_differences, sample_differences
from fastbatch.data.sources.stream import ShardedSource
from fastbatch.plan import Shard
from fastbatch.utils import nested, rng, summaries
from fastbatch.utils.log import logger

SAMPLED_ITEMS, RESAMPLED_ITEMS = 64, 16  # before a fit, and at each checkpoint
STREAM_BATCHES, _STREAM_ROWS = 2, 32  # the batches that are recorded of a stream, and the rows of each
#: For "training" and "validation": a sample of the items, and checksums of the columns and of the sampler's draws.
DataRecord = dict[str, dict[str, Any]]
#: By the id of a dataset: the dataset, and its checksums from before the first fit could fill or change it.
KnownColumns = dict[int, tuple[Any, columns.Checksums]]


def record(dl_states: Mapping[str, LoaderState], known: KnownColumns) -> DataRecord:
    """Return what a checkpoint records of these loaders. New datasets are added to `known`."""
    found = {}
    for role, dl_state in dl_states.items():
        dataset = dl_state.source.dl.dataset
        if id(dataset) not in known:
            known[id(dataset)] = dataset, columns.checksums(dl_state.source)
        text = json.dumps(sample(dl_state, SAMPLED_ITEMS))  # one text is quicker to save
        with loader_rolled_back(dl_state.source):
            found[role] = {"sample": text, "columns": known[id(dataset)][1], **_sampler_checksums(dl_state)}
    return found


def sample(dl_state: LoaderState, count: int) -> Sample:
    """Return the summaries of a few items, and leave the dataset and transforms as they were."""
    with loader_rolled_back(dl_state.source):
        return load_sample(dl_state, count)


def differing_items(dl_state: LoaderState, ours: Sample, theirs: Sample) -> list[str]:
    """Return a few places where two samples differ, and leave the dataset and transforms as they were."""
    with loader_rolled_back(dl_state.source):
        return sample_differences(dl_state, ours, theirs)


def _sampler_checksums(dl_state: LoaderState) -> dict[str, int | None]:
    """Return checksums of the order and the set of keys drawn from a fixed seed. None where two draws differ."""
    source = dl_state.source
    if source.plain_order() or not len(source.sample_keys()):
        return {"order": None, "keys": None}
    source = source.clone()
    source.epoch = 0
    layout = replace(dl_state.layout, bs=64)  # a loader that sorts by length does so within groups of batches
    draws = [source.order(layout, 0) for _ in range(2)]
    if any(draw.dtype == object for draw in draws):
        return {"order": None, "keys": None}
    found = {"order": draws, "keys": [np.unique(draw) for draw in draws]}
    return {name: zlib.crc32(a.tobytes()) if np.array_equal(a, b) else None for name, (a, b) in found.items()}


def differences(
    saved: DataRecord, now: DataRecord, dl_states: Mapping[str, LoaderState], same_world: bool
) -> list[str]:
    """Return in words how two records differ."""
    found = []
    compared = ("keys", "order") if same_world else ("keys",)  # a sampler's order may depend on the number of ranks
    for role in (role for role in saved if role in now):
        old, new, dl_state = saved[role], now[role], dl_states[role]
        places = differing_items(dl_state, json.loads(new["sample"]), json.loads(old["sample"]))
        if not places and (places := columns.differences(old["columns"], new["columns"])):
            # A column that loading the sample has changed is a count or a cache, and not the data.
            scratch = columns.differences(new["columns"], columns.checksums(dl_state.source))
            places = [at for at in places if at not in scratch]
        if places:
            found.append(f"{role} items ({', '.join(places[:3])})")
        elif any(None not in (old[name], new[name]) and old[name] != new[name] for name in compared):
            found.append(f"{role} items (those that the sampler draws)")
    return found


def changes_that_are_lost(saved: Mapping[str, Any], dl_state: LoaderState) -> list[str]:
    """Return in words how the restored training items differ from those at the time of the checkpoint `saved`."""
    places = []
    if saved.get("items"):
        places = differing_items(dl_state, sample(dl_state, RESAMPLED_ITEMS), json.loads(saved["items"]))
    if not places and saved.get("changed_columns"):
        now = columns.checksums(dl_state.source)
        if places := columns.differences(saved["changed_columns"], now):
            with loader_rolled_back(dl_state.source):  # a column that loading changes is a count or a cache
                load_sample(replace(dl_state, options=replace(dl_state.options, num_workers=0)), SAMPLED_ITEMS - 3)
                scratch = columns.differences(now, columns.checksums(dl_state.source))
            places = [at for at in places if at not in scratch]
    return [f"training items ({', '.join(places[:3])}), which that run had changed"] if places else []


# Streams


class _FixedEpochSeed(EpochSeed):
    def peek(self) -> int:
        return self.seed


def new_stream_record(iterator: EpochIterator) -> dict[str, Any] | None:
    """Return what it takes to run this pass again, with no batches yet. None if items can be sampled by key."""
    dl_state = iterator.dl_state
    if len(dl_state.source.sample_keys()):
        return None
    # A loader that makes its own batches seeds its own workers, so what it gives depends on their number.
    num_workers = 0 if dl_state.source.in_workers else dl_state.options.num_workers
    if iterator.sharded is not None and iterator.step_info is not None:  # and so does what a sharded stream gives
        num_workers = iterator.step_info.progress.workers
    return {
        "seed": iterator.seed,
        "passes": dl_state.epoch_seed.passes - 1,
        "options": {"bs": dl_state.options.bs, "num_workers": num_workers},
        "shard": (dl_state.shard.world, dl_state.shard.split),
        "batches": [],
    }


def batch_summary(batch: Any) -> summaries.Summary:
    """Return the summary of a batch's first rows."""
    return summaries.summarize(nested.take_rows(batch, slice(_STREAM_ROWS), nested.count_rows(batch) or 0))


def stream_differences(saved: Mapping[str, Any], dl_state: LoaderState) -> list[str]:
    """Return in words where a stream no longer begins as recorded. What it draws at random does not count."""
    held = [value for part in loader_parts(dl_state.source) for value in vars(part).values()]
    if any(isinstance(value, Iterator) for value in held) or len(dl_state.source.sample_keys()):
        logger.debug("The stream is not compared with the checkpoint's: it holds an iterator, or now has keys.")
        return []  # it may be one that can be read only once
    if isinstance(dl_state.source, ShardedSource) and dl_state.shard.world != saved["shard"][0]:
        logger.debug("The stream is not compared with the checkpoint's: rank 0 has another share of it.")
        return []

    def read(seed: int, reseeded: list[Any]) -> Sample:
        epoch_seed, shard = _FixedEpochSeed(saved["seed"], saved["passes"]), Shard(0, *saved["shard"])
        options = replace(dl_state.options, **saved["options"])
        as_recorded = replace(dl_state, epoch_seed=epoch_seed, options=options, shard=shard)
        with loader_rolled_back(dl_state.source), rng.fork_rng(seed, cuda=True):
            for generator in reseeded:
                rng.seed_generator(generator, seed)
            with closing(EpochIterator(as_recorded).batches()) as batches:
                return [batch_summary(batch) for batch in islice(batches, len(saved["batches"]))]

    generators = list(filter(rng.is_generator, held))
    found = repeatable_differences(read(0, []), saved["batches"], lambda: read(1, generators))
    return [f"training items (batch {i} at {places[0]})" for i, places in enumerate(found) if places][:1]
