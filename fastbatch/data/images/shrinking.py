"""The item transform behind `presize`. Exports hold a copy of this file, so it imports nothing of fastbatch."""

import math
from numbers import Integral, Number
from typing import Any

import numpy as np
import torch
from fastai.torch_core import TensorCategory
from fastai.vision.core import PILImage, PILMask, TensorPoint
from fasttransform import Transform
from PIL import Image

Pair = tuple[int, int]  # (x, y), as in Pillow and fastai


class Presize(Transform):
    """Shrinks each image and mask of an item to a shorter side of `presize`, and scales its points and boxes along."""

    order = -1_000_000  # before every other item transform
    deterministic = True
    scaler: Any = None  # the loader's `PointScaler`, which tells in what form points are given
    sees_scale: str | None = None  # what shows the image at its shrunk size, unless a resize comes first
    users_code = False  # that is a transform of the user's, which may relate any number to the image's size
    centres = False  # a square `Resize` comes first, which in validation crops or pads both ends alike
    max_sz: int | None = None  # of a `RatioResize` that comes first

    def __init__(self, presize: int) -> None:
        super().__init__()
        self.presize = presize

    def __repr__(self) -> str:
        return self.name

    @property
    def name(self) -> str:
        return f"Presize({self.presize})"

    def __call__(self, item: Any, split_idx: int | None = None) -> Any:
        parts = _parts(item)
        sizes = [size for part in parts if (size := _full_size(part)) is not None]
        if not sizes:
            found = ", ".join(type(part).__name__ for part in parts)
            raise self._error(
                f"an item holds no PILImage, only: {found}. Open images with ImageBlock or PILImage.create"
            )
        if max(map(min, sizes)) <= self.presize:
            return item
        if self.sees_scale and len(set(sizes)) > 1:
            raise self._error(
                f"the images of an item differ in size, so each would shrink by another factor, and {self.sees_scale} "
                "would see that. Make Resize or RandomResizedCrop the first item transform"
            )
        shrunk, size = [], sizes[0]
        for part in parts:
            size = _full_size(part) or size  # points belong to the last image before them, as in `PointScaler`
            shrunk.append(self._shrunk(part, size))
        return _rebuilt(item, shrunk)

    def shrunk_size(self, size: Pair) -> Pair:
        """Return the size to shrink an image to. Its longer side is rounded to suit the resize that follows."""
        shorter, longer = sorted(size)
        if shorter <= self.presize:
            return size[0], size[1]
        exact = longer * self.presize / shorter
        side, other = sorted((math.floor(exact), math.floor(exact) + 1), key=lambda n: abs(n - exact))
        if self.max_sz is not None:  # it rounds down, so that a fraction of a pixel can change the batch's shape
            suits = self.presize * self.max_sz // side == shorter * self.max_sz // longer
        else:  # an odd margin would shift the image by half a pixel
            suits = not self.centres or (side - self.presize) % 2 == 0
        side = side if suits else other
        return (side, self.presize) if size[0] > size[1] else (self.presize, side)

    def _shrunk(self, part: Any, size: Pair) -> Any:
        new_size = self.shrunk_size(size)
        if isinstance(part, PILImage | PILMask):
            resample = Image.Resampling.NEAREST if isinstance(part, PILMask) else Image.Resampling.BILINEAR
            resized = part.resize(new_size, resample)
            resized.__class__ = type(part)
            return resized
        if isinstance(part, TensorPoint):
            return self._scaled_points(part, size, new_size)
        if self.sees_scale and _full_size(part) is None and not self._is_label(part):
            raise self._error(
                f"an item holds a {type(part).__name__}, which may have pixels or coordinates that cannot be scaled "
                f"along, and {self.sees_scale} would see the smaller image. Give it as a PILMask, TensorPoint or "
                "TensorBBox, or make Resize or RandomResizedCrop the first item transform"
            )
        return part

    def _scaled_points(self, points: Any, size: Pair, new_size: Pair) -> Any:
        if self.scaler is None:
            raise self._error(f"no PointScaler tells whether a {type(points).__name__} is in pixels. Add one")
        if not self.scaler.do_scale:  # they run from -1 to 1 at any size
            return points
        factors = torch.tensor([new / old for new, old in zip(new_size, size, strict=True)])
        return (points.reshape(-1, 2) * (factors.flip(0) if self.scaler.y_first else factors)).reshape(points.shape)

    def _is_label(self, part: Any) -> bool:
        """Whether `part` is a class, a text, or a lone number that nothing could take for a place in the image."""
        if part is None or isinstance(part, TensorCategory | str | Integral) or type(part).__name__ == "TensorText":
            return True
        is_array = isinstance(part, torch.Tensor | np.ndarray)
        return not self.users_code and (tuple(part.shape) in ((), (1,)) if is_array else isinstance(part, Number))

    def _error(self, problem: str) -> ValueError:
        return ValueError(f"presize={self.presize} cannot be applied: {problem}, or leave presize out.")


def _full_size(part: Any) -> Pair | None:
    """Return the size of an image before it is shrunk, which a decoder may have done already. None for all else."""
    return part.size if isinstance(part, PILImage | PILMask) else getattr(part, "full_size", None)


def _is_nested(item: Any) -> bool:
    return isinstance(item, tuple) and not hasattr(item, "_fields")  # what fastai's transforms look into


def _parts(item: Any) -> list[Any]:
    return [part for member in item for part in _parts(member)] if _is_nested(item) else [item]


def _rebuilt(item: Any, parts: list[Any]) -> Any:
    """Return `item` with the leading `parts`, which are used up, in place of its own."""
    return tuple.__new__(type(item), [_rebuilt(member, parts) for member in item]) if _is_nested(item) else parts.pop(0)
