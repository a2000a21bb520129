"""The adapter for fastai's ordinary indexed loaders, which is also the base class of all others."""

import random
from collections.abc import Callable, Sequence, Sized
from contextlib import AbstractContextManager
from copy import copy
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np
import torch
from fastai.data.core import FilteredBase, TfmdDL
from fastai.data.load import DataLoader
from fastai.torch_core import TensorBase
from numpy.typing import NDArray
from torch.utils.data import TensorDataset

from fastbatch import compat
from fastbatch.data.bad_items import name_item
from fastbatch.data.options import Options
from fastbatch.data.sources import drawing, stock
from fastbatch.data.steps import BatchRequest, Layout, PlannedSteps, as_order, planned_steps
from fastbatch.plan import Shard, count_batches, item_order
from fastbatch.utils import rng
from fastbatch.utils.log import logger
from fastbatch.utils.patches import patched
from fastbatch.utils.rollback import rolled_back

#: Builds the whole batch of a request at once. It returns None to have that batch built item by item.
Batcher = Callable[[BatchRequest], Any]


class Source:
    """Asks a stock loader for its order, and builds batches with that loader's own methods.

    Pickled loaders hold their source, so give a new attribute a default in the class.
    """

    loader_class: ClassVar[type[Any]] = DataLoader  # which it accepts; that class draws an order without side effects
    forgotten: ClassVar[tuple[str, ...]] = ("n",)  # the settings that fastai's `new` loses
    by_row: ClassVar[bool] = False  # rows carry on from batch to batch, so ranks slice validation batches too
    in_workers: ClassVar[bool] = True  # our workers can build the batches; False if the loader has to make them itself
    collates_fetched: ClassVar[bool] = False  # `collate` takes whatever `__getitems__` gives, even a finished batch

    own_bs: int | None = None  # the batch size that the user's loader was made with
    epoch = 0  # the number of passes before this one
    fastai_order = False  # a plain order is shuffled as fastai would shuffle it, which is slower than with NumPy
    torch_collation = False  # the loader's collate function was written for torch, which passes on items that are None
    start_method: str | None = None  # of a torch loader's workers
    worker_init_fn: Any = None  # of a torch loader
    _drawn: int | None = None  # the length of the last order
    _is_iterator = False  # `get_idxs` gives an iterator, which may never end

    def __init__(self, dl: Any) -> None:
        self.dl = dl  # always a fastai loader, since users call its `show_batch`, `new` and `decode`
        self.own_bs = dl.bs
        # The length of the dataset, unless the user has limited the loader to part of it with `n`.
        self._length = dl.n if dl.indexed and isinstance(dl.dataset, Sized) and dl.n == len(dl.dataset) else None

    # Wrapping and copying

    @classmethod
    def accepts(cls, dl: Any) -> bool:
        """Whether this is the adapter for `dl`, which may be any object."""
        return isinstance(dl, cls.loader_class) and dl.indexed and stock.iterates_as_usual(dl)

    @classmethod
    def wrap(cls, dl: Any) -> "Source":
        """Return an adapter around `dl`, without copying it. For a loader that is not fastai's, make one that is."""
        return cls(dl)

    def rewrapped(self, dl: Any) -> "Source":
        """Return a new adapter around `dl`, after a script has changed its settings."""
        source = self.wrap(dl)
        source._told = self._told
        return source

    def clone(self) -> "Source":
        """Return an adapter around a copy of the loader, which shares its dataset."""
        cloned = copy(self)
        cloned.dl = stock.clone(self.dl)
        return cloned

    def unshuffled(self) -> "Source":
        """Return the source for `new(shuffle=False)`, by which fastai means every item once, for predictions."""
        return self

    def new_loader(self, dataset: Any, **kwargs: Any) -> Any:
        """Return the stock loader's `new`. Without another dataset or class, it keeps all settings but `kwargs`."""
        new, own = self.dl.new(dataset, **kwargs), vars(self.dl)
        if dataset is None and kwargs.get("cls") is None:
            vars(new).update({name: own[name] for name in self.forgotten if name in own and name not in kwargs})
        return new

    # Settings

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

    def set_split(self) -> None:
        """Tell the transforms whether they are training, as `before_iter` will, but without the user's own hook."""
        if isinstance(self.dl, TfmdDL):
            TfmdDL.before_iter(self.dl)

    # Which items a pass takes, and in what order

    def layout(self, options: Options, shard: Shard) -> Layout:
        """Return how a pass is cut and shared: ranks slice training batches, and take whole validation batches."""
        if self._grows() and self._length is not None and self.dl.n == self._length:
            self.dl.n = self._length = len(self.dl.dataset)
        bs, training = options.bs or 1, options.training
        bs = shard.global_bs(bs) if training else bs
        return Layout(bs, options.shuffle, options.drop_last, training, shard, sliced=training or self.by_row)

    def _grows(self) -> bool:
        """Whether a pass takes in items that have been added to the dataset, as in active learning."""
        # Other loaders hold a weight or a length for each item, and under a callback fastai's first length is kept.
        return type(self) is Source and not self.fastai_order

    def plain_order(self) -> bool:
        """Whether a pass takes each index below `dl.n` once, so that fastbatch may shuffle them itself."""
        return stock.inherits(self.dl, DataLoader, "get_idxs", "shuffle_fn")

    def can_plan_ahead(self) -> bool:
        """Whether drawing an order has no side effects, so that fastbatch may look at one before its pass."""
        return stock.inherits(self.dl, self.loader_class, "get_idxs", "shuffle_fn")

    def order_state(self) -> list[Any]:
        """Return the objects that drawing an order may change. They are restored when fastbatch only looks at one."""
        return [] if self.can_plan_ahead() else [self.dl]

    @cached_property
    def _told(self) -> dict[str, Any]:
        """The record of the last `set_epoch` of a sampler or a stream. Checkpoints store it under this name."""
        return {}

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
        """Return the keys of the pass that has `seed`, for all ranks."""
        if self.plain_order() and not (self.fastai_order and layout.shuffle):
            return item_order(self.dl.n, seed, layout.shuffle)
        with patched(self.dl, bs=layout.bs, shuffle=layout.shuffle, rng=random.Random(seed)), rng.fork_rng(seed):
            keys = self.dl.get_idxs()
            own_length = not isinstance(keys, Sized) and not stock.inherits(self.dl, DataLoader, "__len__")
            order = as_order(drawing.one_pass(keys, len(self.dl) * layout.bs if own_length else self.dl.n))
        self._drawn, self._is_iterator = len(order), not isinstance(keys, Sized)
        return order

    def steps(self, layout: Layout, seed: int, first_step: int = 0) -> PlannedSteps:
        """Return this rank's steps in the pass that has `seed`."""
        pinned = compat.pinned_order(self.dl)  # `get_preds` asks for the keys before the pass, and sorts by them
        if pinned is None and not self.can_plan_ahead() and self.size(layout) and self._is_iterator:
            batches = drawing.chunks(self.dl.get_idxs, layout, self.size(layout))
            context = partial(patched, self.dl, bs=layout.bs, shuffle=layout.shuffle, rng=random.Random(seed))
            return drawing.steps(batches, self.batches(layout), context, layout, seed, first_step)
        order = self.order(layout, seed) if pinned is None else as_order(pinned)
        return planned_steps(layout.cut(order), layout, seed, first_step)

    def sample_keys(self) -> Sequence[Any]:
        """Return the keys from which ranks and resumed runs sample items to compare their data, in a fixed order."""
        return range(len(self.dl.dataset) if isinstance(self.dl.dataset, Sized) else self.dl.n or 0)

    # How keys become a batch. All but `after_batch` may run in a worker, on a copy of the adapter.

    def begin(self, request: BatchRequest) -> None:
        """Get ready for the calls to `item` that `request` leads to."""

    def item(self, key: Any) -> Any:
        """Return one item after its transforms, or None to skip it. The random generators are seeded for each item."""
        return self.dl.after_item(self.dl.create_item(key)) if self.collates_none() else self.dl.do_item(key)

    def get(self, key: Any) -> Any:
        """Return one item before its transforms. This is called only if the source `loads_by_key`."""
        return self.dl.create_item(key)

    def collates_none(self) -> bool:
        """Whether `collate` gets the items that are None. Then only a `SkipItemException` skips one."""
        return self.torch_collation and not stock.collates_by_default(self.dl)

    def collate(self, items: list[Any]) -> Any:
        """Return `items` as a batch."""
        return self.dl.do_batch(items)

    def after_batch(self, batch: Any) -> Any:
        """Apply the batch transforms, in the main process and on the device."""
        return stock.apply_batch_transforms(self.dl, batch)

    def describe(self, key: Any, position: int) -> str:
        """Return the name of an item for an error message."""
        return name_item(self.dl.dataset, key)

    def item_makers(self) -> Any:
        """Return the objects whose own generators are seeded for each item. Their nesting decides the seeds."""
        return stock.item_state(self.dl)

    def has_worker_hook(self) -> bool:
        """Whether the user has given the loader something to run in each new worker."""
        return self.worker_init_fn is not None or bool(stock.transforms(self.dl.wif))

    def without_main_process_parts(self) -> AbstractContextManager[None]:
        """Return a context in which to pickle this for workers. Tensors on a GPU would start a CUDA context in each."""
        return patched(self.dl, after_batch=stock.no_batch_transforms)

    # What may be assumed in order to go faster

    def in_memory(self) -> bool:
        """Whether items cost so little that handing them over from a worker would cost more."""
        held = type(stock.without_subsets(self.dl.dataset)[0]) in (list, tuple, TensorDataset, np.ndarray)
        return held and stock.gives_dataset_items(self.dl) and not stock.transforms(self.dl.after_item)

    def safe_to_read_here(self) -> bool:
        """Whether loading an item in the main process is known to open nothing that workers would then inherit."""
        # fastai has already loaded items of its own datasets in this process, while it set them up.
        safe = isinstance(self.dl.dataset, FilteredBase) or (self.in_memory() and stock.only_stacks(self.dl))
        return safe and not self.has_worker_hook()

    def builds_rows_alike(self, may_pad: bool) -> bool:
        """Whether a batch is known to hold each item as a smaller one would, or only padded further if it `may_pad`."""
        return self.in_workers and stock.builds_rows_alike(self.dl, may_pad)

    def loads_by_key(self) -> bool:
        """Whether keys are dataset indices and `item` is `get` and `after_item`, as `cache` and `fast_images` need."""
        indexed = self.dl.indexed and hasattr(self.dl.dataset, "__len__")
        return self.in_workers and indexed and not self.by_row and stock.inherits(self.dl, DataLoader, "do_item")

    def batcher(self) -> Batcher | None:
        """Return a function, for one pass, that gives the same batches as `item` and `collate` and draws nothing."""
        if not _gives_tensor_rows(self.dl, stock.without_subsets(self.dl.dataset)[0]):
            logger.debug("Building batches item by item: they are not just the rows of a dense TensorDataset")
            return None
        logger.debug("Building whole batches, by indexing the tensors of a TensorDataset")
        return partial(_tensor_rows, self.dl)


def _gives_tensor_rows(dl: Any, dataset: Any) -> bool:
    if type(dataset) is not TensorDataset or not all(map(_is_dense, dataset.tensors)):
        return False
    return stock.gives_dataset_items(dl) and stock.only_stacks(dl) and not stock.transforms(dl.after_item)


def _is_dense(tensor: Any) -> bool:
    return (type(tensor) is torch.Tensor or isinstance(tensor, TensorBase)) and tensor.layout == torch.strided


def _tensor_rows(dl: Any, request: BatchRequest) -> Any:
    dataset, keys = stock.without_subsets(dl.dataset, request.keys)
    if not _gives_tensor_rows(dl, dataset):  # a callback may add a transform in the middle of a pass
        return None
    rows = torch.from_numpy(np.asarray(keys))
    return tuple(tensor.index_select(0, rows.to(tensor.device)).contiguous() for tensor in dataset.tensors)
