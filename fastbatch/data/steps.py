"""Turning a plan into the work of one rank."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastbatch.plan import Plan, Shard, rank_slice


class BatchRequest(NamedTuple):
    """What a worker needs to build one batch."""

    keys: Sequence[Any]  # dataset indices, or the raw items of a stream
    seed: int  # of the pass
    start: int  # the position of the first key in the plan
    bs: int  # of a whole batch of the plan; with `shuffle` and `seed` it lays out a language model's text
    shuffle: bool
    whole: bool = True  # and not one rank's slice of a batch


@dataclass(frozen=True)
class Layout:
    """How a pass is cut into batches and shared among ranks."""

    bs: int  # of a whole batch of the plan
    shuffle: bool
    drop_last: bool
    training: bool
    shard: Shard
    sliced: bool  # every rank takes part of each batch; otherwise batches are dealt whole, one to a rank

    @property
    def min_tail(self) -> int:
        """A lone last training item joins the batch before it, since BatchNorm cannot train on one."""
        return 2 if self.training else 1

    def rounds(self, batches: int) -> int:
        """How many turns each rank takes. A training step needs a full set of dealt batches under `drop_last`."""
        if self.sliced:
            return batches
        full, rest = divmod(batches, self.shard.world)
        return full + (rest > 0 and not (self.training and self.drop_last))

    def length(self, batches: int) -> int:
        """A loader's `len`: the steps of a training pass, or the batches of all ranks in a validation pass."""
        return self.rounds(batches) if self.training else batches

    def batch_of(self, turn: int) -> int:
        """The batch of the plan that this rank works on in a turn."""
        return turn if self.sliced else turn * self.shard.world + self.shard.rank

    def part(self, start: int, stop: int) -> tuple[int, int]:
        """This rank's positions within its batch."""
        if not self.sliced:
            return start, stop
        # A short last batch goes to fewer ranks rather than in slices of one, which BatchNorm and MixUp cannot take.
        at_least = 2 if self.training and self.bs >= 2 * self.shard.world else 1
        return rank_slice(start, stop, self.shard.rank, self.shard.world, at_least)


@dataclass
class StepInfo:
    """One turn of one rank."""

    index: int  # what `learn.iter` reads: the step in training, the batch of the plan in validation
    request: BatchRequest
    planned: int  # the items in the whole batch of the plan
    spare: Iterable[Any] = ()  # keys from which a rank with nothing to do can build a batch to go through the motions
    read: Any = None  # what all ranks have read for this turn from a stream or sampler, if the plan cannot tell
    idle: bool = False  # the rank has no items in this turn
    lost: list[int] = field(default_factory=list)  # the positions of items that were skipped

    @property
    def loaded(self) -> int:
        """The items in this rank's batch."""
        return len(self.request.keys) - len(self.lost)


class PlannedSteps(NamedTuple):
    """One rank's work in a pass."""

    digest: str  # equal on ranks that agree about the pass
    steps: Iterator[StepInfo]
    batches: int  # of all ranks; a stream or sampler may turn out to give another number


def plan_steps(plan: Plan, layout: Layout, seed: int, first_step: int = 0) -> Iterator[StepInfo]:
    """This rank's turns in `plan`."""
    for turn in range(first_step, layout.rounds(len(plan))):
        batch = layout.batch_of(turn)
        whole = plan.span(batch)
        start, stop = layout.part(*whole)
        request = BatchRequest(
            plan.order[start:stop].tolist(), seed, start, layout.bs, layout.shuffle, (start, stop) == whole
        )
        yield StepInfo(turn if layout.training else batch, request, whole[1] - whole[0], _keys_from(plan, whole[0]))


def drawn_steps(batches: Iterator[list[Any]], layout: Layout, seed: int) -> Iterator[StepInfo]:
    """This rank's turns in `batches` of keys, which are drawn only as they are needed."""
    per_step, own = (1, 0) if layout.sliced else (layout.shard.world, layout.shard.rank)
    first, checksum, earlier = 0, 0, list[Any]()
    for turn in count():
        drawn = list(islice(batches, per_step))
        if not layout.rounds(len(drawn)):
            return
        keys = as_order(key for batch in drawn for key in batch).tolist()
        checksum = zlib.crc32(ascii((keys, list(map(len, drawn)))).encode(), checksum)
        whole = sum(map(len, drawn[:own])), sum(map(len, drawn[: own + 1]))
        start, stop = layout.part(*whole)
        request = BatchRequest(keys[start:stop], seed, first + start, layout.bs, layout.shuffle, (start, stop) == whole)
        yield StepInfo(
            turn if layout.training else layout.batch_of(turn), request, whole[1] - whole[0], keys + earlier, checksum
        )
        first, earlier = first + len(keys), keys


def as_order(keys: Iterable[Any]) -> NDArray[Any]:
    """`keys` as an array: of int64 if they are indices, of objects otherwise."""
    keys = list(keys)
    try:
        return np.fromiter((key.__index__() for key in keys), np.int64, len(keys))
    except (AttributeError, TypeError):
        return np.fromiter(keys, object, len(keys))


def _keys_from(plan: Plan, start: int) -> Iterator[Any]:
    n = len(plan.order)
    return (plan.order.item((start + i) % n) for i in range(n))
