"""Where the user's own callbacks take part in a step."""

import inspect
import math
from collections.abc import Callable
from contextlib import suppress
from numbers import Real
from typing import Any

import numpy as np
from fastai.callback.training import GradientAccumulation
from torch import Tensor

_EVENTS = (
    *("before_batch", "after_pred", "after_loss", "before_backward", "after_cancel_backward", "after_backward"),
    *("before_step", "after_cancel_step", "after_step", "after_batch"),
)


class DeclaredWeight:
    """The base of `LossWeightCallback`."""

    fn: Callable[[Any], Any]

    def weight_of(self, learn: Any) -> float:
        """What the mean loss over the learner's batch divides by."""
        value = self.fn(learn)
        is_array = isinstance(value, Tensor | np.ndarray)
        number = value.item() if is_array and math.prod(value.shape) == 1 else value
        if not isinstance(number, Real):
            shown = f"an array of shape {tuple(value.shape)}" if is_array else repr(value)
            raise TypeError(
                f"The function of LossWeightCallback returned {shown}, which is not a number. Return what the loss "
                "over this batch divides by, such as (learn.y != -100).sum()."
            )
        if not 0 <= float(number) < math.inf:
            raise ValueError(
                f"The function of LossWeightCallback returned {number}. Return what the loss over this batch divides "
                "by: a finite number, which is 0 if nothing in the batch counts."
            )
        return float(number)

    def estimate(self, learn: Any) -> float | None:
        """The weight ahead of time, or None if the function needs what has not been computed yet."""
        with suppress(Exception):  # hides no fault, since `weight_of` is called again once the loss is there
            return self.weight_of(learn)
        return None


def _handles(cb: Any, event: str) -> bool:
    handler = inspect.getattr_static(cb, event, None)
    return handler is not None and not str(getattr(handler, "__module__", "")).startswith(("fastai.", "fastbatch."))


class Handlers:
    """What a learner's callbacks do in a step. Those of fastai and fastbatch are known, and do not count."""

    def __init__(self, cbs: list[Any]) -> None:
        self.cbs = cbs
        self.events = frozenset(event for event in _EVENTS if any(_handles(cb, event) for cb in cbs))
        self.declared = next((cb for cb in cbs if isinstance(cb, DeclaredWeight)), None)
        # They run between backward and the optimizer, where they may cancel the step on one rank.
        self.may_cancel_late = not self.events.isdisjoint(("after_backward", "before_step"))
        # They run after backward also in batches that `GradientAccumulation` ends without a step.
        last = min((cb.order for cb in cbs if isinstance(cb, GradientAccumulation)), default=math.inf)
        self.read_gradients = "after_backward" in self.events or any(
            cb.order <= last and _handles(cb, "before_step") for cb in cbs
        )

    def of(self, learn: Any) -> "Handlers":
        """These, or new ones if the learner's callbacks have changed."""
        cbs = learn.cbs.items
        return self if list(map(id, cbs)) == list(map(id, self.cbs)) else Handlers(list(cbs))
