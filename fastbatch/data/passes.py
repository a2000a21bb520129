"""Running one pass of a loader: from its plan to batches on the device."""

import warnings
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from fastai.torch_core import to_device

from fastbatch import _private, checks, nested, resources, rng
from fastbatch.data import changes, images, recipe, workers
from fastbatch.data.bad_items import Ledger
from fastbatch.data.build import Builder, Built
from fastbatch.data.cache import Cache, Shelf, UncacheableError
from fastbatch.data.clock import Clock
from fastbatch.data.options import Options
from fastbatch.data.sources import Source
from fastbatch.data.tasks import Job, Layout, Task
from fastbatch.plan import Shard

#: With fewer items than this, a spawned worker spends longer importing fastai than it can save.
_FEWEST_ITEMS_TO_SPAWN = 1000


@dataclass
class _Family:
    """What the loaders of one `DataLoaders` have in common, and no copy or pickle of them should have."""

    cache: Cache = field(default_factory=Cache)
    said: set[str] = field(default_factory=set)


#: By ledger. The loaders of a family share one list of bad items, as do those that `get_preds` and `tta` make of them.
_families: "weakref.WeakKeyDictionary[Ledger, _Family]" = weakref.WeakKeyDictionary()


@dataclass
class Feed:
    """A source with all that decides its passes. Copies made by `replace` share the clock, workers and ledger."""

    source: Source
    options: Options
    clock: Clock
    shard: Shard = field(default_factory=Shard)
    pool: workers.Pool = field(default_factory=workers.Pool)
    ledger: Ledger = field(default_factory=Ledger)
    learned: dict[Any, int] = field(default_factory=dict)  # what "auto" came to, and how many items fit in memory

    @property
    def layout(self) -> Layout:
        """How the next pass is cut and shared."""
        return self.source.layout(self.options, self.shard)

    def __len__(self) -> int:
        """The steps of a training pass, or the batches of all ranks in a validation pass."""
        layout = self.layout
        batches = self.source.batches(layout)
        return layout.rounds(batches) if layout.training else batches

    def check(self) -> None:
        """Refuse settings under which a pass cannot work."""
        self.source.check(self.options)
        if self.options.training:
            if self.options.bs is not None:
                checks.every_rank_fed(self.options.bs, self.shard)
            if not len(self):
                raise checks.no_batches(self.source.size(self.layout), self.options.bs or 1, self.shard)

    @property
    def pinned(self) -> bool:
        """Whether batches go through page-locked memory."""
        device = self.source.dl.device
        on_cuda = device is None or device.type == "cuda"  # without a device, the learner moves batches to its own
        return torch.cuda.is_available() and (on_cuda if self.options.pin_memory is None else self.options.pin_memory)

    def builder(self) -> Builder:
        """What builds the batches of the next pass."""
        fast = self._fast_recipe()
        shelf = self._shelf(fast)
        return Builder(self.source, self.options, fast if shelf is None else shelf.recipe, shelf)

    @property
    def _family(self) -> _Family:
        if self.ledger not in _families:
            kin = (family for ledger, family in list(_families.items()) if ledger.items is self.ledger.items)
            _families[self.ledger] = next(kin, None) or _Family()
        return _families[self.ledger]

    @property
    def cache(self) -> Cache:
        """That of all loaders of the same `DataLoaders`."""
        return self._family.cache

    def _say_once(self, message: str) -> None:
        # `predict` makes a new loader of one item for each call.
        if message not in self._family.said and self.source.dl.n not in (0, 1):
            self._family.said.add(message)
            warnings.warn(message, stacklevel=2)

    def _fast_recipe(self) -> recipe.Recipe | None:
        try:
            return images.fast_recipe(self.source) if self.options.fast_images else None
        except images.NotCoveredError as reason:
            self._say_once(f"fast_images has no effect, and items take fastai's own path: {reason}.")
            return None

    def _shelf(self, fast: recipe.Recipe | None) -> Shelf | None:
        source = self.source
        try:
            if self.options.cache and not source.loads_by_key():
                raise UncacheableError(f"this {type(source.dl).__name__} does not load its items one by one, by index")
            if self.options.cache and len(source.dl.dataset) > 1 and not source.in_memory():
                return self.cache.shelf(
                    source, fast or recipe.cut(source.get, source.dl.after_item), self.options.cache
                )
        except UncacheableError as reason:
            self._say_once(f"cache has no effect: {reason}.")
        self.cache.drop(source)
        return None

    def worker_count(self) -> int:
        """`num_workers`, with "auto" worked out."""
        if self.options.num_workers != "auto":
            return self.options.num_workers
        key = (self.layout, self.options.prefetch_factor, resources.find_place().local_world)
        if key not in self.learned:
            self.learned[key] = self._choose_workers()
        return self.learned[key]

    def _choose_workers(self) -> int:
        layout, source = self.layout, self.source
        if source.in_memory() or (workers.start_method() != "fork" and source.size(layout) < _FEWEST_ITEMS_TO_SPAWN):
            return 0
        turns = layout.rounds(source.batches(layout))
        if not resources.auto_workers(turns, 0, self.options.prefetch_factor):
            return 0
        batch_bytes = 0
        if source.foreseeable() and (task := next(source.tasks(layout, 0)[1], None)) is not None:
            one_item = Builder(source, self.options)(task.job._replace(keys=task.job.keys[:1])).batch
            batch_bytes = len(task.job.keys) * sum(t.nbytes for t in nested.tensors(one_item))
        return resources.auto_workers(turns, batch_bytes, self.options.prefetch_factor)

    def workers_for(self, builder: Builder) -> int:
        """The workers that a pass with `builder` is worth."""
        if not self.source.in_workers or not len(self):
            return 0
        return 0 if builder.shelf and builder.shelf.serves_alone(self.layout.bs) else self.worker_count()

    def state(self, builder: Builder) -> int:
        """Changes when workers started earlier would no longer build what this process would."""
        store = builder.shelf.store.file.name if builder.shelf else None
        return changes.signature((self.source.watched(), store, self.options.fast_images))

    def finish(self, batch: Any) -> Any:
        """Move a built batch to the device, and apply the batch transforms."""
        device = self.source.dl.device
        if device is not None and not _lies_on(device, batch):
            batch = to_device(batch, device, non_blocking=self.pinned and device.type == "cuda")
        return self.source.after_batch(batch)

    def prime(self) -> None:
        """Have the workers begin the next pass, so that its first batches are ready when it is asked for."""
        if not (self.options.persistent_workers and self.source.in_workers and self.source.foreseeable()):
            return
        if not self.worker_count():
            return
        self.source.set_split()
        if (count := self.workers_for(builder := self.builder())) and workers.obstacle(builder) is None:
            layout, seed = self.layout, self.clock.peek()
            digest, tasks = self.source.tasks(layout, seed)
            self.pool.prime(builder, count, self.pinned, self.state(builder), tasks, (digest, layout, seed, 0))

    def one_batch(self) -> Any:
        """The first batch of a pass that does not count, built in this process."""
        options = replace(self.options, num_workers=0)
        aside = replace(self, clock=self.clock.branch("one_batch"), options=options, shard=Shard())
        with rng.aside(aside.clock.seed, cuda=True), closing(Pass(aside).batches()) as batches:
            for batch in batches:
                return batch
        raise ValueError("This DataLoader does not contain any batches")


