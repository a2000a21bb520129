"""Computing fastai's flattened losses on plain tensors.

`CrossEntropyLossFlat` and its relatives turn their inputs into `TensorBase`, whose every operation runs Python code.
"""

from functools import partial
from typing import Any

import torch
from fastai.losses import BaseLoss
from fastai.torch_core import TensorBase
from torch import Tensor, nn

from fastbatch import compat
from fastbatch.utils.packages import is_fastai_function, is_torch_function, keeps_fastai_methods
from fastbatch.utils.patches import patched


def _runs_no_user_code(loss_func: Any) -> bool:
    if not isinstance(loss_func, BaseLoss) or type(loss_func).__call__ is not BaseLoss.__call__:
        return False
    inner = loss_func.func
    forward = getattr(type(inner), "forward", None)
    return (
        keeps_fastai_methods(loss_func, "__call__", compat.LOSS_INPUT_CAST)
        and type(inner).__call__ is nn.Module.__call__
        and (is_torch_function(forward) or is_fastai_function(forward))
        and "forward" not in vars(inner)
        and not compat.has_hooks(inner)
        and all(buffer is None or type(buffer) is Tensor for buffer in compat.own_buffers(inner))
    )


def _classes_last(axis: int, tensor: Tensor) -> Tensor:
    tensor = (tensor if axis == -1 else tensor.transpose(axis, -1)).contiguous()
    return tensor.float() if tensor.dtype is torch.float64 else tensor  # as `TensorBase` does


def loss_and_copy(loss_func: Any, pred: Any, yb: Any) -> tuple[Any, Any]:
    """Return what fastai puts in `learn.loss_grad` and in `learn.loss`, with the same types."""
    if not (len(yb) == 1 and type(pred) is type(yb[0]) is Tensor and _runs_no_user_code(loss_func)):
        loss = loss_func(pred, *yb)
        return loss, loss.clone()
    with patched(loss_func, **{compat.LOSS_INPUT_CAST: partial(_classes_last, loss_func.axis)}):
        loss = loss_func(pred, *yb)
    return compat.retyped(loss, TensorBase), compat.retyped(loss.clone(), TensorBase)
