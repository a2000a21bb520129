"""Choosing how workers are started, and putting the data in the form in which they get it."""

import multiprocessing
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import resource_tracker

from fastbatch import compat
from fastbatch.data import memory_reuse
from fastbatch.data.build import Builder
from fastbatch.data.sources import Source
from fastbatch.data.workers.parcel import Parcel


class CannotStartError(Exception):
    """There can be no workers for this data in this process. The message says why."""


def start_method() -> str:
    """Return the start method of `multiprocessing`, in a way that still lets the user call `set_start_method`."""
    return multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]


def method_for(source: Source) -> str:
    """Return the start method for the workers of `source`: that of its torch loader, or else the program's."""
    return source.start_method or start_method()


def for_workers(builder: Builder) -> Builder | Parcel:
    """Return `builder` itself if workers are forked, and otherwise a parcel. Or raise `CannotStartError`."""
    if multiprocessing.current_process().daemon:
        raise CannotStartError("this process is a daemon, which may have no children")
    if (method := method_for(builder.source)) == "fork":
        return builder
    try:
        return Parcel.of(builder)
    except Exception as error:  # the user's `__reduce__` or `__getstate__` may raise anything
        reason = f"workers are started by {method}, and the data cannot be pickled for them ({error})"
        raise CannotStartError(reason) from error


def why_cannot_start(builder: Builder) -> str | None:
    """Return the reason why no worker can be started for `builder`, or None if workers can be."""
    try:
        for_workers(builder)
    except CannotStartError as reason:
        return str(reason)
    return None


@contextmanager
def starting_workers(method: str) -> Iterator[None]:
    """Start workers inside this block. They inherit a blocked SIGTERM, and so outlive one before they can handle it.

    Under forkserver nothing is blocked: the server would pass that on to every process that the user starts later.
    The server imports fastai, so that each worker need not.
    """
    if method == "forkserver":
        compat.preload_in_fork_server("fastbatch.data.workers.process")
    if method == "forkserver" or not hasattr(signal, "pthread_sigmask"):
        yield
        return
    if method == "spawn":
        resource_tracker.ensure_running()  # starting it later would unblock the signal
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        with memory_reuse.not_inherited():
            yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
