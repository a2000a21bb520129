"""Running a batch in pieces, and in smaller ones when memory runs out."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from fastai.callback.core import CancelBackwardException, CancelStepException
from fastai.callback.mixup import MixHandler
from fastai.metrics import LossMetric
from fastai.text.models.core import SentenceEncoder

from fastbatch import compat
from fastbatch.plan import rank_slice
from fastbatch.step.autocast import Reenterable
from fastbatch.step.extra_backward import not_intercepted
from fastbatch.step.out_of_memory import free_attempt, is_out_of_memory
from fastbatch.step.parts import Added, Part, combine
from fastbatch.step.undo import Undo
from fastbatch.step.weighted_step import Step, tolerating_one_item
from fastbatch.utils import nested
from fastbatch.utils.patches import patched


def carries_state(model: Any) -> bool:
    """Whether each row of a batch goes on from the same row of the last one. fastai's text classifier does not."""
    return hasattr(model, "reset") and not any(isinstance(module, SentenceEncoder) for module in model.modules())


class _Piece(NamedTuple):
    rows: int
    pred: Any
    batch: tuple[Any, Any]
    part: Part
    terms: dict[str, Any]


def _loss_terms(learn: Any) -> dict[str, Any]:
    """What the loss has noted down for fastai's `LossMetrics`."""
    names = [metric.attr for metric in learn.metrics if isinstance(metric, LossMetric)]
    held = {name: getattr(learn.loss_func, name) for name in names if hasattr(learn.loss_func, name)}
    terms: dict[str, Any] = nested.map_tensors(lambda t: t.detach(), held)
    return terms


