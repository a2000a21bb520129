"""Wrapping methods of one learner, where fastai's events are not enough.

No event fires after an exception, and `predict` looks like any `get_preds`. So a `Wrapper` may define
`wrap_<name>(self, inner, *args)` for a step of the loop (`_private.LOOP_METHODS`) or a public method of the learner.
The wrappers live on the instance while one is attached, and never reach an export.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from fastai.callback.mixup import MixHandler
from fastai.learner import Learner
from fastcore.foundation import L

from fastbatch import compat
from fastbatch.data.epoch_iterator import EpochIterator
from fastbatch.data.loader import PlannedLoader
from fastbatch.data.loader_state import LoaderState
from fastbatch.distributed.communicator import Communicator
from fastbatch.loop.loaders import Adjustment, Loaders
from fastbatch.step import autocast
from fastbatch.step.losses import Reduction
from fastbatch.step.weighted_step import Step
from fastbatch.utils.patches import patched, without

_ATTRIBUTE = "_fastbatch_hooks"
#: What a wrapper wraps: the method, or the next wrapper of it.
Inner = Callable[..., Any]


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

    def adjust(self, dl_state: LoaderState, dl: Any) -> LoaderState:
        """The feed for a pass over `dl`."""
        return dl_state

    def after_turn(self, turn: EpochIterator) -> None:
        """A batch of one of our loaders is over, with all its events. Called on all ranks, also on an idle one."""

    def settle(self) -> None:
        """Bring up to date whatever is only gathered at the end of a pass. Called on all ranks."""


class Hooks:
    """The wrappers of one learner, and what they share."""

    def __init__(self, learn: Learner) -> None:
        self.learn = learn
        self.wrappers: list[Wrapper] = []
        self.loaders = Loaders(learn, self._adjustments)
        self.stages: list[str] = []  # those under way, from "fit" inwards
        self.comm: Communicator | None = None  # while ranks work together
        self.step: Step | None = None  # while a batch is shared or in pieces
        self.reduction = Reduction()
        self.warned: set[str] = set()  # the subjects of warnings that are given once
        self.first_step = 0  # of the next training pass
        self.before_pass: Callable[[], None] | None = None  # called between `before_train` and the planning of a pass
        self._iterated: list[Any] = []  # the loaders of the passes under way
        self._refresh: Callable[[], None] | None = None
        self._replaced: dict[str, Any] = {}  # the learner's own instance attributes of the wrapped names

    @staticmethod
    def of(learn: Learner) -> "Hooks":
        """The hooks of `learn`, made at the first call."""
        hooks: Hooks = vars(learn).get(_ATTRIBUTE) or vars(learn).setdefault(_ATTRIBUTE, Hooks(learn))
        return hooks

    def __getstate__(self) -> dict[str, Any]:
        return {"learn": self.learn, "wrappers": self.wrappers, "_replaced": self._replaced}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Hooks.__init__(self, state["learn"])  # a copy is in no pass, and has adopted no loader
        vars(self).update(state)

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
        for wrapper in (*reversed(self.wrappers), self) if self.wrappers or self.loaders.adopted else ():
            for wrap in (name for name in dir(type(wrapper)) if name.startswith("wrap_")):
                name = compat.LOOP_METHODS.get(wrap[5:], wrap[5:])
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

    def wrap_add_cbs(self, inner: Inner, cbs: Any) -> Any:
        self.refuse_twins(cbs)  # before any is added: fastai would leave the earlier ones attached
        return inner(cbs)

    def wrap_export(self, inner: Inner, *args: Any, **kwargs: Any) -> Any:
        learn = self.learn
        ours: list[Any] = [cb for cb in learn.cbs if isinstance(cb, Wrapper)]
        # fastai's export clears the batch and replaces the optimizer, which must not happen on one rank in mid-fit.
        kept = {
            name: vars(learn)[name] for name in ("dls", "opt", "dl", "xb", "yb", "pred", "loss") if name in vars(learn)
        }
        with ExitStack() as stack:
            stack.enter_context(
                without(learn, _ATTRIBUTE, *compat.LOOP_METHODS.values(), *self._replaced, *(cb.name for cb in ours))
            )
            stack.enter_context(patched(learn, cbs=L([cb for cb in learn.cbs if cb not in ours]), **kept))
            for metric in (*learn.metrics, getattr(getattr(learn, "recorder", None), "loss", None)):
                if isinstance(getattr(metric, "accumulate", None), partial):
                    stack.enter_context(without(metric, "accumulate"))
            return inner(*args, **kwargs)

    # Passes

    def _adjustments(self) -> list[Adjustment]:
        return [wrapper.adjust for wrapper in reversed(self.wrappers) if wrapper.reshapes]

    @property
    def fitting(self) -> bool:
        """Whether this is a real fit: not `lr_find`, and not predictions made along the way."""
        held = vars(self.learn)
        return "fit" in self.stages and "lr_finder" not in held and "gather_preds" not in held

    @property
    def current_iterator(self) -> EpochIterator | None:
        """The pass under way, if its loader is ours."""
        dl = self._iterated[-1] if self._iterated else None  # not `learn.dl`, which a nested pass leaves changed
        return dl.current if isinstance(dl, PlannedLoader) else None

    def wrap_stage(self, inner: Inner, body: Callable[[], None], name: str, *rest: Any) -> None:
        self.stages.append(name)
        try:
            if name in ("train", "validate"):
                with self._own_loader(training=name == "train") as refresh, patched(self, _refresh=refresh):
                    inner(body, name, *rest)
            elif name == "fit":
                self._fit(lambda: inner(body, name, *rest))
            elif name == "batch":
                autocast.unwinding(inner, body, name, *rest)
            else:
                inner(body, name, *rest)
        finally:
            self.stages.pop()

    def _fit(self, fit: Callable[[], None]) -> None:
        learn = self.learn
        try:
            if "lr_finder" in vars(learn):  # it has counted the steps of a loader that we may resize
                learn.n_epoch = (
                    learn.lr_finder.num_it // len(self.loaders.for_pass(learn.dls.loaders[0], training=True)) + 1
                )
            fit()
        finally:
            if isinstance(mixer := getattr(learn.loss_func, "__self__", None), MixHandler):
                learn.loss_func = mixer.old_lf  # fastai leaves MixUp's in place after an error
            if self.stages == ["fit"]:
                self.loaders.close_adopted()

    def _innermost_stage(self, inner: Inner, body: Callable[[], None], name: str, *rest: Any) -> None:
        """Refreshes the loader after the `before_` event, and ahead of all that wrappers have added to the body."""
        refresh = self._refresh if name in ("train", "validate") else None
        inner(body if refresh is None else in_turn(refresh, body), name, *rest)

    def wrap_one_batch(self, inner: Inner, i: int, b: Any) -> None:
        turn = self.current_iterator if self.stages[-1:] in (["train"], ["validate"]) else None
        if turn is None or turn.step_info is None:
            inner(i, b)
            return
        inner(turn.step_info.index, b)  # its place in the plan, also after skipped batches and when resuming
        for wrapper in self.wrappers:
            wrapper.after_turn(turn)

    @contextmanager
    def _own_loader(self, training: bool) -> Iterator[Callable[[], None]]:
        """Replace `learn.dl` for one pass. `learn.dls` is never touched, so there is nothing to undo there."""
        learn = self.learn
        given = learn.dl
        view = learn.dl = self.loaders.for_pass(given, training)
        self._iterated.append(view)

        def refresh() -> None:  # a callback may have put in another loader, or changed this one
            nonlocal given, view
            given = given if learn.dl is view else learn.dl
            if training and self.before_pass is not None:
                self.before_pass()
            view = learn.dl = self._iterated[-1] = self.loaders.for_pass(given, training)
            if training and self.comm is None and self.first_step:
                view.plan_pass(self.first_step)

        try:
            yield refresh
        finally:
            self._iterated.pop()
            if learn.dl is view:
                learn.dl = given
            if "fit" not in self.stages:
                self.loaders.close_adopted()
