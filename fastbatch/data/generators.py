"""Seeding the random generators that a dataset or transform owns, as albumentations' transforms do.

Left alone, each worker would draw the same numbers from its copy, and the items would depend on the number of workers.
"""

import pickle
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import torch

from fastbatch.data.owned import find_generators
from fastbatch.data.sources import Source
from fastbatch.plan import derive_seed
from fastbatch.utils import rng
from fastbatch.utils.log import logger

_MAX_GENERATORS = 64  # each costs about 15 µs an item
TOO_MANY = (
    f"The dataset and its transforms own more than {_MAX_GENERATORS} random generators, too many to seed for each "
    "item. Workers will repeat each other's draws. Share one generator, or draw from `random`, `np.random` or torch."
)


class Seeds(NamedTuple):
    """The seeds for one item, or for collating one batch."""

    of_globals: int
    of_owned: int


class OwnedGenerators:
    """The generators, other than the global ones, that loading the items of `source` may draw from."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._generators: list[tuple[Any, int]] = []  # each generator, and the salt of its seeds
        self._may_grow = True  # a transform may make its generator when it is first called
        self._has_collated = False
        self.too_many = False
        self._find()

    def __bool__(self) -> bool:
        return bool(self._generators)

    def _find(self) -> bool:
        """Look for generators, and return whether there are new ones to seed."""
        found = find_generators(self._source.item_makers(), ignored=[self._source.dl])
        self.too_many = len(found) > _MAX_GENERATORS
        known = {id(generator) for generator, _ in self._generators}
        if self.too_many or known.issuperset(map(id, found)):
            return False
        # Generators in the same state stay alike: one may crop an image, and the other its mask.
        salts: dict[bytes, int] = {}
        self._generators = [(each, salts.setdefault(_state_bytes(each), len(salts))) for each in found]
        logger.debug("Seeding %d generators of the dataset and its transforms for each item.", len(self._generators))
        return True

    def found_more(self) -> bool:
        """Whether loading the first item has made new generators, so that it must be loaded again. True only once."""
        first, self._may_grow = self._may_grow, False
        return first and self._find()

    def found_more_in_collating(self) -> bool:
        """Likewise for the first batch. Given a `seed`, transformers' collators make a generator in each process."""
        first, self._has_collated = not self._has_collated, True
        return first and self._find()

    def drew_since(self, seeds: Seeds) -> bool:
        """Whether anything has drawn from these generators or the global ones since they were given `seeds`."""
        state, own = rng.get_state(), [_state_bytes(generator) for generator, _ in self._generators]
        self.seed(seeds)
        _, drew = rng.call_seeded(seeds.of_globals, partial(rng.set_state, state))
        return drew or own != [_state_bytes(generator) for generator, _ in self._generators]

    def seed(self, seeds: Seeds) -> None:
        """Seed these generators and the global ones."""
        rng.seed_cpu(seeds.of_globals)
        for generator, salt in self._generators:
            rng.seed_generator(generator, derive_seed(seeds.of_owned, "owned", salt))

    def restored(self) -> AbstractContextManager[None]:
        """Restore their states after the block, as if it had run in a worker. Other code may draw from them too."""
        return rng.restored([generator for generator, _ in self._generators])


def _state_bytes(generator: Any) -> bytes:
    state = rng.generator_state(generator)
    return state.numpy().tobytes() if isinstance(state, torch.Tensor) else pickle.dumps(state)
