"""Giving a spawned rank the modules that patch fastai, such as those of `fine_tune` and of `show_results` for images.

No pickle refers to them, and a rank repeats only the imports at the top of a script, and none of a notebook's.
"""

import importlib
import sys
from contextlib import suppress

from fastai.learner import Learner

from fastbatch.utils.notebook_patches import is_interactive


def patching_modules() -> list[str]:
    """Return the names of fastai's imported modules. Without a script, add those that build on fastai, as tsai's do."""
    namespaces = {name: getattr(module, "__dict__", {}) for name, module in list(sys.modules.items())}
    return [
        name
        for name, held in namespaces.items()
        if name.startswith("fastai.") or (held.get("Learner") is Learner and held.get("__spec__") and is_interactive())
    ]


def import_all(names: list[str]) -> None:
    """Import the modules that `patching_modules` has named in the parent."""
    for name in names:
        with suppress(ModuleNotFoundError):  # it was loaded from a file that is not on the path
            importlib.import_module(name)
