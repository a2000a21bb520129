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


def denominator(loss_func: Any, yb: Any, rows: int) -> float:
    """What a mean loss divides by: the rows of the targets, or for cross-entropy the weights of those that count."""
    entropy = _cross_entropy(loss_func)
    if entropy is None or len(yb) != 1 or not isinstance(yb[0], Tensor) or yb[0].is_floating_point():
        return len(yb[0]) if len(yb) and isinstance(yb[0], Tensor) and yb[0].ndim else rows
    targets = yb[0].as_subclass(Tensor).long()
    counted = targets != _setting(entropy, "ignore_index", -100)
    weight = _setting(entropy, "weight")
    return float(counted.sum() if weight is None else weight.to(targets.device)[targets[counted]].double().sum())


class Reduction:
    """Finds out whether a loss is a sum or a mean over items, and warns once if it is neither."""

    def __init__(self) -> None:
        self._loss_func: Any = None
        self._is_sum: bool | None = None
        self._calls, self._warned = 0, False

    def is_sum(self, loss_func: Any, pred: Any, yb: Any, rows: int) -> bool:
        """By the loss's `reduction` where that is all there is to know, or else by trying it."""
        mixer = getattr(loss_func, "__self__", None)
        mixed = isinstance(mixer, MixHandler)
        stated = bool(_setting(mixer.old_lf if mixed and mixer else loss_func, "reduction") == "sum")
        if mixed or _cross_entropy(loss_func) is not None:
            return stated
        if loss_func is not self._loss_func:
            self._loss_func, self._is_sum, self._calls = loss_func, None, 0
        self._calls += 1
        # Again at calls 2, 4, 8 and so on, since an ignored target need not turn up in the first batch.
        if self._is_sum is None or (self._calls.bit_count() == 1 and not self._warned):
            try:
                found, plain = _probe(loss_func, nested.map_tensors(lambda t: t.detach(), pred), yb, rows)
            except Exception:  # a loss that cannot be tried on other rows
                found, plain = stated, False
            self._is_sum = found if self._is_sum is None else self._is_sum
            if not plain and not self._warned:
                self._warned = True
                warnings.warn(
                    "The loss is not a plain mean or sum over items, so sharing a batch among ranks or micro-batches "
                    "can change its gradient. For class weights or ignored targets, pass CrossEntropyLossFlat or "
                    "nn.CrossEntropyLoss itself as `loss_func`, and the result is exact.",
                    stacklevel=2,
                )
        return stated if self._is_sum is None else self._is_sum


def _probe(loss_func: Any, pred: Any, yb: Any, rows: int) -> tuple[bool | None, bool]:
    """Whether the loss is a sum (None if this batch cannot tell), and whether its parts make up its whole."""

    def loss_of(*parts: slice) -> float:
        sizes = [len(range(rows)[part]) for part in parts]
        picked = nested.join_rows([nested.take_rows((pred, *yb), part, rows) for part in parts], sizes)
        with torch.no_grad(), rng.aside(0, cuda=True):
            return float(copy(loss_func)(*picked))  # a copy: some losses keep their last terms

    if not nested.can_take_rows(yb, rows):
        raise ValueError("The targets have no row for each item.")
    few = slice(min(rows, 4))
    once, twice = loss_of(few), loss_of(few, few)
    is_sum = abs(twice - 2 * once) < abs(twice - once) if once and math.isfinite(once) else None
    if rows < 2 or not math.isfinite(whole := loss_of(slice(rows))):
        return is_sum, True
    cut = max(1, rows // 3)
    first, second = loss_of(slice(cut)), loss_of(slice(cut, rows))
    guesses = first + second, (first * cut + second * (rows - cut)) / rows
    return is_sum, any(math.isclose(whole, guess, rel_tol=2e-3, abs_tol=1e-7) for guess in guesses)
