"""Running one pass of a loader: from its plan to batches on the device."""

import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from fastbatch import _private, rng
from fastbatch.data.build import Builder, Built
from fastbatch.data.feed import Feed
from fastbatch.data.tasks import Job, Task
from fastbatch.data.workers import starting
from fastbatch.plan import Shard
from fastbatch.summaries import Summary, summarize


class Pass:
    """One pass over a feed. It is planned on creation, so that ranks can compare `digest` before it starts."""

    def __init__(self, feed: Feed, first_turn: int = 0) -> None:
        feed.source.start_pass(feed.clock.peek(), feed.clock.passes)
        self.feed, self.layout = feed, feed.layout
        self.clock_state, self.seed = feed.clock.get_state(), feed.clock.peek()
        self.digest, self._tasks = feed.source.tasks(self.layout, self.seed, first_turn)
        self.read: list[Summary] = []  # of some of what was read from a stream or sampler so far, for ranks to compare
        if feed.shard.world > 1:
            noted = _noting_reads(self._tasks, self.read)
            self._tasks = chain(list(islice(noted, 1)), noted)
        self._name = (self.digest, self.layout, self.seed, first_turn)
        self.task: Task | None = None  # of the batch last yielded
        self.lost: list[int] = []  # the positions of the items skipped so far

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
        near_end = 0 if then is None else len(feed) - 1 - max(2, feed.worker_count()) * feed.options.prefetch_factor
        with closing(self._built(builder)) as results:
            for task, built in results:
                if built.bad:
                    feed.ledger.add(built.bad, feed.options.max_bad_items)
                self.lost += built.lost
                self.task, task.lost, task.idle = task, built.lost, built.batch is None
                if then is not None and task.index >= near_end:
                    then.prime()
                    then = None
                if not task.idle:
                    yield feed.finish(built.batch)
                elif feed.shard.world > 1:
                    yield feed.finish(_stand_in(builder, task)) if self.layout.training else None
        feed.source.dl.after_iter()
        if feed.shard.world == 1:
            self.settle_order()
        if _private.pinned_order(feed.source.dl) is None:
            feed.prime()

    def _built(self, builder: Builder) -> Generator[tuple[Task, Built], None, None]:
        feed = self.feed
        count = feed.workers_for(builder)
        if not count and feed.worker_count():
            feed.pool.close()
        if count and (reason := starting.obstacle(builder)) is not None:
            warnings.warn(f"Loading in the main process in place of {count} workers: {reason}.", stacklevel=2)
            count, feed.options = 0, replace(feed.options, num_workers=0)
        if count:
            return feed.pool.run(builder, count, feed.pinned, feed.state(builder), self._tasks, self._name)
        return _build_here(builder, self._tasks, feed.pinned)

    def settle_order(self) -> None:
        """Take the skipped items out of the list by which `get_preds` sorts its rows, and say which they are."""
        order = _private.pinned_order(self.feed.source.dl)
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
    """The first batch of a pass that does not count, built in this process."""
    options = replace(feed.options, num_workers=0)
    aside = replace(feed, clock=feed.clock.branch("one_batch"), options=options, shard=Shard())
    with rng.aside(aside.clock.seed, cuda=True), closing(Pass(aside).batches()) as batches:
        for batch in batches:
            return batch
    raise ValueError("This DataLoader does not contain any batches")


def _noting_reads(tasks: Iterator[Task], notes: list[Summary]) -> Iterator[Task]:
    """`tasks`, of which the first, second, fourth, eighth and so on are noted."""
    for count, task in enumerate(tasks, 1):
        if task.read is not None and count.bit_count() == 1:
            notes.append(summarize(task.read))
        yield task


def _build_here(builder: Builder, tasks: Iterator[Task], pinned: bool) -> Generator[tuple[Task, Built], None, None]:
    for task in tasks:
        built = builder(task.job)
        yield task, built.pin_memory() if pinned else built


def _stand_in(builder: Builder, task: Task) -> Any:
    """A batch of two, for a rank that has no items in a step but must take part in it."""

    def build(keys: list[Any]) -> Any:
        return builder(Job(keys, task.job.seed, 0, task.job.bs, task.job.shuffle)).batch

    for key in task.spare:
        if build([key]) is not None and (batch := build([key, key])) is not None:
            return batch
    raise RuntimeError("No training item could be loaded: all were skipped.")
