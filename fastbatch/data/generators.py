"""Seeding the random generators that a dataset or transform owns, as albumentations' transforms do.

Left alone, each worker would draw the same numbers from its copy, and the items would depend on the number of workers.
"""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from fastbatch.data.sources import Source
from fastbatch.plan import derive_seed
from fastbatch.utils import rng

_MOST = 64  # each costs about 15 µs an item
TOO_MANY = (
    f"The dataset and its transforms own more than {_MOST} random generators, too many to seed for each item. "
    "Workers will repeat each other's draws. Share one generator, or draw from `random`, `np.random` or torch."
)
_LIMIT, _LONGEST = 100_000, 256  # a longer collection holds data, not transforms


class OwnedGenerators:
    """Those behind the items of a source."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._streams: list[tuple[Any, int]] = []  # each generator, and the number that sets its draws apart
        self._may_grow = True  # a transform may make its generator when it is first called
        self.too_many = False
        self._find()

    def __bool__(self) -> bool:
        return bool(self._streams)

    def _find(self) -> bool:
        scan = self._source.scan(_LIMIT, _LONGEST)
        self._may_grow = scan.reach.users_code or scan.reach.unseen_state
        self.too_many = len(scan.generators) > _MOST
        known = {id(generator) for generator, _ in self._streams}
        if self.too_many or known.issuperset(map(id, scan.generators)):
            return False
        # Generators in the same state stay alike: one may crop an image, and the other its mask.
        numbers: dict[bytes, int] = {}
        self._streams = [(each, numbers.setdefault(_state(each), len(numbers))) for each in scan.generators]
        return True

    def found_more(self) -> bool:
        """Whether loading the first item has made new generators, so that it must be loaded again. True only once."""
        if not self._may_grow:
            return False
        grew, self._may_grow = self._find(), False
        return grew

    def seed(self, seed: int) -> None:
        """Seed these and the global generators."""
        rng.seed_cpu(seed)
        for generator, number in self._streams:
            rng.seed_generator(generator, derive_seed(seed, "owned", number))

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Leave them as they were, as loading in a worker would. Other code may draw from them too."""
        states = [(generator, rng.generator_state(generator)) for generator, _ in self._streams]
        try:
            yield
        finally:
            for generator, state in states:
                rng.set_generator_state(generator, state)


def _state(generator: Any) -> bytes:
    state = rng.generator_state(generator)
    return state.numpy().tobytes() if isinstance(state, torch.Tensor) else pickle.dumps(state)
