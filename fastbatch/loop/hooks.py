"""Attaching wrappers to a learner, and leading its calls through them."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from fastai.learner import Learner
from fastcore.foundation import L

from fastbatch.compat import LOOP_METHODS
from fastbatch.loop.builtin import Builtin
from fastbatch.loop.patcher import Patcher
from fastbatch.loop.state import LoopState
from fastbatch.loop.wrapper import PUBLIC_METHODS, Body, Method, Wrapper
from fastbatch.step.autocast import run_restoring_autocast
from fastbatch.step.step import Step
from fastbatch.utils.patches import patched, without

#: The hook point around each method of the learner.
_HOOK_POINTS: dict[str, Method] = {
    "one_batch": Wrapper.wrap_one_batch,
    LOOP_METHODS["compute"]: Wrapper.wrap_do_one_batch,
    LOOP_METHODS["event"]: Wrapper.wrap_event,
}
#: The methods of the learner that a `Step` takes over while it lasts.
_OF_THE_STEP: dict[str, Method] = {
    LOOP_METHODS["update"]: Step.update,
    LOOP_METHODS["backward"]: Step.backward,
    LOOP_METHODS["step"]: Step.optimize,
}


class Hooks(LoopState):
    """The wrappers of one learner. The learner holds this object while any is attached; an export never does."""

    ATTRIBUTE = "_fastbatch_hooks"

    def __init__(self, learn: Learner) -> None:
        super().__init__(learn)
        self.patcher = Patcher(learn)
        self._builtin = Builtin(self)
        self._stand_ins: Mapping[str, Method] = {}

    @classmethod
    def of(cls, learn: Learner) -> "Hooks":
        """Return the hooks of `learn`, which are made at the first call."""
        hooks: Hooks = vars(learn).get(cls.ATTRIBUTE) or vars(learn).setdefault(cls.ATTRIBUTE, cls(learn))
        return hooks

    def __getstate__(self) -> dict[str, Any]:
        return {"learn": self.learn, "wrappers": self.wrappers, "patcher": self.patcher}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Hooks.__init__(self, state["learn"])  # so a copy is in no stage
        vars(self).update(state)

    # Attaching

    def attach(self, wrapper: Wrapper) -> None:
        """Put `wrapper` around the learner's methods."""
        self.wrappers = sorted([*self.wrappers, wrapper], key=lambda each: each.position)
        self._connect()

    def detach(self, wrapper: Wrapper) -> None:
        """Take `wrapper` off. After the last one, the learner's methods are as they were."""
        self.wrappers = [each for each in self.wrappers if each is not wrapper]
        self._connect()

    @contextmanager
    def attached(self, wrapper: Wrapper) -> Iterator[None]:
        """Attach `wrapper` inside the block."""
        self.attach(wrapper)
        try:
            yield
        finally:
            self.detach(wrapper)

    @contextmanager
    def standing_in(self, methods: Mapping[str, Method]) -> Iterator[None]:
        """Have the innermost wrappers call `methods` in place of the learner's own, inside the block."""
        try:
            with patched(self, _stand_ins=methods):
                self._connect()
                yield
        finally:
            self._connect()

    def refuse_duplicates(self, cbs: Any) -> None:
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

    def _connect(self) -> None:
        """Lead each method of the learner through the wrappers that are attached now."""
        # The seeds of stock loaders must last from fit to fit, so the hooks then stay, and `export` must stay wrapped.
        if not self.wrappers and not self.loaders.stock_states:
            self.patcher.uninstall()
            vars(self.learn).pop(self.ATTRIBUTE, None)
            return
        vars(self.learn)[self.ATTRIBUTE] = self
        wraps_public = any(type(wrapper).wrap_method is not Wrapper.wrap_method for wrapper in self.wrappers)
        public = PUBLIC_METHODS if wraps_public else ("add_cbs", "export")
        names, installed = {LOOP_METHODS["stage"], *_HOOK_POINTS, *_OF_THE_STEP, *public}, self.patcher.slots.keys()
        # In mid-stage, a method that is not our slot may have been patched only for the moment.
        self.patcher.install(sorted(names - installed if self.stages else names | installed))
        for name, slot in self.patcher.slots.items():
            inner = self._stand_ins.get(name, slot.own)
            if name in _HOOK_POINTS:
                slot.wrapped = self._nested(_HOOK_POINTS[name], inner)
            elif name in _OF_THE_STEP:
                slot.wrapped = partial(self._through_step, _OF_THE_STEP[name], inner)
            elif name in PUBLIC_METHODS:
                slot.wrapped = partial(self._call_method, self._nested(Wrapper.wrap_method, inner, name), name)
            else:
                slot.wrapped = partial(self._run_stage, inner)

    def _nested(self, hook_point: Method, inner: Method, *args: Any) -> Method:
        """Return `inner` inside all the wrappers that override `hook_point`."""
        for wrapper in sorted([self._builtin, *self.wrappers], key=lambda each: each.position)[::-1]:
            if getattr(type(wrapper), hook_point.__name__) is not hook_point:
                # Partials, not closures: `deepcopy(learn)` must give a learner whose methods act on the copy.
                inner = partial(getattr(wrapper, hook_point.__name__), inner, *args)
        return inner

    # What the learner's methods lead to

    def _run_stage(self, with_events: Method, body: Body, stage: str, *rest: Any) -> None:
        """Run `body` between the events of a `stage`. fastai runs all stages through this one method."""
        if not self.stages and stage in ("fit", "validate"):
            self._connect()  # the user may have set a method on the learner
        self.stages.append(stage)
        try:
            if stage == "batch":
                run_restoring_autocast(with_events, body, stage, *rest)
            elif stage in ("train", "validate"):
                body = self._nested(Wrapper.wrap_all_batches, body, stage == "train")
                self._nested(Wrapper.wrap_pass, partial(with_events, body, stage, *rest), stage == "train")()
            elif stage == "epoch":
                self._nested(Wrapper.wrap_epoch, partial(with_events, body, stage, *rest))()
            elif stage == "fit":
                body = self._nested(Wrapper.wrap_do_fit, body)
                self._nested(Wrapper.wrap_fit, partial(with_events, body, stage, *rest))()
            else:
                with_events(body, stage, *rest)
        finally:
            self.stages.pop()

    def _through_step(self, method: Method, inner: Body) -> None:
        if self.step is None:
            inner()
        else:
            method(self.step, inner)

    def _call_method(self, inner: Method, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if name == "add_cbs":
            self.refuse_duplicates(*args, **kwargs)  # before any is added: fastai would leave the earlier ones attached
        with ExitStack() as stack:
            if name == "export":
                stack.enter_context(self._hidden())
            return inner(*args, **kwargs)

    @contextmanager
    def _hidden(self) -> Iterator[None]:
        """Hide every object of ours inside the block, so that an export opens where fastbatch is not installed."""
        learn = self.learn
        self._connect()  # a method that the user has set since may hold one of our slots
        ours: list[Any] = [cb for cb in learn.cbs if isinstance(cb, Wrapper)]
        # fastai's export clears the batch and replaces the optimizer, which must not happen on one rank in mid-fit.
        cleared = ("dls", "opt", "dl", "xb", "yb", "pred", "loss")
        kept = {name: vars(learn)[name] for name in cleared if name in vars(learn)}
        with ExitStack() as stack:
            stack.enter_context(self.patcher.hidden())
            stack.enter_context(without(learn, self.ATTRIBUTE, *(cb.name for cb in ours)))
            stack.enter_context(patched(learn, cbs=L([cb for cb in learn.cbs if cb not in ours]), **kept))
            for metric in (*learn.metrics, getattr(getattr(learn, "recorder", None), "loss", None)):
                if isinstance(getattr(metric, "accumulate", None), partial):  # ours, while ranks share a pass
                    stack.enter_context(without(metric, "accumulate"))
            yield
