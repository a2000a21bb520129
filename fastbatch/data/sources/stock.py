"""Inspecting, copying and making stock fastai loaders."""

from copy import copy
from functools import partial
from types import MethodType
from typing import Any

from fastai.data.core import TfmdDL
from fastai.data.transforms import ToTensor
from fastai.vision.augment import RandomResizedCrop, Resize
from fastcore.foundation import L
from fastcore.imports import noop
from fasttransform import Pipeline, Transform
from torch.utils.data import BatchSampler
from torch.utils.data import DataLoader as TorchLoader

from fastbatch import compat
from fastbatch.utils import rng

PIPELINES = ("after_item", "before_batch", "after_batch")


def inherits(obj: Any, owner: type, *methods: str) -> bool:
    """Whether `obj` has each of `methods` from `owner`, replaced neither by a subclass nor on the instance."""
    return all(getattr(getattr(obj, name), "__func__", None) is getattr(owner, name) for name in methods)


def transforms(stage: Any) -> list[Any]:
    """What a stage of a loader, such as `after_item`, applies. Placeholders that do nothing are left out."""
    if isinstance(stage, Pipeline):
        return [tfm for tfm in stage.fs.items if getattr(tfm, "name", None) != noop.__name__]
    return [] if getattr(stage, "__module__", None) == "fastai.data.load" else [stage]


def wrapped_function(tfm: Any) -> Any:
    """The function that a pipeline has made `tfm` of, or None."""
    methods = tfm.encodes.methods if type(tfm) is Transform and "encodes" in vars(tfm) else []
    return methods[0].implementation if len(methods) == 1 else None


def encoders(tfm: Any, value: Any) -> list[Any]:
    """The `encodes` of a transform's class that accept `value`."""
    return [method.implementation for method in type(tfm).encodes.methods if method.signature.match((tfm, value))]


def leave_alone(tfms: list[Any], *values: Any) -> bool:
    """Whether `tfms` are known to pass `values` on as they are, as those for images do with a label."""
    known = all(type(tfm) in (ToTensor, Resize, RandomResizedCrop) for tfm in tfms)
    return known and not any(isinstance(v, tuple) or encoders(tfm, v) for tfm in tfms for v in values)


def clone(dl: Any) -> Any:
    """A copy of a fastai loader that shares its dataset and transforms, but not its settings or lists of transforms."""
    twin = copy(dl)
    for name, value in vars(dl).items():
        if isinstance(value, MethodType) and value.__self__ is dl:
            setattr(twin, name, MethodType(value.__func__, twin))
        elif name in PIPELINES and isinstance(value, Pipeline):
            setattr(twin, name, copy(value))
            getattr(twin, name).fs = L(list(value.fs))
    twin.rng = copy(dl.rng)
    compat.detach_engine(twin)
    return twin


def as_hook(f: Any) -> Any:
    """`f` in a form that a fastai loader calls as it is. A bound method would be bound to the loader instead."""
    return partial(f) if isinstance(f, MethodType) else f


def torch_settings(dl: TorchLoader[Any]) -> list[Any]:
    """What a script can still change in a torch loader that has been built."""
    batches = dl.batch_sampler
    batching = vars(batches).values() if type(batches) is BatchSampler else [batches]
    return [dl.collate_fn, dl.num_workers, dl.worker_init_fn, *batching]


def from_torch(dl: TorchLoader[Any]) -> Any:
    """A fastai loader with the dataset and collation of a torch loader, to give it `show_batch`, `new` and the rest."""
    sampler = dl.batch_sampler
    with rng.fork_rng():
        return TfmdDL(
            dl.dataset,
            bs=getattr(sampler, "batch_size", dl.batch_size or 1),
            drop_last=getattr(sampler, "drop_last", False),
            num_workers=dl.num_workers,
            pin_memory=dl.pin_memory,
            timeout=dl.timeout,
            create_batch=as_hook(dl.collate_fn),
        )
