"""How workers are started, and when they cannot be."""

import multiprocessing
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import resource_tracker

from fastbatch.data.build import Builder
from fastbatch.data.sources import Source
from fastbatch.utils import pickling


def start_method() -> str:
    """How this program starts processes, without settling the choice if it is still open."""
    return multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]


def method_for(source: Source) -> str:
    """How the workers of `source` are started."""
    return source.start_method or start_method()


@contextmanager
def sigterm_held(method: str) -> Iterator[None]:
    """Workers that are started inside the block are born with SIGTERM blocked, and so outlive one sent to the job.

    Not so under forkserver: the server would pass that on to every process that the user starts later.
    """
    if method == "forkserver" or not hasattr(signal, "sigtimedwait"):
        yield
        return
    if method == "spawn":
        resource_tracker.ensure_running()  # starting it unblocks the signal
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def obstacle(builder: Builder) -> str | None:
    """Why no worker can be started for `builder`, if none can."""
    if multiprocessing.current_process().daemon:
        return "this process is a daemon, which may have no children"
    if (method := method_for(builder.source)) != "fork":
        try:
            with open(os.devnull, "wb") as sink:
                pickling.Pickler(sink).dump(builder.source)
        except Exception as error:
            if "through inheritance" in str(error):  # a shared value or lock, which pickles only as a process starts
                return None
            return f"workers are started by {method}, and the data cannot be pickled for them ({error})"
    return None
