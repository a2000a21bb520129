"""What a run's loaders give and hold, so that a checkpoint is not continued on other data."""

import json
import zlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fastbatch.checkpoint import columns, owners
from fastbatch.data.loader_state import LoaderState
from fastbatch.data.samples import load_sample, sample_differences
from fastbatch.utils.rollback import rolled_back

SAMPLED_ITEMS = 64
#: By role, "training" or "validation".
Identity = dict[str, dict[str, Any]]


def identity_of(
    dl_states: Mapping[str, LoaderState], known_columns: dict[int, tuple[Any, columns.Checksums]]
) -> Identity:
    """`known_columns` keeps those of each dataset as they were before the first fit could fill or change them."""
    found = {}
    for role, dl_state in dl_states.items():
        dataset = dl_state.source.dl.dataset
        if id(dataset) not in known_columns:
            known_columns[id(dataset)] = dataset, columns.checksums(dl_state.source)
        with rolled_back(*owners.parts_of(dl_state.source)):
            sample = json.dumps(load_sample(dl_state, SAMPLED_ITEMS))  # one text is quicker to save
        with rolled_back(*owners.parts_of(dl_state.source)):
            found[role] = {"sample": sample, "columns": known_columns[id(dataset)][1], **_order(dl_state)}
    return found


def _order(dl_state: LoaderState) -> dict[str, int | None]:
    """Checksums of the keys that a sampler draws from a fixed seed. None for what it does not itself repeat."""
    source = dl_state.source
    if source.plain_order() or not len(source.sample_keys()):
        return {"order": None, "keys": None}
    source = source.clone()
    source.epoch = 0
    layout = replace(dl_state.layout, bs=64)  # one that sorts by length does so within groups of batches
    draws = [source.order(layout, 0) for _ in range(2)]
    if any(draw.dtype == object for draw in draws):
        return {"order": None, "keys": None}
    found = {"order": draws, "keys": [np.unique(draw) for draw in draws]}
    return {name: zlib.crc32(a.tobytes()) if np.array_equal(a, b) else None for name, (a, b) in found.items()}


def differences(saved: Identity, now: Identity, dl_states: Mapping[str, LoaderState], same_layout: bool) -> list[str]:
    """What differs, in words. A sampler's order may follow from the number of ranks, and its keys may not."""
    found = []
    for role in (role for role in saved if role in now):
        old, new, dl_state = saved[role], now[role], dl_states[role]
        with rolled_back(*owners.parts_of(dl_state.source)):
            places = sample_differences(dl_state, json.loads(new["sample"]), json.loads(old["sample"]))
        if not places and (places := columns.differences(old["columns"], new["columns"])):
            # One that loading the sample has changed is a count or a cache, and not the data.
            places = [
                at for at in places if at not in columns.differences(new["columns"], columns.checksums(dl_state.source))
            ]
        if places:
            found.append(f"{role} items ({', '.join(places[:3])})")
        elif any(None not in (old[x], new[x]) and old[x] != new[x] for x in ("keys", "order")[: 1 + same_layout]):
            found.append(f"{role} items (those that the sampler draws)")
    return found
