"""Running one trial: real steps of the learner's own loop, each timed by phase, for about a set time."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, fields, replace
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

from fastai.callback.core import Callback
from fastai.learner import Learner

from fastbatch import fastai_patches, resources
from fastbatch.data.loader import PlannedLoader
from fastbatch.data.loader_state import LoaderState
from fastbatch.distributed.communicator import Communicator, SingleProcessCommunicator
from fastbatch.loop.hooks import Hooks
from fastbatch.loop.order import Position
from fastbatch.loop.wrapper import Body, Method, OneBatch, WithEvents, Wrapper
from fastbatch.tune.trial.overlap import row_digests
from fastbatch.tune.trial.phases import PhaseTimer
from fastbatch.tune.trial.result import TrialResult
from fastbatch.tune.trial.sample_batches import BatchMaker
from fastbatch.tune.trial.sandbox import Sandbox
from fastbatch.tune.trial.stopwatch import UNTIMED, Stopwatch, device_wait
from fastbatch.utils import nested

_DIGESTED_STEPS = 8


class TrialLength(NamedTuple):
    """A trial ends when it has reached both minimums, or else at `max_seconds`. It always has two steps."""

    min_steps: int
    min_seconds: float
    max_seconds: float


class Replay(NamedTuple):
    """Batches to run again and again in place of the loader's."""

    train: BatchMaker
    valid: BatchMaker | None = None  # if given, validation steps are timed, after one training step


class _TrialOverError(Exception):
    """Ends a trial's fit. Unlike `CancelFitException`, it fires no event."""


def run_trial(
    sandbox: Sandbox,
    length: TrialLength,
    *,
    comm: Communicator | None = None,  # The ranks that take these steps together; by default this one works alone
    options: dict[str, Any] | None = None,  # Options of the training loader that differ from the learner's
    replay: Replay | None = None,
    without: tuple[type, ...] = (),  # Callbacks to leave out
    cbs: Sequence[Callback] = (),  # Callbacks to add
) -> TrialResult:
    """Run a trial, undo its effects on the learner, and return its measurements."""
    learn, watch, comm = sandbox.learn, Stopwatch(device_wait(sandbox.device)), comm or SingleProcessCommunicator()
    timer = _StepTimer(learn, watch, length, comm, training=replay is None or replay.valid is None)
    with sandbox.entered(solo=comm.world == 1, without=without), _no_full_collections(), suppress(_TrialOverError):
        wrappers = [timer, _EndlessPass(learn, timer, replay), PhaseTimer(learn, watch)]
        if options or (replay is None and _iterates_our_loader(learn)):
            wrappers.append(_TrialLoader(options or {}, timer))
        sandbox.fit(wrappers, cbs)
    if len(timer.result.steps) < 2:
        raise RuntimeError(
            "A callback cancelled the trial before its second step. Remove it for the measurement, or have it do "
            'nothing when hasattr(self.learn, "lr_finder"), as it would for lr_find.'
        )
    return timer.result


def _iterates_our_loader(learn: Learner) -> bool:
    return isinstance(learn.dls.loaders[0], PlannedLoader) or any(w.adjusts_loaders for w in Hooks.of(learn).wrappers)


@contextmanager
def _no_full_collections() -> Iterator[None]:
    """Put off full garbage collections. With fastai loaded one takes tenths of a second, much of a short trial."""
    thresholds = gc.get_threshold()
    gc.set_threshold(*thresholds[:2], 2**30)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


class _StepTimer(Wrapper):
    """Records each step of the kind that is measured, training or validation, and ends the trial on all ranks."""

    position = Position.TRIAL_LENGTH

    def __init__(
        self, learn: Learner, watch: Stopwatch, length: TrialLength, comm: Communicator, training: bool
    ) -> None:
        self.learn, self.watch, self.length, self.comm, self.training = learn, watch, length, comm, training
        self.result = TrialResult()
        self._began = self._first_step_ended = perf_counter()
        self._next_check = 2  # the number of steps at which to ask whether the trial is over

    def batch_loaded(self, batch: Any) -> None:
        """End the wait for data. The first call in a step sees the batch before any random batch transform."""
        result = self.result
        if not result.batch_bytes:
            result.batch_bytes = sum(t.numel() * t.element_size() for t in nested.tensors(batch))
        wants_digests = self.comm.world > 1 and len(result.digests) == len(result.steps) < _DIGESTED_STEPS
        if wants_digests and (digests := self.watch.run(UNTIMED, row_digests, batch)):
            result.digests.append(digests)
        self.watch.switch("transfer")

    def wrap_one_batch(self, inner: OneBatch, i: int, b: Any) -> None:
        if self.learn.training != self.training:
            inner(i, b)
            self.watch.lap()
            return
        self.batch_loaded(b)
        inner(i, b)
        self.result.steps.append(self.watch.lap())
        self.result.items.append(self._count_items(b))
        if len(self.result.steps) == 1:
            self._first_step_ended = perf_counter()
        if len(self.result.steps) >= self._next_check and self._is_over():
            self.result.available_memory = resources.available_memory()
            raise _TrialOverError("The trial is over.")  # fastai needs a message of an error that leaves a callback
        self.watch.switch("data")

    def _count_items(self, batch: Any) -> int:
        iterator = Hooks.of(self.learn).current_iterator
        if iterator is None or iterator.step_info is None or not iterator.dl_state.source.in_workers:
            return nested.count_rows(batch) or 1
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

    timer: _StepTimer

    def finish(self, batch: Any) -> Any:
        self.timer.batch_loaded(batch)
        return super().finish(batch)


