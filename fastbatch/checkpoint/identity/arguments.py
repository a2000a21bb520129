"""Comparing the arguments that transforms, layers, losses, metrics, optimizers and callbacks were built with."""

import os
from argparse import Namespace
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from enum import Enum
from functools import partial
from numbers import Real
from types import FunctionType, SimpleNamespace
from typing import Any

from fastai.callback.mixup import MixHandler
from fastai.callback.rnn import RNNRegularizer
from fastai.callback.tracker import EarlyStoppingCallback, ReduceLROnPlateau, SaveModelCallback
from fastai.callback.training import BnFreeze, GradientClip, ShortEpochCallback
from fastai.learner import Learner
from fastcore.foundation import L
from fasttransform import Transform
from torch import nn

from fastbatch.checkpoint import inspection
from fastbatch.data.sources.stock import transforms
from fastbatch.utils.introspection import closure_values
from fastbatch.utils.packages import is_user_package, package_of

#: The callbacks of fastai that change what is learned. Any other callback may come and go between runs.
_COMPARED_CALLBACKS = (
    BnFreeze,
    EarlyStoppingCallback,
    GradientClip,
    ReduceLROnPlateau,
    RNNRegularizer,
    SaveModelCallback,
    ShortEpochCallback,
)
_DEPTH, _MAX_LENGTH, _MAX_ENTRIES = 6, 32, 256
_NOT_RECORDED = "a whole number"  # what version 2 has for such an argument of a callback


def read(learn: Any) -> dict[str, str]:
    """Return each argument as text, by its path."""
    found = {"wd_bn_bias": str(learn.wd_bn_bias), "train_bn": str(learn.train_bn)}
    for role, dl in zip(("training", "validation"), learn.dls.loaders, strict=False):
        found.update(_walk(f"{role} transforms", inspection.transforms_of(dl), _DEPTH))
        dataset = getattr(dl, "dataset", None)
        for name, tfm in _dataset_transforms(dataset):
            found.update(_walk(f"{role} {name}", tfm, _DEPTH))
        for i, column in enumerate(getattr(dataset, "__dict__", {}).get("tls", ())):
            found.update(_walk(f"{role} block {i}", transforms(getattr(column, "tfms", None)), _DEPTH))
    for name, module in learn.model.named_modules():
        found.update(_arguments(f"model.{name}".rstrip("."), module, 0))
    for path, loss in inspection.losses(learn).items():
        found.update(_walk(path, loss, 2))
        for name, module in loss.named_modules() if isinstance(loss, nn.Module) else ():
            found.update(_arguments(f"{path}.{name}".rstrip("."), module, 0))
        if type(loss) is FunctionType and is_user_package(package_of(loss)):  # as `make_loss(eps)` returns
            numbers = zip(loss.__code__.co_freevars, closure_values(loss), strict=False)
            found.update({f"{path}.{name}": str(x) for name, x in numbers if inspection.is_number(x)})
    for i, metric in enumerate(learn.metrics):
        found.update(_arguments(f"metrics[{i}]", metric, 1))
    compared = sorted((cb for cb in learn.cbs if isinstance(cb, _COMPARED_CALLBACKS)), key=name_of)
    found.update(_walk("callbacks", compared, 2))
    for cb in learn.cbs:
        if isinstance(cb, MixHandler) and "distrib" in vars(cb):  # which is all that it keeps of `alpha`
            found.update(_walk(f"{name_of(cb)}.alpha", float(getattr(cb.distrib, "concentration0", 0)), 0))
    for name, cb in inspection.step_callbacks(learn).items():
        found.update(_arguments(name, cb, 0))
    for i, opt in enumerate(inspection.optimizers(learn)):
        found.update({(path := "optimizer" + ".opt" * i): type(opt).__name__, **dict(_arguments(path, opt, 2))})
    return found


