"""Making large batches in memory that has been used before. Fresh pages cost several times as much as filling them."""

import gc
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from fastai.data.transforms import IntToFloatTensor
from fastai.torch_core import TensorBase, TensorImage, TensorImageBase, TensorImageBW
from torch import Tensor

from fastbatch import compat
from fastbatch.data.shared_memory import Bytes
from fastbatch.utils import nested

LARGE = 1 << 20  # bytes; the C library reuses smaller blocks by itself
_WORTH_STACKING = 1 << 16
_ALIGNMENT = 64  # as torch's own tensors have
#: Blocks whose tensors have been freed, by the power of two that is their size.
_spare: defaultdict[int, deque[Bytes]] = defaultdict(lambda: deque(maxlen=2))


def recycled(size: int) -> Bytes:
    """`size` bytes, which go back among the spare blocks once nothing refers to them."""
    power = (size + _ALIGNMENT).bit_length()
    try:
        block = _spare[power].pop()
    except IndexError:
        block = np.empty(1 << power, np.uint8)  # pages that are never written take no memory
    start = -block.ctypes.data % _ALIGNMENT
    # Through a memoryview, which all views of the result keep alive. Views of a slice would skip it for the block.
    lent = np.frombuffer(block.data[start : start + size], np.uint8)
    weakref.finalize(lent.base, _spare[power].append, block)
    return lent


def stacked(tensors: list[Any], allocate: Callable[[int], Bytes]) -> Tensor | None:
    """`torch.stack(tensors)` in memory from `allocate`, or None unless they are many bytes in tensors of one kind."""
    kind = type(tensors[0])
    if kind is not Tensor and not issubclass(kind, TensorBase):
        return None
    first = compat.retyped(tensors[0], Tensor)
    size, like = len(tensors) * first.numel(), (torch.uint8, first.shape, True, torch.strided)
    if first.dtype != torch.uint8 or size < _WORTH_STACKING or any(type(t) is not kind or vars(t) for t in tensors):
        return None
    plain = tensors if kind is Tensor else [compat.retyped(t, Tensor) for t in tensors]
    if any((t.dtype, t.shape, t.is_cpu, t.layout) != like for t in plain) or not first.ndim:
        return None
    batch = allocate(size).reshape(len(plain), *first.shape)
    for row, tensor in zip(batch, plain, strict=True):
        np.copyto(row, tensor.numpy())  # NumPy moves the channels to the front three times as fast as torch
    return compat.retyped(torch.from_numpy(batch), kind)


def as_floats(batch: Any, tfm: Any) -> Any:
    """What `tfm` makes of `batch`, if it is fastai's `IntToFloatTensor` and that is images on the CPU; else None.

    fastai's goes over the images twice, in fresh memory, and with threads that then spin on the workers' cores.
    """
    if type(tfm) is not IntToFloatTensor or tfm.split_idx is not None or type(batch) is not tuple or not batch:
        return None
    images, *others = batch
    if type(images) not in (TensorImage, TensorImageBW) or any(isinstance(o, tuple | TensorImageBase) for o in others):
        return None
    plain = compat.retyped(images, Tensor)
    if plain.dtype != torch.uint8 or not plain.is_cpu or not plain.is_contiguous() or not plain.numel():
        return None
    extended = not all(method.implementation.__module__.startswith("fastai.") for method in type(tfm).encodes.methods)
    if extended or type(tfm.div) not in (int, float) or not _numpy_divides_alike(tfm.div):
        return None
    floats = recycled(4 * plain.numel()).view(np.float32).reshape(plain.shape)
    np.divide(plain.numpy(), np.float32(tfm.div), out=floats)
    result = compat.retyped(torch.from_numpy(floats), type(images))
    vars(result).update(vars(images))
    return result, *others


@cache
def _numpy_divides_alike(by: float) -> bool:
    """To the last bit, for every byte."""
    values = torch.arange(256, dtype=torch.uint8, device="cpu")
    return by != 0 and np.array_equal(values.numpy() / np.float32(by), values.float().div_(by).numpy())


def release_leftovers(batch: Any) -> None:
    """Free what the batch transforms left behind in making a large `batch`.

    One that passes over a label leaves an exception in a reference cycle, and with it the whole batch. Python collects
    by the count of objects and not by their size, so dozens of batches would pile up.
    """
    if gc.isenabled() and any(compat.retyped(t, Tensor).numel() >= LARGE // 4 for t in nested.tensors(batch)):
        gc.collect(1)
