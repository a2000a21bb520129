"""Remembering which items each batch of a learner's last pass held, for `gather_batches`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

import numpy as np
from fastai.data.load import DataLoader
from fastai.learner import Learner
from numpy.typing import NDArray
from torch.utils import data

from fastbatch import compat
from fastbatch.data.loader import PlannedLoader
from fastbatch.data.sources.opaque import OpaqueSource
from fastbatch.data.steps import StepInfo, as_order
from fastbatch.loop.loaders import OpenPass


class BatchInfo(NamedTuple):
    """A batch, or a slice of one, that this rank has run."""

    number: int  # in the pass
    rows: int | None = None  # None if the loader makes its own batches
    keys: NDArray[Any] | None = None  # the dataset index of each row, if the loader has indices
    counts: bool = True  # False for an idle rank's placeholder, and for a batch that one process would not have run


@dataclass
class PassLog:
    """The batches that this rank has run in one pass."""

    batches: list[BatchInfo] = field(default_factory=list)
    shared: bool = False  # the other ranks have run the rest
    sliced: bool = False  # each rank has run a slice of every batch
    #: For batches without `keys`, the dataset indices of all rows of the pass. Empty if they come in dataset order, and
    #: None if there is no telling.
    order: list[Any] | None = field(default_factory=list)
    given: "ref[Any] | None" = None  # the stock loader that one of ours stood in for


_logs: "WeakKeyDictionary[Learner, PassLog]" = WeakKeyDictionary()


def start_log(learn: Learner, dl: PlannedLoader) -> None:
    """Log the pass over `dl` that `learn` is starting."""
    assert dl.current is not None
    source, layout = dl.dl_state.source, dl.current.layout
    shared = layout.shard.world > 1
    log = _logs[learn] = PassLog(shared=shared, sliced=shared and layout.sliced)
    if isinstance(source, OpaqueSource):
        log.order = compat.pinned_order(source.dl) or (None if layout.shuffle else _stock_order(source.foreign))

    def add(step: StepInfo) -> None:
        if step.idle:
            if shared and layout.training:
                log.batches.append(BatchInfo(step.index, rows=2, counts=False))
        elif isinstance(source, OpaqueSource):
            log.batches.append(BatchInfo(step.index))
        else:
            log.batches.append(BatchInfo(step.index, step.loaded, _loaded_keys(step) if source.dl.indexed else None))

    dl.current.on_step = add


def discount_last_batch(learn: Learner) -> None:
    """Leave out the batch that this rank has just run, since another rank has cancelled the pass at an earlier one."""
    if (log := _logs.get(learn)) is not None and log.batches:  # a learner with a loop of its own may not be logged
        last = log.batches[-1].number
        log.batches[-2:] = [batch._replace(counts=batch.counts and batch.number != last) for batch in log.batches[-2:]]


def split_last_batch(learn: Learner, sizes: list[int]) -> None:
    """Log the batch that is about to run as two, of these `sizes`."""
    if (log := _logs.get(learn)) is not None and log.batches:
        number, _, keys, _ = log.batches.pop()
        parts = [None, None] if keys is None else np.split(keys, sizes[:1])
        log.batches += [BatchInfo(number, rows, part) for rows, part in zip(sizes, parts, strict=True)]


def _loaded_keys(step: StepInfo) -> NDArray[Any] | None:
    keys = as_order(step.request.keys)
    if keys.dtype == object:  # a sampler's own keys have no order but the sampler's
        return None
    return np.delete(keys, [position - step.request.start for position in step.lost]) if step.lost else keys


@contextmanager
def logging_for(learn: Learner, current: OpenPass) -> Iterator[None]:
    """Forget the last pass, since the one inside the block may not be logged, and note the loader of that one."""
    _logs.pop(learn, None)
    try:
        yield
    finally:
        if (log := _logs.get(learn)) is not None and not isinstance(current.given, list | tuple):
            log.given = ref(current.given)


def last_pass(learn: Learner) -> PassLog | None:
    """Return the log of the last pass of `learn`, or None if it has run none."""
    held = vars(learn)
    if "n_iter" not in held:
        return None
    dl = held.get("dl")
    if dl is None:  # fastai clears it at the end of a fit
        dl = learn.dls.loaders[0 if learn.training else 1]
    log = _logs.get(learn)
    # Without our callbacks, a stock loader runs unseen and leaves the log of an earlier pass in place.
    if log is not None and (isinstance(dl, PlannedLoader | list | tuple) or (log.given and log.given() is dl)):
        return log
    batches = [BatchInfo(number) for number in range(held.get("iter", -1) + 1 if learn.n_iter else 0)]
    return PassLog(batches, order=_stock_order(dl))


def _stock_order(dl: Any) -> list[Any] | None:
    """Return `PassLog.order` for the last pass of a loader that has run by itself."""
    if isinstance(dl, DataLoader):
        return compat.last_order(dl) if dl.indexed else []
    if isinstance(dl, data.DataLoader) and not isinstance(dl.dataset, data.IterableDataset):
        batches = dl.batch_sampler
        sampler = batches.sampler if type(batches) is data.BatchSampler else batches or dl.sampler
        return [] if type(sampler) is data.SequentialSampler else None
    return []
