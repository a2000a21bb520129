"""Checksums of the whole arrays, columns and lists behind a dataset, which show a change to a single label.

They add to the sample of loaded items, and never replace it: a column that is not found is simply not compared.
"""

import inspect
import os
import zlib
from collections.abc import Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import pandas as pd
import torch
from fastcore.foundation import L
from numpy.typing import NDArray
from torch import Tensor

from fastbatch.checkpoint.inspection import unwrapped
from fastbatch.checkpoint.state.encoding import UNREADABLE
from fastbatch.data.sources import Source
from fastbatch.utils import packages
from fastbatch.utils.introspection import closure_values, global_names
from fastbatch.utils.log import logger
from fastbatch.utils.tensors import detach_plain

#: By path: the number of entries, and a checksum or, for floats, sums over blocks with what rounding may add to each.
Checksums = dict[str, tuple[int, int | Tensor]]

_MAX_VALUES, _MAX_TOTAL_VALUES = 2**23, 2**25  # numbers that are read of one column, and of all
_MAX_OBJECTS = 2**18  # Python objects that are read of one column
_MAX_COLUMNS, _DEPTH, _BLOCKS = 512, 10, 256
_ROUNDING = 5e-7  # of a block's sum of magnitudes
_SCRATCH = ("cache", "memo")  # an attribute with such a name is not data


def checksums(source: Source) -> Checksums:
    """Return the checksums of a loader's dataset and sampler. Small columns go first, since labels are among them."""
    dataset = source.dl.dataset
    finder = _ColumnFinder(min(source.dl.n or 1, 1024))
    found = dict(finder.columns(dataset, "dataset", _DEPTH))
    for name in ("sampler", "batch_sampler"):
        sampler = getattr(source, name, None)
        found.update(finder.columns(getattr(sampler, "weights", None), f"{name}.weights", 1))
    result: Checksums = {}
    room = _MAX_TOTAL_VALUES
    for path, column in sorted(found.items(), key=lambda pair: _cost(pair[1]))[:_MAX_COLUMNS]:
        room -= min(_cost(column), _MAX_VALUES)
        if room >= 0:
            try:
                result.update({at: (len(column), value) for at, value in _sums(column, path, 2)})
            except UNREADABLE:
                logger.debug("The column %s cannot be read, so it is not compared between runs.", path, exc_info=True)
    for name in ("fingerprint", "_fingerprint"):  # Hugging Face's is random after some kinds of `map`
        own = vars(dataset).get(name) if hasattr(dataset, "__dict__") else None
        own = own or (getattr(type(dataset), name, None) and getattr(dataset, name))
        if isinstance(own, str | int) and not packages.is_hugging_face_datasets(packages.package_of(type(dataset))):
            result[f"dataset.{name}"] = 1, zlib.crc32(str(own).encode())
    return result


def differences(saved: Checksums, now: Checksums) -> list[str]:
    """Return the columns that have the same length and other values. One of another length may be a cache."""
    return [path for path, (n, old) in saved.items() if now.get(path, (-1,))[0] == n and not _alike(old, now[path][1])]


def _alike(a: int | Tensor, b: int | Tensor) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.shape == b.shape and bool(((a[0] - b[0]).abs() <= torch.maximum(a[1], b[1])).all())
    return type(a) is type(b) and bool(a == b)


