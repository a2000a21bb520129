"""Recording which files some code reads, to tell later whether its result is still up to date."""

import builtins
import io
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

#: By path: the inode, size and time of change at the moment of reading, or None if there was no such file.
Files = dict[str, tuple[int, int, int] | None]

# An audit hook would see more, but it cannot be removed, and makes fastai's transforms a quarter slower.
_READERS = {builtins: ["open"], io: ["open"], os: ["stat", "lstat", "listdir", "scandir"], Path: ["open", "stat"]}
_stat = os.stat  # the original, since `recorded` replaces it


@contextmanager
def recorded(files: Files) -> Iterator[None]:
    """Add to `files` those that Python opens for reading, lists or tests for inside the block."""
    with ExitStack() as stack:
        for owner, names in _READERS.items():
            for name in names:
                original = getattr(owner, name)
                stack.callback(setattr, owner, name, original)
                setattr(owner, name, _recording(original, files))
        yield


def changed(files: Files) -> bool:
    """Whether any of `files` has been written, replaced, made or removed since it was recorded."""
    return any(_state(path) != state for path, state in files.items())


def _recording(read: Callable[..., Any], files: Files) -> Callable[..., Any]:
    """Return a wrapper of `read` that adds the path which it is given to `files`."""

    def call(*args: Any, **kwargs: Any) -> Any:
        path = args[0] if args else kwargs.get("file", kwargs.get("path"))
        mode = args[1] if len(args) > 1 else kwargs.get("mode", "r")
        if isinstance(path, str | bytes | os.PathLike) and "r" in mode and (name := os.fsdecode(path)) not in files:
            files[name] = _state(name)
        return read(*args, **kwargs)

    return call


def _state(path: str) -> tuple[int, int, int] | None:
    try:
        found = _stat(path)
    except (OSError, ValueError):
        return None
    return found.st_ino, found.st_size, found.st_ctime_ns
