"""The adapter for plain torch loaders of indexed datasets."""

from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils import data

from fastbatch import compat
from fastbatch.data.options import Options
from fastbatch.data.sources import drawing, stock
from fastbatch.data.sources.base import Source
from fastbatch.data.sources.set_epoch import note_calls, set_epoch
from fastbatch.data.steps import Layout, PlannedSteps, as_order, planned_steps
from fastbatch.plan import Plan, Shard
from fastbatch.sampler import DistributedBatchSampler
from fastbatch.utils import rng
from fastbatch.utils.patches import patched
from fastbatch.utils.rollback import rolled_back

RANDOM_SAMPLERS = (data.RandomSampler, data.WeightedRandomSampler, data.SubsetRandomSampler)
_DRAWN_AT_ONCE = (*RANDOM_SAMPLERS, range, list, tuple, np.ndarray)


class TorchSource(Source):
    """Follows the torch loader's own sampler, batch sampler and collate function."""

    collates_fetched = True
    torch_collation = True
    _persistent = False  # the torch loader has `persistent_workers=True`

    def __init__(self, dl: Any) -> None:
        super().__init__(dl)
        self.sampler: Any = None  # None: each index once
        self.batch_sampler: Any = None  # None: batches of `bs`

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
        if self.plain_order():
            return int(self.dl.n)
        sampler = self._sampler(layout)
        return len(sampler if isinstance(sampler, Sized) else self._trial_plan(layout).order)

    def batches(self, layout: Layout) -> int:
        if self.batch_sampler is None:
            return super().batches(layout)
        return len(self.batch_sampler if isinstance(self.batch_sampler, Sized) else self._trial_plan(layout))

    def _trial_plan(self, layout: Layout) -> Plan:
        """Return a plan by which to count the items or batches of a sampler that has no length."""
        with rolled_back(*self.order_state(), self.dl.dataset):
            return self._plan(layout, 0)

    def order_state(self) -> list[Any]:
        return [] if self.can_plan_ahead() else [self.sampler, self.batch_sampler, self._told]

    def _draw(self, sampler: Any, seed: int, copied: Callable[[Any], Any] | None = None) -> list[Any]:
        """Return all that a sampler gives in the pass that has `seed`."""
        with rng.fork_rng(seed), _seeded(sampler, seed)():
            set_epoch(sampler, self.epoch, self._told)
            return drawing.one_pass(sampler, self.dl.n, copied)

    def order(self, layout: Layout, seed: int) -> NDArray[Any]:
        if self.batch_sampler is not None:
            with rolled_back(self.batch_sampler):  # the pass draws again, to find where the batches end
                return self._plan(layout, seed).order
        if self.sampler is None:
            return super().order(layout, seed)
        return as_order(self._draw(self._sampler(layout), seed))

    def _plan(self, layout: Layout, seed: int, pinned: list[Any] | None = None) -> Plan:
        """Return the batches of a pass: with the `pinned` keys, if `get_preds` has already been given an order."""
        if self.batch_sampler is None:
            return layout.cut(self.order(layout, seed) if pinned is None else as_order(pinned))
        batches = self._draw(self.batch_sampler, seed, list)
        keys = [key for batch in batches for key in batch]
        if pinned is not None and len(pinned) != len(keys):
            raise ValueError(
                f"This loader's batch sampler gave {len(pinned)} items when get_preds asked for their order, and then "
                f"{len(keys)}, so the predictions could not be sorted. Use get_preds(reorder=False)."
            )
        return Plan(as_order(keys if pinned is None else pinned), np.cumsum([0, *map(len, batches)]))

    def steps(self, layout: Layout, seed: int, first_step: int = 0) -> PlannedSteps:
        pinned = compat.pinned_order(self.dl)
        sampler = self._sampler(layout) if self.batch_sampler is None else self.batch_sampler
        if pinned is not None or not hasattr(sampler, "__len__") or type(sampler) in _DRAWN_AT_ONCE:
            return planned_steps(self._plan(layout, seed, pinned), layout, seed, first_step)
        # A user's sampler is asked batch by batch, as torch asks it: it may never end, or may follow the training.
        with rng.fork_rng(seed):
            set_epoch(sampler, self.epoch, self._told)
        if self.batch_sampler is None:
            batches = drawing.chunks(lambda: sampler, layout, len(sampler))
        else:
            batches = drawing.lists(sampler)
        return drawing.steps(batches, self.batches(layout), _seeded(sampler, seed), layout, seed, first_step)

    def item(self, key: Any) -> Any:
        item = self.get(key)
        return self.dl.after_item(item) if stock.transforms(self.dl.after_item) else item

    def get(self, key: Any) -> Any:
        return self.dl.dataset[key]

    def item_makers(self) -> Any:
        return super().item_makers(), self.worker_init_fn

    @contextmanager
    def without_main_process_parts(self) -> Iterator[None]:
        with super().without_main_process_parts(), patched(self, sampler=None, batch_sampler=None):
            yield

    def collate(self, items: list[Any]) -> Any:
        if stock.transforms(self.dl.before_batch):
            items = self.dl.before_batch(items)
        batch = self.dl.create_batch(items)
        return tuple(batch) if type(batch) is list else batch  # fastai's callbacks expect a tuple

    def sample_keys(self) -> Sequence[Any]:
        subset = isinstance(self.sampler, data.SubsetRandomSampler)
        return sorted(map(int, self.sampler.indices)) if subset else super().sample_keys()


def _seeded(sampler: Any, seed: int) -> drawing.Context:
    """Return a factory of contexts in which the sampler's `generator`, if it has one, follows from `seed`."""
    if not isinstance(getattr(sampler, "__dict__", {}).get("generator"), torch.Generator):
        return nullcontext
    return partial(patched, sampler, generator=torch.Generator().manual_seed(seed))
