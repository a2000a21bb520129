"""Keeping from one pass of a loader to the next what is slow to make: spawned processes, and shared buffers."""

import os
from collections.abc import Generator, Iterator

from fastbatch.data.build import BatchResult, Builder
from fastbatch.data.steps import StepInfo
from fastbatch.data.workers import starting
from fastbatch.data.workers.group import WorkerGroup, WorkerSettings
from fastbatch.data.workers.shared_buffers import SharedBufferPool

Results = Generator[tuple[StepInfo, BatchResult], None, None]


class WorkerPool:
    """Runs the passes of one loader in workers. A copy or a pickle has none."""

    def __init__(self) -> None:
        self._last: WorkerGroup | None = None  # that of the last pass, whose workers may have ended

    def run(self, builder: Builder, settings: WorkerSettings, steps: Iterator[StepInfo], seed: int) -> Results:
        """Return each of `steps` with its batch, in order. If there can be no workers, raise `CannotStartError` now."""
        method = starting.method_for(builder.source)
        # A new process would take these over from this one, so a kept one must not miss a change in them.
        surroundings = () if method == "fork" or settings.persistent else (os.getcwd(), dict(os.environ))
        settings, group = settings._replace(method=method, surroundings=surroundings), self._last
        kept = group if group is not None and group.settings == settings and group.is_running() else None
        data = (kept and kept.persistent_data) or starting.for_workers(builder)
        if group is None or kept is None or not (settings.persistent or kept.can_send(data)):
            buffers = group.end() if group is not None else None
            buffers = SharedBufferPool.for_workers(settings.num_workers, settings.prefetch_factor + 1, buffers)
            group = WorkerGroup(settings, buffers, builder.source.dl.timeout)
        self._last = None  # a pass within this pass gets workers of its own
        return self._then_keep(group, group.run(data, steps, seed))

    def _then_keep(self, group: WorkerGroup, results: Results) -> Results:
        try:
            yield from results
        finally:
            self.close()
            self._last = group

    def close(self) -> None:
        """End the workers that were kept, and free the buffers."""
        if self._last is not None:
            self._last.end()
        self._last = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return WorkerPool, ()
