"""The `Learner.diagnose` method, and the trials that it runs."""

# %% ../../../nbs/tuning.ipynb #api
import sys
from dataclasses import replace
from typing import Any

from fastai.learner import Learner
from fastcore.basics import patch
from fastcore.imports import IN_NOTEBOOK
from torch.nn.parallel import DistributedDataParallel

from fastbatch.callback.fast_step import FastStepCallback
from fastbatch.data.loader_state import LoaderState
from fastbatch.errors import RankError
from fastbatch.output import say
from fastbatch.plan import Shard
from fastbatch.tune.diagnose.advice import Adviser, notes
from fastbatch.tune.diagnose.loading import profile_loading
from fastbatch.tune.diagnose.measurements import Measurements, local_seconds, phases_by_rank
from fastbatch.tune.diagnose.overlap import distinct_share
from fastbatch.tune.diagnose.report import RAISE_TIME_LIMIT, Diagnosis
from fastbatch.tune.session import Limit, TuningSession, doublings, open_session
from fastbatch.tune.size_search import BatchSizeSearch, SizeTrial
from fastbatch.tune.trial import TrialLength, TrialResult, run_trial
from fastbatch.utils import checks
from fastbatch.utils.log import logger
from fastbatch.utils.patches import patched

_MIN_STEPS = 60  # of a trial, unless its time runs out first
_MIN_HOST_SHARE = 0.1  # of a step in the optimizer and callbacks, below which `FastStepCallback` is not tried
_MAX_GROWTH = 64  # the largest batch size that is tried, as a multiple of the present one
_LEVELLED_OFF = 1.1  # after a smaller gain in speed, the batch size is not doubled again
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
    sandbox, limit, dl_state = session.sandbox, session.time_limit, session.sandbox.train_state
    workers = max(session.run_and_gather(lambda: _workers_in_use(dl_state)))

    session.show_progress("training steps")
    length = TrialLength(_MIN_STEPS + 6 * workers, 0.1 * limit, (0.5 if session.comm.world == 1 else 0.4) * limit)
    results = session.gather(run_trial(sandbox, length, comm=session.comm).after_warmup(workers))

    session.show_progress("item transforms")
    with sandbox.entered(solo=True):
        profiles = session.run_and_gather(lambda: profile_loading(dl_state, 0.1 * limit))
        distinct = distinct_share(session)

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


def _rate_alone(session: TuningSession, dl_state: LoaderState, workers: int, step_seconds: float) -> float | None:
    """Return the items a second of rank 0 at the same batch size per process, while the other ranks wait."""
    seconds = min(0.2 * session.time_limit, session.time_left(), session.comm.timeout.total_seconds() / 2)
    if seconds < 2 * step_seconds:
        session.notes.append(f"There was no time to run one rank alone. {RAISE_TIME_LIMIT}")
        return None
    session.show_progress("one rank alone")
    bs, alone = dl_state.options.bs and dl_state.shard.local_bs(dl_state.options.bs), None
    if session.ddp is not None:
        alone = replace(dl_state, options=replace(dl_state.options, bs=bs, num_workers=workers), shard=Shard())
    length, waits = TrialLength(_MIN_STEPS + 6 * workers, seconds / 3, seconds), session.comm.rank > 0
    result = session.run_and_gather(lambda: None if waits else run_trial(session.sandbox, length, alone))[0]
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
    size = present = dl_state.shard.local_bs(dl_state.options.bs)
    # A loader that makes its batches itself cannot fill one by repeating items.
    largest = size * (_MAX_GROWTH if dl_state.source.in_workers else min(_MAX_GROWTH, *session.gather(len(dl_state))))
    try:
        search = BatchSizeSearch(
            session, dl_state, scan_seconds=0.03 * limit, trial_seconds=0.02 * limit, sync_seconds=phases[0]["sync"]
        )
        for size in doublings(present, largest):
            if (stopped_by := search.try_size(size)) is not None or search.last_gain() < _LEVELLED_OFF:
                break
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
