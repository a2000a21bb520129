"""Wrapping methods of one learner, where fastai's events are not enough.

No event fires after an exception, and `predict` looks like any `get_preds`. So a `Wrapper` may define
`wrap_<name>(self, inner, *args)` for a step of the loop (`_private.LOOP_METHODS`) or a public method of the learner.
The wrappers live on the instance while one is attached, and never reach an export.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from fastai.callback.mixup import MixHandler
from fastai.learner import Learner
from fastcore.foundation import L

from fastbatch import _private, rng
from fastbatch.data.clock import Clock, StockClock
from fastbatch.data.feed import Feed
from fastbatch.data.fingerprint import fingerprint
from fastbatch.data.loader import PlannedLoader
from fastbatch.data.passes import Pass
from fastbatch.data.sources import source_for
from fastbatch.distributed.team import Team
from fastbatch.patches import patched, without
from fastbatch.plan import derive_seed
from fastbatch.step.shares import Step

_ATTRIBUTE = "_fastbatch_hooks"


def in_turn(*steps: Callable[[], None]) -> Callable[[], None]:
    """One body made of several."""

    def body() -> None:
        for step in steps:
            step()

    return body


class Wrapper:
    """Something that takes part in a learner's loop."""

    depth = 0  # a lower one wraps a higher one
    reshapes = False  # it changes the loader of a pass, so stock loaders must be adopted

    def adjust(self, feed: Feed, dl: Any) -> Feed:
        """The feed for a pass over `dl`."""
        return feed

    def after_turn(self, turn: Pass) -> None:
        """A batch of one of our loaders is over, with all its events. Called on all ranks, also on an idle one."""

    def settle(self) -> None:
        """Bring up to date whatever is only gathered at the end of a pass. Called on all ranks."""


