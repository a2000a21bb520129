"""Keeping all ranks but the first from printing and from writing logs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import fastai.callback.tracker
from fastai.callback.progress import CSVLogger, ProgressCallback, ShowGraphCallback
from fastcore.imports import noop
from fastprogress.fastprogress import MasterBar, ProgressBar

from fastbatch.utils.patches import patched


def _reporters(learn: Any) -> list[Any]:
    return [cb for cb in learn.cbs if isinstance(cb, ProgressCallback | CSVLogger | ShowGraphCallback)]


def stand_down(learn: Any) -> None:
    """Switch off fastai's reporting callbacks. fastai switches them on again at `after_fit`."""
    for cb in _reporters(learn):
        cb.run = False
        if isinstance(cb, ProgressCallback):  # bars that show nothing, for callbacks that write to them
            cb.mbar, cb.pbar = MasterBar([], ProgressBar), ProgressBar([])


@contextmanager
def silenced(learn: Any) -> Iterator[None]:
    """For a whole fit: no table, and no "Better model found" from each rank."""
    try:
        with patched(learn, logger=noop), patched(fastai.callback.tracker, print=noop):
            yield
    finally:
        for cb in _reporters(learn):
            cb.run = True
