"""Finding the random generators that a dataset or a transform owns.

The order in which they are found decides their seeds, so stored runs depend on it: breadth first, and on each level
one type after another.
"""

import sys
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from itertools import chain
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import pandas as pd
from fastai.callback.core import Callback
from fastai.learner import Learner

from fastbatch.utils import packages, rng
from fastbatch.utils.introspection import CachedFunction, closure_values, names_used, nested_code, slot_names

_MAX_LENGTH = 256  # a longer collection holds data, not transforms
_MAX_OBJECTS = 30_000
_MAX_WITH_CODE = 10_000  # from here on only attributes are followed, which a large library's code would crowd out
_COLLECTIONS = (list, tuple, set, frozenset, deque, dict)
_DATA = (str, bytes, int, float, type(None), PurePath, np.generic, pd.DataFrame, pd.Series, pd.Index)
_NOT_OWNED = (Learner, Callback)  # these refer to nearly everything
_LARGE_PACKAGES = frozenset({"beartype", "inspect", "logging", "spacy", "typing"})
_LOADS_ITEMS = ("__getitem__", "__getitems__", "__call__")


def find_generators(owner: Any, ignored: Sequence[Any] = ()) -> list[Any]:
    """Return the generators, other than the global ones, in the attributes and the code of `owner`."""
    found, level = [], [owner]
    seen = {id(each): each for each in ignored}  # the objects are held, so that no id is reused
    while level and len(seen) < _MAX_OBJECTS:
        by_type = defaultdict(list)
        for obj in level:
            by_type[type(obj)].append(obj)  # `isinstance` would believe a proxy's `__class__`
        level = []
        skipped_code = (type, FunctionType) if len(seen) >= _MAX_WITH_CODE else ()
        for kind, group in by_type.items():
            if issubclass(kind, (_DATA, _NOT_OWNED, skipped_code)):
                continue
            new = {id(obj): obj for obj in group if id(obj) not in seen}
            seen.update(new)
            if rng.is_generator(group[0]):
                found += [generator for generator in new.values() if not rng.is_global(generator)]
            else:
                level += chain.from_iterable(map(_referents, new.values()))
    return found


def _referents(obj: Any) -> Iterable[Any]:
    kind: Any = type(obj)
    if kind is FunctionType:
        return _of_function(obj)
    if issubclass(kind, type):
        return _of_class(obj)
    if kind is partial:
        return obj.func, obj.args, obj.keywords
    if kind is MethodType:
        return obj.__func__, obj.__self__
    if issubclass(kind, BuiltinFunctionType):
        return [obj.__self__]
    if kind in (staticmethod, classmethod, CachedFunction):
        return [obj.__wrapped__]
    if kind in (property, cached_property):
        return [obj.fget if kind is property else obj.func]
    if issubclass(kind, np.ndarray):
        return obj.ravel().tolist() if obj.dtype.hasobject and obj.size <= _MAX_LENGTH else ()
    if (package := packages.package_of(kind)) == "plum":  # the `encodes` of a transform
        return [method.implementation for method in getattr(obj, "methods", ())]
    if package in _LARGE_PACKAGES or issubclass(kind, ModuleType):
        return ()
    attributes = getattr(obj, "__dict__", {}) if kind.__dictoffset__ else {}
    slots = [getattr(obj, name, None) for name in slot_names(kind, with_c_fields=True)]
    return _members(obj) if kind in _COLLECTIONS else [kind, *attributes.values(), *_members(obj), *slots]


def _members(obj: Any) -> list[Any]:
    """Return what a short collection holds, without running the code of a subclass."""
    base: Any = next((base for base in _COLLECTIONS if issubclass(type(obj), base)), None)
    if base is None or base.__len__(obj) > _MAX_LENGTH:
        return []
    return [*base.__iter__(obj), *(dict.values(obj) if base is dict else ())]


def _of_class(kind: type) -> list[Any]:
    members = vars(kind)
    if packages.is_user_package(packages.package_of(kind)):
        return [*(value for name, value in members.items() if _may_load_items(name, value)), *kind.__bases__]
    if packages.package_of(kind) != "fastai":  # which invites users to add methods to its classes
        return []
    functions = (value for value in members.values() if type(value) is FunctionType)
    added = [f for f in functions if packages.is_user_package(packages.package_of(f))]
    return [*added, members.get("encodes"), *kind.__bases__]


def _may_load_items(name: str, member: Any) -> bool:
    if type(member) is FunctionType:
        return name != "__init__"
    return name in _LOADS_ITEMS or not name.startswith(("__", "_abc_"))


def _of_function(f: FunctionType) -> list[Any]:
    """Return the defaults and the closure of `f` and, if it is the user's, the variables of modules that it names."""
    found: list[Any] = [f.__defaults__, f.__kwdefaults__, *closure_values(f)]
    # Its globals tell where it was written: `functools.wraps` gives a wrapper the `__module__` of what it wraps.
    if not packages.is_user_package(str(f.__globals__.get("__name__")).partition(".")[0]):
        return found
    names = dict.fromkeys(name for code in nested_code(f.__code__) for name in code.co_names)
    found += [vars(f), *map(f.__globals__.get, names_used(f.__code__, "LOAD_GLOBAL"))]
    found += map(sys.modules.get, names_used(f.__code__, "IMPORT_NAME"))
    modules = set()
    for value in found:  # the list grows meanwhile, as for `config.augment.rng`
        if issubclass(type(value), ModuleType) and value not in modules:
            modules.add(value)
            found += [vars(value)[name] for name in names if name in vars(value)]
    return found
