"""What the weighted and the gathered way have in common, and the messages for what neither can do."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from enum import Enum
from typing import Any

from fastai.callback.training import GradientAccumulation
from torch import Tensor

from fastbatch.data.epoch_iterator import EpochIterator
from fastbatch.distributed.communicator import Communicator
from fastbatch.step.handlers import Handlers
from fastbatch.step.parts import Part
from fastbatch.utils import nested

#: Makes one micro-batch the learner's batch, inside the context that it returns.
MicroBatch = Callable[[], AbstractContextManager[None]]
DECLARE = (
    "If the loss is a mean over items, add LossWeightCallback() to the learner's cbs. If it divides by another count, "
    "declare that, as in LossWeightCallback(lambda learn: (learn.y != -100).sum())."
)
_DIVIDED = "The batch is divided among ranks or into micro-batches"


class Refusal(Enum):
    """Why a divided batch would not have the gradient of the whole. Its value is the text of the error."""

    ACTIVATIONS = (
        f"{_DIVIDED}, and the loss uses a value that the model, a hook or a callback has kept of one part, draws "
        "from a random generator of its own, or counts its calls in validation, where ranks take turns. Return such "
        f"values from the model, with a row for each item, and count steps in a callback. {DECLARE}"
    )
    OTHER_TARGETS = (
        f"{_DIVIDED}, and a callback replaces its targets or its rows in before_batch, where it sees one rank's slice. "
        f"Give that callback an empty after_pred method, so that it sees the global batch. {DECLARE}"
    )
    ALL_REDUCE = (
        "The loss calls all_reduce, and may divide by a stored number of ranks. It is given the global batch, so take "
        "the all_reduce out. Or add LossWeightCallback(), and it is given this rank's slice, weighted by its items."
    )
    UNKNOWN_FORMULA = (
        f"{_DIVIDED}, and the model's loss is not seen to be a plain mean of cross-entropy or squared error over its "
        f"labels, so TransformersCallback cannot tell what it divides by. {DECLARE}"
    )
    ADDED_TERM = (
        f"{_DIVIDED}, and a callback adds a term to a loss that does not divide by the number of items. Say what "
        'that term divides by: LossWeightCallback(fn, added="items") for a mean over items or a penalty on the '
        'weights, and added="count" for the count that fn returns, such as (learn.y != -100).sum().'
    )


class EmptyStepError(Exception):
    """Every item of the global batch was skipped. One process would not have seen this batch at all."""


def loaded_item_count(iterator: EpochIterator | None) -> int | None:
    """Return how many items our loader has put in the current batch, or None if it did not build the batch."""
    if iterator is None or iterator.step_info is None or not iterator.dl_state.source.in_workers:
        return None
    return 2 if iterator.step_info.idle else iterator.step_info.loaded  # an idle rank's placeholder batch has two


class Way:
    """One way to run one batch in parts. `Step` calls these methods, in the order in which they stand."""

    with_inputs = False  # every rank holds the global batch, in every event
    is_repeating = False  # backward is running a micro-batch's forward pass once more

    def __init__(self, learn: Any, handlers: Handlers, comm: Communicator, iterator: EpochIterator | None) -> None:
        self.learn, self.handlers, self.comm, self.iterator = learn, handlers, comm, iterator
        self.micro_batches = 1
        shared = iterator if comm.world > 1 else None
        self.idle = bool(shared and shared.step_info and shared.step_info.idle)  # this rank has no items
        self.runs_placeholder = self.idle  # the rows that the model is running do not count
        self.model_sees_a_part = True  # and not the whole, as every rank does
        self.bs_multiplier = shared.layout.shard.global_bs(1) if shared else 1  # also for `GradientAccumulation`
        self.items = loaded_item_count(iterator)
        self.whole = Part()  # empty until the size of the whole is known
        self.has_loss = False
        self.may_overlap = True  # the averaging of gradients may start during backward
        self.refusal: Refusal | None = None  # all ranks raise it at the step's sync

    @property
    def divided(self) -> bool:
        """Whether the batch has several parts. Otherwise it runs as in stock fastai."""
        return self.comm.world > 1 or self.micro_batches > 1

    def count(self) -> int:
        """Return the number of items in the learner's current batch."""
        return nested.count_items((*self.learn.xb, *self.learn.yb), self.items)

    @property
    def accumulators(self) -> list[Any]:
        """The `GradientAccumulation` callbacks that act on this batch."""
        cbs = self.learn.cbs.items if self.learn.training else ()
        return [cb for cb in cbs if isinstance(cb, GradientAccumulation) and cb.run]

    def loaded(self, batch: Any) -> Any:
        """Return the batch that fastai is to get, given this rank's slice."""
        return batch

    def computing(self) -> AbstractContextManager[None]:
        """Return the context for the forward pass, the loss and the update. It leaves the slice in the learner."""
        raise NotImplementedError

    def estimate(self) -> Part:
        """Return the size of this rank's slice, before it has a loss."""
        rows = 0 if self.idle else self.count()
        return Part(rows, rows)

    def run_micro_batches(self, micro_batches: Sequence[MicroBatch], compute: Callable[[], None]) -> None:
        """Run `compute`, the learner's forward pass, loss and backward, on a slice that is cut into these."""
        raise NotImplementedError

    @contextmanager
    def around(self, event: str) -> Iterator[None]:
        """Surround the callbacks' handlers of `event`."""
        yield

    def part(self) -> Part:
        """Return the size and the loss of this rank's slice."""
        raise NotImplementedError

    def combine(self, parts: list[Part]) -> Part:
        """Return the whole that the ranks' `parts` make up."""
        raise NotImplementedError

    @property
    def accumulating(self) -> bool:
        """Whether this batch is known to end without an optimizer step."""
        raise NotImplementedError

    def loss_to_backpropagate(self) -> Tensor:
        """Return the loss whose gradient, averaged over the ranks, is that of the whole."""
        raise NotImplementedError

    def backpropagating(self) -> AbstractContextManager[None]:
        """Return the context for any backward pass."""
        return nullcontext()

    def close(self) -> None:
        """End the batch, after `after_batch` or an error."""
