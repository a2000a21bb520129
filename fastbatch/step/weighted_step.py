"""Following one batch through fastai's events, and weighting the loss of each of its parts."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

from fastai.callback.core import CancelBatchException
from fastai.callback.training import GradientAccumulation
from torch import Tensor, nn

from fastbatch import compat
from fastbatch.data.epoch_iterator import EpochIterator
from fastbatch.data.sources.stock import inherits
from fastbatch.distributed.gradients import zero_loss_from
from fastbatch.distributed.sync_bn import is_synchronised
from fastbatch.step.extra_backward import ExtraBackwards
from fastbatch.step.losses.library import Denominator
from fastbatch.step.losses.part_loss import PartLoss, scale_later
from fastbatch.step.losses.problems import LossProblem
from fastbatch.step.losses.reduction import Reduction
from fastbatch.step.parts import AddedTerms, Part
from fastbatch.utils import nested
from fastbatch.utils.patches import patched


def loaded_item_count(iterator: EpochIterator | None) -> int | None:
    """Return how many items our loader has put in the current batch, or None if it did not build the batch."""
    if iterator is None or iterator.step_info is None or not iterator.dl_state.source.in_workers:
        return None
    return 2 if iterator.step_info.idle else iterator.step_info.loaded  # an idle rank's placeholder batch has two


class Step:
    """The state of one batch in one process. `DistributedStep` extends it to the global batch of all ranks."""

    ranks = 1  # gradients are later averaged over this many
    bs_multiplier = 1  # the global batch size over `bs`; `GradientAccumulation.n_acc` is multiplied by it too
    idle = False  # the learner's batch is a placeholder, and does not count
    divided = False  # the learner's batch is only a part of the whole

    def __init__(self, learn: Any, reduction: Reduction, items: int | None = None) -> None:
        reduction.start_step(learn)
        self.learn, self.reduction, self.handlers = learn, reduction, reduction.handlers
        self.items = items  # in the learner's batch, if the loader can tell
        self.whole = Part()  # empty until the size of the whole is known
        self.loss: PartLoss | None = None  # of the part that was run last
        self.extra_backwards = ExtraBackwards(self)
        self.event: str | None = None  # the event in which the user's code is running now
        self.in_micro_batches = False
        self.accumulator: GradientAccumulation | None = None
        self._watching = False
        self._denominator = Denominator()

    # The size of a part, and of the whole

    @property
    def part(self) -> Part:
        """The part that was run last."""
        return Part() if self.loss is None else self.loss.part

    def count(self) -> int:
        """Return the number of items in the learner's current batch."""
        return nested.count_items((*self.learn.xb, *self.learn.yb), self.items)

    def infer_part(self, rows: int) -> Part:
        """Weigh the learner's batch of `rows` items by what is known of the loss function."""
        if self.idle:
            return Part()
        if self.handlers.declared is not None:  # `PartLoss.review` asks for the weight, once all callbacks have run
            return Part(rows, weight=rows)
        if self.reduction.gathers:  # it was written for DistributedDataParallel, which weights all ranks alike
            return Part(rows, weight=1)
        weight = self._denominator.of(self.learn.loss_func, self.learn.yb, rows)
        return Part(rows, weight, is_sum=self.reduction.is_sum)

    def count_labels_early(self) -> None:
        """Start what `infer_part` will need from the device, unless the user's code runs first and may change it."""
        if self.handlers.declared is None and "after_pred" not in self.handlers.events:
            self._denominator.start(self.learn.loss_func, self.learn.yb)

    def estimate_part(self, rows: int) -> Part:
        """Weigh the learner's batch before its loss is final: by the declared weight, if that can be had yet."""
        declared = None if self.idle else self.handlers.declared
        weight = None if declared is None else self.reduction.estimate_weight(self.learn, declared)
        return self.infer_part(rows) if weight is None else Part(rows, weight)

    def _estimate_before_forward(self, rows: int) -> Part:
        with patched(self.learn, pred=None):  # the weight must not be taken from the last batch's prediction
            return self.estimate_part(rows)

    def set_whole(self, whole: Part) -> None:
        """Record the whole once every part has its loss, and warn if callbacks have treated the parts differently."""
        self.whole = whole
        if whole.added_terms == AddedTerms.BY_ROWS | AddedTerms.LIKE_LOSS:
            self.reduction.warn(LossProblem.MIXED_TERMS)
        elif math.isnan(whole.coefficients):
            self.reduction.warn(LossProblem.IN_CALLBACK if self.handlers.declared is None else LossProblem.MIXED_TERMS)

    def weighted_loss(self) -> Tensor:
        """Return the loss that this part backpropagates. The factor `ranks` cancels DDP's averaging."""
        if self.loss is None or not self.part.rows:
            return zero_loss_from(nested.tensors(self.learn.pred))  # SyncBatchNorm's backward is a collective
        loss: Tensor = self.learn.loss_grad.as_subclass(Tensor) * (self.ranks * self.loss.share())
        return loss

    # Micro-batches

    def count_micro_batches(self, size: int, rows: int) -> int:
        """Return how many micro-batches of at most `size` items to cut `rows` items into."""
        return math.ceil(rows / size)

    def start_micro_batches(self, rows: int) -> None:
        """Find the size of the whole first, since each micro-batch backpropagates before the next one is run."""
        self.in_micro_batches = True
        self.whole = self._estimate_before_forward(rows)

    @contextmanager
    def micro_batch(self, rows: int, idle: bool) -> Iterator[None]:
        """Follow a micro-batch of `rows` items inside the block, in place of the batch that it was cut from."""
        outer = self.items, self.idle
        self.items, self.idle, self.loss = rows, self.idle or idle, None
        try:
            if self.divided:
                self.count_labels_early()
            with self.watching_events():
                yield
        finally:
            self.items, self.idle = outer

    def finish_micro_batches(self, combined: Part, cancelled: bool) -> bool:
        """Record what the micro-batches add up to, and return whether backward counts as cancelled."""
        self.set_whole(combined)
        return cancelled

    # What only ranks have to do

    def average_gradients(self) -> None:
        """Average the gradients over the ranks, after the last micro-batch."""

    def sum_gradients(self) -> None:
        """Sum the gradients over the ranks, after a callback's own backward."""

    def sync_for_backward(self, part: Part) -> Part:
        """Return the whole of which `part` is this rank's slice, before a callback's own backward."""
        return part

    # Events

    @contextmanager
    def watching_events(self) -> Iterator[None]:
        """Pass the learner's events through `_fire` inside the block."""
        if self._watching:  # a micro-batch of a slice that is already being watched
            yield
            return
        fire = partial(self._fire, compat.loop_method(self.learn, "event"))
        self._watching = True
        try:
            with patched(self.learn, **{compat.LOOP_METHODS["event"]: fire}):
                yield
        finally:
            self._watching = False

    def _fire(self, run_callbacks: Any, event: str) -> None:
        """Fire `event`. Record the loss before any callback sees it, and review it after one may have changed it."""
        if self.event is not None:  # a callback is running some of the loop itself
            run_callbacks(event)
            return
        is_new_loss = event == "after_loss" and len(self.learn.yb) > 0
        has_user_code = event in self.handlers.events
        if is_new_loss:
            self.loss = PartLoss(self)
            self.extra_backwards.check_losses()
            self.reduction.has_trained |= bool(self.divided and self.learn.training)
        try:
            with self.running_users_code(event) if has_user_code else nullcontext():
                run_callbacks(event)
        finally:
            if is_new_loss and self.loss is not None:
                self.loss.record_additions()
        may_have_changed = has_user_code and event in ("after_loss", "before_backward")
        if self.loss is not None and (may_have_changed or (is_new_loss and self.handlers.declared is not None)):
            self.loss.review()

    @contextmanager
    def running_users_code(self, event: str) -> Iterator[None]:
        """Mark a block in which the user's code runs, and weight any backward pass that it starts."""
        outer, self.event = self.event, event
        try:
            with self.extra_backwards.intercepted():
                yield
        finally:
            self.event = outer

    # Gradient accumulation

    @contextmanager
    def accumulating_whole_batches(self) -> Iterator[None]:
        """Make `GradientAccumulation` count the items of the whole. Left alone, it counts a part's, which vary."""
        active = (cb for cb in self.learn.cbs if isinstance(cb, GradientAccumulation) and cb.run)
        # A subclass that has changed how it counts is left alone.
        stock = (cb for cb in active if inherits(cb, GradientAccumulation, "after_loss", "before_step"))
        cb = self.accumulator = next(stock, None) if self.learn.training else None
        if cb is None:
            yield
            return

        def before_step() -> None:
            cb.count = cb.count + int(self.whole.rows) if self.accumulating else 0
            if cb.count:
                raise CancelBatchException

        with patched(cb, after_loss=self.scale_for_accumulation, before_step=before_step):
            yield

    def scale_for_accumulation(self) -> None:
        """Scale the loss as `GradientAccumulation.after_loss` does, but by the size of the whole."""
        if self.accumulator is not None:
            target = self.accumulator.n_acc * self.bs_multiplier
            estimate = self.count() * self.ranks  # torch.autograd.grad may need the factor before the ranks sync
            self.learn.loss_grad = scale_later(self.learn.loss_grad, lambda: (self.whole.rows or estimate) / target)

    @property
    def accumulating(self) -> bool:
        """Whether this batch ends without an optimizer step."""
        cb = self.accumulator
        return cb is not None and bool(cb.count + self.whole.rows < cb.n_acc * self.bs_multiplier)


@contextmanager
def batch_norm_for_one_item(model: nn.Module) -> Iterator[None]:
    """Let BatchNorm use its running statistics where a part of one item gives it a single value per channel."""
    switched: list[nn.Module] = []

    def switch(module: nn.Module, args: tuple[Any, ...]) -> None:
        if module.training and args[0].numel() == args[0].shape[1]:
            switched.append(module.eval())

    with ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d) and not is_synchronised(module):
                stack.enter_context(module.register_forward_pre_hook(switch))
        try:
            yield
        finally:
            for module in switched:
                module.train()
