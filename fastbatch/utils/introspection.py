"""Listing the slots of a class, and the names that a function's bytecode uses."""

import dis
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from types import CodeType, FunctionType, MemberDescriptorType
from typing import Any

#: The class of what `lru_cache` and `cache` return, which has no public name.
CachedFunction = type(lru_cache(abs))


@cache
def slot_names(kind: type, with_c_fields: bool = False) -> tuple[str, ...]:
    """Return the names of the slots of `kind` and of its bases. An instance may have left some of them unset.

    `with_c_fields` adds the fields that bases written in C expose, such as a `defaultdict`'s `default_factory`, and
    leaves out Python's own, such as `__dict__`.
    """
    bases = [base for base in kind.__mro__ if with_c_fields or "__slots__" in vars(base)]
    names = [name for base in bases for name, member in vars(base).items() if type(member) is MemberDescriptorType]
    return tuple(name for name in names if not (with_c_fields and name.startswith("__")))


def closure_values(f: FunctionType) -> Iterator[Any]:
    """Yield the values in the closure of `f`."""
    for cell in f.__closure__ or ():
        with suppress(ValueError):  # not yet assigned
            yield cell.cell_contents


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """Yield `code`, and then the code of every function, lambda and comprehension that is defined inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


@lru_cache(maxsize=16_384)
def names_used(code: CodeType, *opnames: str) -> tuple[str, ...]:
    """Return the names that instructions such as "LOAD_GLOBAL" act on in `nested_code(code)`: in order, once each."""
    instructions = (instruction for each in nested_code(code) for instruction in dis.get_instructions(each))
    return tuple(dict.fromkeys(instruction.argval for instruction in instructions if instruction.opname in opnames))


def global_names(code: CodeType) -> tuple[str, ...]:
    """Return the names of the global variables that `code` reads, assigns or deletes."""
    return names_used(code, "LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL")
