"""Running a batch or a slice in micro-batches, and in smaller ones when memory runs out."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from fastai.callback.core import CancelBackwardException, CancelStepException
from fastai.callback.mixup import MixHandler
from fastai.text.models.core import SentenceEncoder

from fastbatch import compat
from fastbatch.distributed.communicator import agreed_cancel
from fastbatch.distributed.sync_bn import batch_norm_for_one_item
from fastbatch.plan import rank_slice
from fastbatch.step.autocast import ReenterableAutocast
from fastbatch.step.gathered import Gathered
from fastbatch.step.out_of_memory import free_attempt, is_out_of_memory
from fastbatch.step.retry import RetryPoint
from fastbatch.step.step import CANCEL_BACKWARD, Step, StepFlags
from fastbatch.step.weighted import Weighted
from fastbatch.utils import nested
from fastbatch.utils.log import logger
from fastbatch.utils.patches import patched

#: Given the size that ran out of memory and the error, returns the size to try next, or raises.
NextSize = Callable[[int, BaseException], int]


def is_stateful(model: Any) -> bool:
    """Whether each row of a batch continues that row of the last batch. In fastai's text classifier it does not."""
    return hasattr(model, "reset") and not any(isinstance(module, SentenceEncoder) for module in model.modules())


class MicroBatching:
    """A callback that divides batches. By this base class, lower layers need not import `MicroBatchCallback`."""

    sizes: dict[str, int | None]  # for "train" and "valid"; None while whole batches have fitted


