"""Stacking and converting large image batches in memory that has been used before.

The C library returns a large block to the system when it is freed, so each new batch would get fresh pages, and
faulting those in costs several times as much as filling them. Together with workers/shared_buffers.py, this made
loading 1.3 times as fast for uint8 tensors and 1.5 times for cached photos (64×3×224×224, 2 workers on 2 CPU cores).
The results equal fastai's to the bit. For any input that is not covered, a function returns None and fastai's own
code does the work.
"""

import ctypes
import gc
import mmap
import sys
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import chain
from typing import Any

import numpy as np
import torch
from fastai.data.transforms import IntToFloatTensor
from fastai.torch_core import TensorBase, TensorCategory, TensorImage, TensorImageBase, TensorImageBW, TensorMask
from torch import Tensor

from fastbatch import compat
from fastbatch.data.shared_memory import Bytes
from fastbatch.utils import nested
from fastbatch.utils.tensors import with_type

LARGE_BYTES = 1 << 20  # bytes; the C library reuses smaller blocks by itself
_MIN_STACKED_BYTES = 1 << 16
_ALIGNMENT = 64  # as torch's own tensors have
_MADV_WIPEONFORK, _MADV_KEEPONFORK = 18, 19
#: Blocks whose tensors have been freed, by the power of two that is their size.
_free_blocks: defaultdict[int, deque[Bytes]] = defaultdict(lambda: deque(maxlen=2))


def reusable_bytes(size: int) -> Bytes:
    """Return `size` uninitialised bytes, whose memory is used again once nothing refers to them."""
    power = (size + _ALIGNMENT).bit_length()
    block = _take_block(power)
    start = -block.ctypes.data % _ALIGNMENT
    # Through a memoryview, which all views of the result keep alive. Views of a slice would skip it for the block.
    result = np.frombuffer(block.data[start : start + size], np.uint8)
    weakref.finalize(result.base, _free_blocks[len(block).bit_length() - 1].append, block)
    return result


def _take_block(power: int) -> Bytes:
    """Return a block of `2**power` bytes or of twice that, so that training can use those of validation batches."""
    for free in (_free_blocks[power], _free_blocks[power + 1]):
        with suppress(IndexError):
            return free.pop()
    _free_blocks[power - 1].clear()  # the new block will do their work too
    return np.empty(1 << power, np.uint8)  # pages that are never written take no memory


@contextmanager
def not_inherited() -> Iterator[None]:
    """Keep the free blocks from the workers that are forked inside this block. Linux only.

    Otherwise this process would copy each page as it writes there again, and the workers would keep the old ones.
    """
    free = {power: _free_blocks.pop(power) for power in list(_free_blocks)} if sys.platform == "linux" else {}

    def advise(advice: int) -> None:
        for block in chain.from_iterable(map(list, free.values())):
            start = block.ctypes.data + -block.ctypes.data % mmap.PAGESIZE
            length = max(0, block.ctypes.data + len(block) - start) // mmap.PAGESIZE * mmap.PAGESIZE
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), advice)

    advise(_MADV_WIPEONFORK)
    try:
        yield
    finally:
        advise(_MADV_KEEPONFORK)
        _free_blocks.update(free)


def stack_uint8(tensors: list[Any], allocate: Callable[[int], Bytes]) -> Tensor | None:
    """Return `torch.stack(tensors)` in memory from `allocate`, or None unless they are large, uint8 and all alike."""
    kind = type(tensors[0])
    if kind is not Tensor and not issubclass(kind, TensorBase):
        return None
    first = compat.retyped(tensors[0], Tensor)
    size = len(tensors) * first.numel()
    if first.dtype != torch.uint8 or size < _MIN_STACKED_BYTES or any(type(t) is not kind or vars(t) for t in tensors):
        return None
    plain = tensors if kind is Tensor else [compat.retyped(t, Tensor) for t in tensors]
    expected = (torch.uint8, first.shape, torch.strided)
    if not first.ndim or not all(t.is_cpu and (t.dtype, t.shape, t.layout) == expected for t in plain):
        return None
    batch = allocate(size).reshape(len(plain), *first.shape)
    for row, tensor in zip(batch, plain, strict=True):
        np.copyto(row, tensor.numpy())  # NumPy moves the channels to the front three times as fast as torch
    return compat.retyped(torch.from_numpy(batch), kind)


