"""Following the loss of one part from `loss_func`, through the callbacks, to what is backpropagated."""

import math
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fastbatch.distributed.gradients import graph_nodes, zero_loss_from
from fastbatch.step.losses.graph import GraphReader, Terms, last_operations, reduction_of
from fastbatch.step.losses.problems import LossProblem
from fastbatch.step.parts import AddedTerms, Part
from fastbatch.utils import nested

if TYPE_CHECKING:
    from fastbatch.step.weighted_step import Step


class _ScaleLater(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, factor: Callable[[], float | None]) -> Tensor:
        ctx.factor = factor
        ctx.set_materialize_grads(False)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None]:
        factor = None if grad is None else ctx.factor()
        return None if factor is None else grad * factor, None


def scale_later(loss: Tensor, factor: Callable[[], float | None]) -> Tensor:
    """Return `loss`, with its gradient multiplied by what `factor()` returns during backward. None blocks it."""
    scaled: Tensor = _ScaleLater.apply(loss.as_subclass(Tensor), factor)
    return scaled


def zero_loss_like(loss: Tensor, pred: Any) -> Tensor:
    """Return a loss of 0 that goes back through the same layers as `loss`: SyncBatchNorm's backward is a collective.

    `loss` may be 0/0, which would turn even zeros into NaN. So it is given no gradient, and the zeros start at `pred`.
    """
    nodes = graph_nodes(loss)
    outputs = [t for t in nested.tensors(pred) if t.grad_fn in nodes and t.ndim and not t.isnan().any()]
    return zero_loss_from([*outputs, scale_later(loss, lambda: None)])


def _value(loss: Tensor) -> Tensor:
    return loss.detach().as_subclass(Tensor).clone()


