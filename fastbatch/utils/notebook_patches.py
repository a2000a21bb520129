"""Giving a spawned rank or worker the methods that a notebook has added to the classes of fastai and other libraries.

A pickle names such a class, and a new process runs no cell, so it would use the original methods without a word.
"""

import sys
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any, NamedTuple

from fasttransform import Transform

from fastbatch.utils.packages import package_of


class Patch(NamedTuple):
    """What `@patch` or an assignment has set, or a case that a decorator such as `@ToTensor` has added to `encodes`."""

    cls: type
    name: str | None  # None for such a case
    member: Any


def is_interactive() -> bool:
    """Whether this program has no script, which a spawned process would import again."""
    return "__file__" not in vars(sys.modules["__main__"])


def find(*roots: type) -> list[Patch]:
    """Return the patches of `roots` and their subclasses. A notebook's own classes are pickled whole."""
    classes, pending = {}, list(roots) if is_interactive() else []
    while pending:
        if id(cls := pending.pop()) not in classes:
            classes[id(cls)] = cls
            pending += type.__subclasses__(cls)
    return [patch for cls in classes.values() if package_of(cls) != "__main__" for patch in _patches_of(cls)]


def _patches_of(cls: type) -> Iterator[Patch]:
    is_transform = issubclass(cls, Transform)
    for name, member in vars(cls).items():
        if is_transform and package_of(type(member)) == "plum":
            cases = (method.implementation for method in member.methods)
            yield from (Patch(cls, None, case) for case in cases if _is_from_cell(case))
        elif any(map(_is_from_cell, _functions_in(member))):
            yield Patch(cls, name, member)


def _functions_in(member: Any) -> Iterable[Any]:
    if type(member) is property:
        return member.fget, member.fset
    if type(member) in (classmethod, staticmethod):
        return [member.__func__]
    is_fastcores = package_of(type(member)) == "fastcore"  # which has a class method of its own
    return getattr(member, "__dict__", {}).values() if is_fastcores else [member]


def _is_from_cell(f: Any) -> bool:
    return type(f) is FunctionType and f.__globals__.get("__name__") == "__main__"


def apply(patches: Iterable[Patch]) -> None:
    """Patch the classes of this process alike."""
    for cls, name, member in patches:
        if name is None:
            cls(member)
            continue
        if hasattr(cls, name) and not hasattr(cls, f"_orig_{name}"):  # where `@patch` keeps what it replaces
            setattr(cls, f"_orig_{name}", getattr(cls, name))
        setattr(cls, name, member)
