"""Detecting ranks that process the same items.

Such a job runs at a normal speed, so no timing shows that it repeats its work: only comparing the items does.
"""

import zlib
from collections import Counter
from collections.abc import Sequence
from os import PathLike
from pathlib import PurePath
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.utils import data

from fastbatch.data.fingerprint import fingerprint
from fastbatch.data.loader import PlannedLoader
from fastbatch.data.loader_state import LoaderState
from fastbatch.data.sources.stream import StreamSource
from fastbatch.data.steps import BatchRequest
from fastbatch.utils import nested

_MAX_INDEX = 200_000  # only items below this index are compared
_MAX_ROWS = 256  # that are compared in a batch
_BEYOND_CHANCE = 0.7  # ranks repeat each other if their distinct share is below this part of what chance gives


def row_digests(batch: Any) -> list[int]:
    """Return a checksum of each item in a batch, or an empty list if the batch has no tensors."""
    rows = nested.count_rows(batch) or 0
    columns = [t.as_subclass(Tensor)[:_MAX_ROWS] for t in nested.tensors(batch) if t.ndim and len(t) == rows]
    raw = [t.detach().to_dense().cpu().reshape(len(t), -1).contiguous().view(torch.uint8) for t in columns if t.numel()]
    return [zlib.crc32(row.numpy().data) for row in torch.cat(raw, 1)] if raw else []


def epoch_items(dl: Any, dl_state: LoaderState) -> set[Any]:
    """Return identifiers, comparable between ranks, of the items in one pass over `dl`; none if it has no indices."""
    source = dl_state.source
    if not source.in_workers or isinstance(source, StreamSource):
        return set()
    if isinstance(dl, data.DataLoader) and not isinstance(dl, PlannedLoader):  # its sampler may do the sharding
        keys = [key for batch in dl.batch_sampler or () for key in batch]
    else:
        keys = source.order(dl_state.layout, dl_state.epoch_seed.peek()).tolist()
    if not keys or not isinstance(keys[0], int):
        return set()
    dataset: Any = source.dl.dataset
    indices = np.asarray(keys)
    while isinstance(dataset, data.Subset):
        indices, dataset = np.asarray(dataset.indices)[indices], dataset.dataset
    indices = indices[indices < _MAX_INDEX]
    items: Any = None if source.by_row else getattr(dataset, "items", None)
    if isinstance(items, pd.DataFrame):  # a random split is another selection on each rank, from the same rows
        if items.index.equals(pd.RangeIndex(len(items))):  # renumbered, so the index does not identify a row
            return set(pd.util.hash_pandas_object(items.iloc[indices].astype(str)))
        return set(items.index[indices])
    if hasattr(items, "__getitem__") and isinstance(items[0], str | PathLike | int):
        return {_item_id(items[i]) for i in indices.tolist()}
    dataset_id = _dataset_id(dl_state) if dataset is source.dl.dataset else len(dataset)
    return {(dataset_id, i) for i in indices.tolist()}


def _item_id(item: Any) -> Any:
    return PurePath(item).parts[-2:] if isinstance(item, PathLike) else item  # mount points may differ


def _dataset_id(dl_state: LoaderState) -> Any:
    """Identify a dataset by its first and last item, or by its fingerprint if a fixed seed does not reproduce them."""
    builder, layout = dl_state.builder(), dl_state.layout
    request = BatchRequest([0, dl_state.source.size(layout) - 1], 0, 0, layout.bs, False)
    once, again = (tuple(row_digests(builder(request).batch)) for _ in range(2))
    return once if once and once == again else fingerprint(dl_state)["items"]


def distinct_share(items: Sequence[set[Any]]) -> float:
    """Return the number of different items that the ranks process, divided by the number that they process in all."""
    return len(set().union(*items)) / sum(map(len, items)) if any(items) else 1.0


def distinct_in_step(digests: Sequence[list[list[int]]]) -> float | None:
    """Return the mean `distinct_share` of a step, from each rank's digests; None if there are too few steps.

    Data may repeat itself, as a table of a few categories does. So ranks count as repeating each other only if they
    have far more in common in the same step than in different ones.
    """
    steps = min(map(len, digests))
    if steps < 2:
        return None

    def share(shift: int) -> float:
        return fmean(
            distinct_share([set(own[(step + shift * rank) % steps]) for rank, own in enumerate(digests)])
            for step in range(steps)
        )

    together = share(0)
    return together if together < _BEYOND_CHANCE * share(1) else 1.0


def distinct_in_trial(digests: Sequence[list[list[int]]]) -> float | None:
    """Return the `distinct_share` of the items that a rank saw only once in the trial; None if there are none."""
    counts = [Counter(digest for step in own for digest in step) for own in digests]
    once = [{digest for digest, count in own.items() if count == 1} for own in counts]
    return distinct_share(once) if any(once) else None
