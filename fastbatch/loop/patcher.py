"""Replacing methods of one `Learner` instance. The class, and other learners, are not touched."""

import inspect
import operator
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from fastai.learner import Learner

from fastbatch.loop.wrapper import Method
from fastbatch.utils.packages import is_fastai_function
from fastbatch.utils.patches import patched, without


class Slot:
    """What the learner holds in place of a method. It stays while wrappers come and go, so a user may wrap it."""

    def __init__(self, assigned: Method | None, stock: "partial[Any]") -> None:
        self.assigned = assigned  # the method that the user had set on the instance
        self.own = assigned or stock
        shown = assigned or stock.func
        self.__name__, self.__doc__ = getattr(shown, "__name__", ""), shown.__doc__
        self.wrapped: Method | None = None  # `own` inside the wrappers; None once the learner has another slot

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.own)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (self.wrapped or self.own)(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.wrapped is None:  # only a user's method still holds it, and an export must hold nothing of ours
            return operator.getitem, ((self.own,), 0)
        return super().__reduce_ex__(protocol)


class Patcher:
    """Keeps a slot in the learner for each method that is wrapped."""

    def __init__(self, learn: Learner) -> None:
        self.learn = learn
        self.slots: dict[str, Slot] = {}

    def install(self, names: Iterable[str]) -> None:
        """Put a slot around each of these methods, also around one that the user has set since the last call."""
        learn = self.learn
        for name in names:
            slot, held = self.slots.get(name), vars(learn).get(name)
            stock = partial(getattr(type(learn), name), learn)
            if slot is not None:
                slot.own, slot.wrapped = slot.assigned or stock, None
            if slot is None or held is not slot:
                vars(learn)[name] = self.slots[name] = Slot(held, stock)

    def uninstall(self) -> None:
        """Give the learner back the methods that it had."""
        held = vars(self.learn)
        for name, slot in self.slots.items():
            slot.wrapped = None
            if held.get(name) is slot:
                del held[name]
                held.update({name: slot.assigned} if slot.assigned else {})
        self.slots = {}

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """Show the learner with the methods that it had, inside the block."""
        assigned = {name: slot.assigned for name, slot in self.slots.items() if slot.assigned}
        with without(self.learn, *self.slots), patched(self.learn, **assigned):
            yield

    def is_stock(self, name: str) -> bool:
        """Whether a slot leads to fastai's own method: not one that is overridden, patched or set on the instance."""
        return self.slots[name].assigned is None and is_fastai_function(getattr(type(self.learn), name))
