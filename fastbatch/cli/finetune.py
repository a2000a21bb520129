"""`fastbatch finetune`: from a folder of images to an exported model."""

import pickle
import time
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

import fastai.callback.schedule  # noqa: F401  (adds `fit_one_cycle` and `lr_find`)
from fastai.callback.core import Callback

from fastbatch.callback.fast_step import FastStepCallback
from fastbatch.callback.resume import ResumeCallback
from fastbatch.callback.shapes import ShapeLogCallback
from fastbatch.checkpoint.files import FitFiles
from fastbatch.cli import images, learners, outputs, processes, report
from fastbatch.cli.images import Split
from fastbatch.cli.messages import InputError, counted
from fastbatch.cli.report import Epoch
from fastbatch.cli.viewing import AsViewed
from fastbatch.data.images.suggestion import presize_for
from fastbatch.environment import find_rank_info
from fastbatch.output import say

CHECKPOINT_EVERY = 100
_FEW_STEPS = 30  # in a whole run
#: A run that the first release began goes on with the files that it knew, opened by fastai alone, in fp32.
_FIRST_EXTENSIONS = frozenset(
    {".bmp", ".gif", ".jfif", ".jpe", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)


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
    nprocs = processes.count(options)
    _complete(options)
    if options.arch is not None:
        learners.resolve(options.arch)
    options.out = outputs.writable(options.out, "export.pkl", [options.labels])
    saved = _saved_arguments(options)
    if from_first_release := saved is not None and not any(AsViewed.__name__ in path for path in saved):
        say("The checkpoints are from a release that ignored orientation and bit depth, so this run does too.")
        options.precision = "fp32" if options.precision == "auto" else options.precision
    if options.folder is None:
        split = images.digits(options)
    else:
        split = images.from_folder(options, _FIRST_EXTENSIONS if from_first_release else None, saved is not None)
    options.bs = options.bs or min(64, len(split.train))
    min_bs = max(2, nprocs) if options.arch else nprocs  # BatchNorm cannot train on one item
    if not min_bs <= options.bs <= len(split.train):
        raise InputError(
            f"--bs {options.bs} does not suit {len(split.train)} training images on {nprocs} processes. "
            f"It must be at least {min_bs}, and at most the number of images."
        )
    say(split.summary())
    processes.run(options, _train, split, None if from_first_release else _opener(options, split))


def _complete(options: Namespace) -> None:
    """Fill in the defaults that depend on other options, and refuse those that contradict each other."""
    if options.labels is None and (options.file_col or options.label_col):
        raise InputError("--file-col and --label-col name columns of a table. Give the table with --labels FILE.")
    if options.folder is None and options.labels is not None:
        raise InputError(f"Give the folder of the images too: fastbatch finetune FOLDER --labels {options.labels}")
    if options.folder is None:
        options.size, options.augment = options.size or (32 if options.arch else 8), options.augment or "none"
    else:
        options.arch, options.size = options.arch or "resnet18", options.size or 224
        options.augment = options.augment or "full"
    options.epochs = options.epochs or (3 if options.arch else 6)
    options.lr = options.lr or (2e-3 if options.arch else 5e-3)
    if isinstance(options.presize, int) and 0 < options.presize < options.size:
        raise InputError(f"--presize {options.presize} would blur images that are resized to {options.size}. Raise it.")


def _checkpoints(options: Namespace) -> Path | None:
    if not options.resume:
        return None
    folder, first_release = outputs.beside(options.out, ".checkpoints"), Path(options.out).with_suffix(".checkpoints")
    return first_release if first_release.is_dir() and not folder.exists() else folder


def _saved_arguments(options: Namespace) -> Any:
    """Return the arguments that a checkpoint of this run on a folder records, or None if there is none."""
    folder = None if options.folder is None else _checkpoints(options)
    saved = None if folder is None else FitFiles(folder, 0).read()
    return None if saved is None else saved["settings"]["arguments"]


def _opener(options: Namespace, split: Split) -> AsViewed | None:
    if options.folder is None:
        return None
    presize = presize_for(options.size, split.shorter_side) if options.presize == "auto" else options.presize or None
    if presize:
        say(f"Shrinking the images to {presize} pixels on their shorter side. --presize off keeps them whole.")
    return AsViewed(split.levels, presize)


def _train(options: Namespace, split: Split, viewed: AsViewed | None) -> None:
    ddp = processes.join_ranks("Training")
    new_learner = partial(learners.new_learner, options, split, viewed)
    precision = learners.precision(options.precision)
    if options.lr == "find" and not options.diagnose:
        options.lr = learners.find_lr(lambda: new_learner().add_cbs(precision()), _checkpoints(options))
    learn = new_learner().add_cbs([ddp, FastStepCallback()])
    with learn.added_cbs(precision()):  # the export predicts in fp32
        if options.diagnose:
            learn.diagnose()
            return
        history = _fit(learn, options)
    if find_rank_info().rank == 0:
        with outputs.replacing(options.out) as temporary:
            learn.export(temporary, pickle_module=pickle)  # cloudpickle would copy compiled code of fastai's
    report.report(learn, options.out, split, history)


def _fit(learn: Any, options: Namespace) -> list[Epoch]:
    speed, history = _Speed(), list[Epoch]()
    cbs = [ShapeLogCallback(), speed]
    if (checkpoints := _checkpoints(options)) is not None:
        cbs.append(ResumeCallback(checkpoints, CHECKPOINT_EVERY))

    def fit_one_cycle(epochs: int, lr: Any, frozen: bool = False, **schedule: float) -> None:
        learn.fit_one_cycle(epochs, lr, cbs=cbs, **schedule)
        history.extend(Epoch(frozen, *values) for values in learn.recorder.values)

    pretrained = options.arch is not None and options.pretrained
    if (steps := len(learn.dls.train) * (options.epochs + pretrained)) < _FEW_STEPS:
        say(f"This run has only {counted(steps, 'step')}, which may be too few to learn. Raise --epochs or lower --bs.")
    if pretrained:  # `fine_tune`, which would keep only its second history
        learn.freeze()
        fit_one_cycle(1, slice(options.lr), frozen=True, pct_start=0.99)
        learn.unfreeze()
        fit_one_cycle(options.epochs, slice(options.lr / 2 / 100, options.lr / 2), pct_start=0.3, div=5.0)
    else:
        fit_one_cycle(options.epochs, options.lr)
    if speed.items:
        say(f"Trained on {speed.items / speed.seconds:,.0f} items a second.")
    return history
