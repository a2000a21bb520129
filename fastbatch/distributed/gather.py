"""Joining the ranks' slices of a batch or of a model's output, and cutting them again, with exact gradients.

Gradients are averaged over the ranks in the end. So the gradient that goes from the joined batch into a slice is
multiplied by the number of ranks, and the one that comes back is divided by it. What all ranks compute alike, such as
a loss with parameters of its own, then needs no factor.
"""

from collections.abc import Mapping, Sequence
from enum import Enum
from numbers import Number
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from fastbatch.distributed.communicator import Communicator
from fastbatch.distributed.tensor_copy import as_bytes
from fastbatch.utils import nested
from fastbatch.utils.tensors import strip_subclass, with_type

_PLAIN = (type(None), Number, str, bytes, Enum, np.ndarray, np.generic)


class _Gather(torch.autograd.Function):
    """Returns the `pieces` of all ranks, which have been received, with this rank's `own` among them."""

    @staticmethod
    def forward(ctx: Any, comm: Communicator, own: Tensor, pieces: list[Tensor]) -> tuple[Tensor, ...]:
        ctx.comm = comm
        return tuple((own if rank == comm.rank else piece).detach() for rank, piece in enumerate(pieces))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, Tensor, None]:
        return None, _Scatter.apply(ctx.comm, *grads) * ctx.comm.world, None


class _Scatter(torch.autograd.Function):
    """Returns this rank's one of `pieces`, which all ranks hold."""

    @staticmethod
    def forward(ctx: Any, comm: Communicator, *pieces: Tensor) -> Tensor:
        ctx.comm = comm
        return pieces[comm.rank].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        pieces = all_gather(ctx.comm, "the gradient of the inputs", grad)
        return None, *(piece / ctx.comm.world for piece in pieces)


def is_gather(node: Any) -> bool:
    """Whether this autograd node is where a slice or micro-batch has joined the others."""
    return type(node).__name__ == f"{_Gather.__name__}Backward"


class _Form(NamedTuple):
    """All about a tensor but its values."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    is_cpu: bool
    requires_grad: bool
    kind: type
    attributes: dict[str, Any]


class _Slot:
    """Marks the place of a tensor in a structure that is sent without it."""


def all_gather(comm: Communicator, where: str, own: Any) -> list[Any]:
    """Return each rank's `own`: tensors of any shapes, in any structure. Gradients flow back into this rank's."""
    given = list(nested.tensors(own))
    plain = list(map(strip_subclass, given))
    forms = [
        _Form(tuple(p.shape), p.dtype, p.is_cpu, p.requires_grad, _kind(t), vars(t))
        for t, p in zip(given, plain, strict=True)
    ]
    described = comm.all_gather_object(where, (nested.map_tensors(lambda _: _Slot(), own), forms))
    skeletons, all_forms = zip(*described, strict=True)
    received = _exchange(comm, where, plain, all_forms)
    for index in range(max(map(len, received))):  # ranks differ in this number if they list a tensor for each item
        if any(index < len(each) and each[index].requires_grad for each in all_forms):
            pieces = [each[index] if index < len(each) else torch.empty(0) for each in received]
            mine = pieces[comm.rank]
            if not mine.requires_grad and mine.is_floating_point():  # every rank must have the same graph
                mine = mine.detach().requires_grad_()
            for each, piece in zip(received, _Gather.apply(comm, mine, pieces), strict=True):
                each[index : index + 1] = [piece][: len(each) - index]
    return [_filled(*each) for each in zip(skeletons, received, all_forms, strict=True)]


def _exchange(comm: Communicator, where: str, own: list[Tensor], forms: Sequence[list[_Form]]) -> list[list[Tensor]]:
    """Send all of this rank's tensors in one message, and return those of each rank."""
    if comm.world == 1:
        return [own]
    sizes = [[int(np.prod(form.shape)) * form.dtype.itemsize for form in each] for each in forms]
    message = torch.empty(max(1, *map(sum, sizes)), dtype=torch.uint8, device=comm.device)
    for tensor, place in zip(own, message[: sum(sizes[comm.rank])].split(sizes[comm.rank]), strict=False):
        place.copy_(as_bytes(tensor.detach()))

    def unpacked(rank: int, data: Tensor) -> list[Tensor]:
        chunks = zip(data[: sum(sizes[rank])].split(sizes[rank]), forms[rank], strict=False)
        return [c.to("cpu" if f.is_cpu else c.device, copy=True).view(f.dtype).view(f.shape) for c, f in chunks]

    messages = comm.all_gather_tensor(where, message)
    return [own if rank == comm.rank else unpacked(rank, data) for rank, data in enumerate(messages)]


def _filled(skeleton: Any, tensors: list[Tensor], forms: list[_Form]) -> Any:
    typed = (with_type(t, form.kind, form.attributes) for t, form in zip(tensors, forms, strict=True))
    return nested.map_leaves(lambda leaf: next(typed) if isinstance(leaf, _Slot) else leaf, skeleton)


