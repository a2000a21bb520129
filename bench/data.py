"""The benchmark's data, made from scikit-learn's two photographs and from random numbers."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from fastai.data.block import CategoryBlock, DataBlock
from fastai.data.core import Datasets
from fastai.data.transforms import IndexSplitter, Normalize, parent_label
from fastai.tabular.core import Categorify
from fastai.tabular.data import TabularDataLoaders
from fastai.text.data import LMDataLoader, Numericalize
from fastai.vision.augment import Resize
from fastai.vision.data import ImageBlock, MaskBlock
from PIL import Image, ImageFilter
from sklearn.datasets import load_sample_images

BS, WORKERS, SIDE = 64, 2, 224
CODES = 8  # classes in a mask


def photos(folder: Path, n: int) -> list[Path]:
    """Return the paths of `n` JPEGs of 500×375 pixels."""
    return _crops(folder / "photos", n, (500, 375), "jpg")


def small(folder: Path, n: int) -> list[Path]:
    """Return the paths of `n` PNGs of 32×32 pixels."""
    return _crops(folder / "small", n, (32, 32), "png")


def phone_photos(folder: Path, n: int) -> list[Path]:
    """Return the paths of `n` JPEGs of 4032×3024 pixels, with enough noise to be as large as a phone's files."""
    files = [folder / "phone" / str(i % 2) / f"{i}.jpg" for i in range(n)]
    noise = np.random.default_rng(0).normal(0, 4, (3024, 4032, 1)).astype(np.int16)
    for file, small_file in zip(files, photos(folder, n), strict=True):
        if not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            enlarged = np.asarray(Image.open(small_file).resize((4032, 3024), Image.Resampling.BICUBIC))
            Image.fromarray((enlarged + noise).clip(0, 255).astype(np.uint8)).save(file, quality=90)
    return files


def masked_photos(folder: Path, n: int) -> list[Path]:
    """Return the paths of `n` photos, each with a mask of `CODES` classes at `mask_of(path)`."""
    files = photos(folder, n)
    for file in files:
        if not mask_of(file).exists():
            blurred = Image.open(file).convert("L").filter(ImageFilter.BoxBlur(8))
            blurred.point(lambda grey: grey * CODES // 256).save(mask_of(file))
    return files


def mask_of(file: Path) -> Path:
    return file.with_suffix(".png")


def _crops(folder: Path, n: int, size: tuple[int, int], suffix: str) -> list[Path]:
    """Write `n` random crops at Pillow's default settings, in a class folder for each photograph."""
    originals = [Image.fromarray(pixels) for pixels in load_sample_images().images]
    files = [folder / str(i % 2) / f"{i}.{suffix}" for i in range(n)]
    for i, file in enumerate(files):
        if not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            original = originals[i % 2]
            left, top = np.random.default_rng(i).integers(np.subtract(original.size, size)).tolist()
            original.crop((left, top, left + size[0], top + size[1])).save(file)
    return files


def image_dls(files: list[Path], n_valid: int = 2, item_tfms: Any = None, **options: Any) -> Any:
    """Return stock loaders, by default with `Resize(224)` for photos. The last files are for validation."""
    block = DataBlock(
        (ImageBlock, CategoryBlock),
        get_y=parent_label,
        splitter=IndexSplitter(range(len(files) - n_valid, len(files))),
        item_tfms=item_tfms or (Resize(SIDE) if files[0].suffix == ".jpg" else None),
    )
    return block.dataloaders(files, **{"bs": BS, "num_workers": WORKERS, "device": "cpu", **options})


def segmentation_dls(files: list[Path]) -> Any:
    """Return stock loaders of photos and their masks, with `Resize(224)` and no workers."""
    block = DataBlock(
        (ImageBlock, MaskBlock(list(map(str, range(CODES))))),
        get_y=mask_of,
        splitter=IndexSplitter(range(len(files) - 2, len(files))),
        item_tfms=Resize(SIDE),
    )
    return block.dataloaders(files, bs=BS, num_workers=0, device="cpu")


def tabular_dls(n: int, device: str = "cpu") -> Any:
    """Return stock loaders of `n` training and `n / 4` validation rows, with 6 categorical and 8 float columns."""
    generator, total = np.random.default_rng(0), n + n // 4
    cats = {f"cat{i}": generator.integers(20, size=total) for i in range(6)}
    conts = {f"cont{i}": generator.normal(size=total) for i in range(8)}
    frame = pd.DataFrame({**cats, **conts, "label": np.where(conts["cont0"] > 0, "yes", "no")})
    columns = {"cat_names": list(cats), "cont_names": list(conts), "y_names": "label"}
    return TabularDataLoaders.from_df(
        frame, procs=[Categorify, Normalize], valid_idx=list(range(n, total)), bs=BS, device=device, **columns
    )


def language_dls(documents: int) -> Any:
    """Return stock loaders of tokenised documents, 300 words long on average."""
    generator, words = np.random.default_rng(0), np.array([f"word{i}" for i in range(5000)], object)
    texts = [generator.choice(words, generator.integers(50, 550)).tolist() for _ in range(documents + 10)]
    splits = [list(range(documents)), list(range(documents, len(texts)))]
    datasets = Datasets(texts, [[Numericalize()]], splits=splits, dl_type=LMDataLoader)
    return datasets.dataloaders(bs=BS, seq_len=72, device="cpu")
