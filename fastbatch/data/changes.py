"""Scanning a dataset and its transforms, so that no worker or cache goes on serving them after they have changed.

A scan can show that something has changed. It shows that nothing has only if it is `complete`; otherwise the caller
must do what is right in any case, such as starting new workers.
"""

import array
import datetime
import enum
import marshal
import operator
import re
import types
import zlib
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from decimal import Decimal
from functools import cache
from itertools import chain, groupby
from pathlib import PurePath
from typing import Any

import numpy as np
import pandas as pd
import torch
from fastai.callback.core import Callback
from fastai.learner import Learner

from fastbatch import compat
from fastbatch.data import code_reads
from fastbatch.utils import packages, rng
from fastbatch.utils.introspection import slot_names
from fastbatch.utils.tensors import strip_subclass

#: Limits on the work of a scan, in members of lists. A million of them take about 0.2 s.
QUICK, THOROUGH = 500_000, 20_000_000
_OBJECT_COST = 30  # of any other object
_BYTES_PER_MEMBER = 200  # of an array
_SAMPLED = 1024  # values of an array that is over the limit
_SHORT = 16  # members of a collection that is not worth recognising when it is met again
_DEPTH = 64

_COLLECTIONS = (list, tuple, set, frozenset, deque, dict)
_KNOWN_BY_REPR = (
    *(range, slice, Decimal, datetime.date, datetime.timedelta, enum.Enum, operator.itemgetter, operator.attrgetter),
    *(np.dtype, np.ufunc, torch.dtype, torch.device, torch.layout, torch.memory_format, types.EllipsisType),
)
_CONSTANT = (
    *(re.Pattern, types.CodeType, types.GenericAlias, types.UnionType, type(np.concatenate)),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.MethodDescriptorType, types.WrapperDescriptorType),
)
#: Packages whose objects change by themselves or are very large, and decide nothing about an item.
_CONSTANT_PACKAGES = frozenset({"beartype", "inspect", "logging", "spacy", "typing"})
#: What fastai's transforms note down during one call.
_SCRATCH = frozenset({"do", "pcts", "tl", "cp_size", "orig_sz", "final_size", "max_len", "sz", "o2i", "k"})
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8  # CPython's flags


class Memo(dict[Any, Any]):
    """Results that an object keeps for speed, and that do not count as a change."""