class MicroBatchRunner:
    """Runs one batch in micro-batches, by having the step's way call `compute`: the learner's forward, loss and update.

    In training, each micro-batch only adds its gradients, and the caller calls `update` after `run`.
    """

    def __init__(self, step: Step, compute: Callable[[], None]) -> None:
        self.learn, self.step, self.way, self.compute = step.learn, step, step.way, compute
        self.batch = self.learn.xb, self.learn.yb
        self.rows = self.way.count() or 1
        self.training = bool(self.learn.training)
        self._backward_cancelled = False
        self._backpropagated = False  # the learner's own loss, in some micro-batch
        self._autocasts: list[ReenterableAutocast] = []

    def run(self, size: int, next_size: NextSize, gradients_held: bool = False) -> None:
        """Run forward and backward on at most `size` items at a time, keeping `gradients_held` from earlier batches."""
        learn, step, retry = self.learn, self.step, None
        if self.training:
            step.in_micro_batches = True
            if not step.largest_slice:  # a micro-batch's share of the whole is needed before the next is run
                step.sync_before_forward()
            retry = RetryPoint(learn, gradients_held)
        try:
            with self._reenterable_autocasts(), patched(step, micro_update=self._backward):
                self._run_until_it_fits(size, next_size, retry)
        except BaseException:
            if (nested.count_rows(learn.xb) or 0) < self.rows:
                learn.xb, learn.yb = self.batch
            if retry is not None:
                retry.drop_gradients()
            raise
        finally:
            if retry is not None:
                retry.add_held_gradients()

    def _run_until_it_fits(self, size: int, next_size: NextSize, retry: RetryPoint | None) -> None:
        step, way = self.step, self.way
        while True:
            count = step.count_micro_batches(size, self.rows)
            try:
                self._attempt(count)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or (isinstance(way, Gathered) and way.is_gathering):
                    raise
                failed = math.ceil(self.rows / count)
                size = next_size(failed, error)
                logger.debug("Out of memory with %d items: retrying in micro-batches of at most %d", failed, size)
                free_attempt(self.learn, error)
                if retry is not None and isinstance(way, Gathered) and way.joined:
                    self._sync(again=True)
            else:
                if self._finish(retry):
                    return
            if retry is not None:
                retry.restore()

    def _attempt(self, count: int) -> None:
        way = self.way
        if count > 1 and not nested.can_take_rows(self.batch[1], self.rows):
            raise ValueError(
                f"A batch of {self.rows} cannot be run in micro-batches, since its targets have no row for each item. "
                "Collate them as a list with an entry for each item, or use a smaller bs or val_bs."
            )
        self._backward_cancelled = self._backpropagated = False
        self.step.callback_backward.start_attempt()
        self.learn.xb, self.learn.yb = self.batch
        way.micro_batches = count
        bounds = (rank_slice(0, self.rows, index, count) for index in range(count))
        way.run_micro_batches([partial(self._selecting, *each) for each in bounds], self.compute)

    def _sync(self, again: bool = False) -> int:
        cancel = self.step.sync(CANCEL_BACKWARD * self._backward_cancelled, again)
        self.step.receive_loss()
        if cancel > CANCEL_BACKWARD:
            raise agreed_cancel(cancel)
        return cancel

    def _finish(self, retry: RetryPoint | None) -> bool:
        """Sync, and rescale the gradients if the whole's weight was misjudged. False if all must start again."""
        step, way = self.step, self.way
        if retry is None or not way.has_loss or not way.divided:
            step.raise_refusal()
            return True
        estimated = way.whole.weight
        self._backward_cancelled = bool(self._sync())
        if StepFlags.AGAIN in step.flags:
            return False
        actual = way.whole.weight or way.whole.clamped
        if self._backward_cancelled and self._backpropagated:  # otherwise any gradients are a callback's own
            if StepFlags.CALLBACK_BACKWARD in step.flags:
                raise RuntimeError(
                    "A callback has cancelled backward for only some micro-batches of a batch, and its own gradients "
                    "cannot be told from those of the others. Raise CancelStepException in before_step instead."
                )
            retry.drop_gradients()
        elif isinstance(way, Weighted) and actual and not way.whole.is_sum and not math.isclose(estimated, actual):
            if way.adds_by_rows:
                raise ValueError(
                    'In micro-batches, LossWeightCallback(fn, added="items") needs the count before the forward pass. '
                    "Have fn count from learn.x and learn.y as they are after before_batch."
                )
            retry.scale_gradients((estimated or 1) / actual)
        return True

    @contextmanager
    def _selecting(self, start: int, stop: int) -> Iterator[None]:
        """Make these rows the learner's batch, and cut what MixUp has drawn for the batch to match."""
        learn, way = self.learn, self.way
        way.runs_placeholder = way.idle or stop == start  # other ranks may run more micro-batches than this has items
        rows = slice(start, stop) if stop > start else slice(0, 1)
        size = rows.stop - rows.start
        is_cut = size < self.rows
        learn.xb, learn.yb = (nested.take_rows(each, rows, self.rows) if is_cut else each for each in self.batch)
        with ExitStack() as stack:
            stack.enter_context(patched(way, items=size))
            if self.training and is_cut:
                for mixer in (cb for cb in learn.cbs if isinstance(cb, MixHandler)):
                    drawn = {name: vars(mixer)[name] for name in ("lam", "yb1") if name in vars(mixer)}
                    stack.enter_context(patched(mixer, **nested.take_rows(drawn, rows, self.rows)))
                if size == 1:
                    stack.enter_context(batch_norm_for_one_item(learn.model))
            for autocast in () if way.is_repeating else self._autocasts:
                autocast.__enter__()  # its callback leaves it, in `after_loss`
            yield

    @contextmanager
    def _reenterable_autocasts(self) -> Iterator[None]:
        with ExitStack() as stack:
            for cb in self.learn.cbs:
                if isinstance(vars(cb).get("autocast"), torch.autocast) and cb.run:
                    self._autocasts.append(ReenterableAutocast(cb.autocast))
                    stack.enter_context(patched(cb, autocast=self._autocasts[-1]))
            yield

    def _backward(self) -> None:
        """Do the first half of the learner's update: `before_backward`, and backward."""
        learn, way = self.learn, self.way
        try:
            learn("before_backward")
        except CancelBackwardException:
            self._backward_cancelled = True
            return
        self.step.callback_backward.check_parameters()
        self._backpropagated = True
        with patched(learn, loss_grad=way.loss_to_backpropagate()), way.backpropagating():
            compat.loop_method(learn, "backward")()
        learn.loss_grad = learn.loss_grad.detach()

    def update(self) -> None:
        """Do the second half of the learner's update, after the last micro-batch: `after_backward`, and the step."""
        learn = self.learn
        if not self._backward_cancelled or StepFlags.CALLBACK_BACKWARD in self.step.flags:
            self.step.average_gradients()
        if self._backward_cancelled:
            learn("after_cancel_backward")
        learn("after_backward")
        compat.loop_method(learn, "stage")(compat.loop_method(learn, "step"), "step", CancelStepException)
        learn.opt.zero_grad()
