"""The losses of torch and fastai whose reduction and denominator are known without trying them."""

from functools import partial
from typing import Any

from fastai.callback.mixup import MixHandler
from fastai.losses import BaseLoss, DiceLoss, FocalLoss
from torch import Tensor, nn
from torch.nn import functional

from fastbatch.utils.tensors import as_double

_CROSS_ENTROPIES = (nn.CrossEntropyLoss.forward, nn.NLLLoss.forward, functional.cross_entropy, functional.nll_loss)
_ELEMENTWISE = (
    *(
        kind.forward
        for kind in (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss, nn.BCELoss, nn.BCEWithLogitsLoss)
    ),
    *(functional.mse_loss, functional.l1_loss, functional.smooth_l1_loss, functional.huber_loss),
    *(functional.binary_cross_entropy, functional.binary_cross_entropy_with_logits),
    *(FocalLoss.forward, DiceLoss.__call__),
)


def _unwrapped(loss_func: Any) -> Any:
    """Return the loss inside a flattening wrapper such as `CrossEntropyLossFlat`, or else `loss_func` itself."""
    return loss_func.func if type(loss_func).__call__ is BaseLoss.__call__ else loss_func


def _code_of(loss: Any) -> Any:
    """Return the function that runs when `loss` is called, so that a subclass which overrides it is not recognised."""
    if isinstance(loss, partial):
        return loss.func
    if type(loss).__call__ is nn.Module.__call__:
        return getattr(loss.forward, "__func__", None)
    return type(loss).__call__ if isinstance(loss, DiceLoss) else loss


def _is_one_of(loss_func: Any, functions: tuple[Any, ...]) -> bool:
    code = _code_of(_unwrapped(loss_func))
    return any(code is function for function in functions)


def _argument(loss_func: Any, name: str, default: Any = None) -> Any:
    loss = _unwrapped(loss_func)
    return loss.keywords.get(name, default) if isinstance(loss, partial) else getattr(loss, name, default)


def _mixer(loss_func: Any) -> Any:
    """Return the `MixUp` or `CutMix` callback that has replaced the learner's loss with `loss_func`, or None."""
    return owner if isinstance(owner := getattr(loss_func, "__self__", None), MixHandler) else None


def is_library_loss(loss_func: Any) -> bool:
    """Whether `has_sum_reduction` and `denominator` describe `loss_func` fully, so that it need not be probed."""
    return _mixer(loss_func) is not None or _is_one_of(loss_func, _CROSS_ENTROPIES + _ELEMENTWISE)


def has_sum_reduction(loss_func: Any) -> bool:
    """Whether the loss was created with `reduction="sum"`."""
    mixer = _mixer(loss_func)
    return bool(_argument(loss_func if mixer is None else mixer.old_lf, "reduction") == "sum")


def denominator(loss_func: Any, yb: Any, rows: int) -> float:
    """Return what a mean divides by: the number of targets or, for cross-entropy, the weights of those not ignored."""
    if not len(yb) or not isinstance(yb[0], Tensor):
        return rows
    if len(yb) != 1 or yb[0].is_floating_point() or not _is_one_of(loss_func, _CROSS_ENTROPIES):
        return len(yb[0]) if yb[0].ndim else rows
    targets = yb[0].as_subclass(Tensor).long()
    counted = targets != _argument(loss_func, "ignore_index", -100)
    weight = _argument(loss_func, "weight")
    return float(counted.sum() if weight is None else as_double(weight.to(targets.device)[targets[counted]]).sum())
