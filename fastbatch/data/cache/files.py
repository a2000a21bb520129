"""The files that a dataset's items come from, and which of them have changed."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from fastai.data.core import Datasets, TfmdLists
from fastcore.foundation import L

from fastbatch.data.cache.key import owners_of
from fastbatch.data.columns import column_reader
from fastbatch.data.sources import stock
from fastbatch.utils import rng

_MAX_FIELDS = 16  # of an item; a longer one is a series of its own, such as tokens


class ItemFiles:
    """Knows the size and modification time of each file that an item names, or that a getter of fastai's gives."""

    def __init__(self, dataset: Any) -> None:
        columns = list(dict.fromkeys(_path_columns(dataset)))
        self._paths = [path for column in columns for path in column]
        # In a dataset of another kind, there is no telling which item a path belongs to.
        self._n = len(dataset) if type(dataset) in (Datasets, TfmdLists) else None
        self._stamps = list(map(_stamp, self._paths))

    def changed_items(self) -> list[int] | None:
        """Return the items whose files have changed since the last call, or None if that may be any of them."""
        before, self._stamps = self._stamps, list(map(_stamp, self._paths))
        if before == self._stamps:
            return []
        changed = [i for i, (old, new) in enumerate(zip(before, self._stamps, strict=True)) if old != new]
        return None if self._n is None else sorted({i % self._n for i in changed})


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    return found.st_size, found.st_mtime_ns


def _path_columns(dataset: Any) -> Iterator[tuple[str, ...]]:
    """Yield each series of paths to files that `dataset` holds, or that the transforms of its columns make."""
    for owner in owners_of(dataset):
        if isinstance(owner, TfmdLists):
            yield from _held(owner.items, [""])
            for count in range(1, len(stock.transforms(owner.tfms)) + 1):  # as for `ColReader`, or the path of a mask
                with rng.as_in_a_worker():
                    columns = list(_read(column_reader(owner, count), len(owner), [""]))
                yield from columns
        elif not isinstance(dataset, Datasets | TfmdLists):
            values = [owner, *getattr(owner, "__dict__", {}).values()]
            folders = [
                "",
                *(value for value in values if isinstance(value, str | os.PathLike) and os.path.isdir(value)),
            ]
            for value in values:
                yield from _held(value, folders)


def _held(value: Any, folders: list[Any]) -> Iterator[tuple[str, ...]]:
    if isinstance(value, pd.DataFrame):
        for _, column in value.items():
            yield from _held(column, folders)
    elif isinstance(value, pd.Series):
        yield from _held(value.to_numpy(), folders)
    elif type(value) in (list, tuple, L, np.ndarray) and getattr(value, "shape", None) != ():
        yield from _read(value.__getitem__, len(value), folders)


def _read(read: Callable[[int], Any], n: int, folders: list[Any], fields: bool = True) -> Iterator[tuple[str, ...]]:
    """Yield the `n` values of `read` if some are files in one of the `folders`, or else those of their `fields`."""
    samples = [_tried(read, key) for key in (0, n // 2, n - 1)]
    names = [sample for sample in samples if isinstance(sample, str | os.PathLike)]
    for folder in folders:
        if any(os.path.isfile(os.path.join(folder, name)) for name in names):
            yield tuple(os.path.join(folder, str(_tried(read, key))) for key in range(n))
    if fields and type(first := samples[0]) in (tuple, list, dict):  # as in `(path, label)`
        for field in list(first if type(first) is dict else range(len(first)))[:_MAX_FIELDS]:
            yield from _read(lambda key: read(key)[field], n, folders, fields=False)  # noqa: B023


def _tried(read: Callable[[int], Any], key: int) -> Any:
    with suppress(Exception):  # the pass meets the same error, and reports or skips the item
        return read(key)
