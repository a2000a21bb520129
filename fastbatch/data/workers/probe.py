"""Looking at items in a worker that is then thrown away.

A dataset may open a file on first use, or rely on `worker_init_fn`. Loading one item in the main process would make
all later workers share that open file, or would skip the hook.
"""

import traceback
from collections.abc import Callable
from typing import Any, TypeVar

from fastbatch.data.build import BatchResult, Builder
from fastbatch.data.options import Options
from fastbatch.data.sources import Source
from fastbatch.data.steps import BatchRequest, StepInfo
from fastbatch.data.workers import starting
from fastbatch.data.workers.pool import Pool
from fastbatch.data.workers.process import WorkerSettings
from fastbatch.utils import pickling

T = TypeVar("T")


class _Call(Builder):
    """In place of a batch, it gives the result of a function, the error that it raised, and the traceback of that."""

    def __init__(self, source: Source, options: Options, f: Callable[[], Any]) -> None:
        super().__init__(source, options)
        self.f = f

    def __call__(self, request: BatchRequest) -> BatchResult:
        try:
            return BatchResult((self.f(), None, None))
        except Exception as error:
            return BatchResult((None, pickling.portable(error), traceback.format_exc()))


def call_in_a_worker(source: Source, options: Options, f: Callable[[], T]) -> T:
    """`f()`, in a new worker for `source`; or in this process, if no worker can be started."""
    call = _Call(source, options, f)
    if starting.obstacle(call) is not None:
        return f()
    steps = iter([StepInfo(0, BatchRequest([], 0, 0, 1, False), 0)])
    [(_, built)] = Pool().run(call, WorkerSettings(1), steps, "probe")
    result: T
    result, error, trace = built.batch
    if error is not None:
        raise error from RuntimeError(f"in a worker:\n{trace}")
    return result
