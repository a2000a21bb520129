"""Small summaries of items and batches, by which two processes can tell whether they hold the same values."""

import os
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence, Set
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd
import torch
from fastcore.foundation import L
from numpy.typing import NDArray
from PIL import Image

from fastbatch.utils.tensors import detach_plain

#: For each path into a value, such as "[0]": a checksum or, for floats, a tolerance followed by weighted sums.
Summary = dict[str, int | list[float]]

_MAX_DEPTH = 8
_MAX_MEMBERS = 256  # of a collection that is not an array of numbers; a longer one is sampled evenly
_ROUNDING = 4e-6  # of float32 results on two kinds of processor, relative to their norm


def summarize(value: Any) -> Summary:
    """Return the summary of an item or batch. It holds only text and numbers, and ignores a file name's folder."""
    return dict(_leaves(value, "", _MAX_DEPTH))


def differences(a: Summary, b: Summary) -> list[str]:
    """Return the paths, such as "[0]" or "['label']", at which two summaries differ by more than rounding."""
    return [path for path in {**a, **b} if not _alike(a.get(path), b.get(path))]


def digest(summary: Summary) -> str:
    """Return a summary as a short text, for comparisons that can only ask for equality."""
    rounded = [(at, v if isinstance(v, int) else [f"{x:.6g}" for x in v]) for at, v in sorted(summary.items())]
    return f"{_checksum(rounded):08x}"


def _alike(a: int | list[float] | None, b: int | list[float] | None) -> bool:
    if not isinstance(a, list) or not isinstance(b, list):
        return a == b
    return all(abs(x - y) <= max(a[0], b[0]) for x, y in zip(a[1:], b[1:], strict=True))


def _checksum(value: Any) -> int:
    return zlib.crc32(ascii(value).encode())


def _leaves(x: Any, path: str, depth: int) -> Iterator[tuple[str, int | list[float]]]:
    if (array := _as_array(x)) is not None:
        yield from _array_leaves(array, path)
    elif isinstance(x, str | os.PathLike):
        is_path = isinstance(x, os.PathLike) or (os.path.isabs(x) and "\n" not in x)
        yield path, _checksum(os.path.basename(x) if is_path else str(x))
    elif isinstance(x, bytes | bytearray | memoryview):
        yield path, zlib.crc32(bytes(x))
    elif depth and (members := _members(x)) is not None:
        yield f"{path} (size)", len(members)
        for name, member in members[:: 1 + len(members) // _MAX_MEMBERS]:
            yield from _leaves(member, path + name, depth - 1)
    else:
        yield path, _checksum(re.sub(r" at 0x\w+", "", repr(x)))


def _as_array(x: Any) -> NDArray[Any] | None:
    """Return `x` as an array if it consists of numbers, and None otherwise."""
    if isinstance(x, torch.Tensor):
        t = detach_plain(x).cpu()
        if t.is_nested:
            return None
        t = t.dequantize() if t.is_quantized else t.to_dense()
        return (t.float() if t.is_floating_point() and t.dtype != torch.float64 else t).numpy(force=True)
    is_vector = isinstance(x, list | tuple) and len(x) > 8 and set(map(type, x)) in ({int}, {float})
    if is_vector or isinstance(x, np.ndarray | Number | np.bool_ | Image.Image):
        array = np.asarray(x)
        return array if array.dtype.kind in "biufc" else None
    return None


def _array_leaves(array: NDArray[Any], path: str) -> Iterator[tuple[str, int | list[float]]]:
    if array.dtype.kind in "biu":
        yield path, zlib.crc32(array.tobytes(), _checksum(array.shape))
        return
    values = (np.stack([array.real, array.imag]) if array.dtype.kind == "c" else array).astype(np.float64).ravel()
    finite = np.isfinite(values)
    yield f"{path} (shape)", zlib.crc32(np.flatnonzero(~finite).tobytes(), _checksum(array.shape))
    values = np.where(finite, values, 0).clip(-1e100, 1e100)
    # Weights that vary by position, so that moving values around changes the sums too.
    weights = np.modf(np.arange(1, len(values) + 1) ** 1.5 * 0.618034)[0] - 0.5
    tolerance = _ROUNDING * np.sqrt(np.square(values).sum())
    mean = values.sum() / np.sqrt(max(1, len(values)))
    yield path, [float(tolerance), float(mean), float((values * weights).sum())]


def _members(x: Any) -> list[tuple[str, Any]] | None:
    """Return the members of a collection or an object, each with its part of a path. None if `x` has none."""
    if isinstance(x, pd.DataFrame):
        x = {name: column.to_numpy() for name, column in x.items()}
    if isinstance(x, Mapping | pd.Series):
        return sorted(((f"[{str(key)!r}]", value) for key, value in x.items()), key=lambda member: member[0])
    if isinstance(x, Set):
        x = sorted(x, key=repr)
    elif isinstance(x, np.ndarray):
        x = x.ravel().tolist()
    elif isinstance(x, torch.Tensor):
        x = x.unbind()
    if isinstance(x, Sequence | L):
        return [(f"[{i}]", value) for i, value in enumerate(x)]
    # Not `slot_names`, which adds those of base classes: checkpoints hold these summaries.
    slots = {name: getattr(x, name, None) for name in getattr(type(x), "__slots__", ())}
    attributes = {} if callable(x) else {**slots, **getattr(x, "__dict__", {})}
    return [(f".{name}", value) for name, value in sorted(attributes.items())] or None
