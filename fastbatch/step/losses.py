"""How a loss over a batch is made up of the losses over its parts."""

import math
import warnings
from copy import copy
from functools import partial
from typing import Any

import torch
from fastai.callback.mixup import MixHandler
from fastai.losses import BaseLoss
from torch import Tensor, nn
from torch.nn import functional

from fastbatch import nested, rng


def _setting(loss_func: Any, name: str, default: Any = None) -> Any:
    return (
        loss_func.keywords.get(name, default) if isinstance(loss_func, partial) else getattr(loss_func, name, default)
    )


def _cross_entropy(loss_func: Any) -> Any:
    """The cross-entropy that `loss_func` is, or None."""
    inner = loss_func.func if isinstance(loss_func, BaseLoss) else loss_func
    function = inner.func if isinstance(inner, partial) else inner
    known = isinstance(inner, nn.CrossEntropyLoss | nn.NLLLoss) or function in (
        functional.cross_entropy,
        functional.nll_loss,
    )
    own_forward = isinstance(inner, nn.Module) and not type(inner).forward.__module__.startswith("torch.")
    return inner if known and not own_forward else None


def denominator(loss_func: Any, yb: Any) -> float:
    """What a mean loss divides by: the items, or for cross-entropy the weights of the targets that count."""
    entropy = _cross_entropy(loss_func)
    if entropy is None or len(yb) != 1 or not isinstance(yb[0], Tensor) or yb[0].is_floating_point():
        return nested.count_rows(yb) or 0
    targets = yb[0].as_subclass(Tensor).long()
    counted = targets != _setting(entropy, "ignore_index", -100)
    weight = _setting(entropy, "weight")
    return float(counted.sum() if weight is None else weight.to(targets.device)[targets[counted]].double().sum())


class Reduction:
    """Finds out whether a loss is a sum or a mean over items, and warns once if it is neither."""

    def __init__(self) -> None:
        self._known: tuple[Any, bool] | None = None

    def is_sum(self, loss_func: Any, pred: Any, yb: Any) -> bool:
        """By the loss's `reduction`, or else by trying it on this batch."""
        if self._known is not None and self._known[0] is loss_func:
            return self._known[1]
        mixer = getattr(loss_func, "__self__", None)
        mixed = isinstance(mixer, MixHandler)
        stated = _setting(mixer.old_lf if mixed and mixer else loss_func, "reduction")
        if mixed or _cross_entropy(loss_func) is not None:
            return bool(stated == "sum")
        try:
            found = _probe(loss_func, nested.map_tensors(lambda t: t.detach(), pred), yb)
        except Exception:  # a loss that cannot be tried on other rows
            found = stated == "sum"
        if found is None:
            return bool(stated == "sum")
        self._known = loss_func, found
        return found


def _probe(loss_func: Any, pred: Any, yb: Any) -> bool | None:
    """Whether the loss doubles when a row is repeated; None if this batch cannot tell."""
    rows = nested.count_rows(yb) or 0

    def loss_of(*parts: slice) -> float:
        picked = nested.join_rows([nested.take_rows((pred, yb), part, rows) for part in parts])
        with torch.no_grad(), rng.aside(0, cuda=True):
            return float(copy(loss_func)(picked[0], *picked[1]))  # a copy: some losses keep their last terms

    few = min(rows, 8)
    whole = loss_of(slice(few))
    if few < 2 or whole == 0 or not math.isfinite(whole):
        once, twice = whole, loss_of(slice(few), slice(few))
        return abs(twice - 2 * once) < abs(twice - once) if once and math.isfinite(once) else None
    half = few // 2
    first, second = loss_of(slice(half)), loss_of(slice(half, few))
    as_sum, as_mean = first + second, (first * half + second * (few - half)) / few
    if not any(math.isclose(whole, guess, rel_tol=2e-3) for guess in (as_sum, as_mean)):
        warnings.warn(
            "The loss is not a plain mean or sum over items, so sharing a batch among ranks or micro-batches changes "
            "its gradient. For class weights or ignored targets, pass CrossEntropyLossFlat or nn.CrossEntropyLoss "
            "itself as `loss_func`, and the result is exact.",
            stacklevel=2,
        )
        twice = loss_of(slice(few), slice(few))
        return abs(twice - 2 * whole) < abs(twice - whole)
    return abs(whole - as_sum) < abs(whole - as_mean)
