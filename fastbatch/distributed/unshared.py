"""Noticing a fit that a rank of `launch` runs without sharing it."""

import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any

from fastai.learner import Learner
from fastcore.foundation import L
from torch.nn.parallel import DistributedDataParallel

from fastbatch.distributed.local import is_local

#: By name, since this layer cannot import them. `lr_find` is meant to run on each rank when there is no callback.
_ACCOUNTED_FOR = {"DDPCallback", "DistributedTrainer", "LRFinder"}


def message(world: int) -> str:
    """The text of the warning."""
    return (
        f"launch started {world} ranks, but a fit had no DDPCallback, so each rank does all the work on a model of its "
        "own. Add DDPCallback() to the learner's cbs. If each rank is meant to fit alone, put the fit in local_only()."
    )


def warn_of_unshared_fits(world: int, then: Callable[[], None]) -> None:
    """For good, so only for a process that `launch` has started. The first such fit warns, and calls `then`."""
    fit, warned = Learner.fit, False

    @wraps(fit)
    def checked(learn: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal warned
        cbs = [*learn.cbs, *L(kwargs.get("cbs", args[3] if len(args) > 3 else None))]
        names = {kind.__name__ for cb in cbs for kind in (cb if isinstance(cb, type) else type(cb)).__mro__}
        if not (warned or is_local() or names & _ACCOUNTED_FOR or isinstance(learn.model, DistributedDataParallel)):
            warned = True
            warnings.warn(message(world), stacklevel=2)
            then()
        return fit(learn, *args, **kwargs)

    Learner.fit = checked
