"""Taking keys from a sampler, or from a `get_idxs`, that may never end."""

from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import AbstractContextManager
from itertools import islice
from typing import Any

from fastbatch.data.steps import Layout
from fastbatch.utils.rng import PrivateRNG


def too_many(expected: int) -> int:
    """The count at which something that should give `expected` keys or batches is taken to be endless."""
    return 10 * expected + 1000


def one_pass(sampler: Iterable[Any], items: int | None, copied: Callable[[Any], Any] | None = None) -> list[Any]:
    """All that `sampler` gives or, if it does not end, as much as its length says. `items` are those of the dataset."""
    length = len(sampler) if isinstance(sampler, Sized) else None
    most = too_many(max(items or 0, 100_000) if length is None else length)
    drawn = list(islice(sampler if copied is None else map(copied, sampler), most))
    return drawn if len(drawn) < most else drawn[: items if length is None else length]


def chunks(start: Callable[[], Iterable[Any]], layout: Layout, expected: int) -> Iterator[list[Any]]:
    """The keys that `start()` gives, in the batches of a plan of `expected` keys, and on from there."""
    keys = iter(start())
    while True:
        joined = not layout.drop_last and layout.bs < expected < layout.bs + layout.min_tail
        batch = list(islice(keys, expected if joined else layout.bs))
        if len(batch) < (layout.bs if layout.drop_last else 1):
            return
        expected -= len(batch)
        yield batch


def lists(batch_sampler: Any) -> Iterator[list[Any]]:
    """A copy of each batch of keys, since a sampler may fill the same list again."""
    for batch in batch_sampler:
        yield list(batch)


def stepwise(
    batches: Iterator[list[Any]], seed: int, context: Callable[[], AbstractContextManager[Any]]
) -> Iterator[list[Any]]:
    """`batches`, each drawn inside `context()` and from generators that nothing else uses in between."""
    generators = PrivateRNG(seed)
    while True:
        with generators.resumed(), context():
            batch = next(batches, None)
        if batch is None:
            return
        yield batch