class _TrialLoader(Wrapper):
    """Gives the training pass a loader of ours that has the trial's options and reports to its timer."""

    position = Position.TRIAL_OPTIONS

    def __init__(self, options: dict[str, Any], timer: _StepTimer) -> None:
        self.options, self.timer = options, timer

    def adjust_loader(self, dl_state: LoaderState, dl: Any) -> LoaderState:
        if not dl_state.options.training:
            return dl_state
        timed = _TimedLoaderState(**{f.name: getattr(dl_state, f.name) for f in fields(LoaderState)}, timer=self.timer)
        return replace(timed, options=replace(timed.options, **self.options))


class _EndlessPass(Wrapper):
    """Makes a pass last until `_StepTimer` ends it, by iterating the loader again and again or by replaying batches."""

    position = Position.TRIAL_BATCHES

    def __init__(self, learn: Learner, timer: _StepTimer, replay: Replay | None) -> None:
        self.learn, self.timer, self.replay = learn, timer, replay
        self._needs_optimizer_state = replay is not None

    def wrap_train(self, with_events: WithEvents, body: Body) -> None:
        if Hooks.of(self.learn).stages[:-1] != ["fit", "epoch"]:  # a pass that a callback has started
            with_events(body)
            return
        with_events(partial(self._repeat, body) if self.replay is None else partial(self._replay, self.replay))
        if self.learn.training == self.timer.training:  # a callback has cancelled the pass
            raise _TrialOverError

    wrap_validate = wrap_train

    def wrap_backward(self, inner: Body) -> None:
        inner()
        if self._needs_optimizer_state:  # it counts towards the peak memory, though accumulation may put it off
            self._needs_optimizer_state = False
            for p in self.learn.model.parameters():
                if p.grad is not None:
                    p.grad.zero_()
            self.learn.opt.step()

    def _replay(self, replay: Replay) -> None:
        learn, watch = self.learn, self.timer.watch
        learn.n_iter = max(1, len(learn.dl))
        if learn.training and replay.valid is not None:
            learn.one_batch(0, replay.train(watch))
            return
        while True:
            learn.pct_train = 0.0
            for i in range(learn.n_iter):
                learn.one_batch(i, (replay.valid or replay.train)(watch))

    def _repeat(self, one_pass: Body) -> None:
        dl, steps = self.learn.dl, self.timer.result.steps
        with ExitStack() as stack:
            if not isinstance(dl, PlannedLoader):  # through fastai's modules, since workers may get a pickle of `dl`
                batch_tfms = getattr(getattr(dl, "after_batch", None), "fs", ())
                in_after_batch = partial(self._reporting, when=lambda kwargs: kwargs.get("tfms") is batch_tfms)
                stack.enter_context(fastai_patches.wrapping_compose_tfms(in_after_batch))
                stack.enter_context(fastai_patches.wrapping_to_device(self._reporting))
            while True:
                before, self.learn.pct_train = len(steps), 0.0
                one_pass()
                if len(steps) == before:
                    raise ValueError("The training loader has no batches. Check bs, drop_last and the data.")

    def _reporting(self, f: Method, when: Callable[[dict[str, Any]], bool] = lambda kwargs: True) -> Method:
        """Wrap a function that a stock loader calls on a loaded batch, so that the call ends the wait for data."""

        def call(batch: Any, *args: Any, **kwargs: Any) -> Any:
            if when(kwargs):
                self.timer.batch_loaded(batch)
            return f(batch, *args, **kwargs)

        return call
