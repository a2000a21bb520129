"""Calling `set_epoch` on a sampler or a stream, unless the user's script does."""

import dis
from numbers import Real
from typing import Any

from torch import Tensor


def set_epoch(obj: Any, epoch: int, told: dict[str, Any]) -> None:
    """Tell `obj` the count of passes, unless the script has been seen to. `told` is the record of the last call.

    Checkpoints store that record, with these keys.
    """
    stored = _epoch_values(obj)
    if told.get("passes") == epoch - 1 and told["epoch"] != stored:
        told["by the script"] = True
    if hasattr(obj, "set_epoch") and "by the script" not in told:
        if epoch or not any(value > 0 for value in stored):  # else it may have been set before the first pass
            obj.set_epoch(epoch)
        told.update(passes=epoch, epoch=_epoch_values(obj))


def unshare_epoch(obj: Any) -> None:
    """Give this process its own copy of an epoch in shared memory, where `datasets` keeps it.

    Ranks that were forked after the stream was made would otherwise all change the same number at once.
    """
    for name in _stored_names(obj):
        if isinstance(value := getattr(obj, name, None), Tensor) and value.is_shared():
            setattr(obj, name, value.clone().share_memory_())


def _stored_names(obj: Any) -> list[str]:
    code = getattr(getattr(obj, "set_epoch", None), "__code__", None)
    return [] if code is None else [i.argval for i in dis.get_instructions(code) if i.opname == "STORE_ATTR"]


def _epoch_values(obj: Any) -> list[float]:
    """Return the numbers that `set_epoch` stores, in `obj` or in a sampler to which it passes the call on."""
    values = (getattr(obj, name, None) for name in ("epoch", *_stored_names(obj)))
    inner = _epoch_values(obj.sampler) if hasattr(obj, "sampler") else []
    return [float(value) for value in values if isinstance(value, Real)] + inner
