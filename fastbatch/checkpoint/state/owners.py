"""The objects whose attributes may change during a fit, and so belong in a checkpoint.

Such an object is the *owner* of its attributes. It is stored under a path that a rerun gives it too, such as
"model.0", "dls[0].sampler" or the class name of a callback. A dataset, sampler, transform or loss that has
`state_dict` and `load_state_dict` has the entries of that dict in place of attributes.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any

import numpy as np
from fastai.callback.core import Callback, FetchPredsCallback
from fastai.callback.data import CollectDataCallback
from fastai.callback.hook import ActivationStats
from fastai.callback.mixup import MixHandler
from fastai.callback.progress import CSVLogger, ProgressCallback, ShowGraphCallback
from fastai.callback.schedule import ParamScheduler
from fastai.callback.tracker import SaveModelCallback
from fastai.data.core import FilteredBase
from fastai.learner import Recorder
from torch import Tensor, nn
from torch.utils.data import Dataset

from fastbatch import compat
from fastbatch.checkpoint import inspection
from fastbatch.checkpoint.inspection import is_fastai_code, is_number
from fastbatch.checkpoint.state import decoding, encoding
from fastbatch.data.sources import Source, stock
from fastbatch.utils import packages
from fastbatch.utils.parameters import named_parameters
from fastbatch.utils.rollback import rolled_back

#: What fastai itself keeps on a learner, on a loader and on its reporting callbacks. None of it is tracked.
_LEARNER_INTERNALS = {
    "dls", "model", "loss_func", "opt_func", "splitter", "cbs", "logger", "lock", "opt", "dl", "xb", "yb", "pred",
    "loss", "loss_grad", "smooth_loss", "iter", "n_iter", "epoch", "n_epoch", "train_iter", "pct_train", "training",
    "final_record", "scaler", "scales", "autocast", "create_mbar",
}  # fmt: skip
_LOADER_INTERNALS = {
    "bs", "shuffle", "drop_last", "n", "rng", "it", "offs", "num_workers", compat.LOADER_ENGINE, *stock.PIPELINES,
}  # fmt: skip
REPORTER_INTERNALS = {"run", "file", "old_logger", "mbar", "pbar", "lrs", "iters", "losses", "values", "log", "hps"}
REPORTERS = (CSVLogger, ProgressCallback, ShowGraphCallback, Recorder)
#: The attribute in which one of fastai's callbacks leaves its result. Of any other, only numbers are tracked.
RESULTS = {
    ActivationStats: "stats",
    CollectDataCallback: "data",
    FetchPredsCallback: "preds",
    SaveModelCallback: "last_saved_path",
}
#: The attributes in which every `nn.Module` keeps its parameters, buffers, children and hooks.
MODULE_INTERNALS = frozenset(vars(nn.Module()))
#: The attributes in which fastai's RNNs carry state from batch to batch. `learner.rank_state` stores them.
HIDDEN_STATE = ("hidden", "h", "bs")
_STATE_DICT = "state_dict()"


class Kind(Enum):
    """What an owner is, which decides how much of it is stored and when it is restored."""

    CALLBACK = auto()  # one of the user's
    LEARNER = auto()
    LAYER = auto()
    LOSS = auto()
    DATA = auto()  # a dataset, sampler or transform
    STREAM = auto()  # data that a resumed pass reads again from its start, and so brings up to date by itself
    OTHER = auto()


@dataclass
class Owner:
    """An object, and which of its attributes are tracked."""

    obj: Any
    kind: Kind
    tracks: Callable[[str, Any], bool] = lambda name, value: True
    buffers: tuple[str, ...] = ()  # those of a layer that its `state_dict` leaves out
    also: Collection[str] = ()  # attributes that are tracked in any case, since a checkpoint has them

    @property
    def is_data(self) -> bool:
        """Whether the object is part of a loader."""
        return self.kind in (Kind.DATA, Kind.STREAM)

    @property
    def has_state_dict(self) -> bool:
        """Whether the object says itself what its state is. That of a stream is its progress, and is saved as such."""
        return self.kind in (Kind.DATA, Kind.LOSS) and inspection.has_state_dict(self.obj)

    def attributes(self) -> dict[str, Any]:
        """Return the tracked attributes."""
        held = vars(self.obj) if self.is_data else encoding.attributes_of(self.obj)
        if self.has_state_dict:
            return {**{name: held[name] for name in self.also if name in held}, **self._entries()}
        names = (name for name, x in held.items() if name in self.also or (name[:2] != "__" and self.tracks(name, x)))
        return {**{name: held[name] for name in names}, **{name: getattr(self.obj, name) for name in self.buffers}}

    def _entries(self) -> dict[str, Any]:
        """Return the state dict by entries, so that a sampler can have some restored ahead of others."""
        state = self.obj.state_dict()
        by_name = type(state) is dict and all(type(key) is str for key in state)
        return {f"{_STATE_DICT}{key}": value for key, value in state.items()} if by_name else {_STATE_DICT: state}

    def update(self, values: dict[str, Any]) -> None:
        """Set these attributes, and remove those that are `ABSENT`."""
        entries = {name: x for name, x in values.items() if name.startswith(_STATE_DICT)}
        for name in (name for name in values if name not in entries):
            (setattr if name in self.buffers else decoding.set_attribute)(self.obj, name, values[name])
        if entries and self.has_state_dict:
            entries = {**self._entries(), **entries}
            state = {name.removeprefix(_STATE_DICT): x for name, x in entries.items() if x is not decoding.ABSENT}
            self.obj.load_state_dict(state.get("", state))


def is_in_state_dict(key: tuple[str, str]) -> bool:
    """Whether this path and name are those of an entry in a state dict."""
    return key[1].startswith(_STATE_DICT)


def is_data_path(path: str) -> bool:
    """Whether the owner at `path` is part of a loader."""
    return path.startswith("dls[")


def of_learner(learn: Any, sources: Iterable[Source], also: Iterable[tuple[str, str]]) -> dict[str, Owner]:
    """Return all owners by path. An object that is reached twice is listed under its first path."""
    found: dict[str, Owner] = {}
    for i, source in enumerate(sources):
        found.update(_of_loader(f"dls[{i}]", source))
    stored = set(map(id, stored_buffers(learn.model).values()))
    for name, module in learn.model.named_modules():
        found[f"model.{name}".rstrip(".")] = _layer_owner(module, stored)
    for path, loss in inspection.losses(learn).items():
        if hasattr(loss, "__dict__"):
            found[path] = Owner(loss, Kind.LOSS, lambda name, value: name != "training")
    for i, metric in enumerate(learn.metrics):
        if not is_fastai_code(type(metric)):
            found[f"metrics[{i}]"] = Owner(metric, Kind.OTHER)
    found.update({name: _callback_owner(cb) for name, cb in inspection.named_callbacks(learn).items()})
    for path, opt in _optimizers(learn).items():
        found[path] = Owner(opt, Kind.OTHER, _is_counter)  # which its `state_dict` leaves out
    found["learn"] = Owner(learn, Kind.LEARNER, lambda name, x: x is not learn.metrics and is_added_by_user(name, x))
    for path, name in also:
        if path in found and not name.startswith(_STATE_DICT):
            found[path].also = (*found[path].also, name)
    first_paths = {id(owner.obj): path for path, owner in reversed(found.items())}
    return {path: owner for path, owner in found.items() if first_paths[id(owner.obj)] == path}


def known_objects(learn: Any, owners: dict[str, Owner]) -> dict[str, Any]:
    """Return, by path, the objects that are stored elsewhere. An attribute that holds one stores only a reference."""
    found = {path: owner.obj for path, owner in owners.items()}
    found.update({f"parameter {name}": p for name, p in named_parameters(learn).items()})
    found.update({f"buffer {name}": buffer for name, buffer in stored_buffers(learn.model).items()})
    found.update({f"loader {i}": dl for i, dl in enumerate(learn.dls.loaders)})
    found.update({f"learn's metric {i}": metric for i, metric in enumerate(learn.metrics)})
    return {**found, "learn's dls": learn.dls, **_optimizers(learn)}


def _optimizers(learn: Any) -> dict[str, Any]:
    optimizers = [] if learn.opt is None else inspection.optimizers(learn)
    return dict(zip(("learn's opt", "learn's opt.opt"), optimizers, strict=False))


def stored_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Return the buffers that are in the model's `state_dict`."""
    stored = set(map(id, model.state_dict(keep_vars=True).values()))
    return {name: buffer for name, buffer in model.named_buffers() if id(buffer) in stored}


