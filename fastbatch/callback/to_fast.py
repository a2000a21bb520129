"""`Learner.to_fast`, which turns on the fast path in one call."""

# %% ../../nbs/speed.ipynb #api
from contextlib import suppress
from typing import Any

from fastai.learner import Learner
from fastcore.basics import patch

from fastbatch.callback.ddp import DDPCallback
from fastbatch.callback.fast_step import FastStepCallback
from fastbatch.data.factories import rebatch, take_loaders
from fastbatch.data.images.fast import fast_pipeline
from fastbatch.data.images.opener import NotCoveredError
from fastbatch.data.loader import PlannedLoader
from fastbatch.loop.callback import HookedCallback
from fastbatch.loop.wrapper import Body, Position
from fastbatch.plan import derive_seed
from fastbatch.utils import rng

_OF_THESE_LOADERS = ("bs", "val_bs", "n", "val_n", "presize")  # later ones, as for larger images, keep their own


@patch  # type: ignore[untyped-decorator]
def to_fast(self: Learner, **options: Any) -> Learner:
    """`rebatch` in place with `options` and `fast_images` where it applies, `FastStepCallback` and `DDPCallback`."""
    _make_fast(self.dls, options)
    self.remove_cb(FastLoaders)
    self.add_cb(FastLoaders(self.dls, {k: v for k, v in options.items() if k not in _OF_THESE_LOADERS}))
    for kind in (FastStepCallback, DDPCallback):
        if not any(isinstance(cb, kind) for cb in self.cbs):
            self.add_cb(kind())
    return self


def _make_fast(dls: Any, options: dict[str, Any]) -> None:
    """Change `dls` itself, since a script goes on to edit it under its own name, as in `dls.add_tfms(...)`."""
    fast = rebatch(dls, **options)
    if "fast_images" not in options:
        with suppress(NotCoveredError):
            fast_pipeline(fast.train.dl_state.source)
            fast = rebatch(fast, fast_images=True)
    take_loaders(dls, fast)


class FastLoaders(HookedCallback):
    """Gives the options of `to_fast` to loaders that are assigned to `learn.dls` later, before they are first used."""

    position = Position.FAST_LOADERS

    def __init__(self, dls: Any, options: dict[str, Any]) -> None:
        self.converted, self.options = dls, options

    def convert(self) -> None:
        """Convert the learner's loaders, if they are new."""
        learn, earlier = self.learn, self.converted
        if learn.dls is not earlier:
            given, last = learn.dls.loaders, earlier.loaders[0]
            # The new order follows from the last. How far a fit has moved torch's generator depends on the ranks.
            seed = derive_seed(last.dl_state.epoch_seed.peek(), "next loaders") if type(last) is PlannedLoader else None
            with rng.fork_rng(seed):
                _make_fast(learn.dls, self.options)
            self.converted, pairs = learn.dls, zip(given, learn.dls.loaders, strict=True)
            learn.dl = next((new for old, new in pairs if old is vars(learn).get("dl")), vars(learn).get("dl"))

    def wrap_fit(self, inner: Body) -> None:
        self.convert()
        inner()

    def wrap_pass(self, inner: Body, training: bool) -> None:
        self.convert()
        inner()
