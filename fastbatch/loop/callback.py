"""The base class of fastbatch's callbacks."""

from typing import Any

from fastai.callback.core import Callback

from fastbatch import fastai_patches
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
