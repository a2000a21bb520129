"""Choosing a `presize`, for `diagnose` to advise and for the command to use."""

from fastbatch.data.images import opener, presize
from fastbatch.data.sources import Source


def suggested_presize(source: Source) -> int | None:
    """Return twice the size that the images are resized to, if most are at least twice as large again."""
    if (resized := presize.resized_side(source)) is None:
        return None
    side = 2 * resized  # so that a random crop of a quarter of the area is not enlarged
    return side if (opener.shorter_side(source) or 0) >= 2 * side else None
