"""The wrappers that are attached to one learner, and the state that they share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fastai.learner import Learner
from fastcore.foundation import L

from fastbatch.data.epoch_iterator import EpochIterator
from fastbatch.data.loader import PlannedLoader
from fastbatch.distributed.communicator import Communicator, SingleProcessCommunicator
from fastbatch.loop import builtin, patcher
from fastbatch.loop.loaders import Loaders
from fastbatch.loop.wrapper import Wrapper
from fastbatch.step.handlers import Handlers
from fastbatch.step.step import Step
from fastbatch.utils.log import logger


class Hooks:
    """The wrappers of one learner. The learner holds this object while any is attached; an export never does."""

    ATTRIBUTE = "_fastbatch_hooks"

    def __init__(self, learn: Learner) -> None:
        self.learn = learn
        self.wrappers: list[Wrapper] = []  # from the outermost
        self.replaced: dict[str, Any] = {}  # the wrapped methods, with what the instance had under each name
        self.loaders = Loaders(learn, self._adjusting)
        self.stages: list[str] = []  # the stages under way, such as ["fit", "epoch", "train", "batch"]
        self.comm: Communicator = SingleProcessCommunicator()  # the ranks that share the present fit or pass
        self.step: Step | None = None  # the step under way, if ranks or micro-batches may divide it
        self.handlers: Handlers | None = None  # of the last such step in this pass
        self.warned: set[str] = set()  # the subjects of the warnings that are given only once

    @classmethod
    def of(cls, learn: Learner) -> "Hooks":
        """Return the hooks of `learn`, which are made at the first call."""
        hooks: Hooks = vars(learn).get(cls.ATTRIBUTE) or vars(learn).setdefault(cls.ATTRIBUTE, cls(learn))
        return hooks

    def __getstate__(self) -> dict[str, Any]:
        return {"learn": self.learn, "wrappers": self.wrappers, "replaced": self.replaced, "stages": self.stages}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Hooks.__init__(self, state["learn"])
        vars(self).update(state)
        self.stages.clear()  # the copied methods hold this same list, and a copy is in no stage

    # Attaching

    def attach(self, wrapper: Wrapper) -> None:
        """Put `wrapper` around the learner's methods."""
        if not hasattr(type(wrapper), "position"):
            raise TypeError(
                f"{type(wrapper).__name__} has no `position`. Add a row to Position in fastbatch/loop/order.py, and "
                "set the class's `position` to it."
            )
        self._set_wrappers(sorted([*self.wrappers, wrapper], key=lambda w: w.position))
        logger.debug("Wrappers from the outermost: %s.", [type(w).__name__ for w in self.wrappers])

    def detach(self, wrapper: Wrapper) -> None:
        """Take `wrapper` off. After the last one, the learner's methods are as they were."""
        self._set_wrappers([w for w in self.wrappers if w is not wrapper])

    @contextmanager
    def attached(self, wrapper: Wrapper) -> Iterator[None]:
        """Attach `wrapper` inside the block, and keep any method that the user has since set on the learner."""

        def change(method: Callable[[Wrapper], None]) -> None:
            assigned = patcher.assigned_since(self.learn, self.replaced)
            method(wrapper)
            vars(self.learn).update(assigned)

        change(self.attach)
        try:
            yield
        finally:
            change(self.detach)

    def _set_wrappers(self, wrappers: list[Wrapper]) -> None:
        patcher.uninstall(self.learn, self.replaced)
        self.wrappers, self.replaced = wrappers, {}
        # The seeds of stock loaders must last from fit to fit, so the hooks then stay, and `export` must stay wrapped.
        if wrappers or self.loaders.stock_states:
            self.replaced = patcher.install(self.learn, [*builtin.wrappers(self), *wrappers], self.stages)
            vars(self.learn)[self.ATTRIBUTE] = self
        else:
            vars(self.learn).pop(self.ATTRIBUTE, None)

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

    def _adjusting(self) -> list[Wrapper]:
        return [wrapper for wrapper in reversed(self.wrappers) if wrapper.adjusts_loaders]

    # What is under way

    @property
    def fitting(self) -> bool:
        """Whether this is a real fit: not `lr_find`, and not predictions made along the way."""
        held = vars(self.learn)
        return "fit" in self.stages and "lr_finder" not in held and "gather_preds" not in held

    @contextmanager
    def new_step(self, *sharing: Any) -> Iterator[Step]:
        """Follow the learner's batch with a new `Step`, inside the block. It is given `sharing`, if ranks share it."""
        learn, outer = self.learn, self.step
        self.handlers = self.handlers.refreshed(learn) if self.handlers else Handlers(learn, learn.training)
        self.step = step = Step(learn, self.handlers, self.current_iterator, self.warned, *sharing)
        try:
            yield step
        finally:
            self.step = outer
            step.way.close()

    @property
    def current_iterator(self) -> EpochIterator | None:
        """The iterator of the pass under way, if its loader is one of ours."""
        passes = self.loaders.open_passes  # not `learn.dl`, which a nested pass leaves changed
        return passes[-1].dl.current if passes and isinstance(passes[-1].dl, PlannedLoader) else None

    @property
    def first_step(self) -> int:
        """The step at which the coming training pass starts, which is 0 unless it is being resumed."""
        return max((wrapper.first_step() for wrapper in self.wrappers), default=0)
