"""Saying what a loss divides by."""

# %% ../../nbs/distributed.ipynb #api
from collections.abc import Callable
from typing import Any

from fastbatch.loop.callback import HookedCallback
from fastbatch.loop.order import Position
from fastbatch.step.handlers import DeclaredWeight
from fastbatch.utils import checks


class LossWeightCallback(DeclaredWeight, HookedCallback):
    """Weights ranks and micro-batches by what a mean loss divides by. It does nothing while batches stay whole."""

    position = Position.LOSS_WEIGHT

    def __init__(
        self,
        fn: Callable[[Any], Any],  # Given the learner, returns the tokens, boxes or values that count in its batch
        **unknown: Any,
    ) -> None:
        checks.known_options("LossWeightCallback", unknown, ["fn"])
        if not callable(fn):
            raise TypeError(
                f"LossWeightCallback takes a function of the learner, not {fn!r}. Write, for example, "
                "LossWeightCallback(lambda learn: (learn.y != -100).sum())."
            )
        self.fn = fn
