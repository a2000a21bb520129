"""The adapter for tabular and collaborative-filtering loaders."""

from typing import Any

import numpy as np
from fastai.tabular.core import TabDataLoader, TabWeightedDL

from fastbatch.data.sources import stock
from fastbatch.data.sources.base import Source
from fastbatch.data.tasks import Job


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

    def whole_batch(self, job: Job) -> Any:
        plain = stock.inherits(self.dl, TabDataLoader, "do_item", "create_batch", "do_batch")
        return self.dl.do_batch(job.keys) if plain and not stock.transforms(self.dl.before_batch) else None

    def in_memory(self) -> bool:
        return True
