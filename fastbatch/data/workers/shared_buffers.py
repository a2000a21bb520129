"""Shared memory that workers fill again and again, where torch would make and map a new block for each batch."""

import os
import weakref
from contextlib import suppress

import numpy as np

from fastbatch.data import large
from fastbatch.data.shared_memory import Bytes, SharedFile

_TRAY = 256 << 20  # bytes, of which only those that are written take memory
_HEADER = 1 << 16  # a byte for each tray, which is 1 while the main process has yet to empty it
_by_name: "weakref.WeakValueDictionary[str, SharedBufferPool]" = weakref.WeakValueDictionary()


class SharedBufferPool:
    """Some for each worker. The main process copies a batch out as it arrives, so no user ever holds a tray."""

    def __init__(self, workers: int, each: int) -> None:
        self.file, self.each = SharedFile.create("trays", _HEADER + workers * each * _TRAY), each
        _by_name[self.file.name] = self

    @classmethod
    def if_possible(cls, workers: int, each: int) -> "SharedBufferPool | None":
        """None where there are no files in memory, or where a limit on size or address space forbids this one."""
        with suppress(OSError):
            return cls(workers, each) if hasattr(os, "memfd_create") and workers * each <= _HEADER else None
        return None

    def _tray(self, index: int, size: int) -> Bytes:
        return self.file.bytes[_HEADER + index * _TRAY :][:size]

    def allocate(self, worker: int, size: int) -> Bytes:
        """`size` bytes for the worker's next batch: an empty tray, or else memory of its own."""
        empty = [i for i in range(worker * self.each, (worker + 1) * self.each) if not self.file.bytes[i]]
        return self._tray(empty[0], size) if empty and size <= _TRAY else np.empty(size, np.uint8)

    def hand_over(self, address: int) -> int | None:
        """The tray that starts at `address`, if one does. It is then full until `empty` is called."""
        offset = address - self.file.bytes.ctypes.data
        index, within = divmod(offset - _HEADER, _TRAY)
        if within or not _HEADER <= offset < len(self.file.bytes):
            return None
        self.file.bytes[index] = 1
        return index

    @staticmethod
    def empty(name: str, index: int, size: int) -> Bytes:
        """In the main process: a copy of what is on a tray."""
        trays, copy = _by_name[name], large.recycled(size)
        copy[:] = trays._tray(index, size)
        trays.file.bytes[index] = 0
        return copy
