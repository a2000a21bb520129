"""Why training is slow, and what to set."""

# %% ../../nbs/tuning.ipynb #api
from collections.abc import Iterator
from typing import Any

from fastai.learner import Learner
from fastcore.basics import patch
from torch.nn.parallel import DistributedDataParallel

from fastbatch import checks
from fastbatch.data.passes import Feed
from fastbatch.distributed.team import RankError
from fastbatch.tune import overlap
from fastbatch.tune.advice import Adviser
from fastbatch.tune.findings import Findings, own_work, split_phases
from fastbatch.tune.lab import Lab, open_lab
from fastbatch.tune.ladder import Ladder, Rung
from fastbatch.tune.loading import profile_loading
from fastbatch.tune.report import PHASES, Diagnosis
from fastbatch.tune.samples import Samples
from fastbatch.tune.trial import OWN_PHASES, Length, Run, run_trial

_STEPS = 60  # after which a trial may end early
_MOST_GROWTH = 64  # of the batch size
_FEWEST_STEPS = 4  # that an epoch keeps at a larger batch size


@patch  # type: ignore[untyped-decorator]
def diagnose(
    self: Learner,
    *,
    time_limit: float = 30,  # The most seconds to take; a step that has begun is finished
    **unknown: Any,  # Refused, with the nearest spelling
) -> Diagnosis:
    """Time real training steps, and report the bottleneck and what to change. The learner is left as it was."""
    checks.known_options("diagnose", unknown, ["time_limit"])
    with open_lab(self, "diagnose", time_limit) as lab:
        peers, sandbox = lab.peers, lab.sandbox
        feed = sandbox.feed(0)
        workers = max(peers.each(feed.worker_count))

        lab.show("training steps")
        length = Length(_STEPS + 6 * workers, 0.1 * lab.limit, 0.4 * lab.limit)
        runs = peers.gather(run_trial(sandbox, length, team=peers.team).warm(workers))
        bs = feed.shard.local_bs(feed.options.bs) if feed.options.bs else max(runs[0].rows)

        lab.show("item transforms")
        with sandbox.entered(solo=True):
            loadings = peers.each(lambda: profile_loading(feed, 0.05 * lab.limit))
            distinct = _distinct_items(lab, feed, runs)
        alone = _rate_alone(lab, feed, workers, runs)
        found = Findings(feed, workers, runs, loadings, _larger_batches(lab, feed, runs), distinct)

        rate = sum(run.rate for run in runs)
        useful = rate * (distinct if found.duplicated and distinct else 1.0)
        efficiency = None if alone is None else useful / alone / peers.world
        averaged = peers.ddp is not None or isinstance(self.model, DistributedDataParallel)
        report = Diagnosis(
            bottleneck=found.bottleneck,
            items_per_second=rate,
            steps=len(runs[0].laps),
            phases=found.phases,
            transforms=found.loading.stages,
            bs=bs,
            global_bs=feed.options.bs if feed.shard.split and feed.options.bs else bs * peers.world if averaged else bs,
            num_workers=workers,
            distinct_items=distinct,
            scaling_efficiency=efficiency,
            straggler=found.straggler,
            advice=Adviser(lab, found).advice(),
            notes=[*_remarks(lab, found, averaged, efficiency), *lab.notes],
        )
        return peers.gather(report)[found.slowest]  # advice draws on the cores and memory of the rank's own node


def _distinct_items(lab: Lab, feed: Feed, runs: list[Run]) -> float | None:
    """The share of what the ranks process that is not a repeat of another rank's work."""
    if lab.peers.world == 1:
        return None
    digests = [run.digests for run in runs]
    in_step = overlap.distinct_in_step(digests)
    if lab.peers.ddp is not None:  # the plan is shared out exactly, but a dataset may ignore its index
        return 1.0 if in_step is None else in_step
    # Ranks that shuffle differently see other items in each step, and yet the same ones in an epoch.
    items = [own for own in lab.peers.each(lambda: overlap.epoch_items(lab.sandbox.loaders[0], feed)) if own]
    in_epoch = overlap.distinct_share(items) if len(items) == len(runs) else overlap.distinct_in_trial(digests)
    return min((share for share in (in_step, in_epoch) if share is not None), default=None)


