"""The state behind a `PlannedLoader`, or behind a stock loader that a callback runs."""

import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from fastai.torch_core import to_device

from fastbatch import compat, environment
from fastbatch.data import item_pipeline
from fastbatch.data.bad_items import BadItemLog
from fastbatch.data.build import Builder, is_on_device
from fastbatch.data.cache.dataset_cache import CacheRegistry, DatasetCache
from fastbatch.data.cache.determinism import UncacheableError
from fastbatch.data.epoch_seed import EpochSeed, TorchGenerator
from fastbatch.data.images import points, presize
from fastbatch.data.images.fast import fast_pipeline, presized_pipeline
from fastbatch.data.images.opener import NotCoveredError
from fastbatch.data.options import Options, is_doubled
from fastbatch.data.sources import Source
from fastbatch.data.steps import Layout
from fastbatch.data.worker_count import choose_workers
from fastbatch.data.workers.group import WorkerSettings
from fastbatch.data.workers.pool import WorkerPool
from fastbatch.data.workers.probe import call_in_a_worker
from fastbatch.plan import Shard
from fastbatch.utils.log import logger

T = TypeVar("T")


@dataclass
class SharedLoaderState:
    """The state that all loaders of a `DataLoaders` share, also with the loaders that `get_preds` and `tta` make."""

    cache: CacheRegistry = field(default_factory=CacheRegistry)
    probing: WorkerPool = field(default_factory=WorkerPool)  # loads items outside a pass
    warned: set[str] = field(default_factory=set)  # the warnings given so far

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedLoaderState, ()  # a copy or a pickle starts afresh


@dataclass
class ProbeResults:
    """What trying has shown about a source, kept so that it need not be tried again."""

    workers: dict[Hashable, int] = field(default_factory=dict)  # the count for "auto", keyed by what it depends on
    fits: int | None = None  # how many items of a validation batch fit in memory, if not all of them
    in_halves: bool = False  # the model or the loss cannot take a validation batch of twice the training size
    undoubled: bool = False  # validation batches could not be built at twice the training size
    stream_splits: tuple[int, bool] | None = None  # a stream's `id`, and whether it splits itself among workers