class PartLoss:
    """The loss of one part. It is created when `loss_func` has returned, before any callback's `after_loss`.

    Terms that callbacks add, such as an RNN's regularisers, are means over items, while the loss itself may divide by
    something else. So `learn.loss_grad` is multiplied by the part's share of the items, and a node behind the loss
    itself corrects that to its share of the weight. If a callback replaces the loss, or a declared weight covers all
    the terms, the share of the weight applies to everything instead: `weighted_as_one`.
    """

    def __init__(self, step: "Step") -> None:
        self.step: Step = weakref.proxy(step)  # a cycle would keep the batch and its graph until a garbage collection
        learn, reduction = self.learn, self.reduction = step.learn, step.reduction
        self.rows, self.targets, self.declared = step.count(), learn.yb, step.handlers.declared
        self.original = learn.loss_grad  # as `loss_func` returned it
        self.value = _value(learn.loss)  # the same, without its graph
        self.node: Any = None  # the correcting node, by which the loss is found among the terms that callbacks add
        self.weighted_as_one = False
        self.left_out = False  # the part has no label, so its loss is 0/0 and must not count
        self.has_sample = False  # `reduction.sample` is a row of this part
        self._awaits_declared_weight = self.declared is not None
        self._needs_weighting = step.divided and not self.value.ndim  # `get_preds` has a loss for each item
        if not self._needs_weighting:
            self.part = Part(self.rows, step.whole.weight, self.value, is_sum=not step.divided)  # a sum's share is 1
            return
        reduction.track(learn.loss_func)
        if self.declared is None:
            self.has_sample = reduction.check(learn, self.rows) and not step.idle
        elif not step.idle:
            reduction.check_declared(learn, self.rows, self.declared)
        part = self.part = replace(step.infer_part(self.rows), loss=self.value)
        if part.rows and not part.is_sum:
            self.left_out = not part.weight or (not reduction.in_library and self._is_zero_over_zero(self.value))
        if self.left_out:
            self.part = replace(part, weight=0)
            learn.loss = torch.zeros_like(learn.loss)  # a NaN would hide what callbacks add to it
        if learn.training and part.rows:
            self._insert_correction()

    def _is_zero_over_zero(self, loss: Tensor) -> bool:
        """Whether `loss` is NaN for lack of labels. With a declared weight that is assumed, until `review` knows."""
        if loss.isfinite() or self.reduction.gathers:
            return False
        if self.declared is None:
            if not self.reduction.lacks_labels(self.learn, self.rows):
                return False
            self.reduction.warn(LossProblem.NO_LABEL)
        return True

    def _insert_correction(self) -> None:
        learn, weak_correction = self.learn, weakref.WeakMethod(self._correction)
        loss = zero_loss_like(self.original, learn.pred).to(self.value.dtype) if self.left_out else self.original
        learn.loss_grad = scale_later(loss, lambda: correction() if (correction := weak_correction()) else 1.0)
        self.node = learn.loss_grad.grad_fn
        if "after_loss" in self.step.handlers.events and not self.left_out:  # a callback may build on either one
            learn.loss = learn.loss_grad.clone().as_subclass(type(learn.loss))

    def _correction(self) -> float:
        whole = self.step.whole
        if self.weighted_as_one or not whole.rows:  # torch.autograd.grad may come through before the ranks sync
            return 1.0
        return self.part.share_of(whole) * whole.rows / self.rows

    def share(self) -> float:
        """Return what `learn.loss_grad` is multiplied by in the loss of the whole."""
        whole = self.step.whole
        return self.part.share_of(whole) if self.weighted_as_one else self.part.rows / whole.rows

    def estimate_declared_weight(self) -> None:
        """Ask for a declared weight ahead of `review`, for a callback that calls backward in `after_loss`."""
        if self._awaits_declared_weight:
            self.part = replace(self.part, weight=self.step.estimate_part(self.rows).weight)

    # After the callbacks

    def record_additions(self) -> None:
        """Record what the callbacks have added to `learn.loss`, which is the loss that gets reported."""
        loss = self.learn.loss
        now = _value(loss.mean() if self._needs_weighting and loss.ndim else loss)
        if self.weighted_as_one:
            self.part = replace(self.part, loss=now, added_loss=0.0)
        else:
            added = now if self.left_out else torch.where(self.value.isfinite(), now - self.value, 0)
            self.part = replace(self.part, loss=self.value, added_loss=added)

    def review(self) -> None:
        """Decide how to weight the loss as the user's callbacks have left it."""
        learn = self.learn
        if self.value.ndim and self.step.divided and (learn.training or not learn.loss.ndim):
            # `loss_func` has returned a loss for each item, and a callback has reduced them.
            self.value, self._needs_weighting = self.value.new_zeros(()), True
            self.part = Part() if self.step.idle else Part(self.rows, weight=self.rows)
        if not (self._needs_weighting and self.part.rows):
            return
        terms = self._terms() if learn.training else None  # validation has no graph
        if self.declared is None:
            self._review_undeclared(terms)
        else:
            self._review_declared(self.declared.weight_of(learn), terms)
        self._awaits_declared_weight = False
        self.record_additions()

    def _terms(self) -> Terms:
        loss = self.learn.loss_grad
        if self.node is not None and loss.grad_fn is self.node:  # no callback has changed it
            return Terms(has_learner_loss=True, loss_coefficient=1)
        return GraphReader(self.learn, self.rows).terms(loss, self.node)

    def _review_declared(self, weight: float, terms: Terms | None) -> None:
        learn, reduction = self.learn, self.reduction
        added, coefficients = AddedTerms.NONE, 0.0
        if terms is not None and (terms.means or terms.has_others):
            # A mean over all rows may be a masked mean in which, for once, nothing is masked.
            masked = weight in terms.means.values() and (weight != self.rows or not reduction.adds_by_rows)
            reduction.adds_by_rows = terms.has_learner_loss and not terms.has_others and not masked
            added = AddedTerms.BY_ROWS if reduction.adds_by_rows else AddedTerms.LIKE_LOSS
            coefficients = terms.mean_coefficients if reduction.adds_by_rows else 0
        self.weighted_as_one = not reduction.adds_by_rows if terms is None else added != AddedTerms.BY_ROWS
        clamped = self._is_clamped(weight)
        self.part = replace(self.part, weight=weight, added_terms=added, coefficients=coefficients, clamped=clamped)
        if learn.training and self.weighted_as_one and not self.part.divisor:
            learn.loss_grad = zero_loss_like(learn.loss_grad, learn.pred)
        elif self.left_out and weight and (terms is None or terms.has_learner_loss):  # the NaN was real after all
            original, self.left_out = self.original.as_subclass(Tensor), False
            learn.loss_grad, learn.loss = learn.loss_grad + original, learn.loss + original

    def _is_clamped(self, weight: float) -> bool:
        """Whether a part of weight 0 still has a loss, as a detector's has for the background of images with no box."""
        learn, reduction = self.learn, self.reduction
        loss, value = (learn.loss_grad, learn.loss) if self.weighted_as_one else (self.original, self.value)
        has_loss = not weight and not self.left_out and bool(value.isfinite() & (value != 0))
        if learn.training and (has_loss or reduction.check_due):
            terms = GraphReader(learn, self.rows).terms(loss)
            if terms.has_penalty:  # which the other parts carry in full
                reduction.may_clamp = False
            elif has_loss and 1 not in terms.divisors:
                reduction.may_clamp = False
                reduction.warn(LossProblem.OTHER_WEIGHT)
        return has_loss and reduction.may_clamp

    def _review_undeclared(self, terms: Terms | None) -> None:
        learn, reduction = self.learn, self.reduction
        if terms is None:  # without a graph, a replaced loss shows only where `loss_func` returned 0
            replaced = not self.value and bool(learn.loss != 0)
            if replaced and not reduction.has_trained:
                reduction.warn(LossProblem.IN_CALLBACK)
        else:
            replaced = not terms.has_learner_loss
            unknown = replaced or terms.has_others or self._divides_a_sum_by_rows(terms.loss_coefficient)
            if unknown or (reduction.check_due and not all(map(self._is_per_row, terms.means))):
                reduction.warn(LossProblem.IN_CALLBACK)
            if not replaced:
                added = AddedTerms.BY_ROWS if terms.means or terms.has_others or terms.has_penalty else AddedTerms.NONE
                coefficients = terms.loss_coefficient + terms.mean_coefficients
                self.part = replace(self.part, added_terms=added, coefficients=coefficients)
        if replaced:
            self.weighted_as_one, self.part = True, replace(self.part, weight=self.rows, is_sum=False)
        loss_func_is_harmless = replaced or self.left_out or self.value.isfinite()
        if loss_func_is_harmless and self._is_zero_over_zero(learn.loss_grad if learn.training else learn.loss):
            self._leave_out_additions(replaced)

    def _divides_a_sum_by_rows(self, coefficient: float) -> bool:
        """Whether a callback has divided a summed loss by a multiple of `rows`, which equal parts would not reveal."""
        per_row = 1 / (coefficient * self.rows) if 0 < coefficient < 1 else 0
        return self.part.is_sum and per_row > 0.5 and math.isclose(per_row, round(per_row), rel_tol=1e-6)

    def _is_per_row(self, mean: Any) -> bool:
        """Whether `mean` averages values that each depend on one item only."""
        apart = GraphReader(self.learn, self.rows).keeps_rows_apart(mean)
        # A term from a second forward pass is trusted only if it ends like the learner's own loss.
        return reduction_of(mean) in last_operations(self.original) if apart is None else apart

    def _leave_out_additions(self, replaced: bool) -> None:
        """Drop what the callbacks have computed, which is 0/0 on this part."""
        learn = self.learn
        if replaced:
            self.part = replace(self.part, weight=0)
            learn.loss_grad = zero_loss_like(learn.loss_grad, learn.pred)
            return
        if learn.training:
            self._insert_correction()
            self.step.scale_for_accumulation()
        learn.loss = torch.zeros_like(self.value) if self.left_out else self.value.clone()
