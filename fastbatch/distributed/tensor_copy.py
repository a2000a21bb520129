"""Copying tensors of any layout and type, for buffers that are sparse, expanded or of a type that gloo lacks."""

import torch
from torch import Tensor


def unexpanded_view(tensor: Tensor) -> Tensor:
    """Return a view of a dense tensor without the repeats of `expand`, so that it can be written to."""
    tensor = tensor.detach().as_subclass(Tensor)
    for dim, (size, stride) in enumerate(zip(tensor.shape, tensor.stride(), strict=True)):
        if size > 1 and not stride:
            tensor = tensor.narrow(dim, 0, 1)
    return tensor


def overwrite(tensor: Tensor, source: Tensor) -> None:
    """Give `tensor` the values of `source`, in place."""
    if tensor.layout != torch.strided:
        with torch.no_grad():
            if tensor.layout != torch.sparse_coo:  # compressed layouts copy only between equal numbers of entries
                tensor.resize_as_sparse_(source.to(tensor.device))
            tensor.copy_(source)
        return
    target = unexpanded_view(tensor)
    target.copy_(source[tuple(map(slice, target.shape))])


def as_bytes(tensor: Tensor) -> Tensor:
    """Return the bytes of a dense tensor as a flat `uint8` tensor, which every backend can send."""
    return tensor.resolve_conj().contiguous().reshape(-1).view(torch.uint8)
