"""Weighting the backward passes that callbacks run themselves, as in adversarial or sharpness-aware training."""

import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fastbatch import compat
from fastbatch.distributed.consistency import checksum
from fastbatch.distributed.gradients import parameters_in_graph
from fastbatch.distributed.local import is_local
from fastbatch.step.losses.graph import GraphReader, last_operations
from fastbatch.step.losses.problems import LossProblem
from fastbatch.step.parts import Part
from fastbatch.utils import nested
from fastbatch.utils.parameters import named_parameters
from fastbatch.utils.patches import patched

if TYPE_CHECKING:
    from fastbatch.step.weighted_step import Step

_MICRO_BATCH_EVENTS = ("after_pred", "after_loss", "before_backward")
_ADVICE = (
    "With micro-batches, after_pred, after_loss and before_backward run for each of them. Do this in before_batch or "
    "after_backward, which run once for the whole batch, or remove MicroBatchCallback."
)
_paused = 0  # how many `not_intercepted` blocks are open


@contextmanager
def not_intercepted() -> Iterator[None]:
    """Let through a backward pass that is already weighted, and those that reentrant checkpointing starts inside it."""
    global _paused
    _paused += 1
    try:
        yield
    finally:
        _paused -= 1


class ExtraBackwards:
    """Multiplies each loss that a callback backpropagates by the share of the part that it was computed on.

    In an event that fires once for each batch, the ranks then sum their gradients, so the callback sees those of the
    whole. In an event that fires for each micro-batch, the gradient just joins that of the micro-batch.
    """

    def __init__(self, step: "Step") -> None:
        self.step: Step = weakref.proxy(step)  # a cycle would keep the batch alive until a garbage collection
        self.learn = step.learn
        self.in_micro_batches = False  # a callback has called backward in some micro-batch
        self._micro_batches = 0
        self._checksum: float | None = None  # of the parameters, at the first such call
        self._expected_gradients: list[tuple[int, int]] = []  # empty if a callback may change them
        self._unchecked: list[tuple[list[str], bool]] = []  # the last operations and `is_sum` of callbacks' losses

    def start_attempt(self, micro_batches: int) -> None:
        """Forget any earlier attempt at the batch."""
        self._micro_batches, self.in_micro_batches, self._checksum = micro_batches, False, None

    @property
    def _in_micro_batch_event(self) -> bool:
        return self.step.in_micro_batches and self.step.event in _MICRO_BATCH_EVENTS

    def _parameters(self) -> list[Any]:
        return list(named_parameters(self.learn).values())

    @contextmanager
    def intercepted(self) -> Iterator[None]:
        """Replace `torch.autograd.backward`, which `Tensor.backward` calls, if the block sees a part of a batch."""
        sees_a_part = self.step.divided if self._in_micro_batch_event else self.step.ranks > 1
        if not (self.learn.training and sees_a_part):
            yield
            return
        gradients_are_partial = self._in_micro_batch_event and self._micro_batches > 1
        self._expected_gradients = self._gradient_versions() if gradients_are_partial else []
        backward = partial(self._backward, torch.autograd.backward)
        with patched(torch.autograd, backward=backward), compat.watching_grad(self._check_autograd_grad):
            yield
        self._check_gradients()

    def _backward(self, backward: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any) -> None:
        losses = [tensors] if isinstance(tensors, Tensor) else tensors
        if _paused or is_local() or not self._reaches_parameters(losses, kwargs.get("inputs")):
            backward(tensors, *args, **kwargs)
            return
        step, part = self.step, self._current_part()
        step.reduction.log_once("a callback calls backward itself, so its loss is weighted as well")
        if self._in_micro_batch_event:
            self._check_gradients()
            self.in_micro_batches, whole = True, step.whole
            self.check_parameters()
        else:
            whole = step.sync_for_backward(part)
            if not step.whole.rows:  # the ranks have not synced yet
                step.whole = whole
        weighted = [loss * self._share(loss, part, whole) for loss in losses]
        # The gradients held so far are to be averaged over the ranks, while the new ones are to be summed.
        self._scale_gradients(1 / step.ranks)
        counts = part.rows and (part.divisor or part.is_sum)
        with not_intercepted(), self._discarding_new_gradients(not counts):
            backward(weighted, *args, **kwargs)
        if self._in_micro_batch_event:
            self._scale_gradients(step.ranks)
            self._expected_gradients = self._gradient_versions() if self._expected_gradients else []
        else:
            step.sum_gradients()

    def _reaches_parameters(self, losses: Any, inputs: Any) -> bool:
        """Whether this backward trains the learner, and is not only for the inputs or for a callback's own module."""
        if not isinstance(losses, list | tuple) or not all(isinstance(loss, Tensor) for loss in losses):
            return False
        ids = set(map(id, self._parameters()))
        if inputs is not None:
            return any(id(t) in ids for t in nested.tensors(inputs))
        return any(found is None or found & ids for found in map(parameters_in_graph, losses))

    def _current_part(self) -> Part:
        """Return the part that the callback sees, with the weight of the learner's own loss if there is one yet."""
        step, loss = self.step, self.step.loss
        if step.in_micro_batches and not self._in_micro_batch_event:
            return step.part
        if loss is None or loss.targets is not self.learn.yb:
            return step.estimate_part(step.count())
        loss.estimate_declared_weight()
        return loss.part

    def _share(self, loss: Tensor, part: Part, whole: Part) -> float:
        """Return what to multiply a callback's `loss` by."""
        if not part.rows:
            return 0.0
        own, share_of_rows = self.step.loss, part.rows / whole.rows
        terms = GraphReader(self.learn, int(part.rows)).terms(loss, None if own is None else own.node)
        if own is not None and terms.has_learner_loss and not own.weighted_as_one:  # that term corrects its own share
            return share_of_rows
        if terms.has_penalty and not terms.means and not terms.has_others and part.is_sum:  # the same in every part
            return share_of_rows
        is_plain_mean = not terms.has_others and math.isclose(part.share_of(whole), share_of_rows)
        if self.step.reduction.check_due and self.step.handlers.declared is None and part.weight and not is_plain_mean:
            self._unchecked.append((last_operations(loss), part.is_sum))
            self.check_losses()
        return part.share_of(whole)

    def _scale_gradients(self, factor: float) -> None:
        for p in self._parameters() if factor != 1 else ():
            if p.grad is not None:
                p.grad.detach().mul_(factor)

    @contextmanager
    def _discarding_new_gradients(self, discard: bool) -> Iterator[None]:
        """Drop the gradients of a part that does not count. Its loss may be 0/0, which a share of 0 leaves NaN."""
        held = [(p, p.grad) for p in self._parameters()] if discard else []
        for p, _ in held:
            p.grad = None
        yield
        for p, grad in held:
            p.grad = grad

    # What cannot be done part by part

    def check_losses(self) -> None:
        """Warn unless the callbacks' losses end in the same operations as the learner's, once that is computed."""
        own = self.step.loss
        if own is not None and own.part.rows and self._unchecked:
            if any(found != (last_operations(own.original), own.part.is_sum) for found in self._unchecked):
                self.step.reduction.warn(LossProblem.SECOND_LOSS)
            self._unchecked = []

    def _check_autograd_grad(self, outputs: Any, inputs: Any, create_graph: bool) -> None:
        """Warn of a gradient for the parameters, and of a penalty on a mean's gradient, which grows as parts shrink."""
        step = self.step
        if _paused or is_local() or not step.reduction.check_due:
            return
        for_parameters = not set(map(id, self._parameters())).isdisjoint(map(id, inputs))
        scalars = [loss for loss in nested.tensors(outputs) if not loss.ndim] if create_graph else []
        if for_parameters or any(GraphReader(self.learn, step.count()).terms(loss).means for loss in scalars):
            step.reduction.warn(LossProblem.AUTOGRAD_GRAD)

    def _gradient_versions(self) -> list[tuple[int, int]]:
        grads = (p.grad for p in self._parameters())
        return [(0, 0) if grad is None else (id(grad), compat.write_count(grad)) for grad in grads]

    def _check_gradients(self) -> None:
        if self._expected_gradients and self._expected_gradients != self._gradient_versions():
            raise RuntimeError(
                f"A callback zeroes or changes gradients in {self.step.event}, where they hold those of the earlier "
                f"micro-batches. {_ADVICE}"
            )

    def check_parameters(self) -> None:
        """Raise if a callback has changed the model's weights between the backward passes of one batch."""
        if not self.in_micro_batches:
            return
        now = checksum(self._parameters())
        self._checksum = now if self._checksum is None else self._checksum
        if math.isfinite(now) and not math.isclose(now, self._checksum, rel_tol=1e-7):
            raise RuntimeError(
                "A callback changes the weights between its backward passes, by the gradient of one micro-batch and "
                f"not of the whole batch. {_ADVICE}"
            )
