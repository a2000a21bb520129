"""The `Learner.diagnose` method, and the trials that it runs."""

# %% ../../../nbs/tuning.ipynb #api
import sys
from typing import Any

from fastai.learner import Learner
from fastcore.basics import patch
from fastcore.imports import IN_NOTEBOOK
from torch.nn.parallel import DistributedDataParallel

from fastbatch.callback.fast_step import FastStepCallback
from fastbatch.data.loader_state import LoaderState
from fastbatch.errors import RankError
from fastbatch.output import say
from fastbatch.tune.diagnose.advice import Adviser
from fastbatch.tune.diagnose.loading import profile_loading
from fastbatch.tune.diagnose.measurements import Measurements, local_seconds, phases_by_rank
from fastbatch.tune.diagnose.notes import notes
from fastbatch.tune.diagnose.report import RAISE_TIME_LIMIT, Diagnosis
from fastbatch.tune.session import Limit, TuningSession, open_session
from fastbatch.tune.size_search import BatchSizeSearch, SizeTrial
from fastbatch.tune.trial import overlap
from fastbatch.tune.trial.result import TrialResult
from fastbatch.tune.trial.runner import TrialLength, run_trial
from fastbatch.utils import checks
from fastbatch.utils.log import logger
from fastbatch.utils.patches import patched

_MIN_STEPS = 60  # of a trial, unless its time runs out first
_MIN_HOST_SHARE = 0.1  # of a step in the optimizer and callbacks, below which `FastStepCallback` is not tried
_MAX_GROWTH = 64  # the largest batch size that is tried, as a multiple of the present one
_NO_TIME_TO_GROW = f"There was no time to try a larger batch, so overhead counts as compute. {RAISE_TIME_LIMIT}"


@patch  # type: ignore[untyped-decorator]
def diagnose(
    self: Learner,
    *,
    time_limit: float = 30,  # The most seconds to take; a step that has begun is finished
    **unknown: Any,
) -> Diagnosis:
    """Time real training steps, and report the bottleneck and what to change. The learner is left as it was.

    In a script, the report is also printed.
    """
    checks.known_options("diagnose", unknown, ["time_limit"])
    with open_session(self, "diagnose", time_limit) as session:
        measured = _measure(session)
        report = Diagnosis(
            bottleneck=measured.bottleneck,
            items_per_second=measured.items_per_second,
            steps=len(measured.result.steps),
            phases=measured.phases,
            transforms=measured.loading.stages,
            bs=measured.bs,
            global_bs=measured.global_bs,
            num_workers=measured.workers,
            distinct_items=measured.distinct_share,
            scaling_efficiency=measured.efficiency,
            straggler=measured.straggler,
            advice=Adviser(session, measured).advice(),
            notes=list(notes(session, measured)),
        )
        report = session.gather(report)[measured.slowest_rank]  # advice depends on the cores and memory of a node
    if not (IN_NOTEBOOK or hasattr(sys, "ps1")):  # a notebook or a prompt shows the result by itself
        say(str(report))
    return report


def _measure(session: TuningSession) -> Measurements:
    """Run the trials, the most important first. The last takes whatever time is left."""
    sandbox, limit, dl_state = session.sandbox, session.time_limit, session.sandbox.dl_state(0)
    workers = max(session.run_and_gather(lambda: _workers_in_use(dl_state)))

    session.show_progress("training steps")
    length = TrialLength(_MIN_STEPS + 6 * workers, 0.1 * limit, (0.5 if session.comm.world == 1 else 0.4) * limit)
    results = session.gather(run_trial(sandbox, length, comm=session.comm).after_warmup(workers))

    session.show_progress("item transforms")
    with sandbox.entered(solo=True):
        profiles = session.run_and_gather(lambda: profile_loading(dl_state, 0.1 * limit))
        distinct = _distinct_share(session, dl_state, results) if session.comm.world > 1 else None

    phases = phases_by_rank(results)
    rate_alone = _rate_alone(session, dl_state, workers, local_seconds(phases[0])) if session.comm.world > 1 else None
    fast_step = _try_fast_step(session, phases, workers)
    local_bn = _try_local_batch_norm(session, phases, workers)
    size_trials = _try_larger_batches(session, dl_state, phases)
    averages = session.ddp is not None or isinstance(sandbox.learn.model, DistributedDataParallel)
    return Measurements(
        dl_state, workers, results, profiles, size_trials, distinct, rate_alone, averages, fast_step, local_bn
    )


def _workers_in_use(dl_state: LoaderState) -> int:
    """Return the number of workers that a pass starts, which is 0 if a filled cache leaves them nothing to do."""
    return dl_state.workers_for(dl_state.builder()) if dl_state.source.in_workers else dl_state.worker_count()


def _distinct_share(session: TuningSession, dl_state: LoaderState, results: list[TrialResult]) -> float | None:
    """Return the share of the ranks' items that no other rank processes too, or None if that cannot be told."""
    digests = [result.digests for result in results]
    in_step = overlap.distinct_in_step(digests)
    if session.ddp is not None:  # the plan is sharded exactly, but a dataset may ignore its index
        return 1.0 if in_step is None else in_step
    # Ranks that shuffle differently see other items in each step, and yet the same ones in an epoch.
    items = session.run_and_gather(lambda: overlap.epoch_items(session.sandbox.loaders[0], dl_state))
    in_epoch = overlap.distinct_share(items) if all(items) else overlap.distinct_in_trial(digests)
    return min((share for share in (in_step, in_epoch) if share is not None), default=None)


