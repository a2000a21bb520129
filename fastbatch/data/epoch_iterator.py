"""Running one pass of a loader: from its plan to batches on the device."""

import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any

from fastbatch import compat
from fastbatch.data.bad_items import ItemError
from fastbatch.data.build import Builder, Built
from fastbatch.data.loader_state import Feed
from fastbatch.data.options import is_doubled
from fastbatch.data.sources.drawing import too_many
from fastbatch.data.steps import Job, Task
from fastbatch.data.workers import starting
from fastbatch.plan import Shard
from fastbatch.utils import rng
from fastbatch.utils.rollback import rolled_back
from fastbatch.utils.summaries import Summary, summarize

_SPARE_KEYS = 1000  # that are tried for a stand-in batch


class Pass:
    """One pass over a feed. It is planned on creation, so that ranks can compare `digest` before it starts."""

    _tasks: Iterator[Task]

    def __init__(self, feed: Feed, first_turn: int = 0) -> None:
        feed.source.start_pass(feed.clock.peek(), feed.clock.passes)
        self.feed = feed
        self.clock_state, self.seed = feed.clock.get_state(), feed.clock.peek()
        self._plan(first_turn)
        self.read: list[Summary] = []  # of some of what was read from a stream or sampler so far, for ranks to compare
        if feed.shard.world > 1:
            noted = _noting_reads(self._tasks, self.read)
            self._tasks = chain(list(islice(noted, 1)), noted)
        self.task: Task | None = None  # of the batch last yielded
        self.lost: list[int] = []  # the positions of the items skipped so far

    def _plan(self, first_turn: int) -> None:
        self.layout = self.feed.layout
        self.digest, self._tasks, batches = self.feed.source.tasks(self.layout, self.seed, first_turn)
        self.length = self.layout.length(batches)  # the loader's `len` for this pass
        self._name = (self.digest, self.layout, self.seed, first_turn)
        self._next_turn = first_turn

    def share_cache(self, exchange: Callable[[Any], Sequence[Any]]) -> None:
        """Let the ranks on a node keep one copy of the cache. All call it, with a way to gather a value from each."""
        if self.feed.options.cache:
            self.feed.builder()
        self.feed.family.cache.share(self.feed.source, exchange)

    def batches(self, then: Feed | None = None) -> Generator[Any, None, None]:
        """The batches. Among several ranks there is one for each turn, even if this rank has no items in it.

        The feed `then` is primed when the workers of this pass are about to run out of jobs.
        """
        feed, builder = self.feed, self.feed.builder()
        feed.clock.advance()
        try:
            yield from self._batches(builder, then)
        except Exception as error:
            if isinstance(error, ItemError) or not is_doubled(feed.options) or feed.learned.undoubled:
                raise
            yield from self._at_training_size(builder, error)
        feed.source.dl.after_iter()
        if feed.shard.world == 1:
            self.settle_order()
        if compat.pinned_order(feed.source.dl) is None:
            feed.prime()

    def first_batch(self) -> Any:
        """The first batch that has any items, without starting the loader's workers."""
        feed, builder = self.feed, self.feed.builder()
        for task in self._tasks:
            built = feed.probe(partial(builder, task.job))
            self._note(task, built)
            if not task.idle:
                return feed.note_types(feed.finish(built.batch))
        raise ValueError("This DataLoader does not contain any batches")

    def _batches(self, builder: Builder, then: Feed | None) -> Generator[Any, None, None]:
        feed = self.feed
        near_end = 0 if then is None else self.length - 1 - max(2, feed.worker_count()) * feed.options.prefetch_factor
        with closing(self._built(builder)) as results:
            for task, built in results:
                self._note(task, built)
                if then is not None and task.index >= near_end:
                    then.prime()
                    then = None
                if not task.idle:
                    batch = feed.finish(built.batch)
                    yield batch if self._next_turn else feed.note_types(batch)
                elif feed.shard.world > 1 and self.layout.training:
                    spare = list(islice(task.spare, _SPARE_KEYS))
                    yield feed.finish(feed.probe(partial(_stand_in, builder, task.job, spare)))
                elif feed.shard.world > 1:
                    yield None
                self._next_turn += 1

    def _note(self, task: Task, built: Built) -> None:
        if task.index > self.length and task.index > too_many(self.length):
            raise RuntimeError(
                f"This loader has given {task.index} batches in one pass, though its length is {self.length}, so its "
                "sampler seems endless. End the sampler, or raise CancelTrainException when an epoch should end."
            )
        if built.bad:
            self.feed.ledger.add(built.bad, self.feed.options.max_bad_items)
        if built.warning:
            self.feed.say_once(built.warning)
        self.lost += built.lost
        self.task, task.lost, task.idle = task, built.lost, built.batch is None

    def _at_training_size(self, builder: Builder, error: Exception) -> Generator[Any, None, None]:
        """The rest of a validation pass that has raised `error` at a size which the user never asked for."""
        feed, doubled, turn = self.feed, self.layout.bs, self._next_turn
        if feed.shard.world > 1 or self.layout.sliced:  # batches of the two sizes do not line up
            advice = f"If the batch size is the cause, set val_bs={doubled // 2}: fastbatch has doubled it by default."
            warnings.warn(f"A validation batch of {doubled} could not be built. {advice}", stacklevel=2)
            raise error
        self.lost = [position for position in self.lost if position < turn * doubled]
        feed.learned.undoubled = True
        self._plan(2 * turn)
        try:
            yield from self._batches(builder, None)
        except Exception:  # so the size was not the cause
            feed.learned.undoubled = False
            raise
        feed.say_once(
            f"Validation batches could not be built at twice the training size ({type(error).__name__}), so they now "
            f"have {doubled // 2} items. Set val_bs={doubled // 2} to avoid this warning."
        )

    def _built(self, builder: Builder) -> Generator[tuple[Task, Built], None, None]:
        feed = self.feed
        count = feed.workers_for(builder)
        if not count and feed.worker_count():
            feed.pool.close()
        if count and (reason := starting.obstacle(builder)) is not None:
            warnings.warn(f"Loading in the main process in place of {count} workers: {reason}.", stacklevel=2)
            count, feed.options = 0, replace(feed.options, num_workers=0)
        if count:
            return feed.pool.run(builder, feed.worker_settings(builder, count), self._tasks, self._name)
        return _build_here(builder, self._tasks, feed.pinned)

    def settle_order(self) -> None:
        """Take the skipped items out of the list by which `get_preds` sorts its rows, and say which they are."""
        order = compat.pinned_order(self.feed.source.dl)
        if order is None or not self.lost:
            return
        lost = set(self.lost)
        missing = [self.feed.source.describe(order[position], position) for position in sorted(lost)]
        order[:] = [key for position, key in enumerate(order) if position not in lost]
        warnings.warn(
            f"The predictions have no row for {len(missing)} skipped items, so later rows have moved up: "
            + ", ".join(missing),
            stacklevel=2,
        )


