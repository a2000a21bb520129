"""Folders of images for the command."""

import zlib
from pathlib import Path

import numpy as np
from PIL import Image

from fastbatch.cli import images
from fastbatch.cli.main import build_parser

#: Flags for a quick fit.
TINY = ["--arch", "test_resnet", "--size", "16", "--epochs", "1", "--workers", "0"]


def picture(file):
    """Write a noisy image whose colour depends on its folder's name."""
    file = Path(file)
    file.parent.mkdir(parents=True, exist_ok=True)
    colour = np.random.default_rng(zlib.crc32(file.parent.name.encode())).integers(0, 150, 3)
    noise = np.random.default_rng(zlib.crc32(bytes(file))).integers(0, 100, (20, 24, 3))
    Image.fromarray((colour + noise).astype(np.uint8)).save(file)
    return file


def pictures(*folders, n=10, suffix="jpg"):
    return [picture(Path(folder, f"{Path(folder).name[:3]}{i}.{suffix}")) for folder in folders for i in range(n)]


def files(folder):
    return sorted(Path(folder).iterdir())


def split_of(*arguments):
    """What `fastbatch finetune ARGUMENTS` would train on."""
    return images.from_folder(build_parser().parse_args(["finetune", *map(str, arguments)]))
