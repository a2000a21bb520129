"""Keeping autocast balanced. fastai's `MixedPrecision` enters it in `before_batch`, and leaves it in `after_loss`."""

from collections.abc import Callable
from typing import Any

import torch

_DEVICES = ("cpu", "cuda", "mps")


def _depth() -> int:
    torch.autocast_increment_nesting()  # torch has no getter for the depth
    return torch.autocast_decrement_nesting()


def run_restoring_autocast(batch: Callable[..., None], *args: Any) -> None:
    """Run `batch`, and leave autocast if an error or a cancellation has skipped `after_loss`.

    Left on, autocast would keep its half-precision copies of the weights for good, and the model would stop learning.
    """
    before = _depth()
    modes = [(torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in _DEVICES]
    try:
        batch(*args)
    finally:
        if (excess := _depth() - before) > 0:
            for _ in range(excess):
                torch.autocast_decrement_nesting()
            for kind, (enabled, dtype) in zip(_DEVICES, modes, strict=True):
                torch.set_autocast_enabled(kind, enabled)
                torch.set_autocast_dtype(kind, dtype)
            torch.clear_autocast_cache()


class ReenterableAutocast:
    """Wraps an autocast that was entered once for a batch, so that each micro-batch can enter and leave it."""

    def __init__(self, context: Any) -> None:
        self.context, self.entered = context, True

    def __enter__(self) -> None:
        if not self.entered:
            self.context.__enter__()
        self.entered = True

    def __exit__(self, *error: Any) -> None:
        if self.entered:
            self.context.__exit__(None, None, None)
        self.entered = False
