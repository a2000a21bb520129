"""Finding a learner's callbacks, losses and transforms, and the arguments that they were built with."""

import inspect
from functools import cache
from typing import Any

from fastai.callback.core import Callback, event
from fastai.callback.mixup import MixHandler
from torch import nn

from fastbatch.data.sources.stock import PIPELINES, transforms, wrapped_function
from fastbatch.utils import packages

#: Arguments that depend on the machine, the rank or the pass, and so may differ in a rerun.
IGNORED_ARGUMENTS = {
    "batch_size",
    "bs",
    "device",
    "local_rank",
    "num_workers",
    "process_group",
    "rank",
    "run",
    "split_idx",
    "training",
    "world_size",
}
#: The events in which a callback can change a step.
STEP_EVENTS = (
    "before_batch", "after_pred", "after_loss", "before_backward", "after_backward", "before_step", "after_step",
)  # fmt: skip


def is_fastai_code(definition: Any) -> bool:
    """Whether a class or function comes from fastai, one of its own libraries, or fastbatch."""
    return packages.package_of(definition) in ("fastai", "fastcore", "fasttransform", "fastbatch")


def is_number(x: Any) -> bool:
    """Whether `x` is a number, or a tuple of numbers such as a size."""
    return type(x) in (bool, int, float) or (isinstance(x, tuple) and len(x) > 0 and all(map(is_number, x)))


@cache
def _constructor_parameters(kind: Any) -> frozenset[str]:
    constructors = (vars(base)["__init__"] for base in kind.__mro__ if inspect.isfunction(vars(base).get("__init__")))
    return frozenset(name for init in constructors for name in inspect.signature(init).parameters) - IGNORED_ARGUMENTS


def constructor_arguments(obj: Any) -> dict[str, Any]:
    """Return the attributes of `obj` that are named like a parameter of its constructor, or of a base class's."""
    kind: Any = type(obj)
    return {name: x for name, x in getattr(obj, "__dict__", {}).items() if name in _constructor_parameters(kind)}


def numeric_arguments(obj: Any) -> dict[str, Any]:
    """Return the constructor arguments of `obj` that are numbers or tuples of numbers."""
    held = constructor_arguments(obj).items()
    return {name: tuple(x) if isinstance(x, tuple) else x for name, x in held if is_number(x)}


def transforms_of(dl: Any) -> list[Any]:
    """Return the item and batch transforms of a loader."""
    return [tfm for stage in PIPELINES if hasattr(dl, stage) for tfm in transforms(getattr(dl, stage))]


def describe_transforms(dl: Any) -> list[str]:
    """Return each transform of a loader as text, such as "Resize(size=(16, 16))"."""
    described = []
    for tfm in transforms_of(dl):
        numbers = ", ".join(f"{name}={value}" for name, value in sorted(numeric_arguments(tfm).items()))
        described.append(f"{getattr(tfm, '__name__', type(tfm).__name__)}({numbers})")
    return described


def unwrapped(tfm: Any) -> Any:
    """Return the function or object that a `Pipeline` has wrapped in the transform `tfm`, or else `tfm`."""
    inner = wrapped_function(tfm)
    inner = tfm if inner is None else inner
    return inner.__self__ if inspect.ismethod(inner) else inner


def loss_of(learn: Any) -> Any:
    """Return the user's loss function, also while MixUp has replaced it."""
    mixer = getattr(learn.loss_func, "__self__", None)
    return mixer.old_lf if isinstance(mixer, MixHandler) else learn.loss_func


def losses(learn: Any) -> dict[str, Any]:
    """Return, by path, the loss function and the one inside it, if it is one of fastai's flattening losses."""
    loss = loss_of(learn)
    return {"loss_func": loss, "loss_func.func": getattr(loss, "func", None)}


def loss_names(learn: Any) -> str:
    """Return the name of the loss function or of its class, and that of the one inside it."""
    held = (loss for loss in losses(learn).values() if loss is not None)
    return " of ".join(str(getattr(loss, "__name__", type(loss).__name__)) for loss in held)


def part_names(learn: Any) -> dict[str, str]:
    """Return what the loss and each layer are. A checkpoint restores their attributes, but cannot replace them."""
    layers = {f"model.{path}".rstrip("."): class_name_of(layer) for path, layer in learn.model.named_modules()}
    return {"loss_func": loss_names(learn), **layers}


def named_callbacks(learn: Any) -> dict[str, Any]:
    """Return each callback under a name that a rerun gives it too, even if others are added or left out."""
    found: dict[str, Any] = {}
    for cb in learn.cbs:
        name = type(cb).__name__
        if type(cb) is Callback:
            name += f"({', '.join(sorted(own for own in vars(cb) if hasattr(event, own)))})"
        namesakes = sum(other.partition("#")[0] == name for other in found)
        found[f"{name}#{namesakes + 1}" if namesakes else name] = cb
    return found


def is_user_callback(cb: Any) -> bool:
    """Whether a callback has code that is neither fastai's nor fastbatch's."""
    return type(cb) is Callback or not is_fastai_code(type(cb))


def has_event(cb: Any, *events: str) -> bool:
    """Whether a callback handles any of these events. Plain `getattr` would be forwarded to the learner."""
    return any(inspect.getattr_static(cb, name, None) is not None for name in events)


def step_callbacks(learn: Any) -> dict[str, Any]:
    """Return, by name, the user's callbacks that take part in a training step, and so may change what is learned."""
    named = named_callbacks(learn).items()
    return {name: cb for name, cb in named if is_user_callback(cb) and cb.run_train and has_event(cb, *STEP_EVENTS)}


def optimizers(learn: Any) -> list[Any]:
    """Return the learner's optimizer, and then those that it wraps, as `Lookahead` does."""
    found = [learn.opt]
    while (inner := vars(found[-1]).get("opt")) is not None:
        found.append(inner)
    return found


def class_name_of(obj: Any) -> str:
    """Return the name of the class of `obj`, or of the class that a lazy layer will have."""
    return (getattr(type(obj), "cls_to_become", None) or type(obj)).__name__


def is_transform_name(name: str) -> bool:
    """Whether a dataset holds a transform under this name, as those of torchvision do."""
    return "transform" in name or name.startswith("aug")


def has_state_dict(cb: Any) -> bool:
    """Whether an object defines `state_dict` and `load_state_dict`, and so says itself what its state is."""
    methods = [inspect.getattr_static(cb, name, None) for name in ("state_dict", "load_state_dict")]
    return all(methods) and methods[0] is not nn.Module.state_dict
