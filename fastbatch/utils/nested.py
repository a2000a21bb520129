"""Working on batches and predictions of any structure: tensors inside tuples, lists, dicts and dataclasses."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from copy import copy
from typing import Any

import numpy as np
import torch
from fastcore.foundation import L
from torch import Tensor

from fastbatch.utils.tensors import as_double, strip_subclass, with_type


def children(x: Any) -> list[Any] | None:
    """Return what a container holds, or None if `x` is none."""
    if isinstance(x, Mapping):
        return list(x.values())
    if isinstance(x, tuple | list | L):
        return list(x)
    if dataclasses.is_dataclass(x) and not isinstance(x, type):
        return [getattr(x, field.name) for field in dataclasses.fields(x)]
    return None


def rebuild(x: Any, held: list[Any]) -> Any:
    """Return a container of the type of `x` whose children are `held`."""
    if isinstance(x, Mapping):
        mapping = copy(x) if isinstance(x, MutableMapping) else {}
        for key, child in zip(x, held, strict=True):
            mapping[key] = child
        return mapping
    if isinstance(x, tuple | list | L):
        return type(x)(*held) if hasattr(x, "_fields") else type(x)(held)
    result = copy(x)
    for field, child in zip(dataclasses.fields(x), held, strict=True):
        object.__setattr__(result, field.name, child)
    return result


def map_tensors(f: Callable[[Tensor], Any], x: Any) -> Any:
    """Return `x` with `f` applied to each tensor in it."""
    if isinstance(x, Tensor):
        return f(x)
    held = children(x)
    return x if held is None else rebuild(x, [map_tensors(f, child) for child in held])


def tensors(x: Any) -> Iterator[Tensor]:
    """Yield each tensor in `x`."""
    if isinstance(x, Tensor):
        yield x
    else:
        for child in children(x) or ():
            yield from tensors(child)


def map_leaves(f: Callable[[Any], Any], x: Any) -> Any:
    """Return `x` with `f` applied to all in it that is no container."""
    held = children(x)
    return f(x) if held is None else rebuild(x, [map_leaves(f, child) for child in held])


def detached(x: Any) -> Any:
    """Return `x` on the CPU and without its graph, in storage of its own size, so that it is cheap to send."""
    return map_tensors(lambda t: t.detach().to("cpu", copy=True), x)


def is_column(x: Any) -> bool:
    """Whether `x` holds one plain value per item, as torch collates strings."""
    return isinstance(x, tuple | list | L) and len(x) > 0 and all(isinstance(o, str | bytes | int | float) for o in x)


def count_rows(x: Any) -> int | None:
    """Return the number of items in a batch, or None if nothing in it has rows."""
    if isinstance(x, Tensor | np.ndarray):
        return int(x.shape[0]) if x.ndim else None
    if is_column(x):
        return len(x)
    return next((n for child in children(x) or () if (n := count_rows(child)) is not None), None)


def _has_rows(x: Any, n: int) -> bool:
    """Whether something in `x` has an entry for each of `n` items."""
    if isinstance(x, Tensor | np.ndarray):
        return x.ndim > 0 and x.shape[0] == n
    return is_item_list(x, n) or any(_has_rows(child, n) for child in children(x) or ())


def is_item_list(x: Any, n: int) -> bool:
    """Whether `x` lists something for each of `n` items, such as its boxes, and not `n` parts of a batch."""
    return isinstance(x, tuple | list | L) and len(x) == n and (is_column(x) or any(count_rows(o) != n for o in x))


def count_items(parts: Sequence[Any], expected: int | None = None) -> int:
    """Return the number of items in a batch whose inputs and targets are `parts`: `expected`, if the shapes allow."""
    return expected if expected and any(_has_rows(part, expected) for part in parts) else count_rows(parts) or 0


def can_take_rows(parts: Sequence[Any], of: int) -> bool:
    """Whether each of the inputs and targets in `parts` is a scalar, or has an entry for each `of` so many items."""
    return all(count_rows(part) is None or _has_rows(part, of) for part in parts)


def is_by_rows(x: Any, n: int) -> bool:
    """Whether all that `x` holds, but for None, has a row or a plain value for each of `n` items."""
    if isinstance(x, Tensor | np.ndarray) or is_column(x):
        return count_rows(x) == n
    held = children(x)
    return x is None if held is None else all(is_by_rows(child, n) for child in held)


def take_rows(batch: Any, rows: slice, of: int, cut: Callable[[Tensor], Tensor] | None = None) -> Any:
    """Return some `rows` of a batch `of` so many items. What has no row per item, like a shared mask, stays whole.

    `cut` takes over the tensors, other than those in a list with an entry for each item.
    """

    if isinstance(batch, Tensor) and cut is not None:
        return cut(batch)
    if isinstance(batch, Tensor | np.ndarray):
        return batch[rows] if _has_rows(batch, of) else batch
    held = children(batch)
    taken = [x[rows] if is_item_list(x, of) else take_rows(x, rows, of, cut) for x in held or ()]
    return batch if held is None else rebuild(batch, taken)


def slice_of(batch: Any, rows: slice, of: int) -> Any:
    """Return a copy of some `rows` of a batch `of` so many items, or None if a column has no row for each item."""
    columns = children(batch)
    if columns is None or any(count_items([column], of) != of for column in columns if column is not None):
        return None
    return map_tensors(lambda t: with_type(strip_subclass(t).clone(), type(t), vars(t)), take_rows(batch, rows, of))


def join_rows(parts: Sequence[Any], sizes: Sequence[int] = ()) -> Any:
    """Join `parts` of a batch, undoing `take_rows`. Scalars are averaged, and different widths raise `ValueError`.

    A list with an entry for each item, such as its boxes, is recognised only if the `sizes` of the parts are given.
    """
    first = parts[0]
    if len(parts) == 1 or (isinstance(first, Tensor) and all(part is first for part in parts)):
        return first  # what has no row for each item was left whole
    if isinstance(first, Tensor | np.ndarray) and len({tuple(part.shape[1:]) for part in parts}) > 1:
        raise ValueError(f"Cannot join parts of shapes {[tuple(part.shape) for part in parts]}.")
    if isinstance(first, Tensor) and not first.ndim:
        return as_double(torch.stack(list(parts))).mean().to(first.dtype).to(first.device)
    if isinstance(first, Tensor):
        return torch.cat(list(parts))
    if isinstance(first, np.ndarray):
        return np.concatenate(parts)
    listed = isinstance(first, list) and [len(part) for part in parts] == list(sizes)
    if is_column(first) or (listed and any(map(is_item_list, parts, sizes))):
        return type(first)([value for part in parts for value in part])
    if children(first) is None:
        return first
    columns = zip(*(children(part) or () for part in parts), strict=True)
    return rebuild(first, [join_rows(column, sizes) for column in columns])
