"""Calling a loss function on selections of a batch's rows, to see how it combines them."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastbatch.distributed.single_rank import forbid_collectives
from fastbatch.step.losses.graph import GraphReader, nodes_behind
from fastbatch.utils import nested
from fastbatch.utils.patches import patched
from fastbatch.utils.rollback import rolled_back

_MAX_SAMPLE_BYTES = 2**18  # a larger row of the output, such as a language model's, is not kept or sent
_OMITTED = torch.empty(0, 0, 0, dtype=torch.uint8, device="cpu")  # in a sample, a tensor that was not kept
_HALF = (torch.float16, torch.bfloat16)


def _detached(tensor: Tensor) -> Tensor:
    """Detach `tensor` in at least single precision, so that rounding is not mistaken for another reduction."""
    return tensor.detach().float() if tensor.dtype in _HALF else tensor.detach()


class _Split(NamedTuple):
    """The loss over some rows, and over the parts that they were split into."""

    whole: float
    parts: Sequence[float]
    weights: Sequence[float]  # of the parts


class Probe:
    """Calls the learner's loss on rows of its predictions and targets. What a call changes in the loss is undone."""

    def __init__(self, learn: Any, rows: int) -> None:
        self.learn, self.loss_func, self.rows = learn, learn.loss_func, rows
        self.arguments = nested.map_tensors(_detached, (learn.pred, *learn.yb))
        self.device = learn.loss.device
        self.tolerance = 3e-5 if self.device.type == "cpu" else 5e-4  # a GPU picks its kernels by the batch size

    def _take(self, rows: slice, arguments: Any = None) -> Any:
        pred, *yb = arguments or self.arguments
        if isinstance(pred, list):  # a list may have an entry for each item, while a tuple has one for each output
            return nested.take_rows((pred, *yb), rows, self.rows)
        return nested.take_rows(pred, rows, self.rows), *nested.take_rows(yb, rows, self.rows)

    def _call(self, arguments: Any, grad: bool = False) -> Tensor:
        with (
            rolled_back(self.loss_func),
            torch.set_grad_enabled(grad),
            torch.autocast(self.device.type, enabled=False),
            forbid_collectives(),
        ):
            loss: Tensor = self.loss_func(*arguments)
        return loss

    def _loss(self, *parts: Any, sizes: Sequence[int] = ()) -> float:
        return float(self._call(nested.join_rows(parts, sizes)))

    def _adds_up(self, split: _Split, as_sum: bool) -> bool:
        """Whether the loss of the whole is the sum, or else the weighted mean, of the losses of the parts."""
        shares = [1 if as_sum else weight / sum(split.weights) for weight in split.weights]
        terms = [part * share for part, share in zip(split.parts, shares, strict=True)]
        margin = self.tolerance * sum(map(abs, terms)) + 1e-6
        return math.isfinite(margin) and abs(split.whole - sum(terms)) <= margin

    def reduction(self) -> tuple[bool | None, bool]:
        """Return whether the loss is a sum (None if these rows cannot tell), and whether its parts add up."""
        rows = self.rows
        if not nested.can_take_rows(self.arguments[1:], rows):
            return None, False
        count = min(rows, 4)
        once = self._loss(self._take(slice(count)))
        twice = self._loss(self._take(slice(count)), self._take(slice(count)), sizes=[count, count])
        splits = [_Split(twice, [once, once], [count, count])]
        if rows > 1:
            cut = max(1, rows // 3)
            parts = [self._loss(self._take(part)) for part in (slice(cut), slice(cut, rows))]
            splits.append(_Split(self._loss(self.arguments), parts, [cut, rows - cut]))
        splits = [split for split in splits if math.isfinite(split.whole)]
        is_mean = all(self._adds_up(split, as_sum=False) for split in splits)
        is_sum = all(self._adds_up(split, as_sum=True) for split in splits)
        if is_mean != is_sum:
            return is_sum, True
        if not once or not math.isfinite(once):
            return None, is_mean
        return abs(twice - 2 * once) < abs(twice - once), is_mean  # whichever it is closer to

    def divides_by(self, weigh: Callable[[], float | None]) -> bool:
        """Whether the loss may be a mean over what `weigh` returns for the learner's batch. True unless disproved."""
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
        return self._adds_up(_Split(whole, losses, weights), as_sum=False)

    def _shared(self) -> set[int]:
        """Return the ids of the tensors that have no row for each item."""
        return set(map(id, nested.tensors(self.arguments))) & set(map(id, nested.tensors(self._take(slice(0)))))

    def uses_model_terms(self) -> bool:
        """Whether the loss uses a value that the model has already reduced over the batch."""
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
        """Whether the loss changes with a scalar in the model's output. Validation has no graph to tell more."""
        pred, *yb = self._take(slice(1))
        moved = nested.map_tensors(lambda t: t + 1 if t.is_floating_point() and not t.ndim else t, pred)
        before = self._loss((pred, *yb))
        return math.isfinite(before) and self._loss((moved, *yb)) != before

    # Rows of other parts

    def sample(self) -> Any:
        """Return the first row, for probing together with another part. Large and shared tensors are left out."""
        shared, (pred, *yb) = self._shared(), self._take(slice(1))

        def kept(tensor: Tensor) -> Tensor:
            return _OMITTED if id(tensor) in shared else tensor.to("cpu", copy=True)

        pred = nested.map_tensors(lambda t: _OMITTED if t.nbytes > _MAX_SAMPLE_BYTES else kept(t), pred)
        return pred, *nested.map_tensors(kept, yb)

    def _filled(self, sample: Any) -> Any:
        """Fill the gaps in `sample` from this part's first row. Return None if it has another structure."""
        own, theirs = list(nested.tensors(self._take(slice(1)))), list(nested.tensors(sample))
        if len(own) != len(theirs):
            return None
        filled = iter([a if b.shape == _OMITTED.shape else b.to(a.device) for a, b in zip(own, theirs, strict=True)])
        return nested.map_tensors(lambda _: next(filled), sample)

    def _with_sample(self, sample: Any, rows: int) -> _Split | None:
        """Return the loss over the first `rows` and `sample`, together and apart, or None if they cannot be joined."""
        if (other := self._filled(sample)) is None:
            return None
        own = self._take(slice(rows))
        try:
            both = nested.join_rows([own, other], [rows, 1])
        except ValueError:  # they were padded to different widths
            return None
        return _Split(float(self._call(both)), [self._loss(own), self._loss(other)], [rows, 1])

    def combines_with(self, sample: Any) -> bool:
        """Whether the loss is a mean or sum across parts too. Rows of one part may be too alike to tell."""
        split = self._with_sample(sample, min(self.rows, 2))
        if split is None or not math.isfinite(split.whole):
            return True
        return self._adds_up(split, as_sum=False) or self._adds_up(split, as_sum=True)

    def spoils(self, sample: Any) -> bool | None:
        """Whether adding this part to `sample` makes its finite loss NaN or infinite. None if `sample` cannot tell."""
        split = self._with_sample(sample, self.rows)
        if split is None:
            return None
        _, loss_of_sample = split.parts
        return not math.isfinite(split.whole) if math.isfinite(loss_of_sample) else None
