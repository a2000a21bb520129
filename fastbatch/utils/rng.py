"""Seeding, saving and restoring the generators of `random`, NumPy and torch: the global ones, and others."""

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
def fork_rng(seed: int | None = None, cuda: bool = False) -> Iterator[None]:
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
    with fork_rng() if get_worker_info() is None else nullcontext():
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


class PrivateRNG:
    """Generators of its own for work that is done a little at a time, such as reading a stream."""

    def __init__(self, seed: int) -> None:
        with fork_rng(seed):
            self._state = get_state()

    @contextmanager
    def resumed(self) -> Iterator[None]:
        """Carry on from where the last block stopped."""
        with fork_rng():
            set_state(self._state)
            yield
            self._state = get_state()


def is_generator(obj: Any) -> bool:
    """Whether `obj` is a generator of `random`, NumPy or torch whose state can be read and set."""
    kinds = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
    return issubclass(type(obj), kinds) and not issubclass(type(obj), random.SystemRandom)


def generator_state(generator: Any) -> Any:
    """What `set_generator_state` takes."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_generator_state(generator: Any, state: Any) -> None:
    """Take a generator back to what `generator_state` returned."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def seed_generator(generator: Any, seed: int) -> None:
    """Seed a generator in place."""
    if isinstance(generator, np.random.Generator):
        kind: Any = type(generator.bit_generator)
        generator.bit_generator.state = kind(seed).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed)


def is_global(generator: Any) -> bool:
    """Whether `generator` is one of the three that `seed_cpu` seeds."""
    owners = [getattr(f, "__self__", None) for f in (random.random, np.random.random)]
    return any(generator is own for own in (*owners, torch.default_generator))
