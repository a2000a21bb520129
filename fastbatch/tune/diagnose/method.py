"""Why training is slow, and what to set."""

# %% ../../../nbs/tuning.ipynb #api
from typing import Any

from fastai.learner import Learner
from fastcore.basics import patch
from torch.nn.parallel import DistributedDataParallel

from fastbatch.data.loader_state import LoaderState
from fastbatch.errors import RankError
from fastbatch.tune.diagnose.advice import Adviser
from fastbatch.tune.diagnose.findings import Findings, own_work, split_phases
from fastbatch.tune.diagnose.loading import profile_loading
from fastbatch.tune.diagnose.remarks import remarks
from fastbatch.tune.diagnose.report import Diagnosis
from fastbatch.tune.session import TuningSession, open_session
from fastbatch.tune.size_search import BatchSizeSearch, SizeTrial
from fastbatch.tune.trial import overlap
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
    with open_session(self, "diagnose", time_limit) as session:
        found = _measure(session)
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
            advice=Adviser(session, found).advice(),
            notes=list(remarks(session, found)),
        )
        return session.peers.gather(report)[
            found.slowest
        ]  # advice draws on the cores and memory of the rank's own node


def _measure(session: TuningSession) -> Findings:
    """The trials, from the one that matters most. The last takes what time is left."""
    peers, sandbox = session.peers, session.sandbox
    dl_state = sandbox.dl_state(0)
    workers = max(peers.each(lambda: _workers_at_work(dl_state)))

    session.show("training steps")
    length = Length(_STEPS + 6 * workers, 0.1 * session.limit, (0.5 if peers.world == 1 else 0.4) * session.limit)
    runs = peers.gather(run_trial(sandbox, length, comm=peers.comm).warm(workers))

    session.show("item transforms")
    with sandbox.entered(solo=True):
        loadings = peers.each(lambda: profile_loading(dl_state, 0.1 * session.limit))
        distinct = _distinct_items(session, dl_state, runs)

    alone = _rate_alone(session, dl_state, workers, runs)
    averaged = peers.ddp is not None or isinstance(sandbox.learn.model, DistributedDataParallel)
    return Findings(
        dl_state, workers, runs, loadings, _larger_batches(session, dl_state, runs), distinct, alone, averaged
    )


def _workers_at_work(dl_state: LoaderState) -> int:
    """A filled cache may leave none with anything to do."""
    return dl_state.workers_for(dl_state.builder()) if dl_state.source.in_workers else dl_state.worker_count()


def _distinct_items(session: TuningSession, dl_state: LoaderState, runs: list[Run]) -> float | None:
    """The share of what the ranks process that is not a repeat of another rank's work."""
    if session.peers.world == 1:
        return None
    digests = [run.digests for run in runs]
    in_step = overlap.distinct_in_step(digests)
    if session.peers.ddp is not None:  # the plan is shared out exactly, but a dataset may ignore its index
        return 1.0 if in_step is None else in_step
    # Ranks that shuffle differently see other items in each step, and yet the same ones in an epoch.
    items = [
        own for own in session.peers.each(lambda: overlap.epoch_items(session.sandbox.loaders[0], dl_state)) if own
    ]
    in_epoch = overlap.distinct_share(items) if len(items) == len(runs) else overlap.distinct_in_trial(digests)
    return min((share for share in (in_step, in_epoch) if share is not None), default=None)


def _rate_alone(session: TuningSession, dl_state: LoaderState, workers: int, runs: list[Run]) -> float | None:
    """The items a second of rank 0 at the same batch per process, while the others rest."""
    peers = session.peers
    if peers.comm is None:
        return None
    seconds = min(0.2 * session.limit, session.left(), peers.comm.timeout.total_seconds() / 2)
    if seconds < 2 * own_work(split_phases(runs)[0]):
        session.notes.append("There was no time to run one rank alone. Raise time_limit.")
        return None
    session.show("one rank alone")
    bs = dl_state.options.bs and dl_state.shard.local_bs(dl_state.options.bs)
    options = None if peers.ddp is None else {"bs": bs, "num_workers": workers}
    length = Length(_STEPS + 6 * workers, seconds / 3, seconds)
    first = peers.each(lambda: None if peers.rank else run_trial(session.sandbox, length, options=options))[0]
    return None if first is None else first.warm(workers).rate


def _larger_batches(session: TuningSession, dl_state: LoaderState, runs: list[Run]) -> list[SizeTrial]:
    """The present batch size, and larger ones for as long as they pay and fit."""
    if dl_state.options.bs is None:
        session.notes.append(
            "The loader makes its own batches, so no other size was tried: overhead counts as compute."
        )
        return []
    phases = split_phases(runs)
    step = max(own_work(own) - own["data"] for own in phases)
    no_time = "There was no time to try a larger batch, so overhead counts as compute. Raise time_limit."
    if session.left() < 12 * step:
        session.notes.append(no_time)
        return []
    size, quick = dl_state.shard.local_bs(dl_state.options.bs), 200 * step < session.limit
    # A loader that makes its batches itself cannot fill one with repeats.
    most = size * (
        _MOST_GROWTH if dl_state.source.in_workers else min(_MOST_GROWTH, *session.peers.gather(len(dl_state)))
    )
    try:
        with session.sandbox.entered(solo=True):
            samples = session.peers.own(lambda: Samples(dl_state, 0.03 * session.limit, session.peers.rank))
        search = BatchSizeSearch(session, samples, seconds=0.015 * session.limit, sync=phases[0]["sync"])
        obstacle = search.attempt(size)
        while obstacle is None and 2 * size <= most and search.gain() > 1.1:
            size = min(size * (4 if quick and search.may_leap(4 * size) else 2), most)
            obstacle = search.attempt(size)
        if len(search.rungs) > 1:
            search.retime(search.rungs)
    except RankError:
        raise
    except Exception as error:  # some models are built for one batch size, and the rest of the report still holds
        session.notes.append(
            f"Another batch size failed, so overhead counts as compute. {type(error).__name__}: {error}"
        )
        return []
    if len(search.rungs) == 1 and obstacle == "time":
        session.notes.append(no_time)
    return search.roomy()