def loader_parts(source: Source) -> list[Any]:
    """Return the objects that loading an item or drawing an order may change."""
    return [owner.obj for owner in _of_loader("loader", source).values()]


def loader_rolled_back(source: Source) -> AbstractContextManager[None]:
    """Undo what the block does to a loader's parts, so that looking at the data does not change the fit."""
    return rolled_back(*loader_parts(source))


def _is_counter(name: str, value: Any) -> bool:
    return (is_number(value) or isinstance(value, np.number)) and name != "run"


def is_added_by_user(name: str, value: Any) -> bool:
    """Whether this attribute of a learner is neither fastai's nor ours."""
    ours = type(value) is partial or packages.package_of(type(value)) == "fastbatch"
    return name not in _LEARNER_INTERNALS and not ours and not issubclass(type(value), Callback)


def _callback_owner(cb: Any) -> Owner:
    if inspection.has_state_dict(cb) or packages.package_of(type(cb)) == "fastbatch" or type(cb) in REPORTERS:
        return Owner(cb, Kind.OTHER, lambda name, value: False)
    if inspection.is_user_callback(cb):
        left_out = {"learn", *(REPORTER_INTERNALS if isinstance(cb, (*REPORTERS, ParamScheduler)) else ())}
        return Owner(cb, Kind.CALLBACK, lambda name, value: name not in left_out)
    if isinstance(cb, MixHandler):  # scripts weaken it or switch it off near the end
        return Owner(cb, Kind.OTHER, lambda name, value: name in ("run", "distrib") or _is_counter(name, value))
    return Owner(cb, Kind.OTHER, lambda name, value: name == RESULTS.get(type(cb)) or _is_counter(name, value))


