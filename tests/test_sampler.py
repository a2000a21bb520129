"""`DistributedBatchSampler` under Accelerate and launchers. test_plan.py has its arithmetic."""

import pytest
import torch
from accelerate import Accelerator
from accelerate.data_loader import prepare_data_loader
from accelerate.state import AcceleratorState
from torch.utils.data import DataLoader

from fastbatch import DistributedBatchSampler
from tests.helpers.processes import on_ranks, rank

ITEMS = torch.arange(23)


def loader(bs=3, **options):
    return DataLoader(ITEMS, batch_sampler=DistributedBatchSampler(ITEMS, bs), **options)


def test_a_loader_is_refused_if_accelerate_would_shard_it_again():
    def run():
        AcceleratorState._reset_state(reset_partial_state=True)  # an earlier test may have left that of one process
        accelerator = Accelerator(cpu=True)
        assert accelerator.num_processes == 2
        for options in ({}, {"num_workers": 1}):
            with pytest.raises(ValueError, match="Leave this loader out of prepare"):
                next(iter(accelerator.prepare(loader(**options))))
        if rank() == 0:  # which would read the batches for all
            with pytest.raises(ValueError, match="Leave this loader out of prepare"):
                next(iter(prepare_data_loader(loader(), dispatch_batches=True, put_on_device=True)))
        # An unprepared loader works, also inside a loop over a prepared one.
        for _ in accelerator.prepare(DataLoader(range(2))):
            return list(loader())

    first, second = on_ranks(run, 2)
    assert [torch.cat(slices).tolist() for slices in zip(first, second, strict=True)] == list(loader(6).batch_sampler)


def test_in_one_process_a_prepared_loader_is_as_before():
    def run():
        return [batch.tolist() for batch in prepare_data_loader(loader())]

    assert on_ranks(run, 1) == [list(loader().batch_sampler)]


def test_a_launcher_that_cannot_be_understood_is_refused_unless_the_rank_is_given(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="seems to be one of several"):
        DistributedBatchSampler(8, 2)
    assert len(DistributedBatchSampler(8, 2, rank=1, world_size=2)) == 2
