"""Functions that inspect, copy and call stock loaders, for all adapters."""

import random
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from copy import copy
from functools import partial
from types import MethodType
from typing import Any, NoReturn

from fastai.data.core import TfmdDL
from fastai.data.load import DataLoader
from fastai.data.transforms import ToTensor
from fastai.vision.augment import RandomResizedCrop, Resize
from fastcore.foundation import L
from fastcore.imports import noop
from fasttransform import Pipeline, Transform, compose_tfms
from torch.utils.data import BatchSampler, IterableDataset, Subset, default_collate
from torch.utils.data import DataLoader as TorchLoader

from fastbatch import compat
from fastbatch.data import memory_reuse
from fastbatch.data.row_wise import is_row_wise
from fastbatch.data.steps import BatchRequest
from fastbatch.utils import rng
from fastbatch.utils.patches import patched

PIPELINES = ("after_item", "before_batch", "after_batch")


def inherits(obj: Any, owner: type, *methods: str) -> bool:
    """Whether `obj` has each of `methods` from `owner`, replaced neither by a subclass nor on the instance."""
    return all(getattr(getattr(obj, name), "__func__", None) is getattr(owner, name) for name in methods)


def iterates_as_usual(dl: Any) -> bool:
    """Whether a fastai or torch loader makes its batches as its base class does, so that we can do that for it."""
    # Our workers read a stream only if it is sharded, so a worker hook would not reach another.
    if isinstance(dl, DataLoader):
        needs_hook = not dl.indexed and transforms(dl.wif) and compat.stock_workers(dl)
    else:
        needs_hook = isinstance(dl.dataset, IterableDataset) and dl.worker_init_fn and dl.num_workers
    return batches_as_usual(dl) and not needs_hook


def batches_as_usual(dl: Any) -> bool:
    """Whether a fastai or torch loader leaves it to its base class to cut the items into batches."""
    if isinstance(dl, DataLoader):
        usual = dl.bs is not None and inherits(dl, DataLoader, "__iter__", "create_batches", "sample", "chunkify")
        own_length = inherits(dl, DataLoader, "get_idxs") and _has_own_length(dl, DataLoader)
        return usual and not own_length
    usual = dl.batch_sampler is not None and inherits(dl, TorchLoader, "__iter__")
    return usual and not _has_own_length(dl, TorchLoader)


def _has_own_length(dl: Any, base: Any) -> bool:
    """Whether a subclass sets the steps of an epoch to something other than its data gives."""
    if inherits(dl, base, "__len__"):
        return False
    try:
        return bool(len(dl) != base.__len__(dl))
    except TypeError:  # the data has no length
        return True


def gives_dataset_items(dl: Any) -> bool:
    """Whether the items of a fastai loader, before their transforms, are the entries of its dataset."""
    return bool(dl.indexed) and inherits(dl, DataLoader, "do_item", "create_item")


def without_subsets(dataset: Any, keys: Sequence[Any] = ()) -> tuple[Any, Sequence[Any]]:
    """Return the dataset inside any of torch's `Subset`s, and the indices that `keys` have there."""
    while type(dataset) is Subset:
        dataset, keys = dataset.dataset, [dataset.indices[key] for key in keys]
    return dataset, keys


def fetcher(dl: Any) -> Callable[[list[Any]], Any] | None:
    """Return the dataset's `__getitems__`, if a fastai loader may use it to get a list of items at once."""
    # A subclass that overrides only `__getitem__` would be bypassed by its parent's `__getitems__`.
    classes = type(without_subsets(dl.dataset)[0]).__mro__
    nearest: Any = next((vars(c) for c in classes if vars(c).keys() & {"__getitem__", "__getitems__"}), {})
    usable = callable(nearest.get("__getitems__")) and hasattr(dl.dataset, "__len__") and gives_dataset_items(dl)
    return dl.dataset.__getitems__ if usable else None


def collates_by_default(dl: Any) -> bool:
    """Whether a fastai loader has no collate function but torch's or fastai's own."""
    return dl.create_batch is default_collate or inherits(dl, DataLoader, "create_batch")


def only_stacks(dl: Any) -> bool:
    """Whether a fastai loader collates tuples of tensors by stacking them, and does nothing else."""
    return (
        collates_by_default(dl) and inherits(dl, DataLoader, "do_batch", "retain") and not transforms(dl.before_batch)
    )


def builds_rows_alike(dl: Any, may_pad: bool) -> bool:
    """Whether all of a fastai loader's code that sees a whole batch is known to treat each row by itself."""
    steps = (dl.do_batch, dl.create_batch, *transforms(dl.before_batch), *transforms(dl.after_batch))
    return all(is_row_wise(wrapped_function(step) or step, may_pad) for step in steps)


