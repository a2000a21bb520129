"""Checking that the items which a cache would keep are the same every time they are loaded."""

import hashlib
from functools import partial
from typing import Any, NamedTuple

from fastbatch.data.cache import packing
from fastbatch.data.item_pipeline import ItemPipeline
from fastbatch.data.sources import Source, stock
from fastbatch.utils import rng
from fastbatch.utils.log import logger

_CHECKED_ITEMS = 4


class NotDeterministicError(ValueError):
    """An item that `cache` would keep is not the same every time."""


class UncacheableError(Exception):
    """The loader works, but not with a cache. The message says why."""


class SpotCheck(NamedTuple):
    """The findings from loading a few items of a dataset."""

    stackable: bool  # each is a tuple of tensors
    digest: str  # equal on ranks that load the same items


def start_deterministically(pipeline: ItemPipeline, key: int, seed: int) -> Any:
    """Return `pipeline.start(key)`, or raise `NotDeterministicError` if it draws from the global generators."""
    item, drew = rng.call_seeded(seed, partial(pipeline.start, key))
    if drew:
        raise _not_deterministic(key, "used the global random generators")
    return item


def spot_check(source: Source, pipeline: ItemPipeline, for_stacking: bool) -> SpotCheck:
    """Load a few evenly spaced items twice, and raise an error if they differ or cannot be cached."""
    n, stackable = len(source.dl.dataset), True
    records: dict[int, bytes] = {}
    with rng.as_in_a_worker():
        for key in sorted({i * (n - 1) // (_CHECKED_ITEMS - 1) for i in range(_CHECKED_ITEMS)}):
            try:
                item = start_deterministically(pipeline, key, seed=0)
                record = _record(item)
                if _record(start_deterministically(pipeline, key, seed=1)) != record:
                    raise _not_deterministic(key, "twice gave different results")
            except (NotDeterministicError, UncacheableError, MemoryError):
                raise
            except Exception:  # the pass meets the same error, and reports or skips the item
                logger.debug("The cache cannot check item %d, which fails to load.", key, exc_info=True)
                continue
            records[key] = record
            stackable &= packing.is_stackable(item)
        _check_getitems(source, list(records))
    digest = hashlib.sha1(repr((n, for_stacking, len(pipeline.remaining_tfms))).encode(), usedforsecurity=False)
    for record in records.values():
        digest.update(record)
    return SpotCheck(stackable, digest.hexdigest())


def _not_deterministic(key: int, symptom: str) -> NotDeterministicError:
    return NotDeterministicError(
        f"`cache` keeps what the dataset returns, but loading item {key} {symptom}, so every epoch would repeat the "
        "first one's draw. Move random steps out of the dataset and of transforms marked `deterministic`, into "
        "item_tfms or batch_tfms, or use cache=False."
    )


def _check_getitems(source: Source, keys: list[int]) -> None:
    """Refuse a dataset whose `__getitems__` disagrees with `__getitem__`, since only the latter fills the cache."""
    if (fetch := stock.fetcher(source.dl)) is not None:
        fetched = fetch(keys) if keys else None
        if not isinstance(fetched, list) or list(map(_record, fetched)) != [_record(source.get(key)) for key in keys]:
            raise UncacheableError("the dataset's `__getitems__` does not give a list of what `__getitem__` gives")


def _record(item: Any) -> bytes:
    try:
        return b"".join(packing.pack(item))
    except Exception as error:  # the item's own `__reduce__` may raise anything
        raise UncacheableError(f"its items cannot be pickled ({error})") from error
