"""Importing fastai's layers without torch's notice that they use `torch.jit.script`.

Users can do nothing about it, and it would stand above every line that the command prints.
"""

import importlib
import warnings

# Not `catch_warnings`, which would also undo the filters that the imported libraries set for themselves.
warnings.filterwarnings("ignore", "`torch.jit.script` is deprecated")
_ours = warnings.filters[0]
importlib.import_module("fastai.layers")
warnings.filters.remove(_ours)  # type: ignore[attr-defined]
