"""Backward passes that callbacks run themselves, as in adversarial or sharpness-aware training."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fastbatch import compat
from fastbatch.distributed import gather
from fastbatch.distributed.consistency import checksum
from fastbatch.distributed.gradients import GradientReducer, parameters_in_graph
from fastbatch.distributed.local import is_local
from fastbatch.step.gathered import Gathered
from fastbatch.step.parts import Part, combine
from fastbatch.step.way import Way
from fastbatch.step.weighted import Weighted
from fastbatch.utils import nested
from fastbatch.utils.parameters import named_parameters

_WHERE = "a callback's backward pass"
_PART_EVENTS = ("after_pred", "after_loss", "before_backward")  # the weighted way fires them for each micro-batch
_ONCE_ONLY = (
    "With a declared loss, after_pred, after_loss and before_backward run for each micro-batch. Do this in "
    "before_batch or after_backward, which run once for the whole batch, or remove LossWeightCallback."
)


class _Intercepting(TorchFunctionMode):
    """A context that hands each call of `backward` and of `torch.autograd.grad` to a function."""

    def __init__(self, backward: Callable[..., None], grad: Callable[..., Any]) -> None:
        super().__init__()
        self.handlers = {Tensor.backward: backward, torch.autograd.backward: backward, torch.autograd.grad: grad}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        handler = self.handlers.get(func)
        if handler is None or is_local():
            return func(*args, **(kwargs or {}))
        return handler(func, *args, **(kwargs or {}))


class CallbackBackward:
    """Leaves the gradient of the whole batch in `p.grad` after a callback's backward pass, or refuses the pass.

    A callback that sees the global batch needs only the averaging. One that sees a part has its loss weighted as the
    learner's is, which takes a declaration.
    """

    def __init__(self, learn: Any, reducer: GradientReducer | None) -> None:
        self.learn, self.reducer = learn, reducer
        self.in_micro_batches = False  # a callback has called backward in some micro-batch
        self._checksum: float | None = None  # of the parameters, at the first such call
        self._gradients: list[tuple[int, int]] = []  # as they must stay, while they are those of some micro-batches

    def _parameters(self) -> list[Any]:
        return list(named_parameters(self.learn).values())

    @contextmanager
    def intercepted(self, way: Way, event: str, in_micro_batches: bool) -> Iterator[None]:
        """Catch the backward passes inside the block, unless it is given the batch as in one process."""
        in_part = in_micro_batches and isinstance(way, Weighted) and event in _PART_EVENTS
        if not (self.learn.training and way.divided and (in_part or way.comm.world > 1 or isinstance(way, Gathered))):
            yield
            return
        self._gradients = self._gradient_versions() if in_part and way.micro_batches > 1 else []
        with _Intercepting(partial(self._backward, way, in_part), partial(self._grad, way)):
            yield
        self._check_gradients()

    def _backward(self, way: Way, in_part: bool, func: Any, tensors: Any, *args: Any, **kwargs: Any) -> None:
        losses = list(nested.tensors(tensors))
        trains = self._reaches_parameters(losses, kwargs.get("inputs"))
        if isinstance(way, Gathered) and way.callbacks_see_whole:
            for loss in losses:
                way.check(loss)
            with way.backpropagating():
                func(tensors, *args, **kwargs)
            if trains and self.reducer is not None:
                self.reducer.average(self._parameters(), _WHERE)
        elif not trains:
            func(tensors, *args, **kwargs)
        elif isinstance(way, Weighted) and way.declared is not None:
            self._weighted(way, in_part, partial(self._run, func, tensors, args, kwargs))
        else:
            raise ValueError(
                "A callback or the optimizer calls backward on one rank's slice, and fastbatch cannot know what that "
                "loss divides by. If it and the learner's are means over items, add LossWeightCallback() to the "
                "learner's cbs. Or give a callback an empty after_pred method, so that all see the global batch."
            )

    def _reaches_parameters(self, losses: list[Tensor], inputs: Any) -> bool:
        """Whether this backward trains the learner, and is not only for the inputs or for a callback's own module."""
        ids = set(map(id, self._parameters()))
        if inputs is not None:
            return any(id(t) in ids for t in nested.tensors(inputs))
        reached = (parameters_in_graph(loss, self._parameters()) for loss in losses)
        return any(found is None or found & ids for found in reached)

    @staticmethod
    def _run(func: Any, tensors: Any, args: Any, kwargs: Any, share: Callable[[Tensor], float]) -> None:
        func(nested.map_tensors(lambda loss: loss * share(loss), tensors), *args, **kwargs)

    def _weighted(self, way: Weighted, in_part: bool, run: Callable[[Callable[[Tensor], float]], None]) -> None:
        part, world, params = way.size(), way.comm.world, self._parameters()
        if in_part:
            self._check_gradients()
            self.in_micro_batches, whole = True, way.whole
            self.check_parameters()
        else:
            whole = self._sync_sizes(way, part)
            way.whole = way.whole if way.whole.rows else whole
        # The new gradients are to be summed over the ranks, so that an input's is right, and the held ones averaged.
        _scale_gradients(params, 1 / world)
        held = [(p, p.grad) for p in params] if not part.share_of(whole) else []
        for p, _ in held:  # the loss of a part that does not count may be 0/0, which a share of 0 leaves NaN
            p.grad = None
        run(lambda loss: way.share(loss, part, whole))
        for p, grad in held:
            p.grad = grad
        _scale_gradients(params, world)
        if in_part:
            self._gradients = self._gradients and self._gradient_versions()
        elif self.reducer is not None:
            self.reducer.average(params, _WHERE)

    def _sync_sizes(self, way: Way, part: Part) -> Part:
        rows = way.comm.sync(_WHERE, [part.rows, part.weight, checksum(self._parameters())]).follow().values
        if any(math.isfinite(row[2]) and not math.isclose(row[2], rows[0][2], rel_tol=1e-7) for row in rows):
            raise RuntimeError(
                "A callback calls backward while the ranks hold different weights, so it has changed them by what "
                "one rank alone has seen or drawn. Take the gradient from `p.grad` after backward, which holds that "
                "of the whole batch, and draw noise from a generator with a fixed seed."
            )
        return combine([Part(row[0], row[1]) for row in rows])

    def _grad(self, way: Way, func: Any, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        ids = set(map(id, self._parameters()))
        sees_whole = isinstance(way, Gathered) and way.callbacks_see_whole
        if not sees_whole and any(id(t) in ids for t in nested.tensors(inputs)):
            raise ValueError(
                "A callback calls torch.autograd.grad for the parameters, on one rank's slice or one micro-batch. Call "
                "backward and read `p.grad`, which holds the gradient of the whole batch. Or do this between "
                "after_pred and before_step, without LossWeightCallback."
            )
        with way.backpropagating():
            grads = func(outputs, inputs, *args, **kwargs)
        pairs = zip(nested.tensors(inputs), grads, strict=False)
        return tuple(self._averaged(way, grad) if id(t) in ids else grad for t, grad in pairs) or grads

    @staticmethod
    def _averaged(way: Way, own: Tensor | None) -> Tensor | None:
        grads = [grad for grad in gather.all_gather(way.comm, _WHERE, own) if grad is not None]
        return torch.stack(grads).sum(0) / way.comm.world if grads else None

    # What cannot be done one micro-batch at a time

    def start_attempt(self) -> None:
        """Forget any earlier attempt at the batch."""
        self.in_micro_batches, self._checksum = False, None

    def _gradient_versions(self) -> list[tuple[int, int]]:
        grads = (p.grad for p in self._parameters())
        return [(0, 0) if grad is None else (id(grad), compat.write_count(grad)) for grad in grads]

    def _check_gradients(self) -> None:
        if self._gradients and self._gradients != self._gradient_versions():
            raise RuntimeError(f"A callback zeroes or changes the gradients of earlier micro-batches. {_ONCE_ONLY}")

    def check_parameters(self) -> None:
        """Raise if a callback has changed the model's weights between the backward passes of one batch."""
        if not self.in_micro_batches:
            return
        now = checksum(self._parameters())
        self._checksum = now if self._checksum is None else self._checksum
        if math.isfinite(now) and not math.isclose(now, self._checksum, rel_tol=1e-7):
            raise RuntimeError(
                "A callback changes the weights between its backward passes, by the gradient of one micro-batch and "
                f"not of the whole batch. {_ONCE_ONLY}"
            )


def _scale_gradients(params: list[Any], factor: float) -> None:
    for p in params if factor != 1 else ():
        if p.grad is not None:
            p.grad.detach().mul_(factor)