@dataclass
class LoaderState:
    """A source, with the options, seed, shard and workers that decide its passes.

    A callback changes one pass with `dataclasses.replace`. Such a copy shares the seed, workers and cache.
    """

    source: Source
    options: Options
    epoch_seed: EpochSeed
    shard: Shard = field(default_factory=Shard)
    pool: WorkerPool = field(default_factory=WorkerPool)
    bad_item_log: BadItemLog = field(default_factory=BadItemLog)
    shared: SharedLoaderState = field(default_factory=SharedLoaderState)
    probed: ProbeResults = field(default_factory=ProbeResults)
    generator: TorchGenerator | None = None  # of the torch loader that a training loader was made from

    @property
    def layout(self) -> Layout:
        """How the next pass is cut and shared."""
        options = self.options
        return self.source.layout(options if options.bs == self.bs else replace(options, bs=self.bs), self.shard)

    @property
    def bs(self) -> int | None:
        """The batch size that passes use: that of the options, unless doubling it for validation has failed."""
        bs = self.options.bs
        return bs // 2 if bs and self.probed.undoubled and is_doubled(self.options) else bs

    @property
    def half(self) -> int | None:
        """The size of the two batches that each validation batch stands for, if it was doubled by default."""
        doubled = is_doubled(self.options) and not self.source.by_row  # a language model's rows follow its size
        return (self.options.bs or 2) // 2 if doubled else None

    def __len__(self) -> int:
        """Return the steps of a training pass, or the batches of all ranks in a validation pass."""
        layout = self.layout
        return layout.length(self.source.batches(layout))

    def check(self) -> None:
        """Raise a `ValueError` if a pass cannot work with these settings."""
        self.source.check(self.options)
        presize.check(self.source, self.options.presize)
        if self.options.training:
            if self.options.bs is not None:
                self.shard.check_bs(self.options.bs)
            if not len(self):
                raise self.shard.no_batches_error(self.source.size(self.layout), self.options.bs or 1)

    @property
    def pinned(self) -> bool:
        """Whether batches go through page-locked memory."""
        device = self.source.dl.device
        on_cuda = device is None or device.type == "cuda"  # without a device, the learner moves batches to its own
        return torch.cuda.is_available() and (on_cuda if self.options.pin_memory is None else self.options.pin_memory)

    def builder(self) -> Builder:
        """Return the builder for the next pass, with those of the cache, `fast_images` and `presize` that apply."""
        fast = self._image_pipeline()
        dataset_cache = self._dataset_cache(fast)
        pipeline = fast if dataset_cache is None else dataset_cache.pipeline
        return Builder(self.source, self.options, pipeline, dataset_cache, self.owned_seed)

    @property
    def owned_seed(self) -> int | None:
        """For validation, the one seed from which the data's own generators draw in every pass. Not so for `tta`."""
        augments = self.options.training or self.options.shuffle or getattr(self.source.dl.dataset, "split_idx", 1) == 0
        return None if augments else self.epoch_seed.first()

    def warn_once(self, message: str) -> None:
        """Warn, unless a loader of the same `DataLoaders` has given this warning."""
        # `predict` makes a new loader of one item for each call.
        if message not in self.shared.warned and self.source.dl.n not in (0, 1):
            self.shared.warned.add(message)
            warnings.warn(message, stacklevel=2)

    def _image_pipeline(self) -> item_pipeline.ItemPipeline | None:
        source, side = self.source, self.options.presize
        if (wrong_points := points.misplacement(source.dl)) is not None:
            self.warn_once(wrong_points)
        if side is not None:  # a script may have changed or replaced the item transforms since the last pass
            presize.check(source, side)
            presize.install(source.dl, side)
            if (resize := presize.enlarging_resize(source.dl, side)) is not None:
                self.warn_once(f"presize={side} blurs images, since {resize} enlarges them again. Raise presize.")
        try:
            if self.options.fast_images:
                return fast_pipeline(source)
        except NotCoveredError as reason:
            logger.debug("Not using fast_images: %s", reason)
            self.warn_once(f"fast_images has no effect, and items take fastai's own path: {reason}.")
        return None if side is None else presized_pipeline(source)

    def _dataset_cache(self, fast: item_pipeline.ItemPipeline | None) -> DatasetCache | None:
        source = self.source
        if not self.options.cache:
            return None
        try:
            if not source.loads_by_key():
                raise UncacheableError(f"this {type(source.dl).__name__} does not load its items one by one, by index")
            if len(source.dl.dataset) > 1 and not source.in_memory():
                pipeline = fast or item_pipeline.split_pipeline(source.get, source.dl.after_item)
                return self.shared.cache.dataset_cache(source, pipeline, self.options.cache, self.probe)
            logger.debug("Not using the cache: the items are in memory already, or there is only one")
        except UncacheableError as reason:
            logger.debug("Not using the cache: %s", reason)
            self.warn_once(f"cache has no effect: {reason}.")
        self.shared.cache.drop(source)
        return None

    def worker_count(self) -> int:
        """Return `num_workers` as a number, working out "auto" on first use."""
        if self.options.num_workers != "auto":
            return self.options.num_workers
        layout = self.layout
        key = (layout, self.options.prefetch_factor, environment.find_rank_info().local_world)
        if key not in self.probed.workers:
            self.probed.workers[key] = choose_workers(self.source, self.options, layout, self.in_a_worker)
        return self.probed.workers[key]

    @property
    def reads_in_workers_only(self) -> bool:
        """Whether no item may be loaded in this process, even to look at it."""
        return self.source.in_workers and not self.source.safe_to_read_here() and bool(self.worker_count())

    def probe(self, load: Callable[[], T]) -> T:
        """Return `load()`, which loads items outside a pass. It runs in a worker if it may not run here."""
        return self.in_a_worker(load) if self.reads_in_workers_only else load()

    def in_a_worker(self, load: Callable[[], T]) -> T:
        """Return `load()`, called on a new copy of the dataset."""
        return call_in_a_worker(self.shared.probing, self.source, self.options, load)

    def worker_settings(self, builder: Builder, count: int) -> WorkerSettings:
        """Return the settings for `count` workers. Persistent ones are replaced if an option or the cache is."""
        cache_file = builder.dataset_cache and builder.dataset_cache.store.file.name
        data = (self.source, self.options, cache_file, builder.owned_seed) if self.options.persistent_workers else None
        return WorkerSettings(count, self.options.prefetch_factor, self.pinned, persistent=data)

    def workers_for(self, builder: Builder) -> int:
        """Return the number of workers that a pass with `builder` really uses."""
        if not self.source.in_workers or not len(self):
            return 0
        cache = builder.dataset_cache
        if (
            cache
            and cache.needs_no_workers(self.layout.bs)
            and not (cache.store.missing and self.reads_in_workers_only)
        ):
            logger.debug("Using no workers: copying batches out of the cache is faster")
            return 0
        return self.worker_count()

    def close(self) -> None:
        """End the workers that have been kept."""
        self.pool.close()
        self.shared.probing.close()

    def finish(self, batch: Any) -> Any:
        """Move a built batch to the device, and apply the batch transforms."""
        device = self.source.dl.device
        if device is not None and not is_on_device(batch, device):
            batch = to_device(batch, device, non_blocking=self.pinned and device.type == "cuda")
        return self.source.after_batch(batch)

    def note_types(self, batch: Any) -> Any:
        """Tell the stock loader the types in a finished batch, if it does not know them, and return the batch."""
        if not compat.knows_types(self.source.dl):
            compat.note_types(self.source.dl, batch)
        return batch
