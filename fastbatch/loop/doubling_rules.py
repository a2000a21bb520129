"""Whether a learner may run two validation batches as one. In any doubt it may not, which costs only speed.

The loss and the metrics are given their half of the inputs, predictions and targets, and of nothing else. So they must
not be able to read what the model, a hook or a callback keeps of the whole batch, as a VAE's loss reads `model.mu`.
"""

from functools import partial
from numbers import Number
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from fastai.callback.core import Callback
from fastai.learner import AvgMetric, Learner
from fastai.metrics import LossMetric
from torch import nn

from fastbatch.checkpoint.state.owners import MODULE_INTERNALS
from fastbatch.step.handlers import Handlers
from fastbatch.step.known_losses import has_sum_reduction, is_library_loss
from fastbatch.step.micro_batches import is_stateful
from fastbatch.utils.introspection import closure_values, global_names
from fastbatch.utils.packages import is_user_package, package_of


def may_run_as_one(learn: Learner) -> bool:
    """Whether a doubled batch, with its loss and metrics computed by halves, gives what two batches would."""
    loss, events = learn.loss_func, Handlers(learn, training=False).events
    is_known = is_library_loss(loss) or hasattr(loss, "loss_by_rows")
    # A callback may add a term to the loss, or add up `learn.loss`, which for both halves is their mean.
    handles_loss = "after_loss" in events or ("after_batch" in events and (not is_known or has_sum_reduction(loss)))
    if handles_loss or is_stateful(learn.model):  # in which each row goes on from the same row of the batch before
        return False
    seen: set[int] = set()
    return (is_known or _stands_alone(loss, seen)) and all(_is_plain_metric(each, seen) for each in learn.metrics)


def masks_padding(model: Any) -> bool:
    """Whether the model is known to give the same outputs however far fastai or transformers pad its inputs."""
    return package_of(type(model)) in ("fastai", "transformers", "peft")


def _is_plain_metric(metric: Any, seen: set[int]) -> bool:
    """Whether `metric` reads only the predictions and targets. One of the user's own class is handed the learner."""
    if package_of(type(metric)) != "fastai" or type(metric) is LossMetric:
        return False
    return type(metric) is not AvgMetric or _stands_alone(metric.func, seen)


def _stands_alone(x: Any, seen: set[int]) -> bool:
    """Whether `x` is made of code and constants, and so holds no tensor, list, dict, layer with weights or learner."""
    if x is None or isinstance(x, Number | str | BuiltinFunctionType) or id(x) in seen:
        return True
    seen.add(id(x))
    parts = _parts(x)
    return parts is not None and all(_stands_alone(part, seen) for part in parts)


def _parts(x: Any) -> list[Any] | None:
    if isinstance(x, ModuleType):
        return None if is_user_package(x.__name__.partition(".")[0]) else []
    if isinstance(x, type):
        methods = [member for member in vars(x).values() if type(member) is FunctionType]
        return [*methods, *x.__bases__] if is_user_package(package_of(x)) else []
    if type(x) is FunctionType:
        names = global_names(x.__code__) if is_user_package(package_of(x)) else ()
        return [x.__defaults__, *closure_values(x), *map(x.__globals__.get, names)]
    if type(x) is partial:
        return [x.func, x.args, *x.keywords.values()]
    if type(x) is tuple:
        return list(x)
    if is_library_loss(x):
        return []
    if not callable(x) or not hasattr(x, "__dict__") or isinstance(x, Learner | Callback):
        return None
    held = [*x.children(), *x.parameters(), *x.buffers()] if isinstance(x, nn.Module) else []
    bound = getattr(x, "__self__", None), getattr(x, "__func__", None)
    return [type(x), *bound, *held, *(value for name, value in vars(x).items() if name not in MODULE_INTERNALS)]
