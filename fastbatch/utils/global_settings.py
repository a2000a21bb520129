"""Giving a spawned rank or worker the settings of torch and Pillow that change results, as a fork inherits them.

It runs neither a notebook's cells nor a script's `__main__` block, where `set_seed(reproducible=True)` may stand.
"""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from PIL import Image, ImageFile
from torch.backends import cuda, cudnn


def _attribute(holder: Any, name: str) -> tuple[Any, Any]:
    return partial(getattr, holder, name), partial(setattr, holder, name)


#: The functions that read and write each setting. `fp32_precision` comes after the older ones, which also set it.
_SETTINGS: dict[str, tuple[Any, Any]] = {
    "dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "max pixels": _attribute(Image, "MAX_IMAGE_PIXELS"),
    "truncated images": _attribute(ImageFile, "LOAD_TRUNCATED_IMAGES"),
    "deterministic algorithms": (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    "matmul precision": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    "fp16 reduction": _attribute(cuda.matmul, "allow_fp16_reduced_precision_reduction"),
    "bf16 reduction": _attribute(cuda.matmul, "allow_bf16_reduced_precision_reduction"),
    **{f"cudnn {name}": _attribute(cudnn, name) for name in ("enabled", "benchmark", "deterministic", "allow_tf32")},
    "fp32": _attribute(torch.backends, "fp32_precision"),
    "matmul fp32": _attribute(cuda.matmul, "fp32_precision"),
    "cudnn fp32": _attribute(cudnn, "fp32_precision"),
    **{f"{name} fp32": _attribute(getattr(cudnn, name, None), "fp32_precision") for name in ("conv", "rnn")},
}
#: Those that change how an item loads.
OF_LOADING = ("dtype", "max pixels", "truncated images")


def get_state(names: Iterable[str] = _SETTINGS) -> dict[str, Any]:
    """Return these settings of this process."""
    state = {}
    for name in names:
        with suppress(AttributeError, RuntimeError):  # this torch lacks it, or `fp32_precision` has overruled it
            state[name] = _SETTINGS[name][0]()
    return state


def set_state(state: dict[str, Any]) -> None:
    """Take over the settings of another process of this job."""
    for name, value in state.items():
        if get_state([name]) != {name: value}:  # one that follows another setting goes on doing so
            _SETTINGS[name][1](value)
