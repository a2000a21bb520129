"""Choosing how workers are started, and finding out beforehand whether they can be."""

import multiprocessing
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import resource_tracker

from fastbatch.data.build import Builder
from fastbatch.data.sources import Source
from fastbatch.utils import pickling
from fastbatch.utils.log import logger


def start_method() -> str:
    """Return the start method of `multiprocessing`, in a way that still lets the user call `set_start_method`."""
    return multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]


def method_for(source: Source) -> str:
    """Return the start method for the workers of `source`: that of its torch loader, or else the program's."""
    return source.start_method or start_method()


@contextmanager
def sigterm_blocked(method: str) -> Iterator[None]:
    """Block SIGTERM, so that workers started inside the block inherit that and outlive a signal to the whole job.

    Under forkserver nothing is blocked: the server would pass that on to every process that the user starts later.
    """
    if method == "forkserver" or not hasattr(signal, "sigtimedwait"):
        yield
        return
    if method == "spawn":
        resource_tracker.ensure_running()  # starting it later would unblock the signal
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def why_cannot_start(builder: Builder) -> str | None:
    """Return the reason why no worker can be started for `builder`, or None if workers can be."""
    if multiprocessing.current_process().daemon:
        return "this process is a daemon, which may have no children"
    if (method := method_for(builder.source)) == "fork":
        return None
    try:
        with open(os.devnull, "wb") as sink:
            pickling.Pickler(sink).dump(builder.source)
    except Exception as error:  # the user's `__reduce__` or `__getstate__` may raise anything
        if "through inheritance" in str(error):  # a shared value or lock, which pickles only as a process starts
            return None
        logger.debug("The data cannot be pickled for workers.", exc_info=True)
        return f"workers are started by {method}, and the data cannot be pickled for them ({error})"
    return None
