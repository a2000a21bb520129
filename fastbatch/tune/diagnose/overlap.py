"""Finding whether the ranks process the same items, by comparing their plans.

Such a job runs at a normal speed, so no timing shows that it repeats its work.
"""

from os import PathLike
from pathlib import PurePath
from typing import Any

import numpy as np
import pandas as pd
from torch.utils import data

from fastbatch.data.fingerprint import fingerprint
from fastbatch.data.loader import PlannedLoader
from fastbatch.data.loader_state import LoaderState
from fastbatch.data.samples import load_sample
from fastbatch.data.sources.stream import StreamSource
from fastbatch.tune.session import TuningSession
from fastbatch.utils import summaries

_MAX_INDEX = 200_000  # only items below this index are compared


def distinct_share(session: TuningSession) -> float | None:
    """Return how many different items the ranks process, as a share of all; None in one process, or if unknown."""
    if session.comm.world == 1:
        return None
    if session.ddp is not None:  # the ranks share out one plan
        return 1.0
    dl, dl_state = session.sandbox.loaders[0], session.sandbox.train_state
    items = session.run_and_gather(lambda: _planned_items(dl, dl_state))
    if all(items):
        return len(set().union(*items)) / sum(map(len, items))
    # Without indices, ranks that begin alike repeat each other. Others may only have shuffled the same items.
    beginnings = set(session.run_and_gather(lambda: _beginning(dl_state)))
    return len(beginnings) / len(items) if len(beginnings) < len(items) else None


def _beginning(dl_state: LoaderState) -> str:
    """Return a digest of what the first step of a pass reads, from a seed that is the same on all ranks."""
    step_info = next(dl_state.source.steps(dl_state.layout, 0).steps)
    return summaries.digest(summaries.summarize(step_info.request.keys))


def _planned_items(dl: Any, dl_state: LoaderState) -> set[Any]:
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
    once, again = ([summaries.digest(item) for item in load_sample(dl_state, 2)] for _ in range(2))
    return tuple(once) if once and once == again else fingerprint(dl_state)["items"]
