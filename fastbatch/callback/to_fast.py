"""`Learner.to_fast`, which turns on the fast path in one call."""

# %% ../../nbs/speed.ipynb #api
from contextlib import suppress
from typing import Any

from fastai.learner import Learner
from fastcore.basics import patch

from fastbatch.callback.ddp import DDPCallback
from fastbatch.callback.fast_step import FastStepCallback
from fastbatch.data.factories import rebatch
from fastbatch.data.images.fast import fast_pipeline
from fastbatch.data.images.opener import NotCoveredError
from fastbatch.loop.callback import HookedCallback
from fastbatch.loop.wrapper import Body, Position

_OF_THESE_LOADERS = ("bs", "val_bs", "n", "val_n", "presize")  # later ones, as for larger images, keep their own


@patch  # type: ignore[untyped-decorator]
def to_fast(self: Learner, **options: Any) -> Learner:
    """`rebatch` with `options` and `fast_images` where it applies, `FastStepCallback` and `DDPCallback`."""
    self.dls = _fast(self.dls, options)
    self.remove_cb(FastLoaders)
    self.add_cb(FastLoaders(self.dls, {k: v for k, v in options.items() if k not in _OF_THESE_LOADERS}))
    for kind in (FastStepCallback, DDPCallback):
        if not any(isinstance(cb, kind) for cb in self.cbs):
            self.add_cb(kind())
    return self


def _fast(dls: Any, options: dict[str, Any]) -> Any:
    dls = rebatch(dls, **options)
    if "fast_images" not in options:
        with suppress(NotCoveredError):
            fast_pipeline(dls.train.dl_state.source)
            return rebatch(dls, fast_images=True)
    return dls


class FastLoaders(HookedCallback):
    """Gives the options of `to_fast` to loaders that are assigned to `learn.dls` later, before they are first used."""

    position = Position.FAST_LOADERS

    def __init__(self, dls: Any, options: dict[str, Any]) -> None:
        self.converted, self.options = dls, options

    def convert(self) -> None:
        """Replace the learner's loaders, if they are new."""
        learn = self.learn
        if (given := learn.dls) is not self.converted:
            learn.dls = self.converted = _fast(given, self.options)
            pairs = zip(given.loaders, learn.dls.loaders, strict=True)
            learn.dl = next((new for old, new in pairs if old is vars(learn).get("dl")), vars(learn).get("dl"))

    def wrap_fit(self, inner: Body) -> None:
        self.convert()
        inner()

    def wrap_pass(self, inner: Body, training: bool) -> None:
        self.convert()
        inner()
