"""The weighted way: each slice or micro-batch has its own loss, which is multiplied by its share of the whole."""

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from fastai.callback.core import CancelBatchException
from fastai.callback.rnn import RNNRegularizer
from fastai.callback.training import GradientAccumulation
from fastai.metrics import LossMetric
from torch import Tensor

from fastbatch.data.sources.stock import inherits
from fastbatch.distributed.gradients import graph_nodes, zero_loss_from
from fastbatch.step.joining import Unusable
from fastbatch.step.known_losses import Denominator, has_sum_reduction
from fastbatch.step.parts import Part, combine
from fastbatch.step.way import MicroBatch, Refusal, Way
from fastbatch.utils import nested
from fastbatch.utils.log import logger
from fastbatch.utils.patches import patched
from fastbatch.utils.tensors import detach_plain, strip_subclass

_NOT_KEPT = Unusable("learn.pred is not kept after micro-batches, unless a metric or your after_batch may read it.")


class _ScaleLater(torch.autograd.Function):
    """Multiplies a gradient by what `factor()` returns during backward. 0 blocks it, since the loss may be 0/0."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, factor: Callable[[], float]) -> Tensor:
        ctx.factor = factor
        ctx.set_materialize_grads(False)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        factor = ctx.factor()
        return grad * factor if factor and grad is not None else None, None


def _scale_later(loss: Tensor, factor: Callable[[], float]) -> Tensor:
    weak = weakref.WeakMethod(factor)  # a cycle would keep the batch and its graph until a garbage collection
    scaled: Tensor = _ScaleLater.apply(strip_subclass(loss), lambda: method() if (method := weak()) else 1.0)
    return scaled


def _zero_loss_like(loss: Tensor, pred: Any) -> Tensor:
    """Return a loss of 0 that goes back through the same layers as `loss`: SyncBatchNorm's backward is a collective.

    `loss` may be 0/0, which would turn even zeros into NaN. So it is given no gradient, and the zeros start at `pred`.
    """
    nodes = graph_nodes(loss)
    outputs = [t for t in nested.tensors(pred) if t.grad_fn in nodes and t.ndim and not t.isnan().any()]
    return zero_loss_from([*outputs, _ScaleLater.apply(strip_subclass(loss), lambda: 0)])


class _Result(NamedTuple):
    """What one micro-batch leaves in the learner."""

    rows: int
    part: Part
    pred: Any
    batch: tuple[Any, Any]  # `xb` and `yb`, as the callbacks have left them
    loss_metrics: dict[str, Any]


class Weighted(Way):
    """Runs a batch whose loss is known, or declared.

    Terms that callbacks add may be means over items, as an RNN's regularisers are, while the loss divides by something
    else. Then `learn.loss_grad` is multiplied by the share of the items, and a node behind the loss corrects that.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.declared, self._denominator = self.handlers.declared, Denominator()
        added = self.declared and self.declared.added
        has_regularizer = any(type(cb) is RNNRegularizer for cb in self.handlers.cbs)
        self.adds_by_rows = added == "items" or (not added and has_regularizer)
        self._accumulator: Any = None
        self._part: Part | None = None  # of the slice or micro-batch that was run last, once it has been weighed
        self._rows = 0
        self._own_loss: Any = None  # as `loss_func` has returned it

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Make `GradientAccumulation` count the items of the whole. Left alone, it counts a part's, which vary."""
        self._count_labels_early()
        stock = (cb for cb in self.accumulators if inherits(cb, GradientAccumulation, "after_loss", "before_step"))
        cb = self._accumulator = next(stock, None)  # a subclass that has changed how it counts is left alone
        if cb is None:
            yield
            return

        def after_loss() -> None:
            self.learn.loss_grad = _scale_later(self.learn.loss_grad, self._accumulation_factor)

        def before_step() -> None:
            cb.count = cb.count + int(self.whole.rows) if self.accumulating else 0
            if cb.count:
                raise CancelBatchException

        with patched(cb, after_loss=after_loss, before_step=before_step):
            yield

    def _accumulation_factor(self) -> float:
        rows = self.whole.rows or self._rows * self.comm.world  # torch.autograd.grad may ask before the ranks sync
        return float(rows / (self._accumulator.n_acc * self.bs_multiplier))

    @property
    def accumulating(self) -> bool:
        cb = self._accumulator
        return cb is not None and bool(cb.count + self.whole.rows < cb.n_acc * self.bs_multiplier)

    # The weight of a part

    def _count_labels_early(self) -> None:
        if self.divided and self.declared is None:
            self._denominator.start(self.learn.loss_func, self.learn.yb)

    def _weigh(self, rows: int) -> Part:
        learn = self.learn
        if self.declared is not None:
            return Part(rows, self.declared.weight_of(learn, rows))
        weight = self._denominator.of(learn.loss_func, learn.yb, rows)
        return Part(rows, weight, is_sum=has_sum_reduction(learn.loss_func))

    def estimate(self) -> Part:
        if self.idle:
            return super().estimate()
        try:
            with patched(self.learn, pred=None):  # the weight must not be taken from the last batch's prediction
                return self._weigh(self.count())
        except Exception:  # a real fault is raised when `part` asks again
            logger.debug("LossWeightCallback's function fails this early, so it is asked again later", exc_info=True)
            return super().estimate()

    @contextmanager
    def around(self, event: str) -> Iterator[None]:
        learn = self.learn
        if event == "after_loss" and len(learn.yb):
            self.has_loss, self._part, self._rows, self._own_loss = True, None, self.count(), learn.loss_grad
            if self.divided and self.declared is not None and self.handlers.events:
                learn.loss_grad = learn.loss_grad.clone()  # a callback may change it in place
            if self.divided and self.adds_by_rows and not self._own_loss.ndim:
                learn.loss_grad = _scale_later(self._own_loss, self._correction)
                learn.loss = learn.loss_grad.nan_to_num(0, 0, 0)  # a 0/0 would hide what callbacks add to it
        yield

    def size(self) -> Part:
        """Return the size of the part that the callbacks see now."""
        return self._part or (Part() if self.runs_placeholder else self._weigh(self.count()))

    def part(self) -> Part:
        if self._part is None:
            self._part = self._final_part() if self.has_loss and not self.runs_placeholder else Part()
        return self._part

    def _final_part(self) -> Part:
        learn, declared, loss = self.learn, self.declared, detach_plain(self.learn.loss).clone()
        if not self.divided:
            return Part(self._rows, loss=loss, is_sum=True)  # a sum's share is 1
        if loss.ndim and not learn.training:  # `get_preds` asks for the loss of each item
            return Part(self._rows, loss=loss)
        part = replace(self._weigh(self._rows), loss=loss.mean())
        if self.adds_by_rows and not self._own_loss.ndim:
            own = detach_plain(self._own_loss)
            part = replace(part, loss=own, added_loss=loss - own.nan_to_num(0, 0, 0))
        if declared is None:
            return part
        if not declared.holds(learn) and "gather_preds" not in vars(learn):
            self.refusal = Refusal.UNKNOWN_FORMULA
        # With no weight there may still be a loss, as a detector has for the background of images with no box.
        clamped = not part.weight and bool(part.loss.isfinite() & (part.loss != 0))
        return replace(part, clamped=clamped, adds_term=declared.added is None and self._has_added_term())

    def _has_added_term(self) -> bool:
        """Whether a callback of the user's has added to the loss, and not merely scaled or replaced it."""
        own = self._own_loss
        if self.handlers.events.isdisjoint(("after_loss", "before_backward")) or own.ndim or own.grad_fn is None:
            return False
        nodes = graph_nodes(self.learn.loss_grad, lambda node: node is own.grad_fn)
        return own.grad_fn in nodes and any(hasattr(node, "variable") for node in nodes) and bool(own != 0)

    def combine(self, parts: list[Part]) -> Part:
        whole = combine(parts)
        counted = (p for p in parts if p.rows and whole.adds_term)  # harmless where all items weigh the same
        if not all(math.isclose(p.share_of(whole), p.rows / whole.rows) for p in counted):
            self.refusal = Refusal.ADDED_TERM
        return whole

    # Backward

    def _correction(self) -> float:
        if not self.whole.rows:  # torch.autograd.grad may come through before the ranks sync
            return 1.0
        return self.size().share_of(self.whole) * self.whole.rows / self._rows

    def share(self, loss: Tensor, part: Part, whole: Part) -> float:
        """Return what a `loss` over `part` is multiplied by in the loss of `whole`."""
        if self.adds_by_rows and self.has_loss and self.divided and self._own_loss.grad_fn in graph_nodes(loss):
            return part.rows / whole.rows
        return part.share_of(whole)

    def loss_to_backpropagate(self) -> Tensor:
        learn, part = self.learn, self.part()
        loss = strip_subclass(learn.loss_grad)
        if share := self.share(loss, part, self.whole):
            loss = loss * (self.comm.world * share)
        if part.share_of(self.whole):
            return loss
        self.may_overlap = False
        return _zero_loss_like(self._own_loss, learn.pred) + (loss if share else _zero_loss_like(loss, learn.pred))

    # Micro-batches

    def run_micro_batches(self, micro_batches: Sequence[MicroBatch], compute: Callable[[], None]) -> None:
        """Run each with its own backward pass, and leave in the learner what it would hold after the whole slice."""
        learn, batch, results, replaced = self.learn, (self.learn.xb, self.learn.yb), list[_Result](), False
        keeps_preds = len(micro_batches) == 1 or self._reads_predictions()
        for micro_batch in micro_batches:
            self.has_loss, self._part = False, None
            with micro_batch():
                self._count_labels_early()
                xb, yb, rows = learn.xb, learn.yb, self.count()
                compute()
                part, replaced = self.part(), replaced or learn.xb is not xb or learn.yb is not yb
            learn.pred = nested.map_tensors(lambda t: t.detach(), learn.pred) if keeps_preds else _NOT_KEPT
            if self.has_loss:  # the graph of a language model's loss holds its logits
                self._own_loss, learn.loss = self._own_loss.detach(), learn.loss.detach()
            if not self.runs_placeholder:
                results.append(_Result(rows, part, learn.pred, (learn.xb, learn.yb), _loss_metrics(learn)))
        self.runs_placeholder, self._part = self.idle, Part()
        if not results:
            learn.xb, learn.yb = batch
            return
        sizes = [r.rows for r in results]
        learn.pred = nested.join_rows([r.pred for r in results], sizes)
        learn.xb, learn.yb = nested.join_rows([r.batch for r in results], sizes) if replaced else batch
        if not self.has_loss or not self.divided:
            self._part = results[0].part
        elif learn.loss.ndim and not learn.training:
            learn.loss = nested.join_rows([r.part.loss for r in results])
        else:
            for name in results[0].loss_metrics:
                setattr(learn.loss_func, name, sum(r.loss_metrics[name] * (r.rows / sum(sizes)) for r in results))
            total = self._part = self.combine([r.part for r in results])
            learn.loss = torch.as_tensor(total.loss + total.added_loss).to(learn.loss)

    def _reads_predictions(self) -> bool:
        """Whether anything may read `learn.pred` after the last micro-batch. A language model's is very large."""
        learn, held = self.learn, vars(self.learn)
        has_metrics = learn.metrics and (not learn.training or getattr(held.get("recorder"), "train_metrics", True))
        later_events = self.handlers.events - {"before_batch", "after_pred", "after_loss", "before_backward"}
        return bool(has_metrics or later_events or "gather_preds" in held)


def _loss_metrics(learn: Any) -> Any:
    """Return the attributes of the loss function that fastai's `LossMetrics` read, by name."""
    names = [metric.attr for metric in learn.metrics if isinstance(metric, LossMetric)]
    values = {name: getattr(learn.loss_func, name) for name in names if hasattr(learn.loss_func, name)}
    return nested.map_tensors(lambda t: t.detach(), values)
