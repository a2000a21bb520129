"""A stand-in for a CUDA device, with the one trait that matters for a step's speed: the host runs ahead of it.

Its tensors lie on the CPU. One counts as on the GPU if it was moved to a `torch.device`, as fastai moves models and
batches, or computed from such a tensor. Reading one notes a wait. A non-blocking copy holds garbage until its event has
finished, which it does when it is waited for, or when `LAG` later events have been recorded.
"""

import traceback
from contextlib import contextmanager
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

LAG = 3
aten = torch.ops.aten
_READS = (Tensor.item, Tensor.tolist, Tensor.numpy, Tensor.__format__, Tensor.__repr__)
_WAITING_OPERATIONS = (aten._local_scalar_dense.default, aten.nonzero.default, aten.equal.default)


def _storages(tree):
    with torch._C.DisableTorchFunction():
        return [t.untyped_storage() for t in tree_leaves(tree) if isinstance(t, Tensor)]


def on_gpu(tree):
    return any(getattr(storage, "on_gpu", False) for storage in _storages(tree))


def _put(tree, there):
    for storage in _storages(tree):
        storage.on_gpu = there
    return tree


class Device:
    def __init__(self):
        self.waits = []  # the name of the function that waited for all queued work, each time
        self.event_waits = 0  # waits for the work ahead of an event only
        self.copies, self.events = [], []

    def finish(self, count):
        """Finish the first `count` events."""
        for event in self.events[:count]:
            for target, value in event.copies:
                target.numpy()[...] = value
            event.copies, event.finished = [], True

    def wait(self):
        frames = [f for f in traceback.extract_stack() if "/torch/" not in f.filename and f.filename != __file__]
        self.waits.append(next(f.name for f in reversed(frames) if f.name != "__torch_function__"))
        self.finish(len(self.events))


class _Event:
    def __init__(self, device):
        self.device, self.finished = device, False

    def record(self, stream):
        device = self.device
        self.copies, device.copies = device.copies, []
        device.events.append(self)
        device.finish(max(0, len(device.events) - LAG))

    def query(self):
        return self.finished

    def synchronize(self):
        self.device.event_waits += 1
        self.device.finish(self.device.events.index(self) + 1)


class _Operations(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not on_gpu(args) or func is aten.copy_.default:
            return result
        by_mask = func is aten.index.Tensor and any(i is not None and i.dtype is torch.bool for i in args[1])
        if by_mask or func in _WAITING_OPERATIONS:
            self.device.wait()
        return _put(result, True)


class _Moves(TorchFunctionMode):
    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if getattr(func, "__self__", None) is Tensor.is_cuda:
            return on_gpu(args)
        result = func(*args, **(kwargs := kwargs or {}))
        if func in _READS and on_gpu(args):
            self.device.wait()
        if func is Tensor.to and any(isinstance(arg, torch.device) for arg in args):
            return result if on_gpu(result) else _put(result.clone(), True)
        if (func is Tensor.cpu or (func is Tensor.to and "cpu" in args[1:2])) and on_gpu(result):
            result = _put(result.clone(), False)
            if kwargs.get("non_blocking"):
                self.device.copies.append((result, result.numpy().copy()))
                result.fill_(-777)
            else:
                self.device.wait()
        return result


@contextmanager
def running_behind():
    """Use the stand-in inside the block, and give the `Device` that notes the waits."""
    device = Device()
    with (
        mock.patch.multiple(torch.cuda, Event=lambda: _Event(device), current_stream=id, get_device_name=str),
        _Operations(device),
        _Moves(device),
    ):
        yield device
