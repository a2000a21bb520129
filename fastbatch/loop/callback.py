"""What fastbatch's callbacks have in common."""

import sys
from typing import Any

from fastai.callback.core import Callback
from fastcore.imports import IN_NOTEBOOK

from fastbatch.distributed.local import is_local
from fastbatch.loop.hooks import Hooks, Wrapper
from fastbatch.resources import find_rank_info


class HookedCallback(Wrapper, Callback):
    """A callback that is attached to the learner's hooks for as long as it is among the learner's callbacks.

    fastai takes a callback that was passed to `fit` off again even after an exception, when no event fires.
    """

    hooks: Hooks

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "learn" and value is not None:
            Hooks.of(value).refuse_twins([self])
            self.hooks = Hooks.of(value)
            self.hooks.attach(self)
        elif name == "learn" and self.learn is not None:
            self.hooks.detach(self)
        object.__setattr__(self, name, value)  # fastai's would warn about any name that the model has too


def say(line: str, mid_pass: bool = False) -> None:
    """Print on rank 0 only. In mid-pass fastai's progress bar holds the line, and has to be got out of the way."""
    if find_rank_info().rank == 0 or is_local():
        clear = "" if not mid_pass or IN_NOTEBOOK else "\r\033[K" if sys.stdout.isatty() else "\n"
        print(clear + line, flush=True)
