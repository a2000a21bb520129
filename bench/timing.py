"""Time variants of a case alternately, each in its own process, so that drift in the machine affects all alike."""

import multiprocessing
import statistics
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import psutil

#: A generator function that sets up what is to be timed, and then yields one measurement for each round.
Variant = Callable[[], Iterator[Any]]
_MEMINFO = Path("/proc/meminfo")
_ROUND_TIMEOUT = 300  # seconds for one round


class Spread(NamedTuple):
    """The median, minimum and maximum over the rounds."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        return cls(statistics.median(values), min(values), max(values))


@dataclass(frozen=True)
class Result:
    """The measurements of one variant."""

    values: list[Any]  # one for each round
    peak_mb: float

    def over(self, other: "Result") -> Spread:
        """Return the ratio of this result to `other`, computed within each round."""
        return Spread.of([a / b for a, b in zip(self.values, other.values, strict=True)])


@dataclass(frozen=True)
class Row:
    """One line of the manual's table."""

    case: str
    name: str
    value: Spread
    unit: str = "items/s"
    peak_mb: float | None = None
    ratio: Spread | None = None  # to the first row of the case
    torch_ratio: float | None = None  # the median ratio to the matching hand-written torch code
    target: str = ""  # printed after a run, to show regressions; the manual leaves it out
    met: bool = True

    def with_min_ratio(self, least: float) -> "Row":
        """Return a copy whose target is to be at least `least` times as fast as the first row."""
        assert self.ratio is not None
        return self.with_target(f"≥ {least:g} ×", self.ratio.median >= least)

    def with_torch_ratio(self, ratio: Spread, least: float | None = None) -> "Row":
        """Return a copy with its ratio to hand-written torch code, and the target that this be at least `least`."""
        row = replace(self, torch_ratio=ratio.median)
        return row if least is None else row.with_target(f"≥ {least:g} × torch", ratio.median >= least)

    def with_target(self, target: str, met: bool) -> "Row":
        """Return a copy with one more target."""
        return replace(self, target="; ".join(filter(None, [self.target, target])), met=self.met and met)


def rows(case: str, results: dict[str, Result], unit: str = "items/s") -> dict[str, Row]:
    """Return a row for each result, with its ratio to the first."""
    first = next(iter(results.values()))
    return {
        name: Row(case, name, Spread.of(r.values), unit, r.peak_mb, None if r is first else r.over(first))
        for name, r in results.items()
    }


def rate(items: int, work: Callable[[], Any]) -> float:
    """Run `work`, which handles `items` items, and return the items a second."""
    start = time.perf_counter()
    work()
    return items / (time.perf_counter() - start)


def measure(variants: dict[str, Variant], rounds: int = 5) -> dict[str, Result]:
    """Return each variant's measurements, after a warm-up round. The order is reversed every other round."""
    with ExitStack() as stack:
        runners = {}
        for name, variant in variants.items():
            runners[name] = runner = _Runner(variant)
            stack.callback(runner.stop)
            runner.round()
        values: dict[str, list[Any]] = {name: [] for name in runners}
        for i in range(rounds):
            for name in list(runners)[:: -1 if i % 2 else 1]:
                values[name].append(runners[name].round())
        return {name: Result(values[name], runner.peak / 1e6) for name, runner in runners.items()}


def _memory_in_use() -> int:
    """Return the bytes in use on the whole machine. Per-process figures miscount shared pages, such as the cache's."""
    if not _MEMINFO.exists():
        return int(psutil.virtual_memory().used)
    kilobytes = {line.split(":")[0]: int(line.split()[1]) for line in _MEMINFO.read_text().splitlines()}
    return 1024 * (kilobytes["AnonPages"] + kilobytes["Shmem"])


class _Runner:
    """A variant in a forked process, and the memory that its rounds have added to the machine's."""

    def __init__(self, variant: Variant) -> None:
        self.pipe, child_pipe = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("fork").Process(target=_serve, args=(variant, child_pipe))
        self.process.start()
        self.held = self.peak = 0

    def round(self) -> Any:
        before, deadline = _memory_in_use() - self.held, time.monotonic() + _ROUND_TIMEOUT
        self.pipe.send(True)
        while not self.pipe.poll(0.02):
            self.peak = max(self.peak, _memory_in_use() - before)
            if not self.process.is_alive() or time.monotonic() > deadline:
                raise RuntimeError("A variant died, or gave no result in time.")
        value, error = self.pipe.recv()
        if error:
            raise RuntimeError(f"A variant failed:\n{error}")
        self.held = _memory_in_use() - before
        self.peak = max(self.peak, self.held)
        return value

    def stop(self) -> None:
        with suppress(OSError):
            self.pipe.send(False)
        self.process.join(10)
        self.process.kill()


def _serve(variant: Variant, pipe: Connection) -> None:
    multiprocessing.set_start_method("fork", force=True)
    measurements = variant()
    try:
        while pipe.recv():
            pipe.send((next(measurements), None))
    except Exception:  # the parent raises it
        pipe.send((None, traceback.format_exc()))
