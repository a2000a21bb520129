"""Drawing keys from a sampler or a `get_idxs`, either of which may never end."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import AbstractContextManager
from itertools import chain, count, islice
from typing import Any

from fastbatch.data.steps import BatchRequest, Layout, PlannedSteps, StepInfo, as_order
from fastbatch.utils.rng import PrivateRNG

Context = Callable[[], AbstractContextManager[Any]]


def too_many(expected: int) -> int:
    """Return the count at which a sampler that should give `expected` keys or batches is taken to be endless."""
    return 10 * expected + 1000


def one_pass(sampler: Iterable[Any], items: int | None, copied: Callable[[Any], Any] | None = None) -> list[Any]:
    """Return all that `sampler` gives. If it is endless, cut it at its length, or else at the dataset's `items`."""
    length = len(sampler) if isinstance(sampler, Sized) else None
    most = too_many(max(items or 0, 100_000) if length is None else length)
    drawn = list(islice(sampler if copied is None else map(copied, sampler), most))
    return drawn if len(drawn) < most else drawn[: items if length is None else length]


def chunks(start: Callable[[], Iterable[Any]], layout: Layout, expected: int) -> Iterator[list[Any]]:
    """Cut the keys that `start()` gives into the batches of a plan for `expected` keys, and go on if there are more."""
    keys = iter(start())
    while True:
        takes_the_tail = not layout.drop_last and layout.bs < expected < layout.bs + layout.min_tail
        batch = list(islice(keys, expected if takes_the_tail else layout.bs))
        if len(batch) < (layout.bs if layout.drop_last else 1):
            return
        expected -= len(batch)
        yield batch


def lists(batch_sampler: Any) -> Iterator[list[Any]]:
    """Yield a copy of each batch of keys, since a batch sampler may fill the same list again."""
    for batch in batch_sampler:
        yield list(batch)


def steps(
    batches: Iterator[list[Any]], expected: int, context: Context, layout: Layout, seed: int, first_step: int
) -> PlannedSteps:
    """Return this rank's steps in `batches` of keys, of which there should be `expected`.

    Each is drawn only when it is needed, inside `context()` and with a random state that training does not disturb.
    """
    drawn = _steps_in(batches, context, layout, seed)
    head = list(islice(drawn, 1))
    digest = repr([expected, *(step_info.read for step_info in head)])
    return PlannedSteps(digest, islice(chain(head, drawn), first_step, None), expected)


def _steps_in(batches: Iterator[list[Any]], context: Context, layout: Layout, seed: int) -> Iterator[StepInfo]:
    per_step, own = (1, 0) if layout.sliced else (layout.shard.world, layout.shard.rank)
    first, checksum, earlier = 0, 0, list[Any]()
    generators = PrivateRNG(seed)
    for step in count():
        with generators.resumed(), context():
            drawn = list(islice(batches, per_step))
        if not layout.steps_per_rank(len(drawn)):
            return
        keys = as_order(key for batch in drawn for key in batch).tolist()
        checksum = zlib.crc32(ascii((keys, list(map(len, drawn)))).encode(), checksum)
        whole = sum(map(len, drawn[:own])), sum(map(len, drawn[: own + 1]))
        start, stop = layout.part(*whole)
        is_whole, around = (start, stop) == whole, (keys[whole[0] : start], keys[stop : whole[1]])
        request = BatchRequest(keys[start:stop], seed, first + start, layout.bs, layout.shuffle, is_whole, around)
        index = step if layout.training else layout.batch_of(step)
        yield StepInfo(index, request, planned=whole[1] - whole[0], spare=keys + earlier, read=checksum)
        first, earlier = first + len(keys), keys
