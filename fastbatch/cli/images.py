"""Finding, checking and splitting the images to train on."""

import os
import random
import unicodedata
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

from fastbatch import resources

EXTENSIONS = frozenset(
    {".bmp", ".gif", ".jfif", ".jpe", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)
VALID_SHARE = 0.2

#: An image, as a path or an array, and its class.
Item = tuple[Any, str]


class InputError(Exception):
    """An argument or a file that the command cannot use. Its message is shown without a traceback."""


@dataclass(frozen=True)
class Split:
    """The training and validation items."""

    train: list[Item]
    valid: list[Item]

    @property
    def classes(self) -> list[str]:
        """The classes of the training items, sorted."""
        return sorted({label for _, label in self.train})


def digits(seed: int, colour: bool) -> Split:
    """Return scikit-learn's 1,797 handwritten digits as 8×8 images: grey, or in `colour` for a pretrained model."""
    data = load_digits()
    pixels = np.round(data.images * 255 / 16).astype(np.uint8)
    pixels = pixels[..., None].repeat(3, axis=-1) if colour else pixels
    return _hold_out(list(zip(pixels, map(str, data.target), strict=True)), seed)


def from_folder(folder: Path, seed: int) -> Split:
    """Return the images in the class subfolders of `folder`, or of its train/ and valid/."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder." if folder.exists() else f"The folder {folder} does not exist.")
    named = {path.name.lower(): path for path in _subfolders(folder)}
    train = next((named[name] for name in ("train", "training") if name in named and _subfolders(named[name])), None)
    valid = next((named[name] for name in ("valid", "val", "validation") if name in named), None)
    items = _labelled(train or folder)
    split = Split(items, _labelled(valid)) if train and valid else _hold_out(items, seed)
    if len(split.classes) < 2:
        raise InputError(
            f"{train or folder} has only the class {split.classes[0]!r}. Give it a subfolder for each of two or more."
        )
    if unknown := sorted({label for _, label in split.valid} - set(split.classes)):
        raise InputError(f"{valid} has the class {unknown[0]!r}, and {train} has no images of it.")
    if not split.valid:
        raise InputError(f"{folder} has too few images to hold some out for validation. Give a class at least two.")
    with ThreadPoolExecutor(resources.cpu_count()) as pool:
        if faults := [fault for fault in pool.map(_fault, (path for path, _ in split.train + split.valid)) if fault]:
            more = f" So are {len(faults) - 1} more." if faults[1:] else ""
            raise InputError(f"{faults[0]}{more} Repair or remove {'them' if more else 'it'}.")
    return split


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and not _is_hidden(path.name))


def _images_under(folder: Path) -> Iterator[Path]:
    visited = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        visited.add(os.path.realpath(parent))
        folders[:] = [f for f in folders if not _is_hidden(f) and os.path.realpath(Path(parent, f)) not in visited]
        yield from (Path(parent, n) for n in names if not _is_hidden(n) and Path(n).suffix.lower() in EXTENSIONS)


def _labelled(folder: Path) -> list[Item]:
    # macOS and others spell accents differently, and train/ and valid/ may have come from both.
    classes = [(sub, unicodedata.normalize("NFC", sub.name)) for sub in _subfolders(folder)]
    items = [(path, label) for sub, label in classes for path in sorted(_images_under(sub))]
    if not items:
        raise InputError(
            f"{folder} has no images in class subfolders. Arrange them as {folder / 'CLASS' / 'IMAGE.jpg'}."
        )
    return items


def _hold_out(items: list[Item], seed: int) -> Split:
    """Hold out a fifth of each class for validation, so that no class is missing from training."""
    by_class: dict[str, list[Item]] = {}
    for item in items:
        by_class.setdefault(item[1], []).append(item)
    split, shuffler = Split([], []), random.Random(seed)
    for members in by_class.values():
        shuffler.shuffle(members)
        held = max(round(VALID_SHARE * len(members)), len(members) > 1)
        split.valid.extend(members[:held])
        split.train.extend(members[held:])
    return split


def _fault(path: Path) -> str | None:
    """Return what is wrong with an image's header, if anything. Other damage is reported when the image is loaded."""
    try:
        with Image.open(path):
            return None
    except Image.DecompressionBombError as error:
        reason = str(error)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or "it is not in a known image format"
    return f"The image {path} is unreadable: {reason}."
