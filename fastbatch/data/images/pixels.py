"""Decoding, cropping and resizing an image as an array of bytes, where fastai uses a Pillow image."""

import io
import pickle
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from fastai.vision.augment import PadMode
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate

try:
    import simplejpeg
except ImportError:
    simplejpeg = None

Pair = tuple[int, int]  # (x, y), as in Pillow and fastai

_JPEG = b"\xff\xd8\xff"
_JPEG_SPACES = {"RGB": ("YCbCr", "Gray"), "L": ("Gray",)}  # those that libjpeg converts to a mode as Pillow does
_MODES = frozenset({"RGB", "RGBA", "L", "LA", "P", "1"})
_PADDING: dict[str, Any] = {PadMode.Zeros: "constant", PadMode.Border: "edge", PadMode.Reflection: "reflect"}
#: torch resizes bytes with a vectorised kernel on these processors. On others it has not been measured against Pillow.
_TORCH_RESIZES = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


class Pixels:
    """Stands in for a Pillow image in fastai's resizing transforms, so that fastai still chooses the crop."""

    def __init__(self, array: NDArray[np.uint8]) -> None:
        self.array = array  # height × width × channels; read-only if it lies in the cache

    @property
    def size(self) -> Pair:
        """The width and the height, as in Pillow."""
        return self.array.shape[1], self.array.shape[0]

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
        left, top = ((w - box_w) // 2, (h - box_h) // 2) if tl is None else tl
        array = self.array[max(top, 0) : top + box_h, max(left, 0) : left + box_w]
        if array.shape[:2] != (box_h, box_w):
            margins = [(max(-top, 0), max(top + box_h - h, 0)), (max(-left, 0), max(left + box_w - w, 0)), (0, 0)]
            array = np.pad(array, margins, _PADDING[pad_mode])
        return Pixels(array if resize_to is None else _resized(array, resize_to, resize_mode))

    def tensor(self) -> Tensor:
        """Return a tensor with the channels first, and with the strides that `ToTensor` would give it."""
        return torch.from_numpy(np.require(self.array, requirements=["C", "W"]).transpose(2, 0, 1))

    def image(self) -> Image.Image:
        """Return the pixels as a Pillow image."""
        return Image.fromarray(self.array[..., 0] if self.array.shape[2] == 1 else self.array)

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_buffer, (pickle.PickleBuffer(np.ascontiguousarray(self.array).data), self.array.shape)


def _from_buffer(buffer: Any, shape: tuple[int, ...]) -> Pixels:
    return Pixels(np.frombuffer(buffer, np.uint8).reshape(shape))


def _from_image(image: Image.Image) -> Pixels:
    return Pixels(np.atleast_3d(np.asarray(image)))


def _resized(array: NDArray[np.uint8], size: Pair, resample: int) -> NDArray[np.uint8]:
    width, height = size
    if array.shape[:2] == (height, width):
        return array
    if resample != Image.Resampling.BILINEAR or not _TORCH_RESIZES or min(width, height, *array.shape[:2]) < 2:
        return _from_image(Pixels(array).image().resize((width, height), resample)).array
    batch = torch.from_numpy(np.require(array, requirements=["C", "W"]))[None].permute(0, 3, 1, 2)
    resized: NDArray[np.uint8] = interpolate(batch, (height, width), mode="bilinear", antialias=True).numpy()[0]
    return resized.transpose(1, 2, 0)


def decode(data: bytes, mode: str) -> Pixels | None:
    """Decode an image file's `data` in `mode` "RGB" or "L". Return None if it is damaged or of a kind not covered."""
    with suppress(OSError, ValueError, SyntaxError):  # fastai's own attempt then says what is wrong
        if simplejpeg is not None and data.startswith(_JPEG):
            height, width, space, _ = simplejpeg.decode_jpeg_header(data)
            if space in _JPEG_SPACES[mode] and height * width <= (Image.MAX_IMAGE_PIXELS or np.inf):
                return Pixels(simplejpeg.decode_jpeg(data, "RGB" if mode == "RGB" else "GRAY"))
        with Image.open(io.BytesIO(data)) as image:
            if image.mode in _MODES and ";16" not in str(image.tile):  # 16 bits a channel
                return _from_image(image if image.mode == mode else image.convert(mode))
    return None
