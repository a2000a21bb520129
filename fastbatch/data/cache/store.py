"""Holding records of bytes in shared memory, by index and within a budget."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastbatch.data.shared_memory import WORD, Address, Bytes, SharedFile

_LARGE_BYTES = 1 << 16


class Budget:
    """Counts the bytes that several stores hold, each under its own account, so that one limit covers them all."""

    ACCOUNTS = 16

    def __init__(self) -> None:
        self.file = SharedFile.create("cache-budget", self.ACCOUNTS * WORD)

    @property
    def spent(self) -> NDArray[np.int64]:
        """The bytes charged to each account. Writes to this array reach all processes."""
        return self.file.words(self.ACCOUNTS)

    def spend(self, account: int, size: int, limit: int) -> bool:
        """Charge `size` bytes unless the total would exceed `limit`, and return whether they were charged."""
        with self.file.locked():
            fits = bool(self.spent.sum() + size <= limit)
            if fits:
                self.spent[account] += size
        return fits


class Usage(NamedTuple):
    """The counts of one store, over all processes."""

    n: int  # indices
    held: int  # records
    held_bytes: int
    refused: int  # attempts to add a record that found no room
    refused_bytes: int


class Store:
    """Holds at most one record for each index below `n`. A record never changes, so reading takes no lock.

    The file holds the offset of each record (0 while there is none), three counts, and the records.
    """

    for_one_pass = False  # this process reads each record once, and copying a large one costs less than mapping it

    def __init__(self, n: int, budget: Budget, account: int, limit: int, ranks: int = 1) -> None:
        self.n, self.budget, self.account, self.limit = n, budget, account, limit
        self._records_start = (n + 3) * WORD
        self.file = SharedFile.create("cache", self._records_start + limit * ranks)  # each has its own limit
        budget.spent[account] = 0

    @property
    def offsets(self) -> NDArray[np.int64]:
        """The position in `bytes` at which each record starts."""
        return self.file.words(self.n)

    @property
    def bytes(self) -> Bytes:
        """A read-only view of the file."""
        view = self.file.bytes.view()
        view.flags.writeable = False
        return view

    def read(self, start: int, size: int) -> Bytes:
        """Return some bytes of a record, which must not be written to unless they are a copy."""
        if not self.for_one_pass or size < _LARGE_BYTES:
            return self.bytes[start : start + size]
        copy = np.empty(size, np.uint8)
        return copy if os.preadv(self.file.fd, [copy.data], start) == size else self.bytes[start : start + size]

    @property
    def missing(self) -> int:
        """The number of indices that have no record."""
        return self.n - int(np.count_nonzero(self.offsets))

    @property
    def usage(self) -> Usage:
        """How much the store holds, and how much it has had no room for."""
        return Usage(self.n, self.n - self.missing, *self.file.words(self.n + 3)[self.n :].tolist())

    def put(self, index: int, parts: Sequence[memoryview]) -> bool:
        """Write a record unless `index` has one, and return whether there was room."""
        size = sum(part.nbytes for part in parts)
        with self.file.locked():
            words = self.file.words(self.n + 3)
            if words[index]:
                return True
            offset = self._records_start + int(words[self.n])
            if not self._write(parts, size, offset):
                words[self.n + 1 :] += (1, size)
                return False
            words[self.n] += size
            words[index] = offset  # last, so that no reader sees half a record
        return True

    def _write(self, parts: Sequence[memoryview], size: int, offset: int) -> bool:
        if offset + size > len(self.file.bytes) or not self.budget.spend(self.account, size, self.limit):
            return False
        try:  # not through the mapping, where a lack of memory would be a bus error
            return os.pwrite(self.file.fd, b"".join(parts), offset) == size
        except OSError:
            return False

    def move_to(self, address: Address) -> bool:
        """Use the file at `address` in place of this one, and return whether it could be reached."""
        if address.name == self.file.name:
            return True
        if (file := SharedFile.find(address)) is not None:
            self.file, self.budget.spent[self.account] = file, 0
        return file is not None
