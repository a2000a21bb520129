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
from fastbatch.data.item_pipeline import ItemPipeline, is_deterministic
from fastbatch.data.sources import Source, stock

#: The mode in which each kind of image is opened, and the tensor that it becomes.
_KINDS = {PILImage: ("RGB", TensorImage), PILImageBW: ("L", TensorImageBW)}


class NotCoveredError(Exception):
    """The pipeline is not the standard one. The message says what differs."""


def fast_pipeline(source: Source) -> ItemPipeline:
    """The recipe that gives the items of `source` without Pillow's resizing."""
    dl = source.dl
    if not source.loads_by_key() or not stock.inherits(dl, DataLoader, "create_item"):
        raise NotCoveredError(f"a {type(dl).__name__} makes its items in its own way")
    opener = _Opener(dl.dataset)
    finisher = _Finisher(dl.after_item, opener.kind)
    fixed = all(is_deterministic(tfm, finisher.split_idx) for tfm in finisher.tfms)
    return ItemPipeline(opener, [finisher]) if fixed else ItemPipeline(opener, fresh=[finisher])


def _name(tfm: Any) -> str:
    return str(getattr(stock.wrapped_function(tfm) or tfm, "__qualname__", type(tfm).__name__))


class _Opener:
    """`dataset[key]`, with `Pixels` in place of an image that was read from a file of a covered kind."""

    def __init__(self, dataset: Any) -> None:
        if not isinstance(dataset, Datasets) or not stock.inherits(dataset, Datasets, "__getitem__"):
            raise NotCoveredError(f"the dataset is a {type(dataset).__name__}, and not the Datasets of a DataBlock")
        self.images, *self.others = dataset.tls
        tfms = stock.transforms(self.images.tfms)
        if type(self.images) is not TfmdLists or not tfms:
            raise NotCoveredError("the first block is not an ImageBlock")
        *self.getters, self.create = tfms
        kind = next((kind for kind in _KINDS if stock.wrapped_function(self.create) == kind.create), None)
        if (
            kind is None
            or self.create.split_idx is not None
            or compat.open_arguments(kind) != {"mode": _KINDS[kind][0]}
        ):
            raise NotCoveredError(f"the first block ends in {_name(self.create)}, and not in fastai's PILImage.create")
        self.kind = kind
        for column in self.others:
            made = (getattr(column, "types", None) or [None])[-1]
            if isinstance(made, type) and issubclass(made, Image.Image | TensorPoint):
                raise NotCoveredError(f"another block makes a {made.__name__}, which is resized along with the image")

    def __call__(self, key: int) -> tuple[Any, ...]:
        split_idx = self.images.tfms.split_idx
        file = compose_tfms(L(self.images.items, use_list=None)[key], self.getters, split_idx=split_idx)
        pixels = None
        if isinstance(file, str | PathLike):
            with open(file, "rb", buffering=0) as opened:
                pixels = decode(opened.read(), _KINDS[self.kind][0])
        return self.create(file) if pixels is None else pixels, *(column[key] for column in self.others)


class _Finisher:
    """`after_item`, for what `_Opener` gives."""

    def __init__(self, after_item: Any, kind: type) -> None:
        self.tfms, self.kind = stock.transforms(after_item), kind
        sample = kind(Image.new(_KINDS[kind][0], (1, 1)))
        allowed: tuple[type, ...] = (Resize, RandomResizedCrop, ToTensor)
        for tfm in self.tfms:
            own_draws = "before_call" in vars(tfm) and not stock.inherits(tfm, type(tfm), "before_call")
            if type(tfm) not in allowed or tfm.split_idx is not None or own_draws:
                raise NotCoveredError(f"{_name(tfm)} is among the item transforms")
            if not all(f.__module__.startswith("fastai.") for f in stock.encoders(tfm, sample)):
                raise NotCoveredError(f"{_name(tfm)} has been given another `encodes` for images")
            allowed = () if type(tfm) is ToTensor else (ToTensor,)
        if allowed or type(after_item) is not Pipeline:
            raise NotCoveredError("the item transforms do not end in ToTensor")
        self.split_idx: int | None = after_item.split_idx
        self._resizers: list[tuple[Any, Callable[..., Pixels]]] = [
            (tfm, stock.encoders(tfm, sample)[0]) for tfm in self.tfms[:-1]
        ]
        self._left_alone = changes.Memo()

    def __call__(self, item: tuple[Any, ...]) -> Any:
        image, *others = item
        if not isinstance(image, Pixels) or not all(map(self._is_left_alone, others)):
            image = self.kind(image.image()) if isinstance(image, Pixels) else image
            return compose_tfms((image, *others), self.tfms, split_idx=self.split_idx)
        for tfm, encodes in self._resizers:
            tfm.before_call(image, self.split_idx)
            image = encodes(tfm, image)
        return compat.retyped(image.tensor(), _KINDS[self.kind][1]), *others

    def _is_left_alone(self, value: Any) -> bool:
        if type(value) not in self._left_alone:
            self._left_alone[type(value)] = stock.leave_alone(self.tfms, value)
        return bool(self._left_alone[type(value)])
