"""Choosing a `presize`, for `diagnose` to advise and for the command to use."""

from fastbatch.data.images import opener, presize
from fastbatch.data.sources import Source


def presize_for(resized: int, shorter_side: int) -> int | None:
    """Return twice the size that images are `resized` to, if their `shorter_side` is at least twice as large again."""
    side = 2 * resized  # so that a random crop of a quarter of the area is not enlarged
    return side if shorter_side >= 2 * side else None


def suggested_presize(source: Source) -> int | None:
    """Return the `presize` for a loader, by its first resize and the size of most of its images."""
    resized = presize.resized_side(source)
    return None if resized is None else presize_for(resized, opener.shorter_side(source) or 0)
