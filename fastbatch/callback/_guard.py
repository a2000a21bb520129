"""Guarding a learner's pass over one of our loaders, whether or not it has any of our callbacks."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from fastai.learner import Learner

from fastbatch import _private
from fastbatch.callback._hooks import Hooks, Inner, Wrapper
from fastbatch.callback.micro import MicroBatchCallback
from fastbatch.data.loader import PlannedLoader
from fastbatch.data.workers.failures import explain_failure
from fastbatch.step.losses import Reduction
from fastbatch.step.pieces import Splitter, carries_state
from fastbatch.step.shares import Step, items_of


class _WorkerGuard(Wrapper):
    """torch reports a dead worker from a signal handler, so the error can surface anywhere in a step."""

    depth = -100

    def __init__(self, dl: PlannedLoader) -> None:
        self.dl = dl

    def wrap_one_batch(self, inner: Inner, *args: Any) -> None:
        try:
            inner(*args)
        except RuntimeError as error:
            if "DataLoader worker (pid" not in str(error) or not (
                explained := explain_failure(error, self.dl.num_workers)
            ):
                raise
            self.dl.close()
            raise explained from error


class _DoublingGuard(Wrapper):
    """A validation size that we derived must never be what ends a run: if it does not fit, it is run in pieces."""

    depth = 40

    def __init__(self, learn: Learner, dl: PlannedLoader) -> None:
        self.learn, self.dl, self.reduction = learn, dl, Reduction()
        self.learned = dl.feed.learned

    def wrap_compute(self, inner: Inner) -> None:
        learn = self.learn
        splitter = Splitter(learn, Step(learn, self.reduction, items_of(self.dl.current)), inner)
        splitter.run(self.learned.fits or splitter.rows, self._smaller)

    def _smaller(self, size: int, error: BaseException) -> int:
        cause = f"Validation ran out of memory at val_bs={self.dl.bs}, which fastbatch derived from bs."
        if size == 1 or carries_state(self.learn.model):
            why = "Not even one item fits" if size == 1 else "The model carries state from batch to batch"
            raise torch.OutOfMemoryError(
                f"{cause} {why}, so neither fastbatch nor MicroBatchCallback can run the batch in pieces. "
                f"{'Use smaller inputs' if size == 1 else 'Set a smaller val_bs'}."
            ) from error
        if self.learned.fits is None:
            warnings.warn(
                f"{cause} Its batches now run in smaller pieces, with the same results. Set val_bs, or add "
                "MicroBatchCallback, to avoid this warning.",
                stacklevel=2,
            )
        self.learned.fits = -(-size // 2)
        return self.learned.fits


@contextmanager
def guard_pass(consumer: Any, dl: PlannedLoader) -> Iterator[None]:
    """Attach the guards that apply, if `consumer` is a learner that is running a pass over `dl`."""
    guards: list[Wrapper] = []
    in_learner = isinstance(consumer, Learner) and vars(consumer).get("dl") is dl
    if in_learner:
        if dl.feed.options.num_workers:
            guards.append(_WorkerGuard(dl))
        derived = dl.feed.options.val_mult is not None and not consumer.training
        if derived and not any(isinstance(cb, MicroBatchCallback) for cb in consumer.cbs):
            guards.append(_DoublingGuard(consumer, dl))
    for guard in guards:
        Hooks.of(consumer).attach(guard)
    try:
        yield
    finally:
        for guard in guards:
            Hooks.of(consumer).detach(guard)
    # A pass whose rows `get_preds` will sort gives this warning itself, with the items.
    unsorted = in_learner and "gather_preds" in vars(consumer) and _private.pinned_order(dl.feed.source.dl) is None
    if unsorted and dl.current is not None and (lost := dl.current.lost):
        warnings.warn(
            f"The predictions have no row for {len(lost)} skipped items, so later rows have moved up. They were at "
            f"positions {sorted(lost)} of the loader's order.",
            stacklevel=2,
        )


PlannedLoader.around_pass = guard_pass
