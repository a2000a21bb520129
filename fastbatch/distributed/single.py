"""Running the user's code with a default process group of one rank, so that its collectives wait for nobody."""

import importlib
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from fastbatch import compat

# Its functions take the default group at the time of import as their default argument. Now there is none to store.
importlib.import_module("torch.distributed.nn")


class CollectiveError(RuntimeError):
    """Code that runs on one rank has called a collective that needs the others."""


class SingleRank:
    """A context in which `group` is the default group, and a collective that needs another rank is an error.

    It notes the calls made of `torch.distributed`.
    """

    def __init__(self, group: Any) -> None:
        self.group = group
        self.calls: set[str] = set()

    @property
    def collectives(self) -> set[str]:
        """The calls that were more than a question about the group."""
        return {name for name in self.calls if not name.startswith("get_")}

    def __enter__(self) -> "SingleRank":
        self._world, dist.group.WORLD = dist.group.WORLD, self.group
        self._check = compat.replace_group_check(self._note)
        return self

    def __exit__(self, *error: Any) -> None:
        compat.replace_group_check(self._check)
        dist.group.WORLD = self._world

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """The real default group again, inside a block."""
        self.__exit__()
        try:
            yield
        finally:
            self.__enter__()

    def _note(self, group: Any) -> bool:
        frame: Any = inspect.currentframe()
        name = frame.f_back.f_code.co_name
        self.calls.add(name)
        used = self.group if group is None else group
        if not name.startswith("get_") and isinstance(used, dist.ProcessGroup) and used.size() > 1:
            raise CollectiveError(
                f"torch.distributed.{name} was called on a stored process group, where each rank works on its own. "
                "Leave out the `group` argument."
            )
        return group is not None and bool(group == dist.GroupMember.NON_GROUP_MEMBER)


class RefuseFunctionalCollectives(TorchFunctionMode):
    """torch's functional collectives are operators, and pass no check that `SingleRank` could see."""

    def __init__(self, own_group: Any = None) -> None:
        super().__init__()
        self.allowed = () if own_group is None else (own_group, own_group.group_name)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d_functional" in str(getattr(func, "__module__", "")):
            names = [arg for arg in args if isinstance(arg, str | dist.ProcessGroup)]
            if not self.allowed or (names and not any(name in self.allowed for name in names)):
                raise CollectiveError(f"{func} was called where each rank works on its own.")
        return func(*args, **(kwargs or {}))


@contextmanager
def no_collectives() -> Iterator[None]:
    """Raise `CollectiveError` at any collective, before it is sent. The world keeps its size, which code may ask."""
    if not dist.is_initialized():
        yield
        return
    with SingleRank(dist.group.WORLD), RefuseFunctionalCollectives():
        yield