class Hooks:
    """The wrappers of one learner, and what they share."""

    def __init__(self, learn: Learner) -> None:
        self.learn = learn
        self.wrappers: list[Wrapper] = []
        self.stages: list[str] = []  # those under way, from "fit" inwards
        self.team: Team | None = None  # while ranks work together
        self.step: Step | None = None  # while a batch is shared or in pieces
        self.first_turn = 0  # of the next training pass
        self.before_pass: Callable[[], None] | None = None  # called between `before_train` and the planning of a pass
        self._iterated: list[Any] = []  # the loaders of the passes under way
        self._refresh: Callable[[], None] | None = None
        self._replaced: dict[str, Any] = {}  # the learner's own instance attributes of the wrapped names
        self._adopted: dict[int, tuple[Any, Feed]] = {}
        self._fingerprints: dict[int, tuple[Any, int, dict[str, Any]]] = {}

    @staticmethod
    def of(learn: Learner) -> "Hooks":
        """The hooks of `learn`, made at the first call."""
        hooks: Hooks = vars(learn).get(_ATTRIBUTE) or vars(learn).setdefault(_ATTRIBUTE, Hooks(learn))
        return hooks

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(Hooks(self.learn)), "wrappers": self.wrappers, "_replaced": self._replaced}

    # Attaching

    def attach(self, wrapper: Wrapper) -> None:
        """Let `wrapper` take part."""
        self.wrappers = sorted([*self.wrappers, wrapper], key=lambda w: w.depth)
        self._install()

    def detach(self, wrapper: Wrapper) -> None:
        """Take `wrapper` out. The last one leaves the learner's methods as they were."""
        self.wrappers = [w for w in self.wrappers if w is not wrapper]
        self._install()

    def _install(self) -> None:
        attributes = vars(self.learn)
        for name, own in self._replaced.items():
            attributes.pop(name, None)
            if own is not None:
                attributes[name] = own
        self._replaced = {}
        # The hooks stay on the learner, to remember the clocks of adopted loaders; so `export` stays wrapped.
        for wrapper in (*reversed(self.wrappers), self) if self.wrappers or self._adopted else ():
            for wrap in (name for name in dir(type(wrapper)) if name.startswith("wrap_")):
                name = _private.LOOP_METHODS.get(wrap[5:], wrap[5:])
                first = name not in self._replaced
                self._replaced.setdefault(name, attributes.get(name))
                inner = attributes.get(name) or partial(getattr(type(self.learn), name), self.learn)
                if wrap == "wrap_stage" and first:
                    inner = partial(self._innermost_stage, inner)
                attributes[name] = partial(getattr(wrapper, wrap), inner)
        if self._replaced:
            attributes[_ATTRIBUTE] = self
        else:
            attributes.pop(_ATTRIBUTE, None)

    def refuse_twins(self, cbs: Any) -> None:
        """Refuse `cbs` if the learner would then have two of our callbacks of one class."""
        kinds = [type(w) for w in self.wrappers]
        for kind in (cb if isinstance(cb, type) else type(cb) for cb in L(cbs)):
            if not issubclass(kind, Wrapper):
                continue
            if any(issubclass(kind, k) or issubclass(k, kind) for k in kinds):
                raise ValueError(
                    f"This learner already has a {kind.__name__}, and two would contradict each other. Pass one, to "
                    f"Learner or to fit; learn.remove_cb({kind.__name__}) removes the first."
                )
            kinds.append(kind)

    def wrap_add_cbs(self, inner: Callable[..., Any], cbs: Any) -> Any:
        self.refuse_twins(cbs)  # before any is added: fastai would leave the earlier ones attached
        return inner(cbs)

    def wrap_export(self, inner: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        learn = self.learn
        ours: list[Any] = [cb for cb in learn.cbs if isinstance(cb, Wrapper)]
        # fastai's export clears the batch and replaces the optimizer, which must not happen on one rank in mid-fit.
        kept = {
            name: vars(learn)[name] for name in ("dls", "opt", "dl", "xb", "yb", "pred", "loss") if name in vars(learn)
        }
        with ExitStack() as stack:
            stack.enter_context(
                without(learn, _ATTRIBUTE, *_private.LOOP_METHODS.values(), *self._replaced, *(cb.name for cb in ours))
            )
            stack.enter_context(patched(learn, cbs=L([cb for cb in learn.cbs if cb not in ours]), **kept))
            for metric in (*learn.metrics, getattr(getattr(learn, "recorder", None), "loss", None)):
                if isinstance(getattr(metric, "accumulate", None), partial):
                    stack.enter_context(without(metric, "accumulate"))
            return inner(*args, **kwargs)

    # Passes

    @property
    def fitting(self) -> bool:
        """Whether this is a real fit: not `lr_find`, and not predictions made along the way."""
        held = vars(self.learn)
        return "fit" in self.stages and "lr_finder" not in held and "gather_preds" not in held

    @property
    def current_pass(self) -> Pass | None:
        """The pass under way, if its loader is ours."""
        dl = self._iterated[-1] if self._iterated else None  # not `learn.dl`, which a nested pass leaves changed
        return dl.current if isinstance(dl, PlannedLoader) else None

    def wrap_stage(self, inner: Callable[..., None], body: Callable[[], None], name: str, *rest: Any) -> None:
        self.stages.append(name)
        try:
            if name in ("train", "validate"):
                with self._own_loader(training=name == "train") as refresh, patched(self, _refresh=refresh):
                    inner(body, name, *rest)
            elif name == "fit":
                self._fit(lambda: inner(body, name, *rest))
            else:
                inner(body, name, *rest)
        finally:
            self.stages.pop()

    def _fit(self, fit: Callable[[], None]) -> None:
        learn = self.learn
        try:
            if "lr_finder" in vars(learn):  # it has counted the steps of a loader that we may resize
                learn.n_epoch = learn.lr_finder.num_it // len(self.loader(learn.dls.loaders[0], training=True)) + 1
            fit()
        finally:
            if isinstance(mixer := getattr(learn.loss_func, "__self__", None), MixHandler):
                learn.loss_func = mixer.old_lf  # fastai leaves MixUp's in place after an error
            if self.stages == ["fit"]:
                self.close_adopted()

    def _innermost_stage(self, inner: Callable[..., None], body: Callable[[], None], name: str, *rest: Any) -> None:
        """Refreshes the loader after the `before_` event, and ahead of all that wrappers have added to the body."""
        refresh = self._refresh if name in ("train", "validate") else None
        inner(body if refresh is None else in_turn(refresh, body), name, *rest)

    def wrap_one_batch(self, inner: Callable[..., None], i: int, b: Any) -> None:
        turn = self.current_pass if self.stages[-1:] in (["train"], ["validate"]) else None
        if turn is None or turn.task is None:
            inner(i, b)
            return
        inner(turn.task.index, b)  # its place in the plan, also after skipped batches and when resuming
        for wrapper in self.wrappers:
            wrapper.after_turn(turn)

    @contextmanager
    def _own_loader(self, training: bool) -> Iterator[Callable[[], None]]:
        """Replace `learn.dl` for one pass. `learn.dls` is never touched, so there is nothing to undo there."""
        learn = self.learn
        given = learn.dl
        view = learn.dl = self.loader(given, training)
        self._iterated.append(view)

        def refresh() -> None:  # a callback may have put in another loader, or changed this one
            nonlocal given, view
            given = given if learn.dl is view else learn.dl
            if training and self.before_pass is not None:
                self.before_pass()
            view = learn.dl = self._iterated[-1] = self.loader(given, training)
            if training and self.team is None and self.first_turn:
                view.plan_pass(self.first_turn)

        try:
            yield refresh
        finally:
            self._iterated.pop()
            if learn.dl is view:
                learn.dl = given
            if "fit" not in self.stages:
                self.close_adopted()

    def loader(self, dl: Any, training: bool) -> Any:
        """What a pass over `dl` iterates."""
        reshaping = [w for w in self.wrappers if w.reshapes]
        if not reshaping or (isinstance(dl, list) and not any(dl is own for own in self.learn.dls.loaders)):
            return dl
        feed = self.feed(dl)
        feed = replace(feed, options=replace(feed.options, training=training))
        for wrapper in reversed(reshaping):
            feed = wrapper.adjust(feed, dl)
        feed.check()
        view = PlannedLoader(feed)
        if training and dl is self.learn.dls.loaders[0] and len(self.learn.dls.loaders) > 1:
            view.next_up = self.loader(self.learn.dls.loaders[1], False)
        return view

    def feed(self, dl: Any) -> Feed:
        """The feed of our loader, or one around a stock loader that keeps its clock and workers between passes."""
        if isinstance(dl, PlannedLoader):
            return dl.feed
        if id(dl) not in self._adopted:
            source = source_for(dl)
            source.fastai_order = True
            with rng.aside():
                clock = StockClock(dl) if source.dl is dl else Clock(derive_seed(rng.draw_seed(), source.dl.n))
            self._adopted[id(dl)] = dl, Feed(source, source.options(), clock)
        feed = self._adopted[id(dl)][1]
        feed.options = feed.source.options()
        return feed

    def close_adopted(self) -> None:
        """End the workers that we started for stock loaders, and forget all but the clocks that are our own."""
        for _, feed in self._adopted.values():
            feed.pool.close()
        current = {id(dl) for dl in self.learn.dls.loaders} if self._adopted else set()
        self._adopted = {
            key: entry for key, entry in self._adopted.items() if key in current and type(entry[1].clock) is Clock
        }

    def fingerprint(self, dl: Any) -> dict[str, Any]:
        """That of the data in `dl`, as it was when first seen at its present size."""
        source = self.feed(dl).source
        dataset, n = source.dl.dataset, source.dl.n
        if id(dataset) not in self._fingerprints or self._fingerprints[id(dataset)][1] != n:
            if not any(getattr(own, "dataset", own) is dataset for own in self.learn.dls.loaders):
                return fingerprint(source)
            self._fingerprints[id(dataset)] = dataset, n, fingerprint(source)
        return self._fingerprints[id(dataset)][2]