def _rate_alone(session: TuningSession, dl_state: LoaderState, workers: int, step_seconds: float) -> float | None:
    """Return the items a second of rank 0 at the same batch size per process, while the other ranks wait."""
    seconds = min(0.2 * session.time_limit, session.time_left(), session.comm.timeout.total_seconds() / 2)
    if seconds < 2 * step_seconds:
        session.notes.append(f"There was no time to run one rank alone. {RAISE_TIME_LIMIT}")
        return None
    session.show_progress("one rank alone")
    bs = dl_state.options.bs and dl_state.shard.local_bs(dl_state.options.bs)
    options = None if session.ddp is None else {"bs": bs, "num_workers": workers}
    length, waits = TrialLength(_MIN_STEPS + 6 * workers, seconds / 3, seconds), session.comm.rank > 0
    result = session.run_and_gather(lambda: None if waits else run_trial(session.sandbox, length, options=options))[0]
    return None if result is None else result.after_warmup(workers).items_per_second


def _try_fast_step(session: TuningSession, phases: list[dict[str, float]], workers: int) -> list[TrialResult] | None:
    """Time steps with `FastStepCallback` on each rank, if much of a step goes into the work that it shortens."""
    step = max(sum(seconds.values()) for seconds in phases)
    share = max(seconds["optimizer"] + seconds["callbacks"] for seconds in phases) / step
    has_it = any(session.gather(any(isinstance(cb, FastStepCallback) for cb in session.sandbox.learn.cbs)))
    if has_it or share < _MIN_HOST_SHARE:
        return None
    return _try_change(session, "FastStepCallback", phases, workers, FastStepCallback())


def _try_local_batch_norm(
    session: TuningSession, phases: list[dict[str, float]], workers: int
) -> list[TrialResult] | None:
    """Time steps with `sync_bn=False` on each rank, if `DDPCallback` synchronises BatchNorm."""
    if session.ddp is None or not all(session.run_and_gather(session.ddp.wants_sync_bn)):
        return None
    with patched(session.ddp, sync_bn=False):
        return _try_change(session, "sync_bn=False", phases, workers)


def _try_change(
    session: TuningSession, name: str, phases: list[dict[str, float]], workers: int, *cbs: Any
) -> list[TrialResult] | None:
    """Time steps on each rank again, with `cbs` added. If there is no time for it, note that."""
    step = max(sum(seconds.values()) for seconds in phases)
    seconds = min(max(0.1 * session.time_limit, 6 * step), session.time_left() / 2)
    if seconds < 6 * step:
        session.notes.append(f"There was no time to try {name}. {RAISE_TIME_LIMIT}")
        return None
    session.show_progress(name)
    length = TrialLength(_MIN_STEPS + 6 * workers, seconds / 3, seconds)
    result = run_trial(session.sandbox, length, comm=session.comm, cbs=cbs)
    return session.gather(result.after_warmup(workers))


def _try_larger_batches(
    session: TuningSession, dl_state: LoaderState, phases: list[dict[str, float]]
) -> list[SizeTrial]:
    """Time the present batch size, and larger ones for as long as they are faster and fit."""
    notes, limit = session.notes, session.time_limit
    if dl_state.options.bs is None:
        notes.append("The loader makes its own batches, so no other size was tried: overhead counts as compute.")
        return []
    step = max(local_seconds(seconds) - seconds["data"] for seconds in phases)
    if session.time_left() < 12 * step:
        notes.append(_NO_TIME_TO_GROW)
        return []
    size, steps_are_short = dl_state.shard.local_bs(dl_state.options.bs), 200 * step < limit
    # A loader that makes its batches itself cannot fill one by repeating items.
    largest = size * (_MAX_GROWTH if dl_state.source.in_workers else min(_MAX_GROWTH, *session.gather(len(dl_state))))
    try:
        search = BatchSizeSearch(
            session, dl_state, scan_seconds=0.03 * limit, trial_seconds=0.015 * limit, sync_seconds=phases[0]["sync"]
        )
        stopped_by = search.try_size(size)
        while stopped_by is None and 2 * size <= largest and search.last_gain() > 1.1:
            size = min(size * (4 if steps_are_short and search.can_skip_to(4 * size) else 2), largest)
            stopped_by = search.try_size(size)
        search.time_again(search.trials)
    except RankError:
        raise
    except Exception as error:  # some models are built for one batch size, and the rest of the report still holds
        logger.debug("diagnose gives up larger batches: bs=%d failed.", size, exc_info=True)
        notes.append(f"Another batch size failed, so overhead counts as compute. {type(error).__name__}: {error}")
        return []
    if stopped_by is Limit.TIME:
        untried = f"There was no time to try batches of {size} and more. {RAISE_TIME_LIMIT}"
        notes.append(_NO_TIME_TO_GROW if len(search.trials) == 1 else untried)
    return search.candidates()
