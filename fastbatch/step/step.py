"""Leading one batch through the weighted or the gathered way: the ranks' sync, backward, and cancellations."""

import math
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from enum import IntFlag, auto
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

import torch
from fastai.callback.core import CancelBackwardException
from fastai.callback.training import GradientAccumulation
from torch import Tensor

from fastbatch.data.epoch_iterator import EpochIterator
from fastbatch.distributed.communicator import CANCELS, SingleProcessCommunicator, agreed_cancel, cancel_code
from fastbatch.distributed.gradients import GradientReducer, parameters_in_graph
from fastbatch.distributed.local import is_local
from fastbatch.output import say
from fastbatch.step.callback_backward import CallbackBackward
from fastbatch.step.gathered import Gathered
from fastbatch.step.handlers import Handlers
from fastbatch.step.parts import Part, combine
from fastbatch.step.way import EmptyStepError, Refusal, Way
from fastbatch.step.weighted import Weighted
from fastbatch.utils.packages import package_of
from fastbatch.utils.parameters import named_parameters
from fastbatch.utils.patches import patched

CANCEL_BACKWARD = cancel_code(CancelBackwardException())
_REFUSALS = [None, *Refusal]  # a refusal is sent as its index here


class StepFlags(IntFlag):
    """The yes-or-no fields of a `StepMessage`, which travel in one number. The first three are those of a `Part`."""

    IS_SUM = auto()
    CLAMPED = auto()
    ADDS_TERM = auto()
    HAS_LOSS = auto()  # the rank has computed its loss; it may have been cancelled before that
    MAY_CANCEL_LATE = auto()  # so all ranks must sync again before the optimizer
    MAY_READ_GRADIENTS = auto()  # so even accumulated gradients must be averaged now
    NO_OVERLAP = auto()  # so all ranks must finish backward before they average any gradient
    LOSS_ON_GPU = auto()  # so it is left out of the message, and all ranks add up their losses on their devices
    CALLBACK_BACKWARD = auto()  # a callback has called backward in a micro-batch
    AGAIN = auto()  # the rank has run out of memory after the gather, so all must start the batch again


class StepMessage(NamedTuple):
    """What each rank tells the others before backward. Fields without a comment are those of its slice's `Part`."""

    rows: float
    weight: float
    loss: float
    added_loss: float
    flags: float  # `StepFlags`
    frozen: float  # a checksum of which parameters are frozen
    refusal: float  # an index in `_REFUSALS`

    def has(self, flag: StepFlags) -> bool:
        """Whether the rank has set `flag`."""
        return bool(int(self.flags) & flag.value)

    def to_part(self) -> Part:
        """Return the rank's slice."""
        flags = map(self.has, (StepFlags.IS_SUM, StepFlags.CLAMPED, StepFlags.ADDS_TERM))
        return Part(self.rows, self.weight, self.loss, self.added_loss, *flags)


def has_accumulated_gradients(learn: Any) -> bool:
    """Whether gradients have been accumulated, and so not averaged, since the last optimizer step."""
    return any(isinstance(cb, GradientAccumulation) and vars(cb).get("count") for cb in learn.cbs)


@contextmanager
def _scaled_rates(opt: Any, factor: float) -> Iterator[None]:
    """Scale the learning rates inside the block only, so that schedules never see a scaled rate and compound it."""
    rates = [h["lr"] for h in opt.hypers]
    opt.set_hyper("lr", [rate * factor for rate in rates])
    try:
        yield
    finally:
        opt.set_hyper("lr", rates)


