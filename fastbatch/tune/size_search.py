"""Trying batch sizes, from small to large, without running out of memory or time.

Each rank takes these steps alone, since one that ran out of memory in a shared step would leave the others waiting.
They compare results after each size.
"""

import math
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, Literal, TypeVar

import torch

from fastbatch.step.out_of_memory import is_out_of_memory
from fastbatch.tune.session import TuningSession
from fastbatch.tune.trial.memory import memory_of
from fastbatch.tune.trial.result import Run
from fastbatch.tune.trial.runner import Length, Replay, run_trial
from fastbatch.tune.trial.samples import Samples
from fastbatch.tune.trial.stopwatch import Stopwatch
from fastbatch.utils import nested

T = TypeVar("T")
HEADROOM = 0.15  # of the memory, and of the largest size that fits in it
_STRETCHES = 4  # into which the steps of a trial are cut, so that a hiccup spoils only one


@dataclass
class SizeTrial:
    """A batch size that has run on every rank."""

    size: int
    peak: int  # bytes, on the rank that took most
    roomy: bool  # it leaves headroom on every rank
    own_peak: int
    stretches: list[Run] = field(default_factory=list)  # of the slowest rank

    @property
    def run(self) -> Run:
        """The stretch of median speed."""
        return sorted(self.stretches, key=Run.seconds)[(len(self.stretches) - 1) // 2]


class BatchSizeSearch:
    """The sizes tried for training or for validation. All ranks must make the same calls, and get the same answers."""

    def __init__(
        self,
        session: TuningSession,
        samples: Samples,
        *,
        seconds: float,  # For timing one size
        sync: float = 0.0,  # Seconds that averaging gradients adds to a step
        training_batch: Callable[[Stopwatch], Any] | None = None,  # Makes this a ladder for validation
        without: tuple[type, ...] = (),  # Callbacks to leave out
    ) -> None:
        self.session, self.samples, self.seconds, self.sync = session, samples, seconds, sync
        self.training_batch, self.without = training_batch, without
        self.memory = memory_of(session.sandbox.device)
        self.rungs: list[SizeTrial] = []  # by size
        self.too_large: int | None = None  # the smallest size that memory has ruled out
        self._workers = samples.dl_state.worker_count()
        self._overhead = 0.0  # seconds that a size takes besides its steps

    def rate(self, rung: SizeTrial) -> float:
        """Items a second in one process."""
        return rung.size / (rung.run.seconds() + self.sync)

    def gain(self) -> float:
        """The speed of the largest size as a multiple of that of the one before it."""
        return self.rate(self.rungs[-1]) / self.rate(self.rungs[-2]) if len(self.rungs) > 1 else math.inf

    def roomy(self) -> list[SizeTrial]:
        """The sizes that fit with headroom, or else the smallest."""
        most = math.inf if self.too_large is None or not self.rungs else (1 - HEADROOM) * self.rungs[-1].size
        return [rung for rung in self.rungs if rung.roomy and rung.size <= most] or self.rungs[:1]

    def attempt(self, size: int, until: float = 0.0) -> Literal["memory", "time"] | None:
        """Add a rung, or return what stands in its way. `until` seconds of the lab's time must remain afterwards."""
        peers = self.session.peers
        if size >= (self.too_large or math.inf):
            return "memory"
        if self.rungs and self._duration(size) > self.session.left() - until:
            return "time"
        self.session.show(f"{'bs' if self.training_batch is None else 'val_bs'}={size}")
        began = perf_counter()
        safe = all(peers.gather(self.memory.allows(self._forecast(size))))
        peaks = self._on_all(lambda: self._probe(size)) if safe else None
        if peaks is not None:
            memory = self.memory
            roomy = peaks[peers.rank] - memory.base <= (1 - HEADROOM) * (memory.capacity - memory.base)
            rung = SizeTrial(size, max(peaks), all(peers.gather(roomy)), peaks[peers.rank])
            if self.time(rung):
                self.rungs = sorted([*self.rungs, rung], key=lambda rung: rung.size)
                spent = max(peers.gather(perf_counter() - began))
                self._overhead = max(0.0, spent - self._in_steps(rung.run.seconds()))
                return None
        self.too_large = size
        return "memory"

    def time(self, rung: SizeTrial) -> bool:
        """Time a size, or time it once more. Returns whether it still fitted."""
        length = Length(2, self.seconds, math.inf)
        runs = self._on_all(lambda: self._trial(self.samples.batches(rung.size), length).warm())
        if runs is not None:
            run = max(runs, key=Run.seconds)
            count = max(1, len(run.laps) // _STRETCHES)
            rung.stretches += [run.part(slice(i, i + count)) for i in range(0, len(run.laps) - count + 1, count)]
        return runs is not None

    def retime(self, rungs: list[SizeTrial], until: float = 0.0) -> None:
        """Time `rungs` once more if there is time for all, since a machine's speed drifts."""
        if sum(self._duration(rung.size) for rung in rungs) <= self.session.left() - until:
            for rung in rungs:
                self.session.show(f"size {rung.size} again")
                self.time(rung)

    def _in_steps(self, step: float) -> float:
        """Two steps for memory, one to warm up, and those that are timed."""
        return 3 * step + max(step, self.seconds)

    def _duration(self, size: int) -> float:
        """About how long `attempt` takes. A step's time is taken to go on growing as it has."""
        known = next((rung for rung in self.rungs if rung.size >= size), self.rungs[-1])
        step = known.run.seconds()
        if size > known.size:
            earlier = [rung for rung in self.rungs if 2 * rung.size <= known.size]
            fixed = 2 * earlier[-1].run.seconds() - step if earlier else step / 2
            step += (step - min(max(0.0, fixed), 0.75 * step)) * (size / known.size - 1)
        return self._in_steps(step) + self._overhead

    def _forecast(self, size: int) -> float:
        """The peak of `size` on this rank, from how it has grown so far. It may grow as the square of the size."""
        known = [(0, self.memory.base), *((rung.size, rung.own_peak) for rung in self.rungs)]
        if len(known) == 1 or size <= known[-1][0]:
            return 0.0
        last, peak = known[-1]
        # Over at least half of the sizes so far, so that noise in a peak is not magnified.
        start, start_peak = next(point for point in reversed(known) if 2 * point[0] <= last)
        first, first_peak = next(point for point in reversed(known) if 2 * point[0] <= start)
        slope = max(0.0, (peak - start_peak) / (last - start))
        earlier = (start_peak - first_peak) / (start - first) if start else slope
        curvature = min(max(0.0, slope - earlier) / (last - first), slope / (last + start))
        return peak + (size - last) * (slope + curvature * (size - start))

    def may_leap(self, size: int) -> bool:
        """Whether `size` is safe to try though it is far above the last, where the forecast is less sure."""
        return all(self.session.peers.gather(self.memory.allows(self._forecast(4 * size))))

    def _probe(self, size: int) -> int:
        """The peak of two steps on the longest items. The second meets what the first has left behind."""
        batches, ballast = self.samples.batches(size, longest=True), list[torch.Tensor]()

        def batch(watch: Stopwatch) -> Any:
            made = batches(watch)
            if not ballast:
                ballast.append(
                    torch.ones(self._unseen_bytes(made), dtype=torch.uint8, device=self.session.sandbox.device)
                )
            return made

        return self.memory.peak(lambda: self._trial(batch, Length(2, 0, 0)))

    def _unseen_bytes(self, batch: Any) -> int:
        """What a real fit holds and these steps do not: DDP's copy of the gradients, and the workers' batches."""
        sandbox = self.session.sandbox
        gradients = sum(p.nbytes for p in sandbox.learn.model.parameters() if p.requires_grad)
        queued = self._workers * self.samples.dl_state.options.prefetch_factor * (sandbox.device.type != "cuda")
        return int(
            gradients * (self.session.peers.ddp is not None) + queued * sum(t.nbytes for t in nested.tensors(batch))
        )

    def _trial(self, batch: Callable[[Stopwatch], Any], length: Length) -> Run:
        replay = Replay(batch) if self.training_batch is None else Replay(self.training_batch, batch)
        return run_trial(self.session.sandbox, length, replay=replay, without=self.without)

    def _on_all(self, work: Callable[[], T]) -> list[T] | None:
        """What `work()` gives on each rank, or None if it runs out of memory on any."""

        def guarded() -> T | None:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                traceback.clear_frames(error.__traceback__)  # they hold the tensors of the failed step
                return None

        results = self.session.peers.each(guarded)
        return None if None in results else [result for result in results if result is not None]
