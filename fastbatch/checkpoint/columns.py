"""Checksums of the whole arrays, columns and lists behind a dataset, which see a change to a single label.

They add to the sample of loaded items, and never stand for it: what is not found here is simply not compared here.
"""

import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import torch
from fastcore.foundation import L
from numpy.typing import NDArray
from torch import Tensor

from fastbatch.checkpoint import owners
from fastbatch.checkpoint.encoding import UNREADABLE, bare
from fastbatch.data.sources import Source
from fastbatch.utils import packages

#: By path: the number of entries, and a checksum or, for floats, sums over blocks with what rounding may add to each.
Checksums = dict[str, tuple[int, int | Tensor]]

_MOST_VALUES, _MOST_OF_ALL = 2**23, 2**25  # numbers that are read of one column, and of all
_MOST_OBJECTS = 2**18  # Python objects that are read of one column
_MOST_COLUMNS, _DEPTH, _BLOCKS = 512, 10, 256
_ROUNDING = 5e-7  # of a block's sum of magnitudes
_SCRATCH = ("cache", "memo")


def checksums(source: Source) -> Checksums:
    """Those of a loader's dataset and sampler. The smallest columns come first, since labels are among them."""
    dataset = source.dl.dataset
    finder = _Finder(min(source.dl.n or 1, 1024))
    found = dict(finder.columns(dataset, "dataset", _DEPTH))
    for name in ("sampler", "batch_sampler"):
        sampler = getattr(source, name, None)
        found.update(finder.columns(getattr(sampler, "weights", None), f"{name}.weights", 1))
    result: Checksums = {}
    room = _MOST_OF_ALL
    for path, column in sorted(found.items(), key=lambda pair: _cost(pair[1]))[:_MOST_COLUMNS]:
        room -= min(_cost(column), _MOST_VALUES)
        if room >= 0:
            with suppress(*UNREADABLE):
                result.update({at: (len(column), value) for at, value in _sums(column, path, 2)})
    for name in ("fingerprint", "_fingerprint"):  # Hugging Face's is random after some kinds of `map`
        own = vars(dataset).get(name) if hasattr(dataset, "__dict__") else None
        own = own or (getattr(type(dataset), name, None) and getattr(dataset, name))
        if isinstance(own, str | int) and packages.package_of(type(dataset)) != "datasets":
            result[f"dataset.{name}"] = 1, zlib.crc32(str(own).encode())
    return result


def differences(saved: Checksums, now: Checksums) -> list[str]:
    """The columns that both have, at the same length and with other values. Others may be filled on first use."""
    return [path for path, (n, old) in saved.items() if now.get(path, (-1,))[0] == n and not _alike(old, now[path][1])]


def _alike(a: int | Tensor, b: int | Tensor) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.shape == b.shape and bool(((a[0] - b[0]).abs() <= torch.maximum(a[1], b[1])).all())
    return type(a) is type(b) and bool(a == b)


class _Finder:
    """Looks for whatever may have an entry for each item."""

    def __init__(self, fewest: int) -> None:
        self.fewest, self.seen = fewest, dict[int, Any]()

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
            if getattr(x, "ndim", 1) and getattr(x, "layout", torch.strided) == torch.strided and len(x) >= self.fewest:
                yield path, x.to_numpy() if kind is pd.Series else x
        elif issubclass(kind, list | tuple | dict) and len(x) >= max(self.fewest, 17):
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
        if packages.is_users(package) or hasattr(kind, "__len__") or package in ("fastai", "fasttransform", "types"):
            yield from ((f".{name}", value) for name, value in getattr(x, "__dict__", {}).items())
        if callable(x) or hasattr(kind, "__getitem__"):
            outer = owners.outer_variables(x, ("__getitem__", "__getitems__", "__call__"))
            yield from ((f" (variable {name})", value) for name, value in outer.items())
        if package == "fasttransform" and (function := owners.unwrapped(x)) is not x:
            yield "", function


