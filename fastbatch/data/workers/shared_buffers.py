"""Shared memory that workers fill again and again, where torch would create and map a new block for each batch."""

import os
import weakref

import numpy as np

from fastbatch.data import memory_reuse
from fastbatch.data.shared_memory import Bytes, SharedFile
from fastbatch.utils.log import logger

_BUFFER_BYTES = 256 << 20  # only those that are written take memory
_HEADER_BYTES = 1 << 16  # a flag for each buffer, which is 1 while it holds a batch that has not been received
_pools_by_name: "weakref.WeakValueDictionary[str, SharedBufferPool]" = weakref.WeakValueDictionary()


class SharedBufferPool:
    """Shared-memory buffers that a worker reuses for its batches, so that a batch costs no new mapping.

    A worker stacks a batch in memory from `allocate` and calls `mark_full`. The main process calls `copy_out` as the
    batch arrives, so the user never holds a tensor that a worker will overwrite.
    """

    def __init__(self, num_workers: int, per_worker: int) -> None:
        self.file = SharedFile.create("batches", _HEADER_BYTES + num_workers * per_worker * _BUFFER_BYTES)
        self.num_workers, self.per_worker = num_workers, per_worker
        _pools_by_name[self.file.name] = self

    @classmethod
    def for_workers(
        cls, num_workers: int, per_worker: int, old: "SharedBufferPool | None"
    ) -> "SharedBufferPool | None":
        """Return the `old` pool, emptied, if it fits. Else return a new one, or None if the system provides none."""
        if old is not None and (old.num_workers, old.per_worker) == (num_workers, per_worker):
            old.file.bytes[: num_workers * per_worker] = 0
            return old
        if not hasattr(os, "memfd_create") or num_workers * per_worker > _HEADER_BYTES:
            logger.debug("Workers reuse no shared buffers: that needs Linux, and at most %d buffers.", _HEADER_BYTES)
            return None
        try:
            return cls(num_workers, per_worker)
        except OSError as error:  # a limit on file size or on address space
            logger.debug("Workers reuse no shared buffers: %s.", str(error))
            return None

    def _buffer(self, index: int, size: int) -> Bytes:
        return self.file.bytes[_HEADER_BYTES + index * _BUFFER_BYTES :][:size]

    def allocate(self, worker_id: int, size: int) -> Bytes:
        """Return `size` bytes for a worker's next batch: one of its free buffers if possible, or private memory."""
        first = worker_id * self.per_worker
        free = [index for index in range(first, first + self.per_worker) if not self.file.bytes[index]]
        return self._buffer(free[0], size) if free and size <= _BUFFER_BYTES else np.empty(size, np.uint8)

    def mark_full(self, address: int) -> int | None:
        """Reserve the buffer that starts at `address` until `copy_out`, and return its index. None if there is none."""
        offset = address - self.file.bytes.ctypes.data
        index, within = divmod(offset - _HEADER_BYTES, _BUFFER_BYTES)
        if within or not _HEADER_BYTES <= offset < len(self.file.bytes):
            return None
        self.file.bytes[index] = 1
        return index

    @staticmethod
    def copy_out(name: str, index: int, size: int) -> Bytes:
        """Return a copy of a full buffer of the pool whose file has this `name`, and free the buffer."""
        pool, copy = _pools_by_name[name], memory_reuse.reusable_bytes(size)
        copy[:] = pool._buffer(index, size)
        pool.file.bytes[index] = 0
        return copy
