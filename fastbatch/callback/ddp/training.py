"""A training pass in which every rank takes every step, on its own slice of the global batch."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from fastbatch.callback.ddp.shared_pass import SharedPass
from fastbatch.distributed import buffers, consistency
from fastbatch.distributed.communicator import Communicator
from fastbatch.distributed.gradients import GradientReducer
from fastbatch.distributed.metrics import BatchRecord
from fastbatch.distributed.sync_bn import excluding_idle_ranks, find_sync_bn_layers, sync_batch_norm
from fastbatch.loop.hooks import Hooks
from fastbatch.loop.wrapper import Body, OneBatch
from fastbatch.step.distributed_step import DistributedStep, EmptyStepError
from fastbatch.step.weighted_step import batch_norm_for_one_item
from fastbatch.utils.parameters import named_parameters


@dataclass(frozen=True)
class SharedFit:
    """What the training passes of one fit have in common."""

    reducer: GradientReducer
    sync_bn: bool  # run the model's BatchNorm layers as SyncBatchNorm
    broadcast_buffers: bool | None  # None if the user has not said


class SharedTraining(SharedPass):
    """Makes a `DistributedStep` for each batch, and gathers the training metrics."""

    training = True

    def __init__(self, hooks: Hooks, comm: Communicator, where: str, fit: SharedFit) -> None:
        super().__init__(hooks, comm, where)
        self.fit = fit
        self.step: DistributedStep | None = None  # the step under way
        self.sync_bn_layers = find_sync_bn_layers(self.learn.model)  # those that the user has converted
        self.forward_is_collective = fit.sync_bn or bool(self.sync_bn_layers)
        self._unsent: list[BatchRecord] = []

    def one_batch(self, inner: OneBatch, batch: Any) -> None:
        hooks, step_info = self.hooks, self.iterator.step_info
        assert step_info is not None
        step = DistributedStep(self.learn, hooks.reduction, self.fit.reducer, self.iterator, self.forward_is_collective)
        outer = self.step, hooks.step
        with self.gatherer.recording(step_info.index) as record:
            self.step = hooks.step = step
            try:
                inner(step_info.index, batch)
            except EmptyStepError:
                return
            finally:
                self.step, hooks.step = outer
                if self.gatherer.metrics:
                    self._unsent.append(BatchRecord(step_info.index) if step_info.idle else record)
        if self.gatherer.needs_batches:
            self.flush_metrics()

    def do_one_batch(self, inner: Body) -> None:
        step, model, fit = self.step, self.learn.model, self.fit
        if step is None or step.event is not None:  # a callback is running the forward pass once more
            inner()
            return
        rows = step.count()
        step.count_labels_early()
        with ExitStack() as stack:
            stack.enter_context(step.watching_events())
            stack.enter_context(step.accumulating_whole_batches())
            if self.forward_is_collective or fit.broadcast_buffers or step.reduction.gathers:
                step.sync_before_forward(rows)  # a rank that has cancelled would never join those collectives
            if fit.broadcast_buffers:
                self.comm.broadcast_tensors("the start of a training step", model.buffers())
            if self.forward_is_collective:
                stack.enter_context(excluding_idle_ranks(self.sync_bn_layers, lambda: step.idle))
            if fit.sync_bn:
                stack.enter_context(sync_batch_norm(model, self.comm.data_group, lambda: step.idle))
            elif rows == 1:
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
