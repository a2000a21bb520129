"""Noticing that a dataset or transform has changed, so that no worker or cache goes on serving the old one."""

import zlib
from collections.abc import Mapping
from functools import partial
from itertools import islice
from os import PathLike
from pathlib import PurePath
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import pandas as pd
from fastai.callback.core import Callback
from fastai.learner import Learner
from fastcore.foundation import L
from torch import Tensor

from fastbatch import _private

_DEPTH = 16  # reaches what the getters of a DataBlock read
_OPENED = 64  # members of a long collection that are looked into; the others get a glance
_WHOLE = 10_000_000  # values of an array up to which all are compared
_SAMPLED = 100_000  # values of a larger array that are compared
_GLANCED = 256  # the same for an array that only gets a glance
_SCALARS = (type(None), bool, int, float, complex, str, bytes, PathLike, np.generic, range)
#: What fastai's transforms note down during one call.
_SCRATCH = frozenset({"do", "pcts", "tl", "cp_size", "orig_sz", "final_size", "max_len", "sz", "o2i", "k"})
#: Packages whose functions and classes hold no settings of the user's.
_LIBRARIES = frozenset(
    {"builtins", "fastai", "fastbatch", "fastcore", "fasttransform", "numpy", "PIL", "torch", "torchvision"}
)
#: Packages whose objects change by themselves, or are too large to look into.
_CLOSED = frozenset({"logging", "multiprocessing", "spacy", "threading", "beartype", "typing", "inspect"})


class Memo(dict[Any, Any]):
    """Results that an object keeps for speed, and that do not count as a change."""


def signature(obj: Any) -> int:
    """A number that changes, within one process, when `obj` or something it refers to is changed."""
    marks: list[Any] = []
    seen: dict[int, Any] = {}  # the objects are held, so that no id is reused during the walk
    level = [obj]
    for _ in range(_DEPTH):
        behind = []
        for each in level:
            if isinstance(each, _SCALARS):
                marks.append(repr(each) if isinstance(each, int | float | np.generic | PathLike) else each)
            elif id(each) not in seen:
                seen[id(each)] = len(seen), each
                own, members = _open(each)
                marks.append((type(each), own))
                behind += members
            else:  # which of the earlier ones it is: a dataset may switch between transforms that it holds
                marks.append(seen[id(each)][0])
        level = behind
    return hash(tuple(marks))


def _package(obj: Any) -> str:
    return str(getattr(obj, "__module__", "")).partition(".")[0]


def _open(obj: Any) -> tuple[Any, list[Any]]:
    """A hashable summary of `obj` itself, and the objects behind it."""
    if isinstance(obj, Memo):
        return None, []
    if isinstance(obj, Tensor):
        return _glance(obj), []
    if isinstance(obj, np.ndarray):
        return (obj.shape, _checksum(obj)), []
    if isinstance(obj, pd.DataFrame | pd.Series):
        return (obj.shape, *((name, _checksum(column.to_numpy())) for name, column in pd.DataFrame(obj).items())), []
    if isinstance(obj, dict | list | tuple | set | frozenset):
        values = obj.values() if isinstance(obj, Mapping) else obj
        keys = list(islice(obj, _OPENED)) if isinstance(obj, Mapping) else []
        return (len(obj), _glance_at_all(tuple(islice(values, _OPENED, None)))), [*keys, *islice(values, _OPENED)]
    if isinstance(obj, partial):
        return None, [obj.func, obj.args, obj.keywords]
    if isinstance(obj, MethodType):
        return None, [obj.__func__, obj.__self__]
    if isinstance(obj, FunctionType):
        return id(obj), _read_by(obj)
    if isinstance(obj, type):
        members = {name: v for name, v in vars(obj).items() if name[0] != "_" or isinstance(v, FunctionType)}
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


def _checksum(array: Any, whole: int = _WHOLE, sampled: int = _SAMPLED) -> int:
    """Of all of a small array, and of evenly spaced values of a large one."""
    most = sampled if isinstance(array, np.memmap) else whole
    values = array if array.size <= most else array.flat[:: 1 + array.size // sampled]
    if array.dtype == object:
        return _glance_at_all(tuple(values.flat))
    return zlib.crc32(np.asarray(values).tobytes())


def _glance(obj: Any, depth: int = 0) -> Any:
    """A quick mark of one among many items: the values of containers and arrays, and the identity of other objects."""
    if isinstance(obj, str | bytes | PurePath):
        return obj
    if isinstance(obj, int | float | np.generic):
        return repr(obj)  # -1 and -2 have equal hashes, and two NaNs do not
    if isinstance(obj, Tensor):
        return id(obj), _private.write_count(obj)
    if isinstance(obj, np.ndarray):
        return obj.shape, _checksum(obj, _GLANCED, _GLANCED)
    if not depth or not isinstance(obj, dict | list | tuple | L):
        return id(obj)
    return _glance_at_all(tuple(obj.values() if isinstance(obj, dict) else obj), depth - 1)


def _glance_at_all(values: tuple[Any, ...], depth: int = 3) -> int:
    kinds = set(map(type, values))
    if kinds <= {int, float}:
        return hash(repr(values))
    if all(issubclass(kind, str | PurePath) for kind in kinds):
        return hash(values)
    return hash(tuple(_glance(value, depth) for value in values))