def one_batch(feed: Feed) -> Any:
    """The first batch of a pass that does not count."""
    aside = replace(feed, clock=feed.clock.branch("one_batch"), shard=Shard())
    with rng.aside(aside.clock.seed, cuda=True), rolled_back(*feed.source.ordering()):
        return Pass(aside).first_batch()


def _noting_reads(tasks: Iterator[Task], notes: list[Summary]) -> Iterator[Task]:
    """`tasks`, of which the first, second, fourth, eighth and so on are noted, and the last."""
    last = None
    for count, task in enumerate(tasks, 1):
        if (last := task.read) is not None and count.bit_count() == 1:
            notes.append(summarize(last))
            last = None
        yield task
    if last is not None:
        notes.append(summarize(last))


def _build_here(builder: Builder, tasks: Iterator[Task], pinned: bool) -> Generator[tuple[Task, Built], None, None]:
    for task in tasks:
        built = builder(task.job)
        yield task, built.pin_memory() if pinned else built


def _stand_in(builder: Builder, job: Job, spare: list[Any]) -> Any:
    """A batch of two, for a rank that has no items in a step but must take part in it."""

    def build(keys: list[Any]) -> Any:
        return builder(Job(keys, job.seed, 0, job.bs, job.shuffle, whole=False)).batch

    for key in spare:
        if build([key]) is not None and (batch := build([key, key])) is not None:
            return batch
    raise RuntimeError("No training item could be loaded: all were skipped.")
