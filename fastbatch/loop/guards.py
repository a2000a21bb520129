"""Wrappers that guard a learner's pass over one of our loaders, even if the learner has none of our callbacks."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from fastai.learner import Learner

from fastbatch import compat
from fastbatch.data.loader import PlannedLoader
from fastbatch.data.options import is_doubled
from fastbatch.data.workers.failures import explain_failure
from fastbatch.loop.hooks import Hooks
from fastbatch.loop.last_pass import start_log
from fastbatch.loop.order import Position
from fastbatch.loop.wrapper import Body, OneBatch, Wrapper
from fastbatch.step.losses import Reduction
from fastbatch.step.micro_batches import MicroBatchRunner, is_stateful
from fastbatch.step.out_of_memory import is_out_of_memory
from fastbatch.step.weighted_step import Step, loaded_item_count

_SIZE_ERRORS = (RuntimeError, ValueError, IndexError, AssertionError)


class _WorkerGuard(Wrapper):
    """Explains the death of a worker. torch reports it from a signal handler, so it can surface anywhere in a step."""

    position = Position.WORKER_GUARD

    def __init__(self, dl: PlannedLoader) -> None:
        self.dl = dl

    def wrap_one_batch(self, inner: OneBatch, i: int, b: Any) -> None:
        try:
            inner(i, b)
        except RuntimeError as error:
            explained = explain_failure(error, self.dl.num_workers) if "DataLoader worker (pid" in str(error) else None
            if explained is None:
                raise
            self.dl.close()
            raise explained from error


class _ValidationGuard(Wrapper):
    """Keeps a validation size that we derived from ending a run, by running a batch that fails in micro-batches."""

    position = Position.VALIDATION_GUARD

    def __init__(self, learn: Learner, dl: PlannedLoader) -> None:
        self.learn, self.dl, self.reduction = learn, dl, Reduction()
        self.probed, self.stateful = dl.dl_state.probed, is_stateful(learn.model)

    def wrap_one_batch(self, inner: OneBatch, i: int, b: Any) -> None:
        try:
            inner(i, b)
        except _SIZE_ERRORS as error:  # callbacks and metrics have seen part of the batch, so it cannot run again
            if is_doubled(options := self.dl.dl_state.options) and "when calling event" in str(error):
                warnings.warn(
                    f"A callback or metric failed on a validation batch. If the batch size is the cause, set "
                    f"val_bs={(options.bs or 2) // 2}: fastbatch has doubled it by default.",
                    stacklevel=2,
                )
            raise

    def wrap_do_one_batch(self, inner: Body) -> None:
        learn = self.learn
        runner = MicroBatchRunner(learn, Step(learn, self.reduction, loaded_item_count(self.dl.current)), inner)
        size, options = self.probed.fits or runner.rows, self.dl.dl_state.options
        if not is_doubled(options) or self.dl.dl_state.source.by_row or size <= (half := (options.bs or 2) // 2):
            runner.run(size, self._smaller)
        elif self.stateful:  # each row goes on from the same row of the last batch, at the size that the user chose
            runner.run(half, self._smaller)
        else:
            self._run_or_halve(runner, size, half)

    def _run_or_halve(self, runner: MicroBatchRunner, size: int, half: int) -> None:
        """Fall back on the training size, for which a model or loss may be written, as in `x.view(bs, -1)`."""
        try:
            runner.run(size, self._smaller)
        except _SIZE_ERRORS as error:
            if is_out_of_memory(error) or explain_failure(error, 0):
                raise
            runner.run(half, self._smaller)  # which raises again if the size was not the cause
            self.probed.fits = min(half, self.probed.fits or half)
            warnings.warn(
                f"The model or loss failed on a validation batch of twice the training size ({type(error).__name__}), "
                f"so batches now run in micro-batches of {half}. Set val_bs={half} to avoid this warning.",
                stacklevel=2,
            )

    def _smaller(self, size: int, error: BaseException) -> int:
        """Return the size to try after `size` has run out of memory, or explain why there is none."""
        cause = f"Validation ran out of memory at val_bs={self.dl.bs}, which fastbatch derived from bs."
        if size == 1 or self.stateful:
            why = "Not even one item fits" if size == 1 else "The model carries state from batch to batch"
            raise torch.OutOfMemoryError(
                f"{cause} {why}, so neither fastbatch nor MicroBatchCallback can divide the batch. "
                f"{'Use smaller inputs' if size == 1 else 'Set a smaller val_bs'}."
            ) from error
        if self.probed.fits is None:
            warnings.warn(
                f"{cause} Its batches now run in micro-batches, with the same results. Set val_bs, or add "
                "MicroBatchCallback, to avoid this warning.",
                stacklevel=2,
            )
        self.probed.fits = -(-size // 2)
        return self.probed.fits


@contextmanager
def guard_pass(consumer: Any, dl: PlannedLoader) -> Iterator[None]:
    """Attach the guards that apply, if `consumer` is a learner that is running a pass over `dl`."""
    guards: list[Wrapper] = []
    in_learner = isinstance(consumer, Learner) and vars(consumer).get("dl") is dl
    if in_learner:
        if dl.current is not None:  # fastai has asked for `len` before the sampler drew this pass
            consumer.n_iter = dl.current.length
            dl.current.needs_every_row = "gather_preds" in vars(consumer) and _is_test_set(consumer, dl)
            start_log(consumer, dl)
        if dl.dl_state.options.num_workers:
            guards.append(_WorkerGuard(dl))
        derived = dl.dl_state.options.val_mult is not None and not consumer.training
        if derived and not any(w.position is Position.MICRO_BATCH for w in Hooks.of(consumer).wrappers):
            guards.append(_ValidationGuard(consumer, dl))
    with ExitStack() as stack:
        for guard in guards:
            stack.enter_context(Hooks.of(consumer).attached(guard))
        yield
    if not in_learner or dl.current is None or not (lost := dl.current.lost) or dl.current.needs_every_row:
        return
    if dl.dl_state.bad_item_log.of_test_set:
        warnings.warn(f"The loss and metrics leave out {len(lost)} skipped items of the test set.", stacklevel=2)
    elif "gather_preds" in vars(consumer) and compat.pinned_order(dl.dl_state.source.dl) is None:
        # A pass whose rows `get_preds` will sort gives this warning itself, with the items.
        warnings.warn(
            f"The predictions have no row for {len(lost)} skipped items, so later rows have moved up. They were at "
            f"positions {sorted(lost)} of the loader's order.",
            stacklevel=2,
        )


def _is_test_set(learn: Learner, dl: PlannedLoader) -> bool:
    """Whether `dl` is from `test_dl`, or has any other data that is not the learner's own."""
    own = any(getattr(loader, "dataset", loader) is dl.dataset for loader in learn.dls.loaders)
    return dl.dl_state.bad_item_log.of_test_set or not own


# The data layer knows nothing of learners, so it is handed this function from above.
PlannedLoader.around_pass = guard_pass
