"""Loading items outside a pass, on a copy of the dataset that is then thrown away.

A dataset may open a file on first use, rely on `worker_init_fn`, or write to its own arrays. Loading one item in the
main process would make all later workers share that open file, would skip the hook, or would change the data.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from fastbatch.data.build import BatchResult, Builder
from fastbatch.data.options import Options
from fastbatch.data.sources import Source
from fastbatch.data.steps import BatchRequest, StepInfo
from fastbatch.data.workers.failures import Failure
from fastbatch.data.workers.group import WorkerSettings
from fastbatch.data.workers.pool import WorkerPool
from fastbatch.data.workers.starting import CannotStartError
from fastbatch.utils.log import logger

T = TypeVar("T")


class _FunctionCall(Builder):
    """Answers any request with the result of `f()`, or with a `Failure`, in place of a batch."""

    def __init__(self, source: Source, options: Options, f: Callable[[], Any]) -> None:
        super().__init__(source, options)
        self.f = f

    def __call__(self, request: BatchRequest) -> BatchResult:
        try:
            return BatchResult(self.f())
        except Exception as error:  # raised again by `call_in_a_worker`
            return BatchResult(Failure.of(error))


def call_in_a_worker(pool: WorkerPool, source: Source, options: Options, f: Callable[[], T]) -> T:
    """Return `f()`, called in a worker on a new copy of `source`, or in this process if no worker can be started."""
    step_info = StepInfo.empty()
    try:
        results = pool.run(_FunctionCall(source, options, f), WorkerSettings(num_workers=1), iter([step_info]), seed=0)
    except CannotStartError as reason:
        logger.debug("Probing the data in the main process: %s.", str(reason))
        return f()
    logger.debug("Probing the data in a worker.")
    [(_, result)] = results
    if type(result.batch) is Failure:
        result.batch.reraise()
    value: T = result.batch
    return value
