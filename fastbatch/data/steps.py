"""Turning the plan of a pass into the steps of one rank."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastbatch.plan import Plan, Shard, batch_bounds, rank_slice


class BatchRequest(NamedTuple):
    """What a worker needs to build one batch."""

    keys: Sequence[Any]  # dataset indices, or the raw items of a stream
    seed: int  # of the pass
    start: int  # the position of the first key in the plan
    bs: int  # the size of a whole batch; with `shuffle` and `seed` it lays out a language model's text
    shuffle: bool
    whole: bool = True  # False for one rank's slice of a batch
    around: tuple[Sequence[Any], Sequence[Any]] = ((), ())  # the keys of the batch before and after a slice
    cut_from_whole: bool = False  # build the whole batch, so that the slice is padded and numbered as it is


@dataclass(frozen=True)
class Layout:
    """How a pass is cut into batches and shared among ranks."""

    bs: int  # the size of a whole batch of the plan
    shuffle: bool
    drop_last: bool
    training: bool
    shard: Shard
    sliced: bool  # every rank takes a slice of each batch; otherwise each batch goes whole to one rank

    @property
    def min_tail(self) -> int:
        """The fewest items in a last batch. A lone training item joins the batch before it, for BatchNorm's sake."""
        return 2 if self.training else 1

    def cut(self, order: NDArray[Any]) -> Plan:
        """Return the plan that cuts `order` into batches of `bs`."""
        return Plan(order, batch_bounds(len(order), self.bs, self.drop_last, self.min_tail))

    def steps_per_rank(self, batches: int) -> int:
        """Return how many steps each rank takes. With `drop_last`, a training step needs a batch for every rank."""
        if self.sliced:
            return batches
        full, rest = divmod(batches, self.shard.world)
        return full + (rest > 0 and not (self.training and self.drop_last))

    def length(self, batches: int) -> int:
        """Return a loader's `len`: the steps of a training pass, or the batches of all ranks in a validation pass."""
        return self.steps_per_rank(batches) if self.training else batches

    def batch_of(self, step: int) -> int:
        """Return the index, in the plan, of the batch that this rank works on in a step."""
        return step if self.sliced else step * self.shard.world + self.shard.rank

    def part(self, start: int, stop: int) -> tuple[int, int]:
        """Return this rank's slice of the batch at positions `start:stop` of the plan."""
        if not self.sliced:
            return start, stop
        # A short last batch goes to fewer ranks rather than in slices of one, which BatchNorm and MixUp cannot take.
        at_least = 2 if self.training and self.bs >= 2 * self.shard.world else 1
        return rank_slice(start, stop, self.shard.rank, self.shard.world, at_least)


@dataclass
class StepInfo:
    """What one rank does in one step of a pass."""

    index: int  # what `learn.iter` reads: the step in training, the batch of the plan in validation
    request: BatchRequest
    planned: int  # the number of items in the whole batch of the plan
    spare: Iterable[Any] = ()  # keys from which an idle rank can build a stand-in batch
    read: Any = None  # what all ranks have read for this step from a stream or sampler, if the plan cannot tell
    idle: bool = False  # the rank has no items in this step
    lost: list[int] = field(default_factory=list)  # the positions of items that were skipped
    progress: Any = None  # a stream's `Progress` after this step, from which a rerun can go on
    error: Exception | None = None  # raised when the step is due: on all ranks alike, however far they read ahead

    @classmethod
    def empty(cls, error: Exception | None = None) -> "StepInfo":
        """Return a step with no items, which only carries an `error`, or asks a worker for its next result."""
        return cls(0, BatchRequest([], seed=0, start=0, bs=1, shuffle=False), planned=0, error=error)

    @property
    def loaded(self) -> int:
        """The number of items in this rank's batch."""
        return len(self.request.keys) - len(self.lost)


class PlannedSteps(NamedTuple):
    """One rank's steps in a pass."""

    digest: str  # equal on ranks that agree about the pass
    steps: Iterator[StepInfo]
    batches: int  # of all ranks; a stream or sampler may in the end give another number


def planned_steps(plan: Plan, layout: Layout, seed: int, first_step: int) -> PlannedSteps:
    """Return this rank's steps in `plan`."""
    return PlannedSteps(plan.digest(), _steps_in(plan, layout, seed, first_step), len(plan))


def _steps_in(plan: Plan, layout: Layout, seed: int, first_step: int) -> Iterator[StepInfo]:
    for step in range(first_step, layout.steps_per_rank(len(plan))):
        batch = layout.batch_of(step)
        whole = plan.span(batch)
        start, stop = layout.part(*whole)
        keys = plan.order[start:stop].tolist()
        around = plan.order[whole[0] : start].tolist(), plan.order[stop : whole[1]].tolist()
        request = BatchRequest(keys, seed, start, layout.bs, layout.shuffle, (start, stop) == whole, around)
        yield StepInfo(step if layout.training else batch, request, whole[1] - whole[0], _keys_from(plan, whole[0]))


def as_order(keys: Iterable[Any]) -> NDArray[Any]:
    """Return `keys` as an array: of int64 if they are indices, and of objects otherwise."""
    keys = list(keys)
    try:
        return np.fromiter(map(operator.index, keys), np.int64, len(keys))
    except TypeError:
        return np.fromiter(keys, object, len(keys))


def _keys_from(plan: Plan, start: int) -> Iterator[Any]:
    n = len(plan.order)
    return (plan.order.item((start + i) % n) for i in range(n))
