"""Finding item transforms with which fastai itself moves points and boxes away from their place in the image."""

from typing import Any

from fastai.vision.augment import DihedralItem, FlipItem, RandomResizedCrop
from fastai.vision.core import PointScaler

from fastbatch.data.sources import stock

#: They take points to run from -1 to 1, but are sorted ahead of the `PointScaler` that makes them so.
_NEED_SCALED = (FlipItem, DihedralItem)


def misplacement(dl: Any) -> str | None:
    """Return a warning if the item transforms of a stock loader give wrong points or boxes."""
    tfms = stock.transforms(dl.after_item)
    if (at := next((i for i, tfm in enumerate(tfms) if type(tfm) is PointScaler), None)) is None:
        return None
    if tfms[at].do_scale and (early := next((tfm for tfm in tfms[:at] if type(tfm) in _NEED_SCALED), None)):
        return (
            f"fastai's {type(early).__name__} puts points and boxes in the wrong place, since it runs ahead of "
            "PointScaler. Set its `order` to 1 before you make the loaders."
        )
    if any(type(tfm) is RandomResizedCrop and tfm.val_xtra for tfm in tfms):
        return (
            "fastai's RandomResizedCrop puts points and boxes in the wrong place in validation, and presize moves "
            "them again. Pass val_xtra=0."
        )
    return None
