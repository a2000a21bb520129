"""The loaders that one would write by hand in torch, with the same random crop as `Resize`."""

import io
import math
import random
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate
from torch.utils.data import DataLoader, Dataset
from torchvision.io import ImageReadMode, decode_image, read_file

from bench.data import BS, SIDE, WORKERS, mask_of


class _Files(Dataset[tuple[Tensor, int]]):
    def __init__(self, files: list[Path]) -> None:
        self.files, self.labels = [str(file) for file in files], [int(file.parent.name) for file in files]
        self.resizes = files[0].suffix == ".jpg"

    def __len__(self) -> int:
        return len(self.files)


def _square(width: int, height: int) -> tuple[int, int, int]:
    """Return the left, top and side of a square crop that is as large as possible, at a random position."""
    side = min(width, height)
    return random.randint(0, width - side), random.randint(0, height - side), side


class PillowFiles(_Files):
    """A dataset that decodes and resizes with Pillow."""

    def __getitem__(self, i: int) -> tuple[Tensor, int]:
        image = Image.open(self.files[i]).convert("RGB")
        if self.resizes:
            left, top, side = _square(*image.size)
            image = image.resize((SIDE, SIDE), Image.Resampling.BILINEAR, (left, top, left + side, top + side))
        return torch.from_numpy(np.array(image)).permute(2, 0, 1), self.labels[i]


class TensorFiles(_Files):
    """A dataset that decodes with torchvision and resizes the bytes with torch."""

    def __init__(self, files: list[Path]) -> None:
        super().__init__(files)
        warnings.filterwarnings("ignore", ".*deprecated")

    def __getitem__(self, i: int) -> tuple[Tensor, int]:
        image = decode_image(read_file(self.files[i]), ImageReadMode.RGB)
        if self.resizes:
            left, top, side = _square(image.shape[2], image.shape[1])
            image = _resized(image, left, top, side, side)
        return image, self.labels[i]


def _resized(image: Tensor, left: int, top: int, width: int, height: int) -> Tensor:
    # Channels last, as decoded, is the layout for which torch has its fast kernel.
    crop = image.permute(1, 2, 0)[None, top : top + height, left : left + width].permute(0, 3, 1, 2)
    return interpolate(crop, (SIDE, SIDE), mode="bilinear", antialias=True)[0]


class AugmentedFiles(TensorFiles):
    """Crops with the default areas and ratios of `RandomResizedCrop`, and flips half of the images."""

    def __getitem__(self, i: int) -> tuple[Tensor, int]:
        image = decode_image(read_file(self.files[i]), ImageReadMode.RGB)
        _, full_height, full_width = image.shape
        width, height = full_width + 1, 0
        while width > full_width or height > full_height:
            area, ratio = random.uniform(0.08, 1) * full_width * full_height, (4 / 3) ** random.uniform(-1, 1)
            width, height = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        left, top = random.randint(0, full_width - width), random.randint(0, full_height - height)
        image = _resized(image, left, top, width, height)
        return image.flip(-1) if random.random() < 0.5 else image, self.labels[i]


class MaskedFiles(TensorFiles):
    """Gives each image with its mask, cropped alike."""

    def __getitem__(self, i: int) -> Any:
        image = decode_image(read_file(self.files[i]), ImageReadMode.RGB)
        mask = decode_image(read_file(str(mask_of(Path(self.files[i])))))
        left, top, side = _square(image.shape[2], image.shape[1])
        mask = interpolate(mask[None, :, top : top + side, left : left + side], (SIDE, SIDE), mode="nearest-exact")
        return _resized(image, left, top, side, side), mask[0, 0].long()


class DraftFiles(_Files):
    """Has Pillow decode a JPEG at the smallest of its reduced sizes whose sides are twice `SIDE` or more."""

    def __getitem__(self, i: int) -> tuple[Tensor, int]:
        with Image.open(self.files[i]) as opened:
            opened.draft("RGB", (2 * SIDE, 2 * SIDE))
            image = torch.from_numpy(np.array(opened)).permute(2, 0, 1)
        left, top, side = _square(image.shape[2], image.shape[1])
        return _resized(image, left, top, side, side), self.labels[i]


def decoders() -> dict[str, Callable[[bytes], Any]]:
    """Return the installed JPEG decoders by name. Each takes a file's bytes and returns an array."""
    found: dict[str, Callable[[bytes], Any]] = {
        "Pillow": lambda content: np.asarray(Image.open(io.BytesIO(content))),
        "torchvision": lambda content: decode_image(torch.frombuffer(bytearray(content), dtype=torch.uint8)),
    }
    with suppress(ImportError):
        import simplejpeg

        found["simplejpeg"] = simplejpeg.decode_jpeg
    return found


def torch_loader(dataset: Dataset[Any], bs: int = BS, workers: int = WORKERS) -> DataLoader[Any]:
    """Return a loader with persistent workers. This process gets one thread, so that it leaves them the cores."""
    torch.set_num_threads(1)
    return DataLoader(dataset, bs, shuffle=True, drop_last=True, num_workers=workers, persistent_workers=workers > 0)