class _ColumnFinder:
    """Searches the attributes of a dataset for columns: collections long enough to have an entry for each item."""

    def __init__(self, min_length: int) -> None:
        self.min_length, self.seen = min_length, dict[int, Any]()

    def columns(self, x: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
        if x is None or isinstance(x, str | bytes | int | float) or id(x) in self.seen or len(self.seen) > 5000:
            return
        self.seen[id(x)] = x
        kind, package = type(x), packages.package_of(type(x))
        if kind is L:
            x, kind = x.items, type(x.items)
        if kind is pd.DataFrame or (package == "pyarrow" and hasattr(x, "column_names")):
            names = x.columns if kind is pd.DataFrame else x.column_names
            parts = (x.iloc[:, i].to_numpy() if kind is pd.DataFrame else x.column(i) for i in range(len(names)))
            yield from ((f"{path}[{name!r}]", part) for name, part in zip(names, parts, strict=True))
        elif issubclass(kind, Tensor | np.ndarray | pd.Series) or (package == "pyarrow" and hasattr(x, "take")):
            is_dense = getattr(x, "layout", torch.strided) == torch.strided
            if is_dense and getattr(x, "ndim", 1) and len(x) >= self.min_length:
                yield path, x.to_numpy() if kind is pd.Series else x
        elif issubclass(kind, list | tuple | dict) and len(x) >= max(self.min_length, 17):
            yield path, x
        elif depth:
            for name, member in _members(x):
                if not any(word in name.lower() for word in _SCRATCH):
                    yield from self.columns(member, path + name, depth - 1)


def _members(x: Any) -> Iterator[tuple[str, Any]]:
    kind = type(x)
    if issubclass(kind, dict):
        yield from ((f"[{key!r}]", value) for key, value in list(x.items())[:64] if isinstance(key, str | int))
    elif issubclass(kind, list | tuple):
        yield from ((f"[{i}]", value) for i, value in enumerate(x[:64]))
    elif not issubclass(kind, torch.nn.Module | type):
        package = packages.package_of(kind)
        may_hold_data = packages.is_user_package(package) or package in ("fastai", "fasttransform", "types")
        if may_hold_data or hasattr(kind, "__len__"):
            yield from ((f".{name}", value) for name, value in getattr(x, "__dict__", {}).items())
        if callable(x) or hasattr(kind, "__getitem__"):
            yield from ((f" (variable {name})", value) for name, value in _variables(x).items())
        if package == "fasttransform" and (function := unwrapped(x)) is not x:
            yield "", function


def _variables(x: Any) -> dict[str, Any]:
    """Return the variables outside `x` that the user's code reads to give an item, as a `get_y` reads its labels."""
    found: dict[str, Any] = {}
    for f in (x, *(inspect.getattr_static(x, name, None) for name in ("__getitem__", "__getitems__", "__call__"))):
        f = f.__func__ if inspect.ismethod(f) else f
        if type(f) is FunctionType and packages.is_user_package(packages.package_of(f)):
            found |= {name: f.__globals__.get(name) for name in global_names(f.__code__)}
            found |= zip(f.__code__.co_freevars, closure_values(f), strict=False)
    return {name: x for name, x in found.items() if not (inspect.isroutine(x) or isinstance(x, type | ModuleType))}


def _cost(column: Any) -> int:
    """Return the cost of reading a column, in numbers. A Python object costs as much as 32."""
    if isinstance(column, Tensor | np.ndarray) and column.dtype != object:
        return int(np.prod(column.shape))
    return max(32 * len(column), getattr(column, "nbytes", 0) // 4)


def _sums(column: Any, path: str, depth: int) -> Iterator[tuple[str, int | Tensor]]:
    """Yield the checksum of a column, or one for each field of its records. A long column is sampled evenly."""
    step = 1 + (_cost(column) - 1) // _MAX_VALUES if len(column) else 1
    if packages.package_of(type(column)) == "pyarrow":
        column = column.take(np.arange(0, len(column), step)) if step > 1 else column
        column, step = column.to_numpy(zero_copy_only=False), 1
    if isinstance(column, dict):
        if len(column) > _MAX_OBJECTS or not all(isinstance(key, str | int | os.PathLike) for key in column):
            return
        keys = sorted(column, key=str)  # they may have come from a set or a folder, in any order
        column = [column[key] for key in keys]
    part = column[::step]
    if isinstance(part, Tensor):
        t = detach_plain(part).cpu()
        part = (t.float() if t.is_floating_point() and t.element_size() < 4 else t).numpy(force=True)
    if isinstance(part, np.ndarray) and part.dtype.kind in "biuf":
        yield path, _sum_numbers(part) if part.size <= 2 * _MAX_VALUES else 0
    else:
        yield from _sum_objects(part.ravel().tolist() if isinstance(part, np.ndarray) else list(part), path, depth)


def _sum_objects(values: list[Any], path: str, depth: int) -> Iterator[tuple[str, int | Tensor]]:
    kinds = set(map(type, values))

    def all_are(base: Any) -> bool:
        return bool(kinds) and all(issubclass(kind, base) for kind in kinds)

    if all_are(int | float | np.integer | np.floating | np.bool_):
        if (array := np.array(values)).dtype.kind in "biuf":
            yield path, _sum_numbers(array)
    elif any(issubclass(kind, str | os.PathLike) for kind in kinds):
        texts = [str(v) if isinstance(v, str | os.PathLike) else "" for v in values]
        shared = os.path.commonprefix([text for text in texts if text]).rfind(os.sep) + 1  # noqa: RUF071
        # Files may lie under several roots, of which any may have moved.
        texts = [os.path.basename(t) if os.path.isabs(t) and shared <= 1 else t[shared:] for t in texts]
        yield path, zlib.crc32("\0".join(texts).encode(errors="replace"))
    elif all_are(Tensor | np.ndarray):
        sizes = [int(np.prod(v.shape)) for v in values[:: 1 + len(values) // 16]]
        if max(sizes) * len(values) <= _MAX_VALUES and len(values) <= _MAX_OBJECTS // 4:
            arrays = [detach_plain(v).cpu().double().numpy(force=True) if isinstance(v, Tensor) else v for v in values]
            if (joined := np.concatenate([a.ravel() for a in arrays])).dtype.kind in "biuf":
                yield path, _sum_numbers(joined)
    elif depth and all_are(Mapping):
        for key in list(values[0])[:16]:
            yield from _sum_objects([v.get(key) for v in values], f"{path}[:][{key!r}]", depth - 1)
    elif depth and all_are(list | tuple):
        if len(lengths := set(map(len, values))) == 1 and max(lengths) <= 16:
            for i, part in enumerate(zip(*values, strict=True)):
                yield from _sum_objects(list(part), f"{path}[:][{i}]", depth - 1)
        elif sum(map(len, values)) <= 8 * _MAX_OBJECTS:
            yield from _sum_objects([member for v in values for member in v], path, depth - 1)
    elif depth and all(packages.is_user_package(packages.package_of(kind)) for kind in kinds):  # records of the user's
        yield from _sum_objects([getattr(v, "__dict__", {}) for v in values], path, depth)


def _sum_numbers(array: NDArray[Any]) -> int | Tensor:
    if array.dtype.kind != "f":
        return zlib.crc32(np.ascontiguousarray(array).data.cast("B")) if array.size else 0
    width = -(-array.size // _BLOCKS) or 1
    weights = 1 + np.modf(np.arange(width) * 0.618034)[0]  # so that two values cannot change places unseen
    flat, sums = array.reshape(-1), np.zeros((2, _BLOCKS))
    for i in range(_BLOCKS):
        block = np.nan_to_num(flat[i * width : (i + 1) * width].astype(np.float64), nan=0.5, posinf=2, neginf=-2)
        sums[:, i] = (block * weights[: len(block)]).sum(), 2 * _ROUNDING * np.abs(block).sum()
    sums[1] = np.maximum(sums[1], np.median(sums[1]))  # a value near zero is often the difference of larger ones
    return torch.from_numpy(sums)
