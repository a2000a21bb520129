"""What a call of `diagnose` or a finder works with: a sandbox, the other ranks, a time limit and a progress bar."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from enum import Enum, auto
from time import perf_counter
from typing import Any, TypeVar

import torch
from fastai.callback.progress import ProgressCallback
from fastai.learner import Learner
from fastprogress.fastprogress import progress_bar

from fastbatch import fastai_patches
from fastbatch.callback.ddp import DDPCallback
from fastbatch.distributed import communicator, process_group
from fastbatch.distributed.communicator import Communicator, SingleProcessCommunicator
from fastbatch.distributed.local import is_local
from fastbatch.output import say
from fastbatch.tune.left_out import is_users
from fastbatch.tune.sandbox import Sandbox
from fastbatch.utils import checks, rng

T = TypeVar("T")
NEAR_BEST = 0.95  # the finders count a setting with this share of the best speed as just as good
_CLEANUP_SHARE = 0.1  # of the time limit is kept for ending workers and restoring the learner
_TIMEOUT = timedelta(minutes=5)  # for a job that has no DDPCallback to set one


class Limit(Enum):
    """What has kept a search from trying a larger value."""

    MEMORY = auto()
    TIME = auto()
    DATA = auto()
    ARGUMENT = auto()  # `max_bs` or `max_workers`


def doublings(first: int, last: int) -> Iterator[int]:
    """Yield `first`, twice that and so on, and end on `last`. After 0 comes 1."""
    yield first
    while first < last:
        first = min(max(1, 2 * first), last)
        yield first


def bisect(low: int, high: int, is_high: Callable[[int], bool | None]) -> None:
    """Halve the gap between `low` and `high` until it is within an eighth, or until `is_high` cannot tell."""
    while high - low > max(1, low // 8) and (answer := is_high(middle := (low + high) // 2)) is not None:
        low, high = (low, middle) if answer else (middle, high)


class TuningSession:
    """The state of one call. All ranks of the job take part, with or without a `DDPCallback`.

    Ranks must run the same trials in the same order, so any value that decides what to try next is gathered first.
    """

    def __init__(
        self, learn: Learner, caller: str, time_limit: float, comm: Communicator, ddp: DDPCallback | None
    ) -> None:
        self.caller, self.comm, self.ddp, self.began = caller, comm, ddp, perf_counter()
        self.time_limit = min(self.gather(time_limit))
        self.sandbox = self.run(lambda: Sandbox(learn))
        self.bar: Any = None
        self.notes: list[str] = []  # what the user should know about the result
        undeclared = [cb for cb in self.sandbox.left_out if is_users(cb) and not hasattr(cb, "run_in_trials")]
        if names := [type(cb).__name__ for cb in undeclared]:
            self.notes.append(
                f"The trials left out {', '.join(names)}, which may log or save. If the step needs a callback, or to "
                "measure its cost, set run_in_trials = True on it."
            )

    def gather(self, value: T) -> list[T]:
        """Return the `value` of each rank."""
        return self.comm.all_gather_object(self.caller, value)

    def run_and_gather(self, work: Callable[[], T]) -> list[T]:
        """Return each rank's result of `work()`. If it raises on any rank, raise on all, so that none waits."""
        return self.comm.all_gather_result(self.caller, work)

    def run(self, work: Callable[[], T]) -> T:
        """Return this rank's result of `work()`, which need not pickle. If it raises on any rank, raise on all."""
        results: list[T] = []
        self.run_and_gather(lambda: results.append(work()))
        return results[0]

    def time_left(self) -> float:
        """Return the seconds that remain, the same on all ranks. All must call it."""
        return min(self.gather((1 - _CLEANUP_SHARE) * self.time_limit - (perf_counter() - self.began)))

    def averaged_bytes(self) -> int:
        """Return the size of the gradients that `DDPCallback` averages, or 0 if it is not at work."""
        trainable = (p for p in self.sandbox.learn.model.parameters() if p.requires_grad)
        return 0 if self.ddp is None else sum(p.nbytes for p in trainable)

    def show_progress(self, activity: str) -> None:
        """Move the progress bar to the share of the time limit that has passed."""
        if self.bar is not None:
            self.bar.comment, self.bar.wait_for = activity, 0
            self.bar.update(min(99, 1 + int(100 * (perf_counter() - self.began) / self.time_limit)))


@contextmanager
def open_session(learn: Learner, caller: str, time_limit: float) -> Iterator[TuningSession]:
    """Open a session for the method named `caller`, and restore `learn` afterwards. All ranks must call it."""
    fastai_patches.patch_lr_find_on_ranks()
    time_limit = checks.positive_number("time_limit", time_limit)
    if not learn.dls.loaders:
        raise ValueError(f"{caller} needs a training loader, and this learner has none. Give it `dls`.")
    comm, ddp = _join(learn, caller)
    with rng.fork_rng(), ExitStack() as stack:
        session = TuningSession(learn, caller, time_limit, comm, ddp)
        stack.callback(session.sandbox.close)
        if not all(session.run_and_gather(lambda: len(session.sandbox.train_state))):
            raise ValueError(f"The training loader has no batches for {caller} to run. Check bs and the data.")
        if comm.rank == 0 and any(isinstance(cb, ProgressCallback) for cb in learn.cbs):
            session.bar = progress_bar(range(100), leave=False)
            session.bar.update(0)
            stack.callback(session.bar.update, 100)
        try:
            yield session
        except Exception:
            for note in session.notes:  # a callback that was left out may be the cause
                say(note)
            raise


def _join(learn: Learner, caller: str) -> tuple[Communicator, DDPCallback | None]:
    """Return the communicator of the job, and the learner's `DDPCallback` if it has other ranks to work with."""
    if is_local() or process_group.current_rank_info().world == 1:
        return SingleProcessCommunicator(), None
    if fastai_patches.in_distrib_ctx(learn):
        raise ValueError(
            f"{caller} cannot run inside fastai's distrib_ctx or to_distributed, whose steps it can neither time nor "
            "undo. Use DDPCallback in their place."
        )
    ddp = next((cb for cb in learn.cbs if isinstance(cb, DDPCallback)), None)
    return communicator.join(caller, _TIMEOUT, torch.device("cpu")) if ddp is None else ddp.join(caller), ddp
