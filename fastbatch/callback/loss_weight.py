"""Saying what a loss divides by."""

# %% ../../nbs/distributed.ipynb #api
from collections.abc import Callable
from typing import Any, Literal

from fastbatch.loop.callback import HookedCallback
from fastbatch.step.handlers import DeclaredWeight
from fastbatch.utils import checks


class LossWeightCallback(DeclaredWeight, HookedCallback):
    """Declares what a mean loss divides by, so that ranks and micro-batches need not gather their outputs."""

    def __init__(
        self,
        fn: Callable[[Any], Any] | None = None,  # Given the learner, returns what counts in its batch; None: its items
        added: Literal["items", "count"] | None = None,  # What terms that callbacks add divide by, if `fn` differs
        **unknown: Any,
    ) -> None:
        checks.known_options("LossWeightCallback", unknown, ["fn", "added"])
        if fn is not None and not callable(fn):
            raise TypeError(
                f"LossWeightCallback takes a function of the learner, not {fn!r}. Write, for example, "
                "LossWeightCallback(lambda learn: (learn.y != -100).sum())."
            )
        if added not in (None, "items", "count"):
            raise ValueError(f'added={added!r} is not a divisor. Use "items", or "count" for what fn returns.')
        self.fn, self.added = fn, added
