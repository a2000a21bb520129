import pickle
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from fastai.vision.core import PILImage
from PIL import Image, ImageOps
from sklearn.datasets import load_sample_image

from fastbatch.cli import checking
from fastbatch.cli.messages import InputError
from fastbatch.cli.viewing import AsViewed
from tests.helpers.folders import picture, pictures, split_of

PHOTO = load_sample_image("china.jpg")[::4, ::4]
GREY = PHOTO[..., 0]


def seen(item, *arguments):
    """What the copy of the transform in an export gives."""
    return np.asarray(PILImage.create(pickle.loads(pickle.dumps(AsViewed(*arguments), 2))(item))).astype(int)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "avif", "heic"])
@pytest.mark.parametrize("orientation", range(10))
def test_orientation(orientation, suffix):
    exif, upright = Image.Exif(), Image.fromarray(PHOTO)
    exif[274] = upright.getexif()[274] = orientation
    options = {"exif": exif} if suffix == "tif" else {"exif": exif.tobytes(), "quality": 95}
    Image.fromarray(PHOTO).save(file := Path(f"a.{suffix}"), **options)
    expected = np.asarray(ImageOps.exif_transpose(upright))
    for item in (file, str(file), file.read_bytes(), Image.open(file), AsViewed()(file)):
        assert np.abs(seen(item) - expected).mean() < 6


def test_damaged_exif_data_is_ignored():
    Image.fromarray(PHOTO).save("a.png", exif=b"Exif\0\0nonsense")
    assert (seen("a.png") == PHOTO).all()


def test_a_photo_is_turned_although_pillow_cannot_write_its_other_tags():
    tags = struct.pack("<HHII", 274, 3, 1, 6) + struct.pack("<HHI4s", 282, 2, 3, b"72")  # a resolution as text
    Image.fromarray(PHOTO).save("a.png", exif=b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4))
    assert (seen("a.png") == np.rot90(PHOTO, -1)).all()


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("a.png", GREY.astype(np.uint16) * 257),
        ("a.pgm", GREY.astype(np.uint16) * 257),
        ("a.tif", (GREY.astype(np.uint16) * 257).astype(">u2")),
        ("a.tif", GREY.astype(np.int32) * 257),
        ("a.tif", GREY.astype(np.float32) / 255),
        ("a.tif", GREY.astype(np.float32)),
    ],
)
def test_deep_images_look_like_their_8_bit_twins(name, values):
    Image.fromarray(values).save(name)
    assert (seen(name) == GREY[..., None]).all() and (seen(values) == GREY[..., None]).all()


@pytest.mark.parametrize(
    ("kind", "low", "high", "levels"),
    [
        (np.uint16, 2000, 55000, (0, 65535)),
        (np.uint16, 0, 4095, (0, 4095)),
        (np.int32, -1024, 3000, (-1024, 3000)),
        (np.float32, 0, 1.02, (0, 1)),
        (np.float32, -1, 1, (-1, 1)),
        (np.float32, 0, 8, (0, 8)),
    ],
)
def test_one_range_serves_all_deep_images(kind, low, high, levels):
    middle = (low + high) / 2
    for name, ends in (("dark", (low, middle)), ("light", (middle, high))):
        Path("f", name).mkdir(parents=True)
        for i in range(2):
            Image.fromarray(np.linspace(*ends, 64).reshape(8, 8).astype(kind)).save(f"f/{name}/{i}.tif")
    split = split_of("f")
    assert list(split.levels.values()) == [levels] and "blank" not in split.summary()
    dark, light = (seen(f"f/{name}/0.tif", split.levels) for name in ("dark", "light"))
    assert dark.max() == light.min() and np.ptp(dark) > 100 and np.ptp(light) > 100


def test_an_image_that_the_others_range_leaves_blank_is_named():
    pictures("f/cat", "f/dog", n=2)
    Image.fromarray(np.array([[0, 1, np.nan, np.inf]], np.float32)).save("f/cat/unit.tif")
    Image.fromarray(np.array([[0, 250]], np.float32)).save("f/dog/bytes.tif")
    split = split_of("f")
    assert "f/cat/unit.tif nearly blank" in split.summary()
    assert seen("f/cat/unit.tif", split.levels)[0, :, 0].tolist() == [0, 1, 0, 255]


@pytest.mark.parametrize(("kind", "high", "outlier"), [(np.float32, 100, -9999), (np.uint16, 1000, 65535)])
def test_an_image_that_one_outlier_leaves_blank_is_named(kind, high, outlier):
    pictures("f/cat", "f/dog", n=2)
    values = np.linspace(0, high, 1024).reshape(32, 32).astype(kind)
    values[5, 5] = outlier
    Image.fromarray(values).save("f/cat/scan.tif")
    assert "f/cat/scan.tif nearly blank" in split_of("f").summary()


