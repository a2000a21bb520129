"""Weighting each part of a batch so that the gradients add up to those of the whole."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from fastai.callback.core import CancelBatchException
from fastai.callback.training import GradientAccumulation
from torch import Tensor, nn

from fastbatch import _private, nested
from fastbatch.data.passes import Pass
from fastbatch.data.sources.stock import inherits
from fastbatch.distributed.gradients import nothing_of
from fastbatch.patches import patched
from fastbatch.step.losses import Reduction, denominator


@dataclass(frozen=True)
class Part:
    """A rank's slice, a micro-batch, or the whole that they make."""

    rows: float = 0
    weight: float = 0  # what a mean loss over it divides by
    loss: Any = 0.0
    is_sum: bool = False
    added: Any = 0.0  # to `learn.loss` by callbacks; taken to be a mean over rows


def items_of(turn: Pass | None) -> int | None:
    """How many items the loader has put in the current batch, if it is ours and has built it."""
    if turn is None or turn.task is None or not turn.feed.source.in_workers:
        return None
    return 2 if turn.task.idle else turn.task.loaded


def combine(parts: Sequence[Part]) -> Part:
    """The whole that `parts` make, with the loss that one pass over it would give."""
    rows, weight = sum(p.rows for p in parts), sum(p.weight for p in parts)
    is_sum = any(p.is_sum for p in parts)
    if is_sum or not weight:  # with no weight at all, the loss is NaN here as it is in one pass
        loss = sum(p.loss for p in parts if p.rows)
    else:
        loss = sum(p.loss * (p.weight / weight) for p in parts if p.weight)
    return Part(rows, weight, loss, is_sum, sum(p.added * (p.rows / rows) for p in parts if p.rows))


class _ScaleLater(torch.autograd.Function):
    """Scales a gradient by a factor that is not known until backward."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, factor: Callable[[], float]) -> Tensor:
        ctx.factor = factor
        ctx.set_materialize_grads(False)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None]:
        return None if grad is None else grad * ctx.factor(), None


def _scale_later(loss: Tensor, factor: Callable[[], float]) -> Tensor:
    scaled: Tensor = _ScaleLater.apply(loss.as_subclass(Tensor), factor)
    return scaled


class Step:
    """One batch in one process. `TeamStep` extends it to the batch of all ranks."""

    ranks = 1  # gradients are later averaged over this many
    growth = 1  # the global batch as a multiple of `bs`, in which `GradientAccumulation` counts too
    idle = False  # the learner's batch is a stand-in, and counts for nothing

    def __init__(self, learn: Any, reduction: Reduction, items: int | None = None) -> None:
        self.learn, self.reduction = learn, reduction
        self.items = items  # in the learner's batch, as far as the loader tells
        self.whole, self.part = Part(), Part()
        self.in_pieces = self._watching = False
        self.accumulator: Any = None

    def count(self) -> int:
        """The items in the learner's batch."""
        return nested.count_items((*self.learn.xb, *self.learn.yb), self.items)

    def measure(self, rows: int) -> Part:
        """The learner's batch of so many items, before its loss is known."""
        return Part() if self.idle else Part(rows, denominator(self.learn.loss_func, self.learn.yb, rows))

    def pieces(self, size: int, rows: int) -> int:
        """Into how many pieces of at most `size` to cut `rows`."""
        return -(-rows // size)

    def open(self, rows: int) -> None:
        """Learn the size of the whole, of which this process has `rows`, before any piece is run."""
        self.whole, self.in_pieces = self.measure(rows), True

    def close(self, own: Part, cancelled: bool) -> bool:
        """All pieces have run, and make `own`. Returns whether backward counts as cancelled."""
        self.whole = own
        return cancelled

    def reduce(self) -> None:
        """Bring in the gradients of other processes."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Call `note_loss` ahead of every callback's `after_loss`."""
        if self._watching:
            yield
            return
        fire = _private.loop_method(self.learn, "event")

        def event(name: str) -> None:
            if name != "after_loss" or not len(self.learn.yb):
                fire(name)
                return
            self.note_loss()
            try:
                fire(name)
            finally:
                self._note_additions()

        with patched(self.learn, **{_private.LOOP_METHODS["event"]: event}), patched(self, _watching=True):
            yield

    def note_loss(self) -> None:
        """Measure the part that has just been run.

        Terms that callbacks add later, such as an RNN's regularisers, are means over rows and are weighted as such.
        The loss itself is corrected to its own share here.
        """
        learn = self.learn
        rows = self.count()
        is_sum = learn.loss.ndim == 0 and self.reduction.is_sum(learn.loss_func, learn.pred, learn.yb, rows)
        part = self.part = replace(
            self.measure(rows), loss=learn.loss.detach().as_subclass(Tensor).clone(), is_sum=is_sum
        )
        if not (learn.training and part.rows):
            return
        if not (part.weight or is_sum):  # every target is ignored, so the loss is 0/0
            learn.loss_grad = nothing_of(nested.tensors(learn.pred)).to(learn.loss.dtype)
        else:
            learn.loss_grad = _scale_later(learn.loss_grad, lambda: self._share(part) * self.whole.rows / part.rows)

    def _note_additions(self) -> None:
        now, own = self.learn.loss.detach().as_subclass(Tensor), self.part.loss
        self.part = replace(self.part, added=torch.where(own.isfinite(), now - own, 0))

    def _share(self, part: Part) -> float:
        return 1.0 if part.is_sum else part.weight / (self.whole.weight or 1)

    def weighted_loss(self) -> Tensor:
        """What this part backpropagates."""
        part, learn = self.part, self.learn
        if not part.rows:  # through the model, since SyncBatchNorm's backward is a collective
            return nothing_of(nested.tensors(learn.pred))
        loss: Tensor = learn.loss_grad.as_subclass(Tensor) * (self.ranks * part.rows / self.whole.rows)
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

        def after_loss() -> None:
            target = cb.n_acc * self.growth
            self.learn.loss_grad = _scale_later(self.learn.loss_grad, lambda: self.whole.rows / target)

        def before_step() -> None:
            cb.count = cb.count + int(self.whole.rows) if self.accumulating else 0
            if cb.count:
                raise CancelBatchException

        with patched(cb, after_loss=after_loss, before_step=before_step):
            yield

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
