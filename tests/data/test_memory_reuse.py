"""Batches that are stacked and converted in reused memory, against stock fastai's."""

import numpy as np
import psutil
import pytest
import torch
from fastai.data.core import DataLoaders, TfmdDL
from fastai.data.transforms import IntToFloatTensor
from fastai.torch_core import TensorCategory, TensorImage, TensorMask, TensorMultiCategory

from fastbatch import rebatch
from fastbatch.data import memory_reuse

SIDE = 160


def pixels(i, *shape):
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(i))


TARGETS = {
    "class": lambda i: [TensorCategory(i)],
    "class with an attribute": lambda i: [TensorCategory(i, origin="x")],
    "several classes": lambda i: [TensorMultiCategory([i, 1.0])],
    "mask": lambda i: [TensorMask(pixels(-i, SIDE, SIDE))],
    "mask of int32": lambda i: [TensorMask(pixels(-i, SIDE, SIDE).int())],
    "image, mask and class": lambda i: [
        TensorImage(pixels(i + 9, 3, SIDE, SIDE)),
        TensorMask(pixels(-i, SIDE, SIDE)),
        TensorCategory(i),
    ],
}


@pytest.mark.parametrize(("num_workers", "div_mask"), [(0, 1), (0, 255), (1, 1)])
@pytest.mark.parametrize("targets", TARGETS.values(), ids=TARGETS)
def test_batches_are_fastais_and_stay_so_while_they_are_held(targets, num_workers, div_mask):
    def described(dl):
        return [[(type(t), t.dtype, t.stride(), vars(t), t.numpy().tobytes()) for t in batch] for batch in list(dl)]

    items = [(TensorImage(pixels(i, 3, SIDE, SIDE)), *targets(i)) for i in range(20)]
    stock = TfmdDL(items, bs=4, num_workers=0, after_batch=IntToFloatTensor(div_mask=div_mask))
    assert described(rebatch(DataLoaders(stock), num_workers=num_workers).train) == described(stock)


def test_a_smaller_batch_takes_the_memory_of_a_larger_one_but_not_while_that_is_held():
    memory_reuse._free_blocks.clear()  # those of earlier tests
    size = 5 << 20
    larger = memory_reuse.reusable_bytes(2 * size)
    assert not np.shares_memory(larger, held := memory_reuse.reusable_bytes(size))
    address = larger.ctypes.data
    del larger
    assert memory_reuse.reusable_bytes(size).ctypes.data == address != held.ctypes.data


class Resident:
    def __len__(self):
        return 2

    def __getitem__(self, i):
        return psutil.Process().memory_info().rss, 0


def test_a_forked_worker_does_not_keep_the_unused_blocks_of_the_main_process():
    def resident():
        return int(next(iter(rebatch(DataLoaders(TfmdDL(Resident(), bs=2)), num_workers=1).train))[0][0])

    size, before = 200 << 20, resident()
    memory_reuse.reusable_bytes(size).fill(1)
    try:
        assert resident() < before + size / 2
    finally:
        memory_reuse._free_blocks.clear()
