"""Joining the slices or micro-batches of a batch, or of a model's output, into what one pass would have given."""

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from numbers import Number
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from fastcore.foundation import L
from torch import Tensor, nn

from fastbatch.step.way import DECLARE
from fastbatch.utils import nested
from fastbatch.utils.tensors import strip_subclass, subclass_of, with_type

_PLAIN = (type(None), Number, str, bytes, Enum, np.ndarray, np.generic)


class Origin(Enum):
    """What has made a value. That tells what a list is that happens to be as long as its part of the batch."""

    STACKED = auto()  # the default collate function: it lists fields, unless it holds text
    COLLATED = auto()  # another one: it lists the items
    MODEL = auto()  # it lists outputs, unless its entries are alike and have no row for each item


class _Weights(NamedTuple):
    """A parameter that the model returns, such as prototypes. They may be as many as a part has items."""

    tensor: Tensor


class Unusable:
    """Takes the place of a value that could not be kept. Only its use is an error, which says `why`."""

    def __init__(self, why: str) -> None:
        self._why = why

    def __repr__(self) -> str:
        return f"<{self._why}>"

    def _refuse(self, *args: Any) -> NoReturn:
        raise ValueError(self._why)

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __pow__ = _refuse
    __neg__ = __bool__ = __float__ = __len__ = __getitem__ = __lt__ = __gt__ = _refuse

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> bool:
        if func is not torch.is_floating_point:  # which `MixedPrecision` asks of every output
            nested.map_leaves(lambda leaf: isinstance(leaf, cls) and leaf._refuse(), (args, kwargs))
        return False


def _not_joined(what: str) -> Unusable:
    return Unusable(
        f"The parts of this batch cannot be joined, so its loss needs LossWeightCallback. The model's output or the "
        f"batch holds {what}, with no row for each item, or with rows of different shapes. {DECLARE}"
    )


def sendable(x: Any, rows: int, origin: Origin) -> Any:
    """Return `x` without the objects that `join` could not join, such as a cache. They may be large."""
    if isinstance(x, nn.Parameter):
        return _Weights(x)
    if isinstance(x, (Tensor, Unusable, *_PLAIN)) or _lists_items([x], [rows], origin):
        return x
    children = nested.children(x)
    if children is None:
        return _not_joined(f"a {type(x).__name__}")
    return nested.rebuild(x, [sendable(child, rows, origin) for child in children])


def _lists_items(parts: Sequence[Any], sizes: Sequence[int], origin: Origin) -> bool:
    """Whether each of `parts` has an entry for each of its items."""
    kinds = list if origin is Origin.MODEL else list | tuple | L
    if not all(isinstance(part, kinds) and len(part) == n for part, n in zip(parts, sizes, strict=True)):
        return False
    if origin is Origin.MODEL and len({type(entry) for part in parts for entry in part}) > 1:
        return False
    return origin is Origin.COLLATED or any(map(nested.is_item_list, parts, sizes))


def join(parts: Sequence[Any], sizes: Sequence[int], like: Any, origin: Origin) -> Any:
    """Return the whole of which `parts` are slices of these `sizes`, with the types that this rank's, `like`, has.

    What all parts have alike, such as a learned scale, is kept once.
    """
    if unusable := [part for part in parts if isinstance(part, Unusable)]:
        return unusable[0]
    if isinstance(like, _Weights):
        return torch.stack([part.tensor for part in parts]).mean(0)
    if isinstance(like, Tensor) and all(isinstance(part, Tensor) for part in parts):
        return _join_tensors(list(map(strip_subclass, parts)), sizes, like)
    if origin is Origin.MODEL and not any(True for _ in nested.tensors(parts)) and _are_equal(parts):
        return parts[0]
    if _lists_items(parts, sizes, origin):
        return type(parts[0])([entry for part in parts for entry in part])
    if all(isinstance(part, np.ndarray) and part.shape[:1] == (n,) for part, n in zip(parts, sizes, strict=True)):
        return np.concatenate(parts)
    if len({_layout(part) for part in (*parts, like)}) == 1 and (own := nested.children(like)) is not None:
        columns = zip(own, *(nested.children(part) or () for part in parts), strict=True)
        return nested.rebuild(like, [join(column, sizes, first, origin) for first, *column in columns])
    is_shared = all(isinstance(part, _PLAIN) for part in parts) and _are_equal(parts)
    return parts[0] if is_shared else _not_joined(f"a {type(like).__name__}")


def _are_equal(parts: Sequence[Any]) -> bool:
    as_lists = [nested.map_leaves(lambda x: x.tolist() if isinstance(x, np.ndarray) else x, part) for part in parts]
    return all(part == as_lists[0] for part in as_lists)


def _layout(x: Any) -> Any:
    children = nested.children(x)
    return tuple(x) if isinstance(x, Mapping) else None if children is None else len(children)


def _join_tensors(parts: list[Tensor], sizes: Sequence[int], like: Tensor) -> Any:
    first, others = parts[0], parts[1:]
    if all(part.shape == (n, *first.shape[1:]) for part, n in zip(parts, sizes, strict=True)):
        whole = torch.cat(parts)
    elif all(map(first.equal, others)):
        whole = torch.stack(parts).mean(0) if first.requires_grad else first
    else:
        return _not_joined(f"a tensor of the shapes {[tuple(part.shape) for part in parts[:3]]}")
    return with_type(whole, subclass_of(like), vars(like))
