"""Replacing attributes of other libraries' objects for the length of a `with` block."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

_ABSENT: Any = object()


def _put(obj: Any, name: str, value: Any) -> Any:
    """Set or remove an attribute without passing through `__setattr__`, and return what was there."""
    old = vars(obj).pop(name, _ABSENT)
    if value is not _ABSENT:
        vars(obj)[name] = value
    return old


@contextmanager
def patched(obj: Any, **values: Any) -> Iterator[None]:
    """Give an instance or a module these attributes inside the block."""
    old = {name: _put(obj, name, value) for name, value in values.items()}
    try:
        yield
    finally:
        for name, value in old.items():
            _put(obj, name, value)


def without(obj: Any, *names: str) -> AbstractContextManager[None]:
    """Take these attributes off an instance inside the block."""
    return patched(obj, **dict.fromkeys(names, _ABSENT))
