"""The wrappers that a learner gets along with its first other one. They keep no state of their own."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from fastai.callback.mixup import MixHandler
from fastcore.foundation import L

from fastbatch import compat
from fastbatch.data.sources import set_epoch
from fastbatch.distributed.local import require_ddp
from fastbatch.loop.last_pass import logging_for
from fastbatch.loop.loaders import OpenPass
from fastbatch.loop.order import Position
from fastbatch.loop.wrapper import Body, Method, OneBatch, WithEvents, Wrapper, chain
from fastbatch.step import autocast
from fastbatch.utils.patches import patched, without

if TYPE_CHECKING:
    from fastbatch.loop.hooks import Hooks


def wrappers(hooks: "Hooks") -> list[Wrapper]:
    """Return the built-in wrappers for the learner of `hooks`."""
    return [PassLoader(hooks), Cleanup(hooks), RefreshLoader(hooks)]


class _Builtin(Wrapper):
    def __init__(self, hooks: "Hooks") -> None:
        self.hooks, self.learn = hooks, hooks.learn


class PassLoader(_Builtin):
    """Replaces `learn.dl` with an adjusted loader for one pass, and shows the events of a batch to its `Step`.

    `learn.dls` is not changed, so it needs no undoing.
    """

    position = Position.PASS_LOADER

    def wrap_fit(self, with_events: WithEvents, body: Body) -> None:
        learn, loaders = self.learn, self.hooks.loaders
        if self.hooks.wrappers:
            require_ddp(learn)
        for name in ("batch_sampler", "dataset"):  # of a stock loader, before the first `before_epoch`
            set_epoch.note_calls(getattr(learn.dls.loaders[0], "__dict__", {}).get(name))
        try:
            if "lr_finder" in vars(learn):  # `lr_find` has counted the steps of a loader that we may resize
                learn.n_epoch = learn.lr_finder.num_it // len(loaders.for_pass(learn.dls.loaders[0], training=True)) + 1
            with_events(body)
        finally:
            if self.hooks.stages == ["fit"]:
                loaders.close_stock_loaders()

    def wrap_train(self, with_events: WithEvents, body: Body) -> None:
        with self._replaced_loader(training=True):
            with_events(body)

    def wrap_validate(self, with_events: WithEvents, body: Body) -> None:
        with self._replaced_loader(training=False):
            with_events(body)

    @contextmanager
    def _replaced_loader(self, training: bool) -> Iterator[None]:
        learn, loaders = self.learn, self.hooks.loaders
        current = OpenPass(given=learn.dl, dl=loaders.for_pass(learn.dl, training))
        learn.dl, self.hooks.handlers = current.dl, None
        loaders.open_passes.append(current)
        try:
            with logging_for(learn, current):
                yield
        finally:
            loaders.open_passes.pop()
            if learn.dl is current.dl:
                learn.dl = current.given
            if "fit" not in self.hooks.stages:
                loaders.close_stock_loaders()

    def wrap_one_batch(self, inner: OneBatch, i: int, b: Any) -> None:
        hooks = self.hooks
        iterator = hooks.current_iterator if hooks.stages[-1:] in (["train"], ["validate"]) else None
        if iterator is None or iterator.step_info is None:
            inner(i, b)
            return
        inner(iterator.step_info.index, b)  # the number in the plan, which `i` is not after skipping or resuming
        for wrapper in hooks.wrappers:
            wrapper.after_planned_batch(iterator)

    def wrap_event(self, inner: Callable[[str], None], name: str) -> None:
        if (step := self.hooks.step) is None:
            inner(name)
        else:
            step.fire(inner, name)


class RefreshLoader(_Builtin):
    """Adjusts the loader again after `before_train` or `before_validate`, in which a callback may have changed it."""

    position = Position.REFRESH_LOADER

    def wrap_train(self, with_events: WithEvents, body: Body) -> None:
        with_events(chain(partial(self._refresh, training=True), body))

    def wrap_validate(self, with_events: WithEvents, body: Body) -> None:
        with_events(chain(partial(self._refresh, training=False), body))

    def _refresh(self, training: bool) -> None:
        learn, hooks = self.learn, self.hooks
        current = hooks.loaders.open_passes[-1]
        if learn.dl is not current.dl:
            current.given = learn.dl
        if training:
            for wrapper in hooks.wrappers:
                wrapper.before_planning()
        learn.dl = current.dl = hooks.loaders.for_pass(current.given, training)
        if training and hooks.comm.world == 1 and hooks.first_step:  # several ranks plan their pass together
            current.dl.plan_pass(hooks.first_step)


class Cleanup(_Builtin):
    """Leaves nothing behind that should not last: in the learner after an error, or in an export."""

    position = Position.CLEANUP

    def wrap_fit(self, with_events: WithEvents, body: Body) -> None:
        try:
            with_events(body)
        finally:
            if isinstance(mixer := getattr(self.learn.loss_func, "__self__", None), MixHandler):
                self.learn.loss_func = mixer.old_lf  # fastai leaves MixUp's loss in place after an error

    def wrap_batch(self, with_events: WithEvents, body: Body) -> None:
        autocast.run_restoring_autocast(with_events, body)

    def wrap_add_cbs(self, inner: Method, cbs: Any) -> Any:
        self.hooks.refuse_duplicates(cbs)  # before any is added: fastai would leave the earlier ones attached
        return inner(cbs)

    def wrap_export(self, inner: Method, *args: Any, **kwargs: Any) -> Any:
        """Hide every object of ours, so that the export opens where fastbatch is not installed."""
        learn, hooks = self.learn, self.hooks
        ours: list[Any] = [cb for cb in learn.cbs if isinstance(cb, Wrapper)]
        hidden = [hooks.ATTRIBUTE, *compat.LOOP_METHODS.values(), *hooks.replaced, *(cb.name for cb in ours)]
        # fastai's export clears the batch and replaces the optimizer, which must not happen on one rank in mid-fit.
        cleared = ("dls", "opt", "dl", "xb", "yb", "pred", "loss")
        kept = {name: vars(learn)[name] for name in cleared if name in vars(learn)}
        with ExitStack() as stack:
            stack.enter_context(without(learn, *hidden))
            stack.enter_context(patched(learn, cbs=L([cb for cb in learn.cbs if cb not in ours]), **kept))
            for metric in (*learn.metrics, getattr(getattr(learn, "recorder", None), "loss", None)):
                if isinstance(getattr(metric, "accumulate", None), partial):  # ours, while ranks share a pass
                    stack.enter_context(without(metric, "accumulate"))
            return inner(*args, **kwargs)