def item_state(dl: Any) -> Any:
    """Return the class of a fastai loader, and those of its attributes that building a batch may depend on."""
    settings = {"bs", "shuffle", "drop_last", "rng", "fake_l", "get_idxs", "after_batch", "it"}
    unwatched = settings | compat.LOADER_NOTES
    return type(dl), {name: value for name, value in vars(dl).items() if name not in unwatched}


def call_pass_hooks(dl: Any, seed: int) -> None:
    """Call a fastai loader's own hooks for a new pass, seeded so that they draw the same numbers on all ranks."""
    with patched(dl, rng=random.Random(seed)), rng.fork_rng(seed):
        if not inherits(dl, DataLoader, "randomize"):
            dl.randomize()
        dl.before_iter()


def sized_for(dl: Any, request: BatchRequest) -> AbstractContextManager[None]:
    """Return a context in which a loader that reads its own `bs` or `shuffle`, as tsai's does, sees those of `request`.

    A loader that draws from its `rng` then draws from the global generator, which is seeded for each item.
    """
    bs = max(len(request.keys), request.bs) if request.whole else len(request.keys)
    return patched(dl, bs=bs, shuffle=request.shuffle, rng=random if type(dl.rng) is random.Random else dl.rng)


def apply_batch_transforms(dl: Any, batch: Any, done: int = 0) -> Any:
    """Apply a fastai loader's `after_batch`, of which the first `done` transforms have been applied already."""
    if type(dl.after_batch) is not Pipeline:
        return dl.after_batch(batch)
    tfms = dl.after_batch.fs.items[done:]
    if tfms and not done and (floats := memory_reuse.int_to_float(batch, tfms[0])) is not None:
        batch, tfms = floats, tfms[1:]
    if tfms:
        batch = compose_tfms(batch, tfms, split_idx=dl.after_batch.split_idx)
        memory_reuse.collect_garbage(batch)
    return batch


def no_batch_transforms(batch: Any) -> NoReturn:
    """Stand in for `after_batch` in a spawned worker."""
    raise RuntimeError("Batch transforms run in the main process, and spawned workers have none. Use num_workers=0.")


def transforms(stage: Any) -> list[Any]:
    """Return the transforms in a stage such as `after_item`, without fastai's placeholders that do nothing."""
    if isinstance(stage, Pipeline):
        return [tfm for tfm in stage.fs.items if getattr(tfm, "name", None) != noop.__name__]
    return [] if getattr(stage, "__module__", None) == "fastai.data.load" else [stage]


def wrapped_function(tfm: Any) -> Any:
    """Return the plain function that a `Pipeline` has wrapped as `tfm`, or None if it is no such wrapper."""
    methods = tfm.encodes.methods if type(tfm) is Transform and "encodes" in vars(tfm) else []
    return methods[0].implementation if len(methods) == 1 else None


def encoders(tfm: Any, value: Any) -> list[Any]:
    """Return the `encodes` methods of a transform's class that accept `value`."""
    return [method.implementation for method in type(tfm).encodes.methods if method.signature.match((tfm, value))]


def pass_unchanged(tfms: list[Any], *values: Any) -> bool:
    """Whether `tfms` are known to pass `values` on unchanged, as image transforms do with a label."""
    known = all(type(tfm) in (ToTensor, Resize, RandomResizedCrop) for tfm in tfms)
    return known and not any(isinstance(v, tuple) or encoders(tfm, v) for tfm in tfms for v in values)


def clone(dl: Any) -> Any:
    """Copy a fastai loader. The copy shares the dataset and transforms, but has its own settings and pipelines."""
    cloned = copy(dl)
    for name, value in vars(dl).items():
        if isinstance(value, MethodType) and value.__self__ is dl:
            setattr(cloned, name, MethodType(value.__func__, cloned))
        elif name in PIPELINES and isinstance(value, Pipeline):
            setattr(cloned, name, copy(value))
            getattr(cloned, name).fs = L(list(value.fs))
    cloned.rng = copy(dl.rng)
    compat.detach_engine(cloned)
    return cloned


def as_hook(f: Any) -> Any:
    """Return `f` in a form that a fastai loader calls as it is. It would bind a bound method to itself instead."""
    return partial(f) if isinstance(f, MethodType) else f


def torch_settings(dl: TorchLoader[Any]) -> list[Any]:
    """Return the settings that a script can still change in a torch loader after building it."""
    batches = dl.batch_sampler
    batching = vars(batches).values() if type(batches) is BatchSampler else [batches]
    return [dl.collate_fn, dl.num_workers, dl.worker_init_fn, *batching]


def from_torch(dl: TorchLoader[Any]) -> Any:
    """Return a fastai loader with the dataset and collation of a torch loader, to give it `show_batch` and `new`."""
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
