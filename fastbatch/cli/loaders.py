"""The loaders that `finetune` trains on, and so the pipeline that its export holds."""

from argparse import Namespace
from typing import Any

from fastai.data.block import CategoryBlock, DataBlock, TransformBlock
from fastai.data.transforms import IndexSplitter, IntToFloatTensor, ItemGetter
from fastai.vision.augment import Flip, RandomResizedCrop, Resize, ResizeMethod
from fastai.vision.core import PILImage, PILImageBW

from fastbatch.cli.images import Split
from fastbatch.cli.viewing import AsViewed
from fastbatch.data.factories import dls_from_dblock


def build(options: Namespace, split: Split, viewed: AsViewed | None) -> Any:
    """Return the training and validation loaders. Files are opened by `viewed`, or else by fastai alone."""
    create = (PILImage if options.arch else PILImageBW).create
    inputs = TransformBlock([create] if viewed is None else [viewed, create], batch_tfms=IntToFloatTensor)
    items = split.train + split.valid
    block = DataBlock(
        (inputs, CategoryBlock(split.classes)),
        getters=[ItemGetter(0), ItemGetter(1)],
        splitter=IndexSplitter(range(len(split.train), len(items))),
        item_tfms=_resize(options),
        batch_tfms=Flip() if options.augment == "full" else None,
    )
    sizes = {"bs": options.bs, "val_bs": options.val_bs, "num_workers": options.workers}
    speed = {} if options.folder is None else {"fast_images": True, "cache": options.cache}
    return dls_from_dblock(block, items, seed=abs(options.seed), **sizes, **speed)


def _resize(options: Namespace) -> Any:
    if options.augment == "none":  # a crop would be placed at random; the digits are square
        return Resize(options.size, ResizeMethod.Crop if options.folder is None else ResizeMethod.Squish)
    return RandomResizedCrop(options.size, min_scale=0.6 if options.augment == "full" else 0.8)
