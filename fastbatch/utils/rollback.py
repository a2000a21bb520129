"""Saving the state of objects and restoring it in place, so that trying something out leaves no trace."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from numbers import Number
from operator import is_
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from fastai.callback.core import Callback
from fastai.data.core import DataLoaders, FilteredBase
from fastai.data.load import DataLoader
from fastai.learner import Learner, Metric
from fasttransform import Transform
from torch import Tensor, nn
from torch.utils import data

from fastbatch import compat
from fastbatch.utils import packages, rng

MAPPINGS = (dict, OrderedDict, defaultdict, Counter)
COLLECTIONS = (list, deque, set)
DATA = (DataLoaders, DataLoader, FilteredBase, data.DataLoader, data.Dataset)
FEW = 100  # a collection with more members than this may be a dataset's items, or a history of losses
_STATEFUL = (*DATA, Learner, Callback, Metric, Transform, data.Sampler, SimpleNamespace)
_DATA: Any = Tensor.data  # torch's own attribute, which a subclass such as tsai's replaces with a read-only one
_MAX_VALUES = 1_000_000  # of an array that `rolled_back` copies


class Rollback:
    """Copies of attributes, collections, tensors and random generators, which `restore` writes back.

    Objects keep their identity, so whoever holds one sees it restored. Tensors are copied to the CPU.
    """

    def __init__(self, parts: Iterable[Any]) -> None:
        """`parts` are what the user gave us. Helpers from their packages are saved, wherever those are installed."""
        self.undo: list[Callable[[], Any]] = []
        definitions = (part if type(part) is FunctionType else type(part) for part in parts)
        self._packages = set(filter(packages.is_user_package, map(packages.package_of, definitions)))

    def restore(self) -> None:
        """Write everything back. This may be called more than once."""
        for undo in self.undo:
            undo()

    def opens(self, kind: type) -> bool:
        """Whether the attributes of instances of `kind` are saved."""
        is_helper = packages.package_of(kind) in self._packages and not issubclass(kind, type)
        return is_helper or _is_part_of_training(kind)

    def note(self, obj: Any) -> Iterable[Any]:
        """Save `obj` itself, and return the objects that it refers to, which the caller may save too."""
        kind: Any = type(obj)  # `isinstance` would believe a proxy's `__class__`
        if issubclass(kind, Tensor):
            self.undo.append(_tensor_undo(obj))
        elif kind is np.ndarray and obj.flags.writeable:
            self.undo.append(partial(np.copyto, obj, obj.copy()))
        elif kind in MAPPINGS:
            self.undo.append(partial(_refill_mapping, obj, dict(obj)))
            return list(obj.values())
        elif kind in COLLECTIONS:
            self.undo.append(partial(_refill, obj, list(obj)))
            return () if _is_history(obj) else obj
        elif issubclass(kind, tuple):
            return list(obj)
        elif rng.is_generator(obj):
            self.undo.append(partial(rng.set_generator_state, obj, rng.generator_state(obj)))
        elif self.opens(kind) and hasattr(obj, "__dict__"):
            if issubclass(kind, nn.Module):  # parametrizing a layer changes its class
                self.undo.append(partial(object.__setattr__, obj, "__class__", kind))
            return [vars(obj)]
        return ()


@contextmanager
def rolled_back(*objects: Any) -> Iterator[None]:
    """Undo what the block does to small objects, such as a loss or a sampler, and to the variables of closures.

    Left out are the parameters, large arrays, datasets and learners that they refer to, and what is inside the members
    of a long collection.
    """
    rollback, pending = Rollback(objects), list(objects)
    seen: dict[int, Any] = {}  # the objects are held, so that no id is reused
    while pending:
        obj = pending.pop()
        if id(obj) in seen or (_is_large(obj) and not any(obj is given for given in objects)):
            continue
        seen[id(obj)] = obj
        if type(obj) is CellType:
            with suppress(ValueError):  # not yet assigned
                pending.append(obj.cell_contents)
                rollback.undo.append(partial(setattr, obj, "cell_contents", obj.cell_contents))
        else:
            referents = [*_bound_to(obj), *rollback.note(obj)]
            if len(referents) <= FEW:
                pending += referents
    try:
        yield
    finally:
        rollback.restore()


def _is_large(obj: Any) -> bool:
    if issubclass(type(obj), Tensor):
        return bool(obj.requires_grad or obj.numel() > _MAX_VALUES)
    return obj.size > _MAX_VALUES if type(obj) is np.ndarray else issubclass(type(obj), (*DATA, Learner))


def _bound_to(f: Any) -> Iterable[Any]:
    """Return the objects that a method, a `partial` or a closure holds. Anything else holds none."""
    if type(f) is MethodType:
        return f.__self__, f.__func__
    if type(f) is partial:
        return f.func, f.args, f.keywords
    return (vars(f), *(f.__closure__ or ())) if type(f) is FunctionType else ()


@cache
def _is_part_of_training(kind: type) -> bool:
    """Whether `kind` is fastai's or the user's, or is known to hold state. Others may stand for a file or a thread."""
    package = packages.package_of(kind)
    known = issubclass(kind, _STATEFUL) or package in ("fastai", "fastcore", "fasttransform")
    return not issubclass(kind, type) and (known or hasattr(kind, "state_dict") or packages.may_alter(package))


def _is_history(values: Any) -> bool:
    """Whether `values` is a long series of numbers, such as losses, whose members need no saving."""
    first = next(iter(values), None)
    return len(values) > FEW and (isinstance(first, Number) or (isinstance(first, Tensor) and not first.ndim))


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


def _tensor_undo(tensor: Tensor) -> Callable[[], None]:
    """Return a function that restores the values, device and gradient of `tensor`, and removes any new hooks."""
    if not tensor.is_leaf or tensor.is_inference() or tensor.is_meta or tensor.layout != torch.strided:
        return lambda: None
    storage, trainable = _DATA.__get__(tensor), tensor.requires_grad
    values = None if 0 in storage.stride() else storage.to("cpu", copy=True)  # an expanded tensor cannot be written
    grad = None if tensor.grad is None else tensor.grad.detach().to("cpu", copy=True)
    hooks = {key for table in compat.gradient_hooks(tensor) for key in table}

    def undo() -> None:
        tensor.grad = None
        if values is not None and not (storage.is_cpu and storage.equal(values)):  # it may be a read-only mapping
            storage.copy_(values)
        _DATA.__set__(tensor, storage)  # a callback may have moved or cast it
        tensor.requires_grad_(trainable)
        tensor.grad = None if grad is None else grad.to(storage.device, copy=True)
        for table in compat.gradient_hooks(tensor):
            for key in table.keys() - hooks:
                del table[key]

    return undo