def stack_targets(targets: list[tuple[Any, ...]]) -> list[Tensor] | None:
    """Return the stacked columns of `targets`, or None unless each holds class labels, or large uint8 masks or images.

    In a worker, torch would make a new block of shared memory even for a few labels.
    """
    if len(set(map(len, targets))) > 1:
        return None
    stacked = []
    for column in map(list, zip(*targets, strict=True)):
        if all(type(label) is TensorCategory and not vars(label) for label in column):
            plain = [compat.retyped(label, Tensor) for label in column]
            batch = None if any(t.ndim for t in plain) else compat.retyped(torch.stack(plain), TensorCategory)
        else:
            batch = stack_uint8(column, reusable_bytes)
        if batch is None:
            return None
        stacked.append(batch)
    return stacked


def int_to_float(batch: Any, tfm: Any) -> Any:
    """Return `tfm(batch)` if `tfm` is fastai's `IntToFloatTensor` and `batch` has uint8 images on the CPU, or None.

    fastai's version goes over the images twice, in fresh memory, and with threads that then spin on the workers' cores.
    """
    if type(tfm) is not IntToFloatTensor or tfm.split_idx is not None or type(batch) is not tuple:
        return None
    images = [part for part in batch if isinstance(part, tuple | TensorImageBase)]
    if not images or not all(map(_is_bytes_on_cpu, images)):
        return None
    extended = not all(method.implementation.__module__.startswith("fastai.") for method in type(tfm).encodes.methods)
    if extended or type(tfm.div) not in (int, float) or not _numpy_divides_alike(tfm.div):
        return None
    if any(type(part) is TensorMask for part in images) and (type(tfm.div_mask) is not int or tfm.div_mask != 1):
        return None
    return tuple(_converted(part, tfm.div) if isinstance(part, TensorImageBase) else part for part in batch)


def _is_bytes_on_cpu(images: Any) -> bool:
    if type(images) not in (TensorImage, TensorImageBW, TensorMask):
        return False
    plain = compat.retyped(images, Tensor)
    return plain.dtype == torch.uint8 and plain.is_cpu and plain.is_contiguous() and plain.numel() > 0


def _converted(images: Tensor, divisor: float) -> Tensor:
    """Return masks as int64, and other images as float32 divided by `divisor`."""
    values = compat.retyped(images, Tensor).numpy()
    if type(images) is TensorMask:
        converted: Any = reusable_bytes(8 * values.size).view(np.int64).reshape(values.shape)
        np.copyto(converted, values)
    else:
        converted = reusable_bytes(4 * values.size).view(np.float32).reshape(values.shape)
        np.divide(values, np.float32(divisor), out=converted)
    result: Tensor = with_type(torch.from_numpy(converted), type(images), vars(images))
    return result


@cache
def _numpy_divides_alike(divisor: float) -> bool:
    """Whether NumPy and torch agree to the last bit when they divide any byte by `divisor`."""
    values = torch.arange(256, dtype=torch.uint8, device="cpu")
    return divisor != 0 and np.array_equal(values.numpy() / np.float32(divisor), values.float().div_(divisor).numpy())


def collect_garbage(batch: Any) -> None:
    """Collect the garbage that the batch transforms have left behind, if `batch` is large.

    A transform that skips a label leaves an exception in a reference cycle, and with it the whole batch. Python
    collects by the count of objects and not by their size, so dozens of batches would pile up.
    """
    if gc.isenabled() and any(compat.retyped(t, Tensor).numel() >= LARGE_BYTES // 4 for t in nested.tensors(batch)):
        gc.collect(1)
