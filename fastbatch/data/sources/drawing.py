"""Drawing keys from a sampler or a `get_idxs`, either of which may never end."""

from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import AbstractContextManager
from itertools import islice
from typing import Any

from fastbatch.data.steps import Layout
from fastbatch.utils.rng import PrivateRNG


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


def stepwise(
    batches: Iterator[list[Any]], seed: int, context: Callable[[], AbstractContextManager[Any]]
) -> Iterator[list[Any]]:
    """Yield `batches`, drawing each inside `context()` and with a random state that training does not disturb."""
    generators = PrivateRNG(seed)
    while True:
        with generators.resumed(), context():
            batch = next(batches, None)
        if batch is None:
            return
        yield batch
