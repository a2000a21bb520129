"""Seeding, saving and restoring the generators of `random`, NumPy and torch: the global ones, and others."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import get_worker_info

State = dict[str, Any]
T = TypeVar("T")


def seed_cpu(seed: int) -> None:
    """Seed the three global generators. `torch.manual_seed` visits every device, which is too slow for each item."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def draw_seed() -> int:
    """Return a seed drawn from torch's global generator, so that `set_seed` governs it."""
    return int(torch.randint(2**32, (), device="cpu"))


def chosen_seed() -> int | None:
    """Return the seed that `set_seed` was last given, or None if torch has seeded itself (with 64 random bits)."""
    return torch.initial_seed() if torch.initial_seed() < 2**32 else None


def _gpu(cuda: bool | torch.device) -> list[Any]:
    """Return the arguments that name this GPU to `torch.cuda`: none for the current one."""
    return [cuda] if isinstance(cuda, torch.device) and cuda.type == "cuda" else []


def get_state(cuda: bool | torch.device = False) -> State:
    """Return the state of the global generators. `cuda` adds that of this GPU, or of the current one, even Apple's."""
    state = {"random": random.getstate(), "numpy": np.random.get_state(), "torch": torch.get_rng_state()}
    if cuda and torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state(*_gpu(cuda))
    if cuda and torch.backends.mps.is_available():
        state["mps"] = torch.mps.get_rng_state()
    return state


def set_state(state: State, cuda: bool | torch.device = True) -> None:
    """Restore the global generators to a `state` from `get_state`, which may come from another kind of machine."""
    random.setstate(state["random"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if "cuda" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"], *_gpu(cuda))
    if "mps" in state and torch.backends.mps.is_available():
        torch.mps.set_rng_state(state["mps"])


@contextmanager
def fork_rng(seed: int | None = None, cuda: bool | torch.device = False) -> Iterator[None]:
    """Restore the global generators after the block. Inside it, they start from `seed` if that is given."""
    state = get_state(cuda)
    try:
        if seed is not None:
            seed_cpu(seed)
            if "cuda" in state:
                torch.cuda.manual_seed(seed)
            if "mps" in state:
                torch.mps.manual_seed(seed)
        yield
    finally:
        set_state(state, cuda)


@contextmanager
def as_in_a_worker() -> Iterator[None]:
    """Run the block as a worker would: on one torch thread, and without moving the main process's generators.

    Sums differ in the last bit between thread counts, so items would otherwise depend on `num_workers`.
    """
    threads = torch.get_num_threads()
    with fork_rng() if get_worker_info() is None else nullcontext():
        if threads > 1:
            torch.set_num_threads(1)
        try:
            yield
        finally:
            if threads > 1:
                torch.set_num_threads(threads)


def call_seeded(seed: int, f: Callable[[], T]) -> tuple[T, bool]:
    """Return `f()` and whether it drew from the global generators, which are at `seed` both before and after."""
    seed_cpu(seed)
    untouched = _position_then_seed(seed)
    return f(), _position_then_seed(seed) != untouched


def _position_then_seed(seed: int) -> tuple[Any, ...]:
    """Return a value that tells where the generators stand, and seed them. A draw is cheaper than a copy of a state."""
    position = random.random(), np.random.random(), torch.get_rng_state().numpy().tobytes()
    seed_cpu(seed)
    return position


class PrivateRNG:
    """A separate state of the global generators, for work that is done a little at a time, like reading a stream."""

    def __init__(self, seed: int, others: Sequence[Any] = ()) -> None:
        with fork_rng(seed):
            self._state = get_state()
        self._others, self._other_states = others, list(map(generator_state, others))

    @contextmanager
    def resumed(self) -> Iterator[None]:
        """Inside the block, the global generators and the `others` carry on from where the last one left them."""
        with fork_rng(), restored(self._others):
            set_state(self._state)
            for generator, state in zip(self._others, self._other_states, strict=True):
                set_generator_state(generator, state)
            yield
            self._state, self._other_states = get_state(), list(map(generator_state, self._others))


@contextmanager
def restored(generators: Sequence[Any]) -> Iterator[None]:
    """Restore the states of `generators` after the block."""
    states = [(generator, generator_state(generator)) for generator in generators]
    try:
        yield
    finally:
        for generator, state in states:
            set_generator_state(generator, state)


def is_generator(obj: Any) -> bool:
    """Whether `obj` is a generator of `random`, NumPy or torch whose state can be read and set."""
    kinds = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
    return issubclass(type(obj), kinds) and not issubclass(type(obj), random.SystemRandom)


def generator_state(generator: Any) -> Any:
    """Return the state of a generator of any of these libraries, for `set_generator_state`."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_generator_state(generator: Any, state: Any) -> None:
    """Restore a generator to a `state` from `generator_state`."""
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