class Pass:
    """One pass over a feed. It is planned on creation, so that ranks can compare `digest` before it starts."""

    def __init__(self, feed: Feed, first_turn: int = 0) -> None:
        feed.source.dl.before_iter()
        self.feed, self.layout = feed, feed.layout
        self.clock_state, self.seed = feed.clock.get_state(), feed.clock.peek()
        self.digest, self._tasks = feed.source.tasks(self.layout, self.seed, first_turn)
        self._name = (self.digest, self.layout, self.seed, first_turn)
        self.task: Task | None = None  # of the batch last yielded
        self.lost: list[int] = []  # the positions of the items skipped so far

    def share_cache(self, exchange: Callable[[Any], Sequence[Any]]) -> None:
        """Let the ranks on a node keep one copy of the cache. All call it, with a way to gather a value from each."""
        if self.feed.options.cache:
            self.feed.builder()
        self.feed.cache.share(self.feed.source, exchange)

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
                    role = "training" if self.layout.training else "validation"
                    feed.ledger.add(built.bad, feed.options.max_bad_items, role)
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
        if count and (reason := workers.obstacle(builder)) is not None:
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


def _lies_on(device: torch.device, x: Any) -> bool:
    if type(x) is torch.Tensor:
        return x.device == device
    if isinstance(x, tuple):  # the usual batch, for which `nested` would take as long as building one of a table
        return all(_lies_on(device, part) for part in x)
    return all(_private.retyped(t, torch.Tensor).device == device for t in nested.tensors(x))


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
