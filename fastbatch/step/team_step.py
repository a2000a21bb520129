"""A training step that several ranks share."""

import inspect
import zlib
from collections.abc import Callable
from typing import Any

import torch
from fastai.callback.core import CancelBackwardException
from fastai.callback.training import GradientAccumulation
from torch import Tensor

from fastbatch.data.passes import Pass
from fastbatch.distributed.gradients import Averager
from fastbatch.distributed.team import agreed_cancel, cancel_code
from fastbatch.parameters import named_parameters
from fastbatch.step.losses import Reduction
from fastbatch.step.shares import Part, Step, combine, items_of

_BACKWARD = cancel_code(CancelBackwardException())


class EmptyStepError(Exception):
    """Every item of the global batch was skipped. One process would not have seen this batch at all."""


def may_cancel_late(learn: Any) -> bool:
    """Whether the user has code between backward and the optimizer. fastai's own decides alike on all ranks."""
    handlers = (
        inspect.getattr_static(cb, event, None) for cb in learn.cbs for event in ("after_backward", "before_step")
    )
    return any(f is not None and not str(getattr(f, "__module__", "")).startswith("fastai.") for f in handlers)


def holds_gradients(learn: Any) -> bool:
    """Whether gradients have been accumulated, and so not averaged, since the last optimizer step."""
    return any(isinstance(cb, GradientAccumulation) and vars(cb).get("count") for cb in learn.cbs)


class TeamStep(Step):
    """The ranks meet once, just before backward: to add up the loss and its weights, and to hear of cancellations.

    They meet a second time, just before the optimizer, only if the user has code that could cancel in between.
    """

    def __init__(
        self, learn: Any, reduction: Reduction, averager: Averager, turn: Pass, late: bool, lockstep: bool
    ) -> None:
        super().__init__(learn, reduction, items_of(turn))
        self.team, self.averager, self.late = averager.team, averager, late
        self.lockstep = lockstep  # the forward pass is itself a collective
        self.ranks, self.growth = self.team.world, turn.layout.shard.global_bs(1)
        self.idle = turn.task is not None and turn.task.idle
        self.last_loss = learn.loss
        self.met = False
        self.largest = 0  # slice, once the ranks have met before the forward pass
        self.has_loss = False
        self.params: list[Any] = []

    def pieces(self, size: int, rows: int) -> int:
        return super().pieces(size, max(rows, self.largest) if self.lockstep else rows)

    def note_loss(self) -> None:
        super().note_loss()
        self.has_loss = not self.in_pieces

    def before_forward(self, rows: int) -> None:
        """An extra meeting, for steps that need the size of the whole, or all ranks, before the forward pass."""
        own = self.measure(rows)
        meeting = self.team.meet("the start of a training step", [own.rows, own.weight])
        if meeting.cancel:
            self.met, self.late = True, False
            meeting.follow()
        self.whole = combine([Part(row[0], row[1]) for row in meeting.values])
        self.largest = int(max(row[0] for row in meeting.values))

    def open(self, rows: int) -> None:
        self.in_pieces = True
        if not self.largest:
            self.before_forward(rows)

    def meet(self, cancel: int = 0) -> int:
        """The meeting of the step. Sets `whole` and the learner's loss, and returns the widest cancellation."""
        part, learn, self.met = self.part, self.learn, True
        everything = list(named_parameters(learn).values())
        self.params = [p for p in everything if p.requires_grad]
        frozen = zlib.crc32(bytes(p.requires_grad for p in everything))
        values = [part.rows, part.weight, float(part.loss), part.is_sum, self.has_loss, self.late, frozen]
        values.append(float(part.added))
        meeting = self.team.meet("a training step", values, cancel)
        rows = meeting.values
        self.late = meeting.cancel <= _BACKWARD and any(row[5] for row in rows)
        if all(row[4] for row in rows):
            self.whole = combine([Part(row[0], row[1], row[2], bool(row[3]), row[7]) for row in rows])
            learn.loss = torch.full_like(learn.loss.detach(), self.whole.loss + self.whole.added)
        else:  # cancelled before some rank had a loss: in one process, too, the last one would still stand
            learn.loss = self.last_loss
        if not meeting.cancel and len({row[6] for row in rows}) > 1:
            raise RuntimeError("The ranks have frozen different layers. Call freeze and unfreeze on every rank.")
        if not meeting.cancel and not self.whole.rows:
            learn.loss = self.last_loss
            raise EmptyStepError
        if not meeting.cancel:
            if self.averager.frozen not in (None, frozen) and holds_gradients(learn):
                self.averager.flush([p for p in everything if not p.requires_grad])
            self.averager.frozen = frozen
        return meeting.cancel

    def backward(self, inner: Callable[[], None]) -> None:
        """In place of the learner's backward, when the batch is not in pieces."""
        if cancel := self.meet():
            raise agreed_cancel(cancel)
        learn, unweighted = self.learn, self.learn.loss_grad

        def run(loss: Tensor) -> None:
            learn.loss_grad = loss
            inner()

        try:
            if self.accumulating:
                run(self.weighted_loss())
            else:
                self.averager.backward(self.params, self.weighted_loss(), run)
        finally:
            learn.loss_grad = unweighted

    def close(self, own: Part, cancelled: bool) -> bool:
        self.part, self.has_loss = own, True
        cancel = self.meet(_BACKWARD if cancelled else 0)
        if cancel > _BACKWARD:
            raise agreed_cancel(cancel)
        return bool(cancel)

    def reduce(self) -> None:
        if not self.accumulating:
            self.averager.backward(self.params, None, Tensor.backward)

    def before_optimizer(self, cancel: int = 0) -> int:
        """The second meeting, if there is to be one. Returns the widest cancellation."""
        if not self.late:
            return cancel
        self.late = False
        return self.team.meet("the optimizer step", cancel=cancel).cancel

    def announce(self, cancel: int) -> int:
        """Tell the others that this rank has cancelled the backward, the step or the batch. Returns the widest."""
        return self.before_optimizer(cancel) if self.met else self.meet(cancel)
