"""Weighting each part of a batch so that the gradients add up to those of the whole."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from fastai.callback.core import CancelBatchException
from fastai.callback.training import GradientAccumulation
from torch import Tensor, nn

from fastbatch import compat
from fastbatch.data.epoch_iterator import EpochIterator
from fastbatch.data.sources.stock import inherits
from fastbatch.distributed.gradients import nothing_of
from fastbatch.step.doubts import Doubt
from fastbatch.step.extra_backward import ExtraBackwards
from fastbatch.step.library_losses import denominator
from fastbatch.step.losses import Reduction
from fastbatch.step.part_loss import PartLoss, scale_later
from fastbatch.step.parts import Added, Part
from fastbatch.utils import nested
from fastbatch.utils.patches import patched


def items_of(turn: EpochIterator | None) -> int | None:
    """How many items the loader has put in the current batch, if it is ours and has built it."""
    if turn is None or turn.step_info is None or not turn.dl_state.source.in_workers:
        return None
    return 2 if turn.step_info.idle else turn.step_info.loaded


class Step:
    """One batch in one process. `DistributedStep` extends it to the batch of all ranks."""

    ranks = 1  # gradients are later averaged over this many
    growth = 1  # the global batch as a multiple of `bs`, in which `GradientAccumulation` counts too
    idle = False  # the learner's batch is a stand-in, and counts for nothing
    divided = False  # the learner's batch is not the whole

    def __init__(self, learn: Any, reduction: Reduction, items: int | None = None) -> None:
        reduction.start_step(learn)
        self.learn, self.reduction, self.handlers = learn, reduction, reduction.handlers
        self.items = items  # in the learner's batch, as far as the loader tells
        self.whole = Part()
        self.loss: PartLoss | None = None  # of the part that was run last
        self.extra = ExtraBackwards(self)
        self.event: str | None = None  # whose callbacks are running
        self.in_micro_batches = self._watching = False
        self.accumulator: Any = None

    @property
    def part(self) -> Part:
        """The part that was run last."""
        return Part() if self.loss is None else self.loss.part

    def count(self) -> int:
        """The items in the learner's batch."""
        return nested.count_items((*self.learn.xb, *self.learn.yb), self.items)

    def infer(self, rows: int) -> Part:
        """The learner's batch of so many items, by what is known of the loss function."""
        learn, reduction = self.learn, self.reduction
        if self.idle:
            return Part()
        if self.handlers.declared is not None:
            return Part(rows, rows)
        if reduction.gathers:  # it was written for DistributedDataParallel, which weights all ranks alike
            return Part(rows, 1)
        return Part(rows, denominator(learn.loss_func, learn.yb, rows), is_sum=reduction.is_sum)

    def measure(self, rows: int) -> Part:
        """The learner's batch of so many items, before its loss is known."""
        declared = None if self.idle else self.handlers.declared
        weight = None if declared is None else declared.estimate(self.learn)
        return self.infer(rows) if weight is None else Part(rows, weight)

    def pieces(self, size: int, rows: int) -> int:
        """Into how many pieces of at most `size` to cut `rows`."""
        return -(-rows // size)

    def open(self, rows: int) -> None:
        """Learn the size of the whole, of which this process has `rows`, before any piece is run."""
        self.in_micro_batches = True
        with patched(self.learn, pred=None):  # it is the last batch's
            self.whole = self.measure(rows)

    def close(self, own: Part, cancelled: bool) -> bool:
        """All pieces have run, and make `own`. Returns whether backward counts as cancelled."""
        self.set_whole(own)
        return cancelled

    def set_whole(self, whole: Part) -> None:
        """All parts have their loss, and make `whole`."""
        self.whole = whole
        if whole.terms == Added.BY_ROWS | Added.AS_THE_LOSS:
            self.reduction.warn(Doubt.MIXED_TERMS)
        elif math.isnan(whole.factors):
            self.reduction.warn(Doubt.IN_CALLBACK if self.handlers.declared is None else Doubt.MIXED_TERMS)

    def reduce(self) -> None:
        """Bring in the gradients of other processes."""

    def sync_for_backward(self, part: Part) -> Part:
        """The whole of which `part` is this rank's, for a callback's backward."""
        return part

    def add_up_gradients(self) -> None:
        """Give every rank the sum of all ranks' gradients."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Call `note_loss` ahead of every callback's `after_loss`, and follow what the user's callbacks then do."""
        if self._watching:
            yield
            return
        fire, users = compat.loop_method(self.learn, "event"), self.handlers.events

        def event(name: str) -> None:
            if self.event is not None:  # a callback is running some of the loop itself
                fire(name)
                return
            if has_loss := name == "after_loss" and len(self.learn.yb) > 0:
                self.note_loss()
            try:
                with self.running_users_code(name) if name in users else nullcontext():
                    fire(name)
            finally:
                if has_loss and self.loss is not None:
                    self.loss.note_additions()
            is_declared = has_loss and self.handlers.declared is not None
            if self.loss is not None and (is_declared or (name in users and name in ("after_loss", "before_backward"))):
                self.loss.review()

        with patched(self.learn, **{compat.LOOP_METHODS["event"]: event}), patched(self, _watching=True):
            yield

    @contextmanager
    def running_users_code(self, event: str) -> Iterator[None]:
        """A block in which callbacks run, and may call backward."""
        with patched(self, event=event), self.extra.intercepted():
            yield

    def note_loss(self) -> None:
        """Measure the part that has just been run."""
        self.loss = PartLoss(self)
        self.extra.check_losses()
        self.reduction.has_trained |= bool(self.divided and self.learn.training)

    def weighted_loss(self) -> Tensor:
        """What this part backpropagates."""
        if self.loss is None or not self.part.rows:
            return nothing_of(nested.tensors(self.learn.pred))  # SyncBatchNorm's backward is a collective
        loss: Tensor = self.learn.loss_grad.as_subclass(Tensor) * (self.ranks * self.loss.factor())
        return loss

    def _accumulators(self) -> list[Any]:
        found = (cb for cb in self.learn.cbs if isinstance(cb, GradientAccumulation) and cb.run)
        return [cb for cb in found if inherits(cb, GradientAccumulation, "after_loss", "before_step")]

    @contextmanager
    def counting_whole_batches(self) -> Iterator[None]:
        """Make `GradientAccumulation` count the whole batch. Its own count is of the part, and differs by rank."""
        self.accumulator = next(iter(self._accumulators()), None) if self.learn.training else None
        if (cb := self.accumulator) is None:
            yield
            return

        def before_step() -> None:
            cb.count = cb.count + int(self.whole.rows) if self.accumulating else 0
            if cb.count:
                raise CancelBatchException

        with patched(cb, after_loss=self.scale_for_accumulation, before_step=before_step):
            yield

    def scale_for_accumulation(self) -> None:
        """In place of `GradientAccumulation.after_loss`."""
        if self.accumulator is not None:
            target = self.accumulator.n_acc * self.growth
            about = self.count() * self.ranks  # for torch.autograd.grad, before the ranks have met
            self.learn.loss_grad = scale_later(self.learn.loss_grad, lambda: (self.whole.rows or about) / target)

    @property
    def accumulating(self) -> bool:
        """Whether this batch ends without an optimizer step."""
        cb = self.accumulator
        return cb is not None and bool(cb.count + self.whole.rows < cb.n_acc * self.growth)


@contextmanager
def tolerating_one_item(model: nn.Module) -> Iterator[None]:
    """Let BatchNorm use its running statistics where a part of one item gives it a single value per channel."""
    switched: list[nn.Module] = []

    def switch(module: nn.Module, args: tuple[Any, ...]) -> None:
        if module.training and args[0].numel() == args[0].shape[1]:
            switched.append(module.eval())

    with ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d):
                stack.enter_context(module.register_forward_pre_hook(switch))
        try:
            yield
        finally:
            for module in switched:
                module.train()
