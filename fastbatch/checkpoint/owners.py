"""The objects around a learner whose attributes may change during a fit, and so belong in a checkpoint."""

import dis
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from fastai.callback.core import Callback, event
from fastai.callback.mixup import MixHandler
from fastai.callback.progress import CSVLogger, ProgressCallback, ShowGraphCallback
from fastai.callback.schedule import ParamScheduler
from fastai.data.core import FilteredBase
from fastai.learner import Recorder
from torch import Tensor, nn
from torch.utils.data import Dataset

from fastbatch.checkpoint import decoding, encoding, mutable_attrs
from fastbatch.data.sources import Source, stock
from fastbatch.utils import packages
from fastbatch.utils.parameters import named_parameters
from fastbatch.utils.rollback import rolled_back

#: What fastai itself keeps on a learner.
_OF_THE_LEARNER = {
    "dls", "model", "loss_func", "opt_func", "splitter", "cbs", "logger", "lock", "opt", "dl", "xb", "yb", "pred",
    "loss", "loss_grad", "smooth_loss", "iter", "n_iter", "epoch", "n_epoch", "train_iter", "pct_train", "training",
    "final_record", "scaler", "scales", "autocast", "create_mbar",
}  # fmt: skip
#: What fastai's reporting callbacks keep, and a subclass of one need not save.
_REPORTERS = (CSVLogger, ProgressCallback, ShowGraphCallback, Recorder)
_OF_REPORTERS = {"run", "file", "old_logger", "mbar", "pbar", "lrs", "iters", "losses", "values", "log", "hps"}
#: Where a module has what its `state_dict` holds.
OF_MODULES = frozenset(vars(nn.Module()))
HIDDEN_STATE = ("hidden", "h", "bs")

Filter = Callable[[str, Any], bool]


@dataclass
class Owner:
    """An object, and which of its attributes count."""

    obj: Any
    kind: str  # "callback", "learner", "layer", "data", "stream", or "other"
    takes: Filter = lambda name, value: True
    buffers: tuple[str, ...] = ()  # of a layer, those that its `state_dict` leaves out

    def attributes(self) -> dict[str, Any]:
        """Those that count."""
        held = vars(self.obj) if self.kind in ("data", "stream") else encoding.attributes_of(self.obj)
        taken = {name: value for name, value in held.items() if name[:2] != "__" and self.takes(name, value)}
        return {**taken, **{name: getattr(self.obj, name) for name in self.buffers}}

    def put(self, name: str, value: Any) -> None:
        """Set one of them."""
        (setattr if name in self.buffers else decoding.put)(self.obj, name, value)


def is_fastais(definition: Any) -> bool:
    """Whether a class or function is fastai's own, or ours."""
    return packages.package_of(definition) in ("fastai", "fastcore", "fasttransform", "fastbatch")


def _is_number(name: str, value: Any) -> bool:
    return (mutable_attrs.is_number(value) or isinstance(value, np.number)) and name != "run"


def keeps_own_state(cb: Any) -> bool:
    """Whether a callback says what its state is. It passes unknown names on to the model, so they are not asked for."""
    methods = [inspect.getattr_static(cb, name, None) for name in ("state_dict", "load_state_dict")]
    return all(methods) and methods[0] is not nn.Module.state_dict


def has_event(cb: Any, name: str) -> bool:
    """Whether a callback does something at an event."""
    return inspect.getattr_static(cb, name, None) is not None


def named_callbacks(learn: Any) -> dict[str, Any]:
    """Each callback under a name that a rerun gives it too, also when others have been added or left out."""
    found: dict[str, Any] = {}
    for cb in learn.cbs:
        name = type(cb).__name__
        if type(cb) is Callback:
            name += f"({', '.join(sorted(own for own in vars(cb) if hasattr(event, own)))})"
        twins = sum(other.partition("#")[0] == name for other in found)
        found[f"{name}#{twins + 1}" if twins else name] = cb
    return found


def is_users_callback(cb: Any) -> bool:
    """Whether a callback has code that is neither fastai's nor ours."""
    return type(cb) is Callback or not is_fastais(type(cb))


def _callback_owner(cb: Any) -> Owner:
    if keeps_own_state(cb) or packages.package_of(type(cb)) == "fastbatch" or type(cb) in _REPORTERS:
        return Owner(cb, "other", lambda name, value: False)
    if isinstance(cb, MixHandler) and not is_users_callback(cb):  # scripts weaken it or switch it off near the end
        return Owner(cb, "other", lambda name, value: name in ("run", "distrib") or _is_number(name, value))
    if not is_users_callback(cb):
        return Owner(cb, "other", _is_number)
    left_out = {"learn", *(_OF_REPORTERS if isinstance(cb, (*_REPORTERS, ParamScheduler)) else ())}
    return Owner(cb, "callback", lambda name, value: name not in left_out)


