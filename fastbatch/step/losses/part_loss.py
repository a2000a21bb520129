"""The loss over one part of a batch: from `loss_func`, through the callbacks, to what is backpropagated."""

import math
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fastbatch.distributed.gradients import nothing_of
from fastbatch.step.doubts import Doubt
from fastbatch.step.graph import GraphReader, Terms, last_operations, reduction_of
from fastbatch.step.parts import Added, Part
from fastbatch.utils import nested

if TYPE_CHECKING:
    from fastbatch.step.weighted_step import Step


class _ScaleLater(torch.autograd.Function):
    """Scales a gradient by a factor that is not known until backward. With None, no gradient goes on."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, factor: Callable[[], float | None]) -> Tensor:
        ctx.factor = factor
        ctx.set_materialize_grads(False)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None]:
        return None if grad is None or (factor := ctx.factor()) is None else grad * factor, None


def scale_later(loss: Tensor, factor: Callable[[], float | None]) -> Tensor:
    """`loss`, whose gradient will be multiplied by what `factor()` gives during backward."""
    scaled: Tensor = _ScaleLater.apply(loss.as_subclass(Tensor), factor)
    return scaled


def _zero_loss(pred: Any) -> Tensor:
    """For a part with no label. It goes through the model, since SyncBatchNorm's backward is a collective."""
    outputs = [t for t in nested.tensors(pred) if t.requires_grad]
    if clean := [t for t in outputs if t.ndim and not t.isnan().any()]:
        return nothing_of(clean)
    return nothing_of(scale_later(t, lambda: None) for t in outputs)  # a 0/0 would turn even zeros into NaN


def _value(loss: Tensor) -> Tensor:
    return loss.detach().as_subclass(Tensor).clone()


