"""A training step whose batch is divided among ranks, and the message that they exchange in it."""

import math
import warnings
import zlib
from collections.abc import Callable
from dataclasses import replace
from enum import IntFlag, auto
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

import torch
from fastai.callback.core import CancelBackwardException
from fastai.callback.training import GradientAccumulation
from torch import Tensor

from fastbatch.data.epoch_iterator import EpochIterator
from fastbatch.distributed.communicator import agreed_cancel, cancel_code
from fastbatch.distributed.consistency import checksum
from fastbatch.distributed.gradients import GradientReducer, parameters_in_graph
from fastbatch.step.extra_backward import not_intercepted
from fastbatch.step.losses.part_loss import zero_loss_like
from fastbatch.step.losses.problems import LossProblem
from fastbatch.step.losses.reduction import Reduction
from fastbatch.step.parts import AddedTerms, Part, combine
from fastbatch.step.weighted_step import Step, loaded_item_count
from fastbatch.utils.parameters import named_parameters
from fastbatch.utils.patches import patched

_CANCEL_BACKWARD = cancel_code(CancelBackwardException())
_PROBLEMS = [None, *LossProblem]  # a problem is sent as its index here


class EmptyStepError(Exception):
    """Every item of the global batch was skipped. One process would not have seen this batch at all."""


class StepFlags(IntFlag):
    """The yes-or-no fields of a `StepMessage`, which travel in one number."""

    HAS_LOSS = auto()  # the rank has computed its loss; it may have been cancelled before that
    IS_SUM = auto()
    CLAMPED = auto()
    MAY_CANCEL_LATE = auto()  # so all ranks must sync again before the optimizer
    MAY_READ_GRADIENTS = auto()  # so even accumulated gradients must be averaged now
    GATHERS = auto()  # the loss calls a collective
    HAS_SAMPLE = auto()  # the rank has a row on which the others can probe the loss
    EXTRA_BACKWARD = auto()  # a callback has called backward in a micro-batch
    NO_OVERLAP = auto()  # so all ranks must finish backward before they average any gradient
    LOSS_ON_GPU = auto()  # so it is left out of the message, and all ranks add up their losses on their devices


class StepMessage(NamedTuple):
    """What each rank tells the others before backward. Fields without a comment are those of its slice's `Part`."""

    rows: float
    weight: float
    loss: float
    added_loss: float
    added_terms: float
    coefficients: float
    flags: float  # `StepFlags`
    frozen: float  # a checksum of which parameters are frozen
    problem: float  # the index in `_PROBLEMS` of the warning that the rank has given about the loss

    def has(self, flag: StepFlags) -> bool:
        """Whether the rank has set `flag`."""
        return bool(int(self.flags) & flag.value)

    def to_part(self) -> Part:
        """Return the rank's slice."""
        is_sum, clamped = self.has(StepFlags.IS_SUM), self.has(StepFlags.CLAMPED)
        added_terms = AddedTerms(int(self.added_terms))
        return Part(self.rows, self.weight, self.loss, is_sum, self.added_loss, added_terms, self.coefficients, clamped)


class SizeMessage(NamedTuple):
    """What each rank tells the others when the size of the whole is needed ahead of the `StepMessage`."""

    rows: float
    weight: float
    parameters: float = 0  # a checksum of the model's weights, sent before a callback's backward


def has_accumulated_gradients(learn: Any) -> bool:
    """Whether gradients have been accumulated, and so not averaged, since the last optimizer step."""
    return any(isinstance(cb, GradientAccumulation) and vars(cb).get("count") for cb in learn.cbs)


