"""Reducing an object, and all that it refers to, to a signature that changes when they do.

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
from fastbatch.data.changes import code_reads
from fastbatch.utils import packages, rng
from fastbatch.utils.introspection import slot_names
from fastbatch.utils.tensors import strip_subclass

#: Limits on the work of a scan. The unit is one member of a list, and a million units take about 0.2 s.
QUICK, THOROUGH = 500_000, 20_000_000
_OBJECT_COST = 30  # units for an object that must be inspected by itself
_ARRAY_BYTES_PER_UNIT = 200
_TABLE_CELL_COST = 0.1
_SAMPLED_VALUES = 1024  # of an array that is over the limit
_SHORT = 16  # a collection of at most so many members is read again wherever it occurs, which beats remembering it
_MAX_DEPTH = 64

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
#: Attributes in which fastai's transforms keep values for the length of one call.
_PER_CALL_ATTRIBUTES = frozenset({"do", "pcts", "tl", "cp_size", "orig_sz", "final_size", "max_len", "sz", "o2i", "k"})
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8  # CPython's flags


class Memo(dict[Any, Any]):
    """A dict of results that an object keeps for speed. A scan skips it, so filling it does not count as a change."""


class Scan:
    """Walks `obj` and all that it refers to, breadth first and within a `limit` on the work, to find its `signature`.

    Collections and arrays with more than `max_length` members are skipped, which makes the scan incomplete. Objects in
    `ignored` are skipped without that.
    """

    def __init__(
        self, obj: Any, limit: int = QUICK, max_length: int | None = None, ignored: Sequence[Any] = ()
    ) -> None:
        self.complete = True  # every change within this process would alter the signature
        self.reach = code_reads.Reach()
        self.generators: list[Any] = []  # random generators other than the global ones; their state is not compared
        self._budget = limit
        self._max_length = limit if max_length is None else max_length
        self._marks: list[Any] = []  # the values that are hashed into the signature
        # By id, the number of each object and the object itself, held so that no id is reused during the scan.
        self._seen: dict[int, tuple[int, Any]] = {id(each): (-1, each) for each in ignored}
        level = [obj]
        for _ in range(_MAX_DEPTH):
            if not (level := self._visit_level(level)):
                break
        self.complete &= not level and not self.reach.unseen_state
        self.signature = hash(tuple(self._marks))  # comparable within one process only
        del self._marks, self._seen

    @property
    def conclusive(self) -> bool:
        """Whether the same signature, and the same files, mean the same items."""
        return self.complete and not self.reach.outside_world

    def _visit_level(self, values: list[Any]) -> list[Any]:
        """Mark `values`, one type at a time since that is fast, and return the objects that they refer to."""
        groups: dict[type, list[Any]] = defaultdict(list)
        for kind, run in groupby(values, type):
            self._marks += kind, len(groups[kind])
            groups[kind] += run
        referents = []
        for kind, group in groups.items():
            if (mark := _mark_scalars(kind, group)) is not None:
                self._marks.append(mark)
            elif kind in _COLLECTIONS:
                referents += self._visit_collections(kind, group)
            elif self._charge(len(group), _OBJECT_COST):
                new = filter(self._is_new, group)
                if issubclass(kind, torch.Tensor):
                    referents += self._visit_tensors(new)
                else:
                    referents += chain.from_iterable(map(self._visit_object, new))
        return referents

    def _charge(self, count: int, cost: float = 1, one_collection: bool = False) -> bool:
        """Charge for `count` values and return True, or return False and make the scan incomplete.

        `one_collection` says that they belong to one collection or array, to which `max_length` applies.
        """
        fits = count * cost <= self._budget and not (one_collection and count > self._max_length)
        if fits:
            self._budget -= int(count * cost)
        else:
            self.complete = False
        return fits

    def _is_new(self, obj: Any) -> bool:
        if id(obj) in self._seen:  # which one it is counts: a dataset may switch between transforms that it holds
            self._marks.append(self._seen[id(obj)][0])
            return False
        self._seen[id(obj)] = len(self._seen), obj
        return True

    def _visit_collections(self, kind: Any, group: list[Any]) -> list[Any]:
        """Mark the sizes of collections that are instances of the built-in `kind`, and return their members."""
        sizes = tuple(map(kind.__len__, group))
        self._marks.append(hash(sizes))
        visited, long = group, []
        if max(sizes) > _SHORT:
            visited = [each for each, size in zip(group, sizes, strict=True) if size <= _SHORT]
            long = [each for each, size in zip(group, sizes, strict=True) if size > _SHORT and self._is_new(each)]
        visited = visited if self._charge(sum(map(kind.__len__, visited))) else []
        visited = visited + [each for each in long if self._charge(kind.__len__(each), one_collection=True)]
        members = list(chain.from_iterable(map(kind.__iter__, visited)))
        if kind is dict:
            members += chain.from_iterable(map(dict.values, visited))
        return members

    def _visit_object(self, obj: Any) -> Sequence[Any]:
        """Mark one object, and return the objects that it refers to."""
        kind = type(obj)  # `isinstance` would believe a proxy's `__class__`
        if issubclass(kind, np.ndarray | bytearray | array.array):
            return self._visit_array(obj if isinstance(obj, np.ndarray) else np.frombuffer(obj, np.uint8))
        if issubclass(kind, pd.DataFrame | pd.Series | pd.Index):
            return self._visit_table(obj)
        if rng.is_generator(obj):
            if not rng.is_global(obj):
                self.generators.append(obj)
            return ()
        if kind is Memo:
            return ()
        if issubclass(kind, _KNOWN_BY_REPR):
            self._marks.append(repr(obj))
            return ()
        if (referents := code_reads.readable_values(obj, self.reach)) is not None:
            self._marks.append(code_reads.identity(obj))
            return referents
        if issubclass(kind, _CONSTANT) or packages.package_of(kind) in _CONSTANT_PACKAGES:
            self._marks.append(id(obj))
            return ()
        return self._visit_instance(obj)

    def _visit_instance(self, obj: Any) -> list[Any]:
        kind: Any = type(obj)
        own = getattr(obj, "__dict__", {}) if kind.__dictoffset__ else {}
        if issubclass(kind, Learner | Callback):  # these refer to nearly everything, so only settings are marked
            self.complete = False
            return [value for value in own.values() if isinstance(value, int | float | str)]
        if _has_state_in_c(kind):
            self.complete = False
            self._marks.append(id(obj))
        skipped = _PER_CALL_ATTRIBUTES if packages.package_of(kind) == "fastai" else ()
        attributes = {name: value for name, value in own.items() if name not in skipped}
        self._marks.append(tuple(attributes))
        base = next((base for base in _COLLECTIONS if issubclass(kind, base)), None)
        members = [] if base is None else self._visit_collections(base, [obj])
        slots = [getattr(obj, name, None) for name in slot_names(kind, with_c_fields=True)]
        return [kind, *attributes.values(), *members, *slots]

    def _visit_tensors(self, tensors: Iterable[torch.Tensor]) -> list[Any]:
        """Mark tensors by their values: a write through NumPy, or by another process, leaves no other trace."""
        referents: list[Any] = []
        for tensor in tensors:
            referents += vars(tensor).values()
            plain = strip_subclass(tensor)
            try:
                values = (plain.detach() if plain.requires_grad else plain).numpy()
            except (TypeError, RuntimeError):  # on a GPU, sparse, or of a type that NumPy lacks
                self.complete = False
                self._marks.append((id(tensor), compat.write_count(plain)))
                continue
            if values.nbytes <= _OBJECT_COST * _ARRAY_BYTES_PER_UNIT:  # the charge for the object covers it
                self._marks.append((values.shape, values.dtype, hash(values.tobytes())))
            else:
                self._visit_array(values)
        return referents

    def _visit_array(self, values: Any) -> Sequence[Any]:
        self._marks.append((values.shape, values.dtype))
        if values.dtype.hasobject:
            return list(values.ravel().tolist()) if self._charge(values.size, one_collection=True) else []
        self.reach.outside_world |= isinstance(values, np.memmap) and values.mode != "c"  # any process may write to it
        if not self._charge(values.size, values.itemsize / _ARRAY_BYTES_PER_UNIT, one_collection=True):
            values = values.flat[:: 1 + values.size // _SAMPLED_VALUES]
        self._marks.append(zlib.crc32(values if values.flags.c_contiguous else values.tobytes()))
        return ()

    def _visit_table(self, table: Any) -> list[Any]:
        self._marks.append(table.shape)
        if not self._charge(table.size, _TABLE_CELL_COST, one_collection=True):
            return []
        if isinstance(table, pd.DataFrame):
            return [table.index, table.columns, *(column.to_numpy() for _, column in table.items())]
        return [table.to_numpy(), *([table.index] if isinstance(table, pd.Series) else [])]


def _mark_scalars(kind: type, group: list[Any]) -> int | None:
    """Return one checksum for values of the type `kind`, or None if such values may refer to other objects."""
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