def _rate_alone(lab: Lab, feed: Feed, workers: int, runs: list[Run]) -> float | None:
    """The items a second of rank 0 at the same batch per process, while the others rest."""
    peers = lab.peers
    if peers.team is None:
        return None
    seconds = min(0.2 * lab.limit, lab.left(), peers.team.timeout.total_seconds() / 2)
    if seconds < 2 * own_work(split_phases(runs)[0]):
        lab.notes.append("There was no time to run one rank alone. Raise time_limit.")
        return None
    lab.show("one rank alone")
    bs = feed.options.bs and feed.shard.local_bs(feed.options.bs)
    options = None if peers.ddp is None else {"bs": bs, "num_workers": workers}
    length = Length(_STEPS + 6 * workers, seconds / 3, seconds)
    return peers.each(
        lambda: None if peers.rank else run_trial(lab.sandbox, length, options=options).warm(workers).rate
    )[0]


def _larger_batches(lab: Lab, feed: Feed, runs: list[Run]) -> list[Rung]:
    """The present batch size, and larger ones for as long as they pay and fit."""
    if feed.options.bs is None:
        lab.notes.append("The loader makes its own batches, so no other size was tried: overhead counts as compute.")
        return []
    phases = split_phases(runs)
    step = max(own_work(own) - own["data"] for own in phases)
    no_time = "There was no time to try a larger batch, so overhead counts as compute. Raise time_limit."
    if lab.left() < 12 * step:
        lab.notes.append(no_time)
        return []
    size, growth = feed.shard.local_bs(feed.options.bs), 4 if 200 * step < lab.limit else 2
    most = min(_MOST_GROWTH * size, min(lab.peers.gather(len(feed))) * size // _FEWEST_STEPS)
    try:
        with lab.sandbox.entered(solo=True):
            samples = lab.peers.own(lambda: Samples(feed, 0.03 * lab.limit, lab.peers.rank))
        ladder = Ladder(lab, samples, seconds=0.015 * lab.limit, sync=phases[0]["sync"])
        obstacle = ladder.attempt(size)
        while obstacle is None and 2 * size <= most and _still_gaining(ladder):
            size = min(growth * size, most)
            obstacle = ladder.attempt(size)
        if len(ladder.rungs) > 1:
            ladder.retime(ladder.rungs)
    except RankError:
        raise
    except Exception as error:  # some models are built for one batch size, and the rest of the report still holds
        lab.notes.append(f"Another batch size failed, so overhead counts as compute. {type(error).__name__}: {error}")
        return []
    if len(ladder.rungs) == 1 and obstacle != "memory":
        lab.notes.append(no_time if obstacle else "An epoch has too few steps to try a larger batch.")
    return ladder.rungs and ladder.roomy()


def _still_gaining(ladder: Ladder) -> bool:
    return len(ladder.rungs) < 2 or ladder.rate(ladder.rungs[-1]) > 1.1 * ladder.rate(ladder.rungs[-2])


def _remarks(lab: Lab, found: Findings, averaged: bool, efficiency: float | None) -> Iterator[str]:
    """What matters, and has no line of code to mend it."""
    world = lab.peers.world
    if world > 1 and not averaged:
        yield f"There is no DDPCallback, so gradients are never averaged: the {world} ranks train separate models."
    if found.duplicated and lab.peers.ddp is not None:
        yield (
            "The ranks are given different indices, and still load the same items. The dataset ignores its index, or "
            "draws from a generator of its own with one seed on all ranks; use the global generators."
        )
    if (rank := found.straggler) is not None:
        fastest = min(found.phases, key=own_work)
        phase = max(OWN_PHASES, key=lambda phase: found.times[phase] - fastest[phase])
        lag = own_work(found.times) - own_work(fastest)
        yield f'Rank {rank} takes {1e3 * lag:.3g} ms longer for a step than the fastest, mostly in "{PHASES[phase]}".'
    if efficiency is not None and efficiency * world < 1 and not found.duplicated:
        yield f"One process alone is faster than these {world} together."
    if found.bottleneck == "data" and found.times["transfer"] > found.times["data"]:
        yield "The batch transforms are the slow part. They run in the main process, where workers cannot help."
    if len(found.runs[0].laps) < max(5, 2 * found.workers):
        yield f"Only {len(found.runs[0].laps)} steps were measured, so the figures are rough. Raise time_limit."
