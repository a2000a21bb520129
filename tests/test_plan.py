import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from fastbatch import DistributedBatchSampler
from fastbatch.plan import item_seeds, rank_slice
from tests.helpers.support import Counting

seeded = settings(derandomize=True, max_examples=300, deadline=None, database=None)


@seeded
@given(st.integers(1, 200), st.integers(1, 20), st.integers(1, 6), st.booleans(), st.booleans(), st.booleans())
def test_ranks_get_each_item_once(n, bs, world, drop_last, shuffle, split):
    global_bs = bs if split else bs * world
    assume(n >= world and global_bs >= world and (n >= global_bs or not drop_last))
    options = {"drop_last": drop_last, "shuffle": shuffle}
    samplers = [
        DistributedBatchSampler(n, bs, rank=r, world_size=world, split_batches=split, **options) for r in range(world)
    ]
    passes = [list(sampler) for sampler in samplers]
    assert {len(batches) for batches in passes} == {len(sampler) for sampler in samplers} == {len(passes[0])}
    steps = [[i for batch in step for i in batch] for step in zip(*passes, strict=True)]
    items = [i for step in steps for i in step]
    assert len(set(items)) == len(items) == (n - n % global_bs if drop_last else n)
    assert all(batch for batches in passes for batch in batches)
    alone = list(DistributedBatchSampler(n, global_bs, **options))
    assert items == [i for batch in alone for i in batch]
    assert steps[:-1] == alone[: len(steps) - 1]


@seeded
@given(st.integers(0, 40), st.integers(1, 8), st.integers(1, 2))
def test_slices_tile_a_batch_evenly(n, world, at_least):
    slices = [range(*rank_slice(5, 5 + n, rank, world, at_least)) for rank in range(world)]
    assert [i for part in slices for i in part] == list(range(5, 5 + n))
    sizes = [len(part) for part in slices if part] or [0]
    assert max(sizes) - min(sizes) <= 1 and min(sizes) >= min(n, at_least)


def test_each_pass_has_a_new_order_and_set_epoch_repeats_one():
    sampler = DistributedBatchSampler(50, 10)
    iter(sampler)  # never read, so not a pass
    first, second = list(sampler), list(sampler)
    assert first != second and first == list(DistributedBatchSampler(50, 10))
    sampler.set_epoch(1)
    assert list(sampler) == second


def test_order_in_a_torch_loader_is_the_same_with_workers():
    def epochs(**options):
        dl = DataLoader(Counting(20), batch_sampler=DistributedBatchSampler(20, 5), **options)
        return [[batch[0].tolist() for batch in dl] for _ in range(3)]

    assert epochs() == epochs(num_workers=2) == epochs(num_workers=2, persistent_workers=True)


def test_ten_million_items():
    sampler = DistributedBatchSampler(10_000_000, 4096, rank=1, world_size=4)
    items = np.concatenate([np.array(batch) for batch in sampler])
    assert len(items) == 2_500_000 and np.bincount(items).max() == 1


def test_item_seeds_depend_on_position_alone():
    assert item_seeds(7, 0, 100)[40:60] == item_seeds(7, 40, 60)
    assert len({*item_seeds(7, 0, 1000), *item_seeds(8, 0, 1000)}) == 2000


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        ((10, 0), {}, "bs=0"),
        ((10, True), {}, "bs=True"),
        ((10, 2), {"rank": 2, "world_size": 2}, "rank=2"),
        ((200, 64), {"world_size": 4, "drop_last": True}, "global batch of 256.*200 items.*bs<=50"),
        ((2, 1), {"world_size": 3}, "at most 2 processes"),
        ((10, 2), {"world_size": 3, "split_batches": True}, "bs>=3"),
    ],
)
def test_bad_input(args, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        DistributedBatchSampler(*args, **options)
