"""Keeping a loader's workers between passes, for as long as that is safe and they are not too many."""

import os
import weakref
from collections.abc import Generator, Hashable, Iterator

from fastbatch.data.build import BatchResult, Builder
from fastbatch.data.steps import StepInfo
from fastbatch.data.workers.group import WorkerGroup
from fastbatch.data.workers.process import WorkerSettings

MOST_IDLE_WORKERS = 8  # of all loaders together
_ALWAYS_KEPT = 2  # the pools that were used last: those of a fit's training and validation

_waiting: "weakref.WeakKeyDictionary[Pool, int]" = weakref.WeakKeyDictionary()  # their sizes, the oldest first


class Pool:
    """Keeps a loader's workers between passes."""

    def __init__(self) -> None:
        self._idle: WorkerGroup | None = None
        self.changes_itself = False  # loading items has changed a worker's copy of the data, so none is kept

    def _take(self, builder: Builder, settings: WorkerSettings) -> WorkerGroup:
        """The waiting crew if it is up to date, or a new one. A pass within a pass finds none waiting."""
        idle = self._idle
        if idle is not None and (idle.settings != settings or idle.owner != os.getpid() or not idle.sound):
            self.close()
        _waiting.pop(self, None)
        group, self._idle = self._idle, None
        return group or WorkerGroup(builder, settings)

    def _put(self, group: WorkerGroup) -> None:
        self.close()
        group.watch(False)
        self._idle, _waiting[self] = group, group.settings.num_workers
        for oldest in list(_waiting)[:-_ALWAYS_KEPT]:
            if sum(_waiting.values()) > MOST_IDLE_WORKERS:
                oldest.close()

    def prime(self, builder: Builder, settings: WorkerSettings, steps: Iterator[StepInfo], name: Hashable) -> None:
        """Start on a pass before it is asked for. `run` takes it up if `settings` and `name` still match."""
        group = self._take(builder, settings)
        if group.loaded != name:
            group.load(steps, name, ahead=True)
        self._put(group)

    def run(
        self, builder: Builder, settings: WorkerSettings, steps: Iterator[StepInfo], name: Hashable
    ) -> Generator[tuple[StepInfo, BatchResult], None, None]:
        """Each task with its batch, in order. Workers are restarted if they were started with other `settings`."""
        group, keep = self._take(builder, settings), False
        try:
            if group.loaded != name:
                group.load(steps, name)
            yield from group.results()
            keep = True
        except GeneratorExit:  # the pass was left early, and the workers are sound
            keep = True
            raise
        finally:
            self.changes_itself |= group.changes_itself
            if keep and settings.persistent:
                self._put(group)
            else:
                group.close()

    def close(self) -> None:
        """End the waiting workers. The next pass starts new ones."""
        _waiting.pop(self, None)
        group, self._idle = self._idle, None
        if group is not None:
            group.close()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Pool, ()
