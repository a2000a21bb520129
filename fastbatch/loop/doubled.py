"""Running a validation batch that was doubled by default, with the results of the two batches that it stands for."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from fastai.learner import Learner, Recorder

from fastbatch.data.epoch_iterator import EpochIterator, Halves
from fastbatch.data.workers.failures import explain_failure
from fastbatch.distributed.metrics import is_mean
from fastbatch.errors import RankError
from fastbatch.loop.doubling_rules import may_run_as_one
from fastbatch.loop.last_pass import split_last_batch
from fastbatch.loop.wrapper import Body, OneBatch, Position, Wrapper
from fastbatch.step.known_losses import is_library_loss, is_mean_over_items
from fastbatch.step.out_of_memory import free_attempt, is_out_of_memory
from fastbatch.step.way import loaded_item_count
from fastbatch.utils import nested
from fastbatch.utils.log import logger
from fastbatch.utils.patches import patched

_SIZE_ERRORS = (RuntimeError, ValueError, IndexError, AssertionError)


class _NotByRowsError(ValueError):
    """The loss and the metrics cannot be given their halves of what the model has returned."""


class DoubledBatches(Wrapper):
    """Gives the model and the callbacks the doubled batch, and the loss and the metrics each of its halves.

    Where that cannot be done, the halves run as two batches.
    """

    position = Position.DOUBLED

    def __init__(self, learn: Learner, iterator: EpochIterator, micro_bs: int | None) -> None:
        self.learn, self.iterator, self.dl_state = learn, iterator, iterator.dl_state
        self.half = self.dl_state.half or 1
        self._sizes: list[int] = []  # of the halves, while they run as one batch
        self._xb: Any = None  # the inputs of that batch
        self._losses: list[Any] | None = None  # of the halves, once it is time for the loss; empty for a whole one
        self._is_first, self._in_after_batch = True, False
        gathering = vars(learn).get("gather_preds")
        self._predicts = gathering is not None
        # `get_preds` names its files by `iter`, so each half needs a number of its own.
        self._saves = gathering is not None and bool(gathering.save_preds or gathering.save_targs)
        self._apart = self._saves or (micro_bs or 2 * self.half) < 2 * self.half or not may_run_as_one(learn)
        self._only_means = not iterator.in_halves and all(map(is_mean, learn.metrics))  # which need no halves

    def wrap_one_batch(self, inner: OneBatch, i: int, b: Any) -> None:
        if self._sizes:  # a callback is running a pass of its own
            with patched(self, _sizes=[], _losses=None, _xb=None):
                inner(i, b)
            return
        i += i * self._saves
        halves, whole = (b, _joined(b)) if type(b) is Halves else (self._cut(b), b)
        if halves is None:
            inner(i, b)
            return
        probed, why = self.dl_state.probed, None
        tries = whole is not None and not (self._apart or probed.in_halves)
        if tries and (why := self._why_not_whole(partial(inner, i, whole), halves.sizes)) is None:
            return
        if not halves.batches:
            raise ValueError(f"A validation batch has to run as two, and has no row for each item. {self._advice}")
        split_last_batch(self.learn, halves.sizes)
        for nth, batch in enumerate(halves.batches):
            inner(i + nth * self._saves, batch)
        probed.in_halves |= why is not None  # only now is the size known to have been the cause
        if why:
            self.dl_state.warn_once(
                f"A validation batch of twice the training size could not be run ({why}), so each now runs as two, "
                f"with the same results. Set val_bs={self.half} to avoid this warning."
            )

    @property
    def _advice(self) -> str:
        return f"fastbatch has doubled the validation size by default: set val_bs={self.half} to undo that."

    def _cut(self, batch: Any) -> Halves | None:
        """Return the halves of a batch that was built whole, or None if it is no larger than one of them."""
        step, rows = self.iterator.step_info, loaded_item_count(self.iterator) or 0
        first = 0 if step is None else self.half - sum(at < step.request.start + self.half for at in step.lost)
        if not 0 < first < rows:
            return None
        parts = slice(first), slice(first, rows)
        can_cut = nested.can_take_rows(batch if isinstance(batch, tuple | list) else [batch], rows)
        return Halves([nested.take_rows(batch, part, rows) for part in parts if can_cut], [first, rows - first])

    def _why_not_whole(self, run: Body, sizes: list[int]) -> str | None:
        """Run the doubled batch. If the model or the loss cannot take it, undo that attempt and return the reason.

        The reason is empty if it is not worth a warning.
        """
        self._sizes, self._losses, self._in_after_batch = sizes, None, False
        undo = _undo_for_callbacks(self.learn)
        try:
            run()
        except (*_SIZE_ERRORS, MemoryError) as error:
            if self._in_after_batch:  # the metrics have seen part of the batch, so it cannot run again
                self.dl_state.warn_once(f"A callback or metric has failed. In case that is the cause, {self._advice}")
            if self._in_after_batch or isinstance(error, RankError) or explain_failure(error, 0):
                raise
            undo()
            free_attempt(self.learn, error)
            if isinstance(error, _NotByRowsError):
                logger.debug("Validation batches run as two from now on: %s.", str(error))
                return ""
            return "it does not fit in memory" if is_out_of_memory(error) else str(error).partition("\n")[0]
        finally:
            self._sizes, self._losses, self._xb = [], None, None
        return None

    def wrap_do_one_batch(self, inner: Body) -> None:
        learn, loss_func = self.learn, self.learn.loss_func
        if not self._sizes or not len(learn.yb):
            inner()
            return
        self._xb = learn.xb
        try:
            inner()
        finally:
            if getattr(learn.loss_func, "func", None) == self._loss:
                learn.loss_func = loss_func
        if len(learn.yb) and self._losses is None:
            raise _NotByRowsError("the learner computes its loss in a way of its own")

    def wrap_event(self, inner: Callable[[str], None], name: str) -> None:
        learn = self.learn
        if self._sizes and name == "after_batch":
            self._in_after_batch = True
            with self._metrics_by_halves():
                inner(name)
        elif self._xb is not None and name == "after_pred":
            if learn.xb is not self._xb:
                raise _NotByRowsError("it has been cut into micro-batches")
            inner(name)
            if self._only_means and is_mean_over_items(learn.loss_func, learn.yb):
                self._losses = []
            elif len(learn.yb):  # fastai's next move is to call it, so no callback sees this
                learn.loss_func = partial(self._loss, learn.loss_func)
        else:
            inner(name)

    def _each_half(self) -> list[dict[str, Any]]:
        """Return the inputs, targets and predictions that the learner would hold for each half."""
        first, rows = self._sizes[0], sum(self._sizes)
        whole = {name: getattr(self.learn, name) for name in ("xb", "yb", "pred")}
        return [nested.take_rows(whole, part, rows) for part in (slice(first), slice(first, rows))]

    def _loss(self, loss_func: Any, pred: Any, *yb: Any) -> Any:
        """Return the loss of both halves, as fastai would average it over two batches."""
        self.learn.loss_func, self._losses = loss_func, []
        halves = self._each_half()
        # A loss that the model has computed may know how to do without the other half.
        of_half = getattr(loss_func, "loss_by_rows", lambda ybs: loss_func)([half["yb"] for half in halves])
        if of_half is None or not nested.is_by_rows((pred, yb), sum(self._sizes)) or self._may_hold_pairs(pred, yb):
            if not self._predicts:
                raise _NotByRowsError("the loss does not follow from a row for each item")
            return loss_func(pred, *yb)  # `get_preds` returns no mean, and a hook must not see the batch twice
        self._losses += [of_half(half["pred"], *half["yb"]) for half in halves]
        (a, b), (first, second) = self._losses, self._sizes
        return torch.cat([a, b]) if a.ndim else (a * first + b * second) / (first + second)

    def _may_hold_pairs(self, pred: Any, yb: Any) -> bool:
        """Whether the output may hold the similarities of all pairs of items. The first batch tells."""
        square = (sum(self._sizes),) * 2
        first, self._is_first = self._is_first, False
        known = is_library_loss(self.learn.loss_func) and not self.iterator.in_halves
        in_pred, in_targets = (any(t.shape == square for t in nested.tensors(x)) for x in (pred, yb))
        return first and in_pred and not (known or in_targets)

    @contextmanager
    def _metrics_by_halves(self) -> Iterator[None]:
        recorder = next((cb for cb in self.learn.cbs if isinstance(cb, Recorder)), None)
        if recorder is None or not self._losses:
            yield
            return
        with patched(recorder, after_batch=partial(self._record_halves, recorder.after_batch)):
            yield

    def _record_halves(self, record: Body) -> None:
        learn = self.learn
        if not len(learn.yb) or not nested.is_by_rows((learn.pred, learn.yb), sum(self._sizes)):
            record()  # a callback has put something else there since the loss
            return
        for half, loss in zip(self._each_half(), self._losses or (), strict=True):
            with patched(learn, **half, loss=loss):
                record()


def _joined(halves: Halves) -> Any:
    """Return the one batch that can be cut into `halves` again, or None if there is none, as after padding."""
    if not all(map(nested.is_by_rows, halves.batches, halves.sizes)):
        return None
    first, second = ([(t.shape[1:], t.dtype) for t in nested.tensors(batch)] for batch in halves.batches)
    return nested.join_rows(halves.batches, halves.sizes) if first == second else None


def _undo_for_callbacks(learn: Learner) -> Body:
    """Return a function that takes back what callbacks set or append from now on, such as the inputs of `get_preds`."""
    attributes = [(vars(cb), dict(vars(cb))) for cb in learn.cbs.items]
    lists = [(value, len(value)) for _, own in attributes for value in own.values() if type(value) is list]

    def undo() -> None:
        for now, before in attributes:
            now.update(before)
        for values, length in lists:
            del values[length:]

    return undo
