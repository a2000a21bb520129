"""Fine-tune a pretrained ResNet-18 on handwritten digits. It needs timm, and downloads 47 MB of weights once.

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
    set_seed,
    vision_learner,
)
from sklearn.datasets import load_digits

from fastbatch import DDPCallback, ShapeLogCallback, dls_from_dblock


def main() -> None:
    set_seed(42)
    digits = load_digits()
    pixels = (digits.images * 15).astype(np.uint8)[..., None].repeat(3, axis=-1)
    block = DataBlock(
        (ImageBlock, CategoryBlock),
        getters=[ItemGetter(0), ItemGetter(1)],
        splitter=RandomSplitter(seed=42),  # with a seed, so that all ranks make the same split
        item_tfms=Resize(32),
    )
    dls = dls_from_dblock(block, list(zip(pixels, digits.target, strict=True)), bs=64, cache=True)
    cbs = [ShapeLogCallback(), DDPCallback(split_batches=True)]
    learn = vision_learner(dls, "resnet18.a1_in1k", metrics=accuracy, cbs=cbs)
    learn.fine_tune(3, 1e-2, lr_mult=1)  # digits are unlike photographs, so the early layers learn at full rate
    learn.export("vision.pkl")


if __name__ == "__main__":
    main()
