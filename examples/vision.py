"""Classify handwritten digits.

python examples/vision.py
torchrun --nproc-per-node 2 examples/vision.py
"""

import numpy as np
from fastai.vision.all import (
    CategoryBlock,
    DataBlock,
    ImageBlock,
    ItemGetter,
    Learner,
    PILImageBW,
    RandomSplitter,
    accuracy,
    set_seed,
)
from sklearn.datasets import load_digits
from torch import nn

from fastbatch import DDPCallback, ShapeLogCallback, dls_from_dblock


def main() -> None:
    set_seed(42)
    digits = load_digits()
    items = list(zip((digits.images * 15).astype(np.uint8), digits.target, strict=True))
    block = DataBlock(
        (ImageBlock(PILImageBW), CategoryBlock),
        getters=[ItemGetter(0), ItemGetter(1)],
        splitter=RandomSplitter(seed=42),  # with a seed, so that all ranks make the same split
    )
    dls = dls_from_dblock(block, items, bs=64)
    cbs = [ShapeLogCallback(), DDPCallback(split_batches=True)]
    # A small network keeps the example offline. For photographs, use vision_learner(dls, resnet34) and fine_tune.
    model = nn.Sequential(nn.Conv2d(1, 16, 3), nn.GELU(), nn.Flatten(), nn.Linear(16 * 6 * 6, 10))
    learn = Learner(dls, model, metrics=accuracy, cbs=cbs)
    learn.fit_one_cycle(3, 1e-2)
    learn.export("vision.pkl")


if __name__ == "__main__":
    main()
