"""A training pass in which every rank takes every step, on its own slice of the global batch."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from fastbatch.callback.ddp.shared_pass import SharedPass
from fastbatch.distributed import buffers, consistency
from fastbatch.distributed.communicator import Communicator
from fastbatch.distributed.gradients import GradientReducer
from fastbatch.distributed.metrics import BatchRecord
from fastbatch.distributed.sync_bn import batch_norm_for_one_item, find_sync_bn_layers, sync_batch_norm
from fastbatch.loop.hooks import Hooks
from fastbatch.loop.wrapper import Body, OneBatch
from fastbatch.step.handlers import Handlers
from fastbatch.step.step import Step
from fastbatch.step.way import EmptyStepError
from fastbatch.utils.parameters import named_parameters


@dataclass
class SharedFit:
    """What the training passes of one fit have in common."""

    reducer: GradientReducer
    sync_bn: bool  # run the model's BatchNorm layers as SyncBatchNorm
    broadcast_buffers: bool | None  # None if the user has not said
    lr_factor: float


class SharedTraining(SharedPass):
    """Makes a `Step` for each batch, and gathers the training metrics."""

    training = True

    def __init__(self, hooks: Hooks, comm: Communicator, where: str, fit: SharedFit) -> None:
        super().__init__(hooks, comm, where)
        self.fit = fit
        self.step: Step | None = None  # the step under way
        self.forward_is_collective = fit.sync_bn or bool(find_sync_bn_layers(self.learn.model))
        self._why_gather_inputs: str | None = None
        self._unsent: list[BatchRecord] = []

    def run(self, all_batches: Body) -> None:
        # One rank alone may have a callback, such as a logger, for which all must gather.
        own = Handlers(self.learn, training=True)
        reasons = self.comm.all_gather_object(self.where, own.why_gather_inputs)
        self._why_gather_inputs = next(filter(None, reasons), None)

        def batches() -> None:
            # A collate function may pad the items, or number them, and gathering must give one process's batch.
            if self._why_gather_inputs or own.why_gather:
                self.iterator.cuts_from_whole = not self.iterator.dl_state.source.builds_rows_alike(may_pad=False)
            all_batches()

        super().run(batches)

    def one_batch(self, inner: OneBatch, batch: Any) -> None:
        step_info, outer = self.iterator.step_info, self.step
        assert step_info is not None
        fit = self.fit
        new_step = self.hooks.new_step(fit.reducer, self.forward_is_collective, self._why_gather_inputs, fit.lr_factor)
        with self.gatherer.recording(step_info.index) as record, new_step as self.step:
            try:
                inner(step_info.index, self.step.way.loaded(batch))
            except EmptyStepError:
                return
            finally:
                way, self.step = self.step.way, outer
                if self.gatherer.metrics:
                    counts = self.comm.rank == 0 if way.with_inputs else not step_info.idle
                    self._unsent.append(record if counts else BatchRecord(step_info.index))
        if self.gatherer.needs_batches:
            self.flush_metrics()

    def do_one_batch(self, inner: Body) -> None:
        step, model, fit = self.step, self.learn.model, self.fit
        if step is None or step.event is not None:  # a callback is running the forward pass once more
            inner()
            return
        with ExitStack() as stack:
            stack.enter_context(step.computing())
            way = step.way
            if self.forward_is_collective or fit.broadcast_buffers:
                step.sync_before_forward()  # a rank that has cancelled would never join those collectives
            if fit.broadcast_buffers:
                self.comm.broadcast_tensors("the start of a training step", model.buffers())
            if self.forward_is_collective:
                shared, idle = (lambda: way.model_sees_a_part), (lambda: way.runs_placeholder)
                stack.enter_context(sync_batch_norm(model, self.comm.data_group, fit.sync_bn, shared, idle))
            if not fit.sync_bn and way.count() == 1:
                stack.enter_context(batch_norm_for_one_item(model))
            inner()

    def flush_metrics(self) -> None:
        if self.started and self.gatherer.metrics:
            everyone = self.comm.all_gather_object("the training metrics", self._unsent)
            self._unsent = []
            for index in sorted({record.index for records in everyone for record in records}):
                slices = [record for records in everyone for record in records if record.index == index]
                self.gatherer.add_records(slices, slices=True, device=self.comm.device)

    def finish(self) -> None:
        super().finish()
        learn, warned = self.learn, self.hooks.warned
        consistency.require_same_weights(self.comm, named_parameters(learn).values())
        may_diverge = self.fit.broadcast_buffers is None and "buffers" not in warned
        if may_diverge and buffers.warn_of_diverged_buffers(self.comm, learn.model, learn.loss_func):
            warned.add("buffers")
