"""Timing contenders in turn, each in a process of its own, so that all meet the same state of the machine."""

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

#: Sets itself up, and then yields one measurement whenever it is resumed.
Contender = Callable[[], Iterator[Any]]
_MEMINFO = Path("/proc/meminfo")
_PATIENCE = 300  # seconds for one round


class Spread(NamedTuple):
    """The median of some rounds, and their extremes."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        return cls(statistics.median(values), min(values), max(values))


@dataclass(frozen=True)
class Result:
    """What one contender measured."""

    values: list[Any]  # one for each round
    peak_mb: float

    def over(self, other: "Result") -> Spread:
        """The ratio, taken round by round."""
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
    target: str = ""
    met: bool = True

    def wants(self, least: float, ratio: Spread | None = None, of: str = "") -> "Row":
        """With a target for its ratio, or for a `ratio` to another row."""
        reached = ratio or self.ratio
        assert reached is not None
        text = f"≥ {least:g} × {of}: {reached.median:.2f}" if of else f"≥ {least:g} ×"
        return self.judged(text, reached.median >= least)

    def judged(self, target: str, met: bool) -> "Row":
        """With a further target."""
        return replace(self, target="; ".join(filter(None, [self.target, target])), met=self.met and met)


def rows(case: str, results: dict[str, Result], unit: str = "items/s") -> dict[str, Row]:
    """A row for each result, with its ratio to the first."""
    first = next(iter(results.values()))
    return {
        name: Row(case, name, Spread.of(r.values), unit, r.peak_mb, None if r is first else r.over(first))
        for name, r in results.items()
    }


def rate(items: int, work: Callable[[], Any]) -> float:
    """Items a second."""
    start = time.perf_counter()
    work()
    return items / (time.perf_counter() - start)


def race(contenders: dict[str, Contender], rounds: int = 5) -> dict[str, Result]:
    """Each contender's measurements, after a round that does not count. The order is reversed every other round."""
    with ExitStack() as stack:
        runners = {}
        for name, contender in contenders.items():
            runners[name] = runner = _Runner(contender)
            stack.callback(runner.stop)
            runner.round()
        values: dict[str, list[Any]] = {name: [] for name in runners}
        for turn in range(rounds):
            for name in list(runners)[:: -1 if turn % 2 else 1]:
                values[name].append(runners[name].round())
        return {name: Result(values[name], runner.peak / 1e6) for name, runner in runners.items()}


def _memory_in_use() -> int:
    """Of the whole machine: no process's own figure counts shared pages once, or a cache that it has not yet read."""
    if not _MEMINFO.exists():
        return int(psutil.virtual_memory().used)
    kilobytes = {line.split(":")[0]: int(line.split()[1]) for line in _MEMINFO.read_text().splitlines()}
    return 1024 * (kilobytes["AnonPages"] + kilobytes["Shmem"])


class _Runner:
    """A contender in a forked process, and the memory that its rounds have added to the machine's."""

    def __init__(self, contender: Contender) -> None:
        self.pipe, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("fork").Process(target=_serve, args=(contender, theirs))
        self.process.start()
        self.held = self.peak = 0

    def round(self) -> Any:
        before, deadline = _memory_in_use() - self.held, time.monotonic() + _PATIENCE
        self.pipe.send(True)
        while not self.pipe.poll(0.02):
            self.peak = max(self.peak, _memory_in_use() - before)
            if not self.process.is_alive() or time.monotonic() > deadline:
                raise RuntimeError("A contender died, or gave no result in time.")
        value, error = self.pipe.recv()
        if error:
            raise RuntimeError(f"A contender failed:\n{error}")
        self.held = _memory_in_use() - before
        self.peak = max(self.peak, self.held)
        return value

    def stop(self) -> None:
        with suppress(OSError):
            self.pipe.send(False)
        self.process.join(10)
        self.process.kill()


def _serve(contender: Contender, pipe: Connection) -> None:
    multiprocessing.set_start_method("fork", force=True)
    measurements = contender()
    try:
        while pipe.recv():
            value = next(measurements)
            _wait_for_workers()
            pipe.send((value, None))
    except Exception:
        pipe.send((None, traceback.format_exc()))


def _wait_for_workers() -> None:
    """Workers that build ahead must not take cores from the next contender."""
    quiet = 0
    while quiet < 3:
        time.sleep(0.01)
        with suppress(psutil.NoSuchProcess):
            busy = any(child.status() == psutil.STATUS_RUNNING for child in psutil.Process().children())
            quiet = 0 if busy else quiet + 1
