"""What a cache was filled from: the items, and the cached transforms with their arguments."""

import operator
import zlib
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import PurePath
from types import MethodType
from typing import Any

import numpy as np
import pandas as pd
import torch
from fastai.data.core import Datasets, FilteredBase, TfmdLists
from fastai.data.load import DataLoader
from fastai.data.transforms import Categorize, RegexLabeller, ToTensor, parent_label
from fastai.vision.augment import Resize
from fastai.vision.core import PILImage
from fastcore.foundation import L
from fasttransform import Pipeline
from torch import Tensor
from torch.utils.data import Dataset

from fastbatch.data.images.shrinking import Presize
from fastbatch.data.sources import Source, stock
from fastbatch.utils.tensors import detach_plain, is_plain_data

_PLAIN = (str, bytes, int, float, PurePath)
#: Attributes in which fastai's transforms keep values for the length of one call.
_PER_CALL = frozenset({"do", "pcts", "tl", "cp_size", "orig_sz", "final_size", "max_len", "sz", "k"})
_KNOWN_TYPES = (Datasets, Categorize, RegexLabeller, Presize, Resize, ToTensor)
_KNOWN_FUNCTIONS = (parent_label, PILImage.create)
_MAX_ROW_BYTES = 1024  # an array with larger rows holds the data itself, and is too much to read before each pass


class CacheKey:
    """The attributes of a dataset and of `tfms`, and the entries of their lists, tables and arrays of labels.

    What lies deeper, such as an entry's own fields or the variables that a function reads, is not looked at.
    """

    def __init__(self, source: Source, tfms: Sequence[Any], *settings: Any) -> None:
        dl, owners = source.dl, [*owners_of(source.dl.dataset), *tfms]
        from_dataset = stock.inherits(dl, DataLoader, "create_item")
        #: Whether this key and the files decide the items, since fastai's own code makes each from a path.
        self.is_complete = from_dataset and stock.inherits(source, Source, "get") and all(map(_is_known, owners))
        self._parts = [*settings, *([] if from_dataset else _entries(stock.item_state(dl)[1]))]
        for owner in owners:
            self._parts.append(type(owner))
            for value in _arguments(owner):
                self._parts += _entries(value)

    def matches(self, other: "CacheKey") -> bool:
        """Whether the two hold the same objects, or equal numbers and texts."""
        if len(self._parts) != len(other._parts):
            return False
        return all(map(operator.is_, self._parts, other._parts)) or all(map(_same, self._parts, other._parts))


def owners_of(dataset: Any) -> Iterator[Any]:
    """Yield `dataset`, the datasets that it wraps, and the transforms that make fastai's from their items."""
    pending, seen = [dataset], set()
    while pending:
        if id(owner := pending.pop()) in seen:
            continue
        seen.add(id(owner))
        yield owner
        for name, value in getattr(owner, "__dict__", {}).items():
            if name in ("tls", "datasets") and isinstance(value, list | tuple | L):
                pending += value
            elif isinstance(owner, FilteredBase) and isinstance(value, Pipeline):
                yield from stock.transforms(value)
            elif name in ("dataset", "ds") or isinstance(value, Dataset | FilteredBase):
                pending.append(value)


def _is_known(owner: Any) -> bool:
    if type(owner) is TfmdLists:
        return isinstance(next(iter(owner.items), None), PurePath)
    return type(owner) in _KNOWN_TYPES or stock.wrapped_function(owner) in _KNOWN_FUNCTIONS


def _arguments(owner: Any) -> list[Any]:
    if type(owner) is partial:
        return [owner.func, owner.args, owner.keywords]
    if type(owner) is MethodType:  # a new object each time that it is looked up
        return [owner.__func__]
    per_call = _PER_CALL if type(owner).__module__.startswith("fastai.") else ()
    return [owner, *(value for name, value in getattr(owner, "__dict__", {}).items() if name not in per_call)]


def _entries(value: Any) -> list[Any]:
    """Return the members of a collection, a checksum of a table or of an array of labels, or else `value` itself."""
    if type(value) in (list, tuple, L):
        return [len(value), *value]
    if type(value) is dict:
        return [len(value), *value, *value.values()]
    if isinstance(value, pd.DataFrame):
        return [entry for _, column in value.items() for entry in _entries(column)]
    values = value
    if isinstance(value, pd.Series):  # dates and intervals would be new objects each time
        values = (value if value.dtype == object else pd.util.hash_pandas_object(value, index=False)).to_numpy()
    if isinstance(value, Tensor) and value.is_cpu and is_plain_data(value) and _has_short_rows(value):
        values = detach_plain(value).flatten().contiguous().view(torch.uint8).numpy()
    if type(values) is not np.ndarray or not _has_short_rows(values):
        return [value]
    return values.ravel().tolist() if values.dtype.hasobject else [zlib.crc32(values.tobytes())]


def _has_short_rows(array: Any) -> bool:
    return bool(array.nbytes <= _MAX_ROW_BYTES * (len(array) if array.ndim else 1))


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, _PLAIN) and a == b)
