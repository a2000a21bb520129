"""Sending back from rank 0 the objects that a launched method has put in the learner, its callbacks and its layers.

A `Tracker` carries plain data, and writes it into the objects that the script holds. It cannot carry a new optimizer or
a DataFrame. Both ends belong to one job, so those go by pickle, with references to all that both ends already have.
"""

import sys
from collections.abc import Iterator, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import pandas as pd
from fastai.learner import Learner
from torch.nn.utils import parametrize

from fastbatch import compat
from fastbatch.callback.shapes import ShapeLogCallback
from fastbatch.checkpoint.inspection import has_state_dict, is_user_callback
from fastbatch.checkpoint.state import owners
from fastbatch.checkpoint.state.encoding import MODULE_HOOKS, hooks_of, is_plain_class
from fastbatch.checkpoint.state.tracker import Tracker
from fastbatch.loop.wrapper import Wrapper
from fastbatch.utils import pickling
from fastbatch.utils.log import logger
from fastbatch.utils.parameters import device_of, named_parameters

#: The attributes that fastai gives a learner, and that matter after the call.
_OF_LEARNER = {"model", "opt", "opt_func", "loss_func", "splitter", "epoch", "n_epoch", "iter", "n_iter", "training"}
#: An attribute: the place of its holder in `Replacements.holders`, and its name.
_Key = tuple[int, str]
_CALLBACKS: _Key = 0, "cbs"
_MODEL: _Key = 0, "model"


class Replaced(NamedTuple):
    """What rank 0 sends."""

    packed: bytes  # the new values by `_Key`
    in_place: set[_Key]  # those that are still the same object
    left_behind: list[str]  # the user's attributes that could not be pickled
    has_model: bool  # whether the caller will have the layers that rank 0's weights belong to


def definitions_in_main() -> set[str]:
    """Return the names of the classes and functions of the script or notebook."""
    held = vars(sys.modules["__main__"]).items()
    return {name for name, x in held if issubclass(type(x), type | FunctionType) and x.__qualname__ == name}


