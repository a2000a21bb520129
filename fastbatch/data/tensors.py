"""Taking a tensor of any type apart, and putting it together again."""

from typing import Any

import torch
from torch import Tensor

from fastbatch import compat


def with_type(tensor: Tensor, kind: type, state: dict[str, Any]) -> Any:
    """A plain `tensor` as a `kind` with the attributes in `state`."""
    tensor = tensor if kind is Tensor else compat.retyped(tensor, kind)
    vars(tensor).update(state)
    return tensor


def is_plain_data(tensor: Tensor) -> bool:
    """Whether a tensor is no more than its values, shape and attributes."""
    return not tensor.requires_grad and tensor.layout == torch.strided and not tensor.is_quantized
