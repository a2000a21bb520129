"""The wrapper that a learner gets along with its first other one."""

from collections.abc import Callable
from typing import Any

from fastai.callback.mixup import MixHandler

from fastbatch.data.sources import set_epoch
from fastbatch.distributed.local import require_ddp
from fastbatch.loop.last_pass import logging_for
from fastbatch.loop.loaders import OpenPass
from fastbatch.loop.state import LoopState
from fastbatch.loop.wrapper import Body, OneBatch, Position, Wrapper
from fastbatch.utils import rng


class Builtin(Wrapper):
    """Replaces `learn.dl` with an adjusted loader for one pass, and shows the events of a batch to its `Step`.

    `learn.dls` is not changed, so it needs no undoing.
    """

    position = Position.BUILTIN

    def __init__(self, state: LoopState) -> None:
        self.state, self.learn = state, state.learn

    def wrap_fit(self, inner: Body) -> None:
        learn, state, loaders = self.learn, self.state, self.state.loaders
        state.seed = rng.chosen_seed()
        if state.wrappers:
            require_ddp(learn)
        for name in ("batch_sampler", "dataset"):  # of a stock loader, before the first `before_epoch`
            set_epoch.note_calls(getattr(learn.dls.loaders[0], "__dict__", {}).get(name))
        try:
            if "lr_finder" in vars(learn):  # `lr_find` has counted the steps of a loader that we may resize
                learn.n_epoch = learn.lr_finder.num_it // len(loaders.for_pass(learn.dls.loaders[0], training=True)) + 1
            inner()
        finally:
            if isinstance(mixer := getattr(learn.loss_func, "__self__", None), MixHandler):
                learn.loss_func = mixer.old_lf  # fastai leaves MixUp's loss in place after an error
            if state.stages == ["fit"]:
                loaders.close_stock_loaders()

    def wrap_pass(self, inner: Body, training: bool) -> None:
        learn, loaders = self.learn, self.state.loaders
        current = OpenPass(given=learn.dl, dl=loaders.for_pass(learn.dl, training))
        learn.dl, self.state.handlers = current.dl, None
        loaders.open_passes.append(current)
        try:
            with logging_for(learn, current):
                inner()
        finally:
            loaders.open_passes.pop()
            if learn.dl is current.dl:
                learn.dl = current.given
            if "fit" not in self.state.stages:
                loaders.close_stock_loaders()

    def wrap_all_batches(self, inner: Body, training: bool) -> None:
        """Adjust the loader again, since a callback may have changed it in `before_train` or `before_validate`."""
        learn, loaders = self.learn, self.state.loaders
        current = loaders.open_passes[-1]
        if learn.dl is not current.dl:
            current.given = learn.dl
        learn.dl = current.dl = loaders.for_pass(current.given, training)
        if current.first_step and self.state.comm.world == 1:  # several ranks plan their pass together
            current.dl.plan_pass(current.first_step)
        inner()

    def wrap_one_batch(self, inner: OneBatch, i: int, b: Any) -> None:
        state = self.state
        iterator = state.current_iterator if state.stages[-1:] in (["train"], ["validate"]) else None
        if iterator is None or iterator.step_info is None:
            inner(i, b)
            return
        inner(iterator.step_info.index, b)  # the number in the plan, which `i` is not after skipping or resuming
        for wrapper in state.wrappers:
            wrapper.after_planned_batch(iterator)

    def wrap_event(self, inner: Callable[[str], None], name: str) -> None:
        if (step := self.state.step) is None:
            inner(name)
        else:
            step.fire(inner, name)
