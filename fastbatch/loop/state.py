"""What is under way in one learner's loop."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fastai.learner import Learner

from fastbatch.data.epoch_iterator import EpochIterator
from fastbatch.data.loader import PlannedLoader
from fastbatch.distributed.communicator import Communicator, SingleProcessCommunicator
from fastbatch.loop.loaders import Loaders
from fastbatch.loop.wrapper import Wrapper
from fastbatch.step.handlers import Handlers
from fastbatch.step.step import Step


class LoopState:
    """The state that the wrappers of a learner share. Callbacks find it in `self.hooks`."""

    def __init__(self, learn: Learner) -> None:
        self.learn = learn
        self.wrappers: list[Wrapper] = []  # from the outermost
        self.loaders = Loaders(learn, self._adjusting)
        self.stages: list[str] = []  # the stages under way, such as ["fit", "epoch", "train", "batch"]
        self.seed: int | None = None  # from `set_seed`, as the fit began; each rank then gets one of its own
        self.comm: Communicator = SingleProcessCommunicator()  # the ranks that share the present fit or pass
        self.step: Step | None = None  # the step under way, if ranks or micro-batches may divide it
        self.handlers: Handlers | None = None  # of the last such step in this pass
        self.warned: set[str] = set()  # the subjects of the warnings that are given only once

    def _adjusting(self) -> list[Wrapper]:
        return [wrapper for wrapper in reversed(self.wrappers) if wrapper.adjusts_loaders]

    @property
    def fitting(self) -> bool:
        """Whether this is a real fit: not `lr_find`, and not predictions made along the way."""
        held = vars(self.learn)
        return "fit" in self.stages and "lr_finder" not in held and "gather_preds" not in held

    @property
    def in_own_pass(self) -> bool:
        """Whether the stage under way is a pass of a real fit, and not one that a callback has started in mid-pass."""
        return self.stages[:-1] == ["fit", "epoch"] and self.fitting

    @property
    def current_iterator(self) -> EpochIterator | None:
        """The iterator of the pass under way, if its loader is one of ours."""
        passes = self.loaders.open_passes  # not `learn.dl`, which a nested pass leaves changed
        return passes[-1].dl.current if passes and isinstance(passes[-1].dl, PlannedLoader) else None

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
