"""What the trials of `diagnose` have shown, and which bottleneck that makes."""

from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, median

from fastbatch.data.loader_state import LoaderState
from fastbatch.tune.diagnose.loading import Loading
from fastbatch.tune.diagnose.report import PHASES, Bottleneck
from fastbatch.tune.size_search import SizeTrial
from fastbatch.tune.trial.phases import OWN_PHASES
from fastbatch.tune.trial.result import Run
from fastbatch.tune.trial.samples import loads_in_step

_DISTINCT = 0.85  # below this share the ranks repeat each other; two that draw at random from one set come to 0.68
_STRAGGLING = 1.25  # times the work of the other ranks
_FEWEST_STEPS = 4  # that an epoch must keep at a larger batch size


def split_phases(runs: list[Run]) -> list[dict[str, float]]:
    """The seconds in a step of each rank.

    In a collective, the rank that came last waits for nobody. So the least time that any rank spent there is the cost
    of communicating, and the rest is spent waiting for others.
    """
    steps = list(zip(*(run.laps for run in runs), strict=False))
    sync = sum(fmean(min(lap.get(phase, 0.0) for lap in step) for step in steps) for phase in ("meet", "sync"))
    result = []
    for run in runs:
        own = {phase: run.seconds(phase) for phase in OWN_PHASES}
        own |= {"sync": sync, "peers": max(0.0, run.seconds("meet") + run.seconds("sync") - sync)}
        result.append({phase: own[phase] for phase in PHASES})
    return result


def own_work(phases: dict[str, float]) -> float:
    """The seconds in a step that do not depend on other ranks."""
    return sum(phases[phase] for phase in OWN_PHASES)


@dataclass(frozen=True)
class Findings:
    """The measurements of all ranks."""

    dl_state: LoaderState
    workers: int
    runs: list[Run]  # by rank
    loadings: list[Loading]  # by rank
    rungs: list[SizeTrial]  # the present batch size, then larger ones that fit with headroom
    distinct: float | None  # the share of the ranks' items that differ
    alone: float | None  # the items a second of one rank on its own
    averaged: bool  # the ranks average their gradients

    @cached_property
    def phases(self) -> list[dict[str, float]]:
        """Those of each rank."""
        return split_phases(self.runs)

    @cached_property
    def slowest(self) -> int:
        """The rank that sets the pace."""
        return max(range(len(self.runs)), key=lambda rank: own_work(self.phases[rank]))

    @property
    def times(self) -> dict[str, float]:
        """The phases of the slowest rank."""
        return self.phases[self.slowest]

    @property
    def step(self) -> float:
        """The seconds of a whole step."""
        return sum(self.times.values())

    @property
    def rows(self) -> float:
        """The mean number of items in a step of one rank."""
        return fmean(self.runs[self.slowest].rows)

    @property
    def bs(self) -> int:
        """The batch size of one rank."""
        given = self.dl_state.options.bs
        return max(self.runs[0].rows) if given is None else self.dl_state.shard.local_bs(given)

    @property
    def global_bs(self) -> int:
        """The items behind one gradient."""
        if self.dl_state.shard.split and self.dl_state.options.bs is not None:
            return self.dl_state.options.bs
        return self.bs * len(self.runs) if self.averaged else self.bs

    @property
    def rate(self) -> float:
        """Items a second, of all ranks."""
        return sum(run.rate for run in self.runs)

    @property
    def efficiency(self) -> float | None:
        """Distinct items a second for each rank, against those of one rank alone."""
        useful = self.distinct if self.duplicated and self.distinct else 1.0
        return None if self.alone is None else useful * self.rate / len(self.runs) / self.alone

    @property
    def loading(self) -> Loading:
        """That of the slowest rank."""
        return self.loadings[self.slowest]

    @property
    def duplicated(self) -> bool:
        """Whether several ranks process the same items."""
        return self.distinct is not None and self.distinct < _DISTINCT

    @property
    def straggler(self) -> int | None:
        """The slowest rank, if the others lose much time to it."""
        others = [own_work(own) for rank, own in enumerate(self.phases) if rank != self.slowest]
        usual, own = median(others or [0.0]), own_work(self.times)
        return self.slowest if others and own > _STRAGGLING * usual and own - usual > 0.15 * self.step else None

    @property
    def larger(self) -> list[SizeTrial]:
        """The larger batch sizes that leave an epoch some steps."""
        return [rung for rung in self.rungs[1:] if _FEWEST_STEPS * rung.size <= len(self.dl_state) * self.rungs[0].size]

    def at_size(self, rung: SizeTrial) -> dict[str, float]:
        """What each of a rank's own phases would take for the items of one step, in batches of another size."""
        now, scaled = self.rungs[0], {}
        for phase in OWN_PHASES:
            before, after = now.run.seconds(phase) / now.size, rung.run.seconds(phase) / rung.size
            counted = phase != "data" or loads_in_step(self.dl_state)
            scaled[phase] = self.times[phase] * (after / before if counted and before else 1.0)
        return scaled

    @property
    def bottleneck(self) -> Bottleneck:
        """The largest part of the step. Overhead is the time that larger batches were seen to save."""
        if self.duplicated:
            return "duplicated-data"
        best = min([self.times, *map(self.at_size, self.rungs)], key=own_work)
        data = best["data"] + best["transfer"]
        costs: dict[Bottleneck, float] = {
            "compute": own_work(best) - data,
            "data": data,
            "communication": self.times["sync"],
            "overhead": own_work(self.times) - own_work(best),
        }
        return max(costs, key=costs.__getitem__)
