"""The interface of an adapter: `Source`, and the four concerns that it is made of.

Every method but `Source.accepts` has a default that is correct for a fastai loader and assumes nothing about its
items. The methods that a new adapter is most likely to override come first in each class.
"""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import AbstractContextManager
from copy import copy
from functools import partial
from itertools import chain, islice
from typing import Any

from fastai.data.core import TfmdDL
from fastai.data.load import DataLoader
from numpy.typing import NDArray

from fastbatch import compat
from fastbatch.data.options import Options
from fastbatch.data.owned import find_generators
from fastbatch.data.sources import drawing, stock
from fastbatch.data.sources.naming import name_item
from fastbatch.data.steps import BatchRequest, Layout, PlannedSteps, as_order, drawn_steps, plan_steps
from fastbatch.plan import Plan, Shard, count_batches, item_order
from fastbatch.utils import rng
from fastbatch.utils.log import logger
from fastbatch.utils.patches import patched
from fastbatch.utils.rollback import rolled_back

#: Builds the whole batch of a request at once. It returns None to have that batch built item by item.
Batcher = Callable[[BatchRequest], Any]


class Settings:
    """How the batch size, shuffling and workers are read from a stock loader and written to it."""

    dl: Any
    own_bs: int | None = None  # the batch size that the user's loader was made with
    start_method: str | None = None  # of worker processes, if the loader names one

    def options(self) -> Options:
        """Return the loader's own settings."""
        dl, workers = self.dl, compat.stock_workers(self.dl)
        return Options(
            dl.bs, dl.shuffle, dl.drop_last, workers, pin_memory=dl.pin_memory or None, had_workers=workers > 0
        )

    def check(self, options: Options) -> None:
        """Raise a `ValueError` if this kind of loader cannot follow `options`."""

    def configure(self, options: Options) -> None:
        """Write `options` into the stock loader, so that its own methods and its exports agree with ours."""
        self.dl.bs, self.dl.shuffle, self.dl.drop_last = options.bs, options.shuffle, options.drop_last
        if options.num_workers != "auto":
            compat.set_stock_workers(self.dl, options.num_workers)

    def carry_over(self, new: Any) -> None:
        """Copy the settings that fastai's `new` forgets into `new`, a stock loader of the same dataset."""
        new.n = self.dl.n

    def set_split(self) -> None:
        """Tell the transforms whether they are training, as `before_iter` will, but without the user's own hook."""
        if isinstance(self.dl, TfmdDL):
            TfmdDL.before_iter(self.dl)


class SpeedUps:
    """What fastbatch may assume about a loader in order to go faster. The defaults assume nothing."""

    dl: Any

    def plain_order(self) -> bool:
        """Whether a pass takes each index below `dl.n` once, so that fastbatch may shuffle them itself."""
        return False

    def can_plan_ahead(self) -> bool:
        """Whether drawing an order has no side effects, so that fastbatch may look at one before its pass."""
        return False

    def in_memory(self) -> bool:
        """Whether items cost so little that handing them over from a worker would cost more."""
        return False

    def safe_to_read_here(self) -> bool:
        """Whether loading an item in the main process is known to open nothing that workers would then inherit."""
        return False

    def stacks(self) -> bool:
        """Whether `collate` only stacks tuples of tensors, so that fastbatch may stack them itself."""
        return False

    def builds_rows_alike(self, may_pad: bool) -> bool:
        """Whether a batch is known to hold each item as a smaller one would, or only padded further if it `may_pad`."""
        return False

    def batcher(self) -> Batcher | None:
        """Return a function, for one pass, that gives the same batches as `item` and `collate` and draws nothing."""
        logger.debug("Building batches item by item: %s has no faster way", type(self).__name__)
        return None

    def loads_by_key(self) -> bool:
        """Whether keys are dataset indices and `item(key)` is `transform(get(key))`, as `cache` and `fast_images` need.

        The methods below matter only if so.
        """
        return False

    def get(self, key: Any) -> Any:
        """Return one item before its transforms."""
        return self.dl.create_item(key)

    def transform(self, item: Any) -> Any:
        """Apply the item transforms."""
        return self.dl.after_item(item)

    def fetcher(self) -> Callable[[list[Any]], Any] | None:
        """Return a function that does `get` for a list of keys at once, as torch's `__getitems__` does."""
        return None

    def collate_fetched(self, fetched: Any) -> Any:
        """Return the batch for a result of that function which is not a list of items, or None to load them again."""
        return None


