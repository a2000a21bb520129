"""What fastai's `Learner` does in a step, method by method, with the faster parts of this folder."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from fastai.callback.core import CancelBackwardException, CancelBatchException, CancelStepException
from fastai.callback.progress import ProgressCallback
from fastai.callback.schedule import ParamScheduler
from fastai.learner import CastToTensor, Recorder
from fastai.torch_core import TensorBase
from fastcore.imports import noop

from fastbatch import compat
from fastbatch.step.fast import optimizer, schedule
from fastbatch.step.fast.batch import BatchSetter, cast_to_tensor
from fastbatch.step.fast.events import STEP_EVENTS, Dispatcher
from fastbatch.step.fast.loss import loss_and_copy
from fastbatch.step.fast.recorder import LateLosses
from fastbatch.utils.packages import is_fastai_function


class FastMethods:
    """Stand-ins for the learner's methods, for one pass. Each is named after its key in `compat.LOOP_METHODS`."""

    def __init__(self, learn: Any, log: Callable[[str], None]) -> None:
        self.learn, self.losses, self._log = learn, LateLosses(), log
        handlers: dict[Any, Callable[[Any], None]] = {
            CastToTensor.before_batch: cast_to_tensor,
            ParamScheduler.before_batch: schedule.set_hypers,
            Recorder.after_batch: self.losses.record,
            ProgressCallback.after_batch: self.losses.show,
        }
        self._dispatcher, self._batches = Dispatcher(learn, handlers), BatchSetter(learn)
        self._optimizer = optimizer.MultiTensorStep()
        self._fires_as_usual = is_fastai_function(type(learn).__call__)

    def by_name(self) -> dict[str, Callable[..., None]]:
        """Return the stand-ins under the names of the learner's methods."""
        return {"one_batch": self.one_batch, **{name: getattr(self, key) for key, name in compat.LOOP_METHODS.items()}}

    def _fire(self, event: str) -> None:
        (compat.loop_method(self.learn, "event") if self._fires_as_usual else self.learn)(event)

    def event(self, name: str) -> None:
        if name in STEP_EVENTS:
            self._dispatcher.fire(name)
        else:
            getattr(type(self.learn), compat.LOOP_METHODS["event"])(self.learn, name)

    def stage(self, body: Callable[[], None], name: str, cancel: Any, final: Callable[[], None] = noop) -> None:
        try:
            self._fire(f"before_{name}")
            body()
        except cancel:
            self._fire(f"after_cancel_{name}")
        self._fire(f"after_{name}")
        final()

    def one_batch(self, i: int, b: Any) -> None:
        learn = self.learn
        learn.iter = i
        self._batches.set(b)
        compat.loop_method(learn, "stage")(compat.loop_method(learn, "compute"), "batch", CancelBatchException)

    def compute(self) -> None:
        learn = self.learn
        learn.pred = learn.model(*learn.xb)
        self._fire("after_pred")
        if len(learn.yb):
            learn.loss_grad, learn.loss = loss_and_copy(learn.loss_func, learn.pred, learn.yb)
        self._fire("after_loss")
        if learn.training and len(learn.yb):
            compat.loop_method(learn, "update")()

    def update(self) -> None:
        learn = self.learn
        for stage, cancel in (("backward", CancelBackwardException), ("step", CancelStepException)):
            compat.loop_method(learn, "stage")(compat.loop_method(learn, stage), stage, cancel)
        optimizer.zero_grad(learn.opt)

    def backward(self) -> None:
        loss = self.learn.loss_grad
        with compat.without_subclass_code() if type(loss) is TensorBase else nullcontext():  # as it would itself
            loss.backward()

    def step(self) -> None:
        try:
            self._optimizer.step(self.learn.opt)
        except optimizer.NotCoveredError as reason:
            self._log(f"the optimizer runs as it is, since {reason}")
        else:
            self._log("the optimizer runs as multi-tensor operations")
            return
        self.learn.opt.step()
