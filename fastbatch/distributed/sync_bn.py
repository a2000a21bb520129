"""SyncBatchNorm for the length of a step, without replacing any layer of the user's model."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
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
        # The calling layer has counted the batch and worked out the momentum already.
        state = vars(self.sync_layer)
        state.update(settings, running_mean=running_mean, running_var=running_var, track_running_stats=True)
        state["num_batches_tracked"] = torch.zeros((), dtype=torch.long, device="cpu")
        return _normalise(self.sync_layer, self.idle, x)


def _normalise(layer: Callable[[Tensor], Tensor], idle: Callable[[], bool], x: Tensor) -> Tensor:
    """Run a SyncBatchNorm. An idle rank gives it no rows, so it joins both collectives and adds no statistics."""
    plain = x.as_subclass(Tensor)  # SyncBatchNorm's autograd function has trouble with tensor subclasses
    result = plain + layer(plain[:0]).sum() if idle() else layer(plain)
    return result.as_subclass(type(x))


def _call_in_mode(mode: _SyncBatchNormMode, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with mode:
        return forward(*args, **kwargs)


@contextmanager
def sync_batch_norm(model: nn.Module, group: Any, idle: Callable[[], bool]) -> Iterator[nn.SyncBatchNorm]:
    """Give each BatchNorm layer the statistics of all ranks, also when checkpointing runs it again in backward."""
    mode = _SyncBatchNormMode(group, idle)
    with ExitStack() as stack:
        for layer in model.modules():
            if isinstance(layer, bn_types):
                stack.enter_context(patched(layer, forward=partial(_call_in_mode, mode, layer.forward)))
        yield mode.sync_layer


def find_sync_bn_layers(model: nn.Module) -> list[Any]:
    """Return the SyncBatchNorm layers that the user has put in the model."""
    return [layer for layer in model.modules() if isinstance(layer, nn.SyncBatchNorm)]


@contextmanager
def excluding_idle_ranks(layers: list[nn.Module], idle: Callable[[], bool]) -> Iterator[None]:
    """Keep the placeholder batch of an idle rank out of the statistics of the user's SyncBatchNorm `layers`."""
    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(patched(layer, forward=partial(_normalise, layer.forward, idle)))
        yield
