"""Wrappers that guard a learner's pass over one of our loaders, even if the learner has none of our callbacks."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from fastai.learner import Learner

from fastbatch.data.loader import Consumer, PlannedLoader
from fastbatch.data.workers.failures import explain_failure
from fastbatch.distributed.local import require_ddp
from fastbatch.loop.doubled import DoubledBatches
from fastbatch.loop.doubling_rules import masks_padding
from fastbatch.loop.hooks import Hooks
from fastbatch.loop.last_pass import start_log
from fastbatch.loop.wrapper import Body, OneBatch, Position, Wrapper
from fastbatch.step.micro_batches import MicroBatching, MicroBatchRunner, is_stateful
from fastbatch.step.out_of_memory import free_attempt, is_out_of_memory
from fastbatch.step.way import loaded_item_count
from fastbatch.utils import nested


class _WorkerGuard(Wrapper):
    """Explains the death of a worker. torch reports it from a signal handler, so it can surface anywhere in a step."""

    position = Position.BUILTIN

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
    """Keeps a validation size that we derived from ending a run, by using micro-batches if memory runs out."""

    position = Position.MICRO_BATCH

    def __init__(self, learn: Learner, dl: PlannedLoader) -> None:
        self.learn, self.dl = learn, dl
        self.probed, self.stateful = dl.dl_state.probed, is_stateful(learn.model)

    def wrap_do_one_batch(self, inner: Body) -> None:
        learn, batch = self.learn, (self.learn.xb, self.learn.yb)
        if (size := self.probed.fits) is None:
            try:
                return inner()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                learn.xb, learn.yb = batch
                rows = nested.count_items((*learn.xb, *learn.yb), loaded_item_count(self.dl.current))
                size = self._smaller(rows or 1, error)
                free_attempt(learn, error)
        with Hooks.of(learn).new_step() as step, step.computing():
            return MicroBatchRunner(step, inner).run(size, self._smaller)

    def _smaller(self, size: int, error: BaseException) -> int:
        """Return the size to try after `size` has run out of memory, or explain why there is none."""
        if size > (self.dl.dl_state.half or size):
            raise error  # for `DoubledBatches`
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
def guard_pass(consumer: Consumer, dl: PlannedLoader) -> Iterator[None]:
    """Attach the guards that apply, for a learner's pass over `dl`."""
    learn, iterator, dl_state = consumer.learn, dl.current, dl.dl_state
    assert iterator is not None
    if learn.training:
        require_ddp(learn)
    learn.n_iter = iterator.length  # fastai has asked for `len` before the sampler drew this pass
    iterator.needs_every_row = "gather_preds" in vars(learn)
    start_log(learn, dl)
    guards: list[Wrapper] = [_WorkerGuard(dl)] if dl_state.options.num_workers else []
    if dl_state.options.val_mult is not None and not learn.training:
        micro = next((cb for cb in learn.cbs if isinstance(cb, MicroBatching)), None)
        if micro is None:
            guards.append(_ValidationGuard(learn, dl))
        if dl_state.half:
            builds_alike = dl_state.source.builds_rows_alike(masks_padding(learn.model))
            iterator.in_halves = consumer.has_stock_loop and not builds_alike
            guards.append(DoubledBatches(learn, iterator, micro.sizes["valid"] if micro else None))
    with ExitStack() as stack:
        for guard in guards:
            stack.enter_context(Hooks.of(learn).attached(guard))
        yield
    if iterator.lost and dl_state.bad_item_log.of_test_set:
        warnings.warn(
            f"The loss and metrics leave out {len(iterator.lost)} skipped items of the test set.", stacklevel=2
        )


# The data layer knows nothing of learners, so it is handed this function from above.
PlannedLoader.around_pass = guard_pass
