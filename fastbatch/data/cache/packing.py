"""Turning an item into a record of bytes, and back.

A record holds the length of its header, the header, and then the values of each tensor. Items with equal headers
differ only in those values, so a batch of them can be read in one go.
"""

import io
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from fastai.torch_core import TensorBase
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray
from PIL import Image, ImageFile
from torch import Tensor

from fastbatch import compat
from fastbatch.data import memory_reuse
from fastbatch.data.shared_memory import Bytes
from fastbatch.utils.tensors import is_plain_data, with_type

_LENGTH_BYTES = 8
_IMAGE_ATTRIBUTES = frozenset(vars(Image.new("L", (1, 1))))


def pack(item: Any, for_stacking: bool = False) -> list[memoryview]:
    """Return the parts of the record of `item`. With `for_stacking`, its tensors need not keep their strides."""
    pickled, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    pickler = _Pickler(pickled, 5, buffer_callback=buffers.append)
    pickler.keep_strides = not for_stacking
    pickler.dump(item)
    values = [buffer.raw() for buffer in buffers]
    stackable = for_stacking and is_stackable(item) and len(values) == len(item)
    header = pickle.dumps((pickled.getvalue(), [part.nbytes for part in values], stackable))
    return [memoryview(len(header).to_bytes(_LENGTH_BYTES, "little") + header), *values]


def is_stackable(item: Any) -> bool:
    """Whether `item` is a tuple of distinct tensors, which the default collation stacks and otherwise leaves alone."""
    return (
        type(item) is tuple
        and len(set(map(id, item))) == len(item)
        and all(isinstance(t, TensorBase) or (type(t) is Tensor and not vars(t)) for t in item)
    )


def _read_header(data: Bytes, offset: int) -> tuple[bytes, list[int], bool, int]:
    """Return the pickled item, the size of each tensor, whether it is stackable, and where in the record they start."""
    length = _LENGTH_BYTES + int.from_bytes(data[offset : offset + _LENGTH_BYTES].tobytes(), "little")
    pickled, sizes, stackable = pickle.loads(data[offset + _LENGTH_BYTES : offset + length].data)
    return pickled, sizes, stackable, length


def unpack(data: Bytes, offset: int, read: Callable[[int, int], Bytes]) -> Any:
    """Return the item whose record starts at `offset`. `read(start, size)` gives a copy, or a read-only view."""
    pickled, sizes, _, length = _read_header(data, offset)
    buffers, start = [], offset + length
    for size in sizes:
        buffers.append(read(start, size))
        start += size
    return pickle.loads(pickled, buffers=buffers)


def unpack_stacked(data: Bytes, offsets: NDArray[np.int64]) -> Any:
    """Return the items at `offsets` as a collated batch, or None unless they are stackable and have equal headers."""

    def gather(start: int, size: int) -> Bytes:
        """Copy `size` bytes, from `start` on, out of each record into a row of one array."""
        if len(offsets) * size < memory_reuse.LARGE_BYTES:
            windows: Bytes = as_strided(data, (len(data) - size + 1, size), (1, 1))
            return windows[offsets + start]
        parts = [data[offset : offset + size] for offset in (offsets + start).tolist()]
        return np.concatenate(parts, out=memory_reuse.reusable_bytes(len(parts) * size)).reshape(-1, size)

    pickled, sizes, stackable, start = _read_header(data, int(offsets[0]))
    if not stackable or offsets.max() + start > len(data):
        return None
    headers = gather(0, start)
    if (headers != headers[0]).any():
        return None
    buffers = []
    for size in sizes:
        buffers.append(gather(start, size))
        start += size
    return pickle.loads(pickled, buffers=buffers)


class _Pickler(pickle.Pickler):
    """Leaves the values of tensors out of the pickle, as buffers, and keeps the subclasses of tensors and images."""

    keep_strides = True  # later sums depend on them in the last bit

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, Tensor):
            return self._reduce_tensor(obj)
        if isinstance(obj, np.ndarray):
            return obj.__reduce_ex__(4)  # in the header, from where it comes back as a copy
        if isinstance(obj, Image.Image) and not isinstance(obj, ImageFile.ImageFile):
            if obj.palette is not None and obj.palette.mode != "RGB":
                raise pickle.PicklingError("Pillow does not pickle the transparency of a palette")
            added = {name: value for name, value in vars(obj).items() if name not in _IMAGE_ATTRIBUTES}
            return _rebuild_image, (type(obj), obj.__getstate__(), added)
        return NotImplemented

    def _reduce_tensor(self, tensor: Tensor) -> Any:
        plain = compat.retyped(tensor, Tensor)
        if not plain.is_cpu or not is_plain_data(plain):
            raise pickle.PicklingError("only dense tensors on the CPU that need no gradient can be kept")
        if not plain.numel():
            return _rebuild_empty, (plain.dtype, tuple(plain.shape), type(tensor), vars(tensor))
        axes = None
        if self.keep_strides and not plain.is_contiguous():
            in_memory = sorted(range(plain.ndim), key=plain.stride, reverse=True)
            plain, axes = plain.permute(in_memory), np.argsort(in_memory).tolist()
        values = pickle.PickleBuffer(plain.contiguous().view(-1).view(torch.uint8).numpy().data)
        return _rebuild_tensor, (values, plain.dtype, tuple(plain.shape), axes, type(tensor), vars(tensor))


def _rebuild_tensor(
    values: Bytes, dtype: torch.dtype, shape: tuple[int, ...], axes: list[int] | None, kind: type, state: dict[str, Any]
) -> Any:
    """Rebuild one tensor, or a stack of them if `values` has a row for each item of a batch."""
    writable = values if values.flags.writeable else values.copy()
    tensor = torch.from_numpy(writable).view(dtype).view(values.shape[:-1] + shape)
    return with_type(tensor if axes is None else tensor.permute(axes), kind, state)


def _rebuild_empty(dtype: torch.dtype, shape: tuple[int, ...], kind: type, state: dict[str, Any]) -> Any:
    return with_type(torch.empty(shape, dtype=dtype), kind, state)


def _rebuild_image(kind: type[Image.Image], state: list[Any], added: dict[str, Any]) -> Image.Image:
    image = object.__new__(kind)
    image.__setstate__(state)
    vars(image).update(added)
    return image
