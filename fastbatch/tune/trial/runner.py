"""One trial: real steps of the learner's own loop, each timed by phase, for about a set time."""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from time import perf_counter
from typing import Any

import fastai.data.load
import fasttransform.transform
from fastai.learner import Learner

from fastbatch import resources
from fastbatch.data.loader import PlannedLoader
from fastbatch.data.loader_state import LoaderState
from fastbatch.distributed.communicator import Communicator
from fastbatch.loop.hooks import Hooks
from fastbatch.loop.order import Position
from fastbatch.loop.wrapper import Body, Method, OneBatch, WithEvents, Wrapper
from fastbatch.tune.trial.overlap import row_digests
from fastbatch.tune.trial.phases import PhaseTimer
from fastbatch.tune.trial.result import Run
from fastbatch.tune.trial.sandbox import Sandbox
from fastbatch.tune.trial.stopwatch import OFF, Stopwatch, device_wait
from fastbatch.utils import nested
from fastbatch.utils.patches import patched

_DIGESTED_STEPS = 8


@dataclass(frozen=True)
class Length:
    """A trial ends once it has run `steps` and `seconds`, or else after `limit` seconds. It has at least two steps."""

    steps: int
    seconds: float
    limit: float


@dataclass(frozen=True)
class Replay:
    """Batches to run again and again in place of the loader's. Each function is given the trial's stopwatch."""

    train: Callable[[Stopwatch], Any]
    valid: Callable[[Stopwatch], Any] | None = None  # if given, this is timed, after one training step


class _FinishedError(Exception):
    """Ends the fit of a trial, past all of fastai's events."""


def run_trial(
    sandbox: Sandbox,
    length: Length,
    *,
    comm: Communicator | None = None,  # The ranks that take these steps together; without any, this one works alone
    options: dict[str, Any] | None = None,  # Loader options that differ from the learner's
    replay: Replay | None = None,
    without: tuple[type, ...] = (),  # Callbacks to leave out
) -> Run:
    """Run a trial, and undo it."""
    learn, watch = sandbox.learn, Stopwatch(device_wait(sandbox.device))
    pacer = _Pacer(learn, watch, length, comm, training=replay is None or replay.valid is None)
    with sandbox.entered(solo=comm is None, without=without), _no_full_collections(), suppress(_FinishedError):
        sandbox.fit([pacer, _Driver(learn, pacer, replay), PhaseTimer(learn, watch), _Options(options or {})])
    if len(pacer.run.laps) < 2:
        raise RuntimeError(
            "A callback cancelled the trial before its second step. Remove it for the measurement, or let it stand "
            'down as it would for lr_find, when hasattr(self.learn, "lr_finder").'
        )
    return pacer.run


@contextmanager
def _no_full_collections() -> Iterator[None]:
    """One takes tenths of a second with fastai loaded: nothing in a real fit, and much of a short trial."""
    thresholds = gc.get_threshold()
    gc.set_threshold(*thresholds[:2], 2**30)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


class _Options(Wrapper):
    position = Position.TRIAL_OPTIONS

    def __init__(self, options: dict[str, Any]) -> None:
        self.options = options

    @property
    def adjusts_loaders(self) -> bool:
        return bool(self.options)

    def adjust_loader(self, dl_state: LoaderState, dl: Any) -> LoaderState:
        return (
            replace(dl_state, options=replace(dl_state.options, **self.options))
            if dl_state.options.training
            else dl_state
        )


