"""Running a batch in micro-batches, and in smaller ones when memory runs out."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from fastai.callback.core import CancelBackwardException, CancelStepException
from fastai.callback.mixup import MixHandler
from fastai.metrics import LossMetric
from fastai.text.models.core import SentenceEncoder

from fastbatch import compat
from fastbatch.plan import rank_slice
from fastbatch.step.autocast import ReenterableAutocast
from fastbatch.step.extra_backward import not_intercepted
from fastbatch.step.out_of_memory import free_attempt, is_out_of_memory
from fastbatch.step.parts import AddedTerms, Part, combine
from fastbatch.step.retry import RetryPoint
from fastbatch.step.weighted_step import Step, batch_norm_for_one_item
from fastbatch.utils import nested
from fastbatch.utils.log import logger
from fastbatch.utils.patches import patched

#: Given the size that ran out of memory and the error, returns the size to try next, or raises.
NextSize = Callable[[int, BaseException], int]


def is_stateful(model: Any) -> bool:
    """Whether each row of a batch continues that row of the last batch. In fastai's text classifier it does not."""
    return hasattr(model, "reset") and not any(isinstance(module, SentenceEncoder) for module in model.modules())


class _MicroBatchResult(NamedTuple):
    rows: int
    pred: Any
    batch: tuple[Any, Any]  # `xb` and `yb`, as the callbacks have left them
    part: Part
    loss_metrics: dict[str, Any]


def _loss_metrics(learn: Any) -> Any:
    """Return the attributes of the loss function that fastai's `LossMetrics` read, by name."""
    names = [metric.attr for metric in learn.metrics if isinstance(metric, LossMetric)]
    values = {name: getattr(learn.loss_func, name) for name in names if hasattr(learn.loss_func, name)}
    return nested.map_tensors(lambda t: t.detach(), values)


