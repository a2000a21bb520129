"""Summaries of values, samples of a loader's items, and putting small objects back as they were."""

import os
import random
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.tabular.all import Categorify, TabularDataLoaders
from PIL import Image

from fastbatch import dls_from_dblock, dls_from_dsets, rebatch
from fastbatch.data.samples import load_sample, sample_differences
from fastbatch.utils.rollback import rolled_back
from fastbatch.utils.summaries import differences, summarize
from tests.helpers.support import Counting, Noisy, image_block, language_dls, table


@dataclass
class Record:
    value: int


KINDS = {
    "int": lambda i: 10**12 + i,
    "float": lambda i: 0.5 + i,
    "text": lambda i: f"a/{i}",
    "bytes": lambda i: bytes([i]),
    "tensor": lambda i: torch.arange(5000.0).cos().roll(i),
    "one value of many": lambda i: torch.ones(3, 64, 64).index_fill(1, torch.tensor([7]), 1 + i / 100),
    "bfloat16": lambda i: torch.full((3,), i, dtype=torch.bfloat16),
    "sparse": lambda i: torch.eye(3).roll(i, 0).to_sparse(),
    "nan": lambda i: np.roll([np.nan, 0, 0], i),
    "shape": lambda i: np.zeros((1 + i, 2 - i)),
    "tokens": lambda i: {"ids": [*range(1000), i]},
    "names": lambda i: np.array(["a", "bc"[i]]),
    "image": lambda i: Image.new("L", (4, 4), i),
    "row": lambda i: pd.Series({"a": "x", "b": i}),
    "object": lambda i: [Record(i)],
    "set": lambda i: {"a", "b", i},
}


@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
def test_summaries_tell_values_of_any_type_apart(make):
    assert not differences(summarize(make(0)), summarize(make(0)))
    assert differences(summarize(make(0)), summarize(make(1)))


def test_summaries_ignore_rounding_and_mount_points():
    x = torch.rand(3, 224, 224, generator=torch.Generator().manual_seed(0))
    here, there = (x, Path("/a/1.png"), "/a/2.png"), (x.nextafter(x + 1), Path("/b/1.png"), "/b/2.png")
    assert not differences(summarize(here), summarize(there))


def test_a_sample_depends_on_the_data_alone(images):
    makers = [
        lambda **options: dls_from_dsets(Noisy(40), **options),
        lambda **options: dls_from_dblock(image_block(), images, **options),
        lambda **options: rebatch(language_dls(), **options),
        lambda **options: rebatch(TabularDataLoaders.from_df(table(), procs=[Categorify], **COLUMNS), **options),
    ]
    for make in makers:
        first, second = make(bs=2, num_workers=0, seed=0).train, make(bs=4, num_workers=1, seed=1).train
        next(iter(second))
        sample = load_sample(first.dl_state, 6)
        assert sample == load_sample(second.dl_state, 6) and len(set(map(repr, sample))) == 6


COLUMNS = {"cat_names": ["kind"], "cont_names": ["size"], "y_names": "label", "valid_idx": [0, 1]}


def test_what_a_loader_does_not_repeat_is_no_difference():
    class Shifted(Counting):
        def __getitem__(self, i):
            return i + 1, os.getpid()

    here, in_worker, other = (
        dls_from_dsets(kind(8), bs=2, num_workers=n).train.dl_state
        for kind, n in [(Counting, 0), (Counting, 1), (Shifted, 1)]
    )
    ours = load_sample(here, 2)
    assert sample_differences(here, ours, load_sample(in_worker, 2)) == []
    assert sample_differences(here, ours, load_sample(other, 2)) == ["item 0 at [0]", "item 7 at [0]"]


def test_rolled_back_undoes_what_a_call_did():
    calls = 0

    class Loss(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("centre", torch.zeros(2))
            self.history, self.rng = [], random.Random(0)

        def forward(self):
            self.centre += 1
            self.history.append(self.rng.random())
            self.last = 1

    def count():
        nonlocal calls
        calls += 1

    loss = Loss()
    with rolled_back(loss, count):
        loss(), count()
    assert (loss.centre.tolist(), loss.history, calls, hasattr(loss, "last")) == ([0, 0], [], 0, False)
    assert loss.rng.random() == random.Random(0).random()
