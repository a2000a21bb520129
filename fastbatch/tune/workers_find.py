"""`Learner.workers_find`, which looks for the fewest workers with which the model does not wait for data."""

# %% ../../nbs/tuning.ipynb #api
from dataclasses import replace
from time import perf_counter
from typing import Any, NamedTuple

from fastai.learner import Learner
from fastcore.basics import patch

from fastbatch import resources
from fastbatch.data.workers import starting
from fastbatch.environment import find_rank_info
from fastbatch.output import say
from fastbatch.tune import plots
from fastbatch.tune.session import NEAR_BEST, Limit, TuningSession, bisect, doublings, open_session
from fastbatch.tune.trial import TrialLength, TrialResult, run_trial
from fastbatch.utils import checks
from fastbatch.utils.log import logger

_MAX_TRIAL_SECONDS = 3.0  # unless the trial has not had its steps by then
_LIMIT_TEXTS = {
    Limit.TIME: "there was no time to try more. Raise time_limit",
    Limit.MEMORY: "more might not fit in memory or shared memory. Lower prefetch_factor or bs, or enlarge /dev/shm",
    Limit.ARGUMENT: "max_workers allows no more",
}


class SuggestedWorkers(NamedTuple):
    """The result of `workers_find`: the number of workers for each process."""

    num_workers: int


@patch  # type: ignore[untyped-decorator]
def workers_find(
    self: Learner,
    *,
    max_workers: int | None = None,  # The most to try, per process; 32, or twice the cores if that is more
    time_limit: float = 60,  # The most seconds to take; two steps without workers are always run
    show_plot: bool = True,  # Plot speed and waiting against workers
    **unknown: Any,
) -> SuggestedWorkers:
    """Suggest the fewest workers with which real training steps run near their best. The learner is not changed."""
    checks.known_options("workers_find", unknown, ["max_workers", "time_limit", "show_plot"])
    default = max(32, 2 * resources.cores_per_rank())
    max_workers = default if max_workers is None else checks.whole_number("max_workers", max_workers)
    show_plot = checks.flag("show_plot", show_plot)
    with open_session(self, "workers_find", time_limit) as session:
        finder = _WorkerFinder(session)
        limit = finder.find(max_workers)
    if limit is not None:
        say(f"num_workers: with {max(finder.results)} the model still waited for data, and {_LIMIT_TEXTS[limit]}.")
    for note in session.notes:
        say(note)
    if show_plot and session.comm.rank == 0:
        plots.plot_curves([finder.curve()])
    return SuggestedWorkers(finder.suggested)


class _WorkerFinder:
    """Doubles the number of workers while that pays, and bisects down to the fewest."""

    def __init__(self, session: TuningSession) -> None:
        self.session, self.dl_state = session, session.sandbox.train_state
        self.results: dict[int, list[TrialResult]] = {}  # by number of workers, then by rank
        self._available_memory = resources.available_memory()  # before any worker has started
        self._startup_seconds = 0.0  # what the last trial took besides its steps
        for reason in session.run_and_gather(lambda: starting.why_cannot_start(self.dl_state.builder())):
            if reason:
                raise ValueError(f"No workers can be started: {reason}. Use num_workers=0.")

    def rate(self, count: int) -> float:
        """Return the items a second of all ranks together, with `count` workers each."""
        return sum(result.items_per_second for result in self.results[count])

    def waiting_share(self, count: int) -> float:
        """Return the share of a step in which the model waits for data, on the rank that waits most."""
        return max(result.seconds("data") / result.seconds() for result in self.results[count])

    @property
    def suggested(self) -> int:
        """The fewest workers near the best speed."""
        best = max(map(self.rate, self.results))
        return min(count for count in self.results if self.rate(count) >= NEAR_BEST * best)

    def find(self, max_workers: int) -> Limit | None:
        """Search. If more workers would still have helped, return the limit that ended the search."""
        max_workers, batches = min(self.session.gather(max_workers)), min(self.session.gather(len(self.dl_state)))
        for count in doublings(0, min(max_workers, batches)):
            if (limit := self._try_count(count)) is not None or self._levelled_off():
                break
        if limit is None and max_workers < batches:
            limit = Limit.ARGUMENT
        enough = self.suggested
        waits = enough == max(self.results) and self.waiting_share(enough) > 1 - NEAR_BEST and not self._levelled_off()
        bisect(max((count for count in self.results if count < enough), default=enough), enough, self._is_enough)
        return limit if waits else None

    def _is_enough(self, count: int) -> bool | None:
        return None if self._try_count(count) is not None else self.suggested == count

    def _levelled_off(self) -> bool:
        """Whether the model no longer waits, or two doublings have gained nothing. A single worker often gains none."""
        counts = sorted(self.results)
        if len(counts) < 3:
            return False
        stalled = max(map(self.rate, counts[:-2])) >= NEAR_BEST * max(map(self.rate, counts[-2:]))
        return stalled or self.waiting_share(counts[-1]) < 0.02

    def _length(self, count: int) -> TrialLength:
        """Return a length that uses up the prefetched batches, and then sees each worker deliver several more."""
        limit = self.session.time_limit
        return TrialLength(6 * max(1, count), min_seconds=min(_MAX_TRIAL_SECONDS, limit / 20), max_seconds=limit / 4)

    def _expected_seconds(self, count: int) -> float:
        nearest = max(known for known in self.results if known <= count)
        length, step = self._length(count), max(result.seconds() for result in self.results[nearest])
        return self._startup_seconds + min(length.max_seconds, max(length.min_seconds, length.min_steps * step))

    def _fits_in_memory(self, count: int) -> bool:
        """Whether `count` workers, and the batches that they hold, would take at most half of the free memory."""
        known = max(self.results)
        result, ranks = self.results[known][self.session.comm.rank], find_rank_info().local_world
        queued = ranks * count * (self.dl_state.options.prefetch_factor + 1) * result.batch_bytes
        taken = (self._available_memory - result.available_memory) * count / known if known else 0
        return queued <= resources.free_shared_memory() / 2 and taken <= self._available_memory / 2

    def _try_count(self, count: int) -> Limit | None:
        """Time real steps with `count` workers, or return the limit that prevents it."""
        session = self.session
        if self.results and self._expected_seconds(count) > session.time_left():
            logger.debug("num_workers=%d is not tried: it would overrun the time limit.", count)
            return Limit.TIME
        if self.results and count > max(self.results) and not all(session.gather(self._fits_in_memory(count))):
            logger.debug("num_workers=%d is not tried: it might not fit in memory or shared memory.", count)
            return Limit.MEMORY
        session.show_progress(f"num_workers={count}")
        began = perf_counter()
        dl_state = replace(self.dl_state, options=replace(self.dl_state.options, num_workers=count))
        result = run_trial(session.sandbox, self._length(count), dl_state, comm=session.comm)
        session.sandbox.close()
        if count:  # the first trial also pays for imports and caches, which no later one does
            in_steps = len(result.steps) * result.after_warmup().seconds()
            self._startup_seconds = max(session.gather(perf_counter() - began - in_steps))
        if len(result.steps) < 3 * count:  # these batches may all have been prefetched
            return Limit.TIME
        self.results[count] = session.gather(result.after_warmup(count))
        return None

    def curve(self) -> plots.Curve:
        """Return the speed and the waiting at each count, for the plot."""
        counts = sorted(self.results)
        return plots.Curve(
            title="Training",
            setting="num_workers",
            values=counts,
            rates=[self.rate(count) for count in counts],
            suggested=self.suggested,
            second_name="Waiting for data (%)",
            second=[100 * self.waiting_share(count) for count in counts],
        )