def _cost(column: Any) -> int:
    """In numbers read, of which a Python object is worth 32."""
    if isinstance(column, Tensor | np.ndarray) and column.dtype != object:
        return int(np.prod(column.shape))
    return max(32 * len(column), getattr(column, "nbytes", 0) // 4)


def _sums(column: Any, path: str, depth: int) -> Iterator[tuple[str, int | Tensor]]:
    step = 1 + (_cost(column) - 1) // _MOST_VALUES if len(column) else 1
    if packages.package_of(type(column)) == "pyarrow":
        column = column.take(np.arange(0, len(column), step)) if step > 1 else column
        column, step = column.to_numpy(zero_copy_only=False), 1
    if isinstance(column, dict):
        if len(column) > _MOST_OBJECTS or not all(isinstance(key, str | int | os.PathLike) for key in column):
            return
        keys = sorted(column, key=str)  # they may have come from a set or a folder, in any order
        column = [column[key] for key in keys]
    part = column[::step]
    if isinstance(part, Tensor):
        t = bare(part).cpu()
        part = (t.float() if t.is_floating_point() and t.element_size() < 4 else t).numpy(force=True)
    if isinstance(part, np.ndarray) and part.dtype.kind in "biuf":
        yield path, _of_numbers(part) if part.size <= 2 * _MOST_VALUES else 0
    else:
        yield from _of_objects(part.ravel().tolist() if isinstance(part, np.ndarray) else list(part), path, depth)


def _of_objects(values: list[Any], path: str, depth: int) -> Iterator[tuple[str, int | Tensor]]:
    kinds = set(map(type, values))

    def all_are(base: Any) -> bool:
        return bool(kinds) and all(issubclass(kind, base) for kind in kinds)

    if all_are(int | float | np.integer | np.floating | np.bool_):
        if (array := np.array(values)).dtype.kind in "biuf":
            yield path, _of_numbers(array)
    elif any(issubclass(kind, str | os.PathLike) for kind in kinds):
        texts = [str(v) if isinstance(v, str | os.PathLike) else "" for v in values]
        shared = os.path.commonprefix([text for text in texts if text]).rfind(os.sep) + 1  # noqa: RUF071
        # Files may lie under several roots, of which any may have moved.
        texts = [os.path.basename(t) if os.path.isabs(t) and shared <= 1 else t[shared:] for t in texts]
        yield path, zlib.crc32("\0".join(texts).encode(errors="replace"))
    elif all_are(Tensor | np.ndarray):
        sizes = [int(np.prod(v.shape)) for v in values[:: 1 + len(values) // 16]]
        if max(sizes) * len(values) <= _MOST_VALUES and len(values) <= _MOST_OBJECTS // 4:
            arrays = [bare(v).double().numpy(force=True) if isinstance(v, Tensor) else v for v in values]
            if (joined := np.concatenate([a.ravel() for a in arrays])).dtype.kind in "biuf":
                yield path, _of_numbers(joined)
    elif depth and all_are(Mapping):
        for key in list(values[0])[:16]:
            yield from _of_objects([v.get(key) for v in values], f"{path}[:][{key!r}]", depth - 1)
    elif depth and all_are(list | tuple):
        if len(lengths := set(map(len, values))) == 1 and max(lengths) <= 16:
            for i, part in enumerate(zip(*values, strict=True)):
                yield from _of_objects(list(part), f"{path}[:][{i}]", depth - 1)
        elif sum(map(len, values)) <= 8 * _MOST_OBJECTS:
            yield from _of_objects([member for v in values for member in v], path, depth - 1)
    elif depth and all(packages.is_users(packages.package_of(kind)) for kind in kinds):  # records of the user's
        yield from _of_objects([getattr(v, "__dict__", {}) for v in values], path, depth)


def _of_numbers(array: NDArray[Any]) -> int | Tensor:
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