def attributes(learn: Any) -> dict[str, str]:
    """Return all plain attributes of the user's own layers, loss, optimizer and step callbacks, as text by path.

    Those may keep an argument under any name. An object with a `state_dict` may have others that start afresh.
    """
    holders = {f"model.{name}".rstrip("."): module for name, module in learn.model.named_modules()}
    holders |= {**inspection.losses(learn), **inspection.step_callbacks(learn), "optimizer": learn.opt}
    found: dict[str, str] = {}
    for path, holder in holders.items():
        if is_user_package(package_of(type(holder))) and not inspection.has_state_dict(holder):
            left_out = {*inspection.IGNORED_ARGUMENTS, *inspection.constructor_arguments(holder), *vars(nn.Module())}
            for name, value in getattr(holder, "__dict__", {}).items():
                if name not in left_out:
                    found.update(_walk(f"{path}.{name}", value, 0))
    return found


def changed(saved: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """Return the paths that differ, deepest first. One that only one version of a library has does not count."""
    found = (path for path, old in saved.items() if old not in (now.get(path, old), _NOT_RECORDED))
    return sorted(found, key=len, reverse=True)


def name_of(f: Any) -> str:
    """Return the name of a function or a transform, or else that of an object's class."""
    f = f.func if isinstance(f, partial) else f
    return str(f.name if type(f) is Transform else getattr(f, "__name__", type(f).__name__))


def _dataset_transforms(dataset: Any, path: str = "dataset") -> Iterator[tuple[str, Any]]:
    """Yield the transforms that a dataset holds as torchvision's do, also inside a `Subset`."""
    for name, value in getattr(dataset, "__dict__", {}).items():
        if name == "dataset":
            yield from _dataset_transforms(value, f"{path}.dataset")
        elif inspection.is_transform_name(name):
            yield f"{path}.{name}", value


def _text(x: Any) -> str | None:
    """Return `x` as text. None for a file name or a long key, which may differ in a rerun or be a secret."""
    if isinstance(x, Enum):
        return x.name
    if x is None or isinstance(x, bool):
        return str(x)
    if isinstance(x, Real):
        return f"{float(x):.6g}"
    if isinstance(x, str):
        return None if "/" in x or os.sep in x or len(x) > _MAX_LENGTH else x
    if isinstance(x, list | tuple | L):
        return f"[{', '.join(_text(part) or '?' for part in x)}]" if len(x) <= _MAX_LENGTH else None
    return name_of(x) if callable(x) and not isinstance(x, Learner) else None


def _walk(path: str, x: Any, depth: int) -> Iterator[tuple[str, str]]:
    """Yield `x` as text, and then its members or arguments down to `depth`."""
    if (text := _text(x)) is None:
        yield from _entries(path, x)
        return
    yield path, text
    if not depth:
        return
    if isinstance(x, list | tuple | L | nn.Sequential):
        for i, part in enumerate(x):
            if callable(part):
                yield from _walk(f"{path}[{i}:{name_of(part)}]", part, depth - 1)
    else:
        yield from _arguments(path, x, depth - 1)


def _entries(path: str, x: Any) -> Iterator[tuple[str, str]]:
    """Yield the plain entries of `x`, if it is a configuration: a small dict, a dataclass or a namespace."""
    has_fields = type(x) in (Namespace, SimpleNamespace) or (is_dataclass(x) and is_user_package(package_of(type(x))))
    held = getattr(x, "__dict__", None) if has_fields else x
    for name, value in held.items() if isinstance(held, dict) and len(held) <= _MAX_ENTRIES else ():
        if isinstance(name, str) and name not in inspection.IGNORED_ARGUMENTS and (text := _text(value)) is not None:
            yield f"{path}.{name}", text


def _arguments(path: str, x: Any, depth: int) -> Iterator[tuple[str, str]]:
    for name, value in (x.keywords if isinstance(x, partial) else inspection.constructor_arguments(x)).items():
        yield from _walk(f"{path}.{name}", value, depth)
