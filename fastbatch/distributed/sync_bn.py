"""SyncBatchNorm for the length of a step, without replacing any layer of the user's model."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from fastai.callback.training import bn_types
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fastbatch.utils.patches import patched


class _SyncBatchNormMode(TorchFunctionMode):
    """A context that sends each training-mode `batch_norm` call through `nn.SyncBatchNorm`.

    Catching the call leaves the layers alone: hooks, freezing, `BnFreeze` and exports work as ever, and so do
    subclasses that add an activation, such as timm's, which a conversion would silently strip.
    """

    def __init__(self, group: Any, idle: Callable[[], bool]) -> None:
        super().__init__()
        self.idle = idle
        self.sync_layer = nn.SyncBatchNorm(1, affine=False, track_running_stats=False, process_group=group)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.batch_norm and (kwargs or {}).get("training"):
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
        return _normalise(self.sync_layer, self.sync_layer, self.idle, x)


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


@contextmanager
def sync_batch_norm(model: nn.Module, group: Any, idle: Callable[[], bool]) -> Iterator[nn.SyncBatchNorm]:
    """Give each BatchNorm layer the statistics of all ranks, also when checkpointing runs it again in backward."""
    mode = _SyncBatchNormMode(group, idle)
    with ExitStack() as stack:
        for layer in model.modules():
            if isinstance(layer, bn_types):
                forward = partial(_never_compiled(_call_in_mode), mode, layer.forward)
                stack.enter_context(patched(layer, forward=forward))
        yield mode.sync_layer


def is_synchronised(layer: nn.Module) -> bool:
    """Whether `layer` is inside `sync_batch_norm`. One rank alone must then not switch it to eval mode."""
    return any(isinstance(arg, _SyncBatchNormMode) for arg in getattr(layer.forward, "args", ()))


def find_sync_bn_layers(model: nn.Module) -> list[Any]:
    """Return the SyncBatchNorm layers that the user has put in the model."""
    return [layer for layer in model.modules() if isinstance(layer, nn.SyncBatchNorm)]


@contextmanager
def excluding_idle_ranks(layers: list[nn.Module], idle: Callable[[], bool]) -> Iterator[None]:
    """Keep the placeholder batch of an idle rank out of the statistics of the user's SyncBatchNorm `layers`."""
    with ExitStack() as stack:
        for layer in layers:
            forward = partial(_never_compiled(_normalise), layer, layer.forward, idle)
            stack.enter_context(patched(layer, forward=forward))
        yield
