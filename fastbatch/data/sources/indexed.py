"""The adapter for fastai's ordinary indexed loaders."""

from collections.abc import Callable, Sized
from typing import Any, ClassVar

import numpy as np
import torch
from fastai.data.core import FilteredBase
from fastai.data.load import DataLoader
from fastai.torch_core import TensorBase
from torch.utils.data import Subset, TensorDataset

from fastbatch.data.options import Options
from fastbatch.data.sources import stock
from fastbatch.data.sources.base import Batcher, Source
from fastbatch.data.steps import BatchRequest, Layout
from fastbatch.plan import Shard
from fastbatch.utils.log import logger


class IndexedSource(Source):
    """Turns on each speed-up for which the loader is seen to have left fastai's own methods in place."""

    dl_gives_the_same_items = True
    loader_class: ClassVar[type[Any]] = DataLoader

    def __init_subclass__(cls, speed_ups_hold: bool = False) -> None:
        """Refuse a subclass whose own methods the inherited speed-ups would bypass, unless it vouches for them."""
        bypassed = sorted({"draw_keys", "item", "collate"} & vars(cls).keys())
        if bypassed and not speed_ups_hold:
            raise TypeError(
                f"{cls.__name__} overrides {', '.join(bypassed)}, which the speed-ups of IndexedSource may bypass. "
                "Subclass Source instead, or check each method of SpeedUps and pass speed_ups_hold=True."
            )

    def __init__(self, dl: Any) -> None:
        super().__init__(dl)
        # The length of the dataset, unless the user has limited the loader to part of it with `n`.
        self._length = dl.n if dl.indexed and isinstance(dl.dataset, Sized) and dl.n == len(dl.dataset) else None

    @classmethod
    def accepts(cls, dl: Any) -> bool:
        return isinstance(dl, cls.loader_class) and dl.indexed and stock.iterates_as_usual(dl)

    def _grows(self) -> bool:
        """Whether a pass takes in items that have been added to the dataset, as in active learning."""
        # Subclasses hold a weight or a length for each item, and under a callback fastai's first length is kept.
        return type(self) is IndexedSource and not self.fastai_order

    def layout(self, options: Options, shard: Shard) -> Layout:
        if self._grows() and self._length is not None and self.dl.n == self._length:
            self.dl.n = self._length = len(self.dl.dataset)
        return super().layout(options, shard)

    def plain_order(self) -> bool:
        return stock.inherits(self.dl, DataLoader, "get_idxs", "shuffle_fn")

    def can_plan_ahead(self) -> bool:
        return self.plain_order()

    def item_makers(self) -> Any:
        return stock.item_state(self.dl)

    def in_memory(self) -> bool:
        held = type(_without_subsets(self.dl.dataset, [])[0]) in (list, tuple, TensorDataset, np.ndarray)
        plain = stock.inherits(self.dl, DataLoader, "do_item", "create_item")
        return held and plain and not stock.transforms(self.dl.after_item)

    def safe_to_read_here(self) -> bool:
        # fastai has already loaded items of its own datasets in this process, while it set them up.
        safe = isinstance(self.dl.dataset, FilteredBase) or (self.in_memory() and self.stacks())
        return safe and not self.has_worker_hook()

    def stacks(self) -> bool:
        return stock.only_stacks(self.dl)

    def builds_rows_alike(self, may_pad: bool) -> bool:
        return stock.builds_rows_alike(self.dl, may_pad)

    def loads_by_key(self) -> bool:
        dl = self.dl
        return bool(dl.indexed) and hasattr(dl.dataset, "__len__") and stock.inherits(dl, DataLoader, "do_item")

    def _gives_dataset_items(self) -> bool:
        return self.loads_by_key() and stock.inherits(self.dl, DataLoader, "create_item")

    def fetcher(self) -> Callable[[list[Any]], Any] | None:
        dataset = self.dl.dataset
        # A subclass that overrides only `__getitem__` would be bypassed by its parent's `__getitems__`.
        classes = type(_without_subsets(dataset, [])[0]).__mro__
        nearest: Any = next((vars(c) for c in classes if vars(c).keys() & {"__getitem__", "__getitems__"}), {})
        return dataset.__getitems__ if callable(nearest.get("__getitems__")) and self._gives_dataset_items() else None

    def batcher(self) -> Batcher | None:
        if not self._gives_tensor_rows(_without_subsets(self.dl.dataset, [])[0]):
            logger.debug("Building batches item by item: they are not just the rows of a dense TensorDataset")
            return None
        logger.debug("Building whole batches, by indexing the tensors of a TensorDataset")
        return self._tensor_rows

    def _gives_tensor_rows(self, dataset: Any) -> bool:
        if type(dataset) is not TensorDataset or not all(map(_is_dense, dataset.tensors)):
            return False
        return self._gives_dataset_items() and self.stacks() and not stock.transforms(self.dl.after_item)

    def _tensor_rows(self, request: BatchRequest) -> Any:
        dataset, keys = _without_subsets(self.dl.dataset, request.keys)
        if not self._gives_tensor_rows(dataset):  # a callback may add a transform in the middle of a pass
            return None
        rows = torch.from_numpy(np.asarray(keys))
        return tuple(tensor.index_select(0, rows.to(tensor.device)).contiguous() for tensor in dataset.tensors)


def _without_subsets(dataset: Any, keys: Any) -> tuple[Any, Any]:
    """Return the dataset inside any of torch's `Subset`s, and the indices that `keys` have there."""
    while type(dataset) is Subset:
        dataset, keys = dataset.dataset, [dataset.indices[key] for key in keys]
    return dataset, keys


def _is_dense(tensor: Any) -> bool:
    return (type(tensor) is torch.Tensor or isinstance(tensor, TensorBase)) and tensor.layout == torch.strided