class Scan:
    """What was found in an object and in all that it refers to, within a `limit` on the work.

    With `longest`, collections and arrays of more members than that are passed over.
    """

    def __init__(self, obj: Any, limit: int = QUICK, longest: int | None = None, ignored: Sequence[Any] = ()) -> None:
        self.complete = True  # every change within this process would alter the signature
        self.reach = code_reads.Reach()
        self.generators: list[Any] = []  # random generators other than the global ones; their state is not compared
        self._left, self._longest = limit, limit if longest is None else longest
        self._marks: list[Any] = []
        # The objects are held, so that no id is reused during the scan.
        self._seen: dict[int, tuple[int, Any]] = {id(each): (-1, each) for each in ignored}
        level = [obj]
        for _ in range(_DEPTH):
            if not (level := self._level(level)):
                break
        self.complete &= not level and not self.reach.unseen_state
        self.signature = hash(tuple(self._marks))  # comparable within one process only
        del self._marks, self._seen

    @property
    def conclusive(self) -> bool:
        """Whether the same signature, and the same files, mean the same items."""
        return self.complete and not self.reach.outside_world

    def _level(self, values: list[Any]) -> list[Any]:
        """Mark `values`, all of one type at a time since that is fast, and return the objects behind them."""
        groups: dict[type, list[Any]] = defaultdict(list)
        for kind, run in groupby(values, type):
            self._marks += kind, len(groups[kind])
            groups[kind] += run
        behind = []
        for kind, group in groups.items():
            if (mark := _mark_scalars(kind, group)) is not None:
                self._marks.append(mark)
            elif kind in _COLLECTIONS:
                behind += self._members(kind, group)
            elif self._afford(len(group), _OBJECT_COST):
                new = filter(self._is_new, group)
                behind += self._tensors(new) if issubclass(kind, torch.Tensor) else self._open_all(new)
        return behind

    def _afford(self, count: int, cost: float = 1, single: bool = False) -> bool:
        """Charge for `count` things, or note that they are passed over."""
        fits = count * cost <= self._left and not (single and count > self._longest)
        self._left -= int(count * cost) * fits
        self.complete &= fits
        return fits

    def _is_new(self, obj: Any) -> bool:
        if id(obj) in self._seen:  # which one it is counts: a dataset may switch between transforms that it holds
            self._marks.append(self._seen[id(obj)][0])
            return False
        self._seen[id(obj)] = len(self._seen), obj
        return True

    def _members(self, kind: Any, group: list[Any]) -> list[Any]:
        """Of collections that are instances of the built-in `kind`."""
        sizes = tuple(map(kind.__len__, group))
        self._marks.append(hash(sizes))
        opened, long = group, []
        if max(sizes) > _SHORT:
            opened = [each for each, size in zip(group, sizes, strict=True) if size <= _SHORT]
            long = [each for each, size in zip(group, sizes, strict=True) if size > _SHORT and self._is_new(each)]
        opened = opened if self._afford(sum(map(kind.__len__, opened))) else []
        opened = opened + [each for each in long if self._afford(kind.__len__(each), single=True)]
        members = list(chain.from_iterable(map(kind.__iter__, opened)))
        if kind is dict:
            members += chain.from_iterable(map(dict.values, opened))
        return members

    def _open_all(self, objects: Iterable[Any]) -> list[Any]:
        return list(chain.from_iterable(map(self._open, objects)))

    def _open(self, obj: Any) -> Sequence[Any]:
        """Mark one object, and return those behind it."""
        kind = type(obj)  # `isinstance` would believe a stand-in's `__class__`
        if issubclass(kind, np.ndarray | bytearray | array.array):
            return self._array(obj if isinstance(obj, np.ndarray) else np.frombuffer(obj, np.uint8))
        if issubclass(kind, pd.DataFrame | pd.Series | pd.Index):
            return self._table(obj)
        if rng.is_generator(obj):
            self.generators += [] if rng.is_global(obj) else [obj]
            return ()
        if kind is Memo:
            return ()
        if issubclass(kind, _KNOWN_BY_REPR):
            self._marks.append(repr(obj))
            return ()
        if (behind := code_reads.behind(obj, self.reach)) is not None:
            self._marks.append(code_reads.identity(obj))
            return behind
        if issubclass(kind, _CONSTANT) or packages.package_of(kind) in _CONSTANT_PACKAGES:
            self._marks.append(id(obj))
            return ()
        return self._instance(obj)

    def _instance(self, obj: Any) -> list[Any]:
        kind: Any = type(obj)
        held = getattr(obj, "__dict__", {}) if kind.__dictoffset__ else {}
        if issubclass(kind, Learner | Callback):  # anything may lie behind these
            self.complete = False
            return [value for value in held.values() if isinstance(value, int | float | str)]
        if _has_state_in_c(kind):
            self.complete = False
            self._marks.append(id(obj))
        scratch = _SCRATCH if packages.package_of(kind) == "fastai" else ()
        attributes = {name: value for name, value in held.items() if name not in scratch}
        self._marks.append(tuple(attributes))
        base = next((base for base in _COLLECTIONS if issubclass(kind, base)), None)
        members = [] if base is None else self._members(base, [obj])
        slots = [getattr(obj, name, None) for name in slot_names(kind, with_c_fields=True)]
        return [kind, *attributes.values(), *members, *slots]

    def _tensors(self, tensors: Iterable[torch.Tensor]) -> list[Any]:
        """By their values: a write through NumPy, or by another process, leaves no other trace."""
        behind: list[Any] = []
        for tensor in tensors:
            behind += vars(tensor).values()
            plain = strip_subclass(tensor)
            try:
                values = (plain.detach() if plain.requires_grad else plain).numpy()
            except (TypeError, RuntimeError):  # on a GPU, sparse, or of a type that NumPy lacks
                self.complete = False
                self._marks.append((id(tensor), compat.write_count(plain)))
                continue
            if values.nbytes <= _OBJECT_COST * _BYTES_PER_MEMBER:  # it has been paid for
                self._marks.append((values.shape, values.dtype, hash(values.tobytes())))
            else:
                self._array(values)
        return behind

    def _array(self, values: Any) -> Sequence[Any]:
        self._marks.append((values.shape, values.dtype))
        if values.dtype.hasobject:
            return list(values.ravel().tolist()) if self._afford(values.size, single=True) else []
        self.reach.outside_world |= isinstance(values, np.memmap) and values.mode != "c"  # any process may write to it
        if not self._afford(values.size, values.itemsize / _BYTES_PER_MEMBER, single=True):
            values = values.flat[:: 1 + values.size // _SAMPLED]
        self._marks.append(zlib.crc32(values if values.flags.c_contiguous else values.tobytes()))
        return ()

    def _table(self, table: Any) -> list[Any]:
        self._marks.append(table.shape)
        if not self._afford(table.size, 0.1, single=True):
            return []
        if isinstance(table, pd.DataFrame):
            return [table.index, table.columns, *(column.to_numpy() for _, column in table.items())]
        return [table.to_numpy(), *([table.index] if isinstance(table, pd.Series) else [])]


def _mark_scalars(kind: type, group: list[Any]) -> int | None:
    """One number for values of one type, if they have nothing behind them."""
    if kind in (int, float, bool, complex, types.NoneType):
        return zlib.crc32(marshal.dumps(group, 2))  # not `hash`, which is the same for -1 and -2
    if kind in (str, bytes):
        return hash(tuple(group))
    if issubclass(kind, PurePath):
        return hash(tuple(map(str, group)))
    return hash(tuple(map(repr, group))) if issubclass(kind, np.generic | str | int | float) else None


@cache
def _has_state_in_c(kind: type) -> bool:
    """Whether instances hold something that no attribute shows, as a file, a connection or an iterator does."""

    def written_in_c(base: type) -> bool:
        made_in_c = isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
        return made_in_c or base.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE

    plain = (object, types.SimpleNamespace, defaultdict, torch.Size, *_COLLECTIONS)
    known = (base for base in kind.__mro__ if base.__module__ not in ("collections", "typing") and base not in plain)
    return any(map(written_in_c, known))
