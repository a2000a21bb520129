"""The notes of a report: findings that matter, and that no single line of code would fix."""

from collections.abc import Iterator

from fastbatch.tune.diagnose.measurements import Measurements, local_seconds
from fastbatch.tune.diagnose.report import PHASES, RAISE_TIME_LIMIT
from fastbatch.tune.session import TuningSession
from fastbatch.tune.trial.observers import is_user_callback
from fastbatch.tune.trial.phases import LOCAL_PHASES


def notes(session: TuningSession, measured: Measurements) -> Iterator[str]:
    """Yield the notes that apply, the most important first."""
    world, seconds, steps = session.comm.world, measured.seconds, len(measured.result.steps)
    if world > 1 and not measured.averages_gradients:
        yield f"There is no DDPCallback, so gradients are never averaged: the {world} ranks train separate models."
    if measured.duplicated and session.ddp is not None:
        yield (
            "The ranks are given different indices, and still load the same items. The dataset ignores its index, or "
            "draws from a generator of its own with one seed on all ranks; use the global generators."
        )
    if (rank := measured.straggler) is not None:
        fastest = min(measured.phases, key=local_seconds)
        phase = max(LOCAL_PHASES, key=lambda phase: seconds[phase] - fastest[phase])
        lag = local_seconds(seconds) - local_seconds(fastest)
        yield f'Rank {rank} takes {1e3 * lag:.3g} ms longer for a step than the fastest, mostly in "{PHASES[phase]}".'
    if measured.efficiency is not None and measured.efficiency * world < 1 and not measured.duplicated:
        yield f"One process alone is faster than these {world} together."
    if measured.bottleneck == "data" and seconds["transfer"] > seconds["data"]:
        yield "The batch transforms are the slow part. They run in the main process, where workers cannot help."
    if measured.bottleneck == "overhead" and len(measured.larger_sizes) < len(measured.size_trials) - 1:
        yield f"An epoch has only {len(measured.dl_state)} steps, so the batch cannot grow as far as would be fastest."
    if session.sandbox.cold_cache and measured.bottleneck == "data":
        yield "The cache is not yet filled, so these are the figures of a first epoch. Diagnose again after one."
    if left_out := [type(cb).__name__ for cb in session.sandbox.observers if is_user_callback(cb)]:
        yield f"These callbacks seem to log or save, and were left out of the trial: {', '.join(left_out)}."
    if steps < max(5, 2 * measured.workers):
        yield f"Only {steps} steps were measured, so the figures are rough. {RAISE_TIME_LIMIT}"
    yield from session.notes
