"""SyncBatchNorm for the length of a step, without replacing any layer of the user's model."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from fastai.callback.training import bn_types
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fastbatch.utils.patches import patched


class _SyncBatchNormMode(TorchFunctionMode):
    """A context that sends each training-mode `batch_norm` call through SyncBatchNorm.

    Catching the call leaves the layers alone: hooks, freezing, `BnFreeze` and exports work as ever, and so do
    subclasses that add an activation, such as timm's, which a conversion would silently strip.
    """

    def __init__(self, group: Any, shared: Callable[[], bool], idle: Callable[[], bool]) -> None:
        super().__init__()
        self.shared, self.idle = shared, idle
        self.sync_layer = nn.SyncBatchNorm(1, affine=False, track_running_stats=False, process_group=group)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.batch_norm and (kwargs or {}).get("training") and self.shared():
            return self._batch_norm(*args, **kwargs)
        return func(*args, **(kwargs or {}))

    def _batch_norm(self, x: Tensor, running_mean: Any, running_var: Any, training: bool, **settings: Any) -> Any:
        if running_mean is None:  # without running statistics, torch's kernel refuses an input in half precision
            running_mean = torch.zeros(x.shape[1], dtype=_statistics_dtype(x), device=x.device)
            running_var = torch.ones_like(running_mean)
        # The calling layer has counted the batch and worked out the momentum already.
        state = vars(self.sync_layer)
        state.update(settings, running_mean=running_mean, running_var=running_var, track_running_stats=True)
        state["num_batches_tracked"] = torch.zeros((), dtype=torch.long, device="cpu")
        forward = self.sync_layer if _has_kernels(x) else partial(_from_sums, self.sync_layer)
        return _normalise(self.sync_layer, forward, self.idle, x)


def _has_kernels(x: Tensor) -> bool:
    """Whether torch's SyncBatchNorm runs on the device of `x`."""
    return x.is_cuda


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: Any, x: Tensor) -> Tensor:
        ctx.group, total = group, x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, _AllReduce.apply(ctx.group, grad)


def _from_sums(layer: Any, x: Tensor) -> Tensor:
    """Do on the CPU what the SyncBatchNorm `layer` does on a GPU."""
    dims, shape, n = [0, *range(2, x.ndim)], [-1, *[1] * (x.ndim - 2)], x.numel() // x.shape[1]
    values, mean, var = x.to(_statistics_dtype(x)), layer.running_mean, layer.running_var
    if layer.training:
        # The sums are in float64, since the variance is the difference of two that may be close.
        var, mean = (t.double() for t in (torch.var_mean(values, dims, correction=0) if n else [values.sum(dims)] * 2))
        sums = _AllReduce.apply(layer.process_group, n * torch.cat([mean, var + mean**2, mean.new_ones(1)]))
        mean, square = (sums[:-1] / sums[-1]).chunk(2)
        var, n = (square - mean**2).clamp(min=0), sums[-1]
        for running, value in ((layer.running_mean, mean), (layer.running_var, var * n / (n - 1))):
            running.data.lerp_(value.detach().to(running.dtype), layer.momentum)
    scale = (var + layer.eps).rsqrt() * (1 if layer.weight is None else layer.weight)
    shift = (0 if layer.bias is None else layer.bias) - mean * scale
    return torch.addcmul(shift.to(values.dtype).view(shape), values, scale.to(values.dtype).view(shape)).to(x.dtype)


def _statistics_dtype(x: Tensor) -> torch.dtype:
    """Return the dtype in which SyncBatchNorm computes the statistics of `x`, and sends them."""
    return torch.promote_types(x.dtype, torch.float32)


def _normalise(layer: Any, forward: Callable[[Tensor], Tensor], idle: Callable[[], bool], x: Tensor) -> Tensor:
    """Run a SyncBatchNorm. An idle rank gives it no rows, so it joins both collectives and adds no statistics."""
    plain = x.as_subclass(Tensor)  # SyncBatchNorm's autograd function has trouble with tensor subclasses
    if not (idle() and layer.training):
        return _allowing_one_value(layer, forward, plain).as_subclass(type(x))
    # For no rows, torch sends zeros of the input's own dtype, and gives the layer's parameters no gradient.
    no_rows = _allowing_one_value(layer, forward, plain[:0].to(_statistics_dtype(x)))
    zero = sum(t[:0].sum() for t in (no_rows, layer.weight, layer.bias) if t is not None)
    # The placeholder stays bounded, like a normalised batch. If it overflowed, its gradients would be NaN and not 0.
    return (plain.tanh() + zero).as_subclass(type(x))