class _Pacer(Wrapper):
    """Around each step: takes its lap, and ends the trial on all ranks at once."""

    position = Position.TRIAL_LENGTH

    def __init__(
        self, learn: Learner, watch: Stopwatch, length: Length, comm: Communicator | None, training: bool
    ) -> None:
        self.learn, self.watch, self.length, self.comm, self.training = learn, watch, length, comm, training
        self.run = Run()
        self._began = self._warm = perf_counter()
        self._next_check = 2
        self._digesting = comm is not None

    def arrived(self, batch: Any) -> None:
        """The wait for a batch is over. It is noted as it comes, before any random batch transform."""
        run, watch = self.run, self.watch
        if not run.batch_bytes:
            run.batch_bytes = sum(t.numel() * t.element_size() for t in nested.tensors(batch))
        due = self._digesting and len(run.digests) == len(run.laps) < _DIGESTED_STEPS
        if due and (digests := watch.run(OFF, row_digests, batch)):
            run.digests.append(digests)
        watch.switch("transfer")

    def wrap_one_batch(self, inner: OneBatch, i: int, batch: Any) -> None:
        if self.learn.training != self.training:
            inner(i, batch)
            self.watch.lap()
            return
        self.arrived(batch)
        inner(i, batch)
        self.run.laps.append(self.watch.lap())
        self.run.rows.append(self._rows(batch))
        if len(self.run.laps) == 1:
            self._warm = perf_counter()
        if len(self.run.laps) >= self._next_check and self._is_over():
            self.run.spare_memory = resources.available_memory()
            raise _FinishedError
        self.watch.switch("data")

    def _rows(self, batch: Any) -> int:
        current = Hooks.of(self.learn).current_iterator
        if current is None or current.step_info is None or not current.dl_state.source.in_workers:
            return nested.count_rows(batch) or 1
        return current.step_info.loaded  # also where the items are not the first axis

    def _is_over(self) -> bool:
        now, steps, length = perf_counter(), len(self.run.laps), self.length
        pace = (now - self._warm) / (steps - 1)
        to_enough = max(length.steps - steps, (length.seconds - (now - self._warm)) / pace)
        left = min(to_enough, (length.limit - (now - self._began)) / pace - 1)
        if self.comm is not None:  # seldom, since a meeting makes the ranks wait for each other
            left = min(row[0] for row in self.comm.sync("a trial", [left]).follow().values)
            self._next_check = steps + int(min(steps, left / 2))
        return left <= 0


class _Driver(Wrapper):
    """Makes one pass last for ever, by repeating the loader's or by replaying batches."""

    position = Position.TRIAL_BATCHES

    def __init__(self, learn: Learner, pacer: _Pacer, replay: Replay | None) -> None:
        self.learn, self.pacer, self.watch, self.replay = learn, pacer, pacer.watch, replay
        self._has_stepped = replay is None

    def wrap_train(self, with_events: WithEvents, body: Body) -> None:
        self._run_pass(with_events, body)

    def wrap_validate(self, with_events: WithEvents, body: Body) -> None:
        self._run_pass(with_events, body)

    def _run_pass(self, with_events: WithEvents, body: Body) -> None:
        if Hooks.of(self.learn).stages[:-1] != ["fit", "epoch"]:
            with_events(body)
            return
        with_events(partial(self._repeat, body) if self.replay is None else partial(self._replay, self.replay))
        if self.learn.training == self.pacer.training:  # a callback has cancelled the pass
            raise _FinishedError

    def _repeat(self, one_pass: Body) -> None:
        with self._arrivals(self.learn.dl):
            while True:
                before, self.learn.pct_train = len(self.pacer.run.laps), 0.0
                one_pass()
                if len(self.pacer.run.laps) == before:
                    raise ValueError("The training loader has no batches. Check bs, drop_last and the data.")

    def _replay(self, replay: Replay) -> None:
        learn = self.learn
        learn.n_iter = max(1, len(learn.dl))
        if learn.training and replay.valid is not None:
            learn.one_batch(0, replay.train(self.watch))
            return
        while True:
            learn.pct_train = 0.0
            for i in range(learn.n_iter):
                learn.one_batch(i, (replay.valid or replay.train)(self.watch))

    def wrap_backward(self, inner: Body) -> None:
        inner()
        if not self._has_stepped:  # the optimizer's state must take up memory, though accumulation may put it off
            self._has_stepped = True
            for p in self.learn.model.parameters():
                if p.grad is not None:
                    p.grad.zero_()
            self.learn.opt.step()

    @contextmanager
    def _arrivals(self, dl: Any) -> Iterator[None]:
        """Tell the pacer when the loader has a batch, and begins to move and transform it."""

        def announcing(f: Method, wanted: Callable[..., bool] = lambda **_: True) -> Method:
            def call(batch: Any, *args: Any, **kwargs: Any) -> Any:
                if wanted(**kwargs):
                    self.pacer.arrived(batch)
                return f(batch, *args, **kwargs)

            return call

        with ExitStack() as stack:
            if isinstance(dl, PlannedLoader):
                dl.next_up = None
                stack.enter_context(patched(dl.dl_state, finish=announcing(dl.dl_state.finish)))
            else:  # through the modules, since the loader itself may be pickled for its workers
                batch_tfms = getattr(getattr(dl, "after_batch", None), "fs", ())
                compose = announcing(fasttransform.transform.compose_tfms, lambda tfms=None, **_: tfms is batch_tfms)
                stack.enter_context(patched(fasttransform.transform, compose_tfms=compose))
                stack.enter_context(patched(fastai.data.load, to_device=announcing(fastai.data.load.to_device)))
            yield
