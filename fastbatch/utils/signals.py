"""Handling SIGTERM inside a `with` block, so that a job can write a checkpoint or stop its ranks before it ends."""

import multiprocessing
import os
import selectors
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

TERMINATED = 128 + signal.SIGTERM
SAME_REQUEST_SECONDS = 0.5  # a scheduler and a launcher often both pass on one request
GRACE_SECONDS = 2.0  # after a second request, for a job that is only in a slow step

_undo_in_child: list[Callable[[], Any]] = []


def _after_fork() -> None:
    """Remove our handlers in a child: it could not be terminated, and its signals would be counted as ours."""
    while _undo_in_child:
        _undo_in_child.pop()()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@contextmanager
def _undone_afterwards(undo: Callable[[], Any]) -> Iterator[None]:
    """Call `undo` after the block, and at once in any child that is forked inside it."""
    _undo_in_child.append(undo)
    try:
        yield
    finally:
        if undo in _undo_in_child:
            _undo_in_child.remove(undo)
            undo()


@contextmanager
def on_sigterm(handler: Callable[[], None]) -> Iterator[None]:
    """Call `handler` if SIGTERM arrives inside the block. Outside the main thread, this does nothing."""
    previous = None
    with suppress(ValueError):
        previous = signal.signal(signal.SIGTERM, lambda number, frame: handler())
    with _undone_afterwards(lambda: previous is None or signal.signal(signal.SIGTERM, previous)):
        yield


def terminated() -> SystemExit:
    """Return the exit that tells a shell or a scheduler that SIGTERM has ended the process."""
    return SystemExit(TERMINATED)


class Termination:
    """Treats SIGTERM as a request to stop at the next safe point. A second one ends the process wherever it is.

    Python runs handlers only when the main thread gets to them, which one that waits inside C never does. So the
    signals are counted by a thread of their own.
    """

    def __init__(self) -> None:
        self.requested = False
        self.busy = False  # while this is set, as for writing a checkpoint, only a third request ends the process
        self._child_handler: Any = None  # torch's handler of SIGCHLD, while it is switched off

    @contextmanager
    def handled(self, notify: Callable[[], None]) -> Iterator[None]:
        """Inside the block, SIGTERM sets `requested` and calls `notify`."""

        def on_request() -> None:
            self.requested = True
            notify()
            # The signal has likely ended the workers of stock loaders, for which torch would raise in mid-step.
            if hasattr(signal, "SIGCHLD") and callable(signal.getsignal(signal.SIGCHLD)):
                self._child_handler = signal.signal(signal.SIGCHLD, signal.SIG_DFL)

        if threading.current_thread() is not threading.main_thread():
            yield
            return
        reader, writer = socket.socketpair()
        writer.setblocking(False)
        previous = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        watcher = threading.Thread(target=self._watch, args=(reader, previous), daemon=True, name="fastbatch-sigterm")
        watcher.start()
        owner = os.getpid()
        try:
            with _undone_afterwards(lambda: signal.set_wakeup_fd(previous)), on_sigterm(on_request):
                yield
        finally:
            if os.getpid() == owner:
                writer.shutdown(socket.SHUT_WR)  # closing would not do, while a forked worker has a copy
                watcher.join()
            reader.close()
            writer.close()
            if self._child_handler is not None:
                signal.signal(signal.SIGCHLD, self._child_handler)

    def _watch(self, reader: socket.socket, previous: int) -> None:
        """Count the SIGTERMs that Python reports on `reader`, and end the process if they are repeated."""
        requests: list[float] = []
        waiting_since = 0.0
        with selectors.DefaultSelector() as selector:
            selector.register(reader, selectors.EVENT_READ)
            while True:
                if selector.select(0.1 if len(requests) > 1 else None):
                    if not (numbers := reader.recv(64)):
                        return
                    if previous >= 0:  # an event loop's, as in a notebook
                        with suppress(OSError):
                            os.write(previous, numbers)
                    now = time.monotonic()
                    if signal.SIGTERM in numbers and (not requests or now - requests[-1] > SAME_REQUEST_SECONDS):
                        requests.append(now)
                        waiting_since = now
                if self.busy:
                    waiting_since = time.monotonic()
                if len(requests) > 2 or (len(requests) == 2 and time.monotonic() - waiting_since > GRACE_SECONDS):
                    _end_now()


def _end_now() -> None:
    with suppress(OSError):  # not `print`, whose lock the main thread may hold
        os.write(2, b"\nEnded by a second SIGTERM, without a new checkpoint. Any earlier one is intact.\n")
    try:
        for child in multiprocessing.active_children():  # a stuck worker would keep the folder's lock
            child.kill()
    finally:
        os._exit(TERMINATED)
