"""What fastbatch's callbacks have in common."""

import sys
from typing import Any

from fastai.callback.core import Callback

from fastbatch.callback._hooks import Hooks, Wrapper
from fastbatch.distributed.local import is_local
from fastbatch.resources import find_place


class HookedCallback(Wrapper, Callback):
    """A callback that is attached to the learner's hooks for as long as it is among the learner's callbacks.

    fastai takes a callback that was passed to `fit` off again even after an exception, when no event fires.
    """

    hooks: Hooks

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "learn" and value is not None:
            Hooks.of(value).refuse_twins([self])
            vars(self)["hooks"] = Hooks.of(value)
            self.hooks.attach(self)
        elif name == "learn" and self.learn is not None:
            self.hooks.detach(self)
        object.__setattr__(self, name, value)  # fastai's would warn about any name that the model has too


def say(line: str) -> None:
    """Print on rank 0 only, over the progress bar if a terminal shows one."""
    if find_place().rank == 0 or is_local():
        print(("\r\033[K" if sys.stdout.isatty() else "") + line, flush=True)
