"""Converting between tensor subclasses, such as fastai's `TensorImage`, and plain tensors, and between dtypes."""

from typing import Any

import torch
from torch import Tensor, nn

from fastbatch import compat


def strip_subclass(tensor: Tensor) -> Tensor:
    """Return `tensor` without its subclass, so that no `__torch_function__` runs. A `Parameter` has none, and stays."""
    return tensor if type(tensor) in (Tensor, nn.Parameter) else compat.retyped(tensor, Tensor)


def subclass_of(tensor: Tensor) -> type:
    """Return the type that `strip_subclass` takes off `tensor`."""
    return Tensor if type(tensor) is nn.Parameter else type(tensor)


def detach_plain(tensor: Tensor) -> Tensor:
    """Return a plain `Tensor` that shares the memory of `tensor`, without its subclass, attributes or graph."""
    return strip_subclass(tensor).detach()


def with_type(tensor: Tensor, kind: type, state: dict[str, Any]) -> Any:
    """Return a plain `tensor` as an instance of `kind` that has the attributes in `state`."""
    tensor = tensor if kind is Tensor else compat.retyped(tensor, kind)
    vars(tensor).update(state)
    return tensor


def is_plain_data(tensor: Tensor) -> bool:
    """Whether `tensor` can be rebuilt from its values, shape and attributes: dense, and with no gradient to track."""
    return not tensor.requires_grad and tensor.layout == torch.strided and not tensor.is_quantized


def as_double(tensor: Tensor) -> Tensor:
    """Return `tensor` in float64. An Apple GPU has no such type, so a tensor on one moves to the CPU first."""
    return (tensor.cpu() if tensor.is_mps else tensor).double()