class Replacements:
    """The objects that a learner has before the call. The caller and rank 0 list theirs in the same order."""

    def __init__(self, learn: Learner, given_cbs: Sequence[Any]) -> None:
        self.learn, self.given_cbs = learn, given_cbs
        layers = list(learn.model.modules())
        self.holders = [learn, *learn.cbs, *given_cbs, *learn.metrics, *layers]
        self._first_layer = len(self.holders) - len(layers)
        data = [part for dl in learn.dls.loaders for part in (dl, getattr(dl, "dataset", dl))]
        parts = [*named_parameters(learn).values(), *learn.model.buffers()]
        objects = [*self.holders, *parts, learn.opt, learn.loss_func, learn.dls, *data]
        self.known = [*objects, *map(type, objects), *(table for layer in layers for table in hooks_of(layer))]
        self._start: dict[_Key, Any] = {}
        self._members: dict[_Key, dict[Any, Any]] = {}  # of the layers' tables
        self._pickles: dict[_Key, bytes | None] = {}  # of what the tracker does not read, to see a change in place

    def _attributes(self) -> Iterator[tuple[_Key, Any]]:
        for i, holder in enumerate(self.holders[: self._first_layer]):
            yield from (((i, name), x) for name, x in vars(holder).items() if _may_come_back(holder, name, x))
        yield _CALLBACKS, self._callbacks()

    def _callbacks(self) -> list[Any]:
        return [cb for cb in self.learn.cbs if not (isinstance(cb, Wrapper) or cb in self.given_cbs)]

    def _tables(self) -> dict[_Key, dict[Any, Any]]:
        """Return copies of the dicts in which the layers keep their children, parameters, buffers and hooks."""
        layers = list(enumerate(self.holders))[self._first_layer :]
        held = (((i, name), vars(layer).get(name)) for i, layer in layers for name in owners.MODULE_INTERNALS)
        return {key: dict(table) for key, table in held if isinstance(table, dict)}

    def _pickled(self, value: Any, opened: bool = False) -> bytes | None:
        """Return `value` as bytes, or None if it cannot be pickled, or if it is to be `opened` again and that fails."""
        try:
            packed = pickling.pack(value, self.known)
            if opened:  # a failure in the caller would lose the training
                pickling.unpack(packed, self.known)
        except Exception:  # an object's own `__reduce__` or `__setstate__` may raise anything
            logger.debug("A %s cannot be pickled.", type(value).__name__, exc_info=True)
            return None
        return packed

    def _unread(self, tracker: Tracker) -> dict[_Key, bytes | None]:
        found, unreadable = {}, tracker.unreadable()
        for (i, name), x in self._attributes():
            is_log = has_state_dict(self.holders[i]) and isinstance(x, list | dict | pd.DataFrame)
            if is_log or (id(self.holders[i]), name) in unreadable:
                found[i, name] = self._pickled(x)
        return found

    def note_start(self, tracker: Tracker) -> None:
        """On rank 0, before the call."""
        self._start, self._members, self._pickles = dict(self._attributes()), self._tables(), self._unread(tracker)

    def find(self, tracker: Tracker, in_main: set[str]) -> Replaced:
        """On rank 0, after the call. `in_main` are the caller's `definitions_in_main`."""
        now = dict(self._attributes())
        new = {key: x for key, x in now.items() if key not in self._start or x is not self._start[key]}
        altered = {key: now[key] for key, x in self._unread(tracker).items() if x != self._pickles.get(key, b"")}
        altered |= {key: x for key, x in self._tables().items() if _ids(x) != _ids(self._members.get(key, {}))}
        changed = altered | new
        stay = [key for key, x in changed.items() if self._pickled(x, opened=True) is None]
        packed = pickling.pack({key: x for key, x in changed.items() if key not in stay}, self.known, in_main)
        users = [(i, name) for i, name in stay if not i or i >= self._first_layer or is_user_callback(self.holders[i])]
        names = [f"{type(self.holders[i]).__name__}.{name}" for i, name in users]
        has_model = _MODEL not in stay and all(name in MODULE_HOOKS for i, name in stay if i >= self._first_layer)
        return Replaced(packed, altered.keys() - new, names, has_model)

    def apply(self, replaced: Replaced) -> None:
        """In the caller."""
        learn, device = self.learn, device_of(self.learn.model)
        changed = pickling.unpack(replaced.packed, self.known, lambda storage: storage.to(device=device))
        before = self._callbacks()
        cbs = changed.pop(_CALLBACKS, before)
        learn.remove_cbs([cb for cb in before if cb not in cbs])
        learn.add_cbs([cb for cb in cbs if cb not in before])
        kinds = [(x, parametrize.type_before_parametrizations(x)) for x in self.holders[self._first_layer :]]
        for (i, name), value in changed.items():
            held = vars(self.holders[i])
            held[name] = _refilled(held.get(name), value) if (i, name) in replaced.in_place else value
        for layer, kind in kinds:
            if parametrize.is_parametrized(layer) or type(layer) is not kind:
                compat.set_parametrized_class(layer, kind, getattr(layer, "parametrizations", ()))


def _ids(table: dict[Any, Any]) -> list[tuple[Any, int]]:
    return [(key, id(value)) for key, value in table.items()]


def _refilled(old: Any, new: Any) -> Any:
    """Return `old` with the contents of `new`, since the script may hold it too. Failing that, return `new`."""
    if isinstance(old, list):
        old[:] = new
    elif isinstance(old, dict):
        old.clear()
        old.update(new)
    elif isinstance(old, pd.DataFrame):
        old.__setstate__(new.__getstate__())
    elif is_plain_class(type(old)) and hasattr(old, "__dict__"):
        vars(old).update(vars(new))
    else:
        return new
    return old


def _may_come_back(holder: Any, name: str, value: Any) -> bool:
    if isinstance(holder, Learner):
        return name in _OF_LEARNER or owners.is_added_by_user(name, value)
    if isinstance(holder, Wrapper):  # all else in our callbacks belongs to one process
        return isinstance(holder, ShapeLogCallback) and name == "_epochs"
    return name != "learn" and not (isinstance(holder, owners.REPORTERS) and name in owners.REPORTER_INTERNALS)
