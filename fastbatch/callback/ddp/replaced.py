"""Sending back from rank 0 the objects that a launched method has put on the learner, its callbacks and its metrics.

A `Tracker` carries plain data, and writes it into the objects that the script holds. It cannot carry a new optimizer or
a DataFrame. Both ends belong to one job, so those go by pickle, with references to all that both ends already have.
"""

import sys
from collections.abc import Iterator, Sequence
from types import FunctionType
from typing import Any, NamedTuple

from fastai.learner import Learner

from fastbatch.callback.shapes import ShapeLogCallback
from fastbatch.checkpoint.inspection import is_user_callback
from fastbatch.checkpoint.state import owners
from fastbatch.checkpoint.state.tracker import Tracker
from fastbatch.loop.wrapper import Wrapper
from fastbatch.utils import pickling
from fastbatch.utils.log import logger
from fastbatch.utils.parameters import device_of, named_parameters

#: The attributes that fastai gives a learner, and that matter after the call.
_OF_LEARNER = {"model", "opt", "opt_func", "loss_func", "splitter", "epoch", "n_epoch", "iter", "n_iter", "training"}
#: An attribute: the place of its holder in `Replacements.holders`, and its name.
_Key = tuple[int, str]


class Replaced(NamedTuple):
    """What rank 0 sends."""

    packed: bytes  # the new values by `_Key`
    left_behind: list[str]  # the user's attributes that could not be pickled


def definitions_in_main() -> set[str]:
    """Return the names of the classes and functions of the script or notebook."""
    held = vars(sys.modules["__main__"]).items()
    return {name for name, x in held if issubclass(type(x), type | FunctionType) and x.__qualname__ == name}


class Replacements:
    """The objects that a learner has before the call. The caller and rank 0 list theirs in the same order."""

    def __init__(self, learn: Learner, given_cbs: Sequence[Any]) -> None:
        self.learn, self.given_cbs = learn, given_cbs
        self.holders = [learn, *learn.cbs, *given_cbs, *learn.metrics]
        data = [part for dl in learn.dls.loaders for part in (dl, getattr(dl, "dataset", dl))]
        parts = [*learn.model.modules(), *named_parameters(learn).values(), *learn.model.buffers()]
        objects = [*self.holders, *parts, learn.opt, learn.loss_func, learn.dls, *data]
        self.known = [*objects, *map(type, objects)]
        self._start: dict[_Key, Any] = {}
        self._pickles: dict[_Key, bytes | None] = {}  # of what the tracker cannot read, to see a change in place

    def _attributes(self) -> Iterator[tuple[_Key, Any]]:
        for i, holder in enumerate(self.holders):
            yield from (((i, name), x) for name, x in vars(holder).items() if _may_come_back(holder, name, x))
        yield (0, "cbs"), [cb for cb in self.learn.cbs if not (isinstance(cb, Wrapper) or cb in self.given_cbs)]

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
        unread, held = tracker.unreadable(), self._attributes()
        return {(i, name): self._pickled(x) for (i, name), x in held if (id(self.holders[i]), name) in unread}

    def note_start(self, tracker: Tracker) -> None:
        """On rank 0, before the call."""
        self._start, self._pickles = dict(self._attributes()), self._unread(tracker)

    def find(self, tracker: Tracker, in_main: set[str]) -> Replaced:
        """On rank 0, after the call. `in_main` are the caller's `definitions_in_main`."""
        altered = {key for key, now in self._unread(tracker).items() if now != self._pickles.get(key, b"")}
        new = {key: x for key, x in self._attributes() if key in altered or x is not self._start.get(key, self)}
        stay = [key for key, x in new.items() if self._pickled(x, opened=True) is None]
        packed = pickling.pack({key: x for key, x in new.items() if key not in stay}, self.known, in_main)
        users = ((self.holders[i], name) for i, name in stay if not i or is_user_callback(self.holders[i]))
        return Replaced(packed, [f"{type(holder).__name__}.{name}" for holder, name in users])

    def apply(self, replaced: Replaced) -> None:
        """In the caller."""
        learn, device = self.learn, device_of(self.learn.model)
        new = pickling.unpack(replaced.packed, self.known, lambda storage: storage.to(device=device))
        before = dict(self._attributes())[0, "cbs"]
        cbs = new.pop((0, "cbs"), before)
        learn.remove_cbs([cb for cb in before if cb not in cbs])
        learn.add_cbs([cb for cb in cbs if cb not in before])
        for (i, name), value in new.items():
            vars(self.holders[i])[name] = value


def _may_come_back(holder: Any, name: str, value: Any) -> bool:
    if isinstance(holder, Learner):
        return name in _OF_LEARNER or owners.is_added_by_user(name, value)
    if isinstance(holder, Wrapper):  # all else in our callbacks belongs to one process
        return isinstance(holder, ShapeLogCallback) and name == "_epochs"
    return name != "learn" and not (isinstance(holder, owners.REPORTERS) and name in owners.REPORTER_INTERNALS)