def _layer_owner(module: nn.Module, stored: set[int]) -> Owner:
    buffers = tuple(name for name, buffer in module.named_buffers(recurse=False) if id(buffer) not in stored)
    left_out = MODULE_INTERNALS | set(HIDDEN_STATE if hasattr(module, "reset") else ())
    is_stock = packages.package_of(type(module)) in ("torch", "fastai")

    def tracks(name: str, value: Any) -> bool:
        # These are what a stock layer works out anew in each forward pass.
        derived = is_stock and (name.startswith("_") or (isinstance(value, Tensor) and value.requires_grad))
        return name not in left_out and not derived

    return Owner(module, Kind.LAYER, tracks, buffers)


def _of_loader(path: str, source: Source) -> dict[str, Owner]:
    """Return the dataset, samplers and transforms of a loader, and the loader itself if it may have state."""
    dl, foreign = source.dl, getattr(source, "foreign", None)
    kind = Kind.DATA if source.in_workers and dl.indexed else Kind.STREAM
    datasets, parts = dict(_datasets(f"{path}.dataset", dl.dataset)), {}
    for name in ("sampler", "batch_sampler"):
        parts[f"{path}.{name}"] = sampler = getattr(foreign or source, name, None)
        parts[f"{path}.{name}.sampler"] = getattr(sampler, "sampler", None)
    found = {at: _data_owner(part, kind) for at, part in {**datasets, **parts}.items()}
    for at in datasets if kind is Kind.DATA else ():  # a stream decides its order, and so counts as a sampler
        # A float is a rate or a strength, whose effect a sample of items may miss. An int may describe a cache.
        found[at].tracks = lambda name, value: inspection.is_transform_name(name) or isinstance(value, float)
    if not is_fastai_code(type(dl)) or hasattr(dl, "wgts"):
        found[path] = Owner(dl, kind, lambda name, x: not (name in _LOADER_INTERNALS or "__" in name or name[0] == "_"))
    # These dicts hold the epochs that we have set on a sampler.
    if records := [part for part in source.order_state() if type(part) is dict]:
        found[f"{path}.source"] = Owner(source, kind, lambda name, value: any(value is record for record in records))
    kind = Kind.DATA if source.in_workers or foreign is not None else Kind.STREAM
    for i, tfm in enumerate(inspection.transforms_of(dl)):
        found[f"{path}.transforms[{i}]"] = _transform_owner(inspection.unwrapped(tfm), kind)
    return {at: owner for at, owner in found.items() if hasattr(owner.obj, "__dict__")}


def _datasets(path: str, dataset: Any, depth: int = 4) -> Iterator[tuple[str, Any]]:
    """Yield a dataset and those that it wraps, with their paths."""
    yield path, dataset
    for name, value in getattr(dataset, "__dict__", {}).items() if depth else ():
        if name == "datasets" and isinstance(value, list | tuple):
            for i, part in enumerate(value[:32]):
                yield from _datasets(f"{path}.datasets[{i}]", part, depth - 1)
        elif name == "dataset" or issubclass(type(value), Dataset | FilteredBase):
            yield from _datasets(f"{path}.{name}", value, depth - 1)


def _data_owner(part: Any, kind: Kind) -> Owner:
    if is_fastai_code(type(part)):
        return Owner(part, kind, lambda name, value: is_number(value) and name != "split_idx")
    return Owner(part, kind)


def _transform_owner(tfm: Any, kind: Kind) -> Owner:
    if not is_fastai_code(type(tfm)):
        return Owner(tfm, kind, lambda name, value: name != "split_idx")
    arguments = inspection.constructor_arguments(tfm)  # the rest is what it has drawn for the last item
    return Owner(tfm, kind, lambda name, value: name in arguments and is_number(value))