def scatter(comm: Communicator, batch: Any, slices: Sequence[slice], rows: int) -> Any:
    """Return this rank's one of the `slices` of a `batch` that all ranks hold. Its gradient is that of all slices."""

    def cut(tensor: Tensor) -> Tensor:
        pieces = [tensor[each] if tensor.shape[:1] == (rows,) else tensor for each in slices]
        if not tensor.requires_grad:
            return pieces[comm.rank]
        own: Tensor = with_type(_Scatter.apply(comm, *map(strip_subclass, pieces)), _kind(tensor), vars(tensor))
        return own

    return nested.take_rows(batch, slices[comm.rank], rows, cut)


def _kind(tensor: Tensor) -> type:
    return Tensor if strip_subclass(tensor) is tensor else type(tensor)


# Joining the parts


class NotJoined:
    """Takes the place of a value that differs between the parts of a batch, and has no row for each item.

    Such a value may be a loss that the model has reduced, or may go unused. Only its use is an error.
    """

    def __init__(self, what: str) -> None:
        self._what = what

    def __repr__(self) -> str:
        return f"<{self._what}, which fastbatch could not join>"

    def _refuse(self, *args: Any) -> NoReturn:
        raise ValueError(
            f"The model's output or the batch holds {self._what}. It has no row for each item, or rows of different "
            "shapes, so those of the slices or micro-batches cannot be joined. Perhaps the model computes the loss."
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __pow__ = _refuse
    __neg__ = __bool__ = __float__ = __getitem__ = __lt__ = __gt__ = __eq__ = _refuse
    __hash__ = object.__hash__

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> bool:
        if func is not torch.is_floating_point:  # which `MixedPrecision` asks of every output
            nested.map_leaves(lambda leaf: isinstance(leaf, cls) and leaf._refuse(), (args, kwargs))
        return False


def sendable(x: Any, rows: int, lists: Any = list) -> Any:
    """Return `x` without the objects that `join` could not join, such as a cache. They may be large."""
    if isinstance(x, (Tensor, NotJoined, *_PLAIN)) or _lists_items([x], [rows], lists):
        return x
    children = nested.children(x)
    if children is None:
        return NotJoined(f"a {type(x).__name__}")
    return nested.rebuild(x, [sendable(child, rows, lists) for child in children])


def _lists_items(parts: Sequence[Any], sizes: Sequence[int], lists: Any) -> bool:
    """Whether each of `parts` has an entry for each of its items."""
    listed = all(isinstance(p, lists) or nested.is_column(p) for p in parts) and list(map(len, parts)) == list(sizes)
    return listed and any(map(nested.is_item_list, parts, sizes))


def join(parts: Sequence[Any], sizes: Sequence[int], like: Any, lists: Any = list) -> Any:
    """Return the whole of which `parts` are slices of these `sizes`, with the types that this rank's, `like`, has.

    What all parts have alike, such as a learned scale, is kept once. Only `lists` may have an entry for each item.
    """
    if _lists_items(parts, sizes, lists):
        return type(parts[0])([entry for part in parts for entry in part])
    if odd := [part for part in parts if isinstance(part, NotJoined)]:
        return odd[0]
    if isinstance(like, Tensor) and all(isinstance(part, Tensor) for part in parts):
        return _join_tensors(list(map(strip_subclass, parts)), sizes, like)
    if all(isinstance(part, np.ndarray) and part.shape[:1] == (n,) for part, n in zip(parts, sizes, strict=True)):
        return np.concatenate(parts)
    if len({_layout(part) for part in (*parts, like)}) == 1 and (own := nested.children(like)) is not None:
        columns = zip(own, *(nested.children(part) or () for part in parts), strict=True)
        return nested.rebuild(like, [join(column, sizes, first, lists) for first, *column in columns])
    if all(isinstance(part, _PLAIN) for part in parts) and all(np.array_equal(part, parts[0]) for part in parts):
        return parts[0]
    return NotJoined(f"a {type(like).__name__}")


def _layout(x: Any) -> Any:
    children = nested.children(x)
    return tuple(x) if isinstance(x, Mapping) else None if children is None else len(children)


def _join_tensors(parts: list[Tensor], sizes: Sequence[int], like: Tensor) -> Any:
    first = parts[0]
    if all(part.shape == (n, *first.shape[1:]) for part, n in zip(parts, sizes, strict=True)):
        whole = torch.cat(parts)
    elif all(part.equal(first) for part in parts[1:]):
        whole = torch.stack(parts).mean(0) if first.requires_grad else first
    else:
        return NotJoined(f"a tensor of the shapes {[tuple(part.shape) for part in parts[:3]]}")
    return with_type(whole, _kind(like), vars(like))
