"""Taking back an attempt at a training batch."""

from typing import Any

from fastbatch.distributed.copies import overwrite
from fastbatch.utils import rng
from fastbatch.utils.parameters import named_parameters


class Undo:
    """What an attempt at a training batch changes: gradients, buffers and the random state."""

    def __init__(self, learn: Any, gradients_held: bool) -> None:
        self.random = rng.get_state(cuda=True)
        self.buffers = [(buffer, buffer.clone()) for buffer in learn.model.buffers()]
        # Gradients that are being accumulated are set aside. Zeroed ones need no copy.
        self.grads = [(p, p.grad) for p in named_parameters(learn).values() if p.requires_grad]
        self.held = gradients_held
        if gradients_held:
            for p, _ in self.grads:
                p.grad = None

    def drop_gradients(self) -> None:
        """Forget the gradients of the attempt."""
        for p, before in self.grads:
            p.grad = None if self.held or before is None else before.zero_()

    def rewind(self) -> None:
        """Go back to before the attempt."""
        self.drop_gradients()
        rng.set_state(self.random)
        for buffer, before in self.buffers:
            overwrite(buffer, before)

    def rescale(self, factor: float) -> None:
        """Multiply the gradients of the attempt."""
        for p, _ in self.grads:
            if p.grad is not None:
                p.grad.mul_(factor)

    def merge(self) -> None:
        """Add back the gradients that were set aside."""
        for p, before in self.grads if self.held else ():
            if before is not None:
                p.grad = before if p.grad is None else before.add_(p.grad)