def _allowing_one_value(layer: Any, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Return `forward(x)`, but from the running statistics if all ranks together have one value for each channel.

    That can happen in a last micro-batch. SyncBatchNorm then divides by zero, and spoils its running variance.
    """
    if x.numel() > x.shape[1] or layer.running_var is None or not layer.training:
        return forward(x)
    mean, var = layer.running_mean.clone(), layer.running_var.clone()
    result = forward(x)
    if layer.running_var.isfinite().any() or not layer.running_mean.isfinite().all():
        return result
    layer.running_mean.data.copy_(mean)
    layer.running_var.data.copy_(var)
    with patched(layer, training=False):
        return forward(x) + result[:0].sum() if len(x) else result  # backward still joins the collective


def _call_in_mode(mode: _SyncBatchNormMode, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with mode:
        return forward(*args, **kwargs)


@cache
def _never_compiled(function: Callable[..., Any]) -> Any:
    """Return `function` as one that `torch.compile` calls as it is, in the same object each time.

    Looking inside, the compiler would find the objects of one step, and compile the model again for the next.
    """
    return torch.compiler.disable(function)  # not as a decorator, since this imports the compiler


class _StandIn(partial[Any]):
    """Takes the place of a layer's `forward` during a step. A copy of the model that is made then gets its own back."""

    layer: nn.Module

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (type(self.layer).forward, self.layer)


@contextmanager
def sync_batch_norm(
    model: nn.Module, group: Any, every_layer: bool, shared: Callable[[], bool], idle: Callable[[], bool]
) -> Iterator[None]:
    """Give BatchNorm layers the statistics of all ranks, also when checkpointing runs them again in backward.

    That is done for `every_layer`, or only for the model's own SyncBatchNorm, and only while the ranks have `shared`
    out the batch. The rows of an `idle` rank do not count.
    """
    mode = _SyncBatchNormMode(group, shared, idle)
    with ExitStack() as stack:
        for layer in model.modules():
            if type(layer) is nn.SyncBatchNorm and layer.process_group is None:
                forward = _StandIn(_never_compiled(_call_in_mode), mode, partial(nn.BatchNorm2d.forward, layer))
            elif isinstance(layer, nn.SyncBatchNorm):
                if layer.process_group is None:  # torch forbids the collectives of two NCCL groups to overlap
                    stack.enter_context(patched(layer, process_group=group))
                forward = _StandIn(_never_compiled(_normalise), layer, layer.forward, idle)
            elif every_layer and isinstance(layer, bn_types):
                forward = _StandIn(_never_compiled(_call_in_mode), mode, layer.forward)
            else:
                continue
            forward.layer = layer
            stack.enter_context(patched(layer, forward=forward))
        yield


def find_sync_bn_layers(model: nn.Module) -> list[Any]:
    """Return the SyncBatchNorm layers that the user has put in the model."""
    return [layer for layer in model.modules() if isinstance(layer, nn.SyncBatchNorm)]


def trains_batch_norm(model: nn.Module) -> bool:
    """Whether some layer of `model` normalises by the statistics of the batch."""
    return any(isinstance(layer, (*bn_types, nn.SyncBatchNorm)) and layer.training for layer in model.modules())


@contextmanager
def batch_norm_for_one_item(model: nn.Module) -> Iterator[None]:
    """Let BatchNorm use its running statistics where a part of one item gives it a single value per channel."""
    switched: list[nn.Module] = []

    def switch(module: nn.Module, args: tuple[Any, ...]) -> None:
        if module.training and args[0].numel() == args[0].shape[1]:
            switched.append(module.eval())

    with ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, bn_types) and not isinstance(module.forward, _StandIn):  # or all ranks would have to
                stack.enter_context(module.register_forward_pre_hook(switch))
        try:
            yield
        finally:
            for module in switched:
                module.train()
