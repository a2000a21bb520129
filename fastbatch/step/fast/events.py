"""Firing an event of a step only to the callbacks that handle it.

fastai calls every callback for every event, and one that has no handler then searches the learner and the model for it.
Nothing is remembered here from one event to the next, so any change to the callbacks takes effect as it does in fastai.
"""

from collections.abc import Callable, Mapping
from functools import partial
from operator import attrgetter
from typing import Any

from fastai.callback.core import Callback

from fastbatch import compat
from fastbatch.utils.packages import is_fastai_function

STEP_EVENTS = frozenset(
    {"before_batch", "after_pred", "after_loss", "before_backward", "after_backward", "before_step", "after_step"}
    | {"after_batch"}
)
_ORDER = attrgetter("order")


def fire(learn: Any, event: str, stand_ins: Mapping[Any, Callable[[Any], None]]) -> None:
    """Fire one of the `STEP_EVENTS`. A handler that is a key of `stand_ins` is replaced by its value."""
    to_all = hasattr(learn, event) or not is_fastai_function(Callback.__call__)  # the model may have the handler
    for cb in sorted(learn.cbs.items, key=_ORDER):
        kind = type(cb)
        if to_all or kind.__call__ is not Callback.__call__ or event in (own := vars(cb)):
            cb(event)
        elif (handler := getattr(kind, event, None)) is None:
            if not compat.delegates_only_to(cb, learn):
                cb(event)
        elif is_fastai_function(handler) and handler in stand_ins:
            own[event] = partial(stand_ins[handler], cb)
            try:
                cb(event)  # which looks at `run`, `run_train` and `run_valid`, and names the callback in an error
            finally:
                del own[event]
        else:
            cb(event)
