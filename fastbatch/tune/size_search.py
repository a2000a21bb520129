"""Trying batch sizes, from small to large, without running out of memory or time. `bs_find` and `diagnose` share it.

Each rank runs these trials alone, since one that ran out of memory in a shared step would leave the others waiting.
The ranks compare their results after each size.
"""

import math
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Any, TypeVar

import torch

from fastbatch.data.loader_state import LoaderState
from fastbatch.step.out_of_memory import is_out_of_memory
from fastbatch.tune.memory import memory_of
from fastbatch.tune.sample_batches import BatchMaker, SampleBatches
from fastbatch.tune.session import Limit, TuningSession
from fastbatch.tune.stopwatch import Stopwatch
from fastbatch.tune.trial import Replay, TrialLength, TrialResult, run_trial
from fastbatch.utils import nested
from fastbatch.utils.log import logger

T = TypeVar("T")
HEADROOM = 0.15  # a suggested size stays this far below the memory's capacity, and below the largest size that fits
MIN_EPOCH_STEPS = 10  # a suggested batch size leaves an epoch this many steps
_SEGMENTS = 4  # a trial's steps are cut into this many parts, so that a pause of the machine spoils only one


@dataclass
class SizeTrial:
    """The measurements of a batch size that has run on every rank."""

    size: int
    peaks: list[int]  # bytes of memory, by rank
    has_headroom: bool  # on every rank
    segments: list[TrialResult]  # a few steps each, on the slowest rank

    @property
    def timing(self) -> TrialResult:
        """The segment of median speed."""
        return sorted(self.segments, key=TrialResult.seconds)[(len(self.segments) - 1) // 2]


class BatchSizeSearch:
    """The sizes tried for one loader. All ranks must make the same calls on it, and all get the same answers."""

    def __init__(
        self,
        session: TuningSession,
        dl_state: LoaderState,
        *,
        scan_seconds: float,  # For reading items, to find the longest
        trial_seconds: float,  # For timing one size
        sync_seconds: float = 0.0,  # What averaging the gradients adds to a step
        training_batch: BatchMaker | None = None,  # If given, validation steps are timed, after one training step on it
        without: tuple[type, ...] = (),  # Callbacks to leave out
    ) -> None:
        self.session, self.trial_seconds, self.sync_seconds = session, trial_seconds, sync_seconds
        self.training_batch, self.without = training_batch, without
        self.setting = "bs" if training_batch is None else "val_bs"
        with session.sandbox.entered(solo=True):
            self.samples = session.run(lambda: SampleBatches(dl_state, scan_seconds, seed=session.comm.rank))
        self.memory = memory_of(session.sandbox.device)
        self.trials: list[SizeTrial] = []  # sorted by size
        self.too_large: int | None = None  # the smallest size that memory has ruled out
        self._workers = self.samples.dl_state.worker_count()
        self._setup_seconds = 0.0  # what the last size took besides its steps

    def rate(self, trial: SizeTrial) -> float:
        """Return the items a second of one process."""
        return trial.size / (trial.timing.seconds() + self.sync_seconds)

    def last_gain(self) -> float:
        """Return the speed of the largest size as a multiple of the speed of the size before it."""
        return self.rate(self.trials[-1]) / self.rate(self.trials[-2]) if len(self.trials) > 1 else math.inf

    def candidates(self) -> list[SizeTrial]:
        """Return the trials that may be suggested: those that fit with headroom, or the smallest if none does."""
        largest = math.inf if self.too_large is None or not self.trials else (1 - HEADROOM) * self.trials[-1].size
        return [trial for trial in self.trials if trial.has_headroom and trial.size <= largest] or self.trials[:1]

    def try_size(self, size: int, reserve: float = 0.0) -> Limit | None:
        """Add `size` to `trials`, or return the limit that prevents it. `reserve` seconds must be left afterwards."""
        session, memory = self.session, self.memory
        if self.trials and self._expected_seconds(size) > session.time_left() - reserve:
            logger.debug("%s=%d is not tried: it would overrun the time limit.", self.setting, size)
            return Limit.TIME
        session.show_progress(f"{self.setting}={size}")
        began = perf_counter()
        safe = all(session.gather(memory.allows(self._forecast_peak(size))))
        peaks = self._gather_if_it_fits(lambda: self._measure_peak(size)) if safe else None
        if peaks is not None and (segments := self._time(size)):
            used, usable = peaks[session.comm.rank] - memory.baseline, memory.capacity - memory.baseline
            trial = SizeTrial(size, peaks, all(session.gather(used <= (1 - HEADROOM) * usable)), segments)
            self.trials = sorted([*self.trials, trial], key=lambda trial: trial.size)
            spent = max(session.gather(perf_counter() - began))
            self._setup_seconds = max(0.0, spent - self._seconds_in_steps(trial.timing.seconds()))
            return None
        logger.debug("%s=%d %s out of memory.", self.setting, size, "ran" if safe else "is forecast to run")
        self.too_large = size
        return Limit.MEMORY

    def time_again(self, trials: list[SizeTrial], reserve: float) -> None:
        """Time `trials` once more, if there are several and there is time for all."""
        seconds = sum(self._expected_seconds(trial.size) for trial in trials)
        for trial in trials if len(trials) > 1 and seconds <= self.session.time_left() - reserve else ():
            self.session.show_progress(f"{self.setting}={trial.size} again")
            trial.segments += self._time(trial.size)

    def _time(self, size: int) -> list[TrialResult]:
        """Time steps on typical items, and return them in segments. There are none if memory runs out."""
        length = TrialLength(min_steps=2, min_seconds=self.trial_seconds, max_seconds=math.inf)
        results = self._gather_if_it_fits(lambda: self._run(self.samples.batch_maker(size), length))
        if results is None:
            return []
        slowest = max((result.after_warmup() for result in results), key=TrialResult.seconds)
        n = max(1, len(slowest.steps) // _SEGMENTS)
        return [slowest.select(slice(i, i + n)) for i in range(0, len(slowest.steps) - n + 1, n)]

    def _seconds_in_steps(self, step: float) -> float:
        return 3 * step + max(step, self.trial_seconds)  # two steps for memory, one to warm up, and the timed ones

    def _expected_seconds(self, size: int) -> float:
        """Estimate how long `size` takes to try. A trial cannot be cut short, so only this keeps the time limit."""
        known = next((trial for trial in self.trials if trial.size >= size), self.trials[-1])
        return self._seconds_in_steps(known.timing.seconds() * max(1, size / known.size)) + self._setup_seconds

    def _forecast_peak(self, size: int) -> float:
        """Extrapolate this rank's peak memory to `size`. Without this guard, a trial on the CPU could get us killed.

        The curve is a parabola, since the memory of a pairwise loss grows as the square of the batch size.
        """
        known = [(0, self.memory.baseline), *((t.size, t.peaks[self.session.comm.rank]) for t in self.trials)]
        last, peak = known[-1]
        if not self.trials or size <= last:
            return 0.0
        # Each point is at most half the size of the next, so that noise in a peak is not magnified.
        middle, middle_peak = next(point for point in reversed(known) if 2 * point[0] <= last)
        first, first_peak = next(point for point in reversed(known) if 2 * point[0] <= middle)
        slope = max(0.0, (peak - middle_peak) / (last - middle))
        earlier_slope = (middle_peak - first_peak) / (middle - first) if middle else slope
        curvature = min(max(0.0, slope - earlier_slope) / (last - first), slope / (last + middle))
        return peak + (size - last) * (slope + curvature * (size - middle))

    def _measure_peak(self, size: int) -> int:
        """Return the peak memory of two steps on the longest items: the second adds to what the first has kept."""
        make_batch, padding = self.samples.batch_maker(size, longest=True), list[torch.Tensor]()
        device = self.session.sandbox.device

        def padded(watch: Stopwatch) -> Any:
            batch = make_batch(watch)
            if not padding:
                padding.append(torch.ones(self._extra_bytes(batch), dtype=torch.uint8, device=device))
            return batch

        return self.memory.peak(lambda: self._run(padded, TrialLength(min_steps=2, min_seconds=0, max_seconds=0)))

    def _extra_bytes(self, batch: Any) -> int:
        """Return what a real fit holds and these trials do not: DDP's copy of the gradients, and prefetched batches."""
        sandbox, options = self.session.sandbox, self.samples.dl_state.options
        prefetched = 0 if sandbox.device.type == "cuda" else self._workers * options.prefetch_factor
        return self.session.averaged_bytes() + prefetched * sum(t.nbytes for t in nested.tensors(batch))

    def _run(self, batch: BatchMaker, length: TrialLength) -> TrialResult:
        replay = Replay(batch) if self.training_batch is None else Replay(self.training_batch, valid=batch)
        return run_trial(self.session.sandbox, length, replay, without=self.without)

    def _gather_if_it_fits(self, work: Callable[[], T]) -> list[T] | None:
        """Return the result of `work()` on each rank, or None if it runs out of memory on any."""

        def guarded() -> T | None:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                traceback.clear_frames(error.__traceback__)  # they hold the tensors of the failed step
                return None

        results = self.session.run_and_gather(guarded)
        return None if None in results else [result for result in results if result is not None]
