"""What fastai does by itself once `WORLD_SIZE` is set, which suits only its own `distrib_ctx`."""

import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from typing import Any

import fastai.learner
import fastai.torch_core
from fastai.callback.schedule import LRFinder
from fastai.torch_core import maybe_gather

from fastbatch.distributed.local import local_only
from fastbatch.utils.patches import patched


def in_distrib_ctx(learn: Any) -> bool:
    """Whether fastai's own distributed training is on. By name, since importing it needs Accelerate."""
    return any(type(cb).__name__ == "DistributedTrainer" for cb in learn.cbs)


def _running_learner() -> Any:
    frame = inspect.currentframe()
    while frame is not None:
        owner = frame.f_locals.get("self") if frame.f_globals is vars(fastai.learner) else None
        if isinstance(owner, fastai.learner.Learner):
            return owner
        frame = frame.f_back
    return None


def _gather_for_distrib_ctx(x: Any, axis: int = 0) -> Any:
    learn = _running_learner() if "fastai.distributed" in sys.modules else None
    return maybe_gather(x, axis) if learn is not None and in_distrib_ctx(learn) else x


def stop_gathers() -> None:
    """For good. Each `to_detach` is an `all_gather`, so a learner that is not sharded would get every row W times."""
    fastai.torch_core.maybe_gather = _gather_for_distrib_ctx


def no_gathers() -> AbstractContextManager[None]:
    """As `stop_gathers`, inside a block."""
    return patched(fastai.torch_core, maybe_gather=_gather_for_distrib_ctx)


def replace_barrier(wait: Callable[[], Any]) -> None:
    """Have `distrib_barrier`, with which `load_learner` starts, call `wait`, wherever it has been imported."""
    old = fastai.torch_core.distrib_barrier

    def distrib_barrier() -> None:
        if fastai.torch_core.num_distrib() > 1:
            wait()

    for module in list(sys.modules.values()):
        if (names := getattr(module, "__dict__", {})).get("distrib_barrier") is old:
            names["distrib_barrier"] = distrib_barrier


def _on_each_rank(event: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @wraps(event)
    def locally(finder: Any) -> Any:
        with nullcontext() if in_distrib_ctx(finder.learn) else local_only():
            return event(finder)

    return locally


# `lr_find` saves the model and loads it again. fastai saves on rank 0 only, and would leave the others diverged.
LRFinder.before_fit, LRFinder.after_fit = _on_each_rank(LRFinder.before_fit), _on_each_rank(LRFinder.after_fit)
