"""The gathered way: only the model call is divided, and every rank computes the loss of the global batch."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.distributed as dist
from fastai.callback.mixup import MixHandler
from fastcore.foundation import L
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fastbatch import compat
from fastbatch.distributed import gather
from fastbatch.distributed.communicator import SingleProcessCommunicator
from fastbatch.distributed.gradients import graph_nodes
from fastbatch.distributed.single_rank import RefuseFunctionalCollectives, SingleRank
from fastbatch.errors import RankError
from fastbatch.plan import derive_seed, rank_slice
from fastbatch.step import joining
from fastbatch.step.handlers import GRADIENT_EVENTS
from fastbatch.step.joining import Origin
from fastbatch.step.out_of_memory import is_out_of_memory
from fastbatch.step.parts import Part
from fastbatch.step.way import DECLARE, EmptyStepError, MicroBatch, Refusal, Way
from fastbatch.utils import nested, rng
from fastbatch.utils.parameters import device_of
from fastbatch.utils.patches import patched
from fastbatch.utils.tensors import detach_plain, strip_subclass

_ALONE = SingleProcessCommunicator()
_ERRORS = (RuntimeError, ValueError, IndexError, TypeError, AssertionError, AttributeError, MemoryError)
_NO_AFTER_PRED = f"The learner's step fires no after_pred, so its outputs cannot be joined. {DECLARE}"
_LOSS_COMMUNICATES = (
    "So the loss need not communicate, and is shown a job of one rank: it must not store the world size, the rank or a "
    "group. To give it one rank's slice, as torch does, add LossWeightCallback(), with equal slices and no "
    "micro-batches."
)


class _ForwardDoneError(Exception):
    """Ends the learner's step at `after_pred`, when only the model's output is wanted."""


class Gathered(Way):
    """Runs a batch whose loss is not known, or whose gradient a callback of the user's can change.

    For such a callback the inputs are gathered too, at the start, and so every callback sees the global batch in every
    event. Whatever sees the global batch draws the same random numbers on all ranks.
    """

    def __init__(self, *args: Any, why: str, with_inputs: bool, is_checked: bool) -> None:
        super().__init__(*args)
        self.why, self.with_inputs = why, with_inputs and self.comm.world > 1
        self.callbacks_see_whole = with_inputs or self.comm.world == 1
        self.is_checked = is_checked  # the loss of a validation batch need not be checked for reading activations
        self.moved = 0  # the bytes that have been gathered
        self.joined = False  # the ranks have started to gather the outputs, so none can start again by itself
        self.is_gathering = False  # the outputs are on their way, and a rank that fails now cannot tell the others
        self._sizes: list[int] = []  # of the ranks' slices
        self._loaded: tuple[int, set[int]] | None = None  # the rows of this rank's slice, and where its tensors are
        self._batch: Any = None  # the inputs and targets that the callbacks see after the forward pass
        self._outputs: list[tuple[Any, int]] = []  # of the micro-batches so far, with their sizes
        self._only_forward = self._checks_only = False
        self._forward_nodes = range(0)  # the numbers of the autograd nodes that the model has made
        self._single_rank: SingleRank | None = None  # in which the loss has run
        self._accumulator: Any = None
        # What is open during the last forward pass, during the loss, and while the ranks see the global batch.
        self._forward, self._loss, self._global = ExitStack(), ExitStack(), ExitStack()

    @property
    def advice(self) -> str:
        """What this way does and costs, and how to take the other."""
        what = f"gathers {self.moved / 1e6:.2g} MB a step from the ranks"
        what = what if self.comm.world > 1 else "runs micro-batches forward twice, and joins their outputs,"
        if self.iterator is not None and self.iterator.cuts_from_whole:
            what += ", and loads the global batch on each to collate it as one process does,"
        return f"fastbatch {what} to compute the loss of the whole batch, since {self.why}."

    # Before the forward pass

    def loaded(self, batch: Any) -> Any:
        entries = list(batch) if isinstance(batch, tuple | list | L) else [batch]
        rows = nested.count_items(entries, self.items)
        if not self.with_inputs:
            self._loaded = rows, {t.data_ptr() for t in nested.tensors(entries) if not t.is_sparse}
            return batch
        with self._explaining():
            whole = self._gather("the inputs of a training step", entries, rows)
        self.items = sum(self._sizes)
        self._share_random_numbers("before the model")
        return nested.rebuild(batch, whole) if isinstance(batch, tuple | list | L) else whole[0]

    def _gather(self, where: str, entries: list[Any], rows: int, *pred: Any) -> list[Any]:
        """Return the `entries` of a batch of `rows` items, followed by any `pred`, joined with those of other ranks."""
        assert self.iterator is not None
        origin = Origin.COLLATED if self.iterator.cuts_from_whole else Origin.STACKED
        origins = [origin] * len(entries) + [Origin.MODEL] * len(pred)
        own = [joining.sendable(x, rows, origin) for x, origin in zip([*entries, *pred], origins, strict=True)]
        with self.comm.around_gather():
            everyone = gather.all_gather(self.comm, where, (0 if self.idle else rows, own))
        self._sizes = [size for size, _ in everyone]
        if not any(self._sizes):
            raise EmptyStepError
        sizes, parts = zip(*(each for each in everyone if each[0]), strict=True)
        self.moved += sum(t.nbytes for t in nested.tensors(parts))
        columns = zip(zip(*parts, strict=True), own, origins, strict=True)
        return [joining.join(column, sizes, like, origin) for column, like, origin in columns]

    def _has_other_targets(self, rows: int) -> bool:
        """Whether a callback of the user's has made the targets, or changed the number of rows, from one slice."""
        if self._loaded is None or "before_batch" not in self.handlers.events:
            return False
        is_mixed = any(isinstance(cb, MixHandler) for cb in self.handlers.cbs)  # which blends the targets
        targets = {t.data_ptr() for t in nested.tensors(self.learn.yb) if not (t.is_sparse or is_mixed)}
        return rows != self._loaded[0] or not targets <= self._loaded[1]

    def _share_random_numbers(self, salt: str) -> None:
        assert self.iterator is not None and self.iterator.step_info is not None
        seed = derive_seed(self.iterator.seed, salt, self.iterator.step_info.index)
        self._global.enter_context(rng.fork_rng(seed, cuda=True))

    def _slices(self) -> list[slice]:
        """Return the rows of each rank in the global batch. An idle rank has the first two as a placeholder."""
        bounds = pairwise([0, *accumulate(self._sizes)])
        return [slice(start, stop) if stop > start else slice(2) for start, stop in bounds]

    @contextmanager
    def computing(self) -> Iterator[None]:
        learn, comm = self.learn, self.comm
        self._batch, rows = (learn.xb, learn.yb), self.count()
        self._global.close()
        if self.with_inputs:
            if rows != sum(self._sizes):  # a callback has added or dropped some
                bounds = (rank_slice(0, rows, rank, comm.world, at_least=2) for rank in range(comm.world))
                self._sizes = [stop - start for start, stop in bounds]
            self.idle = self.runs_placeholder = not self._sizes[comm.rank]
            self.may_overlap = not any(t.requires_grad for t in nested.tensors(self._batch))
            learn.xb, learn.yb = (gather.scatter(comm, each, self._slices(), rows) for each in self._batch)
            self.items = len(range(rows)[self._slices()[comm.rank]])
        elif self._has_other_targets(rows):
            self.refusal = Refusal.OTHER_TARGETS
        elif comm.world == 1 and any(t.requires_grad for t in nested.tensors(learn.xb)):
            learn.xb = gather.scatter(comm, learn.xb, [slice(None)], rows)
        self._accumulator = next(iter(self.accumulators), None)
        with ExitStack() as stack:
            for cb in self.accumulators if self.bs_multiplier > 1 else ():
                stack.enter_context(patched(cb, n_acc=cb.n_acc * self.bs_multiplier))
            stack.callback(self._leave_global_batch)
            stack.enter_context(self._explaining())
            self.start_attempt()
            yield

    def start_attempt(self) -> None:
        """Forget any earlier attempt at the batch, and leave what it has left open."""
        for stack in (self._loss, self._forward, self._global):
            stack.close()
        self._outputs, self.joined, self.has_loss, self.model_sees_a_part = [], False, False, True
        self._forward_nodes = range(compat.next_node_number(), 0)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        """Add to an error that this way may have caused, as by a loss that reads the activations of one slice."""
        try:
            yield
        except _ERRORS as error:
            may_be_the_cause = self.joined or self.with_inputs or is_out_of_memory(error)
            is_explained = isinstance(error, RankError) or "LossWeightCallback" in str(error)
            if self.divided and may_be_the_cause and not is_explained:
                way_out = _LOSS_COMMUNICATES if self._loss_communicates else f"To spare that: {DECLARE}"
                error.args = (f"{error}\n\n{self.advice} {way_out}",)
            raise

    # The forward pass

    def run_micro_batches(self, micro_batches: Sequence[MicroBatch], compute: Callable[[], None]) -> None:
        """Run the model on each, keeping the activations of only the last, and go on from there with all outputs."""
        *earlier, last = micro_batches
        self.start_attempt()
        # Only a graph shows whether the loss reads activations. It can change a model's result, so a pass is added.
        self._checks_only = self.divided and not (self.learn.training or self.is_checked)
        for micro_batch in micro_batches if self._checks_only else earlier:
            forward = partial(self._forward_only, micro_batch, compute)
            if self.learn.training:
                recomputing = partial(_as_before, self.learn.model)
                output = checkpoint(forward, use_reentrant=False, preserve_rng_state=False, context_fn=recomputing)
            else:
                output = forward()
            self._outputs.append(output)
        try:
            if self._checks_only:
                self._global.enter_context(torch.enable_grad())
            self._forward.enter_context(last())
            compute()
        finally:
            for stack in (self._loss, self._forward, *([] if self.learn.training else [self._global])):
                stack.close()

    def _forward_only(self, micro_batch: MicroBatch, compute: Callable[[], None]) -> tuple[Any, int]:
        learn = self.learn
        with (
            patched(learn, xb=learn.xb, yb=learn.yb, pred=None),
            patched(self, _only_forward=True, is_repeating=self.joined, runs_placeholder=self.runs_placeholder),
            micro_batch(),
        ):
            try:
                compute()
            except _ForwardDoneError:
                return self._output()
        raise ValueError(_NO_AFTER_PRED)

    def _output(self) -> tuple[Any, int]:
        """Return the output of the micro-batch that the model has just run, and its number of items."""
        rows, pred = self.count(), self.learn.pred
        pred = joining.sendable(pred, rows, Origin.MODEL)
        # A placeholder counts for nothing, but backward must pass through it: SyncBatchNorm's is a collective.
        return (_rows_of_output(pred, slice(0), rows), 0) if self.runs_placeholder else (pred, rows)

    def _join_outputs(self) -> None:
        """Put the output and the targets of the whole batch in the learner."""
        learn, comm = self.learn, self.comm
        pred, rows = learn.pred, self.count()
        outputs = [*self._outputs, self._output()] if self._outputs and not self._checks_only else self._outputs
        self._outputs, self.model_sees_a_part = [], False
        self._forward_nodes = range(self._forward_nodes.start, compat.next_node_number())
        self._forward.close()
        torch.clear_autocast_cache()  # a callback's own forward pass must not share nodes with this one
        if outputs:
            parts, sizes = zip(*outputs, strict=True)
            (parts,) = gather.all_gather(_ALONE, "the micro-batches", parts)  # which marks where `check` stops
            pred, rows = joining.join(parts, sizes, parts[0], Origin.MODEL), sum(sizes)
        (learn.xb, learn.yb), self.joined = self._batch, True
        if comm.world > 1:
            self.is_gathering = True
            *yb, pred = self._gather("the outputs", [] if self.with_inputs else list(learn.yb), rows, pred)
            self.is_gathering = False
            learn.yb = learn.yb if self.with_inputs else tuple(yb)
            self._share_random_numbers("after the model")
        learn.pred = pred

    # The loss

    @contextmanager
    def around(self, event: str) -> Iterator[None]:
        learn, comm = self.learn, self.comm
        if event == "after_pred" and self._only_forward:
            raise _ForwardDoneError
        if event == "after_pred" and not self.joined:
            self._join_outputs()
        elif event == "after_loss":
            self._loss.close()
            self.has_loss = len(learn.yb) > 0
        # A callback that gathered or summed over the ranks would count the global batch once for each of them.
        guarded = comm.world > 1 and event in GRADIENT_EVENTS and event in self.handlers.events
        with ExitStack() as stack:
            if event in self.handlers.events:
                stack.enter_context(_on_this_thread())
            if guarded:
                stack.enter_context(SingleRank(dist.group.WORLD, comm.groups))
                stack.enter_context(RefuseFunctionalCollectives())
            if event == "before_step" and not self.with_inputs:
                stack.callback(self._leave_global_batch)
            yield
        if event == "after_pred":
            self._loss.enter_context(_on_this_thread())
            self._loss.enter_context(self._on_single_rank() if comm.world > 1 else nullcontext())
        elif event == "after_loss" and self.has_loss and self.divided and not learn.training:
            self.check(learn.loss)
            learn.loss = learn.loss_grad = learn.loss.detach()

    @contextmanager
    def _on_single_rank(self) -> Iterator[None]:
        """Show the loss a job of one rank, so that one which gathers by itself finds the global batch once."""
        single = self._single_rank = SingleRank(self.comm.own_group, self.comm.groups)
        with single, RefuseFunctionalCollectives(single.group):
            yield
        self.may_overlap &= not self._loss_communicates
        if "all_reduce" in single.calls and "get_world_size" not in single.calls:
            self.refusal = Refusal.ALL_REDUCE

    @property
    def _loss_communicates(self) -> bool:
        return self._single_rank is not None and bool(self._single_rank.collectives)

    def check(self, loss: Tensor) -> None:
        """Refuse a `loss` that reaches the model's activations other than through its joined outputs."""
        nodes = (node for node in graph_nodes(loss, gather.is_gather) if not gather.is_gather(node))
        if self.divided and any(compat.node_number(node) in self._forward_nodes for node in nodes):
            self.refusal = Refusal.ACTIVATIONS

    def part(self) -> Part:
        if not self.has_loss:
            return Part()
        if self.divided and not self.joined:
            raise ValueError(_NO_AFTER_PRED)
        self.check(self.learn.loss_grad)
        return Part(rows=1, weight=1, loss=float(detach_plain(self.learn.loss).mean()))

    def combine(self, parts: list[Part]) -> Part:
        losses = [part.loss for part in parts if not math.isnan(part.loss)]
        if losses and not math.isclose(min(losses), max(losses), rel_tol=1e-4, abs_tol=1e-7):
            self.refusal = self.refusal or Refusal.ACTIVATIONS
        return parts[0]

    # Backward

    @property
    def accumulating(self) -> bool:
        cb = self._accumulator
        return cb is not None and bool(cb.count + (nested.count_rows(self.learn.yb) or 0) < cb.n_acc)

    def loss_to_backpropagate(self) -> Tensor:
        self.check(self.learn.loss_grad)
        return strip_subclass(self.learn.loss_grad)

    @contextmanager
    def backpropagating(self) -> Iterator[None]:
        # The backward pass of a loss's own gather looks up the default group again.
        single = SingleRank(self.comm.own_group, None) if self._loss_communicates else nullcontext()
        with patched(self, model_sees_a_part=True), single:
            yield

    def _leave_global_batch(self) -> None:
        """Give the callbacks that follow this rank's slice again, unless they see the global batch throughout."""
        learn = self.learn
        self._loss.close()
        if self.with_inputs and not self.joined:
            learn.xb, learn.yb = self._batch
        elif self.joined and self.comm.world > 1 and not self.with_inputs and any(self._sizes):
            self._global.close()
            own, rows = self._slices()[self.comm.rank], sum(self._sizes)
            learn.pred, learn.yb = _rows_of_output(learn.pred, own, rows), nested.take_rows(learn.yb, own, rows)
            self.joined = False

    def close(self) -> None:
        self._global.close()


def _on_this_thread() -> Any:
    """Return a context in which a penalty's nodes are not made by a GPU's thread, which has numbers of its own."""
    return torch.autograd.set_multithreading_enabled(False)


def _rows_of_output(pred: Any, rows: slice, of: int) -> Any:
    return nested.take_rows((pred,), rows, of)[0] if isinstance(pred, list) else nested.take_rows(pred, rows, of)


def _as_before(model: nn.Module) -> tuple[Any, Any]:
    """Return the contexts for a forward pass and for its repeat, which must find what it found and change nothing."""
    device = device_of(model)
    state = rng.get_state(device)
    buffers = [(m, name, b.clone()) for m in model.modules() for name, b in m.named_buffers(recurse=False)]

    class Repeat(ExitStack):  # it is entered once for each backward pass
        def __enter__(self) -> "Repeat":
            self.enter_context(rng.fork_rng(cuda=device))
            rng.set_state(state, device)
            for module, name, before in buffers:
                self.callback(setattr, module, name, getattr(module, name))
                setattr(module, name, before.clone())
            return self

    return nullcontext(), Repeat()
