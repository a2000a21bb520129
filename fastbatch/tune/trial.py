"""One trial: real steps of the learner's own loop, each timed by phase, for about a set time.

A trial is a fit with two more callbacks. `EndlessPass` hears each event before all others, and `StepTimer` after them.
"""

import gc
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, fields, replace
from functools import partial, wraps
from inspect import getattr_static
from time import perf_counter
from typing import Any, NamedTuple

import torch
from fastai.callback.core import Callback, CancelEpochException, event
from fastcore.foundation import L
from torch.nn.parallel import DistributedDataParallel

from fastbatch import fastai_patches, resources
from fastbatch.callback.sizes import BatchSizeCallback
from fastbatch.callback.workers import WorkersCallback
from fastbatch.data.loader import PlannedLoader
from fastbatch.data.loader_state import LoaderState
from fastbatch.distributed.communicator import Communicator, SingleProcessCommunicator
from fastbatch.loop.hooks import Hooks
from fastbatch.step.autocast import run_restoring_autocast
from fastbatch.tune.left_out import is_users
from fastbatch.tune.sample_batches import BatchMaker
from fastbatch.tune.sandbox import Sandbox
from fastbatch.tune.stopwatch import UNTIMED, Stopwatch, device_wait
from fastbatch.utils import nested
from fastbatch.utils.patches import patched

_LR = 1e-7  # the steps are real, and the weights stay clear of overflow, which would change their speed
#: The phase that begins when the callbacks have handled an event.
_PHASE_AFTER = {
    **dict.fromkeys(["before_batch", "after_pred", "after_loss"], "forward"),
    "before_backward": "backward",
    **dict.fromkeys(["after_backward", "before_step", "after_step"], "optimizer"),
    "after_batch": "data",
}
_EVENTS = [name for name in dir(event) if name.startswith(("before_", "after_"))]


class TrialLength(NamedTuple):
    """A trial ends when it has reached both minimums, or else at `max_seconds`. It always has two steps."""

    min_steps: int
    min_seconds: float
    max_seconds: float


class Replay(NamedTuple):
    """Batches to run again and again in place of the loader's."""

    train: BatchMaker
    valid: BatchMaker | None = None  # if given, validation steps are timed, after one training step


