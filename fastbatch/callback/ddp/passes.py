"""One training or validation pass that the ranks share."""

import warnings
from contextlib import ExitStack
from functools import partial
from typing import Any

from fastbatch import compat
from fastbatch.callback.ddp.validation_forward import NeedsAllRanks, ValidationForward, refusal
from fastbatch.data.epoch_iterator import EpochIterator
from fastbatch.distributed import agreement, buffers
from fastbatch.distributed.communicator import CANCELS, Communicator, agreed_cancel, cancel_code
from fastbatch.distributed.gradients import GradientReducer
from fastbatch.distributed.metrics import MetricGatherer, Record
from fastbatch.distributed.sync_bn import converted_layers, synchronised, without_stand_ins
from fastbatch.loop.hooks import Hooks, Inner, in_turn
from fastbatch.step.distributed_step import DistributedStep, EmptyStepError
from fastbatch.step.weighted_step import tolerating_one_item
from fastbatch.utils import nested
from fastbatch.utils.parameters import named_parameters
from fastbatch.utils.patches import patched


class _SharedPass:
    training: bool
    plan: EpochIterator
    gatherer: MetricGatherer

    def __init__(self, hooks: Hooks, comm: Communicator, where: str) -> None:
        self.hooks, self.learn, self.comm, self.where = hooks, hooks.learn, comm, where
        self.role = "training" if self.training else "validation"
        self.running = False

    def run(self, body: Inner) -> None:
        """The body of the pass, on rank 0's plan."""
        dl, comm = self.learn.dl, self.comm
        pinned = compat.pinned_order(dl.dl_state.source.dl)
        start = dl.dl_state.epoch_seed.get_state(), pinned, self.learn.train_iter
        # A rank that cancels after its optimizer step has counted one step less than the others.
        state, order, self.learn.train_iter = comm.broadcast_object(self.where, lambda: start)
        dl.dl_state.epoch_seed.set_state(state)
        if pinned is not None and order is not None:
            pinned[:] = order  # `get_preds` sorts by this list afterwards
        self.plan = dl.plan_pass(self.hooks.first_step if self.training else 0)
        layout = self.plan.layout
        facts = {"batch size": layout.bs, "drop_last": layout.drop_last, "order": self.plan.digest}
        facts["cache setting"] = bool(dl.dl_state.options.cache)
        everyone = comm.all_gather_object(
            self.where, ({(self.role, what): value for what, value in facts.items()}, self.plan.read)
        )
        agreement.require_same_stream(self.role, [read for _, read in everyone])
        agreement.require_same_facts([facts for facts, _ in everyone])
        if dl.dl_state.options.cache:
            self.plan.share_cache(partial(comm.all_gather_object, self.where))
        self.gatherer = MetricGatherer(self.learn, self.training, layout.sliced or self.training, comm.own_group)
        with patched(self, running=True):
            body()
        self._finish()

    def _finish(self) -> None:
        dl_state = self.plan.dl_state
        self.settle()
        own = self.plan.lost, list(dl_state.bad_item_log.items.values()), self.plan.read
        reports = self.comm.all_gather_object(f"the end of {self.where}", own)
        agreement.require_same_stream(self.role, [read for _, _, read in reports])
        self.plan.lost = [position for lost, _, _ in reports for position in lost]
        self.plan.settle_order()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the rank that met an item has said so
            dl_state.bad_item_log.add((bad for _, found, _ in reports for bad in found), dl_state.options.max_bad_items)

    def settle(self) -> None:
        """Add to the metrics what has not been exchanged yet."""

    def compare_values(self) -> None:
        """Log rank 0's values everywhere, so that callbacks decide alike whatever a metric does."""
        recorder = vars(self.learn).get("recorder")
        if recorder is None or not hasattr(self, "gatherer") or not self.gatherer.metrics:
            return
        values = self.comm.all_gather_object(f"the end of {self.where}", nested.detached(list(recorder.log)[1:]))
        if any(repr(own) != repr(values[0]) for own in values):
            warnings.warn(
                f"A metric has different values on different ranks ({values}), so it draws on something other than the "
                "batches it is shown. Rank 0's value is used.",
                stacklevel=2,
            )
            recorder.log = recorder.log[:1] + values[0]


