"""The way of an item from its key to its batch, cut at the point up to which it is the same every time."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from fastai.data.transforms import IntToFloatTensor, Normalize, ToTensor
from fastai.vision.augment import CropPad, DihedralItem, FlipItem, RandomCrop, RandomResizedCrop, Resize, ResizeMethod
from fastai.vision.core import AddMaskCodes, BBoxLabeler, PointScaler
from fasttransform import Pipeline, Transform

from fastbatch.data.sources import stock

# By exact type: a subclass may do anything.
_NEVER_RANDOM = (ToTensor, CropPad, AddMaskCodes, BBoxLabeler, PointScaler, IntToFloatTensor, Normalize)
_CENTRED_IN_VALIDATION = (Resize, RandomResizedCrop, RandomCrop)
_DRAW_EVEN_WHEN_OFF = (FlipItem, DihedralItem)


@dataclass
class ItemPipeline:
    """An item is `finish(start(key))`, and only `start` may be cached."""

    get: Callable[[Any], Any]
    fixed: list[Callable[[Any], Any]] = field(default_factory=list)
    fresh: list[Callable[[Any], Any]] = field(default_factory=list)

    def start(self, key: Any) -> Any:
        """The item as far as it is deterministic."""
        return _through(self.fixed, self.get(key))

    def finish(self, started: Any) -> Any:
        """The rest of the way."""
        return _through(self.fresh, started)


def _through(steps: list[Callable[[Any], Any]], item: Any) -> Any:
    for step in steps:
        item = step(item)
    return item


@dataclass
class _Step:
    """A transform as its pipeline calls it."""

    tfm: Any
    split_idx: int | None

    def __call__(self, item: Any) -> Any:
        return self.tfm(item, split_idx=self.split_idx)


def cut(get: Callable[[Any], Any], after_item: Any) -> ItemPipeline:
    """The recipe of `after_item(get(key))`."""
    tfms = stock.transforms(after_item)
    if type(after_item) is not Pipeline:
        return ItemPipeline(get, tfms) if _declared(after_item) else ItemPipeline(get, fresh=tfms)
    split_idx = after_item.split_idx
    # Leaving these out shifts the random numbers of later transforms, so it is only done if none of those is random.
    working = [tfm for tfm in tfms if not (type(tfm) in _DRAW_EVEN_WHEN_OFF and _is_off(tfm, split_idx))]
    if all(is_deterministic(tfm, split_idx) for tfm in working):
        tfms = working
    steps: list[Callable[[Any], Any]] = [_Step(tfm, split_idx) for tfm in tfms]
    fixed = len(list(takewhile(lambda tfm: is_deterministic(tfm, split_idx), tfms)))
    return ItemPipeline(get, steps[:fixed], steps[fixed:])


def is_deterministic(tfm: Any, split_idx: int | None) -> bool:
    """Whether `tfm` is known or declared to draw no random numbers, and to give equal results for equal items."""
    if type(tfm) in _CENTRED_IN_VALIDATION:
        squishes = type(tfm) is Resize and tfm.method == ResizeMethod.Squish
        return stock.inherits(tfm, type(tfm), "before_call") and (bool(split_idx) or squishes)
    passes_items_on = _is_off(tfm, split_idx) and stock.inherits(tfm, Transform, "__call__")
    return type(tfm) in _NEVER_RANDOM or passes_items_on or _declared(tfm)


def _is_off(tfm: Any, split_idx: int | None) -> bool:
    return isinstance(tfm, Transform) and tfm.split_idx not in (None, split_idx)


def _declared(tfm: Any) -> bool:
    """By `deterministic = True` on a transform, or on the function that fastai has wrapped in one."""
    return any(getattr(o, "deterministic", None) is True for o in (tfm, stock.wrapped_function(tfm)))
