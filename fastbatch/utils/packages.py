"""Telling the user's own code from that of Python and of installed packages."""

import sys
import sysconfig
from functools import cache
from typing import Any

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib"))
#: The callbacks whose events never cancel, read gradients or change the loss, and whose state no checkpoint needs.
_KNOWN_CALLBACKS = {"ddp", "loss_weight", "micro", "resume", "shapes", "sizes", "transformers", "workers"}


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