class Step:
    """One rank's part in one batch. Without a `reducer` it is the only rank, and just micro-batches divide the batch.

    The ranks sync once, just before backward, to add up their losses and weights and to learn of cancellations.
    Reading a loss from a GPU would wait for the forward pass, so those are added up on the GPUs, alongside backward.
    They sync again just before the optimizer only if the user has code that could cancel in between.
    """

    def __init__(
        self,
        learn: Any,
        handlers: Handlers,
        iterator: EpochIterator | None,
        said: set[str],  # the subjects of what the user is told only once
        reducer: GradientReducer | None = None,
        forward_syncs: bool = False,  # the forward pass is itself a collective, as with SyncBatchNorm
        why_gather_inputs: str | None = None,  # on any rank
        lr_factor: float = 1.0,  # of `scale_lr`
    ) -> None:
        self.learn, self.handlers, self.iterator, self.said = learn, handlers, iterator, said
        self.reducer, self.forward_syncs, self.lr_factor = reducer, forward_syncs, lr_factor
        self.comm = SingleProcessCommunicator() if reducer is None else reducer.comm
        self.way = self._choose_way(handlers.why_gather_inputs or why_gather_inputs)
        self.event: str | None = None  # the event in which the user's code is running now
        self.in_micro_batches = False
        self.micro_update: Callable[[], None] | None = None  # what a micro-batch does in place of the update
        self.callback_backward = CallbackBackward(learn, reducer)
        self.largest_slice = 0  # known only if the ranks have synced before the forward pass
        self.flags = StepFlags(0)  # those that any rank has set in the sync
        self._has_synced = self._second_sync_due = False
        self._previous_loss = vars(learn).get("loss")
        self._trainable: list[Any] = []
        self._loss_sum: Callable[[], Tensor] | None = None  # gives the loss of the whole, once the ranks have synced

    def _choose_way(self, why_gather_inputs: str | None) -> Way:
        args = self.learn, self.handlers, self.comm, self.iterator
        predicting = vars(self.learn).get("gather_preds")
        needs_loss = predicting is None or predicting.with_loss
        if why := why_gather_inputs or (needs_loss and self.handlers.why_gather):
            is_checked = predicting is not None or "gathering" in self.said
            return Gathered(*args, why=why, with_inputs=why_gather_inputs is not None, is_checked=is_checked)
        return Weighted(*args)

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Surround the forward pass, the loss and the update. `before_batch` may have changed the loss function."""
        before, self.handlers = self.handlers, self.handlers.refreshed(self.learn)
        if self.handlers is not before and not self.way.with_inputs:
            self.way = self._choose_way(None)
        with self.way.computing():
            yield

    def fire(self, run_callbacks: Callable[[str], None], event: str) -> None:
        """Fire one of the learner's events."""
        if self.event is not None:  # a callback is running some of the loop itself
            run_callbacks(event)
            return
        with self.way.around(event), self.running_users_code(event) if event in self.handlers.events else nullcontext():
            run_callbacks(event)

    @contextmanager
    def running_users_code(self, event: str) -> Iterator[None]:
        """Mark a block in which the user's code runs, and give any backward pass in it the gradient of the whole."""
        outer, self.event = self.event, event
        if event in ("after_cancel_step", "after_step"):  # one rank alone may now run the model, as for a log
            self.way.model_sees_a_part = False
        try:
            with self.callback_backward.intercepted(self.way, event, self.in_micro_batches):
                yield
        except CANCELS as cancel:
            if getattr(cancel, "agreed", False):  # the rank that cancelled has spent the step's sync on that call's
                self._has_synced, self._second_sync_due = True, False
            raise
        finally:
            self.event = outer

    # The update. Each `inner` is the learner's own method.

    def update(self, inner: Callable[[], None]) -> None:
        """Run backward and the optimizer, with their events. A micro-batch only adds its gradients."""
        (self.micro_update or inner)()

    def backward(self, inner: Callable[[], None]) -> None:
        """Sync, run backward, and average the gradients. Micro-batches sync and average after the last of them."""
        if self.reducer is None or self.in_micro_batches or self.event is not None or is_local():
            inner()
            return
        if cancel := self.sync():
            self.receive_loss()
            raise agreed_cancel(cancel)
        loss = self.way.loss_to_backpropagate()

        def run(loss: Tensor) -> None:
            with patched(self.learn, loss_grad=loss), self.way.backpropagating():
                inner()

        if self._keeps_gradients_local:
            run(loss)
        else:
            overlap = self.way.may_overlap and StepFlags.NO_OVERLAP not in self.flags
            self.reducer.backward(self._trainable, loss, run, overlap)
        self.receive_loss()

    def optimize(self, inner: Callable[[], None]) -> None:
        """Step the optimizer, unless some rank has cancelled since backward."""
        if self.reducer is None or is_local():
            inner()
            return
        if cancel := self.sync_before_optimizer():
            raise agreed_cancel(cancel)
        opt = self.learn.opt
        # An optimizer of the user's may run a second backward pass, as SAM does.
        is_known = all(package_of(type(each)) in ("fastai", "torch") for each in (opt, vars(opt).get("opt", opt)))
        users_code = nullcontext() if is_known else self.running_users_code("the optimizer")
        with users_code, nullcontext() if self.lr_factor == 1 else _scaled_rates(opt, self.lr_factor):
            inner()

    # The sync of every step

    def _may_reorder_collectives(self, part: Part) -> bool:
        """Whether this rank could start averaging a bucket at another place among the collectives of backward.

        Ranks must start all collectives in one order. The gradient of a parameter that a rank has not used is ready
        at once, ahead of SyncBatchNorm's collectives, while on the other ranks it may come after them.
        """
        if not self.forward_syncs or self.in_micro_batches:
            return False
        reached = parameters_in_graph(self.learn.loss_grad, self._trainable) if part.weight else None
        return reached is None or not set(map(id, self._trainable)) <= reached

    def _message(self, frozen: int, again: bool) -> StepMessage:
        way, has_loss = self.way, self.way.has_loss and not again
        part = way.part() if has_loss else Part()
        on_gpu = isinstance(part.loss, Tensor) and part.loss.is_cuda
        flags = {
            StepFlags.IS_SUM: part.is_sum,
            StepFlags.CLAMPED: part.clamped,
            StepFlags.ADDS_TERM: part.adds_term,
            StepFlags.HAS_LOSS: has_loss,
            StepFlags.MAY_CANCEL_LATE: self.handlers.may_cancel_late,
            StepFlags.MAY_READ_GRADIENTS: self.handlers.may_read_gradients,
            StepFlags.NO_OVERLAP: not way.may_overlap or self._may_reorder_collectives(part),
            StepFlags.LOSS_ON_GPU: on_gpu,
            StepFlags.CALLBACK_BACKWARD: self.callback_backward.in_micro_batches,
            StepFlags.AGAIN: again,
        }
        losses = (0.0, 0.0) if on_gpu else (float(part.loss), float(part.added_loss))
        set_flags = sum(flag for flag, is_set in flags.items() if is_set)
        return StepMessage(part.rows, part.weight, *losses, set_flags, frozen, _REFUSALS.index(way.refusal))

    def sync(self, cancel: int = 0, again: bool = False) -> int:
        """Exchange `StepMessage`s, start to add up the losses, and return the widest cancellation."""
        learn, way, self._has_synced = self.learn, self.way, True
        params = list(named_parameters(learn).values())
        self._trainable = [p for p in params if p.requires_grad]
        frozen = zlib.crc32(bytes(p.requires_grad for p in params))
        synced = self.comm.sync("a training step", self._message(frozen, again), cancel)
        messages = [StepMessage(*row) for row in synced.values]
        self.flags = StepFlags(reduce(or_, (int(m.flags) for m in messages)))
        self._second_sync_due = synced.cancel <= CANCEL_BACKWARD and StepFlags.MAY_CANCEL_LATE in self.flags
        if StepFlags.AGAIN in self.flags:
            self._has_synced = synced.cancel > CANCEL_BACKWARD
            return synced.cancel
        if all(m.has(StepFlags.HAS_LOSS) for m in messages):
            parts = [m.to_part() for m in messages]
            whole = way.whole = way.combine(parts)
            if StepFlags.LOSS_ON_GPU in self.flags:
                self._send_loss(parts)
            elif not learn.loss.ndim:
                learn.loss = torch.full_like(learn.loss.detach(), whole.loss + whole.added_loss)
        else:  # cancelled before some rank had a loss: in one process, too, the previous one would remain
            learn.loss = self._previous_loss
        way.refusal = way.refusal or _REFUSALS[int(max(m.refusal for m in messages))]
        self.raise_refusal()
        if synced.cancel:
            return synced.cancel

        if len({m.frozen for m in messages}) > 1:
            raise RuntimeError("The ranks have frozen different layers. Call freeze and unfreeze on every rank.")
        if not way.whole.rows:
            self.receive_loss()
            learn.loss = self._previous_loss
            raise EmptyStepError
        if self.reducer is not None:
            if self.reducer.frozen not in (None, frozen) and has_accumulated_gradients(learn):
                self.reducer.average([p for p in params if not p.requires_grad], "accumulated gradients")
            self.reducer.frozen = frozen
        return 0

    def raise_refusal(self) -> None:
        """Stop if the batch cannot be divided. Otherwise say, once, why it is gathered."""
        way = self.way
        if way.refusal is not None:
            raise ValueError(way.refusal.value)
        if isinstance(way, Gathered) and way.divided and way.has_loss and "gathering" not in self.said:
            self.said.add("gathering")
            say(f"{way.advice} LossWeightCallback() declares a mean over items, which saves that.", mid_pass=True)

    def _send_loss(self, parts: list[Part]) -> None:
        """Start to add up what each rank's slice contributes to the loss of the whole, which `parts` make up."""
        parts = [replace(part, loss=0.0, added_loss=0.0) for part in parts]
        parts[self.comm.rank] = self.way.part()
        own, dtype = combine(parts), torch.promote_types(self.learn.loss.dtype, torch.float32)
        device = self.learn.loss.device
        term = torch.zeros((), dtype=dtype, device=device) + own.loss + own.added_loss
        self._loss_sum = self.comm.start_sum("the loss of a training step", term.to(device, dtype).view(()))

    def receive_loss(self) -> None:
        """Put the loss of the whole in `learn.loss`, if the ranks are adding it up."""
        if self._loss_sum is not None:
            self.learn.loss = torch.empty_like(self.learn.loss.detach()).copy_(self._loss_sum())
            self._loss_sum = None

    @property
    def _keeps_gradients_local(self) -> bool:
        """Whether averaging can wait for the optimizer step: gradients accumulate, and no callback reads them."""
        return self.way.accumulating and StepFlags.MAY_READ_GRADIENTS not in self.flags

    # What only some steps need

    def sync_before_forward(self) -> None:
        """Sync before the forward pass, for a step that needs the size of the whole, or every rank, by then."""
        own = self.way.estimate()
        rows = self.comm.sync("the start of a training step", [own.rows, own.weight]).follow().values
        self.way.whole = combine([Part(row[0], row[1]) for row in rows])
        self.largest_slice = int(max(row[0] for row in rows))

    def count_micro_batches(self, size: int, rows: int) -> int:
        """Return how many micro-batches of at most `size` items to cut `rows` items into."""
        # If the forward pass is a collective, every rank must run it equally often.
        return math.ceil((max(rows, self.largest_slice) if self.forward_syncs else rows) / size)

    def average_gradients(self) -> None:
        """Average the gradients over the ranks, after the last micro-batch."""
        if self.reducer is not None and not self._keeps_gradients_local:
            self.reducer.backward(self._trainable, None, Tensor.backward)

    def sync_before_optimizer(self, cancel: int = 0) -> int:
        """Sync a second time if some rank may have cancelled since the first, and return the widest cancellation."""
        if not self._second_sync_due:
            return cancel
        self._second_sync_due = False
        return self.comm.sync("the optimizer step", cancel=cancel).cancel

    def send_cancel(self, cancel: int) -> int:
        """Send this rank's cancellation to the sync at which the others are waiting, and return the widest."""
        widest = self.sync_before_optimizer(cancel) if self._has_synced else self.sync(cancel)
        self.receive_loss()
        return widest