class DistributedStep(Step):
    """One rank's part in a training step.

    The ranks sync once, just before backward, to add up their losses and weights and to learn of cancellations.
    Reading a loss from a GPU would wait for the forward pass, so those are added up on the GPUs, alongside backward.
    They sync again just before the optimizer only if the user has code that could cancel in between.
    """

    divided = True

    def __init__(
        self, learn: Any, reduction: Reduction, reducer: GradientReducer, iterator: EpochIterator, forward_syncs: bool
    ) -> None:
        super().__init__(learn, reduction, loaded_item_count(iterator))
        self.comm, self.reducer = reducer.comm, reducer
        self.forward_syncs = forward_syncs  # the forward pass is itself a collective, as with SyncBatchNorm
        self.ranks, self.bs_multiplier = self.comm.world, iterator.layout.shard.global_bs(1)
        self.idle = iterator.step_info is not None and iterator.step_info.idle
        self._second_sync_due = self.handlers.may_cancel_late  # this rank's answer until the sync, then any rank's
        self._may_read_gradients = self.handlers.may_read_gradients  # likewise
        self._no_overlap = False  # likewise
        self._previous_loss = learn.loss
        self._has_synced = False
        self._largest_slice = 0  # known only if the ranks have synced before the forward pass
        self._combined: Part | None = None  # what the micro-batches of this rank's slice add up to
        self._trainable: list[Any] = []
        self._loss_sum: Callable[[], Tensor] | None = None  # gives the loss of the whole, once the ranks have synced

    @property
    def part(self) -> Part:
        return self._combined or super().part

    # The sync of every step

    def backward(self, inner: Callable[[], None]) -> None:
        """Sync, then run the learner's backward, `inner`, on the weighted loss. Micro-batches do not come here."""
        self._no_overlap = self._may_reorder_collectives()
        if cancel := self._sync():
            self._receive_loss()
            raise agreed_cancel(cancel)

        def run(loss: Tensor) -> None:
            with patched(self.learn, loss_grad=loss), not_intercepted():
                inner()

        if self._keeps_gradients_local:
            run(self.weighted_loss())
        else:
            self.reducer.backward(self._trainable, self.weighted_loss(), run, overlap=not self._no_overlap)
        self._receive_loss()

    def weighted_loss(self) -> Tensor:
        if self.forward_syncs and self.loss is not None and not self.part.rows:
            return zero_loss_like(self.learn.loss_grad, self.learn.pred)
        return super().weighted_loss()

    def _may_reorder_collectives(self) -> bool:
        """Whether this rank could start averaging a bucket at another place among the collectives of backward.

        Ranks must start all collectives in one order. The gradient of a parameter that a rank has not used is ready
        at once, ahead of SyncBatchNorm's collectives, while on the other ranks it may come after them.
        """
        if not (self.forward_syncs or self.reduction.gathers):
            return False
        reached = parameters_in_graph(self.learn.loss_grad) if self.part.divisor else None
        trainable = {id(p) for p in named_parameters(self.learn).values() if p.requires_grad}
        return reached is None or not trainable <= reached

    def _message(self, frozen: int) -> StepMessage:
        part, on_gpu = self.part, isinstance(self.part.loss, Tensor) and self.part.loss.is_cuda
        flags = {
            StepFlags.HAS_LOSS: self._combined is not None or (self.loss is not None and not self.in_micro_batches),
            StepFlags.IS_SUM: part.is_sum,
            StepFlags.CLAMPED: part.clamped,
            StepFlags.MAY_CANCEL_LATE: self._second_sync_due,
            StepFlags.MAY_READ_GRADIENTS: self._may_read_gradients,
            StepFlags.GATHERS: self.reduction.gathers,
            StepFlags.HAS_SAMPLE: self._has_sample,
            StepFlags.EXTRA_BACKWARD: self.extra_backwards.in_micro_batches,
            StepFlags.NO_OVERLAP: self._no_overlap,
            StepFlags.LOSS_ON_GPU: on_gpu,
        }
        return StepMessage(
            rows=part.rows,
            weight=part.weight,
            loss=0.0 if on_gpu else float(part.loss),
            added_loss=0.0 if on_gpu else float(part.added_loss),
            added_terms=part.added_terms,
            coefficients=part.coefficients,
            flags=sum(flag for flag, is_set in flags.items() if is_set),
            frozen=frozen,
            problem=_PROBLEMS.index(self.reduction.problem),
        )

    def _sync(self, cancel: int = 0) -> int:
        """Exchange `StepMessage`s, set `whole`, add up the losses or start to, and return the widest cancellation."""
        learn, self._has_synced = self.learn, True
        params = list(named_parameters(learn).values())
        self._trainable = [p for p in params if p.requires_grad]
        frozen = zlib.crc32(bytes(p.requires_grad for p in params))
        synced = self.comm.sync("a training step", self._message(frozen), cancel)
        messages = [StepMessage(*row) for row in synced.values]

        on_any_rank = StepFlags(reduce(or_, (int(m.flags) for m in messages)))
        self._second_sync_due = synced.cancel <= _CANCEL_BACKWARD and StepFlags.MAY_CANCEL_LATE in on_any_rank
        self._may_read_gradients = StepFlags.MAY_READ_GRADIENTS in on_any_rank
        self._no_overlap = StepFlags.NO_OVERLAP in on_any_rank
        self.extra_backwards.in_micro_batches = StepFlags.EXTRA_BACKWARD in on_any_rank
        if problem := _PROBLEMS[int(max(m.problem for m in messages))]:
            self.reduction.warn(problem)
        if all(m.has(StepFlags.HAS_LOSS) for m in messages):
            parts = [m.to_part() for m in messages]
            self.set_whole(combine(parts))
            if StepFlags.LOSS_ON_GPU in on_any_rank:
                self._send_loss(parts)
            else:
                learn.loss = torch.full_like(learn.loss.detach(), self.whole.loss + self.whole.added_loss)
        else:  # cancelled before some rank had a loss: in one process, too, the previous one would remain
            learn.loss = self._previous_loss
        if synced.cancel:
            return synced.cancel

        if len({m.frozen for m in messages}) > 1:
            raise RuntimeError("The ranks have frozen different layers. Call freeze and unfreeze on every rank.")
        if not self.whole.rows:
            self._receive_loss()
            learn.loss = self._previous_loss
            raise EmptyStepError
        if self.reducer.frozen not in (None, frozen) and has_accumulated_gradients(learn):
            self.reducer.average_accumulated([p for p in params if not p.requires_grad])
        self.reducer.frozen = frozen
        if StepFlags.GATHERS in on_any_rank:
            self.reduction.gathers = True
            self._check_sizes_for_gathering([int(m.rows) for m in messages])
        elif StepFlags.HAS_SAMPLE in on_any_rank and problem is None:
            self._probe_across_ranks()
        return 0

    def _send_loss(self, parts: list[Part]) -> None:
        """Start to add up what each rank's slice contributes to the loss of the whole, which `parts` make up."""
        parts = [replace(part, loss=0.0, added_loss=0.0) for part in parts]
        parts[self.comm.rank] = self.part
        own, dtype = combine(parts), torch.promote_types(self.learn.loss.dtype, torch.float32)
        term = torch.zeros((), dtype=dtype, device=self.comm.device) + own.loss + own.added_loss
        self._loss_sum = self.comm.start_sum("the loss of a training step", term.to(self.comm.device, dtype).view(()))

    def _receive_loss(self) -> None:
        """Put the loss of the whole in `learn.loss`, if the ranks are adding it up."""
        if self._loss_sum is not None:
            self.learn.loss = torch.empty_like(self.learn.loss.detach()).copy_(self._loss_sum())
            self._loss_sum = None

    @property
    def _keeps_gradients_local(self) -> bool:
        """Whether averaging can wait for the optimizer step: gradients accumulate, and no callback reads them."""
        return self.accumulating and not self._may_read_gradients

    @property
    def _has_sample(self) -> bool:
        return self.loss is not None and self.loss.has_sample

    def _probe_across_ranks(self) -> None:
        """Probe the loss on this rank's rows together with a row from the next rank that has one."""
        own, rank = self.reduction.sample if self._has_sample else None, self.comm.rank
        samples = self.comm.all_gather_object("the check of the loss", own)
        others = [sample for sample in samples[rank + 1 :] + samples[:rank] if sample is not None]
        if self._has_sample:
            self.reduction.probe_with_samples(self.learn, self.count(), others[:1])

    def _check_sizes_for_gathering(self, sizes: list[int]) -> None:
        found = f"The loss communicates between ranks, and this batch gives them {sizes} items"
        advice = "Use drop_last=True, and a global batch that the number of ranks divides."
        if any(sizes) and not all(sizes):
            raise ValueError(f"{found}, so it would take in the placeholder batch of a rank that has none. {advice}")
        if len(set(sizes)) > 1 and not self.reduction.warned_of_sizes:
            self.reduction.warned_of_sizes = True
            warnings.warn(
                f"{found}. Ranks are weighted alike, as in DistributedDataParallel, and all_gather fails on unequal "
                f"sizes. {advice}",
                stacklevel=2,
            )

    # Syncs that only some steps need

    def _sync_sizes(self, where: str, own: SizeMessage) -> list[SizeMessage]:
        synced = self.comm.sync(where, own)
        if synced.cancel:  # the rank that cancelled has spent the step's sync on this one, and will join no other
            self._has_synced, self._second_sync_due = True, False
            raise agreed_cancel(synced.cancel)
        return [SizeMessage(*row) for row in synced.values]

    def sync_before_forward(self, rows: int) -> None:
        """Sync before the forward pass, for a step that needs the size of the whole, or every rank, by then."""
        own = self._estimate_before_forward(rows)
        messages = self._sync_sizes("the start of a training step", SizeMessage(own.rows, own.weight))
        self.whole = combine([Part(m.rows, m.weight) for m in messages])
        self._largest_slice = int(max(m.rows for m in messages))
        if self.reduction.gathers:
            self._check_sizes_for_gathering([int(m.rows) for m in messages])

    def sync_for_backward(self, part: Part) -> Part:
        own = SizeMessage(part.rows, part.weight, checksum(named_parameters(self.learn).values()))
        messages = self._sync_sizes("a callback's call of backward", own)
        checksums = [m.parameters for m in messages]
        if any(math.isfinite(c) and not math.isclose(c, checksums[0], rel_tol=1e-7) for c in checksums):
            raise RuntimeError(
                "A callback calls backward while the ranks hold different weights, so it has changed them by what "
                "one rank alone has seen or drawn. Take the gradient from `p.grad` after backward, which holds that "
                "of the whole batch, and not from torch.autograd.grad; draw noise from a generator with a fixed seed."
            )
        return combine([Part(m.rows, m.weight) for m in messages])

    def sum_gradients(self) -> None:
        self.reducer.sum_gradients(list(named_parameters(self.learn).values()))

    def sync_before_optimizer(self, cancel: int = 0) -> int:
        """Sync a second time if some rank may have cancelled since the first, and return the widest cancellation."""
        if not self._second_sync_due:
            return cancel
        self._second_sync_due = False
        return self.comm.sync("the optimizer step", cancel=cancel).cancel

    def send_cancel(self, cancel: int) -> int:
        """Send this rank's cancellation to the sync at which the others are waiting, and return the widest."""
        widest = self.sync_before_optimizer(cancel) if self._has_synced else self._sync(cancel)
        self._receive_loss()
        return widest

    # Micro-batches

    def count_micro_batches(self, size: int, rows: int) -> int:
        # If the forward pass is a collective, every rank must run it equally often.
        return super().count_micro_batches(size, max(rows, self._largest_slice) if self.forward_syncs else rows)

    def start_micro_batches(self, rows: int) -> None:
        self.in_micro_batches = True
        if not self._largest_slice:
            self.sync_before_forward(rows)

    def finish_micro_batches(self, combined: Part, cancelled: bool) -> bool:
        self._combined = combined
        cancel = self._sync(_CANCEL_BACKWARD if cancelled else 0)
        self._receive_loss()
        if cancel > _CANCEL_BACKWARD:
            raise agreed_cancel(cancel)
        return bool(cancel)

    def average_gradients(self) -> None:
        if not self._keeps_gradients_local:
            with not_intercepted():
                self.reducer.backward(self._trainable, None, Tensor.backward)