@dataclass
class TrialResult:
    """The time and the number of items of each step in a trial, on one rank."""

    steps: list[dict[str, float]] = field(default_factory=list)  # seconds by phase; "callbacks/Name" is one callback's
    items: list[int] = field(default_factory=list)  # in each step
    batch_bytes: int = 0
    available_memory: int = 0  # bytes at the end of the trial, while the workers were still running

    def select(self, steps: slice) -> "TrialResult":
        """Return a copy that holds only some of the steps."""
        return replace(self, steps=self.steps[steps], items=self.items[steps])

    def after_warmup(self, workers: int = 0) -> "TrialResult":
        """Return a copy without the first steps, which fill caches or use batches that workers had built ahead."""
        kept = len(self.steps) - max(1, len(self.steps) // 3, min(2 * workers, len(self.steps) // 2))
        if 0 < workers <= kept:
            kept -= kept % workers  # workers deliver in bursts, so count the same number of batches from each
        return self.select(slice(-kept, None))

    def seconds(self, phase: str = "") -> float:
        """Return the mean seconds a step spends in phases whose names start with `phase`: by default, in all."""
        return sum(s for step in self.steps for name, s in step.items() if name.startswith(phase)) / len(self.steps)

    @property
    def items_per_second(self) -> float:
        """The mean speed of this rank."""
        return sum(self.items) / len(self.items) / self.seconds()


class _TrialOverError(Exception):
    """Ends a trial's fit. Unlike `CancelFitException`, it fires no event."""


def run_trial(
    sandbox: Sandbox,
    length: TrialLength,
    batches: LoaderState | Replay | None = None,  # What to train on; by default, the learner's own loader
    *,
    comm: Communicator | None = None,  # The ranks that take these steps together; by default this one works alone
    without: tuple[type, ...] = (),  # Callbacks to leave out
    cbs: Sequence[Callback] = (),  # Callbacks to add
) -> TrialResult:
    """Run a trial, undo its effects on the learner, and return its measurements."""
    learn, comm = sandbox.learn, comm or SingleProcessCommunicator()
    if batches is None and not sandbox.uses_stock_loader:
        batches = sandbox.train_state
    if isinstance(batches, LoaderState):  # these two would override its options
        without += (BatchSizeCallback, WorkersCallback)
    endless = EndlessPass(Stopwatch(device_wait(sandbox.device)), batches if isinstance(batches, Replay) else None)
    timer = StepTimer(endless, length, comm)
    with ExitStack() as stack:
        stack.enter_context(sandbox.entered(solo=comm.world == 1, without=without, cbs=[*cbs, endless, timer]))
        stack.enter_context(_no_full_collections())
        if isinstance(batches, LoaderState):
            state = _TimedLoaderState(**{f.name: getattr(batches, f.name) for f in fields(LoaderState)}, timer=timer)
            learn.dls.loaders[0] = PlannedLoader(state, learn.dls.loaders[0])
        elif isinstance(batches, Replay):
            stack.enter_context(patched(learn, all_batches=partial(endless.replay_batches, batches)))
        stack.enter_context(timer.instrumented())
        with suppress(_TrialOverError):
            run_restoring_autocast(learn.fit, 1, _LR)
    if len(timer.result.steps) < 2:
        raise RuntimeError(
            "A callback cancelled the trial before its second step. Set `run_in_trials = False` on it, or have it do "
            'nothing when hasattr(self.learn, "lr_finder"), as it would for lr_find.'
        )
    return timer.result


@contextmanager
def _no_full_collections() -> Iterator[None]:
    """Put off full garbage collections. With fastai loaded one takes tenths of a second, much of a short trial."""
    thresholds = gc.get_threshold()
    gc.set_threshold(*thresholds[:2], 2**30)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


class _TrialCallback(Callback):
    """Hears only the events of the trial's own loop, and not those of a fit, pass or step that a callback starts.

    Unlike fastai's base class, it never searches the learner and the model for a name, which would slow each step.
    """

    watch: Stopwatch
    __setattr__ = object.__setattr__

    def __call__(self, name: str) -> None:
        if self.watch.interruptions:  # the user's handlers run in a phase of their own
            return
        if name in _PHASE_AFTER:
            self.in_step(name)
        elif hasattr(type(self), name):
            getattr(self, name)()

    def in_step(self, name: str) -> None:
        """Handle any event of a step."""


class EndlessPass(_TrialCallback):
    """Makes the other callbacks see one pass that never ends. When the loader runs out, a new epoch begins unheard."""

    order = -math.inf

    def __init__(self, watch: Stopwatch, replay: Replay | None) -> None:
        self.watch, self.times_training = watch, replay is None or replay.valid is None
        self.is_timed = False  # the pass under way
        self._has_batches, self._lacks_optimizer_state = False, replay is not None
        self._hidden: L | None = None  # the learner's callbacks, between two passes
        self._dl: Any = None  # of the last pass, which a callback may have chosen in `before_train`

    def before_epoch(self) -> None:
        self.learn.epoch, self.learn.n_epoch, self.learn.pct_train = 0, 1, 0.0

    def before_train(self) -> None:
        self.is_timed, self._has_batches = self.times_training, False
        if self._dl is not None:
            self.learn.dl = self._dl
        self._show_callbacks()
        self.watch.switch("data")

    def before_validate(self) -> None:
        self.is_timed = True

    def in_step(self, name: str) -> None:
        self.watch.switch("callbacks")
        self._has_batches = True
        if name == "after_backward" and self._lacks_optimizer_state:  # accumulation may put off this part of the peak
            self._lacks_optimizer_state = False
            for p in self.learn.model.parameters():
                if p.grad is not None:
                    p.grad.zero_()
            self.learn.opt.step()

    def after_train(self) -> None:
        self.watch.switch(UNTIMED)
        if not self.times_training:
            self._show_callbacks()
            return
        if not self._has_batches:
            raise ValueError("The training loader has no batches. Check bs, drop_last and the data.")
        self._dl = self.learn.dl
        self._hide_callbacks()
        raise CancelEpochException  # which keeps this event from the others, and skips validation

    def _hide_callbacks(self) -> None:
        self._hidden, self.learn.cbs = self.learn.cbs, L([self])

    def _show_callbacks(self) -> None:
        """Put the callbacks back. They hear the next event, since fastai has already listed those for this one."""
        if self._hidden is not None:
            self.learn.cbs, self._hidden = self._hidden, None

    def replay_batches(self, replay: Replay) -> None:
        """Stand in for the learner's `all_batches`."""
        learn = self.learn
        if self.watch.interruptions:  # a callback has started this pass
            type(learn).all_batches(learn)
            return
        learn.n_iter = max(1, len(learn.dl))
        if not self.is_timed:
            learn.one_batch(0, replay.train(self.watch))
            self._hide_callbacks()
            return
        while True:
            learn.pct_train = 0.0
            for i in range(learn.n_iter):
                learn.one_batch(i, (replay.valid or replay.train)(self.watch))


class StepTimer(_TrialCallback):
    """Divides each step into phases and records it, and ends the trial on all ranks."""

    order = math.inf

    def __init__(self, endless: EndlessPass, length: TrialLength, comm: Communicator) -> None:
        self.endless, self.watch, self.length, self.comm = endless, endless.watch, length, comm
        self.result = TrialResult()
        self._began = self._first_step_ended = perf_counter()
        self._next_check = 2  # the number of steps at which to ask whether the trial is over
        self._rows: int | None = None  # of the batch as it was loaded
        self._trainable = self._pending = 0  # the numbers of parameters, and of those that still lack their gradient
        self._undo = ExitStack()

    # What no event shows

    def instrumented(self) -> ExitStack:
        """Time the user's handlers, the waits for other ranks and backward, until the returned context is left."""
        watch, enter = self.watch, self._undo.enter_context
        for cb in filter(is_users, self.learn.cbs):
            enter(patched(cb, **self._timed_handlers(cb)))
        around_sync, around_gather = partial(watch.phase, "messages"), partial(watch.phase, "gather")
        enter(patched(self.comm, around_sync=around_sync, around_gather=around_gather))
        enter(patched(torch.autograd, backward=partial(self._backward, torch.autograd.backward)))
        enter(fastai_patches.wrapping_to_device(self._reporting, of_learner=True))
        if not isinstance(dl := self.learn.dls.loaders[0], PlannedLoader):  # by module, as workers may get its pickle
            batch_tfms = getattr(getattr(dl, "after_batch", None), "fs", ())
            in_after_batch = partial(self._reporting, when=lambda kwargs: kwargs.get("tfms") is batch_tfms)
            enter(fastai_patches.wrapping_compose_tfms(in_after_batch))
            enter(fastai_patches.wrapping_to_device(self._reporting))
        return self._undo

    def _timed_handlers(self, cb: Any) -> dict[str, Any]:
        """Return the handlers of `cb`, each timed under the name of its class, if it has a class of its own."""
        phase = "callbacks" if type(cb) is Callback else f"callbacks/{type(cb).__name__}"
        handlers = {name: getattr(cb, name) for name in _EVENTS if getattr_static(cb, name, None)}
        return {name: wraps(f)(partial(self.watch.run, phase, f)) for name, f in handlers.items()}

    def _reporting(self, f: Callable[..., Any], when: Callable[[dict[str, Any]], bool] = lambda _: True) -> Any:
        """Wrap a function that fastai calls on a loaded batch, so that the call ends the wait for data."""

        def call(batch: Any, *args: Any, **kwargs: Any) -> Any:
            if when(kwargs):
                self.batch_loaded(batch)
            return f(batch, *args, **kwargs)

        return call

    def batch_loaded(self, batch: Any) -> None:
        """End the wait for data. Only the first call in a step counts, which sees the batch before its transforms."""
        if self.watch.current == "data" and not self.watch.interruptions:
            self.watch.switch("transfer")
            self._rows, result = nested.count_rows(batch), self.result
            result.batch_bytes = result.batch_bytes or sum(t.numel() * t.element_size() for t in nested.tensors(batch))

    def _backward(self, backward: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Time the learner's backward pass. No event fires between it and the forward pass of the next micro-batch."""
        if self.watch.interruptions:  # it is a callback's, or part of another
            return backward(*args, **kwargs)
        self._pending = self._trainable
        self.watch.run("backward", backward, *args, **kwargs)
        if self.watch.current == "backward":
            self.watch.switch("forward")

    def _on_gradient(self, p: torch.Tensor) -> None:
        """Averaging overlaps the backward pass, so only what remains after the last gradient counts as its cost."""
        self._pending -= 1
        if self._pending == 0:
            self.watch.switch("averaging")

    # Events

    def before_fit(self) -> None:
        self.learn.n_epoch = sys.maxsize  # fastai reads it next, and `EndlessPass` then sets it back

    def before_train(self) -> None:
        learn = self.learn
        if Hooks.of(learn).comm.world > 1 or isinstance(learn.model, DistributedDataParallel):
            trainable = [p for p in learn.model.parameters() if p.requires_grad]
            self._trainable = len(trainable)
            for p in trainable:
                self._undo.callback(p.register_post_accumulate_grad_hook(self._on_gradient).remove)

    def in_step(self, name: str) -> None:
        if name == "after_batch":
            self._record_step()
        self.watch.switch(_PHASE_AFTER[name])

    def _record_step(self) -> None:
        result, step = self.result, self.watch.lap()
        if not self.endless.is_timed:
            return
        result.steps.append(step)
        result.items.append(self._count_items())
        if len(result.steps) == 1:
            self._first_step_ended = perf_counter()
        if len(result.steps) >= self._next_check and self._is_over():
            result.available_memory = resources.available_memory()
            raise _TrialOverError
        self.watch.lap()  # the ranks' sync in `_is_over` is no part of a step

    def after_cancel_fit(self) -> None:
        raise _TrialOverError

    after_cancel_epoch = after_cancel_train = after_cancel_validate = after_cancel_fit

    def _count_items(self) -> int:
        learn, dl = self.learn, self.learn.dls.loaders[0]
        iterator = Hooks.of(learn).current_iterator or (dl.current if isinstance(dl, PlannedLoader) else None)
        if iterator is None or iterator.step_info is None or not iterator.dl_state.source.in_workers:
            return self._rows or nested.count_rows((learn.xb, learn.yb)) or 1
        return iterator.step_info.loaded  # which is right even if the items are not the first axis

    def _is_over(self) -> bool:
        now, steps, length = perf_counter(), len(self.result.steps), self.length
        elapsed = now - self._first_step_ended
        step_seconds = elapsed / (steps - 1)
        wanted = max(length.min_steps - steps, (length.min_seconds - elapsed) / step_seconds)
        steps_left = min(wanted, (length.max_seconds - (now - self._began)) / step_seconds - 1)
        if self.comm.world > 1:  # a sync makes the ranks wait for each other, so it is not done in every step
            steps_left = min(row[0] for row in self.comm.sync("a trial", [steps_left]).follow().values)
            self._next_check = steps + int(min(steps, steps_left / 2))
        return steps_left <= 0


@dataclass(kw_only=True)
class _TimedLoaderState(LoaderState):
    """A loader's state that tells `timer` when a batch has been loaded, before it is moved and transformed."""

    timer: StepTimer

    def finish(self, batch: Any) -> Any:
        self.timer.batch_loaded(batch)
        return super().finish(batch)
