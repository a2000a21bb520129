"""Trying a loader's batch transforms on a small batch, to see what they store and what they give."""

from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from fasttransform import Pipeline
from torch import Tensor

from fastbatch.data.build import Builder
from fastbatch.data.loader_state import LoaderState
from fastbatch.data.row_wise import is_row_wise
from fastbatch.data.sources import stock
from fastbatch.data.steps import BatchRequest
from fastbatch.utils import rng, summaries
from fastbatch.utils.log import logger
from fastbatch.utils.patches import patched
from fastbatch.utils.rollback import rolled_back

_ITEMS = 2
_TRAINING, _VALIDATION = 0, 1  # fastai's `split_idx`


def overwriting_statistics(dl_state: LoaderState, tfms: list[Any]) -> list[Any]:
    """Return those of `tfms` whose `mean` comes from each batch anew, and so tells nothing about a run.

    tsai's `TSStandardize(by_sample=True)` is one. A running average is not: its old value lives on in the new.
    """
    found = []
    suspects = _unknown(tfms)
    batch = _small_batch(dl_state) if suspects else None
    for tfm in suspects if batch is not None else ():
        with _leaving_no_trace(dl_state), patched(tfm, mean=torch.full_like(tfm.mean, torch.nan, dtype=torch.float)):
            for split in (_TRAINING, _VALIDATION):
                _transformed(dl_state, batch, split)
            if isinstance(tfm.mean, Tensor) and not tfm.mean.isnan().any():
                found.append(tfm)
    return found


def sample_effect(dl_state: LoaderState) -> tuple[summaries.Summary, summaries.Summary] | None:
    """Return summaries of a small batch before and after the batch transforms, as in validation.

    Return None if there is nothing to compare: the transforms are fastai's, or do not give the same result twice.
    """
    if not _unknown(stock.transforms(dl_state.source.dl.after_batch)) or (batch := _small_batch(dl_state)) is None:
        return None
    with _leaving_no_trace(dl_state):
        first, second = (summaries.summarize(_transformed(dl_state, batch, _VALIDATION)) for _ in range(2))
    return None if summaries.differences(first, second) else (summaries.summarize(batch), first)


def _unknown(tfms: list[Any]) -> list[Any]:
    """Leave out fastai's own transforms, to save time. Only `Normalize` learns from the data, and only once."""
    return [tfm for tfm in tfms if not is_row_wise(tfm)]


def _leaving_no_trace(dl_state: LoaderState) -> AbstractContextManager[None]:
    return rolled_back(*stock.transforms(dl_state.source.dl.after_batch))


def _small_batch(dl_state: LoaderState) -> Any:
    """Return the first items as a batch, or None if that fails or might use up a stream."""
    source = dl_state.source.clone()
    source.set_split()
    if not (keys := list(source.sample_keys()[:_ITEMS])):
        return None
    request = BatchRequest(keys, seed=0, start=0, bs=len(keys), shuffle=False)
    try:
        with rolled_back(source.dl.dataset, *stock.transforms(source.dl.after_item)):
            return dl_state.probe(partial(Builder(source, dl_state.options), request)).batch
    except Exception:  # the user's code may need a full batch; a pass reports a real fault
        logger.debug("Not trying the batch transforms: a small batch could not be built", exc_info=True)
        return None


def _transformed(dl_state: LoaderState, batch: Any, split: int) -> Any:
    """Return a copy of `batch` after the batch transforms of that split, from a fixed seed. None if they fail."""
    after_batch = dl_state.source.dl.after_batch
    in_split = patched(after_batch, split_idx=split) if isinstance(after_batch, Pipeline) else nullcontext()
    try:
        with rng.fork_rng(0, cuda=True), in_split:
            return dl_state.finish(deepcopy(batch))
    except Exception:  # as in `_small_batch`
        logger.debug("The batch transforms have failed on a small batch", exc_info=True)
        return None
