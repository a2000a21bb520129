"""Stepping a fastai `Optimizer` with torch's multi-tensor operations.

fastai calls each of the optimizer's step functions (`opt.cbs`) on each parameter. Here each has a counterpart that
takes a `_Bucket` of parameters, and the same keywords. `opt.state` keeps its layout, and nothing is kept between steps.
"""

import math
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import torch
from fastai import optimizer as stock
from torch import Tensor, nn
from torch.nn.functional import softplus

from fastbatch.compat import foreach
from fastbatch.utils.packages import is_fastai_function, keeps_fastai_methods

_AVERAGES = ("grad_avg", "sqr_avg")
_STATE = frozenset({*_AVERAGES, "step", "do_wd", "force_train"})
_DTYPES = (torch.float32, torch.float64)
_PLAIN = (nn.Parameter, Tensor)
_MOST_VALUES = 2**24  # in a bucket, which bounds the memory that its denominators take


class NotCoveredError(Exception):
    """The optimizer has to run as it is. The message says why."""


class _Bucket(NamedTuple):
    """Parameters with the same hyperparameters, weight-decay rule, step count, dtype and device."""

    hypers: dict[str, Any]
    params: list[Tensor]
    grads: list[Tensor]
    states: list[dict[str, Any]]

    def averages(self, name: str) -> list[Tensor]:
        """Return one of the running averages for each parameter. It starts at zero."""
        if name not in self.states[0]:
            for state, grad in zip(self.states, self.grads, strict=True):
                state[name] = torch.zeros_like(grad)
        return [state[name] for state in self.states]


def _weight_decay(bucket: _Bucket, lr: float, wd: float, do_wd: bool = True, **_: Any) -> None:
    if do_wd and wd != 0:
        foreach.mul_(bucket.params, 1 - lr * wd)


def _l2_reg(bucket: _Bucket, wd: float, do_wd: bool = True, **_: Any) -> None:
    if do_wd and wd != 0:
        foreach.add_(bucket.grads, bucket.params, alpha=wd)


def _average_grad(bucket: _Bucket, mom: float, dampening: bool = False, **_: Any) -> None:
    foreach.mul_(averages := bucket.averages("grad_avg"), mom)
    foreach.add_(averages, bucket.grads, alpha=1 - mom if dampening else 1.0)


def _average_sqr_grad(bucket: _Bucket, sqr_mom: float, dampening: bool = True, **_: Any) -> None:
    foreach.mul_(averages := bucket.averages("sqr_avg"), sqr_mom)
    foreach.addcmul_(averages, bucket.grads, bucket.grads, value=1 - sqr_mom if dampening else 1.0)


def _step_stat(bucket: _Bucket, step: int = 0, **_: Any) -> None:
    for state in bucket.states:
        state["step"] = step + 1


def _sgd_step(bucket: _Bucket, lr: float, **_: Any) -> None:
    foreach.add_(bucket.params, bucket.grads, alpha=-lr)


def _momentum_step(bucket: _Bucket, lr: float, grad_avg: Tensor, **_: Any) -> None:
    foreach.add_(bucket.params, bucket.averages("grad_avg"), alpha=-lr)


def _rms_prop_step(bucket: _Bucket, lr: float, sqr_avg: Tensor, eps: float, grad_avg: Any = None, **_: Any) -> None:
    foreach.add_(denominators := foreach.sqrt(bucket.averages("sqr_avg")), eps)
    directions = bucket.grads if grad_avg is None else bucket.averages("grad_avg")
    foreach.addcdiv_(bucket.params, directions, denominators, value=-lr)


def _debias(mom: float, step: int) -> float:
    return float(stock.debias(mom, 1 - mom, step))


def _adam_denominators(bucket: _Bucket, sqr_mom: float, step: int, eps: float) -> Any:
    denominators = foreach.div(bucket.averages("sqr_avg"), _debias(sqr_mom, step))
    foreach.sqrt_(denominators)
    foreach.add_(denominators, eps)
    return denominators


def _adam_step(bucket: _Bucket, lr: float, mom: float, step: int, sqr_mom: float, eps: float, **_: Any) -> None:
    denominators = _adam_denominators(bucket, sqr_mom, step, eps)
    foreach.addcdiv_(bucket.params, bucket.averages("grad_avg"), denominators, value=-lr / _debias(mom, step))


