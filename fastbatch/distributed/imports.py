"""Giving a spawned rank the modules that patch fastai, such as those of `fine_tune` and of `show_results` for images.

No pickle refers to them, and a rank repeats only the imports at the top of a script, and none of a notebook's.
"""

import importlib
import sys
import warnings
from contextlib import suppress
from types import FunctionType
from typing import Any

from fastai.learner import Learner


def patching_modules() -> list[str]:
    """Return the names of fastai's imported modules. Without a script, add those that build on fastai, as tsai's do."""
    interactive = "__file__" not in vars(sys.modules["__main__"])
    namespaces = {name: getattr(module, "__dict__", {}) for name, module in list(sys.modules.items())}
    found = {
        name: names
        for name, names in namespaces.items()
        if name.startswith("fastai.") or (interactive and names.get("Learner") is Learner and names.get("__spec__"))
    }
    if interactive:
        _warn_of_patches(list(found.values()))
    return list(found)


def import_all(names: list[str]) -> None:
    """Import the modules that `patching_modules` has named in the parent."""
    for name in names:
        with suppress(ModuleNotFoundError):  # it was loaded from a file that is not on the path
            importlib.import_module(name)


def _warn_of_patches(namespaces: list[dict[str, Any]]) -> None:
    """Warn of the methods that a cell has put on fastai's classes, since a spawned rank would run the originals."""
    notebook = vars(sys.modules["__main__"])
    classes = {id(value): value for names in namespaces for value in names.values() if issubclass(type(value), type)}
    patched = [
        f"{cls.__name__}.{name}"
        for cls in classes.values()
        for name, method in vars(cls).items()
        if type(method) is FunctionType and method.__globals__ is notebook
    ]
    if patched:
        warnings.warn(
            f"This notebook has patched {', '.join(patched)}, and the ranks are new processes that do not run its "
            "cells. Apply the patch inside the function that you pass to launch, or in a module that you import.",
            stacklevel=4,
        )
