"""Splitting the work on an item into a deterministic start, which can be cached, and the transforms after it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from fastai.data.transforms import IntToFloatTensor, Normalize, ToTensor
from fastai.vision.augment import CropPad, DihedralItem, FlipItem, RandomCrop, RandomResizedCrop, Resize, ResizeMethod
from fastai.vision.core import AddMaskCodes, BBoxLabeler, PointScaler
from fasttransform import Pipeline, Transform

from fastbatch.data.sources import stock
from fastbatch.utils.log import logger

# These are matched by exact type, since a subclass may do anything.
_NEVER_RANDOM = (ToTensor, CropPad, AddMaskCodes, BBoxLabeler, PointScaler, IntToFloatTensor, Normalize)
_CENTRED_IN_VALIDATION = (Resize, RandomResizedCrop, RandomCrop)
_DRAW_EVEN_WHEN_OFF = (FlipItem, DihedralItem)


@dataclass
class ItemPipeline:
    """Loads an item in two stages, as `finish(start(key))`. Only the result of `start` may be cached."""

    get: Callable[[Any], Any]  # from a key to the item before its transforms
    deterministic_tfms: list[Callable[[Any], Any]] = field(default_factory=list)
    remaining_tfms: list[Callable[[Any], Any]] = field(default_factory=list)  # from the first that may be random
    #: If set, `whole_batch(keys, allocate)` gives the collated items sooner. No transform draws, but `get` may.
    whole_batch: Callable[[Sequence[Any], Callable[[int], Any]], Any] | None = None
    cached_steps: list[Any] = field(default_factory=list)  # the user's own transforms behind `deterministic_tfms`

    def start(self, key: Any) -> Any:
        """Load an item, and apply the deterministic transforms."""
        return _apply(self.deterministic_tfms, self.get(key))

    def finish(self, item: Any) -> Any:
        """Apply the remaining transforms to a result of `start`."""
        return _apply(self.remaining_tfms, item)


def _apply(tfms: list[Callable[[Any], Any]], item: Any) -> Any:
    for tfm in tfms:
        item = tfm(item)
    return item


@dataclass
class _TransformCall:
    """Calls `tfm` as its fastai `Pipeline` would. `Learner.diagnose` reads `tfm` to name the time that it takes."""

    tfm: Any
    split_idx: int | None

    def __call__(self, item: Any) -> Any:
        return self.tfm(item, split_idx=self.split_idx)


def split_pipeline(get: Callable[[Any], Any], after_item: Any, steps: Mapping[int, Any] | None = None) -> ItemPipeline:
    """Return the pipeline for `after_item(get(key))`, split before the first transform that may be random.

    `steps` holds, by the id of a transform, a function to call in its place.
    """
    tfms = stock.transforms(after_item)
    if type(after_item) is not Pipeline:
        count = len(tfms) if _is_declared(after_item) else 0
        return ItemPipeline(get, tfms[:count], tfms[count:], cached_steps=tfms[:count])
    split_idx = after_item.split_idx
    # Leaving these out shifts the random numbers of later transforms, so it is only done if none of those is random.
    active = [tfm for tfm in tfms if not (type(tfm) in _DRAW_EVEN_WHEN_OFF and _is_off(tfm, split_idx))]
    if all(is_deterministic(tfm, split_idx) for tfm in active):
        tfms = active
    calls: list[Callable[[Any], Any]] = [(steps or {}).get(id(tfm)) or _TransformCall(tfm, split_idx) for tfm in tfms]
    count = len(list(takewhile(lambda tfm: is_deterministic(tfm, split_idx), tfms)))
    if count < len(tfms):
        logger.debug("Items are cached before %s, which is not known to be deterministic.", tfm_name(tfms[count]))
    return ItemPipeline(get, calls[:count], calls[count:], cached_steps=tfms[:count])


def tfm_name(tfm: Any) -> str:
    """Return the name of a transform's class, or of the function that fastai has wrapped in it."""
    return str(getattr(stock.wrapped_function(tfm) or tfm, "__qualname__", type(tfm).__name__))


def is_deterministic(tfm: Any, split_idx: int | None) -> bool:
    """Whether `tfm` is known or declared to draw no random numbers, and to give equal results for equal items."""
    if type(tfm) in _CENTRED_IN_VALIDATION:
        squishes = type(tfm) is Resize and tfm.method == ResizeMethod.Squish
        return stock.inherits(tfm, type(tfm), "before_call") and (bool(split_idx) or squishes)
    passes_items_on = _is_off(tfm, split_idx) and stock.inherits(tfm, Transform, "__call__")
    return type(tfm) in _NEVER_RANDOM or passes_items_on or _is_declared(tfm)


def _is_off(tfm: Any, split_idx: int | None) -> bool:
    """Whether `tfm` applies only to the other split, as augmentations do in validation."""
    return isinstance(tfm, Transform) and tfm.split_idx not in (None, split_idx)


def _is_declared(tfm: Any) -> bool:
    """Whether the user has set `deterministic = True` on `tfm`, or on the function that fastai has wrapped in it."""
    return any(getattr(o, "deterministic", None) is True for o in (tfm, stock.wrapped_function(tfm)))
