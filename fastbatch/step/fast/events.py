"""Firing an event of a step only to the callbacks that handle it.

fastai calls every callback for every event, and one that has no handler then searches the learner and the model for it.
Nothing is remembered here about a callback from one event to the next, so any change takes effect as it does in fastai.
"""

from collections.abc import Callable, Mapping
from functools import partial
from operator import attrgetter
from typing import Any

from fastai.callback.core import Callback

from fastbatch import compat
from fastbatch.utils.packages import is_fastai_function

STEP_EVENTS = frozenset({
    "before_batch", "after_pred", "after_loss", "before_backward", "after_backward", "before_step", "after_step",
    "after_batch",
})  # fmt: skip
_ORDER = attrgetter("order")


class Dispatcher:
    """Fires the `STEP_EVENTS` of one pass. A handler of fastai's that is a key of `stand_ins` is replaced."""

    def __init__(self, learn: Any, stand_ins: Mapping[Any, Callable[[Any], None]]) -> None:
        self.learn = learn
        self._stand_ins = {handler: ours for handler, ours in stand_ins.items() if is_fastai_function(handler)}
        self._stock_call = Callback.__call__ if is_fastai_function(Callback.__call__) else None
        self._model: Any = None
        self._inherited: set[str] = set()  # the events for which the learner or that model has a handler

    def _is_inherited(self, event: str) -> bool:
        """Whether the learner or the model has a handler, which fastai calls for each callback that has none."""
        learn = self.learn
        if learn.model is not self._model:
            self._model, self._inherited = learn.model, {name for name in STEP_EVENTS if hasattr(learn, name)}
        return event in self._inherited or event in learn.__dict__ or event in getattr(self._model, "__dict__", ())

    def fire(self, event: str) -> None:
        """Do what `learn(event)` does."""
        learn, to_all = self.learn, self._is_inherited(event)
        for cb in sorted(learn.cbs.items, key=_ORDER):
            kind = type(cb)
            if to_all or kind.__call__ is not self._stock_call or event in (own := cb.__dict__):
                cb(event)
            elif (handler := getattr(kind, event, None)) is None:
                if compat.delegates_only_to(cb, learn):
                    continue
                cb(event)
            elif is_fastai_function(handler) and handler in self._stand_ins:
                own[event] = partial(self._stand_ins[handler], cb)
                try:
                    cb(event)  # which looks at `run`, `run_train` and `run_valid`, and names the callback in an error
                finally:
                    del own[event]
            else:
                cb(event)
            to_all = self._is_inherited(event)  # the handler may have changed that
