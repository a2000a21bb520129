"""What `diagnose` has seen that matters, and that no line of code would mend."""

from collections.abc import Iterator

from fastbatch.tune.diagnose.findings import Findings, own_work
from fastbatch.tune.diagnose.report import PHASES
from fastbatch.tune.session import TuningSession
from fastbatch.tune.trial.observers import is_users
from fastbatch.tune.trial.phases import OWN_PHASES


def remarks(session: TuningSession, found: Findings) -> Iterator[str]:
    """The notes of a report."""
    world = session.peers.world
    if world > 1 and not found.averaged:
        yield f"There is no DDPCallback, so gradients are never averaged: the {world} ranks train separate models."
    if found.duplicated and session.peers.ddp is not None:
        yield (
            "The ranks are given different indices, and still load the same items. The dataset ignores its index, or "
            "draws from a generator of its own with one seed on all ranks; use the global generators."
        )
    if (rank := found.straggler) is not None:
        fastest = min(found.phases, key=own_work)
        phase = max(OWN_PHASES, key=lambda phase: found.times[phase] - fastest[phase])
        lag = own_work(found.times) - own_work(fastest)
        yield f'Rank {rank} takes {1e3 * lag:.3g} ms longer for a step than the fastest, mostly in "{PHASES[phase]}".'
    if found.efficiency is not None and found.efficiency * world < 1 and not found.duplicated:
        yield f"One process alone is faster than these {world} together."
    if found.bottleneck == "data" and found.times["transfer"] > found.times["data"]:
        yield "The batch transforms are the slow part. They run in the main process, where workers cannot help."
    if found.bottleneck == "overhead" and len(found.larger) < len(found.rungs) - 1:
        yield f"An epoch has only {len(found.dl_state)} steps, so the batch cannot grow as far as would be fastest."
    if session.sandbox.cold_cache and found.bottleneck == "data":
        yield "The cache is not yet filled, so these are the figures of a first epoch. Diagnose again after one."
    own = [type(cb).__name__ for cb in session.sandbox.observers if is_users(cb)]
    if own:
        yield f"Taken to log or save, and left out of the trial: {', '.join(own)}."
    if len(found.runs[0].laps) < max(5, 2 * found.workers):
        yield f"Only {len(found.runs[0].laps)} steps were measured, so the figures are rough. Raise time_limit."
    yield from session.notes
