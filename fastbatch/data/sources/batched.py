"""The base class of adapters for loaders that decide themselves which items make up each batch."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastbatch.data.options import Options
from fastbatch.data.sources.base import Source
from fastbatch.data.steps import Layout, as_order
from fastbatch.plan import Plan, Shard
from fastbatch.utils import rng
from fastbatch.utils.rollback import rolled_back


def plan_of(batches: Sequence[Sequence[Any]]) -> Plan:
    """Return the plan that consists of these lists of keys."""
    return Plan(as_order(key for batch in batches for key in batch), np.cumsum([0, *map(len, batches)]))


def with_keys(plan: Plan, keys: list[Any]) -> Plan:
    """Return `plan` with the `keys` that `get_preds` was given earlier, and by which it will sort its rows."""
    if len(plan.order) != len(keys):
        raise ValueError(
            f"This loader's batch sampler gave {len(keys)} items when get_preds asked for their order, and then "
            f"{len(plan.order)}, so the predictions could not be sorted. Use get_preds(reorder=False)."
        )
    return replace(plan, order=as_order(keys))


class BatchedSource(Source):
    """For batches of different sizes, such as buckets of similar length. Write `accepts` and `draw_batch_keys`.

    As with a torch batch sampler, each batch is one process's unless `DDPCallback` has `split_batches=True`.
    """

    def __init__(self, dl: Any) -> None:
        super().__init__(dl)
        self.own_bs = None

    def draw_batch_keys(self, layout: Layout) -> Iterable[Iterable[Any]]:
        """Return the keys of each batch of one pass, for all ranks. The global generators have been seeded for it."""
        raise NotImplementedError(f"{type(self).__name__} must define `draw_batch_keys`.")

    def options(self) -> Options:
        return replace(super().options(), bs=None)

    def check(self, options: Options) -> None:
        if options.bs is not None or options.drop_last:
            raise ValueError(
                f"This loader sizes its own batches, so bs={options.bs} and drop_last={options.drop_last} cannot "
                "apply. Leave them out and set the size on the loader."
            )

    def configure(self, options: Options) -> None:
        super().configure(replace(options, bs=self.dl.bs))

    def layout(self, options: Options, shard: Shard) -> Layout:
        return replace(super().layout(options, shard), sliced=options.training and shard.split)

    def plan(self, layout: Layout, seed: int) -> Plan:
        with rng.fork_rng(seed):
            plan = plan_of([list(keys) for keys in self.draw_batch_keys(layout)])
        self._drawn = len(plan)
        return plan

    def batches(self, layout: Layout) -> int:
        if self._drawn is not None:
            return self._drawn
        with rolled_back(*self.order_state()):
            return len(self.plan(layout, 0))

    def size(self, layout: Layout) -> int:
        return int(self.dl.n)

    def order(self, layout: Layout, seed: int) -> NDArray[Any]:
        with rolled_back(*self.order_state()):  # the pass draws again, to find where the batches end
            return self.plan(layout, seed).order

    def pinned_plan(self, keys: list[Any], layout: Layout, seed: int) -> Plan:
        return with_keys(self.plan(layout, seed), keys)
