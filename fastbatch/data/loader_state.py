"""A source with all that decides its passes: options, clock, shard, workers and cache."""

import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import torch
from fastai.torch_core import to_device

from fastbatch import compat, resources
from fastbatch.data import changes, item_pipeline
from fastbatch.data.bad_items import BadItemLog
from fastbatch.data.build import Builder
from fastbatch.data.cache.dataset_cache import CacheRegistry, DatasetCache
from fastbatch.data.cache.determinism import UncacheableError
from fastbatch.data.epoch_seed import EpochSeed
from fastbatch.data.images.fast import NotCoveredError, fast_pipeline
from fastbatch.data.options import Options, is_doubled
from fastbatch.data.sources import Source
from fastbatch.data.steps import BatchRequest, Layout
from fastbatch.data.workers import starting
from fastbatch.data.workers.pool import Pool
from fastbatch.data.workers.probe import call_in_a_worker
from fastbatch.data.workers.process import WorkerSettings
from fastbatch.plan import Shard
from fastbatch.utils import checks, nested

#: With fewer items than this, a spawned worker spends longer importing fastai than it can save.
_FEWEST_ITEMS_TO_SPAWN = 1000
T = TypeVar("T")


@dataclass
class SharedLoaderState:
    """What the loaders of one `DataLoaders` share, with those that `get_preds` and `tta` make of them."""

    cache: CacheRegistry = field(default_factory=CacheRegistry)
    said: set[str] = field(default_factory=set)  # warnings

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedLoaderState, ()  # a copy or a pickle starts afresh


@dataclass
class ProbeResults:
    """What has been found out about a source by trying, and is not tried again."""

    workers: dict[Hashable, int] = field(default_factory=dict)  # what "auto" came to, by all that it depends on
    fits: int | None = None  # the items of a validation batch that fit in memory, if not all do
    undoubled: bool = False  # validation batches could be built at the training size only


