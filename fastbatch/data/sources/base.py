"""The adapter for fastai's ordinary indexed loaders. The other adapters override what differs."""

import random
from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import AbstractContextManager
from copy import copy
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from fastai.data.core import FilteredBase, TfmdDL
from fastai.data.load import DataLoader
from fastai.torch_core import TensorBase
from fasttransform import Pipeline, compose_tfms
from numpy.typing import NDArray
from torch.utils.data import Subset, TensorDataset, default_collate

from fastbatch import compat
from fastbatch.data import large
from fastbatch.data.changes import Scan
from fastbatch.data.options import Options
from fastbatch.data.sources import drawing, stock
from fastbatch.data.sources.naming import name_item
from fastbatch.data.steps import BatchRequest, Layout, PlannedSteps, as_order, drawn_steps, plan_steps
from fastbatch.plan import Plan, Shard, batch_bounds, count_batches, item_order
from fastbatch.utils import rng
from fastbatch.utils.patches import patched
from fastbatch.utils.rollback import rolled_back


class Source:
    """Asks a stock loader for its order, and builds batches with its own methods."""

    by_row = False  # rows carry on from batch to batch, so ranks slice validation batches too
    in_workers = True  # jobs can be sent to our workers
    own_bs: int | None = None  # the size that the user's loader was made with
    start_method: str | None = None  # of the workers, if the loader names one
    _is_iterator = False  # `get_idxs` gives one, which may never end

    def __init__(self, dl: Any) -> None:
        self.dl = dl  # always a fastai loader
        self.own_bs = dl.bs
        self.fastai_order = False  # shuffle as fastai itself does; an array is faster
        self.epoch = 0  # the count of passes before this one
        self._drawn: int | None = None
        self._length = dl.n if dl.indexed and isinstance(dl.dataset, Sized) and dl.n == len(dl.dataset) else None

    @staticmethod
    def accepts(dl: Any) -> bool:
        """Whether this is the adapter for `dl`."""
        return isinstance(dl, DataLoader)

    @classmethod
    def wrap(cls, dl: Any) -> "Source":
        """The adapter around `dl`, which it does not copy."""
        return cls(dl)

    def rewrapped(self, dl: Any) -> "Source":
        """The adapter around `dl` as it is now, after a script has changed its settings."""
        return self.wrap(dl)

    # Settings

    def options(self) -> Options:
        """The loader's own settings."""
        dl, workers = self.dl, compat.stock_workers(self.dl)
        return Options(
            dl.bs, dl.shuffle, dl.drop_last, workers, pin_memory=dl.pin_memory or None, had_workers=workers > 0
        )

    def check(self, options: Options) -> None:
        """Refuse `options` that this kind of loader cannot follow."""

    def configure(self, options: Options) -> None:
        """Write `options` into the stock loader, so that its own methods and its exports agree with ours."""
        self.dl.bs, self.dl.shuffle, self.dl.drop_last = options.bs, options.shuffle, options.drop_last
        if options.num_workers != "auto":
            compat.set_stock_workers(self.dl, options.num_workers)

    def clone(self) -> "Source":
        """An adapter around a copy of the loader."""
        twin = copy(self)
        twin.dl = stock.clone(self.dl)
        return twin

    def unshuffled(self) -> "Source":
        """The source of `new(shuffle=False)`, by which fastai means every item once, for predictions."""
        return self

    def new_loader(self, dataset: Any, **kwargs: Any) -> Any:
        """A stock loader like this one for another dataset."""
        return self.dl.new(dataset, **kwargs)

    def carry_over(self, new: Any) -> None:
        """Put into `new`, a stock loader of the same dataset, what fastai's `new` forgets."""
        new.n = self.dl.n

    # The plan

    @property
    def grows(self) -> bool:
        """Whether a pass takes in items that have been added to the dataset, as in active learning."""
        return type(self) is Source and not self.fastai_order  # a stock fastai loader keeps its first length

    def layout(self, options: Options, shard: Shard) -> Layout:
        """Training batches are sliced across ranks; validation batches are dealt whole."""
        if self.grows and self.dl.n == self._length and self._length is not None:
            self.dl.n = self._length = len(self.dl.dataset)
        bs, training = options.bs or 1, options.training
        bs = shard.global_bs(bs) if training else bs
        return Layout(bs, options.shuffle, options.drop_last, training, shard, sliced=training or self.by_row)

    def plain_order(self) -> bool:
        """Whether a pass is each index once, so that the loader need not be asked."""
        return stock.inherits(self.dl, DataLoader, "get_idxs", "shuffle_fn")

    def foreseeable(self) -> bool:
        """Whether drawing a plan ahead of time has no side effects."""
        return self.plain_order()

    def size(self, layout: Layout) -> int:
        """The number of items in a pass."""
        if self.plain_order():
            return int(self.dl.n)
        if self._drawn is None:
            with rolled_back(*self.ordering(), self.dl.dataset):  # a shuffle may also resample the dataset
                return len(self.order(layout, 0))
        return self._drawn

    def batches(self, layout: Layout) -> int:
        """The number of batches in the plan."""
        return count_batches(self.size(layout), layout.bs, layout.drop_last, layout.min_tail)

    def order(self, layout: Layout, seed: int) -> NDArray[Any]:
        """The keys of one pass."""
        if self.plain_order() and not (self.fastai_order and layout.shuffle):
            return item_order(self.dl.n, seed, layout.shuffle)
        with patched(self.dl, bs=layout.bs, shuffle=layout.shuffle, rng=random.Random(seed)), rng.fork_rng(seed):
            keys = self.dl.get_idxs()
            own_length = not isinstance(keys, Sized) and not stock.inherits(self.dl, DataLoader, "__len__")
            order = as_order(drawing.one_pass(keys, len(self.dl) * layout.bs if own_length else self.dl.n))
        self._drawn, self._is_iterator = len(order), not isinstance(keys, Sized)
        return order

    def plan(self, layout: Layout, seed: int) -> Plan:
        """The batches of one pass."""
        return _cut(self.order(layout, seed), layout)

    def draw_batches(self, layout: Layout, seed: int) -> Iterator[list[Any]] | None:
        """The keys of each batch, if they must be drawn one batch at a time and not as a plan."""
        if self.foreseeable() or not self.size(layout) or not self._is_iterator:
            return None
        settings = {"bs": layout.bs, "shuffle": layout.shuffle, "rng": random.Random(seed)}
        batches = drawing.chunks(self.dl.get_idxs, layout, self.size(layout))
        return drawing.stepwise(batches, seed, partial(patched, self.dl, **settings))

    def steps(self, layout: Layout, seed: int, first_step: int = 0) -> PlannedSteps:
        """This rank's turns in a pass."""
        pinned = compat.pinned_order(self.dl)
        if pinned is None and (batches := self.draw_batches(layout, seed)) is not None:
            expected = self.batches(layout)  # before any is drawn, as fastai reads it
            steps = drawn_steps(batches, layout, seed)
            head = list(islice(steps, 1))
            digest = repr([expected, *(step_info.read for step_info in head)])
            return PlannedSteps(digest, islice(chain(head, steps), first_step, None), expected)
        plan = self.plan(layout, seed) if pinned is None else self.pinned_plan(pinned, layout, seed)
        return PlannedSteps(plan.digest(), plan_steps(plan, layout, seed, first_step), len(plan))

    def pinned_plan(self, keys: list[Any], layout: Layout, seed: int) -> Plan:
        """The plan of a pass for `get_preds`, which has asked for the keys beforehand."""
        return _cut(as_order(keys), layout)

    def ordering(self) -> list[Any]:
        """The objects that drawing an order may change, such as a sampler that counts epochs."""
        return [] if self.foreseeable() else [self.dl]

    # Building batches

    def set_split(self) -> None:
        """Tell the transforms whether they are training, as `before_iter` will, but without the user's own hook."""
        if isinstance(self.dl, TfmdDL):
            TfmdDL.before_iter(self.dl)

    def start_pass(self, seed: int, epoch: int) -> None:
        """Call the loader's own hooks for a new pass. What they draw is the same on all ranks."""
        self.epoch = epoch
        with patched(self.dl, rng=random.Random(seed)), rng.fork_rng(seed):
            if not stock.inherits(self.dl, DataLoader, "randomize"):
                self.dl.randomize()
            self.dl.before_iter()

    def begin(self, request: BatchRequest) -> None:
        """Get ready to build `request` item by item, in the process that does so."""

    def sized_for(self, request: BatchRequest) -> AbstractContextManager[None]:
        """Inside it, a loader that reads its own `bs` or `shuffle`, as tsai's does, finds those of `request`.

        One that draws from its `rng` draws from the global generator, which is seeded for each item.
        """
        generator = random if type(self.dl.rng) is random.Random else self.dl.rng
        return patched(
            self.dl, bs=max(len(request.keys), request.bs * request.whole), shuffle=request.shuffle, rng=generator
        )

    def batcher(self) -> Callable[[BatchRequest], Any]:
        """`whole_batch`, or a faster one that is good for one pass."""
        return self.whole_batch

    def whole_batch(self, request: BatchRequest) -> Any:
        """The batch in one go, if that draws no random numbers and equals the item-wise batch; else None."""
        dataset, keys = _unwrapped(self.dl.dataset, request.keys)
        if type(dataset) is not TensorDataset or not self._gives_dataset_items() or not self.stacks():
            return None
        if stock.transforms(self.dl.after_item) or not all(map(_stacks_as_it_is, dataset.tensors)):
            return None
        rows = torch.from_numpy(np.asarray(keys))
        return tuple(tensor.index_select(0, rows.to(tensor.device)).contiguous() for tensor in dataset.tensors)

    def loads_by_key(self) -> bool:
        """Whether `item(key)` is `transform(get(key))`, for an index of the dataset."""
        dl = self.dl
        indexed = self.in_workers and dl.indexed and hasattr(dl.dataset, "__len__")
        return bool(indexed) and stock.inherits(dl, DataLoader, "do_item")

    def _gives_dataset_items(self) -> bool:
        return self.loads_by_key() and stock.inherits(self.dl, DataLoader, "create_item")

    def stacks(self) -> bool:
        """Whether `collate` does nothing to tuples of tensors but stack them."""
        dl = self.dl
        usual = dl.create_batch is default_collate or stock.inherits(dl, DataLoader, "create_batch")
        return usual and stock.inherits(dl, DataLoader, "do_batch", "retain") and not stock.transforms(dl.before_batch)

    def get(self, key: Any) -> Any:
        """One item before its transforms."""
        return self.dl.create_item(key)

    def getters(self) -> Any:
        """What `get` depends on."""
        return self.dl.dataset if self._gives_dataset_items() else self.watched()

    def transform(self, item: Any) -> Any:
        """The item transforms."""
        return self.dl.after_item(item)

    def fetcher(self) -> Callable[[list[Any]], Any] | None:
        """`get` for many keys at once, if the dataset has a `__getitems__`."""
        dataset = self.dl.dataset
        # A subclass that overrides only `__getitem__` would be bypassed by its parent's `__getitems__`.
        classes = type(_unwrapped(dataset, [])[0]).__mro__
        nearest: Any = next((vars(c) for c in classes if vars(c).keys() & {"__getitem__", "__getitems__"}), {})
        return dataset.__getitems__ if callable(nearest.get("__getitems__")) and self._gives_dataset_items() else None

    def collate_fetched(self, fetched: Any) -> Any:
        """The batch from a `__getitems__` that gives something other than a list of items, or None."""
        return None

    def item(self, key: Any) -> Any:
        """One item after its transforms, or None if it is skipped."""
        return self.dl.do_item(key)

    def collate(self, items: list[Any]) -> Any:
        """`items` as a batch."""
        return self.dl.do_batch(items)

    def after_batch(self, batch: Any) -> Any:
        """The batch transforms, which run in the main process and on the device."""
        after_batch = self.dl.after_batch
        if type(after_batch) is not Pipeline:
            return after_batch(batch)
        tfms = after_batch.fs.items
        if tfms and (floats := large.as_floats(batch, tfms[0])) is not None:
            batch, tfms = floats, tfms[1:]
        return self._through(tfms, batch)

    def _through(self, tfms: list[Any], batch: Any) -> Any:
        """`batch` after `tfms`, which are the last of the batch transforms."""
        if tfms:
            batch = compose_tfms(batch, tfms, split_idx=self.dl.after_batch.split_idx)
            large.release_leftovers(batch)
        return batch

    def start_worker(self, worker: int) -> None:
        """The loader's own hook for a new worker."""
        self.dl.wif()

    def has_worker_hook(self) -> bool:
        """Whether the user has given such a hook."""
        return bool(stock.transforms(self.dl.wif))

    def safe_to_read_here(self) -> bool:
        """Whether loading an item in the main process is known to open nothing that workers would then inherit.

        fastai's own datasets count as safe, since fastai has loaded items of them here while it set them up.
        """
        runs_no_users_code = self.in_memory() and (self.stacks() or not self.in_workers)
        return (isinstance(self.dl.dataset, FilteredBase) or runs_no_users_code) and not self.has_worker_hook()

    def sample_keys(self) -> Sequence[Any]:
        """The keys of which a sample of the data is taken, whatever the batch size and the epoch."""
        return range(len(self.dl.dataset) if isinstance(self.dl.dataset, Sized) else self.dl.n or 0)

    def sample(self, key: Any, batch_of_it: Callable[[], Any]) -> Any:
        """What stands for an item in such a sample: a batch of it alone, since some loaders load as they collate."""
        return batch_of_it()

    def in_memory(self) -> bool:
        """Whether items cost so little that handing them over from a worker would cost more."""
        held = type(_unwrapped(self.dl.dataset, [])[0]) in (list, tuple, TensorDataset, np.ndarray)
        plain = stock.inherits(self.dl, DataLoader, "do_item", "create_item")
        return held and plain and not stock.transforms(self.dl.after_item)

    def watched(self) -> Any:
        """What workers hold a copy of, and would go on using after it has changed."""
        settings = {"bs", "shuffle", "drop_last", "rng", "fake_l", "get_idxs", "after_batch", "it"}
        unwatched = settings | compat.LOADER_NOTES
        return type(self.dl), {name: value for name, value in vars(self.dl).items() if name not in unwatched}

    def scan(self, limit: int, longest: int | None = None) -> Scan:
        """Of all that is `watched`."""
        return Scan(self.watched(), limit, longest, ignored=[self.dl])

    def describe(self, key: Any, position: int) -> str:
        """An item as an error should name it."""
        return name_item(self.dl.dataset, key)


def _cut(order: NDArray[Any], layout: Layout) -> Plan:
    return Plan(order, batch_bounds(len(order), layout.bs, layout.drop_last, layout.min_tail))


def _unwrapped(dataset: Any, keys: Any) -> tuple[Any, Any]:
    """The dataset within any of torch's `Subset`s, and what `keys` are there."""
    while type(dataset) is Subset:
        dataset, keys = dataset.dataset, [dataset.indices[key] for key in keys]
    return dataset, keys


def _stacks_as_it_is(tensor: Any) -> bool:
    return (type(tensor) is torch.Tensor or isinstance(tensor, TensorBase)) and tensor.layout == torch.strided
