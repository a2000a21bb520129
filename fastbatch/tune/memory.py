"""Measuring how much memory a device has left, and the peak that a trial reaches."""

import ctypes
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil
import torch

from fastbatch import resources
from fastbatch.environment import find_rank_info

_SAFE_SHARE = 0.8  # of the available host memory: a process that runs out of it gets no error, and is killed


class HostMemory:
    """The memory of this process. The ranks on a node share what is available."""

    def __init__(self) -> None:
        self.release()
        self.baseline = self.used()
        self.capacity = self.baseline + self.available()

    def used(self) -> int:
        """Return the bytes in use now."""
        return int(psutil.Process().memory_info().rss)

    def available(self) -> int:
        """Return the bytes that this rank may still allocate."""
        return int(_SAFE_SHARE * resources.available_memory()) // find_rank_info().local_world

    def release(self) -> None:
        """Give freed memory back to the system. glibc keeps it, which would hide what the next trial allocates."""
        with suppress(AttributeError, OSError, TypeError):  # any other C library
            ctypes.CDLL(None).malloc_trim(0)

    def allows(self, peak: float) -> bool:
        """Whether it is safe to run a trial that is expected to reach `peak` bytes."""
        self.release()
        return peak <= min(self.capacity, self.used() + self.available())

    def peak(self, work: Callable[[], Any]) -> int:
        """Call `work`, and return the most bytes that were in use meanwhile."""
        most, done = self.used(), threading.Event()

        def watch() -> None:
            nonlocal most
            while not done.wait(0.001):
                most = max(most, self.used())

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            work()
        finally:
            done.set()
            watcher.join()
        return max(most, self.used())


class MpsMemory(HostMemory):
    """The memory of this process and of an Apple GPU, which allocates host memory that RSS does not count."""

    def used(self) -> int:
        return super().used() + int(torch.mps.driver_allocated_memory())

    def release(self) -> None:
        torch.mps.empty_cache()


class CudaMemory(HostMemory):
    """The memory of one GPU, as torch's allocator counts it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        super().__init__()

    def used(self) -> int:
        return torch.cuda.memory_allocated(self.device)

    def available(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0] + torch.cuda.memory_reserved(self.device) - self.used()

    def release(self) -> None:
        torch.cuda.empty_cache()  # blocks cut for another batch size would fragment this one's memory

    def allows(self, peak: float) -> bool:
        self.release()
        return True  # running out raises an error that can be caught, which is the surest way to find the limit

    def peak(self, work: Callable[[], Any]) -> int:
        torch.cuda.reset_peak_memory_stats(self.device)
        work()
        return torch.cuda.max_memory_allocated(self.device)


def memory_of(device: torch.device) -> HostMemory:
    """Return the memory in which tensors on `device` are allocated."""
    if device.type == "cuda":
        return CudaMemory(device)
    return MpsMemory() if device.type == "mps" else HostMemory()
