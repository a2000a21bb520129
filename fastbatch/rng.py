"""Seeding, saving and restoring the global generators of `random`, NumPy and torch."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

State = dict[str, Any]


def seed_cpu(seed: int) -> None:
    """Seed all three. `torch.manual_seed` also visits every device, which is too slow to do for each item."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def draw_seed() -> int:
    """A seed from torch's global generator, so that `set_seed` governs it."""
    return int(torch.randint(2**32, (), device="cpu"))


def get_state(cuda: bool = False) -> State:
    """The generators' state; with `cuda`, that of the current GPU too, if it is in use."""
    state = {"random": random.getstate(), "numpy": np.random.get_state(), "torch": torch.get_rng_state()}
    if cuda and torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state()
    return state


def set_state(state: State) -> None:
    """Go back to what `get_state` returned."""
    random.setstate(state["random"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if "cuda" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])


@contextmanager
def aside(seed: int | None = None, cuda: bool = False) -> Iterator[None]:
    """Draw random numbers, from `seed` if given, and leave the generators as they were."""
    state = get_state(cuda)
    try:
        if seed is not None:
            seed_cpu(seed)
            if "cuda" in state:
                torch.cuda.manual_seed(seed)
        yield
    finally:
        set_state(state)


class Sideline:
    """Generators of its own for work that is done a little at a time, such as reading a stream."""

    def __init__(self, seed: int) -> None:
        with aside(seed):
            self._state = get_state()

    @contextmanager
    def resumed(self) -> Iterator[None]:
        """Carry on from where the last block stopped."""
        with aside():
            set_state(self._state)
            yield
            self._state = get_state()
