"""Undoing an attempt at a training batch, so that it can be run again."""

from typing import Any

from fastbatch.distributed.tensor_copy import overwrite
from fastbatch.utils import rng
from fastbatch.utils.parameters import device_of, named_parameters


class RetryPoint:
    """The gradients, buffers and random state from before a training batch."""

    def __init__(self, learn: Any, gradients_held: bool) -> None:
        self.device = device_of(learn.model)
        self.rng_state = rng.get_state(self.device)
        self.buffers = [(buffer, buffer.clone()) for buffer in learn.model.buffers()]
        # Accumulated gradients are set aside, so that `p.grad` holds only the attempt's. Zeroed ones need no copy.
        self.grads = [(p, p.grad) for p in named_parameters(learn).values() if p.requires_grad]
        self.gradients_held = gradients_held
        if gradients_held:
            for p, _ in self.grads:
                p.grad = None

    def drop_gradients(self) -> None:
        """Discard the gradients of the attempt."""
        for p, before in self.grads:
            p.grad = None if self.gradients_held or before is None else before.zero_()

    def restore(self) -> None:
        """Go back to the state before the attempt."""
        self.drop_gradients()
        rng.set_state(self.rng_state, self.device)
        for buffer, before in self.buffers:
            overwrite(buffer, before)

    def scale_gradients(self, factor: float) -> None:
        """Multiply the gradients of the attempt, and not the accumulated ones, by `factor`."""
        for p, _ in self.grads:
            if p.grad is not None:
                p.grad.mul_(factor)

    def add_held_gradients(self) -> None:
        """Add back the accumulated gradients that were set aside."""
        for p, before in self.grads if self.gradients_held else ():
            if before is not None:
                p.grad = before if p.grad is None else before.add_(p.grad)