def _layer_owner(module: nn.Module, stored: set[int]) -> Owner:
    buffers = tuple(name for name, buffer in module.named_buffers(recurse=False) if id(buffer) not in stored)
    left_out = OF_MODULES | set(HIDDEN_STATE if hasattr(module, "reset") else ())  # `state.py` has those
    if packages.package_of(type(module)) not in ("torch", "fastai"):
        return Owner(module, "layer", lambda name, value: name not in left_out, buffers)

    def takes(name: str, value: Any) -> bool:  # not the weights that each forward pass works out anew
        return name not in left_out and name[0] != "_" and not (isinstance(value, Tensor) and value.requires_grad)

    return Owner(module, "layer", takes, buffers)


def _datasets(place: str, dataset: Any, depth: int = 4) -> Iterator[tuple[str, Any]]:
    """A dataset and those that it wraps."""
    yield place, dataset
    for name, value in getattr(dataset, "__dict__", {}).items() if depth else ():
        if name == "datasets" and isinstance(value, list | tuple):
            for i, part in enumerate(value[:32]):
                yield from _datasets(f"{place}.datasets[{i}]", part, depth - 1)
        elif name == "dataset" or issubclass(type(value), Dataset | FilteredBase):
            yield from _datasets(f"{place}.{name}", value, depth - 1)


def of_loader(place: str, source: Source) -> dict[str, Owner]:
    """The dataset, samplers and transforms of a loader, and its own counters."""
    dl, foreign = source.dl, getattr(source, "foreign", None)
    # A resumed pass reads these again from its start, and so brings them up to date by itself.
    read_again = not (source.in_workers and dl.indexed)
    kind = "stream" if read_again else "data"
    found = {at: Owner(ds, kind) for at, ds in _datasets(f"{place}.dataset", dl.dataset)}
    for name in ("sampler", "batch_sampler"):
        sampler = getattr(foreign or source, name, None)
        found[f"{place}.{name}"] = Owner(sampler, kind)
        found[f"{place}.{name}.sampler"] = Owner(getattr(sampler, "sampler", None), kind)
    for name, owner in found.items():
        if is_fastais(type(owner.obj)):
            found[name] = Owner(
                owner.obj, kind, lambda name, value: mutable_attrs.is_number(value) and name != "split_idx"
            )
    if not is_fastais(type(dl)) or hasattr(dl, "wgts"):
        ours = {"bs", "shuffle", "drop_last", "n", "rng", "fake_l", "it", "offs", "num_workers", *stock.PIPELINES}
        found[place] = Owner(dl, kind, lambda name, value: name not in ours and "__" not in name and name[0] != "_")
    if notes := [own for own in source.ordering() if type(own) is dict]:  # what we have told a sampler
        found[f"{place}.source"] = Owner(source, kind, lambda name, value: any(value is own for own in notes))
    kind = "stream" if not source.in_workers and foreign is None else "data"
    for i, tfm in enumerate(mutable_attrs.transforms_of(dl)):
        tfm = unwrapped(tfm)
        names = mutable_attrs.constructor_arguments(tfm).keys() if is_fastais(type(tfm)) else None
        found[f"{place}.transforms[{i}]"] = Owner(tfm, kind, partial(_of_a_transform, names))
    return {at: owner for at, owner in found.items() if hasattr(owner.obj, "__dict__")}


def parts_of(source: Source) -> list[Any]:
    """What loading an item or drawing an order may change, and a fit without checkpoints would find unchanged."""
    return [owner.obj for owner in of_loader("loader", source).values()]


def unwrapped(tfm: Any) -> Any:
    """The function or object of which a pipeline has made a transform; or else the transform."""
    inner = stock.wrapped_function(tfm)
    inner = tfm if inner is None else inner
    return inner.__self__ if isinstance(inner, MethodType) else inner


def _of_a_transform(arguments: Any, name: str, value: Any) -> bool:
    return name != "split_idx" if arguments is None else name in arguments and mutable_attrs.is_number(value)


def of_data(sources: Iterable[Source]) -> dict[str, Owner]:
    """Those of all loaders. An object that two loaders share counts once."""
    return _once_each({at: o for i, source in enumerate(sources) for at, o in of_loader(f"dls[{i}]", source).items()})


