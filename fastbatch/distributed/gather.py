"""Sending each rank's slice of a batch or of a model's output to the others, and back, with exact gradients.

Gradients are averaged over the ranks in the end. So the gradient that goes from the joined batch into a slice is
multiplied by the number of ranks, and the one that comes back is divided by it. What all ranks compute alike, such as
a loss with parameters of its own, then needs no factor.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastbatch.distributed.communicator import Communicator
from fastbatch.distributed.tensor_copy import as_bytes
from fastbatch.utils import nested
from fastbatch.utils.tensors import strip_subclass, subclass_of, with_type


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
        _Form(tuple(p.shape), p.dtype, p.is_cpu, p.requires_grad, subclass_of(t), vars(t))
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
        own: Tensor = with_type(_Scatter.apply(comm, *map(strip_subclass, pieces)), subclass_of(tensor), vars(tensor))
        return own

    return nested.take_rows(batch, slices[comm.rank], rows, cut)
