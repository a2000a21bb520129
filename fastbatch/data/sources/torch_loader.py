"""The adapter for plain torch loaders of indexed datasets."""

from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils import data

from fastbatch.data.options import Options
from fastbatch.data.sources import drawing, stock
from fastbatch.data.sources.base import Source
from fastbatch.data.sources.batched import plan_of, with_keys
from fastbatch.data.sources.indexed import IndexedSource
from fastbatch.data.sources.set_epoch import note_calls, set_epoch
from fastbatch.data.steps import Layout, as_order
from fastbatch.plan import Plan, Shard
from fastbatch.sampler import DistributedBatchSampler
from fastbatch.utils import rng
from fastbatch.utils.patches import patched
from fastbatch.utils.rollback import rolled_back

RANDOM_SAMPLERS = (data.RandomSampler, data.WeightedRandomSampler, data.SubsetRandomSampler)


class TorchSource(IndexedSource, speed_ups_hold=True):
    """Follows the torch loader's own sampler, batch sampler and collate function."""

    torch_collation = True
    _persistent = False  # the torch loader has `persistent_workers=True`

    def __init__(self, dl: Any) -> None:
        super().__init__(dl)
        self.sampler: Any = None  # None: each index once
        self.batch_sampler: Any = None  # None: batches of `bs`
        self.worker_init_fn: Any = None

    @classmethod
    def accepts(cls, dl: Any) -> bool:
        indexed = isinstance(dl, data.DataLoader) and not isinstance(dl.dataset, data.IterableDataset)
        return indexed and stock.iterates_as_usual(dl)

    @classmethod
    def wrap(cls, dl: Any) -> Source:
        self = cls(stock.from_torch(dl))
        self.worker_init_fn, self._persistent = dl.worker_init_fn, dl.persistent_workers
        self.start_method = dl.multiprocessing_context and dl.multiprocessing_context.get_start_method()
        batches = dl.batch_sampler
        sampler: Any = getattr(batches, "sampler", None)
        if isinstance(batches, DistributedBatchSampler):  # we shard, and that must not happen twice
            self.dl.bs, self.dl.shuffle = batches.shard.local_bs(batches.bs), batches.shuffle
        elif type(batches) is not data.BatchSampler:
            self.batch_sampler, self.own_bs, self.dl.bs, self.dl.drop_last = batches, None, 1, False
        elif type(sampler) is data.DistributedSampler:  # likewise
            self.dl.shuffle = sampler.shuffle
        else:
            self.dl.shuffle = isinstance(sampler, RANDOM_SAMPLERS)
            once_each = type(sampler) is data.SequentialSampler or (
                type(sampler) is data.RandomSampler and not sampler.replacement
            )
            if not (once_each and len(sampler) == self.dl.n):
                self.sampler = sampler
        note_calls(batches)
        return self

    def rewrapped(self, dl: Any) -> Source:
        source = super().rewrapped(dl)
        vars(source)["_told"] = self._told
        return source

    def options(self) -> Options:
        options = replace(super().options(), persistent_workers=self._persistent)
        return options if self.batch_sampler is None else replace(options, bs=None)

    def check(self, options: Options) -> None:
        if self.batch_sampler is not None and (options.bs is not None or options.drop_last):
            raise ValueError(
                f"This loader's batches come from its own {type(self.batch_sampler).__name__}, so bs={options.bs} and "
                f"drop_last={options.drop_last} cannot apply. Leave them out and set the size on the batch sampler."
            )
        if options.shuffle and not self.dl.shuffle and not self.plain_order():
            raise ValueError("shuffle=True would replace this loader's own sampler. Shuffle in the sampler instead.")

    def configure(self, options: Options) -> None:
        super().configure(replace(options, bs=options.bs or 1))

    def _grows(self) -> bool:
        return True

    def layout(self, options: Options, shard: Shard) -> Layout:
        layout = super().layout(options, shard)
        # The sampler's batches are per process unless they are to be split, so a step is one of them on each rank.
        return layout if self.batch_sampler is None else replace(layout, sliced=layout.training and shard.split)

    def plain_order(self) -> bool:
        return self.sampler is None and self.batch_sampler is None

    def can_plan_ahead(self) -> bool:
        return self.plain_order() or type(self.sampler) in RANDOM_SAMPLERS

    def _sampler(self, layout: Layout) -> Any:
        """Return the sampler of a pass. Without shuffling, torch's random samplers give way to their items in order."""
        if layout.shuffle or not isinstance(self.sampler, RANDOM_SAMPLERS):
            return self.sampler
        return sorted(self.sampler.indices) if isinstance(self.sampler, data.SubsetRandomSampler) else range(self.dl.n)

    def size(self, layout: Layout) -> int:
        sampler = self._sampler(layout)
        return len(sampler) if isinstance(sampler, Sized) else self._count(layout)[0]

    def batches(self, layout: Layout) -> int:
        if self.batch_sampler is None:
            return super().batches(layout)
        return len(self.batch_sampler) if isinstance(self.batch_sampler, Sized) else self._count(layout)[1]

    def _count(self, layout: Layout) -> tuple[int, int]:
        """Return the numbers of items and of batches in a pass, for a sampler that has no length."""
        if self.plain_order():
            return int(self.dl.n), 0
        with rolled_back(*self.order_state(), self.dl.dataset):
            plan = self.plan(layout, 0)
        return len(plan.order), len(plan)

    def order_state(self) -> list[Any]:
        return [] if self.can_plan_ahead() else [self.sampler, self.batch_sampler, self._told]

    def _draw(self, sampler: Any, seed: int, copied: Callable[[Any], Any] | None = None) -> list[Any]:
        """Return all that a sampler gives in the pass that has `seed`."""
        with rng.fork_rng(seed), _seeded(sampler, seed)():
            set_epoch(sampler, self.epoch, self._told)
            return drawing.one_pass(sampler, self.dl.n, copied)

    @cached_property
    def _told(self) -> dict[str, Any]:
        """The record of the last `set_epoch`. Checkpoints store it under this name."""
        return {}

    def order(self, layout: Layout, seed: int) -> NDArray[Any]:
        if self.batch_sampler is not None:
            with rolled_back(self.batch_sampler):  # the pass draws again, to find where the batches end
                return self.plan(layout, seed).order
        if self.sampler is None:
            return super().order(layout, seed)
        return as_order(self._draw(self._sampler(layout), seed))

    def plan(self, layout: Layout, seed: int) -> Plan:
        if self.batch_sampler is None:
            return super().plan(layout, seed)
        return plan_of(self._draw(self.batch_sampler, seed, list))

    def pinned_plan(self, keys: list[Any], layout: Layout, seed: int) -> Plan:
        if self.batch_sampler is None:
            return super().pinned_plan(keys, layout, seed)
        return with_keys(self.plan(layout, seed), keys)

    def draw_batches(self, layout: Layout, seed: int) -> Iterator[list[Any]] | None:
        """Draw from a user's sampler batch by batch, as torch does: it may never end, or may follow the training."""
        sampler = self._sampler(layout) if self.batch_sampler is None else self.batch_sampler
        if not hasattr(sampler, "__len__") or type(sampler) in (*RANDOM_SAMPLERS, range, list, tuple, np.ndarray):
            return None
        with rng.fork_rng(seed):
            set_epoch(sampler, self.epoch, self._told)
        if self.batch_sampler is None:
            batches = drawing.chunks(lambda: sampler, layout, len(sampler))
        else:
            batches = drawing.lists(sampler)
        return drawing.stepwise(batches, seed, _seeded(sampler, seed))

    def item(self, key: Any) -> Any:
        return self.transform(self.get(key))

    def get(self, key: Any) -> Any:
        return self.dl.dataset[key]

    def item_makers(self) -> Any:
        return super().item_makers(), self.worker_init_fn

    @contextmanager
    def without_main_process_parts(self) -> Iterator[None]:
        with super().without_main_process_parts(), patched(self, sampler=None, batch_sampler=None):
            yield

    def transform(self, item: Any) -> Any:
        return self.dl.after_item(item) if stock.transforms(self.dl.after_item) else item

    def collate_fetched(self, fetched: Any) -> Any:
        """Collate whatever `__getitems__` gave, as torch does, since some datasets give a finished batch."""
        return self.collate(fetched)

    def collate(self, items: list[Any]) -> Any:
        if stock.transforms(self.dl.before_batch):
            items = self.dl.before_batch(items)
        batch = self.dl.create_batch(items)
        return tuple(batch) if type(batch) is list else batch  # fastai's callbacks expect a tuple

    def start_worker(self, worker: int) -> None:
        if self.worker_init_fn is not None:
            self.worker_init_fn(worker)

    def has_worker_hook(self) -> bool:
        return self.worker_init_fn is not None

    def sample_keys(self) -> Sequence[Any]:
        subset = isinstance(self.sampler, data.SubsetRandomSampler)
        return sorted(map(int, self.sampler.indices)) if subset else super().sample_keys()


def _seeded(sampler: Any, seed: int) -> Callable[[], AbstractContextManager[Any]]:
    """Return a factory of contexts in which the sampler's `generator`, if it has one, follows from `seed`."""
    if not isinstance(getattr(sampler, "__dict__", {}).get("generator"), torch.Generator):
        return nullcontext
    return partial(patched, sampler, generator=torch.Generator().manual_seed(seed))
