"""A stand-in for an Apple GPU (MPS), with the two traits that concern fastbatch: no float64, and its own generator.

Its tensors lie on the CPU. One counts as on the GPU if it was moved to a `torch.device`, as fastai moves models and
batches, or computed from such a tensor. `.cpu()` and `.to("cpu")` bring it back.
"""

from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

generator = torch.Generator()


def _storages(tree):
    tensors = [t for t in tree_leaves(tree) if isinstance(t, Tensor) and t.layout == torch.strided]
    with torch._C.DisableTorchFunction():
        return [(t.untyped_storage(), t.dtype) for t in tensors]


def _on_gpu(tree):
    return any(getattr(storage, "on_gpu", False) for storage, _ in _storages(tree))


def _put_on_gpu(tree):
    for storage, dtype in _storages(tree):
        if dtype == torch.float64:
            raise TypeError("MPS has no float64")
        storage.on_gpu = True
    return tree


class _Operations(TorchDispatchMode):
    copying = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if self.copying or func is torch.ops.aten.copy_.default or not _on_gpu(args):
            return result
        return _put_on_gpu(result)


class _Moves(TorchFunctionMode):
    def __init__(self, operations):
        super().__init__()
        self.operations = operations

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if getattr(func, "__self__", None) is Tensor.is_mps:
            return _on_gpu(args)
        result = func(*args, **(kwargs or {}))
        if func is Tensor.to and any(isinstance(arg, torch.device) for arg in args):
            return result if _on_gpu(result) else _put_on_gpu(result.clone())
        if (func is Tensor.cpu or (func is Tensor.to and "cpu" in args[1:2])) and _on_gpu(result):
            with mock.patch.object(self.operations, "copying", True):
                return result.clone()
        return result


class Dropout(nn.Module):
    """Draws from the GPU's generator."""

    def forward(self, x):
        return x * (torch.mps.rand(x.shape) > 0.3) if self.training else x


@contextmanager
def with_its_generator():
    """Make torch report an Apple GPU, whose generator is `generator`. fastai goes on choosing the CPU."""
    functions = {"get_rng_state": generator.get_state, "set_rng_state": generator.set_state}
    with (
        mock.patch.multiple(torch.mps, manual_seed=generator.manual_seed, empty_cache=mock.Mock(), **functions),
        mock.patch.object(torch.mps, "rand", partial(torch.rand, generator=generator), create=True),
        mock.patch("torch.backends.mps.is_available", lambda: True),
        mock.patch("fastai.torch_core._has_mps", lambda: False),
    ):
        yield


@contextmanager
def without_float64():
    """Refuse float64 on the GPU inside the block."""
    with ExitStack() as stack:
        stack.enter_context(_Moves(stack.enter_context(_Operations())))
        yield
