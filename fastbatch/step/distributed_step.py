"""A training step that several ranks share."""

import math
import warnings
import zlib
from collections.abc import Callable
from functools import reduce
from operator import or_
from typing import Any

import torch
from fastai.callback.core import CancelBackwardException
from fastai.callback.training import GradientAccumulation
from torch import Tensor

from fastbatch.data.epoch_iterator import EpochIterator
from fastbatch.distributed.agreement import checksum
from fastbatch.distributed.communicator import agreed_cancel, cancel_code
from fastbatch.distributed.gradients import GradientReducer
from fastbatch.step.doubts import Doubt
from fastbatch.step.extra_backward import not_intercepted
from fastbatch.step.losses import Reduction
from fastbatch.step.parts import Added, Part, combine
from fastbatch.step.weighted_step import Step, items_of
from fastbatch.utils.parameters import named_parameters
from fastbatch.utils.patches import patched

_BACKWARD = cancel_code(CancelBackwardException())
#: The bits of what a rank tells the others in the meeting of a step, in the order of `DistributedStep._flags`.
_IS_SUM, _HAS_LOSS, _MAY_CANCEL_LATE, _READS_GRADIENTS, _GATHERS, _HAS_SAMPLE, _OWN_BACKWARD = 1, 2, 4, 8, 16, 32, 64
_CLAMPED = 128


class EmptyStepError(Exception):
    """Every item of the global batch was skipped. One process would not have seen this batch at all."""


def _part_in(row: list[float]) -> Part:
    """From what a rank has told in the meeting of a step."""
    rows, weight, loss, added, flags, terms, _, _, factors = row
    is_sum, clamped = bool(int(flags) & _IS_SUM), bool(int(flags) & _CLAMPED)
    return Part(rows, weight, loss, is_sum, added, Added(int(terms)), factors, clamped)


def holds_gradients(learn: Any) -> bool:
    """Whether gradients have been accumulated, and so not averaged, since the last optimizer step."""
    return any(isinstance(cb, GradientAccumulation) and vars(cb).get("count") for cb in learn.cbs)


