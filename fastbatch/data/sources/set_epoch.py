"""Calling `set_epoch` on a sampler or a stream, until the user's script does."""

import operator
from contextvars import ContextVar
from functools import partial
from numbers import Real
from typing import Any
from weakref import WeakSet

from torch import Tensor

_BY_THE_SCRIPT = "by the script"
_called: "WeakSet[_Noted]" = WeakSet()
_is_our_call = ContextVar("is_our_call", default=False)


class _Noted(partial[Any]):
    """Stands in for the `set_epoch` of one object, since a call that repeats the stored epoch leaves no other trace."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not _is_our_call.get():
            _called.add(self)
        return super().__call__(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self.func,), 0)  # a pickle holds the method itself


def note_calls(obj: Any) -> bool:
    """From now on, note the script's calls to `set_epoch` of `obj` or of a sampler in it. Return if there was one."""
    if hasattr(obj, "set_epoch") and hasattr(obj, "__dict__") and type(obj.set_epoch) is not _Noted:
        vars(obj)["set_epoch"] = _Noted(obj.set_epoch)
    inner = hasattr(obj, "sampler") and note_calls(obj.sampler)
    return inner or getattr(obj, "set_epoch", None) in _called


def set_epoch(obj: Any, epoch: int, told: dict[str, Any]) -> None:
    """Tell `obj` the count of passes, unless the script has ever set its epoch. `told` is the record of the last call.

    Checkpoints store that record, with these keys.
    """
    if not hasattr(obj, "set_epoch"):
        return
    stored, is_first = _stored_epoch(obj), not told and not epoch
    assigned = told.get("passes") == epoch - 1 and stored and told["epoch"][:1] != stored
    if note_calls(obj) or assigned or (is_first and any(value > 0 for value in stored)):
        told[_BY_THE_SCRIPT] = True
    if _BY_THE_SCRIPT in told:
        return
    before, token = dict(getattr(obj, "__dict__", {})), _is_our_call.set(True)
    try:
        obj.set_epoch(epoch)
    finally:
        _is_our_call.reset(token)
    if is_first and any(type(old) is int and old > 0 and vars(obj).get(key) == 0 for key, old in before.items()):
        vars(obj).update(before)  # the script had set it before its calls were noted, under another name than `epoch`
        told[_BY_THE_SCRIPT] = True
    told.update(passes=epoch, epoch=_stored_epoch(obj))


def _stored_epoch(obj: Any) -> list[float]:
    """Return the attribute `epoch` in a list, if there is one. A script may assign it, or have set it earlier."""
    return [float(obj.epoch)] if isinstance(getattr(obj, "epoch", None), Real) else []


def unshare_epoch(obj: Any) -> None:
    """Give this process its own copy of an epoch in shared memory, where `datasets` keeps it.

    Ranks that were forked after the stream was made would otherwise all change the same number at once.
    """
    for name, value in list(getattr(obj, "__dict__", {}).items()):
        if "epoch" in name and isinstance(value, Tensor) and value.is_shared():
            setattr(obj, name, value.clone().share_memory_())
