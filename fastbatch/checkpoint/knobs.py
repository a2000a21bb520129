"""The plain settings of datasets, transforms and layers, which callbacks turn as a fit goes on."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from fastbatch.data.sources.stock import PIPELINES, transforms


def _is_number(x: Any) -> bool:
    return type(x) in (bool, int, float) or (isinstance(x, tuple) and len(x) > 0 and all(map(_is_number, x)))


def _numbers(obj: Any, names: Any = None) -> dict[str, Any]:
    held = getattr(obj, "__dict__", {}).items()
    return {
        k: tuple(v) if isinstance(v, tuple) else v for k, v in held if _is_number(v) and (names is None or k in names)
    }


def arguments(obj: Any) -> dict[str, Any]:
    """The numbers that `obj` keeps under the names of its constructor's parameters, and not its scratch values."""
    return _numbers(obj, inspect.signature(type(obj).__init__).parameters)


def _transforms(dl: Any) -> list[Any]:
    return [tfm for stage in PIPELINES if hasattr(dl, stage) for tfm in transforms(getattr(dl, stage))]


def describe_transforms(dl: Any) -> list[str]:
    """Each item and batch transform of a loader, with its numbers."""
    settings = ((tfm, ", ".join(f"{k}={v}" for k, v in sorted(arguments(tfm).items()))) for tfm in _transforms(dl))
    return [f"{getattr(tfm, '__name__', type(tfm).__name__)}({numbers})" for tfm, numbers in settings]


def _owners(learn: Any) -> Iterator[tuple[str, Any, dict[str, Any]]]:
    for i, dl in enumerate(learn.dls.loaders):
        dataset = getattr(dl, "dataset", None)
        yield f"loader {i} dataset", dataset, _numbers(dataset)
        yield from ((f"loader {i} transform {j}", tfm, arguments(tfm)) for j, tfm in enumerate(_transforms(dl)))
    yield from ((f"layer {name}", module, _numbers(module, ["p"])) for name, module in learn.model.named_modules())


def read(learn: Any) -> dict[str, dict[str, Any]]:
    """All settings, by owner."""
    return {place: numbers for place, _, numbers in _owners(learn) if numbers}


def turned(learn: Any, since: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    """The settings that have changed since an earlier `read`."""
    changes = {
        place: {name: value for name, value in numbers.items() if since.get(place, {}).get(name, value) != value}
        for place, numbers in read(learn).items()
    }
    return {place: numbers for place, numbers in changes.items() if numbers}


def turn(learn: Any, changes: Mapping[str, Mapping[str, Any]]) -> None:
    """Make the changes that `turned` found."""
    for place, owner, numbers in _owners(learn):
        for name, value in changes.get(place, {}).items():
            if name in numbers:
                old = getattr(owner, name)
                setattr(
                    owner, name, type(old)(value) if isinstance(old, tuple) and not hasattr(old, "_fields") else value
                )
