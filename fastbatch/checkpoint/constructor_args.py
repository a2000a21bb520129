"""The arguments that transforms, layers, losses, metrics and callbacks were built with, however deep they lie."""

import os
from collections.abc import Iterator, Mapping
from enum import Enum
from functools import partial
from numbers import Integral, Real
from typing import Any

from fastai.callback.mixup import MixHandler
from fastai.callback.rnn import RNNRegularizer
from fastai.callback.tracker import EarlyStoppingCallback, ReduceLROnPlateau, SaveModelCallback
from fastai.callback.training import BnFreeze, GradientClip, ShortEpochCallback
from fastai.learner import Learner
from fastcore.foundation import L
from fasttransform import Transform
from torch import nn

from fastbatch.checkpoint import mutable_attrs, owners
from fastbatch.data.sources.stock import transforms

#: Those that change what is learned. Any other callback may come and go between runs.
_DECISIVE = (
    BnFreeze,
    EarlyStoppingCallback,
    GradientClip,
    ReduceLROnPlateau,
    RNNRegularizer,
    SaveModelCallback,
    ShortEpochCallback,
)
_INSIDE_A_STEP = (
    "before_batch",
    "after_pred",
    "after_loss",
    "before_backward",
    "after_backward",
    "before_step",
    "after_step",
)
_DEPTH, _LONGEST = 6, 32
_TIMESTAMPS = 1.5e9, 1e10  # what `time.time()` may give, as for a deadline


def read(learn: Any) -> dict[str, str]:
    """Each argument as text, by where it is."""
    found = {"wd_bn_bias": str(learn.wd_bn_bias), "train_bn": str(learn.train_bn)}
    for role, dl in zip(("training", "validation"), learn.dls.loaders, strict=False):
        found.update(_walk(f"{role} transforms", mutable_attrs.transforms_of(dl), _DEPTH))
        dataset = getattr(dl, "dataset", None)
        for name, tfm in _dataset_transforms(dataset):
            found.update(_walk(f"{role} {name}", tfm, _DEPTH))
        for i, column in enumerate(getattr(dataset, "__dict__", {}).get("tls", ())):
            found.update(_walk(f"{role} block {i}", transforms(getattr(column, "tfms", None)), _DEPTH))
    for name, module in learn.model.named_modules():
        found.update(_arguments(f"model.{name}".rstrip("."), module, 0))
    for place, loss in mutable_attrs.losses(learn):
        found.update(_walk(place, loss, 2))
    for i, metric in enumerate(learn.metrics):
        found.update(_arguments(f"metrics[{i}]", metric, 1))
    decisive = sorted((cb for cb in learn.cbs if isinstance(cb, _DECISIVE)), key=name_of)
    found.update(_walk("callbacks", decisive, 2))
    for cb in learn.cbs:
        if isinstance(cb, MixHandler) and "distrib" in vars(cb):  # which is all that it keeps of `alpha`
            found.update(_walk(f"{name_of(cb)}.alpha", float(getattr(cb.distrib, "concentration0", 0)), 0))
    for name, cb in owners.named_callbacks(learn).items():
        if owners.is_users_callback(cb) and any(owners.has_event(cb, event) for event in _INSIDE_A_STEP):
            # Whole numbers are often counts, or how often to report. A rate or a weight decides what is learned.
            for key, value in mutable_attrs.constructor_arguments(cb).items():
                if isinstance(value, Real) and not _TIMESTAMPS[0] < float(value) < _TIMESTAMPS[1]:
                    found[f"{name}.{key}"] = "a whole number" if isinstance(value, Integral) else f"{value:.6g}"
    return found


def changed(saved: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """The places that differ, the deepest first. An argument that only one version of a library has does not count."""
    return sorted((place for place in saved if now.get(place, saved[place]) != saved[place]), key=len, reverse=True)


def name_of(f: Any) -> str:
    """Of a function or an object."""
    f = f.func if isinstance(f, partial) else f
    return str(f.name if type(f) is Transform else getattr(f, "__name__", type(f).__name__))


def _dataset_transforms(dataset: Any, place: str = "dataset") -> Iterator[tuple[str, Any]]:
    """As torchvision's datasets hold them, also inside a `Subset`."""
    for name, value in getattr(dataset, "__dict__", {}).items():
        if name == "dataset":
            yield from _dataset_transforms(value, f"{place}.dataset")
        elif "transform" in name or name.startswith("aug"):
            yield f"{place}.{name}", value


def _text(x: Any) -> str | None:
    """None for what may differ between runs that are the same, or not belong in a checkpoint: a path, a long key."""
    if isinstance(x, Enum):
        return x.name
    if x is None or isinstance(x, bool):
        return str(x)
    if isinstance(x, Real):
        return f"{float(x):.6g}"
    if isinstance(x, str):
        return None if "/" in x or os.sep in x or len(x) > _LONGEST else x
    if isinstance(x, list | tuple | L):
        return f"[{', '.join(_text(part) or '?' for part in x)}]" if len(x) <= _LONGEST else None
    return name_of(x) if callable(x) and not isinstance(x, Learner) else None


def _walk(place: str, x: Any, depth: int) -> Iterator[tuple[str, str]]:
    if (text := _text(x)) is None:
        return
    yield place, text
    if not depth:
        return
    if isinstance(x, list | tuple | L | nn.Sequential):
        for i, part in enumerate(x):
            if callable(part):
                yield from _walk(f"{place}[{i}:{name_of(part)}]", part, depth - 1)
    else:
        yield from _arguments(place, x, depth - 1)


def _arguments(place: str, x: Any, depth: int) -> Iterator[tuple[str, str]]:
    for name, value in (x.keywords if isinstance(x, partial) else mutable_attrs.constructor_arguments(x)).items():
        yield from _walk(f"{place}.{name}", value, depth)