class SharedTraining(_SharedPass):
    """Every rank takes every step."""

    training = True
    step: DistributedStep

    def __init__(
        self,
        hooks: Hooks,
        comm: Communicator,
        where: str,
        reducer: GradientReducer,
        sync_bn: bool,
        broadcast_buffers: bool | None,
    ) -> None:
        super().__init__(hooks, comm, where)
        self.reducer, self.sync_bn, self.broadcast_buffers = reducer, sync_bn, broadcast_buffers
        self.converted = converted_layers(self.learn.model)
        self.forward_is_collective = sync_bn or bool(self.converted)
        self._unsent: list[Record] = []

    def one_batch(self, inner: Inner, batch: Any) -> None:
        """One step, on this rank's slice."""
        learn, step_info = self.learn, self.plan.step_info
        assert step_info is not None
        step = DistributedStep(learn, self.hooks.reduction, self.reducer, self.plan, self.forward_is_collective)
        with (
            patched(self, step=step),
            patched(self.hooks, step=step),
            self.gatherer.recording(step_info.index) as record,
        ):
            try:
                inner(step_info.index, batch)
            except EmptyStepError:
                return
            finally:
                if self.gatherer.metrics:
                    self._unsent.append(Record(step_info.index) if step_info.idle else record)
        if self.gatherer.needs_batches:
            self.settle()

    def batch_stage(self, inner: Inner, body: Inner, *rest: Any) -> None:
        """The batch with its events, of which `before_batch` may call backward."""
        if "before_batch" not in self.step.handlers.events:
            inner(body, *rest)
            return
        with ExitStack() as stack:
            stack.enter_context(self.step.running_users_code("before_batch"))
            inner(in_turn(stack.close, body), *rest)

    def compute(self, inner: Inner) -> None:
        """Forward, loss and update."""
        if self.step.event is not None:  # a callback runs it once more
            inner()
            return
        learn, rows = self.learn, self.step.count()
        with ExitStack() as stack:
            stack.enter_context(self.step.watching())
            stack.enter_context(self.step.counting_whole_batches())
            if self.forward_is_collective or self.broadcast_buffers or self.step.reduction.gathers:
                self.step.before_forward(rows)  # a rank that has cancelled would never join those collectives
            if self.broadcast_buffers:
                self.comm.broadcast_tensors("the start of a training step", learn.model.buffers())
            if self.forward_is_collective:
                stack.enter_context(without_stand_ins(self.converted, lambda: self.step.idle))
            if self.sync_bn:
                stack.enter_context(synchronised(learn.model, self.comm.data_group, lambda: self.step.idle))
            elif rows == 1:
                stack.enter_context(tolerating_one_item(learn.model))
            inner()

    def settle(self) -> None:
        if hasattr(self, "gatherer") and self.gatherer.metrics:
            everyone = self.comm.all_gather_object("the training metrics", self._unsent)
            self._unsent = []
            for index in sorted({record.index for records in everyone for record in records}):
                slices = [record for records in everyone for record in records if record.index == index]
                self.gatherer.absorb(slices, slices=True, device=self.comm.device)

    def _finish(self) -> None:
        super()._finish()
        agreement.require_same_weights(self.comm, named_parameters(self.learn).values())
        watched = self.broadcast_buffers is None and "buffers" not in self.hooks.warned
        if watched and buffers.warn_of_diverged_buffers(self.comm, self.learn.model, self.learn.loss_func):
            self.hooks.warned.add("buffers")


class SharedValidation(_SharedPass):
    """In each turn every rank runs one batch, and then all add up the results in the order of the plan."""

    training = False

    def __init__(self, hooks: Hooks, comm: Communicator, where: str) -> None:
        super().__init__(hooks, comm, where)
        self.trained = self.learn.model  # `before_validate` has not fired yet
        self.forward = ValidationForward(hooks)

    def run(self, body: Inner) -> None:
        with buffers.first_ranks_model(self.comm, self.where, self.learn.model, self.trained):
            super().run(body)

    def compute(self, inner: Inner) -> None:
        """Forward and loss."""
        plan, comm = self.plan, self.comm
        assert plan.step_info is not None
        left = plan.length - (plan.step_info.index - comm.rank)  # batches, from the first of this turn on
        self.forward.run(inner, comm, f"a batch of {self.where}", not plan.layout.sliced and 0 < left < comm.world)

    def one_batch(self, inner: Inner, batch: Any) -> None:
        """One turn. `batch` is None if it holds nothing for this rank."""
        step_info, sliced, cancel = self.plan.step_info, self.plan.layout.sliced, 0
        assert step_info is not None
        with self.gatherer.recording(step_info.index) as record:
            try:
                if batch is not None:
                    inner(step_info.index, batch)
            except CANCELS as error:
                cancel = cancel_code(error)
        told = self.comm.all_gather_object(f"a batch of {self.where}", (record, cancel))
        if any(isinstance(message, NeedsAllRanks) for message in told):
            raise refusal(told)
        records, cancels = zip(*told, strict=True)
        # One process would have stopped at the batch that was cancelled, and never seen those after it.
        last = len(records) if sliced else next((rank + 1 for rank, code in enumerate(cancels) if code), len(records))
        self.gatherer.absorb(list(records[:last]), sliced, self.comm.device)
        if any(cancels):
            raise agreed_cancel(max(cancels))
