"""Keeping every rank but rank 0 from printing and from writing logs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fastai.callback.progress import CSVLogger, ProgressCallback, ShowGraphCallback
from fastcore.imports import noop
from fastprogress.fastprogress import MasterBar, ProgressBar

from fastbatch import fastai_patches
from fastbatch.utils.patches import patched


class _SilentMasterBar(MasterBar):
    """Has the methods that bars and callbacks call in a notebook. It outlasts the fit, and `predict` then finds it."""

    show = show_imgs = update = update_graph = staticmethod(noop)


def _reporting_callbacks(learn: Any) -> list[Any]:
    return [cb for cb in learn.cbs if isinstance(cb, ProgressCallback | CSVLogger | ShowGraphCallback)]


def disable_reporting(learn: Any) -> None:
    """Switch off fastai's progress bar, CSV log and graph. fastai switches them on again at `after_fit`."""
    for cb in _reporting_callbacks(learn):
        cb.run = False
        if isinstance(cb, ProgressCallback):  # bars that show nothing, for callbacks that write to them
            cb.mbar, cb.pbar = _SilentMasterBar([], ProgressBar), ProgressBar([])


@contextmanager
def silence_output(learn: Any) -> Iterator[None]:
    """Drop the table of metrics and the lines that tracker callbacks print, for the fit inside the block."""
    try:
        with patched(learn, logger=noop), fastai_patches.silencing_trackers():
            yield
    finally:
        for cb in _reporting_callbacks(learn):  # `after_fit` does not fire after an exception
            cb.run = True
