"""Pickling the batches that workers send back."""

import io
import math
import pickle
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_storage, reduce_tensor, reduce_typed_storage

from fastbatch import compat
from fastbatch.data.workers.shared_buffers import SharedBufferPool
from fastbatch.utils import pickling
from fastbatch.utils.tensors import is_plain_data, with_type

#: A smaller tensor is copied through the pipe. That is faster than setting up a block of shared memory, which would
#: also hold a file descriptor for as long as the tensor is kept.
INLINE_BYTES = 256 * 1024


class Prepickled:
    """Pickles `content` at once, and unpickles as `content` itself. `by_value` pickles it as cloudpickle does.

    multiprocessing pickles in a background thread, where an error (shared memory that is full, an object that cannot
    be pickled) is only printed, and the receiver waits for ever.
    """

    def __init__(self, content: Any, by_value: bool, buffers: SharedBufferPool | None = None) -> None:
        file = io.BytesIO()
        pickler = (_CloudPickler if by_value else _Pickler)(file, pickle.HIGHEST_PROTOCOL)
        pickler.buffers = buffers
        pickler.dump(content)
        self.data = file.getvalue()

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self.data,)


def dumps(content: Any) -> bytes:
    """Return `content` as bytes that hold the values of each tensor, and not all of the storage behind a view."""
    try:
        return _dump(_Pickler, content)
    except (pickle.PicklingError, AttributeError):  # a class that a function or a notebook defines
        return _dump(_CloudPickler, content)


def _dump(kind: "type[_Pickler | _CloudPickler]", content: Any) -> bytes:
    pickler = kind(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    pickler.inline = True
    pickler.dump(content)
    return file.getvalue()


def pack(content: Any) -> Tensor:
    """Return `content` as one tensor of bytes, so that many large items need only one block of shared memory."""
    return torch.frombuffer(bytearray(dumps(content)), dtype=torch.uint8)


def unpack(packed: Tensor) -> Any:
    """Return the content that was packed."""
    return pickle.loads(packed.numpy().data)


class _Pickler(pickle.Pickler):
    buffers: SharedBufferPool | None = None
    inline = False  # no tensor goes through shared memory

    def reducer_override(self, obj: Any) -> Any:
        return _reduce_inline(obj) if self.inline else _reduce(obj, self.buffers)


class _CloudPickler(pickling.Pickler):
    """Also pickles lambdas and what a notebook defines, which a spawned worker could not import."""

    buffers: SharedBufferPool | None = None
    inline = False

    def reducer_override(self, obj: Any) -> Any:
        reduced = _reduce_inline(obj) if self.inline else _reduce(obj, self.buffers)
        return super().reducer_override(obj) if reduced is NotImplemented else reduced


def _reduce(obj: Any, buffers: SharedBufferPool | None) -> Any:
    """Reduce a tensor to the shared buffer that it lies in, to bytes if it is small, or to torch's shared memory."""
    if isinstance(obj, torch.UntypedStorage):
        return reduce_small_storage(obj) if obj.nbytes() < INLINE_BYTES else reduce_storage(obj)
    if isinstance(obj, torch.TypedStorage):
        return reduce_typed_storage(obj)
    if not isinstance(obj, Tensor) or not is_plain_data(obj):
        return NotImplemented
    plain = compat.retyped(obj, Tensor)
    if buffers and plain.is_cpu and (index := buffers.mark_full(plain.data_ptr())) is not None:
        return _from_buffer, (buffers.file.name, index, tuple(plain.shape), type(obj), vars(obj))
    if plain.is_cpu and 0 < plain.nbytes < INLINE_BYTES and plain.is_contiguous():
        return _reduce_inline(obj)
    return reduce_tensor(obj) if type(obj) is Tensor else (with_type, (plain, type(obj), vars(obj)))


def reduce_small_storage(storage: torch.UntypedStorage) -> Any:
    """Reduce the storage behind some tensors on the CPU to its bytes."""
    return _storage_of, (torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy(),)


def _storage_of(values: Any) -> torch.UntypedStorage:
    return torch.tensor(values, device="cpu").untyped_storage()


def _reduce_inline(obj: Any) -> Any:
    """Reduce a tensor to the bytes of its values."""
    if not isinstance(obj, Tensor) or not is_plain_data(obj):
        return NotImplemented
    plain = compat.retyped(obj, Tensor)
    if not plain.is_cpu or not plain.numel():
        return NotImplemented
    values = plain.reshape(-1)
    values = values if values.stride() == (1,) else values.clone(memory_format=torch.contiguous_format)
    return _from_bytes, (
        bytearray(values.view(torch.uint8).numpy().data),
        plain.dtype,
        tuple(plain.shape),
        type(obj),
        vars(obj),
    )


def _from_bytes(data: bytearray, dtype: torch.dtype, shape: tuple[int, ...], kind: type, state: dict[str, Any]) -> Any:
    return with_type(torch.frombuffer(data, dtype=dtype).view(shape), kind, state)


def _from_buffer(name: str, index: int, shape: tuple[int, ...], kind: type, state: dict[str, Any]) -> Any:
    values = SharedBufferPool.copy_out(name, index, math.prod(shape))  # only uint8 is stacked in the buffers
    return with_type(torch.from_numpy(values).view(shape), kind, state)
