"""Loading the items of a `Datasets` with our own decoder in place of fastai's `PILImage.create`."""

from collections.abc import Callable
from contextlib import suppress
from os import PathLike
from statistics import median_low
from typing import Any

from fastai.data.core import Datasets, TfmdLists
from fastai.data.load import DataLoader
from fastai.vision import core as vision_core
from fastai.vision.core import PILBase
from fasttransform import Pipeline
from PIL import Image

from fastbatch import compat
from fastbatch.data.columns import column_reader
from fastbatch.data.images.decoding import decode, from_image
from fastbatch.data.images.pixels import MODES, Pixels
from fastbatch.data.images.presize import presize_tfm
from fastbatch.data.images.shrinking import Presize
from fastbatch.data.item_pipeline import tfm_name
from fastbatch.data.sources import Source, stock
from fastbatch.utils.log import LogOnce
from fastbatch.utils.packages import is_fastai_function


class NotCoveredError(Exception):
    """The pipeline is not made of fastai's standard parts. The message says what differs."""


class Opener:
    """Replaces `dataset[key]`. An image from a file or from Pillow is given as `Pixels`, shrunk for a `Presize`."""

    def __init__(self, source: Source, with_info: bool = False) -> None:
        dl, dataset = source.dl, source.dl.dataset
        if not source.loads_by_key() or not stock.inherits(dl, DataLoader, "create_item"):
            raise NotCoveredError(f"a {type(dl).__name__} makes its items in its own way")
        if not isinstance(dataset, Datasets) or not stock.inherits(dataset, Datasets, "__getitem__"):
            raise NotCoveredError(f"the dataset is a {type(dataset).__name__}, and not the Datasets of a DataBlock")
        for name in ("load_image", "image2tensor"):
            if not is_fastai_function(getattr(vision_core, name)):
                raise NotCoveredError(f"fastai's {name} has been replaced")
        presize = presize_tfm(dl)
        self.columns: list[Callable[[int], Any]] = [
            column_reader(tl) if (kind := _opened_kind(tl)) is None else _ImageColumn(tl, kind, presize, with_info)
            for tl in dataset.tls
        ]
        self.images = [column for column in self.columns if isinstance(column, _ImageColumn)]
        # `test_dl` leaves a column no transforms if its items are images already.
        if not self.images and (tfms := stock.transforms(getattr(dataset.tls[0], "tfms", Pipeline()))):
            raise NotCoveredError(f"the first block ends in {tfm_name(tfms[-1])}, and not in fastai's PILImage.create")

    def __call__(self, key: int) -> tuple[Any, ...]:
        return tuple([column(key) for column in self.columns])


def as_images(item: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return `item` with Pillow images in place of its `Pixels`."""
    return tuple([part.image() if type(part) is Pixels else part for part in item])


class _ImageColumn:
    """Replaces `tl[key]` for a column whose last transform is `kind.create`."""

    def __init__(self, tl: Any, kind: type, presize: Presize | None, with_info: bool) -> None:
        self.read, self.create = column_reader(tl, count=-1), stock.transforms(tl.tfms)[-1]
        self.kind, self.presize, self.with_info = kind, presize, with_info
        self._log_once = LogOnce()

    def __call__(self, key: int) -> Any:
        data = given = self.read(key)
        if isinstance(given, Image.Image) and given.mode == MODES[self.kind] and not self.with_info:
            return from_image(given, self.kind, self.presize)
        if isinstance(given, str | PathLike):
            with open(given, "rb", buffering=0) as file:
                data = file.read()
        if isinstance(data, bytes) and (pixels := decode(data, self.kind, self.presize, self.with_info)) is not None:
            return pixels
        reason = "it is not an intact file of an 8-bit RGB, grey or palette image"
        self._log_once.debug("Leaving item %s, and others like it, to fastai: %s.", key, reason)
        return self.create(given)


def _opened_kind(tl: Any) -> type | None:
    """Return fastai's class of image whose own `create` is the last transform of a column, or None."""
    tfms = stock.transforms(tl.tfms) if type(tl) is TfmdLists else []
    if not tfms or tfms[-1].split_idx is not None:
        return None
    create = tfms[-1]
    while (inner := stock.wrapped_function(create)) is not None:  # each pickling wraps that of `PILMask` once more
        create = inner
    kind = getattr(create, "__self__", None)
    # By name, since cloudpickle makes a copy of the function.
    is_fastais = (getattr(create, "__module__", None), tfm_name(create)) == (PILBase.__module__, "PILBase.create")
    return kind if is_fastais and kind in MODES and compat.open_arguments(kind) == {"mode": MODES[kind]} else None


def shorter_side(source: Source) -> int | None:
    """Return the median shorter side of the first image in a few items, by their headers. None if they are no files."""
    sides = []
    with suppress(NotCoveredError):
        for column in Opener(source).images[:1]:
            for key in range(0, n := len(source.dl.dataset), max(1, n // 8)):
                if isinstance(file := column.read(key), str | PathLike):
                    with suppress(OSError), Image.open(file) as image:
                        sides.append(min(image.size))
    return median_low(sides) if sides else None