class PartLoss:
    """Made when `loss_func` has returned, ahead of every callback's `after_loss`.

    Terms that callbacks add, such as an RNN's regularisers, are means over rows and are weighted as such. The loss
    itself is corrected to its own share. When a callback replaces it, or a declared weight is for all the terms,
    that share applies to everything: `as_one`.
    """

    def __init__(self, step: "Step") -> None:
        self.step: Step = weakref.proxy(step)  # a cycle would keep the batch and its graph until a collection
        self.learn, self.reduction = step.learn, step.reduction
        learn, reduction, self.rows = step.learn, step.reduction, step.count()
        self.declared = step.handlers.declared
        self.targets, self.own = learn.yb, _value(learn.loss)
        self.raw = learn.loss_grad  # as `loss_func` returned it
        self.node: Any = None  # that stands for it in the graph
        self.as_one = self.left_out = self.sampled = False
        self.reviewed = self.declared is None
        self.active = step.divided and not self.own.ndim  # `get_preds` has a loss for each item
        if not self.active:
            self.part = Part(self.rows, step.whole.weight, self.own, is_sum=not step.divided)
            return
        reduction.follow(learn.loss_func)
        if self.declared is None:
            self.sampled = reduction.examine(learn, self.rows) and not step.idle
        elif not step.idle:
            reduction.check_declared(learn, self.rows, self.declared)
        part = self.part = replace(step.infer(self.rows), loss=self.own)
        if part.rows and not part.is_sum:
            self.left_out = not part.weight or (not reduction.in_library and self._is_undefined(self.own))
        if self.left_out:
            self.part = replace(part, weight=0)
            learn.loss = torch.zeros_like(learn.loss)  # so that what callbacks add to it can be told
        if learn.training and part.rows:
            self._mark()

    def _is_undefined(self, loss: Tensor) -> bool:
        """Whether `loss` is a 0/0. A declared weight will say so later."""
        if loss.isfinite() or self.reduction.gathers:
            return False
        if self.declared is None:
            if not self.reduction.lacks_labels(self.learn, self.rows):
                return False
            self.reduction.warn(Doubt.NO_LABEL)
        return True

    def _mark(self) -> None:
        learn = self.learn
        loss = _zero_loss(learn.pred).to(self.own.dtype) if self.left_out else self.raw
        correction = weakref.WeakMethod(self._correction)
        learn.loss_grad = scale_later(loss, lambda: (correction() or (lambda: 1.0))())
        self.node = learn.loss_grad.grad_fn
        if "after_loss" in self.step.handlers.events and not self.left_out:  # a callback may build on either
            learn.loss = learn.loss_grad.clone().as_subclass(type(learn.loss))

    def _correction(self) -> float:
        whole = self.step.whole
        if self.as_one or not whole.rows:  # torch.autograd.grad may come through here before the ranks have met
            return 1.0
        return self.part.share_of(whole) * whole.rows / self.rows

    def factor(self) -> float:
        """What `learn.loss_grad` is multiplied by in the loss of the whole."""
        whole = self.step.whole
        return self.part.share_of(whole) if self.as_one else self.part.rows / whole.rows

    def weigh_early(self) -> None:
        """Ask for the declared weight in the midst of `after_loss`, for a callback that calls backward there."""
        self.part = replace(self.part, weight=self.step.measure(self.rows).weight)

    # After the callbacks

    def note_additions(self) -> None:
        """Record what the callbacks have done to the reported loss."""
        now = _value(self.learn.loss.mean() if self.active and self.learn.loss.ndim else self.learn.loss)
        if self.as_one:
            self.part = replace(self.part, loss=now, added=0.0)
        else:
            added = now if self.left_out else torch.where(self.own.isfinite(), now - self.own, 0)
            self.part = replace(self.part, loss=self.own, added=added)

    def review(self) -> None:
        """Weigh the loss as the user's callbacks have left it."""
        learn = self.learn
        if self.own.ndim and self.step.divided and (learn.training or not learn.loss.ndim):
            # `loss_func` has given a loss for each item, and a callback has reduced them.
            self.own, self.active = self.own.new_zeros(()), True
            self.part = Part() if self.step.idle else Part(self.rows, self.rows)
        if not (self.active and self.part.rows):
            return
        terms = self._terms() if learn.training else None
        if self.declared is not None:
            self._apply_declared(self.declared.weight_of(learn), terms)
        else:
            self._judge(terms)
        self.reviewed = True
        self.note_additions()

    def _terms(self) -> Terms:
        loss = self.learn.loss_grad
        if self.node is not None and loss.grad_fn is self.node:
            return Terms(has_learner_loss=True, loss_factor=1)
        return GraphReader(self.learn, self.rows).terms(loss, self.node)

    def _apply_declared(self, weight: float, terms: Terms | None) -> None:
        learn, reduction, kind = self.learn, self.reduction, Added.NOTHING
        if terms is not None and (terms.means or terms.others):
            # A mean over all rows may be a masked mean in which, for once, nothing is masked.
            masked = weight in terms.means.values() and (weight != self.rows or not reduction.terms_by_rows)
            reduction.terms_by_rows = terms.has_learner_loss and not terms.others and not masked
            kind = Added.BY_ROWS if reduction.terms_by_rows else Added.AS_THE_LOSS
        self.as_one = not reduction.terms_by_rows if terms is None else kind != Added.BY_ROWS
        factors = terms.mean_factors if terms is not None and kind == Added.BY_ROWS else 0
        self.part = replace(self.part, weight=weight, terms=kind, factors=factors, clamped=self._is_clamped(weight))
        if learn.training and self.as_one and not self.part.divisor:
            learn.loss_grad = _zero_loss(learn.pred)
        elif self.left_out and weight and (terms is None or terms.has_learner_loss):  # it was no 0/0 after all
            raw, self.left_out = self.raw.as_subclass(Tensor), False
            learn.loss_grad, learn.loss = learn.loss_grad + raw, learn.loss + raw

    def _is_clamped(self, weight: float) -> bool:
        """Whether a part of weight 0 still has a loss, as a detector's has for the background of images with no box."""
        learn, reduction = self.learn, self.reduction
        loss, value = (learn.loss_grad, learn.loss) if self.as_one else (self.raw, self.own)
        has_loss = not weight and not self.left_out and bool(value.isfinite() & (value != 0))
        if learn.training and (has_loss or reduction.due):
            terms = GraphReader(learn, self.rows).terms(loss)
            if terms.has_penalty:  # which the other parts carry in full
                reduction.may_clamp = False
            elif has_loss and 1 not in terms.divisors:
                reduction.may_clamp = False
                reduction.warn(Doubt.OTHER_WEIGHT)
        return has_loss and reduction.may_clamp

    def _judge(self, terms: Terms | None) -> None:
        learn, reduction = self.learn, self.reduction
        if terms is None:  # validation has only values
            replaced = not self.own and bool(learn.loss != 0)
            if replaced and not reduction.has_trained:
                reduction.warn(Doubt.IN_CALLBACK)
        else:
            replaced = not terms.has_learner_loss
            unknown = replaced or terms.others or self._divides_a_sum_by_rows(terms.loss_factor)
            if unknown or (reduction.due and not all(map(self._is_per_row, terms.means))):
                reduction.warn(Doubt.IN_CALLBACK)
            if not replaced:
                added = Added.BY_ROWS if terms.means or terms.others or terms.has_penalty else Added.NOTHING
                self.part = replace(self.part, terms=added, factors=terms.loss_factor + terms.mean_factors)
        if replaced:
            self.as_one, self.part = True, replace(self.part, weight=self.rows, is_sum=False)
        if (replaced or self.left_out or self.own.isfinite()) and self._is_undefined(
            learn.loss_grad if learn.training else learn.loss
        ):
            self._leave_out_additions(replaced)

    def _divides_a_sum_by_rows(self, factor: float) -> bool:
        """Equal parts would all have this factor, so comparing them would not show that it is a count."""
        per_row = 1 / (factor * self.rows) if 0 < factor < 1 else 0
        return self.part.is_sum and per_row > 0.5 and math.isclose(per_row, round(per_row), rel_tol=1e-6)

    def _is_per_row(self, mean: Any) -> bool:
        apart = GraphReader(self.learn, self.rows).keeps_rows_apart(mean)
        # On a forward pass of its own, only a term like the learner's loss is vouched for.
        return reduction_of(mean) in last_operations(self.raw) if apart is None else apart

    def _leave_out_additions(self, replaced: bool) -> None:
        learn = self.learn
        if replaced:
            self.part = replace(self.part, weight=0)
            learn.loss_grad = _zero_loss(learn.pred)
            return
        if learn.training:
            self._mark()
            self.step.scale_for_accumulation()
        learn.loss = torch.zeros_like(self.own) if self.left_out else self.own.clone()
