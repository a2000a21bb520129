"""Finding the values that functions, classes and modules can read besides their arguments, for a `Scan` to follow."""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from types import BuiltinFunctionType, FunctionType, MethodType, MethodWrapperType, ModuleType
from typing import Any

from fastbatch.utils import packages
from fastbatch.utils.introspection import names_used, nested_code

#: Packages whose code is known to read only its arguments, the global generators and files that Python opens.
_SELF_CONTAINED = frozenset(
    {"fastai", "fastbatch", "fastcore", "fasttransform", "numpy", "pandas", "PIL", "plum", "torch", "torchvision"}
    | {"abc", "bisect", "builtins", "collections", "contextlib", "copy", "csv", "dataclasses", "enum", "functools"}
    | {"genericpath", "glob", "gzip", "hashlib", "io", "itertools", "json", "math", "ntpath", "operator", "os"}
    | {"pathlib", "pickle", "posix", "posixpath", "random", "re", "string", "struct", "types", "typing", "warnings"}
    | {"html", "logging", "numbers", "reprlib", "spacy", "unicodedata", "zlib"}
)
_OPENS_FILES_IN_C = "torchvision.io"
#: Names by which code gets at values that it does not name.
_DYNAMIC = frozenset({"globals", "eval", "exec", "__import__"})
_LOADS_ITEMS = frozenset({"__getitem__", "__getitems__", "create_item", "do_item"})
_CACHED_FUNCTION = type(lru_cache(abs))


@dataclass
class Reach:
    """The kinds of code that a scan has reached, which say how far its signature can be trusted."""

    users_code: bool = False  # code from a script, a notebook or the user's project
    users_dataset: bool = False  # a class of the user's that loads items
    outside_world: bool = False  # code that may read a clock, a database or the network
    unseen_state: bool = False  # code whose settings cannot be listed, such as that of an unknown package

    def note(self, module: str) -> bool:
        """Record that code from `module` has been reached, and return whether it is the user's."""
        package = module.partition(".")[0]
        if package.lstrip("_") in _SELF_CONTAINED:
            self.outside_world |= module.startswith(_OPENS_FILES_IN_C)
        elif package in sys.stdlib_module_names:
            self.outside_world = True
        elif packages.is_user_package(package):
            self.users_code = True
            return True
        else:
            self.unseen_state = True
        return False


def identity(code: Any) -> Any:
    """Return a value that tells a function, class or module from its replacement. For a wrapper it is only a name."""
    if type(code) is FunctionType:
        return id(code), code.__code__  # the id alone may be that of a function that was freed
    return id(code) if issubclass(type(code), type | ModuleType) else getattr(code, "__name__", None)


def readable_values(obj: Any, reach: Reach) -> list[Any] | None:
    """Return the values that `obj` can read, or None if it is not code. Record in `reach` what kind of code it is."""
    kind = type(obj)
    if kind is FunctionType:
        return _read_by_function(obj, reach)
    if issubclass(kind, type):
        return _read_by_class(obj, reach)
    if issubclass(kind, ModuleType):  # held as a value, so there is no telling which of its names are used
        reach.unseen_state |= reach.note(obj.__name__)
        return []
    if kind is partial:
        return [obj.func, obj.args, obj.keywords]
    if kind is MethodType:
        return [obj.__func__, obj.__self__]
    if issubclass(kind, BuiltinFunctionType | MethodWrapperType):
        return [obj.__self__]
    if kind.__name__ in ("cython_function_or_method", "fused_cython_function"):
        reach.note(str(obj.__module__))
        return []
    if kind in (staticmethod, classmethod, _CACHED_FUNCTION):
        # A worker's copy of the user's cache would outlive `cache_clear`.
        reach.unseen_state |= kind is _CACHED_FUNCTION and packages.is_user_package(packages.package_of(obj))
        return [obj.__wrapped__]
    if kind in (property, cached_property):
        return [obj.fget if kind is property else obj.func]
    if packages.package_of(kind) == "plum":  # the `encodes` of a transform
        return [method.implementation for method in getattr(obj, "methods", ())]
    return None


def _read_by_class(kind: type, reach: Reach) -> list[Any]:
    members = vars(kind)
    if reach.note(str(kind.__module__)):
        reach.users_dataset |= not _LOADS_ITEMS.isdisjoint(members)
        used = [value for name, value in members.items() if _is_used_by_items(name, value)]
        return [*used, *kind.__bases__]
    if not kind.__module__.startswith("fastai"):  # which invites users to add methods to its classes
        return []
    functions = (value for value in members.values() if type(value) is FunctionType)
    added = [f for f in functions if packages.is_user_package(packages.package_of(f))]
    return [*added, members.get("encodes"), *kind.__bases__]


def _is_used_by_items(name: str, value: Any) -> bool:
    """Whether a member of the user's class may take part in loading an item."""
    if type(value) is FunctionType:
        return name != "__init__"
    return name in (*_LOADS_ITEMS, "__call__") or not name.startswith(("__", "_abc_"))  # a decorator may wrap those


def _read_by_function(f: FunctionType, reach: Reach) -> list[Any]:
    found: list[Any] = [f.__defaults__, f.__kwdefaults__]
    for cell in f.__closure__ or ():
        with suppress(ValueError):  # not yet assigned
            found.append(cell.cell_contents)
    # Its globals tell where it was written: `functools.wraps` gives a wrapper the `__module__` of what it wraps.
    if not reach.note(str(f.__globals__.get("__name__", f.__module__))):
        return found
    code = f.__code__
    global_names = names_used(code, "LOAD_GLOBAL")
    names = dict.fromkeys(name for each in nested_code(code) for name in each.co_names)  # attributes included
    found += [vars(f), *map(f.__globals__.get, global_names), *map(sys.modules.get, names_used(code, "IMPORT_NAME"))]
    if "getenv" in names:
        found.append(os.environ)
    reach.unseen_state |= not _DYNAMIC.isdisjoint(global_names)
    return _expand_modules(found, names, global_names, reach)


def _expand_modules(values: list[Any], names: Iterable[str], global_names: Iterable[str], reach: Reach) -> list[Any]:
    """Return `values`, with each module replaced by its attributes that a function `names`, as in `config.SIZE`."""
    found, modules = [], set()
    for value in values:  # the list grows meanwhile, since an attribute may be a module too
        if not issubclass(type(value), ModuleType):
            found.append(value)
        elif id(value) not in modules:
            modules.add(id(value))
            is_users = reach.note(value.__name__)
            reach.unseen_state |= value is sys or (is_users and not {"getattr", "vars"}.isdisjoint(global_names))
            values += [vars(value)[name] for name in names if name in vars(value)]
    return found
