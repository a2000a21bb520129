"""The adapter for tabular and collaborative-filtering loaders."""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
import torch
from fastai.tabular.core import ReadTabBatch, TabDataLoader, TabularPandas, TabWeightedDL
from fastai.torch_core import to_device
from fasttransform import Pipeline
from numpy.typing import NDArray

from fastbatch.data.sources import stock
from fastbatch.data.sources.base import Batcher, Source
from fastbatch.data.steps import BatchRequest, Layout
from fastbatch.utils.log import logger
from fastbatch.utils.patches import patched


class TabularSource(Source):
    """The adapter for `TabDataLoader`, whose items are the rows of a data frame."""

    loader_class = TabDataLoader
    forgotten = ("n", "wgts")

    def _weighted(self) -> bool:
        return isinstance(self.dl, TabWeightedDL) and stock.inherits(self.dl, TabWeightedDL, "get_idxs", "shuffle_fn")

    def plain_order(self) -> bool:
        # fastai fills in equal weights when none were given, and then draws with replacement: a third of the rows
        # would go unseen in each epoch.
        return bool(np.all(self.dl.wgts == self.dl.wgts[:1])) if self._weighted() else super().plain_order()

    def order(self, layout: Layout, seed: int) -> NDArray[Any]:
        if self._weighted() and self.plain_order():
            self.fastai_order = False
        return super().order(layout, seed)

    def can_plan_ahead(self) -> bool:
        return self._weighted() or super().can_plan_ahead()

    def _takes_rows(self) -> bool:
        plain = stock.inherits(self.dl, TabDataLoader, "do_item", "create_batch", "do_batch", "retain")
        return plain and not stock.transforms(self.dl.before_batch)

    def _frame_batch(self, request: BatchRequest) -> Any:
        return self.dl.do_batch(request.keys) if self._takes_rows() else None

    def batcher(self) -> Batcher | None:
        """Read the data frame into arrays once a pass, where fastai makes several new frames for each batch."""
        if not self._takes_rows():
            logger.debug("Building batches item by item: the tabular loader has its own way to load or collate")
            return None
        table, after_batch = self.dl.dataset, self.dl.after_batch
        first = next(iter(after_batch.fs), None) if type(after_batch) is Pipeline else None
        if not _is_usual(table) or type(first) is not ReadTabBatch:
            logger.debug("Building whole batches as data frames: the table or its reader is not fastai's own")
            return self._frame_batch
        frames: list[tuple[Any, Any]] = [(table.cats, np.int64)]
        if type(table).with_cont:
            frames.append((table.conts, np.float32))
        if all(name in table.items.columns for name in table.y_names):
            frames.append((table.targ, None))
        arrays = [(np.ascontiguousarray(frame.to_numpy()), dtype) for frame, dtype in frames]
        if any(array.dtype.kind not in "biuf" for array, _ in arrays):
            logger.debug("Building whole batches as data frames: a column is not numeric")
            return self._frame_batch
        logger.debug("Building whole batches, from arrays of the table's columns")
        return partial(_rows, [_as_fastai_reads(array, dtype) for array, dtype in arrays])

    def after_batch(self, batch: Any) -> Any:
        if not isinstance(batch, _ReadBatch):
            return super().after_batch(batch)
        device = self.dl.dataset.device
        batch = tuple(batch) if device is None else to_device(tuple(batch), device)
        return stock.apply_batch_transforms(self.dl, batch, done=1)

    def without_main_process_parts(self) -> AbstractContextManager[None]:
        readers = [tfm for tfm in stock.transforms(self.dl.after_batch)[:1] if type(tfm) is ReadTabBatch]
        return patched(self.dl, after_batch=Pipeline(readers))  # `batcher` does the work of that one

    def in_memory(self) -> bool:
        return True


class _ReadBatch(tuple[torch.Tensor, ...]):
    """A batch that is already as `ReadTabBatch` would leave it, so that this transform must be skipped."""


def _is_usual(table: Any) -> bool:
    """Whether the rows and columns of `table` are read as those of a `TabularPandas` are."""
    readers = ("new", "iloc", "cats", "conts", "targ", "__getitem__")
    return all(getattr(type(table), name, None) is getattr(TabularPandas, name) for name in readers)


def _as_fastai_reads(array: NDArray[Any], dtype: Any) -> tuple[NDArray[Any], Any]:
    """Return `array` and the dtype for its rows. Doubles are first narrowed to floats, as in fastai's `tensor`."""
    array = array.astype(np.float32) if array.dtype == np.float64 else array
    return array, array.dtype if dtype is None else dtype


def _rows(arrays: list[tuple[NDArray[Any], Any]], request: BatchRequest) -> _ReadBatch:
    rows = np.asarray(request.keys)
    # Column by column in memory, as pandas gives them: the model's sums depend on that in the last bit.
    return _ReadBatch([torch.from_numpy(array.take(rows, 0).astype(dtype, order="F")) for array, dtype in arrays])
