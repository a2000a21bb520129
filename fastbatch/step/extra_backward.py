"""A backward pass that a callback runs itself, as in adversarial or sharpness-aware training."""

import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fastbatch import compat
from fastbatch.distributed.agreement import checksum
from fastbatch.distributed.gradients import parameters_behind
from fastbatch.distributed.local import is_local
from fastbatch.step.doubts import Doubt
from fastbatch.step.graph import GraphReader, last_operations
from fastbatch.step.parts import Part
from fastbatch.utils import nested
from fastbatch.utils.parameters import named_parameters
from fastbatch.utils.patches import patched

if TYPE_CHECKING:
    from fastbatch.step.weighted_step import Step

_PER_PIECE = ("after_pred", "after_loss", "before_backward")
_WAY_OUT = (
    "With micro-batches, after_pred, after_loss and before_backward run for each piece. Do this in before_batch or "
    "after_backward, which run once for the whole batch, or remove MicroBatchCallback."
)
_paused = 0


@contextmanager
def not_intercepted() -> Iterator[None]:
    """For a backward pass that is already weighted. Reentrant checkpointing starts further ones inside it."""
    global _paused
    _paused += 1
    try:
        yield
    finally:
        _paused -= 1


class ExtraBackwards:
    """Weights each call of backward in a step by the share of the part that it was computed on.

    In an event that runs once for each batch, the ranks then add up their gradients, so the callback sees those of
    the whole. In one that runs for each piece, the gradient joins that of the piece.
    """

    def __init__(self, step: "Step") -> None:
        self.step: Step = weakref.proxy(step)
        self.learn = step.learn
        self.in_micro_batches = False  # some piece has had one
        self._pieces = 0
        self._weights: float | None = None  # their checksum at the first one in a piece
        self._gradients: list[tuple[int, int]] = []
        self._unchecked: list[tuple[list[str], bool]] = []  # the last operations and `is_sum` of second losses

    def start_micro_batches(self, count: int) -> None:
        """An attempt at the batch in `count` pieces begins."""
        self._pieces, self.in_micro_batches, self._weights = count, False, None

    @property
    def _per_piece(self) -> bool:
        return self.step.in_micro_batches and self.step.event in _PER_PIECE

    @contextmanager
    def intercepted(self) -> Iterator[None]:
        """Take over `torch.autograd.backward`, which `Tensor.backward` calls."""
        step = self.step
        if not self.learn.training or not (step.divided if self._per_piece else step.ranks > 1):
            yield
            return
        guarded = self._per_piece and self._pieces > 1
        self._gradients = self._gradient_versions() if guarded else []
        backward = partial(self._backward, torch.autograd.backward)
        with patched(torch.autograd, backward=backward), compat.watching_grad(self._note_grad):
            yield
        self._require_untouched_gradients()

    def _note_grad(self, outputs: Any, inputs: Any, create_graph: bool) -> None:
        """Warn of a gradient for the parameters, and of a penalty on that of a mean, which grows as parts shrink."""
        step = self.step
        if _paused or is_local() or not step.reduction.due:
            return
        doubtful = not set(map(id, self._parameters())).isdisjoint(map(id, inputs))
        for loss in nested.tensors(outputs) if create_graph else ():
            doubtful |= not loss.ndim and bool(GraphReader(self.learn, step.count()).terms(loss).means)
        if doubtful:
            step.reduction.warn(Doubt.OWN_GRADIENT)

    def _parameters(self) -> list[Any]:
        return list(named_parameters(self.learn).values())

    def _backward(self, backward: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any) -> None:
        losses = [tensors] if isinstance(tensors, Tensor) else tensors
        if _paused or is_local() or not self._trains_the_learner(losses, kwargs.get("inputs")):
            backward(tensors, *args, **kwargs)
            return
        step, part = self.step, self._part()
        if self._per_piece:
            self._require_untouched_gradients()
            self.in_micro_batches, whole = True, step.whole
            self.check_weights()
        else:
            whole = step.sync_for_backward(part)
            if not step.whole.rows:  # the ranks have not met yet
                step.whole = whole
        weighted = [loss * self._share(loss, part, whole) for loss in losses]
        # Ranks hold gradients whose mean is that of the whole, and the shares are those of a sum.
        self._multiply(1 / step.ranks)
        with not_intercepted(), self._discarding(not part.rows or not (part.divisor or part.is_sum)):
            backward(weighted, *args, **kwargs)
        if self._per_piece:
            self._multiply(step.ranks)
            self._gradients = self._gradients and self._gradient_versions()
        else:
            step.add_up_gradients()

    def _trains_the_learner(self, losses: Any, inputs: Any) -> bool:
        """A gradient for the inputs only, or for a module of the callback's own, is not ours to share."""
        ours = set(map(id, self._parameters()))
        if not isinstance(losses, list | tuple) or not all(isinstance(loss, Tensor) for loss in losses):
            return False
        if inputs is not None:
            return any(id(t) in ours for t in nested.tensors(inputs))
        return any(found is None or found & ours for found in map(parameters_behind, losses))

    def _part(self) -> Part:
        """The learner's batch: as it was weighed for the learner's own loss, if that has been computed."""
        step, loss = self.step, self.step.loss
        if step.in_micro_batches and not self._per_piece:
            return step.part
        if loss is None or loss.targets is not self.learn.yb:
            return step.measure(step.count())
        if not loss.reviewed:
            loss.weigh_early()
        return loss.part

    def _share(self, loss: Tensor, part: Part, whole: Part) -> float:
        if not part.rows:
            return 0.0
        own = self.step.loss
        terms = GraphReader(self.learn, int(part.rows)).terms(loss, None if own is None else own.node)
        if own is not None and terms.has_learner_loss and not own.as_one:  # that corrects its own share
            return part.rows / whole.rows
        if terms.has_penalty and not terms.means and not terms.others and part.is_sum:  # the same in every part
            return part.rows / whole.rows
        by_rows = not terms.others and math.isclose(part.share_of(whole), part.rows / whole.rows)
        if self.step.reduction.due and self.step.handlers.declared is None and part.weight and not by_rows:
            self._unchecked.append((last_operations(loss), part.is_sum))
            self.check_losses()
        return part.share_of(whole)

    def check_losses(self) -> None:
        """Warn unless each second loss looks like the learner's own, as soon as that has been computed."""
        own = self.step.loss
        if own is not None and own.part.rows and self._unchecked:
            if any(found != (last_operations(own.raw), own.part.is_sum) for found in self._unchecked):
                self.step.reduction.warn(Doubt.SECOND_LOSS)
            self._unchecked = []

    def _multiply(self, factor: float) -> None:
        for p in self._parameters() if factor != 1 else ():
            if p.grad is not None:
                p.grad.detach().mul_(factor)

    @contextmanager
    def _discarding(self, weightless: bool) -> Iterator[None]:
        """A part that counts for nothing may have a loss of 0/0, which no share makes harmless."""
        held = [(p, p.grad) for p in self._parameters()] if weightless else []
        for p, _ in held:
            p.grad = None
        yield
        for p, grad in held:
            p.grad = grad

    # What cannot be done piece by piece

    def _gradient_versions(self) -> list[tuple[int, int]]:
        grads = (p.grad for p in self._parameters())
        return [(0, 0) if grad is None else (id(grad), compat.write_count(grad)) for grad in grads]

    def _require_untouched_gradients(self) -> None:
        if self._gradients and self._gradients != self._gradient_versions():
            raise RuntimeError(
                f"A callback zeroes or changes gradients in {self.step.event}, where they hold those of the earlier "
                f"pieces of the batch. {_WAY_OUT}"
            )

    def check_weights(self) -> None:
        """Refuse weights that change between the backward passes of one batch's pieces."""
        if not self.in_micro_batches:
            return
        now = checksum(self._parameters())
        self._weights = now if self._weights is None else self._weights
        if math.isfinite(now) and not math.isclose(now, self._weights, rel_tol=1e-7):
            raise RuntimeError(
                "A callback changes the weights between its backward passes, by the gradient of one piece and not of "
                f"the whole batch. {_WAY_OUT}"
            )
