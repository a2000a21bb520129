"""Records by index, in memory that processes share and that no kill can leave behind."""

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

Bytes = NDArray[np.uint8]
_WORD = 8
_open_files: "weakref.WeakSet[SharedFile]" = weakref.WeakSet()


class Address(NamedTuple):
    """Where another process on the same Linux machine finds a `SharedFile`."""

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
        """`size` zeros, which take no memory until they are written."""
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
        """What `find` takes."""
        return Address(f"/proc/{os.getpid()}/fd/{self.fd}", self.name)

    @classmethod
    def find(cls, address: Address) -> "SharedFile | None":
        """Another process's file, or None if that is on another machine or out of reach."""
        with suppress(OSError):
            if address.name in os.readlink(address.path):
                return cls(os.open(address.path, os.O_RDWR), address.name)
        return None

    def words(self, count: int) -> NDArray[np.int64]:
        """The start of the file, as numbers that can be written."""
        return self.bytes[: count * _WORD].view(np.int64)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """One process at a time. The system releases the lock of a process that is killed."""
        fcntl.lockf(self.fd, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.lockf(self.fd, fcntl.LOCK_UN)

    def close(self) -> None:
        """Let go of the file in this process."""
        self.bytes = np.empty(0, np.uint8)
        self._close()

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (reduction.DupFd(self.fd), self.name)


def _received(handle: Any, name: str) -> SharedFile:
    return SharedFile(handle.detach(), name)


class Budget:
    """The bytes that several stores hold together, each under an account of its own."""

    ACCOUNTS = 16

    def __init__(self) -> None:
        self.file = SharedFile.create("cache-budget", self.ACCOUNTS * _WORD)

    @property
    def spent(self) -> NDArray[np.int64]:
        """By account."""
        return self.file.words(self.ACCOUNTS)

    def spend(self, account: int, size: int, limit: int) -> bool:
        """Charge `size` bytes, unless the total would pass `limit`."""
        with self.file.locked():
            fits = bool(self.spent.sum() + size <= limit)
            self.spent[account] += size * fits
        return fits


class Store:
    """At most one record for each index below `n`. A record never changes, so reading takes no lock.

    The file holds the offset of each record (0 while there is none), the number of bytes in use, and the records.
    """

    def __init__(self, n: int, budget: Budget, account: int, limit: int, writers: int = 1) -> None:
        self.n, self.budget, self.account, self.limit = n, budget, account, limit
        self._start = (n + 1) * _WORD
        self.file = SharedFile.create("cache", self._start + limit * writers)  # each rank has its own limit
        budget.spent[account] = 0

    @property
    def offsets(self) -> NDArray[np.int64]:
        """Where each record starts in `bytes`."""
        return self.file.words(self.n)

    @property
    def bytes(self) -> Bytes:
        """The file, for reading."""
        view = self.file.bytes.view()
        view.flags.writeable = False
        return view

    @property
    def missing(self) -> int:
        """How many indices have no record."""
        return self.n - int(np.count_nonzero(self.offsets))

    def put(self, index: int, parts: Sequence[memoryview]) -> bool:
        """Write a record, and say whether there was room."""
        size = sum(part.nbytes for part in parts)
        with self.file.locked():
            words = self.file.words(self.n + 1)
            if words[index]:
                return True
            offset = self._start + int(words[-1])
            if offset + size > len(self.file.bytes) or not self.budget.spend(self.account, size, self.limit):
                return False
            words[-1] += size
            try:  # not through the mapping, where a lack of memory would be a bus error
                if os.pwrite(self.file.fd, b"".join(parts), offset) < size:
                    return False
            except OSError:
                return False
            words[index] = offset  # last, so that no reader sees half a record
        return True

    def move_to(self, address: Address) -> bool:
        """Use another process's file in place of this one, if it can be reached."""
        if address.name == self.file.name:
            return True
        if (file := SharedFile.find(address)) is not None:
            self.file, self.budget.spent[self.account] = file, 0
        return file is not None


def close_inherited(kept: Sequence[SharedFile]) -> None:
    """In a forked worker: let go of other loaders' files, which it would otherwise keep in memory for its lifetime."""
    for file in list(_open_files):
        if file not in kept:
            file.close()
