"""Finding which events of a step the user's callbacks handle, and the loss weight that one may declare."""

import inspect
import math
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np
from fastai.callback.training import GradientAccumulation
from torch import Tensor

from fastbatch.utils.packages import package_of

_EVENTS = (
    *("before_batch", "after_pred", "after_loss", "before_backward", "after_cancel_backward", "after_backward"),
    *("before_step", "after_cancel_step", "after_step", "after_batch"),
)


class DeclaredWeight:
    """A callback or loss that says what the loss divides by. By this base class, a step need not import either."""

    fn: Callable[[Any], Any]

    def is_confirmed(self) -> bool | None:
        """Whether the weight has been seen to be right, or None if the step should probe the loss to find out."""
        return None

    def weight_of(self, learn: Any) -> float:
        """Return what the mean loss over the learner's current batch divides by."""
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


def _has_user_handler(cb: Any, event: str) -> bool:
    """Whether code other than fastai's and ours handles `event`. It may be set on an instance of fastai's class."""
    handler = inspect.getattr_static(cb, event, None)
    return handler is not None and package_of(handler) not in ("fastai", "fastbatch")


class Handlers:
    """Where the user's callbacks run in a step. fastai's and ours do not count, since we know what they do."""

    def __init__(self, cbs: list[Any], loss_func: Any = None) -> None:
        self.cbs, self.loss_func = cbs, loss_func
        self.events = frozenset(event for event in _EVENTS if any(_has_user_handler(cb, event) for cb in cbs))
        self.declared = next((each for each in (*cbs, loss_func) if isinstance(each, DeclaredWeight)), None)
        # Some run between backward and the optimizer, where they may cancel the step on one rank only.
        self.may_cancel_late = not self.events.isdisjoint(("after_backward", "before_step"))
        # Some run after backward even in batches that `GradientAccumulation` ends without an optimizer step.
        accumulation = min((cb.order for cb in cbs if isinstance(cb, GradientAccumulation)), default=math.inf)
        self.may_read_gradients = "after_backward" in self.events or any(
            cb.order <= accumulation and _has_user_handler(cb, "before_step") for cb in cbs
        )

    def refreshed(self, learn: Any) -> "Handlers":
        """Return this object, or a new one if the learner's callbacks or loss function have changed."""
        cbs = learn.cbs.items
        same = learn.loss_func is self.loss_func and list(map(id, cbs)) == list(map(id, self.cbs))
        return self if same else Handlers(list(cbs), learn.loss_func)
