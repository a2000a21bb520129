"""Whether ranks process the same items."""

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

_MOST_INDICES = 200_000  # of a larger dataset, the first so many are compared
_MOST_ROWS = 256  # of a batch
_BEYOND_CHANCE = 0.7


def row_digests(batch: Any) -> list[int]:
    """A number for the content of each item in a batch; none if it has no tensors."""
    rows = nested.count_rows(batch) or 0
    columns = [t.as_subclass(Tensor)[:_MOST_ROWS] for t in nested.tensors(batch) if t.ndim and len(t) == rows]
    raw = [t.detach().to_dense().cpu().reshape(len(t), -1).contiguous().view(torch.uint8) for t in columns if t.numel()]
    return [zlib.crc32(row.numpy().data) for row in torch.cat(raw, 1)] if raw else []


def epoch_items(dl: Any, dl_state: LoaderState) -> set[Any] | None:
    """Names, alike on all ranks, for the items in a pass over `dl` that nothing shards. None if it has no indices."""
    source = dl_state.source
    if not source.in_workers or isinstance(source, StreamSource):
        return None
    if isinstance(dl, data.DataLoader) and not isinstance(dl, PlannedLoader):  # its sampler may do the sharding
        keys = [key for batch in dl.batch_sampler or () for key in batch]
    else:
        keys = source.order(dl_state.layout, dl_state.epoch_seed.peek()).tolist()
    if not keys or not isinstance(keys[0], int):
        return None
    dataset: Any = source.dl.dataset
    indices = np.asarray(keys)
    while isinstance(dataset, data.Subset):
        indices, dataset = np.asarray(dataset.indices)[indices], dataset.dataset
    indices = indices[indices < _MOST_INDICES]
    items = getattr(dataset, "items", None) if not source.by_row else None
    if isinstance(items, pd.DataFrame):  # a random split is another selection on each rank, from the same rows
        return set(items.index[indices]) if not items.index.equals(pd.RangeIndex(len(items))) else _rows(items, indices)
    if hasattr(items, "__getitem__") and isinstance(items[0], str | PathLike | int):  # type: ignore[index]
        return {_name(items[i]) for i in indices.tolist()}  # type: ignore[index]
    whose = _identity(dl_state) if dataset is source.dl.dataset else len(dataset)
    return {(whose, i) for i in indices.tolist()}


def _name(item: Any) -> Any:
    return PurePath(item).parts[-2:] if isinstance(item, PathLike) else item  # mount points may differ


def _rows(frame: pd.DataFrame, indices: Any) -> set[Any]:
    return set(pd.util.hash_pandas_object(frame.iloc[indices].astype(str)))


def _identity(dl_state: LoaderState) -> Any:
    """Of a dataset: its first and last item from a fixed seed, or what it holds if that does not fix them."""
    builder, layout = dl_state.builder(), dl_state.layout
    request = BatchRequest([0, dl_state.source.size(layout) - 1], 0, 0, layout.bs, False)
    once, again = (tuple(row_digests(builder(request).batch)) for _ in range(2))
    return once if once and once == again else fingerprint(dl_state.source)["items"]


def distinct_share(items: Sequence[set[Any]]) -> float:
    """How many different items the ranks process, as a share of all that they process."""
    return len(set().union(*items)) / sum(map(len, items)) if any(items) else 1.0


def distinct_in_step(digests: Sequence[list[list[int]]]) -> float | None:
    """`distinct_share` within a step, from each rank's digests. None if there are too few to tell.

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
    """`distinct_share` of the items that came just once to a rank, in any step. None if there are none."""
    counts = [Counter(digest for step in own for digest in step) for own in digests]
    once = [{digest for digest, count in own.items() if count == 1} for own in counts]
    return distinct_share(once) if any(once) else None
