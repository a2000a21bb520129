"""The plan as a batch sampler for plain torch."""

# %% ../nbs/sampler.ipynb #api
from collections.abc import Iterator, Sized

import torch.distributed as dist
from torch.utils.data import Sampler

from fastbatch import fastai_patches
from fastbatch.environment import find_rank_info
from fastbatch.plan import Plan, Shard, batch_bounds, count_batches, derive_seed, item_order, rank_slice
from fastbatch.utils import checks


class DistributedBatchSampler(Sampler[list[int]]):
    """A `batch_sampler` that gives each rank its slice of every global batch, and pads nothing.

    A last batch of one item, or of fewer items than ranks, joins the batch before it, so no slice is ever empty.
    """

    def __init__(
        self,
        dataset: Sized | int,  # The dataset, or its length
        bs: int,  # Items per rank and step; with `split_batches`, of all ranks together
        *,
        shuffle: bool = True,  # A new order for each pass
        drop_last: bool = False,  # Leave out the last global batch if it is short
        seed: int = 0,  # Must be the same on all ranks
        split_batches: bool = False,  # Read `bs` as the global batch
        rank: int | None = None,  # By default from the process group, or from the launcher's variables
        world_size: int | None = None,  # Likewise
    ) -> None:
        fastai_patches.patch_lr_find_on_ranks()
        if dist.is_initialized():
            default_rank, default_world = dist.get_rank(), dist.get_world_size()
        else:
            rank_info = find_rank_info()
            default_rank, default_world = rank_info.rank, rank_info.world
        rank = checks.whole_number("rank", default_rank if rank is None else rank, 0)
        world = checks.whole_number("world_size", default_world if world_size is None else world_size)
        if rank >= world:
            raise ValueError(f"rank={rank} does not exist with world_size={world}. Ranks run from 0 to {world - 1}.")
        self.dataset = dataset if isinstance(dataset, Sized) else range(checks.whole_number("dataset", dataset, 0))
        self.bs, self.seed = checks.whole_number("bs", bs), checks.whole_number("seed", seed, 0)
        self.shuffle, self.drop_last = checks.flag("shuffle", shuffle), checks.flag("drop_last", drop_last)
        self.shard = Shard(rank, world, checks.flag("split_batches", split_batches))
        self.epoch = 0
        self.shard.check_bs(self.bs)
        n = len(self.dataset)
        if not len(self):
            raise self.shard.no_batches_error(n, self.bs)
        if n < world:
            raise ValueError(f"{n} items cannot give each of {world} processes a batch. Use at most {n} processes.")

    def set_epoch(
        self,
        epoch: int,  # Counted from 0
    ) -> None:
        """Choose the order of the next pass. Optional: a pass that has yielded a batch moves on to the next order."""
        self.epoch = checks.whole_number("epoch", epoch, 0)

    def _batching(self) -> tuple[int, int, bool, int]:
        """Return the arguments of `count_batches` and `batch_bounds`."""
        min_tail = max(2, self.shard.world)
        return len(self.dataset), self.shard.global_bs(self.bs), self.drop_last, min_tail

    def __len__(self) -> int:
        return count_batches(*self._batching())

    def __iter__(self) -> Iterator[list[int]]:
        # Being a generator matters: torch makes iterators that it never reads, and those must not count as a pass.
        order = item_order(len(self.dataset), derive_seed(self.seed, self.epoch), self.shuffle)
        plan = Plan(order, batch_bounds(*self._batching()))
        self.epoch += 1
        for step in range(len(plan)):
            start, stop = rank_slice(*plan.span(step), self.shard.rank, self.shard.world)
            yield order[start:stop].tolist()
