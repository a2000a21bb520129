"""Trying a loss function on other selections of rows, to see how it combines them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastbatch.distributed.single import no_collectives
from fastbatch.step.graph import GraphReader, nodes_behind
from fastbatch.utils import nested
from fastbatch.utils.patches import patched
from fastbatch.utils.rollback import rolled_back

_KEPT_BYTES = 2**18  # a larger row of the output, such as a language model's, is not kept or sent
_GAP = torch.empty(0, 0, 0, dtype=torch.uint8, device="cpu")
_HALF = (torch.float16, torch.bfloat16)


def _detached(tensor: Tensor) -> Tensor:
    """In at least single precision, so that rounding is not mistaken for another way to combine rows."""
    return tensor.detach().float() if tensor.dtype in _HALF else tensor.detach()


class Probe:
    """A loss function with the output and targets of one part of a batch. Trials undo what it notes down."""

    def __init__(self, learn: Any, rows: int) -> None:
        self.learn, self.loss_func, self.rows = learn, learn.loss_func, rows
        self.arguments = nested.map_tensors(_detached, (learn.pred, *learn.yb))
        self.device = learn.loss.device
        self.tolerance = 3e-5 if self.device.type == "cpu" else 5e-4  # a GPU picks its kernels by the batch size

    def _take(self, rows: slice, arguments: Any = None) -> Any:
        pred, *yb = arguments or self.arguments
        if isinstance(pred, list):  # it may have an entry for each item, which a tuple of as many outputs has not
            return nested.take_rows((pred, *yb), rows, self.rows)
        return nested.take_rows(pred, rows, self.rows), *nested.take_rows(yb, rows, self.rows)

    def _call(self, arguments: Any, grad: bool = False) -> Tensor:
        with (
            rolled_back(self.loss_func),
            torch.set_grad_enabled(grad),
            torch.autocast(self.device.type, enabled=False),
            no_collectives(),
        ):
            loss: Tensor = self.loss_func(*arguments)
        return loss

    def _loss(self, *parts: Any, sizes: Sequence[int] = ()) -> float:
        return float(self._call(nested.join_rows(parts, sizes)))

    def _combines(self, whole: float, parts: Sequence[float], sizes: Sequence[float], as_sum: bool) -> bool:
        terms = [part * (1 if as_sum else size / sum(sizes)) for part, size in zip(parts, sizes, strict=True)]
        margin = self.tolerance * sum(map(abs, terms)) + 1e-6
        return math.isfinite(margin) and abs(whole - sum(terms)) <= margin

    def reduction(self) -> tuple[bool | None, bool]:
        """Whether the loss is a sum (None if these rows cannot tell), and whether its parts make up its whole."""
        rows = self.rows
        if not nested.can_take_rows(self.arguments[1:], rows):
            return None, False
        count = min(rows, 4)
        once = self._loss(self._take(slice(count)))
        twice = self._loss(self._take(slice(count)), self._take(slice(count)), sizes=[count, count])
        trials = [(twice, [once, once], [count, count])]
        if rows > 1:
            cut = max(1, rows // 3)
            parts = [self._loss(self._take(part)) for part in (slice(cut), slice(cut, rows))]
            trials.append((self._loss(self.arguments), parts, [cut, rows - cut]))
        trials = [trial for trial in trials if math.isfinite(trial[0])]
        as_mean, as_sum = (all(self._combines(*trial, kind) for trial in trials) for kind in (False, True))
        if as_mean != as_sum:
            return as_sum, True
        return abs(twice - 2 * once) < abs(twice - once) if once and math.isfinite(once) else None, as_mean

    def divides_by(self, weigh: Callable[[], float | None]) -> bool:
        """False if the loss is seen not to be a mean over what `weigh` gives for the learner's batch."""
        rows, cut = self.rows, max(1, self.rows // 3)
        whole = self._loss(self.arguments)
        if rows < 2 or whole != self._loss(self.arguments):  # it is NaN, or draws at random
            return True
        weights, losses = [], []
        for part in (slice(cut), slice(cut, rows)):
            pred, *yb = arguments = self._take(part)
            with patched(self.learn, xb=nested.take_rows(self.learn.xb, part, rows), yb=tuple(yb), pred=pred):
                weights.append(weigh() or 0)
            losses.append(self._loss(arguments))
        if not all(weights) or not math.isclose(sum(weights), weigh() or 0, rel_tol=1e-5):
            return True
        return self._combines(whole, losses, weights, as_sum=False)

    def _shared(self) -> set[int]:
        """The ids of the tensors that have no row for each item."""
        return set(map(id, nested.tensors(self.arguments))) & set(map(id, nested.tensors(self._take(slice(0)))))

    def uses_model_terms(self) -> bool:
        """Whether the loss takes in something that the model has already reduced over the batch."""
        shared, real = self._shared(), iter(nested.tensors((self.learn.pred, *self.learn.yb)))

        def attached(tensor: Tensor) -> Tensor:
            original = next(real)
            return original.to(tensor.dtype) if id(tensor) in shared else tensor

        few = slice(min(self.rows, 4))
        arguments = self._take(few, nested.map_tensors(attached, self.arguments))
        if (root := self._call(arguments, grad=True).grad_fn) is None:
            return False
        # What this call and the real one have in common was made before either, so by the model.
        older = set(nodes_behind([root])) & set(nodes_behind([self.learn.loss_grad.grad_fn]))
        return GraphReader(self.learn, self.rows).depends_on_items(*older)

    def uses_scalar_outputs(self) -> bool:
        """Whether the loss changes with a scalar in the model's output. That is all one can tell without a graph."""
        pred, *yb = self._take(slice(1))
        moved = nested.map_tensors(lambda t: t + 1 if t.is_floating_point() and not t.ndim else t, pred)
        before = self._loss((pred, *yb))
        return math.isfinite(before) and self._loss((moved, *yb)) != before

    # Rows of other parts

    def sample(self) -> Any:
        """The first row, for the probe of another part. `_GAP` stands for what that one fills in itself."""
        shared, (pred, *yb) = self._shared(), self._take(slice(1))

        def kept(tensor: Tensor) -> Tensor:
            return _GAP if id(tensor) in shared else tensor.to("cpu", copy=True)

        pred = nested.map_tensors(lambda t: _GAP if t.nbytes > _KEPT_BYTES else kept(t), pred)
        return pred, *nested.map_tensors(kept, yb)

    def _filled(self, sample: Any) -> Any:
        """`sample` as a row of this part, or None if it has another form."""
        own, theirs = list(nested.tensors(self._take(slice(1)))), list(nested.tensors(sample))
        if len(own) != len(theirs):
            return None
        filled = iter([a if b.shape == _GAP.shape else b.to(a.device) for a, b in zip(own, theirs, strict=True)])
        return nested.map_tensors(lambda _: next(filled), sample)

    def _with(self, sample: Any, rows: int) -> tuple[float, list[float]] | None:
        """The loss over the first `rows` together with `sample`, and over each alone. None if they do not fit."""
        if (other := self._filled(sample)) is None:
            return None
        own = self._take(slice(rows))
        try:
            both = nested.join_rows([own, other], [rows, 1])
        except ValueError:  # they were padded to different widths
            return None
        return float(self._call(both)), [self._loss(own), self._loss(other)]

    def combines_with(self, sample: Any) -> bool:
        """Whether the loss is a mean or sum across parts too. Rows may be alike in each part, and differ between."""
        count = min(self.rows, 2)
        if (losses := self._with(sample, count)) is None or not math.isfinite(losses[0]):
            return True
        return any(self._combines(*losses, [count, 1], as_sum) for as_sum in (False, True))

    def spoils(self, sample: Any) -> bool | None:
        """Whether this part makes the finite loss of `sample` not finite. None if `sample` cannot tell."""
        if (losses := self._with(sample, self.rows)) is None or not math.isfinite(losses[1][1]):
            return None
        return not math.isfinite(losses[0])
