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
    RandomSplitter,
    Resize,
    accuracy,
    resnet18,
    set_seed,
    vision_learner,
)
from sklearn.datasets import load_digits

from fastbatch import DDPCallback, ShapeLogCallback, dls_from_dblock


def main() -> None:
    set_seed(42)
    digits = load_digits()
    images = (digits.images * 15).astype(np.uint8)[..., None].repeat(3, axis=-1)
    items = list(zip(images, digits.target, strict=True))[:800]
    block = DataBlock(
        (ImageBlock, CategoryBlock),
        getters=[ItemGetter(0), ItemGetter(1)],
        splitter=RandomSplitter(seed=42),  # with a seed, so that all ranks make the same split
        item_tfms=Resize(16),
    )
    dls = dls_from_dblock(block, items, bs=64)
    cbs = [ShapeLogCallback(), DDPCallback(split_batches=True)]
    # pretrained=False keeps the example offline. For your own photographs, leave it out.
    learn = vision_learner(dls, resnet18, pretrained=False, metrics=accuracy, cbs=cbs)
    learn.fine_tune(3)
    learn.export("vision.pkl")


if __name__ == "__main__":
    main()
