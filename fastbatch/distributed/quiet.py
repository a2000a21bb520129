"""Making a job print what one process would: one table, one log, each warning once, and no bars in a file."""

import os
import time
import traceback
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from fastai.callback.progress import CSVLogger, ProgressCallback, ShowGraphCallback
from fastcore.imports import noop
from fastprogress.fastprogress import MasterBar, ProgressBar

from fastbatch import fastai_patches
from fastbatch.output import is_plain, say
from fastbatch.utils.packages import is_user_package
from fastbatch.utils.patches import patched

PROGRESS_SECONDS = 30.0
_PACKAGE = str(Path(__file__).parents[1])


class _SilentMasterBar(MasterBar):
    """Has the methods that bars and callbacks call in a notebook. It outlasts the fit, and `predict` then finds it."""

    show = show_imgs = update = update_graph = staticmethod(noop)


class PlainProgress:
    """Stands in for the progress bar where the output is a file, with a line now and then."""

    def __init__(self) -> None:
        self._last = time.monotonic()

    def after_batch(self, learn: Any) -> None:
        """Say how far the pass has come, if that was last said long enough ago."""
        if time.monotonic() - self._last < PROGRESS_SECONDS:
            return
        self._last = time.monotonic()
        if is_plain() and any(isinstance(cb, ProgressCallback) for cb in learn.cbs):
            phase = "training" if learn.training else "validation"
            say(f"epoch {learn.epoch}: {phase} batch {learn.iter + 1} of {learn.n_iter}")


def show_each_warning_once(store: Any) -> None:
    """Let only the first rank that gives a warning show it. One of ours is shown at the user's line that led to it."""
    text_of, pid = warnings.formatwarning, os.getpid()

    def text_once(message: Any, category: Any, filename: str, lineno: int, line: str | None = None) -> str:
        with suppress(RuntimeError):  # the store's process has ended
            if os.getpid() == pid and store.add(f"fastbatch warning {zlib.crc32(str(message).encode())}", 1) > 1:
                return ""
        if filename.startswith(_PACKAGE):
            users = (at for at in traceback.walk_stack(None) if is_user_package(_package_of_frame(at[0])))
            filename, lineno = next(((frame.f_code.co_filename, n) for frame, n in users), (filename, lineno))
        return text_of(message, category, filename, lineno, line)

    warnings.formatwarning = text_once  # code that records warnings still gets them on every rank


def _package_of_frame(frame: Any) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0].replace("__mp_main__", "__main__")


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
