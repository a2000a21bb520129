"""A validation pass in which each rank takes whole batches, so that any metric equals that of one process."""

from contextlib import suppress
from typing import Any

from fastbatch.callback.ddp.shared_pass import SharedPass
from fastbatch.callback.ddp.validation_forward import NeedsAllRanks, ValidationForward, uneven_batches_error
from fastbatch.data.sources.stream import ShardedSource
from fastbatch.distributed import buffers
from fastbatch.distributed.communicator import CANCELS, Communicator, agreed_cancel, cancel_code
from fastbatch.loop.hooks import Hooks
from fastbatch.loop.last_pass import discount_last_batch
from fastbatch.loop.wrapper import Body, OneBatch


class SharedValidation(SharedPass):
    """In each step every rank runs one batch, and then all ranks add up the results in the order of the plan."""

    training = False

    def __init__(self, hooks: Hooks, comm: Communicator, where: str) -> None:
        super().__init__(hooks, comm, where)
        self.trained = self.learn.model  # `before_validate`, which may swap the model, has not fired yet
        self.forward = ValidationForward(hooks)

    def run(self, all_batches: Body) -> None:
        dls = self.learn.dls
        if isinstance(self.hooks.loaders.dl_state(dls.loaders[0]).source, ShardedSource):
            own = None  # fastai asks the training stream how many inputs a batch has, and this share may be empty
            with suppress(ValueError):
                own = dls.n_inp
            known = next(filter(None, self.comm.all_gather_object(self.where, own)), None)
            if own is None and known is not None:
                dls.n_inp = known
        with buffers.using_rank0_model(self.comm, self.where, self.learn.model, self.trained):
            super().run(all_batches)

    def one_batch(self, inner: OneBatch, batch: Any) -> None:
        """Run one step. `batch` is None if the step has no batch for this rank."""
        step_info, sliced, cancel = self.iterator.step_info, self.iterator.layout.sliced, 0
        assert step_info is not None
        with self.gatherer.recording(step_info.index) as record:
            try:
                if batch is not None:
                    inner(step_info.index, batch)
            except CANCELS as error:
                cancel = cancel_code(error)
        messages: list[Any] = self.comm.all_gather_object(f"a batch of {self.where}", (record, cancel))
        if any(isinstance(message, NeedsAllRanks) for message in messages):
            raise uneven_batches_error(messages)
        records, cancels = zip(*messages, strict=True)
        # One process would have stopped at the batch that was cancelled, and never seen those after it.
        seen = len(records) if sliced else next((rank + 1 for rank, code in enumerate(cancels) if code), len(records))
        self.gatherer.add_records(list(records[:seen]), sliced, self.comm.device)
        if batch is not None and self.comm.rank >= seen:
            discount_last_batch(self.learn)
        if any(cancels):
            raise agreed_cancel(max(cancels))

    def do_one_batch(self, inner: Body) -> None:
        iterator, comm = self.iterator, self.comm
        assert iterator.step_info is not None
        batches_left = iterator.length - (iterator.step_info.index - comm.rank)  # from the first of this step on
        others_idle = not iterator.layout.sliced and 0 < batches_left < comm.world
        self.forward.run(inner, comm, f"a batch of {self.where}", others_idle)
