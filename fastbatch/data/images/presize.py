"""Putting `Presize` into a stock loader's item transforms.

There, everything that loads an item sees it: a pass, `show_batch`, a checkpoint's comparison, and an export.
"""

import inspect
from copy import copy
from functools import cache
from types import NoneType
from typing import Any

from fastai.data.transforms import ToTensor
from fastai.vision.augment import CropPad, DihedralItem, FlipItem, RandomCrop, RandomResizedCrop, RatioResize, Resize
from fastai.vision.core import AddMaskCodes, BBoxLabeler, PointScaler
from fastcore.foundation import L
from fasttransform import Pipeline

from fastbatch.data.images import shrinking
from fastbatch.data.images.shrinking import Presize
from fastbatch.data.item_pipeline import tfm_name
from fastbatch.data.sources import Source, stock

#: These give the same result, up to rounding, whether the image has been shrunk before them or is shrunk after them.
_IGNORE_SCALE = (FlipItem, DihedralItem, PointScaler, AddMaskCodes, BBoxLabeler)
_RESIZES = (Resize, RandomResizedCrop, RatioResize)
_KEEP_SCALE = (CropPad, RandomCrop, ToTensor)


def is_presize(tfm: Any) -> bool:
    """Whether `tfm` is a `Presize`, or an export's copy of one."""
    return type(tfm).__name__ == Presize.__name__ and "presize" in vars(tfm)


def presize_tfm(dl: Any) -> Any:
    """Return the `Presize` among a stock loader's item transforms, or None."""
    return next(filter(is_presize, stock.transforms(dl.after_item)), None)


def presize_of(dl: Any) -> int | None:
    """Return the `presize` that a stock loader's item transforms hold, as those of an export do."""
    return None if (tfm := presize_tfm(dl)) is None else int(tfm.presize)


def check(source: Source, presize: int | None) -> None:
    """Raise a `ValueError` if `presize` could not reach the items of `source`. `Presize` checks each item itself."""
    if presize is not None and (reason := why_not(source)) is not None:
        raise ValueError(
            f"presize={presize} cannot be applied: {reason}. It needs a fastai loader whose items hold a PILImage, as "
            "from ImageBlock. Shrink the images in your own code, or leave presize out."
        )


def why_not(source: Source) -> str | None:
    """Return the reason why `presize` cannot reach the items of `source`, or None."""
    dl = source.dl
    if not source.loads_by_key():
        return f"this {type(dl).__name__} does not load its items one by one, by index"
    if type(dl.after_item) is not Pipeline or not _own_transforms(dl):
        return "the loader has no pipeline of item transforms, so its dataset gives finished items"
    return None


def install(dl: Any, presize: int | None, kind: type = Presize) -> None:
    """Make a `Presize` the first item transform of a stock loader, or with None take it out."""
    if type(dl.after_item) is not Pipeline or (presize is None and presize_of(dl) is None):
        return
    wanted = []
    if presize is not None:
        tfms = _own_transforms(dl)
        scaler = next((tfm for tfm in tfms if isinstance(tfm, PointScaler)), None)
        settings = {"presize": presize, "scaler": scaler, "sees_scale": _what_sees_scale(tfms)}
        resize = _first_with_scale(tfms)
        settings["users_code"] = type(resize) not in (*_RESIZES, *_KEEP_SCALE, NoneType)
        settings["centres"] = type(resize) is Resize and resize.method != "squish" and len(set(resize.size)) == 1
        settings["max_sz"] = resize.max_sz if type(resize) is RatioResize else None
        first = dl.after_item.fs[0]
        if type(first) is kind and all(getattr(first, name) == value for name, value in settings.items()):
            return
        wanted.append(kind(presize))
        vars(wanted[0]).update(settings)
    dl.after_item = copy(dl.after_item)  # another loader may have the same pipeline
    vars(dl.after_item).pop("presize", None)  # a new pipeline also keeps each transform under the name of its class
    dl.after_item.fs = L([*wanted, *(tfm for tfm in dl.after_item.fs if not is_presize(tfm))])


def prepare_export(dl: Any) -> None:
    """Have a stock loader go on shrinking its images where fastbatch is not installed."""
    if (presize := presize_of(dl)) is not None:
        install(dl, presize, _standalone_presize())


@cache
def _standalone_presize() -> Any:
    """Return a copy of `Presize` that is pickled with its code, as if the user's script had defined it."""
    names: dict[str, Any] = {"__name__": "__main__"}
    exec(compile(inspect.getsource(shrinking), "<export>", "exec"), names)
    return names[Presize.__name__]


def _own_transforms(dl: Any) -> list[Any]:
    return [tfm for tfm in stock.transforms(dl.after_item) if not is_presize(tfm)]


def _first_with_scale(tfms: list[Any]) -> Any:
    return next((tfm for tfm in tfms if type(tfm) not in _IGNORE_SCALE), None)


def _what_sees_scale(tfms: list[Any]) -> str | None:
    """Name what would get a smaller image because of `presize`. None if one of fastai's resizes hides that."""
    first = _first_with_scale(tfms)
    if type(first) in _RESIZES and first.split_idx is None:
        return None
    return "the model" if first is None or type(first) is ToTensor else tfm_name(first)


def enlarging_resize(dl: Any, presize: int) -> str | None:
    """Name the first item transform if it would enlarge every image that `presize` has shrunk."""
    first = _first_with_scale(_own_transforms(dl))
    enlarges = type(first) in (Resize, RandomResizedCrop) and min(first.size) > presize
    return f"{tfm_name(first)} to {'×'.join(map(str, first.size))}" if enlarges else None


def resized_side(source: Source) -> int | None:
    """Return the longest side that the item transforms resize to, if `presize` would change no more than sharpness."""
    if why_not(source) is not None or _what_sees_scale(tfms := _own_transforms(source.dl)) is not None:
        return None
    resize = _first_with_scale(tfms)
    return int(resize.max_sz if type(resize) is RatioResize else max(resize.size))
