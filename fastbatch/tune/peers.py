"""The ranks that measure together. Whatever decides what to do next is agreed first, or they would part ways."""

from collections.abc import Callable
from datetime import timedelta
from typing import TypeVar

import torch
from fastai.learner import Learner

from fastbatch.callback.ddp import DDPCallback
from fastbatch.distributed import communicator, process_group
from fastbatch.distributed.fastai_patches import in_distrib_ctx
from fastbatch.distributed.local import is_local
from fastbatch.utils import pickling

T = TypeVar("T")
_TIMEOUT = timedelta(minutes=5)  # for a job that has no DDPCallback to set one


class Peers:
    """All ranks of the job, with or without a `DDPCallback`; or this process alone."""

    def __init__(self, learn: Learner, where: str) -> None:
        self.where = where
        self.comm: communicator.Communicator | None = None
        self.ddp: DDPCallback | None = None
        if not is_local() and process_group.current_rank_info().world > 1:
            if in_distrib_ctx(learn):
                raise ValueError(
                    f"{where} cannot run inside fastai's distrib_ctx or to_distributed, whose steps it can neither "
                    "time nor undo. Use DDPCallback in their place."
                )
            self.ddp = next((cb for cb in learn.cbs if isinstance(cb, DDPCallback)), None)
            self.comm = (
                communicator.join(where, _TIMEOUT, torch.device("cpu")) if self.ddp is None else self.ddp.join(where)
            )
        self.rank, self.world = (0, 1) if self.comm is None else (self.comm.rank, self.comm.world)

    def gather(self, mine: T) -> list[T]:
        """One value from each rank."""
        return [mine] if self.comm is None else self.comm.all_gather_object(self.where, mine)

    def each(self, work: Callable[[], T]) -> list[T]:
        """What `work()` gives on each rank. If it raises on one, it raises on all."""
        try:
            result = work()
        except Exception as error:
            self.gather((None, pickling.portable(error) if self.comm else None))
            raise
        outcomes: list[tuple[T, BaseException | None]] = self.gather((result, None))
        for rank, (_, failure) in enumerate(outcomes):
            if failure is not None:
                raise failure from RuntimeError(f"on rank {rank}, during {self.where}")
        return [value for value, _ in outcomes]

    def own(self, work: Callable[[], T]) -> T:
        """As `each`, for a result that stays on its rank."""
        held: list[T] = []
        self.each(lambda: held.append(work()))
        return held[0]
