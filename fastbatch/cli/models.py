"""Building the learner for an `--arch`."""

import difflib
import importlib
from typing import Any

from fastai.learner import Learner
from fastai.metrics import accuracy
from fastai.vision.learner import model_meta, vision_learner
from torch import nn

from fastbatch.cli.images import InputError


def resolve(arch: str) -> Any:
    """Return what `vision_learner` takes for `arch`: a torchvision model that fastai can cut, or a name for timm."""
    torchvision = {f.__name__: f for f in model_meta if f.__module__.startswith("torchvision")}
    if arch in torchvision:
        return torchvision[arch]
    try:
        timm = importlib.import_module("timm")
    except ImportError:
        raise InputError(
            f"--arch {arch} is not one of torchvision's {', '.join(sorted(torchvision))}. For others, install timm."
        ) from None
    known = [*torchvision, *timm.list_models(), *timm.list_pretrained()]
    if arch not in known and ":" not in arch:  # timm also takes "hf-hub:..." and "local-dir:..."
        near = difflib.get_close_matches(arch, known, n=1)
        raise InputError(
            f"--arch {arch} is not a torchvision or timm model." + "".join(f" Did you mean {n}?" for n in near)
        )
    return arch


def pretrained_learner(dls: Any, arch: str) -> Learner:
    """Return a learner with a pretrained body, which is downloaded if need be, and a new head."""
    model = resolve(arch)
    try:
        return vision_learner(dls, model, metrics=accuracy)
    except Exception as error:  # each hub's client has errors of its own
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"Could not load the pretrained {arch} ({type(error).__name__}: {reason}). "
            "Check the network, or try another --arch."
        ) from error


def small_learner(dls: Any) -> Learner:
    """Return a learner for the digits. With no BatchNorm or dropout, it learns the same on any number of processes."""

    def block(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, stride, 1), nn.GroupNorm(4, outputs), nn.GELU()]

    body = [*block(1, 16, 1), *block(16, 32, 2), *block(32, 64, 1)]
    head = [nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(256, dls.c)]
    return Learner(dls, nn.Sequential(*body, *head), metrics=accuracy)
