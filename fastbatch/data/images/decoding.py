"""Decoding an image file to the pixels that Pillow would give, by the quickest way for its kind.

JPEGs go to simplejpeg, which decodes straight into an array, bundles libjpeg-turbo and needs only NumPy. torchcodec
must match the installed torch, and torchvision's decoder is deprecated.
"""

import io
import struct
import zlib
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from fastai.vision.core import PILMask
from PIL import ExifTags, Image

from fastbatch import compat
from fastbatch.data.images.pixels import MODES, Array, Pixels, as_array, resized
from fastbatch.data.images.shrinking import Pair, Presize

try:
    import simplejpeg
except ImportError:
    simplejpeg = None

_JPEG, _PNG = b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_JPEG_SPACES = {"RGB": ("YCbCr", "Gray"), "L": ("Gray",)}  # those that libjpeg converts to a mode as Pillow does
_JPEG_SUBSAMPLINGS = ("444", "422", "420", "Gray")
#: A JPEG is decoded at a reduced size only if that is still so many times the size asked for. Reducing averages
#: blocks of pixels, which is too coarse a filter to be the last.
_REDUCING_GAP = 1.5
_PNG_MODES = {0: "L", 2: "RGB", 4: "LA", 6: "RGBA"}  # by colour type
_PNG_NOTES = frozenset({b"bKGD", b"cHRM", b"gAMA", b"pHYs", b"sBIT", b"sRGB", b"tEXt", b"tIME"})  # they change no pixel
_USUAL_MODES = frozenset({"RGB", "RGBA", "L", "LA", "P", "1"})


class _Decoded(NamedTuple):
    array: Array
    size: Pair  # of the image in the file
    factor: int = 1  # by which `array` has been reduced from that
    info: dict[Any, Any] | None = None  # Pillow's, with the EXIF data


def decode(data: bytes, kind: type, presize: Presize | None = None, with_info: bool = False) -> Pixels | None:
    """Decode an image file as `kind.create` would, shrunk to `presize`. None if it is damaged or of a rare kind."""
    mode, reduce_to = MODES[kind], None if kind is PILMask or presize is None else presize.presize
    decoded = None if with_info else _plain_png(data, mode) or _plain_jpeg(data, mode, reduce_to)
    if (decoded := decoded or _with_pillow(data, mode, reduce_to)) is None:
        return None
    # The cache keeps no `info`, and would take an item that has one for changed.
    return _as_pixels(decoded if with_info else decoded._replace(info=None), kind, presize)


def from_image(image: Image.Image, kind: type, presize: Presize | None = None) -> Pixels:
    """Return the pixels of an image that is in the mode of `kind` already, shrunk to `presize`."""
    return _as_pixels(_Decoded(as_array(image), (image.width, image.height)), kind, presize)


def _as_pixels(decoded: _Decoded, kind: type, presize: Presize | None) -> Pixels:
    array, size, factor, info = decoded
    if presize is not None and min(size) > presize.presize:
        array = _shrunk(array, size, factor, presize.shrunk_size(size), kind)
    return Pixels(array, kind, size, info=info)


def _shrunk(array: Array, size: Pair, factor: int, new_size: Pair, kind: type) -> Array:
    width, height = size
    if width % factor or height % factor:  # the last row or column of the reduced image reaches beyond the original
        box = (0, 0, width / factor, height / factor)
        return as_array(Pixels(array, kind).image().resize(new_size, Image.Resampling.BILINEAR, box))
    resample = Image.Resampling.NEAREST if kind is PILMask else Image.Resampling.BILINEAR
    return resized(array, new_size, resample, with_torch=True)


def _jpeg_factor(size: Pair, presize: int | None) -> int:
    """Return by how much to reduce a JPEG while decoding it."""
    return next((f for f in (8, 4, 2) if presize is not None and min(size) >= f * _REDUCING_GAP * presize), 1)


def _is_too_large(width: int, height: int) -> bool:
    """Whether Pillow would warn of a decompression bomb, or refuse it."""
    return Image.MAX_IMAGE_PIXELS is not None and width * height > Image.MAX_IMAGE_PIXELS


def _plain_jpeg(data: bytes, mode: str, presize: int | None) -> _Decoded | None:
    """Decode a JPEG of the usual kinds, of which libjpeg has nothing to complain, straight into an array."""
    if simplejpeg is None or not data.startswith(_JPEG):
        return None
    with suppress(ValueError, LookupError):  # simplejpeg has no name for some subsamplings
        height, width, space, subsampling = simplejpeg.decode_jpeg_header(data)
        if space in _JPEG_SPACES[mode] and subsampling in _JPEG_SUBSAMPLINGS and not _is_too_large(width, height):
            factor = _jpeg_factor((width, height), presize)
            rows, columns = -(-height // factor), -(-width // factor)
            array = simplejpeg.decode_jpeg(data, "RGB" if mode == "RGB" else "GRAY", min_height=rows, min_width=columns)
            if array.shape[:2] == (rows, columns):
                return _Decoded(array, (width, height), factor)
    return None


def _plain_png(data: bytes, mode: str) -> _Decoded | None:
    """Hand a plain 8-bit PNG to Pillow's decoder. For a small one, `Image.open` takes longer than the decoding."""
    if not data.startswith(_PNG):
        return None
    with suppress(struct.error, ValueError, TypeError, AttributeError):  # the last two if Pillow's core has changed
        width, height, depth, colour, *methods = struct.unpack_from(">II5B", data, len(_PNG))
        if depth != 8 or colour not in _PNG_MODES or any(methods) or not width * height or _is_too_large(width, height):
            return None
        parts, start = [], 8
        while True:
            length, name = struct.unpack_from(">I4s", data, start)
            end = start + 8 + length
            if name == b"IDAT":
                parts.append(data[start + 8 : end])
            elif parts:
                break
            elif (start > 8 and name not in _PNG_NOTES) or not _is_intact(data, start, end):
                return None
            start = end + 4
        if name == b"IEND":
            pixels = compat.png_pixels(b"".join(parts), (width, height), _PNG_MODES[colour], mode)
            return _Decoded(np.frombuffer(pixels, np.uint8).reshape(height, width, len(mode)), (width, height))
    return None


def _is_intact(data: bytes, start: int, end: int) -> bool:
    """Whether the PNG chunk at `start` has the checksum that follows it at `end`."""
    return zlib.crc32(data[start + 4 : end]).to_bytes(4, "big") == data[end : end + 4]


def _with_pillow(data: bytes, mode: str, presize: int | None) -> _Decoded | None:
    # fastai's own attempt then says what is wrong, with the name of the file.
    with suppress(OSError, ValueError, SyntaxError), Image.open(io.BytesIO(data)) as image:
        if image.mode not in _USUAL_MODES or ";16" in str(image.tile):  # 16 bits a channel
            return None
        if image.format == "TIFF" and image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
            return None  # Pillow turns some of these in another way when it is given a path
        width, height = image.size
        factor = _jpeg_factor((width, height), presize)
        draft = image.draft(None, (width // factor, height // factor)) if factor > 1 else None
        image.load()
        converted = image if image.mode == mode else image.convert(mode)
        size, factor = (image.size, 1) if draft is None else ((width, height), round(width / draft[1][2]))
        return _Decoded(as_array(converted), size, factor, converted.info)
    return None
