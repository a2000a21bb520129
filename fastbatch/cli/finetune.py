"""`fastbatch finetune`: from a folder of images to an exported model."""

import os
import tempfile
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

import fastai.callback.schedule  # noqa: F401  (adds `fine_tune`)
from fastai.callback.core import Callback
from fastai.data.block import CategoryBlock, DataBlock
from fastai.data.transforms import IndexSplitter, ItemGetter
from fastai.torch_core import default_device, set_seed
from fastai.vision.augment import Flip, RandomResizedCrop, Resize
from fastai.vision.core import PILImage, PILImageBW
from fastai.vision.data import ImageBlock

from fastbatch.callback.ddp import DDPCallback
from fastbatch.callback.fast_step import FastStepCallback
from fastbatch.callback.resume import ResumeCallback
from fastbatch.callback.shapes import ShapeLogCallback
from fastbatch.checkpoint.files import FitFiles
from fastbatch.cli import images, models
from fastbatch.cli.images import InputError, Split
from fastbatch.data.factories import dls_from_dblock, rebatch
from fastbatch.data.images.suggestion import suggested_presize
from fastbatch.distributed.launch import launch
from fastbatch.environment import find_rank_info
from fastbatch.output import say

CHECKPOINT_EVERY = 100


class _Speed(Callback):
    """Counts the training items of all ranks, and the time they took."""

    items, seconds = 0, 0.0

    def before_train(self) -> None:
        self.began = time.perf_counter()

    def after_batch(self) -> None:
        if self.training:
            self.items += self.dl.current.step_info.planned

    def state_dict(self) -> dict[str, Any]:
        return {}  # a resumed run reports its own speed, so a checkpoint holds none of this

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass

    def after_train(self) -> None:
        self.seconds += time.perf_counter() - self.began


def finetune(options: Namespace) -> None:
    """Check the input in this process, so that errors come early, and then train on `--nprocs` processes."""
    world = find_rank_info().world
    if world > 1 and options.nprocs not in (None, world):
        raise InputError(f"--nprocs {options.nprocs} contradicts the launcher's {world} processes. Leave it out.")
    if options.folder is None:
        split = images.digits(options.seed, colour=options.arch is not None)
    else:
        split, options.arch = images.from_folder(options.folder, options.seed), options.arch or "resnet18"
    if options.arch is not None:
        models.resolve(options.arch)
    options.bs = options.bs or min(64, len(split.train))
    nprocs = options.nprocs or world
    min_bs = max(2, nprocs) if options.arch else nprocs  # BatchNorm cannot train on one item
    if not min_bs <= options.bs <= len(split.train):
        raise InputError(
            f"--bs {options.bs} does not suit {len(split.train)} training images on {nprocs} processes. "
            f"It must be at least {min_bs}, and at most the number of images."
        )
    if isinstance(options.presize, int) and 0 < options.presize < (size := options.size or 224):
        raise InputError(f"--presize {options.presize} would blur images that are then resized to {size}. Raise it.")
    options.out = _writable(options.out)
    say(f"{len(split.train)} training and {len(split.valid)} validation images in {len(split.classes)} classes")
    if world > 1:
        _train(options, split)
    else:
        launch(_train, options, split, nprocs=options.nprocs)


def _writable(out: Path) -> Path:
    """Return the file to export to, after checking that it can be written: now, and not after hours of training."""
    out = (out / "export.pkl" if out.is_dir() else out).absolute()
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out.parent).close()
    except OSError as error:
        raise InputError(f"Cannot write to {out.parent}: {error.strerror}. Choose another --out.") from None
    return out


def _loaders(options: Namespace, split: Split) -> Any:
    if options.folder is not None:
        tfms = {"item_tfms": RandomResizedCrop(options.size or 224, min_scale=0.6), "batch_tfms": Flip()}
    else:
        tfms = {"item_tfms": Resize(options.size or (32 if options.arch else 8))}
    items = split.train + split.valid
    block = DataBlock(
        (ImageBlock(PILImage if options.arch else PILImageBW), CategoryBlock(split.classes)),
        getters=[ItemGetter(0), ItemGetter(1)],
        splitter=IndexSplitter(range(len(split.train), len(items))),
        **tfms,
    )
    sizes = {"bs": options.bs, "val_bs": options.val_bs, "num_workers": options.workers}
    if options.folder is None:
        return dls_from_dblock(block, items, seed=abs(options.seed), **sizes)
    dls = dls_from_dblock(block, items, seed=abs(options.seed), fast_images=True, cache=options.cache, **sizes)
    if not (side := _presize(options, dls) if options.presize == "auto" else options.presize):
        return dls
    say(f"Shrinking the images to {side} pixels on their shorter side. --presize off keeps them whole.")
    return rebatch(dls, presize=side)


def _presize(options: Namespace, dls: Any) -> int | None:
    """Return the `presize` that suits the images, unless this run resumes one that has none."""
    side = suggested_presize(dls.train.dl_state.source)
    saved = FitFiles(_checkpoints(options), 0).read() if side and options.resume else None
    return side if saved is None or "Presize(" in " ".join(saved["settings"]["transforms"]) else None


def _checkpoints(options: Namespace) -> Path:
    return Path(options.out).with_suffix(".checkpoints")


def _train(options: Namespace, split: Split) -> None:
    ddp = DDPCallback(split_batches=True)  # first, so that this rank has its GPU before any tensor is made
    if ddp.active and default_device().type == "mps":
        say("Training on the CPU, since processes cannot share an Apple GPU. Use --nprocs 1 to train on the GPU.")
        default_device(False)
    set_seed(options.seed)
    dls = _loaders(options, split)
    learn = models.small_learner(dls) if options.arch is None else models.pretrained_learner(dls, options.arch)
    learn.add_cbs([ddp, FastStepCallback()])
    if options.diagnose:
        say(str(learn.diagnose()))
        return
    speed = _Speed()
    cbs = [ShapeLogCallback(), speed]
    if options.resume:
        cbs.append(ResumeCallback(_checkpoints(options), CHECKPOINT_EVERY))
    if options.arch is None:
        learn.fit_one_cycle(options.epochs or 6, 5e-3, cbs=cbs)
    else:
        learn.fine_tune(options.epochs or 3, cbs=cbs)
    if speed.items:
        say(f"Trained on {speed.items / speed.seconds:,.0f} items a second.")
    if find_rank_info().rank == 0:
        temporary = options.out.with_name(options.out.name + ".tmp")  # an earlier model stays until this one is whole
        learn.dls = rebatch(dls, presize=False)  # its code would tie the export to this version of Python
        learn.export(temporary)
        os.replace(temporary, options.out)
    say(f"Validation accuracy {learn.final_record[-1]:.2%}. Exported to {options.out}")
