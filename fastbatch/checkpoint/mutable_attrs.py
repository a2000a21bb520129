"""The plain settings of datasets, transforms, layers and losses, which callbacks turn as a fit goes on."""

import inspect
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from fastai.callback.mixup import MixHandler

from fastbatch.data.sources.stock import PIPELINES, transforms

#: Arguments that follow the machine, the rank or the pass.
_CIRCUMSTANCES = {"batch_size", "bs", "device", "process_group", "split_idx", "training"}


def is_number(x: Any) -> bool:
    """Whether `x` is a number, or a tuple of them such as a size."""
    return type(x) in (bool, int, float) or (isinstance(x, tuple) and len(x) > 0 and all(map(is_number, x)))


def _numbers(obj: Any, names: Any = None) -> dict[str, Any]:
    held = getattr(obj, "__dict__", {}).items()
    return {
        k: tuple(v) if isinstance(v, tuple) else v for k, v in held if is_number(v) and (names is None or k in names)
    }


@cache
def _parameters(kind: Any) -> frozenset[str]:
    """Of the constructors of a class and its bases."""
    constructors = (vars(base)["__init__"] for base in kind.__mro__ if inspect.isfunction(vars(base).get("__init__")))
    return frozenset(name for init in constructors for name in inspect.signature(init).parameters) - _CIRCUMSTANCES


def constructor_arguments(obj: Any) -> dict[str, Any]:
    """What `obj` keeps under the names of its constructors' parameters, and not its scratch values."""
    kind: Any = type(obj)
    return {name: value for name, value in getattr(obj, "__dict__", {}).items() if name in _parameters(kind)}


def arguments(obj: Any) -> dict[str, Any]:
    """The numbers among those."""
    kind: Any = type(obj)
    return _numbers(obj, _parameters(kind))


def transforms_of(dl: Any) -> list[Any]:
    """The item and batch transforms of a loader."""
    return [tfm for stage in PIPELINES if hasattr(dl, stage) for tfm in transforms(getattr(dl, stage))]


def describe_transforms(dl: Any) -> list[str]:
    """Each item and batch transform of a loader, with its numbers."""
    settings = ((tfm, ", ".join(f"{k}={v}" for k, v in sorted(arguments(tfm).items()))) for tfm in transforms_of(dl))
    return [f"{getattr(tfm, '__name__', type(tfm).__name__)}({numbers})" for tfm, numbers in settings]


def loss_of(learn: Any) -> Any:
    """The loss function, also while MixUp stands in for it."""
    mixer = getattr(learn.loss_func, "__self__", None)
    return mixer.old_lf if isinstance(mixer, MixHandler) else learn.loss_func


def losses(learn: Any) -> list[tuple[str, Any]]:
    """The loss function, and the one that fastai's flattening losses wrap."""
    loss = loss_of(learn)
    return [("loss_func", loss), ("loss_func.func", getattr(loss, "func", None))]


def _owners(learn: Any) -> Iterator[tuple[str, Any, dict[str, Any]]]:
    for i, dl in enumerate(learn.dls.loaders):
        dataset = getattr(dl, "dataset", None)
        yield f"loader {i} dataset", dataset, _numbers(dataset)
        yield from ((f"loader {i} transform {j}", tfm, arguments(tfm)) for j, tfm in enumerate(transforms_of(dl)))
    yield from ((f"layer {name}", module, arguments(module)) for name, module in learn.model.named_modules())
    yield from ((place, loss, arguments(loss)) for place, loss in losses(learn))


def turn(learn: Any, changes: Mapping[str, Mapping[str, Any]]) -> None:
    """Make the changes that a checkpoint of format 1 has recorded."""
    for place, owner, numbers in _owners(learn):
        for name, value in changes.get(place, {}).items():
            if name in numbers:
                old = getattr(owner, name)
                setattr(
                    owner, name, type(old)(value) if isinstance(old, tuple) and not hasattr(old, "_fields") else value
                )
