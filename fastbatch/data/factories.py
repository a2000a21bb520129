"""The three ways to get `DataLoaders` whose loaders follow a plan."""

# %% ../../nbs/loaders.ipynb #api
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fastai.data.block import DataBlock
from fastai.data.core import DataLoaders, TfmdDL
from fastai.torch_core import default_device
from fastcore.basics import defaults
from fastcore.foundation import L
from torch.utils.data import IterableDataset

from fastbatch import compat, resources
from fastbatch.data.bad_items import BadItem, BadItemLog
from fastbatch.data.epoch_seed import EpochSeed, TorchGenerator, loader_seed
from fastbatch.data.images.presize import prepare_export, presize_of
from fastbatch.data.loader import PlannedLoader
from fastbatch.data.loader_state import LoaderState
from fastbatch.data.options import FACTORY_OPTIONS, checked, doubled_by_default, for_training, for_validation
from fastbatch.data.sources import Source, stock
from fastbatch.data.streams.choosing import sources_for
from fastbatch.utils import checks, rng


def rebatch(
    dls: DataLoaders,  # Vision, text, tabular, collab, weighted or plain torch loaders
    *,
    bs: int | None = None,  # Training batch size per process
    val_bs: int | None = None,  # Size per process of every later loader, and of `test_dl`
    val_mult: float | None = None,  # That size as a multiple of `bs`; 2 unless you had set one apart from `bs`
    num_workers: checks.Workers | None = None,  # Per process; the loader's own, with fastai's default as "auto"
    val_num_workers: checks.Workers | None = None,  # As `num_workers` unless given
    persistent_workers: bool | None = None,  # Workers keep their copy of the dataset from pass to pass, as in torch
    prefetch_factor: int | None = None,  # Batches that each worker builds ahead; 2 unless given
    pin_memory: bool | None = None,  # On with CUDA unless given
    device: Any = None,  # Where batches go
    shuffle: bool | None = None,  # Of the training loader
    drop_last: bool | None = None,  # Of the training loader
    seed: int | None = None,  # Of the order and the item augmentations; drawn from torch's generator unless given
    cache: bool | float | str | None = None,  # Keep items in memory: True, or a budget such as 4e9 (bytes) or "4GB"
    fast_images: bool | None = None,  # Run the standard image pipeline on uint8 tensors
    presize: int | None = None,  # Shrink images to this shorter side while decoding them; False turns it off
    max_bad_items: int | None = None,  # Skip up to this many distinct items that fail to load
    n: int | None = None,  # Items in an epoch of a training stream, on all ranks together
    val_n: int | None = None,  # Likewise for a validation stream
    sharded: bool | None = None,  # Each rank's streams are already its own share, and are read in workers
    **unknown: Any,
) -> DataLoaders:
    """Return a copy of `dls` with other batch sizes and workers. Options that are not given keep their value."""
    arguments = locals()
    checks.known_options("rebatch", unknown, FACTORY_OPTIONS)
    given = checked({name: arguments[name] for name in FACTORY_OPTIONS})
    if not isinstance(dls, DataLoaders) or not dls.loaders:
        raise TypeError(
            f"rebatch takes a DataLoaders with at least one loader, not {type(dls).__name__}. Wrap loaders as "
            "DataLoaders(train, valid), or use dls_from_dsets for datasets."
        )
    resources.select_gpu()
    dl_states = list(map(_own_state, dls.loaders, sources_for(dls.loaders, given)))
    old_bs = dl_states[0].options.bs
    bad_items: dict[str, BadItem] = {}
    if seed is None and not isinstance(dls.loaders[0], PlannedLoader):
        given["seed"] = rng.draw_seed()
    train_options = for_training(dl_states[0].options, given)
    loaders = []
    for i, (dl, dl_state) in enumerate(zip(dls.loaders, dl_states, strict=True)):
        keeps_size = isinstance(dl, PlannedLoader) or not dl_state.source.in_workers  # or it makes its own batches
        options = dl_state.options if keeps_size else doubled_by_default(dl_state.options, old_bs)
        if not keeps_size and dl_state.source.dl.n == 0 and old_bs and options.bs == 2 * old_bs:
            options = doubled_by_default(options, options.bs)  # an export holds the size that we had doubled
        if "seed" in given:
            dl_state.epoch_seed = EpochSeed(loader_seed(given["seed"], i))
        dl_state.shared = dl_states[0].shared
        dl_state.bad_item_log = BadItemLog(("training", "validation")[i] if i < 2 else f"loader {i}", bad_items)
        loaders.append(PlannedLoader(dl_state, dl))
        loaders[-1].configure(for_validation(options, given, train_options.bs) if i else train_options)
    loaders[0].followers = loaders[1:]
    dl_states[0].generator = TorchGenerator.of(loaders[0].foreign_loader, dl_states[0].epoch_seed.seed)
    return _repack(dls, loaders, device)


def _own_state(dl: Any, source: Source) -> LoaderState:
    """Return a new state around the `source` of `dl`, which may be a stock loader or one of ours."""
    if isinstance(dl, PlannedLoader):
        return LoaderState(source, dl.dl_state.options, copy(dl.dl_state.epoch_seed))
    options = replace(source.options(), presize=presize_of(source.dl))  # an export keeps it
    if isinstance(dl, TfmdDL) and options.num_workers == min(16, defaults.cpus):  # which is fastai's default
        options = replace(options, num_workers="auto")
    return LoaderState(source, options, EpochSeed(0))


