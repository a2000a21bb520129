from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from fastbatch.utils.summaries import differences, summarize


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
