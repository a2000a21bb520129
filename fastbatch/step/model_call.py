"""Calling a learner's model outside its loop, in the way in which the loop calls it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any


class CallsModel:
    """Base class of a callback that calls the model in another way than fastai's `model(*xb)`."""

    def calling_model(self) -> AbstractContextManager[Callable[..., Any]]:
        """Return a context that gives a function of `*xb`. Inside it, `loss_func` works on that function's result."""
        raise NotImplementedError


def calling_model(learn: Any) -> AbstractContextManager[Callable[..., Any]]:
    """Return that context for `learn`. For most learners it gives the model itself."""
    caller = next((cb for cb in learn.cbs if isinstance(cb, CallsModel)), None)
    return nullcontext(learn.model) if caller is None else caller.calling_model()
