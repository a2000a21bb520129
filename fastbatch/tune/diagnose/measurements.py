"""The measurements of `diagnose` from all ranks, and the bottleneck that they show."""

from dataclasses import dataclass
from statistics import fmean, median

from fastbatch.data.loader_state import LoaderState
from fastbatch.tune.diagnose.loading import LoadingProfile
from fastbatch.tune.diagnose.report import PHASES, Bottleneck
from fastbatch.tune.sample_batches import loads_in_step
from fastbatch.tune.size_search import MIN_EPOCH_STEPS, SizeTrial
from fastbatch.tune.trial import TrialResult

#: The phases in which a rank works by itself.
LOCAL_PHASES = ("data", "transfer", "forward", "backward", "optimizer", "callbacks", "gather")
#: The phases in which it may wait for other ranks: `Communicator.sync`, and the averaging of gradients.
SHARED_PHASES = ("messages", "averaging")
_MIN_DISTINCT = 0.85  # below this share the ranks repeat each other; two that draw at random from one set come to 0.68
_STRAGGLER_FACTOR = 1.25  # a straggler takes this many times as long as the other ranks


def phases_by_rank(results: list[TrialResult]) -> list[dict[str, float]]:
    """Return each rank's seconds in a step, under the keys of `PHASES`.

    In a collective, the rank that arrives last waits for nobody. So the least time that any rank spent there is the
    cost of communicating, and the rest is spent waiting for other ranks.
    """
    steps = list(zip(*(result.steps for result in results), strict=False))
    sync = sum(fmean(min(rank.get(phase, 0.0) for rank in step) for step in steps) for phase in SHARED_PHASES)
    by_rank = []
    for result in results:
        seconds = {phase: result.seconds(phase) for phase in LOCAL_PHASES}
        seconds |= {"sync": sync, "peers": max(0.0, sum(map(result.seconds, SHARED_PHASES)) - sync)}
        by_rank.append({phase: seconds[phase] for phase in PHASES})
    return by_rank


def local_seconds(phases: dict[str, float]) -> float:
    """Return the seconds in a step that do not depend on other ranks."""
    return sum(phases[phase] for phase in LOCAL_PHASES)


@dataclass
class Measurements:
    """The results of all trials on all ranks. Figures for a single rank are those of the slowest."""

    dl_state: LoaderState
    workers: int
    results: list[TrialResult]  # of the ordinary training steps, by rank
    loading_profiles: list[LoadingProfile]  # by rank
    size_trials: list[SizeTrial]  # the present batch size, then larger ones that fit with headroom
    distinct_share: float | None  # the share of the ranks' items that differ
    rate_alone: float | None  # the items a second of one rank on its own
    averages_gradients: bool
    with_fast_step: list[TrialResult] | None = None  # by rank, if `FastStepCallback` was tried
    without_sync_bn: list[TrialResult] | None = None  # by rank, if `sync_bn=False` was tried

    def __post_init__(self) -> None:
        self.phases = phases_by_rank(self.results)
        self.slowest_rank = max(range(len(self.results)), key=lambda rank: local_seconds(self.phases[rank]))
        self.result, self.loading = self.results[self.slowest_rank], self.loading_profiles[self.slowest_rank]
        self.seconds = self.phases[self.slowest_rank]  # in a step, by phase
        self.step_seconds = sum(self.seconds.values())
        self.items_per_second = sum(result.items_per_second for result in self.results)  # of all ranks together
        self.duplicated = self.distinct_share is not None and self.distinct_share < _MIN_DISTINCT

    @property
    def bs(self) -> int:
        """The batch size of one rank."""
        given = self.dl_state.options.bs
        return max(self.results[0].items) if given is None else self.dl_state.shard.local_bs(given)

    @property
    def global_bs(self) -> int:
        """The number of items from which one gradient is computed."""
        if self.dl_state.shard.split and self.dl_state.options.bs is not None:
            return self.dl_state.options.bs
        return self.bs * len(self.results) if self.averages_gradients else self.bs

    @property
    def efficiency(self) -> float | None:
        """The distinct items a second for each rank, as a share of the speed of one rank alone."""
        useful = self.distinct_share if self.duplicated and self.distinct_share else 1.0
        return None if self.rate_alone is None else useful * self.items_per_second / len(self.results) / self.rate_alone

    @property
    def straggler(self) -> int | None:
        """The slowest rank, if the others lose much time waiting for it."""
        others = [local_seconds(phases) for rank, phases in enumerate(self.phases) if rank != self.slowest_rank]
        usual, slowest = median(others or [0.0]), local_seconds(self.seconds)
        lags = slowest > _STRAGGLER_FACTOR * usual and slowest - usual > 0.15 * self.step_seconds
        return self.slowest_rank if others and lags else None

    @property
    def larger_sizes(self) -> list[SizeTrial]:
        """The trials of the larger batch sizes that leave an epoch enough steps."""
        trials = self.size_trials
        return [trial for trial in trials[1:] if MIN_EPOCH_STEPS * trial.size <= len(self.dl_state) * trials[0].size]

    def seconds_at_size(self, trial: SizeTrial) -> dict[str, float]:
        """Estimate the seconds of each local phase for the items of one step, were they in batches of `trial.size`."""
        present, scaled = self.size_trials[0], {}
        for phase in LOCAL_PHASES:
            before, after = present.timing.seconds(phase) / present.size, trial.timing.seconds(phase) / trial.size
            was_timed = phase != "data" or loads_in_step(self.dl_state)
            scaled[phase] = self.seconds[phase] * (after / before if was_timed and before else 1.0)
        return scaled

    @property
    def bottleneck(self) -> Bottleneck:
        """The largest part of the step. Overhead is the time that larger batches were seen to save."""
        if self.duplicated:
            return "duplicated-data"
        best = min([self.seconds, *map(self.seconds_at_size, self.size_trials)], key=local_seconds)
        data = best["data"] + best["transfer"]
        costs: dict[Bottleneck, float] = {
            "compute": local_seconds(best) - data,
            "data": data,
            "communication": self.seconds["sync"],
            "overhead": local_seconds(self.seconds) - local_seconds(best),
        }
        return max(costs, key=costs.__getitem__)
