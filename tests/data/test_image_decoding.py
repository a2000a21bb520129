"""Our ways of decoding a file against fastai's `PILImage.create`, also for unusual and damaged files."""

import io
import random

import numpy as np
import pytest
from fastai.vision.core import PILImage, PILImageBW, PILMask
from PIL import Image, PngImagePlugin

from fastbatch.data.images.decoding import decode
from fastbatch.data.images.shrinking import Presize


def encoded(file_format, mode="RGB", size=(64, 64), **options):
    pixels = np.random.default_rng(0).integers(0, 256, (*size[::-1], 4), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).convert(mode).save(file, file_format, **options)
    return file.getvalue()


def sampled(*factors):
    """A JPEG with these sampling factors. They give a unit six blocks, as 4:2:0 does, so its data still decodes."""
    data = bytearray(encoded("JPEG", size=(96, 96), subsampling=2))
    first = data.index(b"\xff\xc0") + 11
    data[first : first + 7 : 3] = factors
    return bytes(data)


def with_notes():
    notes = PngImagePlugin.PngInfo()
    notes.add_text("author", "nobody")
    return encoded("PNG", size=(9, 7), pnginfo=notes, dpi=(72, 72))


FILES = {
    **{f"JPEG {name}": encoded("JPEG", size=(67, 45), subsampling=name) for name in ("4:4:4", "4:2:2", "4:2:0")},
    "JPEG 4:4:1": sampled(0x14, 0x11, 0x11),
    "JPEG 4:1:1": sampled(0x41, 0x11, 0x11),
    "JPEG with finer colour": sampled(0x11, 0x22, 0x11),
    "JPEG with two fine channels": sampled(0x21, 0x21, 0x12),
    "progressive JPEG": encoded("JPEG", progressive=True),
    "grey JPEG": encoded("JPEG", "L"),
    "RGB JPEG": encoded("JPEG", keep_rgb=True),
    "JPEG of one pixel": encoded("JPEG", size=(1, 1)),
    "two JPEGs in a file": encoded("MPO", save_all=True, append_images=[Image.new("RGB", (8, 8))]),
    **{f"PNG {mode}": encoded("PNG", mode, (9, 7)) for mode in ("RGB", "RGBA", "L", "LA", "P", "1")},
    "PNG with notes": with_notes(),
    "PNG with a transparent colour": encoded("PNG", transparency=(1, 2, 3)),
    "PNG in several chunks": encoded("PNG", size=(200, 150)),
    "animated PNG": encoded("PNG", save_all=True, append_images=[Image.new("RGB", (64, 64))]),
    **{name: encoded(name) for name in ("BMP", "GIF", "TIFF", "WEBP")},
}


def stock_pixels(data, kind=PILImage):
    return np.atleast_3d(np.asarray(kind.create(data)))


@pytest.mark.filterwarnings("ignore:Palette images with Transparency")
@pytest.mark.parametrize("name", FILES)
def test_the_pixels_are_pillows(name):
    for kind in (PILImage, PILImageBW, PILMask):
        assert np.array_equal(decode(FILES[name], kind).array, stock_pixels(FILES[name], kind))


@pytest.mark.parametrize("name", [name for name in FILES if "JPEG" in name])
def test_both_decoders_reduce_a_jpeg_alike(name):
    for presize in (3, 7, 14, 40):
        quickest, pillows = (decode(FILES[name], PILImage, Presize(presize), with_info) for with_info in (False, True))
        assert np.array_equal(quickest.array, pillows.array) and quickest.full_size == pillows.full_size


@pytest.mark.parametrize("name", ["PNG RGB", "PNG RGBA", "PNG L", "PNG with notes", "PNG in several chunks"])
def test_a_plain_png_is_never_opened(name, monkeypatch):
    expected = stock_pixels(FILES[name])
    monkeypatch.setattr(Image, "open", None)
    assert np.array_equal(decode(FILES[name], PILImage).array, expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["JPEG 4:2:0", "progressive JPEG", "PNG RGB", "PNG with notes"])
def test_a_damaged_file_is_read_as_pillow_reads_it_or_left_to_fastai(name, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100_000)
    draw, read = random.Random(0), 0
    for _ in range(400):
        data = bytearray(FILES[name])
        place = draw.randrange(draw.choice([len(data), min(len(data), 700)]))
        data[place : draw.choice([place + 1] * 3 + [None])] = draw.randbytes(1)
        try:
            pixels = decode(bytes(data), PILImage)
        except Image.DecompressionBombError:
            continue
        if pixels is not None:
            read += 1
            assert np.array_equal(pixels.array, stock_pixels(bytes(data)))
    assert 0 < read < 400


@pytest.mark.parametrize("name", ["JPEG 4:2:0", "PNG in several chunks"])
def test_pillows_limit_on_pixels_holds(name, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    with pytest.raises(Image.DecompressionBombError):
        decode(FILES[name], PILImage)
