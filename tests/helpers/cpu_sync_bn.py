"""Running torch's SyncBatchNorm on the CPU, and recording the collectives of a rank.

torch has the five kernels behind SyncBatchNorm for GPUs only. These stand in for them, with the same dtypes. The
autograd function, and so every collective, is torch's own.
"""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from torch.nn.modules import batchnorm
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fastbatch.distributed import sync_bn


def _rows(x):
    """Return `x` with a column for each channel, in the dtype in which CUDA accumulates it."""
    return x.movedim(1, -1).reshape(-1, x.shape[1]).to(torch.promote_types(x.dtype, torch.float32))


def _shaped_like(x, rows):
    return rows.reshape(x.movedim(1, -1).shape).movedim(-1, 1).to(x.dtype).clone(memory_format=torch.contiguous_format)


def batch_norm_stats(x, eps):
    return _rows(x).mean(0), (_rows(x).var(0, correction=0) + eps).rsqrt()


def batch_norm_gather_stats_with_counts(x, means, invstds, running_mean, running_var, momentum, eps, counts):
    expected = (x if running_mean is None else running_mean).dtype
    if counts.dtype != expected:
        raise RuntimeError(f"Expected counts to have type {expected} but got {counts.dtype}")
    n = counts.sum()
    mean = counts @ means / n
    var = counts @ (invstds**-2 - eps + (means - mean) ** 2) / n
    if running_mean is not None:
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(var * n / (n - 1), momentum)
    return mean, (var + eps).rsqrt()


def batch_norm_elemt(x, weight, bias, mean, invstd, eps):
    rows = (_rows(x) - mean) * invstd
    return _shaped_like(x, rows if weight is None else rows * weight + bias)


def batch_norm_backward_reduce(grad, x, mean, invstd, weight, *needs):
    sum_dy, sum_dy_xmu = _rows(grad).sum(0), (_rows(grad) * (_rows(x) - mean)).sum(0)
    return sum_dy, sum_dy_xmu, sum_dy_xmu * invstd, sum_dy.clone()


def batch_norm_backward_elemt(grad, x, mean, invstd, weight, sum_dy, sum_dy_xmu, counts):
    rows = _rows(grad) - (sum_dy + (_rows(x) - mean) * invstd**2 * sum_dy_xmu) / counts.sum()
    return _shaped_like(x, rows * invstd * (1 if weight is None else weight))


class _TorchWithTheCpuAsAGpu:
    _C = SimpleNamespace(_get_privateuse1_backend_name=lambda: "cpu")

    def __getattr__(self, name):
        return getattr(torch, name)


@contextmanager
def sync_bn_on_the_cpu():
    """Inside the block, `DDPCallback` and `nn.SyncBatchNorm` treat the CPU as they do a GPU."""
    kernels = [batch_norm_stats, batch_norm_gather_stats_with_counts, batch_norm_elemt]
    kernels += [batch_norm_backward_reduce, batch_norm_backward_elemt]
    with ExitStack() as stack:
        for kernel in kernels:
            stack.enter_context(mock.patch.object(torch, kernel.__name__, torch.autocast("cpu", enabled=False)(kernel)))
        stack.enter_context(mock.patch.object(batchnorm, "torch", _TorchWithTheCpuAsAGpu()))
        stack.enter_context(mock.patch.object(sync_bn, "_has_kernels", lambda x: True))
        yield


class Collectives(TorchDispatchMode):
    """Lists in `calls` the name, dtype and size of each collective, also of those that DDP starts from C++."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "c10d":
            tensors = [t for t in tree_leaves(args) if isinstance(t, torch.Tensor)]
            self.calls.append((func.__name__, *((str(t.dtype), t.numel()) for t in tensors[:1])))
        return func(*args, **(kwargs or {}))
