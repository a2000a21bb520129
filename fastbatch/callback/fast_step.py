"""The same training with less work on the host."""

# %% ../../nbs/speed.ipynb #api
from collections.abc import Callable
from functools import partial
from typing import Any

from fastai.callback.core import CancelBackwardException, CancelBatchException, CancelStepException
from fastai.callback.progress import ProgressCallback
from fastai.callback.schedule import ParamScheduler
from fastai.learner import CastToTensor, Recorder
from fastai.torch_core import TensorBase

from fastbatch import compat
from fastbatch.loop.callback import HookedCallback
from fastbatch.loop.order import Position
from fastbatch.loop.wrapper import Body, Method, OneBatch, WithEvents, Wrapper
from fastbatch.step.fast import optimizer, schedule
from fastbatch.step.fast.batch import BatchSetter, cast_to_tensor
from fastbatch.step.fast.events import STEP_EVENTS, Dispatcher
from fastbatch.step.fast.loss import loss_and_copy
from fastbatch.step.fast.recorder import LateLosses
from fastbatch.utils import checks
from fastbatch.utils.log import logger
from fastbatch.utils.packages import is_fastai_function


class FastStepCallback(HookedCallback):
    """Gives the same update with less work on the host: multi-tensor optimizers, and no wait for the loss."""

    position = Position.FAST_STEP

    def __init__(self, **unknown: Any) -> None:
        checks.known_options("FastStepCallback", unknown, [])
        self._logged: set[str] = set()

    def wrap_fit(self, with_events: WithEvents, body: Body) -> None:
        self._logged.clear()
        with_events(body)

    def wrap_train(self, with_events: WithEvents, body: Body) -> None:
        with_events(partial(self._run_pass, body))

    wrap_validate = wrap_train

    def _run_pass(self, body: Body) -> None:
        """Wrap the methods of a step for this pass only, so that whatever has replaced one since the last is seen."""
        hooks = self.hooks
        is_nested = {"train", "validate"} & set(hooks.stages[:-1])
        if self.learn is None or not self.run or is_nested:
            body()
            return
        fast = _FastPass(self.learn, self._logged)
        try:
            with hooks.attached(fast):
                body()
        finally:
            fast.losses.catch_up()


class _FastPass(Wrapper):
    """Stands in for the learner's methods of a step, wherever `inner` is fastai's own."""

    position = Position.FAST_PASS

    def __init__(self, learn: Any, logged: set[str]) -> None:
        self.learn, self.losses, self._logged = learn, LateLosses(), logged
        stand_ins: dict[Any, Callable[[Any], None]] = {
            CastToTensor.before_batch: cast_to_tensor,
            ParamScheduler.before_batch: schedule.set_hypers,
            Recorder.after_batch: self.losses.record,
            ProgressCallback.after_batch: self.losses.show,
        }
        self._dispatcher, self._batches = Dispatcher(learn, stand_ins), BatchSetter(learn)
        self._optimizer = optimizer.MultiTensorStep()
        self._fires_as_usual = is_fastai_function(type(learn).__call__)

    def _log_once(self, message: str) -> None:
        if message not in self._logged:
            self._logged.add(message)
            logger.info("FastStepCallback: %s", message)

    def _is_stock(self, inner: Method, what: str) -> bool:
        if type(inner) is partial and is_fastai_function(inner.func):
            return True
        self._log_once(f"the learner has its own method for {what}, which runs as it is")
        return False

    def _fire(self, event: str) -> None:
        (compat.loop_method(self.learn, "event") if self._fires_as_usual else self.learn)(event)

    def wrap_event(self, inner: Callable[[str], None], name: str) -> None:
        if name in STEP_EVENTS and self._is_stock(inner, "events"):
            self._dispatcher.fire(name)
        else:
            inner(name)

    def wrap_with_events(self, inner: Method, body: Body, stage: str, *rest: Any) -> None:
        if len(rest) != 1 or not self._is_stock(inner, "stages"):
            inner(body, stage, *rest)
            return
        try:
            self._fire(f"before_{stage}")
            body()
        except rest[0]:
            self._fire(f"after_cancel_{stage}")
        self._fire(f"after_{stage}")

    def wrap_one_batch(self, inner: OneBatch, i: int, b: Any) -> None:
        learn = self.learn
        if not self._is_stock(inner, "a batch"):
            inner(i, b)
            return
        learn.iter = i
        self._batches.set(b)
        compat.loop_method(learn, "stage")(compat.loop_method(learn, "compute"), "batch", CancelBatchException)

    def wrap_do_one_batch(self, inner: Body) -> None:
        learn = self.learn
        if not self._is_stock(inner, "the forward pass"):
            inner()
            return
        learn.pred = learn.model(*learn.xb)
        self._fire("after_pred")
        if len(learn.yb):
            learn.loss_grad, learn.loss = loss_and_copy(learn.loss_func, learn.pred, learn.yb)
        self._fire("after_loss")
        if learn.training and len(learn.yb):
            compat.loop_method(learn, "update")()

    def wrap_do_grad_opt(self, inner: Body) -> None:
        learn = self.learn
        if not self._is_stock(inner, "the update"):
            inner()
            return
        for stage, cancel in (("backward", CancelBackwardException), ("step", CancelStepException)):
            compat.loop_method(learn, "stage")(compat.loop_method(learn, stage), stage, cancel)
        optimizer.zero_grad(learn.opt)

    def wrap_backward(self, inner: Body) -> None:
        if type(self.learn.loss_grad) is TensorBase and self._is_stock(inner, "the backward pass"):
            with compat.without_subclass_code():  # as `TensorBase` itself would, after its own checks
                inner()
        else:
            inner()

    def wrap_opt_step(self, inner: Body) -> None:
        if self._is_stock(inner, "the optimizer's step"):
            try:
                self._optimizer.step(self.learn.opt)
            except optimizer.NotCoveredError as reason:
                self._log_once(f"the optimizer runs as it is, since {reason}")
            else:
                self._log_once("the optimizer runs as multi-tensor operations")
                return
        inner()