class MicroBatchRunner:
    """Runs one batch. `after_pred`, `after_loss` and `before_backward` fire for each piece; other events fire once."""

    def __init__(self, learn: Any, step: Step, compute: Callable[[], None]) -> None:
        self.learn, self.step, self.compute = learn, step, compute
        self.batch = learn.xb, learn.yb
        self.rows = step.count() or 1
        self.training = bool(learn.training)
        self.cancelled = False  # backward
        self._backpropagated = False  # the learner's loss, in some piece
        self._changed = False  # a callback has replaced the inputs or targets of a piece
        self._size = self.rows  # of the pieces in the last attempt
        self._autocasts: list[Reenterable] = []

    def run(self, size: int, smaller: Callable[[int, BaseException], int], gradients_held: bool = False) -> None:
        """Forward and backward in pieces of at most `size`. When memory runs out, `smaller` gives a size or raises."""
        learn = self.learn
        if self.training:
            self.step.open(self.rows)
        undo = Undo(learn, gradients_held) if self.training else None
        try:
            with self._autocast_for_each_piece():
                own = self._until_it_fits(size, smaller, undo)
                if undo is not None and len(learn.yb) and not self._close(own, undo):
                    loss = learn.loss
                    undo.rewind()
                    self._until_it_fits(self._size, smaller, undo)
                    learn.loss = loss
        except BaseException:
            if self.step.count() != self.rows:
                learn.xb, learn.yb = self.batch
            if undo is not None:
                undo.drop_gradients()
            raise
        finally:
            if undo is not None:
                undo.merge()

    def _close(self, own: Part, undo: Undo) -> bool:
        """Correct the gradients if the whole weighs other than was assumed. False if that takes another attempt."""
        step = self.step
        assumed = step.whole.weight
        self.cancelled = step.close(own, self.cancelled)
        whole = step.whole
        if self.cancelled and self._backpropagated:  # without it, any gradients are from a callback's own backward
            if step.extra.in_micro_batches:
                raise RuntimeError(
                    "A callback has cancelled backward for some pieces of a batch only, and its own gradients cannot "
                    "be told from those of the other pieces. Raise CancelStepException in before_step instead."
                )
            undo.drop_gradients()
        elif whole.divisor and not whole.is_sum and not math.isclose(assumed, whole.weight):
            if whole.terms & Added.BY_ROWS:  # they are in the same gradients, and must not be rescaled
                return False
            undo.rescale((assumed or 1) / whole.divisor)
        return True

    def _until_it_fits(self, size: int, smaller: Callable[[int, BaseException], int], undo: Undo | None) -> Part:
        while True:
            self._size, count = size, self.step.pieces(size, self.rows)
            try:
                return self._attempt(count)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                size = smaller(-(-self.rows // count), error)
                self.step.loss = None
                free_attempt(self.learn, error)
                if undo is not None:
                    undo.rewind()

    def _attempt(self, count: int) -> Part:
        learn, step, pieces = self.learn, self.step, list[_Piece]()
        self.cancelled = self._backpropagated = False
        if count == 1 and not self.training:
            with self._piece(slice(0, self.rows)):
                self.compute()
            return Part()
        if count > 1 and not nested.can_take_rows(self.batch[1], self.rows):
            raise ValueError(
                f"A batch of {self.rows} cannot be run in pieces, since its targets have no row for each item. Collate "
                "them as a list with an entry for each item, or use a smaller bs or val_bs."
            )
        step.divided = count > 1 or step.ranks > 1
        step.extra.start_micro_batches(count)
        for piece in range(count):
            start, stop = rank_slice(0, self.rows, piece, count)
            # A rank with fewer items than the others have pieces goes through the motions with its first item.
            rows, idle = slice(start, stop) if stop > start else slice(0, 1), step.idle or stop == start
            step.loss = None
            with self._piece(rows), patched(step, items=rows.stop - rows.start, idle=idle), step.watching():
                self.compute()
            if count > 1 and step.reduction.gathers and self.training:
                raise ValueError(
                    "The loss communicates between ranks, so it needs each rank's whole slice at once and cannot be "
                    "run in micro-batches. Remove MicroBatchCallback, and use a smaller bs or more ranks."
                )
            learn.pred = nested.map_tensors(lambda t: t.detach(), learn.pred)
            if stop > start:
                part = Part() if step.loss is None else step.loss.part
                pieces.append(_Piece(stop - start, learn.pred, (learn.xb, learn.yb), part, _loss_terms(learn)))
        return self._join(pieces)

    def _join(self, pieces: list[_Piece]) -> Part:
        """Give the learner what one pass over the whole batch would have left in it."""
        learn, sizes = self.learn, [piece.rows for piece in pieces]
        learn.pred = nested.join_rows([piece.pred for piece in pieces], sizes)
        learn.xb, learn.yb = nested.join_rows([piece.batch for piece in pieces], sizes) if self._changed else self.batch
        if not len(learn.yb):
            return Part()
        for name in pieces[0].terms:
            setattr(learn.loss_func, name, sum(piece.terms[name] * (piece.rows / self.rows) for piece in pieces))
        parts = [piece.part for piece in pieces]
        if learn.loss.ndim and not self.training:  # one for each item, for `get_preds`
            learn.loss = nested.join_rows([part.loss + part.added for part in parts])
            return Part()
        own = combine(parts)
        learn.loss = torch.as_tensor(own.loss + own.added, dtype=learn.loss.dtype, device=learn.loss.device)
        return own

    @contextmanager
    def _piece(self, rows: slice) -> Iterator[None]:
        learn, whole = self.learn, rows.stop - rows.start == self.rows
        xb, yb = learn.xb, learn.yb = [
            part if whole else nested.take_rows(part, rows, self.rows) for part in self.batch
        ]
        with ExitStack() as stack:
            if self.training and not whole:
                for mixer in (cb for cb in learn.cbs if isinstance(cb, MixHandler)):
                    held = {name: vars(mixer)[name] for name in ("lam", "yb1") if name in vars(mixer)}
                    stack.enter_context(patched(mixer, **nested.take_rows(held, rows, self.rows)))
                if rows.stop - rows.start == 1:
                    stack.enter_context(tolerating_one_item(learn.model))
            for autocast in self._autocasts:
                autocast.__enter__()
            yield
        self._changed |= learn.xb is not xb or learn.yb is not yb

    @contextmanager
    def _autocast_for_each_piece(self) -> Iterator[None]:
        with ExitStack() as stack:
            for cb in self.learn.cbs:
                if isinstance(vars(cb).get("autocast"), torch.autocast) and cb.run:
                    self._autocasts.append(Reenterable(cb.autocast))
                    stack.enter_context(patched(cb, autocast=self._autocasts[-1]))
            yield

    def backward(self) -> None:
        """In place of the learner's update, for one piece."""
        learn = self.learn
        try:
            learn("before_backward")
        except CancelBackwardException:
            self.cancelled = True
            return
        self.step.extra.check_weights()
        self._backpropagated = True
        with patched(learn, loss_grad=self.step.weighted_loss()), not_intercepted():
            compat.loop_method(learn, "backward")()
        learn.loss_grad = learn.loss_grad.detach()

    def update(self) -> None:
        """The rest of the learner's update, after the last piece."""
        learn = self.learn
        if not self.cancelled or self.step.extra.in_micro_batches:
            self.step.reduce()
        if self.cancelled:
            learn("after_cancel_backward")
        learn("after_backward")
        compat.loop_method(learn, "stage")(compat.loop_method(learn, "step"), "step", CancelStepException)
        learn.opt.zero_grad()