class DistributedStep(Step):
    """The ranks meet once, just before backward: to add up the loss and its weights, and to hear of cancellations.

    They meet a second time, just before the optimizer, only if the user has code that could cancel in between.
    """

    divided = True

    def __init__(
        self, learn: Any, reduction: Reduction, reducer: GradientReducer, turn: EpochIterator, lockstep: bool
    ) -> None:
        super().__init__(learn, reduction, items_of(turn))
        self.comm, self.reducer = reducer.comm, reducer
        self.late, self.reads_gradients = self.handlers.may_cancel_late, self.handlers.read_gradients
        self.lockstep = lockstep  # the forward pass is itself a collective
        self.ranks, self.growth = self.comm.world, turn.layout.shard.global_bs(1)
        self.idle = turn.step_info is not None and turn.step_info.idle
        self.last_loss = learn.loss
        self.met = False
        self.largest = 0  # slice, once the ranks have met before the forward pass
        self.own: Part | None = None  # what the pieces of this rank's slice make
        self.params: list[Any] = []

    @property
    def part(self) -> Part:
        return self.own or super().part

    def pieces(self, size: int, rows: int) -> int:
        return super().pieces(size, max(rows, self.largest) if self.lockstep else rows)

    def _extra_sync(self, where: str, values: list[float]) -> list[list[float]]:
        synced = self.comm.sync(where, values)
        if synced.cancel:
            self.met, self.late = True, False
            synced.follow()
        return synced.values

    def before_forward(self, rows: int) -> None:
        """An extra meeting, for steps that need the size of the whole, or all ranks, before the forward pass."""
        with patched(self.learn, pred=None):  # it is the last batch's
            own = self.measure(rows)
        parts = [
            Part(row[0], row[1]) for row in self._extra_sync("the start of a training step", [own.rows, own.weight])
        ]
        self.whole, self.largest = combine(parts), int(max(part.rows for part in parts))
        if self.reduction.gathers:
            self._check_gathering([int(part.rows) for part in parts])

    def _check_gathering(self, sizes: list[int]) -> None:
        advice = "Use drop_last=True, and a global batch that the number of ranks divides."
        if any(sizes) and not all(sizes):
            raise ValueError(
                f"The loss communicates between ranks, and this batch gives them {sizes} items, so it would take in "
                f"the stand-in batch of a rank that has none. {advice}"
            )
        if len(set(sizes)) > 1 and not self.reduction.warned_of_sizes:
            self.reduction.warned_of_sizes = True
            warnings.warn(
                f"The loss communicates between ranks, and this batch gives them {sizes} items. Ranks are weighted "
                f"alike, as in DistributedDataParallel, and all_gather fails on unequal sizes. {advice}",
                stacklevel=2,
            )

    def open(self, rows: int) -> None:
        self.in_micro_batches = True
        if not self.largest:
            self.before_forward(rows)

    def sync_for_backward(self, part: Part) -> Part:
        weights = checksum(named_parameters(self.learn).values())
        rows = self._extra_sync("a callback's call of backward", [part.rows, part.weight, weights])
        if not all(math.isclose(row[2], rows[0][2], rel_tol=1e-7) or not math.isfinite(row[2]) for row in rows):
            raise RuntimeError(
                "A callback calls backward while the ranks hold different weights, so it has changed them by what "
                "one rank alone has seen or drawn. Take the gradient from `p.grad` after backward, which holds that "
                "of the whole batch, and not from torch.autograd.grad; draw noise from a generator with a fixed seed."
            )
        return combine([Part(row[0], row[1]) for row in rows])

    def add_up_gradients(self) -> None:
        self.reducer.add_up(list(named_parameters(self.learn).values()))

    def _flags(self) -> int:
        has_loss = self.own is not None or (self.loss is not None and not self.in_micro_batches)
        states = (
            *(self.part.is_sum, has_loss, self.late, self.reads_gradients, self.reduction.gathers),
            *(self.loss is not None and self.loss.sampled, self.extra.in_micro_batches, self.part.clamped),
        )
        return sum(state << place for place, state in enumerate(states))

    def sync(self, cancel: int = 0) -> int:
        """The meeting of the step. Sets `whole` and the learner's loss, and returns the widest cancellation."""
        part, learn, self.met = self.part, self.learn, True
        everything = list(named_parameters(learn).values())
        self.params = [p for p in everything if p.requires_grad]
        frozen = zlib.crc32(bytes(p.requires_grad for p in everything))
        values = [part.rows, part.weight, float(part.loss), float(part.added), self._flags(), part.terms, frozen]
        synced = self.comm.sync("a training step", [*values, self.reduction.doubt, part.factors], cancel)
        rows = synced.values
        flags = [int(row[4]) for row in rows]
        anyone = reduce(or_, flags)
        self.late = synced.cancel <= _BACKWARD and bool(anyone & _MAY_CANCEL_LATE)
        self.reads_gradients, self.extra.in_micro_batches = (
            bool(anyone & _READS_GRADIENTS),
            bool(anyone & _OWN_BACKWARD),
        )
        if doubt := int(max(row[7] for row in rows)):
            self.reduction.warn(Doubt(doubt))
        if all(own & _HAS_LOSS for own in flags):
            self.set_whole(combine([_part_in(row) for row in rows]))
            learn.loss = torch.full_like(learn.loss.detach(), self.whole.loss + self.whole.added)
        else:  # cancelled before some rank had a loss: in one process, too, the last one would still stand
            learn.loss = self.last_loss
        if not synced.cancel and len({row[6] for row in rows}) > 1:
            raise RuntimeError("The ranks have frozen different layers. Call freeze and unfreeze on every rank.")
        if not synced.cancel and not self.whole.rows:
            learn.loss = self.last_loss
            raise EmptyStepError
        if not synced.cancel:
            if self.reducer.frozen not in (None, frozen) and holds_gradients(learn):
                self.reducer.flush([p for p in everything if not p.requires_grad])
            self.reducer.frozen = frozen
            if anyone & _GATHERS:
                self.reduction.gathers = True
                self._check_gathering([int(row[0]) for row in rows])
            elif anyone & _HAS_SAMPLE and not doubt:
                self._compare_samples()
        return synced.cancel

    def _compare_samples(self) -> None:
        """Probe the loss on this rank's rows together with the next rank's."""
        sampled, rank = self.loss is not None and self.loss.sampled, self.comm.rank
        samples = self.comm.all_gather_object("the check of the loss", self.reduction.sample if sampled else None)
        others = [sample for sample in samples[rank + 1 :] + samples[:rank] if sample is not None]
        if sampled:
            self.reduction.compare(self.learn, self.count(), others[:1])

    def backward(self, inner: Callable[[], None]) -> None:
        """In place of the learner's backward, when the batch is not in pieces."""
        if cancel := self.sync():
            raise agreed_cancel(cancel)
        learn, unweighted = self.learn, self.learn.loss_grad

        def run(loss: Tensor) -> None:
            learn.loss_grad = loss
            with not_intercepted():
                inner()

        try:
            if self._keeps_gradients_local:
                run(self.weighted_loss())
            else:
                self.reducer.backward(self.params, self.weighted_loss(), run)
        finally:
            learn.loss_grad = unweighted

    def close(self, own: Part, cancelled: bool) -> bool:
        self.own = own
        cancel = self.sync(_BACKWARD if cancelled else 0)
        if cancel > _BACKWARD:
            raise agreed_cancel(cancel)
        return bool(cancel)

    def reduce(self) -> None:
        if not self._keeps_gradients_local:
            with not_intercepted():
                self.reducer.backward(self.params, None, Tensor.backward)

    @property
    def _keeps_gradients_local(self) -> bool:
        """Accumulated gradients are averaged only before the optimizer, unless a callback may look at them."""
        return self.accumulating and not self.reads_gradients

    def before_optimizer(self, cancel: int = 0) -> int:
        """The second meeting, if there is to be one. Returns the widest cancellation."""
        if not self.late:
            return cancel
        self.late = False
        return self.comm.sync("the optimizer step", cancel=cancel).cancel

    def announce(self, cancel: int) -> int:
        """Tell the others that this rank has cancelled the backward, the step or the batch. Returns the widest."""
        return self.before_optimizer(cancel) if self.met else self.sync(cancel)
