"""Timing each phase of a training step."""

from contextlib import ExitStack
from functools import partial, wraps
from typing import Any

from fastai.learner import Learner
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from fastbatch.loop.hooks import Hooks
from fastbatch.loop.order import Position
from fastbatch.loop.wrapper import Body, Method, OneBatch, WithEvents, Wrapper
from fastbatch.tune.trial.observers import STEP_EVENTS, is_user_callback
from fastbatch.tune.trial.stopwatch import Stopwatch
from fastbatch.utils.patches import patched

#: The phases in which a rank works by itself. runner.py times the first two.
LOCAL_PHASES = ("data", "transfer", "forward", "backward", "optimizer", "callbacks", "gather")
#: The phases in which it may wait for other ranks: `Communicator.sync`, and the averaging of gradients.
SHARED_PHASES = ("messages", "averaging")


class PhaseTimer(Wrapper):
    """Switches the stopwatch to the phase that belongs to each method of the loop."""

    position = Position.TRIAL_PHASES

    def __init__(self, learn: Learner, watch: Stopwatch) -> None:
        self.learn, self.watch = learn, watch
        self._trainable = self._pending = 0  # the numbers of parameters, and of those that still lack their gradient

    def wrap_train(self, with_events: WithEvents, body: Body) -> None:
        with_events(partial(self._run_instrumented, body))

    def _run_instrumented(self, body: Body) -> None:
        learn, comm = self.learn, Hooks.of(self.learn).comm
        with ExitStack() as stack:
            for cb in filter(is_user_callback, learn.cbs):
                stack.enter_context(patched(cb, **self._timed_handlers(cb)))
            stack.callback(setattr, comm, "around_sync", comm.around_sync)
            comm.around_sync = partial(self.watch.phase, "messages")
            stack.callback(setattr, comm, "around_gather", comm.around_gather)
            comm.around_gather = partial(self.watch.phase, "gather")
            if comm.world > 1 or isinstance(learn.model, DistributedDataParallel):
                trainable = [p for p in learn.model.parameters() if p.requires_grad]
                self._trainable = len(trainable)
                for p in trainable:
                    stack.callback(p.register_post_accumulate_grad_hook(self._on_gradient).remove)
            body()

    def _timed_handlers(self, cb: Any) -> dict[str, Method]:
        """Return the event handlers of `cb`, each timed under the name of its class."""
        phase = f"callbacks/{type(cb).__name__}"
        handlers = {event: getattr(cb, event) for event in STEP_EVENTS if hasattr(type(cb), event)}
        return {event: wraps(f)(partial(self.watch.run, phase, f)) for event, f in handlers.items()}

    def _on_gradient(self, p: Tensor) -> None:
        """Averaging overlaps the backward pass, so only what remains after the last gradient counts as its cost."""
        self._pending -= 1
        if self._pending == 0:
            self.watch.switch("averaging")

    def wrap_one_batch(self, inner: OneBatch, i: int, b: Any) -> None:
        if (step := Hooks.of(self.learn).step) is not None and step.reducer is not None:  # it ends with the trial's fit
            step.reducer.around_backward = partial(self.watch.phase, "averaging")
        inner(i, b)

    def wrap_batch(self, with_events: WithEvents, body: Body) -> None:
        self.watch.switch("callbacks")
        with_events(body)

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
