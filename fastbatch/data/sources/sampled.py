"""Adapters for fastai's loaders that draw a sample each epoch."""

from fastai.callback.data import PartialDL, WeightedDL

from fastbatch.data.sources.base import Source
from fastbatch.data.steps import Layout


class WeightedSource(Source):
    """The adapter for `WeightedDL`, which draws items with replacement according to `wgts`."""

    loader_class = WeightedDL
    forgotten = ("n", "wgts")


class PartialSource(Source):
    """The adapter for `PartialDL`, which draws `partial_n` of the items for each epoch."""

    loader_class = PartialDL
    forgotten = ("n", "partial_n")

    def size(self, layout: Layout) -> int:
        return int(self.dl.partial_n or self.dl.n) if self.can_plan_ahead() else super().size(layout)

    def unshuffled(self) -> Source:
        cloned = self.clone()
        cloned.dl.partial_n = None
        return cloned
