"""Noticing that a dataset or transform has changed, so that no worker or cache goes on serving the old one."""

import zlib
from collections.abc import Mapping
from functools import partial
from itertools import islice
from os import PathLike
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import pandas as pd
from fastai.callback.core import Callback
from fastai.learner import Learner
from torch import Tensor

from fastbatch import _private

_DEPTH = 10
_OPENED = 64  # members of a long collection that are looked into; the others count by identity
_SAMPLED = 100_000  # rows of a large array or frame that are compared
_SCALARS = (type(None), bool, int, float, complex, str, bytes, PathLike, np.generic, range)
#: What fastai's transforms note down during one call.
_SCRATCH = frozenset({"do", "pcts", "tl", "cp_size", "orig_sz", "final_size", "max_len", "sz", "o2i"})
#: Packages whose functions and classes hold no settings of the user's.
_LIBRARIES = frozenset({"builtins", "fastai", "fastcore", "fasttransform", "numpy", "PIL", "torch", "torchvision"})
#: Packages whose objects change by themselves, or are too large to look into.
_CLOSED = frozenset({"logging", "multiprocessing", "spacy", "threading", "beartype", "typing", "inspect"})


def signature(obj: Any) -> int:
    """A number that changes, within one process, when `obj` or something it refers to is changed."""
    marks: list[Any] = []
    _mark(obj, marks, {}, _DEPTH)
    return hash(tuple(marks))


def _package(obj: Any) -> str:
    return str(getattr(obj, "__module__", "")).partition(".")[0]


def _mark(obj: Any, marks: list[Any], seen: dict[int, Any], depth: int) -> None:
    if isinstance(obj, _SCALARS):
        marks.append(repr(obj) if isinstance(obj, float | np.generic | PathLike) else obj)
    elif depth and id(obj) not in seen:
        seen[id(obj)] = obj  # held, so that its id is not reused during the walk
        own, members = _open(obj)
        marks.append((type(obj), own))
        for member in members:
            _mark(member, marks, seen, depth - 1)


def _open(obj: Any) -> tuple[Any, list[Any]]:
    """A hashable summary of `obj` itself, and the objects behind it."""
    if isinstance(obj, Tensor):
        return (id(obj), _private.write_count(obj)), []
    if isinstance(obj, np.ndarray):
        return (obj.shape, _checksum(obj)), []
    if isinstance(obj, pd.DataFrame | pd.Series):
        rows = pd.DataFrame(obj.iloc[:: 1 + len(obj) // _SAMPLED])
        return (obj.shape, *((name, _checksum(column.to_numpy())) for name, column in rows.items())), []
    if isinstance(obj, dict | list | tuple | set | frozenset):
        values = obj.values() if isinstance(obj, Mapping) else obj
        keys = list(islice(obj, _OPENED)) if isinstance(obj, Mapping) else []
        return (len(obj), hash(tuple(map(id, islice(values, _OPENED, None))))), [*keys, *islice(values, _OPENED)]
    if isinstance(obj, partial):
        return None, [obj.func, obj.args, obj.keywords]
    if isinstance(obj, MethodType):
        return None, [obj.__func__, obj.__self__]
    if isinstance(obj, FunctionType):
        return id(obj), _read_by(obj)
    if isinstance(obj, type):
        members = {name: value for name, value in vars(obj).items() if name[0] != "_" or name == "__getitem__"}
        return id(obj), [] if _package(obj) in _LIBRARIES else [members, *obj.__bases__]
    if _package(type(obj)) == "plum":  # the `encodes` of a transform
        return None, [method.implementation for method in getattr(obj, "methods", ())]
    if isinstance(obj, ModuleType | Learner | Callback) or _package(type(obj)) in _CLOSED:
        # Anything may lie behind these. Their own plain values, such as `learn.epoch`, are what a transform reads.
        plain = [] if isinstance(obj, ModuleType) else getattr(obj, "__dict__", {}).values()
        return id(obj), [value for value in plain if isinstance(value, _SCALARS)]
    scratch = _SCRATCH if _package(type(obj)) == "fastai" else ()
    slots = [getattr(obj, name, None) for name in getattr(type(obj), "__slots__", ())]
    members = {name: value for name, value in getattr(obj, "__dict__", {}).items() if name not in scratch}
    return (tuple(members) if members else id(obj)), [type(obj), *slots, *members.values()]


def _read_by(f: FunctionType) -> list[Any]:
    """The values that a function takes from around it."""
    found = [f.__defaults__]
    for cell in f.__closure__ or ():
        try:
            found.append(cell.cell_contents)
        except ValueError:  # not yet assigned
            continue
    if _package(f) not in _LIBRARIES:
        found += [f.__globals__[name] for name in f.__code__.co_names if name in f.__globals__]
    return found


def _checksum(array: Any) -> int:
    """Of all of a small array, and of evenly spaced values of a large one."""
    most = _SAMPLED if array.dtype == object or isinstance(array, np.memmap) else 100 * _SAMPLED
    values = array if array.size <= most else array.flat[:: 1 + array.size // _SAMPLED]
    if array.dtype == object:
        return hash(
            tuple(v if isinstance(v, str | int) else repr(v) if isinstance(v, float) else id(v) for v in values.flat)
        )
    return zlib.crc32(np.asarray(values).tobytes())
