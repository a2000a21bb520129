"""Running the user's code with a default process group of one rank, so that its collectives wait for nobody."""

import importlib
import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from fastbatch import compat

# This module's functions store the default group of the time of import as a default argument, which `SingleRank` could
# not replace. Imported now, before there is a group, they store None.
importlib.import_module("torch.distributed.nn")


class CollectiveError(RuntimeError):
    """Code that runs on one rank has called a collective that needs the others."""


class SingleRank:
    """A context in which `group` is the default group, and a collective that needs another rank is an error.

    `calls` collects the names of the `torch.distributed` functions that were called inside it. Calls on the `allowed`
    groups, or on all groups if that is None, go through unnoticed.
    """

    def __init__(self, group: Any, allowed: Sequence[Any] | None = ()) -> None:
        self.group, self.allowed = group, allowed
        self.calls: set[str] = set()

    @property
    def collectives(self) -> set[str]:
        """The `calls` that communicate, as opposed to questions such as `get_rank`."""
        return {name for name in self.calls if not name.startswith("get_")}

    def __enter__(self) -> "SingleRank":
        self._real_group, dist.group.WORLD = dist.group.WORLD, self.group
        self._real_check = compat.replace_group_check(self._check_group)
        return self

    def __exit__(self, *error: Any) -> None:
        compat.replace_group_check(self._real_check)
        dist.group.WORLD = self._real_group

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Put the real default group back inside the block."""
        self.__exit__()
        try:
            yield
        finally:
            self.__enter__()

    def _check_group(self, group: Any) -> bool:
        """Replace torch's test of whether this rank is outside `group`, with which each of its calls starts."""
        if self.allowed is None or any(group is each for each in self.allowed):
            return False
        frame: Any = inspect.currentframe()
        name = frame.f_back.f_code.co_name
        self.calls.add(name)
        used = self.group if group is None else group
        if not name.startswith("get_") and isinstance(used, dist.ProcessGroup) and used.size() > 1:
            advice = "Take the call out." if used is self.group else "Leave out the `group` argument."
            raise CollectiveError(f"torch.distributed.{name} was called where each rank has a whole batch. {advice}")
        return group is not None and bool(group == dist.GroupMember.NON_GROUP_MEMBER)


class RefuseFunctionalCollectives(TorchFunctionMode):
    """A context that refuses torch's functional collectives, except on `own_group`.

    They are operators, and do not pass the check through which `SingleRank` sees the other collectives.
    """

    def __init__(self, own_group: Any = None) -> None:
        super().__init__()
        self.allowed = () if own_group is None else (own_group, own_group.group_name)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d_functional" in str(getattr(func, "__module__", "")):
            groups = [arg for arg in args if isinstance(arg, str | dist.ProcessGroup)]
            if not self.allowed or (groups and not any(group in self.allowed for group in groups)):
                raise CollectiveError(f"{func} was called where each rank has a whole batch.")
        return func(*args, **(kwargs or {}))