class Ordering(SpeedUps):
    """Which items a pass takes, in what order, and how they are cut into batches and shared among ranks."""

    by_row = False  # rows carry on from batch to batch, so ranks slice validation batches too
    fastai_order = False  # a plain order is shuffled as fastai would shuffle it, which is slower than with NumPy
    epoch = 0  # the number of passes before this one
    _drawn: int | None = None  # the length of the last order
    _is_iterator = False  # `draw_keys` gives an iterator, which may never end

    def draw_keys(self, layout: Layout) -> Iterable[Any]:
        """Return the keys of one pass, for all ranks. `dl.rng` and the global generators have been seeded for it."""
        keys: Iterable[Any] = self.dl.get_idxs()
        return keys

    def order_state(self) -> list[Any]:
        """Return the objects that drawing an order may change. They are restored when fastbatch only looks at one."""
        return [] if self.can_plan_ahead() else [self.dl]

    def layout(self, options: Options, shard: Shard) -> Layout:
        """Return how a pass is cut and shared: ranks slice training batches, and take whole validation batches."""
        bs, training = options.bs or 1, options.training
        bs = shard.global_bs(bs) if training else bs
        return Layout(bs, options.shuffle, options.drop_last, training, shard, sliced=training or self.by_row)

    def size(self, layout: Layout) -> int:
        """Return the number of items in a pass."""
        if self.plain_order():
            return int(self.dl.n)
        if self._drawn is None:
            with rolled_back(*self.order_state(), self.dl.dataset):  # a shuffle may also resample the dataset
                return len(self.order(layout, 0))
        return self._drawn

    def batches(self, layout: Layout) -> int:
        """Return the number of batches in a pass."""
        return count_batches(self.size(layout), layout.bs, layout.drop_last, layout.min_tail)

    def order(self, layout: Layout, seed: int) -> NDArray[Any]:
        """Return the keys of the pass that has `seed`."""
        if self.plain_order() and not (self.fastai_order and layout.shuffle):
            return item_order(self.dl.n, seed, layout.shuffle)
        with patched(self.dl, bs=layout.bs, shuffle=layout.shuffle, rng=random.Random(seed)), rng.fork_rng(seed):
            keys = self.draw_keys(layout)
            own_length = not isinstance(keys, Sized) and not stock.inherits(self.dl, DataLoader, "__len__")
            order = as_order(drawing.one_pass(keys, len(self.dl) * layout.bs if own_length else self.dl.n))
        self._drawn, self._is_iterator = len(order), not isinstance(keys, Sized)
        return order

    def plan(self, layout: Layout, seed: int) -> Plan:
        """Return the batches of that pass."""
        return layout.cut(self.order(layout, seed))

    def pinned_plan(self, keys: list[Any], layout: Layout, seed: int) -> Plan:
        """Return the plan for `get_preds`, which asks for the `keys` before the pass and sorts its rows by them."""
        return layout.cut(as_order(keys))

    def draw_batches(self, layout: Layout, seed: int) -> Iterator[list[Any]] | None:
        """Return the keys of each batch if they must be drawn as the pass goes on, or None if a plan will do."""
        if self.can_plan_ahead() or not self.size(layout) or not self._is_iterator:
            return None
        settings = {"bs": layout.bs, "shuffle": layout.shuffle, "rng": random.Random(seed)}
        batches = drawing.chunks(partial(self.draw_keys, layout), layout, self.size(layout))
        return drawing.stepwise(batches, seed, partial(patched, self.dl, **settings))

    def steps(self, layout: Layout, seed: int, first_step: int = 0) -> PlannedSteps:
        """Return this rank's steps in a pass. Only a loader that has no keys needs to override this."""
        pinned = compat.pinned_order(self.dl)
        if pinned is None and (batches := self.draw_batches(layout, seed)) is not None:
            expected = self.batches(layout)  # before any is drawn, as fastai reads it
            steps = drawn_steps(batches, layout, seed)
            head = list(islice(steps, 1))
            digest = repr([expected, *(step_info.read for step_info in head)])
            return PlannedSteps(digest, islice(chain(head, steps), first_step, None), expected)
        plan = self.plan(layout, seed) if pinned is None else self.pinned_plan(pinned, layout, seed)
        return PlannedSteps(plan.digest(), plan_steps(plan, layout, seed, first_step), len(plan))


