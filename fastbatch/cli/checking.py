"""Decoding every image once, so that a damaged one is named before any work depends on it."""

import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from fastprogress.fastprogress import progress_bar
from PIL import Image, UnidentifiedImageError

from fastbatch import resources
from fastbatch.cli.viewing import USUAL_WHITES, Levels, open_image, value_range
from fastbatch.environment import find_rank_info

COLOUR = "RGB"  # of which Pillow keeps the upper 8 of 16 bits
_CHUNK = 32  # files in one task of a thread
_BAR_FROM = 500  # files
_SAMPLED_ROWS = 100


class Values(NamedTuple):
    """The values of an image with more than 8 bits."""

    kind: str  # a key of `USUAL_WHITES`, or `COLOUR`
    range: Levels
    spread: float = 0.0  # from the 1st to the 99th percentile, or of all if that is none


class Checked(NamedTuple):
    """What was found in an image file."""

    fault: str | None = None
    size: tuple[int, int] = (0, 0)
    values: Values | None = None


def oversized(files: Sequence[Path]) -> dict[Path, Checked]:
    """Return the files that have too many pixels. That is quick, since their headers tell."""
    headers = {file: _checked(file, lambda image: Checked()) for file in files}
    return {file: found for file, found in headers.items() if found.fault == _too_many_pixels()}


def check_pixels(files: Sequence[Path]) -> list[Checked]:
    """Decode each file, on all cores, and return what was found."""
    chunks = [files[start : start + _CHUNK] for start in range(0, len(files), _CHUNK)]
    pool = ThreadPoolExecutor(resources.cpu_count())
    try:
        results = pool.map(lambda chunk: [_checked(file, _decode) for file in chunk], chunks)
        if len(files) >= _BAR_FROM and find_rank_info().rank == 0:
            print(f"Checking {len(files):,} images", flush=True)
            results = progress_bar(results, total=len(chunks), leave=False)
        return [checked for chunk in results for checked in chunk]
    finally:
        pool.shutdown(cancel_futures=True)  # for Ctrl-C


def _too_many_pixels() -> str:
    return f"it has more than {2 * (Image.MAX_IMAGE_PIXELS or 0):,} pixels, which is the limit"


def _decode(image: Image.Image) -> Checked:
    size = image.width, image.height
    image.draft(None, (1, 1))  # a JPEG is still read to its end, but in less time
    has_16_bits = re.search(r"RGB[AX]?;16", str(getattr(image, "tile", "")))  # loading forgets how it was stored
    image.load()
    if (kind := image.mode[0]) in USUAL_WHITES:
        low, high = value_range(image)
        return Checked(None, size, Values(kind, (low, high), _spread(image) or high - low))
    if has_16_bits:
        return Checked(None, size, Values(COLOUR, value_range(image.convert("RGB"))))
    if image.mode != "RGB":
        image.crop((0, 0, 1, 1)).convert("RGB")
    return Checked(None, size)


def _spread(image: Image.Image) -> float:
    values = np.asarray(image)[:: 1 + image.height // _SAMPLED_ROWS]
    finite = values[np.isfinite(values)].astype(np.float64)
    return float(np.ptp(np.percentile(finite, [1, 99]))) if finite.size else 0.0


def _checked(file: Path, check: Callable[[Image.Image], Checked]) -> Checked:
    try:
        with open_image(file) as image:
            return check(image)
    except Image.DecompressionBombError:
        return Checked(_too_many_pixels())
    except UnidentifiedImageError:
        advice = "" if "HEIF" in Image.OPEN else '. If it is HEIC, pip install "fastbatch[heic]"'
        return Checked(f"it is not in a known image format{advice}" if os.path.getsize(file) else "it is empty")
    except Exception as error:  # Pillow's decoders raise errors of many kinds for damaged data
        return Checked(getattr(error, "strerror", None) or str(error).strip().rstrip(".") or type(error).__name__)
