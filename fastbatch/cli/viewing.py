"""Opening an image as a viewer shows it. An export holds this file as text, so it imports only other packages."""

import io
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from fastai.vision.core import PILImage
from fasttransform import Transform
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

with suppress(ImportError):
    import pillow_heif

    pillow_heif.register_heif_opener()

Levels = tuple[float, float]  # the values that are black and white

#: For Pillow's integer and floating-point images with more than 8 bits, the values that usually mean white.
USUAL_WHITES = {"I": (65535.0,), "F": (1.0, 255.0, 65535.0)}


class AsViewed(Transform):
    """Goes ahead of `PILImage.create`, and gives it an upright 8-bit RGB image, on white where it was transparent."""

    input_types = (Path, str, bytes, np.ndarray, Tensor, Image.Image)  # so that `test_dl` starts here for all of them

    def __init__(self, levels: dict[str, Levels] | None = None, presize: int | None = None) -> None:
        super().__init__()
        self.levels, self.presize = levels or {}, presize  # `levels` has keys of `USUAL_WHITES`

    def __call__(self, item: Any, split_idx: int | None = None) -> Any:
        if not isinstance(item, str | os.PathLike | bytes):
            return self._viewed(item if isinstance(item, Image.Image) else PILImage.create(item))
        with open_image(item) as image:
            if self.presize and min(image.size) > self.presize:
                image.draft(None, (self.presize * 3 // 2,) * 2)  # a JPEG is then decoded at a half size or less
            elif image.format == "JPEG" and _orientation(image) not in range(2, 9):
                return item  # `fast_images` decodes it sooner
            return self._viewed(image)

    def _viewed(self, image: Image.Image) -> Image.Image:
        image.load()  # a TIFF turns itself here, and drops its tag
        orientation = _orientation(image)
        if (kind := image.mode[0]) in USUAL_WHITES:
            image = _to_bytes(image, self.levels.get(kind))
        elif image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("RGB")
        if self.presize and min(image.size) > self.presize:
            image = ImageOps.cover(image, (self.presize, self.presize), Image.Resampling.BILINEAR)
        image.info = {}  # `exif_transpose` would write the other tags anew, and fails if one has the wrong type
        image.getexif()[ExifTags.Base.Orientation] = orientation
        ImageOps.exif_transpose(image, in_place=True)
        return image

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the source. A name would need this package, and compiled code this version of Python."""
        source = globals().get("SOURCE") or Path(__file__).read_text(encoding="utf-8")
        rebuild = "exec(SOURCE, globals()) or AsViewed(*arguments)"
        return eval, (rebuild, {"__name__": "__main__", "SOURCE": source, "arguments": (self.levels, self.presize)})


def open_image(file: Any) -> Image.Image:
    """Read the header of an image, from a path or bytes."""
    image = Image.open(io.BytesIO(file) if isinstance(file, bytes) else file)
    if image.format == "EPS":  # Pillow would have Ghostscript run it
        image.close()
        raise OSError("it is a PostScript program")
    return image


def value_range(image: Image.Image) -> Levels:
    """Return the least and the greatest finite value of an image."""
    values = np.asarray(image)
    finite = values[np.isfinite(values)]
    return (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)


def _to_bytes(image: Image.Image, levels: Levels | None) -> Image.Image:
    if levels is None:  # the training images had none of this kind
        high = value_range(image)[1]
        whites = USUAL_WHITES[image.mode[0]]
        levels = 0.0, next((white for white in whites if high <= white * 1.05), high)
    black, white = levels
    shares = (np.nan_to_num(np.asarray(image, np.float32), nan=black).clip(black, white) - black) / (white - black)
    if getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0:
        shares = 1 - shares  # a TIFF in which zero is white, which Pillow inverts only up to 8 bits
    return Image.fromarray((shares * 255).round().astype(np.uint8))


def _orientation(image: Image.Image) -> Any:
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except Exception:  # damaged EXIF data raises errors of many kinds, and a viewer ignores it
        return 1