def _radam_step(
    bucket: _Bucket, lr: float, mom: float, step: int, sqr_mom: float, eps: float, beta: float, **_: Any
) -> None:
    longest = 2 / (1 - sqr_mom) - 1  # the length of the moving average: rho in the paper on RAdam
    length = longest - 2 * step * sqr_mom**step / (1 - sqr_mom**step)
    if length <= 5:
        foreach.add_(bucket.params, bucket.averages("grad_avg"), alpha=-lr / _debias(mom, step))
        return
    rectifier = math.sqrt((length - 4) * (length - 2) * longest / ((longest - 4) * (longest - 2) * length))
    denominators = _adam_denominators(bucket, sqr_mom, step, eps)
    if beta:
        denominators = [softplus(denominator, beta) for denominator in denominators]
    size = -lr * rectifier / _debias(mom, step)
    foreach.addcdiv_(bucket.params, bucket.averages("grad_avg"), denominators, value=size)


_OURS: list[Callable[..., None]] = [
    *(_weight_decay, _l2_reg, _average_grad, _average_sqr_grad, _step_stat),
    *(_sgd_step, _momentum_step, _rms_prop_step, _adam_step, _radam_step),
]
#: Our counterpart of a step function of fastai's, by the name that it was defined with.
_COUNTERPARTS = {function.__name__.removeprefix("_"): function for function in _OURS}


def _step_functions(opt: Any) -> list[Callable[..., None]]:
    """Return the counterparts of the optimizer's step functions."""
    if not isinstance(opt, stock.Optimizer) or not keeps_fastai_methods(opt, "all_params", "step"):
        raise NotCoveredError(f"{type(opt).__name__}.step is not that of fastai's Optimizer")
    if type(opt).step is not stock.Optimizer.step:
        raise NotCoveredError(f"{type(opt).__name__} has a step of its own")
    found = []
    for cb in opt.cbs:
        function, keywords = (cb.func, cb.keywords) if type(cb) is partial and not cb.args else (cb, {})
        ours = _COUNTERPARTS.get(function.__code__.co_name) if is_fastai_function(function) else None
        if ours is None or not keywords.keys() <= {"dampening"}:
            raise NotCoveredError(f"it has the step function {getattr(cb, '__name__', cb)}")
        found.append(partial(ours, **keywords) if keywords else ours)
    return found


def _is_like(tensor: Any, param: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout is torch.strided and tensor.dtype is param.dtype


def _buckets(opt: Any) -> list[_Bucket]:
    """Sort the parameters that have a gradient into buckets."""
    buckets, addresses = [], set()
    for group, hypers in zip(opt.param_lists, opt.hypers, strict=False):
        if not _STATE.isdisjoint(hypers) or not all(type(x) is float or isinstance(x, Real) for x in hypers.values()):
            raise NotCoveredError("a hyperparameter is not a number, or has the name of a parameter's state")
        open_buckets: dict[Any, _Bucket] = {}
        values = 0
        for param in group:
            state, grad = opt.state[param], getattr(param, "grad", None)
            if grad is None:
                continue
            if type(param) not in _PLAIN or param.dtype not in _DTYPES or not _is_like(grad, param):
                raise NotCoveredError("a parameter or its gradient is not a plain dense tensor in float32 or float64")
            held = [name for name in _AVERAGES if name in state]
            if not _STATE.issuperset(state) or not all(_is_like(state[name], param) for name in held):
                raise NotCoveredError("a parameter's state has other entries or dtypes than fastai gives it")
            if (address := param.data_ptr()) in addresses and address:
                raise NotCoveredError("a parameter is listed twice, or shares its memory with another")
            addresses.add(address)
            values += param.numel()
            key = state.get("do_wd", True), state.get("step"), param.dtype, param.device, values // _MOST_VALUES, *held
            if (bucket := open_buckets.get(key)) is None:
                buckets.append(bucket := open_buckets.setdefault(key, _Bucket(hypers, [], [], [])))
            bucket.params.append(param.data)  # as in fastai, autograd is not told of the update
            bucket.grads.append(grad.data)
            bucket.states.append(state)
    return buckets


def step(opt: Any) -> None:
    """Do what `opt.step()` does, or change nothing and raise `NotCoveredError`."""
    functions = _step_functions(opt)
    for bucket in _buckets(opt):
        for function in functions:
            function(bucket, **{**bucket.states[0], **bucket.hypers})


def zero_grad(opt: Any) -> None:
    """Do what `opt.zero_grad()` does. Zeros are not None: fastai goes on updating a parameter that has them."""
    if type(opt) is stock.Optimizer and keeps_fastai_methods(opt, "all_params", "zero_grad"):
        grads = [grad for group in opt.param_lists for p in group if (grad := getattr(p, "grad", None)) is not None]
        if grads and all(type(g) is Tensor and g.layout is torch.strided and not g.requires_grad for g in grads):
            foreach.zero_(grads)
            return
    opt.zero_grad()


def why_not_covered(opt: Any) -> str | None:
    """Return why `step` would not take `opt` as it is now, or None if it would."""
    try:
        _step_functions(opt)
        _buckets(opt)
    except NotCoveredError as reason:
        return str(reason)
    return None
