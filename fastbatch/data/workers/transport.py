"""Pickling for the way to a worker and back."""

import io
import math
import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_storage, reduce_tensor, reduce_typed_storage

from fastbatch import compat
from fastbatch.data.workers.shared_buffers import SharedBufferPool
from fastbatch.utils import packages, pickling
from fastbatch.utils.tensors import is_plain_data, with_type

#: Below this, copying through the pipe is faster than setting up a block of shared memory.
INLINE_BYTES = 256 * 1024


class Parcel:
    """An object that is pickled now, and arrives as itself.

    multiprocessing pickles in a background thread, where an error (shared memory that is full, an object that cannot
    be pickled) is only printed, and the receiver waits for ever.
    """

    def __init__(self, content: Any, by_value: bool, trays: SharedBufferPool | None = None) -> None:
        buffer = io.BytesIO()
        pickler = (_CloudPickler if by_value else _Pickler)(buffer, pickle.HIGHEST_PROTOCOL)
        pickler.trays = trays
        pickler.dump(content)
        self.data = buffer.getvalue()

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self.data,)


def _from_bytes(data: bytearray, dtype: torch.dtype, shape: tuple[int, ...], kind: type, state: dict[str, Any]) -> Any:
    return with_type(torch.frombuffer(data, dtype=dtype).view(shape), kind, state)


def _from_tray(name: str, index: int, shape: tuple[int, ...], kind: type, state: dict[str, Any]) -> Any:
    return with_type(torch.from_numpy(SharedBufferPool.empty(name, index, math.prod(shape))).view(shape), kind, state)


def _reduce(obj: Any, trays: SharedBufferPool | None) -> Any:
    """Small tensors travel as bytes, and large ones through shared memory."""
    if isinstance(obj, torch.UntypedStorage):
        return reduce_storage(obj)
    if isinstance(obj, torch.TypedStorage):
        return reduce_typed_storage(obj)
    if not isinstance(obj, Tensor) or not is_plain_data(obj):
        return NotImplemented
    plain = compat.retyped(obj, Tensor)
    if trays and plain.is_cpu and (index := trays.hand_over(plain.data_ptr())) is not None:
        return _from_tray, (trays.file.name, index, tuple(plain.shape), type(obj), vars(obj))
    if plain.is_cpu and 0 < plain.nbytes < INLINE_BYTES and plain.is_contiguous() and not plain.is_shared():
        data = bytearray(plain.reshape(-1).view(torch.uint8).numpy().data)
        return _from_bytes, (data, plain.dtype, tuple(plain.shape), type(obj), vars(obj))
    return reduce_tensor(obj) if type(obj) is Tensor else (with_type, (plain, type(obj), vars(obj)))


class _Pickler(pickle.Pickler):
    trays: SharedBufferPool | None

    def reducer_override(self, obj: Any) -> Any:
        return _reduce(obj, self.trays)


class _CloudPickler(pickling.Pickler):
    """Also takes lambdas and what a notebook defines, which a spawned worker could not import."""

    trays: SharedBufferPool | None

    def reducer_override(self, obj: Any) -> Any:
        if packages.package_of(type(obj)) in ("multiprocessing", "ctypes"):  # a shared value must stay shared
            own = ForkingPickler(io.BytesIO()).dispatch_table.get(type(obj))
            return NotImplemented if own is None else own(obj)
        reduced = _reduce(obj, self.trays)
        return super().reducer_override(obj) if reduced is NotImplemented else reduced
