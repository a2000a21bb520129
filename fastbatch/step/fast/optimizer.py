"""Stepping a fastai `Optimizer` with torch's multi-tensor operations.

fastai calls each of the optimizer's step functions (`opt.cbs`) on each parameter. Here each has a counterpart that
takes a `_Bucket` of parameters, and the same keywords. `opt.state` keeps its layout. Those that make up
`Adam` are replaced all together by torch's fused AdamW, where it can take the parameters.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import chain
from numbers import Real
from operator import is_
from typing import Any, NamedTuple

import torch
from fastai import optimizer as stock
from torch import Tensor, nn
from torch.nn.functional import softplus

from fastbatch import compat
from fastbatch.compat import foreach
from fastbatch.utils.packages import is_fastai_function, keeps_fastai_methods

_AVERAGES = ("grad_avg", "sqr_avg")
_STATE = frozenset({*_AVERAGES, "step", "do_wd", "force_train"})
_DTYPES = (torch.float32, torch.float64)
_NUMBERS = (float, Real)  # the first is far quicker to check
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

    def scalar(self, value: float) -> Any:
        """Return `value` as an operand. On the CPU, torch would make a tensor of it again for each parameter."""
        return torch.full((), value, dtype=self.params[0].dtype, device="cpu") if self.params[0].is_cpu else value

    def add_(self, tensors: Any, value: float) -> None:
        """Add `value` to a tensor for each parameter."""
        foreach.add_(tensors, [self.scalar(value)] * len(tensors) if self.params[0].is_cpu else value)


def _weight_decay(bucket: _Bucket, lr: float, wd: float, do_wd: bool = True, **_: Any) -> None:
    if do_wd and wd != 0:
        foreach.mul_(bucket.params, bucket.scalar(1 - lr * wd))


def _l2_reg(bucket: _Bucket, wd: float, do_wd: bool = True, **_: Any) -> None:
    if do_wd and wd != 0:
        foreach.add_(bucket.grads, bucket.params, alpha=wd)


def _average_grad(bucket: _Bucket, mom: float, dampening: bool = False, **_: Any) -> None:
    foreach.mul_(averages := bucket.averages("grad_avg"), bucket.scalar(mom))
    foreach.add_(averages, bucket.grads, alpha=1 - mom if dampening else 1.0)


def _average_sqr_grad(bucket: _Bucket, sqr_mom: float, dampening: bool = True, **_: Any) -> None:
    foreach.mul_(averages := bucket.averages("sqr_avg"), bucket.scalar(sqr_mom))
    foreach.addcmul_(averages, bucket.grads, bucket.grads, value=1 - sqr_mom if dampening else 1.0)


def _step_stat(bucket: _Bucket, step: int = 0, **_: Any) -> None:
    for state in bucket.states:
        state["step"] = step + 1


def _sgd_step(bucket: _Bucket, lr: float, **_: Any) -> None:
    foreach.add_(bucket.params, bucket.grads, alpha=-lr)


def _momentum_step(bucket: _Bucket, lr: float, grad_avg: Tensor, **_: Any) -> None:
    foreach.add_(bucket.params, bucket.averages("grad_avg"), alpha=-lr)


def _rms_prop_step(bucket: _Bucket, lr: float, sqr_avg: Tensor, eps: float, grad_avg: Any = None, **_: Any) -> None:
    bucket.add_(denominators := foreach.sqrt(bucket.averages("sqr_avg")), eps)
    directions = bucket.grads if grad_avg is None else bucket.averages("grad_avg")
    foreach.addcdiv_(bucket.params, directions, denominators, value=-lr)


def _debias(mom: float, step: int) -> float:
    return float(stock.debias(mom, 1 - mom, step))


def _adam_denominators(bucket: _Bucket, sqr_mom: float, step: int, eps: float) -> Any:
    denominators = foreach.div(bucket.averages("sqr_avg"), bucket.scalar(_debias(sqr_mom, step)))
    foreach.sqrt_(denominators)
    bucket.add_(denominators, eps)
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


def _fused_adam(bucket: _Bucket, lr: float, mom: float, sqr_mom: float, eps: float, step: int = 0, **rest: Any) -> None:
    wd = rest["wd"] if rest.get("do_wd", True) else 0
    steps = [torch.full((), step + 1, dtype=torch.float32, device=bucket.params[0].device)] * len(bucket.params)
    tensors = bucket.params, bucket.grads, bucket.averages("grad_avg"), bucket.averages("sqr_avg")
    compat.fused_adamw(*tensors, steps, lr=lr, beta1=mom, beta2=sqr_mom, weight_decay=wd, eps=eps)
    _step_stat(bucket, step)


def _fused_adam_with_l2(bucket: _Bucket, **keywords: Any) -> None:
    _l2_reg(bucket, **keywords)
    _fused_adam(bucket, **{**keywords, "wd": 0})


_OURS: list[Callable[..., None]] = [
    *(_weight_decay, _l2_reg, _average_grad, _average_sqr_grad, _step_stat),
    *(_sgd_step, _momentum_step, _rms_prop_step, _adam_step, _radam_step),
]
#: Our counterpart of a step function of fastai's, by the name that it was defined with.
_COUNTERPARTS = {function.__name__.removeprefix("_"): function for function in _OURS}


def _step_functions(opt: Any) -> list[Callable[..., None]]:
    """Return the counterparts of the optimizer's step functions."""
    found: list[Callable[..., None]] = []
    for cb in opt.cbs:
        function, keywords = (cb.func, cb.keywords) if type(cb) is partial and not cb.args else (cb, {})
        ours = _COUNTERPARTS.get(function.__code__.co_name) if is_fastai_function(function) else None
        if ours is None or not keywords.keys() <= {"dampening"}:
            raise NotCoveredError(f"it has the step function {getattr(function, '__name__', function)}")
        found.append(partial(ours, **keywords) if keywords else ours)
    return found


