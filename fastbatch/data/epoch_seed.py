"""Where the seed of each pass comes from."""

from copy import copy
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch.utils.data import DataLoader

from fastbatch.data.sources.torch_loader import RANDOM_SAMPLERS
from fastbatch.plan import derive_seed
from fastbatch.utils import rng


class EpochSeed:
    """Derives the seed of each pass from a base seed and the number of passes so far."""

    root: int | None = None  # for a branch, the seed of the loader itself

    def __init__(self, seed: int, passes: int = 0) -> None:
        self.seed, self.passes = seed, passes
        self._branches: dict[str, int] = {}  # checkpoints store the attributes under these names

    def peek(self) -> int:
        """Return the seed of the next pass."""
        return derive_seed(self.seed, self.passes)

    def first(self) -> int:
        """Return the seed of the loader's first pass."""
        return derive_seed(self.seed if self.root is None else self.root, 0)

    def restart(self, seed: int) -> None:
        """Start again from the first pass."""
        self.seed, self.passes, self._branches = seed, 0, {}
        vars(self).pop("root", None)

    def advance(self) -> None:
        """Count the next pass as begun."""
        self.passes += 1

    def branch(self, purpose: str) -> "EpochSeed":
        """Return seeds for passes that must not count, such as those of `tta`. Each call gives different ones."""
        count = self._branches[purpose] = self._branches.get(purpose, -1) + 1
        branch = EpochSeed(derive_seed(self.seed, purpose, count))
        branch.root = self.seed if self.root is None else self.root
        return branch

    @property
    def branches(self) -> dict[str, int]:
        """The number of the last branch for each purpose."""
        return self._branches

    def get_state(self) -> Any:
        """Return plain values from which `set_state` repeats the passes to come."""
        return self.seed, self.passes

    def set_state(self, state: Any) -> None:
        """Restore a state from this process, from another rank or from a checkpoint."""
        self.seed, self.passes = state if len(state) == 2 else _mismatch()


class StockEpochSeed(EpochSeed):
    """Takes the seeds from a stock fastai loader's generator, so that a callback keeps the order that fastai draws."""

    root = 0  # the loader's generator moves on with each pass, and its first seed is not known

    def __init__(self, dl: Any) -> None:
        self.dl = dl
        super().__init__(self.peek())

    def peek(self) -> int:
        return int(copy(self.dl.rng).randint(0, 2**32 - 1))

    def restart(self, seed: int) -> None:
        self.dl.rng.seed(seed)

    def advance(self) -> None:
        # fastai goes on from the generator as the shuffle has left it.
        self.dl.randomize()
        if self.dl.shuffle and self.dl.n:
            self.dl.rng.sample(range(self.dl.n), self.dl.n)

    def get_state(self) -> Any:
        return self.dl.rng.getstate()

    def set_state(self, state: Any) -> None:
        self.dl.rng.setstate(state if len(state) == 3 else _mismatch())


def loader_seed(seed: int, index: int) -> int:
    """Return the seed of the loader at `index` in a `DataLoaders` that has `seed`."""
    return derive_seed(seed, "loader", index) if index else seed


@dataclass
class TorchGenerator:
    """The `generator` of a torch loader, which a script seeds to start the order again."""

    generator: torch.Generator
    plan_seeds: dict[int, int]  # for the seed that it came with, that of the plan

    @classmethod
    def of(cls, dl: Any, plan_seed: int) -> "TorchGenerator | None":
        """Return that of `dl`, or of one of torch's samplers in it. None if there is none, or it is no torch loader."""
        if not isinstance(dl, DataLoader):
            return None
        sampler: Any = getattr(dl.batch_sampler, "sampler", None)
        generator = (sampler.generator if type(sampler) in RANDOM_SAMPLERS else None) or dl.generator
        if generator is None or rng.is_global(generator):
            return None
        return cls(generator, {generator.initial_seed(): plan_seed})

    def new_seed(self) -> int | None:
        """Return a seed for the plan if nothing has drawn from the generator since it was seeded, and draw from it."""
        generator, seed = self.generator, self.generator.initial_seed()
        if not torch.equal(generator.get_state(), torch.Generator(generator.device).manual_seed(seed).get_state()):
            return None
        torch.rand((), generator=generator, device=generator.device)
        return self.plan_seeds.get(seed, derive_seed(seed, "generator"))


def _mismatch() -> NoReturn:
    raise ValueError(
        "The order of the data was drawn by another kind of loader: stock loaders and those from rebatch shuffle "
        "differently. Use the same kind on every rank, and the kind that wrote the checkpoint."
    )
