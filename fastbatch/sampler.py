"""The plan as a batch sampler for plain torch."""

# %% ../nbs/distributed.ipynb #api
import inspect
from collections.abc import Iterator, Sized

import torch.distributed as dist
from torch.utils.data import Sampler

from fastbatch import fastai_patches
from fastbatch.environment import require_rank_info
from fastbatch.plan import Plan, Shard, batch_bounds, count_batches, derive_seed, item_order, rank_slice
from fastbatch.utils import checks

#: The classes of Accelerate that share out a loader's batches among its processes.
_ACCELERATE_SHARDERS = ("BatchSamplerShard", "DataLoaderDispatcher")


def _rank_and_world() -> tuple[int, int]:
    """Return this process's rank and the number of ranks, from the process group or else from the launcher."""
    if dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    rank_info = require_rank_info()
    return rank_info.rank, rank_info.world


def _is_read_by_accelerate() -> bool:
    """Whether Accelerate is sharing out the caller's batches. It tells a sampler nothing, so only the stack can."""
    frame = inspect.currentframe()
    while frame is not None:
        owner = frame.f_locals.get("self") if frame.f_globals.get("__name__") == "accelerate.data_loader" else None
        if any(kind.__name__ in _ACCELERATE_SHARDERS for kind in type(owner).__mro__):
            return True
        frame = frame.f_back
    return False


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
        if rank is None or world_size is None:
            own_rank, own_world = _rank_and_world()
            rank, world_size = own_rank if rank is None else rank, own_world if world_size is None else world_size
        rank, world = checks.whole_number("rank", rank, 0), checks.whole_number("world_size", world_size)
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
        if self.shard.world > 1 and _is_read_by_accelerate():
            raise ValueError(
                f"DistributedBatchSampler has cut each batch into slices for {self.shard.world} processes, and "
                "accelerator.prepare would share those out again, so an epoch would miss items. Leave this loader out "
                "of prepare, and move its batches to accelerator.device yourself."
            )
        order = item_order(len(self.dataset), derive_seed(self.seed, self.epoch), self.shuffle)
        plan = Plan(order, batch_bounds(*self._batching()))
        self.epoch += 1
        for step in range(len(plan)):
            start, stop = rank_slice(*plan.span(step), self.shard.rank, self.shard.world)
            yield order[start:stop].tolist()
