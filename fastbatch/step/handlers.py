"""Finding which events of a step the user's callbacks handle, and so which way a divided batch takes."""

import inspect
import math
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np
from fastai.callback.core import Callback
from fastai.callback.training import GradientAccumulation
from torch import Tensor

from fastbatch import compat
from fastbatch.step.known_losses import is_library_loss
from fastbatch.utils.packages import is_fastai_function, package_of

#: A callback of the user's that handles one of these can change the gradient.
GRADIENT_EVENTS = (
    *("after_pred", "after_loss", "before_backward", "after_cancel_backward", "after_backward", "before_step"),
)
_EVENTS = ("before_batch", *GRADIENT_EVENTS, "after_cancel_step", "after_step", "after_batch")


class DeclaredWeight:
    """A callback or loss that says what the loss divides by. By this base class, a step need not import either."""

    fn: Callable[[Any], Any] | None = None  # None for the number of items
    added: str | None = None  # what the terms that callbacks add divide by: "items", or the same "count"

    def holds(self, learn: Any) -> bool:
        """Whether the declaration is right for the loss that has just been computed."""
        return True

    def weight_of(self, learn: Any, rows: int) -> float:
        """Return what the mean loss over the learner's current batch of `rows` items divides by."""
        value = rows if self.fn is None else self.fn(learn)
        is_array = isinstance(value, Tensor | np.ndarray)
        number = value.item() if is_array and math.prod(value.shape) == 1 else value  # type: ignore[union-attr]
        if not isinstance(number, Real):
            shown = f"an array of shape {tuple(np.shape(value))}" if is_array else repr(value)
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
    handlers = inspect.getattr_static(cb, event, None), type(cb).__call__
    return any(handler is not None and package_of(handler) not in ("fastai", "fastbatch") for handler in handlers)


class Handlers:
    """Where the user's callbacks run in a step. fastai's and ours do not count, since we know what they do."""

    def __init__(self, learn: Any, training: bool) -> None:
        self.cbs, self.loss_func, self.training = list(learn.cbs.items), learn.loss_func, training
        running = [cb for cb in self.cbs if (cb.run_train if training else cb.run_valid)]
        events = _EVENTS if training else ("before_batch", "after_pred", "after_loss", "after_batch")
        handled = [(cb, event) for cb in running for event in events if _has_user_handler(cb, event)]
        self.events = frozenset(event for _, event in handled)
        self.declared = next((each for each in (*self.cbs, self.loss_func) if isinstance(each, DeclaredWeight)), None)
        # Some run between backward and the optimizer, where they may cancel the step on one rank only.
        self.may_cancel_late = not self.events.isdisjoint(("after_backward", "before_step"))
        # Some run after backward even in batches that `GradientAccumulation` ends without an optimizer step.
        accumulation = min((cb.order for cb in self.cbs if isinstance(cb, GradientAccumulation)), default=math.inf)
        self.may_read_gradients = "after_backward" in self.events or any(
            event == "before_step" and cb.order <= accumulation for cb, event in handled
        )
        self.why_gather_inputs = self.why_gather = None
        if self.declared is None:
            self.why_gather_inputs = self._why_gather_inputs(learn, handled)
            self.why_gather = self.why_gather_inputs or self._why_gather_outputs()

    def _why_gather_inputs(self, learn: Any, handled: list[tuple[Any, str]]) -> str | None:
        """Return why the callbacks must see the global batch, or None if they need not."""
        for cb, event in handled:
            if event in GRADIENT_EVENTS:
                return f"{type(cb).__name__} handles {event}"
        owner = getattr(self.loss_func, "__self__", None)  # such a loss reads what its callback has kept of the batch
        if isinstance(owner, Callback) and not is_library_loss(self.loss_func):
            return f"{type(owner).__name__} computes the loss"
        if not is_fastai_function(getattr(type(learn), compat.LOOP_METHODS["compute"])):
            return f"{type(learn).__name__} has a step of its own"
        return None

    def _why_gather_outputs(self) -> str | None:
        name = getattr(self.loss_func, "__name__", type(self.loss_func).__name__)
        return None if is_library_loss(self.loss_func) else f"it does not know what the loss {name} divides by"

    def refreshed(self, learn: Any) -> "Handlers":
        """Return this object, or a new one if the learner's callbacks, loss function or phase have changed."""
        same_cbs = list(map(id, learn.cbs.items)) == list(map(id, self.cbs))
        same = same_cbs and learn.loss_func is self.loss_func and learn.training == self.training
        return self if same else Handlers(learn, learn.training)
