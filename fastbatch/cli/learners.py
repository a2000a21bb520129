"""The learner that `finetune` trains and exports: its loaders, its model, its precision and its learning rate."""

import difflib
import importlib
import logging
import tempfile
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from fastai.callback.fp16 import MixedPrecision
from fastai.data.block import CategoryBlock, DataBlock, TransformBlock
from fastai.data.transforms import IndexSplitter, IntToFloatTensor, ItemGetter
from fastai.learner import Learner
from fastai.metrics import accuracy
from fastai.torch_core import default_device, set_seed
from fastai.vision.augment import Flip, RandomResizedCrop, Resize, ResizeMethod
from fastai.vision.core import PILImage, PILImageBW
from fastai.vision.learner import model_meta, vision_learner
from torch import nn

from fastbatch.callback.ddp import DDPCallback
from fastbatch.cli import outputs
from fastbatch.cli.images import Split
from fastbatch.cli.messages import InputError
from fastbatch.cli.viewing import AsViewed
from fastbatch.data.factories import dls_from_dblock
from fastbatch.distributed.communicator import SingleProcessCommunicator
from fastbatch.output import say

_FIND = "--lr find"


def new_learner(options: Namespace, split: Split, viewed: AsViewed | None) -> Any:
    """Return the same learner at each call. Files are opened by `viewed`, or else by fastai alone."""
    set_seed(options.seed)
    dls = _loaders(options, split, viewed)
    if options.arch is None:
        return _small_learner(dls)
    return _arch_learner(dls, options.arch, options.pretrained, options.size)


def _loaders(options: Namespace, split: Split, viewed: AsViewed | None) -> Any:
    create = (PILImage if options.arch else PILImageBW).create
    inputs = TransformBlock([create] if viewed is None else [viewed, create], batch_tfms=IntToFloatTensor)
    items = split.train + split.valid
    block = DataBlock(
        (inputs, CategoryBlock(split.classes)),
        getters=[ItemGetter(0), ItemGetter(1)],
        splitter=IndexSplitter(range(len(split.train), len(items))),
        item_tfms=_resize(options),
        batch_tfms=Flip() if options.augment == "full" else None,
    )
    sizes = {"bs": options.bs, "val_bs": options.val_bs, "num_workers": options.workers}
    speed = {} if options.folder is None else {"fast_images": True, "cache": options.cache}
    return dls_from_dblock(block, items, seed=abs(options.seed), **sizes, **speed)


def _resize(options: Namespace) -> Any:
    if options.augment == "none":  # a crop would be placed at random; the digits are square
        return Resize(options.size, ResizeMethod.Crop if options.folder is None else ResizeMethod.Squish)
    return RandomResizedCrop(options.size, min_scale=0.6 if options.augment == "full" else 0.8)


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


def _arch_learner(dls: Any, arch: str, pretrained: bool, size: int) -> Learner:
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


def _small_learner(dls: Any) -> Learner:
    """Return a learner for the digits. With no BatchNorm or dropout, it learns the same on any number of processes."""

    def block(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, stride, 1), nn.GroupNorm(4, outputs), nn.GELU()]

    body = [*block(1, 16, 1), *block(16, 32, 2), *block(32, 64, 1)]
    head = [nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(256, dls.c)]
    return Learner(dls, nn.Sequential(*body, *head), metrics=accuracy)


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


def find_lr(learn_anew: Callable[[], Any], checkpoints: Path | None) -> float:
    """Return the rate that `lr_find` suggests. With `checkpoints` it is kept there, since a rerun may find another."""
    ddp, file = DDPCallback(split_batches=True), None if checkpoints is None else checkpoints / "learning-rate.txt"
    learn = learn_anew().add_cb(ddp)  # not the one that will be trained, so that the run equals one with the number
    comm = ddp.join(_FIND) if ddp.active else SingleProcessCommunicator()
    lr = comm.broadcast_object(_FIND, lambda: float(file.read_text()) if file and file.exists() else None)
    if lr is None:
        lr = comm.all_gather_object(_FIND, _suggestion(learn))[0]
        if file is not None and comm.rank == 0:
            file.parent.mkdir(parents=True, exist_ok=True)
            with outputs.replacing(file) as temporary:
                temporary.write_text(str(lr))
    say(f"Found the learning rate {lr:g}.")
    return float(lr)


def _suggestion(learn: Any) -> float:
    with tempfile.TemporaryDirectory() as learn.model_dir:
        try:
            return float(f"{learn.lr_find(show_plot=False).valley:.2g}")
        except (IndexError, UnboundLocalError):  # how fastai fails on a curve that never falls
            raise InputError("--lr find saw no range in which the loss falls. Give --lr a number.") from None
        finally:
            for dl in learn.dls.loaders:
                dl.close()
