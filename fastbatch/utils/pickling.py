"""Pickling for another process of the same job, lambdas and what a notebook defines included."""

import importlib
import io
import pickle
import pkgutil
import sys
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import torch
from fastai.data.load import DataLoader
from torch import nn
from torch.nn.utils import parametrize
from torch.utils import data

from fastbatch import compat
from fastbatch.utils.introspection import CachedFunction
from fastbatch.utils.log import logger
from fastbatch.utils.notebook_patches import is_interactive
from fastbatch.utils.patches import patched

_receiver = SimpleNamespace(known=())


class Pickler(cloudpickle.Pickler):
    """A cloudpickle pickler that also takes a learner that has been used, and parametrized layers."""

    for_new_process = False  # and not for the one that has started this one

    def reducer_override(self, obj: Any) -> Any:
        # The classes from fastai's `mk_class` have a wrong `__module__`, so cloudpickle would send copies. fastai's
        # loop would not catch a copy of `CancelFitException`.
        if isinstance(obj, type) and obj.__module__ == "fastcore.basics":
            class_name = obj.__name__
            for name, module in list(sys.modules.items()):
                if name.startswith("fastai.") and vars(module).get(class_name) is obj:
                    return pkgutil.resolve_name, (f"{name}:{class_name}",)
        # cloudpickle takes no module of a subclass, such as `torch.backends.cudnn`.
        if type(obj) is not ModuleType and issubclass(type(obj), ModuleType) and obj.__name__ in sys.modules:
            return importlib.import_module, (obj.__name__,)
        if type(obj) is CachedFunction and obj.__module__ == "__main__" and is_interactive():
            if self.for_new_process or "<locals>" in obj.__qualname__:  # the receiver would not find it by its name
                return _cached, (obj.__wrapped__, obj.cache_parameters())
            return pkgutil.resolve_name, (f"__main__:{obj.__qualname__}",)
        if isinstance(obj, io.TextIOWrapper) and obj.closed:  # as `CSVLogger` keeps after a fit
            return type(None), ()
        if issubclass(type(obj), nn.Module) and parametrize.is_parametrized(obj):  # torch refuses to pickle its class
            kind: Any = parametrize.type_before_parametrizations(obj)
            return _parametrized, (kind, list(obj.parametrizations)), kind.__getstate__(obj)
        if issubclass(type(obj), DataLoader | data.DataLoader):
            return tuple(map(_without_iterators, obj.__reduce_ex__(pickle.HIGHEST_PROTOCOL)))
        return super().reducer_override(obj)


def _cached(function: Any, options: dict[str, Any]) -> Any:
    return lru_cache(**options)(function)


def _without_iterators(state: Any) -> Any:
    """Return a loader's state without what `lr_find`, an interrupt or persistent workers have left of a pass."""
    if type(state) is not dict:
        return state
    return {name: None if name in compat.LOADER_ITERATORS else value for name, value in state.items()}


def _parametrized(kind: Any, names: list[str]) -> Any:
    compat.set_parametrized_class(layer := kind.__new__(kind), kind, names)
    return layer


def dumps(obj: Any) -> bytes:
    """Return `obj` as bytes for `pickle.loads`."""
    buffer = io.BytesIO()
    Pickler(buffer, pickle.HIGHEST_PROTOCOL).dump(obj)
    return buffer.getvalue()


def pack(obj: Any, known: Sequence[Any] = (), in_main: Collection[str] = (), outward: bool = False) -> bytes:
    """Return `obj` as bytes for `unpack`. It is slower than `dumps`, and meant for objects that may be on a GPU.

    The receiver has its own `known` objects, and its own definitions with the names `in_main`, so those are not copied.
    With `outward`, it is a process that this one starts.
    """
    places = {id(each): i for i, each in enumerate(known)}

    class Referring(Pickler):
        for_new_process = outward

        def reducer_override(self, x: Any) -> Any:
            if id(x) in places:
                return _known, (places[id(x)],)
            is_definition = issubclass(type(x), type | FunctionType)
            if is_definition and x.__module__ in ("__main__", "__mp_main__") and x.__qualname__ in in_main:
                return pkgutil.resolve_name, (f"__main__:{x.__qualname__}",)
            return super().reducer_override(x)

    buffer, module = io.BytesIO(), SimpleNamespace(Pickler=Referring, __name__=__name__)
    # torch's default, protocol 2, stores bytes as text: half as long again, and refused from 4 GiB.
    torch.save(obj, buffer, pickle_module=module, pickle_protocol=pickle.HIGHEST_PROTOCOL)
    return buffer.getvalue()


def _known(place: int) -> Any:
    return _receiver.known[place]


def unpack(packed: bytes | memoryview, known: Sequence[Any] = (), move: Callable[[Any], Any] | None = None) -> Any:
    """Return the object that was packed. What was on the sender's GPU is on the CPU, unless `move` places it."""

    def place(storage: Any, location: str) -> Any:
        return move(storage) if move is not None and location.startswith("cuda") else storage

    with patched(_receiver, known=known):
        return torch.load(io.BytesIO(packed), map_location=place if move else "cpu", weights_only=False)


def picklable_error(error: BaseException) -> BaseException:
    """Return a copy of `error` that survives pickling, or else a `RuntimeError` with its type and text."""
    try:
        copied: BaseException = pickle.loads(dumps(error))
    except Exception:  # unpickling calls the constructor of the user's exception, which may raise anything
        logger.debug("A %s cannot be pickled, so it is sent as text.", type(error).__name__, exc_info=True)
        return RuntimeError(f"{type(error).__name__}: {error}")
    return copied
