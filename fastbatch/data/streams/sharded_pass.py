"""One pass over a stream of which each rank has its own share."""

import pickle
import warnings
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Protocol, TypeVar

from fastbatch import compat, environment
from fastbatch.data.loader_state import LoaderState
from fastbatch.data.sources.stream import ShardedSource
from fastbatch.data.steps import BatchRequest, StepInfo
from fastbatch.data.streams import compare
from fastbatch.data.streams.reader import CANNOT_GO_ON, too_short
from fastbatch.data.streams.shard_reader import SAMPLED, ReadSettings, ShardReader
from fastbatch.data.workers import starting, transport
from fastbatch.plan import rank_slice
from fastbatch.utils.log import logger

T = TypeVar("T")
_WHERE = "reading a sharded stream"
_SPLIT_IT = (
    "Split it by rank, with datasets.distributed.split_dataset_by_node or webdataset's nodesplitter=split_by_node, or "
    "leave out sharded=True, and fastbatch will share it out."
)


class Ranks(Protocol):
    """The methods of `Communicator` that a sharded pass needs."""

    def sync(self, where: str, values: Sequence[float] = ...) -> Any:
        """Exchange a few numbers."""

    def all_gather_object(self, where: str, mine: T) -> list[T]:
        """Return one object from each rank."""

    def all_gather_result(self, where: str, produce: Callable[[], T]) -> list[T]:
        """Return what `produce()` gives on each rank. If it raises on one rank, it raises on all."""


