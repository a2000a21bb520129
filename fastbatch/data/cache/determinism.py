"""Checking that what a cache would keep is the same every time."""

import hashlib
from contextlib import nullcontext
from functools import partial
from typing import Any

from fastbatch.data.cache import packing
from fastbatch.data.item_pipeline import ItemPipeline
from fastbatch.data.opened_files import Files, recorded
from fastbatch.data.sources import Source
from fastbatch.utils import rng

_SPOT_CHECKS = 4


class NotDeterministicError(ValueError):
    """What `cache` would keep is not the same every time."""


class UncacheableError(Exception):
    """The loader works, but not with a cache. The message says why."""


def start_without_draws(pipeline: ItemPipeline, key: int, seed: int) -> Any:
    started, drew = rng.watched(seed, partial(pipeline.start, key))
    if drew:
        raise _refusal(key, "used the global random generators")
    return started


def _refusal(key: int, what: str) -> NotDeterministicError:
    return NotDeterministicError(
        f"`cache` keeps what the dataset returns, but loading item {key} {what}, so every epoch would repeat the first "
        "one's draw. Move random steps out of the dataset and of transforms marked `deterministic`, into item_tfms or "
        "batch_tfms, or use cache=False."
    )


def spot_check(source: Source, pipeline: ItemPipeline, for_stacking: bool, note_files: bool) -> tuple[bool, str, Files]:
    """Load a few items twice. Gives whether they are rows for stacking, a digest of them, and the files they read."""
    n, checked = len(source.dl.dataset), {}
    files: Files = {}
    with rng.as_in_a_worker(), recorded(files) if note_files else nullcontext():
        for key in sorted({i * (n - 1) // (_SPOT_CHECKS - 1) for i in range(_SPOT_CHECKS)}):
            try:
                first = start_without_draws(pipeline, key, 0)
                record = _record(first)
                if _record(start_without_draws(pipeline, key, 1)) != record:
                    raise _refusal(key, "twice gave different results")
            except (NotDeterministicError, UncacheableError, MemoryError):
                raise
            except Exception:  # the pass reports it, or skips it
                continue
            checked[key] = record, packing.is_row(first)
        _check_fetch(source, list(checked))
    digest = hashlib.sha1(repr((n, for_stacking, len(pipeline.fresh))).encode(), usedforsecurity=False)
    for record, _ in checked.values():
        digest.update(record)
    return for_stacking and all(is_row for _, is_row in checked.values()), digest.hexdigest(), files


def _check_fetch(source: Source, keys: list[int]) -> None:
    """Without a cache, items may come from `__getitems__`, and they must be the same."""
    if (fetch := source.fetcher()) is not None:
        fetched = fetch(keys) if keys else None
        if not isinstance(fetched, list) or list(map(_record, fetched)) != [_record(source.get(key)) for key in keys]:
            raise UncacheableError("the dataset's `__getitems__` does not give a list of what `__getitem__` gives")


def _record(item: Any) -> bytes:
    try:
        return b"".join(packing.pack(item))
    except Exception as error:
        raise UncacheableError(f"its items cannot be pickled ({error})") from error
