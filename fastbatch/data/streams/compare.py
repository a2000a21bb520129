"""Telling from samples of their items whether two readers of a stream give the same ones."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from fastbatch.utils import summaries

#: A checksum of each field of one item, by its key or index.
Checksums = dict[str, str]
Sample = Sequence[Checksums]

_MAX_VALUES = 1024  # evenly spaced values of an array
_LEAST_SHARED = 4  # fewer items than this, or than a hundredth of the samples, may be shared by chance


def checksums(item: Any) -> Checksums:
    """Return the checksums of an item's fields."""
    fields = item.items() if isinstance(item, Mapping) else enumerate(item if isinstance(item, tuple) else [item])
    return {str(name): summaries.digest(summaries.summarize(_thinned(value))) for name, value in fields}


def _thinned(value: Any) -> Any:
    if type(value) is np.ndarray or (isinstance(value, Tensor) and not value.is_sparse and not value.is_nested):
        flat = value.reshape(-1)
        return flat[:: 1 + len(flat) // _MAX_VALUES]
    return value


def varying_fields(*samples: Sample) -> list[str]:
    """Return the fields that vary within a sample. One that does not may only name the process that read it."""
    names = {name for sample in samples for item in sample for name in item}
    return sorted(name for name in names if any(len({item.get(name) for item in sample}) > 1 for sample in samples))


def _values(sample: Sample, fields: list[str]) -> list[tuple[str | None, ...]]:
    return [tuple(item.get(name) for name in fields) for item in sample]


def same_items(a: Sample, b: Sample) -> bool:
    """Whether two samples have the same items in the same order."""
    fields = varying_fields(a, b)
    return _values(a, fields) == _values(b, fields) if fields else list(a) == list(b)


def first_pair_alike(samples: Sequence[Sample]) -> tuple[int, int] | None:
    """Return the indices of two samples with the same items in the same order. One item repeated does not count."""
    seen: dict[Any, int] = {}
    for index, sample in enumerate(samples):
        if (fields := varying_fields(sample)) and (
            first := seen.setdefault(tuple(_values(sample, fields)), index)
        ) < index:
            return first, index
    return None


def shared_items(a: Sample, b: Sample, fields: list[str]) -> int:
    """Return how many items both samples have, going by `fields`, or 0 if that is no more than chance explains.

    Data may repeat itself, as blank lines do. Separate shards then share about as many items as each repeats.
    """
    first, second = set(_values(a, fields)), set(_values(b, fields))
    shared, repeated = len(first & second), len(a) - len(first) + len(b) - len(second)
    return shared if shared >= max(_LEAST_SHARED * (1 + repeated), (len(a) + len(b)) / 100) else 0


def may_overlap(a: Sample, b: Sample) -> bool:
    """Whether two samples may have items in common. One field is enough, since the others may be augmented."""
    fields = varying_fields(a, b)
    if set(_values(a, fields)) == set(_values(b, fields)):
        return True
    return any(shared_items(a, b, chosen) for chosen in (fields, *([name] for name in fields)))
