"""Sharing out time among named phases."""

from collections import defaultdict
from collections.abc import Callable
from time import perf_counter
from typing import Any, TypeVar

import torch

T = TypeVar("T")
OFF = ""  # the phase of time that counts for nothing


def device_wait(device: torch.device) -> Callable[[], Any]:
    """A function that returns once `device` has done the work that it has been given."""
    if device.type == "cuda":  # one stream only: gradients that are being averaged on another must go on overlapping
        return lambda: torch.cuda.current_stream(device).synchronize()
    return (lambda: None) if device.type == "cpu" else torch.get_device_module(device).synchronize


class Stopwatch:
    """Every moment belongs to one phase. Work queued on a device belongs to the phase that queued it."""

    def __init__(self, wait: Callable[[], Any] = lambda: None) -> None:
        self.wait = wait
        self._spent: defaultdict[str, float] = defaultdict(float)
        self._phase, self._since = OFF, perf_counter()

    def switch(self, phase: str) -> str:
        """Begin `phase`, and return the one that ends."""
        self.wait()
        now, ended = perf_counter(), self._phase
        self._spent[ended] += now - self._since
        self._phase, self._since = phase, now
        return ended

    def run(self, phase: str, f: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Call `f` in `phase`, and go back to the phase that it interrupted."""
        outer = self.switch(phase)
        try:
            return f(*args, **kwargs)
        finally:
            self.switch(outer)

    def lap(self) -> dict[str, float]:
        """Stop, and return the seconds of each phase since the last lap."""
        self.switch(OFF)
        spent, self._spent = self._spent, defaultdict(float)
        return {phase: seconds for phase, seconds in spent.items() if phase != OFF}