def _repack(dls: DataLoaders, loaders: list[PlannedLoader], device: Any) -> DataLoaders:
    """Return a copy of `dls` that holds `loaders`, on `device`."""
    result = copy(dls)
    result.loaders = loaders
    if device is not None:
        for dl in loaders:
            if hasattr(dl.after_batch, "fs"):  # moving changes transforms in place, and the original shares them
                dl.after_batch.fs = L([copy(tfm) for tfm in dl.after_batch.fs])
    elif loaders[0].device is None:
        device = default_device()
    result.to(loaders[0].device if device is None else device)
    _make_exportable(result)
    return result


def take_loaders(dls: DataLoaders, other: DataLoaders) -> None:
    """Give `dls` the loaders and the device of `other`, which `rebatch` has made of it."""
    vars(dls).update(vars(other))
    _make_exportable(dls)


def _make_exportable(dls: DataLoaders) -> None:
    if not hasattr(dls.loaders[0].dataset, "new_empty"):
        dls.new_empty = partial(_without_items, dls)


# Pickled loaders refer to this function by name.
def _without_items(dls: DataLoaders) -> DataLoaders:
    """Return stock loaders with no items, for `export`. fastai's `new_empty` works only with its own datasets."""
    empty = copy(dls)
    del empty.new_empty
    empty.loaders = [stock.clone(dl.dl_state.source.dl if isinstance(dl, PlannedLoader) else dl) for dl in dls.loaders]
    for dl in empty.loaders:
        dl.dataset, dl.n, dl.indexed = [], 0, True
        compat.skip_type_probe(dl)
        prepare_export(dl)
    return empty


def dls_from_dsets(
    train: Any,  # A torch-style dataset: indexed, or iterable with a `__len__` or with `n`
    valid: Any = None,  # Likewise; without one, validation is empty
    *,
    bs: int = 64,  # Training batch size per process
    collate_fn: Callable[[list[Any]], Any] | None = None,  # Makes a batch from a list of items
    n_inp: int | None = None,  # How many parts of an item are inputs; all but the last unless given
    path: str | Path = ".",  # Where the learner saves and exports
    **options: Any,
) -> DataLoaders:
    """Make `DataLoaders` from torch-style datasets, with `rebatch`'s options. `shuffle` and `drop_last` start on."""
    checks.known_options("dls_from_dsets", options, FACTORY_OPTIONS | {"collate_fn", "n_inp", "path"})
    given = checked({"bs": bs, **options})
    datasets = (train, [] if valid is None else valid)
    for name, dataset in zip(("train", "valid"), datasets, strict=True):
        if hasattr(dataset, "dataset") and hasattr(dataset, "num_workers"):
            raise TypeError(f"`{name}` is a loader, not a dataset. Use rebatch(DataLoaders(train, valid)) for loaders.")
        if not hasattr(dataset, "__iter__") and not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
            raise TypeError(
                f"`{name}` must have `__getitem__` and `__len__`, or `__iter__`; got {type(dataset).__name__}."
            )
    resources.select_gpu()
    with rng.fork_rng():
        dls = DataLoaders(
            *(TfmdDL(d, bs=given["bs"], create_batch=stock.as_hook(collate_fn)) for d in datasets), path=path
        )
    if n_inp is not None:
        dls.n_inp = checks.whole_number("n_inp", n_inp)
    indexed = hasattr(train, "__getitem__") and not isinstance(train, IterableDataset)
    dls = rebatch(dls, **{"shuffle": indexed, "drop_last": True, "num_workers": "auto", **given})
    for dl in dls.loaders:  # the stock loaders were only made to describe the datasets
        dl.dl_state.options = replace(dl.dl_state.options, had_workers=False)
        dl.dl_state.source.torch_collation = True
    return dls


def dls_from_dblock(
    dblock: DataBlock,  # Describes the items, their split and their transforms
    source: Any,  # What `dblock` gets its items from
    *,
    bs: int = 64,  # Training batch size per process
    dl_kwargs: Sequence[dict[str, Any]] | None = None,  # For the constructor of each stock loader, such as `wgts`
    path: str | Path = ".",  # Where the learner saves and exports
    **options: Any,
) -> DataLoaders:
    """Make `DataLoaders` from a `DataBlock`, with `rebatch`'s options. `shuffle` and `drop_last` start on."""
    checks.known_options("dls_from_dblock", options, FACTORY_OPTIONS | {"dl_kwargs", "path"})
    given = checked({"bs": bs, **options})
    if not isinstance(dblock, DataBlock):
        raise TypeError(f"dls_from_dblock takes a DataBlock, not {type(dblock).__name__}. For DataLoaders use rebatch.")
    resources.select_gpu()
    # Without dropping, so that a transform's set-up finds a batch and the error for a large `bs` is ours.
    dls = dblock.dataloaders(source, path=path, bs=bs, drop_last=False, dl_kwargs=dl_kwargs, device=given.get("device"))
    own = {"drop_last": True, "num_workers": "auto", **(dl_kwargs or [{}])[0]}
    return rebatch(dls, **{"drop_last": own["drop_last"], "num_workers": own["num_workers"], **given})
