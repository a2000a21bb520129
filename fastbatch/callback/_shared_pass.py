"""One training or validation pass that the ranks share."""

import warnings
from contextlib import ExitStack
from functools import partial
from typing import Any

from fastbatch import _private, nested
from fastbatch.callback._hooks import Hooks, Inner
from fastbatch.data.passes import Pass
from fastbatch.distributed import agreement
from fastbatch.distributed.gradients import Averager
from fastbatch.distributed.metrics import Record, Tally
from fastbatch.distributed.sync_bn import converted_layers, synchronised, without_stand_ins
from fastbatch.distributed.team import CANCELS, Team, agreed_cancel, cancel_code
from fastbatch.parameters import named_parameters
from fastbatch.patches import patched
from fastbatch.step.losses import Reduction
from fastbatch.step.shares import tolerating_one_item
from fastbatch.step.team_step import EmptyStepError, TeamStep, may_cancel_late


class _SharedPass:
    training: bool
    plan: Pass
    tally: Tally

    def __init__(self, hooks: Hooks, team: Team, where: str) -> None:
        self.hooks, self.learn, self.team, self.where = hooks, hooks.learn, team, where
        self.running = False

    def run(self, body: Inner) -> None:
        """The body of the pass, on rank 0's plan."""
        dl, team = self.learn.dl, self.team
        pinned = _private.pinned_order(dl.feed.source.dl)
        start = dl.feed.clock.get_state(), pinned, self.learn.train_iter
        # A rank that cancels after its optimizer step has counted one step less than the others.
        state, order, self.learn.train_iter = team.from_first(self.where, lambda: start)
        dl.feed.clock.set_state(state)
        if pinned is not None and order is not None:
            pinned[:] = order  # `get_preds` sorts by this list afterwards
        self.plan = dl.plan_pass(self.hooks.first_turn if self.training else 0)
        layout, role = self.plan.layout, "training" if self.training else "validation"
        facts = {"batch size": layout.bs, "drop_last": layout.drop_last, "order": self.plan.digest}
        facts["cache setting"] = bool(dl.feed.options.cache)
        agreement.require_same(team, self.where, {(role, what): value for what, value in facts.items()})
        if dl.feed.options.cache:
            self.plan.share_cache(partial(team.exchange, self.where))
        self.tally = Tally(self.learn, self.training)
        with patched(self, running=True):
            body()
        self._finish()

    def _finish(self) -> None:
        feed = self.plan.feed
        self.settle()
        reports = self.team.exchange(f"the end of {self.where}", (self.plan.lost, list(feed.ledger.items.values())))
        self.plan.lost = [position for lost, _ in reports for position in lost]
        self.plan.settle_order()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the rank that met an item has said so
            feed.ledger.add((bad for _, found in reports for bad in found), feed.options.max_bad_items)

    def settle(self) -> None:
        """Add to the metrics what has not been exchanged yet."""

    def compare_values(self) -> None:
        """Log rank 0's values everywhere, so that callbacks decide alike whatever a metric does."""
        recorder = vars(self.learn).get("recorder")
        if recorder is None or not hasattr(self, "tally") or not self.tally.metrics:
            return
        values = self.team.exchange(f"the end of {self.where}", nested.detached(list(recorder.log)[1:]))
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
    step: TeamStep

    def __init__(
        self, hooks: Hooks, team: Team, where: str, averager: Averager, reduction: Reduction, sync_bn: bool
    ) -> None:
        super().__init__(hooks, team, where)
        self.averager, self.reduction, self.sync_bn = averager, reduction, sync_bn
        self.converted = converted_layers(self.learn.model)
        self.forward_is_collective = sync_bn or bool(self.converted)
        self._unsent: list[Record] = []
        self._late: tuple[int, bool] = (0, False)

    def one_batch(self, inner: Inner, batch: Any) -> None:
        """One step, on this rank's slice."""
        learn, task = self.learn, self.plan.task
        assert task is not None
        if self._late[0] != len(learn.cbs):
            self._late = len(learn.cbs), may_cancel_late(learn)
        self.step = TeamStep(learn, self.reduction, self.averager, self.plan, self._late[1], self.forward_is_collective)
        with patched(self.hooks, step=self.step), self.tally.recording(task.index) as record:
            try:
                inner(task.index, batch)
            except EmptyStepError:
                return
            finally:
                if self.tally.metrics:
                    self._unsent.append(Record(task.index) if task.idle else record)
        if self.tally.needs_batches:
            self.settle()

    def compute(self, inner: Inner) -> None:
        """Forward, loss and update."""
        learn, rows = self.learn, self.step.count()
        with ExitStack() as stack:
            stack.enter_context(self.step.watching())
            stack.enter_context(self.step.counting_whole_batches())
            if self.forward_is_collective:  # a rank that has cancelled would never join it
                self.step.before_forward(rows)
                stack.enter_context(without_stand_ins(self.converted, lambda: self.step.idle))
            if self.sync_bn:
                stack.enter_context(synchronised(learn.model, self.team.data_group, lambda: self.step.idle))
            elif rows == 1:
                stack.enter_context(tolerating_one_item(learn.model))
            inner()

    def settle(self) -> None:
        if hasattr(self, "tally") and self.tally.metrics:
            everyone = self.team.exchange("the training metrics", self._unsent)
            self._unsent = []
            for index in sorted({record.index for records in everyone for record in records}):
                slices = [record for records in everyone for record in records if record.index == index]
                self.tally.absorb(slices, slices=True, device=self.team.device)

    def _finish(self) -> None:
        super()._finish()
        agreement.require_same_weights(self.team, named_parameters(self.learn).values())


class SharedValidation(_SharedPass):
    """In each turn every rank runs one batch, and then all add up the results in the order of the plan."""

    training = False

    def one_batch(self, inner: Inner, batch: Any) -> None:
        """One turn. `batch` is None if it holds nothing for this rank."""
        task, sliced, cancel = self.plan.task, self.plan.layout.sliced, 0
        assert task is not None
        with self.tally.recording(task.index) as record:
            try:
                if batch is not None:
                    inner(task.index, batch)
            except CANCELS as error:
                cancel = cancel_code(error)
        records, cancels = zip(*self.team.exchange(f"a batch of {self.where}", (record, cancel)), strict=True)
        # One process would have stopped at the batch that was cancelled, and never seen those after it.
        last = len(records) if sliced else next((rank + 1 for rank, code in enumerate(cancels) if code), len(records))
        self.tally.absorb(list(records[:last]), sliced, self.team.device)
        if any(cancels):
            raise agreed_cancel(max(cancels))
