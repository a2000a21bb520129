"""Seeding, saving and restoring the global generators of `random`, NumPy and torch."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import get_worker_info

State = dict[str, Any]
T = TypeVar("T")


def seed_cpu(seed: int) -> None:
    """Seed all three. `torch.manual_seed` also visits every device, which is too slow to do for each item."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def draw_seed() -> int:
    """A seed from torch's global generator, so that `set_seed` governs it."""
    return int(torch.randint(2**32, (), device="cpu"))


def chosen_seed() -> int | None:
    """What `set_seed` was last given. None if torch has seeded itself, which it does with 64 random bits."""
    return torch.initial_seed() if torch.initial_seed() < 2**32 else None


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


@contextmanager
def as_in_a_worker() -> Iterator[None]:
    """One torch thread, since sums differ in the last bit between thread counts, and generators of its own."""
    threads = torch.get_num_threads()
    with aside() if get_worker_info() is None else nullcontext():
        if threads > 1:
            torch.set_num_threads(1)
        try:
            yield
        finally:
            if threads > 1:
                torch.set_num_threads(threads)


def watched(seed: int, f: Callable[[], T]) -> tuple[T, bool]:
    """What `f()` gives from `seed`, and whether it used the generators. They are left at `seed`."""
    seed_cpu(seed)
    untouched = _position(seed)
    return f(), _position(seed) != untouched


def _position(then: int) -> tuple[Any, ...]:
    """Tells where the generators stand, and seeds them anew. A draw is much cheaper than a copy of the state."""
    position = random.random(), np.random.random(), torch.get_rng_state().numpy().tobytes()
    seed_cpu(then)
    return position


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
