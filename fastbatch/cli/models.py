"""Building the learner for an `--arch` and a `--precision`."""

import difflib
import importlib
import logging
from collections.abc import Callable
from typing import Any

import torch
from fastai.callback.fp16 import MixedPrecision
from fastai.learner import Learner
from fastai.metrics import accuracy
from fastai.torch_core import default_device
from fastai.vision.learner import model_meta, vision_learner
from torch import nn

from fastbatch.cli.messages import InputError
from fastbatch.output import say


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


def arch_learner(dls: Any, arch: str, pretrained: bool, size: int) -> Learner:
    """Return a learner with a new head. A `pretrained` body is downloaded if need be."""
    model = resolve(arch)
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)  # it warns of each attempt
    try:
        learn = vision_learner(dls, model, pretrained=pretrained, metrics=accuracy)
    except Exception as error:  # each hub's client has errors of its own
        reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        if not pretrained:
            raise InputError(f"Could not build {arch} ({reason}). Try another --arch.") from error
        raise InputError(
            f"Could not get the pretrained weights of {arch} ({reason}). Check the network, try another --arch, "
            "or train from scratch with --no-pretrained."
        ) from error
    try:
        with torch.no_grad():
            learn.model.eval()(torch.zeros(1, 3, size, size))
    except (AssertionError, RuntimeError) as error:
        raise InputError(f"{arch} cannot take images of {size} pixels ({error}). Choose another --size.") from error
    learn.model.train()
    return learn


def precision(wanted: str) -> Callable[[], list[Any]]:
    """Return a function that makes the callbacks for a `--precision` on this rank's device."""
    if default_device().type != "cuda":
        if wanted in ("bf16", "fp16"):
            say(f"Training in fp32, since --precision {wanted} needs a CUDA GPU.")
        return list
    if wanted == "auto":
        wanted = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    say(f"Training in {wanted}.")
    return list if wanted == "fp32" else lambda: [MixedPrecision(wanted)]


def small_learner(dls: Any) -> Learner:
    """Return a learner for the digits. With no BatchNorm or dropout, it learns the same on any number of processes."""

    def block(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, stride, 1), nn.GroupNorm(4, outputs), nn.GELU()]

    body = [*block(1, 16, 1), *block(16, 32, 2), *block(32, 64, 1)]
    head = [nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(256, dls.c)]
    return Learner(dls, nn.Sequential(*body, *head), metrics=accuracy)
