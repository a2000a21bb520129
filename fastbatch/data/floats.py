"""Turning a batch of images into floats on the CPU, without waiting for the system to hand out fresh memory."""

import weakref
from collections import deque
from typing import Any

import numpy as np
import torch
from fastai.torch_core import TensorImage
from torch import Tensor

from fastbatch import _private
from fastbatch.data.transport import with_type

#: The C library reuses smaller blocks by itself.
_LARGE = 4 << 20
_ALIGNMENT = 64  # as torch's own tensors have
#: Blocks whose tensors have been freed. Faulting in new pages for each batch takes several times as long as filling it.
_spare: deque[Any] = deque(maxlen=2)


def widened(batch: Any) -> Any:
    """`batch` with its images as floats, which `IntToFloatTensor` then divides in place."""
    return tuple(_as_float(x) if isinstance(x, TensorImage) else x for x in batch) if type(batch) is tuple else batch


def _as_float(images: Tensor) -> Any:
    plain = _private.retyped(images, Tensor)
    size = 4 * plain.numel()
    if size < _LARGE or plain.dtype != torch.uint8 or not plain.is_cpu or not plain.is_contiguous():
        return images
    floats = torch.from_numpy(_recycled(size)).view(torch.float32).view(plain.shape)
    return with_type(floats.copy_(plain), type(images), vars(images))


def _recycled(size: int) -> Any:
    """`size` bytes, which go back among the spare blocks once nothing refers to them."""
    block = _spare.pop() if _spare else None
    if block is None or len(block) < size + _ALIGNMENT:
        block = np.empty(size + _ALIGNMENT, np.uint8)
    start = -block.ctypes.data % _ALIGNMENT
    lent = block[start : start + size]
    weakref.finalize(lent, _spare.append, block)
    return lent
