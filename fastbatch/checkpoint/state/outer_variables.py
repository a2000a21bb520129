"""The variables outside an object that the user's code in it names: in closures, in its module and on its class.

They belong to the script, so a checkpoint does not store them. They are only watched, and kept safe from the probe.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import nn

from fastbatch.utils import packages
from fastbatch.utils.introspection import global_names
from fastbatch.utils.rollback import rolled_back


class _Variable(NamedTuple):
    name: str
    value: Any
    assign: Callable[[Any], None]


def outer_variables(obj: Any, methods: Iterable[str] | None = None) -> dict[str, Any]:
    """Return the outer variables of `obj` by name. Only these `methods` of it are read, if any are given."""
    return {variable.name: variable.value for variable in _find(obj, methods)}


@contextmanager
def outer_variables_rolled_back(objects: Iterable[Any]) -> Iterator[None]:
    """Undo what the block does to the outer variables of `objects`, by assignment or in place."""
    variables = [variable for obj in objects for variable in _find(obj, None)]
    values = {id(each.value): each.value for each in variables if not issubclass(type(each.value), nn.Module)}
    try:
        with rolled_back(*([value] for value in values.values())):  # in a list, a dataset or a large array is left out
            yield
    finally:
        for variable in variables:
            variable.assign(variable.value)


def _find(obj: Any, methods: Iterable[str] | None) -> list[_Variable]:
    found: list[_Variable] = []
    members: dict[str, Any] = {}
    for kind in reversed(type(obj).__mro__):
        if packages.is_user_package(packages.package_of(kind)):
            members.update(vars(kind), __init__=None)
            values = {name: x for name, x in vars(kind).items() if name[0] != "_" and not hasattr(type(x), "__get__")}
            found += [_Variable(name, x, partial(type.__setattr__, kind, name)) for name, x in values.items()]
    members.update(getattr(obj, "__dict__", {}))
    for f in (obj, *(value for name, value in members.items() if methods is None or name in methods)):
        f = f.__func__ if type(f) is MethodType else f
        if type(f) is FunctionType and packages.is_user_package(packages.package_of(f)):
            scope = f.__globals__
            names = (name for name in global_names(f.__code__) if name in scope)
            found += [_Variable(name, scope[name], partial(scope.__setitem__, name)) for name in names]
            for name, cell in zip(f.__code__.co_freevars, f.__closure__ or (), strict=True):
                with suppress(ValueError):  # not yet assigned
                    found.append(_Variable(name, cell.cell_contents, partial(setattr, cell, "cell_contents")))
    return [each for each in found if not (inspect.isroutine(each.value) or isinstance(each.value, type | ModuleType))]
