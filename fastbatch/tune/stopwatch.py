"""A stopwatch that divides elapsed time among named phases."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any, TypeVar

import torch

T = TypeVar("T")
UNTIMED = ""  # time in this phase is left out of the results


def device_wait(device: torch.device) -> Callable[[], Any]:
    """Return a function that blocks until `device` has finished its queued work."""
    if device.type == "cuda":  # one stream only: gradient averaging runs on another, and must still overlap backward
        return lambda: torch.cuda.current_stream(device).synchronize()
    return (lambda: None) if device.type == "cpu" else torch.get_device_module(device).synchronize


class Stopwatch:
    """Adds up the seconds in each phase. It calls `wait` at each switch, so GPU work counts where it was queued."""

    def __init__(self, wait: Callable[[], Any] = lambda: None) -> None:
        self.wait = wait
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self.current, self._since = UNTIMED, perf_counter()
        self.interruptions = 0  # the `phase` blocks that are open

    def switch(self, phase: str) -> str:
        """Begin `phase`, and return the phase that ends."""
        self.wait()
        now, ended = perf_counter(), self.current
        self._seconds[ended] += now - self._since
        self.current, self._since = phase, now
        return ended

    @contextmanager
    def phase(self, phase: str) -> Iterator[None]:
        """Run the block in `phase`, and then go back to the phase that it interrupted."""
        outer = self.switch(phase)
        self.interruptions += 1
        try:
            yield
        finally:
            self.interruptions -= 1
            self.switch(outer)

    def run(self, phase: str, f: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Call `f` in `phase`, and return its result."""
        with self.phase(phase):
            return f(*args, **kwargs)

    def lap(self) -> dict[str, float]:
        """Stop timing, and return the seconds of each phase since the last call."""
        self.switch(UNTIMED)
        seconds, self._seconds = self._seconds, defaultdict(float)
        return {phase: spent for phase, spent in seconds.items() if phase != UNTIMED}
