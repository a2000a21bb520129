"""Noting which files some code reads, to tell later whether its result is still up to date."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

from fastbatch.patches import patched

#: By path: the inode, size and time of change at the moment of reading, or None if there was no such file.
Files = dict[str, tuple[int, int, int] | None]

_stat = os.stat
_recording: list[Files] = []


@contextmanager
def recorded(files: Files) -> Iterator[None]:
    """Add to `files` those that Python opens for reading, lists or tests for inside the block."""
    _install_hook()
    _recording.append(files)
    try:
        with patched(os, stat=partial(_noting, os.stat), lstat=partial(_noting, os.lstat)):  # these raise no event
            yield
    finally:
        _recording.pop()


def changed(files: Files) -> bool:
    """Whether any of `files` has been written, replaced, made or removed since it was recorded."""
    return any(_state(path) != state for path, state in files.items())


@cache
def _install_hook() -> None:
    sys.addaudithook(_on_event)  # for good: Python has no way to remove one


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if _recording and (event in ("os.listdir", "os.scandir") or (event == "open" and not arguments[2] & os.O_WRONLY)):
        _note(arguments[0])


def _noting(stat: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> Any:
    _note(path)
    return stat(path, *args, **kwargs)


def _note(path: Any) -> None:
    if _recording and isinstance(path, str | bytes | os.PathLike) and (name := os.fsdecode(path)) not in _recording[-1]:
        _recording[-1][name] = _state(name)


def _state(path: str) -> tuple[int, int, int] | None:
    try:
        found = _stat(path)
    except (OSError, ValueError):
        return None
    return found.st_ino, found.st_size, found.st_ctime_ns
