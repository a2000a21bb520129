"""Handling SIGTERM for a while."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress


@contextmanager
def on_sigterm(act: Callable[[], None]) -> Iterator[None]:
    """Call `act` when the signal comes inside the block. Only the main thread can; in another, nothing changes."""
    previous = None
    with suppress(ValueError):
        previous = signal.signal(signal.SIGTERM, lambda number, frame: act())
    try:
        yield
    finally:
        if previous is not None:
            signal.signal(signal.SIGTERM, previous)


def terminated() -> SystemExit:
    """The exit that tells a shell or a scheduler that SIGTERM has ended the process."""
    return SystemExit(128 + signal.SIGTERM)
