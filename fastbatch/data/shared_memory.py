"""Memory that processes share, and that the system frees even if they are killed."""

import mmap
import os
import sys
import tempfile
import uuid
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing import reduction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

SUPPORTED = sys.platform != "win32"
if SUPPORTED:
    import fcntl

WORD = 8  # bytes
Bytes = NDArray[np.uint8]

_open_files: "weakref.WeakSet[SharedFile]" = weakref.WeakSet()


class Address(NamedTuple):
    """The path at which another process on the same Linux machine can open a `SharedFile`, and the file's name."""

    path: str
    name: str


class SharedFile:
    """A sparse file that is in no folder, so the system frees it when the last process that holds it ends."""

    def __init__(self, fd: int, name: str) -> None:
        self.fd, self.name = fd, name
        self.bytes: Bytes = np.frombuffer(mmap.mmap(fd, 0), np.uint8)
        self._close = weakref.finalize(self, os.close, fd)
        _open_files.add(self)

    @classmethod
    def create(cls, purpose: str, size: int) -> "SharedFile":
        """Return a file of `size` zeros, which take no memory until they are written."""
        name = f"fastbatch-{purpose}-{uuid.uuid4().hex}"
        if hasattr(os, "memfd_create"):  # unlike a file in /dev/shm, it takes no room from the workers' batches
            fd = os.memfd_create(name)
        else:
            with tempfile.TemporaryFile() as file:
                fd = os.dup(file.fileno())
        os.ftruncate(fd, size)
        return cls(fd, name)

    @property
    def address(self) -> Address:
        """The address that another process passes to `find`."""
        return Address(f"/proc/{os.getpid()}/fd/{self.fd}", self.name)

    @classmethod
    def find(cls, address: Address) -> "SharedFile | None":
        """Open another process's file. Return None if it is on another machine or out of reach."""
        with suppress(OSError):
            if address.name in os.readlink(address.path):
                return cls(os.open(address.path, os.O_RDWR), address.name)
        return None

    def words(self, count: int) -> NDArray[np.int64]:
        """Return the start of the file as a writable array of `count` integers."""
        return self.bytes[: count * WORD].view(np.int64)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes out of the block. The system releases the lock of a process that is killed."""
        fcntl.lockf(self.fd, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.lockf(self.fd, fcntl.LOCK_UN)

    def close(self) -> None:
        """Close the file in this process."""
        self.bytes = np.empty(0, np.uint8)
        self._close()

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (reduction.DupFd(self.fd), self.name)


def _rebuild(handle: Any, name: str) -> SharedFile:
    return SharedFile(handle.detach(), name)


def close_inherited(keep: Sequence[SharedFile]) -> None:
    """Close the files of other loaders in a forked worker, which would otherwise keep them in memory while it lives."""
    for file in list(_open_files):
        if file not in keep:
            file.close()
