"""The losses of torch and fastai whose reduction and divisor are known."""

from functools import partial
from typing import Any

from fastai.callback.mixup import MixHandler
from fastai.losses import BaseLoss, DiceLoss, FocalLoss, LabelSmoothingCrossEntropy
from torch import Tensor, nn
from torch.nn import functional

from fastbatch import compat
from fastbatch.utils.host_copy import HostCopy
from fastbatch.utils.tensors import as_double, strip_subclass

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
    return loss_func.__self__ if getattr(loss_func, "__func__", None) is MixHandler.lf else None


def is_library_loss(loss_func: Any) -> bool:
    """Whether `has_sum_reduction` and `Denominator` describe `loss_func` fully."""
    if (mixer := _mixer(loss_func)) is not None:  # it takes the plain mean of the loss of each item
        return _is_one_of(mixer.old_lf, (*_CROSS_ENTROPIES, *_ELEMENTWISE, LabelSmoothingCrossEntropy.forward))
    return _is_one_of(loss_func, _CROSS_ENTROPIES + _ELEMENTWISE)


def has_sum_reduction(loss_func: Any) -> bool:
    """Whether the loss was created with `reduction="sum"`."""
    mixer = _mixer(loss_func)
    return bool(_argument(loss_func if mixer is None else mixer.old_lf, "reduction") == "sum")


def _counts_labels(loss_func: Any, yb: Any) -> bool:
    """Whether `loss_func` is a cross-entropy on class indices, whose denominator depends on their values."""
    is_index = len(yb) == 1 and isinstance(yb[0], Tensor) and not yb[0].is_floating_point()
    return is_index and _is_one_of(loss_func, _CROSS_ENTROPIES)


def is_mean_over_items(loss_func: Any, yb: Any) -> bool:
    """Whether the loss of a batch with these targets is known to be the mean of its items' losses."""
    if (
        not _is_one_of(loss_func, _CROSS_ENTROPIES + _ELEMENTWISE)
        or _argument(loss_func, "reduction", "mean") != "mean"
    ):
        return False
    if not _counts_labels(loss_func, yb):
        return True
    ignored = strip_subclass(yb[0]) == _argument(loss_func, "ignore_index", -100)
    return _argument(loss_func, "weight") is None and not ignored.any()


class Denominator:
    """What a mean divides by: the number of targets or, for cross-entropy, the weights of those not ignored.

    Labels are counted on their device. If that starts before the forward pass, reading the count does not wait for it.
    """

    def __init__(self) -> None:
        self._counted: tuple[Any, ...] = ()  # the targets and class weights, held so that their ids stay theirs
        self._key: tuple[Any, ...] = ()
        self._count: HostCopy | None = None

    def start(self, loss_func: Any, yb: Any) -> HostCopy | None:
        """Start to count the labels, if that is needed and has not been done for these, and return the count."""
        if not _counts_labels(loss_func, yb):
            return None
        weight, ignored = _argument(loss_func, "weight"), _argument(loss_func, "ignore_index", -100)
        key = ignored, *((id(t), compat.write_count(t)) for t in (yb[0], weight) if t is not None)
        if key != self._key:
            targets = strip_subclass(yb[0]).long()
            counted = targets != ignored
            if weight is not None:  # a callback may yet replace labels that are out of range
                counted = as_double(weight.to(targets.device)[targets.clamp(0, len(weight) - 1)].where(counted, 0))
            self._counted, self._key, self._count = (yb[0], weight), key, HostCopy(counted.sum())
        return self._count

    def of(self, loss_func: Any, yb: Any, rows: int) -> float:
        """Return the denominator for a batch of `rows` items."""
        if (count := self.start(loss_func, yb)) is not None:
            return float(count.wait())
        return len(yb[0]) if len(yb) and isinstance(yb[0], Tensor) and yb[0].ndim else rows