def of_learner(learn: Any, sources: Iterable[Source]) -> dict[str, Owner]:
    """All of them, by the path under which they are stored."""
    found = of_data(sources)
    stored = set(map(id, stored_buffers(learn.model).values()))
    for name, module in learn.model.named_modules():
        found[f"model.{name}".rstrip(".")] = _layer_owner(module, stored)
    for place, loss in mutable_attrs.losses(learn):
        if hasattr(loss, "__dict__"):
            found[place] = Owner(loss, "other", lambda name, value: name != "training")
    for i, metric in enumerate(learn.metrics):
        if not is_fastais(type(metric)):
            found[f"metrics[{i}]"] = Owner(metric, "other")
    found.update({name: _callback_owner(cb) for name, cb in named_callbacks(learn).items()})
    for place, opt in (("learn's opt", learn.opt), ("learn's opt.opt", vars(learn.opt).get("opt"))):
        if opt is not None:
            found[place] = Owner(opt, "other", _is_number)  # counters that its `state_dict` leaves out
    found["learn"] = Owner(learn, "learner", lambda name, x: x is not learn.metrics and _is_added(name, x))
    return _once_each(found)


def _is_added(name: str, value: Any) -> bool:
    ours = type(value) is partial or packages.package_of(type(value)) == "fastbatch"
    return name not in _OF_THE_LEARNER and not ours and not issubclass(type(value), Callback)


def _once_each(found: dict[str, Owner]) -> dict[str, Owner]:
    first = {id(owner.obj): place for place, owner in reversed(found.items())}
    return {place: owner for place, owner in found.items() if first[id(owner.obj)] == place}


def stored_buffers(model: nn.Module) -> dict[str, Tensor]:
    """The buffers that are in the model's `state_dict`."""
    stored = set(map(id, model.state_dict(keep_vars=True).values()))
    return {name: buffer for name, buffer in model.named_buffers() if id(buffer) in stored}


def known_objects(learn: Any, owners: dict[str, Owner]) -> dict[str, Any]:
    """What an attribute may refer to without holding it: the owners, and what a checkpoint has in other places."""
    found = {place: owner.obj for place, owner in owners.items()}
    found.update({f"parameter {name}": p for name, p in named_parameters(learn).items()})
    found.update({f"buffer {name}": buffer for name, buffer in stored_buffers(learn.model).items()})
    found.update({f"loader {i}": dl for i, dl in enumerate(learn.dls.loaders)})
    found.update({f"learn's metric {i}": metric for i, metric in enumerate(learn.metrics)})
    found.update({"learn's dls": learn.dls, "learn's opt": learn.opt})
    if (inner := vars(learn.opt).get("opt")) is not None:
        found["learn's opt.opt"] = inner
    return found


def outer_variables(obj: Any, methods: Iterable[str] | None = None) -> dict[str, Any]:
    """The variables outside `obj` that the user's code in it names: in closures, in its module and on its class."""
    return {name: value for name, value, _ in _bindings(obj, methods)}


@contextmanager
def outer_variables_rolled_back(objects: Iterable[Any]) -> Iterator[None]:
    """Undo what the block does to those of `objects`, be it by assigning to them or by changing what they hold."""
    bindings = [binding for obj in objects for binding in _bindings(obj, None)]
    held = {id(value): value for _, value, _ in bindings if not issubclass(type(value), nn.Module)}
    try:
        with rolled_back(*([value] for value in held.values())):  # in a list, a dataset or a large array is left out
            yield
    finally:
        for _, value, assign in bindings:
            assign(value)


def _bindings(obj: Any, methods: Iterable[str] | None) -> list[tuple[str, Any, Callable[[Any], None]]]:
    """The name and the value of each outer variable, and a function that assigns to it."""
    found: list[tuple[str, Any, Callable[[Any], None]]] = []
    members: dict[str, Any] = {}
    for kind in (kind for kind in reversed(type(obj).__mro__) if packages.is_users(packages.package_of(kind))):
        members.update(vars(kind), __init__=None)
        values = {name: x for name, x in vars(kind).items() if name[0] != "_" and not hasattr(type(x), "__get__")}
        found += [(name, x, partial(type.__setattr__, kind, name)) for name, x in values.items()]
    members.update(getattr(obj, "__dict__", {}))
    for f in (obj, *(value for name, value in members.items() if methods is None or name in methods)):
        f = f.__func__ if type(f) is MethodType else f
        if type(f) is FunctionType and packages.is_users(packages.package_of(f)):
            scope = f.__globals__
            names = (name for name in _global_names(f.__code__) if name in scope)
            found += [(name, scope[name], partial(scope.__setitem__, name)) for name in names]
            for name, cell in zip(f.__code__.co_freevars, f.__closure__ or (), strict=True):
                with suppress(ValueError):  # not yet assigned
                    found.append((name, cell.cell_contents, partial(setattr, cell, "cell_contents")))
    return [each for each in found if not (inspect.isroutine(each[1]) or isinstance(each[1], type | ModuleType))]


@cache
def _global_names(code: CodeType) -> tuple[str, ...]:
    return tuple(_names(code))


def _names(code: CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL"))
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)
