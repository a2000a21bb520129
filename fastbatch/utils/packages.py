"""Telling the user's own code from that of Python and of installed packages."""

import os
import sys
import sysconfig
from functools import cache
from types import FunctionType
from typing import Any

import fastai
import torch

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib"))
_FASTAI, _TORCH = (os.path.join(package.__path__[0], "") for package in (fastai, torch))
#: The callbacks whose events never cancel, read gradients or change the loss, and whose state no checkpoint needs.
_KNOWN_CALLBACKS = {
    "ddp",
    "fast_step",
    "loss_weight",
    "micro",
    "resume",
    "shapes",
    "sizes",
    "to_fast",
    "transformers",
    "workers",
}


def package_of(definition: Any) -> str:
    """Return the name of the top-level package or module that defines a class or function.

    A callback of ours that is not in `_KNOWN_CALLBACKS` counts as a package of its own, and so is treated as a user's.
    """
    module = str(getattr(definition, "__module__", ""))
    if module.startswith("fastbatch.callback.") and module.split(".")[2] not in _KNOWN_CALLBACKS:
        return module
    return module.partition(".")[0]


@cache
def is_user_package(package: str) -> bool:
    """Whether `package` is a script, a notebook or a module of the user's project."""
    if package == "__main__":
        return True
    if package == "fastbatch" or package in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return not file.startswith(_INSTALLED) and "-packages" not in file


def is_fastai_function(function: Any) -> bool:
    """Whether the code of `function` is in fastai's files. Its `__module__` may have been copied by a patch."""
    return type(function) is FunctionType and function.__code__.co_filename.startswith(_FASTAI)


def is_torch_function(function: Any) -> bool:
    """Whether the code of `function` is in torch's files."""
    return type(function) is FunctionType and function.__code__.co_filename.startswith(_TORCH)


def keeps_fastai_methods(obj: Any, *names: str) -> bool:
    """Whether these methods of `obj` are fastai's: not overridden, patched or set on the instance."""
    kind = type(obj)
    return all(is_fastai_function(getattr(kind, name, None)) for name in names) and vars(obj).keys().isdisjoint(names)
