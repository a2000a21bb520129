"""Carrying on where a killed run stopped."""

# %% ../../../nbs/survival.ipynb #api
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from fastai.callback.core import CancelEpochException, CancelFitException
from fastcore.foundation import L

from fastbatch.callback.resume import finding
from fastbatch.callback.resume.restoring import Restorer
from fastbatch.callback.resume.saving import Saver, on_first_rank
from fastbatch.checkpoint import files, logs, streams
from fastbatch.data.epoch_iterator import EpochIterator
from fastbatch.distributed.agreement import checksum
from fastbatch.loop.callback import HookedCallback, say
from fastbatch.loop.order import Position
from fastbatch.loop.wrapper import Body, Method, OneBatch, WithEvents
from fastbatch.utils import checks, rng, signals
from fastbatch.utils.patches import patched

#: What torch raises when a loader's worker has gone.
_LOST_WORKER = (RuntimeError, ConnectionError, EOFError, FileNotFoundError)


@dataclass
class _Fit:
    """The fit under way."""

    saver: Saver
    termination: signals.Termination
    restorer: Restorer | None  # while there is a checkpoint to be restored
    fresh: bool  # it has no checkpoint yet
    logs: dict[str, Any] = field(default_factory=dict)  # where the logs began, in an attempt that left no work
    batches_to_note: int = 0
    last_step: EpochIterator | None = None  # while the learner is as a training step has left it
    before_validation: tuple[dict[str, Any], float] | None = None  # a snapshot, and the checksum of its weights


