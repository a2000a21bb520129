"""Adapters for fastai's loaders that draw a sample each epoch."""

from typing import Any

from fastai.callback.data import PartialDL, WeightedDL

from fastbatch.data.sources import stock
from fastbatch.data.sources.base import Source
from fastbatch.data.sources.indexed import IndexedSource
from fastbatch.data.steps import Layout


class WeightedSource(IndexedSource):
    """The adapter for `WeightedDL`, which draws items with replacement according to `wgts`."""

    loader_class = WeightedDL

    def can_plan_ahead(self) -> bool:
        return stock.inherits(self.dl, WeightedDL, "get_idxs")

    def carry_over(self, new: Any) -> None:
        super().carry_over(new)
        new.wgts = self.dl.wgts


class PartialSource(IndexedSource):
    """The adapter for `PartialDL`, which draws `partial_n` of the items for each epoch."""

    loader_class = PartialDL

    def can_plan_ahead(self) -> bool:
        return stock.inherits(self.dl, PartialDL, "get_idxs")

    def size(self, layout: Layout) -> int:
        return int(self.dl.partial_n or self.dl.n) if self.can_plan_ahead() else super().size(layout)

    def unshuffled(self) -> Source:
        cloned = self.clone()
        cloned.dl.partial_n = None
        return cloned

    def carry_over(self, new: Any) -> None:
        super().carry_over(new)
        new.partial_n = self.dl.partial_n
