"""Image datasets with each kind of target, and a comparison of their batches."""

import numpy as np
import torch
from fastai.data.block import CategoryBlock, DataBlock
from fastai.data.transforms import IndexSplitter
from fastai.torch_core import TensorImageBase, TensorMask
from fastai.vision.core import PILImageBW, TensorPoint
from fastai.vision.data import BBoxBlock, BBoxLblBlock, ImageBlock, MaskBlock, PointBlock
from PIL import Image


def write_scenes(folder, images, suffix="jpg", **options):
    """Save `images`, each with a mask of random codes in grey or with a palette, and return their paths."""
    files = [folder / f"{i}.{suffix}" for i in range(len(images))]
    for i, (image, file) in enumerate(zip(images, files, strict=True)):
        image.save(file, **options)
        mask = Image.fromarray(np.random.default_rng(i).integers(0, 5, image.size[::-1], dtype=np.uint8))
        if i % 2:
            mask.putpalette([level for code in range(5) for level in [4 - code] * 3])
        mask.save(mask_of(file))
    return files


def mask_of(file):
    return file.with_name(f"{file.stem}-mask.png")


def next_file(file):
    return file.with_stem(str(int(file.stem) ^ 1))


def points_of(file):
    with Image.open(file) as image:
        return np.array([[0.25, 0.4], [0.7, 0.6]]) * tuple(image.size)


def box_of(file):
    return points_of(file).reshape(1, 4)


def label_of(file):
    return str(int(file.stem) % 2)


def labels_of(file):
    return [label_of(file)]


#: By name, a function that gives the blocks, and the getters of the targets.
TARGETS = {
    "class": lambda: ((ImageBlock, CategoryBlock), label_of),
    "mask": lambda: ((ImageBlock, MaskBlock(list("abcde"))), mask_of),
    "points": lambda: ((ImageBlock, PointBlock), points_of),
    "boxes": lambda: ((ImageBlock, BBoxBlock, BBoxLblBlock), [box_of, labels_of]),
    "same image": lambda: ((ImageBlock(PILImageBW), ImageBlock), lambda file: file),
    "other image": lambda: ((ImageBlock, ImageBlock), next_file),
}


def scene_dls(files, target, item_tfms, bs=2, **kwargs):
    """Stock loaders, in which training and validation both hold every file. `target` may be a value of `TARGETS`."""
    blocks, get_y = TARGETS[target]() if isinstance(target, str) else target
    splitter = IndexSplitter(range(len(files), 2 * len(files)))
    block = DataBlock(blocks, n_inp=1, get_y=get_y, splitter=splitter, item_tfms=item_tfms, **kwargs)
    return block.dataloaders(files * 2, bs=bs, num_workers=0, drop_last=False)


def batches(dls):
    return [batch for dl in dls.loaders for batch in dl]


def image_differences(found, expected, point_tolerance=0.0, masks=True):
    """Return by how many grey levels each pixel differs between two lists of batches. All else must be the same."""
    differences = []
    for batch, expected_batch in zip(found, expected, strict=True):
        for a, b in zip(batch, expected_batch, strict=True):
            assert (type(a), a.dtype, a.shape, a.stride()) == (type(b), b.dtype, b.shape, b.stride())
            x, y = torch.from_numpy(a.numpy()), torch.from_numpy(b.numpy())
            if isinstance(a, TensorMask):
                assert not masks or torch.equal(x, y)
            elif isinstance(a, TensorImageBase):
                differences.append(((x - y).abs() * 255).round().flatten())
            elif isinstance(a, TensorPoint):
                assert torch.allclose(x, y, rtol=0, atol=point_tolerance, equal_nan=True)
                assert point_tolerance or repr(vars(a)) == repr(vars(b))
            else:
                assert torch.equal(x, y)
    return torch.cat(differences)