def _fused(functions: list[Callable[..., None]], bucket: _Bucket) -> list[Callable[..., None]]:
    """Return one function in place of `functions` if they are `Adam`'s, and the fused operation can take `bucket`."""
    found = [(f.func, f.keywords) if isinstance(f, partial) else f for f in functions]
    is_adam = found[1:] == [(_average_grad, {"dampening": True}), _average_sqr_grad, _step_stat, _adam_step]
    if not is_adam or found[0] not in (_weight_decay, _l2_reg) or bucket.params[0].device.type not in ("cpu", "cuda"):
        return functions
    for param, grad, state in zip(bucket.params, bucket.grads, bucket.states, strict=True):
        # It reads all of them as one run of memory.
        others = [grad, *(state[name] for name in _AVERAGES if name in state)]
        is_dense = param.is_contiguous() or param.is_contiguous(memory_format=torch.channels_last)
        if not is_dense or any((t.shape, t.stride()) != (param.shape, param.stride()) for t in others):
            return functions
    return [_fused_adam if found[0] is _weight_decay else _fused_adam_with_l2]


def _is_like(tensor: Any, param: Tensor) -> bool:
    is_dense = type(tensor) is Tensor and tensor.layout is param.layout is torch.strided
    return is_dense and tensor.dtype is param.dtype and tensor.device == param.device


def _buckets(opt: Any) -> list[_Bucket]:
    """Sort the parameters that have a gradient into buckets."""
    buckets, addresses = [], set()
    for group, hypers in zip(opt.param_lists, opt.hypers, strict=False):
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
                raise NotCoveredError("a parameter's state has other entries, dtypes or devices than fastai gives it")
            for address in (param.data_ptr(), grad.data_ptr()):
                if address in addresses and address:
                    raise NotCoveredError("a parameter is listed twice, or it or its gradient shares memory")
                addresses.add(address)
            values += param.numel()
            key = state.get("do_wd", True), state.get("step"), param.dtype, param.device, values // _MOST_VALUES, *held
            if (bucket := open_buckets.get(key)) is None:
                buckets.append(bucket := open_buckets.setdefault(key, _Bucket(hypers, [], [], [])))
            bucket.params.append(param.data)  # as in fastai, autograd is not told of the update
            bucket.grads.append(grad.data)
            bucket.states.append(state)
    return buckets