class ShardedPass:
    """Takes the steps of the plan for `n` items. Each rank fills its part of a batch from its own stream.

    Once a rank's stream has ended, the others read more and send it their items. So the number of steps, the size of
    each batch and the memory that a rank needs do not depend on the lengths of the shards.
    """

    def __init__(self, dl_state: LoaderState, seed: int, first_step: int) -> None:
        source = dl_state.source
        assert isinstance(source, ShardedSource)
        self.dl_state, self.layout, self.seed, self.first_step = dl_state, dl_state.layout, seed, first_step
        self.n: int = source.dl.n
        self.plan = source.bounds(self.layout)
        self.ranks: Ranks | None = None  # set before the first step; without them, this rank reads alone
        self.most_workers: int | None = None
        self.exchanged = False  # some rank has had to send items to another
        self._resume_from = source.begin_pass(self.layout, first_step)
        self.steps = self._steps()

    def _steps(self) -> Generator[StepInfo, None, None]:
        """Yield this rank's steps. Ranks wait for each other in here, so none may ask for a step ahead of time."""
        layout, last_step = self.layout, self.layout.steps_per_rank(len(self.plan)) - 1
        per_step = 1 if layout.sliced else layout.shard.world
        compared_at = min(last_step, SAMPLED * layout.shard.world // (layout.bs * per_step))
        spare: list[Any] = []
        with ExitStack() as stack:
            reader = self._open(stack)
            for step in range(self.first_step, last_step + 1):
                whole = self.plan.span(layout.batch_of(step))
                start, stop = layout.part(*whole)
                items, found, complete, some_idle = self._fill(reader, stop - start)
                if not complete and not self._lacks_other_ranks:
                    raise too_short(self.plan.span(step * per_step)[0] + found, self.n, layout.training, self._world)
                if step == compared_at and not self.first_step:
                    self._warn_of_shared_items(reader)
                spare = [item for item in items if item is not None][:2] or spare
                if some_idle and layout.training and self.ranks is not None:  # it may never have had an item
                    spare = [item for others in self._exchange(spare) for item in map(pickle.loads, others)]
                if items or complete:
                    request = BatchRequest(items, self.seed, start, layout.bs, False, (start, stop) == whole)
                    yield StepInfo(layout.batch_of(step), request, whole[1] - whole[0], spare, progress=reader.progress)
                if not complete:
                    self._end_with_own_share(start + len(items))
                    return
            if self.first_step <= last_step:
                self._check_the_end(reader)
            elif not reader.workers:  # a stream that counts its own passes must go through this one too
                reader.take(self._tail + 1)

    @property
    def _world(self) -> int:
        return 1 if self.ranks is None else self.layout.shard.world

    @property
    def _lacks_other_ranks(self) -> bool:
        return self.ranks is None and max(self.layout.shard.world, environment.find_rank_info().world) > 1

    @property
    def _tail(self) -> int:
        """The number of items that `drop_last` leaves out."""
        return self.n - self.plan.span(len(self.plan))[0]

    def _open(self, stack: ExitStack) -> ShardReader:
        """Start reading. Raise on all ranks if that fails on one, or if two have the same stream."""
        opened: list[ShardReader] = []
        sampled = SAMPLED if self._world > 1 and not self.first_step else 0
        settings = ReadSettings(self.seed, self.layout.shard.rank, sampled, self.dl_state.owned_seed)

        def start(most: int | None) -> int:
            """Open a reader with at most that many workers, unless one is open. Return how many ways it splits."""
            if opened and most is not None and opened[0].workers > most:
                opened.pop().close()
            if not opened:
                opened.append(self._new_reader(settings, most))
                stack.callback(opened[0].close)
            return max(1, opened[0].workers) if self._resume_from is None else 1

        # A stream may deal its items to the workers of all ranks at once, or to workers first and then to ranks, as
        # `datasets` does. Ranks with different numbers of workers would then repeat some items and miss others.
        counts = self._on_each_rank(partial(start, self.most_workers))
        while min(counts) < max(counts):
            logger.debug("The ranks have %s workers for the stream, so all will use the fewest.", counts)
            counts = self._on_each_rank(partial(start, min(counts)))
        samples = self._on_each_rank(opened[0].first_sample) if sampled else []
        if (alike := compare.first_pair_alike(samples)) is not None:
            raise ValueError(
                f"sharded=True says that each rank's stream is its own share, but the {self._role} stream gives "
                f"ranks {alike[0]} and {alike[1]} the same items. {_SPLIT_IT}"
            )
        return opened[0]

    def _new_reader(self, settings: ReadSettings, most_workers: int | None) -> ShardReader:
        dl_state, resumed = self.dl_state, self._resume_from
        workers = dl_state.worker_count() if resumed is None else resumed.workers
        if workers and (reason := starting.why_cannot_start(dl_state.builder())) is not None:
            dl_state.warn_once(f"Reading the stream in the main process, and not in workers: {reason}.")
            if resumed is not None:
                warnings.warn(CANNOT_GO_ON.format(f"used {workers} workers"), stacklevel=2)
            return ShardReader.start(dl_state, settings, 0)
        if resumed is None:
            return ShardReader.start(dl_state, settings, min(workers, most_workers or workers))
        return ShardReader(dl_state, settings, resumed)

    def _on_each_rank(self, produce: Callable[[], T]) -> list[T]:
        return [produce()] if self.ranks is None else self.ranks.all_gather_result(_WHERE, produce)

    @property
    def _role(self) -> str:
        return "training" if self.layout.training else "validation"

    def _fill(self, reader: ShardReader, wanted: int) -> tuple[list[Any], int, bool, bool]:
        """Return this rank's items for a step, the number on all ranks, whether that is enough, and if any is idle."""
        items = reader.take(wanted)
        if self.ranks is None:
            return items, len(items), len(items) == wanted, False
        counts = self.ranks.sync(_WHERE, [wanted, len(items)]).follow().values
        missing = [int(wants - has) for wants, has in counts]
        lent = self._borrow(reader, missing)
        first = sum(missing[: self.layout.shard.rank])
        items += map(pickle.loads, lent[first : first + wanted - len(items)])
        found = int(sum(has for _, has in counts)) + len(lent)
        return items, found, len(lent) == sum(missing), not all(wants for wants, _ in counts)

    def _borrow(self, reader: ShardReader, missing: list[int]) -> list[Any]:
        """Have the ranks that lack nothing read what the others lack, in equal parts. Return those items, packed."""
        lenders, lent = [rank for rank, count in enumerate(missing) if not count], list[Any]()
        while lenders and (needed := sum(missing) - len(lent)):
            self.exchanged = True
            asked = {rank: len(range(*rank_slice(0, needed, i, len(lenders)))) for i, rank in enumerate(lenders)}
            given = self._exchange(reader.take(asked.get(self.layout.shard.rank, 0)))
            lenders = [rank for rank in lenders if len(given[rank]) == asked[rank]]
            lent += [item for items in given for item in items]
        return lent

    def _exchange(self, items: list[Any]) -> list[list[bytes]]:
        return self._on_each_rank(lambda: list(map(transport.dumps, items)))

    def _warn_of_shared_items(self, reader: ShardReader) -> None:
        """Notice ranks that read the same stream in different orders. Sampling with replacement looks like that too."""
        if self.ranks is None:
            return
        first, second = self.ranks.all_gather_object(_WHERE, reader.sample if self.layout.shard.rank < 2 else [])[:2]
        if compare.shared_items(first, second, compare.varying_fields(first, second)):
            self.dl_state.warn_once(
                f"sharded=True says that each rank's stream is its own share, but the {self._role} stream gives ranks "
                f"0 and 1 many of the same items, so an epoch repeats some and misses others. {_SPLIT_IT}"
            )

    def _end_with_own_share(self, count: int) -> None:
        if (order := compat.pinned_order(self.dl_state.source.dl)) is not None:
            del order[count:]  # `get_preds` sorts its rows by this list
        self.dl_state.warn_once(
            "This pass has only one rank's share of a stream with sharded=True. For all of its items, run it on every "
            "rank, in a learner that has DDPCallback."
        )

    def _check_the_end(self, reader: ShardReader) -> None:
        """Read the dropped tail and one more item, so that a stream of `n` items gets to its end."""
        left = len(reader.take(self._tail + 1))
        if self.ranks is not None:
            left = int(sum(row[0] for row in self.ranks.sync(_WHERE, [left]).follow().values))
        if left < self._tail and not self._lacks_other_ranks:
            raise too_short(self.n - self._tail + left, self.n, self.layout.training, self._world)
        if left > self._tail and not self.layout.training:
            self.dl_state.warn_once(
                f"The sharded stream has more than the {self.n} items that this validation pass has taken. Which of "
                "them it takes, and so the metrics, depend on the ranks and workers. Set val_n to the number of items "
                "on all ranks together."
            )
