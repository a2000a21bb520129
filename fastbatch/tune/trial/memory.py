"""How much memory a device has left, and the most that a piece of work takes."""

import ctypes
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil
import torch

from fastbatch import resources

_SAFE_SHARE = 0.8  # of the available host memory: beyond all of it there is no error, only the kernel's killer


class HostMemory:
    """The memory of this process. The ranks on a node share what is available."""

    def __init__(self) -> None:
        self.release()
        self.base = self.used()
        self.capacity = self.base + self.room()

    def used(self) -> int:
        """Bytes in use now."""
        return int(psutil.Process().memory_info().rss)

    def room(self) -> int:
        """Bytes that may still be taken."""
        return int(_SAFE_SHARE * resources.available_memory()) // resources.find_rank_info().local_world

    def release(self) -> None:
        """Hand back what has been freed. glibc keeps it, which would hide how much the next piece of work takes."""
        with suppress(AttributeError, OSError, TypeError):  # any other C library
            ctypes.CDLL(None).malloc_trim(0)

    def allows(self, peak: float) -> bool:
        """Whether it is safe to try work that is expected to reach `peak`."""
        self.release()
        return peak <= min(self.capacity, self.used() + self.room())

    def peak(self, work: Callable[[], Any]) -> int:
        """The most bytes in use during `work()`."""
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
    """Apple's GPUs take from the host's memory, but outside the process's own count."""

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

    def room(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0] + torch.cuda.memory_reserved(self.device) - self.used()

    def release(self) -> None:
        torch.cuda.empty_cache()  # blocks cut for another batch size would fragment this one's memory

    def allows(self, peak: float) -> bool:
        self.release()
        return True  # asking for too much is only an error, and that is the surest way to find the limit

    def peak(self, work: Callable[[], Any]) -> int:
        torch.cuda.reset_peak_memory_stats(self.device)
        work()
        return torch.cuda.max_memory_allocated(self.device)


def memory_of(device: torch.device) -> HostMemory:
    """The memory that tensors on `device` take."""
    return CudaMemory(device) if device.type == "cuda" else MpsMemory() if device.type == "mps" else HostMemory()
