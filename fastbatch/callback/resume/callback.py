"""`ResumeCallback`: when checkpoints are written and restored, and what happens on SIGTERM."""

# %% ../../../nbs/survival.ipynb #api
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from fastai.callback.core import CancelFitException
from fastcore.imports import noop

from fastbatch.callback.resume import finding
from fastbatch.callback.resume.finished import FinishedFit
from fastbatch.callback.resume.interrupted import InterruptedFit
from fastbatch.callback.resume.saving import Saver, loader_states, on_first_rank
from fastbatch.checkpoint import files
from fastbatch.checkpoint.identity.data import STREAM_BATCHES
from fastbatch.checkpoint.state import csv_logs
from fastbatch.data.epoch_iterator import EpochIterator
from fastbatch.distributed.consistency import checksum
from fastbatch.loop.callback import HookedCallback
from fastbatch.loop.wrapper import Body, OneBatch, Position
from fastbatch.output import say
from fastbatch.utils import checks, signals

#: What torch raises when a loader's worker has gone.
_LOST_WORKER = (RuntimeError, ConnectionError, EOFError, FileNotFoundError)


@dataclass
class _Fit:
    """The state of `ResumeCallback` during one fit."""

    saver: Saver
    termination: signals.Termination
    restorer: InterruptedFit | None = None  # until the checkpoint has been restored
    restored: InterruptedFit | None = None  # from then until a training step has run
    has_checkpoint: bool = False
    logs: dict[str, Any] = field(default_factory=dict)  # where the CSV logs began, in an attempt that never trained
    batches_to_note: int = STREAM_BATCHES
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
        strict: bool = True,  # False goes on in spite of other code, settings, starting weights or data, and lists them
        **unknown: Any,
    ) -> None:
        checks.known_options("ResumeCallback", unknown, ["path", "every", "strict"])
        self.path, self.every = path, checks.whole_number("every", every)
        self.strict = checks.flag("strict", strict)
        self.folder = Path(path).expanduser().absolute()
        self._fit: _Fit | None = None

    def wrap_fit(self, inner: Body) -> None:
        if self.hooks.fitting:
            self._run_fit(inner)
        else:
            inner()

    def wrap_do_fit(self, inner: Body) -> None:
        if (fit := self._fit) is None or not self.hooks.fitting:
            inner()
            return
        fit.saver.tracker.note_before_fit_done()
        if fit.restorer is not None:
            fit.restorer.load_results_so_far()
        try:
            inner()
        except CancelFitException:
            fit.saver.note_end_of_training()
            raise
        fit.saver.note_end_of_training()

    def wrap_epoch(self, inner: Body) -> None:
        fit = self._fit if self.hooks.fitting else None
        if fit is None or fit.restorer is None:
            inner()
        elif self.learn.epoch < fit.restorer.saved["epoch"]:
            fit.restorer.skip_epoch()
        else:
            self._run_and_require_restored(inner)

    def wrap_event(self, inner: Callable[[str], None], name: str) -> None:
        fit = self._fit
        if fit is not None and name == "before_epoch" and self.hooks.stages == ["fit", "epoch"]:
            with fit.saver.tracker.noting_before_epoch():
                inner(name)
            return
        inner(name)
        if fit is not None and name == "before_train" and self.hooks.stages[-1] == "train" and self.hooks.fitting:
            self._start_training_pass(fit)

    # Starting

    def _run_fit(self, inner: Body) -> None:
        with ExitStack() as stack:
            termination = stack.enter_context(self._catching_sigterm())
            locks: list[Callable[[], None]] = []  # only rank 0 has one
            on_first_rank(self.hooks, lambda: locks.append(stack.enter_context(files.locked(self.folder))))
            script, saver, saved = finding.find(self.hooks, self.folder, self.hooks.seed, self.strict)
            saver.files.renew = locks[0] if locks else noop
            fit, finished = _Fit(saver, termination), None
            if saved is not None and saved.get("abandoned"):
                fit.logs = saved.get("logs", {})
            elif saved is not None and saved["finished"]:
                finished = FinishedFit(saver, saved)
            elif saved is not None:
                fit = _Fit(saver, termination, InterruptedFit(saver, saved), has_checkpoint=True, batches_to_note=0)
                say(f"Resuming at epoch {saved['epoch']}, step {saved['step']}, from {self.path}.")
            del saved  # it holds a copy of the weights
            self._fit, script.interrupted, script.undo = fit, True, None
            try:
                if finished is not None:
                    lost = finished.load()  # which matters only to a later fit on the same dataset
                    script.lost_data = (loader_states(self.hooks)[0].source.dl.dataset if lost else None), lost
                    say(f"This fit has already finished. Its result was loaded from {self.path}.")
                else:
                    self._run_and_require_restored(inner)
                    self._write(fit, saver.snapshot(None))
            except (Exception, KeyboardInterrupt):
                finding.note_interruption(script, saver)
                raise
            finally:
                self._fit = None
            script.fit, script.interrupted = script.fit + 1, False
        if termination.requested:  # it came too late to cut anything short
            raise signals.terminated()

    def _run_and_require_restored(self, stage: Body) -> None:
        """Run a stage, and raise if the checkpoint has still not been restored by its end."""
        stage()
        if self._fit is not None and self._fit.restorer is not None:
            raise self._fit.restorer.not_reached_error()

    def _start_training_pass(self, fit: _Fit) -> None:
        """Restore the checkpoint now, before the pass is planned and once `before_train` cannot reset anything."""
        if fit.restorer is not None:
            fit.restorer.before_planning()
            self.hooks.loaders.open_passes[-1].first_step = int(fit.restorer.saved["step"])
        fit.saver.note_pass_start()
        if not fit.has_checkpoint:
            # Save the start too: by the first step's checkpoint, Ctrl-C may have left the model half trained, or the
            # fit may have overwritten the file that it began from.
            fit.has_checkpoint = True
            csv_logs.rewind(self.learn, fit.logs)
            self._write(fit, fit.saver.snapshot(None, untrained=True))

    # Training

    def wrap_all_batches(self, inner: Body, training: bool) -> None:
        if (fit := self._fit) is None or not (training and self.hooks.in_own_pass):
            inner()
            return
        if fit.restorer is not None:
            fit.restorer.after_planning(self.hooks.current_iterator)
            fit.restorer, fit.restored = None, fit.restorer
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
            iterator = self.hooks.current_iterator if fit.batches_to_note and self.hooks.in_own_pass else None
            if iterator is not None and self.learn.training:
                fit.batches_to_note -= 1
                fit.saver.note_batch(iterator, b)
        inner(i, b)

    def after_planned_batch(self, iterator: EpochIterator) -> None:
        fit, comm = self._fit, self.hooks.comm
        if fit is None or iterator.step_info is None or not self.hooks.in_own_pass:
            return
        # Among ranks a request counts once all have heard of it, so that they stop at the same step.
        stop = fit.termination.requested if comm.world == 1 else comm.stopping
        if iterator.layout.training:
            self._after_training_step(fit, iterator, iterator.step_info.index + 1, stop)
        elif stop:
            # Validation is redone. If a callback has swapped the weights for it, stopping waits for the next step.
            snapshot, weights = fit.before_validation or ({}, None)
            unchanged = snapshot.get("epoch") == self.learn.epoch and weights == checksum(self.learn.model.parameters())
            if on_first_rank(self.hooks, lambda: unchanged):
                self._stop(self._write(fit, snapshot))

    def _after_training_step(self, fit: _Fit, iterator: EpochIterator, steps_done: int, stop: bool) -> None:
        if fit.restored is not None:  # ahead of writing another checkpoint
            fit.restored.after_first_step()
        fit.last_step, fit.restored = iterator, None
        due, is_last = self.learn.train_iter % self.every == 0, steps_done == self.learn.n_iter
        if not (stop or due or is_last):
            return
        snapshot = fit.saver.snapshot(iterator)
        if is_last:
            fit.before_validation = snapshot, checksum(self.learn.model.parameters())
        if stop:
            self._stop(self._write(fit, snapshot))
        if due:
            self._write(fit, snapshot)

    def _write(self, fit: _Fit, snapshot: dict[str, Any]) -> str | None:
        """Write a checkpoint, and return why that has failed, if it has. A second SIGTERM waits for this."""
        fit.termination.busy = True
        try:
            return fit.saver.write(snapshot)
        finally:
            fit.termination.busy = False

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
