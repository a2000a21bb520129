"""Cropping, flipping and resizing an image as an array of bytes, where fastai uses a Pillow image."""

import pickle
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from fastai.torch_core import TensorImage, TensorImageBW, TensorMask
from fastai.vision.augment import PadMode
from fastai.vision.core import PILImage, PILImageBW, PILMask
from fastcore.basics import fastuple
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate

from fastbatch import compat
from fastbatch.data.images.shrinking import Pair

Array = NDArray[np.uint8]  # height × width × channels

#: For each class of image, the mode in which Pillow opens the file, and the type that `ToTensor` gives.
MODES = {PILImage: "RGB", PILImageBW: "L", PILMask: "L"}
_TENSOR_TYPES = {PILImage: TensorImage, PILImageBW: TensorImageBW, PILMask: TensorMask}
_PADDING: dict[str, Any] = {PadMode.Zeros: "constant", PadMode.Border: "edge", PadMode.Reflection: "reflect"}
#: torch resizes bytes with a vectorised kernel on these processors. On others it has not been measured against Pillow.
_TORCH_RESIZES = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


class Pixels:
    """Stands in for a Pillow image of the class `kind` in fastai's transforms, so that they still choose the crop."""

    def __init__(
        self, array: Array, kind: type, full_size: Pair | None = None, exact: bool = True, info: Any = None
    ) -> None:
        self.array = array  # may be a view with any strides; read-only if it lies in the cache
        self.kind = kind
        self.full_size = full_size  # of the file, for `Presize`; None after a transform
        self.info = info  # for `image`, since a user's transform may read the EXIF data; not pickled
        self.exact = exact  # not resized yet. Only one resize may be torch's, or its rounding errors could add up

    def _with(self, array: Array) -> "Pixels":
        return Pixels(array, self.kind, exact=self.exact)

    @property
    def size(self) -> Pair:
        """The width and the height, as in Pillow once fastai has patched it."""
        size: Pair = tuple.__new__(fastuple, self.array.shape[1::-1])
        return size

    def flip_lr(self) -> "Pixels":
        """Return the mirror image."""
        return self._with(self.array[:, ::-1])

    def dihedral(self, k: int) -> "Pixels":
        """Return the image after Pillow's `transpose(k - 1)`, or as it is for 0."""
        array = self.array[:, ::-1] if k in (1, 3, 4, 7) else self.array
        array = array[::-1] if k in (2, 4, 5, 7) else array
        return self._with(array.swapaxes(0, 1) if k in (3, 5, 6, 7) else array)

    def crop_pad(
        self,
        sz: Pair,
        tl: Pair | None = None,
        orig_sz: Pair | None = None,
        pad_mode: str = PadMode.Zeros,
        resize_mode: int = Image.Resampling.BILINEAR,
        resize_to: Pair | None = None,
    ) -> "Pixels":
        """Return the box of size `sz` whose top left is `tl`, padded and resized as by fastai's `crop_pad`."""
        (w, h), (box_w, box_h) = self.size, sz
        if orig_sz not in (None, (w, h)) or not (box_w and box_h):  # the box was chosen for another image, or is empty
            return self._with(as_array(self.image().crop_pad(sz, tl, orig_sz, pad_mode, resize_mode, resize_to)))
        left, top = ((w - box_w) // 2, (h - box_h) // 2) if tl is None else tl
        array = self.array[max(top, 0) : top + box_h, max(left, 0) : left + box_w]
        if array.shape[:2] != (box_h, box_w):
            margins = [(max(-top, 0), max(top + box_h - h, 0)), (max(-left, 0), max(left + box_w - w, 0)), (0, 0)]
            array = np.pad(array, margins, _PADDING[pad_mode])
        if resize_to in (None, (box_w, box_h)):
            return self._with(array)
        with_torch = self.exact and self.kind is not PILMask
        return Pixels(resized(array, resize_to, resize_mode, with_torch), self.kind, exact=False)

    def tensor(self) -> Tensor:
        """Return what `ToTensor` would, with the same type and strides."""
        array = _packed(self.array)
        array = array if array.flags.writeable else array.copy()
        plain = torch.from_numpy(array[..., 0] if self.kind is PILMask else array.transpose(2, 0, 1))
        return compat.retyped(plain, _TENSOR_TYPES[self.kind])

    def image(self) -> Any:
        """Return the Pillow image that this stands in for."""
        image = self.kind(_as_image(self.array).copy() if self.array.shape[2] == 1 else _as_image(self.array))
        image.info = self.info or {}
        return image

    def __reduce__(self) -> tuple[Any, ...]:
        buffer = pickle.PickleBuffer(_packed(self.array).data)
        return _from_buffer, (buffer, self.array.shape, self.kind, self.full_size, self.exact)


def stacked(images: Sequence[Any], allocate: Callable[[int], Array]) -> Tensor | None:
    """Return the batch of the tensors of `images`, in memory from `allocate`. None unless they are `Pixels` alike."""
    forms = {(image.kind, image.array.shape) if type(image) is Pixels else None for image in images}
    if len(forms) > 1 or (form := forms.pop()) is None or form[0] is PILMask:
        return None
    kind, (height, width, channels) = form
    batch = allocate(len(images) * images[0].array.size).reshape(len(images), channels, height, width)
    for row, image in zip(batch, images, strict=True):
        np.copyto(row, image.array.transpose(2, 0, 1))
    return compat.retyped(torch.from_numpy(batch), _TENSOR_TYPES[kind])


def _from_buffer(buffer: Any, shape: tuple[int, ...], *others: Any) -> Pixels:
    return Pixels(np.frombuffer(buffer, np.uint8).reshape(shape), *others)


def as_array(image: Image.Image) -> Array:
    """Return the pixels of an RGB or grey image."""
    width, height = image.size
    return np.frombuffer(image.tobytes(), np.uint8).reshape(height, width, len(image.mode))


def _as_image(array: Array) -> Image.Image:
    """Return a Pillow image, which for one channel shares its memory with a packed `array`."""
    height, width, channels = array.shape
    mode = "L" if channels == 1 else "RGB"
    return Image.frombuffer(mode, (width, height), _packed(array), "raw", mode, 0, 1)


def _packed(array: Array) -> Array:
    """Return `array`, or a copy of it, with its bytes in order."""
    _, width, channels = array.shape
    usual = (width * channels, channels, 1)
    if array.strides == usual:
        return array
    packed = np.empty(array.shape, np.uint8)
    if array.strides[1:] == usual[1:]:
        packed[:] = array
    else:  # NumPy would copy a flipped image three bytes at a time, which takes several times as long
        for channel in range(channels):
            packed[..., channel] = array[..., channel]
    return packed


def resized(array: Array, size: Pair, resample: int, with_torch: bool) -> Array:
    """Return `array` as Pillow would resize it: exactly, or `with_torch` sooner and within two grey levels."""
    width, height = size
    with_torch = with_torch and _TORCH_RESIZES and resample == Image.Resampling.BILINEAR
    if not with_torch or min(width, height, *array.shape[:2]) < 2:
        return as_array(_as_image(array).resize((width, height), resample))
    array = _packed(array)
    batch = torch.from_numpy((array if array.flags.writeable else array.copy())[None].transpose(0, 3, 1, 2))
    result: Array = interpolate(batch, (height, width), mode="bilinear", antialias=True).numpy()[0]
    return result.transpose(1, 2, 0)
