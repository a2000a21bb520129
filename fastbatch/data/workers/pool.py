"""Keeping a loader's workers between passes, for as long as that is safe and they are not too many."""

import os
import weakref
from collections.abc import Generator, Hashable, Iterator

from fastbatch.data.build import BatchResult, Builder
from fastbatch.data.steps import StepInfo
from fastbatch.data.workers.group import WorkerGroup
from fastbatch.data.workers.process import WorkerSettings

MAX_IDLE_WORKERS = 8  # of all loaders together
_ALWAYS_KEPT = 2  # the pools that were used last: those of a fit's training and validation

#: The number of idle workers in each pool that has any, with the pool that was used longest ago first.
_idle_counts: "weakref.WeakKeyDictionary[WorkerPool, int]" = weakref.WeakKeyDictionary()


class WorkerPool:
    """Runs the passes of one loader in workers, and keeps those for the next pass. A copy or a pickle has none."""

    def __init__(self) -> None:
        self._idle: WorkerGroup | None = None
        self.changes_itself = False  # loading items has changed a worker's copy of the data, so none should be kept

    def run(
        self, builder: Builder, settings: WorkerSettings, steps: Iterator[StepInfo], pass_id: Hashable
    ) -> Generator[tuple[StepInfo, BatchResult], None, None]:
        """Yield each of `steps` with its batch, in order. Idle workers serve only if they have the same `settings`."""
        group, healthy = self._take(builder, settings), False
        try:
            if group.pending_pass != pass_id:
                group.submit(steps, pass_id)
            yield from group.results()
            healthy = True
        except GeneratorExit:  # the pass was left early, which does the workers no harm
            healthy = True
            raise
        finally:
            self.changes_itself |= group.changes_itself
            if healthy and settings.persistent:
                self._keep(group)
            else:
                group.close("they were started for one pass" if healthy else "the pass has raised an error")

    def prefetch(
        self, builder: Builder, settings: WorkerSettings, steps: Iterator[StepInfo], pass_id: Hashable
    ) -> None:
        """Begin a pass before it is asked for. `run` uses these batches if `settings` and `pass_id` still match."""
        group = self._take(builder, settings)
        if group.pending_pass != pass_id:
            group.submit(steps, pass_id, prefetching=True)
        self._keep(group)

    def close(self, reason: str = "their loader has no more use for them") -> None:
        """Stop the idle workers, and log the `reason`. The next pass starts new ones."""
        if (group := self._pop_idle()) is not None:
            group.close(reason)

    def _pop_idle(self) -> WorkerGroup | None:
        _idle_counts.pop(self, None)
        group, self._idle = self._idle, None
        return group

    def _take(self, builder: Builder, settings: WorkerSettings) -> WorkerGroup:
        """Return the idle workers if they can serve, or else new ones. A pass within a pass finds none idle."""
        if self._idle is not None and (reason := _why_outdated(self._idle, settings)):
            self.close(reason)
        return self._pop_idle() or WorkerGroup(builder, settings)

    def _keep(self, group: WorkerGroup) -> None:
        """Keep `group` for the next pass, and stop the idle workers of older loaders if there are too many."""
        self.close("two passes ran at once, and the workers of the other are kept")
        group.watch(False)
        self._idle = group
        _idle_counts[self] = group.settings.num_workers
        for oldest in list(_idle_counts)[:-_ALWAYS_KEPT]:
            if sum(_idle_counts.values()) > MAX_IDLE_WORKERS:
                oldest.close(f"more than {MAX_IDLE_WORKERS} workers are idle, and these were used longest ago")

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return WorkerPool, ()


def _why_outdated(group: WorkerGroup, settings: WorkerSettings) -> str | None:
    """Return the reason why idle workers cannot serve a pass that has `settings`, or None if they can."""
    if group.settings.state != settings.state:
        return "the dataset, a transform or the cache has changed"
    if group.settings != settings:
        pairs = zip(settings._fields, group.settings, settings, strict=True)
        return ", ".join(f"{name} has changed from {old} to {new}" for name, old, new in pairs if old != new)
    if group.parent_pid != os.getpid():
        return "they belong to the process from which this one was forked"
    return None if group.all_alive() else "one of them has died"
