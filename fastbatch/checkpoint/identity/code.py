"""Digests of the user's own classes and functions that take part in a step, without their comments and layout."""

import ast
import linecache
import os
import zlib
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

from fastbatch.checkpoint import inspection
from fastbatch.utils.introspection import closure_values, nested_code
from fastbatch.utils.packages import is_user_package, package_of

_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


def digests(learn: Any) -> dict[str, str]:
    """Return, by name, a digest of each class and function in the model, the loss, the optimizer and step callbacks.

    The user's functions and classes that those name are included. Source that cannot be had is left out.
    """
    holders = [*learn.model.modules(), *inspection.losses(learn).values(), *inspection.optimizers(learn)]
    holders += inspection.step_callbacks(learn).values()
    pending = [*holders, *(x for holder in holders for x in getattr(holder, "__dict__", {}).values() if _is_code(x))]
    pending += getattr(learn.opt, "cbs", ())
    found, seen = defaultdict[str, set[str]](set), dict[int, Any]()
    while pending:
        if id(x := pending.pop()) not in seen:
            seen[id(x)] = x
            pending += _parts(x)
            if text := _text(x):
                found[x.__qualname__].add(f"{zlib.crc32(text.encode()):08x}")
    return {name: " ".join(sorted(each)) for name, each in found.items()}  # lambdas share a name


def _is_code(x: Any) -> bool:
    return type(x) in (FunctionType, MethodType, partial, staticmethod, classmethod, property) or isinstance(x, type)


def _is_own(x: Any) -> bool:
    return is_user_package(package_of(x))


def _parts(x: Any) -> Iterator[Any]:
    """Yield the code that `x` is made of or names, and the layers that it holds."""
    if type(x) is FunctionType:
        scopes = [x.__globals__] if _is_own(x) else []
        names = {name for code in nested_code(x.__code__) for name in code.co_names}
        named = [scope.get(name) for scope in scopes for name in names]
        modules = [m for m in named if isinstance(m, ModuleType) and is_user_package(m.__name__.partition(".")[0])]
        named += [vars(module).get(name) for module in modules for name in names]
        yield from filter(_is_code, [*named, *closure_values(x)])  # a decorator holds its function in the closure
    elif isinstance(x, type):
        yield from [*x.__bases__, *filter(_is_code, vars(x).values())] if _is_own(x) else ()
    elif _is_code(x):
        held = [getattr(x, name, None) for name in ("func", "__func__", "fget")]
        yield from filter(_is_code, [*held, *getattr(x, "keywords", {}).values()])
    else:
        yield type(x)
        yield from x.children() if isinstance(x, nn.Module) else ()


def _text(x: Any) -> str | None:
    """Return what `x` itself consists of. A class goes by its members, since a notebook keeps only their source."""
    if isinstance(x, type) and _is_own(x):
        methods = sorted(name for name, member in vars(x).items() if _is_code(member) and name != "__annotate_func__")
        return repr([[base.__name__ for base in x.__bases__], methods])
    return _source(x.__code__, x.__code__.co_filename) if type(x) is FunctionType and _is_own(x) else None


@lru_cache(maxsize=4096)  # so a file may be edited between two fits
def _source(code: CodeType, file: str) -> str | None:
    linecache.checkcache(file)
    source = "".join(linecache.getlines(file))
    if source and os.path.isfile(file) and code not in _compiled(source):
        return f"edited since its import: {code.co_code!r} {[x for x in code.co_consts if isinstance(x, float | int)]}"
    return "\n".join(ast.unparse(node) for node in _functions(source) if _may_be(node, code)) or None


@lru_cache(maxsize=64)
def _compiled(source: str) -> list[CodeType]:
    try:
        return list(nested_code(compile(source, "", "exec", dont_inherit=True)))
    except SyntaxError:
        return []


def _may_be(node: _Function, code: CodeType) -> bool:
    first_line = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
    if first_line != code.co_firstlineno or getattr(node, "name", "<lambda>") != code.co_name:
        return False
    names = {getattr(each, "id", None) or getattr(each, "attr", None) for each in ast.walk(node)}
    return not isinstance(node, ast.Lambda) or names.issuperset(code.co_names)  # a line may have several


@lru_cache(maxsize=64)
def _functions(source: str) -> list[_Function]:
    """Return every function in `source`, without its docstring."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError:
        return []
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node) is not None:
            del node.body[0]
    return [node for node in nodes if isinstance(node, _Function)]