class Building:
    """How keys become a batch. All but `after_batch` may run in a worker, on a copy of the adapter."""

    dl: Any
    in_workers = True  # fastbatch's workers can build the batches; False if the loader has to make them itself
    torch_collation = False  # the loader's collate function was written for torch, which passes on items that are None

    def item(self, key: Any) -> Any:
        """Return one item after its transforms, or None to skip it. The random generators are seeded for each item."""
        return self.dl.after_item(self.dl.create_item(key)) if self.collates_none() else self.dl.do_item(key)

    def collates_none(self) -> bool:
        """Whether `collate` gets the items that are None. Then only a `SkipItemException` skips one."""
        return self.torch_collation and not stock.collates_by_default(self.dl)

    def collate(self, items: list[Any]) -> Any:
        """Return `items` as a batch."""
        return self.dl.do_batch(items)

    def after_batch(self, batch: Any) -> Any:
        """Apply the batch transforms, in the main process and on the device."""
        return stock.apply_batch_transforms(self.dl, batch)

    def begin(self, request: BatchRequest) -> None:
        """Get ready for the calls to `item` that `request` leads to."""

    def start_worker(self, worker: int) -> None:
        """Call the loader's own hook for a new worker."""
        self.dl.wif()

    def item_makers(self) -> Any:
        """Return the objects that take part in making a batch. Any random generators that they own are seeded."""
        return stock.item_state(self.dl), type(self), vars(self)

    def generators(self) -> list[Any]:
        """Return those generators."""
        return find_generators(self.item_makers(), ignored=[self.dl])

    def without_main_process_parts(self) -> AbstractContextManager[None]:
        """Return a context in which to pickle this for workers. Tensors on a GPU would start a CUDA context in each."""
        return patched(self.dl, after_batch=stock.no_batch_transforms)

    def has_worker_hook(self) -> bool:
        """Whether the user has given the loader such a hook."""
        return bool(stock.transforms(self.dl.wif))

    def describe(self, key: Any, position: int) -> str:
        """Return the name of an item for an error message."""
        return name_item(self.dl.dataset, key)

    def sample_keys(self) -> Sequence[Any]:
        """Return the keys from which ranks and resumed runs sample items to compare their data, in a fixed order."""
        return range(len(self.dl.dataset) if isinstance(self.dl.dataset, Sized) else self.dl.n or 0)

    def sample(self, key: Any, build_alone: Callable[[], Any]) -> Any:
        """Return the value to compare for `key`: a batch of that item, since some loaders load as they collate."""
        return build_alone()


class Source(Settings, Ordering, Building):
    """An adapter that asks a stock loader for its order, and builds batches with that loader's own methods.

    Pickled loaders hold their source, so give a new attribute a default in the class.
    """

    dl_gives_the_same_items = False  # as this adapter's `item` and `collate`, so a plain copy of `dl` can stand in

    def __init__(self, dl: Any) -> None:
        self.dl = dl  # always a fastai loader, since users call its `show_batch`, `new` and `decode`
        self.own_bs = dl.bs

    @classmethod
    def accepts(cls, dl: Any) -> bool:
        """Whether this is the adapter for `dl`, which may be any object."""
        raise NotImplementedError(f"{cls.__name__} must define `accepts`.")

    @classmethod
    def wrap(cls, dl: Any) -> "Source":
        """Return an adapter around `dl`, without copying it. For a loader that is not fastai's, make one that is."""
        return cls(dl)

    def new_loader(self, dataset: Any, **kwargs: Any) -> Any:
        """Return a stock loader like this one, for another dataset. `source_for` then finds its adapter."""
        new, kind = self.dl.new(dataset, **kwargs), type(self)
        builds_itself = (kind.item, kind.collate) != (Building.item, Building.collate)
        if dataset is not None and new.n and builds_itself and not (self.dl_gives_the_same_items or self.accepts(new)):
            raise TypeError(
                f"A loader for another dataset would lose the `item` and `collate` of {kind.__name__}. Make a loader "
                "of the original kind for that dataset and pass it to rebatch, or override `new_loader`."
            )
        return new

    def rewrapped(self, dl: Any) -> "Source":
        """Return a new adapter around `dl`, after a script has changed its settings."""
        return self.wrap(dl)

    def clone(self) -> "Source":
        """Return an adapter around a copy of the loader, which shares its dataset."""
        cloned = copy(self)
        cloned.dl = stock.clone(self.dl)
        return cloned

    def unshuffled(self) -> "Source":
        """Return the source for `new(shuffle=False)`, by which fastai means every item once, for predictions."""
        return self
