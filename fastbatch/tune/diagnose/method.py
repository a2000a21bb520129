"""Why training is slow, and what to set."""

# %% ../../../nbs/tuning.ipynb #api
from typing import Any

from fastai.learner import Learner
from fastcore.basics import patch
from torch.nn.parallel import DistributedDataParallel

from fastbatch.data.loader_state import Feed
from fastbatch.distributed.communicator import RankError
from fastbatch.tune.diagnose import overlap
from fastbatch.tune.diagnose.advice import Adviser
from fastbatch.tune.diagnose.findings import Findings, own_work, split_phases
from fastbatch.tune.diagnose.loading import profile_loading
from fastbatch.tune.diagnose.remarks import remarks
from fastbatch.tune.diagnose.report import Diagnosis
from fastbatch.tune.session import Lab, open_lab
from fastbatch.tune.size_search import Ladder, Rung
from fastbatch.tune.trial.result import Run
from fastbatch.tune.trial.runner import Length, run_trial
from fastbatch.tune.trial.samples import Samples
from fastbatch.utils import checks

_STEPS = 60  # after which a trial may end early
_MOST_GROWTH = 64  # of the batch size


@patch  # type: ignore[untyped-decorator]
def diagnose(
    self: Learner,
    *,
    time_limit: float = 30,  # The most seconds to take; a step that has begun is finished
    **unknown: Any,
) -> Diagnosis:
    """Time real training steps, and report the bottleneck and what to change. The learner is left as it was."""
    checks.known_options("diagnose", unknown, ["time_limit"])
    with open_lab(self, "diagnose", time_limit) as lab:
        found = _measure(lab)
        report = Diagnosis(
            bottleneck=found.bottleneck,
            items_per_second=found.rate,
            steps=len(found.runs[0].laps),
            phases=found.phases,
            transforms=found.loading.stages,
            bs=found.bs,
            global_bs=found.global_bs,
            num_workers=found.workers,
            distinct_items=found.distinct,
            scaling_efficiency=found.efficiency,
            straggler=found.straggler,
            advice=Adviser(lab, found).advice(),
            notes=list(remarks(lab, found)),
        )
        return lab.peers.gather(report)[found.slowest]  # advice draws on the cores and memory of the rank's own node


def _measure(lab: Lab) -> Findings:
    """The trials, from the one that matters most. The last takes what time is left."""
    peers, sandbox = lab.peers, lab.sandbox
    feed = sandbox.feed(0)
    workers = max(peers.each(lambda: _workers_at_work(feed)))

    lab.show("training steps")
    length = Length(_STEPS + 6 * workers, 0.1 * lab.limit, (0.5 if peers.world == 1 else 0.4) * lab.limit)
    runs = peers.gather(run_trial(sandbox, length, team=peers.team).warm(workers))

    lab.show("item transforms")
    with sandbox.entered(solo=True):
        loadings = peers.each(lambda: profile_loading(feed, 0.1 * lab.limit))
        distinct = _distinct_items(lab, feed, runs)

    alone = _rate_alone(lab, feed, workers, runs)
    averaged = peers.ddp is not None or isinstance(sandbox.learn.model, DistributedDataParallel)
    return Findings(feed, workers, runs, loadings, _larger_batches(lab, feed, runs), distinct, alone, averaged)


def _workers_at_work(feed: Feed) -> int:
    """A filled cache may leave none with anything to do."""
    return feed.workers_for(feed.builder()) if feed.source.in_workers else feed.worker_count()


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
    first = peers.each(lambda: None if peers.rank else run_trial(lab.sandbox, length, options=options))[0]
    return None if first is None else first.warm(workers).rate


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
    size, quick = feed.shard.local_bs(feed.options.bs), 200 * step < lab.limit
    # A loader that makes its batches itself cannot fill one with repeats.
    most = size * (_MOST_GROWTH if feed.source.in_workers else min(_MOST_GROWTH, *lab.peers.gather(len(feed))))
    try:
        with lab.sandbox.entered(solo=True):
            samples = lab.peers.own(lambda: Samples(feed, 0.03 * lab.limit, lab.peers.rank))
        ladder = Ladder(lab, samples, seconds=0.015 * lab.limit, sync=phases[0]["sync"])
        obstacle = ladder.attempt(size)
        while obstacle is None and 2 * size <= most and ladder.gain() > 1.1:
            size = min(size * (4 if quick and ladder.may_leap(4 * size) else 2), most)
            obstacle = ladder.attempt(size)
        if len(ladder.rungs) > 1:
            ladder.retime(ladder.rungs)
    except RankError:
        raise
    except Exception as error:  # some models are built for one batch size, and the rest of the report still holds
        lab.notes.append(f"Another batch size failed, so overhead counts as compute. {type(error).__name__}: {error}")
        return []
    if len(ladder.rungs) == 1 and obstacle == "time":
        lab.notes.append(no_time)
    return ladder.roomy()
