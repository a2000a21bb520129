"""An item as a record of bytes: a head that describes it, and then the values of its tensors.

Items with equal heads differ only in those values, so a batch of them can be read in one go.
"""

import io
import pickle
from typing import Any

import numpy as np
import torch
from fastai.torch_core import TensorBase
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray
from PIL import Image, ImageFile
from torch import Tensor

from fastbatch import compat
from fastbatch.data import large
from fastbatch.data.shared_memory import Bytes
from fastbatch.utils.tensors import is_plain_data, with_type

_LENGTH = 8  # bytes that give the length of the head
_IMAGE_ATTRIBUTES = frozenset(vars(Image.new("L", (1, 1))))


def pack(item: Any, for_stacking: bool = False) -> list[memoryview]:
    """The parts of a record. An item that is only going to be stacked need not keep the strides of its tensors."""
    skeleton, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    pickler = _Pickler(skeleton, 5, buffer_callback=buffers.append)
    pickler.keep_strides = not for_stacking
    pickler.dump(item)
    values = [buffer.raw() for buffer in buffers]
    stacks = for_stacking and is_row(item) and len(values) == len(item)
    head = pickle.dumps((skeleton.getvalue(), [part.nbytes for part in values], stacks))
    return [memoryview(len(head).to_bytes(_LENGTH, "little") + head), *values]


def is_row(item: Any) -> bool:
    """Whether `item` is a tuple of distinct tensors, which the usual collation stacks and otherwise leaves alone."""
    return (
        type(item) is tuple
        and len(set(map(id, item))) == len(item)
        and all(isinstance(t, TensorBase) or (type(t) is Tensor and not vars(t)) for t in item)
    )


def _head(data: Bytes, offset: int) -> tuple[bytes, list[int], bool, int]:
    """What `pack` wrote, and the length of it."""
    length = _LENGTH + int.from_bytes(data[offset : offset + _LENGTH].tobytes(), "little")
    skeleton, sizes, stacks = pickle.loads(data[offset + _LENGTH : offset + length].data)
    return skeleton, sizes, stacks, length


def unpack(data: Bytes, offset: int) -> Any:
    """The item whose record starts at `offset` in `data`, which is read-only."""
    skeleton, sizes, _, length = _head(data, offset)
    buffers, start = [], offset + length
    for size in sizes:
        buffers.append(data[start : start + size])
        start += size
    return pickle.loads(skeleton, buffers=buffers)


def unpack_stacked(data: Bytes, offsets: NDArray[np.int64]) -> Any:
    """The items at `offsets` as a batch, or None unless they are rows of one kind."""

    def rows(start: int, size: int) -> Bytes:
        if len(offsets) * size < large.LARGE:
            windows: Bytes = as_strided(data, (len(data) - size + 1, size), (1, 1))
            return windows[offsets + start]
        parts = [data[offset : offset + size] for offset in (offsets + start).tolist()]
        return np.concatenate(parts, out=large.recycled(len(parts) * size)).reshape(-1, size)

    skeleton, sizes, stacks, start = _head(data, int(offsets[0]))
    if not stacks or offsets.max() + start > len(data) or ((heads := rows(0, start)) != heads[0]).any():
        return None
    buffers = []
    for size in sizes:
        buffers.append(rows(start, size))
        start += size
    return pickle.loads(skeleton, buffers=buffers)


class _Pickler(pickle.Pickler):
    keep_strides = True  # later sums depend on them in the last bit

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, Tensor):
            return self._reduce_tensor(obj)
        if isinstance(obj, np.ndarray):
            return obj.__reduce_ex__(4)  # in the head, from where it comes back as a copy
        if isinstance(obj, Image.Image) and not isinstance(obj, ImageFile.ImageFile):
            if obj.palette is not None and obj.palette.mode != "RGB":
                raise pickle.PicklingError("Pillow does not pickle the transparency of a palette")
            added = {name: value for name, value in vars(obj).items() if name not in _IMAGE_ATTRIBUTES}
            return _image, (type(obj), obj.__getstate__(), added)
        return NotImplemented

    def _reduce_tensor(self, tensor: Tensor) -> Any:
        plain = compat.retyped(tensor, Tensor)
        if not plain.is_cpu or not is_plain_data(plain):
            raise pickle.PicklingError("only dense tensors on the CPU that need no gradient can be kept")
        if not plain.numel():
            return _empty, (plain.dtype, tuple(plain.shape), type(tensor), vars(tensor))
        axes = None
        if self.keep_strides and not plain.is_contiguous():
            in_memory = sorted(range(plain.ndim), key=plain.stride, reverse=True)
            plain, axes = plain.permute(in_memory), np.argsort(in_memory).tolist()
        values = pickle.PickleBuffer(plain.contiguous().view(-1).view(torch.uint8).numpy().data)
        return _tensor, (values, plain.dtype, tuple(plain.shape), axes, type(tensor), vars(tensor))


def _tensor(
    values: Bytes, dtype: torch.dtype, shape: tuple[int, ...], axes: list[int] | None, kind: type, state: dict[str, Any]
) -> Any:
    """`values` are those of one tensor, or have a row for each item of a batch."""
    own = values if values.flags.writeable else values.copy()
    tensor = torch.from_numpy(own).view(dtype).view(values.shape[:-1] + shape)
    return with_type(tensor if axes is None else tensor.permute(axes), kind, state)


def _empty(dtype: torch.dtype, shape: tuple[int, ...], kind: type, state: dict[str, Any]) -> Any:
    return with_type(torch.empty(shape, dtype=dtype), kind, state)


def _image(kind: type[Image.Image], state: list[Any], added: dict[str, Any]) -> Image.Image:
    image = object.__new__(kind)
    image.__setstate__(state)
    vars(image).update(added)
    return image
