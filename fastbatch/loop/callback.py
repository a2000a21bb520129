"""The base class of fastbatch's callbacks, and their way to print."""

import sys
from typing import Any

from fastai.callback.core import Callback
from fastcore.imports import IN_NOTEBOOK

from fastbatch import fastai_patches
from fastbatch.distributed.local import is_local
from fastbatch.environment import find_rank_info
from fastbatch.loop.hooks import Hooks
from fastbatch.loop.wrapper import Wrapper


class HookedCallback(Wrapper, Callback):
    """A fastai callback that can also use the hook points of `Wrapper`.

    fastai sets `learn` when it adds a callback, and clears it on removal, even after an exception. That is when the
    callback is attached to the learner's hooks, and detached from them.
    """

    hooks: Hooks

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "learn" and value is not None:
            fastai_patches.patch_lr_find_on_ranks()
            Hooks.of(value).refuse_duplicates([self])
            self.hooks = Hooks.of(value)
            self.hooks.attach(self)
        elif name == "learn" and self.learn is not None:
            self.hooks.detach(self)
        object.__setattr__(self, name, value)  # fastai's would warn about any name that the model has too


def say(line: str, mid_pass: bool = False) -> None:
    """Print on rank 0 only. With `mid_pass`, first clear the line that fastai's progress bar is using."""
    if find_rank_info().rank == 0 or is_local():
        clear = "" if not mid_pass or IN_NOTEBOOK else "\r\033[K" if sys.stdout.isatty() else "\n"
        print(clear + line, flush=True)
