"""Noting the state of a learner and of all that hangs from it, and putting that back in place."""

import random
import sys
import sysconfig
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from functools import cache, partial
from numbers import Number
from operator import is_
from typing import Any

import numpy as np
import torch
from fastai.callback.core import Callback
from fastai.data.core import DataLoaders, FilteredBase
from fastai.data.load import DataLoader
from fastai.learner import Learner, Metric
from fasttransform import Transform
from torch import Tensor
from torch.utils import data

from fastbatch import _private
from fastbatch.callback._hooks import Hooks
from fastbatch.callback._loaders import Loaders
from fastbatch.data.sources.base import Source
from fastbatch.sampler import DistributedBatchSampler

_MAPPINGS = (dict, OrderedDict, defaultdict, Counter)
_COLLECTIONS = (list, deque, set)
_DATA = (DataLoaders, DataLoader, FilteredBase, Source, data.DataLoader, data.Dataset)
_STATEFUL = (*_DATA, Learner, Hooks, Loaders, Callback, Metric, Transform, data.Sampler, DistributedBatchSampler)
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib"))
_FEW = 100  # a collection with more members than this may be a dataset's items, or a history of losses


class Snapshot:
    """Attributes, collections, tensors and random generators, as they are now.

    Objects keep their identity, so whoever holds the model, the optimizer or a callback sees it restored. Of the data
    only settings and generators are noted, never items. Tensors are copied to the CPU, to leave the device its memory.
    """

    def __init__(self, learn: Learner, sources: Iterable[Source], ignored: Iterable[Any]) -> None:
        self._undo: list[Callable[[], Any]] = []
        self._seen = {id(obj): obj for obj in ignored}  # held, so that no id is reused during the walk
        self._data: list[Any] = list(sources)
        self._datasets = {id(source.dl.dataset) for source in self._data}
        # Data comes second: a transform that holds the model must not be the way by which that is first reached.
        self._walk([learn, *learn.model.parameters(), *learn.model.buffers()], self._note)
        self._walk(self._data, self._note_data)

    def restore(self) -> None:
        """Put everything back. It may be called again and again."""
        for undo in self._undo:
            undo()

    def _walk(self, pending: list[Any], note: Callable[[Any], Iterable[Any]]) -> None:
        while pending:
            obj = pending.pop()
            if id(obj) in self._seen:
                continue
            if pending is not self._data and (issubclass(type(obj), _DATA) or id(obj) in self._datasets):
                self._data.append(obj)
            else:
                self._seen[id(obj)] = obj
                pending.extend(note(obj))

    def _note(self, obj: Any) -> Iterable[Any]:
        """Note `obj` itself, and return the objects behind it."""
        kind: Any = type(obj)  # `isinstance` would believe a stand-in's `__class__`
        if issubclass(kind, Tensor):
            self._undo.append(_tensor_undo(obj))
        elif kind is np.ndarray and obj.flags.writeable:
            self._undo.append(partial(np.copyto, obj, obj.copy()))
        elif kind in _MAPPINGS:
            self._undo.append(partial(_refill_mapping, obj, dict(obj)))
            return list(obj.values())
        elif kind in _COLLECTIONS:
            self._undo.append(partial(_refill, obj, list(obj)))
            return () if _is_history(obj) else obj
        elif issubclass(kind, tuple):
            return list(obj)
        elif (undo := _generator_undo(obj)) is not None:
            self._undo.append(undo)
        elif _is_open(kind) and hasattr(obj, "__dict__"):
            return [vars(obj)]
        return ()

    def _note_data(self, obj: Any) -> Iterable[Any]:
        kind = type(obj)
        if issubclass(kind, Tensor | np.ndarray) or (kind in (*_MAPPINGS, *_COLLECTIONS, tuple) and len(obj) > _FEW):
            return ()
        return self._note(obj)


@cache
def _is_open(kind: type) -> bool:
    """Whether objects of a class are part of training. Those of other libraries may stand for a file or a thread."""
    package = kind.__module__.partition(".")[0]
    if issubclass(kind, type):
        return False
    if issubclass(kind, _STATEFUL) or hasattr(kind, "state_dict") or package in ("fastai", "fastcore", "fasttransform"):
        return True
    if package == "fastbatch" or package in sys.stdlib_module_names:
        return package == "types" and kind.__name__ == "SimpleNamespace"
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return not file.startswith(_INSTALLED) and "-packages" not in file  # the user's own


def _is_history(values: Any) -> bool:
    first = next(iter(values), None)
    return len(values) > _FEW and (isinstance(first, Number) or (isinstance(first, Tensor) and not first.ndim))


def _same(now: Any, before: Any) -> bool:
    return len(now) == len(before) and all(map(is_, now, before))


def _refill(collection: Any, members: list[Any]) -> None:
    if not _same(collection, members):
        collection.clear()
        (collection.update if isinstance(collection, set) else collection.extend)(members)


def _refill_mapping(mapping: dict[Any, Any], members: dict[Any, Any]) -> None:
    if not (_same(mapping, members) and _same(mapping.values(), members.values())):
        mapping.clear()
        mapping.update(members)


def _generator_undo(obj: Any) -> Callable[[], Any] | None:
    kind = type(obj)
    if kind is random.Random:
        return partial(obj.setstate, obj.getstate())
    if kind in (torch.Generator, np.random.RandomState):
        return partial(obj.set_state, obj.get_state())
    if kind is np.random.Generator:
        return partial(setattr, obj.bit_generator, "state", obj.bit_generator.state)
    return None


def _tensor_undo(tensor: Tensor) -> Callable[[], None]:
    if not tensor.is_leaf or tensor.is_inference() or tensor.is_meta or tensor.layout != torch.strided:
        return lambda: None
    storage, trainable = tensor.data, tensor.requires_grad
    values = None if 0 in storage.stride() else storage.to("cpu", copy=True)  # an expanded tensor cannot be written
    grad = None if tensor.grad is None else tensor.grad.detach().to("cpu", copy=True)
    hooks = {key for table in _private.gradient_hooks(tensor) for key in table}

    def undo() -> None:
        tensor.grad = None
        if values is not None and not (storage.is_cpu and storage.equal(values)):  # it may be a read-only mapping
            storage.copy_(values)
        tensor.data = storage  # a callback may have moved or cast it
        tensor.requires_grad_(trainable)
        tensor.grad = None if grad is None else grad.to(storage.device, copy=True)
        for table in _private.gradient_hooks(tensor):
            for key in table.keys() - hooks:
                del table[key]

    return undo