@dataclass
class LoaderState:
    """A source with all that decides its passes. Copies made by `replace` share all but the options and shard."""

    source: Source
    options: Options
    epoch_seed: EpochSeed
    shard: Shard = field(default_factory=Shard)
    pool: Pool = field(default_factory=Pool)
    bad_item_log: BadItemLog = field(default_factory=BadItemLog)
    shared: SharedLoaderState = field(default_factory=SharedLoaderState)
    probed: ProbeResults = field(default_factory=ProbeResults)

    @property
    def layout(self) -> Layout:
        """How the next pass is cut and shared."""
        options = self.options
        return self.source.layout(options if options.bs == self.bs else replace(options, bs=self.bs), self.shard)

    @property
    def bs(self) -> int | None:
        """The size that passes use."""
        bs = self.options.bs
        return bs // 2 if bs and self.probed.undoubled and is_doubled(self.options) else bs

    def __len__(self) -> int:
        """The steps of a training pass, or the batches of all ranks in a validation pass."""
        layout = self.layout
        return layout.length(self.source.batches(layout))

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
        fast = self._fast_pipeline()
        dataset_cache = self._dataset_cache(fast)
        return Builder(
            self.source, self.options, fast if dataset_cache is None else dataset_cache.pipeline, dataset_cache
        )

    def say_once(self, message: str) -> None:
        """Warn, unless a loader of this family already has."""
        # `predict` makes a new loader of one item for each call.
        if message not in self.shared.said and self.source.dl.n not in (0, 1):
            self.shared.said.add(message)
            warnings.warn(message, stacklevel=2)

    def _fast_pipeline(self) -> item_pipeline.ItemPipeline | None:
        try:
            return fast_pipeline(self.source) if self.options.fast_images else None
        except NotCoveredError as reason:
            self.say_once(f"fast_images has no effect, and items take fastai's own path: {reason}.")
            return None

    def _dataset_cache(self, fast: item_pipeline.ItemPipeline | None) -> DatasetCache | None:
        source = self.source
        if not self.options.cache:
            return None
        try:
            if not source.loads_by_key():
                raise UncacheableError(f"this {type(source.dl).__name__} does not load its items one by one, by index")
            if len(source.dl.dataset) > 1 and not source.in_memory():
                steps = fast or item_pipeline.cut(source.get, source.dl.after_item)
                return self.shared.cache.dataset_cache(source, steps, self.options.cache, self.probe)
        except UncacheableError as reason:
            self.say_once(f"cache has no effect: {reason}.")
        self.shared.cache.drop(source)
        return None

    def worker_count(self) -> int:
        """`num_workers`, with "auto" worked out."""
        if self.options.num_workers != "auto":
            return self.options.num_workers
        key = (self.layout, self.options.prefetch_factor, resources.find_rank_info().local_world)
        if key not in self.probed.workers:
            self.probed.workers[key] = self._choose_workers()
        return self.probed.workers[key]

    def _choose_workers(self) -> int:
        layout, source = self.layout, self.source
        if not self._auto_workers(0):
            return 0
        batch_bytes = 0
        if source.foreseeable() and (step_info := next(source.steps(layout, 0)[1], None)) is not None:
            look = partial(_bytes_on_cpu, Builder(source, self.options), step_info.request)
            item_bytes = look() if source.safe_to_read_here() else call_in_a_worker(source, self.options, look)
            if item_bytes is None:  # a forked worker cannot use a GPU
                return 0
            batch_bytes = len(step_info.request.keys) * item_bytes
        return self._auto_workers(batch_bytes)

    def _auto_workers(self, batch_bytes: int) -> int:
        layout, source = self.layout, self.source
        runs_users_code = not source.safe_to_read_here() and source.dl.n not in (0, 1)
        # A dataset may rely on the hook, or on working on a copy, as one that augments its arrays in place does.
        needed = int(source.has_worker_hook() or (self.options.had_workers and runs_users_code))
        if source.in_memory() and (source.safe_to_read_here() or not source.in_workers):
            return needed
        if starting.method_for(source) != "fork" and source.size(layout) < _FEWEST_ITEMS_TO_SPAWN:
            return needed
        # However short a validation pass is, it may open a file that the training workers would inherit.
        if not layout.training and runs_users_code:
            needed = max(needed, resources.cores_per_rank() > 1)
        turns = layout.rounds(source.batches(layout))
        return max(needed, resources.auto_workers(turns, batch_bytes, self.options.prefetch_factor))

    @property
    def reads_in_workers_only(self) -> bool:
        """Whether no item may be loaded in this process, even to look at it."""
        return self.source.in_workers and not self.source.safe_to_read_here() and bool(self.worker_count())

    def probe(self, look: Callable[[], T]) -> T:
        """The result of `look()`, which loads items outside a pass. It runs in a worker of its own where it must."""
        return call_in_a_worker(self.source, self.options, look) if self.reads_in_workers_only else look()

    def workers_for(self, builder: Builder) -> int:
        """The workers that a pass with `builder` is worth."""
        if not self.source.in_workers or not len(self):
            return 0
        dataset_cache = builder.dataset_cache
        if (
            dataset_cache
            and dataset_cache.serves_alone(self.layout.bs)
            and not (dataset_cache.store.missing and self.reads_in_workers_only)
        ):
            return 0
        return self.worker_count()

    def scan(self) -> changes.Scan:
        """Of what workers hold a copy of. It is quick, unless the user wants workers kept whatever it may miss."""
        return self.source.scan(changes.THOROUGH if self.options.asked_to_persist else changes.QUICK)

    def worker_settings(self, builder: Builder, count: int) -> WorkerSettings:
        """For the next pass. Workers are kept only if a change to the data would be seen, or if the user says so."""
        options = self.options
        settings = WorkerSettings(count, options.prefetch_factor, self.pinned)
        if not options.persistent_workers or (self.pool.changes_itself and not options.asked_to_persist):
            return settings
        scan = self.scan()
        return settings._replace(
            persistent=scan.complete or options.asked_to_persist,
            self_check=scan.complete and scan.reach.users_code and not options.asked_to_persist,
            works_ahead=scan.conclusive and not scan.reach.users_dataset,
            state=(
                scan.signature,
                builder.dataset_cache.store.file.name if builder.dataset_cache else None,
                options.fast_images,
            ),
        )

    def finish(self, batch: Any) -> Any:
        """Move a built batch to the device, and apply the batch transforms."""
        device = self.source.dl.device
        if device is not None and not _lies_on(device, batch):
            batch = to_device(batch, device, non_blocking=self.pinned and device.type == "cuda")
        return self.source.after_batch(batch)

    def note_types(self, batch: Any) -> Any:
        """Tell the stock loader the types in a finished batch, if it does not know them, and return the batch."""
        if not compat.knows_types(self.source.dl):
            compat.note_types(self.source.dl, batch)
        return batch

    def prime(self) -> None:
        """Have the workers begin the next pass before it is asked for, if any change to its items would be seen."""
        if not (self.options.persistent_workers and self.source.in_workers and self.source.foreseeable()):
            return
        if not self.worker_count():
            return
        self.source.set_split()
        if self.options.cache and not self.shared.cache.is_settled(self.source):
            return
        if not (count := self.workers_for(builder := self.builder())):
            return
        settings = self.worker_settings(builder, count)
        if settings.works_ahead and starting.obstacle(builder) is None:
            layout, seed = self.layout, self.epoch_seed.peek()
            digest, steps, _ = self.source.steps(layout, seed)
            self.pool.prime(builder, settings, steps, (digest, layout, seed, 0))


def _bytes_on_cpu(builder: Builder, request: BatchRequest) -> int | None:
    """The size of the first item of `request`, or None if loading it takes a GPU."""
    try:
        built = builder(request._replace(keys=request.keys[:1]))
    except Exception as error:  # the collate function may need more than one item; a pass reports a real fault
        return None if "CUDA" in str(error) else 0
    if any("CUDA" in bad.error for bad in built.bad) or not _lies_on(torch.device("cpu"), built.batch):
        return None
    return sum(t.nbytes for t in nested.tensors(built.batch))


def _lies_on(device: torch.device, x: Any) -> bool:
    if type(x) is torch.Tensor:
        return x.device == device
    if isinstance(x, tuple):  # the usual batch, for which `nested` would take as long as building one of a table
        return all(_lies_on(device, part) for part in x)
    return all(compat.retyped(t, torch.Tensor).device == device for t in nested.tensors(x))
