"""Recognising fastai's standard image pipeline, and running it on arrays of bytes."""

from collections.abc import Callable
from os import PathLike
from typing import Any

from fastai.data.core import Datasets, TfmdLists
from fastai.data.load import DataLoader
from fastai.data.transforms import ToTensor
from fastai.torch_core import TensorImage, TensorImageBW
from fastai.vision.augment import RandomResizedCrop, Resize
from fastai.vision.core import PILImage, PILImageBW, TensorPoint
from fastcore.foundation import L
from fasttransform import Pipeline, compose_tfms
from PIL import Image

from fastbatch import compat
from fastbatch.data import changes
from fastbatch.data.images.pixels import Pixels, decode
from fastbatch.data.item_pipeline import ItemPipeline, is_deterministic, tfm_name
from fastbatch.data.sources import Source, stock
from fastbatch.utils.log import LogOnce, logger

#: For each class of image, the mode in which Pillow opens the file, and the type that `ToTensor` gives.
_MODES = {PILImage: "RGB", PILImageBW: "L"}
_TENSOR_TYPES = {PILImage: TensorImage, PILImageBW: TensorImageBW}


class NotCoveredError(Exception):
    """The pipeline is not the standard one. The message says what differs."""


def fast_pipeline(source: Source) -> ItemPipeline:
    """Return a pipeline that gives the items of `source` without Pillow's resizing, or raise `NotCoveredError`."""
    dl = source.dl
    if not source.loads_by_key() or not stock.inherits(dl, DataLoader, "create_item"):
        raise NotCoveredError(f"a {type(dl).__name__} makes its items in its own way")
    opener = _Opener(dl.dataset)
    finisher = _Finisher(dl.after_item, opener.kind)
    logger.debug("fast_images replaces %s.", ", ".join(map(tfm_name, [opener.create, *finisher.tfms])))
    if all(is_deterministic(tfm, finisher.split_idx) for tfm in finisher.tfms):
        return ItemPipeline(opener, deterministic_tfms=[finisher])
    return ItemPipeline(opener, remaining_tfms=[finisher])


class _Opener:
    """Replaces `dataset[key]`. It gives the image as `Pixels` if `decode` can read its file, and as usual otherwise."""

    def __init__(self, dataset: Any) -> None:
        if not isinstance(dataset, Datasets) or not stock.inherits(dataset, Datasets, "__getitem__"):
            raise NotCoveredError(f"the dataset is a {type(dataset).__name__}, and not the Datasets of a DataBlock")
        self.images, *self.others = dataset.tls
        tfms = stock.transforms(self.images.tfms)
        if type(self.images) is not TfmdLists or not tfms:
            raise NotCoveredError("the first block is not an ImageBlock")
        *self.getters, self.create = tfms
        kind = next((kind for kind in _MODES if stock.wrapped_function(self.create) == kind.create), None)
        applies_always = self.create.split_idx is None
        if kind is None or not applies_always or compat.open_arguments(kind) != {"mode": _MODES[kind]}:
            raise NotCoveredError(
                f"the first block ends in {tfm_name(self.create)}, and not in fastai's PILImage.create"
            )
        self.kind = kind
        self._log_once = LogOnce()
        for column in self.others:
            made = (getattr(column, "types", None) or [None])[-1]
            if isinstance(made, type) and issubclass(made, Image.Image | TensorPoint):
                raise NotCoveredError(f"another block makes a {made.__name__}, which is resized along with the image")

    def __call__(self, key: int) -> tuple[Any, ...]:
        split_idx = self.images.tfms.split_idx
        file = compose_tfms(L(self.images.items, use_list=None)[key], self.getters, split_idx=split_idx)
        image = None
        if isinstance(file, str | PathLike):
            with open(file, "rb", buffering=0) as opened:
                image = decode(opened.read(), _MODES[self.kind])
        if image is None:
            reason = "it is not an intact file of an 8-bit RGB, grey or palette image"
            self._log_once.debug("fast_images leaves item %s, and others like it, to fastai: %s.", key, reason)
            image = self.create(file)
        return image, *(column[key] for column in self.others)


class _Finisher:
    """Replaces `after_item` for the items of an `_Opener`. It covers at most one resize, followed by `ToTensor`."""

    def __init__(self, after_item: Any, kind: type) -> None:
        self.tfms, self.kind = stock.transforms(after_item), kind
        sample = kind(Image.new(_MODES[kind], (1, 1)))
        allowed: tuple[type, ...] = (Resize, RandomResizedCrop, ToTensor)
        for tfm in self.tfms:
            own_draws = "before_call" in vars(tfm) and not stock.inherits(tfm, type(tfm), "before_call")
            if type(tfm) not in allowed or tfm.split_idx is not None or own_draws:
                raise NotCoveredError(f"{tfm_name(tfm)} is among the item transforms")
            if not all(f.__module__.startswith("fastai.") for f in stock.encoders(tfm, sample)):
                raise NotCoveredError(f"{tfm_name(tfm)} has been given another `encodes` for images")
            allowed = () if type(tfm) is ToTensor else (ToTensor,)
        if allowed or type(after_item) is not Pipeline:
            raise NotCoveredError("the item transforms do not end in ToTensor")
        self.split_idx: int | None = after_item.split_idx
        self._resizers: list[tuple[Any, Callable[..., Pixels]]] = [
            (tfm, stock.encoders(tfm, sample)[0]) for tfm in self.tfms[:-1]
        ]
        self._left_alone = changes.Memo()  # by the type of a label

    def __call__(self, item: tuple[Any, ...]) -> Any:
        image, *others = item
        if not isinstance(image, Pixels) or not all(map(self._is_left_alone, others)):
            image = self.kind(image.image()) if isinstance(image, Pixels) else image
            return compose_tfms((image, *others), self.tfms, split_idx=self.split_idx)
        for tfm, encodes in self._resizers:
            tfm.before_call(image, self.split_idx)
            image = encodes(tfm, image)
        return compat.retyped(image.tensor(), _TENSOR_TYPES[self.kind]), *others

    def _is_left_alone(self, value: Any) -> bool:
        """Whether no transform acts on `value`. If one does, as on a bounding box, it needs the Pillow image too."""
        kind = type(value)
        if kind not in self._left_alone:
            self._left_alone[kind] = stock.pass_unchanged(self.tfms, value)
            if not self._left_alone[kind]:
                logger.debug("fast_images leaves items with a %s to fastai: a transform acts on it.", kind.__name__)
        return bool(self._left_alone[kind])
