"""Finding the number of workers that keeps the model fed."""

# %% ../../nbs/tuning.ipynb #api
from statistics import fmean
from time import perf_counter
from typing import Any, Literal, NamedTuple

from fastai.learner import Learner
from fastcore.basics import patch

from fastbatch import resources
from fastbatch.data.workers import starting
from fastbatch.loop.callback import say
from fastbatch.tune import plots
from fastbatch.tune.session import NEAR, TuningSession, open_session
from fastbatch.tune.trial.result import Run
from fastbatch.tune.trial.runner import Length, run_trial
from fastbatch.utils import checks

_FEWEST_MOST = 32  # the least that `max_workers` comes to unless it is given
_CONTENDING = 0.8  # counts with this share of the best speed are timed again
_RETIMINGS = 2
_LONGEST_TIMING = 2.0  # seconds for one count, if it has had its steps by then
_ENDINGS = {
    "time": "there was no time to try more. Raise time_limit",
    "memory": "more might not fit in memory or shared memory. Lower prefetch_factor or bs, or enlarge /dev/shm",
    "max_workers": "max_workers allows no more",
}


class SuggestedWorkers(NamedTuple):
    """For each process."""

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
    default = max(_FEWEST_MOST, 2 * resources.cores_per_rank())
    most = default if max_workers is None else checks.whole_number("max_workers", max_workers)
    show_plot = checks.flag("show_plot", show_plot)
    with open_session(self, "workers_find", time_limit) as session:
        search = _Search(session)
        ending = search.run(most)
    if ending is not None:
        say(f"num_workers: {max(search.runs)} did not keep the model fed, and {_ENDINGS[ending]}.")
    if show_plot and session.peers.rank == 0:
        plots.plot_curves([search.curve()])
    return SuggestedWorkers(search.suggested)


class _Search:
    """Doubles the count while that pays, closes in on the fewest that do as well, and times the best again."""

    def __init__(self, session: TuningSession) -> None:
        self.session, self.dl_state = session, session.sandbox.dl_state(0)
        self.runs: dict[int, list[list[Run]]] = {}  # by count, then by trial, then by rank
        self._memory = resources.available_memory()
        self._starting = 0.0  # the seconds of the last trial that were not steps
        if reason := next(filter(None, session.peers.each(lambda: starting.obstacle(self.dl_state.builder()))), None):
            raise ValueError(f"No workers can be started: {reason}. Use num_workers=0.")

    def rate(self, count: int) -> float:
        """Items a second, of all ranks."""
        return fmean(sum(run.rate for run in trial) for trial in self.runs[count])

    def waiting(self, count: int) -> float:
        """The share of a step in which the model waits for data, on the rank that waits most."""
        return fmean(max(run.seconds("data") / run.seconds() for run in trial) for trial in self.runs[count])

    @property
    def suggested(self) -> int:
        """The fewest workers near the best speed."""
        best = max(map(self.rate, self.runs))
        return min(count for count in self.runs if self.rate(count) >= NEAR * best)

    def run(self, most: int) -> str | None:
        """Search, and return what ended that while more workers were still of use."""
        peers = self.session.peers
        most, batches = min(peers.gather(most)), min(peers.gather(len(self.dl_state)))
        top, count, obstacle = min(most, batches), 0, self._attempt(0)
        while obstacle is None and count < top and not self._levelled():
            count = min(max(1, 2 * count), top)
            obstacle = self._attempt(count)
        hungry = self.suggested == max(self.runs) and self.waiting(self.suggested) > 1 - NEAR
        while (gap := self._gap()) is not None and self._attempt(gap) is None:
            pass
        for _ in range(_RETIMINGS):
            best = max(map(self.rate, self.runs))
            contenders = [count for count in sorted(self.runs) if self.rate(count) >= _CONTENDING * best]
            if len(contenders) > 1 and sum(map(self._duration, contenders)) < self.session.left():
                for count in contenders:
                    self._attempt(count)
        return (obstacle or ("max_workers" if most < batches else None)) if hungry and not self._levelled() else None

    def _levelled(self) -> bool:
        """Whether the model is fed, or two doublings have brought nothing. One worker alone often does not."""
        counts = sorted(self.runs)
        if len(counts) < 3:
            return False
        stalled = max(map(self.rate, counts[:-2])) >= NEAR * max(map(self.rate, counts[-2:]))
        return stalled or self.waiting(counts[-1]) < 0.02

    def _gap(self) -> int | None:
        """An untried count a little below the suggestion, which may do as well."""
        enough = self.suggested
        short = max((count for count in self.runs if count < enough), default=enough)
        return (short + enough) // 2 if enough - short > max(1, enough // 8) else None

    def _length(self, count: int) -> Length:
        """Long enough to use up what the workers build ahead, and then to see each deliver several batches."""
        return Length(6 * max(1, count), min(_LONGEST_TIMING, self.session.limit / 25), self.session.limit / 4)

    def _duration(self, count: int) -> float:
        """About how long a trial takes."""
        nearest = max(known for known in self.runs if known <= count)
        length, step = self._length(count), max(run.seconds() for run in self.runs[nearest][-1])
        return self._starting + min(length.limit, max(length.seconds, length.steps * step))

    def _fits(self, count: int) -> bool:
        """Whether so many workers, and the batches that they hold, would take at most half of what is free."""
        most = max(self.runs)
        run, ranks = self.runs[most][0][self.session.peers.rank], resources.find_rank_info().local_world
        queued = ranks * count * (self.dl_state.options.prefetch_factor + 1) * run.batch_bytes
        taken = (self._memory - run.spare_memory) * count / most if most else 0
        return queued <= resources.free_shared_memory() / 2 and taken <= self._memory / 2

    def _attempt(self, count: int) -> Literal["memory", "time"] | None:
        """Time real steps with `count` workers, or return what stands in the way."""
        session = self.session
        if self.runs and self._duration(count) > session.left():
            return "time"
        if self.runs and count > max(self.runs) and not all(session.peers.gather(self._fits(count))):
            return "memory"
        session.show(f"num_workers={count}")
        began = perf_counter()
        run = run_trial(session.sandbox, self._length(count), comm=session.peers.comm, options={"num_workers": count})
        session.sandbox.close()
        if count:  # the first trial also pays for imports and caches, which no later one does
            self._starting = max(session.peers.gather(perf_counter() - began - len(run.laps) * run.warm().seconds()))
        if len(run.laps) < 3 * count:  # they may all have come from what the workers had built ahead
            return "time"
        self.runs.setdefault(count, []).append(session.peers.gather(run.warm(count)))
        return None

    def curve(self) -> plots.Curve:
        """Speed and waiting at each count."""
        counts = sorted(self.runs)
        return plots.Curve(
            title="Training",
            setting="num_workers",
            values=counts,
            rates=[self.rate(count) for count in counts],
            suggested=self.suggested,
            second_name="Waiting for data (%)",
            second=[100 * self.waiting(count) for count in counts],
        )
