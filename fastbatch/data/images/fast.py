"""Running fastai's standard item transforms on `Pixels`, with fastai's own random draws."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

from fastai.data.transforms import ToTensor
from fastai.vision.augment import (
    CropPad,
    DihedralItem,
    FlipItem,
    RandomCrop,
    RandomResizedCrop,
    RandTransform,
    RatioResize,
    Resize,
)
from fastai.vision.core import AddMaskCodes, BBoxLabeler, PILMask, PointScaler
from fasttransform import Pipeline, Transform
from PIL import Image

from fastbatch.data import memory_reuse
from fastbatch.data.images.opener import NotCoveredError, Opener, as_images
from fastbatch.data.images.pixels import MODES, Array, Pixels, stacked
from fastbatch.data.images.shrinking import Presize
from fastbatch.data.item_pipeline import ItemPipeline, split_pipeline, tfm_name
from fastbatch.data.sources import Source, stock
from fastbatch.utils.log import logger

# These are matched by exact type, since a subclass may do anything.
_COVERED = (
    *(Resize, RandomResizedCrop, RatioResize, CropPad, RandomCrop, FlipItem, DihedralItem),
    *(PointScaler, AddMaskCodes, BBoxLabeler, ToTensor),
)
_SAMPLES = {kind: kind(Image.new(mode, (1, 1))) for kind, mode in MODES.items()}


def fast_pipeline(source: Source) -> ItemPipeline:
    """Return a pipeline that gives the items of `source` without Pillow images, or raise `NotCoveredError`."""
    opener, after_item = Opener(source), source.dl.after_item
    tfms = stock.transforms(after_item)
    last = next((i for i, tfm in enumerate(tfms) if type(tfm) is ToTensor and tfm.split_idx is None), None)
    # Those after `ToTensor` get tensors, and may be anything.
    steps = {
        id(tfm): _Step(tfm, after_item)
        for tfm in tfms[: None if last is None else last + 1]
        if type(tfm) is not Presize
    }
    if last is None or type(after_item) is not Pipeline:
        raise NotCoveredError("ToTensor is not among the item transforms")
    replaced = [*(column.create for column in opener.images), *(step.replaced for step in steps.values())]
    logger.debug("fast_images replaces %s.", ", ".join(map(tfm_name, replaced)))
    pipeline = split_pipeline(opener, after_item, steps)
    if not pipeline.remaining_tfms and last == len(tfms) - 1 and stock.only_stacks(source.dl):
        *others, to_tensor = pipeline.deterministic_tfms
        pipeline.whole_batch = partial(_whole_batch, ItemPipeline(opener, others), to_tensor, source)
    return pipeline


def _whole_batch(
    start: ItemPipeline, to_tensor: Any, source: Source, keys: Sequence[int], allocate: Callable[[int], Array]
) -> Any:
    """Copy the images of `keys` straight into their batch. A tensor for each costs half as much as a small decode."""
    items = list(map(start.start, keys))
    images = stacked([item[0] for item in items], allocate)
    if images is None:
        return source.collate(list(map(to_tensor, items)))
    others = [to_tensor(item[1:]) for item in items]
    return (images, *(memory_reuse.stack_targets(others) or source.collate(others))) if others[0] else (images,)


def presized_pipeline(source: Source) -> ItemPipeline | None:
    """Return a pipeline that only decodes in our way, or None if `Presize` has to shrink what fastai has decoded."""
    with suppress(NotCoveredError):
        pipeline = split_pipeline(Opener(source, with_info=True), source.dl.after_item)
        pipeline.deterministic_tfms.insert(1, as_images)  # after `Presize`, which needs the sizes of the files
        return pipeline
    logger.debug("presize shrinks images after they are decoded: they do not come from the files of an ImageBlock.")
    return None


class _Step:
    """Replaces one item transform. Parts of an item that are not `Pixels` go through the transform as usual."""

    def __init__(self, tfm: Any, after_item: Any) -> None:
        own = vars(tfm) if type(tfm) in _COVERED else None
        if (
            own is None
            or "encodes" in own
            or ("before_call" in own and not stock.inherits(tfm, type(tfm), "before_call"))
        ):
            raise NotCoveredError(f"{tfm_name(tfm)} is among the item transforms")
        if not all(f.__module__.startswith("fastai.") for sample in _SAMPLES.values() for f in _encoders(tfm, sample)):
            raise NotCoveredError(f"{tfm_name(tfm)} has been given another `encodes` for images")
        self.replaced, self.split_idx, self.draws = (
            tfm,
            getattr(after_item, "split_idx", None),
            isinstance(tfm, RandTransform),
        )
        self._functions: dict[Any, Any] = {}  # by the type of a part, what to apply to it, if anything

    def __call__(self, item: tuple[Any, ...]) -> tuple[Any, ...]:
        tfm = self.replaced
        if self.draws:
            tfm.before_call(item, self.split_idx)
            if not tfm.do:
                return item
        if tfm.split_idx is not None and tfm.split_idx != self.split_idx:
            return item
        parts = []
        for part in item:
            key = (Pixels, part.kind) if type(part) is Pixels else type(part)
            if key not in self._functions:
                self._functions[key] = self._function_for(part)
            parts.append(part if (function := self._functions[key]) is None else function(part))
        return tuple(parts)

    def _function_for(self, part: Any) -> Callable[[Any], Any] | None:
        tfm = self.replaced
        if type(part) is not Pixels:
            acts = isinstance(part, tuple) or _encoders(tfm, part)
            return partial(Transform.__call__, tfm, split_idx=self.split_idx) if acts else None
        if type(tfm) is ToTensor:
            return Pixels.tensor
        if type(tfm) is RatioResize:
            return partial(_ratio_resized, tfm)
        found = _encoders(tfm, _SAMPLES[part.kind])
        return partial(_encoded, found[0], tfm) if found else None


def _encoders(tfm: Any, value: Any) -> list[Any]:
    return stock.encoders(tfm, value) if hasattr(type(tfm), "encodes") else []


def _encoded(encodes: Callable[[Any, Pixels], Pixels], tfm: Any, pixels: Pixels) -> Pixels:
    """Call one of fastai's `encodes`. It cannot tell that `pixels` are a mask, so it gets their filter as `mode`."""
    if pixels.kind is PILMask and hasattr(tfm, "mode_mask"):
        tfm = SimpleNamespace(**{**vars(tfm), "mode": tfm.mode_mask})
    return encodes(tfm, pixels)


def _ratio_resized(tfm: Any, pixels: Pixels) -> Pixels:
    """Do as `RatioResize`, which makes a `Resize` for each image and runs it as in training, draws and all."""
    width, height = pixels.size
    resize = Resize(
        tuple(int(side * tfm.max_sz / max(width, height)) for side in (height, width)), resamples=tfm.resamples
    )
    resize.before_call(pixels, None)
    return _encoded(_encoders(resize, _SAMPLES[pixels.kind])[0], resize, pixels)