def _require_usual(opt: Any) -> None:
    if not _keeps(opt, "step"):
        raise NotCoveredError(f"the step of this {type(opt).__name__} is not that of fastai's Optimizer")
    for hypers in opt.hypers:
        if not all(isinstance(x, _NUMBERS) for x in hypers.values()):
            raise NotCoveredError("a hyperparameter is not a number")
        if not _STATE.isdisjoint(hypers) or "dampening" in hypers or 1 in (hypers.get("mom"), hypers.get("sqr_mom")):
            raise NotCoveredError("it has unusual hyperparameters")


def _keeps(opt: Any, method: str) -> bool:
    """Whether `opt` has `Optimizer`'s own `method`, as fastai wrote it."""
    is_inherited = getattr(type(opt), method, None) is getattr(stock.Optimizer, method)
    return is_inherited and keeps_fastai_methods(opt, "all_params", method)


class MultiTensorStep:
    """Steps an optimizer. Its parameters are sorted again whenever anything that the buckets depend on has changed."""

    def __init__(self) -> None:
        self._work: list[tuple[_Bucket, list[Callable[..., None]]]] = []
        self._objects: list[Any] = []  # from which that was made, as the last step has left them
        self._tensors: list[Tensor] = []  # that it changes
        self._numbers: list[Any] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return MultiTensorStep, ()

    def step(self, opt: Any) -> None:
        """Do what `opt.step()` does, or change nothing and raise `NotCoveredError`."""
        _require_usual(opt)
        groups = [list(group) for group in opt.param_lists]
        params = list(chain.from_iterable(groups))
        grads, states = [getattr(p, "grad", None) for p in params], list(map(opt.state.__getitem__, params))
        objects = [*opt.cbs, *opt.hypers, *params, *grads, *states]
        changed = not _are_same(self._objects, objects + _entries(states)) or self._numbers != self._measure(groups)
        if changed:
            self._objects, functions = [], _step_functions(opt)
            self._work = [(bucket, _fused(functions, bucket)) for bucket in _buckets(opt)]
        for bucket, functions in self._work:
            for function in functions:
                function(bucket, **{**bucket.states[0], **bucket.hypers})
        if changed:
            updated = [each for each in zip(params, grads, states, strict=True) if each[1] is not None]
            self._tensors = [t for p, g, state in updated for t in (p, g, *state.values()) if isinstance(t, Tensor)]
            self._numbers = self._measure(groups)
        self._objects = objects + _entries(states)

    def _measure(self, groups: list[list[Tensor]]) -> list[Any]:
        """Return the size of each group, and what changes when the `data` of a tensor is replaced, even by a view."""
        measures = (map(measure, self._tensors) for measure in (Tensor.data_ptr, Tensor.size, Tensor.stride))
        return [*map(len, groups), *chain.from_iterable(measures)]


def _entries(states: list[dict[str, Any]]) -> list[Any]:
    return [*chain.from_iterable(states), *chain.from_iterable(map(dict.values, states))]


def _are_same(a: list[Any], b: list[Any]) -> bool:
    return len(a) == len(b) and all(map(is_, a, b))


def zero_grad(opt: Any) -> None:
    """Do what `opt.zero_grad()` does. Zeros are not None: fastai goes on updating a parameter that has them."""
    if _keeps(opt, "zero_grad"):
        grads = [grad for group in opt.param_lists for p in group if (grad := getattr(p, "grad", None)) is not None]
        if grads and all(type(g) is Tensor and not g.is_sparse and not g.requires_grad for g in grads):
            foreach.zero_(grads)
            return
    opt.zero_grad()