class MicroBatchRunner:
    """Runs one batch in micro-batches, by calling `compute` (the learner's forward, loss and update) on each.

    `after_pred`, `after_loss` and `before_backward` fire for each micro-batch, and other events once. In training,
    the caller must route the learner's update to `backward` during `run`, and call `update` afterwards.
    """

    def __init__(self, learn: Any, step: Step, compute: Callable[[], None]) -> None:
        self.learn, self.step, self.compute = learn, step, compute
        self.batch = learn.xb, learn.yb
        self.rows = step.count() or 1
        self.training = bool(learn.training)
        self._backward_cancelled = False
        self._backpropagated = False  # the learner's own loss, in some micro-batch
        self._batch_replaced = False  # a callback has replaced the inputs or targets of a micro-batch
        self._size = self.rows  # of the micro-batches in the last attempt
        self._autocasts: list[ReenterableAutocast] = []

    def run(self, size: int, next_size: NextSize, gradients_held: bool = False) -> None:
        """Run forward and backward on at most `size` items at a time, keeping `gradients_held` from earlier batches."""
        learn, retry = self.learn, None
        if self.training:
            self.step.start_micro_batches(self.rows)
            retry = RetryPoint(learn, gradients_held)
        try:
            with self._reenterable_autocasts():
                combined = self._run_until_it_fits(size, next_size, retry)
                if retry is not None and len(learn.yb) and not self._correct_gradients(combined, retry):
                    loss = learn.loss  # that of all ranks, which the second attempt would replace by this rank's
                    retry.restore()
                    self._run_until_it_fits(self._size, next_size, retry)
                    learn.loss = loss
        except BaseException:
            if self.step.count() != self.rows:
                learn.xb, learn.yb = self.batch
            if retry is not None:
                retry.drop_gradients()
            raise
        finally:
            if retry is not None:
                retry.add_held_gradients()

    def _correct_gradients(self, combined: Part, retry: RetryPoint) -> bool:
        """Rescale the gradients if the whole's weight was estimated wrongly. Return False if the batch must rerun."""
        step = self.step
        estimated = step.whole.weight
        self._backward_cancelled = step.finish_micro_batches(combined, self._backward_cancelled)
        whole = step.whole
        if self._backward_cancelled and self._backpropagated:  # otherwise any gradients are a callback's own
            if step.extra_backwards.in_micro_batches:
                raise RuntimeError(
                    "A callback has cancelled backward for only some micro-batches of a batch, and its own gradients "
                    "cannot be told from those of the others. Raise CancelStepException in before_step instead."
                )
            retry.drop_gradients()
        elif whole.divisor and not whole.is_sum and not math.isclose(estimated, whole.weight):
            if whole.added_terms & AddedTerms.BY_ROWS:  # they are in the same gradients, and must not be rescaled
                step.reduction.log_once("batches run twice: the weight is known late, and a callback adds a term")
                return False
            retry.scale_gradients((estimated or 1) / whole.divisor)
        return True

    def _run_until_it_fits(self, size: int, next_size: NextSize, retry: RetryPoint | None) -> Part:
        while True:
            self._size, count = size, self.step.count_micro_batches(size, self.rows)
            try:
                return self._attempt(count)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                failed = math.ceil(self.rows / count)
                size = next_size(failed, error)
                logger.debug("Out of memory with %d items: retrying in micro-batches of at most %d", failed, size)
                self.step.loss = None
                free_attempt(self.learn, error)
                if retry is not None:
                    retry.restore()

    def _attempt(self, count: int) -> Part:
        """Run the batch in `count` micro-batches, and return what they add up to."""
        learn, step, results = self.learn, self.step, list[_MicroBatchResult]()
        self._backward_cancelled = self._backpropagated = False
        if count == 1 and not self.training:
            with self._selecting(slice(0, self.rows)):
                self.compute()
            return Part()
        if count > 1 and not nested.can_take_rows(self.batch[1], self.rows):
            raise ValueError(
                f"A batch of {self.rows} cannot be run in micro-batches, since its targets have no row for each item. "
                "Collate them as a list with an entry for each item, or use a smaller bs or val_bs."
            )
        step.divided = count > 1 or step.ranks > 1
        step.extra_backwards.start_attempt(count)
        for index in range(count):
            start, stop = rank_slice(0, self.rows, index, count)
            idle = stop == start  # the other ranks run more micro-batches than this one has items
            rows = slice(0, 1) if idle else slice(start, stop)
            with self._selecting(rows), step.micro_batch(rows.stop - rows.start, idle):
                self.compute()
            if count > 1 and step.reduction.gathers and self.training:
                raise ValueError(
                    "The loss communicates between ranks, so it needs each rank's whole slice at once and cannot be "
                    "run in micro-batches. Remove MicroBatchCallback, and use a smaller bs or more ranks."
                )
            learn.pred = nested.map_tensors(lambda t: t.detach(), learn.pred)
            if not idle:
                part, batch = Part() if step.loss is None else step.loss.part, (learn.xb, learn.yb)
                results.append(_MicroBatchResult(stop - start, learn.pred, batch, part, _loss_metrics(learn)))
        return self._join(results)

    def _join(self, results: list[_MicroBatchResult]) -> Part:
        """Leave in the learner the predictions, batch and loss that it would hold after an undivided batch."""
        learn, sizes = self.learn, [r.rows for r in results]
        learn.pred = nested.join_rows([r.pred for r in results], sizes)
        learn.xb, learn.yb = nested.join_rows([r.batch for r in results], sizes) if self._batch_replaced else self.batch
        if not len(learn.yb):
            return Part()
        for name in results[0].loss_metrics:
            setattr(learn.loss_func, name, sum(r.loss_metrics[name] * (r.rows / self.rows) for r in results))
        parts = [r.part for r in results]
        if learn.loss.ndim and not self.training:  # `get_preds` asks for the loss of each item
            learn.loss = nested.join_rows([part.loss + part.added_loss for part in parts])
            return Part()
        total = combine(parts)
        learn.loss = torch.as_tensor(total.loss + total.added_loss, dtype=learn.loss.dtype, device=learn.loss.device)
        return total

    @contextmanager
    def _selecting(self, rows: slice) -> Iterator[None]:
        """Make these `rows` the learner's batch, and cut what MixUp has drawn for the batch to match."""
        learn, size = self.learn, rows.stop - rows.start
        xb, yb = (
            tensors if size == self.rows else nested.take_rows(tensors, rows, self.rows) for tensors in self.batch
        )
        learn.xb, learn.yb = xb, yb
        with ExitStack() as stack:
            if self.training and size != self.rows:
                for mixer in (cb for cb in learn.cbs if isinstance(cb, MixHandler)):
                    drawn = {name: vars(mixer)[name] for name in ("lam", "yb1") if name in vars(mixer)}
                    stack.enter_context(patched(mixer, **nested.take_rows(drawn, rows, self.rows)))
                if size == 1:
                    stack.enter_context(batch_norm_for_one_item(learn.model))
            for autocast in self._autocasts:
                autocast.__enter__()  # its callback leaves it, in `after_loss`
            yield
        self._batch_replaced |= learn.xb is not xb or learn.yb is not yb

    @contextmanager
    def _reenterable_autocasts(self) -> Iterator[None]:
        with ExitStack() as stack:
            for cb in self.learn.cbs:
                if isinstance(vars(cb).get("autocast"), torch.autocast) and cb.run:
                    self._autocasts.append(ReenterableAutocast(cb.autocast))
                    stack.enter_context(patched(cb, autocast=self._autocasts[-1]))
            yield

    def backward(self) -> None:
        """Do the first half of the learner's update for one micro-batch: `before_backward`, and backward."""
        learn = self.learn
        try:
            learn("before_backward")
        except CancelBackwardException:
            self._backward_cancelled = True
            return
        self.step.extra_backwards.check_parameters()
        self._backpropagated = True
        with patched(learn, loss_grad=self.step.weighted_loss()), not_intercepted():
            compat.loop_method(learn, "backward")()
        learn.loss_grad = learn.loss_grad.detach()

    def update(self) -> None:
        """Do the second half of the learner's update, after the last micro-batch: `after_backward`, and the step."""
        learn = self.learn
        if not self._backward_cancelled or self.step.extra_backwards.in_micro_batches:
            self.step.average_gradients()
        if self._backward_cancelled:
            learn("after_cancel_backward")
        learn("after_backward")
        compat.loop_method(learn, "stage")(compat.loop_method(learn, "step"), "step", CancelStepException)
        learn.opt.zero_grad()