class ResumeCallback(HookedCallback):
    """Writes checkpoints, and continues from the last one when the same script is run again."""

    position = Position.RESUME
    adjusts_loaders = True  # only one of our loaders can start a pass in the middle

    def __init__(
        self,
        path: str | os.PathLike[str],  # A folder for the checkpoints of this script
        every: int = 500,  # Training steps between checkpoints
        **unknown: Any,
    ) -> None:
        checks.known_options("ResumeCallback", unknown, ["path", "every"])
        self.path, self.every = path, checks.whole_number("every", every)
        self.folder = Path(path).expanduser().absolute()
        self._fit: _Fit | None = None
        self._seed: int | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "learn":  # `fit(cbs=)` attaches it after the call has begun
            self._seed = rng.chosen_seed()

    def wrap_fit_call(self, inner: Method, *args: Any, **kwargs: Any) -> Any:
        self._seed = rng.chosen_seed()  # before DDPCallback gives each rank a seed of its own
        return inner(*args, **kwargs)

    def wrap_fit(self, with_events: WithEvents, body: Body) -> None:
        if self.hooks.fitting:
            self._run_fit(partial(with_events, partial(self._train, body)))
        else:
            with_events(body)

    def wrap_epoch(self, with_events: WithEvents, body: Body) -> None:
        fit = self._fit
        if fit is None or fit.restorer is None or not self.hooks.fitting:
            with_events(body)
        elif self.learn.epoch < fit.restorer.saved["epoch"]:
            fit.restorer.replay(partial(self._pass_over_epoch, fit.restorer.saved))
        else:
            fit.restorer.replay(partial(self._resume_epoch, fit, partial(with_events, body)))

    # Starting

    def _run_fit(self, run: Body) -> None:
        with ExitStack() as stack:
            termination = stack.enter_context(self._catching_sigterm())
            on_first_rank(self.hooks, lambda: stack.enter_context(files.locked(self.folder)))
            script, saver, saved = finding.find(self.hooks, self.folder, self._seed)
            fit = _Fit(saver, termination, None, fresh=True, batches_to_note=streams.BATCHES)
            if saved is not None and saved.get("abandoned"):
                fit.logs = saved.get("logs", {})
            elif saved is not None:
                fit = _Fit(saver, termination, Restorer(saver, saved), fresh=False)
            del saved  # it holds a copy of the weights
            stack.enter_context(patched(self, _fit=fit))
            script.interrupted, script.undo = True, None
            try:
                self._run_or_load(fit, run)
            except (Exception, KeyboardInterrupt):
                finding.note_interruption(script, saver)
                raise
            script.fit, script.interrupted = script.fit + 1, False
        if termination.requested:  # it came too late to cut anything short
            raise signals.terminated()

    def _run_or_load(self, fit: _Fit, run: Body) -> None:
        if fit.restorer is not None and fit.restorer.saved["finished"]:
            fit.restorer.load_finished()
            say(f"This fit has already finished. Its result was loaded from {self.path}.")
            return
        if fit.restorer is not None:
            say("Resuming at epoch {epoch}, step {step}, from {0}.".format(self.path, **fit.restorer.saved))
        run()
        if fit.restorer is not None:
            raise fit.restorer.not_reached()
        self._write(fit, fit.saver.snapshot(None))

    def _train(self, body: Body) -> None:
        """All that lies between `before_fit` and `after_fit`."""
        assert self._fit is not None
        saver = self._fit.saver
        saver.tracker.note_ready()
        try:
            body()
        except CancelFitException:
            saver.note_end_of_training()
            raise
        saver.note_end_of_training()

    def _pass_over_epoch(self, saved: dict[str, Any]) -> None:
        """Callbacks still hear that the epoch begins, as they may unfreeze or resize then. Its row is shown again."""
        learn = self.learn
        with suppress(CancelEpochException):
            learn("before_epoch")
        rows = saved["recorder"]["values"]
        if learn.epoch >= len(rows):
            return
        row = L(learn.epoch, *rows[learn.epoch], *["-"] * learn.recorder.add_time)
        with logs.not_appending(learn):
            learn.logger(row)

    def _resume_epoch(self, fit: _Fit, run: Body) -> None:
        run()
        if fit.restorer is not None:
            raise fit.restorer.not_reached()

    def first_step(self) -> int:
        fit = self._fit
        return fit.restorer.saved["step"] if fit is not None and fit.restorer is not None and self.hooks.fitting else 0

    def before_planning(self) -> None:
        # Restoring waits until now, so that `before_train` cannot reset what has been restored.
        if (fit := self._fit) is None or not self.hooks.fitting:
            return
        fit.saver.tracker.note_settled()
        if fit.restorer is not None:
            fit.restorer.before_planning()
        fit.saver.note_pass_start()
        if fit.fresh:
            # By the first checkpoint, Ctrl-C may have left the model half trained, or the fit have overwritten a file.
            fit.fresh = False
            logs.rewind(self.learn, fit.logs)
            self._write(fit, fit.saver.snapshot(None, untrained=True))

    # Training

    def _own_pass(self) -> _Fit | None:
        """The fit, if the pass under way is one of its own, and not one that a callback has started."""
        return self._fit if self.hooks.stages[:-1] == ["fit", "epoch"] and self.hooks.fitting else None

    def wrap_all_batches(self, inner: Body) -> None:
        fit = self._own_pass()
        if fit is None or self.hooks.stages[-1] != "train":
            inner()
            return
        if fit.restorer is not None:
            fit.restorer.after_planning(self.hooks.current_iterator)
            fit.restorer.release()
            fit.restorer = None
        try:
            inner()
        except _LOST_WORKER:
            # A scheduler's SIGTERM also ends the workers of a loader that starts its own.
            if fit.termination.requested and fit.last_step is not None and self.hooks.comm.world == 1:
                self._stop(self._write(fit, fit.saver.snapshot(fit.last_step)))
            raise
        finally:
            fit.last_step, fit.batches_to_note = None, 0

    def wrap_one_batch(self, inner: OneBatch, i: int, b: Any) -> None:
        if (fit := self._fit) is not None:
            fit.last_step = None
            if (
                fit.batches_to_note
                and self._own_pass()
                and (turn := self.hooks.current_iterator)
                and self.learn.training
            ):
                fit.batches_to_note -= 1
                fit.saver.note_batch(turn, b)
        inner(i, b)

    def after_planned_batch(self, turn: EpochIterator) -> None:
        fit, comm = self._own_pass(), self.hooks.comm
        if fit is None or turn.step_info is None:
            return
        stop, failure, saver = fit.termination.requested if comm.world == 1 else comm.stopping, None, fit.saver
        if turn.layout.training:
            fit.last_step = turn
            if saver.probe.batch is None:
                saver.choose_probe()
            step, due = turn.step_info.index + 1, self.learn.train_iter % self.every == 0
            if stop or due or step == self.learn.n_iter:
                snapshot = saver.snapshot(turn)
                if step == self.learn.n_iter:
                    fit.before_validation = snapshot, checksum(self.learn.model.parameters())
                if stop or due:
                    failure = self._write(fit, snapshot)
        elif stop:
            # Validation is redone. If a callback has swapped the weights for it, stopping waits for the next step.
            snapshot, weights = fit.before_validation or ({}, None)
            unchanged = snapshot.get("epoch") == self.learn.epoch and weights == checksum(self.learn.model.parameters())
            if stop := on_first_rank(self.hooks, lambda: unchanged):
                failure = self._write(fit, snapshot)
        if stop:
            self._stop(failure)

    def _write(self, fit: _Fit, snapshot: dict[str, Any]) -> str | None:
        with patched(fit.termination, busy=True):
            return fit.saver.write(snapshot)

    # SIGTERM

    def _stop(self, failure: str | None) -> NoReturn:
        if failure is None:
            say(f"Stopped by SIGTERM. Run the same command again to go on from {self.path}.", mid_pass=True)
        else:
            lost = "The steps since the last checkpoint are lost"
            say(f"Stopped by SIGTERM, but could not save to {self.path} ({failure}). {lost}.", mid_pass=True)
        raise signals.terminated()

    @contextmanager
    def _catching_sigterm(self) -> Iterator[signals.Termination]:
        """Note the signal, and leave it to `after_planned_batch`, where all ranks can act on it together."""
        comm, termination = self.hooks.comm, signals.Termination()

        def tell_the_others() -> None:
            comm.wants_to_stop = True

        try:
            with termination.handled(tell_the_others):
                yield termination
        except _LOST_WORKER as error:
            if not termination.requested:
                raise
            self._stop(f"{type(error).__name__}: {error}")
        finally:
            termination.requested = termination.requested or comm.stopping
            comm.wants_to_stop = comm.stopping = False
