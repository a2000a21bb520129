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

#: For each place in a value: a checksum or, for floats, a tolerance followed by a few weighted sums.
Summary = dict[str, int | list[float]]

_DEPTH = 8
_MOST_MEMBERS = 256  # of a collection that is not an array of numbers; a longer one is sampled evenly
_ROUNDING = 4e-6  # of float32 results on two kinds of processor, relative to their norm


def summarize(value: Any) -> Summary:
    """The summary of any item or batch. It holds only text and numbers, and ignores the folder of a file name."""
    return dict(_leaves(value, "", _DEPTH))


def differences(a: Summary, b: Summary) -> list[str]:
    """The places, such as "[0]" or "['label']", at which two summaries differ by more than rounding."""
    return [place for place in {**a, **b} if not _alike(a.get(place), b.get(place))]


def digest(summary: Summary) -> str:
    """A summary as a short text, for comparisons that can only ask for equality."""
    rounded = [(at, v if isinstance(v, int) else [f"{x:.6g}" for x in v]) for at, v in sorted(summary.items())]
    return f"{_checksum(rounded):08x}"


def _alike(a: int | list[float] | None, b: int | list[float] | None) -> bool:
    if not isinstance(a, list) or not isinstance(b, list):
        return a == b
    return all(abs(x - y) <= max(a[0], b[0]) for x, y in zip(a[1:], b[1:], strict=True))


def _checksum(value: Any) -> int:
    return zlib.crc32(ascii(value).encode())


def _leaves(x: Any, place: str, depth: int) -> Iterator[tuple[str, int | list[float]]]:
    if (array := _as_array(x)) is not None:
        yield from _array_leaves(array, place)
    elif isinstance(x, str | os.PathLike):
        is_path = isinstance(x, os.PathLike) or (os.path.isabs(x) and "\n" not in x)
        yield place, _checksum(os.path.basename(x) if is_path else str(x))
    elif isinstance(x, bytes | bytearray | memoryview):
        yield place, zlib.crc32(bytes(x))
    elif depth and (members := _members(x)) is not None:
        yield f"{place} (size)", len(members)
        for name, member in members[:: 1 + len(members) // _MOST_MEMBERS]:
            yield from _leaves(member, place + name, depth - 1)
    else:
        yield place, _checksum(re.sub(r" at 0x\w+", "", repr(x)))


def _as_array(x: Any) -> NDArray[Any] | None:
    """`x` as an array, if it consists of numbers."""
    if isinstance(x, torch.Tensor):
        t = detach_plain(x).cpu()
        if t.is_nested:
            return None
        t = t.dequantize() if t.is_quantized else t.to_dense()
        return (t.float() if t.is_floating_point() and t.dtype != torch.float64 else t).numpy(force=True)
    flat = isinstance(x, list | tuple) and len(x) > 8 and len(kinds := set(map(type, x))) == 1 and kinds <= {int, float}
    if flat or isinstance(x, np.ndarray | Number | np.bool_ | Image.Image):
        array = np.asarray(x)
        return array if array.dtype.kind in "biufc" else None
    return None


def _array_leaves(array: NDArray[Any], place: str) -> Iterator[tuple[str, int | list[float]]]:
    if array.dtype.kind in "biu":
        yield place, zlib.crc32(array.tobytes(), _checksum(array.shape))
        return
    values = (np.stack([array.real, array.imag]) if array.dtype.kind == "c" else array).astype(np.float64).ravel()
    finite = np.isfinite(values)
    yield f"{place} (shape)", zlib.crc32(np.flatnonzero(~finite).tobytes(), _checksum(array.shape))
    values = np.where(finite, values, 0).clip(-1e100, 1e100)
    # Weights that vary by position, so that moving values around changes the sums too.
    weights = np.modf(np.arange(1, len(values) + 1) ** 1.5 * 0.618034)[0] - 0.5
    tolerance = _ROUNDING * np.sqrt(np.square(values).sum())
    mean = values.sum() / np.sqrt(max(1, len(values)))
    yield place, [float(tolerance), float(mean), float((values * weights).sum())]


def _members(x: Any) -> list[tuple[str, Any]] | None:
    """What a collection or an object holds, with the text that names each member."""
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
    slots = {name: getattr(x, name, None) for name in getattr(type(x), "__slots__", ())}
    attributes = {} if callable(x) else {**slots, **getattr(x, "__dict__", {})}
    return [(f".{name}", value) for name, value in sorted(attributes.items())] or None
