"""Where the seed of each pass comes from."""

from copy import copy
from typing import Any, NoReturn

from fastbatch.plan import derive_seed


class EpochSeed:
    """Derives the seed of each pass from a base seed and the number of passes so far."""

    def __init__(self, seed: int, passes: int = 0) -> None:
        self.seed, self.passes = seed, passes
        self._branches: dict[str, int] = {}  # checkpoints store the attributes under these names

    def peek(self) -> int:
        """Return the seed of the next pass."""
        return derive_seed(self.seed, self.passes)

    def advance(self) -> None:
        """Count the next pass as begun."""
        self.passes += 1

    def branch(self, purpose: str) -> "EpochSeed":
        """Return seeds for passes that must not count, such as those of `tta`. Each call gives different ones."""
        count = self._branches[purpose] = self._branches.get(purpose, -1) + 1
        return EpochSeed(derive_seed(self.seed, purpose, count))

    def get_state(self) -> Any:
        """Return plain values from which `set_state` repeats the passes to come."""
        return self.seed, self.passes

    def set_state(self, state: Any) -> None:
        """Restore a state from this process, from another rank or from a checkpoint."""
        self.seed, self.passes = state if len(state) == 2 else _mismatch()


class StockEpochSeed(EpochSeed):
    """Takes the seeds from a stock fastai loader's generator, so that a callback keeps the order that fastai draws."""

    def __init__(self, dl: Any) -> None:
        self.dl = dl
        super().__init__(self.peek())

    def peek(self) -> int:
        return int(copy(self.dl.rng).randint(0, 2**32 - 1))

    def advance(self) -> None:
        # fastai goes on from the generator as the shuffle has left it.
        self.dl.randomize()
        if self.dl.shuffle and self.dl.n:
            self.dl.rng.sample(range(self.dl.n), self.dl.n)

    def get_state(self) -> Any:
        return self.dl.rng.getstate()

    def set_state(self, state: Any) -> None:
        self.dl.rng.setstate(state if len(state) == 3 else _mismatch())


def _mismatch() -> NoReturn:
    raise ValueError(
        "The order of the data was drawn by another kind of loader: stock loaders and those from rebatch shuffle "
        "differently. Use the same kind on every rank, and the kind that wrote the checkpoint."
    )
