"""The adapter for tabular and collaborative-filtering loaders."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from fastai.tabular.core import ReadTabBatch, TabDataLoader, TabularPandas, TabWeightedDL
from fastai.torch_core import to_device
from fasttransform import Pipeline
from numpy.typing import NDArray

from fastbatch.data.sources import stock
from fastbatch.data.sources.base import Source
from fastbatch.data.steps import BatchRequest


class TabularSource(Source):
    """Rows of a data frame."""

    @staticmethod
    def accepts(dl: Any) -> bool:
        return isinstance(dl, TabDataLoader)

    def _weighted(self) -> bool:
        return isinstance(self.dl, TabWeightedDL) and stock.inherits(self.dl, TabWeightedDL, "get_idxs", "shuffle_fn")

    def plain_order(self) -> bool:
        # fastai fills in equal weights when none were given, and then draws with replacement: a third of the rows
        # would go unseen in each epoch.
        return bool(np.all(self.dl.wgts == self.dl.wgts[:1])) if self._weighted() else super().plain_order()

    def order(self, layout: Any, seed: int) -> Any:
        if self._weighted() and self.plain_order():
            self.fastai_order = False
        return super().order(layout, seed)

    def foreseeable(self) -> bool:
        return self._weighted() or super().foreseeable()

    def carry_over(self, new: Any) -> None:
        super().carry_over(new)
        if isinstance(self.dl, TabWeightedDL):
            new.wgts = self.dl.wgts

    def _takes_rows(self) -> bool:
        plain = stock.inherits(self.dl, TabDataLoader, "do_item", "create_batch", "do_batch", "retain")
        return plain and not stock.transforms(self.dl.before_batch)

    def whole_batch(self, request: BatchRequest) -> Any:
        return self.dl.do_batch(request.keys) if self._takes_rows() else None

    def batcher(self) -> Callable[[BatchRequest], Any]:
        """Reads the frame into arrays once a pass, where fastai makes several new frames for each batch."""
        table, after_batch = self.dl.dataset, self.dl.after_batch
        first = next(iter(after_batch.fs), None) if type(after_batch) is Pipeline else None
        if not _is_usual(table) or type(first) is not ReadTabBatch or not self._takes_rows():
            return self.whole_batch
        frames: list[tuple[Any, Any]] = [(table.cats, np.int64), *[(table.conts, np.float32)] * type(table).with_cont]
        if all(name in table.items.columns for name in table.y_names):
            frames.append((table.targ, None))
        arrays = [(np.ascontiguousarray(frame.to_numpy()), dtype) for frame, dtype in frames]
        if any(array.dtype.kind not in "biuf" for array, _ in arrays):
            return self.whole_batch
        return partial(_rows, [_as_fastai_reads(array, dtype) for array, dtype in arrays])

    def after_batch(self, batch: Any) -> Any:
        if not isinstance(batch, _Read):
            return super().after_batch(batch)
        device = self.dl.dataset.device
        batch = tuple(batch) if device is None else to_device(tuple(batch), device)
        return self._through(self.dl.after_batch.fs.items[1:], batch)

    def watched(self) -> Any:
        return super().watched(), [type(tfm) for tfm in stock.transforms(self.dl.after_batch)[:1]]

    def in_memory(self) -> bool:
        return True


class _Read(tuple[torch.Tensor, ...]):
    """A batch as `ReadTabBatch` leaves it."""


def _is_usual(table: Any) -> bool:
    """Whether the rows and columns of `table` are read as those of a `TabularPandas` are."""
    readers = ("new", "iloc", "cats", "conts", "targ", "__getitem__")
    return all(getattr(type(table), name, None) is getattr(TabularPandas, name) for name in readers)


def _as_fastai_reads(array: NDArray[Any], dtype: Any) -> tuple[NDArray[Any], Any]:
    """`array` and the type that its rows are given. fastai's `tensor` first narrows doubles to floats."""
    array = array.astype(np.float32) if array.dtype == np.float64 else array
    return array, array.dtype if dtype is None else dtype


def _rows(arrays: list[tuple[NDArray[Any], Any]], request: BatchRequest) -> _Read:
    rows = np.asarray(request.keys)
    # Column by column in memory, as pandas gives them: the model's sums depend on that in the last bit.
    return _Read([torch.from_numpy(array.take(rows, 0).astype(dtype, order="F")) for array, dtype in arrays])
