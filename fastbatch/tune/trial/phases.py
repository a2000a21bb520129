"""Timing each phase of a step."""

from contextlib import ExitStack
from functools import partial, wraps
from typing import Any

from fastai.learner import Learner
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from fastbatch.loop.hooks import Hooks
from fastbatch.loop.order import Position
from fastbatch.loop.wrapper import Body, Method, OneBatch, WithEvents, Wrapper
from fastbatch.step.distributed_step import DistributedStep
from fastbatch.tune.trial.observers import STEP_EVENTS, is_users
from fastbatch.tune.trial.stopwatch import Stopwatch
from fastbatch.utils.patches import patched

#: The phases of a step, apart from the ranks' meetings and the averaging of gradients, which are "meet" and "sync".
OWN_PHASES = ("data", "transfer", "forward", "backward", "optimizer", "callbacks")


class PhaseTimer(Wrapper):
    """Inside all other wrappers, where each part of the loop is only itself."""

    position = Position.TRIAL_PHASES

    def __init__(self, learn: Learner, watch: Stopwatch) -> None:
        self.learn, self.watch = learn, watch
        self._trainable = self._pending = 0  # parameters, and those that still lack their gradient

    def wrap_train(self, with_events: WithEvents, body: Body) -> None:
        with_events(partial(self._instrumented, body))

    def wrap_batch(self, with_events: WithEvents, body: Body) -> None:
        self.watch.switch("callbacks")
        with_events(body)

    def _instrumented(self, body: Body) -> None:
        learn, comm = self.learn, Hooks.of(self.learn).comm
        with ExitStack() as stack:
            for cb in learn.cbs:
                stack.enter_context(patched(cb, **self._named_handlers(cb)))
            if comm.world > 1:
                stack.enter_context(patched(comm, sync=partial(self.watch.run, "meet", comm.sync)))
            if comm.world > 1 or isinstance(learn.model, DistributedDataParallel):
                trainable = [p for p in learn.model.parameters() if p.requires_grad]
                self._trainable = len(trainable)
                for p in trainable:
                    stack.callback(p.register_post_accumulate_grad_hook(self._has_gradient).remove)
            body()

    def _named_handlers(self, cb: Any) -> dict[str, Method]:
        """Those of a callback of the user's, timed under its name."""
        if not is_users(cb):
            return {}
        phase = f"callbacks/{type(cb).__name__}"
        handlers = {event: getattr(cb, event) for event in STEP_EVENTS if hasattr(type(cb), event)}
        return {event: wraps(f)(partial(self.watch.run, phase, f)) for event, f in handlers.items()}

    def _has_gradient(self, p: Tensor) -> None:
        """Averaging overlaps backward. What is left of it after the last gradient is what it costs."""
        self._pending -= 1
        if self._pending == 0:
            self.watch.switch("sync")

    def wrap_one_batch(self, inner: OneBatch, i: int, b: Any) -> None:
        step = Hooks.of(self.learn).step
        with ExitStack() as stack:
            if isinstance(step, DistributedStep):
                averaging = partial(self.watch.run, "sync", step.reducer.backward)
                stack.enter_context(patched(step.reducer, backward=averaging))
            inner(i, b)

    def wrap_do_one_batch(self, inner: Body) -> None:
        self.watch.run("forward", inner)

    def wrap_do_grad_opt(self, inner: Body) -> None:
        self.watch.run("optimizer", inner)

    def wrap_backward(self, inner: Body) -> None:
        self._pending = self._trainable
        self.watch.run("backward", inner)

    def wrap_opt_step(self, inner: Body) -> None:
        self.watch.run("optimizer", inner)

    def wrap_event(self, inner: Method, name: str) -> None:
        self.watch.run("callbacks", inner, name)