def write_tiff(file, values, photometric):
    """Write integers as they are, in a kind of TIFF that Pillow reads and cannot write."""
    data, (height, width, channels) = values.tobytes(), np.atleast_3d(values).shape
    tags = {256: width, 257: height, 258: 8 * values.itemsize, 259: 1, 262: photometric, 273: 8, 277: channels}
    tags |= {278: height, 279: len(data)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    Path(file).write_bytes(
        b"II*\0" + struct.pack("<I", 8 + len(data)) + data + struct.pack("<H", 9) + entries + bytes(4)
    )


def test_a_tiff_in_which_zero_is_white_looks_like_its_8_bit_twin():
    write_tiff("8.tif", 255 - GREY, photometric=0)
    write_tiff("16.tif", (255 - GREY).astype("<u2") * 257, photometric=0)
    assert (seen("8.tif") == GREY[..., None]).all() and (seen("16.tif") == GREY[..., None]).all()


@pytest.mark.parametrize(("scale", "is_dark"), [(16, True), (257, False)])
def test_colour_images_that_use_few_of_their_16_bits_get_a_note(scale, is_dark):
    pictures("f/cat", "f/dog", n=2)
    write_tiff("f/cat/scan.tif", PHOTO.astype("<u2") * scale, photometric=2)
    assert ("f/cat/scan.tif, are very dark" in split_of("f").summary()) == is_dark


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_a_black_drawing_on_a_transparent_ground_shows(mode):
    drawing = Image.new("RGBA", (2, 1))
    drawing.putpixel((0, 0), (0, 0, 0, 255))
    drawing.convert(mode).save("a.png")
    assert seen("a.png")[0, :, 0].tolist() == [0, 255]


def test_presize_is_close_to_the_full_decode():
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(PHOTO).resize((1600, 1072), Image.Resampling.BICUBIC).save("a.jpg", exif=exif)
    full = ImageOps.exif_transpose(Image.open("a.jpg")).resize((134, 200), Image.Resampling.BILINEAR)
    assert np.abs(seen("a.jpg", None, 134) - np.asarray(full)).mean() < 1.5


def test_every_format_counts():
    suffixes = ["avif", "bmp", "gif", "heic", "ico", "jp2", "JPEG", "pcx", "png", "ppm", "qoi", "tga", "tiff", "webp"]
    found = [file for suffix in suffixes for file in pictures("f/cat", "f/dog", n=1, suffix=suffix)]
    found += [picture("f/cat/a.jpg").rename("f/cat/download"), picture("f/cat/a.png").rename("f/cat/a.php")]
    split = split_of("f")
    assert {file for file, _ in split.train + split.valid} == set(found)
    assert all(seen(file).shape[2] == 3 for file in found)


def test_heic_without_its_plugin_names_the_extra(monkeypatch):
    pictures("f/cat", "f/dog")
    picture("f/cat/a.heic").rename("f/cat/from a phone.jpg")
    monkeypatch.delitem(Image.OPEN, "HEIF")
    monkeypatch.setattr(Image, "ID", [kind for kind in Image.ID if kind != "HEIF"])
    with pytest.raises(InputError, match=r"from a phone.jpg is unreadable: .*it is HEIC.*fastbatch\[heic\]"):
        split_of("f")


def test_too_many_pixels_are_refused_before_any_image_is_decoded(monkeypatch):
    pictures("f/cat", "f/dog")
    data = bytearray(picture("f/cat/huge.png").read_bytes())
    data[16:24] = struct.pack(">II", 20_000, 9_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    Path("f/cat/huge.png").write_bytes(data)
    monkeypatch.setattr(checking, "check_pixels", pytest.fail)
    with pytest.raises(InputError, match=r"huge\.png is unreadable: it has more than 178,956,970 pixels") as error:
        split_of("f")
    assert "--max-bad-items" not in str(error.value)


def test_max_bad_items_gives_the_split_of_a_folder_without_them():
    pictures("f/cat", "f/dog")
    clean = split_of("f")
    for suffix in ("jpg", "png", "avif"):
        file = picture(f"f/cat/cut.{suffix}")
        file.write_bytes(file.read_bytes()[:-60])
    Path("f/dog/empty.png").touch()
    Path("f/dog/link.png").symlink_to("nowhere")
    Path("f/dog/program.jpg").write_text("%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n%%EndComments\n")
    for too_few in ("0", "5"):  # the advice counts bad headers and bad pixels together
        with pytest.raises(InputError, match="--max-bad-items 6"):
            split_of("f", "--max-bad-items", too_few)
    split = split_of("f", "--max-bad-items", "6")
    assert (split.train, split.valid) == (clean.train, clean.valid) and split.summary().count("Left out") == 6


def test_a_class_is_never_skipped_whole():
    pictures("f/cat", "f/dog")
    picture("f/bird/a.jpg").write_text("")
    with pytest.raises(InputError, match="class 'bird'"):
        split_of("f", "--max-bad-items", "9")
